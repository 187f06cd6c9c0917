"""The ordered-statistic detector.

A pixel is a detection if at least `rank` of its ring's cells are below power / multiplier, which needs a
count and no sort. A prescreen avoids most counts: a sliding count of the cells below a pivot shows where the
ordered statistic is at least the pivot, and there every pixel below multiplier x pivot is rejected.
"""

import numpy as np

from sarcfar._base.jit import compile_allocation_free, compile_inline
from sarcfar._core.cpu.general.sliding_sums import slide_counts
from sarcfar._core.cpu.general.threshold_rules import RuleTuple, TileArguments, look_up_table
from sarcfar._core.cpu.kernel_interface import RingTuple, compile_cpu_kernel
from sarcfar._core.cpu.simd import (
    LANES,
    Lanes,
    broadcast_last_lane,
    cast,
    compute_prefix_sum,
    count_trailing_zeros,
    extract_first_lane,
    load,
    load_bits,
    reduce_max,
    store,
    store_bits,
    where,
)

_INFINITY = float("inf")
_INFINITY_BITS = int(np.float64(_INFINITY).view(np.int64))
_MAX_LINEAR_PASSES = 64  # equal to the cost of bisection
_CELLS_PER_CALL = 2**28  # about a tenth of a second


@compile_cpu_kernel(readonly_count=0)
def mark_cells(
    values: np.ndarray, valid: np.ndarray, width: int, pivots: np.ndarray, below: np.ndarray
) -> None:
    """Set the bits of the valid cells below each image's pivot, and make the invalid cells infinite."""
    for image in range(len(values)):
        for y in range(values.shape[1] - 1):
            row, valid_bits, bits = values[image, y], valid[image, y], below[image, y]
            for x in range(0, width, LANES):
                value = where(load_bits(valid_bits, x), load(row, x), _INFINITY)
                store(row, x, value)
                store_bits(bits, x, value < pivots[image])


@compile_inline
def _sum_lanes(value: Lanes) -> int:
    return extract_first_lane(broadcast_last_lane(compute_prefix_sum(value)))


@compile_inline
def _gather_ring(plane: np.ndarray, y: int, x: int, width: int, ring: RingTuple, cells: np.ndarray) -> int:
    """Copy the ring's cells to `cells`, pad them with infinities, and return how many there are."""
    guard_rows, guard_cols, outer_rows, outer_cols = ring
    size = 0
    for row in range(max(y - outer_rows, 0), min(y + outer_rows + 1, len(plane) - 1)):
        is_guard_row = abs(row - y) <= guard_rows
        for side in range(2 if is_guard_row else 1):
            start = max(x + guard_cols + 1 if side else x - outer_cols, 0)
            stop = min(x - guard_cols if is_guard_row and not side else x + outer_cols + 1, width)
            for index in range(start, stop, LANES):
                store(cells, size + index - start, load(plane[row], index))
            size += max(stop - start, 0)
    store(cells, size, cast(_INFINITY, cells))
    return size


@compile_inline
def _count_below(cells: np.ndarray, size: int, multiplier: float, level: float) -> int:
    count = cast(0, np.int64)
    for index in range(0, size, LANES):
        count += cast(load(cells, index) * multiplier < level, count)
    return _sum_lanes(count)


@compile_allocation_free
def _select_by_rank(cells: np.ndarray, size: int, rank: int, estimate: float) -> tuple[float, int]:
    """Return the `rank`-th smallest of `cells`, and the number of passes over them.

    The search steps through the values from `estimate`, which is close if it is a neighbouring ring's result.
    After `_MAX_LINEAR_PASSES` it bisects the range of all floats.
    """
    downward, passes = _count_below(cells, size, 1.0, estimate) >= rank, 1
    while passes < _MAX_LINEAR_PASSES:
        # Downward: the maximum cell below `estimate`. Upward: the minimum cell not below it.
        best = cast(-_INFINITY, cells)
        for index in range(0, size, LANES):
            cell = load(cells, index)
            candidate = (
                where(cell < estimate, cell, best) if downward else where(cell < estimate, best, 0 - cell)
            )
            best = where(candidate > best, candidate, best)
        nearest = abs(reduce_max(best))
        estimate = nearest if downward else np.nextafter(nearest, _INFINITY)
        below, passes = _count_below(cells, size, 1.0, estimate), passes + 2
        if (below < rank) == downward or nearest == _INFINITY:
            return nearest, passes
    low, high = 0, _INFINITY_BITS  # non-negative floats are ordered like their bit patterns
    while high - low > 1:
        middle = low + (high - low) // 2
        reaches_rank = _count_below(cells, size, 1.0, np.int64(middle).view(np.float64)) >= rank
        low, high = (low, middle) if reaches_rank else (middle, high)
    return np.int64(low if _count_below(cells, size, 1.0, _INFINITY) >= rank else high).view(
        np.float64
    ), passes + 64


