"""Reader for PNG and JPEG images, and for TIFFs if rasterio is missing. Images are decoded in full."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence

from PIL import TiffImagePlugin

from sarcfar import pictures
from sarcfar._base import gdal
from sarcfar._base.extras import require_module
from sarcfar._base.tiles import Window
from sarcfar.scene._georeferencing.raster_georeferencing import read_georeference
from sarcfar.scene._io import referenced_files, tiff_pages
from sarcfar.scene._io.file_access import File, LocalFile
from sarcfar.scene._io.pixel_stores import ArrayStore, Patch, Store
from sarcfar.scene._scene import Channel, OpenRequest, Scene

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
_GDAL_DRIVERS = {b"\x89P": "PNG", b"BM": "BMP"}  # by signature; any other is a JPEG
_AUX_SUFFIX = ".aux.xml"  # the sidecar in which GDAL and QGIS store an image's CRS
_GEOTIFF_TAGS = {33922, 34264}  # tie points, and a transformation


def matches_format(file: File) -> bool:
    if file.suffix not in pictures.SUFFIXES or not isinstance(file, LocalFile) or not file.is_file():
        return False
    return file.suffix in SUFFIXES or not (
        gdal.is_installed() and file.read_head(4).startswith(tiff_pages.MAGIC)
    )


def list_files(file: File) -> list[File]:
    return [file, *referenced_files.list_sidecars(file)] if file.has_sidecar(_AUX_SUFFIX) else [file]


def open_file(file: File, request: OpenRequest) -> Scene:
    store = ImageStore(file)
    bands = store.load_image().pixels
    scene = Scene(bands.shape[1:], tuple(Channel(store, k + 1, bands.dtype) for k in range(len(bands))))
    if not (request.georeference and (file.has_sidecar(_AUX_SUFFIX) or _is_geotiff(file))):
        return scene
    if not gdal.is_installed():  # without its georeferencing, its land would not be masked
        require_module("rasterio", "geo")
    with file.open_raster([_GDAL_DRIVERS.get(file.read_head(2), "JPEG")]) as dataset:
        channels = tuple(channel.add_fill_value(dataset.nodata) for channel in scene.channels)
        return dataclasses.replace(
            scene, channels=channels, **read_georeference(dataset, request.sea_height)._asdict()
        )


class ImageStore(Store):
    """An image that is decoded in full on first use in each process."""

    is_in_memory = True

    def __init__(self, file: File) -> None:
        self._file, self._lock = file, threading.Lock()
        self._image: pictures.DecodedImage | None = None

    def __reduce__(self) -> tuple[type[ImageStore], tuple[File]]:
        return ImageStore, (self._file,)

    def load_image(self) -> pictures.DecodedImage:
        with self._lock:
            if self._image is None:
                self._image = pictures.decode_bands(self._file.path)
            return self._image

    def read_patches(self, indexes: Sequence[int], window: Window, slot: int | None = None) -> list[Patch]:
        return ArrayStore(*self.load_image()).read_patches(indexes, window)


def _is_geotiff(file: File) -> bool:
    if gdal.is_installed() or not file.read_head(4).startswith(tiff_pages.MAGIC):
        return False
    with file.open_stream() as stream, TiffImagePlugin.TiffImageFile(stream) as image:
        return not _GEOTIFF_TAGS.isdisjoint(image.tag_v2)
