"""The interface for windowed reads of stored pixel values, and its in-memory implementation."""

from __future__ import annotations

import abc
import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sarcfar._base.tiles import Window

if TYPE_CHECKING:
    import xarray

Patch = tuple[np.ndarray, np.ndarray | None]
"""Pixels and their valid mask, which is None if all are valid."""

_buffers = threading.local()


class Store(abc.ABC):
    """One or more bands of the same shape. Instances are thread-safe and picklable."""

    is_sequential = False
    """Whether reads are cheap only in increasing row order."""
    is_striped = False
    """Whether whole rows are read faster than squares."""
    is_in_memory = False
    """Whether the pixels are already in memory."""

    @abc.abstractmethod
    def read_patches(self, indexes: Sequence[int], window: Window, slot: int | None = None) -> list[Patch]:
        """Return the stored values in `window` of the bands at the 1-based `indexes`.

        With a `slot`, the result may use a buffer that this thread's next read with the same `slot`
        overwrites.
        """


class ArrayStore(Store):
    """Bands of shape (C, H, W), in memory or loaded lazily by xarray."""

    def __init__(self, bands: np.ndarray | xarray.Variable, valid: np.ndarray | None = None) -> None:
        self._bands, self._valid = bands, valid
        self.is_in_memory = isinstance(bands, np.ndarray)

    def read_patches(self, indexes: Sequence[int], window: Window, slot: int | None = None) -> list[Patch]:
        valid = None if self._valid is None else self._valid[window.slices]
        return [(np.asarray(self._bands[(index - 1, *window.slices)]), valid) for index in indexes]


def allocate_buffer(shape: tuple[int, ...], dtype: np.dtype, slot: int | None) -> np.ndarray:
    """Return a read buffer, reused for each thread and `slot`: allocation would cost more than the read."""
    if slot is None:
        return np.empty(shape, dtype)
    size, buffers = math.prod(shape) * dtype.itemsize, vars(_buffers).setdefault("by_slot", {})
    if slot not in buffers or len(buffers[slot]) < size:
        buffers[slot] = np.empty(size + size // 8, np.uint8)
    return buffers[slot][:size].view(dtype).reshape(shape)
