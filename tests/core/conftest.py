import functools
import shutil

import numpy as np
import pytest

import sarcfar
from sarcfar._base import devices
from sarcfar._core import dispatch


class Library:
    """Calls the public functions on one backend, with NumPy arrays as input and output."""

    def __init__(self, name, to_device):
        self.name, self.to_device = name, to_device

    def __getattr__(self, function):
        return functools.partial(self.call_function, getattr(sarcfar, function))

    def call_function(self, function, image, *args, valid=None, **settings):
        device_image = self.to_device(image)
        if valid is not None:
            settings["valid"] = self.to_device(valid)
        result = function(device_image, *args, **settings)
        assert type(result) is type(device_image)
        np.testing.assert_array_equal(devices.to_host(device_image), image, "the input changed")
        return devices.to_host(result)


@pytest.fixture
def emulated(monkeypatch):
    """Route NumPy arrays to the emulated CUDA kernels."""
    if shutil.which("g++") is None:
        pytest.skip("the CUDA harness needs g++")
    from tests.core.cuda.harness import EmulatedBackend

    backend = EmulatedBackend()
    monkeypatch.setattr(dispatch, "select_backend", lambda image: backend)
    return backend


def to_cupy(array):
    import cupy

    return cupy.asarray(array)


def to_torch(array):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="))).cuda()


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cupy", marks=[pytest.mark.gpu, pytest.mark.emulated]),
        pytest.param(
            "torch", marks=pytest.mark.gpu(allow_fake=False)
        ),  # the same kernels and test code again
    ]
)
def lib(request):
    return Library(request.param, {"cupy": to_cupy, "torch": to_torch}.get(request.param, np.asarray))


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def threads():
    """`sarcfar.set_threads`, reset after the test."""
    yield sarcfar.set_threads
    sarcfar.set_threads(None)
