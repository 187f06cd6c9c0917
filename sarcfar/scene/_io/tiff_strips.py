"""Direct reads of TIFF strips, for the layouts where that is faster or uses less memory than GDAL."""

from __future__ import annotations

import functools
import lzma
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.tiles import Window
from sarcfar.scene._io.decompression import (
    ZLIB,
    ByteRange,
    ByteRangeReader,
    Decoder,
    Inflater,
    SeekableStream,
    StreamDecoder,
)
from sarcfar.scene._io.file_access import TRUNCATED_MESSAGE, File
from sarcfar.scene._io.lzw import LzwDecoder
from sarcfar.scene._io.pixel_stores import Patch, Store, allocate_buffer

if TYPE_CHECKING:
    from tifffile import TiffPage

LARGE_STRIP_BYTES = 32 << 20
"""GDAL decodes a whole strip for each read, so compressed ones above this size are decoded here."""

_UNCOMPRESSED = 1
# Keyed by TIFF compression code: LZW, deflate (two codes), LZMA and Zstandard.
_DECODERS: dict[int, Callable[[ByteRange], Decoder]] = {
    5: LzwDecoder,
    8: functools.partial(Inflater, framing=ZLIB),
    32946: functools.partial(Inflater, framing=ZLIB),
    34925: lambda compressed: StreamDecoder(lzma.LZMAFile(ByteRangeReader(compressed))),  # type: ignore[arg-type]  # noqa: SIM115
    50000: lambda compressed: StreamDecoder(
        require_module("zstandard", "geo").open(ByteRangeReader(compressed))
    ),
}
_HORIZONTAL_PREDICTOR, _FLOAT_PREDICTOR = 2, 3  # TIFF predictor codes
_ROW_READ_BYTES = 16 << 10  # a separate read costs as much as copying this many bytes


