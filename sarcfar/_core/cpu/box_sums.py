"""Integral images and box sums, strip by strip and tile by tile."""

import functools

import numpy as np

from sarcfar._base.scratch import get_scratch_buffer
from sarcfar._base.threads import run_parallel
from sarcfar._core.cpu import box_sum_kernels, tiles
from sarcfar._core.cpu.general import block_sums, sliding_sums
from sarcfar._core.cpu.rows import to_contiguous_rows


@functools.cache
def _select_dtypes(pixel_dtype: np.dtype, result_dtype: np.dtype) -> tuple[np.dtype, np.ndarray]:
    """Return the dtype that the kernels read, and an empty array of the dtype for partial sums."""
    dtype = np.dtype(np.uint8) if pixel_dtype.kind == "b" else pixel_dtype.newbyteorder("=")
    if dtype not in (np.uint8, np.int16, np.uint16, np.float32, np.complex64):
        dtype = result_dtype
    return dtype, _view_channels(np.empty(0, np.int32 if dtype.itemsize <= 2 else result_dtype))


def _view_channels(array: np.ndarray) -> np.ndarray:
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array


def write_window_sums(
    image: np.ndarray, radius: tuple[int, int], out: np.ndarray, tile: tiles.TileSlices
) -> None:
    """Write the tile's part of `out`."""
    (dtype, partial_like), (rows, cols) = _select_dtypes(image.dtype, out.dtype), radius
    pixels = _view_channels(to_contiguous_rows(image[tile.source], dtype))
    target = _view_channels(out[tile.target])
    count, height, width = pixels.shape
    if target.dtype.kind != "f":
        fits_int32 = (2 * rows + 1) * (2 * cols + 1) * 256**dtype.itemsize < 2**31
        line = get_scratch_buffer(
            "lines",
            (width + 2 * sliding_sums.compute_margin(cols),),
            partial_like.dtype if fits_int32 else out.dtype,
        )
        box_sum_kernels.sum_integer_boxes(pixels, tile.top, tile.left, radius, line, target)
        return
    channels, padded = out.itemsize // 8, -(-width // 16) * 16
    values = get_scratch_buffer("values", (count, height + 1, padded), pixels.dtype)
    values[:, :height, :width], values[:, :height, width:], values[:, height] = pixels, 0, 0
    state = get_scratch_buffer("state", (2 * rows + 2, padded), np.float64)
    lines = get_scratch_buffer(
        "lines", (3, padded + 4 * block_sums.compute_margin(channels * cols)), np.float64
    )
    lines.fill(0)
    box_sum_kernels.sum_float_boxes(
        values, tile.top, channels * tile.left, radius, channels, state, lines, target
    )


def write_integral_image(image: np.ndarray, out: np.ndarray, thread_count: int) -> None:
    """A strip starts from the sum of all the rows above it, so a first pass adds up each strip's columns."""
    (dtype, partial_like), channels = _select_dtypes(image.dtype, out.dtype), out.itemsize // 8
    width = image.shape[2]
    strips = [
        tile.target
        for tile in tiles.split_into_tiles(
            image.shape, (0, 0), thread_count, tiles.TileSize(width, max(2**20, 64 * width), 100_000)
        )
    ]
    columns = {i: np.zeros(width, out.dtype) for i, strip in enumerate(strips) if strip[1].start}

    def add_strip_above(index: int) -> None:
        box_sum_kernels.sum_columns(
            _view_channels(to_contiguous_rows(image[strips[index - 1]], dtype))[0],
            partial_like,
            _view_channels(columns[index]),
        )

    def integrate_strip(index: int) -> None:
        above = columns[index].cumsum() if index in columns else np.empty(0, out.dtype)
        pixels, target = to_contiguous_rows(image[strips[index]], dtype), out[strips[index]]
        box_sum_kernels.integrate_strips(
            _view_channels(pixels), _view_channels(above), channels, partial_like, _view_channels(target)
        )

    run_parallel(add_strip_above, list(columns), thread_count)
    for index in columns:
        columns[index] += columns.get(index - 1, 0)
    run_parallel(integrate_strip, range(len(strips)), thread_count)
