"""Converts a tile of any dtype and strides to the contiguous rows that kernels read."""

import numpy as np
from numpy.typing import DTypeLike

from sarcfar._base.scratch import get_scratch_buffer
from sarcfar._core.cpu.kernel_interface import compile_cpu_kernel
from sarcfar._core.cpu.simd import LANES, transpose_block


def to_contiguous_rows(array: np.ndarray, dtype: DTypeLike, buffer_name: str = "pixels") -> np.ndarray:
    """Return `array` as `dtype` with unit stride along its rows, copying only if necessary."""
    if array.dtype == np.bool_ and dtype == np.uint8:
        array = array.view(np.uint8)
    itemsize = array.itemsize
    if array.strides[2] != itemsize == array.strides[1] and itemsize <= 8 and min(array.shape[1:]) >= LANES:
        transposed = get_scratch_buffer(f"transposed {buffer_name}", array.shape, array.dtype)
        _transpose_images(array.view(f"u{itemsize}").swapaxes(1, 2), transposed.view(f"u{itemsize}"))
        array = transposed
    if array.dtype == dtype and array.strides[2] == itemsize:
        return array
    copy = get_scratch_buffer(buffer_name, array.shape, dtype)
    with np.errstate(over="ignore"):
        if array.dtype.kind == "c" != copy.dtype.kind:
            return np.abs(array, out=copy, casting="unsafe")
        copy[...] = array
    return copy


@compile_cpu_kernel(readonly_count=1)
def _transpose_images(source: np.ndarray, target: np.ndarray) -> None:
    count, height, width = target.shape
    for image in range(count):
        for band in range(0, width, 4 * LANES):
            for y in range(0, height, LANES):
                for x in range(band, min(band + 4 * LANES, width), LANES):
                    top, left = min(y, height - LANES), min(x, width - LANES)
                    transpose_block(source[image, left:, top:], target[image, top:, left:])
