"""The CUDA backend on CuPy's arrays and streams, and on torch's."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from sarcfar._base.arrays import Array
from sarcfar._core.cuda.backend import CudaBackend
from sarcfar._core.cuda.build import Program
from sarcfar._core.cuda.device import get_device

if TYPE_CHECKING:
    import torch
    from cupy.cuda import MemoryPointer, Stream


class _DeviceBackend(CudaBackend):
    """Created for each call, because the current stream can change between calls."""

    stream: "Stream"

    def __init__(self, index: int) -> None:
        self.device = state = get_device(index)
        self.cupy, self.gpu, self.index = state.cupy, state.gpu, index

    def active(self) -> contextlib.AbstractContextManager[object]:
        return self.cupy.cuda.Device(self.index)

    def get_table_addresses[Key: Hashable](
        self, key: Key, build_arrays: Callable[[Key], list[np.ndarray]]
    ) -> tuple[int, ...]:
        return self.device.get_table_addresses(key, build_arrays, self.stream.is_capturing())

    def launch_kernel(
        self, kernels: Program, name: str, blocks: int, threads: int, shared_bytes: int, params: bytes
    ) -> None:
        kernel, params_type = self.device.get_kernel(kernels, name, shared_bytes)
        kernel((blocks,), (threads,), (np.frombuffer(params, params_type),), shared_bytes, self.stream)


class CupyBackend(_DeviceBackend):
    """For CuPy arrays."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.stream = self.cupy.cuda.get_current_stream(index)

    def active(self) -> contextlib.AbstractContextManager[object]:
        return self._retain_allocations() if self.stream.is_capturing() else self.cupy.cuda.Device(self.index)

    @contextlib.contextmanager
    def _retain_allocations(self) -> Iterator[None]:
        """Retain allocations: CuPy's pool is unaware of graphs and would reuse memory that replays write."""
        cuda = self.cupy.cuda
        pool_allocator = cuda.get_allocator()

        def allocate_retained(size: int) -> "MemoryPointer":
            memory = pool_allocator(size)
            self.device.graph_memory[id(memory)] = memory
            return memory

        with cuda.Device(self.index), cuda.using_allocator(allocate_retained):
            yield

    def adopt(self, array: Array) -> Array:
        return self.cupy.asarray(array)

    def dtype(self, array: Array) -> np.dtype:
        return array.dtype

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return self.cupy.empty(shape, dtype)

    def copy_array(self, array: Array, dtype: np.dtype) -> Array:
        return array.astype(dtype, order="C")

    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array:
        return self.cupy.broadcast_to(array, shape)

    def can_write(self, out: Array) -> bool:
        return isinstance(out, self.cupy.ndarray) and out.device.id == self.index

    def is_dense(self, array: Array) -> bool:
        return array.flags.c_contiguous

    def get_address(self, array: Array) -> int:
        return array.data.ptr

    def get_strides(self, array: Array) -> tuple[int, ...]:
        return array.strides


class TorchBackend(_DeviceBackend):
    """For torch's CUDA tensors. All memory comes from torch, so that a graph capture owns it."""

    def __init__(self, torch_device: "torch.device") -> None:
        super().__init__(torch_device.index or 0)
        self.torch, self.torch_device = sys.modules["torch"], torch_device
        self.stream = _wrap_external_stream(
            self.index, self.torch.cuda.current_stream(self.index).cuda_stream
        )

    def adopt(self, array: Array) -> Array:
        if not isinstance(array, self.torch.Tensor):
            array = self.torch.as_tensor(array if isinstance(array, self.cupy.ndarray) else np.array(array))
        if array.requires_grad:
            array = array.detach()
        if array.dtype is self.torch.bfloat16:
            array = array.float()
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        return array if array.device == self.torch_device else array.to(self.torch_device)

    def dtype(self, array: Array) -> np.dtype:
        return _to_numpy_dtype(array.dtype)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return self.torch.empty(shape, dtype=_to_torch_dtype(dtype), device=self.torch_device)

    def copy_array(self, array: Array, dtype: np.dtype) -> Array:
        return self.empty(array.shape, dtype).copy_(array)

    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array:
        return array.expand(shape)

    def can_write(self, out: Array) -> bool:
        return (
            isinstance(out, self.torch.Tensor)
            and out.device == self.torch_device
            and out.dtype != self.torch.bfloat16
        )

    def is_dense(self, array: Array) -> bool:
        return array.is_contiguous()

    def get_address(self, array: Array) -> int:
        return array.data_ptr()

    def get_strides(self, array: Array) -> tuple[int, ...]:
        size = array.element_size()
        return array.stride() if size == 1 else tuple([stride * size for stride in array.stride()])


class _StreamHandle:
    """Exposes a stream's address through the ``__cuda_stream__`` protocol, which CuPy reads."""

    def __init__(self, address: int) -> None:
        self.address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


@functools.lru_cache(maxsize=64)
def _wrap_external_stream(index: int, address: int) -> "Stream":
    cuda = get_device(index).cupy.cuda
    with cuda.Device(index):
        return cuda.Stream.from_external(_StreamHandle(address))


@functools.cache
def _to_numpy_dtype(dtype: "torch.dtype") -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


@functools.cache
def _to_torch_dtype(dtype: np.dtype) -> "torch.dtype":
    return getattr(sys.modules["torch"], dtype.name)
