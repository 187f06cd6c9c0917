"""One-to-one assignment of a scene's detections to AIS ships.

Positions are complex numbers, east + i north, in metres on the tangent plane at the scene's centre.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

from sarcfar.scene._ais.tracks import Fixes, compute_bearing
from sarcfar.scene._georeferencing.geolocation import get_ellipsoid
from sarcfar.scene._scene import Scene

_POSITION_SIGMA = 50.0
"""The standard deviation in metres between the AIS fix and the detection of a small stationary ship."""
_ANTENNA_FRACTION = 0.2
"""The typical offset of the antenna from the ship's centre, as a fraction of its length."""
_LENGTH_SIGMA = 0.6
"""The standard deviation of log(measured length / reported length)."""
_MAX_LENGTH_PENALTY = 1.5
"""Reported lengths can be wrong, so a length mismatch can break a tie but cannot prevent a match."""
_DARK_FRACTION, _AREA_PER_DARK_SHIP = 0.2, (3e6, 1e8)
"""The prior fraction of dark detections, and the bounds on the resulting sea area per dark ship in m²."""
_MAX_MATCH_DISTANCE = 3000.0
"""The maximum distance of a match, in metres."""

_TYPICAL_SHIFT_SECONDS = 70.0
"""Slant range over platform speed, times the sine of the incidence angle, for a radar in low orbit."""
_TYPICAL_INCLINATION = math.radians(98.0)
_KNOWN_GEOMETRY_SECONDS, _UNKNOWN_GEOMETRY_SECONDS = 7.0, 20.0
"""A moving ship's image position is uncertain by the distance that it travels in this time."""


class PredictedPositions(NamedTuple):
    """The predicted image position of each AIS ship, and its standard deviation."""

    lon: np.ndarray
    lat: np.ndarray
    sigma_m: np.ndarray


class Assignment(NamedTuple):
    """The matched AIS ship and detection indices, their distances, and the total log odds."""

    vessel_indices: np.ndarray
    detection_indices: np.ndarray
    distances_m: np.ndarray
    log_odds: float


def predict_positions(fixes: Fixes, scene: Scene) -> Iterator[PredictedPositions]:
    """Yield position hypotheses: radial velocity displaces a ship along the satellite's track.

    A product's metadata gives one hypothesis. For a raster without it, the hypotheses are no displacement and
    those of a sun-synchronous orbit, ascending or descending and looking right or left.
    """
    assert scene.geo is not None
    speed = abs(fixes.velocity)
    if scene.acquisition:
        rows, cols = scene.geo.rowcol(fixes.lon, fixes.lat)
        row_shift, col_shift = scene.acquisition.compute_motion_offset(
            rows, cols, fixes.velocity.real, fixes.velocity.imag
        )
        lon, lat = scene.geo.lonlat(rows + row_shift, cols + col_shift)
        yield PredictedPositions(lon, lat, np.hypot(fixes.sigma_m, _KNOWN_GEOMETRY_SECONDS * speed))
        return
    sigma = np.hypot(fixes.sigma_m, _UNKNOWN_GEOMETRY_SECONDS * speed)
    yield PredictedPositions(fixes.lon, fixes.lat, sigma)
    geodesic = get_ellipsoid()
    tilt = np.arcsin((math.cos(_TYPICAL_INCLINATION) / np.cos(np.radians(fixes.lat))).clip(-1, 1))
    for look_side in (1, -1):
        for heading in (tilt, math.pi - tilt):
            track = 1j * np.exp(-1j * heading)
            range_velocity = (fixes.velocity * np.conj(-1j * look_side * track)).real
            shift = -_TYPICAL_SHIFT_SECONDS * range_velocity * track
            lon, lat, _ = geodesic.fwd(fixes.lon, fixes.lat, compute_bearing(shift), abs(shift))
            yield PredictedPositions(lon, lat, sigma)


def assign_detections(
    predicted: np.ndarray,
    sigma_m: np.ndarray,
    reported_m: np.ndarray,
    detections: np.ndarray,
    measured_m: np.ndarray,
    searched_m2: float,
) -> Assignment:
    """Return the maximum-likelihood assignment. `reported_m` and `measured_m` are lengths, or NaN.

    A pair's odds compare "the detection is this AIS ship" with "it is a dark ship at that position by
    chance".
    """
    trees = [KDTree(np.column_stack([points.real, points.imag])) for points in (predicted, detections)]
    nearby_pairs = trees[0].sparse_distance_matrix(trees[1], _MAX_MATCH_DISTANCE, output_type="ndarray")
    vessel_ids, detection_ids, distances_m = nearby_pairs["i"], nearby_pairs["j"], nearby_pairs["v"]
    antenna_offset = _ANTENNA_FRACTION * np.nan_to_num(
        np.fmax(reported_m[vessel_ids], measured_m[detection_ids])
    )
    variance = sigma_m[vessel_ids] ** 2 + antenna_offset**2 + _POSITION_SIGMA**2
    area = np.clip(searched_m2 / (_DARK_FRACTION * max(len(detections), 1)), *_AREA_PER_DARK_SHIP)
    # Student's t distribution with 4 degrees of freedom tolerates outliers from late reports or poor
    # georeferencing.
    pair_log_odds = np.log(area / (2 * math.pi * variance)) - 3 * np.log1p(distances_m**2 / (4 * variance))
    length_residual = np.log(measured_m[detection_ids] / reported_m[vessel_ids]) / _LENGTH_SIGMA
    pair_log_odds -= np.nan_to_num(np.minimum(length_residual**2 / 2, _MAX_LENGTH_PENALTY))
    vessel_ids = vessel_ids[pair_log_odds > 0]
    detection_ids = detection_ids[pair_log_odds > 0]
    pair_log_odds = pair_log_odds[pair_log_odds > 0]

    # Each AIS ship also gets a dummy column, which represents being undetected.
    vessel_count, all_vessels = len(predicted), np.arange(len(predicted))
    weights = np.concatenate([1 + pair_log_odds, np.ones(vessel_count)])
    edges = (
        np.concatenate([vessel_ids, all_vessels]),
        np.concatenate([detection_ids, len(detections) + all_vessels]),
    )
    graph = sparse.csr_array((weights, edges), shape=(vessel_count, len(detections) + vessel_count))
    vessel_ids, detection_ids = min_weight_full_bipartite_matching(graph, maximize=True)
    log_odds = float(graph[vessel_ids, detection_ids].sum() - vessel_count) if vessel_count else 0.0
    vessel_ids = vessel_ids[detection_ids < len(detections)]
    detection_ids = detection_ids[detection_ids < len(detections)]
    return Assignment(
        vessel_ids, detection_ids, abs(predicted[vessel_ids] - detections[detection_ids]), log_odds
    )
