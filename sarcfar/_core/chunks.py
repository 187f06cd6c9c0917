"""Lazy, chunk-wise execution of tasks on Dask arrays."""

import dataclasses
import functools
from collections.abc import Callable

import dask
import dask.array as da
import numpy as np
from dask.graph_manipulation import bind

from sarcfar._base.arrays import Array
from sarcfar._core import dispatch
from sarcfar._core.axes import Axes
from sarcfar._core.backend import Backend
from sarcfar._core.batching import BatchedCfar
from sarcfar._core.dispatch import PlannedTask, Shape, Task
from sarcfar._core.estimation.sampling import take_lines
from sarcfar._core.operations import Sums

Columns = tuple[np.ndarray, ...]


@dataclasses.dataclass(frozen=True)
class ChunkTask:
    """A task on an array of `shape`, in the form that is sent to each chunk."""

    task: Task
    shape: Shape
    has_valid: bool
    has_estimates: bool = False

    def run_chunk(
        self, chunk: Array, *others: Array, execute: Callable[..., Array] = dispatch.run_plan
    ) -> Array:
        """Call `execute` on `chunk`. `others` holds its `valid` and its clutter estimates, if present."""
        backend = dispatch.select_backend(chunk)
        with backend.active():
            pixels = backend.adopt(chunk)
            plan = dispatch.get_plan(self.task, backend.dtype(pixels), pixels.shape, self.shape)
            if self.has_estimates:
                estimates = np.array(others[-1].ravel().tolist(), np.float64)
                assert isinstance(plan.operation, BatchedCfar)
                plan = plan._replace(operation=plan.operation.bind_estimates(estimates))
            return execute(backend, plan, chunk, pixels, others[0] if self.has_valid else None)


def map_task(task: Task, image: da.Array, valid: Array) -> da.Array:
    """Map `task` over chunks that overlap by its halo, so that the result does not depend on the chunking."""
    plan = dispatch.get_plan(task, image.dtype, image.shape)
    operation, axes = plan.operation, plan.axes
    meta = np.empty_like(
        da.utils.meta_from_array(image, len(plan.result_shape)), dtype=operation.result_type, subok=False
    )
    if isinstance(operation, Sums) and operation.halo is None:
        image = _drop_empty_chunks(image if valid is None else da.where(valid, image, image.dtype.type(0)))
        return _build_integral_image(ChunkTask(task, image.shape, False).run_chunk, image, meta)

    chunk_task, inputs, depth = _add_halos(task, plan, image, valid, operation.halo)
    chunks = axes.get_result_shape(inputs[0].chunks)
    result = da.map_blocks(chunk_task.run_chunk, *inputs, drop_axis=axes.channel, chunks=chunks, meta=meta)
    result_depth = dict(enumerate(axes.get_result_shape(tuple(depth.values()))))
    return da.overlap.trim_internal(result, result_depth, "none") if any(depth.values()) else result


def collect_columns(task: Task, image: da.Array, valid: Array, find: Callable[..., Columns]) -> Columns:
    """Concatenate the columns that `find` returns per chunk. The first holds indices into the result."""
    plan = dispatch.get_plan(task, image.dtype, image.shape)
    rows, cols = plan.operation.halo or (0, 0)
    chunk_task, inputs, depth = _add_halos(task, plan, image, valid, (rows + 1, cols + 1))
    chunks, is_kept = [array.to_delayed() for array in inputs], np.arange(image.ndim) != plan.axes.channel
    run_chunk = dask.delayed(functools.partial(chunk_task.run_chunk, execute=find))
    positions = list(np.ndindex(inputs[0].numblocks))
    arguments = ([grid[tuple(np.mod(position, grid.shape))] for grid in chunks] for position in positions)
    chunk_columns = dask.compute(*(run_chunk(*arrays) for arrays in arguments))

    # Keep only the rows whose index lies outside the chunk's halo.
    margins, last, parts = np.array(list(depth.values())), np.subtract(inputs[0].numblocks, 1), []
    starts = [np.cumsum((0, *sizes)) for sizes in inputs[0].chunks]
    for position, (index, *others) in zip(np.array(positions), chunk_columns, strict=True):
        first, stop = np.transpose([edges[i : i + 2] for edges, i in zip(starts, position, strict=True)])
        low, high = margins * (position > 0), stop - first - margins * (position < last)
        inside = ((index >= low[is_kept]) & (index < high[is_kept])).all(axis=1)
        offset = (first - 2 * margins * position)[is_kept]
        parts.append((index[inside] + offset, *(other[inside] for other in others)))
    return tuple(np.concatenate(column) for column in zip(*parts, strict=True))


