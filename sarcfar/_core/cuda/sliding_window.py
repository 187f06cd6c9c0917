"""Launch planning for the sliding-window kernel. `sliding_window.cu` defines the terms."""

import functools
import json
from importlib import resources
from typing import NamedTuple

import numpy as np

from sarcfar._base import codes
from sarcfar._core.clutter import Rule
from sarcfar._core.cuda import plans
from sarcfar._core.cuda.build import Program, build_program
from sarcfar._core.cuda.plans import PATCH_ROWS, Gpu, Strides
from sarcfar._core.operations import Cfar
from sarcfar._core.window import Ring

_MAX_COUNT = 255  # valid cells per column, which are counted in one byte
_MAX_BAND_ROWS = 1024  # bounds the rounding error of float sums
_HALO = 8

# Up to this radius, the general kernel is faster for floats on a GPU with slow float64.
_SMALL_RING_RADIUS = 32

# Initializing a band's column sums costs about one row step per this many window rows.
_START_ROWS_PER_ROW = 8


class LaunchConfig(NamedTuple):
    """Tuning parameters, which affect only the kernel's speed."""

    lane_cols: int
    """Pixels per lane in a row: 8 or 16."""
    rows_per_warp: int
    """Rows per warp in a step: 1, 2 or 4."""
    blocks_per_sm: int
    """The maximum number of resident blocks per multiprocessor."""


class SlidingWindowPlan(NamedTuple):
    """A kernel variant, and its partition of an image stack into strips and bands."""

    program: Program
    sum_type: np.dtype
    shape: LaunchConfig
    threads: int
    shared_bytes: int
    crosses: int
    packed: bool
    """True if the morphology has steps other than crosses, so the kernel outputs bits for other kernels."""
    halo: int
    strips: int
    bands: int
    band_rows: int


@functools.cache
def load_tuned_configs(architecture: str) -> dict[str, LaunchConfig]:
    """Return the configuration for each tuning key. ``python -m benchmarks.gpu.sweep`` measures them."""
    tuning = json.loads(resources.files(__package__).joinpath("sliding_window_configs.json").read_text())
    return {
        key: LaunchConfig(**config) for key, config in (tuning["any"] | tuning.get(architecture, {})).items()
    }


def get_tuning_key(pixel_dtype: np.dtype, always_valid: bool) -> str:
    """Return the key of this image type in the tuning table."""
    if pixel_dtype.itemsize > 1:
        return pixel_dtype.name
    return "uint8" if always_valid else "uint8 with gaps"


