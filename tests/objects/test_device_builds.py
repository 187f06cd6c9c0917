"""The prescreen kernels compile with NVRTC, which needs no GPU."""

import re

import numpy as np
import pytest

from sarcfar._base.pixels import PixelFormat
from sarcfar._base.tiles import Window
from sarcfar._core.cuda import build
from sarcfar._objects.background import Levels
from sarcfar._objects.device import DeviceStack
from tests.core.cuda.harness import EmulatedBackend


@pytest.mark.parametrize(
    ("dtype", "scale", "architecture"),
    [
        ("uint16", None, "90"),
        ("float32", "db", "90"),
        ("float16", "intensity", "75"),
        ("complex128", None, "80"),
    ],
)
def test_kernels_compile_without_register_spills(dtype, scale, architecture, monkeypatch):
    try:
        pytest.importorskip("cupy").cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError, OSError):
        pytest.skip("NVRTC is not installed")
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # a cached build has no log
    backend, sources = EmulatedBackend(), set()
    backend.empty, backend.launch_kernel = np.zeros, lambda program, *launch: sources.add(program.source)
    stack = DeviceStack(
        backend, np.ones((1, 8, 8), dtype), None, PixelFormat.from_dtype(np.dtype(dtype), scale, "auto")
    )
    stack.find_seeds((2, 2), (2, 10), Levels(0.0, np.inf), Window(0, 4, 0, 4), lambda cells, mask: mask)
    stack.read_windows(np.array([[0, 0, 0, 4, 4]]))
    logs = [build.compile_cubin(source, architecture, "--ptxas-options=-v")[1] for source in sources]
    assert re.findall(r"(\d+) bytes spill stores", "".join(logs)) == ["0"] * 3
