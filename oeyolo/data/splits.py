"""A data set's declared splits, from its lists and directories, and seeded random ones where it has none."""

import hashlib
import itertools
import json
import operator
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from oeyolo.data.file_index import (
    ImageIndex,
    get_directory_split,
    get_parent_split,
    get_stem,
    list_files,
    normalize_name,
    parse_split_name,
)
from oeyolo.data.labels import ErrorCollector, Manifest, read_lines

UNLISTED = "unlisted"
"""The split of the images that are in none of a set's declared splits."""

_VALIDATION_FRACTION = 0.125
_TEST_FRACTION = 0.2
_DISJOINT_SPLITS = {("train", "val"), ("train", "test"), ("trainval", "test"), ("val", "test")}

ListEntry = tuple[str, str, list[str]]
"""A split, the location of a line that assigns an image to it, and the words of that line."""


def add_declared_splits(manifest: Manifest, index: ImageIndex, errors: ErrorCollector) -> None:
    """Add the splits that the label files do not name: from lists, or else from directory names."""
    if not manifest.splits:
        _read_lists(manifest, index, errors)
    listed = {image for members in manifest.splits.values() for image in members}
    declared_splits = {get_parent_split(split) for split in manifest.splits}
    for file in (*manifest.labels, *manifest.copies):
        image = manifest.copies.get(file, file)
        split = get_directory_split(file, index.root) or get_directory_split(
            manifest.files.get(file, file), index.root
        )
        if split and image not in listed and get_parent_split(split) not in declared_splits:
            manifest.splits.setdefault(split, []).append(image)


def find_duplicate_images(manifest: Manifest, index: ImageIndex) -> dict[Path, Path]:
    """Return, for each image that is a copy of another in name and bytes, the one to keep.

    Copies count as one where lists name images, or where one is in a split's directory and another is not.
    They stay separate if the lists assign them to different splits by their paths.
    """
    paths_by_stem = defaultdict(list)
    for image in manifest.labels:
        paths_by_stem[normalize_name(image.stem)].append(image)
    groups = defaultdict(list)
    for stem, images in paths_by_stem.items():
        for image in images if images[1:] else ():
            groups[stem, hashlib.sha256(image.read_bytes()).digest()].append(image)
    split_lists = _find_list_files(index) if groups else []
    reused_stems = _find_reused_stems(index, split_lists)
    original_by_copy: dict[Path, Path] = {}
    for (stem, _), copies in groups.items():
        splits = {get_parent_split(get_directory_split(image, index.root) or "") for image in copies}
        if stem not in reused_stems and len(splits - {""}) <= 1 and (split_lists or len(splits) == 2):
            kept = min(copies, key=lambda image: (len(str(image)), image))
            original_by_copy |= {image: kept for image in copies if image != kept}
    return original_by_copy


def complete_splits(manifest: Manifest, seed: int) -> tuple[dict[str, list[Path]], set[str]]:
    """Return the declared splits with "train" and "val" added where it lacks them, and which were drawn.

    A set with no splits is divided 70/10/20. A missing "val" is an eighth of "train", and never from "test".
    """
    images, drawn = list(manifest.labels), set()
    splits = _add_parent_splits(manifest.splits)
    if not splits.keys() & {"train", "trainval", "val", "test"}:
        pool, splits["test"] = _draw_split(images, _TEST_FRACTION, seed, min_count=0)
        drawn |= {"train", "test"}
    else:
        held_out = {
            x
            for name, members in splits.items()
            if get_parent_split(name) in ("val", "test")
            for x in members
        }
        source = splits.get("train") or splits.get("trainval") or images
        # A set may name the same images for training and validation on purpose.
        pool = [path for path in source if path not in held_out] or splits.get("train", [])
    if "val" in splits:
        splits["train"] = pool
    else:
        splits["train"], splits["val"] = _draw_split(pool, _VALIDATION_FRACTION, seed, min_count=1)
        drawn.add("val")
    assigned = {path for members in splits.values() for path in members}
    splits[UNLISTED] = [path for path in images if path not in assigned]
    if labelled := [path for path in splits[UNLISTED] if manifest.labels[path]]:
        suffix = f" and {len(labelled) - 1} more" if labelled[1:] else ""
        warnings.warn(f"{labelled[0]}{suffix}: in none of the set's splits, so in {UNLISTED!r}", stacklevel=2)
    return {name: members for name, members in splits.items() if members}, drawn


