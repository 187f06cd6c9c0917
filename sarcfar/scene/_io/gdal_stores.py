"""Windowed raster reads through GDAL."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sarcfar import pictures
from sarcfar._base import gdal
from sarcfar._base.tiles import Window
from sarcfar.scene._io.file_access import File, LocalFile
from sarcfar.scene._io.pixel_stores import Patch, Store, allocate_buffer

if TYPE_CHECKING:
    from rasterio.io import DatasetReader


class Raster(NamedTuple):
    """A file that the GDAL `drivers` may open, or its subdataset number `part`."""

    file: File
    drivers: tuple[str, ...]
    part: int | None = None

    @contextmanager
    def open_dataset(self, **settings: str | int) -> Iterator[DatasetReader]:
        with self.file.open_raster(self.drivers, **settings) as dataset:
            if self.part is None:
                yield dataset
            else:
                with gdal.open_subdataset(dataset, self.part) as part:
                    yield part


class GdalStore(Store):
    """The bands of a raster. Reopening it for each read frees GDAL's cache and allows concurrent reads."""

    def __init__(self, raster: Raster, dataset: DatasetReader, has_mask: bool) -> None:
        self._raster, self._has_mask = raster, has_mask
        self.is_sequential = raster.file.is_sequential
        self.is_striped = self.is_sequential or dataset.block_shapes[0][1] >= dataset.width
        self._settings = {}
        if dataset.driver == "GTiff" and isinstance(raster.file, LocalFile):
            # Direct I/O bypasses the cache. It does not detect truncation, which `read_page` has ruled out.
            self._settings = {"GDAL_GEOREF_SOURCES": "PAM", "GTIFF_DIRECT_IO": "YES"}

    def read_patches(self, indexes: Sequence[int], window: Window, slot: int | None = None) -> list[Patch]:
        ranges = (window[:2], window[2:])
        with self._raster.open_dataset(**self._settings) as dataset:
            valid = dataset.read_masks(indexes[0], window=ranges) > 0 if self._has_mask else None
            dtypes = {get_stored_dtype(dataset, index) for index in indexes}
            if len(dtypes) > 1:
                return [(dataset.read(index, window=ranges), valid) for index in indexes]
            out = allocate_buffer((len(indexes), *window.shape), dtypes.pop(), slot)
            return [(pixels, valid) for pixels in dataset.read(list(indexes), window=ranges, out=out)]


class ColourStore(GdalStore):
    """A colour or palette raster as one luma band."""

    def read_patches(self, indexes: Sequence[int], window: Window, slot: int | None = None) -> list[Patch]:
        ranges = (window[:2], window[2:])
        with self._raster.open_dataset(**self._settings) as dataset:
            if dataset.colorinterp[0].name == "palette":
                pixels = pictures.compute_palette_luma(dataset).take(
                    dataset.read(1, window=ranges), mode="clip"
                )
            else:
                pixels = pictures.compute_luma(dataset.read([1, 2, 3], window=ranges))
            is_all_valid = dataset.mask_flag_enums[0][0].name == "all_valid"
            return [(pixels, None if is_all_valid else dataset.dataset_mask(window=ranges) > 0)]


def get_stored_dtype(dataset: DatasetReader, number: int) -> np.dtype:
    """Return the dtype in which rasterio reads band `number`."""
    name = dataset.dtypes[number - 1]
    return np.dtype("complex64" if name.startswith("complex_") else name)
