"""Per-GPU state: loaded kernels, constant tables, and memory retained for CUDA graphs."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sarcfar._base.extras import require_cupy
from sarcfar._core.cuda.build import Program, load_cubin
from sarcfar._core.cuda.plans import Gpu

if TYPE_CHECKING:
    from cupy.cuda import Function, MemoryPointer, Module

_MAX_CACHED_TABLES = 256


class _Tables(NamedTuple):
    addresses: tuple[int, ...]
    memory: list["MemoryPointer"]


class Device:
    """The caches of one GPU, which must be the current device when a method is called."""

    def __init__(self, index: int) -> None:
        self.cupy, self.index = require_cupy(), index
        handle = self.cupy.cuda.Device(index)
        attributes = handle.attributes
        self.gpu = Gpu(
            architecture=handle.compute_capability,
            shared_bytes=attributes["MaxSharedMemoryPerBlockOptin"],
            processors=attributes["MultiProcessorCount"],
            fast_doubles=attributes.get("SingleToDoublePrecisionPerfRatio", 64) <= 4,
        )
        self.graph_memory: dict[int, object] = {}
        """Memory used by captured graphs, by `id`. It is never freed: a graph's lifetime is unknown."""
        self._modules: dict[str, Module] = {}
        self._kernels: dict[tuple[str, str], tuple[Function, np.dtype]] = {}
        self._tables: dict[Hashable, _Tables] = {}
        self._lock = threading.Lock()

    def get_kernel(self, program: Program, name: str, shared_bytes: int) -> tuple["Function", np.dtype]:
        """Return the kernel and its argument type. Modules stay loaded, since graphs may use them."""
        return self._kernels.get((program.source, name)) or self._load_kernel(program, name, shared_bytes)

    def _load_kernel(self, program: Program, name: str, shared_bytes: int) -> tuple["Function", np.dtype]:
        cuda = self.cupy.cuda
        with self._lock:
            cuda.runtime.setDevice(self.index)  # binds the context in a new thread
            if program.source not in self._modules:
                module = cuda.Module()
                module.load(load_cubin(program.source, self.gpu.architecture))
                self._modules[program.source] = module
            kernel = self._modules[program.source].get_function(name)
            if shared_bytes > 48 * 1024:
                attribute = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(kernel.ptr, attribute, shared_bytes)
            # An opaque type is faster: CuPy has NumPy describe every field of it at each launch.
            loaded = self._kernels[program.source, name] = kernel, np.dtype((np.void, program.layout.size))
        return loaded

    def get_table_addresses[Key: Hashable](
        self, key: Key, build_arrays: Callable[[Key], list[np.ndarray]], is_capturing: bool
    ) -> tuple[int, ...]:
        """Return the device addresses of the arrays ``build_arrays(key)``, from an LRU cache."""
        with self._lock:
            tables = self._tables.pop((key, build_arrays), None)
            if tables is None:
                if is_capturing:
                    raise RuntimeError(
                        "call sarcfar once with these settings before capturing it in a CUDA graph"
                    )
                if len(self._tables) >= _MAX_CACHED_TABLES:
                    del self._tables[next(iter(self._tables))]
                tables = self._upload_tables(build_arrays(key))
            self._tables[key, build_arrays] = tables
            if is_capturing:
                self.graph_memory[id(tables)] = tables
            return tables.addresses

    def _upload_tables(self, arrays: list[np.ndarray]) -> _Tables:
        # Outside the memory pool, freeing waits for kernels that still read a table. The copy uses a
        # separate stream, so any stream can use the table immediately and none is synchronized.
        cuda = self.cupy.cuda
        stream, pointers = cuda.Stream(non_blocking=True), []
        for array in map(np.ascontiguousarray, arrays):
            pointers.append(cuda.MemoryPointer(cuda.Memory(array.nbytes), 0))
            pointers[-1].copy_from_host_async(array.ctypes.data, array.nbytes, stream)
            stream.synchronize()
        return _Tables(tuple(block.ptr for block in pointers), pointers)


@functools.cache
def get_device(index: int) -> Device:
    """Return the shared `Device` for `index`."""
    return Device(index)
