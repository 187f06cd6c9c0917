"""Conversion of the coastline, a user's file, in-memory shapes or a box to a scene's `Region`."""

import hashlib
import numbers
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sarcfar import pictures
from sarcfar._base.arrays import is_instance
from sarcfar._base.errors import SettingError, format_count, prefix_errors
from sarcfar._base.extras import require_module
from sarcfar.scene._georeferencing.geolocation import Geolocator
from sarcfar.scene._regions.coastline import load_land_near
from sarcfar.scene._regions.rasterization import Region
from sarcfar.scene._regions.spherical_geometry import (
    MAX_EDGE_DEGREES,
    Bounds,
    Transform,
    clip_to_bounds,
    explode_shapes,
)
from sarcfar.scene._regions.vector_files import VECTOR_SUFFIXES, Features, list_vector_files, read_vectors
from sarcfar.scene._regions.vectorization import check_raster, vectorize_raster
from sarcfar.scene._scene import Scene

_BOX = re.compile(r"\s*[-+.\de]+(\s*,\s*[-+.\de]+){3}\s*")
_MARGIN_METRES = 2000.0


@dataclass(frozen=True)
class Shapes:
    """A region that was given in memory, in longitude and latitude."""

    geometry: np.ndarray = field(compare=False, repr=False)
    digest: str

    def __str__(self) -> str:
        return f"{format_count(len(self.geometry), 'shape')} ({self.digest})"


RegionSource = str | Shapes
"""A file, a box as "west,south,east,north", or shapes."""


def normalize_region(value: object, setting: str) -> RegionSource:
    """Normalize `value`: a path, a box as text or four numbers, or shapely or GeoPandas geometry."""
    if isinstance(value, Shapes):
        return value
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if _is_box(value):
        return ",".join(map(str, np.asarray(value, float).tolist()))
    shapely = require_module("shapely", "geo")
    if is_instance(value, "geopandas", "GeoDataFrame"):
        layer = Features(value.geometry.to_numpy(), value.crs, value.get("fixed"))  # type: ignore[attr-defined]
    else:
        layer = Features(np.array(value, object).ravel(), getattr(value, "crs", None))
    if not shapely.is_valid_input(layer.shapes).all():
        raise SettingError(f"`{setting}` must be a file, a box or shapes, got {type(value).__name__}")
    with prefix_errors(f"`{setting}`"):
        geometry = layer.to_lonlat_shapes()
    return Shapes(geometry, hashlib.blake2b(b"".join(shapely.to_wkb(geometry)), digest_size=8).hexdigest())


def normalize_regions(value: object, setting: str) -> tuple[RegionSource, ...]:
    """Normalize one region or a list of regions."""
    if value is None:
        return ()
    if not isinstance(value, list | tuple) or _is_box(value):
        return (normalize_region(value, setting),)
    if value and all(is_instance(item, "shapely", "Geometry") for item in value):
        return (normalize_region(value, setting),)
    return tuple(normalize_region(item, setting) for item in value)


def list_region_files(source: RegionSource) -> list[Path]:
    """Return the files that a region is read from."""
    return [] if isinstance(source, Shapes) or _BOX.fullmatch(source) else list_vector_files(Path(source))


def is_raster(source: RegionSource) -> bool:
    return isinstance(source, str) and Path(source).suffix.lower() in pictures.SUFFIXES


def check_region(source: RegionSource, setting: str) -> None:
    """Validate `source` as the region for `setting`, before any scene is read."""
    if list_region_files(source):
        path = Path(str(source))
        if not path.is_file():
            raise SettingError(f"`{setting}` {source}: no such file")
        if path.suffix.lower() not in (*VECTOR_SUFFIXES, *pictures.SUFFIXES):
            raise SettingError(
                f"`{setting}` {source}: must be a raster or one of {', '.join(VECTOR_SUFFIXES)}"
            )
    with prefix_errors(str(source)):
        if is_raster(source):
            check_raster(Path(str(source)))
            return
        shapes = read_shapes(source)
        if setting != "exclude" and not (require_module("shapely", "geo").get_dimensions(shapes) == 2).any():
            raise ValueError("contains no polygon")
    if not shapes.size:
        warnings.warn(f"{source}: contains no shape or fixed site, so it excludes nothing", stacklevel=2)


