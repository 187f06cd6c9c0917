"""Compilation, register use and sanitizer checks of the CUDA kernels, without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sarcfar
from sarcfar._core import dispatch
from sarcfar._core.cuda import build, plans
from tests.core import reference
from tests.core.cuda.harness import EmulatedBackend

SHARED_KIB = {"75": 64, "80": 163, "90": 227}


@pytest.fixture(params=SHARED_KIB)
def spills(request, monkeypatch):
    """Make calls compile their kernels without launching; the list collects spilled bytes per function."""
    cupy = pytest.importorskip("cupy")
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError, OSError):
        pytest.skip("NVRTC is not installed")
    spilled_bytes, compiled = [], set()

    def compile_without_launch(program, *launch):
        if program not in compiled:
            compiled.add(program)
            binary, log = build.compile_cubin(program.source, request.param, "--ptxas-options=-v")
            assert binary.startswith(b"\x7fELF")
            spilled_bytes.extend(map(int, re.findall(r"(\d+) bytes spill stores", log)))

    backend = EmulatedBackend()
    backend.gpu = plans.Gpu(request.param, SHARED_KIB[request.param] * 1024, 40, request.param != "75")
    backend.launch_kernel = compile_without_launch
    monkeypatch.setattr(dispatch, "select_backend", lambda image: backend)
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # a cached build has no log
    return spilled_bytes


def test_default_variants_spill_at_most_32_bytes(spills):
    for dtype, width in [("uint8", 800), ("uint8", 256), ("uint16", 800), ("float32", 800)]:
        image = np.ones((8, width), dtype)
        sarcfar.mcfar(image, scale="amplitude")
    for dtype in ("uint8", "float32"):  # as in training, where the padding is marked invalid
        sarcfar.mcfar(np.ones((8, 256), dtype), scale="amplitude", valid=np.ones(256, bool))
    assert len(spills) >= 6
    assert max(spills) <= 32  # a few loop counters, which are read once per step


def test_non_default_variants_compile(spills):
    variants = [
        ("uint8", {"method": "go"}),
        ("float32", {"method": "so", "scale": "db"}),
        ("uint16", {"method": "os"}),
        ("int16", {"clutter": "gaussian"}),
        ("float32", {"clutter": "lognormal"}),
        ("float64", {"clutter": "k", "scale": "intensity"}),
        ("uint8", {"guard": (1, 1000), "train": 2}),
    ]
    for dtype, settings in variants:
        for function in (sarcfar.cfar, sarcfar.threshold):
            function(
                np.ones((8, 200), dtype),
                **{"guard": 1, "train": 1, "scale": "amplitude", "pfa": 0.02, "looks": 1, **settings},
            )
    sarcfar.mcfar(np.ones((8, 201), "uint16"), close_radius=2, nodata=9)
    for dtype in ("int8", "float32"):
        image = np.ones((8, 200), dtype)
        sarcfar.integral_image(image), sarcfar.window_sum(image, 3), sarcfar.erode(image, radius=2)
    assert len(spills) >= 2 * len(variants) + 6


@pytest.mark.emulated
@pytest.mark.parametrize("shared_limit", [64 * 1024, 1024])
def test_small_shared_memory_limit_gives_reference_mask(emulated, rng, shared_limit):
    emulated.gpu = emulated.gpu._replace(shared_bytes=shared_limit)
    image = rng.rayleigh(30, (70, 420)).astype("float32")
    image[:, :9] = 0
    power = reference.to_power(image)
    reference.assert_decisions(
        sarcfar.cfar(image, scale="amplitude", pfa=0.1, looks=1),
        power,
        reference.compute_ca_threshold(power, 0.1),
    )


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("__syncthreads();  // the bits are complete", "// "),
        ("__syncthreads();  // the bits are complete", "if (warp) __syncthreads(); // "),
        ("clear_outside_columns(columns, shared);", ";"),
    ],
    ids=["missing barrier", "divergent barrier", "uninitialized shared memory"],
)
def test_harness_detects_injected_fault(emulated, rng, line, fault):
    image, launch = rng.rayleigh(30, (64, 300)).astype("uint8"), emulated.launch_kernel
    expected = sarcfar.mcfar(image, pfa=0.5)
    emulated.launch_kernel = lambda program, *rest: launch(
        build.Program(program.source.replace(line, fault)), *rest
    )
    try:
        is_detected = (sarcfar.mcfar(image, pfa=0.5) != expected).any()
    except RuntimeError as error:
        is_detected = "diverged" in str(error)
    assert is_detected


@pytest.mark.emulated
def test_kernels_pass_address_and_undefined_behaviour_sanitizers(emulated):
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not Path(runtimes[0]).is_absolute():
        pytest.skip("g++ has no sanitizer runtime")
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "tests.core.cuda.run_all_kernels", "emulated"]
    result = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
