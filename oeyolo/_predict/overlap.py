"""Box overlap on the host, for suppression, voting, merging and matching with labels.

Axis-aligned boxes are rows of x0, y0, x1, y1. Rotated ones are their four corners, in cyclic order.
"""

import math

import numba
import numpy as np

from sarcfar.support.kernels import compile_kernel

MAX_CANDIDATES = 30_000
VOTING_IOU = 0.6
ONE_SHIP_IOU = 0.75
"""Two ships moored side by side stay below this IoU at any angle, up to a length of ten beams."""
NESTED_FRACTION = 0.8
"""A box with this fraction of its area in another, on that one's long axis, is a part of the same ship."""
MIN_HALF_BEAM = 2.0
"""In pixels. The centres of one small ship's boxes scatter by nearly as much."""


def suppress_overlaps(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, iou: float, limit: int
) -> np.ndarray:
    """Return the indices of up to `limit` boxes, best first, that no better kept box of their class overlaps.

    Overlap is an IoU over `iou`. If the rows of `boxes` end in an oriented box, a ship that lies beside
    another is kept regardless, and a box that is nested in another is suppressed.
    """
    order = np.argsort(-scores, kind="stable")[:MAX_CANDIDATES]
    return order[
        _suppress_greedily(boxes[order].astype(np.float32), labels[order].astype(np.int64), float(iou), limit)
    ]


