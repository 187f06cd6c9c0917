"""`oeyolo predict --save-labels`: predictions as YOLO text files, which `oeyolo.data` reads."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from oeyolo._spec import Spec
from sarcfar.scene import SceneResult
from sarcfar.support import check_writable, write_text
from sarcfar.support.scenes import Writer, find_sources

CLASS_FILE_NAME = "classes.txt"

_CORNER_RANGE = (-0.5, 1.5)  # a rotated box may cross the image's edge; the reader accepts this much


def create_label_writer(inputs: Sequence[str], directory: Path, spec: Spec) -> Writer:
    """Check that `directory` can take a label file for each of `inputs`, and return their writer."""
    sources_by_name = {CLASS_FILE_NAME: "the class names"}
    label_paths = {}
    for source in find_sources(inputs):
        path = label_paths[str(source)] = directory / f"{source.path.stem}.txt"
        # A label file is paired with its image by stem, so it cannot take another name.
        if (other := sources_by_name.setdefault(path.name.casefold(), str(source))) != str(source):
            raise ValueError(f"{path}: would hold both {other} and the labels of {source}; rename an input")
    class_path = directory / CLASS_FILE_NAME
    check_writable([class_path, *label_paths.values()])
    if class_path.exists():
        listed = tuple(
            filter(None, map(str.strip, class_path.read_text("utf-8-sig", "replace").splitlines()))
        )
        if listed[: len(spec.names)] != spec.names:
            raise ValueError(
                f"{class_path}: lists the classes {list(listed)}, but the weights have {list(spec.names)}; "
                "choose another directory"
            )
    return functools.partial(_write_label_files, class_path, label_paths, spec)


def _write_label_files(
    class_path: Path, label_paths: Mapping[str, Path], spec: Spec, results: Sequence[SceneResult], *_: object
) -> None:
    """An existing file is kept, since it may hold labels that a person has drawn or corrected."""
    if not class_path.exists():
        write_text(class_path, "".join(f"{name}\n" for name in spec.names))
    existing = []
    for result in results:
        path = label_paths[str(result.path)]
        if path.exists():
            existing.append(path)
        else:
            write_text(path, _format_labels(result, spec))
    if existing:
        others = f" and {len(existing) - 1} more" if existing[1:] else ""
        warnings.warn(
            f"{existing[0]}{others}: not overwritten; delete a label file to replace it", stacklevel=2
        )


def _format_labels(result: SceneResult, spec: Spec) -> str:
    """One line per ship: its class index, then four corners or else centre and size, normalized."""
    image_size, lines = np.array(result.shape[::-1]), []
    for ship in sorted(result.ships, key=lambda ship: -(ship.score or 0)):
        if ship.is_rejected:
            continue
        if ship.corners is None:
            low, high = np.reshape(ship.detection.box, (2, 2)) / image_size
            values = np.concatenate([(low + high) / 2, high - low])
        else:
            values = (np.array(ship.corners) / image_size).clip(*_CORNER_RANGE).ravel()
        lines.append(f"{spec.names.index(ship.label or '')} {' '.join(f'{x:.7f}' for x in values)}\n")
    return "".join(lines)
