"""Measure the upper tail of power over its block mean, and test it against that of gamma speckle."""

import functools
import math
from pathlib import Path

import numpy as np

from sarcfar._base.jit import compile_allocation_free, compile_kernel, compile_subroutine
from sarcfar._core.clutter.averaging import compute_multiplier
from sarcfar._core.clutter.tail import TAIL_RATES, compute_gamma_quantiles
from sarcfar._core.cpu import simd
from sarcfar._core.cpu.simd import LANES, cast, load, store, where
from sarcfar._core.estimation import blocks

# A ratio's histogram bin is the high bits of its float32 representation: 64 bins per octave from 1/2 to 512.
_BIN_SHIFT, _BIN_COUNT, _BODY_BIN_COUNT = 17, 640, 16
_FIRST_BIN = 126 << 23 >> _BIN_SHIFT
_BIN_EDGES = ((np.arange(_BIN_COUNT + 1, dtype=np.int32) + _FIRST_BIN) << _BIN_SHIFT).view(np.float32)
_CENSORING_ITERATIONS = 6
_TILE_SIDE = 4  # Ships and edges raise the mean of a tile of this side; spiky clutter barely does.
# The statistics of a block: its maximum ratio, valid cell count, mean power, and maximum tile ratio minus 1.
_MAXIMUM, _COUNT, _LEVEL, _TILE_EXCESS = range(4)
_MAX_LEVEL_RATIO, _MAX_TILE_EXCESS_RATIO = 4.0, 3.0  # relative to the lower quartile of the blocks
_MAX_GROWTH_RATIO = 1.15  # how much faster than expected the quantiles may grow, for the censoring limit

_MIN_FIT_CELLS = 2**14
# A small image's fit costs several times its detection, so it is screened more strictly.
_SMALL_SCREENING_SIGMAS, _SCREENING_SIGMAS, _FIT_SIGMAS = 2.4, 1.6, 2.8
_MIN_LOG_RATE_ERROR = 0.04  # the error of the gamma model itself, from the quantization of the looks
_MIN_SPACING_RATIO = 0.55  # A Gaussian tail has 0.73. Below this, the tail is clipped by saturation.
_SKEW_BLOCK_CELLS, _SKEW_BLOCK_COUNT = 64, 64

_compile_block_kernel = functools.partial(
    compile_kernel, sources=[Path(blocks.__file__), Path(simd.__file__)]
)


