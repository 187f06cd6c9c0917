"""Conversion between pixel and geographic coordinates. The centre of the first pixel is (0, 0)."""

from __future__ import annotations

import abc
import functools
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from sarcfar._base.extras import require_module
from sarcfar._base.gdal import translate_gdal_errors
from sarcfar._base.tiles import Pair
from sarcfar.scene._georeferencing.interpolation_grid import Grid

if TYPE_CHECKING:
    import pyproj
    from rasterio import CRS, Affine

Points = tuple[np.ndarray, np.ndarray]

_MAX_CONTROL_POINTS = 1000


@functools.cache
def get_ellipsoid() -> pyproj.Geod:
    """Return the WGS 84 ellipsoid, for bearings and distances."""
    return require_module("pyproj", "geo").Geod(ellps="WGS84")


class Geolocator(abc.ABC):
    """Maps an image of `shape` to WGS 84 longitude and latitude, and back."""

    shape: Pair

    @abc.abstractmethod
    def lonlat(self, rows: ArrayLike, cols: ArrayLike) -> Points:
        """Return the longitudes, in [-180, 180], and latitudes of pixel positions."""

    @abc.abstractmethod
    def rowcol(self, lons: ArrayLike, lats: ArrayLike) -> Points:
        """Return the pixel positions of geographic coordinates."""

    @abc.abstractmethod
    def to_raster_profile(self) -> dict[str, object]:
        """Return the `rasterio.open` arguments that write this georeferencing."""

    def measure_steps(
        self, rows: ArrayLike, cols: ArrayLike, row_step: ArrayLike, col_step: ArrayLike
    ) -> Points:
        """Return the true bearing in degrees and length in metres of steps centred on (`rows`, `cols`)."""
        row_step, col_step = np.divide(row_step, 2), np.divide(col_step, 2)
        start = self.lonlat(np.subtract(rows, row_step), np.subtract(cols, col_step))
        end = self.lonlat(np.add(rows, row_step), np.add(cols, col_step))
        bearing, _, metres = get_ellipsoid().inv(*start, *end)
        return bearing, metres

    def compute_pixel_size(self) -> tuple[float, float]:
        """Return the height and width of the central pixel, in metres."""
        rows, cols = (np.full(2, (side - 1) / 2) for side in self.shape)
        height, width = self.measure_steps(rows, cols, np.array([1, 0]), np.array([0, 1]))[1]
        if not (0 < height < math.inf and 0 < width < math.inf):
            raise ValueError(f"its pixel size is {height:g} x {width:g} m; correct its CRS or transform")
        return float(height), float(width)

    def compute_bounds(self, margin_m: float = 0.0) -> tuple[float, float, float, float]:
        """Return (west, south, east, north) of the image plus `margin_m`. Longitudes may exceed ±180°."""
        height, width = self.shape
        lons, lats = self.lonlat(*np.meshgrid(np.linspace(-0.5, height, 17), np.linspace(-0.5, width, 17)))
        is_finite = np.isfinite(lons) & np.isfinite(lats)
        lons, lats = wrap_longitudes(lons[is_finite], float(lons[8, 8])), lats[is_finite]
        margin = margin_m / 110e3 + 0.01 * np.ptp(lats)
        south, north = max(lats.min() - margin, -90.0), min(lats.max() + margin, 90.0)
        if np.ptp(lons) > 180 and min(abs(south), abs(north)) > 45:  # the image contains a pole
            return (-180.0, south, 180.0, 90.0) if north > 0 else (-180.0, -90.0, 180.0, north)
        margin = min(margin / max(math.cos(math.radians(max(-south, north))), 1e-3), (360 - np.ptp(lons)) / 2)
        return lons.min() - margin, south, lons.max() + margin, north


class AffineGeolocator(Geolocator):
    """A map-projected image: an affine transform in a CRS."""

    def __init__(self, shape: Pair, transform: Affine, crs: CRS | pyproj.CRS) -> None:
        self.shape, self._transform, self._crs = shape, transform, crs.to_wkt()
        self._to_wgs84 = get_wgs84_transformer(self._crs)
        self._matrix = np.array(tuple(transform)).reshape(3, 3)
        self._centre_lon = self._to_wgs84.transform(*_apply_affine(self._matrix, shape[1] / 2, shape[0] / 2))[
            0
        ]

    def lonlat(self, rows: ArrayLike, cols: ArrayLike) -> Points:
        lons, lats = self._to_wgs84.transform(
            *_apply_affine(self._matrix, np.add(cols, 0.5), np.add(rows, 0.5))
        )
        return wrap_longitudes(lons), np.asarray(lats)

    def rowcol(self, lons: ArrayLike, lats: ArrayLike) -> Points:
        x, y = self._to_wgs84.transform(wrap_longitudes(lons, self._centre_lon), lats, direction="INVERSE")
        cols, rows = _apply_affine(np.linalg.inv(self._matrix), x, y)
        return rows - 0.5, cols - 0.5

    def to_raster_profile(self) -> dict[str, object]:
        return {"crs": self._crs, "transform": self._transform}


