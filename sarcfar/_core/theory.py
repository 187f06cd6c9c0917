"""Theoretical detector performance: the threshold multiplier and the probability of detection."""

import math
import numbers

import numpy as np
from numpy.typing import ArrayLike

from sarcfar._base.pixels import convert_db_to_power
from sarcfar._core.clutter import Clutter, RuleSettings, averaging, build_independent_rule
from sarcfar._core.clutter.nodes import select_ring_sizes
from sarcfar._core.window import MAX_RADIUS

_MAX_CELLS = (2 * MAX_RADIUS + 1) ** 2


def multiplier(
    pfa: ArrayLike,
    cells: ArrayLike,
    *,
    looks: float = 1,
    method: str = "ca",
    rank: float | tuple[float, float] = 0.75,
) -> float | np.ndarray:
    """Return the factor by which a cell's power must exceed its ring's level, in Rayleigh clutter.

    Parameters
    ----------
    pfa : float or array
        The false-alarm rate.
    cells : int or array
        The number of independent cells in the ring, both sides together. It broadcasts against `pfa`.
    looks : float
        The number of looks, or of pulses whose power is added up.
    method, rank
        As for `cfar`.

    Returns
    -------
    float or array
        A factor of power, such as `cfar` takes as `factor`.

    Examples
    --------
    >>> import sarcfar
    >>> round(sarcfar.multiplier(1e-3, 20), 2)
    8.25
    """
    rates, sizes = np.broadcast_arrays(pfa, cells)
    looks = Clutter.from_looks(looks).looks
    values = []
    for rate, size in zip(rates.ravel().tolist(), sizes.ravel().tolist(), strict=True):
        rule_settings = RuleSettings.from_arguments(method, "rayleigh", rate, rank, None)
        values.append(_compute_multiplier(rule_settings, _validate_cell_count(size), looks))
    return np.reshape(values, rates.shape) if rates.ndim else values[0]


def _compute_multiplier(rule_settings: RuleSettings, cells: int, looks: float) -> float:
    if rule_settings.method == "ca":
        return float(averaging.compute_multiplier(np.array(cells), rule_settings.pfa, looks))
    if rule_settings.method in ("go", "so") and cells % 2:
        raise ValueError(
            f"cells must be even for method={rule_settings.method!r}, which halves the ring; got {cells}"
        )
    return float(build_independent_rule(rule_settings, cells, looks, 1).table[cells])


def _validate_cell_count(cells: float) -> int:
    if not (isinstance(cells, numbers.Real) and 1 <= cells <= _MAX_CELLS and cells == int(cells)):
        raise ValueError(f"cells must be an integer from 1 to {_MAX_CELLS}, got {cells!r}")
    return int(cells)


def detection_probability(
    snr_db: ArrayLike,
    pfa: ArrayLike,
    cells: ArrayLike,
    *,
    looks: float = 1,
    swerling: int = 1,
    method: str = "ca",
    rank: float | tuple[float, float] = 0.75,
) -> float | np.ndarray:
    """Return the probability that the detector flags a target in Rayleigh clutter.

    Parameters
    ----------
    snr_db : float or array
        The target's mean power over the clutter's, in one look.
    pfa, cells, looks, method, rank
        As for `multiplier`. `snr_db`, `pfa` and `cells` broadcast against each other.
    swerling : {0, 1, 2, 3, 4}
        How the target fluctuates. 0 is steady. 1 and 2 are many equal scatterers, and 3 and 4 have a dominant
        one. 1 and 3 are constant over the looks, and 2 and 4 are independent in each.

    Returns
    -------
    float or array

    Examples
    --------
    >>> import sarcfar
    >>> sarcfar.detection_probability([10, 20], 1e-6, 32).round(2)
    array([0.22, 0.84])
    """
    if isinstance(swerling, bool) or swerling not in (0, 1, 2, 3, 4):
        raise ValueError(f"swerling must be 0, 1, 2, 3 or 4, got {swerling!r}")
    looks = Clutter.from_looks(looks).looks
    snr_db, rates, sizes = np.broadcast_arrays(np.asarray(snr_db, float), pfa, cells)
    probabilities = np.empty(snr_db.shape)
    for rate, size in set(zip(rates.ravel().tolist(), sizes.ravel().tolist(), strict=True)):
        selected = (rates == rate) & (sizes == size)
        echo = looks * convert_db_to_power(snr_db[selected].clip(-3000, 3000))
        rule_settings = RuleSettings.from_arguments(method, "rayleigh", rate, rank, None)
        probabilities[selected] = _compute_detection_probability(
            echo,
            rule_settings,
            _validate_cell_count(size),
            looks,
            (math.inf, 1, looks, 2, 2 * looks)[int(swerling)],
        )
    return probabilities if probabilities.ndim else float(probabilities)


