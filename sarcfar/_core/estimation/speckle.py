"""The kernels that measure speckle in small blocks of an image.

The looks come from the contrast of two cells, ((p - q) / (p + q))² of their powers. It does not depend on the
clutter's brightness, and no target can raise it above 1. For cells far enough apart to be independent, its
mean is 1 / (2 looks + 1). The correlation comes from how much less neighbours differ than such cells do.
Blocks with far more contrast than speckle has, such as those on ships and land, are excluded.
"""

import functools
import math
from pathlib import Path

import numpy as np

from sarcfar._base.jit import compile_allocation_free, compile_inline, compile_kernel
from sarcfar._core.cpu import simd
from sarcfar._core.cpu.simd import LANES, Lanes, cast, load, sqrt, store, where
from sarcfar._core.estimation import blocks
from sarcfar._core.estimation.blocks import (
    ACROSS,
    ADJACENT_ZEROS,
    CELLS,
    CONTRAST,
    DOWN,
    INVERSE_ROOT_PAIRS,
    NEAR_CONTRAST,
    PAIRS,
    ZEROS,
)

# The measurements of each image. Errors are standard deviations; that of the looks is relative.
LOOKS, LOOKS_ERROR, ROW_CORRELATION, COL_CORRELATION, FADE_CORRELATION, CORRELATION_ERROR = range(6)
ZERO_IS_FILL, VALID, POSITIVE = range(6, 9)
MEASUREMENT_COUNT = 9

MAX_CORRELATION = 0.97
"""Above this neighbour correlation, the cells of a distant pair are no longer independent."""

_WEAK_CORRELATION = 0.2  # below this, the neighbour contrast is uninformative
_MAX_RAISED_CORRELATION = 0.9  # the upper limit of the fade correction
_OUTLIER_SIGMAS = 2.3
_TRIMMING_BIAS = 0.03  # the bias of the mean from excluding outliers, in standard deviations
_PAIR_OVERLAP_FACTOR = 1.45  # each cell is in two pairs, which multiplies the variance of their mean by this
# With a smaller fraction of cells in zero-free speckle blocks, the zeros are dark sea and not fill.
_MIN_SPECKLE_FRACTION = 1 / 16

LOOKS_STEP = 0.025
"""The finest quantization step of log(looks). Half a step changes a rate of 1e-5 by 10%."""
_MAX_LOOKS_ERROR = 0.2  # above this, the sample is too small for an estimate
# The coefficient of error**2.5 in the bias of log(looks); fitted on profiles of 256 to 4,096 cells.
_LOOKS_BIAS = 19

Limit = tuple[Lanes, Lanes]
"""The centre and the spread of the contrast in blocks of pure speckle."""


