"""The columns of a ship table. Every format is written from `COLUMNS`, so a new column is one entry."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from datetime import datetime
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar.scene._ships import Ship

if TYPE_CHECKING:
    import geopandas

Cell = str | float | int | bool | None
Table = dict[str, list[Cell]]
"""The cells of each column, by column name. None is a missing value."""


class Column(NamedTuple):
    """A column's name, its type, and for floats the number of decimals.

    `getter` extracts the cell from a ship; the default is the attribute `name`.
    """

    name: str
    cell_type: type
    decimals: int = 0
    getter: Callable[[Any], Cell] | None = None


def format_iso_time(time: datetime | None) -> str | None:
    """Format a UTC time, as in 2024-01-02T03:04:05.678Z."""
    return None if time is None else time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def to_json_value(value: object) -> object:
    """Convert a value without a JSON type, such as a datetime, a path or a NumPy scalar."""
    if isinstance(value, datetime):
        return value.isoformat()
    return value.item() if isinstance(value, np.generic) else str(value)


to_json = json.JSONEncoder(default=to_json_value, check_circular=False).encode


def _make_detection_column(name: str, decimals: int) -> Column:
    return Column(name, float, decimals, attrgetter(f"detection.{name}"))


def _make_box_column(name: str, index: int) -> Column:
    return Column(name, float, 2, lambda ship: ship.detection.box[index])


def _format_corners(ship: Ship) -> str | None:
    return None if ship.corners is None else " ".join(f"{value:.2f}" for value in np.ravel(ship.corners))


COLUMNS = (
    Column("file", str),
    _make_detection_column("row", 2),
    _make_detection_column("col", 2),
    Column("lon", float, 6),
    Column("lat", float, 6),
    Column("length_m", float, 1),
    Column("width_m", float, 1),
    Column("axis_deg", float, 1, lambda ship: round(ship.axis_deg, 1) % 180),
    _make_detection_column("contrast_db", 1),
    _make_detection_column("length_px", 2),
    _make_detection_column("width_px", 2),
    _make_box_column("x0", 0),
    _make_box_column("y0", 1),
    _make_box_column("x1", 2),
    _make_box_column("y1", 3),
    Column("time", str, getter=lambda ship: format_iso_time(ship.time)),
    Column("product", str),
    Column("polarisation", str),
    Column("score", float, 4),
    Column("label", str),
    Column("id", str),
    Column("confidence", float, 3),
    Column("flags", str, getter=lambda ship: ";".join(ship.flags)),
    Column("rcs_dbsm", float, 1),
    Column("incidence_deg", float, 2),
    Column("shore_m", float, 0),
    Column("mmsi", int),
    Column("vessel_name", str),
    Column("ais_distance_m", float, 0),
    Column("dark", bool),
    Column("corners", str, getter=_format_corners),
    Column("dark_reason", str),
    Column("ais_length_m", float, 0),
    Column("ais_speed_kn", float, 1),
    Column("ais_course_deg", float, 1),
    Column("vessel_type", str),
    Column("imo", int),
    Column("ghost_source_row", float, 2),
    Column("ghost_source_col", float, 2),
)
UNSEEN_COLUMNS = (
    Column("file", str),
    Column("mmsi", int),
    Column("vessel_name", str),
    Column("lon", float, 6),
    Column("lat", float, 6),
    Column("time", str, getter=lambda ship: format_iso_time(ship.time)),
    Column("speed_knots", float, 1),
    Column("course_deg", float, 0),
    Column("length_m", float, 0),
)
"""The columns of the AIS ships that match no detection."""


def build_table(columns: Sequence[Column], records: Sequence[object]) -> Table:
    """Return a table with one row for each of `records`."""
    table: Table = {}
    for name, cell_type, decimals, getter in columns:
        cells = list(map(getter or attrgetter(name), records))
        table[name] = _round_column(cells, decimals) if cell_type is float else cells
    return table


def to_rows(table: Table) -> list[dict[str, Cell]]:
    """Return the table as one dictionary per row."""
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def to_points(table: Table) -> list[object]:
    """Return a shapely point at each row's `lon` and `lat`, or None where they are missing."""
    coordinates = np.array([table["lon"], table["lat"]], float).T
    points = require_module("shapely", "geo").points(coordinates)
    points[np.isnan(coordinates).any(axis=1)] = None
    return points.tolist()


def build_geodataframe(table: Table) -> geopandas.GeoDataFrame:
    """Convert a ship table to a GeoDataFrame of points in WGS 84."""
    geopandas, pandas = require_module("geopandas", "geo"), require_module("pandas", "geo")
    dtypes = {str: "string", float: "float64", int: "Int64", bool: "boolean"}
    frame = {column.name: pandas.array(table[column.name], dtypes[column.cell_type]) for column in COLUMNS}
    frame["time"] = pandas.to_datetime(table["time"], utc=True, format="ISO8601")
    return geopandas.GeoDataFrame(frame, geometry=to_points(table), crs="EPSG:4326")


def _round_column(cells: list[Cell], decimals: int) -> list[Cell]:
    """Round a column at once, several times faster than per cell. Non-finite values become None."""
    if cells.count(None) == len(cells):
        return cells
    numbers = np.round(np.array(cells, float), decimals)
    rounded = numbers.tolist()
    for index in np.flatnonzero(~np.isfinite(numbers)).tolist():
        rounded[index] = None
    return rounded
