"""Discovery of the scenes in the user's inputs, without opening them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from sarcfar._base.arrays import is_instance
from sarcfar._base.files import StrPath
from sarcfar.scene._catalog import items
from sarcfar.scene._formats import reader_registry
from sarcfar.scene._inputs import file_grouping
from sarcfar.scene._io.file_access import File, FileSignature, LocalFile, Url

if TYPE_CHECKING:
    import xarray

_URL = re.compile(r"https?://", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One scene: a file, a product, a URL, a STAC item, the files of one acquisition, or an array."""

    name: Path | str
    """The name in results and messages: the first path as given, a URL without its query, or an item's id."""
    parts: file_grouping.FileGroup = ()
    array: xarray.DataArray | None = field(default=None, compare=False, repr=False)
    item_file: File | None = None
    """For a STAC item, the file or URL that lists it."""

    def __str__(self) -> str:
        return str(self.name)

    __fspath__ = __str__

    @property
    def path(self) -> Path:
        """The path from which output names are derived."""
        if self.item_file:
            return Path(f"{self.name}.json")
        return (
            self.name
            if isinstance(self.name, Path)
            else Path(self.parts[0].path if self.parts else self.name)
        )

    def list_files(self) -> list[Path]:
        """Return the local files that the scene is read from."""
        files: list[File] = [self.item_file] if self.item_file else []
        for part in self.parts:
            if isinstance(part, LocalFile):
                try:
                    reader = reader_registry.find_reader(part)
                    files += reader.list_files(part) if reader else []
                except OSError:  # opening the scene reports the error
                    files.append(part)
        return list(dict.fromkeys(file.path for file in files if isinstance(file, LocalFile)))

    def compute_fingerprint(self) -> list[FileSignature] | None:
        """Return the name, size and modification time of each local file, or None if there are none.

        The assets of a STAC item are immutable, so their URLs identify them.
        """
        if self.item_file:
            with suppress(ValueError):  # opening the scene reports the error
                assets = [file for part in self.parts for file in part.list_descendants() or [part]]
                return [FileSignature(str(asset), 0, 0) for asset in assets]
        return [FileSignature.from_path(path) for path in self.list_files()] or None


def find_sources(
    inputs: Iterable[StrPath | Source | xarray.DataArray], requester_pays: bool = False
) -> list[Source]:
    """Return the given scenes and those directly in the given directories, in order, without duplicates.

    Nothing is validated here. A missing file or an empty directory fails when its scene is opened.
    `requester_pays` accepts the charges for the assets of STAC items.

    Examples
    --------
    >>> sources = find_sources(["bay_VH.tif", "bay_VV.tif", "bay_mask.tif", "port.tif"])
    >>> [(str(source), len(source.parts)) for source in sources]
    [('bay_VV.tif', 2), ('port.tif', 1)]
    """
    entries: list[Source | File] = []
    names: dict[File, Path | str] = {}
    for user_input in inputs:
        if isinstance(user_input, Source):
            entries.append(user_input)
        elif is_instance(user_input, "xarray", "DataArray"):
            entries.append(Source(str(user_input.name or "array"), array=user_input))  # type: ignore[union-attr, arg-type]
        else:
            file, name = _resolve_input(user_input)  # type: ignore[arg-type]
            if items.is_item_document(file):
                entries += [
                    Source(*item, item_file=file)
                    for item in items.read_items(file, str(name), requester_pays)
                ]
            elif not (file.is_dir() and (directory_sources := _list_directory_sources(file, Path(name)))):
                entries.append(file)
                names.setdefault(file, name)
            else:
                entries += directory_sources
    # Files listed individually, as by a shell glob, are grouped like the files of a directory.
    by_first = {group[0]: Source(names[group[0]], group) for group in file_grouping.group_files(list(names))}
    sources = [entry if isinstance(entry, Source) else by_first.get(entry) for entry in entries]
    return _deduplicate_sources([source for source in sources if source])


def _resolve_input(user_input: StrPath) -> tuple[File, Path | str]:
    if isinstance(user_input, str) and _URL.match(user_input):
        return Url(user_input), str(Url(user_input))
    return LocalFile(Path(user_input).absolute()), Path(user_input)


def _list_directory_sources(directory: File, name: Path) -> list[Source]:
    if directory.suffix == ".zarr":
        return []
    with suppress(OSError):
        return [
            Source(name / group[0].path.relative_to(directory.path), group)
            for group in file_grouping.find_scene_groups(directory)
        ]
    return []


def _deduplicate_sources(sources: list[Source]) -> list[Source]:
    """Drop duplicates. Links to one file remain separate, because each name needs its own outputs."""
    if len(sources) == 1:
        return sources
    real_directories: dict[str, str] = {}

    def get_identity(file: File) -> object:
        if not isinstance(file, LocalFile):
            return file
        directory, name = os.path.split(file.path)
        if directory not in real_directories:
            real_directories[directory] = os.path.realpath(directory)
        return real_directories[directory], name

    identities = [set(map(get_identity, source.parts)) for source in sources]
    grouped = {file for files in identities if len(files) > 1 for file in files}
    seen: set[object] = set()
    unique_sources = []
    for source, files in zip(sources, identities, strict=True):
        if not (files & seen or (len(files) == 1 and files <= grouped)):
            unique_sources.append(source)
            seen |= files
    return unique_sources
