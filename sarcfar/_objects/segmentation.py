"""Region growing from seeds. Each object depends only on the window around its seed."""

import numpy as np

from sarcfar._base.jit import compile_allocation_free, compile_package_kernel, compile_subroutine
from sarcfar._objects import tuning
from sarcfar._objects.background import LocalClutter, estimate_local_clutter, smooth_power
from sarcfar._objects.oriented_box import OBJECT_DTYPE, fit_oriented_box
from sarcfar._objects.seeds import is_dominant

SATURATED_POWER = 255.0**2
"""The power of a saturated 8-bit amplitude."""

Bounds = tuple[int, int, int, int]
"""Top, bottom, left and right, as in a `Window`."""


@compile_package_kernel
def grow_objects(
    stack: np.ndarray,
    cell_stack: np.ndarray,
    seeds: np.ndarray,
    cell_size: int,
    radii: tuple[int, int],
    aspect: float,
    max_length: float,
    floor: float,
    saturation: float,
    min_evidence: float,
    smooth: np.ndarray,
    region: np.ndarray,
    is_clipped: np.ndarray,
) -> np.ndarray:
    """Return an object record per seed, unless its object lacks evidence or is part of a brighter one.

    Parameters
    ----------
    stack, cell_stack : (images, rows, cols) arrays
        The samples' power, and its means over squares of `cell_size`.
    seeds : (K, 3) array
        Each seed's image index, and its row and column in cells; sorted by image index.
    radii : (int, int)
        In cells from the seed: the radius of the clutter estimate, and the maximum radius of an object.
    aspect, max_length, min_evidence : float
        As for `fit_oriented_box`.
    smooth, region : arrays
        Workspace for one image's smoothed power, and for the (row, col) of an object's samples.
    is_clipped : (K,) or (0,) bool array
        If not empty, a seed whose object may extend beyond ``radii[1]`` is marked here and not measured.
    """
    shape = (stack.shape[1], stack.shape[2])
    records, record_count = np.zeros(len(seeds), OBJECT_DTYPE), 0
    visited = np.zeros(shape, np.bool_)
    for k in range(len(seeds)):
        power, cells = stack[seeds[k, 0]], cell_stack[seeds[k, 0]]
        if k == 0 or seeds[k, 0] != seeds[k - 1, 0]:
            smooth_power(power, smooth)
        top, left = seeds[k, 1] * cell_size, seeds[k, 2] * cell_size
        row, col = _find_brightest(power, _expand_square(top, left, cell_size, 0, shape))
        # The outermost samples are excluded, since their smoothed value depends on the tiling.
        clutter_bounds = _expand_square(top, left, cell_size, radii[0] * cell_size - 1, shape)
        growth_bounds = _expand_square(top, left, cell_size, radii[1] * cell_size - 1, shape)
        clutter = estimate_local_clutter(
            smooth, clutter_bounds, row, col, _select_floor(power[row, col], floor), saturation
        )
        peak_ratio = smooth[row, col] / clutter.level
        if not peak_ratio > clutter.noise:
            continue

        region[0, 0], region[0, 1] = row, col
        threshold, count = clutter.level * max(clutter.noise, peak_ratio**tuning.REGION_FRACTION), 0
        # An object that touches a brighter one is retried with a higher threshold, which may separate them.
        for gap in (tuning.MAX_GAP, 1):
            count = _flood_fill(smooth, cells, cell_size, growth_bounds, threshold, gap, visited, region)
            if count:
                break
            threshold = max(threshold, tuning.PROMINENCE * smooth[row, col])
        if is_clipped.size and _touches_bounds(region[:count], growth_bounds):
            is_clipped[k] = True
        elif count and fit_oriented_box(
            power, smooth, region[:count], clutter, aspect, max_length, min_evidence, records[record_count]
        ):
            records[record_count]["image"] = seeds[k, 0]
            records[record_count]["is_attached"] = gap != tuning.MAX_GAP
            record_count += 1
    return records[:record_count]


