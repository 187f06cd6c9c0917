"""The supported formats. To add one, write a module that implements `Reader` and list it in `READERS`."""

from typing import Protocol

from sarcfar.scene._formats import beam_dimap, gdal_rasters, hdf5_products, plain_images, radarsat2, sentinel1
from sarcfar.scene._io.file_access import File, Url
from sarcfar.scene._scene import OpenRequest, Scene


class Reader(Protocol):
    """The functions that a format's module defines."""

    def matches_format(self, file: File) -> bool:
        """Return whether `file` has this format. It is called for every input, so it must be fast."""

    def list_files(self, file: File) -> list[File]:
        """Return all of the scene's files. No output may overwrite them, nor may they change in a search."""

    def open_file(self, file: File, request: OpenRequest) -> Scene:
        """Return the scene with all bands and their metadata. Raise `ValueError` if it is corrupt."""


PRODUCT_READERS: tuple[Reader, ...] = (sentinel1, beam_dimap, radarsat2)
"""The readers of formats in which a directory is one scene."""
READERS: tuple[Reader, ...] = (*PRODUCT_READERS, plain_images, hdf5_products, gdal_rasters)


def find_reader(file: File) -> Reader | None:
    """Return the first reader whose format `file` matches."""
    if isinstance(file, Url):
        return gdal_rasters
    readers = READERS[len(PRODUCT_READERS) :] if file.suffix in plain_images.SUFFIXES else READERS
    return next((reader for reader in readers if reader.matches_format(file)), None)
