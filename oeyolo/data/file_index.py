"""Finding a data set's files, independent of its directory names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path, PurePosixPath

from sarcfar.pictures import SUFFIXES

MAX_FILES = 5_000_000
_NON_IMAGE_DIRECTORY = re.compile(
    "mask|preview|vis(ual|_|$)|annot|label|seg(m|_|$)|(^|_)gt|thumb|pred|draw|overlay"
)


def list_files(root: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files under `root` with those suffixes in any letter case, sorted, without hidden files."""
    return sorted(iterate_files(root, suffixes))


def iterate_files(root: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Yield the files of `list_files`, in any order."""
    file_count, endings = 0, tuple(suffixes)
    for directory_name, directories, files in os.walk(root, followlinks=True):
        if (file_count := file_count + len(files)) > MAX_FILES:
            raise ValueError(f"{root}: holds over {MAX_FILES:,} files; pass the data set's root directory")
        directory = Path(directory_name)
        directories[:] = [name for name in directories if not name.startswith((".", "__MACOSX"))]
        directories[:] = [name for name in directories if not _is_cyclic_link(directory / name)]
        yield from (directory / name for name in files if name[0] != "." and name.lower().endswith(endings))


def _is_cyclic_link(directory: Path) -> bool:
    """Whether `directory` is a symbolic link to an ancestor, which would make a traversal loop."""
    return directory.is_symlink() and any(
        ancestor.resolve().is_relative_to(directory.resolve()) for ancestor in directory.parents
    )


def normalize_name(name: str) -> str:
    """Return `name` case-folded and in Unicode NFC, since macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=1024)
def parse_split_name(text: str) -> str | None:
    """Return "train", "val", "trainval" or "test" for a name like "instances_Train2017", else None.

    What follows the split's word names a part of it, as in "test_inshore".
    """
    words = re.findall(r"[^\W\d_]+", text.lower())
    if words == ["dev"]:
        return "val"
    word_matches = [_SPLIT_WORD_PATTERN.fullmatch(word) for word in words]
    splits = {_SPLIT_WORDS[match[1]] for match in word_matches if match}
    if splits == {"train", "val"}:
        return "trainval"
    if splits == {"val", "test"}:
        return "test"
    if len(splits) != 1:
        return None
    start = next(number for number, match in enumerate(word_matches) if match)
    parts = (word for word in words[start + 1 :] if not re.fullmatch(f"(?:{_FILLER})+", word))
    return "_".join([splits.pop(), *parts])


_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "训练"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "eval", "evaluation", "验证"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout", "测试"), "test"),
    "trainval": "trainval",
}
_FILLER = (
    "(?:annotation|ann|anno|coco|data|file|id|image|img|jpeg|instance|label|list|name|path|set|split)s?|集"
)
_SPLIT_WORD_PATTERN = re.compile(f"(?:{_FILLER})*({'|'.join(_SPLIT_WORDS)})(?:{_FILLER})*")


def get_parent_split(split: str) -> str:
    """Return "test" for "test_inshore"."""
    return split.partition("_")[0]


def get_directory_split(path: Path, root: Path) -> str | None:
    """Return the split that the directories between `root` and the file `path` name, the nearest first."""
    return find_last_split(path.parts[len(root.parts) : -1])


def find_last_split(names: Sequence[str]) -> str | None:
    """Return the split of the last of `names` that names one."""
    return next(filter(None, map(parse_split_name, reversed(names))), None)


class ImageIndex:
    """The images under a directory, by name."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.paths = list_files(root, SUFFIXES)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_directory: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for path in self.paths:
            self._by_stem[normalize_name(path.stem)].append(path)
        for stem, same_stem_paths in self._by_stem.items():
            for path in same_stem_paths if same_stem_paths[1:] else ():
                for directory_key in _build_directory_keys(path.parent):
                    self._by_directory[directory_key, stem].append(path)

    def find_image(self, name: str, label_directory: Path) -> Path:
        """Return the image called `name`; of several, the one nearest to `label_directory` / `name`."""
        stated_path, stem = PurePosixPath(name.replace("\\", "/")), normalize_name(get_stem(name))
        candidates = self._by_stem.get(stem)
        if not candidates:
            raise ValueError(f"no PNG, JPEG, BMP or TIFF image called {stated_path.name} under {self.root}")
        if len(candidates) == 1:
            return candidates[0]
        expected_directory = label_directory / str(stated_path.parent).lstrip("/")
        # Where every scene's directory has a 0.png, ranking them all for each would take quadratic time.
        candidates = next(
            filter(
                None, (self._by_directory.get((x, stem)) for x in _build_directory_keys(expected_directory))
            ),
            candidates,
        )
        if len(candidates) == 1:
            return candidates[0]
        ranks = {
            path: (
                _compute_similarity(expected_directory, path.parent, self.root),
                normalize_name(path.name) == normalize_name(stated_path.name),
            )
            for path in candidates
        }
        first, second, *_ = sorted(candidates, key=ranks.__getitem__, reverse=True)
        if ranks[first] == ranks[second]:
            raise ValueError(f"{stated_path.name} may be {first} or {second}; remove one")
        return first

    def has_image(self, name: str) -> bool:
        """Whether any image is called `name`, with whatever directory and suffix."""
        return normalize_name(get_stem(name)) in self._by_stem

    def find_related_images(self, images: Iterable[Path]) -> list[Path]:
        """Return the images that belong with `images`, which have labels.

        They are those in the same directories, and anywhere under a split's or an "images" directory that
        holds such a directory. Masks and previews are excluded.
        """
        directories = {image.parent for image in images}
        image_roots = set()
        for directory in directories:
            ancestors = [
                x for x in (directory, *directory.parents) if x.is_relative_to(self.root) and x != self.root
            ]
            image_roots.update(
                [x for x in ancestors if parse_split_name(x.name) or _mask_role_words(x.name) == "*"][:1]
            )

        @lru_cache(maxsize=1024)
        def is_related(directory: Path) -> bool:
            if directory in directories or directory in image_roots:
                return True
            is_excluded = directory == directory.parent or _NON_IMAGE_DIRECTORY.search(directory.name.lower())
            return (
                not is_excluded
                and not image_roots.isdisjoint(directory.parents)
                and is_related(directory.parent)
            )

        return [path for path in self.paths if is_related(path.parent)]


def get_stem(name: str) -> str:
    """Return the last part of a path as a data set states it, without an image's or a label file's suffix."""
    path = PurePosixPath(name.replace("\\", "/"))
    return path.stem if path.suffix.lower() in {*SUFFIXES, ".xml", ".txt"} else path.name


@lru_cache(maxsize=1024)
def _build_directory_keys(directory: Path) -> tuple[str, str]:
    """Return two keys that a label directory may share with its image directory, the more specific first."""
    specific_parts = [part for part in map(_mask_role_words, directory.parts) if part != "*"]
    return "/".join(specific_parts), f"{find_last_split(directory.parts[-3:])} {specific_parts[-1]}"


@lru_cache(maxsize=1024)
def _compute_similarity(label_directory: Path, image_directory: Path, root: Path) -> tuple[bool, float]:
    label_path, image_path = (os.path.relpath(path, root) for path in (label_directory, image_directory))
    same_split = find_last_split(Path(label_path).parts) == find_last_split(Path(image_path).parts)
    return same_split, SequenceMatcher(
        None, _mask_role_words(label_path), _mask_role_words(image_path)
    ).ratio()


def _mask_role_words(text: str) -> str:
    return re.sub("annotations?|labels?(txt)?|(jpeg)?images?|imgs?", "*", text.lower())
