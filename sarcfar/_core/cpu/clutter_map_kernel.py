"""The update of a `ClutterMap` in one pass over host memory."""

import numpy as np

from sarcfar._base.jit import compile_inline, compile_kernel

PIXEL_TYPES = tuple(np.dtype(name) for name in ("f4", "f8", "c8", "c16"))

_BLOCK_CELLS = 1024


@compile_inline
def _update_cells(
    pixels: np.ndarray,
    is_amplitude: bool,
    nodata: float,
    tables: np.ndarray,
    levels: np.ndarray,
    counts: np.ndarray,
    mask: np.ndarray,
) -> None:
    """Update cells that all have the same count. The loop has no table look-up, so it vectorizes."""
    to_real, count = levels.dtype.type, counts[0]
    multiplier, weight, zero = tables[0, count], tables[1, count], to_real(0)
    decay, next_count = to_real(1) - weight, np.int16(min(count + 1, tables.shape[1] - 1))
    is_complex, fill_value, infinity = (
        np.iscomplexobj(pixels),
        pixels.real.dtype.type(nodata),
        to_real(np.inf),
    )
    for index in range(len(pixels)):
        real, imaginary, level = to_real(pixels[index].real), to_real(pixels[index].imag), levels[index]
        power = real * real + imaginary * imaginary if is_amplitude else real
        is_fill = (pixels[index].real == fill_value) & (imaginary == zero)
        is_valid = (abs(power) < infinity) & ~is_fill & (is_complex | (not is_amplitude) | (real >= zero))
        power = power if power > zero else zero
        mask[index] = is_valid & (power > multiplier * level)
        levels[index] = level * decay + power * weight if is_valid else level
        counts[index] = next_count if is_valid else count


@compile_kernel
def update_map(
    pixels: np.ndarray,
    is_amplitude: bool,
    nodata: float,
    tables: np.ndarray,
    levels: np.ndarray,
    counts: np.ndarray,
    mask: np.ndarray,
) -> None:
    """Write the detections of the flat `pixels` to `mask`, and update `levels` and `counts`."""
    for first in range(0, len(pixels), _BLOCK_CELLS):
        block_counts, differences = counts[first : first + _BLOCK_CELLS], np.int16(0)
        for index in range(len(block_counts)):
            differences = np.int16(differences | (block_counts[index] ^ block_counts[0]))
        step = 1 if differences else _BLOCK_CELLS
        for start in range(first, first + len(block_counts), step):
            run = slice(start, start + step)
            _update_cells(pixels[run], is_amplitude, nodata, tables, levels[run], counts[run], mask[run])