class SplineGeolocator(Geolocator):
    """An image in radar geometry: a thin-plate spline through control points.

    The spline is fitted on a tangent plane centred on the points, so the antimeridian and the poles need no
    special case. `shift` moves the points towards column 0, in metres. `column_offsets` is added to a pixel's
    column to make the geometry smooth; the columns in `pixels` must already include it.
    """

    def __init__(
        self,
        shape: Pair,
        pixels: Points,
        lonlats: Points,
        shift: np.ndarray | float = 0.0,
        column_offsets: Grid | None = None,
    ) -> None:
        self.shape, self._column_offsets = shape, column_offsets
        if not (np.isfinite([*pixels, *lonlats]).all() and (np.abs(lonlats[1]) <= 90).all()):
            raise ValueError("its control points must be finite, with latitudes in [-90, 90]")
        self._plane = create_tangent_plane(*lonlats)
        grid, ground = np.column_stack(pixels), np.column_stack(self._plane(*lonlats))
        affine, _, rank, _ = np.linalg.lstsq(np.column_stack([grid, np.ones(len(grid))]), ground)
        if rank < 3 or not np.isfinite(ground).all():
            raise ValueError(f"has {len(grid)} control points, but needs three that are not collinear")
        ground = ground - np.reshape(shift, (-1, 1)) * affine[1] / np.hypot(*affine[1])
        kept_indices = np.unique(grid, axis=0, return_index=True)[1]
        kept_indices = kept_indices[subsample_control_points(*grid[kept_indices].T)]
        self._forward, self._backward = (
            _Spline(grid[kept_indices], ground[kept_indices]),
            _Spline(ground[kept_indices], grid[kept_indices]),
        )

    def lonlat(self, rows: ArrayLike, cols: ArrayLike) -> Points:
        rows, cols = np.asarray(rows, float), np.asarray(cols, float)
        cols = cols + self._column_offsets(rows, cols) if self._column_offsets else cols
        lons, lats = self._plane(*self._forward(rows, cols), inverse=True)
        return np.asarray(lons), np.asarray(lats)

    def rowcol(self, lons: ArrayLike, lats: ArrayLike) -> Points:
        rows, corrected_cols = self._backward(*self._plane(lons, lats))
        cols = corrected_cols
        if self._column_offsets:
            for _ in range(3):  # fixed-point iteration; the offsets vary slowly, so it converges fast
                cols = corrected_cols - self._column_offsets(rows, cols)
        return rows, cols

    def to_raster_profile(self) -> dict[str, object]:
        rows, cols = (
            axis.ravel() for axis in np.meshgrid(*(np.linspace(0, side, 21) for side in self.shape))
        )
        lons, lats = self.lonlat(rows - 0.5, cols - 0.5)
        gcp_type = require_module("rasterio.control", "geo").GroundControlPoint
        gcp_rows = np.column_stack([rows, cols, wrap_longitudes(lons, lons[0]), lats]).tolist()
        return {"crs": "EPSG:4326", "gcps": [gcp_type(*gcp_row, z=0.0) for gcp_row in gcp_rows]}


