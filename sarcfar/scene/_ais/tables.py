"""AIS tables in any file format: columns are identified by name, and rows are validated and filtered."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from sarcfar._base.errors import format_count
from sarcfar._base.extras import require_module
from sarcfar.scene._ais.reports import KNOT, AisReports, ReportFilter, Vessel
from sarcfar.scene._ais.timestamps import StringArray, TimeParser, make_time_parser
from sarcfar.scene._georeferencing.geolocation import get_ellipsoid

REQUIRED_COLUMNS = {"mmsi", "time", "lon", "lat"}
NULL_VALUES = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "Unknown", "\\N"]

_COLUMN_ALIASES = {
    "mmsi": "mmsi ssvid userid mmsinumber mmsino sourcemmsi",
    "time": "basedatetime dtposutc timestamputc datetimeutc timeutc timestamp datetime positiontimestamp "
    "msgtime postime tstamp time unixtime epoch utc t",
    "lon": "lon longitude long lng x",
    "lat": "lat latitude y",
    "date": "dateutc date",
    "speed": "sog speedoverground speed speedknots sogknots",
    "course": "cog courseoverground course",
    "name": "vesselname shipname name",
    "length_m": "length lengthm loa vessellength shiplength",
    "bow": "tobow dimbow a",
    "stern": "tostern dimstern b",
    "vessel_type": "vesseltype shiptype",
    "imo": "imo imonumber imono",
}
"""The accepted names of each column, in lower case without separators, in order of priority."""
_KNOTS_PER_UNIT = {"km/h": 1 / 1.852, "kph": 1 / 1.852, "m/s": 1 / KNOT, "mph": 0.869, "10": 0.1, "0.1": 0.1}
_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_ROUNDED_MMSI_PATTERN = r"^\d([.,]\d{0,6})?[eE]"
_MAX_INVALID_FRACTION = 0.2
"""A file is refused if more than this fraction of its rows, and more than one row, are invalid."""
_MAX_TYPICAL_KNOTS = 40
_MAX_STATIC_TABLES = 50
_AIS_UNITS_PER_DEGREE = 600_000

Cells = dict[str, StringArray]
"""Arrow arrays of strings or numbers, by key of `_COLUMN_ALIASES`."""


class Batch(NamedTuple):
    """Consecutive rows of a table, its column headings by key, and the rows that could not be split."""

    cells: Cells
    headings: dict[str, str]
    malformed_rows: list[str]
    day_first: bool | None = None


def find_columns(names: list[str]) -> dict[str, int]:
    """Return the column index of each key of `_COLUMN_ALIASES` that occurs in the normalized `names`."""
    normalized = [name.replace("_", "") for name in names]
    columns = {}
    for key, aliases in _COLUMN_ALIASES.items():
        if indices := [normalized.index(alias) for alias in aliases.split() if alias in normalized]:
            columns[key] = indices[0]
    if "time" not in columns and "date" in columns:
        columns["time"] = columns.pop("date")
    # Without other static data, "type" is the message type.
    if "type" in normalized and "callsign" in normalized:
        columns.setdefault("vessel_type", normalized.index("type"))
    return columns


class TableReader:
    """Adds the rows of one table that pass `report_filter` to `ais_reports`."""

    def __init__(self, report_filter: ReportFilter, ais_reports: AisReports) -> None:
        self._filter, self._ais_reports = report_filter, ais_reports
        self._time_parser: TimeParser | None = None
        self._static_tables: list[Any] = []
        self._row_count, self._invalid_count, self._first_error = 0, 0, ""

    def read_batches(self, batches: Iterable[Batch]) -> list[str]:
        """Read `batches` and return warnings. Invalid rows are skipped; too many raise `ValueError`."""
        parts, speed_heading, notes = [np.empty((6, 0))], "", []
        for batch in batches:
            self._row_count += len(batch.cells["mmsi"]) + len(batch.malformed_rows)
            if batch.malformed_rows:
                error = f"cannot be read as a table row: {batch.malformed_rows[0][:80]!r}"
                self._count_invalid(len(batch.malformed_rows), error)
            parts.append(self._select_rows(batch))
            speed_heading = batch.headings.get("speed", "").lower()
            if self._invalid_count > max(_MAX_INVALID_FRACTION * self._row_count, self._row_count > 1):
                counts = f"{self._invalid_count} of {format_count(self._row_count, 'row')}"
                raise ValueError(f"{self._first_error} ({counts} invalid)")
        mmsi, times, lons, lats, speeds, courses = np.concatenate(parts, axis=1)
        parts.clear()
        if self._static_tables:
            self._update_vessels()
        factor = next((factor for unit, factor in _KNOTS_PER_UNIT.items() if unit in speed_heading), 1.0)
        if factor == 1 and _is_speed_in_tenths(mmsi, times, lons, lats, speeds):
            factor = 0.1
            notes.append("speeds are read as tenths of a knot")
        self._ais_reports.add_reports(mmsi, times, lons, lats, speeds * factor, courses)
        if self._invalid_count:
            notes.append(f"skipped {format_count(self._invalid_count, 'invalid row')} ({self._first_error})")
        return notes

    def _select_rows(self, batch: Batch) -> np.ndarray:
        """Return the MMSI, time, lon, lat, speed and course of the selected rows, of shape (6, N)."""
        cells = batch.cells
        lons, lats = _parse_numbers(cells, "lon"), _parse_numbers(cells, "lat")
        # AISHub's default format has the integers of the AIS message: 1/10,000 minutes and tenths.
        is_raw = (
            "bow" in cells and (abs(lats) > 1000).sum() > len(lats) / 2 and not (lats > np.floor(lats)).any()
        )
        if is_raw:
            lons, lats = lons / _AIS_UNITS_PER_DEGREE, lats / _AIS_UNITS_PER_DEGREE
        is_invalid = abs(lats) > 91
        self._check_rows(is_invalid, cells["lat"], "lat column must be in degrees from -90 to 90")
        self._check_rows(~is_invalid & (abs(lons) > 360), cells["lon"], "lon column must be in degrees")
        # Rows without a position are other AIS message types, which may have static data.
        self._collect_static_data(_take_rows(cells, np.flatnonzero(np.isnan(lats))))

        if self._time_parser is None and (samples := _join_times(cells).drop_null().unique().to_pylist()):
            heading = " ".join(batch.headings[key] for key in ("date", "time") if key in batch.headings)
            self._time_parser = make_time_parser(samples, heading, batch.day_first)
        rows = np.flatnonzero(self._filter.contains_positions(lons, lats))
        if self._time_parser is None or not rows.size:
            return np.empty((6, 0))
        texts = _join_times({key: cells[key].take(rows) for key in cells.keys() & {"date", "time"}})
        times = self._time_parser(texts)
        is_invalid = np.isnan(times) & _to_numpy(texts.is_valid())
        self._check_rows(is_invalid, texts, "time must be valid and in the format of the other rows")
        is_selected = self._filter.contains_times(times)
        rows, times = rows[is_selected], times[is_selected]
        cells = _take_rows(cells, rows)
        mmsi = _parse_mmsi(cells)
        self._check_rows(np.isnan(mmsi), cells["mmsi"], "mmsi column must have whole, unrounded numbers")
        self._collect_static_data(cells)
        motion = [_parse_numbers(cells, key) / (10 if is_raw else 1) for key in ("speed", "course")]
        return np.array([mmsi, times, lons[rows], lats[rows], *motion])[:, ~np.isnan(mmsi)]

    def _check_rows(self, is_invalid: np.ndarray, column: StringArray, requirement: str) -> None:
        if count := int(is_invalid.sum()):
            self._count_invalid(count, f"the {requirement}, got {column[int(is_invalid.argmax())].as_py()!r}")

    def _count_invalid(self, count: int, error: str) -> None:
        self._invalid_count += count
        self._first_error = self._first_error or error

    def _collect_static_data(self, cells: Cells) -> None:
        arrow = require_module("pyarrow", "geo")
        if "bow" in cells and "length_m" not in cells:
            lengths = _parse_numbers(cells, "bow") + _parse_numbers(cells, "stern")
            cells = cells | {"length_m": arrow.array(lengths)}
        nulls = arrow.nulls(len(cells["mmsi"]))
        columns = {key: cells.get(key, nulls).cast(arrow.string()) for key in ("mmsi", *Vessel._fields)}
        self._static_tables.append(arrow.table(columns))
        if len(self._static_tables) > _MAX_STATIC_TABLES:
            self._static_tables = [_find_distinct_rows(self._static_tables)]

    def _update_vessels(self) -> None:
        table = _find_distinct_rows(self._static_tables)
        mmsi = _parse_mmsi({"mmsi": table["mmsi"].combine_chunks()})
        is_valid = ~np.isnan(mmsi)
        for key in Vessel._fields:
            values = _trim_cells(table[key].filter(is_valid)).to_pylist()
            for vessel_mmsi, value in zip(mmsi[is_valid].tolist(), values, strict=True):
                self._ais_reports.update_vessel(int(vessel_mmsi), key, value)


def _find_distinct_rows(tables: list[Any]) -> Any:
    table = require_module("pyarrow", "geo").concat_tables(tables)
    return table.group_by(table.column_names, use_threads=False).aggregate([])


def _is_speed_in_tenths(
    mmsi: np.ndarray, times: np.ndarray, lons: np.ndarray, lats: np.ndarray, speeds: np.ndarray
) -> bool:
    """Return whether integer `speeds` are ten times those between positions, or else implausible as knots."""
    rows = np.flatnonzero((speeds > 0) & (speeds != 102) & (speeds < 1023))
    if not rows.size or (speeds[rows] % 1 > 0).any():
        return False
    rows = rows[np.lexsort((times[rows], mmsi[rows]))]
    is_pair = (np.diff(mmsi[rows]) == 0) & (np.diff(times[rows]) >= 10)
    first, second = rows[:-1][is_pair], rows[1:][is_pair]
    distances_m = get_ellipsoid().inv(lons[first], lats[first], lons[second], lats[second])[2]
    knots = distances_m / (times[second] - times[first]) / KNOT
    if (is_moving := knots > 1).any():
        return bool(np.median(speeds[first][is_moving] / knots[is_moving]) > 5)
    return bool(np.quantile(speeds[rows], 0.8) > _MAX_TYPICAL_KNOTS)


def _take_rows(cells: Cells, rows: np.ndarray) -> Cells:
    return {key: column.take(rows) for key, column in cells.items()}


def _to_numpy(column: StringArray) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)


def _trim_cells(column: StringArray) -> StringArray:
    arrow, compute = require_module("pyarrow", "geo"), require_module("pyarrow.compute", "geo")
    texts = compute.ascii_trim(column.cast(arrow.string()), ' \t"')
    return compute.if_else(compute.is_in(texts, arrow.array(NULL_VALUES)), None, texts)


def _join_times(cells: Cells) -> StringArray:
    """Return the time column, prefixed with the date column if it has only the time of day."""
    compute, times = require_module("pyarrow.compute", "geo"), _trim_cells(cells["time"])
    if "date" in cells and compute.any(compute.match_substring_regex(times, r"^\d\d?:")).as_py():
        return compute.binary_join_element_wise(_trim_cells(cells["date"]), times, " ")
    return times


def _parse_numbers(cells: Cells, key: str) -> np.ndarray:
    """Return the column `key` as floats: NaN for an empty cell or missing column, and inf for text."""
    arrow, compute = require_module("pyarrow", "geo"), require_module("pyarrow.compute", "geo")
    if key not in cells:
        return np.full(len(cells["mmsi"]), np.nan)
    try:
        return _to_numpy(cells[key].cast(arrow.float64()))
    except arrow.ArrowException:
        texts = compute.replace_substring(_trim_cells(cells[key]), ",", ".")
        texts = compute.replace_substring(texts, "\N{MINUS SIGN}", "-")
        is_number = compute.match_substring_regex(texts, _NUMBER_PATTERN)
        return _to_numpy(compute.if_else(is_number, texts, "inf").cast(arrow.float64()))


def _parse_mmsi(cells: Cells) -> np.ndarray:
    """Return the MMSIs, with NaN for an invalid one or one that a spreadsheet rounded, as in 3.66E+08."""
    mmsi = _parse_numbers(cells, "mmsi")
    is_valid = (abs(mmsi) < 1e15) & (mmsi == np.floor(mmsi))
    if cells["mmsi"].type == "string":
        is_rounded = require_module("pyarrow.compute", "geo").match_substring_regex(
            _trim_cells(cells["mmsi"]), _ROUNDED_MMSI_PATTERN
        )
        is_valid &= ~_to_numpy(is_rounded.fill_null(False))
    return np.where(is_valid, mmsi, np.nan)
