"""The CFAR kernels on ring sums. Each thresholds ``bits.shape[1]`` rows, starting at row `top`."""

import numpy as np

from sarcfar._base import codes
from sarcfar._base.jit import compile_allocation_free, compile_inline
from sarcfar._core.cpu.general.block_sums import sum_rings
from sarcfar._core.cpu.general.preparation import prepare_integers
from sarcfar._core.cpu.general.sliding_sums import slide_counts, slide_values
from sarcfar._core.cpu.general.threshold_rules import RuleTuple, TileArguments, threshold_row
from sarcfar._core.cpu.kernel_interface import compile_cpu_kernel
from sarcfar._core.cpu.simd import LANES, cast, is_any_lane_set, is_float, load


@compile_cpu_kernel(readonly_count=2)
def run_sliding_integers(
    pixels: np.ndarray,
    user_mask: np.ndarray,
    nodata: int,
    tile: TileArguments,
    rule: RuleTuple,
    workspace: tuple[np.ndarray, ...],
    values: np.ndarray,
) -> None:
    """Prepare and threshold integers in one call, since a thread may wait for the GIL between calls."""
    prepare_integers(pixels, user_mask, nodata, values, tile[0])
    _run_sliding(tile, rule, workspace, (1.0, 1.0), (0.0, 0.0), values)


@compile_cpu_kernel(readonly_count=0)
def run_sliding_floats(
    tile: TileArguments,
    rule: RuleTuple,
    workspace: tuple[np.ndarray, ...],
    units: tuple[float, float],
    floors: tuple[float, float],
    values: np.ndarray,
) -> bool:
    """Run CFAR on sliding sums of floats quantized to `units`.

    Returns False at the first ring whose mean or variance is below `floors`, where the quantization error may
    change the result.
    """
    return _run_sliding(tile, rule, workspace, units, floors, values)


@compile_allocation_free
def _run_sliding(
    tile: TileArguments,
    rule: RuleTuple,
    workspace: tuple[np.ndarray, ...],
    units: tuple[float, float],
    floors: tuple[float, float],
    values: np.ndarray,
) -> bool:
    count_columns, counts, columns, sums = workspace  # `columns` has a second set if squares are summed
    valid, top, width, ring, bits, thresholds = tile
    has_halves = rule[0] in (codes.GREATEST, codes.SMALLEST)
    for image in range(len(values)):
        plane, valid_bits = values[image], valid[image]
        for step in range(bits.shape[1]):
            y = top + step
            slide_counts(valid_bits, y, step == 0, width, ring, has_halves, count_columns, counts)
            for term in range(len(columns)):
                slide_values(
                    plane,
                    y,
                    step == 0,
                    width,
                    ring,
                    has_halves,
                    columns[term],
                    sums[term:],
                    units[term],
                    term == 1,
                )
            if is_float(load(sums[0], 0)) and _is_below_floor(rule[0], width, sums, counts, floors):
                return False
            threshold_row(
                rule, plane[y], valid_bits[y], width, sums, counts, bits[image, step], thresholds[image, step]
            )
    return True


@compile_inline
def _is_below_floor(
    rule_code: int, width: int, sums: np.ndarray, counts: np.ndarray, floors: tuple[float, float]
) -> bool:
    is_below = cast(0, sums) != 0
    for x in range(0, width, LANES):
        total, cells = load(sums[0], x), cast(load(counts[0], x), sums)
        if rule_code != codes.SPREAD:
            is_below |= total < cells * floors[0]
        if rule_code in (codes.SPREAD, codes.TEXTURE):
            is_below |= load(sums[1], x) * cells - total * total < cells * cells * floors[1]
        elif rule_code != codes.MEAN:
            is_below |= load(sums[1], x) < cast(load(counts[1], x), sums) * floors[0]
    return is_any_lane_set(is_below)


@compile_cpu_kernel(readonly_count=0)
def run_block_sums(
    tile: TileArguments, rule: RuleTuple, workspace: tuple[np.ndarray, ...], values: np.ndarray
) -> None:
    """Run CFAR on sums without subtraction: slower, but accurate at any dynamic range."""
    count_columns, counts, state, lines, sums = workspace
    valid, top, width, ring, bits, thresholds = tile
    has_halves = rule[0] in (codes.GREATEST, codes.SMALLEST)
    for image in range(len(values)):
        for step in range(bits.shape[1]):
            y = top + step
            slide_counts(valid[image], y, step == 0, width, ring, has_halves, count_columns, counts)
            for term in range(len(state)):
                sum_rings(
                    values[image],
                    y,
                    step,
                    width,
                    ring,
                    term == 1,
                    has_halves,
                    state[term],
                    lines,
                    sums[term:],
                )
            threshold_row(
                rule,
                values[image, y],
                valid[image, y],
                width,
                sums,
                counts,
                bits[image, step],
                thresholds[image, step],
            )
