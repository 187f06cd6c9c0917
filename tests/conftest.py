import importlib.util
import os
import shutil

import pytest

from sarcfar._base import devices


@pytest.fixture(autouse=True)
def coastline_cache(request, monkeypatch, tmp_path_factory):
    """Keep the unpacked coastline out of the user's home, and share it between test processes."""
    if "SARCFAR_CACHE" not in os.environ:
        cache = getattr(request.config, "cache", None)
        directory = cache.mkdir("coastline") if cache else tmp_path_factory.getbasetemp()
        monkeypatch.setenv("SARCFAR_CACHE", str(directory))


@pytest.fixture(scope="session")
def real_gpu():
    """Whether this machine has a CUDA device. If not, the CPU stands in for it in tests marked `gpu`."""
    return devices.count_gpus() > 0 and importlib.util.find_spec("cupy") is not None


@pytest.fixture(autouse=True)
def real_or_fake_gpu(request, real_gpu):
    """``@pytest.mark.gpu(allow_fake=False)`` is for a test that means nothing without a real GPU."""
    marker = request.node.get_closest_marker("gpu")
    if marker is None or real_gpu:
        yield
    elif not marker.kwargs.get("allow_fake", True):
        pytest.skip("needs a CUDA device and CuPy")
    elif shutil.which("g++") is None:
        pytest.skip("needs a CUDA device and CuPy, or g++ for the fake GPU")
    else:
        from tests import fake_gpu

        with fake_gpu.install_fake_gpu():
            yield
