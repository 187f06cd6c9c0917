"""Scratch buffers for kernels: aligned to cache lines, and retained per thread between calls."""

import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_PADDING_BYTES = 256  # a final vector access may extend this far past the end
_MAX_RETAINED_BYTES = 16 * 2**20  # larger buffers are freed after use
_MAX_CACHED_RESULTS = 64


class _ThreadBuffers(threading.local):
    def __init__(self) -> None:
        self.by_name: dict[str, NDArray[np.uint8]] = {}
        self.results: dict[Hashable, Any] = {}
        self.oversized_count = 0


_buffers = _ThreadBuffers()


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate a zeroed array that is aligned to a cache line."""
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64 + _PADDING_BYTES, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


def get_scratch_buffer(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return this thread's buffer `name`, uninitialized. Page faults would cost as much as the kernel."""
    try:
        return np.ndarray(shape, dtype, _buffers.by_name[name])
    except (KeyError, TypeError):  # absent, or too small
        buffer = allocate_aligned_zeros((math.prod(shape) * np.dtype(dtype).itemsize + 1,), np.uint8)
        if len(buffer) <= _MAX_RETAINED_BYTES:
            _buffers.by_name[name] = buffer
            _buffers.results.clear()  # they would keep the old buffer alive
        else:
            _buffers.oversized_count += 1
        return np.ndarray(shape, dtype, buffer)


def cache_per_thread[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache `function` per thread, for results that are views of that thread's scratch buffers."""

    @functools.wraps(function)
    def call_cached(*arguments: Hashable) -> Result:
        results, key = _buffers.results, (function, arguments)
        result = results.get(key)
        if result is None:
            oversized_count = _buffers.oversized_count
            result = function(*arguments)
            if len(results) >= _MAX_CACHED_RESULTS:
                results.clear()
            if _buffers.oversized_count == oversized_count:
                results[key] = result
        return result

    return call_cached