def subsample_control_points(rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """Return the indices of at most `_MAX_CONTROL_POINTS` points. A spline's cost is cubic in their number.

    Above the limit, the points nearest to the knots of a regular lattice over their extent are selected.
    """
    if rows.size <= _MAX_CONTROL_POINTS:
        return np.arange(rows.size)
    side = math.isqrt(_MAX_CONTROL_POINTS)
    knot_row, knot_col = ((axis - axis.min()) / (np.ptp(axis) or 1) * (side - 1) for axis in (rows, cols))
    knot = (knot_row.round() * side + knot_col.round()).astype(int)
    distance = np.hypot(knot_row - knot_row.round(), knot_col - knot_col.round())
    nearest = np.full(side * side, np.inf)
    np.minimum.at(nearest, knot, distance)
    selected = np.flatnonzero(distance == nearest[knot])
    return selected[np.unique(knot[selected], return_index=True)[1]]


def compute_height_shift(
    heights: np.ndarray, incidence_deg: np.ndarray, slant_range: np.ndarray | float
) -> np.ndarray:
    """Return the ground shift towards the radar, in metres, from `heights` to sea level at equal range."""
    incidence = np.radians(incidence_deg)
    shift = heights / np.tan(incidence)
    return shift + (shift**2 + heights**2) / (2 * slant_range * np.sin(incidence))


def estimate_shift_per_height(pixels: Points, lonlats: Points, heights: np.ndarray) -> np.ndarray | None:
    """Estimate each control point's ground-range shift per metre of height, at a fixed pixel.

    This is for control points without imaging geometry: it regresses their residual from a smooth grid on
    `heights`. Returns None if `heights` vary too little for the regression.
    """
    rows, cols = ((axis - axis.mean()) / np.ptp(axis) for axis in pixels)
    lines = np.unique(rows)
    if 8 * lines.size <= rows.size:  # a regular grid: fit an offset and a scale for each line
        smooth_terms = [(rows == line) * cols**power for line in lines for power in (0, 1)]
        smooth_terms += [cols**power for power in (2, 3, 4)]
    else:
        smooth_terms = [rows**i * cols**j for i in range(4) for j in range(4)]
    basis = np.column_stack(smooth_terms)
    if rows.size < 2 * basis.shape[1] or np.std(heights - basis @ np.linalg.lstsq(basis, heights)[0]) < 5:
        return None
    ground = np.column_stack(create_tangent_plane(*lonlats)(*lonlats))
    direction = np.linalg.lstsq(np.column_stack([cols, rows, np.ones(rows.size)]), ground)[0][0]
    ground_range = ground @ direction / np.hypot(*direction)
    quadratic = np.column_stack([cols**power for power in range(3)])
    fit = np.linalg.lstsq(np.column_stack([heights[:, None] * quadratic, basis]), ground_range)[0]
    return quadratic @ fit[:3]


def create_tangent_plane(lons: np.ndarray, lats: np.ndarray) -> pyproj.Proj:
    """Return a conformal projection, in metres, centred on the points."""
    x, y = np.radians(lons), np.radians(lats)
    east, north, up = (np.cos(y) * np.cos(x)).mean(), (np.cos(y) * np.sin(x)).mean(), np.sin(y).mean()
    lon, lat = math.degrees(math.atan2(north, east)), math.degrees(math.atan2(up, math.hypot(east, north)))
    return require_module("pyproj", "geo").Proj(proj="stere", lon_0=lon, lat_0=lat, ellps="WGS84")


@functools.lru_cache(maxsize=16)
def get_wgs84_transformer(crs: str) -> pyproj.Transformer:
    """Return a transformer from (x, y) in `crs` to (longitude, latitude). Longitudes may exceed ±180°."""
    pyproj = require_module("pyproj", "geo")
    try:
        return pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True, force_over=True)
    except pyproj.exceptions.ProjError:
        raise ValueError("its CRS cannot be converted to longitude and latitude") from None


def wrap_longitudes(lons: ArrayLike, centre: float = 0.0) -> np.ndarray:
    """Return `lons` wrapped to within 180° of `centre`."""
    with np.errstate(invalid="ignore"):
        return np.asarray(lons) - 360 * np.round((np.asarray(lons) - centre) / 360)


def _apply_affine(matrix: np.ndarray, x: ArrayLike, y: ArrayLike) -> Points:
    (a, b, c), (d, e, f), _ = matrix
    return a * np.asarray(x) + b * np.asarray(y) + c, d * np.asarray(x) + e * np.asarray(y) + f


class _Spline:
    """A 2-D thin-plate spline. It uses GDAL's implementation, because SciPy's is slow to import."""

    def __init__(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._sources, self._targets = sources, targets
        rasterio, gcp_type = (
            require_module("rasterio", "geo"),
            require_module("rasterio.control", "geo").GroundControlPoint,
        )
        # The transformer's `rowcol` evaluates the spline; its `xy` inverts it iteratively, which is slow.
        points = [gcp_type(*numbers) for numbers in np.column_stack([targets, sources]).tolist()]
        try:
            with translate_gdal_errors(), rasterio.Env():  # without an Env, GDAL prints its errors to stderr
                self._transformer = rasterio.transform.GCPTransformer(points, tps=True)
            is_solved = bool(np.isfinite(self(*sources[0])).all())
        except ValueError:
            is_solved = False
        if not is_solved:
            raise ValueError("its control points contradict each other: no spline fits them")

    def __reduce__(self) -> tuple[type[_Spline], Points]:
        return _Spline, (self._sources, self._targets)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Points:
        first, second = self._transformer.rowcol(np.ravel(x), np.ravel(y), op=np.positive)  # does not round
        return first.reshape(np.shape(x)), second.reshape(np.shape(x))
