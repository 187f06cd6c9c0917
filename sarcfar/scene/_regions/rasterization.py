"""Land, areas of interest and exclusions as edges in pixel coordinates, rasterized one window at a time.

No mask of the whole scene is allocated, and a pixel's value does not depend on the window.
"""

import math
from typing import NamedTuple

import numpy as np

from sarcfar._base.jit import compile_kernel
from sarcfar._base.tiles import Window, split_into_tiles

_STRIP_ROWS = 64
_RUN_LENGTH = 256  # pixels of a row that are filled at once if no edge crosses them
_MAX_SPANS = 3000
"""The maximum of edges x rows for which a window's buffer is drawn without subdivision."""


class Region(NamedTuple):
    """The interior of closed rings, dilated by `buffer` (rows, cols) pixels.

    Each row of `edges` is (row0, col0, row1, col1). Holes have the opposite orientation to their exteriors,
    and polygons may overlap. A line is a ring that retraces itself, and a point is an edge of zero length.
    """

    edges: np.ndarray
    buffer: tuple[float, float] = (0.0, 0.0)

    def rasterize_window(self, window: Window) -> np.ndarray | bool:
        """Return the mask of the pixel centres of `window` in the region; a bool if no edge is near."""
        if (uniform_value := self.get_uniform_coverage(window)) is not None:
            return uniform_value
        mask = np.zeros(window.shape, np.int8)
        _fill_polygons(self.edges, window.top, window.left, mask)
        if min(self.buffer) > 0:
            self._draw_buffer(window, mask)
        return mask.view(bool)

    def get_uniform_coverage(self, window: Window) -> bool | None:
        """Return True if all of `window` is inside, False if none is, or None if an edge is near."""
        if _is_near(self.edges, *self.buffer, *window):
            is_wide = min(self.buffer) > max(window.shape) / 2
            return True if is_wide and self._select_nearby_edges(window) is None else None
        corner = np.zeros((1, 1), np.int8)
        _fill_polygons(self.edges, window.top, window.left, corner)
        return bool(corner[0, 0])

    def contains_points(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return whether the pixel nearest to each position is in the region."""
        pixels, is_inside = np.rint([rows, cols]).astype(int).T.tolist(), np.zeros(len(rows), bool)
        top, nearby = -math.inf, self
        for k in np.argsort(rows).tolist():
            row, col = pixels[k]
            if row >= top + _STRIP_ROWS:
                top, nearby = row, self.restrict_to_rows(row, row + _STRIP_ROWS)
            is_inside[k : k + 1] = nearby.rasterize_window(Window(row, row + 1, col, col + 1))
        return is_inside

    def restrict_to_rows(self, top: int, bottom: int) -> "Region":
        """Return an equivalent region for rows [`top`, `bottom`), with only the edges that affect them."""
        return self._replace(
            edges=self.edges[_mask_edges(self.edges, top - self.buffer[0] - 1, bottom + self.buffer[0] + 1)]
        )

    def compute_extent(self, shape: tuple[int, int]) -> Window:
        """Return the region's bounding window, including its buffer, clipped to an image of `shape`."""
        if not len(self.edges):
            return Window(0, 0, 0, 0)
        points = self.edges.reshape(-1, 2)
        low, high = np.floor(points.min(axis=0) - self.buffer), np.ceil(points.max(axis=0) + self.buffer) + 1
        (top, left), (bottom, right) = np.clip([low, high], 0, shape).astype(int).tolist()
        return Window(top, bottom, left, right)

    def _draw_buffer(self, window: Window, mask: np.ndarray) -> None:
        """Set `mask`, which covers `window`, to 1 within the buffer.

        With a wide buffer, most of a window is far inside or outside it, and only the nearest edges affect
        the rest. So the window is split into quadrants until one edge's buffer covers a part, or few edges
        affect it.
        """
        nearby = self._select_nearby_edges(window)
        if nearby is None:
            mask[:] = 1
            return
        height, width = window.shape
        is_narrow = 8 * min(self.buffer) < min(height, width) and max(self.buffer) < _STRIP_ROWS
        if is_narrow or len(nearby.edges) * height <= _MAX_SPANS or window.size <= 64:
            contiguous = np.ascontiguousarray(mask)
            _stroke_edges(nearby.edges, *self.buffer, window.top, window.left, contiguous)
            mask[:] = contiguous
            return
        side = (max(height, width) + 1) // 2
        for part, _ in split_into_tiles(window.shape, (side, side)):
            if not mask[part.slices].all():
                nearby._draw_buffer(part.add_offset(window.top, window.left), mask[part.slices])

    def _select_nearby_edges(self, window: Window) -> "Region | None":
        """Return the edges whose buffer may intersect `window`, or None if one edge's buffer covers it."""
        (row_radius, col_radius), (height, width) = self.buffer, window.shape
        centre = (window.top + window.bottom - 1) / 2, (window.left + window.right - 1) / 2
        distances = _compute_edge_distances(self.edges, row_radius, col_radius, *centre)
        radius = math.hypot(height / row_radius, width / col_radius) / 2
        if distances.min(initial=math.inf) + radius <= 1:
            return None
        return self._replace(edges=self.edges[distances - radius <= 1])


def build_ring_edges(rings: np.ndarray) -> np.ndarray:
    """Return the edges of `rings`, an array of (row, col) of shape (N, corners, 2)."""
    return np.concatenate([rings, np.roll(rings, -1, axis=1)], axis=2).reshape(-1, 4)


@compile_kernel
def _mask_edges(edges: np.ndarray, top: float, bottom: float) -> np.ndarray:
    overlaps = np.empty(len(edges), np.bool_)
    for k in range(len(edges)):
        overlaps[k] = max(edges[k, 0], edges[k, 2]) >= top and min(edges[k, 0], edges[k, 2]) <= bottom
    return overlaps


@compile_kernel
def _is_near(
    edges: np.ndarray, row_radius: float, col_radius: float, top: int, bottom: int, left: int, right: int
) -> bool:
    for k in range(len(edges)):
        y0, x0, y1, x1 = edges[k, 0], edges[k, 1], edges[k, 2], edges[k, 3]
        is_outside_cols = max(x0, x1) + col_radius < left - 1 or min(x0, x1) - col_radius > right
        if not (is_outside_cols or max(y0, y1) + row_radius < top - 1 or min(y0, y1) - row_radius > bottom):
            return True
    return False


@compile_kernel
def _compute_edge_distances(
    edges: np.ndarray, row_radius: float, col_radius: float, row: float, col: float
) -> np.ndarray:
    """Return the distance from (`row`, `col`) to each edge, in units of `row_radius` and `col_radius`."""
    distances = np.empty(len(edges))
    for k in range(len(edges)):
        y, x = (edges[k, 0] - row) / row_radius, (edges[k, 1] - col) / col_radius
        dy, dx = (edges[k, 2] - edges[k, 0]) / row_radius, (edges[k, 3] - edges[k, 1]) / col_radius
        fraction = min(max(-(y * dy + x * dx) / max(dy * dy + dx * dx, 1e-300), 0.0), 1.0)
        distances[k] = math.sqrt((y + fraction * dy) ** 2 + (x + fraction * dx) ** 2)
    return distances


@compile_kernel
def _fill_polygons(edges: np.ndarray, top: int, left: int, mask: np.ndarray) -> None:
    """Set the zeroed `mask` to 1 where the winding number of `edges` is nonzero."""
    height, width = mask.shape
    for k in range(len(edges)):
        y0, x0, y1, x1, direction = edges[k, 0], edges[k, 1], edges[k, 2], edges[k, 3], 1
        if y0 > y1:
            y0, x0, y1, x1, direction = y1, x1, y0, x0, -1
        for row in range(max(math.ceil(y0), top), min(math.ceil(y1), top + height)):
            col = max(math.ceil(x0 + (row - y0) / (y1 - y0) * (x1 - x0)) - left, 0)
            if col < width:
                mask[row - top, col] += direction
    for row in range(height):
        winding = 0
        for start in range(0, width, _RUN_LENGTH):
            run, crossings = mask[row, start : start + _RUN_LENGTH], np.int8(0)
            for col in range(run.size):
                crossings = np.int8(crossings | run[col])
            if crossings:
                for col in range(run.size):
                    winding += run[col]
                    run[col] = winding != 0
            elif winding:
                run.fill(1)


@compile_kernel
def _stroke_edges(
    edges: np.ndarray, row_radius: float, col_radius: float, top: int, left: int, mask: np.ndarray
) -> None:
    """Set `mask` to 1 within the ellipse of half-axes `row_radius`, `col_radius` swept along each edge."""
    height, width = mask.shape
    for k in range(len(edges)):
        if (
            max(edges[k, 1], edges[k, 3]) + col_radius < left
            or min(edges[k, 1], edges[k, 3]) - col_radius > left + width
        ):
            continue
        first = max(math.ceil(min(edges[k, 0], edges[k, 2]) - row_radius), top)
        last = min(math.floor(max(edges[k, 0], edges[k, 2]) + row_radius), top + height - 1)
        # In units of the buffer the ellipse is the unit circle.
        y0, x0, y1, x1 = (
            edges[k, 0] / row_radius,
            edges[k, 1] / col_radius,
            edges[k, 2] / row_radius,
            edges[k, 3] / col_radius,
        )
        for row in range(first, last + 1):
            low, high = _compute_capsule_span(y0 - row / row_radius, x0, y1 - row / row_radius, x1)
            if low <= high:
                span = mask[
                    row - top,
                    max(math.ceil(low * col_radius) - left, 0) : max(
                        math.floor(high * col_radius) + 1 - left, 0
                    ),
                ]
                for col in range(span.size):
                    span[col] = 1


@compile_kernel
def _compute_capsule_span(y0: float, x0: float, y1: float, x1: float) -> tuple[float, float]:
    """Return the interval of the line y = 0 that is within distance 1 of the segment."""
    low, high = np.inf, -np.inf
    for y, x in ((y0, x0), (y1, x1)):
        if abs(y) <= 1:
            low, high = min(low, x - math.sqrt(1 - y * y)), max(high, x + math.sqrt(1 - y * y))
    if y0 != y1:
        length = math.hypot(y1 - y0, x1 - x0)
        for side in (-1, 1):
            fraction = -(y0 + side * (x1 - x0) / length) / (y1 - y0)
            if 0 <= fraction <= 1:
                x = x0 - side * (y1 - y0) / length + fraction * (x1 - x0)
                low, high = min(low, x), max(high, x)
    return low, high
