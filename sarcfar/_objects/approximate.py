"""A logarithm and a cube root with an error of about 1e-6, which unlike the C library's vectorize."""

import math

import numpy as np

from sarcfar._base.jit import compile_subroutine

_MIN_INPUT = np.float32(1e-30)
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_ONE_BITS = int(np.float32(1).view(np.int32))


@compile_subroutine
def approximate_log(value: float) -> float:
    """Take the exponent from the bits of `value`, and the mantissa's logarithm from the atanh series."""
    bits = np.int32(np.float32(max(np.float32(value), _MIN_INPUT)).view(np.int32) - _SQRT_HALF_BITS)
    mantissa = np.int32((bits & 0x7FFFFF) + _SQRT_HALF_BITS).view(np.float32)
    z = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    series = z * (np.float32(2) + z * z * (np.float32(2 / 3) + z * z * np.float32(2 / 5)))
    return float(np.float32(np.int32(bits >> 23)) * np.float32(math.log(2)) + series)


@compile_subroutine
def approximate_cube_root(value: float) -> float:
    """Divide the exponent by 3 for an initial estimate, and refine it with two Newton steps."""
    x = np.float32(max(np.float32(value), _MIN_INPUT))
    estimate_bits = np.int32(
        np.float32(np.float32(x).view(np.int32)) * np.float32(1 / 3) + np.float32(0.66621 * _ONE_BITS)
    )
    root = np.int32(estimate_bits).view(np.float32)
    for _ in range(2):
        root = (root + root + x / (root * root)) * np.float32(1 / 3)
    return float(root)
