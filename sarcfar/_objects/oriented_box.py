"""The record of a measured object, and the fit of an oriented box to a region of bright samples.

Each sample gets a weight from 0 to 1: its membership of the ship, as opposed to sea, sidelobe, smear or wake.
The weights give the centre, the axis and the size. The radar's blur is estimated here and subtracted later.
"""

import math
from collections.abc import Sequence

import numpy as np

from sarcfar._base.jit import compile_package_kernel, compile_reduction, compile_subroutine
from sarcfar._objects import tuning
from sarcfar._objects.approximate import approximate_cube_root, approximate_log
from sarcfar._objects.background import LocalClutter

OBJECT_DTYPE = np.dtype(
    [
        (name, np.float64)
        for name in (
            "image",  # the index in a stack
            "bands",  # a bit mask of the bands in which it is detected
            "band",  # the first of those
            "band_peak",  # its brightest sample's power in that band
            *("row", "col", "top", "bottom", "left", "right"),
            *("length", "width"),  # including the blur, in sample heights
            "blur",  # the width of the radar's response, in the same units
            "axis",  # radians clockwise from up
            *("area", "mass"),  # the summed weights, and the summed weighted power
            "echo",  # its power above the clutter's mean in that band, summed over its rectangle
            "evidence",  # see `tuning.MIN_EVIDENCE`
            "evidence_fraction",  # of the region's evidence that lies in the box
            "border_fraction",  # of its samples that are adjacent to invalid ones
            "is_attached",  # whether the region touches a brighter one
            *("peak_row", "peak_col", "peak", "smooth_peak"),
            *("clutter_mean", "clutter_level", "outlier_fraction"),
            *("is_stretched", "suppression", "decision", "confidence"),  # set by the classification
        )
    ]
)
"""One measured object, in samples."""

Rectangle = tuple[float, float, float, float, float]
"""Its angle, its minimum and maximum along that direction, and its minimum and maximum across it."""

_ANGLE_COUNT = 9


