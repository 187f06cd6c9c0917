"""Reads and writes PNG, JPEG and TIFF images as one channel, at their full bit depth."""

from __future__ import annotations

import io
import os
import struct
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import BmpImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from sarcfar._base import gdal
from sarcfar._base.extras import format_install_hint
from sarcfar._base.files import StrPath, write_bytes

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

__all__ = ["read_picture", "write_picture"]

SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"})
MAX_PIXELS = 1 << 30
"""The maximum size of an image that is decoded whole: twice a Sentinel-1 scene."""


class _Format(NamedTuple):
    pillow_class: type[ImageFile.ImageFile]
    gdal_driver: str
    max_pixels_per_byte: int
    """The format's maximum compression ratio. A JPEG decoder would pad a shorter file without an error."""


_TIFF = _Format(TiffImagePlugin.TiffImageFile, "GTiff", MAX_PIXELS)
_FORMATS = {
    b"\x89P": _Format(PngImagePlugin.PngImageFile, "PNG", 8 * 1032),
    b"\xff\xd8": _Format(JpegImagePlugin.JpegImageFile, "JPEG", 512),
    b"BM": _Format(BmpImagePlugin.BmpImageFile, "BMP", 128),
    b"II": _TIFF,
    b"MM": _TIFF,
}
_SAVE_OPTIONS: dict[str, dict] = {
    ".png": {"format": "PNG", "compress_level": 1, "compress_type": zlib.Z_RLE},
    **{suffix: {"format": "JPEG", "quality": 92} for suffix in (".jpg", ".jpeg")},
    ".bmp": {"format": "BMP"},
    **{suffix: {"format": "TIFF", "compression": "tiff_adobe_deflate"} for suffix in (".tif", ".tiff")},
}
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError)
_PNG_DEPTH_BYTE = 24
_NODATA_TAG = 42113
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # ITU-R 601, as in Pillow; sums to 1 << 16


class DecodedImage(NamedTuple):
    """Pixels, and the mask of those that are neither transparent nor no-data (None if all are valid)."""

    pixels: np.ndarray
    valid: np.ndarray | None


