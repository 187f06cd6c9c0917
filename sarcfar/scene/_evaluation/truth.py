"""Reading true ship positions from a point table, a vector file or xView3's label CSV."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from sarcfar._base.extras import require_module
from sarcfar._base.user_csv import read_header, read_rows
from sarcfar.scene._formats.name_parsing import parse_time
from sarcfar.scene._regions import point_tables, vector_files
from sarcfar.scene._stages import REJECTION_FLAGS

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_XVIEW3_COLUMNS = {"detect_lon", "detect_lat"}
_LENGTH_COLUMNS = ("length_m", "vessel_length_m", "length")
_SCENE_COLUMNS = ("scene_id", "scene", "product", "file")
_TIME_COLUMNS = ("time", "timestamp", "datetime", "date_time", "basedatetime", "time_utc", "date")
_TIME_TOLERANCE = timedelta(minutes=10)


class TruthPoint(NamedTuple):
    """A true position. `length_m` is NaN if it is unknown."""

    lon: float
    lat: float
    length_m: float
    scene: str
    period: tuple[datetime, datetime] | None
    """The range of start times of the scenes that it belongs to."""
    is_ignored: bool
    """Whether it counts neither as a ship nor as empty sea."""


def read_truth(path: Path) -> list[TruthPoint]:
    """Return the points in `path`, without those that carry a rejection flag of a result file."""
    if path.suffix.lower() not in vector_files.VECTOR_SUFFIXES:
        raise ValueError(f"`truth` must end in one of {', '.join(vector_files.VECTOR_SUFFIXES)}")
    records = _read_table(path) if path.suffix.lower() in _TABLE_SUFFIXES else _read_features(path)
    points = []
    for location, lon, lat, cells in records:
        if not (abs(lon) <= 360 and abs(lat) <= 90):
            raise ValueError(f"{location} has no lon and lat in degrees")
        if REJECTION_FLAGS.isdisjoint(cells.get("flags", "").split(";")):
            length = _parse_float(_get_cell(cells, _LENGTH_COLUMNS), f"the length in {location}")
            points.append(
                TruthPoint(
                    (lon + 180) % 360 - 180,
                    lat,
                    length if 0 < length < math.inf else math.nan,
                    _get_cell(cells, _SCENE_COLUMNS),
                    _parse_period(cells, location),
                    cells.get("confidence", "").lower() == "low"
                    or cells.get("is_vessel", "").lower() in ("false", "0", "0.0", "no"),
                )
            )
    return points


def _read_table(path: Path) -> Iterator[tuple[str, float, float, Mapping[str, str]]]:
    def is_header(names: Sequence[str]) -> bool:
        return _XVIEW3_COLUMNS.issubset(names) or point_tables.is_point_header(names)

    rows = list(read_rows(path, is_header, "lon and lat"))
    header = read_header(path, is_header, "lon and lat")
    for name, heading in zip(header.names, header.headings, strict=True):
        if name in _LENGTH_COLUMNS and re.search(r"[(\[]\s*(?!m|\s)", heading, re.IGNORECASE):
            raise ValueError(f"lengths must be in metres, got the column {heading!r}")
    if _XVIEW3_COLUMNS.issubset(header.names):
        positions = [
            [_parse_float(cells[name], f"{name} in line {line}") for name in ("detect_lon", "detect_lat")]
            for line, cells in rows
        ]
    else:
        positions = point_tables.read_points(path)[0].tolist()
    for (line, cells), (lon, lat) in zip(rows, positions, strict=True):
        yield f"line {line}", lon, lat, cells


def _read_features(path: Path) -> Iterator[tuple[str, float, float, Mapping[str, str]]]:
    """Yield each feature's centroid and attributes. Of a result's layers, only "ships" is read."""
    shapes = vector_files.read_vectors(path)  # validates the file before GDAL opens it
    if path.suffix.lower() in (".zip", ".kmz") or not shapes.size:
        for number, shape in enumerate(shapes, 1):
            yield f"feature {number}", shape.centroid.x, shape.centroid.y, {}
        return
    pyogrio = require_module("pyogrio", "geo")
    try:
        layers = [name for name, geometry_type in pyogrio.list_layers(path.absolute()) if geometry_type]
        frames = [
            pyogrio.read_dataframe(path.absolute(), layer, datetime_as_string=True)
            for layer in (["ships"] if "ships" in layers else layers)
        ]
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise ValueError(f"cannot be read ({error})") from None
    for frame in frames:
        frame = (frame.to_crs(4326) if frame.crs else frame).explode()
        for number, feature in enumerate(frame[~frame.is_empty].iterfeatures(na="drop"), 1):
            centre = require_module("shapely", "geo").geometry.shape(feature["geometry"]).centroid
            yield f"feature {number}", centre.x, centre.y, _normalize_properties(feature["properties"])


def _normalize_properties(properties: Mapping[str, Any]) -> dict[str, str]:
    return {re.sub(r"\W+", "_", name.lower()).strip("_"): str(value) for name, value in properties.items()}


def _get_cell(cells: Mapping[str, str], names: Sequence[str]) -> str:
    return next((cells[name] for name in names if cells.get(name)), "")


def _parse_float(text: str, description: str) -> float:
    if text.lower() in ("", "-", "na", "n/a", "#n/a", "null", "none"):
        return math.nan
    try:
        return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-").strip("' m"))
    except ValueError:
        raise ValueError(f"{description} must be a number, got {text[:40]!r}") from None


def _parse_period(cells: Mapping[str, str], location: str) -> tuple[datetime, datetime] | None:
    text = _get_cell(cells, _TIME_COLUMNS).removesuffix(" UTC")
    if not text:
        return None
    if (time := parse_time(text) or parse_time(text := f"{cells.get('date', '')} {text}".strip())) is None:
        raise ValueError(f"the time in {location} must be ISO 8601, as in 2024-01-02T03:04:05Z, got {text!r}")
    if len(text) <= len("2024-01-02"):
        return time, time + timedelta(days=1)
    return time - _TIME_TOLERANCE, time + _TIME_TOLERANCE
