"""Recognising a data set's layout from the directory or file that is given."""

import os
from collections.abc import Sequence
from pathlib import Path

from oeyolo.data.coco import read_coco, select_split_files
from oeyolo.data.file_index import ImageIndex, iterate_files, list_files, parse_split_name
from oeyolo.data.labels import ErrorCollector, Manifest, read_lines
from oeyolo.data.splits import add_declared_splits
from oeyolo.data.voc import read_voc
from oeyolo.data.yolo import find_label_files, read_yaml, read_yolo
from sarcfar.pictures import SUFFIXES, list_images

_YAML = (".yaml", ".yml")


def read_manifest(source: Path) -> Manifest:
    """Read one data set's labels and declared splits, or raise `ValueError` naming each bad file."""
    if not source.exists():
        raise FileNotFoundError(f"{source}: no such data set")
    errors = ErrorCollector()
    manifest, index = _detect_and_read_layout(Path(os.path.abspath(source)), errors)  # noqa: PTH100 - keeps symbolic links
    if manifest.labels:
        add_declared_splits(manifest, index, errors)
    errors.raise_if_any()
    if not manifest.labels:
        raise ValueError(f"{source}: contains no images with VOC (.xml), COCO (.json) or YOLO (.txt) labels")
    return manifest


def _detect_and_read_layout(source: Path, errors: ErrorCollector) -> tuple[Manifest, ImageIndex]:
    if source.is_file():
        if source.suffix.lower() in _YAML:
            return _read_yolo_layout(source.parent, source, errors)
        if source.suffix.lower() != ".json":
            raise ValueError(f"{source}: data must be a directory, a COCO .json file or a YOLO .yaml file")
        # A file that is named for a split is read together with the other splits' files.
        siblings = list_images(source.parent, {".json"}) if parse_split_name(source.stem) else []
        index = ImageIndex(_find_image_root(source.parent))
        return read_coco(index, select_split_files(source, siblings), errors), index
    files = list_files(source, {".xml", ".json", *_YAML})
    xml, json, configs = (
        [x for x in files if x.suffix.lower() in candidates] for candidates in ([".xml"], [".json"], _YAML)
    )
    # A top-level YAML defines the set. A nested one may belong to a converted copy.
    if config := _find_single_config(source, [path for path in configs if path.parent == source]):
        return _read_yolo_layout(source, config, errors)
    index = ImageIndex(_find_image_root(source) if xml or json else source)
    for candidates, read_layout in ((xml, read_voc), (json, read_coco)):
        manifest = read_layout(index, candidates, errors)
        if manifest.labels or errors.messages:
            _check_single_layout(manifest, index, json if read_layout is read_voc else [], errors)
            return manifest, index
    config = _find_single_config(source, configs)
    return _read_yolo_layout(config.parent if config else source, config, errors)


def _read_yolo_layout(root: Path, config: Path | None, errors: ErrorCollector) -> tuple[Manifest, ImageIndex]:
    index = ImageIndex(root)
    return read_yolo(index, config, errors), index


def _check_single_layout(
    manifest: Manifest, index: ImageIndex, json: Sequence[Path], errors: ErrorCollector
) -> None:
    """An image without a label file counts as a negative, which is wrong if another layout has its labels."""
    unlabelled_images = [image for image in manifest.labels if image not in manifest.files]
    if not unlabelled_images:
        return
    coco = read_coco(index, json, ErrorCollector())
    other_label_files = {image: file for image, file in coco.files.items() if coco.labels[image]}
    other_label_files |= {
        x: file
        for x, file in find_label_files(unlabelled_images, index, ErrorCollector()).items()
        if read_lines(file)
    }
    if image := next(filter(other_label_files.__contains__, unlabelled_images), None):
        first = next(iter(manifest.files.values()))
        errors.messages.append(
            f"{other_label_files[image]} labels {image.name}, but {first} is of another layout; keep one"
        )


def _find_single_config(source: Path, files: Sequence[Path]) -> Path | None:
    configs = [path for path in files if read_yaml(path)]
    if len(configs) > 1:
        raise ValueError(f"{source}: holds {configs[0]} and {configs[1]}; give the one to use")
    return configs[0] if configs else None


def _find_image_root(directory: Path) -> Path:
    """Return `directory` if there are images under it, and otherwise its parent."""
    return directory if any(iterate_files(directory, SUFFIXES)) else directory.parent
