"""Gamma speckle on a texture whose strength is estimated from each ring: the K and G0 distributions.

K's texture is gamma, and G0's the inverse of a gamma. The texture's variance follows from the ring's
coefficient of variation. Using that estimate as the true value gives too many false alarms, so a
correction is fitted for each ring size on seeded simulated rings, such that the rate holds for every
strength of texture.

A small ring often underestimates a strong texture, and no rule then has the same rate for all strengths. Its
fit keeps the worst rate near the design rate. If the texture of the whole image has been estimated, the
thresholds are shifted so that the rate holds for that strength.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from sarcfar._base import codes
from sarcfar._core.clutter import averaging
from sarcfar._core.clutter.nodes import fill_table
from sarcfar._core.clutter.quadrature import (
    TINY,
    build_quadrature,
    compute_gamma_quantile,
    compute_speckle_tail,
    solve_multiplier,
)
from sarcfar._core.clutter.rule import Rule, Table

_COLUMNS = 8 * codes.TEXTURE_STEPS
_SIZES = np.array([4, 8, 16, 24, 40, 64, 100, 160, 256, 400, 640, 1024, 2048, 4096])
_SMALL_RING_CELLS = 400  # rings with fewer cells are small
_DRAWS, _RINGS = 2**19, 4096

# The strengths used in the fit. A strength is 1 / shape, which for K is the texture's variance.
_STRENGTHS = {
    "k": np.array([0, 0.03, 0.07, 0.15, 0.3, 0.55, 1, 1.7, 3, 5]),
    "g0": np.array([0, 0.03, 0.06, 0.1, 0.16, 0.24, 0.33, 0.45, 0.6, 0.8]),
}
_KNOTS = np.log1p([0, 0.15, 0.5, 1.5, 4, 10])  # of the correction, in log(1 + estimated variance)
# In a small ring's fit, a log rate ratio above the first value has the second as its extra weight.
_MAX_LOG_RATIO, _EXCESS_WEIGHT = np.log(1.15), 12
_LEVEL_STEP = 0.05


class TextureRule(NamedTuple):
    """A TEXTURE rule, and the shifts that specialize it for a known texture strength."""

    rule: Rule
    strengths: Table
    sizes: np.ndarray
    shifts: Table
    """By ring size and strength: the shift of the log threshold that gives the design rate."""

    def to_rule(self, strength: float) -> Rule:
        shifts = np.array([np.interp(strength, self.strengths, row) for row in self.shifts])
        gains = fill_table(len(self.rule.table) - 1, self.sizes, shifts, power=0.5)
        gains[: self.sizes[0]] = shifts[0]
        return self.rule.apply_gain(np.exp(gains))


@functools.lru_cache(maxsize=16)
def design_texture_rule(
    cells: int, pfa: float, looks: float, distribution: str, channels: int
) -> TextureRule:
    """Fit the rule for rings of up to `cells` cells. Channels share the texture but not the speckle."""
    below, above, weights = build_quadrature(pfa, 0.1)
    strengths, tested_looks = _STRENGTHS[distribution], looks * channels

    def compute_texture_quantiles(strength: Table) -> Table:
        gamma = compute_gamma_quantile(1 / np.maximum(strength, 1e-9)[:, None], below, above)
        return gamma if distribution == "k" else (1 - strength[:, None]) / gamma

    # The log ratio of the distribution's quantile to that of pure speckle, for each column of the grid.
    estimates = np.log((1 + (np.arange(_COLUMNS) / codes.TEXTURE_STEPS) ** 2) / (1 + 1 / looks)).clip(0)
    samples = np.linspace(0, 1, 48) ** 2 * estimates[-1]
    variances = np.expm1(samples)
    implied = variances if distribution == "k" else variances / (1 + 2 * variances)
    quantiles = np.log(solve_multiplier(1 / compute_texture_quantiles(implied), weights, pfa, tested_looks))
    excess = np.maximum.accumulate(np.interp(estimates, samples, quantiles - quantiles[0]))

    # For each texture, the log of the rate over the design rate at each log threshold.
    levels = (
        np.log(special.gammainccinv(tested_looks, pfa) / tested_looks) + np.arange(-160, 481) * _LEVEL_STEP
    )
    with np.errstate(over="ignore"):
        speckle_levels = np.exp(levels)[:, None] / compute_texture_quantiles(strengths)[:, None]
        tails = compute_speckle_tail(tested_looks, speckle_levels) @ weights
    log_ratios = np.log(tails.clip(TINY) / pfa)

    speckle = averaging.compute_multiplier_table(max(cells, _SIZES[-1]), pfa, looks, channels)
    basis = np.stack([np.interp(estimates, _KNOTS, row) for row in np.eye(len(_KNOTS))], axis=1)
    sizes = _SIZES[: np.searchsorted(_SIZES, cells) + 1]
    sums = np.stack([_simulate_sums(strength, looks, distribution) for strength in strengths], axis=1)
    rows, shifts = [], []
    for size in sizes:
        starts = np.arange(_RINGS) * ((_DRAWS - size) // _RINGS)
        mean, square, speckle_mean, gamma_mean = (sums[..., starts + size] - sums[..., starts]).clip(
            TINY
        ) / size
        columns = np.sqrt((square / mean / mean - 1).clip(0)) * codes.TEXTURE_STEPS
        index = columns.round().clip(0, _COLUMNS - 1).astype(int)
        curves = log_ratios
        if size < _SMALL_RING_CELLS:
            # False alarms come from rare rings with a low mean, which the simulation undersamples. But the
            # mean of gamma draws is independent of their proportions, so it is integrated out exactly.
            sign = 1 if distribution == "k" else -1
            mean = mean / speckle_mean / gamma_mean**sign
            curves = _average_over_gamma(log_ratios, np.full(len(strengths), size * looks), 1, pfa)
            curves = _average_over_gamma(curves, size / np.maximum(strengths, 1e-9), sign, pfa)
        start = (np.log(speckle[size] * mean) + excess[index] - levels[0]) / _LEVEL_STEP
        correction, shift = _fit_correction(start, basis[index], curves, size < _SMALL_RING_CELLS)
        rows.append(excess + basis @ correction)
        shifts.append(shift)
    node = np.nan_to_num(fill_table(cells, np.append(sizes, np.inf), np.arange(len(sizes) + 1.0)))
    rule = Rule(codes.TEXTURE, codes.POWER, speckle[: cells + 1], node, np.exp([*rows, excess]))
    return TextureRule(rule, strengths, sizes, np.array(shifts))


def _simulate_sums(strength: float, looks: float, distribution: str) -> Table:
    """Return the cumulative sums of simulated power, of its square, and of its two gamma factors."""
    rng = np.random.default_rng(0)
    speckle = rng.gamma(looks, 1 / looks, _DRAWS)
    gamma = rng.gamma(1 / strength, strength, _DRAWS) if strength else np.ones(_DRAWS)
    power = speckle * gamma if distribution == "k" else speckle * (1 - strength) / gamma
    return np.cumsum([power, power * power, speckle, gamma], axis=1)


def _average_over_gamma(log_ratios: Table, shapes: Table, sign: int, pfa: float) -> Table:
    """Average each texture's curve over a threshold multiplied or divided (`sign`) by a gamma of mean 1."""
    below, above, weights = build_quadrature(pfa, 0.25)
    steps = np.arange(log_ratios.shape[1])
    offsets = sign * np.log(compute_gamma_quantile(shapes[:, None], below, above)) / _LEVEL_STEP
    shifted = [
        np.interp(steps[:, None] + offset, steps, curve)
        for offset, curve in zip(offsets, log_ratios, strict=True)
    ]
    return np.log(np.exp(shifted) @ weights + TINY)


