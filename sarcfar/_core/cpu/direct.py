"""The direct kernel: cell-averaging masks for float32 range profiles and small maps with no invalid cell.

Their rings are short, so each is summed directly, without subtraction. Each image has separate multipliers,
and an axis wraps without a padded copy. The few cells that float32 cannot decide are decided in float64. An
image with no-data, zeros or powers near the limits of float32 falls back to the other kernels.
"""

import math
from collections.abc import Sequence

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_allocation_free, compile_inline
from sarcfar._base.scratch import get_scratch_buffer
from sarcfar._base.threads import get_threads, run_parallel
from sarcfar._core.cpu.conversion import to_domain
from sarcfar._core.cpu.kernel_interface import RingTuple, compile_cpu_kernel
from sarcfar._core.cpu.rows import to_contiguous_rows
from sarcfar._core.cpu.simd import (
    LANES,
    Lanes,
    cast,
    count_trailing_zeros,
    expect_false,
    load,
    prefetch,
    shift_lanes_by_1,
    shift_lanes_by_2,
    shift_lanes_by_4,
    shift_lanes_by_8,
    store,
    store_within,
    to_bits,
)
from sarcfar._core.operations import Cfar

FourVectors = tuple[Lanes, Lanes, Lanes, Lanes]
"""The vectors of one step along a row."""

Window = tuple[RingTuple, tuple[bool, bool]]
"""The ring, and whether the rows and the columns wrap."""

FormatTuple = tuple[int, float, float, float]
"""The scale code, the no-data value or NaN, and the range of pixel values that this kernel supports."""

_STEP = 4 * LANES
_MIN_THREAD_PIXELS, _MIN_TASK_PIXELS, _MAX_TASK_PIXELS = 2**17, 2**18, 2**20
_PREFETCH_ROWS = 2
_MIN_GROUPED_CELLS = 8  # from this run length on, summing groups of four first is faster
_ERROR_BOUND = 1e-5  # exceeds the relative rounding error of a float32 threshold
_PIXEL_RANGES = {codes.AMPLITUDE: (1e-12, 1e12), codes.INTENSITY: (1e-24, 1e24), codes.DB: (-240.0, 240.0)}
_MULTIPLIER_RANGE = 1e-9, 1e36  # representable in float32, and no threshold underflows

# The workspace lines, each between two margins: column sums over the ring's full height, and over the bands
# above and below the guard; the former summed in runs of 4 and 16; each cell's multiplier of its ring sum;
# and from `_POWERS` on, a circular buffer of rows of power.
_FULL_COLUMNS, _BAND_COLUMNS, _FOURS, _SIXTEENS, _FACTORS, _POWERS = range(6)
_MARGIN = 2 * _STEP


