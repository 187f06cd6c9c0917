"""Reading result files: each scene's time, searched area and ship positions."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sarcfar._base.errors import prefix_errors
from sarcfar._base.extras import require_module
from sarcfar._base.files import escape_csv_formula
from sarcfar._base.user_csv import read_rows
from sarcfar.pictures import list_images
from sarcfar.scene._formats.name_parsing import parse_time
from sarcfar.scene._stages import REJECTION_FLAGS
from sarcfar.scene._writers.run_metadata import FORMAT_VERSION, Json
from sarcfar.scene._writers.text_formats import get_sidecar_path

_SUFFIXES = (".geojson", ".json", ".csv", ".gpkg")
_REQUIRED_COLUMNS = {"file", "lon", "lat"}

Row = Mapping[str, Any]


class NotAResultError(ValueError):
    """The file is readable, but is not a detection result."""


class StoredScene(NamedTuple):
    """A scene from a result file. `positions` has rows of (lon, lat), and `area` is a shapely geometry."""

    time: datetime | None
    positions: np.ndarray
    area: object


def list_result_files(paths: Iterable[Path]) -> list[Path]:
    """Return the files among `paths`, and the result files directly inside its directories."""
    files = []
    for path in paths:
        entries = list_images(path, _SUFFIXES) if path.is_dir() else [path]
        files += [
            file for file in entries if file == path or not file.name.lower().endswith(".settings.json")
        ]
    return files


def read_scenes(files: Sequence[Path], input_paths: Sequence[Path]) -> tuple[list[StoredScene], list[Path]]:
    """Return the distinct scenes in `files`, and the paths that were read.

    A file that is not a result is skipped, unless it is one of `input_paths`.
    """
    scenes: dict[object, StoredScene] = {}
    read_paths = []
    for file in files:
        with prefix_errors(file):
            try:
                for key, scene in _iter_stored_scenes(*read_result_file(file)):
                    # A scene may have been searched several times, with different areas of interest.
                    if previous := scenes.get(key):
                        positions = np.unique(np.concatenate([previous.positions, scene.positions]), axis=0)
                        scene = StoredScene(
                            previous.time,
                            positions,
                            require_module("shapely", "geo").union(previous.area, scene.area),
                        )
                    scenes[key] = scene
                read_paths += [file, get_sidecar_path(file)]
            except NotAResultError:
                if file in input_paths:
                    raise
            except (KeyError, TypeError, AttributeError, RecursionError) as error:
                raise ValueError(f"does not have the structure of a detection result ({error!r})") from None
    if not scenes:
        raise ValueError(f"{', '.join(map(str, input_paths))}: contains no georeferenced detection result")
    return list(scenes.values()), read_paths


def read_result_file(file: Path) -> tuple[list[Row], Json | None]:
    """Return a file's ship rows, and its run metadata if it has any."""
    suffix = file.suffix.lower()
    if suffix not in _SUFFIXES:
        raise NotAResultError(f"a result file must end in .geojson, .csv or .gpkg, got {suffix!r}")
    if suffix == ".gpkg":
        return _read_geopackage(file)
    if suffix == ".csv":
        try:
            rows: list[Row] = [
                row for _, row in read_rows(file, _REQUIRED_COLUMNS.issubset, "file, lon and lat")
            ]
        except ValueError as error:
            raise (NotAResultError if "header with" in str(error) else ValueError)(str(error)) from None
        metadata_path = get_sidecar_path(file)
        return rows, json.loads(metadata_path.read_bytes()) if metadata_path.exists() else None
    document = json.loads(file.read_bytes())
    rows = [feature["properties"] for feature in document["features"]] if "features" in document else []
    run_metadata = document.get("sarcfar")
    if not (run_metadata and "scenes" in run_metadata) and not (rows and rows[0].keys() >= _REQUIRED_COLUMNS):
        raise NotAResultError("is not a detection result: no feature has the properties file, lon and lat")
    return rows, run_metadata


def _read_geopackage(file: Path) -> tuple[list[Row], Json | None]:
    pyogrio = require_module("pyogrio", "geo")
    with file.open("rb") as stream:
        if stream.read(15) != b"SQLite format 3":
            raise ValueError("is not a GeoPackage: the SQLite header is missing")
    try:
        if "ships" not in pyogrio.list_layers(file.absolute())[:, 0]:
            raise NotAResultError("has no layer named 'ships'")
        dataset_metadata = pyogrio.read_info(file.absolute(), "ships")["dataset_metadata"] or {}
        info, _, _, columns = pyogrio.raw.read(file.absolute(), "ships", datetime_as_string=True)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise ValueError(f"cannot be read ({error})") from None
    rows: list[Row] = [dict(zip(info["fields"], row, strict=True)) for row in zip(*columns, strict=True)]
    return rows, json.loads(dataset_metadata.get("sarcfar", "null"))


def _iter_stored_scenes(rows: list[Row], run_metadata: Json | None) -> Iterator[tuple[object, StoredScene]]:
    """Yield (identity key, scene) for each georeferenced scene."""
    if run_metadata and run_metadata["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"format_version must be at most {FORMAT_VERSION}, got {run_metadata['format_version']}; "
            "upgrade sarcfar to read it"
        )
    entries = {escape_csv_formula(entry["file"]): entry for entry in (run_metadata or {}).get("scenes", [])}
    ships = defaultdict(list)
    for row in rows:
        ships[escape_csv_formula(row["file"])].append(row)
    for name in entries | ships:
        entry = entries.get(name, {})
        located = [row for row in ships[name] if parse_number(row["lon"]) is not None]
        if not (located or entry.get("searched_area") or (entry.get("searched_km2") and not ships[name])):
            continue
        accepted = [row for row in located if REJECTION_FLAGS.isdisjoint((row.get("flags") or "").split(";"))]
        positions = np.array(
            [(parse_number(row["lon"]), parse_number(row["lat"])) for row in accepted], float
        ).reshape(-1, 2)
        if not (abs(positions) <= (360, 90)).all():
            raise ValueError(f"lon and lat of each ship in {name} must be in degrees, within ±360 and ±90")
        time = _parse_scene_time(
            entry.get("time") or next((row["time"] for row in located if row.get("time")), None)
        )
        product = entry.get("product") or (located[0].get("product") if located else None)
        key = product or (Path(name).name, time if time else positions.round(5).tobytes())
        yield key, StoredScene(time, positions, _get_searched_area(entry, positions))


def _get_searched_area(entry: Json, positions: np.ndarray) -> object:
    """Return the searched area, or an upper bound on it if `entry` does not record one.

    An underestimate would omit scenes without a detection, and so could classify a ship as a fixed site.
    """
    shapely = require_module("shapely", "geo")
    if entry.get("searched_area"):
        return shapely.make_valid(shapely.geometry.shape(entry["searched_area"]))
    if not len(positions):
        return shapely.box(-180, -90, 180, 90)
    degrees = math.sqrt(2 * (entry.get("searched_km2") or 40_000)) / 111
    margin = np.array([degrees / max(math.cos(math.radians(abs(positions[:, 1]).max())), 0.01), degrees])
    return shapely.box(*(positions.min(axis=0) - margin), *(positions.max(axis=0) + margin))


def parse_number(cell: str | float | None) -> float | None:
    if isinstance(cell, str):
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")) if cell else None
    return None if cell is None or math.isnan(cell) else cell


def _parse_scene_time(text: str | None) -> datetime | None:
    time = parse_time(text) if text else None
    if text and time is None:
        raise ValueError(f"time must be ISO 8601, as in 2024-01-02T03:04:05Z, got {text!r}")
    return time
