"""Georeferenced ships and their rejection flags, shared by the stages, the result types and the writers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from sarcfar._objects import Detection
from sarcfar.scene._georeferencing.geolocation import get_ellipsoid

REJECTION_FLAGS = frozenset({"ghost", "sidelobe", "wake", "too_long", "clutter", "interference"})
"""The values of `Ship.flags` that classify a detection as a false alarm."""
_OVERRIDABLE_FLAGS = frozenset({"ghost", "wake", "too_long", "clutter"})


@dataclass(frozen=True)
class Ship:
    """A detection with its geographic position and time. Unknown fields are None.

    Attributes
    ----------
    detection : Detection
        The ship in pixel coordinates.
    lon, lat : float
        The centre, in degrees on WGS 84.
    axis_deg : float
        The major axis, in degrees from true north in a georeferenced scene, and otherwise from image up.
    length_m, width_m : float
        The size in metres, corrected for the projection's scale factor at the ship.
    time : datetime
        The acquisition time of its image row, in UTC.
    polarisation : str
        The bands in which it was detected, such as "VV+VH".
    score, label
        The neural detector's score and class.
    id : str
        Unique within a run, and stable across repeated runs.
    confidence : float
        The probability that this is a ship, from 0 to 1.
    flags : tuple of str
        "ghost", "sidelobe", "wake", "too_long", "clutter" and "interference" reject it; "near_shore" and
        "at_edge" are informational.
    rcs_dbsm, incidence_deg : float
        Radar cross-section in dB over 1 m², and the incidence angle, from the product.
    shore_m : float
        The distance to the land mask's shore, up to 100 km.
    mmsi, vessel_name, ais_distance_m, dark
        The matched AIS ship and the distance to it. `dark` is True if AIS covers the ship but has no match.
    corners : tuple of (x, y)
        The neural detector's rotated box in the image, if the model predicts one.
    ais_length_m, ais_speed_kn, ais_course_deg, vessel_type, imo
        Properties of the matched AIS ship, where the AIS file has them.
    dark_reason : str
        Why `dark` is None although AIS data was given.
    ghost_source_row, ghost_source_col : float
        The position of the echo that explains a "ghost" flag.
    filter_reason : str
        For a ship in `SceneResult.filtered`: "limits", "aoi", "land_buffer", "exclude" or "duplicate".
    """

    detection: Detection
    lon: float | None
    lat: float | None
    axis_deg: float
    length_m: float | None
    width_m: float | None
    time: datetime | None
    polarisation: str | None
    score: float | None
    label: str | None
    id: str = ""
    confidence: float | None = None
    flags: tuple[str, ...] = ()
    rcs_dbsm: float | None = None
    incidence_deg: float | None = None
    shore_m: float | None = None
    mmsi: int | None = None
    ais_distance_m: float | None = None
    dark: bool | None = None
    vessel_name: str | None = None
    corners: tuple[tuple[float, float], ...] | None = None
    ais_length_m: float | None = None
    ais_speed_kn: float | None = None
    ais_course_deg: float | None = None
    vessel_type: str | None = None
    imo: int | None = None
    dark_reason: str | None = None
    ghost_source_row: float | None = None
    ghost_source_col: float | None = None
    filter_reason: str | None = None

    @property
    def is_rejected(self) -> bool:
        """Whether a flag classifies this detection as a false alarm."""
        return not REJECTION_FLAGS.isdisjoint(self.flags)

    @property
    def is_overridable(self) -> bool:
        """Whether it is rejected, but only by flags that an AIS match overrides."""
        return self.is_rejected and REJECTION_FLAGS.intersection(self.flags) <= _OVERRIDABLE_FLAGS

    @property
    def hull(self) -> tuple[tuple[float, float], ...] | None:
        """The (lon, lat) of the oriented box's four corners, anticlockwise. Longitudes may exceed ±180°."""
        if self.lon is None or self.lat is None or self.length_m is None or self.width_m is None:
            return None
        corner_deg = math.degrees(math.atan2(self.width_m, self.length_m))
        bearings = [
            self.axis_deg + angle for angle in (corner_deg, -corner_deg, 180 + corner_deg, 180 - corner_deg)
        ]
        half_diagonal = math.hypot(self.length_m, self.width_m) / 2
        geodesic = get_ellipsoid()
        lons, lats, _ = geodesic.fwd([self.lon] * 4, [self.lat] * 4, bearings, [half_diagonal] * 4)
        return tuple(
            (self.lon + math.remainder(lon - self.lon, 360), lat) for lon, lat in zip(lons, lats, strict=True)
        )


@dataclass(frozen=True)
class AisShip:
    """An AIS ship in the searched area that matches no detection, at its acquisition time."""

    mmsi: int
    vessel_name: str | None
    lon: float
    lat: float
    time: datetime
    speed_knots: float
    course_deg: float | None
    length_m: float | None


def accept_ship(ship: Ship) -> Ship:
    """Return `ship` without the flags that an AIS match overrides, and with the finder's confidence."""
    return replace(
        ship,
        detection=replace(ship.detection, flags=tuple(set(ship.detection.flags) - _OVERRIDABLE_FLAGS)),
        flags=tuple(flag for flag in ship.flags if flag not in _OVERRIDABLE_FLAGS),
        confidence=ship.detection.confidence or None,
        ghost_source_row=None,
        ghost_source_col=None,
    )


def reject_ships(ships: list[Ship], indices: Iterable[int], flag: str) -> list[Ship]:
    """Return a copy of `ships` in which those at `indices` have `flag` and zero confidence."""
    ships = ships.copy()
    for index in indices:
        if flag not in ships[index].flags:
            ships[index] = replace(ships[index], flags=(*ships[index].flags, flag), confidence=0.0)
    return ships
