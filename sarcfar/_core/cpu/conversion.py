"""Vectorized validity tests and scale conversions of floating-point pixels."""

import math

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_inline
from sarcfar._base.pixels import NEPERS_PER_DB
from sarcfar._core.cpu.simd import ROUNDING_BIAS, Lanes, cast, multiply_add, reinterpret, where

_LN2 = float(np.log(2))
_SMALLEST_NORMAL = float(np.finfo(np.float64).tiny)
_EXP_SERIES = tuple(1 / math.factorial(order) for order in range(10, -1, -1))
_ROUNDING_BIAS_BITS = int(np.float64(ROUNDING_BIAS).view(np.int64))
_SQRT_HALF_BITS = int(np.float64(np.sqrt(0.5)).view(np.int64))


@compile_inline
def has_data(pixel: Lanes, nodata: float, scale: int, domain: int) -> Lanes:
    """Return the mask of valid floating-point pixels. `LOG_POWER` requires a positive power."""
    min_pixel = 0.0 if scale == codes.AMPLITUDE else -np.inf
    if domain == codes.LOG_POWER and scale != codes.DB:
        min_pixel = _SMALLEST_NORMAL
    return (pixel - pixel == 0) & (pixel != nodata) & (pixel >= min_pixel)


@compile_inline
def to_domain(pixel: Lanes, scale: int, domain: int) -> Lanes:
    """Convert floating-point pixels from `scale` to `domain`: power, log power, or unchanged."""
    if domain == codes.AS_GIVEN:
        return pixel
    if domain == codes.LOG_POWER:
        if scale == codes.DB:
            return pixel * NEPERS_PER_DB
        return cast(_compute_log(cast(pixel, np.float64)), pixel) * (2 if scale == codes.AMPLITUDE else 1)
    if scale == codes.DB:
        return cast(_compute_exp(cast(pixel, np.float64) * NEPERS_PER_DB), pixel)
    return pixel * pixel if scale == codes.AMPLITUDE else where(pixel > 0, pixel, 0)


@compile_inline
def _compute_exp(x: Lanes) -> Lanes:
    x = where(x < -700, -700, where(x > 700, 700, x))
    rounded = x * (1 / _LN2) + ROUNDING_BIAS
    remainder = x - (rounded - ROUNDING_BIAS) * _LN2
    series = cast(_EXP_SERIES[0], x)
    for coefficient in _EXP_SERIES[1:]:
        series = multiply_add(series, remainder, coefficient)
    return series * reinterpret((reinterpret(rounded, np.int64) + 1023) << 52, x)


@compile_inline
def _compute_log(x: Lanes) -> Lanes:
    # x = 2^exponent mantissa, with the mantissa between sqrt(1/2) and sqrt(2); then the series of atanh.
    shifted = reinterpret(x, np.int64) + ((1023 << 52) - _SQRT_HALF_BITS)
    mantissa = reinterpret((shifted & (2**52 - 1)) + _SQRT_HALF_BITS, x)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = cast(2 / 13, x)
    for order in range(11, 0, -2):
        series = multiply_add(series, ratio * ratio, 2 / order)
    exponent = reinterpret((shifted >> 52) + _ROUNDING_BIAS_BITS, x) - (ROUNDING_BIAS + 1023)
    return multiply_add(ratio, series, exponent * _LN2)
