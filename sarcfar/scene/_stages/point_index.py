"""A spatial index for batched queries of the points inside axis-aligned boxes."""

import numpy as np

_KEY_STRIDE = 1 << 32


class PointIndex:
    """Points indexed by strips of `strip_height` rows. Boxes of about that height are queried fastest."""

    def __init__(self, rows: np.ndarray, cols: np.ndarray, strip_height: float) -> None:
        self._rows, self._cols, self._strip_height = rows, cols, strip_height
        keys = self._find_strip(rows) * _KEY_STRIDE + np.floor(cols).astype(np.int64)
        self._order = keys.argsort(kind="stable")
        self._keys = keys[self._order]

    def query_boxes(
        self,
        rows: np.ndarray,
        cols: np.ndarray,
        half_height: np.ndarray | float,
        half_width: np.ndarray | float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the index pairs (box, point) of the points inside each box centred on (`rows`, `cols`)."""
        rows, cols, half_height, half_width = np.broadcast_arrays(rows, cols, half_height, half_width)
        boxes, strips = _expand_ranges(
            self._find_strip(rows - half_height), self._find_strip(rows + half_height) + 1
        )
        starts = self._keys.searchsorted(
            strips * _KEY_STRIDE + np.floor(cols - half_width).astype(np.int64)[boxes]
        )
        stops = self._keys.searchsorted(
            strips * _KEY_STRIDE + np.ceil(cols + half_width).astype(np.int64)[boxes], "right"
        )
        range_indices, sorted_indices = _expand_ranges(starts, stops)
        boxes, points = boxes[range_indices], self._order[sorted_indices]
        is_inside = abs(self._rows[points] - rows[boxes]) <= half_height[boxes]
        is_inside &= abs(self._cols[points] - cols[boxes]) <= half_width[boxes]
        return boxes[is_inside], points[is_inside]

    def _find_strip(self, rows: np.ndarray) -> np.ndarray:
        return np.floor(rows / self._strip_height).astype(np.int64)


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (range index, value) for every integer of every range [start, stop)."""
    counts = stops - starts
    range_indices = np.repeat(np.arange(len(counts)), counts)
    return range_indices, np.arange(len(range_indices)) + (stops - counts.cumsum())[range_indices]
