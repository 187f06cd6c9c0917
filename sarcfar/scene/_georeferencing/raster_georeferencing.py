"""Reading a raster's georeferencing: an affine transform, control points or RPCs."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.tiles import Pair
from sarcfar.scene._georeferencing.geoid import compute_sea_level
from sarcfar.scene._georeferencing.geolocation import (
    AffineGeolocator,
    Geolocator,
    Points,
    SplineGeolocator,
    estimate_shift_per_height,
    get_wgs84_transformer,
    subsample_control_points,
)

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

Terrain = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Longitudes, latitudes and heights above the ellipsoid."""

_WGS84 = "EPSG:4326"
_MAX_RPC_RESIDUAL_PIXELS = 3.0
# For each Sentinel-1 mode: the incidence at the first column, and its gradient in degrees per km.
_NOMINAL_INCIDENCE = {"IW": (30.6, 0.061), "EW": (19.0, 0.068)}
_SICD_ROOT = re.compile(r"<SICD[\s>].*</SICD>", re.DOTALL)


class Georeference(NamedTuple):
    """A raster's geolocator, with notes for the user."""

    geo: Geolocator | None = None
    notes: tuple[str, ...] = ()
    terrain: Terrain | None = None


def read_georeference(
    dataset: DatasetReader, sea_height: float | None = None, sentinel1_mode: str | None = None
) -> Georeference:
    """Georeference `dataset` by its transform, its control points or its RPCs."""
    crs, transform = dataset.crs, dataset.transform
    if not crs and any(unit == "degrees_north" for unit in dataset.tags().values()):
        crs = require_module("rasterio", "geo").CRS.from_string(_WGS84)  # NetCDF needs no CRS for degrees
    if crs and (crs.is_projected or crs.is_geographic) and not transform.is_identity:
        if transform.is_degenerate:
            raise ValueError(f"its transform {tuple(transform)[:6]} is degenerate")
        return Georeference(AffineGeolocator(dataset.shape, transform, crs))
    if sicd_xml := read_sicd_xml(dataset):
        return _georeference_by_sicd_model(dataset.shape, sicd_xml, sea_height)
    points, crs = dataset.gcps
    if _has_consistent_rpcs(dataset):
        return _georeference_by_rpcs(dataset, sea_height)
    if points and crs:
        rows, cols, x, y, heights = np.array([(p.row, p.col, p.x, p.y, p.z or 0) for p in points]).T
        # Sentinel-1 stores pixel indices where GDAL expects offsets from the image's corner.
        centre_offset = 0.0 if sentinel1_mode and not np.any([rows % 1, cols % 1]) else 0.5
        pixels, lonlats = (
            (rows - centre_offset, cols - centre_offset),
            get_wgs84_transformer(crs.to_wkt()).transform(x, y),
        )
        return _project_to_sea_level(dataset.shape, pixels, lonlats, heights, sea_height, sentinel1_mode)
    if points or not transform.is_identity:
        return Georeference(
            notes=("it has no CRS with a transform or control points, so ships get no position",)
        )
    return Georeference()


def sample_lattice(shape: Pair, side: int = 21) -> Points:
    """Return the rows and columns of an evenly spaced lattice of pixels that includes the corners."""
    rows, cols = np.meshgrid(*(np.unique(np.linspace(0, length - 1, side).astype(int)) for length in shape))
    return rows.ravel(), cols.ravel()


def _project_to_sea_level(
    shape: Pair,
    pixels: Points,
    lonlats: Points,
    heights: np.ndarray,
    sea_height: float | None,
    sentinel1_mode: str | None,
) -> Georeference:
    """Shift control points from the terrain to sea level, if the shift can be estimated."""
    kept_indices = subsample_control_points(*pixels)
    (rows, cols), (lons, lats) = ([axis[kept_indices] for axis in pair] for pair in (pixels, lonlats))
    pixels, lonlats, heights = (rows, cols), (lons, lats), np.nan_to_num(heights[kept_indices])
    uncorrected = SplineGeolocator(shape, pixels, lonlats)
    shift_per_metre = estimate_shift_per_height(pixels, lonlats, heights)
    if shift_per_metre is None and sentinel1_mode in _NOMINAL_INCIDENCE:
        near_incidence, gradient = _NOMINAL_INCIDENCE[sentinel1_mode]
        shift_per_metre = 1 / np.tan(
            np.radians(near_incidence + gradient * cols * uncorrected.compute_pixel_size()[1] / 1000)
        )
    if shift_per_metre is None:
        note = f"its control points are up to {heights.max():.0f} m high, and positions may be off by as much"
        return Georeference(uncorrected, (note,) if heights.max() > 100 else ())
    shift = shift_per_metre * (heights - compute_sea_level(lons, lats, sea_height))
    return Georeference(SplineGeolocator(shape, pixels, lonlats, shift), terrain=(lons, lats, heights))


