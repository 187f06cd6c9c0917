"""Scoring a detector on labelled images."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oeyolo._evaluation.error_montage import draw_error_montage
from oeyolo._evaluation.metrics import AREA_RANGES, MIN_SCORE, Matches, match_detections
from oeyolo._predict.detector import Detector, load
from oeyolo._predict.result import Result
from oeyolo._preprocessing.resample import RESOLUTIONS
from oeyolo._preprocessing.sources import DatasetImage
from oeyolo.data import Dataset, Sample, check_output, get_default_split, open_dataset
from oeyolo.data.file_index import normalize_name, parse_split_name
from sarcfar.pictures import SUFFIXES, write_picture
from sarcfar.support import StrPath, check_writable, protect_inputs, to_paths, write_text

DETECTION_RATE_PRECISION = 0.9

Report = dict[str, Any]


def evaluate(
    weights: StrPath | Detector | None,
    data: StrPath | Sequence[StrPath],
    split: str | None = None,
    *,
    conf: float | None = None,
    iou: float | None = None,
    imgsz: int | None = None,
    scale: str | None = None,
    pixel_size: float | None = None,
    device: str | None = None,
    degrade: bool = False,
    predictions: StrPath | None = None,
    sheet: StrPath | None = None,
) -> Report:
    """Score weights on labelled images, as ``oeyolo val`` does.

    Parameters
    ----------
    weights : path, Detector or None
        As for `load`, or what that returned.
    data : path or list of them
        A VOC, COCO or YOLO data set, or several to join.
    split : str, optional
        A split, or "all". By default "val", or the split that a single COCO file is named for.
    conf : float, optional
        The score at which precision and recall are read. By default the one that training chose.
    iou, imgsz, scale, pixel_size
        As for `Detector.predict`. Images are read as in training, without their georeferencing.
    device : str, optional
        As for `load`.
    degrade : bool
        Also score coarser images, as if every 256 pixels had been only 181, 128 or 86.
    predictions : path, optional
        Write every box to this .json, in COCO's format of results.
    sheet : path, optional
        Draw the worst misses and false alarms in this image.

    Returns
    -------
    dict
        The counts of ``pictures`` and ``objects``; and from 0 to 1, ``precision``, ``recall``, ``ap50``,
        ``ap50_95`` and ``detection_rate``, the highest recall at a precision of 0.9. The same by name under
        ``classes`` and ``sizes``, under ``rotated`` if the weights and the labels have rotated boxes, and
        under ``resolutions`` with `degrade`. ``drawn_from`` is the number of images in a set that lacks the
        split, which was then drawn at random, and otherwise None.

    Examples
    --------
    >>> import pathlib, oeyolo
    >>> from sarcfar import pictures, simulate
    >>> ship = simulate.Ship(63.5, 63.5, 40, 10, 90, contrast_db=20)
    >>> pictures.write_picture("set/a.png", simulate.picture((128, 128), [ship], looks=4).image)
    >>> _ = pathlib.Path("set/a.txt").write_text("0 0.5 0.5 0.33 0.09")
    >>> figures = oeyolo.evaluate("shipped", "set", "all")
    >>> figures["recall"], figures["sizes"]["small"]["objects"]
    (1.0, 1)
    """
    detector = weights if isinstance(weights, Detector) else load(weights, device)
    sources = to_paths(data)
    conf, split = detector.spec.resolve_confidence(conf), split or get_default_split(sources)
    dataset = open_dataset(sources, detector.spec.split_seed)
    _check_outputs(predictions, sheet, sources, dataset)
    samples = _relabel_samples(dataset.split(split), dataset.names, detector.names)

    def predict_at_resolution(resolution: int) -> list[Result]:
        paths = [sample.path for sample in samples]
        return _predict_images(
            detector, paths, iou=iou, imgsz=imgsz, scale=scale, pixel_size=pixel_size, resolution=resolution
        )

    results = predict_at_resolution(RESOLUTIONS[0])
    is_drawn = (split if split in dataset.splits else parse_split_name(split)) in dataset.drawn
    report = {
        "split": split,
        "pictures": len(samples),
        "drawn_from": len(dataset.split("all")) if is_drawn else None,
        "conf": conf,
        **_compute_metrics(samples, results, detector, conf),
    }
    if degrade:
        coarser = map(predict_at_resolution, RESOLUTIONS[1:])
        report["resolutions"] = {
            resolution: _summarize_matches(
                match_detections(samples, resolution_results, len(detector.names)), conf
            )
            for resolution, resolution_results in zip(RESOLUTIONS, [results, *coarser], strict=True)
        }
    if predictions is not None:
        write_text(
            predictions, json.dumps(_to_coco_results(samples, results, dataset, detector.names)) + "\n"
        )
    if sheet is not None:
        write_picture(sheet, draw_error_montage(samples, results, conf))
    return report


def match_predictions(
    detector: Detector,
    samples: Sequence[Sample],
    names: Sequence[str],
    *,
    resolution: int | np.ndarray = RESOLUTIONS[0],
) -> Matches:
    """Predict on `samples`, whose labels index `names`, and match the boxes in source pixels.

    `resolution` is what to degrade the images to: one number, or one per image.
    """
    samples = _relabel_samples(samples, names, detector.names)
    resolutions = np.broadcast_to(resolution, len(samples))
    results: dict[int, Result] = {}
    for group_resolution in np.unique(resolutions).tolist():
        indices = np.flatnonzero(resolutions == group_resolution).tolist()
        group_results = _predict_images(
            detector, [samples[index].path for index in indices], resolution=group_resolution
        )
        results.update(zip(indices, group_results, strict=True))
    return match_detections(samples, [results[index] for index in range(len(samples))], len(detector.names))


def map_classes(names: Sequence[str], known: Sequence[str], used: Iterable[int]) -> np.ndarray:
    """Return the index in `known` of each of `names`. A single class is the same class under any name."""
    if len(names) == len(known) == 1:
        return np.zeros(1, np.int64)
    index = {normalize_name(name): number for number, name in enumerate(known)}
    if unknown_names := [names[label] for label in sorted(used) if normalize_name(names[label]) not in index]:
        raise ValueError(
            f"the data has the class {unknown_names[0]!r}, and the weights know {', '.join(known)}"
        )
    return np.array([index.get(normalize_name(name), -1) for name in names], np.int64)


def format_report(report: Report) -> str:
    """Return the result of `evaluate` as printable text, in percent."""
    lines = ["{split}: {pictures} images, {objects} objects; P and R at score {conf:.3f}".format(**report)]
    if report["drawn_from"]:
        lines.append(
            "the data has no split {split}, so {pictures} of its {drawn_from} images were drawn at random, "
            "as in training; the split named all has every image".format(**report)
        )
    lines += [
        f"resolution {resolution:3}  {format_metrics(row)}  "
        f"detection rate {100 * row['detection_rate']:.1f} at precision {100 * DETECTION_RATE_PRECISION:.0f}"
        for resolution, row in report.get("resolutions", {}).items()
    ] or [format_metrics(report)]
    rows = list(report["classes"].items()) if len(report["classes"]) > 1 else []
    rows += report["sizes"].items()
    if "rotated" in report:
        rows.append(("rotated", report["rotated"]))
    lines += [f"{name}, {row['objects']} objects: {format_metrics(row)}" for name, row in rows]
    return "\n".join(lines)


def format_metrics(row: dict[str, float]) -> str:
    titles = {"precision": "P", "recall": "R", "ap50": "AP50", "ap50_95": "AP50:95"}
    return "  ".join(f"{title} {100 * row[name]:.1f}" for name, title in titles.items())


def _predict_images(detector: Detector, paths: Sequence[Path], **settings: Any) -> list[Result]:
    return detector.predict(map(DatasetImage, paths), MIN_SCORE, **settings)  # type: ignore[arg-type]


def _relabel_samples(samples: Sequence[Sample], names: Sequence[str], known: Sequence[str]) -> list[Sample]:
    classes = map_classes(names, known, {int(label) for sample in samples for label in sample.labels})
    return [dataclasses.replace(sample, labels=classes[sample.labels]) for sample in samples]


def _summarize_matches(matches: Matches, conf: float) -> dict[str, float]:
    rate = matches.compute_recall_at(DETECTION_RATE_PRECISION)
    return {
        "objects": int(matches.object_counts.sum()),
        **matches.compute_summary(conf),
        "detection_rate": rate,
    }


def _compute_metrics(
    samples: Sequence[Sample], results: Sequence[Result], detector: Detector, conf: float
) -> Report:
    """The metrics of all objects, of each class and size that has any, and of their rotated boxes."""
    classes = len(detector.names)
    matches = match_detections(samples, results, classes)
    by_class = {
        detector.names[k]: matches.select_class(k)
        for k in np.flatnonzero(matches.object_counts.sum(0)).tolist()
    }
    by_size = {
        name: match_detections(samples, results, classes, areas=areas) for name, areas in AREA_RANGES.items()
    }
    report: Report = {
        **_summarize_matches(matches, conf),
        "classes": {name: _summarize_matches(subset, conf) for name, subset in by_class.items()},
        "sizes": {
            name: _summarize_matches(subset, conf)
            for name, subset in by_size.items()
            if subset.object_counts.any()
        },
    }
    # Of several joined data sets, only those with rotated labels can score them.
    sources = {sample.source for sample in samples if np.isfinite(sample.corners).any()}
    if sources and detector.spec.architecture.rotated:
        rotated_indices = [number for number, sample in enumerate(samples) if sample.source in sources]
        rotated = match_detections(
            [samples[n] for n in rotated_indices],
            [results[n] for n in rotated_indices],
            classes,
            rotated=True,
        )
        report["rotated"] = _summarize_matches(rotated, conf)
    return report


def _to_coco_results(
    samples: Sequence[Sample], results: Sequence[Result], dataset: Dataset, names: Sequence[str]
) -> list[dict[str, object]]:
    """A COCO set keeps its ids. Other sets get class indices and file stems, as integers if numeric."""
    categories: dict[int, int] = {}
    for number, label in enumerate(map_classes(dataset.names, names, ()).tolist()):
        categories[label] = dataset.category_ids.get(dataset.names[number], number)
    entries = []
    for sample, result in zip(samples, results, strict=True):
        stem, image_id = sample.path.stem, sample.image_id
        if image_id is None:
            image_id = int(stem) if stem.isdecimal() else stem
        for k in np.flatnonzero(np.isin(result.labels, list(categories))):
            low, high = result.boxes[k].astype(float).reshape(2, 2)
            entry = {
                "image_id": image_id,
                "file_name": sample.path.name,
                "category_id": categories[int(result.labels[k])],
                "bbox": np.append(low, high - low).round(3).tolist(),
                "score": round(float(result.scores[k]), 5),
            }
            if result.corners is not None:
                entry["corners"] = result.corners[k].astype(float).round(3).tolist()
            entries.append(entry)
    return entries


def _check_outputs(
    predictions: StrPath | None, sheet: StrPath | None, sources: Sequence[Path], dataset: Dataset
) -> None:
    if predictions is not None:
        check_output(Path(predictions), sources)
    if sheet is not None:
        if Path(sheet).suffix.lower() not in SUFFIXES:
            raise ValueError(f"{sheet}: the sheet must be a .png, .jpg or .tif file")
        check_writable([sheet])
        protect_inputs([sheet], (sample.path for sample in dataset.split("all")))
