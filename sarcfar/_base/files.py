"""Safe output: atomic writes, protection of input files, and escaping of formulas in CSV cells."""

# On a directory of small files, pathlib's overhead would equal the processing time.
# ruff: noqa: PTH103, PTH105, PTH112, PTH116, PTH122

import errno
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn, TextIO

StrPath = str | os.PathLike[str]

# An output path with one of these suffixes is a file.
_OTHER_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".bmp", ".gif", ".webp")
_FILE_SUFFIXES = (*_OTHER_IMAGE_SUFFIXES, ".pdf", ".npy", ".csv", ".json", ".geojson", ".shp")
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_partial_paths: set[Path] = set()


def to_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Convert one path or an iterable of paths to a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


@contextmanager
def create_atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, and rename it to `path` if the block succeeds.

    The temporary path keeps the suffix, from which libraries infer the format. Missing directories are
    created.
    """
    directory, name = os.path.split(path)
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path}: is a directory; pass a file path")
    if not os.path.isdir(directory or "."):
        os.makedirs(directory, exist_ok=True)
    stem, suffix = os.path.splitext(name)
    partial_path = Path(directory, f".{stem[:40]}.{os.urandom(4).hex()}.partial{suffix}")
    _partial_paths.add(partial_path)
    try:
        yield partial_path
        os.replace(partial_path, path)
    except BaseException as error:
        partial_path.unlink(missing_ok=True)
        if isinstance(error, OSError) and (
            error.errno in DISK_FULL_ERRNOS or str(error.filename) == str(partial_path)
        ):
            error.filename = os.fspath(path)
        raise
    finally:
        _partial_paths.discard(partial_path)


def discard_outputs_and_exit(status: int) -> NoReturn:
    """Delete all partial output files, then exit with `status` without joining other threads."""
    for partial_path in _partial_paths.copy():
        with suppress(OSError):
            partial_path.unlink()
    os._exit(status)


def write_bytes(path: StrPath, data: bytes | memoryview) -> None:
    """Write `data` atomically. Encode TIFFs in memory first: their libraries may not report a full disk."""
    with create_atomic_path(path) as partial_path:
        partial_path.write_bytes(data)


@contextmanager
def create_text_file(path: StrPath) -> Iterator[TextIO]:
    """Yield a UTF-8 file, without newline translation, that is renamed to `path` if the block succeeds."""
    with (
        create_atomic_path(path) as partial_path,
        partial_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def write_text(path: StrPath, text: str) -> None:
    with create_text_file(path) as file:
        file.write(text)


def protect_inputs(outputs: Iterable[StrPath], inputs: Iterable[StrPath]) -> None:
    """Raise `ValueError` if one of `outputs` is the same file as one of `inputs`, also through a link."""
    existing = {file_id: output for output in outputs if (file_id := _get_file_id(output))}
    if not existing:
        return
    for source in inputs:
        if (file_id := _get_file_id(source)) in existing:
            raise ValueError(f"{existing[file_id]}: is also an input; choose another output")


def check_writable(outputs: Iterable[StrPath]) -> None:
    """Raise if one of `outputs` cannot be created or is listed twice. Call this before processing."""
    names = Counter(map(os.path.abspath, outputs))
    for name, count in names.items():
        if count > 1:
            raise ValueError(f"{name}: is named for two outputs")
        if os.path.isdir(name):
            raise IsADirectoryError(f"{name}: is a directory; pass a file path")
    for directory in map(Path, set(map(os.path.dirname, names))):
        ancestor = next(parent for parent in (directory, *directory.parents) if parent.exists())
        if not ancestor.is_dir():
            raise NotADirectoryError(f"{ancestor}: is a file, but a directory is required there")
        if not os.access(ancestor, os.W_OK):
            raise PermissionError(f"{ancestor}: is not writable")


def resolve_output_paths(
    target: StrPath, sources: Sequence[Path], ending: str, suffixes: Collection[str]
) -> list[Path]:
    """Return one path per source: `target` if it has one of `suffixes`, else ``target/<stem><ending>``."""
    target = Path(target)
    if target.is_dir() or target.suffix.lower() not in (*suffixes, *_FILE_SUFFIXES):
        return [target / f"{stem}{ending}" for stem in _make_unique_stems(sources)]
    if target.suffix.lower() not in suffixes:
        raise ValueError(f"{target}: must be a directory, or end in {', '.join(suffixes)}")
    if len(sources) > 1:
        raise ValueError(f"{target}: is one file, but there are {len(sources)} inputs; pass a directory")
    return [target]


def _make_unique_stems(paths: Sequence[Path]) -> list[str]:
    """Return a unique output stem per path, appending its suffix and a number only on collisions."""
    counts = Counter(path.stem.casefold() for path in paths)
    used_stems = {stem for stem, count in counts.items() if count == 1}
    stems = []
    for path in paths:
        stem = path.stem
        if counts[stem.casefold()] > 1:
            stem = base = f"{stem}_{path.suffix[1:]}"
            while stem.casefold() in used_stems:
                counts[f"/{base}"] += 1
                stem = f"{base}_{counts[f'/{base}'] + 1}"
            used_stems.add(stem.casefold())
        stems.append(stem)
    return stems


def get_cache_directory() -> Path:
    """Return ``SARCFAR_CACHE``, or else ``sarcfar`` in the user's cache directory."""
    base = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(os.environ.get("SARCFAR_CACHE") or Path(base) / "sarcfar")


def escape_csv_formula(text: str) -> str:
    """Escape `text` so that a spreadsheet displays it and does not evaluate it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _get_file_id(path: StrPath) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
