"""Edge cases of the sliding-window kernel: strip and band boundaries, and its fast paths."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sarcfar
from sarcfar._core.cuda import backend, device
from tests.core import reference

pytestmark = pytest.mark.gpu


@pytest.fixture
def run_sliding_window(monkeypatch):
    """Return a function that runs a detector on the GPU and fails unless it uses the sliding window."""
    import cupy

    monkeypatch.setattr(backend.CudaBackend, "_run_tiled_cfar", None)
    monkeypatch.setattr(device.get_device(0), "gpu", device.get_device(0).gpu._replace(fast_doubles=True))

    def run_on_gpu(function, image, view=..., valid=None, **settings):
        if valid is not None:
            valid = cupy.asarray(valid)[view]
        return function(cupy.asarray(image)[view], valid=valid, looks=1, **settings).get()

    return run_on_gpu


def make_coastal_image(rng, shape, dtype):
    """Return speckle with a saturated ship, a diagonal border of zeros and a few isolated zeros."""
    max_value = 255 if dtype == "uint8" else 65535
    image = (rng.rayleigh(max_value / 8, shape) + 1).clip(0, max_value).astype(dtype)
    rows, cols = np.indices(shape[-2:])
    image[..., 20:50, 480:520] = max_value
    image[..., 3 * cols < rows] = 0
    image[..., 97::101, 300::407] = 0
    return image


# One or several strips, full or partial; one or several bands, ending at any row of a patch.
SHAPES = [(1, 512), (3, 9, 496), (203, 516), (2, 131, 992), (330, 1000), (77, 257), (150, 1001)]


@pytest.mark.parametrize(("dtype", "masked"), [("uint8", False), ("uint8", True), ("uint16", False)])
def test_masks_match_cpu_at_any_size(run_sliding_window, rng, dtype, masked):
    for shape in SHAPES:
        image = make_coastal_image(rng, shape, dtype)
        valid = (rng.random(shape) < 0.9) | (np.arange(shape[-2]) > 40)[:, None] if masked else None
        expected = sarcfar.mcfar(image, pfa=0.5, valid=valid)
        assert_array_equal(run_sliding_window(sarcfar.mcfar, image, pfa=0.5, valid=valid), expected)
        assert expected.any()


def test_unaligned_rows_match_cpu(run_sliding_window, rng):
    image, valid = make_coastal_image(rng, (100, 604), "uint8"), rng.random((100, 604)) < 0.9
    for view in (np.s_[::-1, 4:], np.s_[::2, 1:-3]):
        expected = sarcfar.mcfar(image[view], pfa=0.5, valid=valid[view])
        assert_array_equal(run_sliding_window(sarcfar.mcfar, image, view, pfa=0.5, valid=valid), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"guard": 80, "train": 20},
        {"guard": (0, 3), "train": (0, 6), "open_radius": 0},
        {"guard": (5, 0), "train": (2, 1), "close_radius": 2, "nodata": 65535},
    ],
    ids=["window 201", "along rows", "a disc"],
)
def test_non_default_windows_and_morphology_match_cpu(run_sliding_window, rng, settings):
    image = make_coastal_image(rng, (260, 600), "uint16")
    expected = sarcfar.mcfar(image, pfa=0.5, **settings)
    assert_array_equal(run_sliding_window(sarcfar.mcfar, image, pfa=0.5, **settings), expected)
    assert expected.any()


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("factor", [1 - 1e-9, 1, 1 + 1e-9, 1e-40, 1e40])
def test_ties_and_extreme_multipliers_match_cpu(run_sliding_window, dtype, factor):
    image = np.full((140, 256), 7 if dtype == "uint8" else 60001, dtype)
    image[70:, 128:], image[105, 200] = 0, 1
    expected = sarcfar.cfar(image, factor=factor, looks=1)
    assert_array_equal(run_sliding_window(sarcfar.cfar, image, factor=factor), expected)
    assert expected[0, 0] == (factor < 1)


@pytest.mark.parametrize("scale", ["amplitude", "db"])
@pytest.mark.parametrize("target_power", [1e13, 1e70])
def test_bright_target_does_not_change_later_decisions(run_sliding_window, rng, scale, target_power):
    power = rng.exponential(size=(120, 300))
    power[10, 50:60], power[60:, 250:], power[80, 100:110] = target_power, 1e-60, np.nan
    image = reference.from_power(power, scale).astype("float32")
    power, window = reference.to_power(image, scale), {"guard": 2, "train": 6}
    detections = run_sliding_window(sarcfar.cfar, image, scale=scale, pfa=0.1, **window)
    reference.assert_decisions(detections, power, reference.compute_ca_threshold(power, 0.1, **window))
    assert detections[70:, 270:].sum() == 0 < detections[20:, :200].sum()