def concatenate_records(parts: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate` for `OBJECT_DTYPE` records, without its slow comparison of each part's fields."""
    return (
        parts[0]
        if len(parts) == 1
        else np.frombuffer(bytearray().join(part.data for part in parts), OBJECT_DTYPE)
    )


@compile_package_kernel
def shift_records(records: np.ndarray, down: int, right: int) -> np.ndarray:
    """Translate `records` in place, and return them."""
    for record in records:
        record["row"], record["peak_row"] = record["row"] + down, record["peak_row"] + down
        record["col"], record["peak_col"] = record["col"] + right, record["peak_col"] + right
        record["top"], record["bottom"] = record["top"] + down, record["bottom"] + down
        record["left"], record["right"] = record["left"] + right, record["right"] + right
    return records


@compile_reduction
def fit_oriented_box(
    power: np.ndarray,
    smooth: np.ndarray,
    region: np.ndarray,
    clutter: LocalClutter,
    aspect: float,
    max_length: float,
    min_evidence: float,
    record: np.void,
) -> bool:
    """Fill in `record` if the region has `min_evidence`, and return whether it has.

    `region` lists the (row, col) of the samples, the peak first. `aspect` is a sample's width over its
    height, and `max_length` is the maximum ship length in samples.
    """
    count, peak_row, peak_col = len(region), region[0, 0], region[0, 1]
    workspace = np.empty((9, count), np.float32)
    down, right, ratios, sharpness = workspace[0], workspace[1], workspace[2], workspace[3]
    evidence, leakage, weights, fills = workspace[4], workspace[5], workspace[6], workspace[7]
    for k in range(count):
        row, col = region[k, 0], region[k, 1]
        down[k], right[k] = row - peak_row, (col - peak_col) * aspect
        ratios[k] = min(power[row, col] / clutter.level, 1e30)
        sharpness[k], evidence[k] = power[row, col] / smooth[row, col], smooth[row, col]
    total = _convert_to_evidence(evidence, clutter)
    if total < min_evidence:
        return False

    _predict_leakage(region, ratios, leakage)
    _add_rotated_sidelobes(smooth, region, ratios, clutter.level, leakage)
    _compute_weights(down, right, ratios, leakage, clutter.noise, tuning.EDGE_FRACTION, weights, fills)
    rectangle = _fit_rectangle(down, right, fills, aspect, tuning.MIN_FILL, np.inf)
    if _get_longer_side(rectangle) > max_length:
        # A stricter fit separates two ships in line, or a ship and a jetty, but not a breakwater.
        edge_fraction, min_fill, gap = tuning.STRICT_FIT
        _compute_weights(down, right, ratios, leakage, clutter.noise, edge_fraction, workspace[8], fills)
        strict = _fit_rectangle(down, right, fills, aspect, min_fill, gap)
        rectangle = strict if _get_longer_side(strict) > max_length / 4 else rectangle
    _mark_inside(down, right, rectangle, fills)
    area = mass = echo = inner_evidence = 0.0
    for k in range(count):
        sample_power, is_inside = ratios[k] * clutter.level, fills[k]
        echo += is_inside * (sample_power - clutter.mean)
        inner_evidence += is_inside * evidence[k] * (weights[k] > 0)
        flank_excess = approximate_log(sharpness[k]) - tuning.FLANK_RAMP[0]
        weights[k] = is_inside * min(weights[k], _apply_ramp(flank_excess, tuning.FLANK_RAMP[1]))
        weights[k] = max(weights[k], 0.5 * (k == 0))  # the peak always belongs to the ship
        area, mass = area + weights[k], mass + weights[k] * sample_power

    row, col, length, record["width"], axis = _compute_moments(down, right, weights, aspect)
    middle, length = _measure_extent(down, right, weights, row, col, axis, area / length)
    record["row"] = peak_row + _quantize_offset(row - middle * math.cos(axis))
    record["col"] = peak_col + _quantize_offset((col + middle * math.sin(axis)) / aspect)
    record["length"], record["axis"] = max(length, record["width"]), axis
    record["area"], record["mass"], record["echo"] = area, mass, echo
    record["evidence"], record["evidence_fraction"] = inner_evidence, inner_evidence / total if total else 1.0
    record["peak_row"], record["peak_col"] = peak_row, peak_col
    record["peak"], record["smooth_peak"] = power[peak_row, peak_col], smooth[peak_row, peak_col]
    record["bands"], record["band_peak"] = 1, record["peak"]
    record["clutter_mean"], record["clutter_level"] = clutter.mean, clutter.level
    record["outlier_fraction"] = clutter.outlier_fraction
    _measure_outline(power, smooth, region, weights, record)
    return True


@compile_reduction
def _convert_to_evidence(smoothed: np.ndarray, clutter: LocalClutter) -> float:
    """Replace each smoothed power by its evidence, and return the sum. Nine samples count as one."""
    total = 0.0
    for k in range(smoothed.size):
        sigmas = (approximate_cube_root(min(smoothed[k] / clutter.level, 1e30)) - 1) / clutter.sigma
        smoothed[k] = max(sigmas - 2, 0.0) ** 2 / 9
        total += smoothed[k]
    return total


@compile_reduction
def _mark_inside(down: np.ndarray, right: np.ndarray, rectangle: Rectangle, inside: np.ndarray) -> None:
    """Write 1 for the samples in the rectangle or its margin, and 0 for the others."""
    angle, along_min, along_max, across_min, across_max = rectangle
    sin, cos, (end_margin, side_margin) = math.sin(angle), math.cos(angle), tuning.MARGIN
    for k in range(down.size):
        along, across = right[k] * sin - down[k] * cos, right[k] * cos + down[k] * sin
        in_length = (along_min - end_margin <= along) & (along <= along_max + end_margin)
        inside[k] = in_length & (across_min - side_margin <= across) & (across <= across_max + side_margin)


@compile_reduction
def _predict_leakage(region: np.ndarray, ratios: np.ndarray, leakage: np.ndarray) -> None:
    """Write each sample's possible sidelobe leakage from the maxima of its row and of its column."""
    leakage.fill(0)
    for axis in range(2):
        lines, positions = region[:, axis], region[:, 1 - axis]
        first = last = lines[0]
        for line in lines:
            first, last = min(first, line), max(last, line)
        brightest = np.full(last - first + 1, -1, np.int32)
        for k in range(lines.size):
            source = brightest[lines[k] - first]
            brightest[lines[k] - first] = k if source < 0 or ratios[k] > ratios[source] else source
        for k in range(lines.size):
            source = brightest[lines[k] - first]
            squared_distance = max(float(positions[k] - positions[source]) ** 2, 1.0)
            fraction = min(tuning.SIDELOBE / squared_distance, tuning.FIRST_SIDELOBE)
            if axis == 1:
                fraction += tuning.SMEAR[0] / (1 + (squared_distance / tuning.SMEAR[1] ** 2) ** 2)
            leakage[k] += fraction * (ratios[source] - ratios[k])


@compile_reduction
def _add_rotated_sidelobes(
    smooth: np.ndarray, region: np.ndarray, ratios: np.ndarray, level: float, leakage: np.ndarray
) -> None:
    """Raise `leakage` on the peak's sidelobe arms, which a map projection rotates off the rows and columns.

    A sidelobe cross is symmetric under a 90 degree rotation about its centre, and a ship is not.
    """
    (height, width), row, col = smooth.shape, region[0, 0], region[0, 1]
    gain, radius = tuning.ROTATED_SIDELOBES
    for k in range(1, len(region)):
        down, right = region[k, 0] - row, region[k, 1] - col
        fraction = min(tuning.SIDELOBE / (down**2 + right**2), tuning.FIRST_SIDELOBE)
        max_leakage = fraction * (ratios[0] - ratios[k])
        is_inside = abs(right) <= min(row, height - 1 - row) and abs(down) <= min(col, width - 1 - col)
        if max_leakage > leakage[k] and is_inside and max(abs(down), abs(right)) <= radius:
            rotated_excess = min(smooth[row + right, col - down], smooth[row - right, col + down]) / level - 1
            if rotated_excess > 0:
                leakage[k] = max(leakage[k], min(max_leakage, gain * rotated_excess))


@compile_reduction
def _compute_weights(
    down: np.ndarray,
    right: np.ndarray,
    ratios: np.ndarray,
    leakage: np.ndarray,
    noise: float,
    edge_fraction: float,
    weights: np.ndarray,
    fills: np.ndarray,
) -> None:
    """Write each sample's membership of the ship to `weights`, and its occupancy of the box to `fills`.

    The edge threshold is at `edge_fraction` of the ship's typical power over the level, in dB. The peak is
    unsuitable as a reference, since one scatterer can raise it by 30 dB.
    """
    logs, total, weighted_log_sum = fills, 1e-9, 0.0  # each logarithm is last read where its fill is written
    for k in range(ratios.size):
        logs[k] = approximate_log(ratios[k])
        off_peak = min((0.1 + down[k] * down[k] + right[k] * right[k]) / tuning.MAIN_LOBE**2, 1.0) ** 2
        weight = off_peak * logs[k] * (ratios[k] > noise + leakage[k])
        total, weighted_log_sum = total + weight, weighted_log_sum + weight * logs[k]
    edge = min(max(0.9 * noise, math.exp(edge_fraction * weighted_log_sum / total)), 0.4 * ratios[0])
    log_edge = approximate_log(edge)
    for k in range(ratios.size):
        weights[k] = _apply_ramp(logs[k] - approximate_log(edge + leakage[k]), tuning.EDGE_RAMP_WIDTH)
        weight_without_leakage = _apply_ramp(logs[k] - log_edge, tuning.EDGE_RAMP_WIDTH)
        fills[k] = max(weights[k], tuning.SIDELOBE_FILL * weight_without_leakage)


@compile_subroutine
def _get_longer_side(rectangle: Rectangle) -> float:
    _, along_min, along_max, across_min, across_max = rectangle
    return max(along_max - along_min, across_max - across_min)


@compile_subroutine
def _quantize_offset(offset: float) -> float:
    """Round `offset` to a multiple of 2**-20, so that adding a tile's origin is exact."""
    return round(offset * 2**20) / 2**20


@compile_subroutine
def _apply_ramp(excess: float, width: float) -> float:
    return min(max(0.5 + excess / width, 0.0), 1.0)


@compile_reduction
def _fit_rectangle(
    down: np.ndarray, right: np.ndarray, fills: np.ndarray, aspect: float, min_fill: float, gap: float
) -> Rectangle:
    """Return the rectangle around (0, 0) that maximizes the summed `fills` minus a cost for its area.

    It spans gaps of up to `gap` between a ship's fragments, but cannot contain both arms of a sidelobe cross.
    """
    points, count, squared_radius, area = np.empty((5, down.size), np.float32), 0, 0.0, 0.0
    for k in range(down.size):
        if fills[k]:
            points[0, count], points[1, count], points[2, count] = down[k], right[k], fills[k]
            count, area = count + 1, area + fills[k] * aspect
            squared_radius = max(squared_radius, down[k] ** 2 + right[k] ** 2)
    y, x, fill = points[0, :count], points[1, :count], points[2, :count]
    along, across = points[3, :count], points[4, :count]
    profile, cost = np.empty(4 * int(math.sqrt(squared_radius) + 2) + 1, np.float32), min_fill / aspect
    row, col, length, width, angle = _compute_moments(y, x, fill, aspect)
    across_offset = col * math.cos(angle) + row * math.sin(angle)
    is_compact = area >= tuning.COMPACT_FILL * length * width

    # The search starts at the region's principal axis and covers 180 degrees. Two refinements then try a
    # smaller step on each side of the best angle.
    best_gain, best, centre = -np.inf, (0.0, 0.0, 0.0, 0.0, 0.0), angle
    for trial in range(1 if is_compact else _ANGLE_COUNT + 4):
        refinement = trial - _ANGLE_COUNT
        if refinement < 0:
            angle = centre + trial * math.pi / _ANGLE_COUNT
        else:
            step = math.pi / _ANGLE_COUNT / (2 if refinement < 2 else 4)
            centre = best[0] if refinement % 2 == 0 else centre
            angle = centre + step if refinement % 2 == 0 else centre - step
        sin, cos = np.float32(math.sin(angle)), np.float32(math.cos(angle))
        for k in range(count):
            along[k], across[k] = x[k] * sin - y[k] * cos, x[k] * cos + y[k] * sin
        low, high = (across_offset - width / 2, across_offset + width / 2) if is_compact else (-1.25, 1.25)
        for _ in range(1 if is_compact else 2):
            start, end, gain = _fit_span(along, across, fill, low, high, cost, gap, profile)
            low, high, gain = _fit_span(across, along, fill, start, end, cost, gap, profile)
        if gain > best_gain:
            best_gain, best = gain, (angle, start, end, low, high)
    return best


@compile_subroutine
def _fit_span(
    along: np.ndarray,
    across: np.ndarray,
    weights: np.ndarray,
    low: float,
    high: float,
    cost: float,
    gap: float,
    profile: np.ndarray,
) -> tuple[float, float, float]:
    """Return the ends and the gain of the best interval through 0, in the strip from `low` to `high`."""
    low, high, middle = low - 0.25, high + 0.25, profile.size // 2
    for k in range(profile.size):
        profile[k] = -cost * (high - low) / 2  # the bins are half a sample long
    lower_bound, upper_bound = np.float32(low), np.float32(high)
    for k in range(along.size):
        position = np.float32(middle) + np.float32(2) * along[k]
        bin_index = np.uint32(position)
        weight = weights[k] * np.float32((lower_bound <= across[k]) & (across[k] <= upper_bound))
        fraction = weight * (position - np.float32(bin_index))
        profile[bin_index] += weight - fraction
        profile[bin_index + np.uint32(1)] += fraction
    gain, first, last = profile[middle], 0, 0
    for direction in (-1, 1):
        running = best = np.float32(0)
        end = 0
        for k in range(1, middle + 1):
            running += profile[np.uint64(middle + direction * k)]
            best, end = max(running, best), k if running > best else end
            if best - running > gap * cost * (high - low):
                break
        gain, first, last = gain + best, last, end
    return -first / 2 - 0.25, last / 2 + 0.25, gain


@compile_reduction
def _compute_moments(
    down: np.ndarray, right: np.ndarray, weights: np.ndarray, aspect: float
) -> tuple[float, float, float, float, float]:
    """Centre, length, width and axis of the rectangle that has the samples' first and second moments."""
    total = row = col = 0.0
    for k in range(weights.size):
        total += weights[k]
        row += weights[k] * down[k]
        col += weights[k] * right[k]
    row, col = row / total, col / total
    yy, xx, xy = 1 / 12, aspect**2 / 12, 0.0
    for k in range(weights.size):
        y, x, fraction = down[k] - row, right[k] - col, weights[k] / total
        yy, xx, xy = yy + fraction * y * y, xx + fraction * x * x, xy + fraction * x * y
    mean, half_gap = (xx + yy) / 2, math.hypot((yy - xx) / 2, xy)
    axis = math.atan2(-2 * xy, yy - xx) / 2 % math.pi
    return row, col, math.sqrt(12 * (mean + half_gap)), math.sqrt(12 * (mean - half_gap)), axis


@compile_reduction
def _measure_extent(
    down: np.ndarray,
    right: np.ndarray,
    weights: np.ndarray,
    row: float,
    col: float,
    axis: float,
    full_weight: float,
) -> tuple[float, float]:
    """Return the ship's midpoint, as an offset along its axis from (`row`, `col`), and its length.

    A cross-section with at least `full_weight` counts as 1, and so does any between two such sections. Unlike
    the moments, this is not biased towards the ship's brighter end.
    """
    sin, cos, radius = math.sin(axis), math.cos(axis), 0.0
    for k in range(weights.size):
        if weights[k]:
            radius = max(radius, abs((right[k] - col) * sin - (down[k] - row) * cos))
    centre = int(radius) + 2
    slices = np.zeros((2, 2 * centre + 1))
    for k in range(weights.size):
        if weights[k]:
            position = centre + (right[k] - col) * sin - (down[k] - row) * cos
            bin_index = int(position)
            slices[0, bin_index] += weights[k] * (bin_index + 1 - position) / full_weight
            slices[0, bin_index + 1] += weights[k] * (position - bin_index) / full_weight
    prefix_max = suffix_max = length = moment = 0.0
    for bin_index in range(slices.shape[1]):
        slices[1, bin_index] = prefix_max = max(prefix_max, slices[0, bin_index])
    for bin_index in range(slices.shape[1] - 1, -1, -1):
        suffix_max = max(suffix_max, slices[0, bin_index])
        inside = min(suffix_max, slices[1, bin_index], 1.0)
        length, moment = length + inside, moment + inside * (bin_index - centre)
    return moment / length, length


@compile_reduction
def _measure_outline(
    power: np.ndarray, smooth: np.ndarray, region: np.ndarray, weights: np.ndarray, record: np.void
) -> None:
    """Fill in the record's axis-aligned bounds, its border fraction and its blur.

    The blur is estimated from the ship itself: the wider the radar's impulse response, the smaller the
    amplitude's second differences are relative to its first differences, for any ship size.
    """
    top = left = np.inf
    bottom = right = count = border_count = 0.0
    slope = curvature = 1e-30
    for k in range(len(region)):
        row, col = region[k, 0], region[k, 1]
        if weights[k] >= 0.5:
            top, bottom = min(top, row), max(bottom, row + 1)
            left, right = min(left, col), max(right, col + 1)
        if not weights[k]:
            continue
        count += 1
        if not (0 < row < power.shape[0] - 1 and 0 < col < power.shape[1] - 1):
            border_count += 1
            continue
        amplitude, scale = math.sqrt(power[row, col]), math.sqrt(smooth[row, col])
        up, down = math.sqrt(power[row - 1, col]) - amplitude, math.sqrt(power[row + 1, col]) - amplitude
        west, east = math.sqrt(power[row, col - 1]) - amplitude, math.sqrt(power[row, col + 1]) - amplitude
        if math.isnan(up + down + west + east):
            border_count += 1
        elif scale:
            slope += (up**2 + down**2 + west**2 + east**2) / (2 * scale)
            curvature += ((up + down) ** 2 + (west + east) ** 2) / scale
    record["top"], record["bottom"], record["left"], record["right"] = top, bottom, left, right
    record["border_fraction"] = border_count / count
    excess = 0.0 if slope <= 1e-30 else max(slope / curvature - 1 / tuning.SHARP_RATIO, 0.0)
    record["blur"] = min(tuning.RESOLUTION * math.sqrt(excess), 0.8 * record["width"])
