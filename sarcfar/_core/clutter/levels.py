"""The distributions of clutter-level estimates in unit-mean gamma power, and the multipliers that follow.

A distribution is two arrays: levels, and their probabilities. It resolves the lower tail, where the false
alarms of a small ring occur.
"""

import functools
import math

import numpy as np
from scipy import special

from sarcfar._core.clutter.nodes import fill_table, select_ring_sizes
from sarcfar._core.clutter.quadrature import (
    TINY,
    build_quadrature,
    compute_gamma_quantile,
    solve_multiplier,
)
from sarcfar._core.clutter.rule import Table

type Distribution = tuple[Table, Table]
type Fractions = tuple[float, float]
"""The fractions of a sorted ring between which a trimmed mean is taken."""

_POINT_COUNT = 256
_MAX_SAMPLED_CELLS = 128  # The trimmed mean of more cells is taken to be gamma-distributed.
_SAMPLES_PER_POINT = 16


def compute_trim_ranks(sizes: np.ndarray | int, fractions: Fractions) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-empty slice (start, stop) of a sorted ring of each size that `fractions` selects."""
    stop = np.maximum(np.ceil(fractions[1] * sizes * (1 - 1e-14)), 1).astype(np.int64)
    return np.minimum(np.floor(fractions[0] * sizes * (1 + 1e-14)).astype(np.int64), stop - 1), stop


def compute_asymptotic_level(looks: float | Table, fractions: tuple | None) -> Table:
    """Return the trimmed mean of an infinite ring, or its geometric mean if `fractions` is None."""
    if fractions is None:
        return np.exp(special.digamma(looks)) / looks
    low, high = (special.gammainc(looks + 1, special.gammaincinv(looks, part)) for part in fractions)
    return np.maximum((high - low) / (fractions[1] - fractions[0]), TINY)


def compute_robust_multipliers(cells: int, pfa: float, looks: float, fractions: Fractions | None) -> Table:
    """Return the multipliers of the trimmed mean, or else the geometric mean, for 0 to `cells` cells."""
    sizes = select_ring_sizes(1, 32, cells, 1.2)
    if fractions is None:
        values = _solve_multipliers([build_geometric_mean(size, looks, pfa) for size in sizes], pfa, looks)
        return np.exp(fill_table(cells, sizes, np.log(values)))
    if looks == 1:
        sizes = select_ring_sizes(1, _MAX_SAMPLED_CELLS, cells, 1.2)
        values = np.array([_solve_one_look(_compute_spacing_weights(n, fractions), pfa) for n in sizes])
    else:
        values = _solve_multipliers([build_trimmed_mean(n, looks, pfa, fractions) for n in sizes], pfa, looks)
    # The ranks are integers, so the multiplier is not smooth in the size. Its product with the level is.
    exact_sizes, levels = np.arange(1, min(cells, 4096) + 1), np.empty(cells + 1)
    levels[:] = compute_asymptotic_level(looks, fractions)
    start, stop = compute_trim_ranks(exact_sizes, fractions)
    levels[exact_sizes] = compute_asymptotic_level(looks, (start / exact_sizes, stop / exact_sizes))
    return np.exp(fill_table(cells, sizes, np.log(values * levels[sizes]))) / levels


@functools.lru_cache(maxsize=16)
def compute_recursive_multipliers(forgetting_factor: float, pfa: float, looks: float) -> Table:
    """Return the multipliers of a mean that gives frame n the weight max(1 / n, `forgetting_factor`).

    Entry n applies after n frames, and the last one to all later frames.
    """
    uniform_count, decay = math.floor(1 / forgetting_factor), 1 - forgetting_factor
    last_count = uniform_count + math.ceil(6 / forgetting_factor)
    counts = np.union1d(select_ring_sizes(1, 80, last_count, 1.05), uniform_count)

    def compute_weights(count: int) -> Table:
        first_count = min(count, uniform_count)
        decays = decay ** np.arange(count - first_count + 1)
        return np.append(forgetting_factor * decays[:-1], np.full(first_count, decays[-1] / first_count))

    if looks == 1:
        values = np.array([_solve_one_look(compute_weights(count), pfa) for count in counts])
    else:
        tilted = (_tilt_weighted_sum(compute_weights(count), looks, pfa) for count in counts)
        values = _solve_multipliers([(terms.sum(axis=1), weights) for terms, weights in tilted], pfa, looks)
    return fill_table(last_count, counts, values)


def build_geometric_mean(size: int, looks: float, pfa: float) -> Distribution:
    """Return the saddle-point distribution of the geometric mean of `size` cells."""
    if size == 1:
        return _approximate_trimmed_mean(size, looks, pfa, (0, 1))
    # Tilting the distribution of log power changes only its gamma shape.
    shapes = np.geomspace(looks * 1e-4, looks + 100 * (1 + math.sqrt(looks)), 2**14)
    logs = special.digamma(shapes)
    exponents = size * (special.gammaln(shapes) - special.gammaln(looks) - (shapes - looks) * logs)
    kept = np.flatnonzero(exponents > math.log(pfa * 1e-8))
    shapes = np.geomspace(shapes[max(kept[0] - 1, 0)], shapes[min(kept[-1] + 1, 2**14 - 1)], _POINT_COUNT)
    logs = special.digamma(shapes)
    exponents = size * (special.gammaln(shapes) - (shapes - looks) * logs)
    weights = special.softmax(exponents + np.log(shapes * np.sqrt(special.polygamma(1, shapes))))
    return np.maximum(np.exp(logs) / looks, TINY), weights


def build_trimmed_mean(size: int, looks: float, pfa: float, fractions: Fractions) -> Distribution:
    """Return the distribution of the trimmed mean of `size` cells.

    In one look it is a weighted sum of the independent, exponential spacings of the sorted cells. For other
    looks, seeded rings are drawn at each value of that sum, and their cells are mapped to gamma quantiles.
    """
    start, stop = compute_trim_ranks(size, fractions)
    if size > _MAX_SAMPLED_CELLS or stop - start == size:
        return _approximate_trimmed_mean(size, looks, pfa, (start / size, stop / size))
    weights = _compute_spacing_weights(size, fractions)
    terms, probabilities = _tilt_weighted_sum(weights, 1, pfa)
    if looks == 1:
        return terms.sum(axis=1), probabilities
    samples = terms * np.random.default_rng(size).standard_exponential((_SAMPLES_PER_POINT, *terms.shape))
    samples *= (terms.sum(axis=1) / samples.sum(axis=2))[..., None]
    spacings, probabilities = (
        samples.reshape(-1, stop) / weights,
        np.tile(probabilities, len(samples)) / len(samples),
    )

    cell_logs = np.log(np.cumsum(spacings / (size - np.arange(int(stop))), axis=1)[:, start:])
    knots, step = np.linspace(cell_logs.min(), cell_logs.max() + 1e-9, 512, retstep=True)
    quantiles = np.log(
        compute_gamma_quantile(looks, -np.expm1(-np.exp(knots)), np.exp(-np.exp(knots)).clip(TINY))
    )
    positions = (cell_logs - knots[0]) / step
    indices = positions.astype(np.intp)
    logs = np.log(
        np.exp(quantiles[indices] + np.diff(quantiles)[indices] * (positions - indices)).mean(axis=1)
    )

    bins = ((logs - logs.min()) / np.ptp(logs) * (_POINT_COUNT - 1)).astype(np.intp)
    totals = np.bincount(bins, probabilities, _POINT_COUNT)
    return np.exp(np.bincount(bins, probabilities * logs, _POINT_COUNT) / totals.clip(TINY)), totals


def _approximate_trimmed_mean(size: int, looks: float, pfa: float, fractions: Fractions) -> Distribution:
    """Return the gamma distribution with the asymptotic mean and variance of the trimmed mean."""
    edges, width = special.gammaincinv(looks, fractions), fractions[1] - fractions[0]
    clipped_weights, limits = (
        np.array([fractions[0], 1 - fractions[1]]),
        np.nan_to_num(edges / looks, posinf=0),
    )
    # The variance is that of the winsorized cells over size x width².
    first = np.diff(special.gammainc(looks + 1, edges))[0]
    second = np.diff(special.gammainc(looks + 2, edges))[0] * (1 + 1 / looks)
    variance = second + clipped_weights @ limits**2 - (first + clipped_weights @ limits) ** 2
    step = -2 * special.ndtri(pfa * 1e-8) / (_POINT_COUNT - 0.5)
    below, above, weights = build_quadrature(pfa, step)
    return first / width * compute_gamma_quantile(size * first**2 / variance, below, above), weights


def _tilt_weighted_sum(weights: Table, looks: float, pfa: float) -> tuple[Table, Table]:
    """Return the saddle points of the sum of cells times `weights`: its terms at each, and probabilities."""
    weights, largest = weights[weights > 0], weights.max()
    # The tilts are uniform in the log of the factor by which they scale the term with the largest weight.
    lowest = math.log(_solve_one_look(weights, max((pfa * 1e-8) ** (1 / looks), 1e-280)) * largest + 1)
    spread = largest / math.sqrt(looks * weights @ weights)
    rates = np.exp(np.linspace(-min(8 * spread, 5), lowest + 8 * spread, _POINT_COUNT))
    tilts = (rates - 1) / largest
    terms = weights / (1 + np.outer(tilts, weights))
    levels = terms.sum(axis=1)
    exponents = looks * (np.log(terms).sum(axis=1) + tilts * levels)
    return terms, special.softmax(exponents + np.log(np.linalg.norm(terms * rates[:, None], axis=1)))


def _compute_spacing_weights(size: int, fractions: Fractions) -> Table:
    """Return the weights of the independent unit exponentials whose sum is the one-look trimmed mean."""
    start, stop = compute_trim_ranks(size, fractions)
    ranks = np.arange(int(stop))
    return (stop - np.maximum(ranks, start)) / ((size - ranks) * (stop - start))


def _solve_one_look(weights: Table, pfa: float) -> float:
    """Return the multiplier of a sum of unit exponentials times `weights`: prod(1 + a w) = 1 / `pfa`."""
    # Newton's method on a convex function of log a converges from any start.
    log_multiplier = math.log(-math.log(pfa) / weights.sum())
    for _ in range(50):
        terms = math.exp(log_multiplier) * weights
        step = (np.log1p(terms).sum() + math.log(pfa)) / (terms / (1 + terms)).sum()
        log_multiplier -= step
        if abs(step) < 1e-12:
            break
    return math.exp(log_multiplier)


def _solve_multipliers(distributions: list[Distribution], pfa: float, looks: float) -> Table:
    levels, weights = np.swapaxes(distributions, 0, 1)
    return solve_multiplier(levels, weights, pfa, looks)
