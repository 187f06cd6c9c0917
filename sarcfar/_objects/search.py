"""The search of a band's pixels for objects: prescreen, seed selection, region growing and box fit."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from sarcfar._base.arrays import Array
from sarcfar._base.scratch import get_scratch_buffer
from sarcfar._base.tiles import Pair, Tile, Window
from sarcfar._core.detectors import cfar
from sarcfar._objects import tuning
from sarcfar._objects.background import BLOCK_SIDE, Levels, find_uncensored_cells
from sarcfar._objects.band import Band
from sarcfar._objects.device import DeviceStack, Seeds
from sarcfar._objects.grid import PixelSize, SampleGrid
from sarcfar._objects.oriented_box import OBJECT_DTYPE, concatenate_records, shift_records
from sarcfar._objects.seeds import SEED_RADIUS, find_seeds
from sarcfar._objects.segmentation import grow_objects

WINDOW_METRES = (400.0, 200.0)
WINDOW_PIXELS = (96.0, 32.0)
"""The default guard and training widths."""

_GROWTH_METRES, _GROWTH_PIXELS = 600.0, 384.0  # the growth radius, unless the CFAR window is larger
_MAX_RADIUS = 512  # of the CFAR window, in cells
_NO_CLIPPING = np.empty(0, bool)
_GROUP_SCALE = 4  # in growth radii: the side of the squares whose seeds share one smoothed window


class ShipSearch:
    """The geometry of a search in images of one shape. Its result does not depend on the tiling.

    It uses three grids: the image's pixels; nearly square *samples* of one or more pixels, on which objects
    are measured; and *cells* of 1 x 1 or 2 x 2 samples, on which the CFAR prescreen runs.
    """

    def __init__(
        self, shape: Pair, pixel_size: PixelSize | None, guard: float | None, train: float | None, device: str
    ) -> None:
        self.device, self.grid = device, SampleGrid(pixel_size)
        self.cell_size = 1 if self.grid.unit >= tuning.COARSE_METRES else 2
        self.cell = (self.grid.step[0] * self.cell_size, self.grid.step[1] * self.cell_size)
        cell_length = self.grid.unit * self.cell_size

        defaults = WINDOW_METRES if pixel_size else WINDOW_PIXELS
        self.window = guard, train = guard or defaults[0], train or defaults[1]
        guard_cells, train_cells = max(2, round(guard / cell_length)), max(3, round(train / cell_length))
        self._outer_radius = max(guard_cells + train_cells, SEED_RADIUS)
        if self._outer_radius > _MAX_RADIUS:
            raise ValueError(
                f"guard + train must be at most {_MAX_RADIUS * cell_length:g}, got {guard:g} + {train:g}"
            )
        # In a chip smaller than the window, the guard shrinks so that the ring is not empty.
        self._guard_radius = min(guard_cells, max(shape[0] // self.cell[0], shape[1] // self.cell[1]) // 4)
        self.ring_cells = (2 * self._outer_radius + 1) ** 2 - (2 * self._guard_radius + 1) ** 2
        growth_length = _GROWTH_METRES if pixel_size else _GROWTH_PIXELS
        self._growth_radius = max(self._outer_radius, round(growth_length / cell_length))
        self.window_radii = sorted({self._outer_radius, self._growth_radius})
        self._max_length = tuning.MAX_LENGTH_METRES / self.grid.unit if pixel_size else math.inf
        self.step = (BLOCK_SIDE * self.cell[0], BLOCK_SIDE * self.cell[1])
        self.halo = self._round_up_to_blocks(self._growth_radius)
        self.ring_halo = self._round_up_to_blocks(self._outer_radius)

    def search_tile(
        self, band: Band, tile: Tile, factor: float, levels: Levels, min_evidence: float
    ) -> np.ndarray:
        """Return the object records with a seed in the core of `tile`, whose outer pixels are `band`."""
        bounds = Window.from_shape(band.pixels.shape)
        prescreen_window = tile.inner.add_margin(self.ring_halo, bounds)
        core = self.to_cells(tile.inner.add_offset(-prescreen_window.top, -prescreen_window.left))
        if self.device == "cpu":
            cells = band.crop(prescreen_window).power(self.cell, "cells")[None]
            seeds = self._find_host_seeds(cells, np.array([factor]), levels, core)
        else:
            uploaded = DeviceStack.from_band(band.crop(prescreen_window), self.device)
            seeds = self.find_device_seeds(uploaded, factor, levels, core).positions
        seeds[:, 1:] += self.to_cells(prescreen_window)[::2]
        records = []
        for group in _group_seeds(seeds, _GROUP_SCALE * self._growth_radius):
            window = self.get_growth_window(group[:, 1:], bounds)
            cropped = band.crop(window)
            group[:, 1:] -= self.to_cells(window)[::2]
            power, cells = cropped.power(self.grid.step, "samples"), cropped.power(self.cell, "cells")
            objects = self.grow_objects(power[None], cells[None], group, levels, min_evidence)
            records.append(
                self.to_image_coordinates(objects, window.add_offset(tile.outer.top, tile.outer.left))
            )
        return concatenate_records(records)

    def search_chips(
        self, chips: Band, cells: np.ndarray, factors: np.ndarray, levels: Levels, prescreened: Seeds | None
    ) -> np.ndarray:
        """Return the object records of a stack of chips, given their cells and their CFAR multipliers.

        `prescreened` holds the seeds for a multiplier of at most ``factors.min()``, if they are known.
        """
        core = Window.from_shape(cells.shape[1:])
        if prescreened is None and self.device != "cpu":
            uploaded = DeviceStack.from_band(chips, self.device)
            prescreened = self.find_device_seeds(uploaded, float(factors.min()), levels, core)
        if prescreened is None:
            seeds = self._find_host_seeds(cells, factors, levels, core)
        else:
            seeds = prescreened.positions[prescreened.ratios > factors[prescreened.positions[:, 0]]]
        if not len(seeds):
            return np.empty(0, OBJECT_DTYPE)
        return self.grow_objects(
            chips.power(self.grid.step, "samples"), cells, seeds, levels, tuning.MIN_EVIDENCE
        )

    def grow_objects(
        self,
        power: np.ndarray,
        cells: np.ndarray,
        seeds: np.ndarray,
        levels: Levels,
        min_evidence: float,
        is_clipped: np.ndarray = _NO_CLIPPING,
    ) -> np.ndarray:
        """Grow objects from `seeds`. With `is_clipped`, they are limited to the CFAR window's radius."""
        radii = (self._outer_radius, self._outer_radius if is_clipped.size else self._growth_radius)
        shape = power.shape[1:]
        max_region_size = min(((2 * self._growth_radius + 1) * self.cell_size) ** 2, math.prod(shape))
        workspace = (
            get_scratch_buffer("smooth", shape, np.float32),
            get_scratch_buffer("region", (max_region_size, 2), np.int32),
        )
        limits = (self.grid.aspect, self._max_length, *levels, min_evidence)
        return grow_objects(power, cells, seeds, self.cell_size, radii, *limits, *workspace, is_clipped)

    def get_growth_window(self, seeds: np.ndarray, bounds: Window) -> Window:
        """The pixels within `bounds` on which the objects at the cells `seeds`, (K, 2), can depend."""
        (rows, cols), (down, right) = self.cell, seeds.T.tolist()
        box = Window(min(down) * rows, (max(down) + 1) * rows, min(right) * cols, (max(right) + 1) * cols)
        return box.add_margin((self._growth_radius * rows, self._growth_radius * cols), bounds)

    def plan_windows(self, seeds: np.ndarray, radius: int, shape: Pair) -> tuple[np.ndarray, np.ndarray]:
        """Windows of `radius` cells around `seeds`, sorted by shape, and each seed's window index.

        The windows are rows for `DeviceStack.read_windows`. Nearby seeds share one if that saves pixels.
        """
        starts = np.maximum(seeds - radius, 0) * self.cell
        stops = np.minimum((seeds + 1 + radius) * self.cell, shape)
        squares = seeds // (_GROUP_SCALE * radius)
        keys, groups = np.unique(squares[:, 0] << 32 | squares[:, 1], return_inverse=True)
        group_starts, group_stops = np.full((len(keys), 2), shape), np.zeros((len(keys), 2), np.int64)
        np.minimum.at(group_starts, groups, starts)
        np.maximum.at(group_stops, groups, stops)
        separate_areas = np.bincount(groups, (stops - starts).prod(axis=1))
        is_shared = ((group_stops - group_starts).prod(axis=1) < separate_areas)[groups]
        starts[is_shared], stops[is_shared] = group_starts[groups[is_shared]], group_stops[groups[is_shared]]
        unique, window_indices = np.unique(np.hstack([stops - starts, starts]), axis=0, return_inverse=True)
        windows = np.column_stack([np.zeros(len(unique), np.int64), unique[:, 2:], unique[:, :2]])
        return windows, window_indices.ravel()

    def find_device_seeds(self, stack: DeviceStack, factor: float, levels: Levels, core: Window) -> Seeds:
        """Prescreen `stack` on its GPU, and return the seeds in the cells `core`."""
        apply_cfar = functools.partial(self._apply_cfar, factor=float(factor))
        return stack.find_seeds(self.cell, (self._guard_radius, self._outer_radius), levels, core, apply_cfar)

    def to_image_coordinates(self, records: np.ndarray, window: Window) -> np.ndarray:
        """Translate `records`, in place, from the coordinates of `window` to those of its image."""
        return shift_records(records, window.top // self.grid.step[0], window.left // self.grid.step[1])

    def _find_host_seeds(
        self, cells: np.ndarray, factors: np.ndarray, levels: Levels, core: Window
    ) -> np.ndarray:
        uncensored = find_uncensored_cells(cells, *levels)
        unique_factors = set(factors.tolist())
        if len(unique_factors) == 1:
            flagged = self._apply_cfar(cells, uncensored, *unique_factors)
        else:
            flagged = np.empty(cells.shape, bool)
            for factor in unique_factors:
                indices = np.flatnonzero(factors == factor)
                flagged[indices] = self._apply_cfar(cells[indices], uncensored[indices], factor)
        floor, saturation = levels
        return find_seeds(cells, uncensored, flagged, 2 * floor, saturation, self._outer_radius, core[:])

    def _apply_cfar(self, cells: Array, uncensored: Array, factor: float) -> Array:
        return cfar(
            cells,
            valid=uncensored,
            factor=factor,
            guard=self._guard_radius,
            train=self._outer_radius - self._guard_radius,
            scale="intensity",
            looks=1,
            axes=(1, 2),
            nodata=None,
        )

    def _round_up_to_blocks(self, cells: int) -> Pair:
        """The size in pixels of the smallest number of blocks that spans `cells`."""
        block_count = math.ceil(cells / BLOCK_SIDE)
        return block_count * self.step[0], block_count * self.step[1]

    def to_cells(self, window: Window) -> Window:
        """Convert `window`, whose top and left are aligned to cells, from pixels to cells."""
        (top, bottom, left, right), (rows, cols) = window, self.cell
        return Window(top // rows, math.ceil(bottom / rows), left // cols, math.ceil(right / cols))


def _group_seeds(seeds: np.ndarray, side: int) -> Iterator[np.ndarray]:
    """Group `seeds` by squares of `side` cells."""
    squares: dict[Pair, list[list[int]]] = {}
    for seed in seeds.tolist():
        squares.setdefault((seed[1] // side, seed[2] // side), []).append(seed)
    return map(np.array, squares.values())
