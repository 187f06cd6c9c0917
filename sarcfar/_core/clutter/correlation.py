"""Corrections of the multiplier for correlation between neighbouring cells.

Correlation reduces the effective number of independent cells, so the ring's mean has more variance and the
multiplier must rise. If neighbours' power has the correlation r, that of cells k apart is assumed to be
r^(k²). This is a good approximation for all common tapers, and for resampled images.
"""

import dataclasses
import functools
import math

import numpy as np

from sarcfar._core.clutter.rule import Rule, Table
from sarcfar._core.window import Ring

Correlation = tuple[float, float]

_MAX_EXACT_CELLS = 512  # up to this ring size, the full covariance matrix is used
_TILTS = np.geomspace(1e-3, 1e7, 300)


def compute_gains(ring: Ring, correlation: Correlation, pfa: float, looks: float) -> Table:
    """Return the factor by which `correlation` raises the mean's multiplier, for 0 to all valid cells."""
    cells = ring.cells
    if cells <= _MAX_EXACT_CELLS:
        modes = _compute_modes(ring, correlation)
    else:
        modes = _build_uniform_modes(cells, _compute_redundancy(ring, correlation))
    uncorrelated = _approximate_multiplier(*_build_uniform_modes(cells, 1), cells, pfa, looks)
    gain = _approximate_multiplier(*modes, cells, pfa, looks) / uncorrelated
    # log(gain) is approximately proportional to the mean's variance, and so to 1 / cells. A gain below 1
    # results from a guard so thin that a bright cell raises its ring's mean, at any ring size.
    variance_ratio = cells / np.arange(cells + 1).clip(min(4, cells)) if gain > 1 else np.ones(cells + 1)
    return np.exp(np.minimum(math.log(gain) * variance_ratio, 50))


def adjust_for_effective_cells(rule: Rule, ring: Ring, correlation: Correlation) -> Rule:
    """Return the σ-based `rule` with each entry replaced by that of the effective number of cells."""
    # The variance of the mean grows with the correlation, and that of σ with its square.
    squared = correlation[0] ** 2, correlation[1] ** 2
    redundancy = (_compute_redundancy(ring, correlation) + _compute_redundancy(ring, squared)) / 2
    sizes = np.arange(2.0, ring.cells + 1)
    table, node = rule.table.copy(), rule.node.copy()
    table[2:] = np.sinh(np.interp(-redundancy / sizes, -1 / sizes, np.arcsinh(table[2:])))
    node[2:] = np.interp(-redundancy / sizes, -1 / sizes, node[2:])
    return dataclasses.replace(rule, table=table, explicit_node=node)


def _compute_redundancy(ring: Ring, correlation: Correlation) -> float:
    """Return the variance of the ring's mean, relative to that of as many independent cells."""

    def sum_line_pairs(first: int, second: int, neighbours: float) -> float:
        """Sum the correlation over all cell pairs of two centred lines of half-widths `first`, `second`."""
        lags = np.arange(-first - second, first + second + 1)
        overlaps = np.minimum(first + second + 1 - abs(lags), 2 * min(first, second) + 1)
        return float(overlaps @ neighbours ** (lags * lags))

    def sum_box_pairs(first: tuple[int, ...], second: tuple[int, ...]) -> float:
        return math.prod(map(sum_line_pairs, first, second, correlation))

    guard, outer = ring[:2], ring[2:]
    return (
        sum_box_pairs(outer, outer) - 2 * sum_box_pairs(outer, guard) + sum_box_pairs(guard, guard)
    ) / ring.cells


@functools.lru_cache(maxsize=256)
def _compute_modes(ring: Ring, correlation: Correlation) -> tuple[Table, Table, Table]:
    """Return the eigenmodes of the complex signal in a cell and its ring.

    The three arrays hold each mode's power, its multiplicity, and its power in the cell under test.
    """
    rows, cols = np.mgrid[-ring.outer_rows : ring.outer_rows + 1, -ring.outer_cols : ring.outer_cols + 1]
    in_ring = (abs(rows) > ring.guard_rows) | (abs(cols) > ring.guard_cols)
    rows, cols = np.append(0, rows[in_ring]), np.append(0, cols[in_ring])
    # The correlation of the complex echo is the square root of that of its power.
    covariance = np.sqrt(
        correlation[0] ** ((rows[:, None] - rows) ** 2) * correlation[1] ** ((cols[:, None] - cols) ** 2)
    )
    powers, vectors = np.linalg.eigh(np.where(covariance > 1e-12, covariance, 0))
    powers = powers.clip(0)
    return powers, np.ones(len(powers)), powers * vectors[0] ** 2


def _build_uniform_modes(cells: int, redundancy: float) -> tuple[Table, Table, Table]:
    """Return the modes of ``cells / redundancy`` independent ring cells and an independent test cell."""
    return np.array([1, redundancy]), np.array([1, cells / redundancy]), np.array([1.0, 0.0])


def _approximate_multiplier(
    powers: Table, counts: Table, cell_powers: Table, cells: int, pfa: float, looks: float
) -> float:
    """Return the multiplier of the ring's mean, by the saddle-point approximation.

    A false alarm is a positive value of cell - c x ring, a quadratic form in the modes. Each exponential tilt
    of the modes' distribution is the saddle point for one c, and gives the rate for that c. The approximation
    error is nearly the same with and without correlation, so it cancels in their ratio.
    """
    tilts = _TILTS[:, None] / cells
    damped = 1 / (1 + tilts * powers)
    tilt = tilts[:, 0]
    total_power = (powers * damped) @ counts
    once, twice, thrice = damped @ cell_powers, damped**2 @ cell_powers, (powers * damped**3) @ cell_powers
    weight = total_power / (twice + total_power * tilt * once)  # of the cell under test: 1 + 1 / c
    rest = twice / (twice + total_power * tilt * once)
    curvature = (powers * damped) ** 2 @ counts + total_power**2 - 2 * weight * thrice / rest
    exponent = np.log1p(tilts * powers) @ counts + np.log(rest)
    with np.errstate(invalid="ignore", divide="ignore"):
        neg_log_rate = looks * exponent + np.log(tilt * np.sqrt(2 * math.pi * looks * curvature))
        log_multiplier = np.log(cells / (weight - 1))
    usable = np.isfinite(neg_log_rate) & np.isfinite(log_multiplier)
    return math.exp(
        np.interp(-math.log(pfa), np.maximum.accumulate(neg_log_rate[usable]), log_multiplier[usable])
    )
