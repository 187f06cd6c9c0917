"""Random access to a remote file through HTTP range requests.

GDAL's own HTTP client is not used. It writes the URL's query, which often holds a token, into its errors and
logs, caches responses for the life of the process, and reports a failed request as a corrupt file.
"""

from __future__ import annotations

import http.client
import io
import itertools
import logging
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sarcfar._base.extras import require_module

if TYPE_CHECKING:
    import requests

_BLOCK_BYTES = 32 << 10
_MAX_CACHED_BLOCKS = 1024
_TIMEOUTS_S = (30, 120)  # to connect, and between two received packets
_RETRY_DELAYS_S = (0.5, 1.0, 2.0)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")

_block_cache: OrderedDict[tuple[bytes, int], bytes] = OrderedDict()
_thread_state = threading.local()

for _logger_name in ("urllib3.connectionpool", "urllib3.connection"):  # their records contain the query
    logging.getLogger(_logger_name).addFilter(lambda _: not getattr(_thread_state, "is_requesting", False))


class Revision(NamedTuple):
    """The size and the ``Last-Modified`` or ``ETag`` header of a remote file, for change detection."""

    size: int
    validator: str | None


class RemoteFile:
    """The revision of a URL that was current when the instance was created. Thread-safe and picklable."""

    def __init__(self, fetch: Callable[[int, int], tuple[bytes, Revision]]) -> None:
        """`fetch` is `fetch_range` bound to an address, or another picklable function like it."""
        self._fetch, self._cache_key = fetch, os.urandom(16)
        _block_cache[self._cache_key, 0], self.revision = fetch(0, _BLOCK_BYTES)

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Return each byte range, clipped to the file. Consecutive uncached blocks take one request."""
        spans = [
            range(offset // _BLOCK_BYTES, -(-min(offset + size, self.revision.size) // _BLOCK_BYTES))
            for offset, size in zip(offsets, sizes, strict=True)
        ]
        blocks = self._load_blocks(sorted(set(itertools.chain(*spans))))
        return [
            b"".join(blocks[index] for index in span)[offset % _BLOCK_BYTES :][:size]
            for span, offset, size in zip(spans, offsets, sizes, strict=True)
        ]

    def _load_blocks(self, indices: list[int]) -> dict[int, bytes]:
        blocks = {index: _block_cache.get((self._cache_key, index), b"") for index in indices}
        missing = [index for index in indices if not blocks[index]]
        for _, group in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
            run = [index for _, index in group]
            stop = min((run[-1] + 1) * _BLOCK_BYTES, self.revision.size)
            data, revision = self._fetch(run[0] * _BLOCK_BYTES, stop)
            if revision != self.revision:
                raise RequestError("changed on the server while it was being read; run again")
            for k, index in enumerate(run):
                blocks[index] = data[k * _BLOCK_BYTES : (k + 1) * _BLOCK_BYTES]
                _block_cache[self._cache_key, index] = blocks[index]
        while len(_block_cache) > _MAX_CACHED_BLOCKS:
            _block_cache.popitem(last=False)
        return blocks


class RemoteReader(io.RawIOBase):
    """A seekable stream. Exceptions cannot cross GDAL, so `errors` collects them if it is given."""

    def __init__(self, file: RemoteFile, errors: list[BaseException] | None = None) -> None:
        self._file, self._errors, self._position = file, errors, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.revision.size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        out = memoryview(buffer).cast("B")
        (data,) = self.get_byte_ranges([self._position], [len(out)])
        out[: len(data)] = data
        self._position += len(data)
        return len(data)

    def get_byte_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Implement rasterio's `MultiByteRangeResource`."""
        try:
            if not self._errors:
                return self._file.read_ranges(offsets, sizes)
        except BaseException as error:
            if self._errors is None:
                raise
            self._errors.append(error)
        return [b""] * len(offsets)


class RequestError(ValueError):
    """A request failed. The file itself may be valid."""


class _TransientError(RequestError):
    """A request failed, and may succeed if it is repeated."""


def fetch_range(address: str, start: int, stop: int) -> tuple[bytes, Revision]:
    """Return bytes [`start`, `stop`) and the file's revision. No error message contains `address`."""
    for delay in _RETRY_DELAYS_S:
        try:
            return _request_range(address, start, stop)
        except _TransientError:
            time.sleep(delay)
    return _request_range(address, start, stop)


def _request_range(address: str, start: int, stop: int) -> tuple[bytes, Revision]:
    requests = require_module("requests", "geo")
    if getattr(_thread_state, "pid", None) != os.getpid():  # a forked process must not share connections
        _thread_state.session, _thread_state.pid = requests.Session(), os.getpid()
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    _thread_state.is_requesting = True
    try:
        with _thread_state.session.get(
            address, headers=headers, stream=True, timeout=_TIMEOUTS_S
        ) as response:
            return _parse_response(response, start, stop)
    except requests.RequestException as error:
        cause: BaseException = error
        while inner := cause.__cause__ or cause.__context__:
            cause = inner
        reason = getattr(cause, "strerror", None) or type(error).__name__
        is_permanent = isinstance(
            error, ValueError | requests.exceptions.SSLError | requests.TooManyRedirects
        )
        raise (RequestError if is_permanent else _TransientError)(f"the request failed ({reason})") from None
    finally:
        _thread_state.is_requesting = False


def _parse_response(response: requests.Response, start: int, stop: int) -> tuple[bytes, Revision]:
    status, headers = response.status_code, response.headers
    if status not in (200, 206):
        hint = "; the URL may need a token, or its token may have expired" * (status in (401, 403))
        message = f"the server returned HTTP {status} ({http.client.responses.get(status, 'unknown')}){hint}"
        raise (_TransientError if status in _TRANSIENT_STATUSES else RequestError)(message)
    content_range = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    length = headers.get("Content-Length", "")
    if status == 206 and content_range and int(content_range[1]) == start:
        size = int(content_range[2])
    elif status == 200 and not start and length.isdecimal() and int(length) <= stop:
        size = int(length)
    elif headers.get("Content-Type", "").startswith("text/html"):
        raise RequestError("the server returned a web page, not a raster; the URL may need a login")
    else:
        raise RequestError("the server does not support HTTP range requests; download the file")
    data, expected_count = response.content, max(min(stop, size) - start, 0)
    if len(data) != expected_count:
        raise _TransientError(f"the server returned {len(data)} bytes of a range of {expected_count}")
    return data, Revision(size, headers.get("Last-Modified") or headers.get("ETag"))
