"""Clutter statistics: outliers, level and sigma. All are rank-based, so that ships barely affect them."""

import math
from typing import NamedTuple

import numpy as np

from sarcfar._base.jit import (
    compile_allocation_free,
    compile_package_kernel,
    compile_reduction,
    compile_subroutine,
)
from sarcfar._objects import tuning

BLOCK_SIDE = 32
"""Cells per side of the blocks within which outliers are censored. Tiles are aligned to blocks."""

_CLUTTER_SAMPLE_COUNT = 1000


class Levels(NamedTuple):
    """The power below which a band's clutter is mostly quantization noise, and its saturation power."""

    floor: float
    saturation: float


class LocalClutter(NamedTuple):
    """The clutter around one position. `tuning` defines level and sigma."""

    mean: float
    level: float
    """The median power of the brightest quadrant."""
    sigma: float
    noise: float
    """The multiple of `level` that smoothed speckle rarely exceeds."""
    outlier_fraction: float
    """The fraction of samples that are too bright for sea clutter, such as land."""


@compile_package_kernel
def _select_rank(values: np.ndarray, rank: int) -> float:
    """``sorted(values)[rank]`` for non-negative float32, by radix selection, which vectorizes."""
    bits, result = values.view(np.int32), np.int32(0)
    for bit in range(30, -1, -1):
        trial, below_count = np.int32(result | 1 << bit), np.int32(0)
        for k in range(bits.size):
            below_count = np.int32(below_count + (bits[k] < trial))
        if below_count == rank:  # usually true after half the bits; the result is the minimum of the rest
            result = np.int32(0x7FFFFFFF)
            for k in range(bits.size):
                result = min(result, bits[k] if bits[k] >= trial else np.int32(0x7FFFFFFF))
            break
        result = trial if below_count < rank else result
    return float(np.int32(result).view(np.float32))


def find_uncensored_cells(cells: np.ndarray, floor: float, saturation: float) -> np.ndarray:
    """Return the mask of valid cells that are neither saturated nor outliers.

    An outlier is far above both its block's median and `floor`. Only uncensored cells enter the CFAR ring,
    so that a bright ship cannot mask its neighbours. `cells` is an image or a stack.
    """
    return _censor_blocks(cells.reshape(-1, *cells.shape[-2:]), floor, saturation).reshape(cells.shape)


