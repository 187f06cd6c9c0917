"""Sliding ring sums in 32-bit integers, on the four phases that `power_rows` describes.

Each column holds its sums over the rows of the outer box and of the guard box. One pixel to the right, a ring
gains two such sums and loses two, so one prefix sum along the row gives every ring. Intermediate sums may
overflow; the ring sums do not.

Three quantities are summed: the low parts of the powers, their high parts, and the valid-cell counts. The
last two change only near bright pixels, borders and masks, and are recomputed only there. Counts fit 16 bits,
so they have two phases, even and odd pixels, with twice the lanes.
"""

import numpy as np

from sarcfar._base.jit import compile_inline
from sarcfar._core.cpu.fused.power_rows import (
    EMPTY_SPAN,
    Span,
    Units,
    load_phases,
    merge_spans,
    prefetch_block,
    quantize_power,
    split_power,
)
from sarcfar._core.cpu.kernel_interface import RingTuple
from sarcfar._core.cpu.simd import (
    BLOCK,
    LANES,
    Lanes,
    broadcast_last_lane,
    cast,
    compute_prefix_sum,
    extract_first_lane,
    is_any_lane_set,
    load,
    load_block_bits,
    load_half_block,
    load_words,
    reinterpret,
    store,
)

# The workspace is a sequence of lines, each one phase of a row between zero margins. These constants index
# the first of four lines, or of eight for the column sums: four per box.
LOW_COLUMNS, HIGH_COLUMNS, COUNT_COLUMNS = 0, 8, 16
OUTER, GUARD = 0, 4
LOW_SUMS, HIGH_SUMS, COUNTS = 24, 28, 32
LINE_COUNT = 36

# A fixed length makes each line's offset a constant. This value distributes the lines over the cache sets.
LINE_LENGTH, _MARGIN = 1296, 256
MAX_WIDTH, MAX_RADIUS = 3072, 448
"""The maximum tile width and ring radius that the lines hold."""


@compile_inline
def compute_halo(ring: RingTuple) -> int:
    """Return the smallest multiple of `BLOCK` that exceeds the ring's column radius."""
    return (ring[3] + BLOCK) & -BLOCK


@compile_inline
def get_index(line: int, x: int) -> int:
    """Return the workspace index of column `x` in `line`."""
    return line * LINE_LENGTH + _MARGIN + (x >> 2)


@compile_inline
def _add_to_line(lines: np.ndarray, line: int, x: int, change: Lanes) -> None:
    store(lines, get_index(line, x), load_words(lines, get_index(line, x)) + change)


@compile_inline
def update_low_sums(
    lines: np.ndarray, box: int, entering: np.ndarray, leaving: np.ndarray, span: Span, units: Units
) -> None:
    """Add `entering` to a box's column sums and subtract `leaving`, in a `span` with no bright pixel."""
    for x in range(span[0], span[1], BLOCK):
        new, old = load_phases(entering, x), load_phases(leaving, x)
        for phase in range(4):
            change = quantize_power(new[phase], units) - quantize_power(old[phase], units)
            _add_to_line(lines, LOW_COLUMNS + box + phase, x, change)


@compile_inline
def update_split_sums(
    lines: np.ndarray, box: int, entering: np.ndarray, leaving: np.ndarray, span: Span, units: Units
) -> None:
    """As `update_low_sums`, for any powers."""
    for x in range(span[0], span[1], BLOCK):
        new, old = load_phases(entering, x), load_phases(leaving, x)
        for phase in range(4):
            (new_low, new_high) = split_power(new[phase], units)
            (old_low, old_high) = split_power(old[phase], units)
            _add_to_line(lines, LOW_COLUMNS + box + phase, x, new_low - old_low)
            _add_to_line(lines, HIGH_COLUMNS + box + phase, x, new_high - old_high)


@compile_inline
def update_counts(lines: np.ndarray, box: int, entering: np.ndarray, leaving: np.ndarray, width: int) -> Span:
    """As `update_low_sums`, for rows of validity bits. Returns the span in which they differ."""
    changed = EMPTY_SPAN
    for x in range(0, width, 8 * LANES):
        if is_any_lane_set(load(entering, x >> 3) != load(leaving, x >> 3)):
            changed = merge_spans(changed, (x, min(x + 8 * LANES, width)))
    for x in range(changed[0], changed[1], BLOCK):
        change = cast(load_block_bits(entering, x), np.uint8) - cast(load_block_bits(leaving, x), np.uint8)
        pairs = reinterpret(change + 1, np.uint16)
        for phase, step in enumerate((pairs & 0xFF, pairs >> 8)):
            index = get_index(COUNT_COLUMNS + box + phase, x)
            counts = reinterpret(load_words(lines, index), pairs) + step - 1
            store(lines, index, reinterpret(counts, lines))
    return changed