def read_shapes(source: RegionSource) -> np.ndarray:
    """Return the geometry of a non-raster `source`, in longitude and latitude."""
    if isinstance(source, Shapes):
        return source.geometry
    return _parse_box(source) if _BOX.fullmatch(source) else read_vectors(Path(source))


def build_coastline_region(scene: Scene, buffer: float) -> Region:
    """Return the land in and around a georeferenced `scene`, buffered by `buffer` metres."""
    assert scene.geo
    bounds = scene.geo.compute_bounds(buffer + _MARGIN_METRES)
    return buffer_region(Region(_project_to_edges(load_land_near(bounds), scene.geo, bounds)), scene, buffer)


def read_region(sources: Sequence[RegionSource], scene: Scene, buffer: float) -> Region:
    """Return the union of `sources`, buffered by `buffer` metres."""
    return buffer_region(
        Region(np.vstack([_read_edges(source, scene, buffer) for source in sources])), scene, buffer
    )


def buffer_region(region: Region, scene: Scene, metres: float) -> Region:
    """Return `region` with a buffer of `metres`, or with none if the pixel size is unknown."""
    size = scene.pixel_size
    return region._replace(buffer=(metres / size[0], metres / size[1]) if size else (0.0, 0.0))


def _read_edges(source: RegionSource, scene: Scene, buffer: float) -> np.ndarray:
    bounds = scene.geo.compute_bounds(buffer + _MARGIN_METRES) if scene.geo else None
    with prefix_errors(str(source)):
        if is_raster(source):
            shapes, is_in_degrees = vectorize_raster(Path(str(source)), scene, bounds)
            if not is_in_degrees:
                return _extract_edges(shapes, lambda cols, rows: (rows, cols))
        else:
            shapes = read_shapes(source)
        if scene.geo is None or bounds is None:
            raise ValueError("a scene without georeferencing needs a raster of the scene's size")
        return _project_to_edges(shapes, scene.geo, bounds)


def _is_box(value: object) -> bool:
    has_four_items = isinstance(value, list | tuple | np.ndarray) and len(value) == 4
    return has_four_items and all(isinstance(item, numbers.Real) for item in value)  # type: ignore[attr-defined]


def _parse_box(text: str) -> np.ndarray:
    try:
        west, south, east, north = map(float, text.split(","))
    except ValueError:
        west = south = east = north = 0
    if not (-90 <= south < north <= 90 and west != east and max(abs(west), abs(east)) <= 360):
        raise ValueError(f"{text}: a box must be west,south,east,north in degrees")
    return np.array(
        [require_module("shapely", "geo").box(west, south, east if east > west else east + 360, north)]
    )


def _project_to_edges(shapes: np.ndarray, geo: Geolocator, bounds: Bounds) -> np.ndarray:
    """Return the edges, in pixels, of the parts of `shapes` inside `bounds`."""
    return _extract_edges(
        require_module("shapely", "geo").segmentize(clip_to_bounds(shapes, bounds), MAX_EDGE_DEGREES),
        geo.rowcol,
    )


def _extract_edges(shapes: np.ndarray, to_pixels: Transform) -> np.ndarray:
    """Return the `Region` edges of polygons, lines and points. `to_pixels` maps (x, y) to (rows, cols)."""
    shapely = require_module("shapely", "geo")
    shapes = explode_shapes(shapes)
    dimensions = shapely.get_dimensions(shapes)
    rings = shapely.get_rings(shapely.orient_polygons(shapes[dimensions == 2]))
    lines, point_shapes = shapes[dimensions == 1], shapes[dimensions == 0]
    outlines = np.concatenate([rings, lines, shapely.reverse(lines), point_shapes])
    points, shape_indices = shapely.get_coordinates(outlines, return_index=True)
    if not len(points):
        return np.empty((0, 4))
    pixels = np.column_stack(to_pixels(*points.T))
    if not np.isfinite(pixels).all():
        raise ValueError("is outside the domain of the scene's CRS")
    pixels = pixels.clip(-1e9, 1e9).round(5)  # so that the two sides of a cut along 180° meet exactly
    edges = np.hstack([pixels[:-1], pixels[1:]])[shape_indices[:-1] == shape_indices[1:]]
    return np.vstack([edges, np.tile(pixels[len(pixels) - point_shapes.size :], 2)])