@_compile_block_kernel
def measure_quantiles(
    source: blocks.Source,
    image_cells: int,
    starts: np.ndarray,
    layout: tuple[int, int, int],
    expected: np.ndarray,
) -> np.ndarray:
    """Return, per image, the quantiles at `TAIL_RATES` and the number of cells that they come from.

    The arguments are those of `speckle.measure_images`, and each image's `expected` quantiles. Targets and
    land are censored: a block is excluded if its mean or its brightest tile is far above other blocks', or if
    its maximum has a probability below 1e-6 in the tail of the remaining blocks.
    """
    size, result = layout[0] * layout[1], np.zeros((len(expected), 4))
    cells, bins = np.zeros(size + 2 * LANES, np.float32), np.empty((len(starts), size), np.uint16)
    statistics, histogram = np.empty((4, len(starts))), np.empty(_BIN_COUNT + _BODY_BIN_COUNT, np.int32)
    for image in range(len(expected)):
        _measure_blocks(source, image * image_cells, starts, layout, cells, bins, statistics)
        maxima = statistics[_MAXIMUM]
        is_usable = maxima > 1.01  # excludes constant and mostly invalid blocks
        usable_count = is_usable.sum()
        if usable_count:
            for field, max_ratio in ((_LEVEL, _MAX_LEVEL_RATIO), (_TILE_EXCESS, _MAX_TILE_EXCESS_RATIO)):
                quartile = np.sort(statistics[field][is_usable])[usable_count // 4]
                for block in range(len(starts)):
                    if not (is_usable[block] and statistics[field, block] <= max_ratio * quartile):
                        maxima[block] = np.inf
            for k in range(3):
                result[image, k] = expected[image, k]
            is_usable[:], histogram[:] = False, 0
            _censor_blocks(bins, maxima, statistics[_COUNT], histogram, is_usable, result[image])
            if 4 * is_usable.sum() < usable_count:  # The few included blocks are not representative.
                result[image, 3] = 0
    return result


@functools.partial(compile_subroutine, _nrt=False, fastmath={"reassoc"})
def _measure_blocks(
    source: blocks.Source,
    offset: int,
    starts: np.ndarray,
    layout: tuple[int, int, int],
    cells: np.ndarray,
    bins: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """Write the histogram bin of each cell's power over its block mean, and each block's `statistics`."""
    (rows, cols, _), size, bits = layout, bins.shape[1], cells.view(np.int32)
    tile_rows, tile_sums, zero = min(rows, _TILE_SIDE), cells[size + LANES :], np.float32(0)
    for block in range(len(starts)):
        blocks.load_block(source, offset + starts[block], (*layout, False), False, cells)
        total, count = zero, zero
        for cell in range(size):
            power = cells[cell] * cells[cell]
            cells[cell] = power if power == power else zero
            total, count = total + cells[cell], count + np.float32(power == power)
        statistics[_MAXIMUM, block] = 0
        if 3 * count < size or not 1e-30 < total < np.inf:
            continue
        gain, top, block_bins, max_sums = count / total, np.int32(0), bins[block], cast(0, cells)
        for top_row in range(0, rows - tile_rows + 1, tile_rows):
            for left in range(0, cols - _TILE_SIDE + 1, LANES):
                first, sums = top_row * cols + min(left, cols - LANES - _TILE_SIDE + 1), cast(0, cells)
                for row in range(tile_rows):
                    for col in range(_TILE_SIDE):
                        sums += load(cells, max(first, 0) + row * cols + col)
                max_sums = where(sums > max_sums, sums, max_sums)
        store(tile_sums, 0, max_sums)
        for cell in range(size):
            cells[cell] *= gain
        for cell in range(size):
            index = np.int32(min((bits[cell] >> _BIN_SHIFT) - _FIRST_BIN, _BIN_COUNT - 1))
            # The body of the distribution is spread over unused bins, so that increments do not stall.
            block_bins[cell] = index if index > 0 else _BIN_COUNT + (np.int32(cell) & (_BODY_BIN_COUNT - 1))
            top = max(top, index)
        max_sum = zero
        for lane in range(LANES):
            max_sum = max(max_sum, tile_sums[lane])
        statistics[_MAXIMUM, block], statistics[_COUNT, block] = _BIN_EDGES[top], count
        statistics[_LEVEL, block] = total / count
        statistics[_TILE_EXCESS, block] = max_sum / total * size / (tile_rows * _TILE_SIDE) - 1


@compile_allocation_free
def _censor_blocks(
    bins: np.ndarray,
    maxima: np.ndarray,
    counts: np.ndarray,
    histogram: np.ndarray,
    is_included: np.ndarray,
    result: np.ndarray,
) -> None:
    """Iterate the quantiles in `result` and the set of included blocks to a fixed point."""
    # The limit is extrapolated from the two lower quantiles, since targets would raise the highest.
    growth = _MAX_GROWTH_RATIO * (result[2] - result[1]) / (result[1] - result[0])
    spacings = growth + growth**1.65 + growth**2.1 + growth**2.5
    for _ in range(_CENSORING_ITERATIONS):
        limit, has_changed = result[1] + spacings * (result[1] - result[0]), False
        for block in range(len(bins)):
            if (maxima[block] < limit) != is_included[block]:
                sign, has_changed = -1 if is_included[block] else 1, True
                is_included[block] = sign > 0
                result[3] += sign * counts[block]
                for cell in range(bins.shape[1]):
                    histogram[bins[block, cell]] += sign
        if not has_changed or not result[3]:
            break
        index, above = _BIN_COUNT - 1, 0
        for k in range(2, -1, -1):
            target = TAIL_RATES[k] * result[3]
            while index and above + histogram[index] < target:
                index, above = index - 1, above + histogram[index]
            fraction = min((target - above) / max(histogram[index], 1), 1)
            result[k] = _BIN_EDGES[index + 1] - fraction * (_BIN_EDGES[index + 1] - _BIN_EDGES[index])


@functools.lru_cache(maxsize=1024)
def predict_quantiles(looks: float, correlation: tuple[float, float], rows: int, cols: int) -> np.ndarray:
    """Return what `measure_quantiles` gives in gamma speckle, and the variance inflation of tail counts."""
    cells = float(rows * cols)
    for size, neighbours in zip((rows, cols), correlation, strict=True):
        lags = np.arange(1 - size, size)
        cells /= float((1 - abs(lags) / size) @ neighbours ** (lags * lags))
    others = np.array(max(cells - 1, 1))
    multipliers = compute_multiplier(others, TAIL_RATES, looks)
    inflation = math.prod(1 + 2 * neighbours**3 / (1 - neighbours**2) ** 0.5 for neighbours in correlation)
    return np.append((others + 1) * multipliers / (others + multipliers), inflation)


@compile_kernel
def _compute_deviation(measured: np.ndarray, predicted: np.ndarray) -> float:
    """Return the larger error of the log rate, at 0.01 and at 0.001, in standard deviations."""
    deviation = 0.0
    for k in (1, 2):
        error = math.log(10) * abs(measured[k] - predicted[k]) / (predicted[2] - predicted[1])
        variance = predicted[3] / (TAIL_RATES[k] * measured[3]) + _MIN_LOG_RATE_ERROR**2
        deviation = max(deviation, error / math.sqrt(variance))
    return deviation


def screen_tails(
    source: blocks.Source,
    image_cells: int,
    starts: np.ndarray,
    layout: tuple[int, ...],
    predicted: np.ndarray,
) -> list[int]:
    """Return the indices of the images whose quantiles in these blocks justify a fit on a larger sample."""
    measured = measure_quantiles(source, image_cells, starts, layout, predicted)
    limit = (
        _SCREENING_SIGMAS
        if len(starts) * layout[0] * layout[1] >= _MIN_FIT_CELLS
        else _SMALL_SCREENING_SIGMAS
    )
    pairs = enumerate(zip(measured, predicted, strict=True))
    return [index for index, pair in pairs if _compute_deviation(*pair) > limit]


def fit_tail(measured: np.ndarray, predicted: np.ndarray, looks: float) -> np.ndarray | None:
    """Return one image's quantiles of power over its true mean, or None to keep the gamma model."""
    count = measured[3]
    if count < _MIN_FIT_CELLS or _compute_deviation(measured, predicted) < _FIT_SIGMAS:
        return None
    gamma = compute_gamma_quantiles(TAIL_RATES, looks)
    low, middle, high = measured[:3] * gamma / predicted[:3]
    if not high - middle > _MIN_SPACING_RATIO * (middle - low) > 0:
        return None
    # The highest quantile is the noisiest, so shrink it toward the gamma tail through the other two.
    prior = middle + (middle - low) * (gamma[2] - gamma[1]) / (gamma[1] - gamma[0])
    variance = ((high - middle) / math.log(10)) ** 2 * predicted[3] / (TAIL_RATES[2] * count)
    weight = (high - prior) ** 2 / ((high - prior) ** 2 + variance)
    return np.array([low, middle, prior + weight * (high - prior)])


@_compile_block_kernel
def measure_skew(
    source: blocks.Source, image_cells: int, starts: np.ndarray, layout: tuple[int, int, int]
) -> tuple[float, int]:
    """Return the mean sign of the skew of amplitude in a subset of a stack's blocks, and their count."""
    rows, cols, pitch = min(layout[0], max(_SKEW_BLOCK_CELLS // layout[1], 1)), layout[1], layout[2]
    size, total_blocks = rows * cols, len(source[0]) // image_cells * len(starts)
    cells, signs, count = np.zeros(size + LANES, np.float32), 0.0, 0
    for block in range(0, total_blocks, total_blocks // _SKEW_BLOCK_COUNT | 1):
        start = block // len(starts) * image_cells + starts[block % len(starts)]
        blocks.load_block(source, start, (rows, cols, pitch, False), False, cells)
        mean, third_moment = cells[:size].mean(), 0.0
        for cell in range(size):
            third_moment += (cells[cell] - mean) ** 3
        if abs(third_moment) > 0:  # neither NaN from an invalid cell, nor constant
            signs, count = signs + math.copysign(1, third_moment), count + 1
    return signs / max(count, 1), count