def list_images(directory: StrPath, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """Return the sorted non-hidden files in `directory` with one of `suffixes`, in any letter case."""
    directory = Path(directory)
    with os.scandir(directory) as entries:
        names = sorted(
            entry.name for entry in entries if not entry.name.startswith(".") and not entry.is_dir()
        )
    return [path for path in map(directory.joinpath, names) if path.suffix.lower() in suffixes]


def read_image_shape(path: StrPath) -> tuple[int, int]:
    """Return an image's (rows, cols) from its header."""
    with _open_image(path) as image:
        return image.height, image.width


def read_picture(path: StrPath) -> np.ndarray:
    """Return an image file as a read-only (H, W) array of its stored dtype, such as uint8 or uint16.

    Colour and palette images become their luma, which is exact for grey saved as colour. Alpha is
    dropped. An invalid file raises `ValueError` or `OSError` with its path. 16-bit colour needs
    the ``[geo]`` extra.

    Examples
    --------
    >>> write_picture("deep.png", np.array([[0, 40_000]], np.uint16))
    >>> read_picture("deep.png")
    array([[    0, 40000]], dtype=uint16)
    """
    return decode_image(path).pixels


def decode_image(path: StrPath) -> DecodedImage:
    """Like `read_picture`, but also return the valid mask."""
    bands, valid = decode_bands(path)
    return DecodedImage(compute_luma(bands) if len(bands) > 2 else bands[0], valid)


def decode_bands(path: StrPath) -> DecodedImage:
    """Return an image's bands as (C, H, W): one for grey or colour, or all if they hold other data."""
    with _open_image(path) as image:
        return decode_pillow_bands(image) if isinstance(image, Image.Image) else _decode_raster_bands(image)


def decode_pillow_bands(image: Image.Image) -> DecodedImage:
    """Like `decode_bands`, for an image that Pillow has opened."""
    if image.format == "JPEG":
        image.draft("L", None)  # decodes the luma plane alone
    if image.mode in ("L", "I", "F") or image.mode.startswith("I;16"):
        pixels = np.asarray(image)
        pixels = pixels.astype(_get_stored_dtype(image, pixels.dtype), copy=False)
        fill = _get_declared_fill(image)
        return DecodedImage(pixels[None], None if fill is None else pixels != fill)
    if not image.has_transparency_data:
        return DecodedImage(np.asarray(image.convert("L"))[None], None)
    channels = np.asarray(image if image.mode in ("LA", "RGBA") else image.convert("RGBA"))
    return convert_channels_to_bands(np.moveaxis(channels, -1, 0))


def convert_channels_to_bands(channels: np.ndarray) -> DecodedImage:
    """Like `decode_bands`, for (C, H, W) channels that may be grey or colour, with or without alpha."""
    valid = None
    if len(channels) in (2, 4) and is_alpha(channels[-1]):
        channels, valid = channels[:-1], None if channels[-1].all() else channels[-1] > 0
    return DecodedImage(compute_luma(channels)[None] if len(channels) == 3 else channels, valid)


def is_alpha(channel: np.ndarray) -> bool:
    """Whether `channel` is transparency: it has few levels, or most non-zero values are its maximum.

    Encoders label any second or fourth channel as alpha, even one that holds a polarisation.
    """
    sample = channel[:: len(channel) // 128 + 1]
    nonzero = sample[sample != 0]
    return bool(not nonzero.size or (nonzero == nonzero.max()).mean() > 0.5 or np.unique(nonzero).size <= 3)


def compute_luma(colours: np.ndarray) -> np.ndarray:
    """Return the luma of (3, ...) red, green and blue, in the same dtype."""
    if colours.dtype.kind == "u" and colours.dtype.itemsize <= 2:
        weighted = sum(map(np.multiply, colours[:3], _LUMA), np.uint32(1 << 15))
        return (weighted >> 16).astype(colours.dtype)
    return np.tensordot(_LUMA / (1 << 16), colours[:3], 1).astype(colours.dtype)


def compute_palette_luma(dataset: DatasetReader) -> np.ndarray:
    """Return the luma of each entry of a raster's palette."""
    return compute_luma(np.array(list(dataset.colormap(1).values()), np.uint8).T)


def write_picture(path: StrPath, pixels: np.ndarray) -> None:
    """Write (H, W) or (H, W, 3) pixels atomically, in the format that the suffix names; True is 255.

    Examples
    --------
    >>> write_picture("mask.png", np.array([[False, True]]))
    >>> read_picture("mask.png")
    array([[  0, 255]], dtype=uint8)
    """
    suffix = Path(path).suffix.lower()
    if suffix not in _SAVE_OPTIONS:
        raise ValueError(f"{path}: must end in one of {', '.join(_SAVE_OPTIONS)}; got {suffix!r}")
    if pixels.dtype == bool:
        pixels = pixels.view(np.uint8) * np.uint8(255)
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, **_SAVE_OPTIONS[suffix])
    write_bytes(path, encoded.getbuffer())


@contextmanager
def _open_image(path: StrPath) -> Iterator[ImageFile.ImageFile | DatasetReader]:
    """Open an image with Pillow, or with GDAL if Pillow would alter its values."""
    with open(path, "rb") as file:  # noqa: PTH123
        file_format = _FORMATS.get(file.read(2))
        if file_format is None:
            raise ValueError(f"{path}: is not a PNG, JPEG, BMP or TIFF image")
        try:
            pillow_image = _open_with_pillow(file, file_format)
            with pillow_image or gdal.open_raster(
                str(Path(path).absolute()), [file_format.gdal_driver]
            ) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(
                        f"{image.width} x {image.height} pixels exceeds the limit of {MAX_PIXELS:,}"
                    )
                if (
                    image.width * image.height
                    > file_format.max_pixels_per_byte * os.fstat(file.fileno()).st_size
                ):
                    raise ValueError(f"the file is too short for {image.width} x {image.height} pixels")
                yield image
        except _PILLOW_ERRORS as error:
            reason = (
                str(error) if str(error).startswith("cannot") else f"cannot be read as an image ({error})"
            )
            raise ValueError(f"{path}: {reason}") from None


def _open_with_pillow(file: IO[bytes], file_format: _Format) -> ImageFile.ImageFile | None:
    file.seek(0)
    header = file.read(_PNG_DEPTH_BYTE + 1)
    file.seek(0)
    try:
        image = file_format.pillow_class(file)
    except _PILLOW_ERRORS as error:  # over Pillow's size limit, an unsupported variant, or corrupt
        if gdal.is_installed():
            return None
        raise ValueError(
            f"cannot be read by Pillow ({error}); if it is not corrupt, {format_install_hint('geo')}"
        ) from None
    channels = len(image.getbands())
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        tags = image.tag_v2
        is_high_depth = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8
        # Pillow drops a TIFF's extra bands, and swaps the bytes of some compressed samples twice.
        drops_bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) != channels
        swaps_twice = (
            header.startswith(b"MM") and image.info["compression"] != "raw" and image.mode in ("I", "F")
        )
        is_large = image.width * image.height > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
        if drops_bands or swaps_twice or (is_large and gdal.is_installed()):
            return None
    else:
        is_high_depth = image.format == "PNG" and header[_PNG_DEPTH_BYTE] > 8
    return None if is_high_depth and channels > 1 else image  # Pillow would keep 8 bits of each colour


def _decode_raster_bands(dataset: DatasetReader) -> DecodedImage:
    stored = dataset.read()
    if dataset.colorinterp[0].name == "palette":
        bands, valid = compute_palette_luma(dataset)[stored[:1]], None
    else:
        bands, valid = convert_channels_to_bands(stored)
    if dataset.nodata is not None:
        is_data = (stored != dataset.nodata).any(axis=0)
        valid = is_data if valid is None else valid & is_data
    return DecodedImage(bands, valid)


def _get_declared_fill(image: Image.Image) -> float | None:
    """The grey level that means no data: a PNG's transparent one, or the value in GDAL's TIFF tag."""
    if isinstance(image, TiffImagePlugin.TiffImageFile) and _NODATA_TAG in image.tag_v2:
        return float(image.tag_v2[_NODATA_TAG])
    transparent_level = image.info.get("transparency")
    return transparent_level if isinstance(transparent_level, int) else None


def _get_stored_dtype(image: Image.Image, dtype: np.dtype) -> np.dtype:
    """Pillow has no signed 8-bit or unsigned 32-bit mode, and keeps such TIFF samples' bits in the other."""
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode in ("L", "I"):
        signed = image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 2
        return np.dtype(f"{'i' if signed else 'u'}{dtype.itemsize}")
    return dtype.newbyteorder("=")
