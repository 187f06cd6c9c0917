"""The ship search of arrays in GPU memory.

The prescreen runs on the device. Only the clutter samples and the windows around seeds are copied to the
host, as raw pixels, where the CPU kernels measure them. So the measurements equal those of a host array.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from sarcfar._base import tiles
from sarcfar._base.threads import get_threads, run_parallel
from sarcfar._objects import tuning
from sarcfar._objects.background import Levels
from sarcfar._objects.band import Band
from sarcfar._objects.detection import Detection
from sarcfar._objects.device import DeviceStack, Seeds
from sarcfar._objects.finder import ShipFinder, compute_min_factor
from sarcfar._objects.layer import SAMPLE_COUNT
from sarcfar._objects.oriented_box import concatenate_records
from sarcfar._objects.search import ShipSearch

_MAX_TILE_CELLS = 1 << 27  # The prescreen needs 7 bytes of device memory per cell.
_MAX_TILE_COLS = 1 << 15  # in cells
_MAX_TRANSFER_PIXELS = 1 << 26
_TASK_PIXELS = 1 << 19  # per task of a host thread, so that its workspace stays in the cache


def read_sample_patches(image: DeviceStack) -> Iterator[Band]:
    """Yield the windows from which clutter is estimated. One transfer suffices unless many are invalid."""
    windows = tiles.select_sample_windows(tiles.Window.from_shape(image.pixels.shape[1:]))
    for batch in itertools.batched(windows, SAMPLE_COUNT):
        table = np.array([(0, window.top, window.left, *window.shape) for window in batch])
        for pixels, valid in image.read_windows(table):
            for index in range(len(pixels)):
                yield Band.of(pixels[index], None if valid is None else valid[index], image.pixel_format)


def find_image_candidates(image: DeviceStack, finder: ShipFinder, levels: Levels) -> list[np.ndarray]:
    """The candidates in a stack of one image, for `ShipFinder.merge`."""
    search, shape = finder.search, tuple(image.pixels.shape[1:])
    tile_cols = min(-(-shape[1] // search.cell[1]), _MAX_TILE_COLS)
    tile_size = (_MAX_TILE_CELLS // tile_cols * search.cell[0], tile_cols * search.cell[1])
    tile_seeds = []
    for tile in tiles.split_into_tiles(shape, tile_size, search.ring_halo, search.step):
        outer, core = image.crop(slice(None), *tile.outer.slices), search.to_cells(tile.inner)
        positions = search.find_device_seeds(outer, finder.factors[0], levels, core).positions
        tile_seeds.append(positions[:, 1:] + search.to_cells(tile.outer)[::2])
    seeds, candidates = np.concatenate(tile_seeds), []
    # Most objects fit the CFAR window, which can have a ninth of the area that the largest ones need.
    for radius in search.window_radii:
        if len(seeds):
            objects, seeds = _measure_seeds(image, search, seeds, radius, levels)
            candidates.append(objects)
    return candidates


def _measure_seeds(
    image: DeviceStack, search: ShipSearch, seeds: np.ndarray, radius: int, levels: Levels
) -> tuple[np.ndarray, np.ndarray]:
    """The objects within `radius` cells of `seeds`, and the seeds whose objects need a larger window."""
    windows, window_indices = search.plan_windows(seeds, radius, tuple(image.pixels.shape[1:]))
    order = window_indices.argsort(kind="stable")
    positions = np.column_stack([window_indices, seeds - windows[window_indices, 1:3] // search.cell])[order]
    candidates, is_clipped = [], np.zeros(len(seeds), bool)

    def measure_windows(first: int, band: Band) -> None:
        power, cells = band.power(search.grid.step, "samples"), band.power(search.cell, "cells")
        span = _slice_images(positions, first, len(power))
        clipped = is_clipped[span] if radius < search.window_radii[-1] else is_clipped[:0]
        selected = positions[span] - (first, 0, 0)
        objects = search.grow_objects(power, cells, selected, levels, tuning.MIN_EVIDENCE, clipped)
        down, right = (windows[first + objects["image"].astype(int), 1:3] // search.grid.step).T
        for names, offset in (("row peak_row top bottom", down), ("col peak_col left right", right)):
            for name in names.split():
                objects[name] += offset
        objects["image"] = 0
        candidates.append(objects)

    _process_windows(image, windows, measure_windows)
    return concatenate_records(candidates), seeds[order[is_clipped]]


def detect_in_chips(
    chips: DeviceStack, finder: ShipFinder, levels: Levels, keep_rejected: bool
) -> list[list[Detection]]:
    """The ships in each image of a stack of small ones.

    A chip's CFAR multiplier depends on its own looks. So the prescreen uses the lowest possible multiplier,
    and only the chips that have a seed are copied to the host, where their own multiplier is applied.
    """
    search, (count, height, width) = finder.search, chips.pixels.shape
    core = search.to_cells(tiles.Window(0, height, 0, width))
    ships: list[list[Detection]] = [[] for _ in range(count)]

    def search_batch(start: int, batch: DeviceStack) -> None:
        positions, ratios = search.find_device_seeds(batch, compute_min_factor(finder), levels, core)
        chip_indices, positions[:, 0] = np.unique(positions[:, 0], return_inverse=True)

        def measure_chips(first: int, band: Band) -> None:
            chip_count = len(band.pixels)
            span = _slice_images(positions, first, chip_count)
            seeds = Seeds(positions[span] - (first, 0, 0), ratios[span])
            merged = finder.merge_chips(finder.find_in_chips(band, levels, seeds), chip_count, keep_rejected)
            for index, detections in enumerate(merged, first):
                ships[start + chip_indices[index]] = detections

        windows = np.tile([0, 0, 0, height, width], (len(chip_indices), 1))
        windows[:, 0] = chip_indices
        _process_windows(batch, windows, measure_chips)

    batch_size = _MAX_TILE_CELLS // core.size
    for start in range(0, count, batch_size):
        search_batch(start, chips.crop(slice(start, start + batch_size)))
    return ships


def _slice_images(positions: np.ndarray, first: int, count: int) -> slice:
    """The rows of `positions`, which is sorted by image index, that belong to `count` images from `first`."""
    return slice(*positions[:, 0].searchsorted([first, first + count]))


def _process_windows(image: DeviceStack, windows: np.ndarray, process: Callable[[int, Band], None]) -> None:
    """Read `windows` in batches, and call ``process(index of the first, stack)`` on them in parallel."""

    def run_task(task: tuple[int, np.ndarray, np.ndarray | None]) -> None:
        first, pixels, valid = task
        process(first, Band.of(pixels, valid, image.pixel_format))

    batch_indices = np.cumsum(windows[:, 3] * windows[:, 4]) // _MAX_TRANSFER_PIXELS
    first = 0
    for batch in np.split(windows, np.flatnonzero(np.diff(batch_indices)) + 1):
        tasks = []
        for pixels, valid in image.read_windows(batch):
            step = max(_TASK_PIXELS // pixels[0].size, 1)
            for start in range(0, len(pixels), step):
                span = slice(start, start + step)
                tasks.append((first + start, pixels[span], None if valid is None else valid[span]))
            first += len(pixels)
        run_parallel(run_task, tasks, get_threads())
