"""The real CUDA kernels and launch code, run on the CPU through g++. For tests only."""

import ctypes
import functools
import hashlib
import itertools
import os
import re
import struct
import subprocess
import threading
from pathlib import Path

import numpy as np

from sarcfar._core.cpu.backend import CpuBackend
from sarcfar._core.cuda import build, plans
from sarcfar._core.cuda.backend import CudaBackend

SOURCE_DIRECTORY = Path(__file__).parent
BUILD_DIRECTORY = SOURCE_DIRECTORY.parents[3] / "build" / "harness"
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")
FAULTS = [None, "warp diverged", "block diverged", "partial warp mask", "invalid launch configuration"]

POISON = 0xA5
GPU = plans.Gpu("90", shared_bytes=227 * 1024, processors=2, fast_doubles=True)
"""An H100 with so few processors that small images are enough to give each block a tall band."""

_seeds, _launch_lock = itertools.count(), threading.Lock()

FLAGS = [
    "-std=c++20",
    "-shared",
    "-fPIC",
    "-pipe",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fcf-protection=none",
]
SANITIZERS = ["-fsanitize=address,undefined", "--param=asan-stack=0", "-fno-sanitize-recover=all"]


def compile_library(source, *flags):
    header = (SOURCE_DIRECTORY / "cuda.h").read_text()
    library = (
        BUILD_DIRECTORY
        / f"{hashlib.sha256(repr((header, source, FLAGS, flags)).encode()).hexdigest()[:24]}.so"
    )
    if not library.exists():
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = library.with_suffix(f".{os.getpid()}")
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        command = ["g++", *FLAGS, *flags, f"-I{SOURCE_DIRECTORY}", "-xc++", "-", "-o", temporary_path]
        subprocess.run(command, input=source, text=True, check=True, env=environment)
        temporary_path.replace(library)
    return library


@functools.cache
def load_scheduler():
    library = ctypes.CDLL(
        compile_library((SOURCE_DIRECTORY / "scheduler.cpp").read_text(), "-O2", "-U_FORTIFY_SOURCE"),
        ctypes.RTLD_GLOBAL,
    )
    library.harness_launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_long] * 4
    return library


@functools.cache
def load_kernels(cuda_source):
    offsets, preceding_formats = [], ""
    for name, code in build.Program(cuda_source).formats.items():
        offset = struct.calcsize(f"{preceding_formats}0{code[0]}")
        offsets.append(f"static_assert(__builtin_offsetof(Params, {name}) == {offset});")
        preceding_formats += code
    entries = [
        f'extern "C" void enter_{name}(const void* p) {{ Params q; memcpy(&q, p, sizeof q); {name}(q); }}'
        for name in re.findall(r"__global__ [^{]*?(\w+)\(const", cuda_source)
    ]
    source = "\n".join(['#include "cuda.h"', cuda_source, *offsets, *entries])
    load_scheduler()
    return ctypes.CDLL(compile_library(source, "-O1", *(SANITIZERS if SANITIZED else [])))


def run_kernel(source, name, blocks, threads, shared_bytes, params):
    with _launch_lock:
        entry = getattr(load_kernels(source), f"enter_{name}")
        fault = load_scheduler().harness_launch(entry, params, blocks, threads, shared_bytes, next(_seeds))
    if fault:
        raise RuntimeError(f"{name}: {FAULTS[fault]}")


class EmulatedBackend(CudaBackend):
    """Uses NumPy arrays as device memory, and fills new allocations with `POISON`."""

    gpu = GPU
    active, dtype, like = CpuBackend.active, CpuBackend.dtype, CpuBackend.like
    can_write, is_dense, broadcast = CpuBackend.can_write, CpuBackend.is_dense, staticmethod(np.broadcast_to)

    def __init__(self):
        self.tables = {}

    def adopt(self, array):
        array = CpuBackend().adopt(array)
        return np.require(array, array.dtype.newbyteorder("="), "A")

    def empty(self, shape, dtype):
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = POISON
        return array

    def copy_array(self, array, dtype):
        return array.astype(dtype, order="C")

    def get_address(self, array):
        return array.ctypes.data

    def get_strides(self, array):
        return array.strides

    def get_table_addresses(self, key, build_arrays):
        if (key, build_arrays) not in self.tables:
            self.tables[key, build_arrays] = [np.ascontiguousarray(array) for array in build_arrays(key)]
        return tuple(array.ctypes.data for array in self.tables[key, build_arrays])

    def launch_kernel(self, program, name, blocks, threads, shared_bytes, params):
        assert shared_bytes <= self.gpu.shared_bytes
        run_kernel(program.source, name, blocks, threads, shared_bytes, params)
