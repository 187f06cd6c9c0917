"""Rows of power in the layout of the fused kernel.

A block has as many pixels as a register has bytes, and is stored as four phases: phase k is every fourth
pixel, starting at k. Neighbours are then in the same lane of different vectors, so a sum along the row needs
only vector additions and one cross-lane prefix sum per block.

The squares of uint8 pixels are stored as uint16, with phases 0 and 2 in the halves of each word, followed by
phases 1 and 3. Those of uint16 pixels are stored as uint32 and the powers of floats as float32, one phase
after another. Invalid pixels have a power of 0.

Powers are summed as integers small enough that a ring's sum fits 32 bits. A pixel that exceeds this range is
called bright, and is split into a low and a high part, which are summed separately.
"""

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_inline, overload_by_dtype
from sarcfar._core.cpu.conversion import has_data, to_domain
from sarcfar._core.cpu.simd import (
    BLOCK,
    WORDS,
    Lanes,
    cast,
    deinterleave_by_2,
    deinterleave_by_4,
    is_any_lane_set,
    load_block,
    load_block_within,
    load_half_block,
    load_words,
    load_words_within,
    prefetch,
    reduce_max,
    reinterpret,
    store,
    store_bits,
    where,
)

POWER_DTYPES = {
    np.dtype(pixels): np.dtype(powers) for pixels, powers in (("u1", "u2"), ("u2", "u4"), ("f4", "f4"))
}

SourceRow = tuple[np.ndarray, np.ndarray, float, int]
"""A row of pixels, the user's mask, the no-data value or NaN, and the scale."""

Units = tuple[float, float, int]
"""The quantization step of the low part, that of the high part, and the bit width of a part."""

Phases = tuple[Lanes, Lanes, Lanes, Lanes]

Span = tuple[int, int]
"""A half-open range of columns, aligned to blocks."""

EMPTY_SPAN = 2**30, 0

# Adding this many units to a float32 leaves the nearest integer number of units in its low bits.
_FLOAT32_BIAS = 1.5 * 2**23
# Positive powers are clamped to this minimum, so that an underflow in float32 is detectable.
_MIN_POWER = 1e-35


@compile_inline
def merge_spans(first: Span, second: Span) -> Span:
    """The span that covers both."""
    return min(first[0], second[0]), max(first[1], second[1])


@compile_inline
def _load_valid_integers(source: SourceRow, x: int, valid_bits: np.ndarray) -> Lanes:
    pixels, user_mask, nodata, _ = source
    value = load_block_within(pixels, x, len(pixels))
    nodata_unset = int(np.isnan(nodata))  # avoids a branch, across which AVX2 would unpack the mask
    is_data = (value ^ (0 if nodata_unset else int(nodata))) | nodata_unset != 0
    is_valid = (load_block_within(user_mask, x, len(pixels)) != 0) & is_data
    store_bits(valid_bits, x, is_valid)
    return where(is_valid, value, 0)


def _fill_from_uint8(
    row: np.ndarray, valid_bits: np.ndarray, source: SourceRow, units: Units
) -> tuple[Span, float]:
    for x in range(0, len(source[0]), BLOCK):
        pairs = reinterpret(_load_valid_integers(source, x, valid_bits), row)
        even, odd = pairs & 0xFF, pairs >> 8
        store(row, x, even * even)
        store(row, x + 2 * WORDS, odd * odd)
    return EMPTY_SPAN, 0.0


def _fill_from_uint16(
    row: np.ndarray, valid_bits: np.ndarray, source: SourceRow, units: Units
) -> tuple[Span, float]:
    bright = EMPTY_SPAN
    for x in range(0, len(source[0]), BLOCK):
        first_half, second_half = deinterleave_by_2(
            reinterpret(_load_valid_integers(source, x, valid_bits), row)
        )
        combined = cast(0, first_half)
        for phase, amplitude in enumerate(
            (first_half & 0xFFFF, first_half >> 16, second_half & 0xFFFF, second_half >> 16)
        ):
            store(row, x + phase * WORDS, amplitude * amplitude)
            combined |= amplitude * amplitude
        if is_any_lane_set(combined >> units[2] != 0):
            bright = merge_spans(bright, (x, x + BLOCK))
    return bright, 0.0


