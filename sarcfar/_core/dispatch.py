"""Run a task on an in-memory array.

`run_task` selects the backend, looks up the cached plan, in which the settings are already validated, and
normalizes the arrays to stacks. The operation then receives only validated settings and stacks.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple, Protocol

import numpy as np

from sarcfar._base.arrays import Array, check_broadcast, get_array_module, is_instance, to_valid_mask
from sarcfar._base.devices import has_kernels
from sarcfar._core.axes import Axes
from sarcfar._core.backend import Backend, Operation

Shape = tuple[int, ...]


class Task(Protocol):
    """The unvalidated settings of a call. A task is a named tuple, so it is hashable and picklable."""

    def __iter__(self) -> Iterator[object]: ...

    def plan(self, dtype: np.dtype, shape: Shape) -> tuple[Operation, Axes]:
        """Validate the settings, and return the operation and axes for an array of `dtype` and `shape`."""


class PlannedTask(NamedTuple):
    """A validated task, with everything that depends only on the array's dtype and shape."""

    operation: Operation
    axes: Axes
    stack_shape: Shape
    result_shape: Shape
    result_stack_shape: Shape
    permuted_result_axes: Axes | None
    """The axes of the result, or None if they are in stack order."""


def run_task(task: Task, image: Array, valid: Array, out: Array) -> Array:
    """Run `task` on the backend of the in-memory `image`."""
    backend = select_backend(image)
    with backend.active():
        pixels = backend.adopt(image)
        plan = get_plan(task, backend.dtype(pixels), pixels.shape)
        return run_plan(backend, plan, image, pixels, valid, out)


def select_backend(image: Array) -> Backend:
    """Return the backend for the device that holds `image`."""
    if type(image) is not np.ndarray:
        if is_instance(image, "torch", "Tensor"):
            if image.is_cpu:
                return _get_cpu_backend()
            if has_kernels(image):
                return _import_cuda_backends().TorchBackend(image.device)
            from sarcfar._core.torch.backend import PortableBackend

            return PortableBackend(image.device, _get_cpu_backend())
        if is_instance(image, "cupy", "ndarray"):
            return _import_cuda_backends().CupyBackend(image.device.id)
    return _get_cpu_backend()


@functools.cache
def _import_cuda_backends() -> ModuleType:
    from sarcfar._core.cuda import libraries

    return libraries


@functools.cache
def _get_cpu_backend() -> Backend:
    # Imported lazily: Numba is slow to import, and the CUDA kernels do not need it.
    from sarcfar._core.cpu.backend import CpuBackend

    return CpuBackend()  # type: ignore[return-value]  # mypy sees only one overload of its `empty`


def get_plan(task: Task, dtype: np.dtype, shape: Shape, whole_shape: Shape | None = None) -> PlannedTask:
    """Return the cached plan of `task` for an array, which may be a chunk of an array of `whole_shape`."""
    try:
        return _build_plan(type(task), dtype, shape, whole_shape, *task)
    except TypeError:  # an unhashable setting, such as a list; any other TypeError recurs below
        pass
    return _build_plan.__wrapped__(type(task), dtype, shape, whole_shape, *task)


@functools.lru_cache(maxsize=64, typed=True)
def _build_plan(
    task_type: type, dtype: np.dtype, shape: Shape, whole_shape: Shape | None, *settings: object
) -> PlannedTask:
    if dtype.kind not in "buifc":
        raise TypeError(f"the array must hold numbers, got dtype {dtype}")
    operation, axes = task_type(*settings).plan(dtype, tuple(whole_shape or shape))
    stack_shape, result_axes = axes.get_stack_shape(shape), axes.without_channel
    return PlannedTask(
        operation,
        axes,
        stack_shape,
        axes.get_result_shape(shape),
        (stack_shape[0], *stack_shape[-2:]),
        None if axes.in_order or result_axes.in_order else result_axes,
    )