def _has_consistent_rpcs(dataset: DatasetReader) -> bool:
    """Return whether there are RPCs that agree with the control points, if any.

    RPCs model the effect of height, which control points do not. A tool that crops an image may update only
    its control points, however.
    """
    points, crs = dataset.gcps
    if not (points and crs):
        return bool(dataset.rpcs)
    try:
        rpcs = dataset.rpcs
    except (ValueError, LookupError):
        return False
    if not rpcs:
        return False
    rows, cols, x, y, heights = np.array([(p.row, p.col, p.x, p.y, p.z or 0) for p in points]).T
    lons, lats = get_wgs84_transformer(crs.to_wkt()).transform(x, y)
    if not heights.any():  # the points state no height
        heights += rpcs.height_off
    with require_module("rasterio.transform", "geo").RPCTransformer(rpcs) as model:
        model_rows, model_cols = model.rowcol(lons, lats, zs=heights, op=np.positive)
    return bool(np.median(np.hypot(model_rows - rows, model_cols - cols)) < _MAX_RPC_RESIDUAL_PIXELS)


def _georeference_by_rpcs(dataset: DatasetReader, sea_height: float | None) -> Georeference:
    rpcs, pixels = dataset.rpcs, sample_lattice(dataset.shape)
    height = float(compute_sea_level(rpcs.long_off, rpcs.lat_off, sea_height))
    with require_module("rasterio.transform", "geo").RPCTransformer(
        rpcs, RPC_PIXEL_ERROR_THRESHOLD=0.01
    ) as model:
        lons, lats = map(np.array, model.xy(*pixels, zs=np.full(pixels[0].size, height)))
    return Georeference(SplineGeolocator(dataset.shape, pixels, (lons, lats)))


def _georeference_by_sicd_model(shape: Pair, xml: str, sea_height: float | None) -> Georeference:
    """Project a lattice of pixels to sea level along their range and range rate contours."""
    sicd, wgs84, etree = (
        require_module(name, "geo") for name in ("sarkit.sicd", "sarkit.wgs84", "lxml.etree")
    )
    pixels = sample_lattice(shape)
    try:
        tree = etree.fromstring(xml, etree.XMLParser(resolve_entities=False)).getroottree()
        first_pixel = [int(tree.findtext(f"{{*}}ImageData/{{*}}First{axis}")) for axis in ("Row", "Col")]
        lat, lon = (
            float(tree.findtext(f"{{*}}GeoData/{{*}}SCP/{{*}}LLH/{{*}}{key}")) for key in ("Lat", "Lon")
        )
        locations = sicd.rowcol_to_xrowycol(tree, np.column_stack(pixels) + first_pixel)
        height = float(compute_sea_level(lon, lat, sea_height))
        positions, _, has_converged = sicd.image_to_constant_hae_surface(
            tree, locations, height, delta_hae_max=0.01, nlim=10
        )
    except (etree.Error, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise ValueError(f"its SICD sensor model is incomplete or invalid ({error})") from None
    if not has_converged:
        raise ValueError(f"its SICD sensor model does not intersect the sea at a height of {height:.0f} m")
    lats, lons, _ = wgs84.cartesian_to_geodetic(positions).T
    return Georeference(SplineGeolocator(shape, pixels, (lons, lats)))


def read_sicd_xml(dataset: DatasetReader) -> str:
    """Return a SICD's XML metadata, or an empty string for any other raster."""
    text = dataset.tags(ns="xml:DES").get("xml:DES", "") if dataset.driver == "NITF" else ""
    return match[0] if (match := _SICD_ROOT.search(text)) else ""
