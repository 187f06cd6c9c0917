"""The images that are timed: simulated seas, or the user's own images."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sarcfar import simulate
from sarcfar._base.errors import format_count
from sarcfar._base.pixels import Nodata, PixelFormat, to_power
from sarcfar._bench.formatting import format_shape
from sarcfar.pictures import list_images
from sarcfar.scene._formats import gdal_rasters
from sarcfar.scene._inputs import whole_files

TYPES = ("uint8", "uint16", "float32")
SHAPES = ((256, 256), (800, 800), (4096, 4096), (64, 256, 256))

# Baselines need some 40 bytes a pixel, and seconds for each call on the largest.
MAX_SIDE = 4096
MAX_IMAGE_COUNT = 100
MAX_PIXEL_COUNT = 2**25


class Case(NamedTuple):
    """One row of results: amplitudes of one type, which are searched one array at a time."""

    name: str
    images: Sequence[np.ndarray]
    nodata: Nodata = None

    @property
    def dtype(self) -> str:
        return self.images[0].dtype.name


def simulate_sea(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Rayleigh amplitude with ships and no zero."""
    amplitude = _simulate_unit_sea(shape) * (25 if dtype == "uint8" else 200) + 1
    return (amplitude if dtype.startswith("float") else amplitude.clip(0, np.iinfo(dtype).max)).astype(dtype)


@functools.lru_cache(maxsize=2)
def _simulate_unit_sea(shape: tuple[int, ...]) -> np.ndarray:
    *batch, height, width = shape
    ship_count = min(height * width // 12_000, 100)
    seas = [
        simulate.sea((height, width), ship_count, seed=seed).image for seed in range(min(math.prod(batch), 8))
    ]
    return np.resize(np.sqrt(seas), shape)


def simulate_cases() -> Iterator[Case]:
    """Seas of each size and type."""
    for shape in SHAPES:
        for dtype in TYPES:
            yield Case(format_shape(shape), [simulate_sea(shape, dtype)])


def list_input_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, else the first MAX_IMAGE_COUNT images in that directory."""
    if not path.is_dir():
        return [path]
    if files := list_images(path, gdal_rasters.DRIVERS):
        return files[:MAX_IMAGE_COUNT]
    raise ValueError(f"{path}: contains no image at its top level")


def read_cases(path: Path, scale: str | None) -> Iterator[Case]:
    """An image, or a directory's images together: in their own type, and in each wider one."""
    images: list[np.ndarray] = []
    for file in list_input_files(path):
        if sum(image.size for image in images) < MAX_PIXEL_COUNT:
            images.append(_read_amplitude(file, scale))
    min_dtype_index = max(TYPES.index(image.dtype.name) for image in images)
    size_label = format_count(len(images), "image") if path.is_dir() else format_shape(images[0].shape)
    for dtype in TYPES[min_dtype_index:]:
        # Black is data in 8-bit images, whatever type they are widened to.
        nodata = 0 if min_dtype_index else None
        yield Case(f"{path.resolve().name}, {size_label}", [image.astype(dtype) for image in images], nodata)


def _read_amplitude(file: Path, scale: str | None) -> np.ndarray:
    """The center crop of the first band as amplitude, which the baselines require; nodata is 0."""
    bands = whole_files.read_bands(file, scale=scale)
    scale = bands.scale or "amplitude"  # the scale does not affect the timing, and masks are discarded
    top, left = (max(side - MAX_SIDE, 0) // 2 for side in bands.pixels.shape[1:])
    center = np.s_[top : top + MAX_SIDE, left : left + MAX_SIDE]
    pixels, valid = bands.pixels[0][center], None if bands.valid is None else bands.valid[center]
    if pixels.dtype.name in TYPES[:2] and scale == "amplitude":
        return pixels if valid is None else pixels * valid
    power = to_power(pixels, PixelFormat.from_dtype(pixels.dtype, scale, "auto"), valid)
    with np.errstate(over="ignore"):
        return np.nan_to_num(np.sqrt(power).astype("float32"), posinf=0)
