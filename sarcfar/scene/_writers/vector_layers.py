"""Ships, their oriented boxes and the searched area as layers of a GeoPackage or KML file."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.files import create_atomic_path
from sarcfar.scene._regions.spherical_geometry import split_at_antimeridian
from sarcfar.scene._search.columns import (
    COLUMNS,
    UNSEEN_COLUMNS,
    Cell,
    Column,
    Table,
    format_iso_time,
    to_json,
    to_points,
)
from sarcfar.scene._search.results import SceneResult, build_ship_table, build_unseen_table
from sarcfar.scene._writers import geopackage
from sarcfar.scene._writers.run_metadata import Job, build_run_metadata

_DRIVERS = {".gpkg": "GPKG", ".kml": "LIBKML"}
_SHIP_LAYERS = {"ships", "hulls", "searched", "unseen"}
_BOX_COLUMNS = ("id", "file", "length_m", "width_m", "axis_deg", "confidence", "flags", "mmsi", "dark")
_AREA_COLUMNS = (
    Column("file", str),
    Column("product", str),
    Column("time", str),
    Column("searched_km2", float),
)
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_CDATA_END_MARKER = "]]\ufdd0>"  # U+FDD0 is reserved for a program's internal use


class VectorLayer(NamedTuple):
    """A table, its column definitions, and a shapely geometry or None for each row."""

    table: Table
    columns: Sequence[Column]
    geometries: Sequence[object]
    geometry_type: str


def build_point_layer(table: Table, columns: Sequence[Column]) -> VectorLayer:
    """Return a layer with a point at each row's `lon` and `lat`."""
    return VectorLayer(table, columns, to_points(table), "Point")


def check_ship_layers(path: Path) -> None:
    """Raise if `write_ship_layers` would replace a layer of `path` that another program wrote."""
    require_module("pyogrio", "geo")
    conflicts = sorted(_SHIP_LAYERS & geopackage.list_layer_names(path))
    if conflicts and "sarcfar" not in _read_dataset_metadata(path):
        raise ValueError(
            f"{path}: its layer {conflicts[0]!r} is not a sarcfar result and would be replaced; "
            "rename the layer or choose another output"
        )


def write_ship_layers(path: Path, job: Job) -> None:
    """Write the layers "ships", "hulls" and "searched", and "unseen" if the ships were matched to AIS."""
    ships = build_ship_table(job.results)
    layers = {"ships": build_point_layer(ships, COLUMNS), "hulls": _build_box_layer(job.results, ships)}
    layers["searched"] = _build_searched_layer(job.results)
    # The "unseen" layer of an earlier run must not remain beside this run's ships.
    if any("ais" in result.settings for result in job.results) or "unseen" in geopackage.list_layer_names(
        path
    ):
        layers["unseen"] = build_point_layer(build_unseen_table(job.results), UNSEEN_COLUMNS)
    write_layers(path, layers, {"sarcfar": to_json(build_run_metadata(job))})


