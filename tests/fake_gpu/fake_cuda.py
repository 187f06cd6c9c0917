"""A fake `cupy.cuda`: pooled memory, streams, graphs, and modules that run on the harness."""

import collections
import contextlib
import ctypes
import functools
import threading
import time
from types import SimpleNamespace

import numpy as np

from tests.core.cuda import harness
from tests.fake_gpu import transfers

_thread = threading.local()
_pool = collections.defaultdict(list)


def get_captured_steps():
    """Return the steps of the graph that this thread is capturing, or None."""
    return getattr(_thread, "steps", None)


def set_captured_steps(steps):
    _thread.steps = steps


def raise_if_capturing(operation):
    if get_captured_steps() is not None:
        raise RuntimeError(f"{operation} is not allowed while a stream is capturing")


class Memory:
    def __init__(self, size):
        raise_if_capturing("allocating outside the pool")
        self.bytes = np.empty(size, np.uint8)


class MemoryPointer:
    def __init__(self, memory, offset):
        self.memory, self.ptr = memory, memory.bytes.ctypes.data + offset

    def copy_from_host_async(self, address, size, stream):
        transfers.record_upload(size)
        ctypes.memmove(self.ptr, address, size)


class PooledBlock:
    """Returns to the pool when its last array is freed, and serves the next allocation of its size."""

    def __init__(self, size):
        self.free = _pool[size]
        self.bytes = self.free.pop() if self.free else np.full(size, harness.POISON, np.uint8)
        self.__array_interface__ = self.bytes.__array_interface__

    def __del__(self):
        self.free.append(self.bytes)


def get_allocator():
    return getattr(_thread, "allocator", PooledBlock)


def set_allocator(allocator):
    """The harness has its own sanitizers, which need no other allocator."""


@contextlib.contextmanager
def using_allocator(allocator):
    previous, _thread.allocator = get_allocator(), allocator
    try:
        yield
    finally:
        _thread.allocator = previous


class Device(contextlib.nullcontext):
    compute_capability = "90"
    mem_info = (2**28, 2**28)

    def __init__(self, index=0):
        super().__init__(self)
        self.id = index
        self.attributes = {
            "MaxSharedMemoryPerBlockOptin": harness.GPU.shared_bytes,
            "MultiProcessorCount": harness.GPU.processors,
            "SingleToDoublePrecisionPerfRatio": 2,
        }

    def synchronize(self):
        raise_if_capturing("synchronising")
        transfers.record_synchronization()


class Graph:
    def __init__(self, steps):
        self.steps = steps

    def launch(self, stream=None):
        for step in self.steps:
            step()


class Stream(contextlib.nullcontext):
    ptr = 0
    synchronize = Device.synchronize

    def __init__(self, non_blocking=False):
        super().__init__(self)

    @classmethod
    def from_external(cls, stream):
        version, _ = stream.__cuda_stream__()
        assert version == 0
        return cls()

    def is_capturing(self):
        return get_captured_steps() is not None

    def begin_capture(self):
        set_captured_steps([])

    def end_capture(self):
        steps = get_captured_steps()
        set_captured_steps(None)
        return Graph(steps)


class Event:
    synchronize = Device.synchronize

    def record(self, stream=None):
        self.seconds = time.perf_counter()


def get_elapsed_time(start, end):
    return 1000 * (end.seconds - start.seconds)


def get_current_stream(index=-1):
    return _STREAM


class Function:
    def __init__(self, source, name):
        self.source, self.name, self.ptr = source, name, self
        self.shared_bytes = 48 * 1024  # the limit without opting in

    def __call__(self, grid, block, arguments, shared_mem=0, stream=None):
        (params,) = arguments
        assert isinstance(params, np.ndarray) and params.size == 1, "CuPy passes only such arrays by value"
        assert shared_mem <= self.shared_bytes <= harness.GPU.shared_bytes
        launch = functools.partial(
            harness.run_kernel, self.source, self.name, *grid, *block, shared_mem, params.tobytes()
        )
        if get_captured_steps() is None:
            launch()
        else:
            get_captured_steps().append(launch)


class Module:
    def load(self, binary):
        raise_if_capturing("loading a module")
        self.source = binary.decode()

    def get_function(self, name):
        return Function(self.source, name)


_STREAM = Stream()
driver = SimpleNamespace(
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="shared_bytes", funcSetAttribute=setattr
)
nvrtc = SimpleNamespace(getSupportedArchs=lambda: (90,), getVersion=lambda: (13, 0))
runtime = SimpleNamespace(
    setDevice=lambda index: None,
    driverGetVersion=lambda: 13000,
    getDevice=lambda: 0,
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda index: {"name": b"fake GPU"},
    deviceSynchronize=Device().synchronize,
)
