"""Bilinear interpolation on a rectilinear grid of pixel positions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Grid(NamedTuple):
    """`values` at `rows` x `cols`, interpolated bilinearly and clamped to the edge outside the grid."""

    rows: np.ndarray
    cols: np.ndarray
    values: np.ndarray

    def __call__(self, rows: ArrayLike, cols: ArrayLike) -> np.ndarray:
        (above, below, row_weight), (left, right, col_weight) = (
            _find_knot_interval(rows, self.rows),
            _find_knot_interval(cols, self.cols),
        )
        upper, lower = (
            self.values[row, left] * (1 - col_weight) + self.values[row, right] * col_weight
            for row in (above, below)
        )
        return upper * (1 - row_weight) + lower * row_weight


def build_grid_from_lines(rows: np.ndarray, cols: np.ndarray, values: np.ndarray) -> Grid:
    """Build a grid from points that share rows. The columns may differ from row to row."""
    order = np.lexsort((cols, rows))
    lines, starts = np.unique(rows[order], return_index=True)
    line_indices = np.split(order, starts[1:])
    knots = np.unique(cols[max(line_indices, key=len)])
    return Grid(lines, knots, np.array([np.interp(knots, cols[line], values[line]) for line in line_indices]))


def _find_knot_interval(values: ArrayLike, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of the knots on either side of each value, and the weight of the second."""
    position = np.interp(np.nan_to_num(np.asarray(values, float)), knots, np.arange(knots.size))
    lower_index = position.astype(int)
    return lower_index, np.minimum(lower_index + 1, knots.size - 1), position - lower_index
