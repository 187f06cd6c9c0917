"""A montage of a detector's worst misses and false alarms."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from oeyolo._evaluation.metrics import assign_detections
from oeyolo._predict.drawing import draw_boxes
from oeyolo._predict.overlap import compute_centres, compute_paired_overlap
from oeyolo._predict.result import Result
from oeyolo.data import Sample

GREEN, RED, BLUE = (60, 220, 90), (255, 60, 60), (70, 170, 255)

_COLUMN_COUNT, _MAX_PANELS = 6, 12  # for misses, and for false alarms
_PANEL_SIDE, _GAP, _LINE_HEIGHT = 192, 4, 16
_MIN_CROP_SIDE = 64  # pixels of the image across a panel


class _Outcomes(NamedTuple):
    """One image's axis-aligned boxes, by their outcome at IoU 0.5."""

    hits: np.ndarray
    false_alarms: Result
    missed: np.ndarray


class _DetectionError(NamedTuple):
    image_index: int
    box: np.ndarray
    score: float


def draw_error_montage(samples: Sequence[Sample], results: Sequence[Result], conf: float) -> np.ndarray:
    """Return an image of the missed objects of lowest score, and the false alarms of highest score.

    `results` go down to scores far below `conf`, which distinguishes a near miss from an object with no
    detection at all.
    """
    outcomes = [
        _classify_outcomes(sample, result, conf) for sample, result in zip(samples, results, strict=True)
    ]
    misses = [
        _DetectionError(index, box, _find_best_score(box, results[index]))
        for index, outcome in enumerate(outcomes)
        for box in outcome.missed
    ]
    misses.sort(key=lambda error: (error.score, -np.prod(error.box[2:] - error.box[:2])))
    false_alarms = [
        _DetectionError(index, box, float(score))
        for index, outcome in enumerate(outcomes)
        for box, score, _ in zip(*outcome.false_alarms, strict=True)
    ]
    false_alarms.sort(key=lambda error: -error.score)

    rows = []
    for title, errors in (("missed, in blue", misses), ("false alarms, in red", false_alarms)):
        shown = errors[:_MAX_PANELS]
        text = f"{len(errors)} {title}" + (f": the worst {len(shown)}. Hits are green." if shown else "")
        rows.append(_draw_text_line(text, _COLUMN_COUNT * (_PANEL_SIDE + _GAP)))
        panels = [
            _draw_panel(error, results[error.image_index], outcomes[error.image_index]) for error in shown
        ]
        panels += [np.full_like(panel, 255) for panel in panels[:1]] * (-len(panels) % _COLUMN_COUNT)
        rows += [
            np.hstack(panels[start : start + _COLUMN_COUNT]) for start in range(0, len(panels), _COLUMN_COUNT)
        ]
    return np.vstack(rows)


def _classify_outcomes(sample: Sample, result: Result, conf: float) -> _Outcomes:
    detections, crowd = result.take(result.scores >= conf), np.asarray(sample.crowd, bool)
    is_hit, is_missed = np.zeros(len(detections.scores), bool), ~crowd
    for label in np.unique(detections.labels):
        boxes, objects = np.flatnonzero(detections.labels == label), np.flatnonzero(sample.labels == label)
        assigned = assign_detections(
            detections.boxes[boxes], sample.boxes[objects], crowd[objects], ~crowd[objects]
        )[0]
        is_hit[boxes] = assigned >= 0
        is_missed[objects[assigned[assigned >= 0]]] = False
    return _Outcomes(detections.boxes[is_hit], detections.take(~is_hit), sample.boxes[is_missed])


def _find_best_score(box: np.ndarray, result: Result) -> float:
    ious, _ = compute_paired_overlap(result.boxes, np.broadcast_to(box, result.boxes.shape))
    return float(result.scores[ious >= 0.5].max(initial=0))


def _draw_panel(error: _DetectionError, result: Result, outcomes: _Outcomes) -> np.ndarray:
    image, shrink = result.picture()
    side = max(2 * float((error.box[2:] - error.box[:2]).max()), _MIN_CROP_SIDE)
    corner = np.round((compute_centres(error.box[None])[0] - side / 2) / shrink)
    crop_side = round(side / shrink)
    crop = Image.fromarray(image).crop((*corner.tolist(), *(corner + crop_side).tolist()))
    panel = np.asarray(crop.resize((_PANEL_SIDE, _PANEL_SIDE), Image.Resampling.BILINEAR))
    for boxes, colour in (
        (outcomes.hits, GREEN),
        (outcomes.missed, BLUE),
        (outcomes.false_alarms.boxes, RED),
    ):
        panel = draw_boxes(
            panel, (boxes / shrink - np.tile(corner, 2)) * _PANEL_SIDE / crop_side, colour=colour
        )
    caption = _draw_text_line(f"{error.score:.2f}  {Path(result.path or '').name[-26:]}", _PANEL_SIDE)
    return np.pad(np.vstack([panel, caption]), ((0, _GAP), (0, _GAP), (0, 0)), constant_values=255)


def _draw_text_line(text: str, width: int) -> np.ndarray:
    canvas = Image.new("RGB", (width, _LINE_HEIGHT), "white")
    ImageDraw.Draw(canvas).text((2, 2), text.encode(errors="replace").decode(), "black")
    return np.asarray(canvas)
