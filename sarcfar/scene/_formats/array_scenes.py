"""Scenes from NumPy bands, and from labelled, georeferenced xarray arrays."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar.pictures import DecodedImage
from sarcfar.scene._formats import name_parsing
from sarcfar.scene._georeferencing.geolocation import AffineGeolocator, Geolocator, SplineGeolocator
from sarcfar.scene._georeferencing.raster_georeferencing import sample_lattice
from sarcfar.scene._io.pixel_stores import ArrayStore
from sarcfar.scene._scene import Channel, Scene

if TYPE_CHECKING:
    import xarray

_LONGITUDES, _LATITUDES = ("lon", "longitude"), ("lat", "latitude")


def create_scene_from_bands(image: DecodedImage) -> Scene:
    """Create a scene from an `image` of shape (C, H, W) or (H, W)."""
    bands = image.pixels[None] if image.pixels.ndim == 2 else image.pixels
    _check_bands(bands.shape, bands.dtype)
    store = ArrayStore(bands, image.valid)
    return Scene(bands.shape[1:], tuple(Channel(store, k + 1, bands.dtype) for k in range(len(bands))))


def create_scene_from_data_array(array: xarray.DataArray) -> Scene:
    """Create a scene from an `array` opened by rioxarray, odc-stac or xarray. Lazy arrays stay lazy."""
    _check_bands((1, 1, 1) if array.ndim > 1 else array.shape, array.dtype)
    y = next((name for name in array.dims if name in ("y", *_LATITUDES)), array.dims[-2])
    x = next((name for name in array.dims if name in ("x", *_LONGITUDES)), array.dims[-1])
    array = array.squeeze([name for name in array.dims if name not in (y, x) and array.sizes[name] == 1])
    band_dims = [name for name in array.dims if name not in (y, x)]
    if len(band_dims) > 1 or "time" in band_dims:
        raise ValueError(f"has dimensions {array.dims}; select one image, as with .isel({band_dims[0]}=0)")
    array = array.transpose(*band_dims, y, x)
    variable = array.variable if band_dims else array.variable.set_dims(("band", y, x))
    _check_bands(variable.shape, array.dtype)

    attributes, store = array.attrs, ArrayStore(variable)
    channels = []
    for number, name in enumerate(_get_band_names(array, len(variable)), 1):
        channel = Channel(
            store,
            number,
            array.dtype,
            name_parsing.parse_polarisation(name),
            packing=(float(attributes.get("scale_factor", 1)), float(attributes.get("add_offset", 0))),
            scale=name_parsing.parse_scale(f"{attributes.get('units', '')} {name}"),
            name=name,
        )
        channels.append(channel.add_fill_value(_get_declared_fill(array)))
    shape = array.shape[-2], array.shape[-1]
    geo = _build_geolocator(array)
    notes = (
        ("it has coordinates but no CRS, so ships get no position",) if x in array.coords and not geo else ()
    )
    return Scene(shape, tuple(channels), geo, start_time=_get_start_time(array), notes=notes)


def _check_bands(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if len(shape) != 3 or 0 in shape or dtype.kind not in "buifc":
        raise ValueError(f"must be numeric, of shape (H, W) or (C, H, W); got {dtype} of {shape}")


def _get_band_names(array: xarray.DataArray, band_count: int) -> list[str]:
    """Return band names from a string coordinate, rioxarray's ``long_name``, or else the array's name."""
    for coordinate in array.coords.values():
        if coordinate.dtype.kind in "UO" and coordinate.dims == array.dims[:-2]:
            return [f"{array.name or ''} {name}".strip() for name in np.ravel(coordinate)]
    long_names = np.ravel(array.attrs.get("long_name", ()))
    return (
        [str(name) for name in long_names]
        if long_names.size == band_count
        else [str(array.name or "")] * band_count
    )


def _get_declared_fill(array: xarray.DataArray) -> float | None:
    for key in ("_FillValue", "nodata", "missing_value"):
        if array.attrs.get(key) is not None:
            return float(array.attrs[key])
    return np.nan if array.encoding.get("_FillValue") else None  # xarray has decoded the fill to NaN


def _get_start_time(array: xarray.DataArray) -> datetime | None:
    time = array.coords.get("time")
    if time is None or time.ndim or time.dtype.kind != "M":
        return None
    return name_parsing.parse_time(str(time.values.astype("datetime64[us]")))


def _build_geolocator(array: xarray.DataArray) -> Geolocator | None:
    shape, (y, x) = (array.shape[-2], array.shape[-1]), array.dims[-2:]
    attribute_sets = [array.attrs, *(coordinate.attrs for coordinate in array.coords.values())]
    crs = next(
        (attrs[key] for attrs in attribute_sets for key in ("crs_wkt", "spatial_ref", "crs") if key in attrs),
        None,
    )
    if crs is None and x in _LONGITUDES:
        crs = "EPSG:4326"
    affine, pyproj = require_module("rasterio", "geo").Affine, require_module("pyproj", "geo")
    if crs is not None and x in array.coords and y in array.coords:
        (top, y_step), (left, x_step) = (compute_origin_and_step(array[k].values, k) for k in (y, x))
        try:
            return AffineGeolocator(shape, affine(x_step, 0, left, 0, y_step, top), pyproj.CRS(crs))
        except pyproj.exceptions.CRSError as error:
            raise ValueError(f"its CRS cannot be read ({error})") from None
    lons, lats = (
        next((array[name] for name in aliases if name in array.coords), None)
        for aliases in (_LONGITUDES, _LATITUDES)
    )
    if lons is None or lats is None or not lons.ndim == lats.ndim == 2:
        return None
    rows, cols = sample_lattice(shape)
    lonlats = [axis.transpose(y, x).values[rows, cols].astype(float) for axis in (lons, lats)]
    return SplineGeolocator(shape, (rows, cols), (lonlats[0], lonlats[1]))


def compute_origin_and_step(coordinates: np.ndarray, name: object) -> tuple[float, float]:
    """Return the outer edge of the first pixel and the spacing, from the pixel centres of the axis `name`."""
    centres = coordinates.astype(float)
    step = (centres[-1] - centres[0]) / max(centres.size - 1, 1)
    if not step or not np.allclose(
        centres, np.linspace(centres[0], centres[-1], centres.size), 0, abs(step) / 2
    ):
        raise ValueError(f"its coordinate {name} is not evenly spaced")
    return centres[0] - step / 2, step
