"""Listing and reading the members of zip, tar and gzip files."""

from __future__ import annotations

import functools
import io
import os
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import NamedTuple

from sarcfar._base.extras import require_module
from sarcfar._base.zip_members import translate_archive_errors
from sarcfar.scene._io import decompression
from sarcfar.scene._io.decompression import ByteRange, Decoder, Inflater, SeekableStream, update_crc32
from sarcfar.scene._io.file_access import File, ProgressCallback, read_range

ZIP_MAGIC = b"PK\x03\x04"
_DEFLATE64 = 9  # what Windows uses for large files
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_GZIP_TRAILER = struct.Struct("<II")
_CRC_BLOCK_BYTES = 1 << 20


class ArchiveEntry(NamedTuple):
    """One file in an archive."""

    name: str
    size: int
    is_compressed: bool
    open_contents: Callable[[], MemberContents]


def list_members(file: File) -> list[ArchiveEntry]:
    """Return the entries of an archive. The suffix of `file` selects the format, which defaults to zip."""
    format_name = {".tar": "tar", ".gz": "gzip", ".tgz": "gzip"}.get(file.suffix, "zip")
    with translate_archive_errors(format_name):
        return {"tar": _list_tar, "gzip": _list_gzip, "zip": _list_zip}[format_name](file)


def _list_zip(file: File) -> list[ArchiveEntry]:
    with file.open_stream() as stream, zipfile.ZipFile(stream) as archive:
        return [
            ArchiveEntry(
                info.filename,
                info.file_size,
                info.compress_type != zipfile.ZIP_STORED,
                functools.partial(_open_zip_member, file, info),
            )
            for info in archive.infolist()
        ]


def _open_zip_member(file: File, info: zipfile.ZipInfo) -> MemberContents:
    if info.flag_bits & 1:
        raise ValueError("has a password; extract the zip first")
    start = max(info.header_offset, 0)
    header = read_range(file, start, start + _LOCAL_HEADER.size)
    if len(header) < _LOCAL_HEADER.size or not header.startswith(ZIP_MAGIC):
        raise ValueError(f"is damaged (no local header at offset {start})")
    start += _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header)[1:])
    compressed = ByteRange(file, start, start + info.compress_size)
    if info.compress_type == zipfile.ZIP_STORED:
        return UncompressedMember(compressed, info.CRC)

    def create_decoder() -> Decoder:
        if info.compress_type == zipfile.ZIP_DEFLATED:
            return Inflater(compressed, decompression.RAW_DEFLATE)
        if info.compress_type == _DEFLATE64:
            return decompression.BlockDecoder(
                compressed, require_module("inflate64", "geo").Inflater().inflate
            )
        archive_reader = MemberReader(
            UncompressedMember(ByteRange(file, 0, file.get_size())), file.path
        )  # needs no closing
        try:
            return decompression.StreamDecoder(zipfile.ZipFile(archive_reader).open(info))
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise ValueError(f"cannot be decompressed ({error})") from None

    return SeekableStream(create_decoder, info.file_size, info.CRC)


def _list_tar(file: File) -> list[ArchiveEntry]:
    with file.open_stream() as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        byte_ranges = {
            info.name: ByteRange(file, info.offset_data, info.offset_data + info.size)
            for info in archive
            if info.isreg() and not info.issparse()
        }
    return [
        ArchiveEntry(
            name, byte_range.stop - byte_range.start, False, functools.partial(UncompressedMember, byte_range)
        )
        for name, byte_range in byte_ranges.items()
    ]


def _list_gzip(file: File) -> list[ArchiveEntry]:
    """The trailer stores the size modulo 4 GB, so a larger file fails its CRC check."""
    end = file.get_size()
    crc, size = _GZIP_TRAILER.unpack(read_range(file, max(end - _GZIP_TRAILER.size, 0), end))
    create_decoder = functools.partial(Inflater, ByteRange(file, 0, end), decompression.GZIP)
    name = f"{file.path.stem}.tar" if file.suffix == ".tgz" else file.path.stem
    return [ArchiveEntry(name, size, True, functools.partial(SeekableStream, create_decoder, size, crc))]


class UncompressedMember:
    """A stored member. It is read directly, and verifying its CRC takes a separate pass."""

    def __init__(self, byte_range: ByteRange, crc: int | None = None) -> None:
        self.size, self._byte_range, self._crc = byte_range.stop - byte_range.start, byte_range, crc
        self._is_verified = crc is None

    def read_into(self, out: memoryview, offset: int) -> None:
        with self._byte_range.file.open_stream() as stream:
            stream.seek(self._byte_range.start + offset)
            if stream.readinto(out) < len(out):  # type: ignore[attr-defined]
                raise ValueError(f"is damaged (truncated: expected {len(out)} bytes at offset {offset})")

    def verify_crc(self, on_step: ProgressCallback) -> None:
        if self._is_verified:
            return
        crc, block = 0, memoryview(bytearray(_CRC_BLOCK_BYTES))
        for offset in range(0, self.size, _CRC_BLOCK_BYTES):
            on_step()
            self.read_into(part := block[: self.size - offset], offset)
            crc = update_crc32(part, crc)
        if crc != self._crc:
            raise ValueError(f"is damaged (CRC mismatch: expected {self._crc:08x}, got {crc:08x})")
        self._is_verified = True


MemberContents = UncompressedMember | SeekableStream


class MemberReader(io.RawIOBase):
    """A read position in a member. If `errors` is a list, exceptions are appended to it, not raised."""

    def __init__(
        self, contents: MemberContents, path: PurePath, errors: list[Exception] | None = None
    ) -> None:
        self._contents, self._path, self._errors, self._offset = contents, path, errors, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = max(offset + (0, self._offset, self._contents.size)[whence], 0)
        return self._offset

    def read(self, count: int = -1) -> bytes:
        remaining = max(self._contents.size - self._offset, 0)
        data = bytearray(remaining if count < 0 else min(count, remaining))
        return bytes(data) if self.readinto(data) else b""

    def readinto(self, buffer: bytearray | memoryview) -> int:  # type: ignore[override]
        out = memoryview(buffer).cast("B")[: max(self._contents.size - self._offset, 0)]
        try:
            with prefix_member_errors(self._path):
                self._contents.read_into(out, self._offset)
        except (ValueError, OSError) as error:
            if self._errors is None:
                raise
            self._errors.append(error)
            return 0
        self._offset += len(out)
        return len(out)


@contextmanager
def prefix_member_errors(path: PurePath) -> Iterator[None]:
    """Prefix the member's name to each `ValueError` raised in the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot be read: its member {path.name} {error}") from None
