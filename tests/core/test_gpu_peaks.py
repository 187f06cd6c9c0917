"""`peaks` on CuPy arrays and CUDA tensors against the CPU: results, transfers and graph capture."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sarcfar
from sarcfar._base import devices
from sarcfar._core.peak_search import gpu
from tests.fake_gpu import transfers

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]

SETTINGS = {"scale": "power", "pfa": 0.02, "looks": 1, "guard": (1, 2), "train": (3, 2)}


def copy_to_cupy(array):
    import cupy

    return cupy.asarray(array)


@pytest.fixture
def torch(real_gpu, monkeypatch):
    module = pytest.importorskip("torch")
    if not real_gpu:
        from tests.fake_gpu import fake_torch

        fake_torch.force_cuda_backend(monkeypatch)
    return module


@pytest.fixture(params=["cupy", "torch"])
def to_device(request):
    if request.param == "cupy":
        return copy_to_cupy
    torch = request.getfixturevalue("torch")
    return lambda array: torch.from_numpy(array).cuda()


@pytest.fixture
def maps(rng):
    return rng.exponential(size=(3, 40, 150)).astype("float32")


def assert_peaks_equal(actual, expected, tolerance=1e-9):
    assert_array_equal(devices.to_host(actual.index), expected.index, strict=True)
    for field in dataclasses.fields(expected):
        values = devices.to_host(getattr(actual, field.name))
        assert_allclose(
            values, getattr(expected, field.name), tolerance, tolerance, err_msg=field.name, strict=True
        )


def assert_device_equals_cpu(
    image, valid=None, to_device=copy_to_cupy, tolerance=1e-9, min_count=5, **settings
):
    expected, device_image = sarcfar.peaks(image, valid=valid, **settings), to_device(image)
    assert expected.count >= min_count
    actual = sarcfar.peaks(device_image, valid=None if valid is None else to_device(valid), **settings)
    assert {type(getattr(actual, field.name)) for field in dataclasses.fields(actual)} == {type(device_image)}
    assert_peaks_equal(actual, expected, tolerance)


@pytest.mark.parametrize("wrap", [False, True, (True, False)])
@pytest.mark.parametrize("max_count", [None, 7, 2000])
def test_fused_cell_averaging_equals_the_cpu(maps, to_device, wrap, max_count):
    assert_device_equals_cpu(maps, to_device=to_device, wrap=wrap, max_count=max_count, **SETTINGS)


@pytest.mark.parametrize(
    "detector",
    [
        {"method": "go"},
        {"method": "so"},
        {"method": "os", "looks": 1.5},
        {"clutter": "lognormal", "pfa": 0.2},
    ],
    ids=str,
)
@pytest.mark.parametrize("channel_axis", [None, 0])
def test_every_method_equals_the_cpu(rng, detector, channel_axis):
    if "clutter" in detector and channel_axis is not None:
        detector = {"clutter": "k"}
    power = rng.exponential(size=(2, 24, 40))
    power[:, ::5, ::7] = np.nan
    valid = rng.random(power.shape) < 0.9
    assert_device_equals_cpu(
        power, valid, wrap=(True, False), channel_axis=channel_axis, **SETTINGS | detector
    )


@pytest.mark.parametrize(
    ("dtype", "scale", "nodata"),
    [
        ("uint8", "amplitude", "auto"),
        ("uint16", "amplitude", 3),
        ("int16", "amplitude", "auto"),
        ("float16", "power", None),
        ("float32", "db", "auto"),
        ("complex64", None, "auto"),
    ],
)
def test_every_pixel_type_equals_the_cpu_with_many_ties(rng, dtype, scale, nodata):
    image = rng.rayleigh(3, (2, 35, 50)).round() - (dtype[0] != "u")
    image = (image + 1j * (image > 4) if dtype == "complex64" else image).astype(dtype)
    settings = SETTINGS | {"scale": scale, "nodata": nodata, "pfa": 0.1, "wrap": True}
    assert_device_equals_cpu(image, rng.random(50) < 0.9, tolerance=1e-6, **settings)


@pytest.mark.parametrize("axes", [(2, 0), (3, 1), 1, -1])
def test_any_axes_equal_the_cpu_in_the_order_of_ties(rng, axes):
    image = rng.rayleigh(3, (9, 12, 10, 11)).round().astype("uint8")
    assert_device_equals_cpu(image, axes=axes, pfa=0.1, looks=1, guard=1, train=3, wrap=True)


def test_a_ring_too_large_to_fuse_equals_the_cpu(rng):
    assert_device_equals_cpu(rng.rayleigh(30, (70, 90)).astype("uint8"), pfa=0.01, looks=1)


def test_a_strided_view_equals_the_cpu(maps):
    expected = sarcfar.peaks(maps[::-1, ::2, 1::3], **SETTINGS)
    assert_peaks_equal(sarcfar.peaks(copy_to_cupy(maps)[::-1, ::2, 1::3], **SETTINGS), expected)


@pytest.mark.parametrize("gain", [1e-300, 1e-29, 1e29, 1e300])
def test_powers_outside_the_float32_range_equal_the_cpu(maps, gain):
    assert_device_equals_cpu(maps[0].astype(float) * gain, **SETTINGS)


@pytest.mark.parametrize("method", ["ca", "os"])
@pytest.mark.parametrize("filled_images", [slice(1), slice(None)], ids=["one fill", "all fills"])
def test_estimated_looks_and_fills_equal_the_cpu(rng, method, filled_images):
    image = (40 * np.sqrt(rng.gamma([[[1]], [[5]]], size=(2, 100, 100)))).round().astype("uint8")
    image[filled_images, :, :40], image[0, 50, 10] = 0, 255
    assert_device_equals_cpu(image, method=method, pfa=2e-3, guard=1, train=2)


@pytest.mark.parametrize("max_count", [None, 20, 2000])
def test_merge_sorted_result_equals_the_cpu(maps, monkeypatch, max_count):
    monkeypatch.setattr(gpu, "_MAX_COUNTED_ROWS", 0)
    assert_device_equals_cpu(maps.round(), max_count=max_count, **SETTINGS)


def test_the_largest_possible_number_of_peaks_fits_the_list():
    power = np.ones((131, 133), "float32")
    power[::2, ::2] = 2
    assert_device_equals_cpu(power, min_count=66 * 67, factor=1, **SETTINGS)


@pytest.mark.parametrize("shape", [(0, 9, 9), (2, 9, 9), (1, 1, 2)])
@pytest.mark.parametrize("max_count", [None, 3])
def test_no_target_gives_no_rows_or_only_padding(to_device, shape, max_count):
    image = np.ones(shape, "float32")
    assert_device_equals_cpu(image, to_device=to_device, min_count=0, max_count=max_count, **SETTINGS)


@pytest.mark.parametrize("options", [{}, {"method": "os", "pfa": 1e-3}, {"channel_axis": 0}], ids=str)
@pytest.mark.parametrize(("max_count", "synchronization_count"), [(None, 1), (50, 0)])
def test_only_the_count_is_transferred(maps, to_device, real_gpu, options, max_count, synchronization_count):
    image, settings = to_device(maps), SETTINGS | {"wrap": True, "max_count": max_count} | options
    sarcfar.peaks(image, **settings)  # uploads the constant tables
    with transfers.count_transfers() as counts:
        targets = sarcfar.peaks(image, **settings)
    assert int(targets.count) > 5
    if not real_gpu:
        assert counts.synchronization_count == synchronization_count
        assert (counts.bytes_to_host, counts.bytes_to_device) == (8 * synchronization_count, 0)


@pytest.mark.parametrize("method", ["ca", "go"])
def test_cupy_graph_replay_lists_the_new_inputs_peaks(maps, method):
    import cupy

    settings = SETTINGS | {"method": method, "max_count": 300}
    image = copy_to_cupy(maps)
    sarcfar.peaks(image, **settings)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        targets = sarcfar.peaks(image, **settings)
        graph = stream.end_capture()
    for frame in (np.sqrt(maps), maps[:, ::-1].copy()):
        image.set(frame)
        graph.launch()
        assert_peaks_equal(targets, sarcfar.peaks(frame, **settings))


@pytest.mark.parametrize("options", [{}, {"method": "so"}, {"channel_axis": 0}], ids=str)
def test_torch_graph_replay_lists_the_new_inputs_peaks(torch, maps, options):
    settings = SETTINGS | {"wrap": True, "max_count": 300} | options
    image = torch.from_numpy(maps).cuda()
    sarcfar.peaks(image, **settings)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        targets = sarcfar.peaks(image, **settings)
    frame = maps[:, ::-1].copy()
    image.copy_(torch.from_numpy(frame))
    graph.replay()
    assert_peaks_equal(targets, sarcfar.peaks(frame, **settings))
