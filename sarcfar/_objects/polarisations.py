"""The joint test of a scene's polarisations.

Their speckle is independent, so the mean of the bands, each normalized by its clutter level, has a lower
variance than any one. An object just below the threshold in each band can be significant in that mean.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sarcfar._base.tiles import Tile, Window
from sarcfar._objects import tuning
from sarcfar._objects.background import Levels
from sarcfar._objects.band import Band
from sarcfar._objects.search import ShipSearch


def retest_across_bands(
    records: np.ndarray, bands: Sequence[Band], tile: Tile, search: ShipSearch
) -> Iterator[np.ndarray]:
    """Measure again, in the mean of `bands`, each `HULL` record that is too faint in its own band."""
    is_faint = records["evidence"] < tuning.MIN_EVIDENCE
    is_faint |= records["smooth_peak"] < tuning.MIN_PEAK_RATIO * records["clutter_level"]
    tile_window, cell_size = Window.from_shape(tile.outer.shape), search.cell_size
    for faint in records.compress(is_faint):
        row = int(faint["peak_row"]) // cell_size - tile.outer.top // search.cell[0]
        col = int(faint["peak_col"]) // cell_size - tile.outer.left // search.cell[1]
        window = search.get_growth_window(np.array([[row, col]]), tile_window)
        row, col = row - window.top // search.cell[0], col - window.left // search.cell[1]
        relative = _normalize_powers([band.crop(window).power(search.grid.step) for band in bands])
        if len(relative) < 2:
            continue
        mean_band = Band(np.mean(relative, axis=0) * np.float32(faint["clutter_level"]), None, False, True)
        cells = mean_band.power((cell_size, cell_size))
        # The mean may peak elsewhere on the object, so only a cell over twice as bright is dominant.
        cells[row, col] *= 2
        seed, no_limits = np.array([[0, row, col]]), Levels(0.0, math.inf)
        joint = search.grow_objects(mean_band.pixels[None], cells[None], seed, no_limits, tuning.MIN_EVIDENCE)
        if not len(joint):
            continue
        # The bands' excesses over their clutter levels are additive.
        excess = joint["smooth_peak"] / joint["clutter_level"] - 1
        joint["smooth_peak"] = joint["clutter_level"] * (1 + len(relative) * excess)
        joint["bands"] = (1 << len(bands)) - 1
        for name in ("band", "band_peak", "echo"):
            joint[name] = faint[name]
        yield search.to_image_coordinates(joint, window.add_offset(tile.outer.top, tile.outer.left))


def _normalize_powers(powers: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Divide each band's power by its median, and drop the bands whose median is not positive."""
    samples = [sample[sample >= 0] for sample in (power[::3, ::3] for power in powers)]
    levels = [np.median(values) if values.size else 0 for values in samples]
    return [power / level for power, level in zip(powers, levels, strict=True) if level > 0]
