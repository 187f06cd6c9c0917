"""Thresholds a row of pixels against the ring sums of `column_sums`.

Each pixel is compared in float32 with an upper and a lower bound on its threshold. The few between the bounds
are decided in float64, as in the general kernels. Where quantization could change even that decision, the
ring is summed cell by cell.
"""

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_inline
from sarcfar._core.cpu.fused import column_sums
from sarcfar._core.cpu.fused.column_sums import COUNTS, HIGH_SUMS, LOW_SUMS, compute_halo, get_index
from sarcfar._core.cpu.fused.power_rows import (
    Span,
    Units,
    can_be_bright,
    get_power,
    is_quantized,
    load_phases,
)
from sarcfar._core.cpu.kernel_interface import Bounds, RingTuple
from sarcfar._core.cpu.simd import (
    BLOCK,
    Lanes,
    cast,
    count_trailing_zeros,
    expect_false,
    load_words,
    multiply_add,
    reinterpret,
    store,
    store_bits,
    to_bits,
    where,
)

# Additional workspace lines: the bounds on the multiplier of each pixel's ring sum.
_LOWER_BOUNDS, _UPPER_BOUNDS, LINE_COUNT = (column_sums.LINE_COUNT + offset for offset in (0, 4, 8))

FLOAT32_FAILURE = 2**40
"""`threshold_row` returns at least this value for a row that is outside the range of float32."""


@compile_inline
def get_slot(rows: np.ndarray, y: int, height: int) -> int:
    """Return the circular-buffer slot of row `y`. Rows outside the image map to the final zero row."""
    zero_slot = len(rows) - 1
    return y & (zero_slot - 1) if 0 <= y < height else zero_slot


@compile_inline
def _load_sums(lines: np.ndarray, line: int, x: int) -> Lanes:
    return cast(reinterpret(load_words(lines, get_index(line, x)), np.int32), np.float32)


@compile_inline
def _load_floats(lines: np.ndarray, line: int, x: int) -> Lanes:
    return reinterpret(load_words(lines, get_index(line, x)), np.float32)


@compile_inline
def bound_multipliers(
    lines: np.ndarray, cell_count: int, bounds: Bounds, changed: Span, width: int, ring: RingTuple
) -> None:
    """Update the bounds where the counts have `changed`. An empty ring's are non-finite: no detection."""
    min_multiplier, _, high, slope = bounds
    start, stop = max(changed[0] - compute_halo(ring), 0), min(changed[1] + compute_halo(ring), width)
    for x in range(start, stop, BLOCK):
        for phase in range(4):
            pairs = load_words(lines, get_index(COUNTS + (phase & 1), x))
            cells = cast(reinterpret(pairs >> 16 if phase & 2 else pairs & 0xFFFF, np.int32), np.float32)
            inverse_count = 1 / cells
            upper_bound = (
                multiply_add((cell_count - cells) * inverse_count, min(slope, 1e30), high) * inverse_count
            )
            store(
                lines, get_index(_LOWER_BOUNDS + phase, x), reinterpret(inverse_count * min_multiplier, lines)
            )
            store(lines, get_index(_UPPER_BOUNDS + phase, x), reinterpret(upper_bound, lines))


@compile_inline
def threshold_row(
    rows: np.ndarray,
    y: int,
    height: int,
    width: int,
    lines: np.ndarray,
    table: np.ndarray,
    ring: RingTuple,
    units: Units,
    detections: np.ndarray,
    budget: int,
) -> int:
    """Set the bits of row `y`'s detections, and return the number of cells summed individually.

    It returns early, with the row incomplete, as soon as that number exceeds `budget`.
    """
    row, max_error, summed_cells = rows[get_slot(rows, y, height)], len(table) * units[0] / 2, 0
    for x in range(0, width, BLOCK):
        powers = load_phases(row, x)
        certain = possible = cast(0, load_words(lines, 0))
        for phase in range(4):
            power, total = cast(powers[phase], np.float32), _load_sums(lines, LOW_SUMS + phase, x)
            if is_quantized(rows):
                total *= units[0]
            if can_be_bright(rows):
                total = multiply_add(_load_sums(lines, HIGH_SUMS + phase, x), units[1], total)
            low = high = total
            if is_quantized(rows):
                low, high = where(total - max_error > 0, total - max_error, 0), total + max_error
            # Each phase writes a different byte of the lane, which restores pixel order.
            byte = cast(0x80 << 8 * phase, certain)
            certain |= where(power > high * _load_floats(lines, _UPPER_BOUNDS + phase, x), byte, 0)
            possible |= where(power > low * _load_floats(lines, _LOWER_BOUNDS + phase, x), byte, 0)
        flagged = reinterpret(certain, np.int8) < 0
        store_bits(detections, x, flagged)
        undecided = to_bits(flagged) ^ to_bits(reinterpret(possible, np.int8) < 0)
        if expect_false(undecided != 0):
            while undecided:
                col, undecided = x + count_trailing_zeros(undecided), undecided & (undecided - 1)
                summed_cells += _threshold_pixel(
                    rows, y, col, height, width, lines, table, ring, units, detections
                )
                if summed_cells > budget:
                    return summed_cells
    return summed_cells


@compile_inline
def _threshold_pixel(
    rows: np.ndarray,
    y: int,
    x: int,
    height: int,
    width: int,
    lines: np.ndarray,
    table: np.ndarray,
    ring: RingTuple,
    units: Units,
    detections: np.ndarray,
) -> int:
    """Threshold one pixel in float64. Returns as `threshold_row`."""
    phase, summed_cells = x & 3, 0
    cells = np.int64(lines[get_index(COUNTS + (x & 1), x)]) >> 8 * (x & 2) & 0xFFFF
    power = get_power(rows[get_slot(rows, y, height)], x)
    total = float(
        np.int32(lines[get_index(LOW_SUMS + phase, x)]) * units[0]
        + np.int32(lines[get_index(HIGH_SUMS + phase, x)]) * units[1]
    )
    if is_quantized(rows) and abs(power * cells - table[cells] * total) <= table[cells] * cells * units[0]:
        total = _sum_ring(rows, y, x, height, width, ring)
        summed_cells = len(table) if min(power, total or power) > codes.SINGLE_LOW else FLOAT32_FAILURE
    detections[x >> 3] |= (power * cells > table[cells] * total) << (x & 7)
    return summed_cells


@compile_inline
def _sum_ring(rows: np.ndarray, y: int, x: int, height: int, width: int, ring: RingTuple) -> float:
    guard_rows, guard_cols, outer_rows, outer_cols = ring
    total = 0.0
    for row in range(y - outer_rows, y + outer_rows + 1):
        for col in range(max(x - outer_cols, 0), min(x + outer_cols + 1, width)):
            if abs(row - y) > guard_rows or abs(col - x) > guard_cols:
                total += get_power(rows[get_slot(rows, row, height)], col)
    return total
