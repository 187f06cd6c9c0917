"""Reading of vector files and point tables, as shapely geometry in longitude and latitude."""

import functools
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.zip_members import list_data_members, translate_archive_errors
from sarcfar.scene._georeferencing.geolocation import get_wgs84_transformer
from sarcfar.scene._regions.point_tables import read_points
from sarcfar.scene._regions.spherical_geometry import MAX_EDGE_DEGREES, project_to_lonlat, repair_shapes

if TYPE_CHECKING:
    from shapely import Geometry

_GEOJSON, _TABLES, _ARCHIVES = (".geojson", ".json"), (".csv", ".tsv", ".txt"), (".zip", ".kmz")
# GDAL selects its driver by a file's header, and some of its formats refer to other files or hosts.
_GDAL_FORMATS = {
    ".gpkg": rb"SQLite format 3\0",
    ".shp": rb"\0\0\x27\x0a",
    ".kml": rb"(?s)(?!.*<OGR)[^<]{0,99}(<[?!][^<]*)*<(\w+:)?kml\b",
    ".fgb": rb"fgb",
}
VECTOR_SUFFIXES = (*_GEOJSON, *_GDAL_FORMATS, *_ARCHIVES, *_TABLES)

_SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg")
_MAX_FILE_BYTES = 4 << 30
_MAX_EDGE_METRES = 1000.0
_TRUE, _FALSE = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no")
_KML_POINT = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?(,[-+]?[\d.]+([eE][-+]?\d+)?){1,2},?")


class Features(NamedTuple):
    """One shape or None for each feature, and the values of the column "fixed", which site files have."""

    shapes: np.ndarray
    crs: object = None
    fixed: Sequence[object] | np.ndarray | None = None

    def to_lonlat_shapes(self) -> np.ndarray:
        """Return the validated and repaired shapes in WGS 84, without those whose `fixed` is false."""
        shapely = require_module("shapely", "geo")
        if (missing := np.flatnonzero(shapely.is_missing(self.shapes))).size:
            raise ValueError(f"feature {missing[0] + 1} has no geometry that parses; repair or delete it")
        shapes = self.shapes
        if self.fixed is not None:
            shapes = shapes[np.array([_parse_fixed_flag(value) for value in self.fixed], bool)]
        shapes = shapely.force_2d(shapes[~shapely.is_empty(shapes)])
        if not shapes.size:
            return shapes
        if not np.isfinite(shapely.get_coordinates(shapes)).all():
            raise ValueError("some of its coordinates are not finite")
        if self.crs and self.crs != "EPSG:4326":
            transformer = get_wgs84_transformer(self.crs)
            is_in_degrees = transformer.source_crs and transformer.source_crs.is_geographic
            max_edge_length = MAX_EDGE_DEGREES if is_in_degrees else _MAX_EDGE_METRES
            if not abs(shapely.total_bounds(shapes)).max() < 1e5 * max_edge_length:
                raise ValueError("its coordinates are outside the domain of its CRS")
            shapes = project_to_lonlat(repair_shapes(shapes), transformer.transform, max_edge_length)
        if not (abs(shapely.total_bounds(shapes)) <= (360, 90.001, 360, 90.001)).all():
            raise ValueError("its coordinates are not longitude, latitude; swap them, or save with its CRS")
        return repair_shapes(shapes)


def list_vector_files(path: Path) -> list[Path]:
    """Return `path` and its sidecar files."""
    suffixes = {".shp": _SHAPEFILE_PARTS, ".gpkg": (".gpkg-wal",)}.get(path.suffix.lower(), ())
    sidecars = (path.with_suffix(name) for suffix in suffixes for name in (suffix, suffix.upper()))
    return [path, *filter(Path.exists, sidecars)]


def read_vectors(path: Path) -> np.ndarray:
    """Return the shapes of all layers of `path`. The result is cached until the file changes."""
    file_stats = [file.stat() for file in list_vector_files(path)]
    _check_size(file_stats[0].st_size)
    return _read_cached_vectors(
        path.absolute(), tuple((file_stat.st_mtime_ns, file_stat.st_size) for file_stat in file_stats)
    )


@functools.lru_cache(maxsize=16)
def _read_cached_vectors(path: Path, cache_key: object) -> np.ndarray:
    return np.concatenate([np.empty(0, object), *(layer.to_lonlat_shapes() for layer in _read_layers(path))])


def _read_layers(path: Path) -> Iterator[Features]:
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        points, fixed = read_points(path)
        yield Features(require_module("shapely", "geo").points(points), fixed=fixed)
    elif suffix in _GEOJSON:
        yield _read_geojson_layer(path)
    elif suffix in _ARCHIVES:
        yield from _read_zipped_layers(path)
    else:
        yield from _read_gdal_layers(path)