def plan_launch(
    job: Cfar,
    pixel_dtype: np.dtype,
    stack_shape: tuple[int, int, int],
    strides: Strides,
    mask_strides: Strides | None,
    aligned: bool,
    gpu: Gpu,
) -> SlidingWindowPlan | None:
    """Plan the launch for a stack of `stack_shape`, or return None if it needs the general kernel.

    `aligned` means that the base addresses of the pixels and the mask allow loads of four elements.
    """
    masked = mask_strides is not None
    layouts = [(strides, pixel_dtype.itemsize)] + ([] if mask_strides is None else [(mask_strides, 1)])
    if not _supports_job(job, pixel_dtype, masked, gpu) or any(
        steps[2] != itemsize for steps, itemsize in layouts
    ):
        return None
    aligned &= stack_shape[2] % 4 == 0
    aligned &= all(step % (4 * itemsize) == 0 for steps, itemsize in layouts for step in steps[:2])

    always_valid = plans.is_always_valid(job, masked)
    sum_type = _select_sum_type(job)
    fitted = _fit_to_shared_memory(job.ring, pixel_dtype, sum_type, always_valid, stack_shape[2], gpu)
    if fitted is None:
        return None
    shape, warps, shared_bytes = fitted
    crosses, erodes = plans.count_trailing_crosses(job.steps)
    packed = crosses < len(job.steps)
    if packed:
        crosses = erodes = 0
    kernels = build_program(
        ("pixels", "crosses", "sliding_window_columns", "sliding_window_rows", "sliding_window"),
        **plans.build_cfar_macros(job, pixel_dtype, masked),
        SUM=sum_type,
        INTEGERS=sum_type.kind == "u",
        ALIGNED=aligned,
        CROSSES=crosses,
        ERODES=erodes,
        PACKED=packed,
        LANE_COLS=shape.lane_cols,
        ROWS_PER_WARP=shape.rows_per_warp,
        BLOCKS_PER_SM=shape.blocks_per_sm,
        WARPS=warps,
        SHARED_BYTES=shared_bytes,
        MAX_BAND_ROWS=_MAX_BAND_ROWS,
    )
    count, height, width = stack_shape
    halo = _HALO if crosses and width > 32 * shape.lane_cols else 0
    strips = -(-width // (32 * shape.lane_cols - 2 * halo))
    extra_rows = (
        2 * crosses + (2 * job.ring.outer_rows + 1) // _START_ROWS_PER_ROW + warps * shape.rows_per_warp
    )
    band_rows = _select_band_rows(height, count * strips, gpu.processors * shape.blocks_per_sm, extra_rows)
    bands = -(-height // band_rows)
    return SlidingWindowPlan(
        kernels, sum_type, shape, 32 * warps, shared_bytes, crosses, packed, halo, strips, bands, band_rows
    )


def _supports_job(job: Cfar, pixel_dtype: np.dtype, masked: bool, gpu: Gpu) -> bool:
    if job.rule.statistic != codes.MEAN or job.result_type.kind != "b":
        return False
    if 2 * job.ring.outer_rows + 1 > _MAX_COUNT and not plans.is_always_valid(job, masked):
        return False
    if pixel_dtype == np.float32:
        return job.pixel_type == pixel_dtype and (gpu.fast_doubles or max(job.ring) > _SMALL_RING_RADIUS)
    return job.sum_type.kind != "f"


def _select_sum_type(job: Cfar) -> np.dtype:
    """Use 32 bits if both a ring's sum and a pixel's power times its inverse stay below 2³¹."""
    if job.sum_type.kind == "f":
        return np.dtype(np.float64)
    fits_32_bits = (
        job.sum_type == np.uint32 and max(job.ring.cells, _compute_inverses(job.rule).max()) < 2**15
    )
    return np.dtype(np.uint32 if fits_32_bits else np.uint64)


def _fit_to_shared_memory(
    ring: Ring, pixel_dtype: np.dtype, sum_type: np.dtype, always_valid: bool, width: int, gpu: Gpu
) -> tuple[LaunchConfig, int, int] | None:
    """Return (configuration, warps, shared bytes), reducing the tuned one to fit in shared memory."""
    tuned = load_tuned_configs(gpu.architecture)[get_tuning_key(pixel_dtype, always_valid)]
    max_lane_cols = 8 if width <= 256 else tuned.lane_cols
    for lane_cols, rows_per_warp in ((max_lane_cols, tuned.rows_per_warp), (max_lane_cols, 1), (8, 1)):
        span = _round_up(ring.outer_cols + 1, lane_cols) + 32 * lane_cols + _round_up(ring.outer_cols, 4)
        warps = -(-span // 128)
        itemsizes = [sum_type.itemsize, sum_type.itemsize, pixel_dtype.itemsize] + (
            [] if always_valid else [1, 1, 1]
        )
        row_buffer_bytes = sum(_compute_shared_row_bytes(span, lane_cols, itemsize) for itemsize in itemsizes)
        bit_row_bytes = 4 * lane_cols + 4 + (4 if always_valid else 4 * lane_cols + 4)
        bit_rows = (16 * warps // lane_cols + 1) * PATCH_ROWS
        shared_bytes = _round_up(warps * rows_per_warp * row_buffer_bytes + bit_rows * bit_row_bytes + 4, 16)
        if shared_bytes <= gpu.shared_bytes and warps <= 16:
            # Narrow blocks have fewer threads, so more of them give the same occupancy. A thread needs
            # up to 128 of a multiprocessor's 65,536 registers, and a block 1 KiB of extra shared memory.
            target_blocks = (
                tuned.blocks_per_sm * 5 // 3 if lane_cols < tuned.lane_cols else tuned.blocks_per_sm
            )
            blocks = min(target_blocks, 16 // warps, (gpu.shared_bytes + 1024) // (shared_bytes + 1024))
            return LaunchConfig(lane_cols, rows_per_warp, blocks), warps, shared_bytes
    return None


def _compute_shared_row_bytes(span: int, lane_cols: int, itemsize: int) -> int:
    """Return the size of the kernel's `SharedRow`. A static assertion checks the sum of all rows."""
    packs = lane_cols * itemsize // 16
    shift = 8 // packs if packs > 1 else 1
    pitch = _round_up(-(-span // lane_cols) + shift, 2 * shift) - shift
    return _round_up(pitch * lane_cols * itemsize, 16)


def _select_band_rows(height: int, strips: int, resident_blocks: int, extra_rows: int) -> int:
    """Return the fastest band height, given `resident_blocks` and an overhead of `extra_rows` each."""

    def compute_band_rows(wave_count: int) -> int:
        bands = max(wave_count * resident_blocks // strips, 1)
        return min(_round_up(-(-height // bands), PATCH_ROWS), _MAX_BAND_ROWS)

    def estimate_duration(rows: int) -> int:
        return -(-strips * -(-height // rows) // resident_blocks) * (rows + extra_rows)

    return min(map(compute_band_rows, range(1, 17)), key=estimate_duration)


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _compute_inverses(rule: Rule) -> np.ndarray:
    """Return N / multiplier for each cell count N, or 0 where there is no threshold.

    Clipping keeps the kernel's products finite and positive. Every ratio of two powers is within the limits.
    """
    with np.errstate(all="ignore"):
        inverses = (np.arange(1, len(rule.table)) / rule.table[1:]).clip(1e-200, 1e200)
    return np.append(0, np.where(np.isfinite(rule.table[1:]), inverses, 0))


def build_tables(key: tuple[Rule, np.dtype]) -> list[np.ndarray]:
    """Return a rule's multipliers, and their inverses in the kernel's format for the sum type."""
    rule, sum_type = key
    inverses = _compute_inverses(rule)
    if sum_type == np.uint32:
        inverses = (inverses * 2**16).astype(np.uint32)
    elif sum_type == np.uint64:
        inverses = np.where(inverses > 0, inverses.clip(1e-28, 1e28), 0).astype(np.float32)
    return [rule.table, inverses]