@compile_package_kernel
def _censor_blocks(stack: np.ndarray, floor: float, saturation: float) -> np.ndarray:
    image_count, rows, cols = stack.shape
    uncensored = np.empty(stack.shape, np.bool_)
    limits = np.empty(cols, np.float32)
    samples = np.empty((BLOCK_SIDE // 4) ** 2, np.float32)
    for image in range(image_count):
        cells = stack[image]
        for top in range(0, rows, BLOCK_SIDE):
            bottom = min(top + BLOCK_SIDE, rows)
            for left in range(0, cols, BLOCK_SIDE):
                right = min(left + BLOCK_SIDE, cols)
                count = _gather_valid(cells, top, bottom, left, right, 4, samples)
                median = max(_select_rank(samples[:count], (count - 1) // 2), floor) if count >= 4 else np.inf
                limit = min(tuning.OUTLIER_RATIO * median, max(0.95 * saturation, 1.5 * median))
                for col in range(left, right):
                    limits[col] = limit
            for row in range(top, bottom):
                line, flags = cells[row], uncensored[image, row]
                for col in range(cols):
                    flags[col] = line[col] <= limits[col]
    return uncensored


@compile_subroutine
def _gather_valid(
    image: np.ndarray, top: int, bottom: int, left: int, right: int, stride: int, out: np.ndarray
) -> int:
    """Copy every `stride`-th valid value of a window to the start of `out`, and return their count."""
    count = np.uint64(0)
    for row in range(top, bottom, stride):
        for col in range(left, right, stride):
            out[count] = value = image[np.uint64(row), np.uint64(col)]
            count += np.uint64(value == value)
    return int(np.int64(count))


@compile_subroutine
def smooth_power(power: np.ndarray, smooth: np.ndarray) -> None:
    """Write to `smooth` the mean of the valid 3 x 3 neighbours of each valid sample."""
    columns = np.zeros((2, power.shape[1] + 2), np.float32)
    _smooth_rows(power, columns[0], columns[1], smooth)


@compile_allocation_free
def _smooth_rows(power: np.ndarray, sums: np.ndarray, counts: np.ndarray, smooth: np.ndarray) -> None:
    height, width = power.shape
    zero, one = np.float32(0), np.float32(1)
    for row in range(height):
        above, line, below = power[max(row - 1, 0)], power[row], power[min(row + 1, height - 1)]
        has_above, has_below, means = row > 0, row + 1 < height, smooth[row]
        for j in range(width):
            a, b, c = above[j], line[j], below[j]
            has_a, has_b, has_c = has_above & (a == a), b == b, has_below & (c == c)
            sums[j + 1] = (a if has_a else zero) + (b if has_b else zero) + (c if has_c else zero)
            counts[j + 1] = (one if has_a else zero) + (one if has_b else zero) + (one if has_c else zero)
        for j in range(width):
            mean = (sums[j] + sums[j + 1] + sums[j + 2]) / (counts[j] + counts[j + 1] + counts[j + 2])
            means[j] = mean if line[j] == line[j] else line[j]


@compile_reduction
def estimate_local_clutter(
    smooth: np.ndarray, bounds: tuple[int, int, int, int], row: int, col: int, floor: float, saturation: float
) -> LocalClutter:
    """Estimate the clutter within `bounds` (top, bottom, left, right) around the valid sample (`row`, `col`).

    Medians and sigma clipping exclude other ships. The level is that of the brightest quadrant, so that the
    bright side of a wind front or of an unmasked shore is not detected as an object.
    """
    top, bottom, left, right = bounds
    stride = max(1, round(math.sqrt((bottom - top) * (right - left) / _CLUTTER_SAMPLE_COUNT)))
    rows = (top, min(top + ((row - top) // stride + 1) * stride, bottom), bottom)
    cols = (left, min(left + ((col - left) // stride + 1) * stride, right), right)
    workspace = np.empty((2, ((bottom - top) // stride + 1) * ((right - left) // stride + 1)), np.float32)
    values, ratios = workspace[0], workspace[1]
    total, medians = 0, np.empty((4, 2))
    for k in range(4):
        i, j = k // 2, k % 2
        count = _gather_valid(smooth, rows[i], rows[i + 1], cols[j], cols[j + 1], stride, values[total:])
        quadrant, relative = values[total : total + count], ratios[total : total + count]
        median = np.float32(max(_select_rank(quadrant, count // 2), 1e-35))
        for j in range(count):
            relative[j] = quadrant[j] / median
        medians[k, 0], medians[k, 1] = median, count
        total += count
    if not total:
        return LocalClutter(math.nan, math.nan, math.nan, math.nan, math.nan)
    level = floor
    for k in range(4):
        if 8 * medians[k, 1] >= total:
            level = max(level, medians[k, 0])

    # The distribution's lower half has no ships. Its 16% quantile is at -1 sigma; clip at +5 sigmas.
    ratios = ratios[:total]
    limit = np.float32(1.001 * (6 - 5 * _select_rank(ratios, int(0.16 * total)) ** (1 / 3)) ** 3)
    inlier_count, power = 0, 0.0
    for j in range(total):
        inlier_count += ratios[j] <= limit
        power += values[j] if ratios[j] <= limit else 0.0
    # False alarms depend on the upper half. Its 93.3% quantile is at +1.5 sigmas.
    upper_quantile = _select_rank(ratios, int(0.933 * inlier_count))
    sigma = (upper_quantile ** (1 / 3) - _select_rank(ratios, inlier_count // 2) ** (1 / 3)) / 1.5
    sigma = min(sigma, ((saturation / level) ** (1 / 3) - 1) / tuning.SATURATION_SIGMAS)
    sigma = max(sigma, tuning.MIN_SIGMA)
    return LocalClutter(
        power / inlier_count, level, sigma, (1 + tuning.NOISE_SIGMAS * sigma) ** 3, 1 - inlier_count / total
    )
