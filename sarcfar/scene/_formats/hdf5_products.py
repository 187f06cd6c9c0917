"""Reader for geocoded HDF5 products: OPERA CSLC, and NISAR GCOV and GSLC."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.tiles import Window
from sarcfar.scene._formats import array_scenes, gdal_rasters, name_parsing
from sarcfar.scene._georeferencing.geolocation import AffineGeolocator
from sarcfar.scene._io.file_access import File, LocalFile
from sarcfar.scene._io.pixel_stores import Patch, Store
from sarcfar.scene._scene import Channel, OpenRequest, Scene

if TYPE_CHECKING:
    import h5py

_MAGIC = b"\x89HDF\r\n\x1a\n"
# NISAR's frequency A has the finer resolution.
_GRID_GROUPS = (
    "data",
    *(
        f"science/{band}SAR/{product}/grids/frequency{frequency}"
        for frequency in "AB"
        for band in "LS"
        for product in ("GCOV", "GSLC")
    ),
)
_COORDINATE_NAMES = (("y_coordinates", "x_coordinates"), ("yCoordinates", "xCoordinates"))
_TIME_NAMES = (
    "identification/zero_doppler_start_time",
    *(f"science/{band}SAR/identification/zeroDopplerStartTime" for band in "LS"),
)
# A complex channel such as VV, or a diagonal covariance term such as VVVV, which is its power.
_LAYER_NAME = re.compile(r"([HVRL][HV])(\1)?")


def matches_format(file: File) -> bool:
    if not (isinstance(file, LocalFile) and file.suffix in (".h5", ".hdf5", ".he5") and file.is_file()):
        return False
    return file.read_head(len(_MAGIC)) == _MAGIC


def list_files(file: File) -> list[File]:
    return gdal_rasters.list_files(file)


def open_file(file: File, request: OpenRequest) -> Scene:
    """Open a product's polarisations. GDAL opens any other HDF5 file."""
    with _open_hdf5(file) as root:
        for group in filter(None, map(root.get, _GRID_GROUPS)):
            coordinate_names = next((pair for pair in _COORDINATE_NAMES if _contains_all(group, pair)), None)
            if coordinate_names and (channels := _create_channels(file, group)):
                shape = group[channels[0].name].shape
                geo = _read_geolocator(group, coordinate_names, shape) if request.georeference else None
                start = _read_start_time(root) or name_parsing.parse_start_time(file.path.name)
                return Scene(shape, channels, geo, start_time=start)
    return gdal_rasters.open_file(file, request)


class Hdf5Store(Store):
    """Two-dimensional datasets of one file. Reopening it for each read makes the store picklable."""

    def __init__(self, file: File, dataset_names: Sequence[str]) -> None:
        self._file, self._dataset_names = file, dataset_names

    def read_patches(self, indexes: Sequence[int], window: Window, slot: int | None = None) -> list[Patch]:
        with _open_hdf5(self._file) as root:
            stored = [root[self._dataset_names[index - 1]][window.slices] for index in indexes]
        return [(_to_native(pixels), None) for pixels in stored]


@contextmanager
def _open_hdf5(file: File) -> Iterator[h5py.File]:
    try:
        with require_module("h5py", "geo").File(file.path, "r", locking=False) as root:
            yield root
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"cannot be read as HDF5 ({error})") from None


def _contains_all(group: h5py.Group | h5py.Dataset, names: Sequence[str]) -> bool:
    return hasattr(group, "keys") and all(name in group for name in names)


def _to_native(pixels: np.ndarray) -> np.ndarray:
    """Convert to the native byte order, and pairs of half-precision floats to complex64."""
    if pixels.dtype.names == ("r", "i"):
        return pixels["r"].astype(np.float32) + np.complex64(1j) * pixels["i"]
    return pixels.astype(np.result_type(pixels.dtype, np.float32), copy=False)


def _create_channels(file: File, group: h5py.Group) -> tuple[Channel, ...]:
    # Co-polarised layers come first, as in the other formats.
    names = sorted(filter(_LAYER_NAME.fullmatch, group), key=lambda name: (name[0] != name[1], name))
    store, channels = Hdf5Store(file, [f"{group.name}/{name}" for name in names]), []
    for number, name in enumerate(names, 1):
        layer = group[name]
        if getattr(layer, "ndim", 0) != 2 or layer.shape != group[names[0]].shape:
            raise ValueError(f"{layer.name} is not an image of the same shape as {names[0]}")
        if layer.file != group.file or layer.is_virtual or layer.external:
            raise ValueError(f"{layer.name} is stored in another file; pass that file")
        dtype = _to_native(np.empty(0, layer.dtype)).dtype
        scale = "intensity" if len(name) == 4 and dtype.kind == "f" else None
        channel = Channel(store, number, dtype, name[:2], scale=scale, name=name)
        fill = np.ravel(layer.attrs.get("_FillValue", np.nan))[0] if dtype.kind == "f" else None
        channels.append(channel.add_fill_value(None if fill is None else float(fill)))
    return tuple(channels)


def _read_geolocator(
    group: h5py.Group, coordinate_names: Sequence[str], shape: tuple[int, int]
) -> AffineGeolocator:
    pyproj, projection = require_module("pyproj", "geo"), group["projection"]
    axes = [group[name][()] for name in coordinate_names]
    if [np.shape(axis) for axis in axes] != [(side,) for side in shape]:
        raise ValueError(f"the lengths of {' and '.join(coordinate_names)} differ from its shape {shape}")
    (top, y_step), (left, x_step) = map(array_scenes.compute_origin_and_step, axes, coordinate_names)
    try:
        crs = pyproj.CRS.from_epsg(int(np.ravel(projection.attrs.get("epsg_code", projection[()]))[0]))
    except pyproj.exceptions.CRSError as error:
        raise ValueError(f"its CRS cannot be read ({error})") from None
    return AffineGeolocator(
        shape, require_module("rasterio", "geo").Affine(x_step, 0, left, 0, y_step, top), crs
    )


def _read_start_time(root: h5py.File) -> datetime | None:
    texts = (np.ravel(root[name].asstr()[()])[0] for name in _TIME_NAMES if name in root)
    return next(filter(None, map(name_parsing.parse_time, texts)), None)
