"""Reader for the formats that GDAL opens: TIFF, COG, VRT, ENVI, NetCDF, NITF and others."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sarcfar import pictures
from sarcfar._base import gdal, tiles
from sarcfar._base.tiles import Pair
from sarcfar.scene._formats import name_parsing, snap_metadata
from sarcfar.scene._georeferencing.geolocation import SplineGeolocator, get_wgs84_transformer
from sarcfar.scene._georeferencing.raster_georeferencing import (
    read_georeference,
    read_sicd_xml,
    sample_lattice,
)
from sarcfar.scene._io import referenced_files, tiff_pages
from sarcfar.scene._io.file_access import File, LocalFile, Url
from sarcfar.scene._io.gdal_stores import ColourStore, GdalStore, Raster, get_stored_dtype
from sarcfar.scene._io.pixel_stores import Store
from sarcfar.scene._io.tiff_strips import StripStore
from sarcfar.scene._radiometry.border_noise import mask_border_noise
from sarcfar.scene._scene import Channel, OpenRequest, Scene

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

DRIVERS = {
    **dict.fromkeys((".tif", ".tiff", ".gtiff"), "GTiff"),
    **dict.fromkeys((".ntf", ".nitf", ".nsf"), "NITF"),
    **dict.fromkeys((".nc", ".nc4"), "netCDF"),
    **dict.fromkeys((".h5", ".hdf5"), "HDF5"),
    **dict.fromkeys((".jpg", ".jpeg"), "JPEG"),
    ".png": "PNG",
    ".jp2": "JP2OpenJPEG",
    ".vrt": "VRT",
    ".img": "ENVI",
}
"""The suffixes treated as rasters in a directory or archive, besides files with an ENVI header."""
ENVI_SUFFIXES = (".img", ".dat", ".bin", ".raw", ".bsq", ".bil", ".bip", "")

_REMOTE_DRIVERS = {
    "GTiff": tiff_pages.MAGIC,
    "JP2OpenJPEG": (b"\0\0\0\x0cjP", b"\xff\x4f\xff\x51"),
    "NITF": (b"NITF", b"NSIF"),
}
_SUBDATASET_BAND_DRIVERS = ("GTiff", "netCDF", "HDF5", "Zarr")
_MAX_SUBDATASETS = 256
_TIME_TAGS = (
    "ACQUISITION_START_TIME",
    "ZERODOPPLER_START_UTC",
    "ZERO_DOPPLER_START_TIME",
    "TIME_COVERAGE_START",
)
_POLARISATION_TAGS = ("POLARIMETRIC_INTERP", "POLARISATION", "POLARIZATION")
_NITF_BANDS = {"I": "i", "Q": "q", "M": "magnitude", "P": "phase"}
_SENTINEL1_MODE = re.compile(r"^(?:s1[a-z]-|sentinel-1[a-z] )(iw|ew|s[1-6])[- ]grd|^(iw|ew)-[hv]{2}$", re.I)


def matches_format(file: File) -> bool:
    """Accept any file; this reader is tried last."""
    return file.is_file() or file.suffix == ".zarr"


def list_files(file: File) -> list[File]:
    if file.is_dir():
        return file.list_descendants()
    input_file, file = file, _resolve_data_file(file)
    sources: list[File] = []
    if file.suffix not in pictures.SUFFIXES:
        with suppress(ValueError, OSError):  # opening the scene reports the error
            sources = referenced_files.list_vrt_sources(file)
    return [
        path
        for raster in (input_file, file, *sources)
        for path in (raster, *referenced_files.list_sidecars(raster))
    ]


def has_raster_suffix(file: File) -> bool:
    """Return whether a directory entry has a raster's suffix or an ENVI header."""
    if file.suffix in DRIVERS:
        return True
    headers = (f"{file.path.stem}.hdr", f"{file.path.name}.hdr") if file.suffix in ENVI_SUFFIXES else ()
    return any((file.parent / header).is_file() for header in headers)


def open_file(file: File, request: OpenRequest, driver: str | None = None) -> Scene:
    """Open all bands. A colour image becomes one luma band unless `request` names bands."""
    file = _resolve_data_file(file)
    raster = Raster(file, (driver,) if driver else _select_drivers(file))
    with raster.open_dataset() as dataset:
        parts = gdal.list_subdatasets(dataset)
        if dataset.driver not in _SUBDATASET_BAND_DRIVERS or not parts:
            if dataset.driver == "NITF" and parts:
                raise ValueError(f"contains {len(parts)} images; combine them in a VRT, or split the file")
            return _open_dataset(raster, dataset, request)
        if len(parts) > _MAX_SUBDATASETS:
            raise ValueError(f"contains {len(parts)} images; the limit is {_MAX_SUBDATASETS}")
        return _open_subdatasets(raster, dataset, request)


