"""Random access to one long compressed stream, such as a zip member or the only strip of a TIFF."""

from __future__ import annotations

import copy
import io
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, NamedTuple, Protocol

from sarcfar._base.extras import require_module
from sarcfar.scene._io.file_access import File, ProgressCallback, read_range

RAW_DEFLATE, ZLIB, GZIP = -15, 15, 31  # zlib's wbits values
_MIN_CHUNK_BYTES = 2 << 20
_MAX_CHUNK_COUNT = 1024
_CACHED_CHUNKS = 8  # enough for the rows that two tiles share
_CHUNKS_PER_CHECKPOINT = 4


class ByteRange(NamedTuple):
    """The bytes [`start`, `stop`) of a file."""

    file: File
    start: int
    stop: int

    def read_bytes(self, offset: int, count: int) -> bytes:
        return read_range(self.file, self.start + offset, min(self.start + offset + count, self.stop))


class ByteRangeReader(io.RawIOBase):
    """A `ByteRange` as a sequential file object."""

    def __init__(self, byte_range: ByteRange) -> None:
        self._range, self._consumed_bytes = byte_range, 0

    def read(self, count: int = -1) -> bytes:
        data = self._range.read_bytes(self._consumed_bytes, count if count >= 0 else self._range.stop)
        self._consumed_bytes += len(data)
        return data


class Decoder(Protocol):
    """Decompresses a stream from its start."""

    def read(self, count: int) -> bytes:
        """Return the next `count` bytes, or fewer at the end."""

    def create_checkpoint(self) -> Decoder | None:
        """Return an independent decoder at the current position, or None if that is unsupported."""


class Inflater:
    """Decodes deflate with the framing `RAW_DEFLATE` (zip), `ZLIB` (TIFF) or `GZIP`."""

    def __init__(self, compressed: ByteRange, framing: int) -> None:
        self._compressed, self._consumed_bytes, self._produced_bytes = compressed, 0, 0
        self._state = require_module("zlib_ng.zlib_ng", "geo").decompressobj(framing)

    def read(self, count: int) -> bytes:
        parts = []
        while count and not self._state.eof:
            # Read little more than is needed, because each checkpoint retains the unconsumed input.
            compressed = self._compressed.read_bytes(
                self._consumed_bytes, count * (self._consumed_bytes + 1) // (self._produced_bytes + 1) + 4096
            )
            parts.append(self._state.decompress(compressed, count))
            if not (compressed or parts[-1]):
                break
            self._consumed_bytes += len(compressed) - len(self._state.unconsumed_tail)
            self._produced_bytes += len(parts[-1])
            count -= len(parts[-1])
        return b"".join(parts)

    def create_checkpoint(self) -> Inflater:
        checkpoint = copy.copy(self)
        checkpoint._state = self._state.copy()
        return checkpoint


class BlockDecoder:
    """Wraps a library's incremental `decode` function. It has no checkpoints, so backward seeks are slow."""

    def __init__(self, compressed: ByteRange, decode: Callable[[bytes], bytes]) -> None:
        self._compressed, self._decode, self._buffer = ByteRangeReader(compressed), decode, bytearray()

    def read(self, count: int) -> bytes:
        while len(self._buffer) < count and (compressed := self._compressed.read(1 << 13)):
            self._buffer += self._decode(compressed)
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    def create_checkpoint(self) -> None:
        return None


class StreamDecoder(NamedTuple):
    """Wraps a library's decompressing file object. It has no checkpoints."""

    stream: IO[bytes]

    def read(self, count: int) -> bytes:
        return self.stream.read(count)

    def create_checkpoint(self) -> None:
        return None


class SeekableStream:
    """Random access to the `size` bytes of a compressed stream, verified against `crc` on the first pass.

    The stream is decoded in chunks. Recent chunks are cached and a checkpoint is saved every few chunks, so a
    backward seek costs little time and memory. A lock serializes the reads.
    """

    def __init__(self, create_decoder: Callable[[], Decoder], size: int, crc: int | None = None) -> None:
        self.size, self._create_decoder, self._crc = size, create_decoder, crc
        self._chunk_size = max(_MIN_CHUNK_BYTES, size // _MAX_CHUNK_COUNT)
        self._lock = threading.Lock()
        self._decoder: Decoder | None = None
        self._next_index = 0
        self._checkpoints: dict[int, Decoder] = {}
        self._cache: OrderedDict[int, bytes] = OrderedDict()
        self._verified_chunks, self._running_crc = 0, 0

    def read_into(self, out: memoryview, offset: int) -> None:
        """Fill `out` with the bytes from `offset`. The range must not exceed `size`."""
        copied = 0
        with self._lock:
            while copied < len(out):
                index, chunk_offset = divmod(offset + copied, self._chunk_size)
                part = memoryview(self._get_chunk(index))[chunk_offset : chunk_offset + len(out) - copied]
                out[copied : copied + len(part)] = part
                copied += len(part)

    def verify_crc(self, on_step: ProgressCallback) -> None:
        """Decode the unread remainder, and raise `ValueError` if the stream is corrupt."""
        while (offset := self._verified_chunks * self._chunk_size) < self.size:
            on_step()
            self.read_into(memoryview(bytearray(1)), offset)

    def _get_chunk(self, index: int) -> bytes:
        if index not in self._cache:
            decoder = self._seek_decoder(index)
            self._decoder = None  # a decoder that raises cannot be resumed
            while self._next_index <= index:
                self._decode_next_chunk(decoder)
            self._decoder = decoder
        self._cache.move_to_end(index)
        return self._cache[index]

    def _seek_decoder(self, index: int) -> Decoder:
        """Return the decoder at the nearest position at or before chunk `index`."""
        nearest = max((start for start in self._checkpoints if start <= index), default=0)
        if self._decoder is not None and nearest <= self._next_index <= index:
            return self._decoder
        self._next_index = nearest
        return (nearest and self._checkpoints[nearest].create_checkpoint()) or self._create_decoder()

    def _decode_next_chunk(self, decoder: Decoder) -> None:
        index = self._next_index
        needs_checkpoint = index % _CHUNKS_PER_CHECKPOINT == 0 and index not in self._checkpoints
        if needs_checkpoint and (checkpoint := decoder.create_checkpoint()):
            self._checkpoints[index] = checkpoint
        remaining = self.size - index * self._chunk_size
        try:
            chunk = decoder.read(min(self._chunk_size, remaining))
        except MemoryError:
            raise
        except Exception as error:  # each library has its own exception type
            raise ValueError(f"is damaged ({error})") from None
        if len(chunk) < min(self._chunk_size, remaining):
            actual_size = index * self._chunk_size + len(chunk)
            raise ValueError(f"is damaged (truncated stream: expected {self.size} bytes, got {actual_size})")
        if index == self._verified_chunks:
            crc = 0 if self._crc is None else update_crc32(chunk, self._running_crc)
            if len(chunk) == remaining and self._crc not in (None, crc):
                raise ValueError(f"is damaged (CRC mismatch: expected {self._crc:08x}, got {crc:08x})")
            self._verified_chunks, self._running_crc = index + 1, crc
        self._cache[index], self._next_index = chunk, index + 1
        if len(self._cache) > _CACHED_CHUNKS:
            self._cache.popitem(last=False)


def update_crc32(data: bytes | memoryview, running_crc: int) -> int:
    """Return `running_crc` updated with `data`."""
    return require_module("zlib_ng.zlib_ng", "geo").crc32(data, running_crc)
