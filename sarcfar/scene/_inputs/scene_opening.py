"""Opening an input as a `Scene`."""

from __future__ import annotations

import dataclasses
import math
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np

from sarcfar._base import gdal
from sarcfar._base.errors import SettingError, prefix_errors
from sarcfar._base.files import StrPath
from sarcfar._base.pixels import parse_scale
from sarcfar._objects.grid import check_pixel_size
from sarcfar.pictures import DecodedImage
from sarcfar.scene._formats import (
    array_scenes,
    gdal_rasters,
    hdf5_products,
    name_parsing,
    plain_images,
    reader_registry,
)
from sarcfar.scene._inputs import band_selection, file_grouping
from sarcfar.scene._inputs.discovery import Source, find_sources
from sarcfar.scene._io import archives
from sarcfar.scene._io.file_access import File, FileSignature, LocalFile
from sarcfar.scene._radiometry import scale_inference
from sarcfar.scene._radiometry.db_stretch import Stretch, check_stretch
from sarcfar.scene._scene import Channel, OpenRequest, Scene

if TYPE_CHECKING:
    import xarray

MAX_PIXELS = 1 << 38
"""The maximum pixel count of a scene, equal to about 600 Sentinel-1 scenes."""

_MAX_ARCHIVE_DEPTH = 3


def open_scene(
    path: StrPath | Source | xarray.DataArray | DecodedImage,
    *,
    band: str | int | None = None,
    scale: str | None = None,
    stretch: Stretch | None = None,
    nodata: float | None = None,
    pixel_size: float | tuple[float, float] | None = None,
    time: datetime | str | None = None,
    sea_height: float | None = None,
    assumed_scale: str | None = None,
    as_picture: bool = False,
) -> Scene:
    """Open a product, a raster, an image, a COG's URL or a georeferenced `xarray.DataArray`.

    Parameters
    ----------
    band : str or int, optional
        A polarisation, a band's name or its number from 1, several joined by commas, or "all". By default,
        the bands named as polarisations, or all of one or two unnamed ones.
    scale, nodata, pixel_size, time : optional
        Supply or override the file's metadata. `pixel_size` is in metres, and `time` is the start of the
        acquisition, in UTC unless it has a time zone.
    stretch : (float, float), optional
        For dB that is stretched over integers, the dB of 0 and of the type's largest value.
    sea_height : float, optional
        The water's height above the WGS 84 ellipsoid in metres, for images in radar geometry. By default,
        the height of the EGM96 geoid.
    assumed_scale : str, optional
        The scale of a raster of over 8 bits whose metadata and values do not determine it. With this, or
        with "grey", which assumes no scale, an image without georeferencing is never treated as stretched dB.
    as_picture : bool
        If rasterio is missing, read a GeoTIFF without its georeferencing instead of raising an error.

    Examples
    --------
    >>> from sarcfar import pictures, simulate
    >>> pictures.write_picture("sea.png", simulate.picture((200, 300)).image)
    >>> scene = open_scene("sea.png", pixel_size=10)
    >>> scene.shape, scene.pixel_size, scene.channels[0].scale
    ((200, 300), (10.0, 10.0), 'amplitude')
    """
    request = OpenRequest(
        band_selection.parse_band_names(band), sea_height, georeference=gdal.is_installed() or not as_picture
    )
    hints = scale_inference.ScaleHints(
        scale=parse_scale(scale) if scale else None,
        stretch=check_stretch(stretch),
        assumed_scale=parse_scale(assumed_scale) if assumed_scale and assumed_scale != "grey" else None,
        detect_image_stretch=not assumed_scale,
    )
    start = parse_time_argument(time)
    source = path if isinstance(path, DecodedImage) else resolve_single_source(path)
    with prefix_errors("the array" if isinstance(source, DecodedImage) else source):
        scene = read_scene(source, request, hints, nodata)
        if any(channel.scale is None and channel.dtype.kind != "c" for channel in scene.channels):
            problem = "its scale cannot be determined from its metadata or its values"
            raise SettingError(f"{problem}; {scale_inference.SCALE_REMEDY}")
        size = (
            check_pixel_size(pixel_size)
            or scene.pixel_size
            or (scene.geo.compute_pixel_size() if scene.geo else None)
        )
    return dataclasses.replace(scene, pixel_size=size, start_time=start or scene.start_time)


def resolve_single_source(user_input: StrPath | Source | xarray.DataArray) -> Source:
    """Return the only scene in `user_input`. Raise `ValueError` if it contains several."""
    if isinstance(user_input, Source):
        return user_input
    first, *others = find_sources([user_input])
    if others:
        raise ValueError(f"{user_input}: contains {len(others) + 1} scenes, expected one")
    return first