def write_layers(path: Path, layers: dict[str, VectorLayer], metadata: dict[str, str] | None = None) -> None:
    """Write a GeoPackage or KML file, by the suffix of `path`.

    Only a GeoPackage stores `metadata`, and preserves the other layers of an existing file.
    """
    pyogrio, shapely = require_module("pyogrio", "geo"), require_module("shapely", "geo")
    driver = _DRIVERS[path.suffix.lower()]
    is_kml = driver == "LIBKML"
    try:
        # GDAL warns about an upper-case suffix, but writes the file correctly.
        with (
            (create_atomic_path if is_kml else geopackage.update_atomically)(path) as temporary_path,
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            metadata = _read_dataset_metadata(temporary_path) | (metadata or {})
            for index, (name, layer) in enumerate(layers.items()):
                layer = _adapt_layer_to_kml(layer) if is_kml else layer
                cell_types = {column.name: column.cell_type for column in layer.columns}
                fields = [_to_ogr_field(cells, cell_types[key]) for key, cells in layer.table.items()]
                # KML labels a placemark with its "Name" field, and reserves "id".
                field_names = ["Name" if is_kml and key == "id" else key for key in layer.table]
                pyogrio.raw.write(
                    temporary_path.absolute(),
                    shapely.to_wkb(np.array(layer.geometries, object)),
                    [values for values, _ in fields],
                    field_names,
                    field_mask=[is_null for _, is_null in fields],
                    layer=name,
                    driver=driver,
                    geometry_type=layer.geometry_type,
                    promote_to_multi=layer.geometry_type.startswith("Multi"),
                    crs="EPSG:4326",
                    append=is_kml and index > 0,
                    dataset_metadata=None if is_kml else metadata or None,
                )
            if is_kml and (marker := _CDATA_END_MARKER.encode()) in (content := temporary_path.read_bytes()):
                temporary_path.write_bytes(content.replace(marker, b"]]]]><![CDATA[>"))
            # GDAL does not report every failure to write, such as a full disk.
            non_empty = [name for name, layer in layers.items() if len(layer.geometries)]
            # Each check parses the whole KML file, so only its first layer is checked.
            for name in non_empty[:1] if is_kml else non_empty:
                if pyogrio.read_info(temporary_path.absolute(), name)["features"] < 1:
                    raise OSError(f"{path}: layer {name!r} is empty after writing; the disk may be full")
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise OSError(f"{path}: cannot be written ({error})") from None


def _read_dataset_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of the GeoPackage `path`; an empty dict if it is missing or has no vector layer."""
    pyogrio = require_module("pyogrio", "geo")
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return pyogrio.read_info(path.absolute(), 0)["dataset_metadata"] or {}
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError):
        return {}


def _adapt_layer_to_kml(layer: VectorLayer) -> VectorLayer:
    """Escape the text, and split the shapes at ±180°, where GDAL would wrap each vertex separately."""
    table = {name: list(map(_mark_cdata_ends, cells)) for name, cells in layer.table.items()}
    if layer.geometry_type == "Point":
        return layer._replace(table=table)
    shapes = [split_at_antimeridian(shape) for shape in layer.geometries]
    return layer._replace(table=table, geometries=shapes, geometry_type="Unknown")


def _mark_cdata_ends(cell: Cell) -> Cell:
    """libkml wraps text in a CDATA section, unless it opens one itself, and does not escape "]]>" in it."""
    is_wrapped = isinstance(cell, str) and "<![CDATA[" not in cell
    return str(cell).replace("]]>", _CDATA_END_MARKER) if is_wrapped else cell


def _build_box_layer(results: Sequence[SceneResult], ships: Table) -> VectorLayer:
    boxes = [ship.hull for result in results for ship in result.ships]
    indices = [index for index, box in enumerate(boxes) if box is not None]
    corners = np.array([boxes[index] for index in indices]).reshape(-1, 4, 2)
    table = {name: [ships[name][index] for index in indices] for name in _BOX_COLUMNS}
    return VectorLayer(table, COLUMNS, require_module("shapely", "geo").polygons(corners.round(7)), "Polygon")


def _build_searched_layer(results: Sequence[SceneResult]) -> VectorLayer:
    georeferenced = [result for result in results if result.searched_area]
    table: Table = {
        "file": [str(result.path) for result in georeferenced],
        "product": [result.product for result in georeferenced],
        "time": [format_iso_time(result.time) for result in georeferenced],
        "searched_km2": [result.searched_km2 for result in georeferenced],
    }
    geometries = [
        require_module("shapely.geometry", "geo").shape(result.searched_area) for result in georeferenced
    ]
    return VectorLayer(table, _AREA_COLUMNS, geometries, "MultiPolygon")


def _to_ogr_field(cells: list[Cell], cell_type: type) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a column in pyogrio's form: the values and the null mask."""
    if cell_type is str:
        texts = [_INVALID_XML_CHARACTERS.sub("?", cell) if isinstance(cell, str) else None for cell in cells]
        return np.array(texts, object), None
    is_null = np.array([cell is None for cell in cells], bool)
    return np.array([cell or 0 for cell in cells], cell_type), is_null
