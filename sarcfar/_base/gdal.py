"""Open rasters with GDAL, with its network access disabled and errors converted to `ValueError`."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

from sarcfar._base.extras import require_module

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

BLOCK_CACHE_BYTES = 64 << 20

_SETTINGS = {
    # GDAL's threads are not fork-safe, and tiles are already read in parallel.
    "GDAL_NUM_THREADS": "1",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "YES",
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    # Truncating a memory-mapped file terminates the process with SIGBUS.
    "GTIFF_VIRTUAL_MEM_IO": "NO",
}
# The first option disables GDAL's network file systems. The second makes its other requests fail before they
# connect, since curl does not support that proxy scheme.
_OFFLINE = {"CPL_VSIL_CURL_ALLOWED_FILENAME": "none", "GDAL_HTTP_PROXY": "offline://none"}
_INDIRECT_DRIVERS = {
    *("DAAS", "EEDA", "EEDAI", "HTTP", "NGW", "OGCAPI", "PLMOSAIC", "PostGISRaster", "WCS", "WMS", "WMTS"),
    *("DERIVED", "GTI", "KMLSUPEROVERLAY", "MEM", "MRF", "STACIT", "STACTA"),
}
_warning_filter_lock = threading.Lock()


@functools.cache
def is_installed() -> bool:
    """Return whether rasterio can be imported."""
    return importlib.util.find_spec("rasterio") is not None


@contextmanager
def open_raster(
    name: str,
    drivers: Sequence[str],
    settings: Mapping[str, str | int] | None = None,
    *,
    opener: object = None,
) -> Iterator[DatasetReader]:
    """Yield the GDAL dataset `name`, opened by one of `drivers` with the configuration options `settings`.

    `opener` is a `rasterio.abc.FileContainer` that serves the files; it uses only the first driver.
    """
    rasterio = require_module("rasterio", "geo")
    with translate_gdal_errors(), _configure_thread(_SETTINGS | _OFFLINE | dict(settings or {})):
        with suppress_georeferencing_warning():
            if opener is None:
                dataset = rasterio.io.DatasetReader(name, driver=list(drivers))
            else:
                dataset = rasterio.open(name, driver=drivers[0], opener=opener)
        with ExitStack() as stack:
            stack.enter_context(dataset)
            try:
                yield dataset
            finally:
                # Closing unregisters `opener` from a table that GDAL reads without a lock as it opens a file.
                with _warning_filter_lock if opener else nullcontext():
                    stack.close()


@contextmanager
def _configure_thread(settings: Mapping[str, object]) -> Iterator[None]:
    """Apply `settings` to this thread only. On the main thread, `rasterio.Env` sets them globally."""
    library = _load_gdal_library()
    local = {key: value for key, value in settings.items() if library and key != "GDAL_CACHEMAX"}
    shared = {key: value for key, value in settings.items() if key not in local}
    with require_module("rasterio", "geo").Env(**shared), ExitStack() as stack:
        for key, value in local.items():
            assert library
            previous = library.CPLGetThreadLocalConfigOption(key.encode(), None)
            stack.callback(library.CPLSetThreadLocalConfigOption, key.encode(), previous)
            library.CPLSetThreadLocalConfigOption(key.encode(), str(value).encode())
        yield


@functools.cache
def _load_gdal_library() -> ctypes.CDLL | None:
    """Return the GDAL that rasterio links to, or None on Windows, which does not resolve its symbols."""
    library = ctypes.PyDLL(require_module("rasterio._env", "geo").__file__)
    if not hasattr(library, "CPLGetThreadLocalConfigOption"):
        return None
    library.CPLGetThreadLocalConfigOption.restype = ctypes.c_char_p
    return library


def list_subdatasets(dataset: DatasetReader) -> list[str]:
    """Return GDAL's names of the subdatasets of `dataset`, such as TIFF pages or NetCDF variables."""
    tags = dataset.tags(ns="SUBDATASETS")
    return [tags[key] for k in range(len(tags)) if (key := f"SUBDATASET_{k + 1}_NAME") in tags]


def open_subdataset(dataset: DatasetReader, index: int) -> DatasetReader:
    """Open subdataset `index`. Call this inside the `open_raster` block of `dataset`."""
    with suppress_georeferencing_warning():
        return require_module("rasterio", "geo").io.DatasetReader(list_subdatasets(dataset)[index])


@functools.cache
def list_local_drivers() -> tuple[str, ...]:
    """Return GDAL's drivers, except those whose files only reference other data sources."""
    with require_module("rasterio", "geo").Env() as environment:
        return tuple(name for name in environment.drivers() if name not in _INDIRECT_DRIVERS)


@contextmanager
def suppress_georeferencing_warning() -> Iterator[None]:
    """Suppress rasterio's `NotGeoreferencedWarning` in the block."""
    # Warning filters are shared by all threads, so only one at a time may change them.
    with _warning_filter_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", require_module("rasterio", "geo").errors.NotGeoreferencedWarning)
        yield


@contextmanager
def translate_gdal_errors(message: str = "cannot be read as a raster") -> Iterator[None]:
    """Convert rasterio's exceptions to a `ValueError` with `message` and GDAL's root cause."""
    rasterio = require_module("rasterio", "geo")
    try:
        yield
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError, rasterio._err.CPLE_BaseError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(f"{message} ({cause})") from None
    except UnicodeEncodeError:
        raise ValueError(f"{message} (GDAL needs a path in UTF-8; rename it)") from None