def _resolve_data_file(file: File) -> File:
    """Return the file to pass to GDAL. For an ENVI header, this is its data file."""
    if isinstance(file, Url):
        return dataclasses.replace(file)  # a new instance reads the current revision
    if file.suffix != ".hdr":
        return referenced_files.resolve_link_with_sidecars(file)
    candidates = (file.parent / (file.path.stem + suffix) for suffix in ENVI_SUFFIXES)
    return next((data for data in candidates if data.is_file()), file)


def _select_drivers(file: File) -> tuple[str, ...]:
    if isinstance(file, Url):
        header = file.read_head(8)
        if drivers := tuple(name for name, magic in _REMOTE_DRIVERS.items() if header.startswith(magic)):
            return drivers
        raise ValueError("is not a TIFF, JPEG 2000 or NITF, the formats that are read at a URL; download it")
    if file.is_dir():
        return ("Zarr",)
    referenced_files.list_vrt_sources(file, validate=True)
    header = file.read_head(4)
    if header.startswith(tiff_pages.MAGIC):
        return ("GTiff",)
    if isinstance(file, LocalFile):
        return gdal.list_local_drivers()
    return ("HFA" if header == b"EHFA" else DRIVERS.get(file.suffix, "ENVI"),)


class _Subdataset(NamedTuple):
    number: int
    name: str
    shape: Pair


def _open_subdatasets(raster: Raster, container: DatasetReader, request: OpenRequest) -> Scene:
    """Open the largest TIFF pages or NetCDF variables as the bands of one scene."""
    parts = []
    for index, name in enumerate(gdal.list_subdatasets(container)):
        with gdal.open_subdataset(container, index) as dataset:
            label = "" if container.driver == "GTiff" else re.split("[:/]", name)[-1]
            parts.append(_Subdataset(index, label, dataset.shape))
    polarised = [part for part in parts if name_parsing.parse_polarisation(part.name)]
    shape = max((part.shape for part in polarised or parts), key=math.prod)
    scenes: list[Scene] = []
    for part in parts:
        if part.shape == shape:
            with gdal.open_subdataset(container, part.number) as dataset:
                subrequest = request._replace(georeference=request.georeference and not scenes)
                scenes.append(
                    _open_dataset(raster._replace(part=part.number), dataset, subrequest, part.name)
                )
    channels = tuple(channel for scene in scenes for channel in scene.channels)
    notes = scenes[0].notes
    if container.driver == "GTiff" and len(scenes) < len(parts):
        notes += (f"only its pages of {shape[1]} x {shape[0]} pixels are searched",)
    geo = scenes[0].geo or (_fit_lonlat_bands(channels, shape) if request.georeference else None)
    return dataclasses.replace(scenes[0], channels=channels, notes=notes, geo=geo)


def _fit_lonlat_bands(channels: tuple[Channel, ...], shape: Pair) -> SplineGeolocator | None:
    """Georeference a scene by its longitude and latitude bands, if it has them."""
    by_name = {channel.name.lower(): channel for channel in channels}
    lon, lat = (by_name.get(name) or by_name.get(name[:3]) for name in ("longitude", "latitude"))
    if not (lon and lat):
        return None
    rows, cols = sample_lattice(shape)
    lons, lats = np.empty((2, rows.size))
    for row in np.unique(rows).tolist():
        for channel, out in ((lon, lons), (lat, lats)):
            out[rows == row] = channel.read_patch(tiles.Window(row, row + 1, 0, shape[1]))[0][
                0, cols[rows == row]
            ]
    is_valid = (abs(lons) <= 360) & (abs(lats) <= 90)
    return SplineGeolocator(shape, (rows[is_valid], cols[is_valid]), (lons[is_valid], lats[is_valid]))


def _open_dataset(raster: Raster, dataset: DatasetReader, request: OpenRequest, name: str = "") -> Scene:
    if not dataset.count:
        raise ValueError("contains no raster band")
    if raster.file.is_file():
        referenced_files.check_raw_file_size(raster.file, dataset)
    file, tags = raster.file, _normalize_tags(dataset.tags())
    is_tiff = dataset.driver == "GTiff"
    page = tiff_pages.read_page(file, raster.part or 0) if is_tiff else tiff_pages.Page()
    channels = _create_channels(raster, dataset, page, request, name or page.name)
    product = name_parsing.find_product_name(file.path)
    start = (
        _parse_start_tags(tags)
        or name_parsing.parse_start_time(file.path.name)
        or name_parsing.parse_start_time(product or "")
    )
    scene = Scene(dataset.shape, channels, product=product, start_time=start)

    modes = [
        _SENTINEL1_MODE.search(text) for text in (file.path.stem, tags.get("TIFFTAG_IMAGEDESCRIPTION", ""))
    ]
    mode = next(((match[1] or match[2]).upper() for match in modes if match), None)
    if mode and dataset.transform.is_identity:
        is_cross_polarised = name_parsing.parse_polarisation(file.path.stem) in ("VH", "HV")
        scene = mask_border_noise(scene, tags.get("TIFFTAG_SOFTWARE", ""), is_cross_polarised)
    document = snap_metadata.Document(page.snap_document) if page.snap_document else None
    if document:
        scene = document.annotate_scene(scene)
    if not request.georeference:
        return scene
    if page.tie_points is not None and dataset.crs:
        # SNAP writes a pixel size with its tie points, from which GDAL derives an incorrect transform.
        cols, rows, _, x, y, _ = page.tie_points.T
        centre_offset = 0.0 if tags.get("AREA_OR_POINT") == "Point" else 0.5
        wgs84_transformer = get_wgs84_transformer(dataset.crs.to_wkt())
        return snap_metadata.georeference_by_tie_points(
            scene, (rows - centre_offset, cols - centre_offset), (x, y), wgs84_transformer, document, request
        )
    return dataclasses.replace(scene, **read_georeference(dataset, request.sea_height, mode)._asdict())


