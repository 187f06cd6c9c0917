"""AIS position reports, and the filter that selects them by time and position."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sarcfar.scene._regions.spherical_geometry import Bounds

KNOT = 1852 / 3600
"""In metres per second."""

REPORT_DTYPE = np.dtype(
    [("mmsi", "i8"), ("time", "f8"), ("lon", "f8"), ("lat", "f8"), ("speed", "f4"), ("course", "f4")]
)
"""Units: Unix seconds, degrees, metres per second, and degrees from north. Speed and course may be NaN."""

_STATIC_NUMBER = re.compile(r"(?:IMO ?)?(\d{1,9}(?:\.\d*)?)")


class Vessel(NamedTuple):
    """A ship's static AIS data."""

    name: str | None = None
    length_m: float | None = None
    vessel_type: str | None = None
    imo: int | None = None


@dataclass
class AisReports:
    """The selected position reports in file order, and the static data of their vessels by MMSI."""

    batches: list[np.ndarray] = field(default_factory=list)
    vessels: dict[int, Vessel] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Warnings about the files, such as the number of skipped rows."""

    def add_reports(
        self,
        mmsi: np.ndarray,
        time: np.ndarray,
        lon: np.ndarray,
        lat: np.ndarray,
        knots: np.ndarray,
        course: np.ndarray,
    ) -> None:
        """Append reports in AIS units, where 102.3 knots and a course of 360 mean "not available"."""
        reports = np.empty(len(mmsi), REPORT_DTYPE)
        reports["mmsi"], reports["time"], reports["lon"], reports["lat"] = mmsi, time, lon, lat
        reports["speed"] = np.where((knots >= 0) & (knots < 102), knots * KNOT, np.nan)
        # NOAA's older files store a course over 204.8° as a negative 12-bit number of tenths.
        course = np.where(course < 0, course + 409.6, course)
        reports["course"] = np.where(course < 360, course, np.nan)
        self.batches.append(reports[_is_ship(reports["mmsi"])])

    def update_vessel(self, mmsi: int, field_name: str, value: object) -> None:
        """Set one field of a `Vessel`, unless `value` is empty, 0 or another code for "not available"."""
        text = str(value).strip("@\0 ").removesuffix(".0")
        if text.lower() in ("", "0", "none", "nan", "undefined", "not available"):
            return
        value = text
        if field_name in ("length_m", "imo"):
            number = _STATIC_NUMBER.fullmatch(text.replace(",", "."))
            value = number and float(number[1])
            if not value:
                return
        values: dict[str, Any] = {field_name: int(value) if field_name == "imo" else value}  # type: ignore[call-overload]
        self.vessels[mmsi] = self.vessels.get(mmsi, Vessel())._replace(**values)

    def sort_by_time(self) -> np.ndarray:
        """Return all reports, sorted by time."""
        reports = np.concatenate([np.empty(0, REPORT_DTYPE), *self.batches])
        self.batches = [reports]
        reports[:] = reports[np.argsort(reports["time"], kind="stable")]
        return reports


class ReportFilter:
    """Selects reports within `window_seconds` of one of `times`, in the one-degree cells of `bounds`."""

    def __init__(self, times: Sequence[float], window_seconds: float, bounds: Sequence[Bounds]) -> None:
        self.times, self.window_seconds = np.array([-math.inf, *sorted(times), math.inf]), window_seconds
        self._cells = np.zeros((181, 360), bool)
        for west, south, east, north in bounds:
            rows = np.arange(math.floor(south), math.floor(north) + 1) + 90
            cols = np.arange(math.floor(west), math.floor(east) + 1) % 360
            self._cells[np.ix_(rows, cols)] = True

    def contains_times(self, times: np.ndarray) -> np.ndarray:
        """Return whether each of `times` is within `window_seconds` of a scene's time."""
        first_after = np.searchsorted(self.times, times - self.window_seconds).clip(max=len(self.times) - 1)
        return self.times[first_after] <= times + self.window_seconds

    def contains_positions(self, lons: np.ndarray, lats: np.ndarray) -> np.ndarray:
        """Return whether each position is near a scene. AIS encodes a missing position as 181°, 91°."""
        is_valid = (abs(lats) <= 90) & (abs(lons) <= 360) & (lons != 181)
        rows = np.floor(np.where(is_valid, lats, 0)).astype(np.intp) + 90
        cols = np.floor(np.where(is_valid, lons, 0)).astype(np.intp) % 360
        return is_valid & self._cells[rows, cols]


def _is_ship(mmsi: np.ndarray) -> np.ndarray:
    """Exclude coast stations (00…), aircraft (111…), distress beacons (97…) and buoys (99…): ITU-R M.585."""
    is_station = (mmsi >= 2_000_000) & (mmsi < 8_000_000)
    return ~is_station & ~np.isin(mmsi // 1_000_000, (111, 970, 972, 974)) & (mmsi // 10_000_000 != 99)
