"""Atomic updates of a GeoPackage that preserve the layers which are not written."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sarcfar._base.files import create_atomic_path

_SQLITE_MAGIC = b"SQLite format 3\0"
_LOCK_TIMEOUT_S = 10.0


def list_layer_names(path: Path) -> set[str]:
    """Return the lower-case names of the vector and raster layers; an empty set if `path` is no database."""
    if not _is_database(path):
        return set()
    with _connect_database(path) as database:
        return {name.lower() for (name,) in database.execute("SELECT table_name FROM gpkg_contents")}


@contextmanager
def update_atomically(path: Path) -> Iterator[Path]:
    """Yield the path of a copy of `path`, if it exists, and commit the copy if the block succeeds.

    SQLite copies in both directions. Renaming the copy would corrupt a file that a GIS has open, because its
    write-ahead log would belong to the previous database.
    """
    if not _is_database(path):
        with create_atomic_path(path) as temporary_path:
            yield temporary_path
        return
    layer_names = list_layer_names(path)
    with tempfile.TemporaryDirectory(prefix=".partial.", dir=path.parent) as directory:
        copy_path = Path(directory, path.name)
        _copy_database(path, copy_path, path)
        yield copy_path
        if lost_names := layer_names - list_layer_names(copy_path):
            raise OSError(f"{path}: cannot be updated without losing the layers {sorted(lost_names)}")
        _copy_database(copy_path, path, path)


def _is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC


@contextmanager
def _connect_database(path: Path, reported_path: Path | None = None) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S)) as database:
            yield database
    except sqlite3.Error as error:
        raise OSError(f"{reported_path or path}: cannot be updated as a GeoPackage ({error})") from None


def _copy_database(source_path: Path, target_path: Path, reported_path: Path) -> None:
    def raise_if_locked(status: int, *_: int) -> None:  # `backup` would retry forever
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise sqlite3.OperationalError("another program has locked it")

    with (
        _connect_database(source_path, reported_path) as source,
        _connect_database(target_path, reported_path) as target,
    ):
        source.backup(target, progress=raise_if_locked)
