"""One band's pixels, and their mean power over small blocks."""

import functools
from typing import NamedTuple

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_kernel
from sarcfar._base.pixels import PixelFormat, to_power
from sarcfar._base.scratch import get_scratch_buffer
from sarcfar._base.tiles import Pair, Window

_MAX_POWER = 1e30  # powers are clamped to this, so that float32 sums do not overflow
_MAX_FLOAT32 = float(np.finfo(np.float32).max)

FlatBand = tuple[np.ndarray, int, np.ndarray, int, int, int, bool, bool]
"""A `Band` for the kernels: flat pixels, pitch, flat mask, pitch, height, width and the two flags."""


class Band(NamedTuple):
    """Pixels as uint8, uint16 or float32, and how to interpret them.

    They are one image, or a stack of images, which supports only `power` and `within`.
    """

    pixels: np.ndarray
    valid: np.ndarray | None
    squared: bool
    zero_is_data: bool

    @classmethod
    def of(cls, image: np.ndarray, valid: np.ndarray | None, pixel_format: PixelFormat) -> "Band":
        """Wrap `image`, converting it only if the kernels do not support its dtype, scale or strides."""
        pixels = None if pixel_format.scale == codes.DB else _to_kernel_dtype(image)
        if pixels is None:
            power = to_power(image, pixel_format, valid, np.float32)
            return cls(np.minimum(power, _MAX_POWER, out=power), None, False, True)
        nodata = pixel_format.complex_nodata or pixel_format.nodata
        band = cls(pixels, None, pixel_format.scale == codes.AMPLITUDE, nodata != 0)
        return band.within(image != nodata if nodata else None).within(valid)

    def power(self, step: Pair, buffer: str | None = None) -> np.ndarray:
        """Return the mean power of the valid pixels in each block of `step` pixels; NaN if there is none.

        With a `buffer` name, the result is overwritten when this thread uses that name again.
        """
        *stack, height, width = self.pixels.shape
        shape = (stack[0] if stack else 1, -(-height // step[0]), -(-width // step[1]))
        out = get_scratch_buffer(buffer, shape, np.float32) if buffer else np.empty(shape, np.float32)
        workspace = np.ones(width, bool), np.empty(width, np.float32), np.empty(width, np.float32)
        _average_blocks(self._to_flat_band(), *step, *workspace, out)
        return out if stack else out[0]

    def count_valid(self) -> int:
        """The number of valid pixels."""
        if self.valid is None and self.pixels.dtype.kind == "u":
            return self.pixels.size if self.zero_is_data else int(np.count_nonzero(self.pixels))
        return _count_valid(self._to_flat_band())

    def block_peaks(self, corner: Pair, side: int, floor: float) -> np.ndarray:
        """Return (row, col, power) of the brightest pixel of each square of `side` pixels, if above `floor`.

        `corner` is this band's origin in the image. Squares and positions are in image coordinates.
        """
        return _find_block_peaks(self._to_flat_band(), *corner, side, np.float32(floor))

    def crop(self, window: Window) -> "Band":
        """Return a view of `window`."""
        valid = None if self.valid is None else self.valid[window.slices]
        return Band(self.pixels[window.slices], valid, self.squared, self.zero_is_data)

    def within(self, area: np.ndarray | None) -> "Band":
        """Return this band with the pixels outside `area` also invalid."""
        if area is None:
            return self
        return self._replace(
            valid=_to_dense_rows(area if self.valid is None else area & self.valid, np.dtype(bool))
        )

    def _to_flat_band(self) -> FlatBand:
        valid = _NO_MASK if self.valid is None else _to_flat_view(self.valid)
        height, width = self.pixels.shape[-2:]
        return *_to_flat_view(self.pixels), *valid, height, width, self.squared, self.zero_is_data


def _to_kernel_dtype(image: np.ndarray) -> np.ndarray | None:
    """Return the pixels, or their magnitudes, as uint8, uint16 or float32; None if float32 overflows."""
    if image.dtype.kind == "u" and image.dtype.itemsize <= 2:
        return _to_dense_rows(image, image.dtype.newbyteorder("="))
    try:
        with np.errstate(over="raise", invalid="ignore"):
            return _to_dense_rows(np.abs(image) if image.dtype.kind == "c" else image, np.dtype(np.float32))
    except FloatingPointError:
        return None


def _to_dense_rows(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.ndim > 2:
        return np.require(array, dtype, ["C", "A"])
    is_dense = array.dtype == dtype and array.strides[0] > 0 and array.strides[1] == dtype.itemsize
    return array if is_dense and array.flags.aligned else np.array(array, dtype, order="C")


def _to_flat_view(array: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the memory that an array of dense rows spans, and its row pitch in elements.

    Numba vectorizes only over arrays that are typed as contiguous, which a cropped view is not.
    """
    if array.flags.c_contiguous:
        flat = array.reshape(-1)
        flat.flags.writeable = False  # as below, so that each kernel is compiled once
        return flat, array.shape[-1]
    pitch = array.strides[0] // array.itemsize
    size = (array.shape[0] - 1) * pitch + array.shape[1]
    return np.lib.stride_tricks.as_strided(array, (size,), (array.itemsize,), writeable=False), pitch


_NO_MASK = _to_flat_view(np.empty((0, 0), bool))


@compile_kernel
def _to_pixel_power(
    pixel: float, mask: bool, squared: bool, zero_is_data: bool
) -> tuple[np.float32, np.float32]:
    """Return (power, 1) for a valid pixel, and (0, 0) otherwise."""
    x, zero = np.float32(pixel), np.float32(0)
    max_value = np.float32(_MAX_FLOAT32)
    is_valid = (
        mask & (x >= (zero if squared else -max_value)) & (x <= max_value) & (zero_is_data | (x != zero))
    )
    power = x * x if squared else (x if x > zero else zero)
    power = power if power < np.float32(_MAX_POWER) else np.float32(_MAX_POWER)
    return power if is_valid else zero, np.float32(1) if is_valid else zero


@compile_kernel
def _count_valid(band: FlatBand) -> int:
    pixels, pitch, valid, valid_pitch, height, width, squared, zero_is_data = band
    all_valid = np.ones(width, np.bool_)
    total = np.int64(0)
    for row in range(height):
        line = pixels[row * pitch :][:width]
        mask = valid[row * valid_pitch :][:width] if valid.size else all_valid
        count = np.int32(0)
        for j in range(line.size):
            count = np.int32(count + (_to_pixel_power(line[j], mask[j], squared, zero_is_data)[1] > 0))
        total += count
    return int(total)


@compile_kernel
def _find_block_peaks(band: FlatBand, first_row: int, first_col: int, side: int, floor: float) -> np.ndarray:
    pixels, pitch, valid, valid_pitch, height, width, squared, zero_is_data = band
    peaks, count = np.empty(((height // side + 2) * (width // side + 2), 3)), 0
    # Power is monotonic in the stored value, so column maxima exclude most columns without a conversion.
    column_maxima, min_pixel = np.empty(width, pixels.dtype), floor**0.5 if squared else floor
    for start in range(-(first_row % side), height, side):
        top, bottom = max(start, 0), min(start + side, height)
        column_maxima.fill(0)
        for row in range(top, bottom):
            line = pixels[row * pitch :][:width]
            for j in range(line.size):
                column_maxima[j] = line[j] if line[j] > column_maxima[j] else column_maxima[j]
        for left in range(-(first_col % side), width, side):
            max_pixel, peak = min_pixel, peaks[count]
            for col in range(max(left, 0), min(left + side, width)):
                if column_maxima[col] <= max_pixel:
                    continue
                for row in range(top, bottom):
                    pixel = pixels[row * pitch + col]
                    mask = not valid.size or valid[row * valid_pitch + col]
                    power, is_data = _to_pixel_power(pixel, mask, squared, zero_is_data)
                    if is_data and pixel > max_pixel:
                        max_pixel, peak[0], peak[1], peak[2] = pixel, first_row + row, first_col + col, power
            count += max_pixel > min_pixel
    return peaks[:count].copy()


# These kernels allocate nothing. Without reference counting, row views have no cost.
@functools.partial(compile_kernel, _nrt=False)
def _average_blocks(
    band: FlatBand,
    step_rows: int,
    step_cols: int,
    all_valid: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
    out: np.ndarray,
) -> None:
    pixels, pitch, valid, valid_pitch, height, width, squared, zero_is_data = band
    for k in range(out.shape[0] * out.shape[1]):
        image, i = divmod(k, out.shape[1])
        top, bottom = image * height + i * step_rows, (image + 1) * height
        means, done_count = out[image, i], 0
        line = pixels[top * pitch :][:width]
        mask = valid[top * valid_pitch :][:width] if valid.size else all_valid
        # The common steps need no workspace. They add in the general loop's order, for identical rounding.
        if step_rows == step_cols == 1:
            for j in range(width):
                power, count = _to_pixel_power(line[j], mask[j], squared, zero_is_data)
                means[j] = power if count else np.float32(np.nan)
            continue
        if step_rows == step_cols == 2 and top + 1 < bottom:
            lower, done_count = pixels[(top + 1) * pitch :][:width], width // 2
            if pixels.itemsize < 4 and squared and not valid.size:
                _average_2x2_integers(line, lower, zero_is_data, means[:done_count])
            else:
                lower_mask = valid[(top + 1) * valid_pitch :][:width] if valid.size else all_valid
                _average_2x2(line, lower, mask, lower_mask, squared, zero_is_data, means[:done_count])
        left = done_count * step_cols
        for j in range(width - left):
            sums[j] = counts[j] = 0
        for row in range(top, min(top + step_rows, bottom)):
            line = pixels[row * pitch :][left:width]
            mask = valid[row * valid_pitch :][left:width] if valid.size else all_valid
            for j in range(line.size):
                power, count = _to_pixel_power(line[j], mask[j], squared, zero_is_data)
                sums[j] += power
                counts[j] += count
        for j in range(means.size - done_count):
            power = count = np.float32(0)
            for col in range(j * step_cols, min((j + 1) * step_cols, width - left)):
                power += sums[col]
                count += counts[col]
            means[done_count + j] = power / count


@functools.partial(compile_kernel, _nrt=False)
def _average_2x2(
    upper: np.ndarray,
    lower: np.ndarray,
    upper_mask: np.ndarray,
    lower_mask: np.ndarray,
    squared: bool,
    zero_is_data: bool,
    means: np.ndarray,
) -> None:
    for j in range(means.size):
        a, has_a = _to_pixel_power(upper[2 * j], upper_mask[2 * j], squared, zero_is_data)
        b, has_b = _to_pixel_power(upper[2 * j + 1], upper_mask[2 * j + 1], squared, zero_is_data)
        c, has_c = _to_pixel_power(lower[2 * j], lower_mask[2 * j], squared, zero_is_data)
        d, has_d = _to_pixel_power(lower[2 * j + 1], lower_mask[2 * j + 1], squared, zero_is_data)
        means[j] = ((a + c) + (b + d)) / ((has_a + has_c) + (has_b + has_d))


@functools.partial(compile_kernel, _nrt=False)
def _average_2x2_integers(
    upper: np.ndarray, lower: np.ndarray, zero_is_data: bool, means: np.ndarray
) -> None:
    one = np.float32(1)
    for j in range(means.size):
        a, b = np.float32(upper[2 * j]), np.float32(upper[2 * j + 1])
        c, d = np.float32(lower[2 * j]), np.float32(lower[2 * j + 1])
        count = np.float32(4) if zero_is_data else (min(a, one) + min(c, one)) + (min(b, one) + min(d, one))
        means[j] = ((a * a + c * c) + (b * b + d * d)) / count
