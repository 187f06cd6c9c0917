"""The fused kernel: cell-averaging masks for uint8, uint16 and float32 in a single pass over a tile.

Only a window's height of rows is buffered, so the working set stays in the L1 and L2 caches. `power_rows`
lays the rows out, `column_sums` sums the rings and `thresholding` makes the decisions.

Floats are quantized to multiples of a unit far below the clutter. The unit changes when a pixel overflows it
or the clutter underflows it. A tile that no unit can represent falls back to the general kernels.
"""

import math

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_inline
from sarcfar._base.scratch import get_scratch_buffer
from sarcfar._core.cpu.fused.column_sums import (
    GUARD,
    HIGH_COLUMNS,
    HIGH_SUMS,
    LINE_LENGTH,
    LOW_COLUMNS,
    LOW_SUMS,
    OUTER,
    compute_halo,
    count_rings,
    get_index,
    sum_rings,
    update_counts,
    update_low_sums,
    update_split_sums,
)
from sarcfar._core.cpu.fused.power_rows import (
    EMPTY_SPAN,
    POWER_DTYPES,
    Units,
    can_be_bright,
    fill_row,
    is_quantized,
    merge_spans,
)
from sarcfar._core.cpu.fused.thresholding import (
    FLOAT32_FAILURE,
    LINE_COUNT,
    bound_multipliers,
    get_slot,
    threshold_row,
)
from sarcfar._core.cpu.kernel_interface import Bounds, RingTuple, compile_cpu_kernel
from sarcfar._core.cpu.packed_masks import MaskWorkspace, apply_steps
from sarcfar._core.cpu.simd import BLOCK, LANES, cast, store
from sarcfar._core.operations import Cfar
from sarcfar._core.window import Ring

RowRange = tuple[int, int, int, int]
"""The first row to threshold, the row count, and the row and column at which the output starts."""

Buffers = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The rows of power, each row's bright span, and the lines of `column_sums` as uint32 and as uint16."""

MeanRule = tuple[np.ndarray, Bounds, float, int, RingTuple]
"""The multipliers and their bounds, the no-data value or NaN, the code of the scale, and the ring."""

FusedPlan = tuple[MeanRule, RowRange, Buffers, np.ndarray, MaskWorkspace]
"""The arguments that are constant across tiles of one shape. The array receives the validity bits."""

_PIXELS_PER_SUMMED_CELL = 8  # summing rings cell by cell more often triggers a finer unit
_CLUTTER_BITS = 18  # a row's brightest clutter is about 2 to this power, in units of the low part