def _fit_correction(start: Table, basis: Table, log_ratios: Table, is_small: bool) -> tuple[Table, Table]:
    """Return the correction at the knots that brings each texture's rate closest to `pfa`, and the shifts.

    `start` is the position of each ring's uncorrected threshold on its texture's curve in `log_ratios`.
    """
    roughness = np.diff(np.eye(len(_KNOTS)), axis=0) * 0.3

    def compute_log_rates(offsets: Table) -> tuple[Table, Table]:
        """Return each texture's log ratio of rate to design rate, and each ring's term of its derivative."""
        position = start + offsets / _LEVEL_STEP
        cell = position.astype(int).clip(0, log_ratios.shape[1] - 2)
        low, high = (np.take_along_axis(log_ratios, cell, 1), np.take_along_axis(log_ratios, cell + 1, 1))
        logs = low + (high - low) * (position - cell)
        maxima = logs.max(axis=1, keepdims=True)
        parts = np.exp(logs - maxima) / _RINGS
        total = parts.sum(axis=1, keepdims=True)
        return (maxima + np.log(total))[:, 0], parts / total * (high - low) / _LEVEL_STEP

    @functools.lru_cache(maxsize=1)
    def compute_residuals(*correction: float) -> tuple[Table, Table]:
        """Return the residuals and their Jacobian."""
        logs, slopes = compute_log_rates(basis @ correction)
        slopes = (slopes[:, None] @ basis)[:, 0]
        if is_small:  # Penalize a rate above the design rate strongly, and one far below it weakly.
            excess = _EXCESS_WEIGHT * (logs > _MAX_LOG_RATIO)
            slopes *= (1 / np.hypot(1, logs) + excess)[:, None]
            logs = np.arcsinh(logs) + excess * (logs - _MAX_LOG_RATIO)
        return np.concatenate([logs, roughness @ correction]), np.vstack([slopes, roughness])

    correction = optimize.least_squares(
        lambda x: compute_residuals(*x)[0],
        np.zeros(len(_KNOTS)),
        lambda x: compute_residuals(*x)[1],
        ftol=1e-3,
    ).x
    shifts = np.zeros(len(log_ratios))
    for _ in range(4):  # Newton's method
        logs, slopes = compute_log_rates(basis @ correction + shifts[:, None])
        shifts -= (logs / np.minimum(slopes.sum(axis=1), -0.1)).clip(-2, 2)
    return correction, shifts


