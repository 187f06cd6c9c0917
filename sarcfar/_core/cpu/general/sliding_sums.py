"""Ring sums by sliding integral images, in integers, so that no rounding error accumulates.

Each column holds the sums of its part of the outer box, the guard box and the band above the guard. One
prefix sum along the row then gives every ring. Intermediate sums may overflow; the ring sums do not.

Integer amplitudes are squared, and their sums are exact. Floats are quantized to multiples of `unit`, a power
of two about 150 dB below the tile's maximum.
"""

from collections.abc import Callable

import numpy as np

from sarcfar._base.jit import compile_inline
from sarcfar._core.cpu.kernel_interface import RingTuple
from sarcfar._core.cpu.simd import (
    LANES,
    ROUNDING_BIAS,
    Lanes,
    broadcast_last_lane,
    cast,
    compute_prefix_sum,
    is_any_lane_set,
    is_float,
    load,
    load_bits,
    reinterpret,
    store,
)

OUTER, GUARD, UPPER = range(3)


def compute_margin(outer_cols: int) -> int:
    """Return the zero padding required on each side of a row of column sums."""
    return (2 * outer_cols + 4 * LANES) // LANES * LANES


@compile_inline
def get_row_index(plane: np.ndarray, y: int) -> int:
    """Return `y`, or the index of the plane's final zero row if `y` is outside the image."""
    zero_row = plane.shape[0] - 1
    return y if 0 <= y < zero_row else zero_row


@compile_inline
def _get_band_rows(ring: RingTuple, band: int) -> tuple[int, int]:
    """The first and last row of a band, relative to its pixel."""
    guard_rows, _, outer_rows, _ = ring
    if band == GUARD:
        return -guard_rows, guard_rows
    return -outer_rows, outer_rows if band == OUTER else -guard_rows - 1


@compile_inline
def _to_summand(value: Lanes, unit: float, squared: bool, like: np.ndarray | Lanes) -> Lanes:
    if not is_float(value):
        return cast(value, like) * cast(value, like)
    # This is the number of units plus a constant, which cancels between entering and leaving rows.
    wide = cast(value, np.float64)
    return cast(reinterpret((wide * wide if squared else wide) + unit * ROUNDING_BIAS, np.int64), like)


@compile_inline
def _update_values(
    column: np.ndarray, entering: np.ndarray, leaving: np.ndarray, width: int, unit: float, squared: bool
) -> bool:
    for x in range(0, width, LANES):
        new = _to_summand(load(entering, x), unit, squared, column)
        old = _to_summand(load(leaving, x), unit, squared, column)
        store(column, x, load(column, x) + (new - old))
    return True


@compile_inline
def _update_counts(
    column: np.ndarray, entering: np.ndarray, leaving: np.ndarray, width: int, unit: float, squared: bool
) -> bool:
    differs = load(entering, 0) != load(leaving, 0)
    for byte in range(LANES, (width + 7) // 8, LANES):
        differs |= load(entering, byte) != load(leaving, byte)
    if not is_any_lane_set(differs):  # the usual case away from borders and masks
        return False
    for x in range(0, width, LANES):
        store(
            column,
            x,
            load(column, x) + cast(load_bits(entering, x), column) - cast(load_bits(leaving, x), column),
        )
    return True


def _define_slide(update_column: Callable[..., bool]) -> Callable[..., None]:
    @compile_inline
    def slide_rings(
        plane: np.ndarray,
        y: int,
        restart: bool,
        width: int,
        ring: RingTuple,
        has_halves: bool,
        columns: np.ndarray,
        sums: np.ndarray,
        unit: float,
        squared: bool,
    ) -> None:
        """Write row `y`'s ring sums, or half-ring sums, to `sums`. Rows must be consecutive."""
        pad = (columns.shape[1] - sums.shape[1]) // 2
        changed = restart
        for band in range(3 if has_halves else 2):
            first, last = _get_band_rows(ring, band)
            column = columns[band]
            if restart:
                for x in range(0, len(column), LANES):
                    store(column, x, cast(0, column))
                rows = range(max(y + first, 0), min(y + last + 1, len(plane) - 1))
            else:
                rows = range(y + last, y + last + 1)
            for row in rows:
                leaving = plane[get_row_index(plane, -1 if restart else y + first - 1)]
                changed |= update_column(
                    column[pad:], plane[get_row_index(plane, row)], leaving, width, unit, squared
                )
        if changed:
            _scan_columns(columns, pad, width, ring, has_halves, sums, unit)

    return slide_rings


@compile_inline
def _store_sum(row: np.ndarray, x: int, total: Lanes, unit: float) -> None:
    value = cast(total, row)
    store(row, x, value * unit if is_float(value) else value)


@compile_inline
def _scan_columns(
    columns: np.ndarray,
    pad: int,
    width: int,
    ring: RingTuple,
    has_halves: bool,
    sums: np.ndarray,
    unit: float,
) -> None:
    _, guard_cols, _, outer_cols = ring
    outer, guard, upper, first, second = (
        columns[OUTER],
        columns[GUARD],
        columns[UPPER],
        sums[0],
        sums[min(1, len(sums) - 1)],
    )
    total_carry = left_carry = cast(0, outer)
    for x in range(-((outer_cols + LANES - 1) // LANES * LANES), width, LANES):
        index, target = pad + x, max(x, 0)  # the lead-in's results are overwritten
        outgoing = load(outer, index - outer_cols - 1) - load(guard, index - guard_cols - 1)
        change = compute_prefix_sum(
            load(outer, index + outer_cols) - load(guard, index + guard_cols) - outgoing
        )
        total = total_carry + change
        total_carry += broadcast_last_lane(change)
        if has_halves:
            change = compute_prefix_sum(load(outer, index - 1) - load(guard, index - 1) - outgoing)
            left = left_carry + change + load(upper, index)
            left_carry += broadcast_last_lane(change)
            _store_sum(first, target, left, unit)
            _store_sum(second, target, total - left, unit)
        else:
            _store_sum(first, target, total, unit)


slide_values = _define_slide(_update_values)
_slide_bits = _define_slide(_update_counts)


@compile_inline
def slide_counts(
    bits: np.ndarray,
    y: int,
    restart: bool,
    width: int,
    ring: RingTuple,
    has_halves: bool,
    columns: np.ndarray,
    counts: np.ndarray,
) -> None:
    """As `slide_values`, but counts set bits."""
    _slide_bits(bits, y, restart, width, ring, has_halves, columns, counts, 1.0, False)
