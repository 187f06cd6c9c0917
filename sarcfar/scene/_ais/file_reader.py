"""Reading AIS files: tables or NMEA logs, uncompressed, compressed or in a zip archive."""

import functools
import io
import itertools
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from sarcfar._base.errors import prefix_errors
from sarcfar._base.extras import require_module
from sarcfar._base.user_csv import HEAD_BYTES
from sarcfar._base.zip_members import is_data_member, translate_archive_errors
from sarcfar.scene._ais.nmea import SENTENCE_PATTERN, read_nmea
from sarcfar.scene._ais.reports import AisReports, ReportFilter
from sarcfar.scene._ais.table_formats import (
    find_table_header,
    iter_csv_batches,
    iter_json_batches,
    iter_parquet_batches,
)
from sarcfar.scene._ais.tables import Batch, TableReader
from sarcfar.scene._io.archive_members import MemberReader, list_members
from sarcfar.scene._io.file_access import LocalFile

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
_DOCUMENT_SUFFIXES = (".pdf", ".xml", ".html", ".md")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?[\s\[]*\{")
_BATCH_LINES = 5000

MemberOpener = Callable[[], IO[bytes]]


def check_ais(paths: Iterable[Path]) -> None:
    """Raise, before any scene is searched, if the first batch of rows of a file cannot be read."""
    read_ais(paths, ReportFilter([0], math.inf, [(-180, -90, 180, 90)]), max_batches=1)


def read_ais(
    paths: Iterable[Path], report_filter: ReportFilter, max_batches: int | None = None
) -> AisReports:
    """Read the reports that pass `report_filter` from all `paths`, or from their first `max_batches`."""
    ais_reports = AisReports()
    for path in paths:
        with _open_members(path) as openers:
            for open_member in openers:
                with open_member() as file:
                    decode_table = _select_decoder(file.read(HEAD_BYTES))
                with open_member() as file:
                    if decode_table is None:
                        lines = io.BufferedReader(file)  # type: ignore[type-var]
                        line_count = max_batches and max_batches * _BATCH_LINES
                        read_nmea(itertools.islice(lines, line_count), report_filter, ais_reports)
                    else:
                        batches = itertools.islice(decode_table(file), max_batches)
                        notes = TableReader(report_filter, ais_reports).read_batches(batches)
                        ais_reports.notes += [f"{path}: {note}" for note in notes]
    return ais_reports


@contextmanager
def _open_members(path: Path) -> Iterator[list[MemberOpener]]:
    """Yield an opener for each member of a zip, or for the file itself. Errors are prefixed with `path`."""
    is_zip = path.suffix.lower() == ".zip"
    compression = _COMPRESSIONS.get(path.suffix.lower())
    format_name = "zip" if is_zip else f"{compression or 'table'} file"
    with prefix_errors(path), translate_archive_errors(format_name):
        if is_zip:
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if _is_ais_member(name)]
                if not names:
                    raise ValueError("contains no AIS file; expected a table or an NMEA log")
                yield [functools.partial(_open_zip_member, path, archive, name) for name in names]
        elif compression:
            arrow = require_module("pyarrow", "geo")
            yield [lambda: arrow.input_stream(path.open("rb"), compression=compression)]
        else:
            yield [lambda: path.open("rb")]


def _open_zip_member(path: Path, archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    try:
        return archive.open(name)
    except NotImplementedError:  # zipfile lacks Deflate64, which Windows uses for large files
        entry = next(entry for entry in list_members(LocalFile(path)) if entry.name == name)
        return io.BufferedReader(MemberReader(entry.open_contents(), PurePosixPath(name)))


def _is_ais_member(name: str) -> bool:
    file = PurePosixPath(name.lower())
    is_document = file.name.startswith(("readme", "license")) or file.suffix in _DOCUMENT_SUFFIXES
    return is_data_member(name) and not is_document


def _select_decoder(head: bytes) -> Callable[[IO[bytes]], Iterator[Batch]] | None:
    """Return the decoder of a table that starts with `head`, or None for an NMEA log."""
    if head.startswith(b"PAR1"):
        return iter_parquet_batches
    if _JSON_START.match(head) and (b"mmsi" in head.lower() or not SENTENCE_PATTERN.search(head)):
        return iter_json_batches
    try:
        return functools.partial(iter_csv_batches, header=find_table_header(head))
    except ValueError as error:
        if SENTENCE_PATTERN.search(head):
            return None
        raise ValueError(f"{error}, and no NMEA sentences") from None
