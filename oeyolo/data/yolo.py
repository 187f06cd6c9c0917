"""The YOLO layout: a text file per image, in a `labels` directory that mirrors `images` or beside it.

YOLO-OBB's lines hold four corners. DOTA has the same layout, with `labelTxt` and corners in pixels.
"""

import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from oeyolo.data.file_index import (
    ImageIndex,
    find_last_split,
    get_stem,
    list_files,
    normalize_name,
    parse_split_name,
)
from oeyolo.data.labels import ErrorCollector, Manifest, parse_numbers, read_lines, read_text
from sarcfar.pictures import SUFFIXES, list_images

_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_LABEL_DIRECTORIES = ("labels", "Labels", "LABELS", "labelTxt", "labeltxt")
_DOTA_HEADERS = ("imagesource:", "gsd:")
_UNSUPPORTED_SUFFIXES = {".webp", ".gif", ".jp2", ".pgm", ".ppm", ".npy", ".heic", ".avif"}
_ROTATED_TOLERANCE = 0.5
_TOLERANCE = 0.05
"""How far a label may extend beyond its image, as a fraction of the side."""


Line = tuple[str, list[str]]
"""Where a line of a label file is, and its words."""


def read_yaml(path: Path) -> dict[str, Any] | None:
    """Return the settings in a data YAML with their keys in lower case, or None if it is another YAML."""
    try:
        document = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"{path}:{mark.line + 1 if mark else 1}: bad YAML") from None
    settings = (
        {str(key).lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    )
    return settings if "names" in settings or "train" in settings else None


def read_yolo(index: ImageIndex, config: Path | None, errors: ErrorCollector) -> Manifest:
    """Read the set that the YAML `config` describes, or infer it from the directories of `index`."""
    manifest, root = Manifest(), index.root
    settings = (read_yaml(config) if config else None) or {}
    for key, entries in settings.items():
        if entries and isinstance(entries, str | list) and (split := parse_split_name(key)):
            for entry in entries if isinstance(entries, list) else [entries]:
                with errors.collect_at(f"{config}: {key}"):
                    split_images = _list_split_images(
                        _resolve_path(str(entry), root, str(settings.get("path") or "")), errors
                    )
                    manifest.splits.setdefault(split, []).extend(split_images)
    images = list(dict.fromkeys(path for members in manifest.splits.values() for path in members))
    manifest.files = find_label_files(images or index.paths, index, errors)
    if not manifest.files:
        return Manifest()
    if not images:
        mirrored = set(filter(_find_label_directories, {image.parent for image in index.paths}))
        images = index.find_related_images(
            [*manifest.files, *(x for x in index.paths if x.parent in mirrored)]
        )
    _check_orphans({image.parent for image in images}, set(manifest.files.values()), errors)
    names, lines = _read_class_names(settings, root, config), {}
    for image in images:
        with errors.collect_at():
            manifest.add_image(image)
            lines[image] = read_label_lines(manifest.files[image]) if image in manifest.files else []
    is_pose = "kpt_shape" in settings or _is_pose([words for items in lines.values() for _, words in items])
    for image, items in lines.items():
        without_points = [(location, words[:5]) for location, words in items] if is_pose else items
        add_lines(without_points, image, names, manifest, errors)
    all_labels = [label for items in manifest.labels.values() for label in items]
    if not all(
        label.corners for label in all_labels
    ):  # among other outlines, one of four points is not a box
        for image, labels in manifest.labels.items():
            manifest.labels[image] = [label._replace(corners=None) for label in labels]
    used_names = {label.name for label in all_labels}
    manifest.names = list(names.values()) or sorted(
        used_names, key=lambda x: (int(x) if x.isdecimal() else -1, x)
    )
    return manifest


def read_label_lines(file: Path) -> list[Line]:
    """Return the objects' lines in a YOLO or DOTA label file."""
    return [
        (location, line.split() if " " in line.replace(", ", ",") or "\t" in line else line.split(","))
        for location, line in read_lines(file)
        if not line.lower().startswith(_DOTA_HEADERS)
    ]


def add_lines(
    lines: list[Line], image: Path, names: dict[int, str], manifest: Manifest, errors: ErrorCollector
) -> None:
    """Add the objects on the `lines` of an image's label file."""
    for location, words in lines:
        with errors.collect_at(location):
            if len(words) in (9, 10) and words[8].strip()[:1].isalpha():
                manifest.add_rotated(image, words[8].strip(), parse_numbers(words[:8]))
            else:
                _read_line(words, image, names, manifest)


def _is_pose(lines: list[list[str]]) -> bool:
    """Whether the long lines are a box and its key points, and not outlines.

    Key points lie in their box. So would an outline's, if its first two points were taken for a centre and
    a size; but then the second point would lie there too, which a true size seldom does.
    """
    try:
        table = np.array([words[1:] for words in lines if len(words) > 5], float)
    except ValueError:
        return False
    if not table.size:
        return False
    centres, sizes, point_values = table[:, None, :2], table[:, None, 2:4], table[:, 4:]
    has_visibility = point_values.shape[1] % 3 == 0 and np.isin(point_values[:, 2::3], (0, 1, 2)).all()
    if point_values.shape[1] % 2 and not has_visibility:
        return False
    points = point_values.reshape(len(point_values), -1, 3 if has_visibility else 2)[..., :2]
    is_in_box = (abs(points - centres) <= 0.6 * sizes + 0.01).all(axis=2) | (points == 0).all(axis=2)
    size_is_apart = (abs(sizes - centres) > sizes / 2).any(axis=2)
    # A few lines can look so by chance, so their points must also span their boxes.
    is_conclusive = len(table) >= 10 or ((np.ptp(points, axis=1) >= 0.5 * sizes[:, 0]).any(axis=1)).all()
    return bool(has_visibility or (is_in_box.all() and size_is_apart.mean() > 0.5 and is_conclusive))


def _read_class_names(settings: dict[str, Any], root: Path, config: Path | None) -> dict[int, str]:
    names = settings.get("names")
    if names is None:
        files = [path for path in list_files(root, {".txt", ".names"}) if path.name.lower() in _NAME_FILES]
        names = [line for _, line in read_lines(files[0])] if files else []
    entries = (
        names if isinstance(names, dict) else dict(enumerate(names if isinstance(names, list) else [names]))
    )
    if not all(str(number).isdecimal() for number in entries):
        raise ValueError(f"{config}: names must be a list, or map class numbers to names")
    if unnamed := [number for number, name in entries.items() if name is None or not str(name).strip()]:
        raise ValueError(f"{config}: class {unnamed[0]} has an empty name")
    return dict(sorted((int(number), str(name).strip()) for number, name in entries.items()))


def _resolve_path(entry: str, root: Path, base: str) -> Path:
    """A YAML's paths are often those of its author's machine: fall back on their suffixes, under `root`."""
    stated_path = Path(entry.replace("\\", "/"))
    # "valid/images" must not fall back on an "images" that holds every split.
    split = find_last_split(stated_path.parts[-2:])
    ends = (stated_path.parts[start:] for start in range(1, len(stated_path.parts)))
    tails = (root.joinpath(*end) for end in ends if split in (None, find_last_split(end)))
    for path in (root / base.replace("\\", "/") / stated_path, root / stated_path, *tails):
        if path.exists():
            return path
    raise ValueError(f"{entry} does not exist")


def _list_split_images(source: Path, errors: ErrorCollector) -> list[Path]:
    if source.is_dir():
        return list_files(source, SUFFIXES)
    images = []
    for location, line in read_lines(source):
        with errors.collect_at(location):
            images.append(_resolve_path(line, source.parent, ""))
    return images


def _find_label_directories(directory: Path) -> list[Path]:
    """Return the existing directories that are `directory` with its last "images" changed to "labels"."""
    parts = directory.parts
    for position in reversed(range(len(parts))):
        if parts[position].lower() in ("images", "jpegimages"):
            mirrors = (Path(*parts[:position], name, *parts[position + 1 :]) for name in _LABEL_DIRECTORIES)
            return [mirror for mirror in mirrors if mirror.is_dir()]
    return []


def find_label_files(images: list[Path], index: ImageIndex, errors: ErrorCollector) -> dict[Path, Path]:
    """Return the label file of each image that has one."""

    @functools.cache
    def index_label_files(directory: Path) -> list[dict[str, Path]]:
        listed = (
            list_images(label_directory, {".txt"})
            for label_directory in (*_find_label_directories(directory), directory)
        )
        return [
            {normalize_name(get_stem(x.stem)): x for x in files} | {x.stem: x for x in files}
            for files in listed
        ]

    labels = {}
    for image in images:
        candidates = [
            x.get(image.stem) or x.get(normalize_name(image.stem)) for x in index_label_files(image.parent)
        ]
        file, sibling_file = next(filter(None, candidates), None), candidates[-1]
        if file:
            labels[image] = file
        with errors.collect_at():
            if (
                file
                and sibling_file
                and file != sibling_file
                and read_text(file).split() != read_text(sibling_file).split()
            ):
                raise ValueError(f"{file} and {sibling_file} give {image.name} other objects; remove one")
    # Where the directories of images and labels are named in another way, the files' names pair them.
    unlabelled_directories = {image.parent for image in images} - {image.parent for image in labels}
    used_directories = {file.parent for file in labels.values()}
    for file in list_files(index.root, {".txt"}) if unlabelled_directories else ():
        if file.parent not in used_directories and index.has_image(file.stem) and not _is_prose(file):
            with errors.collect_at(file):
                image = index.find_image(file.stem, file.parent)
                if image.parent in unlabelled_directories and labels.setdefault(image, file) != file:
                    raise ValueError(f"labels {image}, as does {labels[image]}; remove one")
    return labels


def _is_prose(file: Path) -> bool:
    """Whether a text file is something other than labels, such as an image's caption or its licence."""
    words = file.read_bytes()[:200].decode("utf-8-sig", "replace").lower().split()
    return bool(words) and not words[0][0].isdecimal() and not words[0].startswith((*_DOTA_HEADERS, "#", "-"))


def _check_orphans(directories: set[Path], used_files: set[Path], errors: ErrorCollector) -> None:
    """A label file with no image is only a warning, unless the image is of a format that is not read."""
    for directory in sorted(directories):
        stems = {normalize_name(image.stem) for image in list_images(directory)}
        files = [
            file
            for label_directory in (directory, *_find_label_directories(directory))
            for file in list_images(label_directory, {".txt"})
        ]
        orphans = [x for x in files if x not in used_files and normalize_name(x.stem) not in stems]
        unsupported = (
            {normalize_name(x.stem): x for x in list_images(directory, _UNSUPPORTED_SUFFIXES)}
            if orphans
            else {}
        )
        for file in orphans:
            if image := unsupported.get(normalize_name(file.stem)):
                errors.messages.append(f"{image}: has labels, but its format is not read; save it as PNG")
        if orphans := [x for x in orphans if x.parent != directory and x.name.lower() not in _NAME_FILES]:
            suffix = f", nor have {len(orphans) - 1} more" if orphans[1:] else ""
            warnings.warn(f"{orphans[0]}: has no PNG, JPEG, BMP or TIFF image{suffix}", stacklevel=2)


def _read_line(words: list[str], image: Path, names: dict[int, str], manifest: Manifest) -> None:
    label, *values = parse_numbers(words)
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"a line must be a class and x, y, width, height or a polygon; got {len(words)} values"
        )
    if not label.is_integer() or label < 0 or (names and int(label) not in names):
        raise ValueError(f"{label:g} is not a class number" + (f" up to {max(names)}" if names else ""))
    tolerance = _ROTATED_TOLERANCE if len(values) == 8 else _TOLERANCE
    if not all(-tolerance <= value <= 1 + tolerance for value in values):
        raise ValueError(f"coordinates must be normalized to the range from 0 to 1, got {values[:8]}")
    name, (rows, columns) = names.get(int(label), str(int(label))), manifest.shapes[image]
    pixels = [
        fraction * side for fraction, side in zip(values, [columns, rows] * (len(values) // 2), strict=True)
    ]
    if len(values) == 4:
        x, y, width, height = values
        x0, y0, x1, y1 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        manifest.add_label(image, name, (x0 * columns, y0 * rows, x1 * columns, y1 * rows))
    elif len(values) == 8:
        manifest.add_rotated(image, name, pixels)
    else:
        manifest.add_outline(image, name, pixels)