_LOOKS = np.exp(np.arange(0, 4.7, 0.1))  # the candidates of `separate_texture`


def separate_texture(blocks: Table, distribution: str, one_look: bool = False) -> tuple[Table, Table]:
    """Estimate the speckle's looks and the texture's strength for each image of (images, blocks, cells).

    The logarithms of speckle and texture add, and so do their variances and their third moments. These two
    moments determine the two shapes. The K distribution is symmetric in them, so the smaller is taken as the
    looks.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        is_valid = (blocks > 0) & (blocks < np.inf)
        counts = is_valid.sum(axis=-1)
        logs = np.log(np.where(is_valid, blocks, 1))
        logs = (logs - (logs.sum(axis=-1) / counts.clip(1))[..., None].astype(logs.dtype)) * is_valid
        squares = logs * logs
        second = squares.sum(axis=-1) / (counts - 1)
        third = (squares * logs).sum(axis=-1) * counts / ((counts - 1) * (counts - 2))

        # Exclude constant blocks, and those that contain a ship or a shore.
        usable = (counts >= 16) & (second > 1e-9)
        median = np.take_along_axis(
            np.sort(np.where(usable, second, np.inf)), usable.sum(axis=1, keepdims=True) // 2, axis=1
        )
        weights = counts * (usable & (second < median * (1 + 8 / np.sqrt(counts))))
        second, third = (
            np.nansum(moment * weights, axis=1) / weights.sum(axis=1) for moment in (second, third)
        )

    # For each candidate, the texture explains the remaining variance. Select the best match of the third
    # moment.
    strength_nodes = np.append(0, np.geomspace(1e-4, 10, 200))
    variances, skews = (np.append(0, special.polygamma(order, 1 / strength_nodes[1:])) for order in (1, 2))
    rest = second[:, None] - special.polygamma(1, _LOOKS)
    strengths = np.interp(rest, variances, strength_nodes)
    sign = 1 if distribution == "k" else -1
    expected = special.polygamma(2, _LOOKS) + np.interp(rest, variances, skews) * sign
    residuals = abs(expected - third[:, None])
    residuals[:, :-1][rest[:, 1:] < 0] = np.inf  # speckle alone would exceed the image's variance
    if distribution == "k":
        residuals[:, 1:][strengths[:, 1:] * _LOOKS[1:] > 1.1] = np.inf
    best = np.nan_to_num(residuals[:, : 1 if one_look else None], nan=np.inf).argmin(axis=1)
    return _LOOKS[best], np.nan_to_num(strengths[np.arange(len(best)), best])
