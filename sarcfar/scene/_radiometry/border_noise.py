"""Masking of the irregular noise strips at the sides of Sentinel-1 GRD images from before March 2018.

The strips are much darker than the sea, so sea pixels that they surround would be detected as ships.
"""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from sarcfar._base.jit import compile_kernel
from sarcfar._base.tiles import Window
from sarcfar.scene._io.pixel_stores import Patch, Store
from sarcfar.scene._scene import Scene

_FIRST_CLEAN_VERSION = 2.90  # of ESA's processor
_MIN_NOISE_WIDTH = 8  # pixels; a narrower run may be dark by chance, and is harmless
_MAX_NOISE_WIDTH = 1500  # pixels from the image's edge
_SEA_RUN_LENGTH = 128  # pixels after the noise that must be bright; longer than any ship
_MARGIN = _MAX_NOISE_WIDTH + _SEA_RUN_LENGTH
# In counts. The calmest sea is at the thermal noise floor, and the strips are below it.
_CO_POLARISED_LIMIT, _CROSS_POLARISED_LIMIT = 30.0, 18.0


def mask_border_noise(scene: Scene, software: str, is_cross_polarised: bool) -> Scene:
    """Return the `scene` of one measurement file with its border noise set to 0, the no-data value."""
    version = re.search(r"IPF (\d+\.\d+)", software)
    channel = scene.channels[0]
    if (version and float(version[1]) >= _FIRST_CLEAN_VERSION) or channel.dtype != np.uint16:
        return scene
    store = _BorderMaskedStore(channel.store, scene.shape[1], is_cross_polarised)
    return dataclasses.replace(scene, channels=(channel._replace(store=store), *scene.channels[1:]))


class _BorderMaskedStore(Store):
    """Measures the noise of each row from that row's ends, so results do not depend on the window."""

    def __init__(self, store: Store, width: int, is_cross_polarised: bool) -> None:
        self._store, self._width = store, width
        self._limit = _CROSS_POLARISED_LIMIT if is_cross_polarised else _CO_POLARISED_LIMIT
        self.is_sequential, self.is_striped = store.is_sequential, store.is_striped

    def read_patches(self, indexes: Sequence[int], window: Window, slot: int | None = None) -> list[Patch]:
        left, right, width = window.left, window.right, self._width
        if left < _MAX_NOISE_WIDTH:
            left, right = 0, max(right, min(_MARGIN, width))
        if right > width - _MAX_NOISE_WIDTH:
            left, right = min(left, max(width - _MARGIN, 0)), width
        if left < _MAX_NOISE_WIDTH:  # in a narrow image, the two margins overlap
            left = 0
        ((pixels, valid),) = self._store.read_patches([1], window._replace(left=left, right=right), slot)
        widths = np.zeros((2, len(pixels)), np.int64)
        if left == 0:
            _measure_noise_widths(pixels, self._limit, widths[0])
        if right == width:
            _measure_noise_widths(pixels[:, ::-1], self._limit, widths[1])
        for row in np.flatnonzero(widths.any(axis=0)):
            pixels[row, : widths[0, row]] = 0
            pixels[row, pixels.shape[1] - widths[1, row] :] = 0
        cols = slice(window.left - left, window.right - left)
        return [(pixels[:, cols], None if valid is None else valid[:, cols])]


@compile_kernel
def _measure_noise_widths(pixels: np.ndarray, limit: float, widths: np.ndarray) -> None:
    """Write the number of noise pixels at the start of each row to `widths`.

    The cumulative sum of (count - `limit`) has its minimum where the noise ends. The run is noise only if the
    following pixels are at least twice as bright; otherwise it is dark sea.
    """
    for row in range(pixels.shape[0]):
        line = pixels[row]
        excess, min_excess, end, valid_count, noise_count = 0.0, 0.0, 0, 0, 0
        for col in range(min(_MAX_NOISE_WIDTH, line.size)):
            if line[col]:
                excess += line[col] - limit
                valid_count += 1
            if excess < min_excess:
                min_excess, end, noise_count = excess, col + 1, valid_count
            elif excess > min_excess + 20 * limit:
                break
        if noise_count >= _MIN_NOISE_WIDTH:
            sea_threshold = 2 * (limit + min_excess / noise_count)
            sea_run = line[end : end + _SEA_RUN_LENGTH]
            bright_count = 0
            for value in sea_run:
                bright_count += value > sea_threshold
            if bright_count > 0.6 * _SEA_RUN_LENGTH:
                widths[row] = end
