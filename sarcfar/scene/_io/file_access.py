"""One interface for local and remote files. `archives` implements it for archive members."""

# pathlib raises for a name that is too long, and its overhead equals the decoding time of a small image.
# ruff: noqa: PTH112, PTH113, PTH116, PTH123, PTH208

from __future__ import annotations

import abc
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from sarcfar._base import gdal
from sarcfar._base.extras import require_module
from sarcfar.scene._io.http_ranges import RemoteFile, RemoteReader, fetch_range

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

TRUNCATED_MESSAGE = "cannot be read: the file is truncated; its download may be incomplete"
_MAX_METADATA_BYTES = 256 << 20

ProgressCallback = Callable[[], object]
"""A callback invoked every few megabytes of a long verification. It may raise to cancel it."""


class File(abc.ABC):
    """A file or a directory in any storage. Instances are thread-safe and picklable."""

    path: PurePath
    """The path, whose components are parsed for metadata such as the polarisation."""

    @functools.cached_property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def is_sequential(self) -> bool:
        """Whether sequential reads are much cheaper than random access."""
        return False

    def replace_path(self, path: PurePath) -> File:
        """Return the file at `path` in the same storage."""
        raise NotImplementedError

    @property
    def parent(self) -> File:
        return self.replace_path(self.path.parent)

    def __truediv__(self, name: str) -> File:
        return self.replace_path(self.path / name)

    @abc.abstractmethod
    def is_file(self) -> bool: ...

    def is_dir(self) -> bool:
        return False

    def has_sidecar(self, suffix: str) -> bool:
        """Return whether a file exists whose name is this file's full name plus `suffix`."""
        return (self.parent / (self.path.name + suffix)).is_file()

    def list_children(self) -> list[File]:
        """Return the sorted, non-hidden entries of this directory; an empty list for a file."""
        return []

    def list_descendants(self, depth: int = 4) -> list[File]:
        """Return the files in this directory, recursing at most `depth` levels."""
        files = []
        for child in self.list_children() if depth else []:
            files += child.list_descendants(depth - 1) if child.is_dir() else [child]
        return files

    def find_child(self, name: str) -> File:
        """Return the entry that matches the lower-case `name` case-insensitively."""
        return next((file for file in self.list_children() if file.path.name.lower() == name), self / name)

    def open_stream(self) -> IO[bytes]:
        raise NotImplementedError

    def get_size(self) -> int:
        with self.open_stream() as stream:
            return stream.seek(0, os.SEEK_END)

    def read_head(self, byte_count: int) -> bytes:
        """Return the first `byte_count` bytes."""
        with self.open_stream() as stream:
            return stream.read(byte_count)

    def read_metadata(self) -> bytes:
        """Return the full contents of a metadata file."""
        if (size := self.get_size()) > _MAX_METADATA_BYTES:
            raise ValueError(f"{self.path.name} has {size:,} bytes; the limit is {_MAX_METADATA_BYTES:,}")
        return self.read_head(size)

    @abc.abstractmethod
    def open_raster(
        self, drivers: Sequence[str], **settings: str | int
    ) -> AbstractContextManager[DatasetReader]:
        """Open the file with one of the GDAL `drivers`, using the configuration options `settings`."""


@dataclass(frozen=True)
class LocalFile(File):
    """A local file or directory. `path` is absolute."""

    path: Path

    def replace_path(self, path: PurePath) -> LocalFile:
        return LocalFile(Path(path))

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def has_sidecar(self, suffix: str) -> bool:
        return os.access(f"{self.path}{suffix}", os.F_OK)

    def list_children(self) -> list[File]:
        names = os.listdir(self.path) if self.is_dir() else []
        return [LocalFile(self.path / name) for name in sorted(names) if not name.startswith(".")]

    def open_stream(self) -> IO[bytes]:
        return open(self.path, "rb")

    def open_raster(
        self, drivers: Sequence[str], **settings: str | int
    ) -> AbstractContextManager[DatasetReader]:
        return gdal.open_raster(str(self.path), drivers, settings)


@dataclass(frozen=True)
class Url(File):
    """A raster on a web server. The query often contains an access token, so it is never displayed.

    An instance reads the revision that its first request finds, and raises if the file changes later.
    """

    address: str

    @property
    def path(self) -> PurePosixPath:  # type: ignore[override]
        return PurePosixPath(unquote(urlsplit(self.address).path))

    def __str__(self) -> str:
        parts = urlsplit(self.address)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    __repr__ = __str__

    def is_file(self) -> bool:
        return True

    @functools.cached_property
    def _remote_file(self) -> RemoteFile:
        return RemoteFile(functools.partial(fetch_range, self.address))

    def open_stream(self) -> IO[bytes]:
        return RemoteReader(self._remote_file)  # type: ignore[return-value]

    @contextmanager
    def open_raster(self, drivers: Sequence[str], **settings: str | int) -> Iterator[DatasetReader]:
        name = self.path.name or "raster"
        container = _RemoteContainer(self._remote_file, name)
        try:
            with gdal.open_raster(f"/{name}", drivers, settings, opener=container) as dataset:
                yield dataset
        finally:
            if container.errors:
                raise container.errors[0] from None


class _RemoteContainer:
    """A directory with one remote file, as rasterio's `MultiByteRangeResourceContainer`."""

    def __init__(self, file: RemoteFile, name: str) -> None:
        require_module("rasterio.abc", "geo").MultiByteRangeResourceContainer.register(_RemoteContainer)
        self._file, self._name = file, name
        self.errors: list[BaseException] = []

    def open(self, path: str, mode: str = "rb", **_: object) -> RemoteReader:
        if not self.isfile(path):
            raise FileNotFoundError(path)
        return RemoteReader(self._file, self.errors)

    def isfile(self, path: str) -> bool:
        return path.lstrip("/") == self._name

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        return [self._name]

    def mtime(self, path: str) -> int:
        return 0

    def size(self, path: str) -> int:
        return self._file.revision.size


class FileSignature(NamedTuple):
    """The size and modification time of a file, for change detection. `size` is -1 if it is missing."""

    path: str
    size: int
    modified_ns: int

    @classmethod
    def from_path(cls, path: Path | str) -> FileSignature:
        try:
            file_stat = os.stat(path)
        except OSError:
            return cls(str(path), -1, 0)
        return cls(str(path), file_stat.st_size, file_stat.st_mtime_ns)


def read_range(file: File, start: int, stop: int) -> bytes:
    """Return bytes [`start`, `stop`) of `file`, or fewer at the end of the file."""
    with file.open_stream() as stream:
        stream.seek(start)
        return stream.read(max(stop - start, 0))
