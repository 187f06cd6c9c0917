"""The Python time of a GPU call, measured without a GPU.

Usage: python -m benchmarks.gpu.python_time

The real torch backend runs on a CPU tensor, and what it asks of CuPy and of torch's streams does nothing. So
the driver's own time to launch a kernel, a few microseconds, is not in these figures.
"""

import contextlib
import functools
import timeit
from types import MappingProxyType, SimpleNamespace
from unittest import mock

import torch

import sarcfar
from sarcfar._core import dispatch
from sarcfar._core.cuda import device, libraries


class NoOpStub(contextlib.nullcontext):
    """Any of CuPy's devices, streams, modules, kernels and memory."""

    compute_capability, ptr, cuda_stream = "90", 4096, 0
    attributes = MappingProxyType(
        {
            "MaxSharedMemoryPerBlockOptin": 227 * 1024,
            "MultiProcessorCount": 132,
            "SingleToDoublePrecisionPerfRatio": 2,
        }
    )

    def __init__(self, *arguments, **keywords):
        self.enter_result = self

    def __call__(self, grid, block, arguments, shared_mem, stream):
        arguments[0].__array_interface__  # noqa: B018 - CuPy finds the argument's address so

    def is_capturing(self):
        return False

    def return_self(self, *arguments):
        return self

    load = get_function = synchronize = copy_from_host_async = setDevice = funcSetAttribute = return_self
    from_external = classmethod(lambda cls, stream: cls())
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


def measure_microseconds(call):
    call()
    return min(timeit.repeat(call, number=200, repeat=50)) / 200 * 1e6


def main():
    classes = dict.fromkeys(["Device", "Module", "Stream", "Memory", "MemoryPointer"], NoOpStub)
    cupy = SimpleNamespace(
        ndarray=NoOpStub, cuda=SimpleNamespace(**classes, runtime=NoOpStub(), driver=NoOpStub())
    )
    shape = (2, 16, 256)  # small, since a GPU's allocator hands out a large result as quickly as a small one
    image, valid = torch.ones(shape, dtype=torch.uint8), torch.ones(shape, dtype=torch.bool)
    calls = {
        "mcfar": functools.partial(sarcfar.mcfar, image),
        "mcfar with valid": functools.partial(sarcfar.mcfar, image, valid=valid),
        "mcfar with out": functools.partial(sarcfar.mcfar, image, out=torch.empty_like(valid)),
        "mcfar by the general kernel": functools.partial(sarcfar.mcfar, image, method="go"),
    }
    with (
        mock.patch.object(device, "require_cupy", lambda: cupy),
        mock.patch.object(device, "load_cubin", lambda source, architecture: b""),
        mock.patch.object(torch.cuda, "current_stream", NoOpStub),
        mock.patch.object(dispatch, "select_backend", lambda tensor: libraries.TorchBackend(tensor.device)),
    ):
        for name, call in calls.items():
            print(f"{name}: {measure_microseconds(call):.1f} µs")


if __name__ == "__main__":
    main()
