"""Labelled data sets in the VOC, COCO and YOLO layouts, recognised from the directory or file given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from oeyolo.data.coco import is_coco
from oeyolo.data.file_index import list_files, normalize_name, parse_split_name
from oeyolo.data.labels import Manifest, Sample
from oeyolo.data.layout_detection import read_manifest
from oeyolo.data.rotated_labels import add_rotated_labels
from oeyolo.data.splits import complete_splits
from sarcfar.support import StrPath, check_writable, protect_inputs, to_paths

__all__ = ["Dataset", "Sample", "open_dataset"]


@dataclass(frozen=True)
class Dataset:
    """Class names, and the samples of each split. `drawn` names those that a seed drew, if only in part."""

    names: tuple[str, ...]
    splits: dict[str, list[Sample]]
    drawn: frozenset[str] = frozenset()
    category_ids: dict[str, int] = field(default_factory=dict)
    """The id of each class in the set's COCO files, if it has such."""

    def split(self, name: str) -> list[Sample]:
        """Return the samples of one split; "all" is every image."""
        if name == "all":
            return list({sample.path: sample for split in self.splits.values() for sample in split}.values())
        for key in (name, parse_split_name(name)):
            if key in self.splits:
                return self.splits[key]
        raise ValueError(f"the data has no split {name!r}; it has {', '.join(sorted(self.splits))} and all")


def open_dataset(sources: StrPath | Sequence[StrPath], seed: int = 0) -> Dataset:
    """Read the labels of one data set, or of several as one; `seed` draws the splits that a set lacks.

    A source is a directory, a COCO JSON file or a YOLO data YAML. Classes of one name, in any letter case,
    are one class. A directory of rotated labels alone adds them to the set before it.
    Raises `ValueError` naming each bad label file and line.

    Examples
    --------
    >>> from pathlib import Path
    >>> from sarcfar import pictures, simulate
    >>> pictures.write_picture("ships/val/a.png", simulate.picture((100, 200)).image)
    >>> _ = Path("ships/val/a.txt").write_text("0 0.5 0.5 0.1 0.2")
    >>> open_dataset("ships").splits["val"][0].boxes.tolist()
    [[90.0, 40.0, 110.0, 60.0]]
    """
    manifests: list[Manifest] = []
    for path in to_paths(sources):
        if not (manifests and add_rotated_labels(path, manifests[-1])):
            manifests.append(read_manifest(path))
    names: dict[str, str] = {}
    for manifest in manifests:
        used = sorted({label.name for labels in manifest.labels.values() for label in labels})
        for name in (*manifest.names, *used):
            names.setdefault(normalize_name(name), name)
    class_indices = {name: number for number, name in enumerate(names)}
    splits: dict[str, list[Sample]] = {}
    drawn: set[str] = set()
    for source, manifest in enumerate(manifests):
        samples = {path: _build_sample(path, manifest, class_indices, source) for path in manifest.labels}
        source_splits, source_drawn = complete_splits(manifest, seed)
        drawn |= source_drawn
        for split, members in source_splits.items():
            splits.setdefault(split, []).extend(samples[path] for path in members)
    category_ids = {
        names[normalize_name(name)]: number
        for manifest in manifests
        for name, number in manifest.category_ids.items()
        if normalize_name(name) in names
    }
    return Dataset(tuple(names.values()) or ("ship",), splits, frozenset(drawn), category_ids)


def get_default_split(sources: Sequence[Path]) -> str:
    """Return the split that a single COCO file is named for, and otherwise "val"."""
    file_split = (
        len(sources) == 1 and sources[0].suffix.lower() == ".json" and parse_split_name(sources[0].stem)
    )
    return file_split or "val"


def check_output(out: Path, sources: Sequence[Path]) -> None:
    """Raise `ValueError` unless `out` is a .json that cannot be a label file of the data sets."""
    if out.suffix.lower() != ".json":
        raise ValueError(f"{out}: the output must be a .json file")
    check_writable([out])
    if out.exists():
        directories = [source if source.is_dir() else source.parent for source in sources]
        protect_inputs(
            [out],
            (path for directory in directories for path in list_files(directory, {".json"}) if is_coco(path)),
        )


def _build_sample(path: Path, manifest: Manifest, class_indices: dict[str, int], source: int) -> Sample:
    labels = list(dict.fromkeys(manifest.labels[path]))  # removes duplicate objects
    return Sample(
        path,
        manifest.shapes[path],
        np.array([label.box for label in labels], np.float32).reshape(-1, 4),
        np.array([class_indices[normalize_name(label.name)] for label in labels], np.int64),
        np.array([label.crowd for label in labels], bool),
        np.array([label.corners or [np.nan] * 8 for label in labels], np.float32).reshape(-1, 4, 2),
        source,
        manifest.image_ids.get(path),
    )
