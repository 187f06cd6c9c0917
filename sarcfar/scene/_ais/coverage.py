"""Whether the AIS data would have shown a transmitting ship at a detection's position and time.

Positions are complex numbers, east + i north, in metres on the tangent plane at the scene's centre.
"""

import numpy as np
from scipy.spatial import KDTree

from sarcfar.scene._ais.matching import Assignment
from sarcfar.scene._ais.tracks import Fixes, Tracks

NO_REPORTS = "the AIS files have no report near its time and position"
TIME_NOT_COVERED = "the AIS files do not cover the time"
POSITION_NOT_COVERED = "the AIS files do not cover the position"
SPARSE_REPORTS = "an AIS ship with sparse reports may be at the position"

_MAX_REPORT_AGE_SECONDS = 200.0
"""A report within this time of the scene shows that a receiver was working: a moored ship's interval."""
_RADIO_RANGE_METRES = 40e3
_MIN_UNCERTAIN_SIGMA_METRES = 100.0
_MIN_BOUNDARY_CROSSINGS = 2


def find_coverage_gaps(detections: np.ndarray, positions: np.ndarray, fixes: Fixes) -> np.ndarray:
    """Return why no receiver covers each detection, or "". `positions` are those of `fixes`."""
    is_received = (fixes.age_seconds <= _MAX_REPORT_AGE_SECONDS) | fixes.is_in_regular_interval
    is_covered = _is_within(detections, positions[is_received], _RADIO_RANGE_METRES)
    has_outage = _is_within(detections, positions, _RADIO_RANGE_METRES) | (not is_received.any())
    return np.where(is_covered, "", np.where(has_outage, TIME_NOT_COVERED, POSITION_NOT_COVERED))


def is_outside_export(lons: np.ndarray, lats: np.ndarray, tracks: Tracks, centre_lon: float) -> np.ndarray:
    """Return whether each position is beyond a side of the reports' bounding box at which tracks are cut."""

    def project_on_sides(lons: np.ndarray, lats: np.ndarray) -> np.ndarray:
        east = (lons - centre_lon + 180) % 360 - 180
        return np.array([east, -east, lats, -lats])

    limits = project_on_sides(tracks.reports["lon"], tracks.reports["lat"]).max(axis=1, keepdims=True)
    crossing_counts = (project_on_sides(*tracks.predict_missing_reports()) > limits).sum(axis=1)
    return (project_on_sides(lons, lats) > limits)[crossing_counts >= _MIN_BOUNDARY_CROSSINGS].any(axis=0)


def is_near_uncertain_track(
    detections: np.ndarray, predicted: np.ndarray, sigma_m: np.ndarray, assignment: Assignment
) -> np.ndarray:
    """Return whether each detection may be an AIS ship of uncertain position, even one matched elsewhere."""
    radii_m, matched = 3 * sigma_m, assignment.vessel_indices
    radii_m[matched] = np.minimum(radii_m[matched], assignment.distances_m + sigma_m[matched])
    is_uncertain, is_near = sigma_m > _MIN_UNCERTAIN_SIGMA_METRES, np.zeros(len(detections), bool)
    tree = KDTree(_to_xy(detections))
    for indices in tree.query_ball_point(_to_xy(predicted[is_uncertain]), radii_m[is_uncertain]):
        is_near[indices] = True
    return is_near


def _is_within(points: np.ndarray, others: np.ndarray, distance_m: float) -> np.ndarray:
    return KDTree(_to_xy(others)).query(_to_xy(points))[0] <= distance_m


def _to_xy(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points.real, points.imag])
