"""The launches of the ``cuda/peaks*.cu`` kernels, which list, rank and measure peaks on the device."""

import functools
import math
from typing import NamedTuple, cast

import numpy as np

from sarcfar._base import codes
from sarcfar._base.arrays import Array
from sarcfar._core.backend import Backend
from sarcfar._core.clutter import METHOD_CODES, Rule
from sarcfar._core.cuda.backend import CudaBackend
from sarcfar._core.cuda.build import Fields, Program, build_program
from sarcfar._core.dispatch import PlannedTask
from sarcfar._core.peak_search.noise import (
    compute_rank_and_quantile_ratio,
    get_looks_and_fills,
    with_estimates,
)
from sarcfar._core.settings import BatchedCfar
from sarcfar._core.window import Ring

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 8
_ENTRY_BYTES = 16  # sizeof(ListEntry)

# The fused kernel's cost grows with the ring. Beyond these limits a CFAR kernel writes a mask first.
_MAX_FUSED_RING_CELLS, _MAX_FUSED_SHARED_BYTES = 1024, 48 * 1024

# Ranking by counting needs no further launch, but its cost is quadratic. Longer results are merge-sorted.
_MAX_COUNTED_ROWS = 4096

_BOOL, _U8, _I64, _F32, _F64 = (np.dtype(name) for name in ("?", "u1", "i8", "f4", "f8"))
_PIXEL_STRIDES = ("image_stride", "channel_stride", "row_stride", "col_stride")
_VALID_STRIDES = tuple(f"valid_{name}" for name in _PIXEL_STRIDES)


class _TableKey(NamedTuple):
    axes: tuple[tuple[int, int, int], ...]
    """The kernels' `ResultAxis` for each axis of the result."""
    rule: Rule | None
    """The rule of the fused kernel, or None if the peaks are listed from a mask."""


class _PeakPlan(NamedTuple):
    """What is the same in all calls with one shape, type and set of arguments."""

    program: Program
    fields: Fields
    table_key: _TableKey
    ring: Ring
    tile_count: int
    shared_bytes: int
    capacity: int
    """An upper bound on the number of peaks."""


def find_peaks(
    backend: CudaBackend, task: PlannedTask, stack: Array, valid: Array, max_count: int | None
) -> tuple[Array, ...]:
    """The fields of `Peaks` as device arrays. Without `max_count`, the host reads the number of peaks."""
    search = task.operation
    assert isinstance(search, BatchedCfar)
    dtype, pixels = backend.dtype(stack), stack
    if dtype.char == "e":
        dtype, pixels = _F32, backend.copy_array(stack, _F32)
    plan = _plan_peaks(task, dtype, valid is not None)  # type: ignore[arg-type]
    kernels, max_blocks = plan.program, _BLOCKS_PER_PROCESSOR * backend.gpu.processors

    total, entries = backend.empty((), _I64), backend.empty((plan.capacity * _ENTRY_BYTES,), _U8)
    fields = plan.fields.copy()
    fields["total"], fields["list"] = backend.get_address(total), backend.get_address(entries)
    fields["axes"], fields["multipliers"] = backend.get_table_addresses(plan.table_key, _build_tables)
    _add_array_fields(backend, fields, "pixels", _PIXEL_STRIDES, pixels)
    if valid is not None:
        _add_array_fields(backend, fields, "valid", _VALID_STRIDES, valid)

    if plan.tile_count:
        kernel_name, block_count = "detect_and_list", plan.tile_count
    else:
        search = with_estimates(search, stack, valid)
        flags = backend.empty(task.result_stack_shape, _BOOL)
        search.run(cast("Backend", backend), stack, valid, flags)
        # These arrays must stay referenced until the last launch, or the pool would hand out their memory.
        arrays = {"flags": flags} | _add_noise_fields(backend, fields, search, plan.ring, len(stack))
        fields |= {name: backend.get_address(array) for name, array in arrays.items()}
        kernel_name, block_count = "list_flagged", _count_blocks(math.prod(flags.shape), 4 * max_blocks)
    params = kernels.pack_params(fields)
    backend.launch_kernel(kernels, "reset_total", 1, 32, 0, params)
    backend.launch_kernel(kernels, kernel_name, block_count, _THREADS, plan.shared_bytes, params)

    if max_count is None:
        count = total
        row_count = max_total = int(total)  # the only synchronization
    else:
        count, row_count, max_total = backend.empty((), _I64), max_count, plan.capacity
        fields["count"] = backend.get_address(count)
    if row_count > _MAX_COUNTED_ROWS:
        entries = _sort_entries(backend, kernels, fields, entries, max_total)
        fields["list"], fields["is_sorted"] = backend.get_address(entries), True

    index_shape, column_shape = (row_count, len(task.result_shape)), (row_count,)
    columns = {
        "index": backend.empty(index_shape, _I64),
        "power": backend.empty(column_shape, _F64),
        "noise": backend.empty(column_shape, _F64),
        "snr_db": backend.empty(column_shape, _F64),
        "position": backend.empty(index_shape, _F64),
    }
    if row_count:
        for name, column in columns.items():
            fields[name] = backend.get_address(column)
        fields["row_count"] = row_count
        block_count = _count_blocks(32 * max_total, max_blocks)
        backend.launch_kernel(kernels, "write_peaks", block_count, _THREADS, 0, kernels.pack_params(fields))
    return *columns.values(), count


