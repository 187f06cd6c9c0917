"""Per-block sums for clutter estimation.

Each SIMD lane processes a separate block, so there is no reduction across lanes, and a block's sums do not
depend on the other blocks in its vector.
"""

import numpy as np

from sarcfar._base.jit import compile_allocation_free, compile_inline
from sarcfar._core.cpu.simd import (
    LANES,
    Lanes,
    cast,
    load,
    load_within,
    multiply_add,
    prefetch,
    sqrt,
    store,
    to_bits,
    transpose_block,
    where,
)

# The statistics of each block: the summed contrast of the distant pairs, their count and its inverse square
# root; the vertical and the horizontal neighbours' fraction of the mean squared differences of neighbours
# plus distant pairs; the mean contrast of horizontal neighbours; and cell counts.
CONTRAST, PAIRS, INVERSE_ROOT_PAIRS, DOWN, ACROSS, NEAR_CONTRAST, CELLS, ZEROS, ADJACENT_ZEROS = range(9)
SUM_COUNT = 9

INDEPENDENT_LAG = 8
"""Cells at this distance are assumed to be independent."""

_MIN_PAIRS = 8  # blocks with fewer pairs are ignored
_MIN_VALUE, _MAX_VALUE = 1e-18, 1e18  # the range whose squares float32 can represent

Block = tuple[int, int, int, bool]
"""A block's row count, column count and row stride, and whether to compute `NEAR_CONTRAST`."""

Source = tuple[np.ndarray, np.ndarray, bool, float]
"""The flat pixels; their valid mask, or an empty array; whether they are amplitudes; and nodata, or NaN."""

Workspace = tuple[np.ndarray, np.ndarray]
"""The workspace for the blocks' amplitudes: one buffer with a row per lane, and one with a row per cell."""


@compile_allocation_free
def sum_blocks(
    source: Source,
    starts: np.ndarray,
    block: Block,
    prefetch_start: int,
    workspace: Workspace,
    sums: np.ndarray,
) -> None:
    """Write the sums of the blocks at `starts`, at most one per lane, to the first columns of `sums`.

    Unless `prefetch_start` is 0, the same number of pixels is prefetched from that index.
    """
    (by_block, by_cell), is_plain = workspace, True
    for lane in range(len(starts)):
        # Each call is specialized on its constant `is_plain`, so the first has no tests for zeros and nodata.
        if (
            len(source[1])
            or block[1] % LANES
            or not load_block(source, starts[lane], block, True, by_block[lane])
        ):
            is_plain &= load_block(source, starts[lane], block, False, by_block[lane])
    for first in range(0, block[0] * block[1], LANES):
        transpose_block(by_block[:, first:], by_cell[first:])
    if is_plain:
        _accumulate_sums(by_cell[0], block, True, (source[0], prefetch_start), sums)
    else:
        _accumulate_sums(by_cell[0], block, False, (source[0], prefetch_start), sums)


@compile_inline
def load_block(source: Source, start: int, block: Block, is_plain: bool, cells: np.ndarray) -> bool:
    """Copy a block's amplitudes to `cells`, with NaN for nodata. Return whether all are valid and above 0.

    `is_plain` assumes that they are, and that the block's width is a multiple of `LANES`.
    """
    (pixels, valid, is_amplitude, nodata), (rows, cols, pitch, _) = source, block
    in_range = cast(0, cells) == 0
    for row in range(rows):
        first, stop = start + row * pitch, start + row * pitch + cols
        for index in range(first, stop, LANES):
            value = cast(load(pixels, index) if is_plain else load_within(pixels, index, stop), cells)
            if not is_plain:
                is_valid = (
                    (value - value == 0) & (value != nodata) & (value >= (0 if is_amplitude else -np.inf))
                )
                if len(valid):
                    is_valid &= load_within(valid, index, stop) != 0
                value = where(is_valid, where(value > 0, value, 0), np.nan)
            in_range &= (value > _MIN_VALUE) & (value < _MAX_VALUE) & (value != nodata)
            store(cells, row * cols + index - first, value if is_amplitude else sqrt(value))
    return to_bits(in_range) == 2**LANES - 1


@compile_inline
def _compute_root_contrast(first: Lanes, second: Lanes) -> Lanes:
    """Return the signed square root of the contrast of two amplitudes."""
    return (first * first - second * second) / (first * first + second * second)


@compile_inline
def _add_square(total: tuple[Lanes, Lanes], value: Lanes, is_plain: bool) -> tuple[Lanes, Lanes]:
    """Add `value` to the (sum of squares, count) pair `total`, unless it is NaN."""
    squares, count = multiply_add(value, value, total[0]), total[1] + 1
    if is_plain:
        return squares, count
    return where(value == value, squares, total[0]), where(value == value, count, total[1])


@compile_inline
def _accumulate_sums(
    cells: np.ndarray, block: Block, is_plain: bool, prefetch_source: tuple[np.ndarray, int], sums: np.ndarray
) -> None:
    rows, cols, _, needs_near_contrast = block
    size, zero = rows * cols, cast(0, cells)
    # In a narrow block, the cells of a distant pair are in different rows.
    lag = INDEPENDENT_LAG if cols >= 2 * INDEPENDENT_LAG else INDEPENDENT_LAG // 2 * cols
    contrast = near = far = down = across = (zero, zero)
    valid = zeros = adjacent_zeros = ties = zero
    col = 0
    for index in range(size):
        cell, col = load(cells, index * LANES), col + 1 if col < cols else 1
        prefetch(prefetch_source[0], prefetch_source[1] + index * LANES if prefetch_source[1] else 0)
        below = right = zero + np.nan
        if index + lag < size:
            distant = load(cells, (index + lag) * LANES)
            contrast = _add_square(contrast, _compute_root_contrast(cell, distant), is_plain)
            far = _add_square(far, cell - distant, is_plain)
            ties = where(cell == distant, ties + 1, ties)
        if index + cols < size:
            below = load(cells, (index + cols) * LANES)
            down = _add_square(down, cell - below, is_plain)
        if col < cols:
            right = load(cells, (index + 1) * LANES)
            across = _add_square(across, cell - right, is_plain)
            if needs_near_contrast:
                near = _add_square(near, _compute_root_contrast(cell, right), is_plain)
        if not is_plain:
            valid = where(cell == cell, valid + 1, valid)
            zeros = where(cell == 0, zeros + 1, zeros)
            is_adjacent = (cell == 0) & ((below == 0) | (right == 0))
            adjacent_zeros = where(is_adjacent, adjacent_zeros + 1, adjacent_zeros)
    valid = zero + size if is_plain else valid

    is_speckle = (contrast[1] >= _MIN_PAIRS) & (2 * ties <= valid)  # not zero, saturated or filled
    pairs = where(is_speckle, contrast[1], 0)
    far_mean, down_mean, across_mean = far[0] / pairs, down[0] / down[1], across[0] / across[1]
    store(sums[CONTRAST], 0, where(is_speckle, contrast[0], 0))
    store(sums[PAIRS], 0, pairs)
    store(sums[INVERSE_ROOT_PAIRS], 0, 1 / sqrt(pairs))
    store(sums[DOWN], 0, down_mean / (down_mean + far_mean))
    store(sums[ACROSS], 0, across_mean / (across_mean + far_mean))
    store(sums[NEAR_CONTRAST], 0, near[0] / near[1])
    store(sums[CELLS], 0, valid)
    store(sums[ZEROS], 0, zeros)
    store(sums[ADJACENT_ZEROS], 0, adjacent_zeros)
