"""Clutter estimation for ``looks="auto"``: each image's looks, correlation, upper tail and fill value."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sarcfar._base import codes
from sarcfar._base.arrays import Array, get_numpy_dtype
from sarcfar._base.pixels import (
    MAX_NEGATIVE_FILL,
    POWER,
    PixelFormat,
    find_undeclared_fills,
    get_real_dtype,
    to_power,
)
from sarcfar._base.threads import get_threads, run_parallel
from sarcfar._core.clutter import MAX_LOOKS, MIN_LOOKS, Clutter
from sarcfar._core.estimation import blocks as block_sums
from sarcfar._core.estimation import speckle, tail_fit
from sarcfar._core.estimation.sampling import BlockGrid, build_grid, read_sample
from sarcfar._core.estimation.speckle import LOOKS, LOOKS_ERROR, VALID, ZERO_IS_FILL

MIN_SAMPLE_CELLS, MAX_SAMPLE_CELLS = 2**12, 2**17
DENSE_SAMPLE_FACTOR = 8
"""An image is resampled this many times more densely if its valid fraction is below the reciprocal."""
MIN_TAIL_IMAGE_CELLS = 2**15
"""Smaller images have too few cells beyond the 0.001 quantile for a tail fit."""
_MIN_TAIL_BLOCK_CELLS = 128

# The columns of an estimate: the five of `speckle.quantize_measurements`; the channel count minus 1; the
# quantized square root of the texture strength, or -1; the dB fill value, or 0; three tail quantiles, or 0.
_LOOKS, _FILL, _CHANNELS, _TEXTURE, _DB_FILL, _TAIL, ESTIMATE_SIZE = 0, 4, 5, 6, 7, 8, 11
_TEXTURE_STEP = 0.04

_DIRECT_TYPES = tuple(np.dtype(name) for name in ("uint8", "uint16", "float32", "float64"))
_ALL_VALID = np.empty(0, bool)
_CELLS_PER_THREAD = 2**17

type _Sample = tuple[Array, Array, PixelFormat, BlockGrid]
"""A stack, its valid mask or None, its pixel format, and the blocks to measure."""


class ClutterEstimator(NamedTuple):
    """The estimation settings of one call. An estimate is a row of numbers; see `decode_estimate`."""

    pixel_format: PixelFormat
    is_complex: bool
    zero_may_be_fill: bool
    may_have_db_fill: bool
    may_be_logarithmic: bool
    """Whether the scale is only assumed, so that log magnitudes must be refused."""
    fits_tail: bool
    texture: str | None
    """The clutter distribution, if it models a texture that the looks must exclude."""
    looks_steps: int
    correlation_step: float
    fade_weight: float
    """See `compute_fade_weight`."""
    grids: tuple[BlockGrid, ...]
    """The default sample grid, the dense one, and that of the tail fit."""

    def estimate_clutter(self, image: Array, valid: Array) -> np.ndarray:
        """Return one estimate per image of an (N, H, W) or (N, C, H, W) stack."""
        estimates = np.zeros((len(image), ESTIMATE_SIZE))
        estimates[:, _TEXTURE] = -1
        if self.may_have_db_fill:
            estimates[:, _DB_FILL] = _find_db_fills(image, valid, self.grids[0])
            self = self._replace(pixel_format=self.get_filled_format(estimates))
        if image.ndim == 3:
            sample = _prepare_sample(image, valid, self.pixel_format, self.grids[0])
            measurements = self._measure_images(image, valid, sample)
        else:
            measurements, channels = self._measure_channel_sum(image, valid)
            estimates[:, _CHANNELS] = channels - 1
        speckle.quantize_measurements(
            measurements, self.looks_steps, self.correlation_step, MAX_LOOKS, estimates
        )
        if self.is_complex and image.ndim == 3:
            estimates[:, _LOOKS] = 0
        if not self.zero_may_be_fill:
            estimates[:, _FILL] = 0
        if self.texture is not None:
            self._separate_texture(image, valid, measurements, estimates)
        if self.may_be_logarithmic and image.ndim == 3:
            _check_not_logarithmic(sample)
        if self.fits_tail and image.ndim == 3:
            self._fit_tails(image, valid, sample, measurements, estimates)
        return estimates

    def get_filled_format(self, estimates: np.ndarray) -> PixelFormat:
        """Return the pixel format with the dB fill value of `estimates`, if any, as its no-data value."""
        fill_value = float(estimates[:, _DB_FILL].min()) if self.may_have_db_fill else 0
        return self.pixel_format._replace(nodata=fill_value) if fill_value else self.pixel_format

    def decode_estimate(self, estimate: Sequence[float]) -> Clutter:
        """Convert one image's `estimate` to clutter parameters."""
        looks, zero_is_fill, extra_channels, texture, db_fill, *tail = estimate[_LOOKS], *estimate[_FILL:]
        down, across, fade = (-math.expm1(-steps * self.correlation_step) for steps in estimate[1:_FILL])
        return Clutter(
            min(max(math.exp(looks * speckle.LOOKS_STEP), MIN_LOOKS), MAX_LOOKS),
            (down, across),
            bool(zero_is_fill),
            1 + int(extra_channels),
            None if texture < 0 else (texture * _TEXTURE_STEP) ** 2,
            (tail[0], tail[1], tail[2]) if tail[0] else None,
            db_fill or None,
            fade,
        )

    def group_estimates(self, estimates: np.ndarray) -> tuple[list[Clutter], np.ndarray]:
        """Return the distinct clutter parameters of `estimates`, and each image's index into them."""
        first_rows, group_indices = speckle.group_rows(estimates)
        return [self.decode_estimate(estimate) for estimate in estimates[first_rows].tolist()], group_indices

    def decode_looks_and_fills(self, estimates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's looks, and whether 0 is its fill value."""
        return np.exp(estimates[:, _LOOKS] * speckle.LOOKS_STEP), estimates[:, _FILL] != 0

    def _fit_tails(
        self, image: Array, valid: Array, sample: _Sample, measurements: np.ndarray, estimates: np.ndarray
    ) -> None:
        """Screen every image on the default `sample`, and write the tails that a larger sample confirms."""
        (default_grid, _, grid), (clutters, group_indices) = self.grids, self.group_estimates(estimates)
        if grid.rows * grid.cols < _MIN_TAIL_BLOCK_CELLS:
            return
        predicted = np.array(
            [tail_fit.predict_quantiles(*each[:2], default_grid.rows, default_grid.cols) for each in clutters]
        )[group_indices]
        is_large = len(default_grid.starts) * default_grid.rows * default_grid.cols > MAX_SAMPLE_CELLS // 4
        for index in (
            range(len(image))
            if is_large  # The fit costs little relative to the detection, so screening would save nothing.
            else tail_fit.screen_tails(*_build_kernel_arguments(sample), predicted)
        ):
            if not speckle.is_reliable(measurements[index], MAX_LOOKS):
                continue
            clutter, selection = clutters[group_indices[index]], slice(index, index + 1)
            pixel_format = (
                self.pixel_format._replace(nodata=0.0) if clutter.zero_is_fill else self.pixel_format
            )
            valid_mask = None if valid is None else valid[selection]
            expected = tail_fit.predict_quantiles(*clutter[:2], grid.rows, grid.cols)
            large_sample = _prepare_sample(image[selection], valid_mask, pixel_format, grid)
            measured = tail_fit.measure_quantiles(*_build_kernel_arguments(large_sample), expected[None])[0]
            if (quantiles := tail_fit.fit_tail(measured, expected, clutter.looks)) is not None:
                estimates[index, _TAIL:] = quantiles.round(4)

    def _measure_images(self, image: Array, valid: Array, sample: _Sample | None = None) -> np.ndarray:
        default_grid, dense_grid, _ = self.grids
        sample = sample or (image, valid, self.pixel_format, default_grid)
        measurements, suspect_count = measure_speckle(*sample, fade_weight=self.fade_weight)
        if suspect_count:
            check_not_decibels(image, valid, self.pixel_format, default_grid)
            is_sparse = measurements[:, VALID] < 1 / DENSE_SAMPLE_FACTOR
            for index in (
                np.flatnonzero(is_sparse) if len(dense_grid.starts) > len(default_grid.starts) else ()
            ):
                pixels = image[index : index + 1]
                valid_mask = None if valid is None else valid[index : index + 1]
                measurements[index] = measure_speckle(
                    pixels, valid_mask, self.pixel_format, dense_grid, fade_weight=self.fade_weight
                )[0][0]
        return measurements

    def _separate_texture(
        self, image: Array, valid: Array, measurements: np.ndarray, estimates: np.ndarray
    ) -> None:
        """Write the looks of the speckle alone, and the texture strength, to `estimates`."""
        from sarcfar._core.clutter.texture import separate_texture

        grid, is_reliable = self.grids[1], measurements[:, LOOKS_ERROR] < 0.1
        blocks = grid.to_blocks(sample_power(image, valid, self.pixel_format, grid))
        blocks = blocks.reshape(len(image), -1, blocks.shape[-1])
        looks, strengths = separate_texture(blocks, str(self.texture), one_look=self.is_complex)
        estimates[:, _LOOKS] = np.where(is_reliable, np.round(np.log(looks) / speckle.LOOKS_STEP), 0)
        estimates[:, _TEXTURE] = np.where(is_reliable, np.round(np.sqrt(strengths) / _TEXTURE_STEP), -1)
        if image.ndim == 4:  # The channels share the texture, but not the speckle.
            estimates[:, _CHANNELS] = image.shape[1] - 1

    def _measure_channel_sum(self, image: Array, valid: Array) -> tuple[np.ndarray, np.ndarray]:
        """Measure the sum of the channels, and return that with the effective number of channels.

        The sum has fewer looks if the channels' clutter is correlated.
        """
        count, channels = image.shape[:2]
        per_channel = np.stack(
            [
                self._measure_images(image[:, c], None if valid is None else valid[:, c])
                for c in range(channels)
            ]
        )
        grid = self.grids[bool((per_channel[..., VALID].max(axis=0) < 1 / DENSE_SAMPLE_FACTOR).any())]
        blocks = grid.to_blocks(sample_power(image, valid, self.pixel_format, grid))
        with np.errstate(invalid="ignore", divide="ignore"):
            is_valid = blocks == blocks
            levels = blocks.sum(axis=-1, where=is_valid, keepdims=True) / is_valid.sum(axis=-1, keepdims=True)
            total: np.ndarray = np.nan_to_num(blocks / levels).sum(axis=1, dtype=np.float32)
            total[~is_valid.any(axis=1)] = np.nan
            column = total.reshape(count, -1, grid.cols)
            tops = np.arange(len(grid.starts)) * grid.rows
            measurements = measure_speckle(
                column, None, POWER, BlockGrid(column.shape[1:], grid.rows, grid.cols, tops, tops[:1])
            )[0]

            is_reliable = per_channel[..., LOOKS] > 0
            looks = (
                1
                if self.is_complex
                else per_channel[..., LOOKS].sum(axis=0, where=is_reliable) / is_reliable.sum(axis=0)
            )
            effective_channels = (
                np.nan_to_num(measurements[:, LOOKS] / looks, nan=channels).round().clip(1, channels)
            )
        measurements[:, LOOKS] /= effective_channels
        measurements[:, ZERO_IS_FILL] = per_channel[..., ZERO_IS_FILL].max(axis=0)
        return measurements, effective_channels


def build_sample_grids(shape: tuple[int, int]) -> tuple[BlockGrid, ...]:
    """Return `ClutterEstimator.grids`. The default covers 1/16 of a small image or 1/32 of a large one."""
    pixels = math.prod(shape)
    cells = min(
        max(MIN_SAMPLE_CELLS, min(pixels // 16, 4 * MIN_SAMPLE_CELLS), pixels // 32), MAX_SAMPLE_CELLS
    )
    sizes = cells, DENSE_SAMPLE_FACTOR * cells, max(2 * MAX_SAMPLE_CELLS, 3 * cells)
    return tuple(build_grid(shape, size) for size in sizes)


def compute_fade_weight(shape: tuple[int, int], cells: int, pfa: float) -> float:
    """Return the weight of the fade correction for a profile whose ring has `cells` cells.

    It is non-zero only where a false alarm requires a deep fade of the whole ring. The line was fitted on
    resampled one-look profiles.
    """
    depth = -math.log(pfa) / cells
    return min(max(2.5 * (depth - 0.7), 0.0), 4.0) if shape[0] == 1 else 0.0


def sample_power(image: Array, valid: Array, pixel_format: PixelFormat, grid: BlockGrid) -> np.ndarray:
    """Return the power on ``grid.lines``, with NaN for invalid cells."""
    pixels = read_sample(image, grid)
    return to_power(
        pixels,
        pixel_format,
        None if valid is None else read_sample(valid, grid),
        get_real_dtype(pixels.dtype),
    )


def _prepare_sample(image: Array, valid: Array, pixel_format: PixelFormat, grid: BlockGrid) -> _Sample:
    """Return the arguments in a form that the kernels can read, copying only the sampled lines if needed."""
    if not (_is_contiguous(image) and (valid is None or _is_contiguous(valid))):
        valid = None if valid is None else read_sample(valid, grid)
        image, grid = read_sample(image, grid), grid.condensed
    if type(image) is not np.ndarray or image.dtype not in _DIRECT_TYPES or pixel_format.scale == codes.DB:
        return sample_power(image, valid, pixel_format, grid), None, POWER, grid.condensed
    return image, valid, pixel_format, grid


def _build_source(image: np.ndarray, valid: Array, pixel_format: PixelFormat) -> block_sums.Source:
    valid_mask = _flatten_readonly(_ALL_VALID if valid is None else valid).view(np.uint8)
    nodata = math.nan if pixel_format.nodata is None else float(pixel_format.nodata)
    return _flatten_readonly(image), valid_mask, pixel_format.scale == codes.AMPLITUDE, nodata


def _build_kernel_arguments(sample: _Sample) -> tuple[block_sums.Source, int, np.ndarray, tuple[int, ...]]:
    grid = sample[3]
    return (
        _build_source(*sample[:3]),
        math.prod(grid.shape),
        grid.starts,
        (grid.rows, grid.cols, grid.shape[1]),
    )


def _find_db_fills(image: Array, valid: Array, grid: BlockGrid) -> np.ndarray:
    """Return the undeclared fill value of each dB image in a stack, or 0 if it has none."""
    pixels, fills = read_sample(image, grid), np.zeros(len(image))
    is_low = (pixels <= MAX_NEGATIVE_FILL) & (True if valid is None else read_sample(valid, grid))
    for index in np.flatnonzero(is_low.reshape(len(image), -1).any(axis=1)):
        # In quantized or very short data, the minimum of the clutter itself repeats, but it is not isolated.
        values = np.where(np.isfinite(pixels[index]), pixels[index], np.nan).ravel()
        fill_value = min((*find_undeclared_fills(values), 0))
        if (values == fill_value).sum() > max(4 * (abs(values - fill_value - 5) < 5).sum(), 1):
            fills[index] = fill_value
    return fills


def _check_not_logarithmic(sample: _Sample) -> None:
    """Raise `ValueError` if the amplitudes in `sample` have the left skew of log magnitudes."""
    skew, block_count = tail_fit.measure_skew(*_build_kernel_arguments(sample))
    # A sign test. Nearly all blocks of log speckle are skewed to the left, and at most half of linear ones.
    if block_count and skew < -0.2 - 3 / math.sqrt(block_count):
        raise ValueError(
            "the 16-bit image has the left skew of log magnitudes, not of amplitudes; convert it to "
            "decibels and pass scale='db', or pass scale='amplitude' if it is linear"
        )


def measure_speckle(
    image: Array,
    valid: Array,
    pixel_format: PixelFormat,
    grid: BlockGrid,
    pooled: bool = False,
    fade_weight: float = 0.0,
) -> tuple[np.ndarray, int]:
    """Run `speckle.measure_images` on the stack `image`; return the measurements and its suspect count.

    With `pooled`, the whole stack is measured as one image.
    """
    image, valid, pixel_format, grid = _prepare_sample(image, valid, pixel_format, grid)
    count, image_cells, starts = len(image), math.prod(grid.shape), grid.starts
    if pooled and count > 1:
        count, image_cells, starts = 1, image.size, (np.arange(count)[:, None] * image_cells + starts).ravel()
    pixels, valid_mask, is_amplitude, nodata = _build_source(image, valid, pixel_format)
    measurements, block = np.empty((count, speckle.MEASUREMENT_COUNT)), (grid.rows, grid.cols, grid.shape[1])

    def measure_part(first: int, stop: int) -> int:
        source = pixels[first * image_cells :], valid_mask[first * image_cells :], is_amplitude, nodata
        return speckle.measure_images(
            source, image_cells, starts, block, fade_weight, measurements[first:stop]
        )

    part_count = min(count * len(starts) * grid.rows * grid.cols // _CELLS_PER_THREAD, count)
    if part_count < 2:
        return measurements, measure_part(0, count)
    suspect_counts: list[int] = []
    threads = min(get_threads(), part_count)
    ranges = [(count * part // threads, count * (part + 1) // threads) for part in range(threads)]
    run_parallel(lambda image_range: suspect_counts.append(measure_part(*image_range)), ranges, threads)
    return measurements, sum(suspect_counts)


def _is_contiguous(array: Array) -> bool:
    return type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned


def _flatten_readonly(array: np.ndarray) -> np.ndarray:
    """Return a flat view that is always read-only, so that the kernels compile only once per dtype."""
    flat = (array if array.flags.aligned else array.copy()).ravel()
    flat.flags.writeable = False
    return flat


def check_not_decibels(image: Array, valid: Array, pixel_format: PixelFormat, grid: BlockGrid) -> None:
    """Raise `ValueError` if an image has too many negative values for its scale, ignoring constant fill."""
    if pixel_format.scale == codes.DB or get_numpy_dtype(image).kind not in "if":
        return
    pixels = np.ma.filled(read_sample(image, grid), 0)
    varying = (pixels[..., 1:] != pixels[..., :-1]) & np.isfinite(pixels[..., 1:]) & (pixels[..., 1:] != 0)
    if valid is not None:
        varying &= read_sample(valid, grid)[..., 1:]
    if pixel_format.nodata is not None:
        varying &= pixels[..., 1:] != pixel_format.nodata
    counts, negative = varying.sum(axis=(1, 2)), (varying & (pixels[..., 1:] < 0)).sum(axis=(1, 2))
    # Noise subtraction makes up to two thirds of an intensity image negative.
    name, max_fraction = ("amplitude", 0.25) if pixel_format.scale == codes.AMPLITUDE else ("intensity", 0.9)
    if (negative > max_fraction * counts + 8).any():
        fraction = np.max(negative / np.maximum(counts, 1))
        raise ValueError(
            f"{fraction:.0%} of the image's values are negative, so they are not {name}; "
            "for decibels, pass scale='db'; if a mean was subtracted, pass the image before that step"
        )


def estimate_looks_per_image(power: np.ndarray, cells: int = MIN_SAMPLE_CELLS) -> np.ndarray:
    """Estimate the looks of each image of (N, H, W) `power` from about `cells` cells; NaN if unreliable."""
    if not power.size:
        return np.full(len(power), np.nan)
    return _select_reliable_looks(measure_speckle(power, None, POWER, build_grid(power.shape[1:], cells))[0])


def estimate_patch_looks(patches: Sequence[np.ndarray], cells: int = 4 * MIN_SAMPLE_CELLS) -> float | None:
    """Estimate the looks from 2-D `patches` of one image's power; None if they have too little speckle."""
    patches = [patch for patch in patches if patch.size]
    if not patches:
        return None
    height, width = max(len(patch) for patch in patches), max(patch.shape[1] for patch in patches)
    if len(patches) == 1:
        power = patches[0][None]
    else:
        power = np.full((len(patches), height, width), np.nan, np.float32)
        for padded, patch in zip(power, patches, strict=True):
            padded[: len(patch), : patch.shape[1]] = patch
    grid = build_grid((height, width), max(cells // len(patches), MIN_SAMPLE_CELLS))
    looks = float(_select_reliable_looks(measure_speckle(power, None, POWER, grid, pooled=True)[0])[0])
    return None if math.isnan(looks) else looks


def _select_reliable_looks(measurements: np.ndarray) -> np.ndarray:
    looks = measurements[:, LOOKS]
    return np.where((looks <= MAX_LOOKS) & (measurements[:, LOOKS_ERROR] < 0.3), looks, np.nan)