def _fill_from_float32(
    row: np.ndarray, valid_bits: np.ndarray, source: SourceRow, units: Units
) -> tuple[Span, float]:
    # Each call is inlined with a constant scale, which removes the other scales from its loop.
    if source[3] == codes.AMPLITUDE:
        _convert_row(row, valid_bits, source, codes.AMPLITUDE)
    elif source[3] == codes.INTENSITY:
        _convert_row(row, valid_bits, source, codes.INTENSITY)
    else:
        _convert_row(row, valid_bits, source, codes.DB)
    bright, max_value = EMPTY_SPAN, cast(0, load_words(row, 0))
    for x in range(0, len(source[0]), BLOCK):
        phases = deinterleave_by_4(load_block(row, x))
        for phase in range(4):
            store(row, x + phase * WORDS, phases[phase])
        peak = _select_max(_select_max(phases[0], phases[1]), _select_max(phases[2], phases[3]))
        max_value = _select_max(max_value, peak)
        if is_any_lane_set(peak >= units[1] / 2):
            bright = merge_spans(bright, (x, x + BLOCK))
    return bright, reduce_max(max_value)


@compile_inline
def _select_max(first: Lanes, second: Lanes | float) -> Lanes:
    return where(first > second, first, second)


@compile_inline
def _convert_row(row: np.ndarray, valid_bits: np.ndarray, source: SourceRow, scale: int) -> None:
    """Write the powers in pixel order, before deinterleaving."""
    pixels, user_mask, nodata, _ = source
    width = len(pixels)
    for x in range((width - 1) & -BLOCK, (width + BLOCK - 1) & -BLOCK, WORDS):
        store(row, x, cast(0, load_words(row, x)))
    for x in range(0, width, WORDS):
        pixel = load_words_within(pixels, x, width)
        is_valid = (load_words_within(user_mask, x, width) != 0) & has_data(pixel, nodata, scale, codes.POWER)
        store_bits(valid_bits, x, is_valid)
        if scale != codes.DB:
            is_valid &= pixel > 0
        store(row, x, where(is_valid, _select_max(to_domain(pixel, scale, codes.POWER), _MIN_POWER), 0))


fill_row = overload_by_dtype(uint16=_fill_from_uint8, uint32=_fill_from_uint16, float32=_fill_from_float32)
"""Fill `row` and `valid_bits`. Returns the span of bright pixels and, for floats, the maximum power."""

_count_per_cache_line = overload_by_dtype(uint8=lambda row: 64, uint16=lambda row: 32, float32=lambda row: 16)


@compile_inline
def prefetch_block(pixels: np.ndarray, x: int) -> None:
    """Prefetch the block of `pixels` at `x`."""
    for offset in range(0, BLOCK, _count_per_cache_line(pixels)):
        prefetch(pixels, x + offset)


can_be_bright = overload_by_dtype(uint16=lambda row: False, uint32=lambda row: True, float32=lambda row: True)
is_quantized = overload_by_dtype(uint16=lambda row: False, uint32=lambda row: False, float32=lambda row: True)


def _load_uint16_phases(row: np.ndarray, x: int) -> Phases:
    even = reinterpret(load_half_block(row, x), np.uint32)
    odd = reinterpret(load_half_block(row, x + 2 * WORDS), np.uint32)
    return even & 0xFFFF, odd & 0xFFFF, even >> 16, odd >> 16


def _load_word_phases(row: np.ndarray, x: int) -> Phases:
    first_half = load_words(row, x), load_words(row, x + WORDS)
    return (*first_half, load_words(row, x + 2 * WORDS), load_words(row, x + 3 * WORDS))


load_phases = overload_by_dtype(
    uint16=_load_uint16_phases, uint32=_load_word_phases, float32=_load_word_phases
)
"""The powers of the block at `x`."""


def _quantize_float(power: Lanes, units: Units) -> Lanes:
    return reinterpret(power + units[0] * _FLOAT32_BIAS, np.uint32)


quantize_power = overload_by_dtype(uint32=lambda power, units: power, float32=_quantize_float)
"""Convert a power that is not bright to an integer, plus a constant that cancels in a difference."""


def _split_integer(power: Lanes, units: Units) -> tuple[Lanes, Lanes]:
    return power & ((1 << units[2]) - 1), power >> units[2]


def _split_float(power: Lanes, units: Units) -> tuple[Lanes, Lanes]:
    high = power + units[1] * _FLOAT32_BIAS
    return quantize_power(power - (high - units[1] * _FLOAT32_BIAS), units), reinterpret(high, np.uint32)


split_power = overload_by_dtype(uint32=_split_integer, float32=_split_float)
"""As `quantize_power`, but for any power; returns the low and the high part."""


@compile_inline
def get_power(row: np.ndarray, x: int) -> float:
    """The power of pixel `x`."""
    block, lane, phase = x & -BLOCK, (x & (BLOCK - 1)) >> 2, x & 3
    if can_be_bright(row):
        return float(row[block + phase * WORDS + lane])
    return float(row[block + (phase & 1) * 2 * WORDS + 2 * lane + (phase >> 1)])
