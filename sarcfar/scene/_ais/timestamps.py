"""Parsing the time column of an AIS table into Unix seconds. A time without a time zone is UTC."""

import contextlib
import functools
import re
import statistics
import warnings
import zoneinfo
from collections.abc import Callable, Sequence
from datetime import timedelta, timezone, tzinfo
from typing import Any

import numpy as np

from sarcfar._base.extras import require_module

StringArray = Any
"""An Arrow array of strings."""
TimeParser = Callable[[StringArray], np.ndarray]
"""Returns Unix seconds, with NaN for an empty or invalid cell."""

_UNIX = re.compile(r"\d{9,10}([.,]\d*)?|\d{12,13}|\d\.\d{8,}[eE]\+0?9")
_YEAR_FIRST = re.compile(r"\d{4}(\D?)\d\d\1\d\d[T _]?\d")
_YEAR_LAST = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-]\d{2,4}\b")
_TIME_OF_DAY = re.compile(r"\d[:T]\d")
_MERIDIEM = re.compile(r"(\s*)[AP]M$", re.IGNORECASE)
_UTC_SUFFIX = re.compile(r" ?(UTC|GMT)$")
_ZONE_IN_VALUE = re.compile(r"(Z|UTC|GMT|:\d\d(\.\d+)? ?[+-]\d\d(:?\d\d)?)$")
_HEADING_OFFSET = re.compile(
    r"(?:UTC|GMT|[(\[])\s*([+\N{MINUS SIGN}-])\s*(\d\d?(?:\.\d+)?):?(\d\d)?", re.IGNORECASE
)
_HEADING_UTC_OR_FORMAT = re.compile(
    r"(utc|gmt|z(ulu)?|iso|8601|yy|mm|dd|hh|ss|[\W_]|(?<=d)t)+", re.IGNORECASE
)
_FORMAT_SAMPLE_COUNT = 200


def make_time_parser(samples: Sequence[str], heading: str, day_first: bool | None) -> TimeParser:
    """Return the parser for a column that starts with `samples`, in their most frequent format.

    `heading` may state a time zone. `day_first` is the table format's convention for a date such as
    01/02/2024, or None if it has none.
    """
    patterns = [re.sub(r"\d+", "0", sample) for sample in samples[:_FORMAT_SAMPLE_COUNT]]
    sample = samples[patterns.index(statistics.mode(patterns))]
    if _UNIX.fullmatch(sample):
        return functools.partial(_parse_distinct, _parse_unix_times)
    zone = None if _ZONE_IN_VALUE.search(sample) else _parse_heading_zone(heading)
    time_format = _infer_format(_UTC_SUFFIX.sub("", sample), samples, day_first)
    if time_format == "ISO8601" and zone is None:
        return _parse_iso_times
    return functools.partial(
        _parse_distinct, functools.partial(_parse_dates, time_format=time_format, zone=zone)
    )


def _infer_format(sample: str, samples: Sequence[str], day_first: bool | None) -> str:
    meridiem = _MERIDIEM.search(sample)
    if _YEAR_FIRST.match(sample) and not meridiem:
        return "%Y%m%d%H%M%S" if sample.isdigit() else "ISO8601"
    if not _TIME_OF_DAY.search(sample):
        raise ValueError(f"time must be a date and time of day such as 2024-01-02T03:04:05, got {sample!r}")
    day_first = bool(_YEAR_LAST.match(sample)) and _is_day_first(samples, day_first)
    # pandas infers no format from some 12-hour times, so it gets the sample without AM or PM.
    with warnings.catch_warnings(action="ignore"):
        time_format = require_module("pandas.tseries.api", "geo").guess_datetime_format(
            _MERIDIEM.sub("", sample), dayfirst=day_first
        )
    if time_format is None:
        raise ValueError(f"time {sample!r} has an unknown format; use ISO 8601, as in 2024-01-02T03:04:05")
    return f"{time_format.replace('%H', '%I')}{meridiem[1]}%p" if meridiem else time_format


def _parse_heading_zone(heading: str) -> tzinfo | None:
    """Return the time zone in a heading such as "Time (UTC+2)", or None for UTC."""
    if offset := _HEADING_OFFSET.search(heading):
        sign = 1 if offset[1] == "+" else -1
        return timezone(sign * timedelta(hours=float(offset[2]), minutes=int(offset[3] or 0)))
    for text in re.findall(r"[(\[]\s*([^)\]]+?)\s*[)\]]", heading):
        if _HEADING_UTC_OR_FORMAT.fullmatch(text):
            continue
        # An abbreviation such as CET or EST does not say whether daylight saving time applies.
        if "/" in text and text in zoneinfo.available_timezones():
            return zoneinfo.ZoneInfo(text)
        raise ValueError(f"heading {heading!r} has an unknown time zone; write its offset, as in (UTC+2)")
    return None


def _parse_iso_times(cells: StringArray) -> np.ndarray:
    """Parse ISO 8601. Arrow is many times faster than pandas, but only pandas accepts every variant."""
    arrow = require_module("pyarrow", "geo")
    for zone in (None, "UTC"):
        with contextlib.suppress(arrow.ArrowInvalid):
            return cells.cast(arrow.timestamp("us", zone)).cast("int64").to_numpy(zero_copy_only=False) / 1e6
    return _parse_distinct(functools.partial(_parse_dates, time_format="ISO8601"), cells)


def _parse_distinct(parse: Callable[[list[str]], np.ndarray], cells: StringArray) -> np.ndarray:
    """Parse only the distinct values of `cells`, since many rows have the same timestamp."""
    cells = cells.dictionary_encode()
    return np.append(parse(cells.dictionary.to_pylist()), np.nan)[cells.indices.fill_null(-1).to_numpy()]


def _is_day_first(samples: Sequence[str], default: bool | None) -> bool:
    pairs = {(int(match[1]), int(match[2])) for match in map(_YEAR_LAST.match, samples) if match}
    if any(first > 12 for first, _ in pairs):
        return True
    if any(second > 12 for _, second in pairs):
        return False
    if "." in samples[0][:3]:
        return True
    if default is None:
        raise ValueError(f"date {samples[0]!r} may have the day or the month first; use YYYY-MM-DD")
    return default


def _parse_unix_times(texts: Sequence[str]) -> np.ndarray:
    seconds = np.array([text.replace(",", ".") if _UNIX.fullmatch(text) else "nan" for text in texts], float)
    return np.where(seconds > 1e11, seconds / 1000, seconds)


def _parse_dates(texts: Sequence[str], time_format: str, zone: tzinfo | None = None) -> np.ndarray:
    pandas = require_module("pandas", "geo")
    stripped = [_UTC_SUFFIX.sub("", text) for text in texts]
    times = pandas.to_datetime(stripped, format=time_format, utc=True, errors="coerce")
    if zone:
        times = times.tz_localize(None).tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    return ((times - pandas.Timestamp("1970-01-01", tz="UTC")).total_seconds()).to_numpy()
