"""Cell-averaging multipliers for gamma-distributed power."""

import numpy as np

from sarcfar._core.clutter.nodes import fill_table, select_ring_sizes
from sarcfar._core.clutter.rule import Table

_POINTS = 1024  # the discretization of the distribution of a sum of channels


def compute_multiplier(sizes: np.ndarray, pfa: float | Table, looks: float) -> Table:
    """Return the upper `pfa` quantile of F(2 looks, 2 N looks) for each ring size N in `sizes`."""
    if looks == 1:
        return sizes * np.expm1(-np.log(pfa) / sizes)
    from scipy import special

    # pixel / (pixel + ring) is beta-distributed. It and its complement each come from their accurate tail.
    pixel, ring = (
        special.betainccinv(looks, sizes * looks, pfa),
        special.betaincinv(sizes * looks, looks, pfa),
    )
    return sizes * pixel / np.maximum(ring, 1e-250)


def compute_multiplier_table(cells: int, pfa: float, looks: float, channels: int = 1) -> Table:
    """Return multipliers for N from 0 to `cells`, or that quantile of the mean of `channels` F variates."""
    sizes = select_ring_sizes(1, 4096, cells, 1.01)
    table = fill_table(cells, sizes, compute_multiplier(sizes, pfa, looks))
    if channels == 1:
        return table
    sizes = select_ring_sizes(1, 8, cells, 1.3)
    values = np.array([_compute_channel_multiplier(size, pfa, looks, channels) for size in sizes])
    return table * fill_table(cells, sizes, values / table[sizes])


def _compute_channel_multiplier(size: int, pfa: float, looks: float, channels: int) -> float:
    """Convolve one channel's distribution with itself. No term is negative, so the tail stays accurate."""
    from scipy import special

    # Each channel has a mean of about 1, so the sum rarely exceeds this by much.
    span = compute_multiplier(np.array(size), pfa / channels, looks) + 1.5 * channels
    points = max(_POINTS, 8 * channels)
    while True:
        # Values are rounded to evenly spaced points. `tail` is the probability of exceeding each point.
        edges = (np.arange(points) + 0.5) * span / points
        tail = special.betainc(size * looks, looks, size / (size + edges))
        total = None
        for bit in reversed(f"{channels:b}"):
            if bit == "1":
                total = tail if total is None else _convolve_tails(total, tail)
            tail = _convolve_tails(tail, tail)
        assert total is not None
        if total[-1] < pfa:
            return float(np.interp(-np.log(pfa), -np.log(np.maximum(total, 1e-300)), edges)) / channels
        span *= 2


def _convolve_tails(first: Table, second: Table) -> Table:
    return first + np.convolve(-np.diff(first, prepend=1), second)[: len(first)]