@compile_inline
def _load_shifted(lines: np.ndarray, first_line: int, x: int, shift: int) -> Lanes:
    """The columns that lie `shift` pixels to the right of phase 0 of the block at `x`."""
    return load_words(lines, get_index(first_line + (shift & 3), shift) + (x >> 2))


@compile_inline
def _compute_delta(lines: np.ndarray, columns: int, x: int, phase: int, ring: RingTuple) -> Lanes:
    """Return the difference between each ring sum of `phase` and that of its left neighbour."""
    (_, guard_cols, _, outer_cols), outer, guard = ring, columns + OUTER, columns + GUARD
    outer_delta = _load_shifted(lines, outer, x, phase + outer_cols) - _load_shifted(
        lines, outer, x, phase - outer_cols - 1
    )
    guard_delta = _load_shifted(lines, guard, x, phase + guard_cols) - _load_shifted(
        lines, guard, x, phase - guard_cols - 1
    )
    return outer_delta - guard_delta


@compile_inline
def sum_rings(
    lines: np.ndarray,
    columns: int,
    sums: int,
    changed: Span,
    width: int,
    ring: RingTuple,
    prefetch_row: np.ndarray,
) -> None:
    """Update the ring sums at line `sums` where the column sums at line `columns` have `changed`.

    This is the longest loop, so it also prefetches `prefetch_row`.
    """
    start, stop = changed[0] - compute_halo(ring), min(changed[1] + compute_halo(ring), width)
    carry = cast(extract_first_lane(load_words(lines, get_index(sums + 3, start - 1))), load_words(lines, 0))
    for x in range(start, stop, BLOCK):
        prefetch_block(prefetch_row, x + BLOCK)
        first, second = _compute_delta(lines, columns, x, 0, ring), _compute_delta(lines, columns, x, 1, ring)
        third, fourth = _compute_delta(lines, columns, x, 2, ring), _compute_delta(lines, columns, x, 3, ring)
        running = compute_prefix_sum((first + second) + (third + fourth))
        last = carry + running
        carry += broadcast_last_lane(running)
        middle = last - (third + fourth)
        for phase, total in enumerate((middle - second, middle, last - fourth, last)):
            store(lines, get_index(sums + phase, x), total)


@compile_inline
def _compute_count_delta(lines_uint16: np.ndarray, x: int, phase: int, ring: RingTuple) -> Lanes:
    """As `_compute_delta`, for counts."""
    (_, guard_cols, _, outer_cols), outer, guard = ring, COUNT_COLUMNS + OUTER, COUNT_COLUMNS + GUARD
    outer_delta = _load_shifted_counts(lines_uint16, outer, x, phase + outer_cols) - _load_shifted_counts(
        lines_uint16, outer, x, phase - outer_cols - 1
    )
    guard_delta = _load_shifted_counts(lines_uint16, guard, x, phase + guard_cols) - _load_shifted_counts(
        lines_uint16, guard, x, phase - guard_cols - 1
    )
    return outer_delta - guard_delta


@compile_inline
def _load_shifted_counts(lines_uint16: np.ndarray, first_line: int, x: int, shift: int) -> Lanes:
    """As `_load_shifted`, for counts."""
    return load_half_block(lines_uint16, 2 * get_index(first_line + (shift & 1), 0) + (shift >> 1) + (x >> 1))


@compile_inline
def count_rings(lines_uint16: np.ndarray, changed: Span, width: int, ring: RingTuple) -> None:
    """As `sum_rings`, for counts."""
    start, stop = changed[0] - compute_halo(ring), min(changed[1] + compute_halo(ring), width)
    carry = cast(lines_uint16[2 * get_index(COUNTS + 1, start) - 1], load_half_block(lines_uint16, 0))
    for x in range(start, stop, BLOCK):
        even = _compute_count_delta(lines_uint16, x, 0, ring)
        odd = _compute_count_delta(lines_uint16, x, 1, ring)
        running = compute_prefix_sum(even + odd)
        store(lines_uint16, 2 * get_index(COUNTS, x), carry + running - odd)
        store(lines_uint16, 2 * get_index(COUNTS + 1, x), carry + running)
        carry += broadcast_last_lane(running)