def run_plan(
    backend: Backend, plan: PlannedTask, image: Array, pixels: Array, valid: Array, out: Array = None
) -> Array:
    """Run `plan` on `pixels`, which is ``backend.adopt(image)``, and return `out` or a new array."""
    operation, _, _, shape, result_stack_shape, permuted_axes = plan
    stack, valid = build_stacks(backend, plan, image, pixels, valid)
    target = None if out is None else _adopt_out(backend, out, operation.result_type, shape, pixels, valid)
    in_order = permuted_axes is None
    if target is not None and in_order and backend.is_dense(target):
        result = target
    else:
        result = backend.empty(shape if in_order else result_stack_shape, operation.result_type)
    if 0 not in shape:
        result_stack = result if shape == result_stack_shape else result.reshape(result_stack_shape)
        operation.run(backend, stack, valid, result_stack)
    if permuted_axes is not None:
        result = permuted_axes.from_stack(result, shape)
    if target is None:
        return backend.like(result, image)
    if result is not target:
        target[...] = result
    return out


def build_stacks(
    backend: Backend, plan: PlannedTask, image: Array, pixels: Array, valid: Array
) -> tuple[Array, Array]:
    """Normalize `pixels` and `valid` to stacks. The valid stack is None if the kernels need none."""
    operation, axes, stack_shape = plan[:3]
    if valid is not None:
        valid = backend.adopt(to_valid_mask(valid))
        valid = valid.reshape(get_valid_shape(tuple(valid.shape), tuple(pixels.shape), axes))
        if valid.shape != pixels.shape:
            valid = backend.broadcast(valid, tuple(pixels.shape))
    is_masked_array = image is not pixels and is_instance(image, "numpy.ma", "MaskedArray")
    if is_masked_array and image.mask is not np.ma.nomask:
        valid = ~image.mask if valid is None else valid & ~image.mask
    if operation.pixel_format is None:
        if valid is not None:  # Sums and morphology treat invalid cells as 0.
            library = get_array_module(pixels)
            pixels, valid = library.where(valid, pixels, library.zeros_like(pixels)), None
    elif (nodata := operation.pixel_format.complex_nodata) is not None:
        valid = pixels != nodata if valid is None else valid & (pixels != nodata)
    if not axes.in_order:
        pixels, valid = axes.to_stack_order(pixels), None if valid is None else axes.to_stack_order(valid)
    if pixels.shape == stack_shape:
        return pixels, valid
    return pixels.reshape(stack_shape), None if valid is None else valid.reshape(stack_shape)


def get_valid_shape(mask_shape: Shape, shape: Shape, axes: Axes) -> Shape:
    """Return the shape in which `valid` broadcasts to the image. With fewer axes, it covers all channels."""
    if axes.channel is not None and len(mask_shape) < len(shape):
        check_broadcast(mask_shape, axes.get_result_shape(shape))
        mask_shape = (1,) * (len(shape) - 1 - len(mask_shape)) + mask_shape
        return (*mask_shape[: axes.channel], 1, *mask_shape[axes.channel :])
    check_broadcast(mask_shape, shape)
    return mask_shape


def _adopt_out(backend: Backend, out: Array, dtype: np.dtype, shape: Shape, *inputs: Array) -> Array:
    if not backend.can_write(out):
        raise ValueError(
            f"out must be a writable array of the image's array type and device, got {type(out).__name__}"
        )
    target = backend.adopt(out)
    out_dtype = backend.dtype(target)
    is_compatible = out_dtype == dtype or (dtype.kind == "f" and out_dtype in (np.float32, np.float64))
    if tuple(target.shape) != shape or not is_compatible:
        raise ValueError(
            f"out must have shape {shape} and dtype {dtype}, got {tuple(out.shape)} and {out.dtype}"
        )
    if any(array is not None and backend.overlaps(target, array) for array in inputs):
        raise ValueError("out shares memory with an input, which must not be modified; pass a separate array")
    return target
