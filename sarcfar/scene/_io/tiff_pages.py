"""TIFF tags that GDAL does not expose, and TIFF writing."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sarcfar._base import gdal
from sarcfar._base.extras import require_module
from sarcfar._base.files import write_bytes
from sarcfar.scene._io.file_access import TRUNCATED_MESSAGE, File
from sarcfar.scene._io.http_ranges import RequestError
from sarcfar.scene._io.tiff_strips import StripLayout

if TYPE_CHECKING:
    from rasterio.io import DatasetWriter

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIE_POINTS_TAG, _SNAP_TAG, _PAGE_NAME_TAG = 33922, 65000, 285

# An invalid file raises one error here, so tifffile's log messages would be redundant.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Page(NamedTuple):
    """One image of a TIFF."""

    layout: StripLayout | None = None
    name: str = ""
    tie_points: np.ndarray | None = None
    """(N, 6): column, row, 0, x, y and height, if there are several."""
    snap_document: str = ""


def read_page(file: File, index: int) -> Page:
    """Read the tags of the page at the 0-based `index`. Raise `ValueError` if its data is truncated."""
    tifffile = require_module("tifffile", "geo")
    with file.open_stream() as stream:
        try:
            # The flags stop tifffile from reading all pages of a file that resembles a microscopy format.
            tiff = tifffile.TiffFile(stream, name="", is_lsm=False, is_ndpi=False, is_scanimage=False)
            page = tiff.pages[index]
            end = max(np.add(page.dataoffsets, page.databytecounts), default=0)
            tie_points = np.reshape(page.tags.valueof(_TIE_POINTS_TAG, ()), (-1, 6))
            name, document = (page.tags.valueof(tag, "") for tag in (_PAGE_NAME_TAG, _SNAP_TAG))
            layout = StripLayout.from_page(page)
        except (OSError, MemoryError, RequestError):
            raise
        except Exception as error:  # malformed tags raise many exception types
            raise ValueError(f"cannot be read as a TIFF ({error})") from None
    if end > file.get_size():
        raise ValueError(TRUNCATED_MESSAGE)
    tie_points = tie_points[tie_points.any(axis=1)]
    is_snap = isinstance(document, str) and "<Dimap_Document" in document[:1000]
    return Page(layout, str(name), tie_points if len(tie_points) > 2 else None, document if is_snap else "")


@contextmanager
def create_tiff(path: Path, **profile: object) -> Iterator[DatasetWriter]:
    """Yield a dataset that is written to `path` if the block succeeds.

    It is built in memory, because rasterio reports no errors from the writes that GDAL defers until closing.
    """
    rasterio = require_module("rasterio", "geo")
    with (
        rasterio.Env(GDAL_CACHEMAX=gdal.BLOCK_CACHE_BYTES, GDAL_PAM_ENABLED="NO", GDAL_NUM_THREADS="1"),
        rasterio.MemoryFile() as memory,
    ):
        with gdal.translate_gdal_errors(f"{path} cannot be written"):
            with gdal.suppress_georeferencing_warning():
                dataset = rasterio.open(memory.name, "w", driver="GTiff", **profile)
            with dataset:
                yield dataset
        write_bytes(path, memory.read())
