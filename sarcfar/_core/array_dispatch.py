"""The entry point of every task: unwrap an xarray or Dask array, dispatch, and wrap the result likewise."""

import sys

import numpy as np

from sarcfar._base.arrays import Array, is_instance, to_valid_mask, unwrap_data_array
from sarcfar._core.axes import resolve_axis_names
from sarcfar._core.dispatch import Task, run_task

_in_memory_types: set[type] = {np.ndarray}
"""A cache of the array types that need no unwrapping."""


def apply_task(task: Task, image: Array, valid: Array = None, out: Array = None) -> Array:
    """Run `task` on the device of `image`, and return a result of the same array type."""
    if type(image) in _in_memory_types:
        return run_task(task, image, valid, out)
    if is_instance(image, "xarray", "DataArray"):
        return _apply_to_data_array(task, image, valid, out)
    if is_instance(image, "dask.array", "Array"):
        from sarcfar._core import chunks

        if out is not None:
            raise ValueError(
                "out cannot be used with a Dask array, whose result is lazy; use dask.array.store"
            )
        return chunks.map_task(task, image, to_valid_mask(valid))
    if not hasattr(image, "shape"):
        return run_task(task, np.asarray(image), valid, out)
    _in_memory_types.add(type(image))
    return run_task(task, image, valid, out)


def resolve_task_axes[AnyTask: Task](task: AnyTask, image: Array) -> AnyTask:
    """Return `task` with the dimension names of the `DataArray` `image` replaced by axis indices."""
    fields = [field for field in ("axes", "channel_axis") if hasattr(task, field)]
    indices = {field: resolve_axis_names(getattr(task, field), image.dims) for field in fields}
    return task._replace(**indices)  # type: ignore[attr-defined]


def _apply_to_data_array(task: Task, image: Array, valid: Array, out: Array) -> Array:
    xarray, task = sys.modules["xarray"], resolve_task_axes(task, image)
    out = out.data if isinstance(out, xarray.DataArray) else out
    result = apply_task(task, *unwrap_data_array(image, valid), out)
    if (channel := getattr(task, "channel_axis", None)) is not None:
        image = image.isel({image.dims[channel]: 0}, drop=True)
    return xarray.DataArray(result, coords=image.coords, dims=image.dims, name=image.name)
