"""GPUs that are older or newer than the installed NVRTC."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import sarcfar
from sarcfar._base import devices, nvrtc
from sarcfar._core.cuda import build, device


def install_fake_cupy(monkeypatch, compute_capability, driver_version=13000):
    compiler = SimpleNamespace(getSupportedArchs=lambda: (75, 80, 90, 120), getVersion=lambda: (13, 0))
    gpu = SimpleNamespace(compute_capability=compute_capability)
    runtime = SimpleNamespace(driverGetVersion=lambda: driver_version)
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, nvrtc=compiler, Device=lambda index: gpu))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(devices, "count_gpus", lambda: 1)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("75", "sm_75"), ("90", "sm_90"), ("88", "compute_80"), ("130", "compute_120")],
)
def test_listed_gpu_gets_a_binary_and_unlisted_gpu_gets_ptx(monkeypatch, capability, expected):
    install_fake_cupy(monkeypatch, capability)
    assert nvrtc.select_architecture(capability) == expected
    assert devices.choose_device("auto") == "cuda:0"


def test_unsupported_gpu_falls_back_under_auto_and_raises_when_requested(monkeypatch):
    install_fake_cupy(monkeypatch, "70")
    with pytest.warns(UserWarning, match="using the CPU.*7.5 or higher, got a GPU of 7.0"):
        assert devices.choose_device("auto") == "cpu"
    with pytest.raises(ValueError, match="install the cuda12 extra"):
        devices.choose_device("cuda")
    with pytest.raises(ValueError, match="install the cuda12 extra"):
        build.compile_cubin("", "70")


def test_driver_older_than_nvrtc_falls_back_under_auto(monkeypatch):
    install_fake_cupy(monkeypatch, "90", driver_version=12080)
    with pytest.warns(UserWarning, match="using the CPU.*driver for CUDA 13, got one for CUDA 12"):
        assert devices.choose_device("auto") == "cpu"


def test_gpu_newer_than_nvrtc_compiles_to_ptx():
    pytest.importorskip("cupy")
    binary, _ = build.compile_cubin('extern "C" __global__ void fill(int* x) { *x = 1; }', "990")
    assert b".entry fill" in binary


@pytest.mark.gpu(allow_fake=False)
def test_ptx_kernels_give_the_cpu_mask(monkeypatch, tmp_path, rng):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setenv("SARCFAR_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "select_architecture", lambda capability: "compute_75")
    image = rng.rayleigh(30, (200, 600)).astype("uint8")
    settings = {"pfa": 0.4, "guard": 13, "train": 6}  # No other test has loaded this variant.
    module_count = len(device.get_device(0)._modules)
    mask = sarcfar.mcfar(cupy.asarray(image), **settings)
    assert len(device.get_device(0)._modules) > module_count
    np.testing.assert_array_equal(mask.get(), sarcfar.mcfar(image, **settings))
