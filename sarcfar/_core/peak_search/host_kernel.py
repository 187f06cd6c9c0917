"""The common case of `peaks` in one kernel: one channel in host memory, under cell averaging.

`host` has the general form, which gives the same result from arrays on any device.
"""

import functools
import math
from pathlib import Path

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_kernel
from sarcfar._base.pixels import NEPERS_PER_DB

PIXEL_TYPES = tuple(np.dtype(name) for name in ("u1", "u2", "f4", "f8", "c8", "c16"))

_compile_kernel = functools.partial(compile_kernel, sources=[Path(codes.__file__)])


@_compile_kernel
def _to_power(pixel: complex, scale: int, nodata: float) -> float:
    """What `to_power` gives for one pixel, with a NaN `nodata` for none."""
    real, imaginary = np.float64(pixel.real), np.float64(pixel.imag)
    if not math.isfinite(real + imaginary) or pixel == nodata:
        return math.nan
    if scale == codes.AMPLITUDE:
        return real * real + imaginary * imaginary if real >= 0 or np.iscomplexobj(pixel) else math.nan
    return math.exp(real * NEPERS_PER_DB) if scale == codes.DB else max(real, 0.0)


@functools.partial(_compile_kernel, forceinline=True, _nrt=False)
def _compute_ring_mean(
    stack: np.ndarray,
    valid: np.ndarray,
    window: tuple[int, np.ndarray, np.ndarray],
    ring: tuple[int, int, int, int],
    scale: int,
    nodata: float,
) -> float:
    """The mean power of a ring. `window` is its image, and the row and column indices from its corner on.

    Unsigned indices remove Numba's check for negative ones.
    """
    (image, rows, cols), (guard_rows, guard_cols, outer_rows, outer_cols) = window, ring
    total, count = 0.0, 0
    for window_row in range(2 * outer_rows + 1):
        row, row_sum = rows[window_row], 0.0
        if row < 0:
            continue
        pixels, is_beside_guard = stack[image, row], abs(window_row - outer_rows) <= guard_rows
        for window_col in range(2 * outer_cols + 1):
            col = cols[np.uint64(window_col)]
            if col < 0 or (is_beside_guard and abs(window_col - outer_cols) <= guard_cols):
                continue
            power = _to_power(pixels[np.uint64(col)], scale, nodata)
            if power == power and (not valid.size or valid[image, row, col]):
                row_sum, count = row_sum + power, count + 1
        total += row_sum
    return total / count


@_compile_kernel
def measure_peaks(
    stack: np.ndarray,
    valid: np.ndarray,
    flagged_cells: np.ndarray,
    padded_indices: tuple[np.ndarray, np.ndarray],
    ring: tuple[int, int, int, int],
    scale: int,
    nodata: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The K peaks among `flagged_cells` of the flat stack, their rings' means, and (5, K) powers.

    The powers are those above, left of, at, right of and below each peak. `valid` has the shape of `stack`,
    or is empty. `padded_indices` are the row and column indices of the image, padded by the ring's radius
    plus 1 at both ends, with -1 for those outside it.
    """
    (_, height, width), (rows, cols) = stack.shape, padded_indices
    _, _, outer_rows, outer_cols = ring
    cells, noise = np.empty(len(flagged_cells), np.int64), np.empty(len(flagged_cells))
    cross_power, neighbours, peak_count = np.empty((5, len(flagged_cells))), np.empty((3, 3)), 0
    for cell in flagged_cells:
        image, y, x = cell // (height * width), cell // width % height, cell % width
        power = _to_power(stack[image, y, x], scale, nodata)
        is_peak = power == power
        for i in range(3):
            for j in range(3):
                row, col, other = rows[y + outer_rows + i], cols[x + outer_cols + j], math.nan
                if row >= 0 and col >= 0 and (not valid.size or valid[image, row, col]):
                    other = _to_power(stack[image, row, col], scale, nodata)
                    is_peak &= not (other > power or (other == power and row * width + col < y * width + x))
                neighbours[i, j] = other
        if not is_peak:
            continue
        # Each call is inlined with a constant scale, which removes the other scales from its loop.
        window = image, rows[y + 1 :], cols[x + 1 :]
        if scale == codes.AMPLITUDE:
            mean = _compute_ring_mean(stack, valid, window, ring, codes.AMPLITUDE, nodata)
        elif scale == codes.INTENSITY:
            mean = _compute_ring_mean(stack, valid, window, ring, codes.INTENSITY, nodata)
        else:
            mean = _compute_ring_mean(stack, valid, window, ring, codes.DB, nodata)
        cells[peak_count], noise[peak_count] = cell, mean
        cross_power[0, peak_count], cross_power[4, peak_count] = neighbours[0, 1], neighbours[2, 1]
        for j in range(3):
            cross_power[1 + j, peak_count] = neighbours[1, j]
        peak_count += 1
    return cells[:peak_count], noise[:peak_count], cross_power[:, :peak_count]
