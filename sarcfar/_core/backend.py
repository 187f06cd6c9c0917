"""The protocols between dispatch, operations and backends. `cpu`, `cuda` and `torch` implement `Backend`."""

from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from sarcfar._base.arrays import Array
from sarcfar._base.pixels import PixelFormat
from sarcfar._core.operations import Kernels


class Backend(Kernels, Protocol):
    """The kernels and the array management of one device.

    A backend may also implement the CPU backend's method that takes one CFAR job per image; see `batching`.
    """

    def active(self) -> AbstractContextManager[object]:
        """Return the context manager that selects the device. Call all other methods inside it."""

    def adopt(self, array: Array, /) -> Array:
        """Convert `array` to this backend's array type, without a copy if possible."""

    def like(self, result: Array, image: Array, /) -> Array:
        """Convert the backend array `result` to the array type of the caller's `image`."""

    def dtype(self, array: Array, /) -> np.dtype:
        """Return the NumPy dtype of `array`."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, /) -> Array:
        """Allocate an uninitialized C-contiguous array."""

    def broadcast(self, array: Array, shape: tuple[int, ...], /) -> Array:
        """Return a view of `array` broadcast to `shape`."""

    def can_write(self, out: Array, /) -> bool:
        """Return whether writing to ``adopt(out)`` modifies `out`."""

    def is_dense(self, array: Array, /) -> bool:
        """Return whether `array` is C-contiguous."""

    def overlaps(self, first: Array, second: Array, /) -> bool:
        """Return whether `first` and `second` share memory."""


class Operation(Protocol):
    """A validated job on a stack. Those in `operations` make one kernel call; others make several."""

    @property
    def result_type(self) -> np.dtype: ...

    @property
    def halo(self) -> tuple[int, int] | None:
        """The distance (rows, cols) over which an input pixel can affect the result; None if unbounded."""

    @property
    def pixel_format(self) -> PixelFormat | None:
        """The pixel format, or None if the job does not distinguish invalid pixels."""

    def run(self, backend: Backend, image: Array, valid: Array, out: Array, /) -> None: ...
