"""A fake CuPy backed by NumPy. As in CuPy, its arrays neither mix with nor convert to NumPy arrays."""

import math
from types import SimpleNamespace

import numpy as np

from tests.fake_gpu import fake_cuda as cuda
from tests.fake_gpu import transfers

__version__ = "fake"

_HOST_PROPERTIES = {"shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "flags"}
_COPIES_TO_HOST = {"item", "tolist"}
# The host must read the size of these functions' results before it can allocate them.
_DATA_DEPENDENT_SIZE = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress", "extract"}


def _unwrap_arrays(value):
    if isinstance(value, ndarray):
        return value.host
    return type(value)(map(_unwrap_arrays, value)) if type(value) in (tuple, list) else value


def _wrap_arrays(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    return type(value)(map(_wrap_arrays, value)) if type(value) in (tuple, list) else value


def _read_result_size():
    cuda.raise_if_capturing("reading the size of a result")
    transfers.record_synchronization(8)


def _wrap_function(function):
    def call_function(*arguments, **keywords):
        if any(isinstance(argument, np.ndarray) and argument.ndim for argument in arguments):
            raise TypeError(f"Unsupported type {np.ndarray}")
        name = getattr(function, "__name__", "")
        if name in _DATA_DEPENDENT_SIZE or (name == "where" and len(arguments) == 1):
            _read_result_size()
        return _wrap_arrays(
            function(
                *_unwrap_arrays(arguments), **{name: _unwrap_arrays(keywords[name]) for name in keywords}
            )
        )

    return call_function


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    device = cuda.Device()

    def __init__(self, host):
        self.host = host

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data)

    def get(self):
        cuda.raise_if_capturing("copying to the host")
        transfers.record_synchronization(self.host.nbytes)
        return self.host.copy()

    def set(self, array):
        transfers.record_upload(array.nbytes)
        self.host[...] = array

    def __getattr__(self, name):
        if name.startswith("_") or name == "host":
            raise AttributeError(name)
        attribute = getattr(self.get() if name in _COPIES_TO_HOST else self.host, name)
        if name in _HOST_PROPERTIES:
            return attribute
        return _wrap_function(attribute) if callable(attribute) else _wrap_arrays(attribute)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return _wrap_function(getattr(ufunc, method))(*inputs, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        return _wrap_function(function)(*arguments, **keywords)

    def __getitem__(self, index):
        for part in index if isinstance(index, tuple) else (index,):
            if isinstance(part, np.ndarray):
                transfers.record_upload(part.nbytes)
            elif isinstance(part, ndarray) and part.dtype == bool:
                _read_result_size()
        return _wrap_arrays(self.host[_unwrap_arrays(index)])

    def __setitem__(self, index, value):
        self.host[_unwrap_arrays(index)] = _unwrap_arrays(value)

    def __len__(self):
        return len(self.host)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())


def empty(shape, dtype=float):
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    return ndarray(np.asarray(cuda.get_allocator()(size)).view(dtype).reshape(shape))


def asarray(array, dtype=None):
    if isinstance(array, ndarray):
        return array if dtype is None else array.astype(dtype, copy=False)
    cuda.raise_if_capturing("copying from the host")
    host = np.asarray(array, dtype)
    transfers.record_upload(host.nbytes)
    return ndarray(host.astype(host.dtype.newbyteorder("=")))


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    attribute = getattr(np, name)
    return _wrap_function(attribute) if callable(attribute) and not isinstance(attribute, type) else attribute
