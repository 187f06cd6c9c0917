"""Member filtering and error translation, shared by the readers of zip files and other archives."""

import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from sarcfar._base.files import DISK_FULL_ERRNOS

# zipfile raises RuntimeError for an encrypted member, and its subclass NotImplementedError for an unsupported
# compression method.
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    struct.error,
    EOFError,
    RuntimeError,
    UnicodeError,
    OSError,
)


def is_data_member(name: str) -> bool:
    """Return False if member `name` is a directory, a hidden file or macOS metadata (``__MACOSX``)."""
    *directories, file_name = name.replace("\\", "/").split("/")
    return bool(file_name) and not file_name.startswith(".") and "__MACOSX" not in directories


def list_data_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Return the members of `archive` that satisfy `is_data_member`, in stored order."""
    return [member for member in archive.infolist() if is_data_member(member.filename)]


@contextmanager
def translate_archive_errors(format_name: str = "zip") -> Iterator[None]:
    """Convert the errors that a corrupt, truncated or encrypted archive raises in the block to `ValueError`.

    An `OSError` that describes the file system, such as a missing file or a full disk, remains an `OSError`.
    """
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        if isinstance(error, OSError) and error.filename:
            raise
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            directory = f"{tempfile.gettempdir()} (set TMPDIR to change it)"
            raise OSError(
                error.errno, f"{error.strerror} while extracting a {format_name}", directory
            ) from None
        hint = "" if isinstance(error, RuntimeError) else "; its download may be incomplete"
        raise ValueError(f"cannot be read as a {format_name} ({error}){hint}") from None
