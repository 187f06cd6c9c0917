"""Clutter distributions with known tails, and each detector's false-alarm rate in its distribution."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import fft, special, stats

import sarcfar


class Distribution(NamedTuple):
    settings: dict
    draw: Callable
    tail: Callable


def from_scipy(distribution, **settings):
    return Distribution(
        {"looks": 1} | settings, lambda rng, shape: distribution.rvs(shape, random_state=rng), distribution.sf
    )


def make_k_distribution(shape, looks):
    """For integer `looks`, the tail is a finite sum of Bessel functions."""

    def compute_tail(power):
        z = power * looks * shape
        terms = [
            z ** ((shape + k) / 2) * special.kv(shape - k, 2 * np.sqrt(z)) / special.factorial(k)
            for k in range(looks)
        ]
        return 2 * np.sum(terms, axis=0) / special.gamma(shape)

    return Distribution(
        {"clutter": "k", "looks": looks},
        lambda rng, size: rng.gamma(shape, 1 / shape, size) * rng.gamma(looks, 1 / looks, size),
        compute_tail,
    )


def make_g0_distribution(shape, looks):
    """Gamma over gamma is Fisher's F."""
    return from_scipy(stats.f(2 * looks, 2 * shape), clutter="g0", looks=looks)


DISTRIBUTIONS = {
    **{
        f"{method.upper()}, {looks} looks": from_scipy(stats.gamma(looks), method=method, looks=looks)
        for method in ("ca", "go", "so", "os")
        for looks in (1, 4.4)
    },
    "Gaussian": from_scipy(stats.norm(100, 5), clutter="gaussian"),
    "log-normal": from_scipy(stats.lognorm(1.5), clutter="lognormal"),
    **{f"Weibull, shape {c}": from_scipy(stats.weibull_min(c), clutter="weibull") for c in (0.5, 1.4)},
    **{
        f"K, shape {shape}, {looks} looks": make_k_distribution(shape, looks)
        for shape, looks in [(0.5, 1), (2, 1), (10, 1), (1, 4), (8, 4), (100, 4)]
    },
    **{f"G0, shape {shape}, 4 looks": make_g0_distribution(shape, 4) for shape in (2, 8)},
}


def measure_regional_rates(distribution, pfa, images, side=250):
    """Return, by region, the mean tail probability beyond the default window's thresholds."""
    rng = np.random.default_rng(1)
    side = side // 3 if distribution.settings.get("method") == "os" else side  # its thresholds are slow
    power = distribution.draw(rng, (images, side, side))
    unmasked, masked = (
        sarcfar.threshold(power, scale="intensity", pfa=pfa, valid=valid, **distribution.settings)
        for valid in (None, rng.random(power.shape) < 0.5)
    )
    regions = {
        "interior": unmasked[:, 30:-30:4, 30:-30:4],
        "borders": np.stack([unmasked[:, 0], unmasked[:, -1], unmasked[:, :, 0], unmasked[:, :, -1]]),
        "half masked": masked[:, ::4, ::4],
    }
    return {name: distribution.tail(thresholds).mean() for name, thresholds in regions.items()}


def simulate_tapered_noise(rng, shape, axes, looks, taper):
    """Return noise power of mean 1 after an FFT along `axes` with `taper`, averaged over integer `looks`."""
    noise = rng.standard_normal((looks, *shape, 2), "float32").view("complex64")[..., 0]
    for axis in axes:
        weights = taper(shape[axis]).astype("float32")
        weights /= np.sqrt(2 ** (1 / len(axes)) * np.sum(weights**2))
        noise = fft.fft(noise * weights.reshape(-1, *[1] * (len(shape) - 1 - axis)), axis=axis + 1)
    return (noise.real**2 + noise.imag**2).mean(axis=0)