class StripLayout(NamedTuple):
    """The strip layout of a TIFF page. Contiguous uncompressed strips count as one."""

    height: int
    width: int
    samples: int
    """The number of bands interleaved in a row: all of them, or 1 for planar storage."""
    dtype: np.dtype
    strip_rows: int
    starts: np.ndarray
    sizes: np.ndarray
    """Byte counts in the file, indexed by (plane, strip) like `starts`."""
    compression: int
    predictor: int

    @classmethod
    def from_page(cls, page: TiffPage) -> StripLayout | None:
        """Return the layout of `page`, or None if GDAL should read it."""
        if page.is_tiled or page.dtype is None or page.bitspersample != 8 * page.dtype.itemsize:
            return None
        if page.fillorder != 1 or page.is_subsampled or page.photometric not in (1, 2):
            return None
        planes, _, height, width, samples = page.shaped
        rows, row_bytes = min(page.rowsperstrip, height), width * samples * page.dtype.itemsize
        if not rows or not len(page.dataoffsets) == len(page.databytecounts) == planes * -(-height // rows):
            return None
        starts = np.reshape(page.dataoffsets, (planes, -1))
        sizes = np.reshape(page.databytecounts, (planes, -1))
        if not (starts.all() and sizes.all()):  # a sparse file
            return None
        dtype = page.dtype.newbyteorder(page.parent.byteorder)
        if page.compression == _UNCOMPRESSED:
            if (np.diff(starts) != rows * row_bytes).any() or (sizes.sum(axis=1) < height * row_bytes).any():
                return None
            return cls(height, width, samples, dtype, height, starts[:, :1], sizes[:, :1], _UNCOMPRESSED, 1)
        if page.compression not in _DECODERS or rows * row_bytes <= LARGE_STRIP_BYTES or dtype.kind == "c":
            return None
        return cls(height, width, samples, dtype, rows, starts, sizes, int(page.compression), page.predictor)

    @property
    def pixel_bytes(self) -> int:
        return self.samples * self.dtype.itemsize


class StripStore(Store):
    """The bands of a page that has a `StripLayout`."""

    is_striped = True

    def __init__(self, file: File, layout: StripLayout) -> None:
        self._file, self._layout = file, layout
        self.is_sequential = file.is_sequential or layout.compression != _UNCOMPRESSED
        # Cache only the strips in use, because each stream caches its recent chunks.
        self._get_stream = functools.lru_cache(2 * len(layout.starts))(self._open_strip)

    def __reduce__(self) -> tuple[type[StripStore], tuple[File, StripLayout]]:
        return StripStore, (self._file, self._layout)

    def read_patches(self, indexes: Sequence[int], window: Window, slot: int | None = None) -> list[Patch]:
        layout = self._layout
        plane_samples = [divmod(index - 1, layout.samples) for index in indexes]
        planes = sorted({plane for plane, _ in plane_samples})
        skipped_bytes = (layout.width - window.shape[1]) * layout.pixel_bytes
        reads_full_rows = layout.compression != _UNCOMPRESSED or skipped_bytes < _ROW_READ_BYTES
        extent = window._replace(left=0, right=layout.width) if reads_full_rows else window
        pixels = allocate_buffer(
            (len(planes), *extent.shape, layout.samples), layout.dtype.newbyteorder("="), slot
        )
        for plane, out in zip(planes, pixels, strict=True):
            read_rows = self._copy_rows if layout.compression == _UNCOMPRESSED else self._decode_rows
            read_rows(plane, extent, out.reshape(len(out), -1).view(np.uint8))
            _undo_predictor(out, layout)
        cols = slice(window.left - extent.left, window.right - extent.left)
        return [(pixels[planes.index(plane), :, cols, sample], None) for plane, sample in plane_samples]

    def _copy_rows(self, plane: int, extent: Window, rows: np.ndarray) -> None:
        layout = self._layout
        start = int(layout.starts[plane, 0]) + (extent.top * layout.width + extent.left) * layout.pixel_bytes
        with self._file.open_stream() as stream:
            for number, run in enumerate([rows.reshape(-1)] if extent.shape[1] == layout.width else rows):
                stream.seek(start + number * layout.width * layout.pixel_bytes)
                if stream.readinto(run.data) < run.size:  # type: ignore[attr-defined]
                    raise ValueError(TRUNCATED_MESSAGE)

    def _decode_rows(self, plane: int, extent: Window, rows: np.ndarray) -> None:
        row = extent.top
        while row < extent.bottom:
            strip, row_in_strip = divmod(row, self._layout.strip_rows)
            run = rows[row - extent.top :][: self._layout.strip_rows - row_in_strip]
            self._get_stream(plane, strip).read_into(run.reshape(-1).data, row_in_strip * rows.shape[1])
            row += len(run)

    def _open_strip(self, plane: int, strip: int) -> SeekableStream:
        layout = self._layout
        start = int(layout.starts[plane, strip])
        compressed = ByteRange(self._file, start, start + int(layout.sizes[plane, strip]))
        rows = min(layout.strip_rows, layout.height - strip * layout.strip_rows)
        size = rows * layout.width * layout.pixel_bytes
        return SeekableStream(functools.partial(_DECODERS[layout.compression], compressed), size)


def _undo_predictor(pixels: np.ndarray, layout: StripLayout) -> None:
    """Undo the predictor and byte order of `pixels`, of shape (rows, cols, samples), in place."""
    if layout.predictor == _FLOAT_PREDICTOR:
        # A row stores the differences of its samples' most significant bytes first, then the next bytes.
        for row in pixels:
            sums = row.view(np.uint8).reshape(-1, layout.samples).cumsum(axis=0, dtype=np.uint8)
            values = sums.reshape(pixels.itemsize, -1).T.copy().view(layout.dtype.newbyteorder(">"))
            row[:] = values.reshape(row.shape)
        return
    if not layout.dtype.isnative:
        pixels.byteswap(inplace=True)
    if layout.predictor == _HORIZONTAL_PREDICTOR:
        words = pixels.view(f"u{pixels.itemsize}")
        words.cumsum(axis=1, dtype=words.dtype, out=words)
