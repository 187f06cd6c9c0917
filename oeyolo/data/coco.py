"""The COCO layout: a JSON file per split."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from oeyolo.data.file_index import ImageIndex, get_directory_split, parse_split_name
from oeyolo.data.labels import ErrorCollector, Manifest, parse_numbers, rotate_box

_OTHER_TASKS = re.compile("keypoints|captions|stuff|panoptic")


def read_coco(index: ImageIndex, files: Sequence[Path], errors: ErrorCollector) -> Manifest:
    """Read those of `files` that are COCO files. Files that share an image must agree on its objects."""
    manifest = Manifest()
    # The official COCO download has other tasks' files beside those of the objects.
    for file in [file for file in files if not _OTHER_TASKS.search(file.stem.lower())] or files:
        with errors.collect_at():
            document = _parse_json(file)
            if not _has_labels(document):
                continue
            with errors.collect_at(file), _translate_field_errors():
                file_manifest = replace(manifest, labels={})
                _read_document(document, file, index, file_manifest, errors)
                for image, labels in file_manifest.labels.items():
                    if set(manifest.labels.setdefault(image, labels)) != set(labels):
                        other = manifest.files[image]
                        raise ValueError(
                            f"gives {image.name} other objects than {other}; give the one to use"
                        )
                    manifest.files.setdefault(image, file)
                if split := parse_split_name(file.stem) or get_directory_split(file, index.root):
                    manifest.splits.setdefault(split, []).extend(file_manifest.labels)
    return manifest


def select_split_files(file: Path, siblings: Sequence[Path]) -> list[Path]:
    """Return `file`, and for each other split the one of `siblings` with the most similar name."""
    file_by_split = {parse_split_name(file.stem): file}
    for other in sorted(siblings, key=lambda x: -SequenceMatcher(None, file.stem, x.stem).ratio()):
        file_by_split.setdefault(parse_split_name(other.stem), other)
    return sorted(other for split, other in file_by_split.items() if split or other == file)


def is_coco(file: Path) -> bool:
    return _has_labels(_parse_json(file))


def _has_labels(document: object) -> bool:
    return isinstance(document, dict) and "images" in document and "annotations" in document


def _parse_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"{file}:{error.lineno}: bad JSON ({error.msg})") from None
    except UnicodeDecodeError:
        raise ValueError(f"{file}: is not UTF-8 text; save it as UTF-8") from None


def _read_document(
    document: dict[str, Any], file: Path, index: ImageIndex, manifest: Manifest, errors: ErrorCollector
) -> None:
    names = {str(category["id"]): str(category["name"]).strip() for category in document["categories"]}
    manifest.category_ids.update({names[str(x["id"])]: x["id"] for x in document["categories"]})
    image_by_id: dict[str, Path | None] = {}
    file_names: dict[Path, str] = {}
    for number, record in enumerate(document["images"]):
        with errors.collect_at(f"{file}: images[{number}]"), _translate_field_errors():
            if (key := str(record["id"])) in image_by_id:
                raise ValueError(f"the id {key} is used twice")
            image_by_id[key] = None
            image = index.find_image(record["file_name"], file.with_suffix(""))
            if file_names.setdefault(image, record["file_name"]) != record["file_name"]:
                raise ValueError(f"{record['file_name']} is missing; {image} is that of {file_names[image]}")
            manifest.add_image(image)
            manifest.image_ids[image] = record["id"]
            if split := parse_split_name(str(record.get("split"))):
                manifest.splits.setdefault(split, []).append(image)
            manifest.check_size(image, record.get("width"), record.get("height"))
            image_by_id[key] = image
    used_categories = set()
    for number, annotation in enumerate(document["annotations"]):
        with errors.collect_at(f"{file}: annotations[{number}]"), _translate_field_errors():
            record, category = str(annotation["image_id"]), str(annotation["category_id"])
            if record not in image_by_id or category not in names:
                raise ValueError(f"image {record} or category {category} is not declared")
            used_categories.add(category)
            if object_image := image_by_id[record]:
                _add_object(annotation, object_image, names[category], manifest)
    boxes = [label.box for labels in manifest.labels.values() for label in labels]
    if len(boxes) > 1 and max(map(max, boxes)) <= 1:
        raise ValueError("all bbox values are at most 1, so they look normalized; COCO's must be in pixels")
    # Exporters often declare a parent category that nothing belongs to.
    manifest.names += [name for category, name in names.items() if category in used_categories]


def _add_object(annotation: dict[str, Any], image: Path, name: str, manifest: Manifest) -> None:
    crowd, outlines = annotation.get("iscrowd") in (1, "1"), annotation.get("segmentation")
    points = (
        parse_numbers(x for polygon in outlines for x in _to_list(polygon))
        if isinstance(outlines, list)
        else []
    )
    box = parse_numbers(annotation["bbox"] if not points else annotation.get("bbox") or [])
    degrees = parse_numbers([(annotation.get("attributes") or {}).get("rotation") or 0])[0]
    # Tools differ on an angle's unit and sense, and on whether x, y is then the centre.
    has_angle = len(box) == 5 or any(annotation.get(key) for key in ("angle", "theta", "rotation"))
    if len(box) == 8 or (has_angle and len(points) == 8):
        manifest.add_rotated(image, name, box if len(box) == 8 else points)
    elif points and (has_angle or not box):
        manifest.add_outline(image, name, points, crowd=crowd)
    elif has_angle:
        raise ValueError(
            "the unit and direction of its angle are unknown; give the four corners as its segmentation"
        )
    elif len(box) != 4:
        raise ValueError(f"bbox must be x, y, width, height; got {annotation['bbox']}")
    else:
        x, y, width, height = box
        if degrees and not crowd:
            manifest.add_rotated(image, name, rotate_box((x, y, x + width, y + height), degrees))
        else:
            manifest.add_label(image, name, (x, y, x + width, y + height), crowd=crowd)


def _to_list(polygon: object) -> list[object]:
    """Some files give an outline's numbers without the enclosing list."""
    return polygon if isinstance(polygon, list) else [polygon]


@contextmanager
def _translate_field_errors() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"the field {error} is missing") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"a field has the wrong type ({error})") from None
