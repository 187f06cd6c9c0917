"""Range reads of s3:// and az:// objects through GDAL, which resolves the credentials and the endpoint."""

import ctypes
import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor

from sarcfar._base.extras import require_module
from sarcfar.scene._io.http_ranges import RequestError, Revision

GDAL_PREFIXES = {"s3": "/vsis3/", "az": "/vsiaz/"}
_SETTINGS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_HTTP_MAX_RETRY": "3",
    "GDAL_HTTP_RETRY_DELAY": "1",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_TIMEOUT": "600",
}
# The calling thread is inside `gdal.open_raster`, which disables GDAL's network access for that thread.
_executor = ThreadPoolExecutor(8, "sarcfar-storage")


def fetch_object_range(address: str, start: int, stop: int, accepts_charges: bool) -> tuple[bytes, Revision]:
    """Return bytes [`start`, `stop`) of an object, and its size."""
    scheme, _, key = address.partition("://")
    settings = _SETTINGS | ({"AWS_REQUEST_PAYER": "requester"} if accepts_charges else {})
    return _executor.submit(_read_range, GDAL_PREFIXES[scheme] + key, start, stop, settings).result()


def _read_range(name: str, start: int, stop: int, settings: dict[str, str]) -> tuple[bytes, Revision]:
    library = _load_library()
    with require_module("rasterio", "geo").Env(**settings):
        library.VSIErrorReset()
        handle = ctypes.c_void_p(library.VSIFOpenExL(name.encode(), b"rb", True))
        if not handle:
            reason = library.VSIGetLastErrorMsg().decode(errors="replace")
            reason = re.split(r"[?\n]", reason)[0]  # a URL's query may contain a token
            raise RequestError(
                f"cannot be read ({reason or 'not found'}); check the credentials and the endpoint"
            )
        try:
            library.VSIFSeekL(handle, ctypes.c_uint64(0), os.SEEK_END)
            size = library.VSIFTellL(handle)
            buffer = ctypes.create_string_buffer(count := max(min(stop, size) - start, 0))
            library.VSIFSeekL(handle, ctypes.c_uint64(start), os.SEEK_SET)
            if library.VSIFReadL(buffer, ctypes.c_size_t(1), ctypes.c_size_t(count), handle) != count:
                raise RequestError(f"the request for bytes {start} to {stop} failed")
            return buffer.raw, Revision(size, None)
        finally:
            library.VSIFCloseL(handle)


@functools.cache
def _load_library() -> ctypes.CDLL:
    """Return the GDAL that rasterio links to. rasterio has no binding for reading a file's bytes."""
    library = ctypes.CDLL(require_module("rasterio._env", "geo").__file__)
    if not hasattr(library, "VSIFOpenExL"):
        raise RequestError("s3 and az URLs need Linux or macOS; use a catalog with https assets")
    library.VSIFOpenExL.restype, library.VSIGetLastErrorMsg.restype = ctypes.c_void_p, ctypes.c_char_p
    library.VSIFTellL.restype, library.VSIFReadL.restype = ctypes.c_uint64, ctypes.c_size_t
    return library
