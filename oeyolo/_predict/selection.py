"""From decoded output cells to final boxes on the host: threshold, suppression, voting and rescaling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from oeyolo._boxes import compute_oriented_corners
from oeyolo._predict.overlap import average_matching_boxes, suppress_overlaps
from oeyolo._predict.result import Result
from oeyolo._preprocessing.resample import RESOLUTIONS
from oeyolo._spec import Spec
from sarcfar.support import Pair

MAX_DETECTIONS = 1000
"""The maximum box count of one image, or of one patch of a large image."""

_MIN_VOTING_SCORE = 0.05


class Selection(NamedTuple):
    """The score threshold, the IoU of suppression, and the fraction of its resolution that an image keeps."""

    conf: float
    iou: float
    ratio: float = 1.0

    @classmethod
    def from_settings(
        cls, spec: Spec, conf: float | None, iou: float | None, resolution: int = RESOLUTIONS[0]
    ) -> "Selection":
        """Validate the user's settings. None selects the value in `spec`."""
        if iou is not None and not 0 <= iou <= 1:
            raise ValueError(f"iou must be from 0 to 1, got {iou!r}")
        if not RESOLUTIONS[-1] <= resolution <= RESOLUTIONS[0]:
            raise ValueError(
                f"resolution must be from {RESOLUTIONS[-1]} to {RESOLUTIONS[0]}, got {resolution}"
            )
        return cls(
            spec.resolve_confidence(conf), spec.nms_iou if iou is None else iou, resolution / RESOLUTIONS[0]
        )

    @property
    def min_score(self) -> float:
        """The minimum score of a candidate: a box that may be kept, or may vote on one that is."""
        return min(self.conf, _MIN_VOTING_SCORE)


class SelectedBoxes(NamedTuple):
    """A row is a box clipped to the image; for rotated weights, then the unclipped and the oriented box."""

    rows: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def select_boxes(cells: Sequence[np.ndarray], size: Pair, selection: Selection, spec: Spec) -> SelectedBoxes:
    """Select among the boxes, scores and any oriented boxes of the `cells` of an image of `size`."""
    boxes, scores, *oriented = cells
    indices, labels = np.divmod(np.flatnonzero(scores >= selection.min_score), scores.shape[1])
    unclipped = boxes[indices]
    clipped = np.minimum(np.maximum(unclipped, 0), np.array([size[1], size[0]] * 2, np.float32))
    rows = np.concatenate([clipped, unclipped, oriented[0][indices]], 1) if oriented else clipped
    in_image = (clipped[:, 2] > clipped[:, 0]) & (clipped[:, 3] > clipped[:, 1])
    rows, scores, labels = rows[in_image], scores[indices, labels][in_image], labels[in_image]

    above = np.flatnonzero(scores >= selection.conf)
    kept = above[suppress_overlaps(rows[above], scores[above], labels[above], selection.iou, MAX_DETECTIONS)]
    return SelectedBoxes(
        average_matching_boxes(rows, scores, labels, kept) if spec.vote else rows[kept],
        scores[kept],
        labels[kept],
    )


def compute_zooms(shapes: Sequence[Pair], sizes: Sequence[Pair]) -> np.ndarray:
    """Return (N, 4): the factors from a box in the network's `sizes` to one in the source's `shapes`."""
    return np.tile((np.array(shapes) / np.array(sizes))[:, ::-1], 2).astype(np.float32)


def build_results(selected: Sequence[SelectedBoxes], zooms: np.ndarray, spec: Spec) -> list[Result]:
    """Return each image's `selected` boxes in its source pixels."""
    rows, scores, labels = map(np.concatenate, zip(*selected, strict=True))
    corners = None
    if spec.architecture.rotated:
        corners = compute_oriented_corners(
            torch.from_numpy(rows[:, 4:8]), torch.from_numpy(rows[:, 8:])
        ).numpy()
    box_counts = np.array([len(boxes.scores) for boxes in selected])
    return split_results(Result(rows[:, :4], scores, labels, corners), box_counts, zooms)


def split_results(joined: Result, box_counts: np.ndarray, zooms: np.ndarray) -> list[Result]:
    """Split the boxes of consecutive images into one result for each, and scale them by `zooms`."""
    zooms = zooms.repeat(box_counts, 0)
    boxes, scores, labels = joined.boxes * zooms, joined.scores, joined.labels
    corners = None if joined.corners is None else joined.corners * zooms[:, None, :2]
    stops = box_counts.cumsum()
    return [
        Result(boxes[span], scores[span], labels[span], None if corners is None else corners[span])
        for span in map(slice, (stops - box_counts).tolist(), stops.tolist())
    ]
