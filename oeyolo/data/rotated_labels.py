"""Rotated labels that are distributed separately from their data set, as SSDD's and HRSID's are."""

from collections import Counter
from pathlib import Path

from oeyolo.data.file_index import iterate_files, list_files, normalize_name
from oeyolo.data.labels import ErrorCollector, Manifest
from oeyolo.data.pairing import attach_corners
from oeyolo.data.voc import add_objects, parse_xml
from oeyolo.data.yolo import add_lines, read_label_lines
from sarcfar.pictures import SUFFIXES


def add_rotated_labels(directory: Path, manifest: Manifest) -> bool:
    """Attach the rotated boxes in `directory` to `manifest`. Return whether it is such a directory.

    It is if it holds no images, and label files with rotated boxes that are named after the set's images.
    Objects keep their axis-aligned boxes and classes.
    """
    if not directory.is_dir() or any(iterate_files(directory, SUFFIXES)):
        return False
    image_by_stem = {normalize_name(image.stem): image for image in manifest.labels}
    stem_counts = Counter(normalize_name(image.stem) for image in manifest.labels)
    files = [
        file for file in list_files(directory, {".xml", ".txt"}) if normalize_name(file.stem) in image_by_stem
    ]
    rotated, errors = Manifest(shapes=manifest.shapes), ErrorCollector()
    for file in files:
        with errors.collect_at():
            if stem_counts[normalize_name(file.stem)] > 1:
                raise ValueError(f"{file}: the data set before it has several images of this name")
            image = image_by_stem[normalize_name(file.stem)]
            rotated.labels.setdefault(image, [])
            if file.suffix.lower() == ".xml":
                add_objects(parse_xml(file), file, image, rotated, errors)
            else:
                add_lines(read_label_lines(file), image, {}, rotated, errors)
    if not any(label.corners for labels in rotated.labels.values() for label in labels):
        return False
    errors.raise_if_any()
    for image, labels in rotated.labels.items():
        manifest.labels[image] = attach_corners(manifest.labels[image], labels)
    return True
