"""The sample for clutter estimation: a grid of small blocks, and reading the pixels in it."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from sarcfar._base import devices
from sarcfar._base.arrays import Array, is_instance, take_indices

_BLOCK_COLS, _PROFILE_BLOCK_COLS = 32, 64
_MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 2, 16
# Beyond this block count, blocks first become taller, which separates land from sea better.
_TARGET_BLOCK_COUNT = 64


@dataclass(frozen=True, eq=False)
class BlockGrid:
    """Blocks of `rows` x `cols` cells at each combination of `tops` and `lefts`, in an image of `shape`."""

    shape: tuple[int, int]
    rows: int
    cols: int
    tops: np.ndarray
    lefts: np.ndarray

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The flat index of each block's first cell."""
        return (self.tops[:, None] * self.shape[1] + self.lefts).ravel()

    @functools.cached_property
    def lines(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the rows and of the columns that the blocks cover."""
        rows, cols = self.tops[:, None] + np.arange(self.rows), self.lefts[:, None] + np.arange(self.cols)
        return rows.ravel(), cols.ravel()

    @functools.cached_property
    def condensed(self) -> "BlockGrid":
        """This grid in the image that consists only of `lines`."""
        return self.restrict_to_lines(*self.lines)

    def restrict_to_lines(self, rows: np.ndarray, cols: np.ndarray) -> "BlockGrid":
        """Return this grid in the image that consists only of `rows` and `cols`, which include `lines`."""
        tops, lefts = np.searchsorted(rows, self.tops), np.searchsorted(cols, self.lefts)
        return BlockGrid((len(rows), len(cols)), self.rows, self.cols, tops, lefts)

    def to_blocks(self, sample: np.ndarray) -> np.ndarray:
        """Reshape the condensed (..., H, W) `sample` to (..., blocks, cells)."""
        split = sample.reshape(*sample.shape[:-2], len(self.tops), self.rows, len(self.lefts), self.cols)
        return split.swapaxes(-2, -3).reshape(*sample.shape[:-2], -1, self.rows * self.cols)


@functools.lru_cache(maxsize=256)
def build_grid(shape: tuple[int, int], cells: int, min_rows: int = _MIN_BLOCK_ROWS) -> BlockGrid:
    """Return disjoint blocks of about `cells` cells in total. They extend to the edges, where fill occurs."""
    height, width = shape
    cells = min(cells, height * width)
    cols = _PROFILE_BLOCK_COLS if height == 1 else _BLOCK_COLS
    if width < 4 * cols:  # cover most of a narrow image
        cols = width // max(width // cols, 1)
    rows = min(
        max(cells // (_TARGET_BLOCK_COUNT * cols), min_rows, 64 // cols),
        max(MAX_BLOCK_ROWS, 64 // cols),
        height,
    )
    if cols < 16:  # The distant pairs of a narrow block are four rows apart, so it must be taller.
        rows = height // max(height // max(rows, 16), 1)
    block_count = max(cells // (rows * cols), 1)
    grid_rows = min(height // rows, -(-block_count // min(width // cols, math.isqrt(block_count))))
    grid_cols = min(width // cols, max(block_count // grid_rows, 1))
    tops = np.arange(grid_rows) * (height - rows) // max(grid_rows - 1, 1)
    return BlockGrid(shape, rows, cols, tops, np.arange(grid_cols) * (width - cols) // max(grid_cols - 1, 1))


def take_lines(array: Array, lines: dict[int, np.ndarray]) -> Array:
    """Select ``lines[axis]`` along each axis of `array`, on its device."""
    for axis, index in lines.items():
        if len(index) < array.shape[axis]:
            array = take_indices(array, index, axis)
    return array


def read_sample(array: Array, grid: BlockGrid) -> np.ndarray:
    """Return ``grid.lines`` of a (..., H, W) `array` on the host. Only those are read or transferred."""
    lines = take_lines(array, dict(zip((-2, -1), grid.lines, strict=True)))
    lines = lines.compute() if is_instance(lines, "dask.array", "Array") else lines
    return lines if isinstance(lines, np.ndarray) else devices.to_host(lines)
