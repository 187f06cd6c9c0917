"""The kernels of `integrate_strips` and `window_sum`. Complex pixels come as two channels side by side."""

import numpy as np

from sarcfar._core.cpu.general.block_sums import sum_column_windows, sum_row_windows
from sarcfar._core.cpu.kernel_interface import compile_cpu_kernel
from sarcfar._core.cpu.simd import (
    LANES,
    broadcast_last_lane,
    broadcast_last_pair,
    cast,
    compute_pair_prefix_sum,
    compute_prefix_sum,
    load,
    load_within,
    store,
    store_within,
)


@compile_cpu_kernel(readonly_count=1)
def sum_columns(pixels: np.ndarray, partial_like: np.ndarray, columns: np.ndarray) -> None:
    """Add the rows of one image to `columns`. The dtype of `partial_like` holds a sum of 8 pixels."""
    height, width = pixels.shape
    for top in range(0, height, 8):
        for x in range(0, width, LANES):
            total = cast(0, partial_like)
            for y in range(top, min(top + 8, height)):
                total += cast(load_within(pixels[y], x, width), partial_like)
            store_within(columns, x, load_within(columns, x, width) + cast(total, columns), width)


@compile_cpu_kernel(readonly_count=2)
def integrate_strips(
    pixels: np.ndarray, above: np.ndarray, channels: int, partial_like: np.ndarray, out: np.ndarray
) -> None:
    """Integrate strips, continuing from any integral row `above`. `partial_like` holds a vector's sum."""
    count, height, width = pixels.shape
    for image in range(count):
        for y in range(height):
            row, previous_row, target = pixels[image, y], out[image, y - 1], out[image, y]
            carry = cast(0, out)
            for x in range(0, width, LANES):
                value = cast(load_within(row, x, width), partial_like)
                change = compute_prefix_sum(value) if channels == 1 else compute_pair_prefix_sum(value)
                total = carry + cast(change, out)
                carry = broadcast_last_lane(total) if channels == 1 else broadcast_last_pair(total)
                if y:
                    total += load_within(previous_row, x, width)
                elif len(above):
                    total += load_within(above, x, width)
                store_within(target, x, total, width)


@compile_cpu_kernel(readonly_count=1)
def sum_float_boxes(
    pixels: np.ndarray,
    top: int,
    left: int,
    radius: tuple[int, int],
    channels: int,
    state: np.ndarray,
    lines: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write box sums from (`top`, `left`) on. `pixels` has the layout of `general.preparation`."""
    rows, cols = radius
    width = pixels.shape[2]
    pad = (lines.shape[1] - width) // 4
    line, workspace, sums = lines[0], lines[1], lines[2]
    for image in range(len(out)):
        for step in range(out.shape[1]):
            sum_column_windows(pixels[image], top + step - rows, step, width, False, state, line[pad:])
            sum_row_windows(line, 2 * cols + 1, channels, pad + width, workspace, sums)
            target = out[image, step]
            for x in range(0, len(target), LANES):
                store_within(target, x, load(sums, pad + left - channels * cols + x), len(target))


@compile_cpu_kernel(readonly_count=1)
def sum_integer_boxes(
    pixels: np.ndarray, top: int, left: int, radius: tuple[int, int], line: np.ndarray, out: np.ndarray
) -> None:
    """Write box sums from (`top`, `left`) on. `line` has `sliding_sums.compute_margin` on each side."""
    (count, height, width), (rows, cols) = pixels.shape, radius
    pad, stop = (len(line) - width) // 2, out.shape[2]
    for image in range(count):
        for x in range(0, len(line), LANES):
            store(line, x, cast(0, line))
        first = max(top - rows, 0)
        for y in range(first - rows, top + out.shape[1]):
            for row, sign in ((y + rows, 1), (y - rows - 1, -1)):
                if first <= row < height:
                    source = pixels[image, row]
                    for x in range(0, width, LANES):
                        total, value = load(line, pad + x), cast(load_within(source, x, width), line)
                        store(line, pad + x, total + value if sign > 0 else total - value)
            if y < top:
                continue
            target, carry = out[image, y - top], cast(0, line)
            for x in range(-((left + cols + LANES - 1) // LANES * LANES), stop, LANES):
                index = pad + left + x
                change = compute_prefix_sum(load(line, index + cols) - load(line, index - cols - 1))
                if x >= 0:
                    store_within(target, x, cast(carry + change, out), stop)
                carry += broadcast_last_lane(change)
