"""Converts a tile of pixels to the values that rings sum, and to one validity bit per pixel.

Invalid cells become 0. Rows are padded with invalid cells to a multiple of 64, and one extra row, all
invalid, represents the rows above and below the image.
"""

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_allocation_free, compile_inline
from sarcfar._core.cpu.conversion import has_data, to_domain
from sarcfar._core.cpu.kernel_interface import compile_cpu_kernel
from sarcfar._core.cpu.simd import (
    BLOCK,
    LANES,
    cast,
    load_block_within,
    load_within,
    prefetch,
    reduce_max,
    store,
    store_bits,
    where,
)

_PREFETCH_ROWS = 3  # the hardware does not prefetch across the gaps between the rows of a tile


@compile_inline
def _clear_padding(values: np.ndarray, valid_bits: np.ndarray) -> None:
    zero_row, last = len(values) - 1, valid_bits.shape[1] - LANES
    for y in range(zero_row):
        store(valid_bits[y], last, cast(0, valid_bits))
    for x in range(0, valid_bits.shape[1], LANES):
        store(valid_bits[zero_row], x, cast(0, valid_bits))
    for x in range(0, values.shape[1], LANES):
        store(values[zero_row], x, cast(0, values))


@compile_allocation_free
def prepare_integers(
    pixels: np.ndarray, user_mask: np.ndarray, nodata: int, values: np.ndarray, valid_bits: np.ndarray
) -> None:
    """Copy the valid amplitudes unchanged. A `nodata` of -1 means unset."""
    count, height, width = pixels.shape
    nodata_unset = int(nodata < 0)  # avoids a branch, across which AVX2 would unpack the mask
    for image in range(count):
        _clear_padding(values[image], valid_bits[image])
        for y in range(height):
            source, mask_row, row, bits = (
                pixels[image, y],
                user_mask[image, y],
                values[image, y],
                valid_bits[image, y],
            )
            prefetch_row = pixels[image, min(y + _PREFETCH_ROWS, height - 1)]
            for x in range(0, width, BLOCK):
                prefetch(prefetch_row, x)
                prefetch(prefetch_row, x + 32)
                value = load_block_within(source, x, width)
                is_valid = (load_block_within(mask_row, x, width) != 0) & (
                    (value ^ nodata) | nodata_unset != 0
                )
                store(row, x, where(is_valid, value, 0))
                store_bits(bits, x, is_valid)


@compile_cpu_kernel(readonly_count=2)
def prepare_floats(
    pixels: np.ndarray,
    user_mask: np.ndarray,
    nodata: float,
    scale: int,
    domain: int,
    values: np.ndarray,
    valid_bits: np.ndarray,
) -> float:
    """Convert `pixels` to `domain`, and return the maximum magnitude. A NaN `nodata` means unset."""
    # Each call is inlined with constant arguments, which removes the other cases from its loop.
    if domain == codes.AS_GIVEN:
        return _convert_pixels(pixels, user_mask, nodata, scale, codes.AS_GIVEN, values, valid_bits)
    if domain == codes.LOG_POWER:
        return _convert_pixels(pixels, user_mask, nodata, scale, codes.LOG_POWER, values, valid_bits)
    if scale == codes.DB:
        return _convert_pixels(pixels, user_mask, nodata, codes.DB, codes.POWER, values, valid_bits)
    return _convert_pixels(
        pixels, user_mask, nodata, min(scale, codes.INTENSITY), codes.POWER, values, valid_bits
    )


@compile_inline
def _convert_pixels(
    pixels: np.ndarray,
    user_mask: np.ndarray,
    nodata: float,
    scale: int,
    domain: int,
    values: np.ndarray,
    valid_bits: np.ndarray,
) -> float:
    count, height, width = pixels.shape
    max_value = cast(0, values)
    for image in range(count):
        _clear_padding(values[image], valid_bits[image])
        for y in range(height):
            source, mask_row, row, bits = (
                pixels[image, y],
                user_mask[image, y],
                values[image, y],
                valid_bits[image, y],
            )
            prefetch_row = pixels[image, min(y + _PREFETCH_ROWS, height - 1)]
            for x in range(0, width, LANES):
                prefetch(prefetch_row, x)
                pixel = cast(load_within(source, x, width), values)
                is_valid = (load_within(mask_row, x, width) != 0) & has_data(pixel, nodata, scale, domain)
                value = where(is_valid, to_domain(pixel, scale, domain), 0)
                magnitude = value if domain == codes.POWER else where(value < 0, 0 - value, value)
                max_value = where(magnitude > max_value, magnitude, max_value)
                store(row, x, value)
                store_bits(bits, x, is_valid)
    return reduce_max(max_value)
