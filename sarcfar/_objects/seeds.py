"""Seed selection: the cells from which objects are grown. `prescreen.cu` is the GPU equivalent."""

import numpy as np

from sarcfar._base.jit import compile_allocation_free, compile_package_kernel, compile_subroutine
from sarcfar._objects import tuning
from sarcfar._objects.approximate import approximate_cube_root

SEED_RADIUS = 10
"""The minimum radius, in cells, of the clutter estimate around a seed."""

_SIDE = 2 * SEED_RADIUS + 1
_CHUNK_COLS = 256  # cells per vectorized test for candidates


@compile_package_kernel
def find_seeds(
    stack: np.ndarray,
    uncensored: np.ndarray,
    flagged: np.ndarray,
    floor: float,
    saturation: float,
    outer_radius: int,
    bounds: tuple[int, int, int, int],
) -> np.ndarray:
    """Return the (image, row, col) of the seeds within `bounds`.

    A seed is above `floor`, is flagged or censored, and is the maximum of its ridge. It is also saturated or
    has a bright neighbourhood.
    """
    top, bottom, left, right = bounds
    seeds = []
    visited, pending = np.empty((_SIDE, _SIDE), np.bool_), np.empty((_SIDE**2, 2), np.int64)
    for image in range(len(stack)):
        cells, image_uncensored, image_flagged = stack[image], uncensored[image], flagged[image]
        for row in range(top, bottom):
            for start in range(left, right, _CHUNK_COLS):
                stop = min(start + _CHUNK_COLS, right)
                if not _has_candidate(cells, image_uncensored, image_flagged, row, start, stop, floor):
                    continue
                for col in range(start, stop):
                    is_candidate = (image_flagged[row, col] | ~image_uncensored[row, col]) & (
                        cells[row, col] > np.float32(floor)
                    )
                    if not (is_candidate and _is_ridge_maximum(cells, row, col, visited, pending)):
                        continue
                    is_saturated = cells[row, col] > 0.9 * saturation
                    if is_saturated or _is_extended(cells, image_uncensored, row, col, outer_radius):
                        seeds.append((image, row, col))
    table = np.empty((len(seeds), 3), np.int64)
    for k in range(len(seeds)):
        table[k, 0], table[k, 1], table[k, 2] = seeds[k]
    return table


@compile_allocation_free
def _has_candidate(
    cells: np.ndarray,
    uncensored: np.ndarray,
    flagged: np.ndarray,
    row: int,
    start: int,
    stop: int,
    floor: float,
) -> bool:
    line = cells[row, start:stop]
    is_uncensored = uncensored[row, start:stop]
    is_flagged = flagged[row, start:stop]
    has_candidate = False
    for j in range(line.size):
        has_candidate |= (is_flagged[j] | ~is_uncensored[j]) & (line[j] > np.float32(floor))
    return has_candidate


@compile_subroutine
def _is_extended(cells: np.ndarray, uncensored: np.ndarray, row: int, col: int, outer_radius: int) -> bool:
    """Whether a seed's neighbourhood is brighter than that of a speckle spike. This test only saves time.

    To be conservative, it uses the lowest level and the lowest sigma of the quadrants within `outer_radius`.
    """
    (height, width), radius = cells.shape, tuning.NEIGHBOURHOOD_RADIUS
    rows = range(max(row - radius, 0), min(row + radius + 1, height))
    cols = range(max(col - radius, 0), min(col + radius + 1, width))
    censored_count = 0
    for i in rows:
        for j in cols:
            censored_count += ~uncensored[i, j] & (cells[i, j] > 0)
    if censored_count > radius:
        return True

    moments = np.zeros((4, 3))
    stride = outer_radius // SEED_RADIUS
    for down in range(-SEED_RADIUS, SEED_RADIUS + 1):
        for right in range(-SEED_RADIUS, SEED_RADIUS + 1):
            i, j = row + down * stride, col + right * stride
            if (
                max(abs(down), abs(right)) > radius
                and 0 <= i < height
                and 0 <= j < width
                and uncensored[i, j]
            ):
                root, quadrant = approximate_cube_root(cells[i, j]), 2 * (down > 0) + (right > 0)
                moments[quadrant, 0] += 1
                moments[quadrant, 1] += root
                moments[quadrant, 2] += root * root
    level = sigma = np.inf
    for count, total, squares in moments:
        if count >= 30:
            level = min(level, total / count)
            sigma = min(sigma, max(squares / count - (total / count) ** 2, 0.0) ** 0.5)
    if not level < np.inf:
        return True
    excess = 0.0
    for i in rows:
        for j in cols:
            sigmas = (approximate_cube_root(cells[i, j]) - level) / sigma
            excess += (sigmas - 2) ** 2 if sigmas > 2 else 0.0
    return excess > tuning.MIN_NEIGHBOURHOOD_EXCESS


@compile_subroutine
def is_dominant(power: float, row: int, col: int, peak: float, peak_row: int, peak_col: int) -> bool:
    """Whether a cell is brighter than a peak. Ties go to the earlier one in row-major order."""
    return power > peak or (power == peak and (row < peak_row or (row == peak_row and col < peak_col)))


@compile_allocation_free
def _is_ridge_maximum(
    cells: np.ndarray, row: int, col: int, visited: np.ndarray, pending: np.ndarray
) -> bool:
    """Whether no dominant cell is within 2 cells of this one, or on its ridge within `SEED_RADIUS`."""
    (height, width), peak = cells.shape, cells[row, col]
    up, down = cells[max(row - 1, 0), col], cells[min(row + 1, height - 1), col]
    west, east = cells[row, max(col - 1, 0)], cells[row, min(col + 1, width - 1)]
    if (up > peak) | (down > peak) | (west > peak) | (east > peak):  # early exit for most cells
        return False
    for i in range(max(row - 2, 0), min(row + 3, height)):
        for j in range(max(col - 2, 0), min(col + 3, width)):
            if is_dominant(cells[i, j], i, j, peak, row, col):
                return False
    top, left = row - SEED_RADIUS, col - SEED_RADIUS
    visited.fill(False)
    visited[SEED_RADIUS, SEED_RADIUS] = True
    pending[0, 0], pending[0, 1], count = row, col, 1
    while count:
        count -= 1
        down, right = pending[count, 0], pending[count, 1]
        for i in range(max(down - 1, top, 0), min(down + 2, top + _SIDE, height)):
            for j in range(max(right - 1, left, 0), min(right + 2, left + _SIDE, width)):
                if cells[i, j] > tuning.RIDGE_FRACTION * peak and not visited[i - top, j - left]:
                    if is_dominant(cells[i, j], i, j, peak, row, col):
                        return False
                    visited[i - top, j - left] = True
                    pending[count, 0], pending[count, 1] = i, j
                    count += 1
    return True