def _compute_detection_probability(
    echo: np.ndarray, rule_settings: RuleSettings, cells: int, looks: float, order: float
) -> np.ndarray:
    """Return the detection probability for total target power that is gamma(`order`) with means `echo`.

    A target cell's power is distributed as clutter with k more looks, where k is Poisson with the target's
    power as its mean. Each additional look increases the probability of detection.
    """
    from scipy import special

    factor, ring_looks = _compute_multiplier(rule_settings, cells, looks), cells * looks
    if rule_settings.method == "ca":
        max_threshold = factor / cells * special.gammainccinv(ring_looks, 1e-16)
    else:
        levels, weights = _build_level_distribution(rule_settings, cells, looks)
        thresholds = factor * looks * levels
        max_threshold = thresholds[weights > 0].max()
    max_extra_looks = 2 * max_threshold + 100
    # Beyond the first 8192, the terms vary slowly and are summed in groups.
    extra_looks = np.append(0, select_ring_sizes(1, 8192, int(min(max_extra_looks, 1e18)), 1.002)).astype(
        float
    )
    if rule_settings.method == "ca":
        exceedances = special.betainc(ring_looks, looks + extra_looks, 1 / (1 + factor / cells))
    else:
        exceedances = special.gammaincc(looks + extra_looks[:, None], thresholds) @ weights
    group_starts = (extra_looks[:-1] + 1 + extra_looks[1:]) / 2
    probabilities = np.empty(len(echo))
    for start in range(0, len(echo), 256):
        mean = echo[start : start + 256, None]
        if math.isinf(order):
            group_tails = special.gammainc(group_starts, mean)
        else:
            group_tails = special.betaincc(order, group_starts, order / (order + mean))
        probabilities[start : start + 256] = exceedances[0] + group_tails @ np.diff(exceedances)
    return probabilities.clip(0, 1)


def _build_level_distribution(
    rule_settings: RuleSettings, cells: int, looks: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of the method's level in unit-mean clutter, and their probabilities."""
    from scipy import special

    from sarcfar._core.clutter import levels
    from sarcfar._core.clutter.quadrature import build_quadrature, compute_gamma_quantile

    method, pfa, rank = rule_settings.method, rule_settings.pfa, rule_settings.rank
    if method == "log":
        return levels.build_geometric_mean(cells, looks, pfa)
    if method == "tm":
        return levels.build_trimmed_mean(cells, looks, pfa, (rule_settings.lower_rank, rank))
    # The level is the k-th smallest of the cells, or of the means of the two halves.
    count, shape = (cells, looks) if method == "os" else (2, cells * looks / 2)
    k = {"so": 1, "go": 2}.get(method) or levels.compute_trim_ranks(cells, (rank, rank))[1]
    below, above, weights = build_quadrature(pfa, 0.04)
    below, above = special.betaincinv(k, count - k + 1, below), special.betaincinv(count - k + 1, k, above)
    return np.nan_to_num(compute_gamma_quantile(shape, below, above)), weights