def plan_tile(
    job: Cfar,
    ring: Ring,
    width: int,
    row_range: RowRange,
    valid_bits: np.ndarray,
    mask_workspace: MaskWorkspace,
) -> FusedPlan:
    """Plan a tile to which `ring` is clipped, in this thread's scratch buffers."""
    # A power-of-two slot count makes the modulo a bit mask. One more slot is the zero row.
    slots, width = (1 << (2 * ring.outer_rows + 2).bit_length()) + 1, -(-width // BLOCK) * BLOCK
    buffers = (
        get_scratch_buffer("powers", (slots, width | 32), POWER_DTYPES[job.pixel_type]),
        get_scratch_buffer("spans", (slots, 2), np.int64),
        get_scratch_buffer("lines", (LINE_COUNT * LINE_LENGTH,), np.uint32),
        get_scratch_buffer("lines", (2 * LINE_COUNT * LINE_LENGTH,), np.uint16),
    )
    nodata = math.nan if job.pixel_format.nodata is None else float(job.pixel_format.nodata)
    return (
        (job.rule.table, job.rule.bounds, nodata, job.pixel_format.scale, (*ring,)),
        row_range,
        buffers,
        valid_bits,
        mask_workspace,
    )


@compile_cpu_kernel(readonly_count=2)
def write_masks(pixels: np.ndarray, user_mask: np.ndarray, plan: FusedPlan, out: np.ndarray) -> bool:
    """Write a tile's masks to `out`, or return False if its dynamic range is too wide."""
    rule, (first, row_count, top, left), buffers, valid, mask_workspace = plan
    rows, spans, _, _ = buffers
    _clear_row(rows[-1])
    spans[-1, 0], spans[-1, 1] = EMPTY_SPAN
    for image in range(len(pixels)):
        detections = mask_workspace[0][0, image, :row_count]
        if not _threshold_image(
            pixels[image], user_mask[image], rule, first, buffers, valid[image], detections
        ):
            return False
    apply_steps(mask_workspace, top - first, left, valid[:, top:], out)
    return True


@compile_inline
def _threshold_image(
    pixels: np.ndarray,
    user_mask: np.ndarray,
    rule: MeanRule,
    first: int,
    buffers: Buffers,
    valid_bits: np.ndarray,
    detections: np.ndarray,
) -> bool:
    """Fill `valid_bits`, and `detections` from row `first` on. Returns as `write_masks`."""
    (table, bounds, nodata, scale, ring), (rows, spans, lines, _) = rule, buffers
    height, width, outer_rows = len(pixels), (pixels.shape[1] + BLOCK - 1) & -BLOCK, ring[2]
    part_bits = min(21, 31 - math.frexp(len(table) - 1)[1])
    units = 1.0, float(1 << part_bits), part_bits
    # For floats: the maximum representable power, the maximum so far, and the clutter level.
    power_limit = max_power = clutter = 0.0
    y, restart, next_row, budget = first, True, 0, 0
    _clear_row(valid_bits[height])
    while y < first + len(detections):
        if restart:
            next_row, budget = max(y - outer_rows, 0), 8 * len(table)
        # Fill one row in advance, so that its stores have completed before it is read.
        while next_row < min(y + outer_rows + 2, height) and max_power <= power_limit:
            row_slot = get_slot(rows, next_row, height)
            source = (pixels[next_row], user_mask[next_row], nodata, scale)
            store(valid_bits[next_row], valid_bits.shape[1] - LANES, cast(0, valid_bits))
            (spans[row_slot, 0], spans[row_slot, 1]), power = fill_row(
                rows[row_slot], valid_bits[next_row], source, units
            )
            max_power, next_row = max(max_power, power), next_row + 1
        if max_power <= power_limit:
            prefetch_row = pixels[min(next_row + 1, height - 1)]
            _advance_sums(
                buffers, valid_bits, y, restart, width, ring, units, len(table) - 1, bounds, prefetch_row
            )
            summed_cells = threshold_row(
                rows, y, height, width, lines, table, ring, units, detections[y - first], budget
            )
            if summed_cells >= FLOAT32_FAILURE:
                return False
            budget -= summed_cells
            if budget >= 0:
                y, restart, budget = y + 1, False, budget + width // _PIXELS_PER_SUMMED_CELL

        too_coarse = budget < 0
        if is_quantized(rows) and (too_coarse or max_power > power_limit):
            clutter = clutter / 256 if too_coarse else clutter or max_power
            previous_limit, restart = power_limit, True
            power_limit, units = _choose_units(clutter, max_power, part_bits)
            if max_power > codes.SINGLE_HIGH or (too_coarse and power_limit >= previous_limit):
                return False
    return True


@compile_inline
def _advance_sums(
    buffers: Buffers,
    valid_bits: np.ndarray,
    y: int,
    restart: bool,
    width: int,
    ring: RingTuple,
    units: Units,
    cells: int,
    bounds: Bounds,
    prefetch_row: np.ndarray,
) -> None:
    """Advance the lines to row `y`: incrementally from the previous row, or from zero on `restart`."""
    (rows, spans, lines, lines_uint16), height = buffers, len(valid_bits) - 1
    guard_rows, _, outer_rows, _ = ring
    bright_span = count_span = EMPTY_SPAN
    if restart:
        count_span = 0, width
        for line in range(LINE_COUNT):
            _clear_row(
                lines[get_index(line, -2 * compute_halo(ring)) : get_index(line, width + compute_halo(ring))]
            )
    for box in (OUTER, GUARD):
        radius = outer_rows if box == OUTER else guard_rows
        leaving = -1 if restart else y - radius - 1
        for entering in range(max(y - radius, 0) if restart else y + radius, y + radius + 1):
            new, old = get_slot(rows, entering, height), get_slot(rows, leaving, height)
            low_span = 0, width
            if can_be_bright(rows):
                bright = merge_spans((spans[new, 0], spans[new, 1]), (spans[old, 0], spans[old, 1]))
                if bright[1]:
                    update_low_sums(lines, box, rows[new], rows[old], (0, bright[0]), units)
                    update_split_sums(lines, box, rows[new], rows[old], bright, units)
                    bright_span, low_span = merge_spans(bright_span, bright), (bright[1], width)
            update_low_sums(lines, box, rows[new], rows[old], low_span, units)
            new_bits = valid_bits[min(entering, height)]
            old_bits = valid_bits[height if leaving < 0 else leaving]
            count_span = merge_spans(count_span, update_counts(lines, box, new_bits, old_bits, width))
    if bright_span[1]:
        sum_rings(lines, HIGH_COLUMNS, HIGH_SUMS, bright_span, width, ring, prefetch_row)
    if count_span[1]:
        count_rings(lines_uint16, count_span, width, ring)
        bound_multipliers(lines, cells, bounds, count_span, width, ring)
    sum_rings(lines, LOW_COLUMNS, LOW_SUMS, (0, width), width, ring, prefetch_row)


@compile_inline
def _clear_row(row: np.ndarray) -> None:
    for x in range(0, len(row), LANES):
        store(row, x, cast(0, row))


@compile_inline
def _choose_units(clutter: float, max_power: float, part_bits: int) -> tuple[float, Units]:
    """Return the maximum representable power, and the finest units that represent `max_power`."""
    required = max(4 * max_power, clutter * 2.0 ** (2 * part_bits - _CLUTTER_BITS), 1e-18)
    power_limit = math.ldexp(1.0, math.frexp(min(required, 4 * codes.SINGLE_HIGH))[1])
    return power_limit, (
        math.ldexp(power_limit, -2 * part_bits - 1),
        math.ldexp(power_limit, -part_bits),
        part_bits,
    )