def _add_halos(
    task: Task, plan: PlannedTask, image: da.Array, valid: Array, halo: tuple[int, int] | None
) -> tuple[ChunkTask, list[da.Array], dict[int, int]]:
    """Return the per-chunk task, its input arrays with halos, and the halo depth along each axis.

    The channel axis, wrapped axes and axes shorter than `halo` are merged into one chunk.
    """
    operation, axes = plan.operation, plan.axes
    image = _drop_empty_chunks(image)
    depth = dict.fromkeys(range(image.ndim), 0)
    chunks: dict[int, int | tuple[int, ...]] = {} if axes.channel is None else {axes.channel: -1}
    wrap = operation.wrap if isinstance(operation, BatchedCfar) else (False, False)
    if len(axes.spanned) == 3:  # A cube is processed whole.
        chunks[axes.spanned[0]], halo = -1, None
    for axis, side in zip(axes.spanned[::-1], (1, 0), strict=False):
        if halo is None or wrap[side] or halo[side] >= image.shape[axis]:
            chunks[axis] = -1
        elif len(image.chunks[axis]) > 1:
            chunks[axis] = sizes = da.overlap.ensure_minimum_chunksize(halo[side], image.chunks[axis])
            depth[axis] = halo[side] if len(sizes) > 1 else 0
    inputs = [image.rechunk(chunks)]
    if valid is not None:
        valid = da.asanyarray(valid)
        valid = valid.reshape(dispatch.get_valid_shape(valid.shape, image.shape, axes))
        inputs.append(da.broadcast_to(valid, image.shape).rechunk(inputs[0].chunks))

    estimates = []
    is_split = any(inputs[0].numblocks[axis] > 1 for axis in axes.spanned)
    if isinstance(operation, BatchedCfar) and operation.estimator is not None and is_split:
        estimates = [_estimate_clutter(task, operation, axes, inputs)]
        # Without this dependency, every sampled chunk would stay in memory until the estimation finishes.
        inputs = list(bind(tuple(inputs), estimates[0]))
    if any(depth.values()):
        inputs = [da.overlap.overlap(array, depth, "none") for array in inputs]
    return ChunkTask(task, image.shape, valid is not None, bool(estimates)), inputs + estimates, depth


def _drop_empty_chunks(image: da.Array) -> da.Array:
    return image.rechunk(tuple(tuple(filter(None, sizes)) or (0,) for sizes in image.chunks))


def _estimate_clutter(task: Task, search: BatchedCfar, axes: Axes, inputs: list[da.Array]) -> da.Array:
    """Estimate the clutter of each whole image from its sampled lines, as one record per image."""
    from sarcfar._core.estimation.estimator import ESTIMATE_SIZE

    assert search.estimator is not None
    grids = search.estimator.grids
    lines = [np.unique(np.concatenate([grid.lines[axis] for grid in grids])) for axis in range(2)]
    lines_by_axis = dict(zip(axes.spanned[::-1], lines[::-1], strict=False))
    samples = [take_lines(array, lines_by_axis).rechunk(dict.fromkeys(axes.spanned, -1)) for array in inputs]
    estimator = search.estimator._replace(grids=tuple(grid.restrict_to_lines(*lines) for grid in grids))
    chunk_task = ChunkTask(task, inputs[0].shape, len(inputs) > 1)
    record = np.dtype([("", np.float64)] * ESTIMATE_SIZE)

    def estimate_chunk(
        backend: Backend, plan: PlannedTask, chunk: Array, pixels: Array, valid: Array
    ) -> Array:
        shape = [size if axis in axes.batch else 1 for axis, size in enumerate(chunk.shape)]
        estimates = estimator.estimate_clutter(*dispatch.build_stacks(backend, plan, chunk, pixels, valid))
        return estimates.view(record).reshape(shape)

    chunks = [sizes if axis in axes.batch else (1,) for axis, sizes in enumerate(samples[0].chunks)]
    run = functools.partial(chunk_task.run_chunk, execute=estimate_chunk)
    return da.map_blocks(run, *samples, chunks=chunks, meta=np.empty((0,) * axes.ndim, record))


def _build_integral_image(run: Callable[[Array], Array], image: da.Array, meta: Array) -> da.Array:
    """Sum each chunk's integral image, the full integral's row above it, and the row sums to its left."""
    if image.numblocks[-2:] == (1, 1):
        return image.map_blocks(run, meta=meta)

    def sum_preceding_chunks(axis: int) -> da.Array:
        """Return one line per chunk along `axis`: the sum of the preceding chunks."""
        count, first = image.numblocks[axis], (slice(None),) * axis
        chunks = (*image.chunks[:axis], (1,) * count, *image.chunks[axis + 1 :])
        lines = image.map_blocks(_sum_lines, axis, meta.dtype, chunks=chunks, meta=meta).rechunk({axis: -1})
        earlier = da.concatenate([da.zeros_like(lines[(*first, slice(1))]), lines[(*first, slice(-1))]], axis)
        return earlier.cumsum(axis).rechunk({axis: 1})

    above, left = sum_preceding_chunks(image.ndim - 2).cumsum(-1), sum_preceding_chunks(image.ndim - 1)
    return da.map_blocks(_integrate_chunk, image, above, left, run, chunks=image.chunks, meta=meta)


def _sum_lines(block: Array, axis: int, dtype: np.dtype) -> Array:
    block = block.filled(0) if isinstance(block, np.ma.MaskedArray) else block
    return block.sum(axis, dtype, keepdims=True)


def _integrate_chunk(block: Array, above: Array, left: Array, run: Callable[[Array], Array]) -> Array:
    result = run(block)
    result += above
    result += left.cumsum(-2)
    return result
