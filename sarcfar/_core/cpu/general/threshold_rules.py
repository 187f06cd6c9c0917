"""Converts a row's ring sums to detections or thresholds; `clutter.Rule` has the formulas.

`sums` and `counts` have two rows: the ring and its squares, or the left and right halves. A third row of
`counts` is workspace.
"""

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_allocation_free, compile_inline
from sarcfar._core.cpu.kernel_interface import Bounds, RingTuple, compile_cpu_kernel
from sarcfar._core.cpu.simd import (
    LANES,
    Lanes,
    cast,
    extract_first_lane,
    gather,
    is_any_lane_set,
    is_float,
    load,
    load_bits,
    load_within,
    make_float_zeros,
    sqrt,
    store,
    store_bits,
    store_within,
    where,
)

RuleTuple = tuple[int, np.ndarray, np.ndarray, np.ndarray, Bounds]
"""A `Rule` as a tuple: its code, table, node, grid and bounds."""

TileArguments = tuple[np.ndarray, int, int, RingTuple, np.ndarray, np.ndarray]
"""The validity bits, first row, width and ring of a tile, and its outputs: detection bits and thresholds."""


@compile_inline
def _to_level(value: Lanes, like: np.ndarray | Lanes) -> Lanes:
    """Convert prepared values to floats comparable with a threshold. Integer amplitudes are squared."""
    level = cast(value, like)
    return level if is_float(value) else level * level


@compile_inline
def look_up_table(table: np.ndarray, index: Lanes) -> Lanes:
    """Return ``table[index]``, with a fast path for the usual case of equal lanes."""
    if is_any_lane_set(index != extract_first_lane(index)):
        return gather(table, index)
    return cast(table[extract_first_lane(index)], table)


@compile_inline
def _interpolate_grid(grid: np.ndarray, row: Lanes, col: Lanes) -> Lanes:
    height, width = grid.shape
    col = where(col < width - 1, col, width - 1)  # which also catches NaN
    i = cast(where(row < height - 2, row, height - 2), np.int32)
    j = cast(where(col < width - 2, col, width - 2), np.int32)
    row_weight, col_weight = row - cast(i, row), col - cast(j, col)
    flat_grid, index = grid[0], i * width + j
    top = gather(flat_grid, index) * (1 - col_weight) + gather(flat_grid, index + 1) * col_weight
    bottom = (
        gather(flat_grid, index + width) * (1 - col_weight)
        + gather(flat_grid, index + width + 1) * col_weight
    )
    return top * (1 - row_weight) + bottom * row_weight


@compile_inline
def _compute_threshold(rule: RuleTuple, sums: np.ndarray, counts: np.ndarray, x: int) -> tuple[Lanes, Lanes]:
    """The threshold as a fraction, so that cell averaging needs no division and its ties are exact."""
    rule_code, table, node, grid, _ = rule
    count, total = load(counts[0], x), cast(load(sums[0], x), table)
    cells = cast(count, table)
    if rule_code == codes.MEAN:
        return look_up_table(table, count) * total, cells
    one, mean, other = cast(1, table), total / cells, cast(load(sums[1], x), table)
    if rule_code in (codes.SPREAD, codes.TEXTURE):
        variance = other / cells - mean * mean
        sigma = sqrt(where(variance < 0, 0, variance))
        if rule_code == codes.SPREAD:
            return mean + look_up_table(table, count) * sigma + where(
                mean < 0, 0 - mean, mean
            ) * codes.FLAT_MARGIN, one
        level, column = look_up_table(table, count) * mean, sigma / mean * codes.TEXTURE_STEPS
        is_balanced = one == 0
    else:
        second_count = load(counts[1], x)
        other /= cast(second_count, table)
        if rule_code == codes.GREATEST:
            level = look_up_table(table, count + second_count) * where(
                (other > mean) | (count == 0), other, mean
            )
        else:
            mean, other = (
                look_up_table(table, 2 * count) * mean,
                look_up_table(table, 2 * second_count) * other,
            )
            level = where((other < mean) | (count == 0), other, mean)
        is_balanced = count == second_count
        if not is_any_lane_set(count != second_count):
            return level, one
        column = look_up_table(node, second_count)
    return level * where(is_balanced, 1, _interpolate_grid(grid, look_up_table(node, count), column)), one


