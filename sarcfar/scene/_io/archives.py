"""Archive members as `File` objects, read without extraction and verified against their CRCs."""

from __future__ import annotations

import posixpath
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath, PurePosixPath
from typing import IO, TYPE_CHECKING

from sarcfar._base import gdal
from sarcfar._base.extras import require_module
from sarcfar._base.zip_members import is_data_member
from sarcfar.scene._io.archive_members import (
    ZIP_MAGIC,
    ArchiveEntry,
    MemberContents,
    MemberReader,
    list_members,
    prefix_member_errors,
)
from sarcfar.scene._io.file_access import File, ProgressCallback, Url

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

SUFFIXES = (".zip", ".tar", ".tgz", ".gz")
_NETCDF_MAGIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")


def has_archive_suffix(file: File) -> bool:
    """Return whether a directory entry has the suffix of an archive that may contain a scene."""
    return file.path.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz", ".tif.gz", ".tiff.gz"))


def is_archive(file: File) -> bool:
    """Return whether `file` has an archive's suffix or a zip's signature."""
    if isinstance(file, Url):
        if file.suffix in SUFFIXES:
            raise ValueError("is a remote archive, which does not support windowed reads; download it")
        return False
    return file.is_file() and (file.suffix in SUFFIXES or file.read_head(4) == ZIP_MAGIC)


class Archive:
    """A zip, tar or gzip file. Its members are in a virtual directory named after its stem."""

    def __init__(self, file: File, opened_members: Iterable[PurePath] = ()) -> None:
        self.file, self._lock = file, threading.Lock()
        self._contents: dict[PurePath, MemberContents] = {}
        self.root = Member(self, PurePosixPath("/", file.path.stem))
        self.entries: dict[PurePath, ArchiveEntry] = {}
        self.directories: dict[PurePath, set[PurePath]] = defaultdict(set)
        for entry in list_members(file):
            name = entry.name.replace("\\", "/")
            path = self.root.path / posixpath.normpath(f"/{name}").lstrip("/")
            if is_data_member(name):
                self.entries[path] = entry
                for ancestor in (path, *path.parents[:-2]):
                    self.directories[ancestor.parent].add(ancestor)
        for member in opened_members:
            self.get_contents(member)

    def __reduce__(self) -> tuple[type[Archive], tuple[File, list[PurePath]]]:
        """Pickle the list of opened members, so that a copy in another process verifies them too."""
        return Archive, (self.file, list(self._contents))

    def get_contents(self, path: PurePath) -> MemberContents:
        """Return the contents of the member at `path`, opening it on first use."""
        with self._lock:
            if path not in self._contents:
                self._contents[path] = self.entries[path].open_contents()
            return self._contents[path]

    def verify_members(self, on_step: ProgressCallback) -> None:
        """Raise `ValueError` if any opened member is corrupt."""
        for path, contents in list(self._contents.items()):
            with prefix_member_errors(path):
                contents.verify_crc(on_step)


@dataclass(frozen=True)
class Member(File):
    """A file or a directory in an archive."""

    archive: Archive
    path: PurePosixPath

    @property
    def is_sequential(self) -> bool:
        return self.archive.entries[self.path].is_compressed or self.archive.file.is_sequential

    def replace_path(self, path: PurePath) -> Member:
        return Member(self.archive, PurePosixPath(posixpath.normpath(path)))

    def is_file(self) -> bool:
        return self.path in self.archive.entries

    def is_dir(self) -> bool:
        return self.path in self.archive.directories

    def list_children(self) -> list[File]:
        paths = sorted(self.archive.directories.get(self.path, ()))
        return [self.replace_path(path) for path in paths if not path.name.startswith(".")]

    def open_stream(self) -> IO[bytes]:
        return self.open_reader(None)  # type: ignore[return-value]

    def read_metadata(self) -> bytes:
        data = super().read_metadata()
        with prefix_member_errors(self.path):
            self.archive.get_contents(self.path).verify_crc(lambda: None)
        return data

    def open_reader(self, errors: list[Exception] | None) -> MemberReader:
        if not self.is_file():
            raise FileNotFoundError(f"{self.path.name} is not in the archive")
        with prefix_member_errors(self.path):
            return MemberReader(self.archive.get_contents(self.path), self.path, errors)

    @contextmanager
    def open_raster(self, drivers: Sequence[str], **settings: str | int) -> Iterator[DatasetReader]:
        container = _GdalFileContainer(self)
        try:
            with gdal.open_raster(str(self.path), drivers, settings, opener=container) as dataset:
                yield dataset
        finally:
            if container.errors:
                raise container.errors[0]


class _GdalFileContainer:
    """An archive as rasterio's `FileContainer`. Exceptions cannot cross GDAL, so `errors` collects them."""

    def __init__(self, member: Member) -> None:
        require_module("rasterio.abc", "geo").FileContainer.register(_GdalFileContainer)
        self._member = member
        self.errors: list[Exception] = []

    def _get_member(self, name: str) -> Member:
        return self._member.replace_path(PurePosixPath("/", name.lstrip("/")))

    def open(self, path: str, mode: str = "rb", **_: object) -> MemberReader:
        try:
            member = self._get_member(path)
            if member.read_head(4).startswith(_NETCDF_MAGIC):
                # GDAL would read it from a worker thread, which deadlocks on the GIL.
                raise ValueError(f"contains {member.path.name}, which is NetCDF or HDF5; extract it first")
            return member.open_reader(self.errors)
        except ValueError as error:
            self.errors.append(error)
            raise FileNotFoundError(path) from None

    def isfile(self, path: str) -> bool:
        return self._get_member(path).is_file()

    def isdir(self, path: str) -> bool:
        return self._get_member(path).is_dir()

    def ls(self, path: str) -> list[str]:
        return [child.path.name for child in self._get_member(path).list_children()]

    def mtime(self, path: str) -> int:
        return 0

    def size(self, path: str) -> int:
        entry = self._member.archive.entries.get(self._get_member(path).path)
        return entry.size if entry else 0
