"""Parsing of point tables, in decimal degrees or DMS, with signs or hemisphere letters."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sarcfar._base.user_csv import read_header, read_rows


class _Axis(NamedTuple):
    """Longitude or latitude: its column names, its two hemispheres and its maximum magnitude."""

    names: tuple[str, ...]
    positive: tuple[str, str]
    negative: tuple[str, str]
    limit: float


_AXES = (
    _Axis(("lon", "longitude", "long", "lng", "x"), ("e", "east"), ("w", "west"), 360),
    _Axis(("lat", "latitude", "y"), ("n", "north"), ("s", "south"), 90),
)
_MINUTES, _SECONDS = {"min", "mins", "minutes"}, {"sec", "secs", "seconds"}
_HEMISPHERE = {"hem", "hemi", "hemisphere", "dir", "direction", "ref", "ns", "ew"}
# Other words allowed in a coordinate's column name, as in "decimal_longitude" or "Lat WGS 84".
_QUALIFIERS = {"deg", "degree", "degrees", "dd", "dec", "decimal", "dms", "wgs", "wgs84", "84", "point"}
_UNSIGNED = r"\d+(?:\.\d*)?|\.\d+"
_SEPARATORS = r"[\s°º\ufffd:'\"\u2032\u2033\u2019\u201d]"
_ANGLE = re.compile(
    rf"(?P<before>[a-z]*)\s*(?P<sign>[-+]?)(?P<degrees>(?:{_UNSIGNED})(?:e[-+]?\d+)?)"
    rf"(?:(?:{_SEPARATORS}+|-)(?P<minutes>{_UNSIGNED}))?(?:(?:{_SEPARATORS}+|-)(?P<seconds>{_UNSIGNED}))?"
    rf"{_SEPARATORS}*(?P<after>[a-z]*)"
)


def read_points(path: Path) -> tuple[np.ndarray, list[str] | None]:
    """Return the (lon, lat) of each row, and the values of the column "fixed" if it exists."""
    header = read_header(path, is_point_header, "lon and lat")
    rows = list(read_rows(path, is_point_header, "lon and lat"))
    columns = {name: [cells[name] for _, cells in rows] for name in header.names}
    headings = dict(zip(header.names, header.headings, strict=True))
    points = np.column_stack([_parse_coordinates(axis, columns, headings) for axis in _AXES])
    if (invalid_rows := np.flatnonzero(np.isnan(points).any(axis=1))).size:
        raise ValueError(f"line {rows[invalid_rows[0]][0]} has no lon and lat in degrees")
    return points, columns.get("fixed")


def is_point_header(names: Sequence[str]) -> bool:
    return all(_find_degrees_column(axis, names) for axis in _AXES)


def _find_degrees_column(axis: _Axis, names: Sequence[str]) -> str | None:
    """Return the name of the column with the degrees of `axis`."""
    qualifiers = {*_QUALIFIERS, *axis.positive, *axis.negative}
    for axis_name in axis.names:
        for name in sorted(names, key=len):
            words = set(name.split("_"))
            is_hemisphere = {axis.positive[0], axis.negative[0]} <= words
            if words - qualifiers == {axis_name} and not is_hemisphere:
                return name
    return None


def _parse_coordinates(axis: _Axis, columns: dict[str, list[str]], headings: dict[str, str]) -> np.ndarray:
    """Return each row's signed degrees, or NaN where parsing fails."""
    name = _find_degrees_column(axis, list(columns))
    assert name is not None
    words = {column: set(re.findall(r"[a-z]+", heading.lower())) for column, heading in headings.items()}
    texts = columns[name]
    if all(text.lstrip("+-").isdecimal() for text in texts):  # minutes and seconds may be separate
        for unit in (_MINUTES, _SECONDS):
            parts = [column for column in columns if words[column] & unit and words[column] & set(axis.names)]
            texts = list(map(" ".join, zip(texts, columns[parts[0]], strict=True))) if parts else texts
    hemispheres = _find_hemispheres(axis, name, columns, words)
    angles = np.array(
        [_parse_angle(axis, text, hemisphere) for text, hemisphere in zip(texts, hemispheres, strict=True)]
    )
    if words[name] & set(axis.negative) and not words[name] & set(axis.positive) and not any(hemispheres):
        if (angles < 0).any() and (angles > 0).any():
            raise ValueError(f"has both signs under {headings[name]!r}; make east and north positive")
        return -abs(angles)
    return angles


def _find_hemispheres(
    axis: _Axis, name: str, columns: dict[str, list[str]], words: dict[str, set[str]]
) -> list[str]:
    """Return the cells of the hemisphere column, identified by name or by adjacency to column `name`."""
    names, letters = list(columns), {axis.positive[0], axis.negative[0]}
    for column in names:
        cells = [cell.lower() for cell in columns[column]]
        is_adjacent = abs(names.index(column) - names.index(name)) == 1
        is_named = letters <= words[column] or words[column] & {*_HEMISPHERE, *axis.names}
        hemisphere_count = sum(cell in (*axis.positive, *axis.negative) for cell in cells)
        if hemisphere_count and (is_named or (is_adjacent and hemisphere_count == sum(map(bool, cells)))):
            return cells
    return [""] * len(columns[name])


def _parse_angle(axis: _Axis, text: str, hemisphere: str) -> float:
    """Parse `text` such as "-3.25", "3,25 W" or "3°15'00"W" to degrees. Return NaN if it is invalid."""
    match = _ANGLE.fullmatch(text.lower().replace(",", ".").replace("\N{MINUS SIGN}", "-").strip("' "))
    if not match:
        return np.nan
    degrees, minutes, seconds = (float(match[part] or 0) for part in ("degrees", "minutes", "seconds"))
    angle = degrees + minutes / 60 + seconds / 3600
    hemispheres = {match["before"], match["after"], hemisphere} - {""}
    if angle > axis.limit or max(minutes, seconds) > 60 or (match["minutes"] and degrees % 1):
        return np.nan
    if hemispheres <= set(axis.negative) and (hemispheres or match["sign"] == "-"):
        return -angle
    return angle if hemispheres <= set(axis.positive) and match["sign"] != "-" else np.nan