def _create_channels(
    raster: Raster, dataset: DatasetReader, page: tiff_pages.Page, request: OpenRequest, name: str
) -> tuple[Channel, ...]:
    colours = [colour.name for colour in dataset.colorinterp]
    alphas = [k for k in dataset.indexes if colours[k - 1] == "alpha" and _is_alpha(dataset, k)]
    flags = {flag.name for flag in dataset.mask_flag_enums[0]}
    has_mask = "per_dataset" in flags and ("alpha" not in flags or bool(alphas))
    store: Store = GdalStore(raster, dataset, has_mask)
    if page.layout and not has_mask and page.layout.dtype.newbyteorder("=") == get_stored_dtype(dataset, 1):
        store = StripStore(raster.file, page.layout)
    channels = [_create_channel(dataset, store, k, name) for k in dataset.indexes if k not in alphas]
    if not channels:
        raise ValueError("contains only an alpha band")
    is_colour = colours[:3] == ["red", "green", "blue"] and len(channels) == 3 and not request.bands
    is_colour &= channels[0].dtype in (np.uint8, np.uint16) and not any(
        channel.polarisation for channel in channels
    )
    if is_colour or colours[0] == "palette":
        dtype = channels[0].dtype if is_colour else np.dtype(np.uint8)
        return (Channel(ColourStore(raster, dataset, has_mask), 1, dtype),)
    return tuple(channels)


def _is_alpha(dataset: DatasetReader, number: int) -> bool:
    if name_parsing.parse_polarisation(dataset.descriptions[number - 1] or ""):
        return False
    windows = tiles.select_sample_windows(tiles.Window.from_shape(dataset.shape))[:8]
    samples = [dataset.read(number, window=(window[:2], window[2:])).ravel() for window in windows]
    return pictures.is_alpha(np.concatenate(samples)[None])


def _create_channel(dataset: DatasetReader, store: Store, number: int, part_name: str) -> Channel:
    """Create the channel for band `number` from the file's metadata."""
    k, tags = number - 1, _normalize_tags(dataset.tags() | dataset.tags(number))
    name = dataset.descriptions[k] or tags.get("NETCDF_VARNAME") or part_name
    name = name or _NITF_BANDS.get(tags.get("NITF_ISUBCAT", ""), "")
    scale_texts = [dataset.units[k] or "", name, *(tags.get(key, "") for key in ("UNIT", "UNITS", "SCALE"))]
    sicd = re.findall(r"<TxRcvPolarizationProc>([HV]):([HV])<", read_sicd_xml(dataset))
    polarisation_texts = [name, *(tags.get(key, "") for key in _POLARISATION_TAGS), *map("".join, sicd)]
    capella = (_get_capella_field(tags, "radar", f"{way}_polarization") for way in ("transmit", "receive"))
    polarisation_texts.append("".join(capella))
    channel = Channel(
        store,
        number,
        get_stored_dtype(dataset, number),
        next(filter(None, map(name_parsing.parse_polarisation, polarisation_texts)), None),
        packing=(dataset.scales[k], dataset.offsets[k]),
        scale=name_parsing.parse_scale(" ".join(scale_texts)),
        name=name,
    )
    return channel.add_fill_value(dataset.nodatavals[k])


def _normalize_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {key.upper().removeprefix("NC_GLOBAL#"): value for key, value in tags.items()}


def _get_capella_field(tags: Mapping[str, str], *keys: str) -> str:
    """Return the field at `keys` under "collect" in Capella's JSON description, or an empty string."""
    try:
        field = json.loads(tags.get("TIFFTAG_IMAGEDESCRIPTION", ""))
        for key in ("collect", *keys):
            field = field[key]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
    return str(field)


def _parse_start_tags(tags: Mapping[str, str]) -> datetime | None:
    texts = [tags.get(key, "") for key in _TIME_TAGS]
    texts.append(_get_capella_field(tags, "start_timestamp"))
    if nitf := tags.get("NITF_IDATIM"):
        texts.append(f"{nitf[:8]}T{nitf[8:]}")
    return next(filter(None, map(name_parsing.parse_time, texts)), None)