@compile_inline
def _prescreen_by_mean(
    rule: RuleTuple,
    values: np.ndarray,
    width: int,
    sums: np.ndarray,
    counts: np.ndarray,
    has_halves: bool,
    bits: np.ndarray,
    undecided: np.ndarray,
) -> int:
    """Decide pixels by the multiplier's bounds; record the `undecided` vectors and return their count."""
    rule_code, table, _, _, (min_multiplier, low, high, slope) = rule
    cell_count, zero, undecided_count = len(table) - 1, make_float_zeros(sums), 0
    inverse_count = 2 / cell_count if has_halves else 1 / cell_count
    first, second, first_counts, second_counts = sums[0], sums[1], counts[0], counts[1]
    for x in range(0, width, LANES):
        power = _to_level(load(values, x), zero)
        total = cast(load(first, x), zero)
        count = load(first_counts, x)
        other = cast(load(second, x), zero) if has_halves else zero
        missing = cell_count - count - load(second_counts, x) if has_halves else cell_count - count
        if is_any_lane_set(missing != 0):
            cells = cast(count, zero)
            mean = total / cells
            if has_halves:
                other /= cast(load(second_counts, x), zero)
                mean = where(
                    (count == 0) | ((other > mean) if rule_code == codes.GREATEST else (other < mean)),
                    other,
                    mean,
                )
            possible = power > mean * min_multiplier
            certain = power * cells > mean * (cells * high + cast(missing, zero) * slope)
        else:
            if has_halves:
                total = where(
                    (other > total) if rule_code == codes.GREATEST else (other < total), other, total
                )
            possible, certain = power > total * (low * inverse_count), power > total * (high * inverse_count)
        store_bits(bits, x, certain)
        undecided[np.uint64(undecided_count)] = x
        undecided_count += is_any_lane_set(possible ^ certain)
    return undecided_count


@compile_inline
def _prescreen_by_spread(
    rule: RuleTuple,
    values: np.ndarray,
    width: int,
    sums: np.ndarray,
    counts: np.ndarray,
    bits: np.ndarray,
    undecided: np.ndarray,
) -> int:
    """As `_prescreen_by_mean`: reject pixels below mean + k σ for the minimum k, if that is positive."""
    table, min_multiplier, undecided_count = rule[1], rule[4][0], 0
    for x in range(0, width, LANES):
        total, cells = cast(load(sums[0], x), table), cast(load(counts[0], x), table)
        excess = cast(load(values, x), table) * cells - total
        spread = cast(load(sums[1], x), table) * cells - total * total
        possible = (excess > 0) & (excess * excess >= spread * (min_multiplier * min_multiplier))
        store_bits(bits, x, possible)
        undecided[np.uint64(undecided_count)] = x
        undecided_count += is_any_lane_set(possible) | (min_multiplier <= 0)
    return undecided_count


@compile_allocation_free
def _evaluate_thresholds(
    rule: RuleTuple,
    values: np.ndarray,
    valid: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
    undecided_count: int,
    bits: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    for index in range(undecided_count):
        x = index * LANES if len(thresholds) else counts[2, index]
        numerator, denominator = _compute_threshold(rule, sums, counts, x)
        if len(thresholds):
            store(thresholds, x, numerator / denominator)
        else:
            store_bits(
                bits,
                x,
                (_to_level(load(values, x), numerator) * denominator > numerator) & load_bits(valid, x),
            )


@compile_inline
def threshold_row(
    rule: RuleTuple,
    values: np.ndarray,
    valid: np.ndarray,
    width: int,
    sums: np.ndarray,
    counts: np.ndarray,
    bits: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    """Write a row's detections to `bits`, or its thresholds to `thresholds` unless that is empty."""
    if len(thresholds):
        undecided_count = (width + LANES - 1) // LANES
    elif rule[0] == codes.SPREAD:
        undecided_count = _prescreen_by_spread(rule, values, width, sums, counts, bits, counts[2])
    elif rule[0] in (codes.GREATEST, codes.SMALLEST):
        undecided_count = _prescreen_by_mean(rule, values, width, sums, counts, True, bits, counts[2])
    else:
        undecided_count = _prescreen_by_mean(rule, values, width, sums, counts, False, bits, counts[2])
    if undecided_count:
        _evaluate_thresholds(rule, values, valid, sums, counts, undecided_count, bits, thresholds)


@compile_cpu_kernel(readonly_count=0)
def write_scaled_thresholds(thresholds: np.ndarray, is_amplitude: bool, gain: float, out: np.ndarray) -> None:
    """Write the thresholds' square roots, or else the thresholds times `gain`."""
    count, height, width = out.shape
    for image in range(count):
        for y in range(height):
            source, target = thresholds[image, y], out[image, y]
            for x in range(0, width, LANES):
                value = load_within(source, x, width)
                store_within(target, x, cast(sqrt(value) if is_amplitude else value * gain, out), width)
