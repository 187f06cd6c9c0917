"""A fake GPU on the CPU, so that the Python code of every GPU test also runs without a GPU.

CuPy is replaced by a fake backed by NumPy arrays, through which the real CuPy backend launches the real
kernels on the g++ harness. For torch, "cuda" means the CPU. Graphs are recorded and replayed; streams only
report whether they are capturing, and all work is synchronous.
"""

import contextlib
import importlib.util
import sys

import pytest

from sarcfar._base import devices
from sarcfar._core.cuda import device, libraries
from tests.fake_gpu import fake_cupy


@contextlib.contextmanager
def install_fake_gpu():
    """Make the machine appear to have one CUDA device inside this context."""
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in sys.modules if name.startswith(("cupy.", "cupyx"))]:
            patch.delitem(sys.modules, name)  # The real modules import lazily on attribute access.
        patch.setitem(sys.modules, "cupy", fake_cupy)
        patch.setitem(sys.modules, "cupyx", None)
        patch.setattr(devices, "count_gpus", lambda: 1)
        patch.setattr(device, "load_cubin", lambda source, architecture: source.encode())
        stack.callback(device.get_device.cache_clear)
        stack.callback(libraries._wrap_external_stream.cache_clear)
        if importlib.util.find_spec("torch"):
            from tests.fake_gpu import fake_torch

            stack.enter_context(fake_torch.redirect_cuda_to_cpu(patch))
        yield
