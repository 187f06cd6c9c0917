"""One box for each ship, from the boxes of overlapping views: patches, chips and bands."""

from collections.abc import Sequence

import numpy as np

from oeyolo._predict.overlap import compute_centres, compute_paired_overlap, find_points_in_boxes
from oeyolo._predict.result import Result
from sarcfar.support import Pair, Window

_SAME_SHIP_FRACTION = 0.5  # the fraction of the smaller of two views' boxes that lies in the other
_SAME_ECHO_FRACTION = 0.8  # the same for two boxes of one view
_EDGE_MARGIN = 0.004  # of a view's side; a box this near to its edge may have been cut by it


def merge_views(
    results: Sequence[Result], windows: Sequence[Window], shape: Pair, *, drop_nested: bool = False
) -> tuple[Result, list[list[int]]]:
    """Return the ships of an image of `shape`, and for each the rows of `results` that show it, best first.

    Each result has the boxes that one view, its window, gave, in the image's pixels. Rows are counted through
    all results. Of a ship's boxes the best whole one stays, and a ship that every view cuts gets the union of
    its pieces. Two whole boxes of one view are two ships, unless `drop_nested` and one lies in the other.
    """
    detections = Result.joined(results)
    views = np.repeat(np.arange(len(results)), [len(result.scores) for result in results])
    frames = np.array([(w.left, w.top, w.right, w.bottom) for w in windows], np.float32).reshape(-1, 4)[views]
    margins = np.maximum(2, _EDGE_MARGIN * (frames[:, 2:] - frames[:, :2]).max(1, keepdims=True))
    is_inner_edge = frames != [0, 0, shape[1], shape[0]]
    is_cut = ((abs(detections.boxes - frames) < margins) & is_inner_edge).any(1)
    # A whole box outranks a cut one, unless it is far lower in score.
    ranks = np.where(is_cut, detections.scores / 2, detections.scores)

    ships = {row: [row] for row in range(len(views))}
    ship_by_row = list(ships)
    for first, second, fraction in _find_overlapping_pairs(detections, frames):
        kept, other = sorted((ship_by_row[first], ship_by_row[second]), key=lambda row: (-ranks[row], row))
        uncut_views = [views[row] for row in ships[kept] + ships[other] if not is_cut[row]]
        are_distinct = views[first] == views[second] or len(set(uncut_views)) < len(uncut_views)
        if kept == other or (are_distinct and not (drop_nested and fraction > _SAME_ECHO_FRACTION)):
            continue
        if is_cut[kept]:
            _extend_box(detections, kept, other)
        for row in ships[other]:
            ship_by_row[row] = kept
        ships[kept] += ships.pop(other)
    best_first = sorted(ships, key=lambda row: -detections.scores[row])
    return detections.take(np.array(best_first, np.int64)), [ships[row] for row in best_first]


def _find_overlapping_pairs(detections: Result, frames: np.ndarray) -> list[tuple[int, int, float]]:
    """Return the pairs that may be one ship, by descending IoU, with the smaller box's fraction inside."""
    boxes, box_centres = detections.boxes, compute_centres(detections.boxes)
    radii = (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True)
    pairs = np.sort(
        find_points_in_boxes(box_centres, np.hstack([box_centres - radii, box_centres + radii])), 0
    )
    pairs = pairs[:, (pairs[0] != pairs[1]) & (detections.labels[pairs[0]] == detections.labels[pairs[1]])]
    first, second = np.unique(pairs, axis=1)
    # Two views can be compared only in their intersection.
    common_frames = _clip_to_frames(frames[first], frames[second])
    visible = _clip_to_frames(boxes[first], common_frames), _clip_to_frames(boxes[second], common_frames)
    ious, fractions = compute_paired_overlap(*visible)
    fractions = np.maximum(fractions, compute_paired_overlap(*visible[::-1])[1])
    order = [k for k in np.argsort(-ious, kind="stable") if fractions[k] > _SAME_SHIP_FRACTION]
    return list(zip(first[order].tolist(), second[order].tolist(), fractions[order].tolist(), strict=True))


def _clip_to_frames(boxes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    return np.clip(boxes, frames[:, [0, 1, 0, 1]], frames[:, [2, 3, 2, 3]])


def _extend_box(detections: Result, row: int, piece: int) -> None:
    """Grow the box in `row`, and its rotated box along its sides, to contain the one in `piece` too."""
    both = detections.boxes[[row, piece]]
    detections.boxes[row] = [*both[:, :2].min(0), *both[:, 2:].max(0)]
    if detections.corners is not None:
        sides = detections.corners[row, [1, 3]] - detections.corners[row, 0]
        axes = sides / np.maximum(np.linalg.norm(sides, axis=1, keepdims=True), 1e-6)
        along, across = axes @ detections.corners[[row, piece]].reshape(-1, 2).T
        low, high = (along.min(), across.min()), (along.max(), across.max())
        detections.corners[row] = np.array([low, (high[0], low[1]), high, (low[0], high[1])]) @ axes
