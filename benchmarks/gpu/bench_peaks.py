"""`peaks` on 64 wrapped maps of 256 x 128 that are on the device, against torch's pooling and the CPU.

Each call is followed by a synchronization, and its result is checked against the CPU's before it is timed.
"""

import functools

import numpy as np
import pytest

import sarcfar
from benchmarks.gpu.images import IS_DRY_RUN
from sarcfar._base import devices

pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(max_time=0.3)]
cupy = pytest.importorskip("cupy")

SHAPE = (2 if IS_DRY_RUN else 64, 256, 128)
PFA, GUARD, TRAIN, MAX_COUNT = 1e-5, 2, 4, 1024
SETTINGS = {"scale": "power", "pfa": PFA, "guard": GUARD, "train": TRAIN, "wrap": True, "looks": 1}
CASE = "64 maps of 256 × 128"


@pytest.fixture(scope="module")
def maps():
    """Exponential noise with ten targets of 20 dB in each map, on average."""
    rng = np.random.default_rng(0)
    power = rng.standard_exponential(SHAPE, "float32")
    power.reshape(-1)[rng.integers(power.size, size=10 * len(power))] += 100
    return power


def copy_to_device(maps, library):
    return pytest.importorskip("torch").from_numpy(maps).cuda() if library == "torch" else cupy.asarray(maps)


def add_synchronization(function):
    def call_and_synchronize():
        function()
        cupy.cuda.runtime.deviceSynchronize()

    return call_and_synchronize


def assert_index_equals_cpu(index, maps, **options):
    np.testing.assert_array_equal(devices.to_host(index), sarcfar.peaks(maps, **SETTINGS | options).index)


def find_peaks_by_pooling(maps):
    """The index, power, noise and SNR of `peaks` in plain torch operations, strongest first."""
    import torch
    from torch.nn import functional

    radius = GUARD + TRAIN
    outer_side, guard_side = 2 * radius + 1, 2 * GUARD + 1
    cell_count = outer_side**2 - guard_side**2
    padded = functional.pad(maps[:, None], (radius,) * 4, mode="circular")

    def crop_margin(margin):
        return padded[..., margin : padded.shape[-2] - margin, margin : padded.shape[-1] - margin]

    def sum_boxes(values, side):
        columns = functional.avg_pool2d(values, (side, 1), 1, divisor_override=1)
        return functional.avg_pool2d(columns, (1, side), 1, divisor_override=1)[:, 0]

    ring_sums = sum_boxes(padded, outer_side) - sum_boxes(crop_margin(TRAIN), guard_side)
    local_maxima = functional.max_pool2d(crop_margin(radius - 1), 3, 1)[:, 0]
    index = ((maps > ring_sums * (PFA ** (-1 / cell_count) - 1)) & (maps == local_maxima)).nonzero()
    power, order = maps[index.unbind(1)].sort(descending=True, stable=True)
    index = index[order]
    noise = ring_sums[index.unbind(1)] / cell_count
    return index, power, noise, 10 * torch.log10(power / noise)


@pytest.mark.parametrize("max_count", [None, MAX_COUNT])
@pytest.mark.parametrize("library", ["CuPy", "torch"])
def test_peaks(race, maps, library, max_count):
    call = functools.partial(sarcfar.peaks, copy_to_device(maps, library), max_count=max_count, **SETTINGS)
    assert_index_equals_cpu(call().index, maps, max_count=max_count)
    tool = library if max_count is None else f"{library}, max_count"
    race("gpu-peaks", CASE, tool, add_synchronization(call), maps.size)


def test_graph_replay(race, maps):
    call = functools.partial(sarcfar.peaks, cupy.asarray(maps), max_count=MAX_COUNT, **SETTINGS)
    call()
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        targets = call()
        graph = stream.end_capture()
    graph.launch()
    assert_index_equals_cpu(targets.index, maps, max_count=MAX_COUNT)
    race("gpu-peaks", CASE, "graph replay", add_synchronization(graph.launch), maps.size)


def test_torch_pooling(race, maps):
    call = functools.partial(find_peaks_by_pooling, copy_to_device(maps, "torch"))
    assert_index_equals_cpu(call()[0], maps)
    race("gpu-peaks", CASE, "torch pooling", add_synchronization(call), maps.size)


def test_cpu(race, maps):
    race("gpu-peaks", CASE, "CPU", functools.partial(sarcfar.peaks, maps, **SETTINGS), maps.size)


@pytest.mark.parametrize(("name", "value"), [("method", "go"), ("looks", "auto")])
def test_peaks_from_a_mask(race, maps, name, value):
    """Settings for which a CFAR kernel writes a mask first."""
    call = functools.partial(sarcfar.peaks, cupy.asarray(maps), **SETTINGS | {name: value})
    assert_index_equals_cpu(call().index, maps, **{name: value})
    race("gpu-peaks", f"{CASE}, {name}={value!r}", "CuPy", add_synchronization(call), maps.size)
