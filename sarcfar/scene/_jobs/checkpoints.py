"""A job's checkpoint file, from which the same job resumes after an interruption.

Each line has a checksum, a key and one scene's result as JSON. The key is a digest of everything that the
result depends on, so a changed input or setting matches no line. Truncated lines are skipped.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import zlib
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from sarcfar import __version__
from sarcfar._objects import Detection
from sarcfar.scene._io.file_access import FileSignature
from sarcfar.scene._regions.region_inputs import list_region_files
from sarcfar.scene._search.columns import to_json_value
from sarcfar.scene._search.options import Options
from sarcfar.scene._search.plan import FinderFactory
from sarcfar.scene._search.results import SceneResult
from sarcfar.scene._ships import Ship


class JobCheckpoint:
    """Scene results in a hidden file beside the job's `output`. Threads and forked processes may append."""

    def __init__(self, output: Path, options: Options, finder_factory: FinderFactory) -> None:
        self._path = output.absolute().with_name(f".{output.name[:60]}.progress")
        self._job_digest = _compute_job_digest(options, finder_factory)
        self._has_directory = False
        self._records = dict(self._read_records())

    def has_results(self) -> bool:
        return bool(self._records)

    def get_result(
        self, name: Path | str, signatures: Sequence[FileSignature], images: Iterable[Path]
    ) -> SceneResult | None:
        """Return the stored result for the input `name`, unless it or its output `images` changed."""
        text = self._records.get(self._compute_key(name, signatures, images))
        try:
            return _deserialize_result(name, json.loads(text)) if text else None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return None

    def add_result(
        self, result: SceneResult, signatures: Sequence[FileSignature], images: Iterable[Path]
    ) -> None:
        """Append `result`. `signatures` describe its files when opened; a URL or an array has none."""
        if self._job_digest is None or not signatures:
            return
        record = b"%b %b" % (self._compute_key(result.path, signatures, images), _to_json(result).encode())
        with contextlib.suppress(OSError):  # the job can finish without a checkpoint
            if not self._has_directory:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._has_directory = True
            with self._path.open("ab", buffering=0) as file:
                file.write(b"\n%08x %b" % (zlib.crc32(record), record))

    def delete_file(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _compute_key(
        self, name: Path | str, signatures: Sequence[FileSignature], images: Iterable[Path]
    ) -> bytes:
        files = [*signatures, *(FileSignature.from_path(path.absolute()) for path in images)]
        return hashlib.sha256(ascii((self._job_digest, str(name), files)).encode()).hexdigest().encode()

    def _read_records(self) -> Iterable[tuple[bytes, bytes]]:
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            for line in file:
                checksum, _, record = line.rstrip().partition(b" ")
                if record and checksum == b"%08x" % zlib.crc32(record):
                    key, _, text = record.partition(b" ")
                    yield key, text


def _compute_job_digest(options: Options, finder_factory: FinderFactory) -> str | None:
    """Return a digest of the job's settings, or None if `finder_factory` has no stable identity."""
    region_paths = [file for _, source in options.regions for file in list_region_files(source)]
    settings = vars(options) | {"tile": None}
    try:
        text = json.dumps([__version__, repr(settings), region_paths, finder_factory], default=_get_identity)
    except TypeError:
        return None
    return hashlib.sha256(text.encode()).hexdigest()


def _get_identity(value: object) -> object:
    """Return a JSON-serializable identity for a file, a finder factory or one of its arguments."""
    if isinstance(value, Path):
        return repr(FileSignature.from_path(value.absolute()))
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if (inspect.isclass(value) or inspect.isfunction(value)) and "<" not in value.__qualname__:
        if value.__module__ == "__main__":  # as in a notebook, where it may have been redefined
            raise TypeError(value)
        return value.__qualname__, Path(inspect.getfile(value))
    if dataclasses.is_dataclass(value) and not inspect.isclass(value):
        return type(value), vars(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(value)


def _serialize_fields(value: object) -> object:
    return vars(value) if isinstance(value, Ship | Detection | SceneResult) else to_json_value(value)


_to_json = json.JSONEncoder(default=_serialize_fields, check_circular=False).encode


def _deserialize_result(name: Path | str, fields: dict[str, Any]) -> SceneResult:
    groups: dict[str, Any] = {
        group: [_deserialize_ship(ship) for ship in fields.pop(group)]
        for group in ("ships", "rejected", "filtered")
        if group in fields
    }
    return SceneResult(**_restore_types(fields | {"path": name}) | groups)


def _deserialize_ship(fields: dict[str, Any]) -> Ship:
    fields["detection"] = Detection(**_restore_types(fields["detection"]))
    return Ship(**_restore_types(fields))


def _restore_types(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with JSON lists converted back to tuples, and the time parsed."""
    time = {"time": datetime.fromisoformat(fields["time"])} if fields.get("time") else {}
    return {name: _convert_to_tuples(value) for name, value in fields.items()} | time


def _convert_to_tuples(value: object) -> object:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value