def read_scene(
    source: Source | DecodedImage,
    request: OpenRequest,
    hints: scale_inference.ScaleHints,
    nodata: float | None,
    max_unnamed: float = 2,
) -> Scene:
    """Open `source`, select its bands and resolve their scales."""
    if isinstance(source, DecodedImage):
        scene = array_scenes.create_scene_from_bands(source)
    elif source.array is not None:
        scene = array_scenes.create_scene_from_data_array(source.array)
    else:
        signatures = tuple(map(FileSignature.from_path, source.list_files()))
        scene = dataclasses.replace(_open_file_group(source.parts, request), stamps=signatures)
    if math.prod(scene.shape) > MAX_PIXELS:
        raise ValueError(f"its shape {scene.shape} is over the limit of {MAX_PIXELS:,} pixels")
    may_be_stretched = bool(scene.geo) or hints.detect_image_stretch
    channels = band_selection.merge_iq_pairs(
        [channel.add_fill_value(nodata) for channel in scene.channels], scene.shape
    )
    resolved = [
        scale_inference.resolve_scale(channel, scene.shape, hints, may_be_stretched)
        for channel in band_selection.select_bands(channels, request.bands, max_unnamed)
    ]
    notes = (*scene.notes, *dict.fromkeys(note for _, note in resolved if note))
    return dataclasses.replace(scene, channels=tuple(channel for channel, _ in resolved), notes=notes)


def _open_file_group(files: file_grouping.FileGroup, request: OpenRequest, depth: int = 0) -> Scene:
    """Open one file, or combine the files of one acquisition."""
    if request.bands and set(request.bands) <= {
        name_parsing.parse_polarisation(file.path.stem) for file in files
    }:
        # A polarisation that is not requested need not be readable.
        files = (
            tuple(file for file in files if name_parsing.parse_polarisation(file.path.stem) in request.bands)
            or files
        )
    if len(files) == 1:
        return _open_single_file(files[0], request, depth)
    scenes = []
    for file in files:
        with prefix_errors(file.path.name):
            scenes.append(_open_single_file(file, request, depth))
        if not _has_same_grid(scenes[0], scenes[-1]):
            pair = f"{files[0].path.name} and {file.path.name}"
            raise ValueError(f"{pair} are one acquisition on different grids; search them one at a time")
    return dataclasses.replace(
        scenes[0],
        channels=tuple(channel for scene in scenes for channel in scene.channels),
        archives=tuple(archive for scene in scenes for archive in scene.archives),
    )


def _open_single_file(file: File, request: OpenRequest, depth: int) -> Scene:
    reader = reader_registry.find_reader(file)
    if reader is None:
        if file.is_dir():
            raise ValueError("holds no product, raster or image")
        is_url = isinstance(file, LocalFile) and any(part.endswith(":") for part in file.path.parts)
        raise ValueError("no such file or directory" + "; of URLs, only http and https are read" * is_url)
    if reader is gdal_rasters and archives.is_archive(file):
        return _open_archive(file, request, depth)
    scene = reader.open_file(file, request)
    if reader not in (gdal_rasters, hdf5_products):
        return scene
    return dataclasses.replace(scene, channels=tuple(_apply_file_name_metadata(scene, file.path.stem)))


def _open_archive(file: File, request: OpenRequest, depth: int) -> Scene:
    archive = archives.Archive(file)
    groups = (
        file_grouping.find_scene_groups(archive.root, recursive=True) if depth < _MAX_ARCHIVE_DEPTH else []
    )
    groups = [group for group in groups if group[0].suffix not in plain_images.SUFFIXES] or groups
    if len(groups) != 1:
        raise ValueError(
            f"contains {len(groups)} scenes; extract it" if groups else "contains no product or raster"
        )
    scene = _open_file_group(groups[0], request, depth + 1)
    return dataclasses.replace(scene, archives=(*scene.archives, archive))


def _apply_file_name_metadata(scene: Scene, stem: str) -> list[Channel]:
    """Apply the polarisation and scale in the file's `stem` to its single band or I/Q pair."""
    channels, polarisation = list(scene.channels), name_parsing.parse_polarisation(stem)
    if polarisation and len(channels) <= 2 and len(band_selection.merge_iq_pairs(channels, scene.shape)) == 1:
        channels = [
            channel._replace(polarisation=channel.polarisation or polarisation) for channel in channels
        ]
    if len(channels) == 1 and channels[0].physical_dtype.kind == "f":
        channels = [channels[0]._replace(scale=channels[0].scale or name_parsing.parse_file_name_scale(stem))]
    return channels


def _has_same_grid(first: Scene, second: Scene) -> bool:
    if first.shape != second.shape or not (first.geo and second.geo):
        return first.shape == second.shape
    corners = np.array([[0, first.shape[0]], [0, first.shape[1]]])
    return bool(np.allclose(second.geo.rowcol(*first.geo.lonlat(*corners)), corners, rtol=0, atol=2))


def parse_time_argument(time: datetime | str | None) -> datetime | None:
    """Return the `time` argument as a UTC datetime."""
    if not isinstance(time, str):
        return time and name_parsing.to_utc(time)
    if (parsed := name_parsing.parse_time(time)) is None:
        raise SettingError(f"`time` must be in ISO 8601, such as 2024-01-02T03:04:05Z, got {time!r}")
    return parsed