def write_masks(
    jobs: Sequence[Cfar], job_indices: np.ndarray, wrap: tuple[bool, bool], image: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Write the mask of image i with ``jobs[job_indices[i]]``. Returns the indices of unprocessed images.

    The jobs differ only in their multipliers.
    """
    (count, height, width), ring, (scale, nodata, _) = image.shape, jobs[0].ring, jobs[0].pixel_format
    tables, unprocessed = np.array([job.rule.table for job in jobs]), np.zeros(count, np.uint8)
    if not _MULTIPLIER_RANGE[0] < tables[:, 1:].min() <= tables[:, 1:].max() < _MULTIPLIER_RANGE[1]:
        return np.arange(count)
    window = (*ring,), (bool(wrap[0]), bool(wrap[1]))
    pixel_format = scale, math.nan if nodata is None else float(nodata), *_PIXEL_RANGES[scale]
    # A power-of-two slot count makes the modulo a bit mask. An odd number of cache lines per row distributes
    # the rows over the cache sets.
    slots = 1 << (2 * ring.outer_rows + 1).bit_length()
    lines_shape = _POWERS + slots, (-(-width // _STEP) * _STEP + 2 * _MARGIN) | LANES

    def process_images(images: slice) -> None:
        pixels = image[images]
        if height == 1:  # Profiles that need a copy are copied as the rows of one image.
            pixels = to_contiguous_rows(pixels.swapaxes(0, 1), np.float32).swapaxes(0, 1)
        lines, masks = (
            get_scratch_buffer("direct", lines_shape, np.float32)[:, _MARGIN:],
            out[images].view(np.uint8),
        )
        _write_masks(
            to_contiguous_rows(pixels, np.float32),
            tables,
            job_indices[images],
            window,
            pixel_format,
            lines,
            masks,
            unprocessed[images],
        )

    thread_count = (
        min(get_threads(), image.size // _MIN_THREAD_PIXELS) if image.size >= 2 * _MIN_THREAD_PIXELS else 1
    )
    # Several tasks per thread balance the load, but each task has to acquire the GIL.
    tasks_per_thread = max(
        min(image.size // (_MIN_TASK_PIXELS * thread_count), 4),
        -(-image.size // (_MAX_TASK_PIXELS * thread_count)),
    )
    task_count = min(tasks_per_thread * thread_count, count)
    run_parallel(
        process_images,
        [slice(count * k // task_count, count * (k + 1) // task_count) for k in range(task_count)],
        thread_count,
    )
    return np.flatnonzero(unprocessed.view(bool))


@compile_cpu_kernel(readonly_count=3)
def _write_masks(
    pixels: np.ndarray,
    tables: np.ndarray,
    job_indices: np.ndarray,
    window: Window,
    pixel_format: FormatTuple,
    lines: np.ndarray,
    out: np.ndarray,
    unprocessed: np.ndarray,
) -> None:
    (count, height, width), ((guard_rows, _, outer_rows, _), (rows_wrap, _)) = pixels.shape, window
    for line in range(len(lines)):
        for x in range(-_MARGIN, lines.shape[1], LANES):
            store(lines[line], x, cast(0, lines))
    factors_key = -1, 0, 0
    for image in range(count):
        table = tables[job_indices[image]]
        next_image = min(image + (_PREFETCH_ROWS if height == 1 else 1), count - 1)
        # One row is filled between a row's sums and its thresholding, so that their stores complete.
        for y in range(-2 * outer_rows - 1, height):
            if y >= 0 and outer_rows:
                _sum_columns(lines, y, width, window[0])
            entering = y + outer_rows + 1
            is_needed = entering < height + outer_rows
            if is_needed and not _fill_row(
                lines[_get_slot(lines, entering)], pixels[image], entering, rows_wrap, pixel_format
            ):
                unprocessed[image] = 1
                break
            if y < 0:
                continue
            row_counts = (
                _count_in_bounds(y, guard_rows, height, rows_wrap),
                _count_in_bounds(y, outer_rows, height, rows_wrap),
            )
            if factors_key != (job_indices[image], row_counts[0], row_counts[1]):
                factors_key = job_indices[image], row_counts[0], row_counts[1]
                _set_factors(lines[_FACTORS], table, row_counts, width, window)
            prefetch_y = entering + _PREFETCH_ROWS
            prefetch_row = (
                pixels[image, prefetch_y]
                if prefetch_y < height
                else pixels[next_image, min(prefetch_y - height, height - 1)]
            )
            _threshold_row(lines, y, table, row_counts, window, out[image, y], prefetch_row)


@compile_inline
def _get_slot(lines: np.ndarray, y: int) -> int:
    """The line that holds the powers of row `y`."""
    return _POWERS + (y & (len(lines) - _POWERS - 1))


@compile_inline
def _count_in_bounds(centre: int, radius: int, size: int, wraps: bool) -> int:
    """How many cells of an axis lie within `radius` of `centre`."""
    return 2 * radius + 1 if wraps else min(centre + radius, size - 1) - max(centre - radius, 0) + 1


@compile_inline
def _count_ring_cells(x: int, row_counts: tuple[int, int], width: int, window: Window) -> int:
    """Count the ring's cells at column `x`, given the `row_counts` of its guard box and outer box."""
    (_, guard_cols, _, outer_cols), (_, wraps) = window
    return row_counts[1] * _count_in_bounds(x, outer_cols, width, wraps) - row_counts[0] * _count_in_bounds(
        x, guard_cols, width, wraps
    )


@compile_inline
def _set_factors(
    factors: np.ndarray, table: np.ndarray, row_counts: tuple[int, int], width: int, window: Window
) -> None:
    cells = _count_ring_cells(width // 2, row_counts, width, window)
    for x in range(0, width, LANES):
        store(factors, x, cast(table[cells] / cells, factors))
    for x in range(0 if window[1][1] else min(window[0][3], width)):
        cells = _count_ring_cells(x, row_counts, width, window)
        factors[x] = factors[width - 1 - x] = table[cells] / cells


@compile_inline
def _fill_row(row: np.ndarray, image: np.ndarray, y: int, wraps: bool, pixel_format: FormatTuple) -> bool:
    """Write the powers of row `y`, or zeros outside the image. Returns whether all are supported."""
    height, width = image.shape
    if not (wraps or 0 <= y < height):
        for x in range(0, width, LANES):
            store(row, x, cast(0, row))
        return True
    pixels = image[y + height if y < 0 else y - height if y >= height else y]
    # Each call is inlined with a constant scale, which removes the other scales from its loop.
    if pixel_format[0] == codes.AMPLITUDE:
        return _convert_row(row, pixels, codes.AMPLITUDE, pixel_format)
    if pixel_format[0] == codes.INTENSITY:
        return _convert_row(row, pixels, codes.INTENSITY, pixel_format)
    return _convert_row(row, pixels, codes.DB, pixel_format)


@compile_inline
def _convert_row(row: np.ndarray, pixels: np.ndarray, scale: int, pixel_format: FormatTuple) -> bool:
    (_, nodata, min_pixel, max_pixel), width = pixel_format, len(pixels)
    is_supported = cast(0, row) == 0
    for step in range(0, width, LANES):
        x = min(step, width - LANES)
        pixel = load(pixels, x)
        is_supported &= (pixel > min_pixel) & (pixel < max_pixel) & (pixel != nodata)
        store(row, x, to_domain(pixel, scale, codes.POWER))
    return to_bits(is_supported) == 2**LANES - 1


@compile_inline
def _make_zeros(line: np.ndarray) -> FourVectors:
    zero = cast(0, line)
    return zero, zero, zero, zero


@compile_inline
def _add_four(total: FourVectors, line: np.ndarray, x: int) -> FourVectors:
    near = total[0] + load(line, x), total[1] + load(line, x + LANES)
    return (*near, total[2] + load(line, x + 2 * LANES), total[3] + load(line, x + 3 * LANES))


@compile_inline
def _store_four(line: np.ndarray, x: int, values: FourVectors) -> None:
    for vector in range(4):
        store(line, x + vector * LANES, values[vector])


@compile_inline
def _sum_columns(lines: np.ndarray, y: int, width: int, ring: RingTuple) -> None:
    guard_rows, _, outer_rows, _ = ring
    for x in range(0, width, _STEP):
        total = _make_zeros(lines)
        for distance in range(guard_rows + 1, outer_rows + 1):
            total = _add_four(
                _add_four(total, lines[_get_slot(lines, y - distance)], x),
                lines[_get_slot(lines, y + distance)],
                x,
            )
        _store_four(lines[_BAND_COLUMNS], x, total)
        for row in range(y - guard_rows, y + guard_rows + 1):
            total = _add_four(total, lines[_get_slot(lines, row)], x)
        _store_four(lines[_FULL_COLUMNS], x, total)


@compile_inline
def _wrap_line(line: np.ndarray, width: int, radius: int) -> None:
    """Extend `line` periodically into its margins."""
    for x in range(0, radius, LANES):
        first, last = load(line, x), load(line, width - LANES - x)
        store(line, width + x, first)
        store(line, -LANES - x, last)


@compile_inline
def _sum_runs(line: np.ndarray, width: int, radius: int, fours: np.ndarray, sixteens: np.ndarray) -> None:
    """Sum the 4 and the 16 cells of a line that end at each cell."""
    previous = _make_zeros(line)
    for x in range(-radius & -LANES, width + radius, LANES):
        one = load(line, x)
        two = one + shift_lanes_by_1(previous[0], one)
        four = two + shift_lanes_by_2(previous[1], two)
        eight = four + shift_lanes_by_4(previous[2], four)
        store(fours, x, four)
        store(sixteens, x, eight + shift_lanes_by_8(previous[3], eight))
        previous = one, two, four, eight


@compile_inline
def _threshold_row(
    lines: np.ndarray,
    y: int,
    table: np.ndarray,
    row_counts: tuple[int, int],
    window: Window,
    out: np.ndarray,
    prefetch_row: np.ndarray,
) -> None:
    """Write the mask of row `y`, and prefetch `prefetch_row`."""
    ((guard_rows, guard_cols, outer_rows, outer_cols), wrap), width = window, len(out)
    powers, bands = lines[_get_slot(lines, y)], lines[_BAND_COLUMNS]
    fours, sixteens = lines[_FOURS], lines[_SIXTEENS]
    full, factors = lines[_FULL_COLUMNS] if outer_rows else powers, lines[_FACTORS]
    if wrap[1]:
        _wrap_line(full, width, outer_cols)
        _wrap_line(bands, width, guard_cols)
    train = outer_cols - guard_cols
    in_fours, in_sixteens = train & -4 if train >= _MIN_GROUPED_CELLS else 0, train & -16
    if in_fours:
        _sum_runs(full, width, outer_cols, fours, sixteens)

    for x in range(0, width, _STEP):
        total, left, right = _make_zeros(lines), x - outer_cols, x + guard_cols + 1
        for last in range(15, in_sixteens, 16):
            total = _add_four(_add_four(total, sixteens, left + last), sixteens, right + last)
        for last in range(in_sixteens + 3, in_fours, 4):
            total = _add_four(_add_four(total, fours, left + last), fours, right + last)
        for cell in range(in_fours, train):
            total = _add_four(_add_four(total, full, left + cell), full, right + cell)
        if outer_rows > guard_rows:
            for cell in range(x - guard_cols, right):
                total = _add_four(total, bands, cell)
        undecided = 0
        for vector in range(4):
            index = x + vector * LANES
            prefetch(prefetch_row, index)
            power, threshold = load(powers, index), total[vector] * load(factors, index)
            undecided |= to_bits(power > threshold * (1 - _ERROR_BOUND)) << vector * LANES
        if x + _STEP <= width and not undecided:
            for vector in range(4):
                store(out, x + vector * LANES, cast(0, out))
        else:
            for vector in range(4):
                index = x + vector * LANES
                if index < width:
                    certain = load(powers, index) > total[vector] * load(factors, index) * (1 + _ERROR_BOUND)
                    store_within(out, index, cast(certain, out), width)
                    undecided ^= to_bits(certain) << vector * LANES
            while expect_false(undecided != 0):
                col, undecided = x + count_trailing_zeros(undecided), undecided & (undecided - 1)
                if col < width:
                    cells = _count_ring_cells(col, row_counts, width, window)
                    out[col] = np.float64(powers[col]) * cells > table[cells] * _sum_ring(
                        lines, y, col, width, window
                    )


@compile_allocation_free
def _sum_ring(lines: np.ndarray, y: int, x: int, width: int, window: Window) -> float:
    """One ring's sum in float64."""
    (guard_rows, guard_cols, outer_rows, outer_cols), (_, wraps) = window
    total = 0.0
    for row in range(y - outer_rows, y + outer_rows + 1):
        for col in range(x - outer_cols, x + outer_cols + 1):
            if (abs(row - y) > guard_rows or abs(col - x) > guard_cols) and (wraps or 0 <= col < width):
                total += lines[_get_slot(lines, row)][col % width]
    return total
