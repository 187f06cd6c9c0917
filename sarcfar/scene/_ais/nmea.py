"""NMEA logs, decoded by pyais. A sentence has no date, so the logger must add a timestamp."""

import itertools
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar.scene._ais.reports import AisReports, ReportFilter

SENTENCE_PATTERN = re.compile(rb"![A-Z][A-Z0-9]VD[MO],(\d),(\d),(\d?,\w?),[^,]*,\d\*[0-9A-Fa-f]{2}")
"""The groups are the fragment count, the fragment number, and the message's sequence id and channel."""

_TAG_BLOCK_TIME = re.compile(rb"[\\,]c:(\d{9,13})")
_UNIX_TIME = re.compile(rb"(?<![\w.:])(\d{10}(?:\d{3}|\.\d+)?)(?![\w.])")
_ISO_TIME = re.compile(rb"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_GATEHOUSE_TIME = re.compile(rb"\$PGHP,1,(\d{4}),(\d+),(\d+),(\d+),(\d+),(\d+),(\d+),")
_SHIP_POSITION_TYPES = (1, 2, 3, 18, 19, 27)
_BATCH_SIZE = 50_000


def read_nmea(lines: Iterable[bytes], report_filter: ReportFilter, ais_reports: AisReports) -> None:
    """Add the reports that pass `report_filter` to `ais_reports`. Corrupted sentences are skipped."""
    pyais = require_module("pyais", "geo")
    messages, has_timestamps = _iter_timed_messages(lines), False
    while batch := list(itertools.islice(messages, _BATCH_SIZE)):
        has_timestamps, rows = True, []
        for time, sentences in itertools.compress(
            batch, report_filter.contains_times(np.array([time for time, _ in batch]))
        ):
            try:
                message = pyais.decode(*sentences, error_if_checksum_invalid=True)
            except (pyais.exceptions.AISBaseException, ValueError):
                continue
            bow, stern = (getattr(message, field, None) or 0 for field in ("to_bow", "to_stern"))
            for field, value in (
                ("name", getattr(message, "shipname", None)),
                ("length_m", bow + stern),
                ("vessel_type", int(getattr(message, "ship_type", None) or 0)),
                ("imo", getattr(message, "imo", None)),
            ):
                if value:
                    ais_reports.update_vessel(message.mmsi, field, value)
            if message.msg_type in _SHIP_POSITION_TYPES and message.course is not None:
                # In message type 27 (long range), a speed of 63 knots means "not available".
                knots = np.nan if message.msg_type == 27 and message.speed == 63 else message.speed
                rows.append((message.mmsi, time, message.lon, message.lat, knots, message.course))
        table = np.array(rows, float).reshape(-1, 6)
        ais_reports.add_reports(*table[report_filter.contains_positions(table[:, 2], table[:, 3])].T)
    if not has_timestamps:
        raise ValueError(
            "the NMEA sentences have no timestamps; log them with a tag block's c:, a $PGHP line, "
            "or a Unix or ISO time before or after each sentence"
        )


def _iter_timed_messages(lines: Iterable[bytes]) -> Iterator[tuple[float, list[bytes]]]:
    """Yield the time and the sentences of each complete message that has a timestamp."""
    pending_time: float | None = None
    partial_messages: dict[bytes, tuple[float | None, list[bytes]]] = {}
    for line in lines:
        sentence = SENTENCE_PATTERN.search(line)
        if sentence is None:
            pending_time = _parse_gatehouse_time(line) or pending_time
            continue
        fragment_count, fragment_number, key = sentence.groups()
        if fragment_number == b"1":
            timestamp = _parse_adjacent_time(line[: sentence.start()], line[sentence.end() :])
            partial_messages[key] = (timestamp or pending_time, [])
            pending_time = None
        if key in partial_messages:
            partial_messages[key][1].append(sentence[0])
            if fragment_number == fragment_count:
                time, sentences = partial_messages.pop(key)
                if time is not None:
                    yield time, sentences


def _parse_adjacent_time(before: bytes, after: bytes) -> float | None:
    """Return the first timestamp before or after a sentence, in Unix seconds."""
    context = before + b" " + after
    if unix := _TAG_BLOCK_TIME.search(before) or _UNIX_TIME.search(context):
        seconds = float(unix[1])
        return seconds / 1000 if seconds > 1e11 else seconds
    if iso := _ISO_TIME.search(context):
        try:
            time = datetime.fromisoformat(iso[0].decode())
        except ValueError:
            return None
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return None


def _parse_gatehouse_time(line: bytes) -> float | None:
    """Return the Unix time that a $PGHP line assigns to the next message, or None."""
    match = _GATEHOUSE_TIME.search(line)
    if match is None:
        return None
    year, month, day, hour, minute, second, millisecond = map(int, match.groups())
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp() + millisecond / 1000
    except (ValueError, OverflowError):
        return None
