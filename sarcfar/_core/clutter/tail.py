"""The correction of the multiplier for clutter whose upper tail is not that of gamma speckle.

The tail is a shifted Weibull distribution through three measured quantiles of power over its local mean: the
value exceeded with probability 10^-d is ``offset + scale * d**exponent``.
"""

import math

import numpy as np

from sarcfar._core.clutter.averaging import compute_multiplier

TAIL_RATES = np.array([1e-1, 1e-2, 1e-3])
"""The exceedance probabilities of the measured quantiles."""

_EXPONENTS = np.linspace(0.5, 3, 251)
_SPACING_RATIOS = (3**_EXPONENTS - 2**_EXPONENTS) / (2**_EXPONENTS - 1)
_MAX_EXTRAPOLATED_RATE = 0.3  # Higher rates are in the body of the distribution, which is not fitted.
_LARGE_RING = np.array(1e6)


def compute_gamma_quantiles(rates: float | np.ndarray, looks: float) -> np.ndarray:
    """Return the values that gamma speckle of mean 1 exceeds with the probabilities `rates`."""
    return compute_multiplier(_LARGE_RING, rates, looks)


def compute_tail_gain(quantiles: tuple[float, float, float], rate: float, looks: float) -> float:
    """Return the value that the tail through `quantiles` exceeds at `rate`, relative to gamma speckle's."""
    low, middle, high = quantiles
    rate = min(rate, _MAX_EXTRAPOLATED_RATE)
    exponent = float(np.interp((high - middle) / (middle - low), _SPACING_RATIOS, _EXPONENTS))
    value = low + (high - low) * ((-math.log10(rate)) ** exponent - 1) / (3**exponent - 1)
    return max(value, low / 8) / float(compute_gamma_quantiles(rate, looks))
