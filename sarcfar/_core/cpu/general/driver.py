"""CFAR by any rule on one tile: allocates the general kernels' workspace and runs them."""

import math

import numpy as np

from sarcfar._base import codes
from sarcfar._base.pixels import NEPERS_PER_DB
from sarcfar._base.scratch import get_scratch_buffer
from sarcfar._base.threads import raise_if_cancelled
from sarcfar._core.cpu.general import (
    block_sums,
    ordered_statistic,
    preparation,
    ring_kernels,
    sliding_sums,
    threshold_rules,
)
from sarcfar._core.cpu.general.threshold_rules import RuleTuple, TileArguments
from sarcfar._core.cpu.selection import Kernel, select_kernel
from sarcfar._core.operations import Cfar


def threshold_tile(job: Cfar, pixels: np.ndarray, user_mask: np.ndarray, tile: TileArguments) -> None:
    """Write the detections or thresholds of `tile`. The fallbacks share the prepared values."""
    valid_bits, _, width, (_, _, outer_rows, outer_cols), _, _ = tile
    rule = job.rule.statistic, job.rule.table, job.rule.node, job.rule.grid, job.rule.bounds
    nodata, padded, term_count = job.pixel_format.nodata, -(-width // 64) * 64, 1 + job.rule.has_squares
    shape = *valid_bits.shape[:2], padded
    column_shape = 3, padded + 2 * sliding_sums.compute_margin(outer_cols)
    count_columns = get_scratch_buffer("count columns", (2, *column_shape), np.int32)
    counts, sums = (
        get_scratch_buffer("counts", (2, 3, padded), np.int32),
        get_scratch_buffer("sums", (2, padded), job.sum_type),
    )
    is_integer = pixels.dtype.kind == "u"
    columns = get_scratch_buffer(
        "columns", (term_count, *column_shape), job.sum_type if is_integer else np.int64
    )
    workspace = count_columns[0], counts[0], columns, sums
    if is_integer:  # exact sums, so SLIDING rejects nothing
        values, nodata_code = (
            get_scratch_buffer("values", shape, pixels.dtype),
            -1 if nodata is None else int(nodata),
        )
        ring_kernels.run_sliding_integers(pixels, user_mask, nodata_code, tile, rule, workspace, values)
        return

    pixel_format = np.nan if nodata is None else nodata, job.pixel_format.scale, job.rule.domain
    values = get_scratch_buffer("values", shape, job.sum_type)
    max_value = preparation.prepare_floats(pixels, user_mask, *pixel_format, values, valid_bits)
    if select_kernel(job, pixels.shape, first=Kernel.ORDERED) is Kernel.ORDERED:
        _run_ordered(job, tile, rule, (count_columns, counts), values)
        return
    if 1e-15 < max_value < codes.SINGLE_HIGH or not valid_bits.any():
        units, floors = _choose_quantization(job, max_value)
        if ring_kernels.run_sliding_floats(tile, rule, workspace, units, floors, values):
            return

    if values.dtype != np.float64:
        values, sums = (
            get_scratch_buffer("values", shape, np.float64),
            get_scratch_buffer("sums", (2, padded), np.float64),
        )
        preparation.prepare_floats(pixels, user_mask, *pixel_format, values, valid_bits)
    state = get_scratch_buffer("state", (term_count, 2 * outer_rows + 4, padded), np.float64)
    line_length = padded + 4 * block_sums.compute_margin(outer_cols)
    lines = get_scratch_buffer("lines", (block_sums.LINE_COUNT, line_length), np.float64)
    lines.fill(0)
    ring_kernels.run_block_sums(tile, rule, (*workspace[:2], state, lines, sums), values)


def _run_ordered(
    job: Cfar, tile: TileArguments, rule: RuleTuple, workspace: tuple[np.ndarray, ...], values: np.ndarray
) -> None:
    valid_bits, _, width, *_ = tile
    below, pivots = (
        get_scratch_buffer("below", valid_bits.shape, np.uint8),
        _estimate_pivots(job, values, width),
    )
    below.fill(0)
    ordered_statistic.mark_cells(values, valid_bits, width, pivots, below)
    cells = get_scratch_buffer("cells", (min(job.ring.cells, values[0].size) + 64,), np.float64)
    progress = np.zeros(3, np.int64)
    while not ordered_statistic.run_ordered_statistic(
        tile, rule, workspace, below, pivots, cells, values, progress
    ):
        raise_if_cancelled()


def _choose_quantization(job: Cfar, max_value: float) -> tuple[tuple[float, float], tuple[float, float]]:
    """Return the quantization steps of values and squares, and the minimum mean and variance for them.

    The steps are chosen so that a ring's sum fits 63 bits.
    """
    bits = min(50, 62 - job.ring.cells.bit_length())
    upper_bound = math.ldexp(1, math.frexp(max_value)[1])
    unit = math.ldexp(upper_bound, -bits)
    return (unit, unit * upper_bound), (unit / job.tolerance, unit * upper_bound / job.tolerance)


def _estimate_pivots(job: Cfar, values: np.ndarray, width: int) -> np.ndarray:
    """Estimate per image a power that most rings' ordered statistic exceeds. It affects only speed."""
    cells = job.ring.cells
    rank_fraction = job.rule.node[cells] / cells
    sample = values[:, :-1, :width][:, :: -(-values.shape[1] // 32), :: -(-width // 32)]
    sample = np.sort(np.where(sample > 0, sample, np.inf).reshape(len(values), -1), axis=1)
    quantile = max(rank_fraction - 0.08 - 1.5 / cells**0.5, rank_fraction / 4)
    position = np.isfinite(sample).sum(axis=1) * quantile
    pivots = sample[np.arange(len(sample)), position.astype(int)]
    return np.where(np.isfinite(pivots), pivots, 0)


def write_thresholds(job: Cfar, thresholds: np.ndarray, target: np.ndarray) -> None:
    """Convert `thresholds` from the rule's domain to the image's scale, and write them to `target`."""
    scale, domain = job.pixel_format.scale, job.rule.domain
    in_db = scale == codes.DB and domain != codes.AS_GIVEN
    with np.errstate(all="ignore"):
        if domain == codes.LOG_POWER and not in_db:
            np.exp(thresholds, out=thresholds)
        elif domain == codes.POWER and in_db:
            np.log(thresholds, out=thresholds)
    is_amplitude = scale == codes.AMPLITUDE and domain != codes.AS_GIVEN
    gain = 1 / NEPERS_PER_DB if in_db else 1.0
    threshold_rules.write_scaled_thresholds(thresholds, is_amplitude, gain, target)
