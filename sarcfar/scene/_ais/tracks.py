"""Each AIS ship's position at a given time, interpolated from the reports before and after it."""

import itertools
from typing import NamedTuple

import numpy as np

from sarcfar.scene._ais.reports import KNOT
from sarcfar.scene._georeferencing.geolocation import get_ellipsoid

_MAX_SPEED = 70 * KNOT
"""Two reports that imply a higher speed are a faulty fix, or two ships with the same MMSI."""
_DRIFT_FRACTION, _DRIFT_SPEED = 0.1, 0.1
"""The dead-reckoning error: this fraction of the distance travelled, plus this many metres per second."""
_DEFAULT_SPEED = 6 * KNOT
"""The speed assumed when it is neither reported nor derivable."""
_STATIONARY_SPEED, _STATIONARY_SECONDS, _SWING_SIGMA_METRES = 0.5 * KNOT, 300.0, 90.0
"""A slower ship is moored or anchored: its velocity applies for this long, and it stays this close."""
_MIN_WINDOW_SECONDS = 1800.0
"""A track is current within this time of a report, or within twice its longest reporting interval."""


class Fixes(NamedTuple):
    """One position per ship. Velocities are east + i north, in metres per second."""

    mmsi: np.ndarray
    lon: np.ndarray
    lat: np.ndarray
    velocity: np.ndarray
    sigma_m: np.ndarray
    """The position's standard deviation, from the lack of a report at that time."""
    knots: np.ndarray
    course_deg: np.ndarray
    """The speed and course in the nearest report, or NaN."""
    age_seconds: np.ndarray
    """The time to the nearest report."""
    is_in_regular_interval: np.ndarray
    """Whether it is between two reports whose interval is at most twice the median of all ships."""
    is_current: np.ndarray
    """False if the ship stopped transmitting long before, or started long after."""


