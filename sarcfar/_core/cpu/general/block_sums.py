"""Window and ring sums without subtraction.

A sliding sum of floats retains the rounding error of every large value that has passed through it. Here a sum
includes only the cells of its window. Vertically, a window is the suffix of one block plus the prefix of the
next, at a cost independent of its length. Horizontally, it is built from sums of 4, 16, ... cells.
"""

import numpy as np

from sarcfar._base.jit import compile_allocation_free, compile_inline
from sarcfar._core.cpu.general.sliding_sums import get_row_index
from sarcfar._core.cpu.kernel_interface import RingTuple
from sarcfar._core.cpu.simd import LANES, Lanes, cast, load, store

# Rows of scratch that `sum_rings` uses.
UPPER, MIDDLE, LOWER, BANDS, FULL, BAND_SUMS, FULL_SUMS, WORKSPACE, LINE_COUNT = range(9)


def compute_margin(outer_cols: int) -> int:
    """Return the zero padding required to the left of a line; three times as much follows it."""
    return (outer_cols + 2 * LANES) // LANES * LANES


@compile_inline
def _load_summand(row: np.ndarray, x: int, squared: bool, like: np.ndarray | Lanes) -> Lanes:
    value = cast(load(row, x), like)
    return value * value if squared else value


@compile_allocation_free
def sum_column_windows(
    plane: np.ndarray, top: int, step: int, width: int, squared: bool, state: np.ndarray, out: np.ndarray
) -> None:
    """Sum ``len(state) - 1`` rows from `top` on into `out`. `step` counts the calls, each one row lower."""
    length = len(state) - 1
    if length == 0:
        return
    phase, head = step % length, state[length]
    if phase == 0:
        for x in range(0, width, LANES):
            store(head, x, cast(0, head))
            store(state[length - 1], x, cast(0, head))
        for k in range(length - 2, -1, -1):
            row, next_tail, tail = plane[get_row_index(plane, top + k)], state[k + 1], state[k]
            for x in range(0, width, LANES):
                store(tail, x, load(next_tail, x) + _load_summand(row, x, squared, tail))
    row, tail = plane[get_row_index(plane, top + length - 1)], state[phase]
    for x in range(0, width, LANES):
        total = load(head, x) + _load_summand(row, x, squared, head)
        store(head, x, total)
        store(out, x, total + load(tail, x))


@compile_inline
def _add_taps(
    source: np.ndarray, first: int, stride: int, tap_count: int, accumulate: bool, count: int, out: np.ndarray
) -> None:
    for x in range(0, count, 2 * LANES):
        sum0, sum1 = (load(out, x), load(out, x + LANES)) if accumulate else (cast(0, out), cast(0, out))
        index = x + first
        for _ in range(tap_count):
            sum0 += load(source, index)
            sum1 += load(source, index + LANES)
            index += stride
        store(out, x, sum0)
        store(out, x + LANES, sum1)


@compile_allocation_free
def sum_row_windows(
    line: np.ndarray, length: int, stride: int, count: int, workspace: np.ndarray, out: np.ndarray
) -> None:
    """``out[x] = sum(line[x::stride][:length])`` for x < `count`; the inputs are 0 past `count`."""
    source, offset = line, 0
    while length > 10:
        if length % 4:
            _add_taps(source, offset, stride, length % 4, offset > 0, count, out)
            offset += length % 4 * stride
        for x in range(0, count, LANES):
            pair = load(source, x) + load(source, x + stride)
            store(workspace, x, pair + (load(source, x + 2 * stride) + load(source, x + 3 * stride)))
        source, stride, length = workspace, 4 * stride, length // 4
    _add_taps(source, offset, stride, length, offset > 0, count, out)


@compile_allocation_free
def sum_rings(
    plane: np.ndarray,
    y: int,
    step: int,
    width: int,
    ring: RingTuple,
    squared: bool,
    has_halves: bool,
    state: np.ndarray,
    lines: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write row `y`'s ring sums to ``sums[0]``, or its half-ring sums to ``sums[:2]``."""
    guard_rows, guard_cols, outer_rows, outer_cols = ring
    upper, middle, lower, bands, full = lines[UPPER], lines[MIDDLE], lines[LOWER], lines[BANDS], lines[FULL]
    band_size = outer_rows - guard_rows + 1
    sum_column_windows(plane, y - outer_rows, step, width, squared, state[:band_size], upper)
    sum_column_windows(
        plane, y + guard_rows + 1, step, width, squared, state[band_size : 2 * band_size], lower
    )
    sum_column_windows(plane, y - guard_rows, step, width, squared, state[2 * band_size :], middle)

    # Within the guard's columns the ring is the upper and lower bands; beside them, the full height.
    pad = (lines.shape[1] - sums.shape[1]) // 4
    for x in range(0, width, LANES):
        band_sum = load(upper, x) + load(lower, x)
        store(bands, pad + x, band_sum)
        store(full, pad + x, band_sum + load(middle, x))
    band_sums, full_sums, first, second = lines[BAND_SUMS], lines[FULL_SUMS], sums[0], sums[-1]
    sum_row_windows(bands, guard_cols, 1, pad + width, lines[WORKSPACE], band_sums)
    sum_row_windows(full, outer_cols - guard_cols, 1, pad + width, lines[WORKSPACE], full_sums)
    for x in range(0, width, LANES):
        index = pad + x
        left = load(band_sums, index - guard_cols) + load(full_sums, index - outer_cols) + load(upper, x)
        right = load(band_sums, index + 1) + load(full_sums, index + guard_cols + 1) + load(lower, x)
        if has_halves:
            store(first, x, left)
            store(second, x, right)
        else:
            store(first, x, left + right)
