"""Grouping of files into scenes: one group for each acquisition, without its masks and previews."""

from collections import defaultdict
from collections.abc import Sequence

from sarcfar.scene._formats import gdal_rasters, name_parsing, plain_images, reader_registry
from sarcfar.scene._io import archives
from sarcfar.scene._io.file_access import File, Url

FileGroup = tuple[File, ...]
"""The files of one scene: one, or one for each polarisation."""

_METADATA_SUFFIXES = (".h5",)
_DERIVED_WORDS = {"mask", "overlay", "quicklook", "browse", "preview", "thumbnail", "thumb", "rgb"}
_POLARISATIONS = ("VV", "HH", "VH", "HV")


def find_scene_groups(directory: File, recursive: bool = False) -> list[FileGroup]:
    """Return the scenes directly in `directory`, or at any depth if `recursive`."""
    if any(reader.matches_format(directory) for reader in reader_registry.PRODUCT_READERS):
        return [(directory,)]
    files, nested_groups = [], []
    for child in directory.list_children():
        if child.suffix in plain_images.SUFFIXES or not child.is_dir():
            if (
                child.suffix == ".dim"
                or archives.has_archive_suffix(child)
                or gdal_rasters.has_raster_suffix(child)
            ):
                files.append(child)
        elif child.suffix != ".data":
            nested_groups += find_scene_groups(child, True) if recursive else _find_single_scene(child)
    vrts = [file for file in files if file.suffix == ".vrt"]
    vrt_sources = {part for vrt in vrts for part in gdal_rasters.list_files(vrt) if part != vrt}
    groups = group_files([file for file in files if file not in vrt_sources]) + nested_groups
    return sorted(groups, key=lambda files: str(files[0].path))


def group_files(files: Sequence[File]) -> list[FileGroup]:
    """Group the rasters whose names differ only in polarisation, and drop their ancillary files."""
    groups: dict[object, dict[str, File]] = {}
    for file in files:
        is_raster = file.suffix not in (*plain_images.SUFFIXES, *archives.SUFFIXES, ".dim", ".safe")
        polarisation = name_parsing.parse_polarisation(file.path.stem) if is_raster else None
        key: object = file
        if polarisation:
            key = (_get_directory(file), name_parsing.strip_polarisation(file.path.stem), file.suffix)
            key = file if polarisation in groups.get(key, {}) else key
        groups.setdefault(key, {})[polarisation or ""] = file
    acquisitions = _AcquisitionIndex([members for members in groups.values() if "" not in members])
    ordered = (
        tuple(members[name] for name in ("", *_POLARISATIONS) if name in members)
        for members in groups.values()
    )
    return [files for files in ordered if not acquisitions.is_ancillary(files[0])]


class _AcquisitionIndex:
    """An index of the words in the names of polarised rasters, used to identify their ancillary files."""

    def __init__(self, groups: list[dict[str, File]]) -> None:
        self._by_word: dict[tuple[str, str], list[set[str]]] = defaultdict(list)
        for members in groups:
            first = next(iter(members.values()))
            words = _get_name_words(first)
            for word in ("", *words):
                self._by_word[_get_directory(first), word].append(words)

    def is_ancillary(self, file: File) -> bool:
        """Return whether `file` is named as an acquisition, or part of one, plus words such as "mask"."""
        if not self._by_word or file.suffix in archives.SUFFIXES:
            return False
        words, directory = _get_name_words(file), _get_directory(file)
        is_polarised = name_parsing.parse_polarisation(file.path.stem) is not None
        markers = _DERIVED_WORDS if is_polarised else name_parsing.ANCILLARY_WORDS
        # OPERA's RTC has its metadata in an HDF5 file, but one that names a polarisation is an image.
        is_metadata = file.suffix in _METADATA_SUFFIXES and not is_polarised
        is_preview = file.suffix in plain_images.SUFFIXES or is_metadata
        if not (is_preview or words & markers):
            return False
        candidates = min(
            (self._by_word.get((directory, word), []) for word in words - markers or {""}), key=len
        )
        return any(
            (is_preview and words == acquisition_words)
            or bool(words - acquisition_words and words - acquisition_words <= markers)
            for acquisition_words in candidates
        )


def _find_single_scene(directory: File) -> list[FileGroup]:
    """Return the scene of a subdirectory that is a product or one published acquisition; else nothing."""
    if any(reader.matches_format(directory) for reader in reader_registry.PRODUCT_READERS):
        return [(directory,)]
    if (extracted := directory / f"{directory.path.name}.SAFE").is_dir():
        return [(extracted,)]
    if (directory / "measurement").is_dir():
        directory = directory / "measurement"
    groups = group_files([file for file in directory.list_children() if file.suffix in (".tif", ".tiff")])
    if len(groups) != 1 or not name_parsing.parse_polarisation(groups[0][0].path.stem):
        return []
    words = _get_name_words(groups[0][0])
    # Either the files are named after the directory or, as in xView3, only the directory has the name.
    is_named = set(name_parsing.split_words(directory.path.name)) <= words or words <= {
        "db",
        "iw",
        "ew",
        "rtc",
    }
    return groups if is_named or directory.path.name == "measurement" else []


def _get_name_words(file: File) -> set[str]:
    return {word for word in name_parsing.split_words(file.path.stem) if word.upper() not in _POLARISATIONS}


def _get_directory(file: File) -> str:
    return str(file).rpartition("/")[0] if isinstance(file, Url) else str(file.path.parent)