@compile_cpu_kernel(readonly_count=0)
def run_ordered_statistic(
    tile: TileArguments,
    rule: RuleTuple,
    count_workspace: tuple[np.ndarray, np.ndarray],
    below: np.ndarray,
    pivots: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    progress: np.ndarray,
) -> bool:
    """Threshold a tile that `mark_cells` has processed, and return whether it is complete.

    This can take minutes, and Python handles SIGINT only between calls. So a call returns after
    `_CELLS_PER_CALL` cells, and the next resumes from `progress`: the image, row and column, initially 0.
    """
    valid, top, width, ring, bits, thresholds = tile
    (count_columns, counts), visited_cells = count_workspace, 0
    image, step, start = progress[0], progress[1], progress[2]
    while image < len(values):
        y, plane, estimate = top + step, values[image], pivots[image]
        if start == 0:
            slide_counts(valid[image], y, step == 0, width, ring, False, count_columns[0], counts[0])
        if start == 0 and not thresholds.shape[2]:
            slide_counts(below[image], y, step == 0, width, ring, False, count_columns[1], counts[1])
            _mark_candidates(rule, plane[y], valid[image, y], width, counts, pivots[image], bits[image, step])
        x = start if thresholds.shape[2] else _find_next_bit(bits[image, step], start, width)
        while x < width:
            count, size = counts[0, 0, x], _gather_ring(plane, y, x, width, ring, cells)
            multiplier, rank = rule[1][count], int(rule[2][count])
            if thresholds.shape[2]:
                estimate, passes = _select_by_rank(cells, size, rank, estimate) if count else (estimate, 0)
                thresholds[image, step, x] = multiplier * estimate
                visited_cells += size * passes
            elif _count_below(cells, size, multiplier, plane[y, x]) < rank:
                bits[image, step, x >> 3] ^= 1 << (x & 7)
            visited_cells += size
            if visited_cells > _CELLS_PER_CALL:
                progress[0], progress[1], progress[2] = image, step, x + 1
                return False
            x = x + 1 if thresholds.shape[2] else _find_next_bit(bits[image, step], x + 1, width)
        image, step, start = (image, step + 1, 0) if step + 1 < bits.shape[1] else (image + 1, 0, 0)
    return True


@compile_inline
def _mark_candidates(
    rule: RuleTuple,
    powers: np.ndarray,
    valid: np.ndarray,
    width: int,
    counts: np.ndarray,
    pivot: float,
    detections: np.ndarray,
) -> None:
    """Set the bits of the pixels that pass the prescreen against `pivot`."""
    _, table, ranks, _, _ = rule
    for x in range(0, width, LANES):
        power, count = load(powers, x), load(counts[0, 0], x)
        unbounded = cast(load(counts[1, 0], x), ranks) >= look_up_table(ranks, count)
        possible = load_bits(valid, x) & (power > 0) & (count > 0)
        store_bits(detections, x, possible & (unbounded | (power > look_up_table(table, count) * pivot)))


@compile_inline
def _find_next_bit(bits: np.ndarray, x: int, width: int) -> int:
    """The first set bit from `x` on; at least `width` if there is none."""
    while x < width:
        remaining_bits = np.int64(bits[x >> 3]) >> (x & 7)
        if remaining_bits:
            return x + count_trailing_zeros(remaining_bits)
        x = (x | 7) + 1
    return x
