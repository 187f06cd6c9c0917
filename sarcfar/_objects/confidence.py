"""The probability that an object is a ship, from its shape, its surroundings and its contrast."""

import math

import numpy as np

from sarcfar._base.jit import compile_package_kernel, compile_subroutine
from sarcfar._objects import tuning
from sarcfar._objects.segmentation import SATURATED_POWER

_WEIGHTS = tuple(tuning.CONFIDENCE.values())
_RADIOMETRIC_WEIGHTS = np.array([tuning.RADIOMETRIC_CONFIDENCE.get(name, 0.0) for name in tuning.CONFIDENCE])
_TRUNCATED_WEIGHT = tuning.RADIOMETRIC_CONFIDENCE["truncated"]


@compile_package_kernel
def compute_features(record: np.void) -> tuple[float, ...]:
    """Return the features of a merged `HULL` record, in the order of `tuning.CONFIDENCE`."""
    mean_power, elongation = record["mass"] / record["area"], record["length"] / record["width"]
    is_typical = is_typical_ship(record)
    # A display stretch saturates the ships, so unsaturated objects are mostly wakes and ghosts.
    penalizes_grey = record["is_stretched"] and not is_typical
    return (
        1.0,
        math.log(record["evidence"]),
        math.log(mean_power / record["clutter_level"]),
        _compute_fill(record),
        record["blur"],
        max(math.log(2 / elongation), 0.0),
        max(math.log(elongation / 6), 0.0),
        1.0 if is_typical else 0.0,
        1.0 if record["border_fraction"] else 0.0,
        record["is_attached"],
        record["suppression"],
        record["outlier_fraction"],
        math.log(SATURATED_POWER / mean_power) if penalizes_grey else 0.0,
        math.log(SATURATED_POWER / record["smooth_peak"]) if penalizes_grey else 0.0,
        record["evidence_fraction"],
    )


@compile_subroutine
def compute_confidence(record: np.void) -> float:
    """Return the probability that a merged `HULL` record is a ship."""
    values, log_odds = compute_features(record), 0.0
    for k in range(len(values)):
        log_odds += _WEIGHTS[k] * values[k]
    return 1 / (1 + math.exp(-log_odds))


@compile_subroutine
def compute_radiometric_confidence(record: np.void) -> tuple[float, float]:
    """Return that probability at Sentinel-1's resolution, with and without the penalty for truncation."""
    values, log_odds = compute_features(record), 0.0
    for k in range(len(values)):
        log_odds += _RADIOMETRIC_WEIGHTS[k] * values[k]
    penalty = _TRUNCATED_WEIGHT if record["border_fraction"] else 0.0
    return 1 / (1 + math.exp(-log_odds)), 1 / (1 + math.exp(penalty - log_odds))


@compile_subroutine
def is_typical_ship(record: np.void) -> bool:
    """Whether a `HULL` record is significant, compact, of a ship's proportions and on open sea."""
    min_evidence, min_fill, min_fraction, min_elongation, max_elongation, max_outlier_fraction = (
        tuning.TYPICAL_SHIP
    )
    min_elongation = 1.0 if record["evidence"] > tuning.STRONG_EVIDENCE else min_elongation
    return (
        record["evidence"] > min_evidence
        and _compute_fill(record) > min_fill
        and record["evidence_fraction"] > min_fraction
        and min_elongation < record["length"] / record["width"] < max_elongation
        and record["outlier_fraction"] < max_outlier_fraction
        and not record["is_attached"]
    )


@compile_subroutine
def _compute_fill(record: np.void) -> float:
    return min(record["area"] / (record["length"] * record["width"]), 1.0)
