"""Decoders of CSV, Parquet, GeoParquet and JSON files into batches of AIS columns."""

import functools
import io
import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.user_csv import DECODE_ERRORS, Header, find_header, normalize_headings
from sarcfar.scene._ais.tables import NULL_VALUES, REQUIRED_COLUMNS, Batch, find_columns

_EXPECTED_COLUMNS = "MMSI, time, lat and lon"
_BLOCK_BYTES = 4 << 20
_BATCH_ROWS = 50_000


def find_table_header(head: bytes) -> Header:
    """Return the header in a CSV file's first bytes, or raise `ValueError`."""
    return find_header(head, lambda names: find_columns(names).keys() >= REQUIRED_COLUMNS, _EXPECTED_COLUMNS)


def iter_csv_batches(file: IO[bytes], header: Header) -> Iterator[Batch]:
    """Yield the rows below `header`. Each line is one row."""
    arrow, csv = require_module("pyarrow", "geo"), require_module("pyarrow.csv", "geo")
    columns = find_columns(header.names)
    names = [f"unused {index}" for index in range(len(header.names))]
    for key, index in columns.items():
        names[index] = key
    headings = {key: header.headings[index] for key, index in columns.items()}
    malformed_rows: list[str] = []

    def skip_row(row: Any) -> str:
        if row.text.strip(f' \t"\x1a{header.separator}'):
            malformed_rows.append(row.text)
        return "skip"

    read_options = csv.ReadOptions(column_names=names, use_threads=False, block_size=4 * _BLOCK_BYTES)
    parse_options = csv.ParseOptions(delimiter=header.separator, invalid_row_handler=skip_row)
    convert_options = csv.ConvertOptions(
        include_columns=list(columns),
        column_types=dict.fromkeys(columns, arrow.string()),
        null_values=NULL_VALUES,
        strings_can_be_null=True,
        check_utf8=False,
    )
    text = io.TextIOWrapper(file, header.encoding, DECODE_ERRORS)
    for _ in range(header.lines):
        text.readline()
    while block := text.read(_BLOCK_BYTES) + text.readline():
        data = _remove_unclosed_quotes(block, header.separator).encode()
        table = csv.read_csv(arrow.BufferReader(data + b"\n"), read_options, parse_options, convert_options)
        cells = {key: table[key].combine_chunks() for key in columns}
        yield Batch(cells, headings, malformed_rows.copy(), "type_of_mobile" in header.names or None)
        malformed_rows.clear()


def _remove_unclosed_quotes(block: str, separator: str) -> str:
    """Remove the quotation marks of each line that ends in a quoted cell, which would absorb later rows."""
    if '"' not in block:
        return block
    arrow, compute = require_module("pyarrow", "geo"), require_module("pyarrow.compute", "geo")
    cell = rf'("([^"\n]|"")*")?([^"{separator}\n][^{separator}\n]*)?'
    pattern = rf'(?m)^({cell}[{separator}])*"([^"\n]|"")*$'
    if not compute.match_substring_regex(arrow.array([block]), pattern)[0].as_py():
        return block
    lines = arrow.array(block.split("\n"))
    unquoted = compute.replace_substring(lines, '"', "")
    return "\n".join(
        compute.if_else(compute.match_substring_regex(lines, pattern), unquoted, lines).to_pylist()
    )


def iter_parquet_batches(file: IO[bytes]) -> Iterator[Batch]:
    """Yield a Parquet file's rows. Without lon and lat columns, positions are its GeoParquet points."""
    arrow, parquet = (
        require_module("pyarrow", "geo"),
        require_module("pyarrow.parquet", "geo").ParquetFile(file),
    )
    schema = parquet.schema_arrow
    headings = {key: schema.names[k] for key, k in find_columns(normalize_headings(schema.names)).items()}
    geo = json.loads((schema.metadata or {}).get(b"geo", "{}"))
    geometry_name = None if {"lon", "lat"} <= headings.keys() else geo.get("primary_column")
    if not headings.keys() >= ({"mmsi", "time"} if geometry_name else REQUIRED_COLUMNS):
        raise ValueError(f"does not have the columns {_EXPECTED_COLUMNS}; got {', '.join(schema.names)}")
    names = [*headings.values(), *filter(None, [geometry_name])]
    for batch in parquet.iter_batches(_BATCH_ROWS, columns=names):
        cells = {key: batch[name] for key, name in headings.items()}
        if geometry_name:
            coordinates = _decode_points(batch[geometry_name], geo["columns"][geometry_name].get("crs"))
            cells["lon"], cells["lat"] = map(arrow.array, coordinates)
        yield Batch(cells, headings, [])


def _decode_points(column: Any, crs: object) -> tuple[np.ndarray, np.ndarray]:
    """Return the longitudes and latitudes of WKB or GeoArrow points."""
    column, shapely = getattr(column, "storage", column), require_module("shapely", "geo")
    if column.type.num_fields:
        x, y = (field.to_numpy(zero_copy_only=False) for field in column.flatten()[:2])
    else:
        points = shapely.from_wkb(column.to_numpy(zero_copy_only=False), on_invalid="ignore")
        points[shapely.is_empty(points)] = None
        x, y = shapely.get_x(points), shapely.get_y(points)
    transformer = require_module("pyproj", "geo").Transformer.from_crs(crs or 4326, 4326, always_xy=True)
    return transformer.transform(x, y)


def iter_json_batches(file: IO[bytes]) -> Iterator[Batch]:
    """Yield the objects of a JSON lines file or a JSON array. Nested members are columns too."""
    arrow, text = require_module("pyarrow", "geo"), io.TextIOWrapper(file, "utf-8-sig", DECODE_ERRORS)
    lines = filter(str.strip, text)
    first_line = next(lines, "")
    if first_line.lstrip().startswith("[") and not first_line.rstrip().endswith("]"):
        first_line += text.read()
    records = itertools.chain.from_iterable(map(_parse_json, itertools.chain([first_line], lines)))
    keys: set[str] = set()
    while batch := list(itertools.islice(records, _BATCH_ROWS)):
        rows = [record for record in batch if isinstance(record, dict)]
        keys.update(*rows)
        if not keys >= REQUIRED_COLUMNS:
            raise ValueError(f"has no JSON objects with the members {_EXPECTED_COLUMNS}")
        cells = {key: arrow.array([row.get(key) for row in rows], arrow.string()) for key in keys}
        yield Batch(cells, {}, [record for record in batch if isinstance(record, str)])


def _parse_json(text: str) -> list[dict[str, str] | str]:
    """Return a row for each object in `text`, or `text` itself if it is not JSON."""
    try:
        return list(_iter_json_rows(json.loads(text)))
    except (ValueError, RecursionError):
        return [text.strip()]


def _iter_json_rows(value: object) -> Iterator[dict[str, str]]:
    if isinstance(value, list):
        for item in value:
            yield from _iter_json_rows(item)
    elif isinstance(value, dict):
        members = _flatten_object(value)
        columns, values = _find_json_columns(tuple(members)), list(members.values())
        row = {key: str(values[index]) for key, index in columns.items()}
        # aisstream's static messages pair the current time with the last known position.
        if "Static" in str(members.get("MessageType")):
            row.pop("lat", None)
        yield row


def _flatten_object(value: dict[str, Any]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, member in value.items():
        if isinstance(member, dict):
            members = _flatten_object(member) | members
        elif member is not None and member != "":
            members[name] = member
    return members


@functools.lru_cache(256)
def _find_json_columns(names: tuple[str, ...]) -> dict[str, int]:
    return find_columns(normalize_headings(names))