@compile_kernel
def average_matching_boxes(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """Return each `kept` row of `boxes` as the mean of the close ones of its class, by squared score."""
    voted = np.empty((len(kept), boxes.shape[1]), np.float32)
    sums = np.empty(boxes.shape[1])
    for row, i in enumerate(kept):
        total = 0.0
        for column in range(len(sums)):
            sums[column] = 0
        for j in range(len(boxes)):
            may_be_same = labels[i] == labels[j] and _compute_intersection(boxes, i, boxes, j) > 0
            if i == j or (may_be_same and _is_same_ship(boxes, i, j, VOTING_IOU, np.inf)):
                weight = scores[j] ** 2 + 1e-12
                total += weight
                for column in range(len(sums)):
                    sums[column] += weight * boxes[j, column]
        for column in range(len(sums)):
            voted[row, column] = sums[column] / total
    return voted


def compute_paired_overlap(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the IoU of each of `first` with the same row of `second`, and its fraction inside that box.

    Both are axis-aligned, (N, 4), or both rotated, (N, 4, 2).
    """
    first, second = np.ascontiguousarray(first, float), np.ascontiguousarray(second, float)
    overlap = np.zeros((2, len(first)))
    (_overlap_axis_aligned_pairs if first.ndim == 2 else _overlap_rotated_pairs)(first, second, *overlap)
    return overlap[0], overlap[1]


def find_points_in_boxes(points: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the box and of the point (x, y), by box, wherever a box contains a point."""
    order = np.argsort(points[:, 0], kind="stable")
    xs, ys = np.ascontiguousarray(points[order].T, float)
    starts, stops = xs.searchsorted(boxes[:, 0]), xs.searchsorted(boxes[:, 2], "right")
    pairs = np.array(
        _find_in_ranges(ys, starts, stops, *np.ascontiguousarray(boxes[:, 1::2].T, float)), np.int64
    )
    return pairs[0::2], order[pairs[1::2]]


def compute_centres(boxes: np.ndarray) -> np.ndarray:
    """Return x and y of the centre of each axis-aligned or rotated box."""
    return (boxes[:, :2] + boxes[:, 2:]) / 2 if boxes.ndim == 2 else boxes.mean(1)


def boxes_to_corners(boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 4, 2) corners of axis-aligned boxes."""
    return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def corners_to_boxes(corners: np.ndarray) -> np.ndarray:
    """Return the axis-aligned boxes that enclose rotated ones."""
    return np.concatenate([corners.min(1), corners.max(1)], 1)


@numba.njit(inline="always")
def _compute_intersection(first: np.ndarray, i: int, second: np.ndarray, j: int) -> float:
    width = min(first[i, 2], second[j, 2]) - max(first[i, 0], second[j, 0])
    height = min(first[i, 3], second[j, 3]) - max(first[i, 1], second[j, 1])
    return max(width, 0) * max(height, 0)


@numba.njit(inline="always")
def _compute_area(boxes: np.ndarray, i: int) -> float:
    return (boxes[i, 2] - boxes[i, 0]) * (boxes[i, 3] - boxes[i, 1])


@compile_kernel
def _compute_iou(first: np.ndarray, i: int, second: np.ndarray, j: int) -> float:
    intersection = _compute_intersection(first, i, second, j)
    return (
        intersection / (_compute_area(first, i) + _compute_area(second, j) - intersection)
        if intersection > 0
        else 0.0
    )


@compile_kernel
def _is_same_ship(boxes: np.ndarray, best: int, other: int, iou: float, nested_fraction: float) -> bool:
    """For intersecting boxes only. Callers test that inline, since a call costs far more than the test."""
    overlap = _compute_iou(boxes, best, boxes, other)
    if boxes.shape[1] == 4 or overlap > ONE_SHIP_IOU:
        return overlap > iou
    x = (boxes[other, 0] + boxes[other, 2] - boxes[best, 0] - boxes[best, 2]) / 2
    y = (boxes[other, 1] + boxes[other, 3] - boxes[best, 1] - boxes[best, 3]) / 2
    beam, cosine, sine = boxes[best, -3], boxes[best, -2], boxes[best, -1]  # of twice the angle
    axis_offset_squared = (
        x * x + y * y - ((x * x - y * y) * cosine + 2 * x * y * sine) / math.hypot(cosine, sine)
    ) / 2
    if axis_offset_squared > max(beam / 2, MIN_HALF_BEAM) ** 2:
        return False
    return overlap > iou or _compute_intersection(
        boxes, best, boxes, other
    ) > nested_fraction * _compute_area(boxes, other)


@compile_kernel
def _suppress_greedily(boxes: np.ndarray, labels: np.ndarray, iou: float, limit: int) -> np.ndarray:
    kept = np.empty(min(limit, len(boxes)), np.int64)
    count = 0
    for i in range(len(boxes)):
        if count == limit:
            break
        for j in kept[:count]:
            may_be_same = labels[i] == labels[j] and _compute_intersection(boxes, i, boxes, j) > 0
            if may_be_same and _is_same_ship(boxes, j, i, iou, NESTED_FRACTION):
                break
        else:
            kept[count] = i
            count += 1
    return kept[:count]


@compile_kernel
def _overlap_axis_aligned_pairs(
    first: np.ndarray, second: np.ndarray, ious: np.ndarray, fractions: np.ndarray
) -> None:
    for k in range(len(first)):
        ious[k] = _compute_iou(first, k, second, k)
        if ious[k] > 0:
            fractions[k] = _compute_intersection(first, k, second, k) / _compute_area(first, k)


@compile_kernel
def _overlap_rotated_pairs(
    first: np.ndarray, second: np.ndarray, ious: np.ndarray, fractions: np.ndarray
) -> None:
    """The intersection is the first box clipped by the second's four sides (Sutherland and Hodgman)."""
    polygon, scratch_polygon = np.empty((64, 2)), np.empty((64, 2))  # a clip at most doubles the vertices
    for k in range(len(first)):
        first_area, second_area = abs(_compute_signed_area(first[k], 4)), _compute_signed_area(second[k], 4)
        count = _clip_polygon(first[k], 4, second[k], 0, second_area, polygon)
        for side in range(1, 4):
            count = _clip_polygon(polygon, count, second[k], side, second_area, scratch_polygon)
            polygon, scratch_polygon = scratch_polygon, polygon
        intersection = abs(_compute_signed_area(polygon, count))
        if intersection > 0 and second_area != 0:
            ious[k], fractions[k] = (
                intersection / (first_area + abs(second_area) - intersection),
                intersection / first_area,
            )


@compile_kernel
def _clip_polygon(
    polygon: np.ndarray, count: int, box: np.ndarray, side: int, orientation: float, out: np.ndarray
) -> int:
    """Write the part of `polygon` on the inner side of one side of `box`, and count its vertices.

    `orientation` has the sign of the box's area, which gives the winding order of its corners.
    """
    x, y = box[side, 0], box[side, 1]
    along_x, along_y = (box[(side + 1) % 4, 0] - x) * orientation, (box[(side + 1) % 4, 1] - y) * orientation
    vertex_count = 0
    for vertex in range(count):
        next_vertex = (vertex + 1) % count
        depth = along_x * (polygon[vertex, 1] - y) - along_y * (polygon[vertex, 0] - x)
        next_depth = along_x * (polygon[next_vertex, 1] - y) - along_y * (polygon[next_vertex, 0] - x)
        if depth >= 0:
            out[vertex_count, 0], out[vertex_count, 1] = polygon[vertex, 0], polygon[vertex, 1]
            vertex_count += 1
        if depth * next_depth < 0:
            for axis in range(2):
                step = polygon[next_vertex, axis] - polygon[vertex, axis]
                out[vertex_count, axis] = polygon[vertex, axis] + step * depth / (depth - next_depth)
            vertex_count += 1
    return vertex_count


@compile_kernel
def _compute_signed_area(polygon: np.ndarray, count: int) -> float:
    double_area = 0.0
    for k in range(1, count - 1):
        double_area += (polygon[k, 0] - polygon[0, 0]) * (polygon[k + 1, 1] - polygon[0, 1])
        double_area -= (polygon[k, 1] - polygon[0, 1]) * (polygon[k + 1, 0] - polygon[0, 0])
    return double_area / 2


@compile_kernel
def _find_in_ranges(
    values: np.ndarray, starts: np.ndarray, stops: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> list[int]:
    """Return flat pairs of span and index, for each of a span's `values` within its `lows` and `highs`."""
    pairs = []
    for span in range(len(starts)):
        for index in range(starts[span], stops[span]):
            if lows[span] <= values[index] <= highs[span]:
                pairs.append(span)
                pairs.append(index)
    return pairs
