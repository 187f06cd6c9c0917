"""Quadrature and root finding for false-alarm rates with no closed form."""

from collections.abc import Callable

import numpy as np
from scipy import special
from scipy.optimize import elementwise

from sarcfar._core.clutter.rule import Table

TINY = 1e-300


def build_quadrature(pfa: float, step: float) -> tuple[Table, Table, Table]:
    """Return the nodes u and 1 - u, and the weights, for the mean of a function of u in (0, 1).

    The nodes are evenly spaced normal quantiles. They extend far enough into both tails for events of
    probability `pfa`, and the trapezoid rule converges geometrically on them.
    """
    end = -special.ndtri(pfa * 1e-8)
    z = np.arange(-end, end, step)
    weights = np.exp(-z * z / 2)
    return special.ndtr(z), special.ndtr(-z), weights / weights.sum()


def compute_gamma_quantile(shape: float | Table, below: Table, above: Table) -> Table:
    """Return the quantile of a unit-mean gamma distribution, given the probability `below` and `above` it."""
    shape, below, above = np.broadcast_arrays(shape, below, above)
    low, value = below < 0.5, np.empty(shape.shape)
    value[low] = special.gammaincinv(shape[low], below[low])
    value[~low] = special.gammainccinv(shape[~low], above[~low])
    return np.maximum(value / shape, TINY)


def compute_speckle_tail(looks: float, power: Table) -> Table:
    """Return the probability that speckle of mean 1 exceeds `power`."""
    return np.exp(-power) if looks == 1 else special.gammaincc(looks, looks * power)


def solve_for_rate(
    compute_rate: Callable[[Table, np.ndarray], Table],
    pfa: float,
    count: int,
    low: float = -60,
    high: float = 600,
) -> Table:
    """Solve the decreasing ``compute_rate(x, case) = pfa`` for each of `count` cases; `high` on failure."""

    def compute_residual(x: Table, case: np.ndarray) -> Table:
        with np.errstate(over="ignore", under="ignore"):
            return np.log(np.maximum(compute_rate(x, case.astype(int)), TINY) / pfa)

    result = elementwise.find_root(
        compute_residual, (low, high), args=(np.arange(count),), tolerances={"xatol": 1e-9}
    )
    return np.where(result.success, result.x, high)


def solve_multiplier(levels: Table, weights: Table, pfa: float, looks: float) -> Table:
    """Return, for each row, the a at which speckle exceeds a x level with probability `pfa`.

    A row of `levels` and `weights` is the distribution of one estimate of the clutter level.
    """
    weights = np.broadcast_to(weights, levels.shape)

    def compute_rate(x: Table, case: np.ndarray) -> Table:
        return np.sum(
            weights[case] * compute_speckle_tail(looks, np.exp(x)[..., None] * levels[case]), axis=-1
        )

    return np.exp(solve_for_rate(compute_rate, pfa, len(levels)))
