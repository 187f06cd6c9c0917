"""The factor k of mean + k σ, for location-scale distributions.

For these, the distribution of (pixel - mean) / σ depends only on the number of cells, so the false-alarm rate
holds for any parameters. σ is normalized by N.
"""

import math

import numpy as np
from scipy import special

from sarcfar._core.clutter.nodes import fill_table, select_ring_sizes
from sarcfar._core.clutter.quadrature import solve_for_rate
from sarcfar._core.clutter.rule import Table

_GUMBEL_SIGMA = math.pi / math.sqrt(6)


def compute_normal_factors(cells: int, pfa: float) -> Table:
    """Return k by ring size for Gaussian values and the logarithm of log-normal power, from Student's t."""
    sizes = select_ring_sizes(2, 4096, cells, 1.01)
    return fill_table(cells, sizes, -special.stdtrit(sizes - 1, pfa) * np.sqrt((sizes + 1) / (sizes - 1)))


def compute_gumbel_factors(cells: int, pfa: float) -> Table:
    """Return k by ring size for the logarithm of Weibull power, which has a Gumbel (minimum) distribution."""
    sizes = select_ring_sizes(2, 10, 1024, 1.4)
    asymptote = (math.log(-math.log(pfa)) + np.euler_gamma) / _GUMBEL_SIGMA
    values = [_solve_gumbel_factor(int(size), pfa) for size in sizes[: np.searchsorted(sizes, cells) + 1]]
    nodes = np.append(sizes[: len(values)], np.inf)
    return np.sinh(fill_table(cells, nodes, np.arcsinh([*values, asymptote])))


def _solve_gumbel_factor(size: int, pfa: float) -> float:
    """Solve for k by averaging, over seeded rings, the exact rate given each ring's standardised values a.

    Given a, the ring's σ has a density proportional to σ^(N-2) / (Σ exp(σ a))^N, and a pixel exceeds
    mean + k σ with probability (1 + exp(k σ) / Σ exp(σ a))^-N. So no rare event has to be drawn.
    """
    rings = np.log(np.random.default_rng(size).exponential(size=(min(50 * size, 2**19 // size), size)))
    rings = ((rings - rings.mean(axis=1, keepdims=True)) / rings.std(axis=1, keepdims=True)).astype(
        np.float32
    )
    width = 1 / math.sqrt(size)
    logs = np.arange(-7 * width + math.log(pfa) / (size - 1), 5.5 * width, min(0.6 * width, 0.3))
    sigmas = _GUMBEL_SIGMA * np.exp(logs)
    maxima = rings.max(axis=1)
    rings -= maxima[:, None]
    totals = np.stack(
        [np.log(np.exp(np.float32(s) * rings).sum(axis=1, dtype=float)) + s * maxima for s in sigmas], 1
    )
    weights = special.softmax((size - 1) * logs - size * totals, axis=1) / len(rings)

    def compute_rate(x: Table, _: np.ndarray) -> Table:
        exponents = np.logaddexp(0, np.sinh(x)[..., None, None] * sigmas - totals)
        return np.sum(weights * np.exp(-size * exponents), axis=(-2, -1))

    return float(
        np.sinh(solve_for_rate(compute_rate, pfa, 1, low=-40, high=4 - math.log(pfa) / (size - 1))[0])
    )
