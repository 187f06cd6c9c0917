"""The searched area of a scene, and distances to the shore."""

from typing import NamedTuple

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.tiles import Window
from sarcfar.scene._georeferencing.geolocation import Geolocator, create_tangent_plane, get_ellipsoid
from sarcfar.scene._regions.coastline import load_land_near
from sarcfar.scene._regions.rasterization import Region
from sarcfar.scene._regions.region_inputs import RegionSource, is_raster, read_shapes
from sarcfar.scene._regions.spherical_geometry import MAX_EDGE_DEGREES, clip_to_bounds
from sarcfar.scene._scene import Scene

_MAX_SHORE_METRES = 100_000.0


class SearchArea(NamedTuple):
    """The pixels to search: outside `land` or inside `water`, and inside `aoi`.

    A mask that is uniform over its window is returned as one bool.
    """

    land: Region | None
    water: Region | None
    aoi: Region | None
    around_aoi: Region | None

    def restrict_to_rows(self, top: int, bottom: int) -> "SearchArea":
        """Return an equivalent area for the rows [`top`, `bottom`), which is faster to rasterize."""
        return SearchArea._make(region and region.restrict_to_rows(top, bottom) for region in self)

    def compute_readable_mask(self, window: Window) -> np.ndarray | bool:
        """Return the mask of the pixels in `window` that the finder may read."""
        near_aoi_mask = self.around_aoi.rasterize_window(window) if self.around_aoi else True
        if near_aoi_mask is False or self.land is None:
            return near_aoi_mask
        land_mask = self.land.rasterize_window(window)
        if self.water and land_mask is not False:
            land_mask = _intersect_masks(land_mask, _invert_mask(self.water.rasterize_window(window)))
        return _intersect_masks(near_aoi_mask, _invert_mask(land_mask))

    def compute_searched_mask(self, readable_mask: np.ndarray | bool, window: Window) -> np.ndarray | bool:
        """Return the subset of `readable_mask` in which ships are reported."""
        return (
            _intersect_masks(readable_mask, self.aoi.rasterize_window(window))
            if self.aoi and readable_mask is not False
            else readable_mask
        )

    def may_intersect_window(self, window: Window) -> bool:
        """Return False if `window` certainly contains no pixel to search."""
        if self.around_aoi and self.around_aoi.get_uniform_coverage(window) is False:
            return False
        if self.water and self.water.get_uniform_coverage(window) is not False:
            return True
        return self.land is None or self.land.get_uniform_coverage(window) is not True

    def measure_shore_distance(
        self, land: RegionSource, scene: Scene, rows: np.ndarray, cols: np.ndarray
    ) -> np.ndarray:
        """Return the metres to the nearest shore of `land`, the land mask's source; NaN beyond 100 km."""
        if self.land is None or scene.pixel_size is None or not len(rows):
            return np.full(len(rows), np.nan)
        if is_raster(land):
            metres = _measure_edge_distance(self.land, scene.pixel_size, rows, cols)
        else:
            assert scene.geo
            metres = _measure_shape_distance(land, scene.geo, rows, cols)
        if self.water:  # the land polygons omit the rivers and basins inside them
            inland = Region(self.land.edges).contains_points(rows, cols)
            metres[inland] = _measure_edge_distance(self.water, scene.pixel_size, rows[inland], cols[inland])
        return np.where(metres <= _MAX_SHORE_METRES, metres, np.nan)


def _invert_mask(mask: np.ndarray | bool) -> np.ndarray | bool:
    return not mask if isinstance(mask, bool) else ~mask


def _intersect_masks(first: np.ndarray | bool, second: np.ndarray | bool) -> np.ndarray | bool:
    if isinstance(first, bool):
        return first and second
    if isinstance(second, bool):
        return second and first
    return first & second


def _measure_edge_distance(
    region: Region, pixel_size: tuple[float, float], rows: np.ndarray, cols: np.ndarray
) -> np.ndarray:
    points = np.column_stack([rows, cols]) * pixel_size
    lines = require_module("shapely", "geo").linestrings(region.edges.reshape(-1, 2, 2) * pixel_size)
    return np.linalg.norm(_find_nearest_points(lines, points) - points, axis=1)


def _measure_shape_distance(
    land: RegionSource, geo: Geolocator, rows: np.ndarray, cols: np.ndarray
) -> np.ndarray:
    """Return the distances in metres. Unlike the mask, this includes the land outside the image."""
    shapely, bounds = require_module("shapely", "geo"), geo.compute_bounds(_MAX_SHORE_METRES)
    shapes = clip_to_bounds(load_land_near(bounds) if land == "auto" else read_shapes(land), bounds)
    shores = shapely.get_rings(shapes)
    if not shores.size:
        return np.full(len(rows), np.nan)
    lonlats = geo.lonlat(rows, cols)
    plane = create_tangent_plane(*lonlats)
    shores = shapely.transform(shapely.segmentize(shores, MAX_EDGE_DEGREES), plane, interleaved=False)
    x, y = _find_nearest_points(shores, np.column_stack(plane(*lonlats))).T
    nearest = plane(x, y, inverse=True)
    return get_ellipsoid().inv(*lonlats, *nearest)[2]


def _find_nearest_points(lines: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the nearest point on `lines` to each (x, y) in `points`."""
    shapely = require_module("shapely", "geo")
    if not lines.size:
        return np.full(points.shape, np.nan)
    outline = shapely.multilinestrings(lines)
    shapely.prepare(outline)  # builds a spatial index of the edges
    return shapely.get_coordinates(shapely.shortest_line(outline, shapely.points(points)))[::2]