def _add_parent_splits(declared: Mapping[str, Sequence[Path]]) -> dict[str, list[Path]]:
    """Add "test" where there are only parts like "test_inshore". Every part of "train" is trained on."""
    splits = {name: list(members) for name, members in declared.items() if members}
    for name, members in list(splits.items()):
        parent = get_parent_split(name)
        if parent != name and parse_split_name(parent) and (parent == "train" or not declared.get(parent)):
            splits.setdefault(parent, []).extend(members)
    return {name: list(dict.fromkeys(members)) for name, members in splits.items()}


def _find_list_files(index: ImageIndex) -> list[Path]:
    """The files that may list splits. Beside VOC's lists for detection, no others count."""
    files = [
        x
        for x in list_files(index.root, {".txt", ".lst", ".list", ".csv", ".json"})
        if not index.has_image(x.stem)
    ]
    # Files beside a settings.json belong to a run directory.
    files = [x for x in files if not x.with_name("settings.json").exists()]
    main = [x for x in files if [part.lower() for part in x.parts[-3:-1]] == ["imagesets", "main"]]
    lists = [
        x for x in files if "split" in x.stem.lower() or (x.suffix.lower() != ".json" and _get_list_split(x))
    ]
    return main or [
        x
        for x in lists
        if any(index.has_image(word) for _, _, words in _read_list_entries(x) for word in words)
    ]


def _get_list_split(file: Path) -> str | None:
    in_image_sets = "imagesets" in (part.lower() for part in file.parts[-3:-1])
    return parse_split_name(file.stem) or (file.stem if in_image_sets else None)


def _read_list_entries(file: Path) -> Iterator[ListEntry]:
    """The lines of one split's list; or of a table with a column of splits, or a JSON object of lists."""
    if file.suffix.lower() == ".json":
        document = json.loads(file.read_bytes())
        for key, names in document.items() if isinstance(document, dict) else ():
            if (split := parse_split_name(key)) and isinstance(names, list):
                yield from ((split, f"{file}: {key}", [str(name)]) for name in names)
        return
    for location, line in read_lines(file):
        words = [word.strip("\"' ") for word in (line, *re.split(r"[,;\t]", line), *line.split())]
        if split := _get_list_split(file) or next(
            (parse_split_name(x) for x in words if x.isalpha() and parse_split_name(x)), None
        ):
            yield split, location, words


def _read_lists(manifest: Manifest, index: ImageIndex, errors: ErrorCollector) -> None:
    paths_by_stem = defaultdict(list)
    for file in (*manifest.labels, *manifest.copies):
        paths_by_stem[normalize_name(file.stem)].append(file)
    training_lists = []
    listed_names: dict[Path, dict[str, str]] = defaultdict(dict)  # by image, then by split
    for file in _find_list_files(index):
        for number, (split, location, words) in enumerate(_read_list_entries(file)):
            with errors.collect_at(location):
                word = next((word for word in words if normalize_name(get_stem(word)) in paths_by_stem), None)
                if word is not None:
                    stem, parent_split = normalize_name(get_stem(word)), get_parent_split(split)
                    names = [name for name in dict.fromkeys(words) if normalize_name(get_stem(name)) == stem]
                    candidates = paths_by_stem[stem]
                    image = _resolve_listed_image(names, candidates, file, split, manifest, index.root)
                    _check_same_directory(word, parent_split, image, listed_names[image])
                    listed_names[image][parent_split] = word
                    manifest.splits.setdefault(split, []).append(image)
                elif number or file.suffix.lower() != ".csv":  # a table may have a header
                    raise ValueError(f"no image is called {words[0]}")
        training_lists += [file] if get_parent_split(_get_list_split(file) or "") == "train" else []
    splits = _add_parent_splits(manifest.splits)
    if training_lists[1:] and set(splits.get("train", [])) <= {
        *splits.get("val", []),
        *splits.get("test", []),
    }:
        errors.messages.append(
            f"{training_lists[0]} and {training_lists[1]} are of different folds; keep one fold"
        )