@compile_package_kernel
def segment_box(power: np.ndarray, box: Bounds, aspect: float, floor: float, saturation: float) -> np.ndarray:
    """Like `grow_objects`, for one object known to fill `box`. Any positive power is enough evidence."""
    (top, bottom, left, right), records = box, np.zeros(1, OBJECT_DTYPE)
    row, col = _find_brightest(power, box)
    if not power[row, col] > 0:
        return records[:0]
    smooth = np.empty(power.shape, np.float32)
    smooth_power(power, smooth)
    image_bounds = (0, power.shape[0], 0, power.shape[1])
    clutter: LocalClutter = estimate_local_clutter(
        smooth, image_bounds, row, col, _select_floor(power[row, col], floor), saturation
    )
    peak_ratio = smooth[row, col] / clutter.level
    if not peak_ratio > 0:
        return records[:0]
    threshold = clutter.level * min(max(clutter.noise, peak_ratio**tuning.REGION_FRACTION), 0.7 * peak_ratio)
    region, count = np.empty(((bottom - top) * (right - left), 2), np.int32), 1
    region[0, 0], region[0, 1] = row, col
    for i in range(top, bottom):
        for j in range(left, right):
            if smooth[i, j] > threshold and (i != row or j != col):
                region[count, 0], region[count, 1] = i, j
                count += 1
    fit_oriented_box(power, smooth, region[:count], clutter, aspect, np.inf, 0.0, records[0])
    return records


@compile_subroutine
def _touches_bounds(region: np.ndarray, bounds: Bounds) -> bool:
    """Whether a sample outside `bounds` is close enough to `region` to be connected to it."""
    (top, bottom, left, right), gap = bounds, tuning.MAX_GAP
    for k in range(len(region)):
        if not (top + gap <= region[k, 0] < bottom - gap and left + gap <= region[k, 1] < right - gap):
            return True
    return False


@compile_subroutine
def _select_floor(peak: float, floor: float) -> float:
    return max(floor, tuning.MIN_AMPLITUDE_NEAR_SATURATION**2) if peak == SATURATED_POWER else floor


@compile_subroutine
def _expand_square(top: int, left: int, side: int, margin: int, shape: tuple[int, int]) -> Bounds:
    """The bounds of a square with `margin` on each side, clipped to `shape`."""
    bottom, right = min(top + side + margin, shape[0]), min(left + side + margin, shape[1])
    return max(top - margin, 0), bottom, max(left - margin, 0), right


@compile_subroutine
def _find_brightest(power: np.ndarray, bounds: Bounds) -> tuple[int, int]:
    top, bottom, left, right = bounds
    peak, position = -1.0, (top, left)
    for row in range(top, bottom):
        for col in range(left, right):
            if power[row, col] > peak:
                peak, position = power[row, col], (row, col)
    return position


@compile_allocation_free
def _flood_fill(
    smooth: np.ndarray,
    cells: np.ndarray,
    cell_size: int,
    bounds: Bounds,
    threshold: float,
    gap: int,
    visited: np.ndarray,
    region: np.ndarray,
) -> int:
    """Append to `region` the samples above `threshold` that are connected to its first one.

    Return their count, or 0 if one lies in a dominant cell. `visited` is all False before and after.
    """
    top, bottom, left, right = bounds
    shift = cell_size - 1  # cells are 1 or 2 samples wide, so this shift divides by their size
    seed_row, seed_col = region[0, 0] >> shift, region[0, 1] >> shift
    peak = cells[seed_row, seed_col]
    visited[region[0, 0], region[0, 1]] = True
    done_count, count, has_dominant = 0, 1, False
    while done_count < count and not has_dominant:
        # Samples are added in runs along a row, so that each neighbour of a run is visited once.
        row, first = region[done_count, 0], region[done_count, 1]
        stop = first
        while done_count < count and region[done_count, 0] == row and region[done_count, 1] == stop:
            done_count, stop = done_count + 1, stop + 1
        for col in range(first >> shift, ((stop - 1) >> shift) + 1):
            has_dominant |= is_dominant(cells[row >> shift, col], row >> shift, col, peak, seed_row, seed_col)
        for i in range(max(row - gap, top), min(row + gap + 1, bottom)):
            for j in range(max(first - gap, left), min(stop + gap, right)):
                if _is_unvisited_above(smooth, visited, i, j, threshold):
                    run_col = j
                    while run_col > left and _is_unvisited_above(smooth, visited, i, run_col - 1, threshold):
                        run_col -= 1
                    while run_col < right and _is_unvisited_above(smooth, visited, i, run_col, threshold):
                        region[count, 0], region[count, 1], visited[i, run_col] = i, run_col, True
                        count, run_col = count + 1, run_col + 1
    for k in range(count):
        visited[region[k, 0], region[k, 1]] = False
    return 0 if has_dominant else count


@compile_allocation_free
def _is_unvisited_above(
    smooth: np.ndarray, visited: np.ndarray, row: int, col: int, threshold: float
) -> bool:
    index = np.uint64(row), np.uint64(col)  # unsigned, which avoids the test for a negative index
    return (smooth[index] > np.float32(threshold)) & ~visited[index]
