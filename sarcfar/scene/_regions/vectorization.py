"""Vectorization of masks: a user's raster, or the searched area."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from sarcfar import pictures
from sarcfar._base import tiles
from sarcfar._base.extras import require_module
from sarcfar._base.gdal import open_raster
from sarcfar._base.tiles import Pair, Window
from sarcfar.scene._georeferencing.geolocation import Geolocator
from sarcfar.scene._georeferencing.raster_georeferencing import read_georeference
from sarcfar.scene._regions.rasterization import Region
from sarcfar.scene._regions.spherical_geometry import Bounds, project_to_lonlat
from sarcfar.scene._scene import Scene

_ReadMask = Callable[[Window], np.ndarray]

_BLOCK_SHAPE = (1024, 1024)
_MAX_EDGE_PIXELS = 16


def check_raster(path: Path) -> None:
    """Raise if the header of `path` is not that of a raster."""
    if _is_tiff(path):
        with open_raster(str(path.resolve()), ["GTiff"]):
            pass
    else:
        pictures.read_image_shape(path)


def vectorize_raster(path: Path, scene: Scene, bounds: Bounds | None) -> tuple[np.ndarray, bool]:
    """Return polygons of a raster's nonzero, opaque pixels, and whether they are in longitude and latitude.

    They are if the raster is georeferenced and `bounds` is given. Otherwise the raster must have the shape of
    `scene`, and x and y are columns and rows.
    """
    if not _is_tiff(path):
        image, opaque = pictures.decode_image(path)
        # JPEG compression leaves small nonzero values in a mask's background.
        mask = image > (image.max() / 2 if path.suffix.lower() != ".png" else 0)
        if opaque is not None:
            mask &= opaque
        return _vectorize_on_scene_grid(
            lambda window: mask[window.slices], (mask.shape[0], mask.shape[1]), scene
        ), False
    with open_raster(str(path.resolve()), ["GTiff"]) as dataset:
        bands = [k for k, colour in enumerate(dataset.colorinterp, 1) if colour.name != "alpha"]

        def read_mask(window: Window) -> np.ndarray:
            values = dataset.read(bands, window=(window[:2], window[2:]), masked=True).filled(0)
            return ((values != 0) & ~np.isnan(values)).any(axis=0)

        geo = read_georeference(dataset).geo
        if geo is None or bounds is None:
            return _vectorize_on_scene_grid(read_mask, dataset.shape, scene), False
        blocks = [
            polygons
            for area in _find_covering_windows(geo, bounds)
            for polygons in _vectorize_blocks(read_mask, area)
        ]
        return project_pixel_shapes(
            np.concatenate([np.empty(0, object), *blocks]), geo, _MAX_EDGE_PIXELS
        ), True


def vectorize_mask(mask: np.ndarray) -> np.ndarray:
    """Return the polygons of the True pixels of `mask`, with the origin at its top left corner."""
    shapely = require_module("shapely", "geo")
    if mask.all():
        return np.array([shapely.box(0, 0, mask.shape[1], mask.shape[0])])
    features = (
        require_module("rasterio.features", "geo").shapes(mask.astype(np.uint8), mask) if mask.any() else ()
    )
    return np.array([shapely.geometry.shape(outline) for outline, _ in features], object)


def project_pixel_shapes(shapes: np.ndarray, geo: Geolocator, max_edge_length: float) -> np.ndarray:
    """Convert `shapes` from (column, row) coordinates to longitude and latitude."""
    return project_to_lonlat(shapes, lambda cols, rows: geo.lonlat(rows, cols), max_edge_length)


def _is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def _find_covering_windows(geo: Geolocator, bounds: Bounds) -> list[Window]:
    """Return the windows that cover `bounds`: one on each side of ±180°, the edge of a global raster."""
    west, south, east, north = bounds
    edges = [west, *(lon for lon in (-180.0, 180.0) if west < lon < east), east]
    windows = []
    for lon_min, lon_max in itertools.pairwise(edges):
        lonlats = np.meshgrid(np.linspace(lon_min + 1e-9, lon_max - 1e-9, 33), np.linspace(south, north, 33))
        points = np.nan_to_num(np.column_stack([axis.ravel() for axis in geo.rowcol(*lonlats)]))
        windows.append(Region(np.hstack([points, points]), (2.0, 2.0)).compute_extent(geo.shape))
    return windows


def _vectorize_on_scene_grid(read_mask: _ReadMask, shape: Pair, scene: Scene) -> np.ndarray:
    if shape != scene.shape:
        raise ValueError(
            f"has shape {shape}, but the scene has {scene.shape}; without georeferencing they must match"
        )
    return np.concatenate(list(_vectorize_blocks(read_mask, Window.from_shape(shape))))


def _vectorize_blocks(read_mask: _ReadMask, area: Window) -> Iterator[np.ndarray]:
    """Yield the polygons of each block of `area`, with x and y as array indices."""
    for window, _ in tiles.subdivide_tile(tiles.Tile(area, area), _BLOCK_SHAPE, (0, 0)):
        corner = np.array([window.left, window.top]) - 0.5
        yield require_module("shapely", "geo").transform(vectorize_mask(read_mask(window)), corner.__add__)
