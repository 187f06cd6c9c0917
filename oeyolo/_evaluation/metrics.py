"""Precision, recall and average precision, by the rules of COCO's evaluation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oeyolo._predict.overlap import (
    boxes_to_corners,
    compute_centres,
    compute_paired_overlap,
    corners_to_boxes,
    find_points_in_boxes,
)
from oeyolo._predict.result import Result
from oeyolo.data.labels import Sample
from sarcfar.support.kernels import compile_kernel

MIN_SCORE = 0.001
"""Average precision counts the detections from this score up."""
AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)}
"""COCO's sizes, as the minimum and maximum area of a box in pixels."""

_RECALLS = np.linspace(0, 1, 101)
_IOUS = np.linspace(0.5, 0.95, 10)
_MAX_DETECTIONS = 100


@dataclass(frozen=True)
class Matches:
    """Every detection in a set of images, best first, and whether COCO's rules match it with a label.

    The methods take `counts`, how many times to count each image, which serves subsets and the bootstrap.
    """

    image_indices: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray
    """(10, detections): matched at each IoU from 0.50 to 0.95."""
    misses: np.ndarray
    """(10, detections): not matched, and of the size that is scored."""
    object_counts: np.ndarray
    """(images, classes): how many objects are labelled."""

    def select_class(self, label: int) -> "Matches":
        """Return the matches of one class alone."""
        is_in_class, truths = (
            self.labels == label,
            self.object_counts * (np.arange(self.object_counts.shape[1]) == label),
        )
        return Matches(
            self.image_indices[is_in_class],
            self.labels[is_in_class],
            self.scores[is_in_class],
            self.hits[:, is_in_class],
            self.misses[:, is_in_class],
            truths,
        )

    def compute_average_precision(self, counts: np.ndarray | None = None) -> tuple[float, float]:
        """Return COCO's AP50 and AP50:95, averaged over the classes that have labels."""
        counts = np.ones(len(self.object_counts)) if counts is None else counts
        totals = counts @ self.object_counts
        table = np.zeros((max(1, int(np.count_nonzero(totals))), len(self.hits)))
        for row, label in zip(table, np.flatnonzero(totals), strict=False):
            is_in_class = self.labels == label
            hits, misses = (
                (x[:, is_in_class] * counts[self.image_indices[is_in_class]]).cumsum(1)
                for x in (self.hits, self.misses)
            )
            precision = np.pad(hits / np.maximum(hits + misses, 1), ((0, 0), (0, 1)))
            envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            for level, recall in enumerate(hits / totals[label]):
                row[level] = envelope[level, np.searchsorted(recall, _RECALLS)].mean()
        return float(table[:, 0].mean()), float(table.mean())

    def compute_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return precision and recall at IoU 0.5, with each of `scores` as the threshold; classes pooled."""
        last_tied = np.searchsorted(-self.scores, -self.scores, side="right") - 1
        hits, misses = self.hits[0].cumsum()[last_tied], self.misses[0].cumsum()[last_tied]
        return hits / np.maximum(hits + misses, 1), hits / max(self.object_counts.sum(), 1)

    def find_best_threshold(self) -> float | None:
        """Return the score threshold of the best F1, midway to the next score; None if nothing matched."""
        if not self.hits[0].any():
            return None
        precision, recall = self.compute_curve()
        lowest_kept = self.scores[np.argmax(precision * recall / np.maximum(precision + recall, 1e-9))]
        return float(lowest_kept + self.scores[self.scores < lowest_kept].max(initial=0)) / 2

    def compute_recall_at(self, precision: float) -> float:
        """Return the highest recall of any threshold that has at least `precision`."""
        precisions, recalls = self.compute_curve()
        return float(recalls[precisions >= precision].max(initial=0))

    def compute_summary(self, threshold: float) -> dict[str, float]:
        """Return precision and recall of the detections from `threshold` up, AP50 and AP50:95."""
        kept = np.count_nonzero(self.scores >= threshold)
        precision, recall = (float(x[kept - 1]) if kept else 0.0 for x in self.compute_curve())
        ap50, ap = self.compute_average_precision()
        return {"precision": precision, "recall": recall, "ap50": ap50, "ap50_95": ap}


def match_detections(
    samples: Sequence[Sample],
    results: Sequence[Result],
    classes: int,
    *,
    areas: tuple[float, float] = (0, math.inf),
    rotated: bool = False,
) -> Matches:
    """Match each image's detections with its labels, by their axis-aligned boxes or their `rotated` ones.

    As in COCO, its best 100 of each class count; but all do where more than 100 are labelled. An object is
    ignored if it is a crowd, if its box is outside `areas`, or if it lacks the rotated
    box that is asked for.
    """
    object_counts = np.zeros((len(samples), classes), np.int64)
    no_matches = np.zeros((len(_IOUS), 0), bool)
    parts: list[tuple[np.ndarray, ...]] = [
        (np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0), no_matches, no_matches)
    ]
    for image_index, (sample, result) in enumerate(zip(samples, results, strict=True)):
        objects, shapes, crowd = sample.boxes, result.boxes, np.asarray(sample.crowd, bool)
        if rotated:
            assert result.corners is not None
            has_none = np.isnan(sample.corners).any((1, 2))
            objects = np.where(has_none[:, None, None], boxes_to_corners(sample.boxes), sample.corners)
            shapes, crowd = result.corners, crowd | has_none
        is_scored = ~crowd & _is_in_area_range(sample.boxes, areas)
        object_counts[image_index] = np.bincount(sample.labels[is_scored], minlength=classes)
        ranked = np.argsort(-result.scores, kind="stable")
        for label in np.unique(result.labels).tolist():
            is_in_class = sample.labels == label
            limit = None if np.count_nonzero(is_in_class & ~crowd) > _MAX_DETECTIONS else _MAX_DETECTIONS
            detection_indices = ranked[result.labels[ranked] == label][:limit]
            assigned = assign_detections(
                shapes[detection_indices], objects[is_in_class], crowd[is_in_class], is_scored[is_in_class]
            )
            hits = np.append(is_scored[is_in_class], False)[assigned]
            misses = (assigned < 0) & _is_in_area_range(result.boxes[detection_indices], areas)
            identifiers = np.full(len(detection_indices), image_index), np.full(len(detection_indices), label)
            parts.append((*identifiers, result.scores[detection_indices], hits, misses))
    image_indices, labels, scores, hits, misses = (np.concatenate(x, -1) for x in zip(*parts, strict=True))
    order = np.argsort(-scores, kind="stable")
    return Matches(
        image_indices[order], labels[order], scores[order], hits[:, order], misses[:, order], object_counts
    )


def assign_detections(
    detections: np.ndarray, objects: np.ndarray, crowd: np.ndarray, is_scored: np.ndarray
) -> np.ndarray:
    """At each IoU from 0.50 to 0.95, the object that each of `detections` (best first) matches, or -1.

    Each takes the unassigned object of greatest overlap, and prefers one that `is_scored`. A `crowd` matches
    any number of the boxes that lie in it.
    """
    # An object that overlaps a box by half has its centre in that box.
    search_boxes = (detections if detections.ndim == 2 else corners_to_boxes(detections)) + np.array(
        [-1, -1, 1, 1]
    )
    singles, crowds = np.flatnonzero(~crowd), np.flatnonzero(crowd)
    detection_indices, object_indices = find_points_in_boxes(compute_centres(objects[singles]), search_boxes)
    detection_indices = np.append(detection_indices, np.repeat(np.arange(len(detections)), len(crowds)))
    object_indices = np.append(singles[object_indices], np.tile(crowds, len(detections)))
    ious, covered_fractions = compute_paired_overlap(detections[detection_indices], objects[object_indices])
    overlaps = np.where(crowd[object_indices], covered_fractions, ious)
    order = np.lexsort((-object_indices, -overlaps, ~is_scored[object_indices], detection_indices))
    assigned = np.full((len(_IOUS), len(detections)), -1)
    _assign_pairs(
        detection_indices[order],
        object_indices[order],
        overlaps[order],
        crowd,
        np.zeros((len(_IOUS), len(objects)), bool),
        assigned,
    )
    return assigned


def _is_in_area_range(boxes: np.ndarray, areas: tuple[float, float]) -> np.ndarray:
    area = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return (areas[0] <= area) & (area <= areas[1])


@compile_kernel
def _assign_pairs(
    detection_indices: np.ndarray,
    object_indices: np.ndarray,
    overlaps: np.ndarray,
    crowd: np.ndarray,
    is_taken: np.ndarray,
    assigned: np.ndarray,
) -> None:
    """Assign greedily. The (detection, object) pairs are sorted by detection, then by its preference."""
    for level, min_iou in enumerate(_IOUS):
        for pair in range(len(overlaps)):
            detection_index, object_index = detection_indices[pair], object_indices[pair]
            if (
                overlaps[pair] >= min_iou
                and assigned[level, detection_index] < 0
                and not is_taken[level, object_index]
            ):
                assigned[level, detection_index], is_taken[level, object_index] = (
                    object_index,
                    not crowd[object_index],
                )