class Tracks:
    """The reports of several ships. `reports` must be sorted by time."""

    def __init__(self, reports: np.ndarray) -> None:
        reports = reports[np.argsort(reports["mmsi"], kind="stable")]
        track_ids = _assign_track_ids(reports)
        order = np.argsort(track_ids, kind="stable")
        self.reports = reports[order]
        _, self._starts, self._counts = np.unique(track_ids[order], return_index=True, return_counts=True)
        self.mmsi = self.reports["mmsi"][self._starts]
        intervals = [np.diff(np.unique(times)) for times in np.split(self.reports["time"], self._starts[1:])]
        self._median_intervals = np.array([np.median(part) if part.size else np.nan for part in intervals])
        self._max_intervals = np.array([part.max() if part.size else np.inf for part in intervals])
        known_intervals = self._median_intervals[np.isfinite(self._median_intervals)]
        self._typical_interval = np.median(known_intervals) if known_intervals.size else 0.0
        # Spreadsheets truncate timestamps to the minute when they save a table.
        self._has_minute_resolution = len(np.unique(reports["time"])) > 2 and not (reports["time"] % 60).any()
        self._geodesic = get_ellipsoid()

    def interpolate_fixes(self, times: np.ndarray) -> Fixes:
        """Return each ship's fix at its entry of `times`, by cubic interpolation or else dead reckoning."""
        times = times - 30 * self._has_minute_resolution
        before, after = self._find_adjacent_reports(times)
        interval = after["time"] - before["time"]
        bearing, _, distance_m = self._geodesic.inv(before["lon"], before["lat"], after["lon"], after["lat"])
        is_valid_pair = (interval > 0) & (distance_m < _MAX_SPEED * interval + 200)
        is_before_nearer = abs(times - before["time"]) <= abs(times - after["time"])
        is_between = is_valid_pair & (before["time"] <= times) & (times <= after["time"])
        start = np.where(is_between | is_before_nearer, before, after)
        elapsed = times - start["time"]

        interval = np.where(is_valid_pair, interval, 1.0)
        mean_velocity = np.where(is_valid_pair, _from_polar(distance_m / interval, bearing), 0)
        start_velocity, end_velocity = (_get_velocity(report, mean_velocity) for report in (start, after))
        is_stationary = (start["speed"] < _STATIONARY_SPEED) | (is_valid_pair & np.isnan(start["speed"]))
        is_stationary &= abs(start_velocity) < _STATIONARY_SPEED
        is_stationary &= ~is_between | ((abs(end_velocity) < _STATIONARY_SPEED) & (distance_m < 500))
        damping = np.minimum(1, _STATIONARY_SECONDS / np.where(is_between, interval, abs(elapsed) + 1))
        start_velocity, end_velocity = np.where(is_stationary, damping, 1) * [start_velocity, end_velocity]
        spline, spline_velocity = _evaluate_hermite(
            elapsed / interval, start_velocity, end_velocity, mean_velocity
        )
        displacement = np.where(is_between, spline * interval, start_velocity * elapsed)
        velocity = np.where(is_between, spline_velocity, start_velocity)
        lon, lat, _ = self._geodesic.fwd(
            start["lon"], start["lat"], compute_bearing(displacement), abs(displacement)
        )

        # A ship without a known course may have travelled in any direction.
        is_velocity_unknown = ~is_valid_pair & (np.isnan(start["speed"]) | np.isnan(start["course"]))
        unknown_speed = np.where(is_velocity_unknown, np.nan_to_num(start["speed"], nan=_DEFAULT_SPEED), 0)
        unobserved_seconds = np.where(is_between, elapsed * (interval - elapsed) / interval, abs(elapsed))
        # The spline is exact for constant acceleration; the remainder indicates an unobserved manoeuvre.
        unknown_speed += np.where(is_between, abs((start_velocity + end_velocity) / 2 - mean_velocity), 0)
        sigma = unobserved_seconds * (_DRIFT_FRACTION * abs(velocity) + _DRIFT_SPEED + unknown_speed)
        sigma = np.where(is_stationary, np.minimum(sigma, _SWING_SIGMA_METRES), sigma)
        sigma += 20 * self._has_minute_resolution * abs(velocity)

        nearest = np.where(is_before_nearer, before, after)
        age_seconds = abs(times - nearest["time"])
        max_interval = np.where(np.isinf(self._max_intervals) & ~is_stationary, 0, self._max_intervals)
        window = np.maximum(2 * np.maximum(max_interval, np.median(self._max_intervals)), _MIN_WINDOW_SECONDS)
        return Fixes(
            self.mmsi,
            lon,
            lat,
            velocity,
            sigma,
            knots=nearest["speed"].astype(float) / KNOT,
            course_deg=nearest["course"].astype(float),
            age_seconds=age_seconds,
            is_in_regular_interval=is_between & (interval <= 2 * self._typical_interval),
            is_current=age_seconds <= window,
        )

    def predict_missing_reports(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lon and lat just beyond the track ends of moving ships, while other tracks continue."""
        ends = self.reports[np.concatenate([self._starts, self._starts + self._counts - 1])]
        step_seconds = 1.5 * np.concatenate([-self._median_intervals, self._median_intervals])
        next_times, times = ends["time"] + 2 * step_seconds, self.reports["time"]
        is_cut = (times.min() < next_times) & (next_times < times.max()) & (ends["speed"] > 2 * KNOT)
        ends, step_seconds = ends[is_cut], step_seconds[is_cut]
        return self._geodesic.fwd(ends["lon"], ends["lat"], ends["course"], ends["speed"] * step_seconds)[:2]

    def _find_adjacent_reports(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the reports before and after each ship's time, or the nearest two if all are on one side."""
        is_earlier = self.reports["time"] <= np.repeat(times, self._counts)
        earlier_count = np.add.reduceat(is_earlier.astype(np.intp), self._starts)
        first = (earlier_count - 1).clip(0, (self._counts - 2).clip(0))
        second = np.minimum(first + 1, self._counts - 1)
        before, after = self.reports[self._starts + first], self.reports[self._starts + second]
        return before, after


def _assign_track_ids(reports: np.ndarray) -> np.ndarray:
    """Return an id per ship for `reports`, which are sorted by MMSI and time. Ships may share an MMSI.

    A single manoeuvre does not split a track; an impossible speed or alternating positions do.
    """
    mmsi = reports["mmsi"]
    track_ids = np.searchsorted(mmsi, mmsi)
    residuals, is_impossible = _compute_residuals(reports[:-1], reports[1:])
    is_jump = (mmsi[:-1] == mmsi[1:]) & (residuals > 1)
    for start in np.unique(track_ids[1:][is_jump]).tolist():
        stop = int(np.searchsorted(mmsi, mmsi[start], "right"))
        # Reports between two jumps are one segment, which continues the track that predicts it best.
        boundaries = [start, *(start + 1 + np.flatnonzero(is_jump[start : stop - 1])).tolist(), stop]
        last_indices: list[int] = []
        for first, end in itertools.pairwise(boundaries):
            costs = _compute_residuals(reports[last_indices], reports[[first] * len(last_indices)])[0]
            # A track whose last report is old predicts any position, so the most recent one is preferred.
            index = max(np.flatnonzero(costs <= 1), key=last_indices.__getitem__, default=len(last_indices))
            last_indices[index : index + 1] = [end - 1]
            track_ids[first:end] = start + index
        if len(last_indices) == len(boundaries) - 1 and not is_impossible[start : stop - 1].any():
            track_ids[start:stop] = start
    return track_ids


def _compute_residuals(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each report pair's dead-reckoning error over its tolerance, and whether it is too fast."""
    seconds = second["time"] - first["time"]
    bearing, _, distance_m = get_ellipsoid().inv(first["lon"], first["lat"], second["lon"], second["lat"])
    velocity = (_get_velocity(first, np.zeros(1)) + _get_velocity(second, np.zeros(1))) / 2
    speed = np.nan_to_num(np.fmax(first["speed"], second["speed"]), nan=_MAX_SPEED / 2)
    turn_fraction = np.where(np.isnan(first["course"] + second["course"] + first["speed"]), 1.5, 0.5)
    # The terms are position noise, a minute of timestamp error, turning, and acceleration.
    tolerance_m = 200 + speed * (60 + turn_fraction * seconds) + 0.005 * seconds**2
    is_impossible = distance_m > _MAX_SPEED * (seconds + 60)
    residuals = abs(_from_polar(distance_m, bearing) - velocity * seconds) / tolerance_m
    return np.where(is_impossible, np.inf, residuals), is_impossible


def compute_bearing(vector: np.ndarray) -> np.ndarray:
    """Return the bearing of east + i north, in degrees clockwise from north."""
    return np.degrees(np.arctan2(vector.real, vector.imag)) % 360


def _from_polar(length: np.ndarray, bearing: np.ndarray) -> np.ndarray:
    return length * 1j * np.exp(-1j * np.radians(bearing))


def _get_velocity(reports: np.ndarray, default: np.ndarray) -> np.ndarray:
    reported = _from_polar(reports["speed"].astype(float), reports["course"].astype(float))
    return np.where(np.isnan(reported), default, reported)


def _evaluate_hermite(
    fraction: np.ndarray, v_start: np.ndarray, v_end: np.ndarray, v_mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (displacement / interval, velocity) at `fraction` of the spline with the given velocities."""
    quadratic, cubic = 3 * v_mean - 2 * v_start - v_end, v_start + v_end - 2 * v_mean
    displacement = v_start * fraction + quadratic * fraction**2 + cubic * fraction**3
    return displacement, v_start + 2 * quadratic * fraction + 3 * cubic * fraction**2
