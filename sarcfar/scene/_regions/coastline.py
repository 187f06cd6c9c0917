"""Offline land polygons: the OpenStreetMap coastline in `roaring-landmask`, minus GSHHG's large lakes.

Extraction takes seconds and a gigabyte of memory, so it runs once and fills a memory-mapped cache, from which
a scene reads only the polygons that it intersects.
"""

import contextlib
import functools
import importlib.metadata
import math
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.files import check_writable, create_atomic_path, get_cache_directory
from sarcfar.scene._regions.spherical_geometry import (
    Bounds,
    clip_to_bounds,
    clip_to_rectangle,
    explode_shapes,
    repair_shapes,
)

if TYPE_CHECKING:
    from shapely import Polygon

_CACHE_VERSION = 2  # increment when the cache format or the lakes change
_LAKES_PATH = Path(__file__).with_name("lakes") / "lakes.npz"
_MAX_VERTICES = 30_000
_OVERLAP_DEGREES = 1e-4
_CACHE_SCRIPT = f"""
import signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
from {__name__} import _make_cache
_make_cache()
"""
_lock = threading.Lock()
_cached_arrays: list[np.ndarray] = []


def load_land_near(bounds: Bounds) -> np.ndarray:
    """Return the land in a box that contains `bounds`, as shapely polygons in longitude and latitude."""
    west, south, east, north = bounds
    return _load_clipped_land((math.floor(west), math.floor(south), math.ceil(east), math.ceil(north)))


def estimate_lake_height(lons: np.ndarray, lats: np.ndarray, heights: np.ndarray) -> float | None:
    """Return the median of `heights` on lakes if more points are on lakes than at sea; otherwise None."""
    shapely = require_module("shapely", "geo")
    points = shapely.STRtree(shapely.points(lons, lats))
    on_lake = np.unique(points.query(_load_lakes(), "intersects")[1])
    if not on_lake.size:
        return None
    land = _query_land_polygons((lons.min(), lats.min(), lons.max(), lats.max()))
    sea_count = len(heights) - on_lake.size - np.unique(points.query(land, "intersects")[1]).size
    return float(np.median(heights[on_lake])) if on_lake.size > sea_count else None


@functools.lru_cache(maxsize=16)
def _load_clipped_land(bounds: Bounds) -> np.ndarray:
    """Cached for adjacent scenes, because clipping the land takes longer than searching a chip."""
    return clip_to_bounds(_query_land_polygons(bounds), bounds)


def _query_land_polygons(bounds: Bounds) -> np.ndarray:
    with _lock:
        if not _cached_arrays:
            _cached_arrays.extend(_load_land_arrays())
    data, (west, south, east, north, starts, stops) = _cached_arrays
    indices = np.flatnonzero((south <= bounds[3]) & (north >= bounds[1]))
    west, east = west[indices], east[indices]
    intersects = np.any(
        [
            (west + lon_offset <= bounds[2]) & (east + lon_offset >= bounds[0])
            for lon_offset in (-360, 0, 360)
        ],
        axis=0,
    )
    spans = np.column_stack([starts[indices[intersects]], stops[indices[intersects]]]).astype(int).tolist()
    records = [data[start:stop].tobytes() for start, stop in spans]
    return require_module("shapely", "geo").from_wkb(np.array(records, object))


def _load_land_arrays() -> list[np.ndarray]:
    if arrays := _read_cache():
        return arrays
    # Extraction holds the GIL for seconds, which blocks the SIGINT handler, so it runs in a subprocess.
    if Path(sys.executable).name.startswith("python") and _is_cache_writable():
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.run(
            [sys.executable, "-P", "-c", _CACHE_SCRIPT], env=environment, capture_output=True
        )
        if process.returncode < 0:
            raise InterruptedError("the coastline extraction was killed; it needs 1.2 GB of memory")
    return _read_cache() or _make_cache()


def _is_cache_writable() -> bool:
    try:
        check_writable(_get_cache_paths())
    except OSError:
        return False
    return True


def _get_cache_paths() -> list[Path]:
    require_module("roaring_landmask", "geo")
    stem = f"land-{_CACHE_VERSION}-{importlib.metadata.version('roaring-landmask')}"
    return [get_cache_directory() / f"{stem}-{part}.npy" for part in ("polygons", "index")]


def _read_cache() -> list[np.ndarray] | None:
    try:
        return [np.asarray(np.load(path, mmap_mode="r")) for path in _get_cache_paths()]
    except (OSError, ValueError, EOFError):  # missing or truncated
        return None


def _make_cache() -> list[np.ndarray]:
    shapely, polygons = require_module("shapely", "geo"), _extract_land_polygons()
    records = shapely.to_wkb(polygons)
    ends = np.cumsum([0, *map(len, records)])
    arrays = [
        np.frombuffer(b"".join(records), np.uint8),
        np.array([*shapely.bounds(polygons).T, ends[:-1], ends[1:]]),
    ]
    with contextlib.suppress(OSError):  # without a cache, each run repeats the extraction
        for path, array in zip(_get_cache_paths(), arrays, strict=True):
            with create_atomic_path(path) as temporary_path:
                np.save(temporary_path, array)
    return arrays


def _extract_land_polygons() -> np.ndarray:
    shapely, landmask = require_module("shapely", "geo"), require_module("roaring_landmask", "geo")
    land = shapely.get_parts(shapely.from_wkb(landmask.Shapes.wkb(landmask.LandmaskProvider.Osm)))
    is_large = shapely.get_num_coordinates(land) > _MAX_VERTICES
    land = np.concatenate(
        [land[~is_large], [piece for polygon in land[is_large] for piece in _split_polygon(polygon)]]
    )
    lakes, pieces = shapely.STRtree(land).query(_load_lakes(), "intersects")
    for piece in np.unique(pieces):
        land[piece] = repair_shapes(land[[piece]])[0] - shapely.union_all(
            _load_lakes()[lakes[pieces == piece]]
        )
    return explode_shapes(land)


def _split_polygon(polygon: "Polygon") -> Iterator["Polygon"]:
    """Split `polygon` into pieces that load quickly. They overlap, so no pixel falls between two."""
    if require_module("shapely", "geo").get_num_coordinates(polygon) <= _MAX_VERTICES:
        yield polygon
        return
    west, south, east, north = polygon.bounds
    if east - west > north - south:
        middle = (west + east) / 2
        halves = (-181, -91, middle + _OVERLAP_DEGREES, 91), (middle, -91, 181, 91)
    else:
        middle = (south + north) / 2
        halves = (-181, -91, 181, middle + _OVERLAP_DEGREES), (-181, middle, 181, 91)
    for half in halves:
        for part in explode_shapes(clip_to_rectangle(np.array([polygon]), half)):
            yield from _split_polygon(part)


@functools.cache
def _load_lakes() -> np.ndarray:
    shapely = require_module("shapely", "geo")
    with np.load(_LAKES_PATH) as stored:
        points, offsets = stored["points"].astype(float), (stored["rings"], stored["polygons"])
    return shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, offsets)