def _count_blocks(thread_count: int, max_blocks: int) -> int:
    return min(-(-thread_count // _THREADS), max_blocks)


def _add_array_fields(
    backend: CudaBackend, fields: Fields, name: str, stride_names: tuple[str, ...], stack: Array
) -> None:
    strides = backend.get_strides(stack)
    fields[name] = backend.get_address(stack)
    fields.update(
        zip(stride_names, strides if len(strides) == 4 else (strides[0], 0, *strides[1:]), strict=True)
    )


def _add_noise_fields(
    backend: CudaBackend, fields: Fields, search: BatchedCfar, ring: Ring, image_count: int
) -> dict[str, Array]:
    """Add the constant tables of `estimate_noise` to `fields`. Return its per-image arrays by field name."""
    looks, fills = get_looks_and_fills(search, image_count)
    arrays, upload = {}, cast("Backend", backend).adopt
    if fills.all():
        fields["zero_is_fill"] = backend.get_table_addresses(image_count, _build_true_flags)[0]
    elif fills.any():
        arrays["zero_is_fill"] = upload(fills)
    if search.rule_settings.method == "os":
        distinct_looks, looks_indices = np.unique(looks, return_inverse=True)
        key = ring.cells, search.rule_settings.rank, tuple(distinct_looks.tolist())
        fields["ranks"], fields["quantile_ratios"] = backend.get_table_addresses(key, _build_rank_tables)
        if len(distinct_looks) > 1:
            arrays["looks_indices"] = upload(looks_indices.astype(np.int32))
    return arrays


def _sort_entries(
    backend: CudaBackend, kernels: Program, fields: Fields, entries: Array, max_total: int
) -> Array:
    """Merge-sort a list of at most `max_total` entries. Return the buffer that holds the result."""
    merged = backend.empty((max_total * _ENTRY_BYTES,), _U8)
    block_count = _count_blocks(max_total, _BLOCKS_PER_PROCESSOR * backend.gpu.processors)
    for level in range((max_total - 1).bit_length()):
        buffers: Fields = {"list": backend.get_address(entries), "merged_list": backend.get_address(merged)}
        params = kernels.pack_params({"total": fields["total"], "run_length": 1 << level} | buffers)
        backend.launch_kernel(kernels, "merge_runs", block_count, _THREADS, 0, params)
        entries, merged = merged, entries
    return entries


@functools.lru_cache(maxsize=64)
def _plan_peaks(task: PlannedTask, dtype: np.dtype, is_masked: bool) -> _PeakPlan:
    search, axes = task.operation, task.axes.without_channel
    assert isinstance(search, BatchedCfar)
    image_count, height, width = task.result_stack_shape
    ring, has_channels = search.ring.clip_to_image(height, width), task.axes.channel is not None

    tile_rows, tile_cols = (32, 128) if height > 1 else (1, 256 if width <= 256 else 1024)
    halo_rows, halo_cols = max(ring.outer_rows, height > 1), max(ring.outer_cols, 1)
    plane_cells = (tile_rows + 2 * halo_rows) * (tile_cols + 2 * halo_cols)
    shared_bytes = 4 + 4 * plane_cells + 2 * tile_rows * tile_cols  # sizeof(SharedTile)
    fits_tile = ring.cells <= _MAX_FUSED_RING_CELLS and shared_bytes <= _MAX_FUSED_SHARED_BYTES
    rule = _get_fusable_rule(search) if fits_tile and not has_channels else None
    if rule is None:
        tile_rows = tile_cols = tile_count = shared_bytes = 0
    else:
        tile_count = image_count * -(-height // tile_rows) * -(-width // tile_cols)

    kernels = build_program(
        ("peaks", "peaks_flagged" if rule is None else "peaks_fused", "peaks_ranking"),
        **{name.upper(): size for name, size in ring._asdict().items()},
        PIXEL=np.finfo(dtype).dtype if dtype.kind == "c" else dtype,
        IS_COMPLEX=dtype.kind == "c",
        SCALE=search.pixel_format.scale,
        MASKED=is_masked,
        HAS_CHANNELS=has_channels,
        METHOD=METHOD_CODES[search.rule_settings.method],
        THREADS=_THREADS,
        TILE_ROWS=tile_rows,
        TILE_COLS=tile_cols,
        SHARED_BYTES=shared_bytes,
    )
    nodata = search.pixel_format.nodata
    fields: Fields = {
        "nodata": math.nan if nodata is None else nodata,
        "height": height,
        "width": width,
        "wraps_rows": bool(search.wrap[0]),
        "wraps_cols": bool(search.wrap[1]),
        "ndim": axes.ndim,
        "row_axis": axes.spanned[0] if len(axes.spanned) == 2 else -1,
        "col_axis": axes.spanned[-1],
    }
    if rule is None:
        fields["cell_count"] = image_count * height * width
        fields["channel_count"] = task.stack_shape[1] if has_channels else 1
    else:
        with np.errstate(divide="ignore", over="ignore"):
            ratios = np.arange(1, len(rule.table)) / rule.table[1:]
        fields["max_sum_ratio"] = float(np.fmax.reduce(ratios, initial=0))

    shape, stack_order = task.result_shape, (*axes.batch, *axes.spanned)
    axis_table = tuple(
        (
            size,
            math.prod(shape[later] for later in stack_order[stack_order.index(axis) + 1 :]),
            math.prod(shape[axis + 1 :]),
        )
        for axis, size in enumerate(shape)
    )
    # Of two adjacent cells at most one is a peak, unless each weighs the channels by its noise.
    capacity = image_count * (height * width if has_channels else -(-height // 2) * -(-width // 2))
    return _PeakPlan(kernels, fields, _TableKey(axis_table, rule), ring, tile_count, shared_bytes, capacity)


def _get_fusable_rule(search: BatchedCfar) -> Rule | None:
    """The rule, if all images are searched by plain cell averaging with one table of multipliers."""
    if search.estimator is not None or search.fixed_clutter.zero_is_fill:
        return None
    rule = search.get_job(search.fixed_clutter).rule
    return rule if (rule.statistic, rule.domain) == (codes.MEAN, codes.POWER) else None


def _build_tables(key: _TableKey) -> list[np.ndarray]:
    return [np.array(key.axes, np.int64), np.zeros(1) if key.rule is None else key.rule.table]


def _build_true_flags(image_count: int) -> list[np.ndarray]:
    return [np.ones(image_count, bool)]


def _build_rank_tables(key: tuple[int, float, tuple[float, ...]]) -> list[np.ndarray]:
    cell_count, rank, looks = key
    counts = np.arange(cell_count + 1)
    ranks, ratios = compute_rank_and_quantile_ratio(counts, rank, np.array(looks)[:, None])
    return [ranks.astype(np.int32), ratios]
