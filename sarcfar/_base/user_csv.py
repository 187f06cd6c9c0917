"""Read user-supplied CSV files, with any separator, a byte-order mark, or title lines above the header."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

HEAD_BYTES = 1 << 16
DECODE_ERRORS = "sarcfar.cp1252"
"""A codec error handler that decodes invalid bytes as Windows-1252, the encoding of Excel's CSV files."""


def _decode_as_cp1252(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(DECODE_ERRORS, _decode_as_cp1252)

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50
_NUMBER = re.compile(r"\W*\d[\d\W]*[NSEW]?\s*")


class Header(NamedTuple):
    """The format of a CSV file. The data rows follow the first `lines` lines, the last being the header."""

    encoding: str
    separator: str
    lines: int
    names: list[str]
    """In lower case, without units in brackets, and with "_" between words: "Lat (deg)" is "lat".

    A duplicate name is suffixed with its column number: "lat_3".
    """
    headings: list[str]
    """The column names as written in the file."""


def find_header(head: bytes, is_header: Callable[[list[str]], object], expected_columns: str) -> Header:
    """Find, in a table's first `HEAD_BYTES`, the first line whose names satisfy `is_header`.

    `expected_columns` lists the columns in the error message, as in "lon and lat".
    """
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    lines = io.StringIO(head[:HEAD_BYTES].decode(encoding, DECODE_ERRORS), newline=None)
    for position, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), 1):
        for separator in _SEPARATORS:
            headings = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = normalize_headings(headings)
            if is_header(names):
                return Header(encoding, separator, position, names, headings)
    raise ValueError(f"has no header with the columns {expected_columns}")


def read_header(path: Path, is_header: Callable[[list[str]], object], expected_columns: str) -> Header:
    """Apply `find_header` to the file at `path`."""
    with path.open("rb") as file:
        return find_header(file.read(HEAD_BYTES), is_header, expected_columns)


def read_rows(
    path: Path, is_header: Callable[[list[str]], object], expected_columns: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the stripped cells, by name, of each row that is not empty.

    The arguments are those of `find_header`.
    """
    header = read_header(path, is_header, expected_columns)
    width, line = len(header.names), header.lines + 1
    with path.open(encoding=header.encoding, errors=DECODE_ERRORS) as file:
        lines = itertools.islice(file, header.lines, None)
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row] + [""] * (width - len(row))
                if any(cells[width:]):
                    raise csv.Error(f"it has {len(row)} cells, but the header has {width}")
                if any(_has_embedded_row(cell, header) for cell in cells if "\n" in cell):
                    raise csv.Error("a quotation mark is not closed")
                if any(cells):
                    yield line, dict(zip(header.names, cells, strict=False))
                line = header.lines + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {line} cannot be read: {error}") from None


def normalize_headings(headings: Iterable[str]) -> list[str]:
    """Convert column headings to the form of `Header.names`."""
    names: dict[str, None] = {}
    for position, heading in enumerate(headings, 1):
        without_unit = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", " ", heading.casefold())
        name = "_".join(re.findall(r"[^\W_]+", without_unit))
        while name in names:
            name += f"_{position}"
        names[name] = None
    return list(names)


def _has_embedded_row(cell: str, header: Header) -> bool:
    """Return whether a continuation line of the quoted `cell` is a data row: it has two numeric cells."""
    for line in cell.split("\n")[1:]:
        if sum(bool(_NUMBER.fullmatch(part)) for part in line.split(header.separator)) >= 2:
            return True
    return False
