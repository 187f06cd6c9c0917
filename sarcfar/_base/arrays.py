"""Detect an array's library without importing it, and wrap the operations whose APIs differ."""

import functools
import math
import numbers
import sys
from types import ModuleType
from typing import Any

import numpy as np

Array = Any
"""An array of any of the supported libraries."""


def is_instance(array: Array, module: str, name: str) -> bool:
    """Return whether `array` is an instance of ``module.name``, without importing `module`."""
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def get_array_module(array: Array) -> ModuleType:
    """Return the module that operates on the in-memory `array`: numpy, cupy or torch."""
    if is_instance(array, "torch", "Tensor"):
        return sys.modules["torch"]
    return sys.modules["cupy"] if is_instance(array, "cupy", "ndarray") else np


def get_numpy_dtype(array: Array) -> np.dtype:
    """Return the NumPy dtype of the elements of `array`; float32 for bfloat16."""
    return array.dtype if isinstance(array.dtype, np.dtype) else _convert_torch_dtype(array.dtype)


@functools.cache
def _convert_torch_dtype(torch_dtype: object) -> np.dtype:
    return np.dtype(str(torch_dtype).removeprefix("torch.").replace("bfloat16", "float32"))


def copy_as_dtype(array: Array, dtype: np.dtype) -> Array:
    """Return a C-contiguous copy of `array` with the given `dtype`."""
    if is_instance(array, "torch", "Tensor"):
        torch = sys.modules["torch"]
        return array.to(getattr(torch, dtype.name), copy=True, memory_format=torch.contiguous_format)
    return array.astype(dtype, order="C")


def fill_masked(array: Array, mask: Array, value: float) -> None:
    """Set `array` to `value` where `mask` is true, without a device synchronization."""
    if is_instance(array, "torch", "Tensor"):
        array.masked_fill_(mask, value)
    else:
        get_array_module(array).copyto(array, value, where=mask)


def take_indices(array: Array, index: slice | np.ndarray, axis: int = 0) -> Array:
    """Index `array` along `axis` with `index`, which is in host memory."""
    key = (*[slice(None)] * (axis % array.ndim), index)
    if is_instance(array, "torch", "Tensor") and not array.dtype.is_signed and array.element_size() > 1:
        # Not every device supports indexing of torch's uint16, uint32 and uint64.
        signed = getattr(sys.modules["torch"], f"int{8 * array.element_size()}")
        return array.view(signed)[key].view(array.dtype)
    if type(array) is np.ndarray and array.flags.c_contiguous and isinstance(index, np.ndarray):
        return array.take(index, axis)  # faster than fancy indexing

    return array[key]


def cast_to_dtype(value: float, dtype: np.dtype) -> float | None:
    """Return `value` rounded to `dtype`, or None if no finite value of `dtype` represents it."""
    if dtype.kind in "fc":
        with np.errstate(over="ignore"):
            stored = float(np.finfo(dtype).dtype.type(value))
        return stored if math.isfinite(stored) else None
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return value if value.is_integer() and float(low) <= value <= float(high) else None


def check_broadcast(valid_shape: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Raise `ValueError` unless `valid_shape` broadcasts to the image's `shape`."""
    if len(valid_shape) > len(shape) or any(
        a not in (1, b) for a, b in zip(valid_shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"valid of shape {valid_shape} does not broadcast to the image's shape {shape}")


def to_valid_mask(valid: Array) -> Array:
    """Convert the `valid` argument to a boolean array of the same library and device, or return None.

    Zero, NaN and masked cells become false. A Dask array stays lazy.
    """
    if valid is None:
        return None
    if is_instance(valid, "xarray", "DataArray"):
        valid = valid.data
    if is_instance(valid, "dask.array", "Array"):
        return valid.map_blocks(to_valid_mask, dtype=bool)
    if is_instance(valid, "numpy.ma", "MaskedArray"):
        valid = valid.filled(0)
    elif not getattr(valid, "ndim", 0) and not is_instance(valid, "torch", "Tensor"):
        valid = valid if is_instance(valid, "cupy", "ndarray") else np.asarray(valid)
    if get_numpy_dtype(valid).kind == "b":
        return valid
    return (valid != 0) & (valid == valid)


def unwrap_data_array(image: Array, valid: Array) -> tuple[Array, Array]:
    """Return the array underlying `image`, and `valid` as a boolean array.

    If both are `DataArray` objects, their dimensions are matched by name. Cells equal to the declared no-data
    value of a `DataArray` are invalid.
    """
    if not is_instance(image, "xarray", "DataArray"):
        return image, to_valid_mask(valid)
    if is_instance(valid, "xarray", "DataArray"):
        if not set(valid.dims) <= set(image.dims):
            raise ValueError(f"valid has dimensions {valid.dims}, but the image has {image.dims}")
        aligned = sys.modules["xarray"].align(image, valid, join="exact", copy=False)[1]
        valid = aligned.variable.set_dims(image.dims).data
    valid = to_valid_mask(valid)
    for fill in _get_declared_fills(image):
        if valid is not None:
            check_broadcast(tuple(valid.shape), image.shape)
        valid = image.data != fill if valid is None else (image.data != fill) & valid
    return image.data, valid


def _get_declared_fills(image: Array) -> set[float]:
    """Return the no-data values that the `DataArray` `image` declares and its dtype can represent."""
    if image.dtype.kind not in "uifc":
        return set()
    declared = [np.ravel(image.attrs.get(name, ())) for name in ("_FillValue", "nodata")]
    values: list = [
        value for attribute in declared for value in attribute.tolist() if isinstance(value, numbers.Real)
    ]
    return {value for value in values if cast_to_dtype(float(value), image.dtype) is not None}
