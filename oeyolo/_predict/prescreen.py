"""A permissive CFAR prescreen: the echoes of a patch, and the windows that the network must process."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

import sarcfar
from sarcfar.scene import Layer
from sarcfar.support import Pair, Window
from sarcfar.support.scenes import find_uncensored_cells

_PFA = 1e-5
_MIN_MULTIPLIER = 4.0  # 6 dB; real sea exceeds lower values far more often than speckle alone would
_RING_CELLS = 1000
_GUARD, _TRAIN = 20, 10  # cells
_DEFAULT_LOOKS = 4.0  # of a cell, where there is too little sea for an estimate
_TAIL_EXPONENT = 1.8  # from the level of one cell in 100 to that of one in 100,000, for gamma and K clutter
_MAX_TEXTURE_MULTIPLIER = 8.0
_MIN_SAMPLE_CELLS, _MIN_SAMPLE_COUNT = 2000, 4  # a chip may be mostly ship
_GROUND_OVER_SEA = 5.0
_MIN_GROUND_CELLS = 1500  # cells
_MARGIN_BLOCKS = 2
_MAX_WINDOW_FRACTION = 0.7  # of a patch; above this, the whole patch is one window


def compute_multiplier(layer: Layer, cell: Pair) -> float:
    """Return the ratio to its clutter above which a cell of this band is an echo.

    A spiky sea exceeds the multiplier of its looks thousands of times too often, so its tail is extrapolated
    from the 99th percentile of the smoothest sample. Land and ships can only make a sample rougher.
    """
    samples = [cells[cells > 0] for cells in (band.power(cell) for band in layer.samples)]
    tails = [np.quantile(cells, 0.99) / cells.mean() for cells in samples if cells.size >= _MIN_SAMPLE_CELLS]
    looks = max(layer.looks(cell) or _DEFAULT_LOOKS, 1.0)
    factor = float(sarcfar.multiplier(_PFA, _RING_CELLS, looks=looks))
    if len(tails) >= _MIN_SAMPLE_COUNT:
        factor = max(factor, min(float(min(tails)) ** _TAIL_EXPONENT, _MAX_TEXTURE_MULTIPLIER))
    return max(round(2 * factor) / 2, _MIN_MULTIPLIER)  # rounded, so that many scenes share a few CFAR plans


def find_echoes(cells: np.ndarray, layer: Layer, factor: float) -> np.ndarray:
    """True for the cells whose power is `factor` above their ring, or far above their neighbourhood.

    So that a bright ship or shore masks nothing beside it, the latter are censored from the rings, and the
    darkest of a ring's left, right, upper and lower halves is used.
    """
    floor, white = layer.levels
    uncensored = find_uncensored_cells(cells, floor, white)
    guard = min(_GUARD, max(cells.shape) // 4)
    run_cfar = functools.partial(
        sarcfar.cfar,
        factor=factor,
        guard=guard,
        train=_TRAIN,
        method="so",
        looks=1,
        scale="intensity",
        nodata=None,
    )
    flagged = run_cfar(cells, valid=uncensored) | run_cfar(cells.T, valid=uncensored.T).T
    return (flagged | ~uncensored) & (cells > 2 * floor)


def mask_bright_ground(cells: np.ndarray, sea: float) -> np.ndarray:
    """True in areas that are far brighter than the `sea` and larger than a ship: land, ice or rain."""
    bright = sarcfar.closing(cells > _GROUND_OVER_SEA * sea)
    if np.count_nonzero(bright) < _MIN_GROUND_CELLS:
        return np.zeros_like(bright)
    areas, _ = ndimage.label(bright)
    return sarcfar.dilate((np.bincount(areas.ravel()) >= _MIN_GROUND_CELLS)[areas] & bright)


def find_echo_windows(
    echoes: np.ndarray, cell: Pair, block: Pair, shape: Pair, core: Window
) -> Sequence[Window]:
    """Return windows of whole blocks around the echoes in `core` of a patch of `shape`, with a margin."""
    rows, cols = np.divmod(np.flatnonzero(echoes), echoes.shape[1])
    blocks = rows * cell[0] // block[0], cols * cell[1] // block[1]
    in_core = (rows * cell[0] >= core.top - cell[0]) & (rows * cell[0] < core.bottom)
    in_core &= (cols * cell[1] >= core.left - cell[1]) & (cols * cell[1] < core.right)
    if not in_core.any():
        return []
    has_echo = np.zeros((math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1])), bool)
    has_echo[blocks] = True
    groups, _ = ndimage.label(ndimage.maximum_filter(has_echo, 2 * _MARGIN_BLOCKS + 1))
    spans = ndimage.find_objects(groups)
    windows = []
    for group in np.unique(groups[blocks][in_core]):
        down, across = map(_blocks_to_pixel_span, spans[group - 1], block, shape)
        windows.append(Window(*down, *across))
    if sum(window.size for window in windows) > _MAX_WINDOW_FRACTION * math.prod(shape):
        return [Window.from_shape(shape)]
    return windows


def _blocks_to_pixel_span(blocks: slice, block: int, length: int) -> Pair:
    """Span an odd number of blocks, five or more, since torch repeats its setup for each new shape."""
    count = max(blocks.stop - blocks.start, 2 * _MARGIN_BLOCKS) | 1
    start = max(min(blocks.start, math.ceil(length / block) - count), 0)
    return start * block, min((start + count) * block, length)
