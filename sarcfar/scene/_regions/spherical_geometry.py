"""Shapely geometry in longitude and latitude, including across the antimeridian and around the poles."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from sarcfar._base.extras import require_module

if TYPE_CHECKING:
    from shapely import Geometry

Bounds = tuple[float, float, float, float]
"""West, south, east and north."""
Transform = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

MAX_EDGE_DEGREES = 0.01
"""An edge of this length is straight in any projection, to well under a metre."""

_POLAR_LATITUDE = 89.0
_MAX_LON_STEP = 0.25  # degrees of longitude that an edge near a pole may span
_MAX_SUBDIVISIONS = 16


def project_to_lonlat(shapes: np.ndarray, to_lonlat: Transform, max_edge_length: float) -> np.ndarray:
    """Project planar `shapes` to longitude and latitude, after splitting edges to `max_edge_length`."""
    shapely = require_module("shapely", "geo")
    shapes = shapely.segmentize(explode_shapes(shapes), max_edge_length)
    projected = shapely.transform(shapes, to_lonlat, interleaved=False)
    if not np.isfinite(shapely.get_coordinates(projected)).all():
        raise ValueError("its coordinates are outside the domain of its CRS")
    west, south, east, north = shapely.bounds(projected).T
    may_wrap = (east - west > 180) | (np.maximum(north, -south) > _POLAR_LATITUDE)
    for k in np.flatnonzero(may_wrap & (shapely.get_dimensions(shapes) > 0)):
        projected[k] = _project_wrapping_shape(shapes[k], to_lonlat)
    return projected


def split_at_antimeridian(shape: "Geometry") -> "Geometry":
    """Split a valid `shape` whose longitudes exceed ±180° into parts within [-180°, 180°]."""
    shapely = require_module("shapely", "geo")
    west, _, east, _ = shape.bounds
    if shape.is_empty or (west >= -180 and east <= 180):
        return shape
    parts: list[Geometry] = []
    for turn in range(math.floor((west + 180) / 360), math.ceil((east + 180) / 360)):
        shifted = shapely.affinity.translate(shape, -360 * turn)
        parts.extend(explode_shapes(np.array([shifted & shapely.box(-180, -91, 180, 91)])))
    dimension = shapely.get_dimensions(shape)
    return shapely.union_all([part for part in parts if shapely.get_dimensions(part) == dimension])


def clip_to_bounds(shapes: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Return the parts of `shapes` inside `bounds`. The longitudes of either may exceed ±180°."""
    west, south, east, north = bounds
    shapes = explode_shapes(shapes)
    left, bottom, right, top = require_module("shapely", "geo").bounds(shapes).T
    parts = []
    for shift in (-360, 0, 360):
        intersects = (left + shift <= east) & (right + shift >= west) & (bottom <= north) & (top >= south)
        is_inside = (left + shift >= west) & (right + shift <= east) & (bottom >= south) & (top <= north)
        parts += [
            shapes[is_inside],
            clip_to_rectangle(shapes[intersects & ~is_inside], (west - shift, south, east - shift, north)),
        ]
    return explode_shapes(np.concatenate(parts))


def clip_to_rectangle(shapes: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Clip each shape to `bounds`, treated as a planar rectangle."""
    shapely = require_module("shapely", "geo")
    try:
        return shapely.clip_by_rect(shapes, *bounds)
    except shapely.errors.GEOSException:
        # clip_by_rect fails on slivers and on self-intersecting rings.
        return shapely.intersection(shapely.make_valid(shapes), shapely.box(*bounds))


def explode_shapes(shapes: np.ndarray) -> np.ndarray:
    """Return the non-empty polygons, lines and points of `shapes`, with collections flattened."""
    shapely = require_module("shapely", "geo")
    while (has_parts := shapely.get_type_id(shapes) >= shapely.GeometryType.MULTIPOINT).any():
        shapes = np.concatenate([shapes[~has_parts], shapely.get_parts(shapes[has_parts])])
    return shapes[~shapely.is_empty(shapes)]


def repair_shapes(shapes: np.ndarray) -> np.ndarray:
    """Make `shapes` valid. Clipping silently gives wrong areas for self-intersections and empty holes."""
    shapely = require_module("shapely", "geo")
    shapes, invalid = shapes.copy(), ~shapely.is_valid(shapes)
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure")
    return shapes


def _project_wrapping_shape(shape: "Geometry", to_lonlat: Transform) -> "Geometry":
    """Project a line or polygon whose longitude may jump by 360°, or that may encircle a pole."""
    shapely = require_module("shapely", "geo")
    if shapely.get_dimensions(shape) == 1:
        return split_at_antimeridian(shapely.LineString(_project_line(shape, to_lonlat)))
    areas = []
    for ring in shapely.get_rings(shape):
        points = _project_line(ring, to_lonlat)
        first_lon, last_lon = points[0, 0], points[-1, 0]
        if abs(last_lon - first_lon) > 180:  # the ring encircles a pole: close it through the pole
            pole = math.copysign(90, points[:, 1].mean())
            points = np.vstack([points, [last_lon, pole], [first_lon, pole]])
        area = shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)
        areas.append(split_at_antimeridian(area))
    outline, *holes = areas
    return outline - shapely.union_all(holes) if holes else outline


def _project_line(line: "Geometry", to_lonlat: Transform) -> np.ndarray:
    """Return the unwrapped (lon, lat) of a planar `line`, subdivided where the meridians converge."""
    points = np.array(line.coords)
    for _ in range(_MAX_SUBDIVISIONS):
        lons, lats = to_lonlat(*points.T)
        turns = np.round(np.diff(lons, prepend=lons[0]) / 360).cumsum()
        lons = lons - 360 * turns
        long_edges = np.flatnonzero(abs(np.diff(lons)) > _MAX_LON_STEP)
        if not long_edges.size:
            break
        points = np.insert(points, long_edges + 1, (points[long_edges] + points[long_edges + 1]) / 2, axis=0)
    return np.column_stack([lons, lats])