def _read_geojson_layer(path: Path) -> Features:
    """Parse the file directly, because GDAL silently drops the features and rings that it cannot read."""
    shapely = require_module("shapely", "geo")
    try:
        data = path.read_bytes()
        root = json.loads(data.decode(json.detect_encoding(data), "replace"), object_hook=_convert_geometry)
        root = root if isinstance(root, dict) else {"geometry": root}
        features = root.get("features", [root])
        shapes = [feature["geometry"] if isinstance(feature, dict) else feature for feature in features]
        fixed = [_get_property(feature, "fixed") for feature in features]
        crs = root.get("crs") and root["crs"]["properties"]["name"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = f"a member {error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot be read as geojson ({reason})") from None
    return Features(
        np.array([shape if isinstance(shape, shapely.Geometry) else None for shape in shapes], object),
        None if not crs or str(crs).endswith("CRS84") else str(crs),
        fixed if any(value is not None for value in fixed) else None,
    )


def _get_property(feature: object, name: str) -> object:
    return (feature.get("properties") or {}).get(name) if isinstance(feature, dict) else None


def _convert_geometry(member: dict[str, Any]) -> "Geometry | dict[str, Any] | None":
    """Convert a GeoJSON geometry to shapely, or to None if it is invalid. Return other objects unchanged.

    Converting during parsing avoids holding all coordinates of a large file as lists at once.
    """
    shapely, geometry_type = require_module("shapely", "geo"), member.get("type")
    try:
        if geometry_type == "GeometryCollection":
            parts = member["geometries"]
            return shapely.GeometryCollection(parts) if shapely.is_geometry(parts).all() else None
        if geometry_type is None or "coordinates" not in member:
            return member
        coordinates = list(member["coordinates"])
        for rings in {"Polygon": [coordinates], "MultiPolygon": coordinates}.get(geometry_type, ()):
            rings[1:] = [hole for hole in rings[1:] if len(hole) > 2]  # shorter rings have no area
        return shapely.geometry.shape({"type": geometry_type, "coordinates": coordinates})
    except (ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError):
        return None


def _read_zipped_layers(path: Path) -> Iterator[Features]:
    formats = (".kml",) if path.suffix.lower() == ".kmz" else (".geojson", *_GDAL_FORMATS)
    with tempfile.TemporaryDirectory() as directory:
        with translate_archive_errors(), zipfile.ZipFile(path) as archive:
            suffixes = (*formats, *_SHAPEFILE_PARTS)
            members = [m for m in list_data_members(archive) if m.filename.lower().endswith(suffixes)]
            _check_size(sum(member.file_size for member in members))
            files = [Path(archive.extract(member, directory)) for member in members]
        files = [file for file in files if file.suffix.lower() in formats]
        if not files:
            raise ValueError(f"contains no file that ends in {', '.join(formats)}")
        for file in files:
            yield from _read_layers(file)


def _read_gdal_layers(path: Path) -> Iterator[Features]:
    pyogrio, shapely = require_module("pyogrio", "geo"), require_module("shapely", "geo")
    _check_for_gdal(path)
    name = str(path.resolve())
    try:
        layers = [layer for layer, _ in pyogrio.list_layers(name)]
        for number, layer in enumerate(layers):
            if layer == "searched" and {"ships", "sites"}.intersection(layers):  # a sarcfar result
                continue
            meta, _, records, values = pyogrio.raw.read(
                name, layer=number, force_2d=True, datetime_as_string=True
            )
            fields = dict(zip(map(str.lower, meta["fields"]), values, strict=True))
            if records is not None:  # None for an attribute-only table
                yield Features(shapely.from_wkb(records, on_invalid="fix"), meta["crs"], fields.get("fixed"))
    except (
        pyogrio.errors.DataSourceError,
        pyogrio.errors.DataLayerError,
        shapely.errors.ShapelyError,
    ) as error:
        reason = (
            "pyogrio treats ! in a path as a zip separator; rename it"
            if "!" in name
            else str(error).split(";")[0]
        )
        raise ValueError(f"cannot be read as {path.suffix[1:]} ({reason})") from None


def _check_for_gdal(path: Path) -> None:
    """Reject content that does not match the suffix, and corruption that GDAL ignores."""
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        header = file.read(1 << 16)
    if not re.match(_GDAL_FORMATS[suffix], header):
        raise ValueError(f"cannot be read as {suffix[1:]} (its header does not match that format)")
    # A shapefile's header gives its length in 16-bit words.
    if suffix == ".shp" and 2 * int.from_bytes(header[24:28]) > path.stat().st_size:
        raise ValueError("is shorter than its header specifies; its download may be incomplete")
    if suffix == ".kml":
        text = path.read_text("utf-8", "replace")
        if re.search(r"<(\w+:)?NetworkLink\b", text):
            raise ValueError("has a NetworkLink to other files; save their shapes in this file")
        for coordinates in re.findall(r"coordinates>([^<]*)</(?:\w+:)?coordinates>", text):
            for point in re.sub(r"\s?,\s*", ",", coordinates).split():
                if not _KML_POINT.fullmatch(point):
                    raise ValueError(f"has the coordinates {point[:40]!r}, which are not lon,lat")


def _check_size(size: int) -> None:
    if size > _MAX_FILE_BYTES:
        raise ValueError(f"has {size:,} bytes, over the limit of {_MAX_FILE_BYTES:,}; clip it to the scenes")


def _parse_fixed_flag(fixed: object) -> bool:
    word = str(fixed).lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(f"has {word[:40]!r} in the column fixed, which must be true or false")
    return word in _TRUE
