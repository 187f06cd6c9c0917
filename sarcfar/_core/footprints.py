"""Footprints, and their run-length encoding as the morphology steps that backends execute."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sarcfar._core.window import MAX_RADIUS

Run = tuple[int, int, int]
"""The row offset, first column offset and length of a horizontal run of footprint cells."""


class Step(NamedTuple):
    """A dilation sets a pixel if any neighbour is set; an erosion clears it if any is clear.

    Cells outside the image are ignored. `runs` is sorted by length.
    """

    erodes: bool
    runs: tuple[Run, ...]
    radius_rows: int
    radius_cols: int

    def get_margins(self) -> tuple[int, int, int, int]:
        """Return the widths (top, bottom, left, right) of the border whose footprint leaves the image."""
        rows = [row for row, _, _ in self.runs]
        cols = [index for _, col, length in self.runs for index in (col, col + length - 1)]
        return max(-min(rows), 0), max(*rows, 0), max(-min(cols), 0), max(*cols, 0)


Steps = tuple[Step, ...]


def build_step(erodes: bool, runs: list[Run]) -> Step:
    """Build the step for the footprint `runs`. A dilation uses the reflected footprint."""
    if not erodes:
        runs = [(-row, -(col + length - 1), length) for row, col, length in runs]
    return Step(
        erodes,
        tuple(sorted(runs, key=lambda run: run[2])),
        max(abs(row) for row, _, _ in runs),
        max(max(-col, col + length - 1) for _, col, length in runs),
    )


@functools.lru_cache(maxsize=64)
def build_disc_steps(radius: int, erodes: tuple[bool, ...]) -> Steps:
    """Build one step per item of `erodes`, with the disc of `radius` as the footprint."""
    return build_footprint_steps(build_disc(radius), erodes) if radius else ()


def build_disc(radius: int) -> np.ndarray:
    """Return the disc dx² + dy² <= radius² as a boolean array."""
    rows, cols = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    return rows * rows + cols * cols <= radius * radius


def build_footprint_steps(
    footprint: ArrayLike, erodes: tuple[bool, ...], origin: tuple[int, int] = (0, 0)
) -> Steps:
    """Build one step per item of `erodes` for a 2-D `footprint` centred at ``shape // 2 + origin``."""
    cells = np.asarray(footprint, dtype=bool)
    if cells.ndim != 2:
        raise ValueError(f"footprint must be a 2-D array, got shape {cells.shape}")
    if max(cells.shape) > 2 * MAX_RADIUS + 1:
        raise ValueError(
            f"footprint must be at most {2 * MAX_RADIUS + 1} cells a side, got shape {cells.shape}"
        )
    centre = cells.shape[0] // 2 + origin[0], cells.shape[1] // 2 + origin[1]
    if not all(0 <= index < max(size, 1) for index, size in zip(centre, cells.shape, strict=True)):
        raise ValueError(f"origin moves the centre to {centre}, outside the footprint of shape {cells.shape}")
    return _encode_footprint(cells.tobytes(), cells.shape, centre, erodes)


@functools.lru_cache(maxsize=16)
def _encode_footprint(
    cells: bytes, shape: tuple[int, int], centre: tuple[int, int], erodes: tuple[bool, ...]
) -> Steps:
    footprint = np.frombuffer(cells, np.uint8).reshape(shape) != 0
    if not footprint.any():
        raise ValueError(f"footprint of shape {shape} has no true cell")
    rows, edges = np.nonzero(np.diff(footprint, axis=1, prepend=False, append=False))
    runs = np.stack([rows[::2] - centre[0], edges[::2] - centre[1], edges[1::2] - edges[::2]], axis=1)
    return tuple(build_step(is_erosion, list(map(tuple, runs.tolist()))) for is_erosion in erodes)


def get_halo(steps: Steps) -> tuple[int, int]:
    """Return the distance (rows, cols) over which an input pixel can affect the result of `steps`."""
    return sum([step.radius_rows for step in steps]), sum([step.radius_cols for step in steps])