def _find_reused_stems(index: ImageIndex, files: Sequence[Path]) -> set[str]:
    """The stems that the lists assign to two disjoint splits under different paths, so to two images."""
    paths: dict[str, dict[str, set[object]]] = defaultdict(lambda: defaultdict(set))
    for file in files:
        for split, _, words in _read_list_entries(file):
            if name := next(filter(index.has_image, words), None):
                path = file.parent, *_get_listed_directories(name)
                paths[normalize_name(get_stem(name))][get_parent_split(split)].add(path)
    return {
        stem
        for stem, by_split in paths.items()
        for first, second in _DISJOINT_SPLITS
        if by_split[first] and by_split[second] and by_split[first] != by_split[second]
    }


def _get_listed_directories(name: str) -> list[str]:
    """The directories of a path in a list, the innermost first."""
    return [
        part for part in normalize_name(name).replace("\\", "/").split("/")[-2::-1] if part not in ("", ".")
    ]


def _resolve_listed_image(
    names: list[str], candidates: list[Path], file: Path, split: str, manifest: Manifest, root: Path
) -> Path:
    """Of images with one stem, choose by the line's paths, then by nearness to the list, then by split.

    `names` are the words of the line that have this stem: paths of the image or of its label file.
    """
    listed_paths = [_get_listed_directories(name) for name in names]

    def rank_candidate(image: Path) -> tuple[tuple[int, int], int, bool]:
        actual_paths = (_get_listed_directories(str(x)) for x in (image, manifest.files.get(image, image)))
        path_similarity = max(
            (_count_common_prefix(listed, actual), len(set(listed).intersection(actual)))
            for actual, listed in itertools.product(actual_paths, listed_paths)
        )
        is_in_split = get_parent_split(get_directory_split(image, root) or "") == get_parent_split(split)
        return path_similarity, _count_common_prefix(file.parts, image.parts), is_in_split

    best = max(map(rank_candidate, candidates)) if candidates[1:] else None
    best_images = {manifest.copies.get(x, x) for x in candidates if best is None or rank_candidate(x) == best}
    if len(best_images) > 1:
        raise ValueError("{} may be {} or {}; give its directory too".format(names[0], *sorted(best_images)))
    return best_images.pop()


def _check_same_directory(name: str, split: str, image: Path, earlier_names: dict[str, str]) -> None:
    """Reject one image for a/0 in train and b/0 in test: the other image is missing."""
    directory = _get_listed_directories(name)[:1]
    for other_split, other_name in earlier_names.items():
        other_directory = _get_listed_directories(other_name)[:1]
        is_disjoint = not _DISJOINT_SPLITS.isdisjoint([(split, other_split), (other_split, split)])
        if is_disjoint and directory and other_directory and directory != other_directory:
            raise ValueError(
                f"{name} and {other_name} in {other_split} both resolve to {image}; one is missing"
            )


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _draw_split(
    images: Sequence[Path], fraction: float, seed: int, min_count: int
) -> tuple[list[Path], list[Path]]:
    """The choice depends on the files' names alone, so it holds on any machine and in any layout."""
    count = min(max(min_count, int(fraction * len(images))), max(0, len(images) - 1))
    ranked = sorted(images, key=lambda path: hashlib.sha256(f"{seed}/{path.stem!a}".encode()).digest())
    selected = set(ranked[:count])
    return [path for path in images if path not in selected], [path for path in images if path in selected]