@functools.partial(compile_kernel, sources=[Path(blocks.__file__), Path(simd.__file__)])
def measure_images(
    source: blocks.Source,
    image_cells: int,
    starts: np.ndarray,
    layout: tuple[int, int, int],
    fade_weight: float,
    measurements: np.ndarray,
) -> int:
    """Write one row of `measurements` per `image_cells` of the flat pixels.

    `starts` holds the offset of each block in an image; `layout` is the blocks' row count, column count and
    row stride. For `fade_weight`, see `_correct_for_fades`. Returns the number of images in which more than a
    quarter of the cells are invalid or zero.
    """
    block, size = (*layout, fade_weight > 0), layout[0] * layout[1]
    # An odd number of cache lines avoids cache set conflicts.
    length = ((size + 2 * LANES) // LANES | 1) * LANES
    memory = np.zeros((2 * length + 1) * LANES, np.float32)
    padding = -np.int64(memory.ctypes.data) % 64 // 4  # aligns to a cache line
    planes = memory[padding : padding + 2 * LANES * length].reshape((2, -1))
    workspace = planes[0].reshape((LANES, length)), planes[1].reshape((length, LANES))
    sums = np.zeros(
        (blocks.SUM_COUNT, (min(len(measurements), LANES) * len(starts) + 2 * LANES) & -LANES), np.float32
    )
    buffers = workspace, sums, np.empty(LANES, np.int64), np.empty((MEASUREMENT_COUNT, LANES), np.float32)
    return _measure_in_lanes(source, image_cells, starts, block, fade_weight, buffers, measurements)


@compile_allocation_free
def _measure_in_lanes(
    source: blocks.Source,
    image_cells: int,
    starts: np.ndarray,
    block: blocks.Block,
    fade_weight: float,
    buffers: tuple[blocks.Workspace, np.ndarray, np.ndarray, np.ndarray],
    measurements: np.ndarray,
) -> int:
    """Process `LANES` images at a time. `sums` is ordered by block, with one image per lane."""
    (workspace, sums, block_starts, lane_measurements), size, suspect_count = buffers, block[0] * block[1], 0
    for first in range(0, len(measurements), LANES):
        image_count = min(len(measurements) - first, LANES)
        # If the sample covers most of each image, prefetch the next images sequentially while summing these.
        should_prefetch = 2 * len(starts) * size > image_cells and first + LANES < len(measurements)
        index = image = 0
        for block_offset in range(0, image_count * len(starts), LANES):
            lanes = min(image_count * len(starts) - block_offset, LANES)
            for lane in range(lanes):
                block_starts[lane] = (first + image) * image_cells + starts[index]
                index, image = (index + 1, 0) if image + 1 == image_count else (index, image + 1)
            prefetch_start = (first + LANES) * image_cells + block_offset * size if should_prefetch else 0
            blocks.sum_blocks(
                source, block_starts[:lanes], block, prefetch_start, workspace, sums[:, block_offset:]
            )
        columns = range(0, image_count * len(starts), image_count)
        _fit_speckle(sums, columns, block[0], fade_weight, lane_measurements)
        _count_cells(sums, columns, len(starts) * size, lane_measurements)
        for image in range(image_count):
            for field in range(MEASUREMENT_COUNT):
                measurements[first + image, field] = lane_measurements[field, image]
            suspect_count += lane_measurements[POSITIVE, image] < 0.75
    return suspect_count


@compile_inline
def _count_speckle_pairs(sums: np.ndarray, column: int, limit: Limit) -> Lanes:
    """Return the pair count of the block at `column`, or 0 if its contrast is an outlier.

    A block of n pairs may exceed the centre by spread / √n, measured on cube roots, which are nearly normal.
    """
    (centre, spread), pairs = limit, load(sums[PAIRS], column)
    root = spread / 3 * load(sums[INVERSE_ROOT_PAIRS], column) + 1
    return where(load(sums[CONTRAST], column) <= centre * 1.0001 * pairs * root * root * root, pairs, 0)


@compile_inline
def _average_speckle_contrast(sums: np.ndarray, columns: range, limit: Limit) -> tuple[Lanes, Lanes]:
    """Return the mean contrast and the total pair count of the pure speckle blocks."""
    contrast = total = cast(0, sums)
    for column in columns:
        pairs = _count_speckle_pairs(sums, column, limit)
        contrast, total = contrast + where(pairs > 0, load(sums[CONTRAST], column), 0), total + pairs
    return contrast / total, total


@compile_inline
def _average_speckle_sum(sums: np.ndarray, sum_index: int, columns: range, limit: Limit) -> Lanes:
    """Return the weighted mean of ``sums[sum_index]`` over the pure speckle blocks where it is not NaN."""
    weighted = total = cast(0, sums)
    for column in columns:
        pairs, value = _count_speckle_pairs(sums, column, limit), load(sums[sum_index], column)
        weighted += where(value == value, value * pairs, 0)
        total += where(value == value, pairs, 0)
    return weighted / total


@compile_inline
def _clamp_below(value: Lanes, minimum: float) -> Lanes:
    return where(value > minimum, value, minimum)


@compile_inline
def _estimate_correlation(fraction: Lanes, looks: Lanes) -> Lanes:
    """Return the correlation of neighbours' power, from their `fraction` of the amplitude differences."""
    amplitude_correlation = _clamp_below(1 - fraction / (1 - fraction), 0)
    # Amplitude is less correlated than power, especially with one look.
    return amplitude_correlation * (1 + 0.15 * (1 - amplitude_correlation) / _clamp_below(looks, 1))


@compile_inline
def _correct_for_fades(correlation: Lanes, contrast_ratio: Lanes, looks: Lanes, weight: float) -> Lanes:
    """Return a profile's `correlation` plus `weight` times the excess that the contrast implies; 0 if none.

    A short ring gives a false alarm when its cells fade together. Contrast weights faint and bright cells
    equally, so it measures that. After a tapered FFT the two measures agree, but in resampled power,
    neighbours fade together more often than their amplitudes suggest.
    """
    # The ratio of the neighbours' contrast to the distant cells' falls from 1 with this slope, and ends at 0.
    slope = looks / (looks + 1.5)
    contrast_correlation = (1 - contrast_ratio) / (1 - contrast_ratio * (1 - slope))
    raised = correlation + weight * (contrast_correlation - correlation)
    raised = where(raised > _MAX_RAISED_CORRELATION, _MAX_RAISED_CORRELATION, raised)
    is_higher = (correlation > _WEAK_CORRELATION) & (contrast_ratio < 1) & (raised > correlation)
    return where(is_higher, raised, 0)


@compile_inline
def _compute_redundancy(fraction: Lanes) -> Lanes:
    """Return the summed correlation of a pair's contrast with that of its neighbours along one axis."""
    correlation = _estimate_correlation(fraction, cast(1, fraction))
    squared = correlation * correlation
    return 2 * (squared + squared * squared * squared * squared)


@compile_inline
def _fit_speckle(
    sums: np.ndarray, columns: range, rows: int, fade_weight: float, lane_measurements: np.ndarray
) -> None:
    """Write the looks and the correlations, with their errors. Without speckle blocks, the looks are NaN."""
    zero = block_count = cast(0, sums)
    limit = zero + 1, zero + 1
    contrast, pairs = _average_speckle_contrast(sums, columns, limit)
    down = _average_speckle_sum(sums, DOWN, columns, limit)
    across = _average_speckle_sum(sums, ACROSS, columns, limit)
    for column in columns:
        block_count += cast(load(sums[PAIRS], column) > 0, sums)
    block_pairs = pairs / block_count

    # Correlated cells carry less information than independent ones, so the block means vary more.
    row_redundancy = 1 + _compute_redundancy(down) * (1 - 1 / rows)
    redundancy = where(row_redundancy < rows, row_redundancy, rows) * (1 + _compute_redundancy(across))

    # Texture can only increase contrast, so start from the low-contrast blocks and re-centre on the inliers.
    centre, sigma = _average_speckle_contrast(sums, columns, (contrast, zero))[0], zero
    for _ in range(4):
        looks = _clamp_below(0.5 / centre - 0.5, 0.1)
        sigma = sqrt(2 * looks / (looks + 1.5) * _PAIR_OVERLAP_FACTOR * redundancy)  # relative, for one pair
        limit = centre, _OUTLIER_SIGMAS * sigma
        contrast, pairs = _average_speckle_contrast(sums, columns, limit)
        centre = contrast * (1 + _TRIMMING_BIAS * sigma / sqrt(block_pairs))

    looks = _clamp_below(0.5 / centre - 0.5, 0.1)
    down = _estimate_correlation(_average_speckle_sum(sums, DOWN, columns, limit), looks)
    across = _estimate_correlation(_average_speckle_sum(sums, ACROSS, columns, limit), looks)
    fade = zero
    if fade_weight:
        fade = _correct_for_fades(
            across, _average_speckle_sum(sums, NEAR_CONTRAST, columns, limit) / contrast, looks, fade_weight
        )
    store(lane_measurements[FADE_CORRELATION], 0, fade)
    store(lane_measurements[LOOKS], 0, where(pairs > 0, looks, np.nan))
    store(lane_measurements[LOOKS_ERROR], 0, sigma / sqrt(pairs) * (1 + 0.5 / looks))
    store(lane_measurements[ROW_CORRELATION], 0, down)
    store(lane_measurements[COL_CORRELATION], 0, across)
    store(lane_measurements[CORRELATION_ERROR], 0, 1.4 / sqrt(pairs))


@compile_inline
def _count_cells(sums: np.ndarray, columns: range, cells: int, lane_measurements: np.ndarray) -> None:
    """Write the fractions of `cells` that are valid and that are positive, and whether 0 is a fill value.

    It is a fill value if most zeros are adjacent to another zero, and other blocks have speckle without
    zeros.
    """
    valid = zeros = adjacent_zeros = speckled = cast(0, sums)
    for column in columns:
        valid += load(sums[CELLS], column)
        zeros += load(sums[ZEROS], column)
        adjacent_zeros += load(sums[ADJACENT_ZEROS], column)
        speckled += where(
            (load(sums[PAIRS], column) > 0) & (load(sums[ZEROS], column) == 0), load(sums[CELLS], column), 0
        )
    is_adjacent = (adjacent_zeros >= zeros / 2) & (adjacent_zeros >= valid / 1000)
    is_fill = is_adjacent & (speckled > _MIN_SPECKLE_FRACTION * valid)
    store(lane_measurements[ZERO_IS_FILL], 0, cast(is_fill, sums))
    store(lane_measurements[VALID], 0, valid / cells)
    store(lane_measurements[POSITIVE], 0, (valid - zeros) / cells)


@compile_kernel
def is_reliable(measurement: np.ndarray, max_looks: float) -> bool:
    """Return whether one image's `measurement` comes from enough speckle that is not oversampled."""
    is_oversampled = max(measurement[ROW_CORRELATION], measurement[COL_CORRELATION]) > MAX_CORRELATION
    has_speckle = measurement[LOOKS] <= max_looks and measurement[LOOKS_ERROR] <= _MAX_LOOKS_ERROR
    return has_speckle and not is_oversampled


@compile_kernel
def quantize_measurements(
    measurements: np.ndarray,
    min_looks_stride: int,
    correlation_step: float,
    max_looks: float,
    steps: np.ndarray,
) -> None:
    """Quantize each image's measurements to the integers `steps`, so that similar images share their tables.

    The five columns are log(looks); -log(1 - correlation) along rows, along columns and in fades; and whether
    0 is a fill value. A value that is statistically indistinguishable from one look, or from no correlation,
    becomes 0.
    """
    for image in range(len(measurements)):
        looks, error = measurements[image, LOOKS], measurements[image, LOOKS_ERROR]
        is_usable = is_reliable(measurements[image], max_looks)
        steps[image, 0] = 0
        if is_usable and abs(math.log(looks)) > 2.5 * error:
            stride = min_looks_stride
            while stride * LOOKS_STEP < 1.2 * error:
                stride *= 2
            # Overestimating adds more false alarms than underestimating removes, so bias the estimate
            # downward.
            biased = math.log(looks) - _LOOKS_BIAS * error**2.5
            steps[image, 0] = stride * round(biased / (stride * LOOKS_STEP))
        for axis in range(3):
            correlation = measurements[image, ROW_CORRELATION + axis]
            correlation_error = measurements[image, CORRELATION_ERROR]
            is_significant = is_usable and correlation > 1.5 * correlation_error
            biased = -math.log(1 - correlation) + correlation_error
            steps[image, 1 + axis] = round(biased / correlation_step) if is_significant else 0
        steps[image, 4] = measurements[image, ZERO_IS_FILL]


@compile_kernel
def group_rows(estimates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index of each distinct row, and each row's group index. Assumes few distinct rows."""
    first_rows = np.empty(len(estimates), np.int64)
    group_indices, count = np.empty_like(first_rows), 0
    for row in range(len(estimates)):
        first_rows[count], group, column = row, 0, 0
        while column < estimates.shape[1]:
            is_equal = estimates[row, column] == estimates[first_rows[group], column]
            group, column = (group, column + 1) if is_equal else (group + 1, 0)
        group_indices[row], count = group, max(count, group + 1)
    return first_rows[:count], group_indices
