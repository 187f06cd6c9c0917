"""The CPU's fused cell-averaging kernel, at the limits of its integer sums and quantization."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sarcfar
from tests.core import reference


def assert_matches_reference(image, scale="amplitude", valid=None, nodata="auto", **window):
    mask = sarcfar.cfar(image, scale=scale, valid=valid, nodata=nodata, looks=1, **window)
    power = reference.to_power(image, scale, valid, nodata)
    threshold = reference.compute_ca_threshold(power, **window)
    reference.assert_decisions(mask, power, threshold)
    return mask


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("seed", range(12))
def test_random_rings_widths_and_masks_match_the_reference(dtype, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 40), rng.integers(1, 300)
    image = rng.rayleigh({"uint8": 40, "uint16": 300, "float32": 10.0 ** rng.integers(-9, 9)}[dtype], shape)
    image *= np.where(rng.random(shape) < 0.003, 100, 1)
    if dtype != "float32":
        image = image.clip(0, np.iinfo(dtype).max)
    valid = [None, rng.random(shape) < 0.5, np.arange(shape[1]) > 4 * np.arange(shape[0])[:, None]][seed % 3]
    window = {"guard": (rng.integers(4), rng.integers(90)), "train": (rng.integers(3), rng.integers(1, 6))}
    assert_matches_reference(
        image.astype(dtype), valid=valid, nodata=[None, 0, 7][seed // 4], pfa=0.2, **window
    )


@pytest.mark.parametrize(("dtype", "full_scale", "radius"), [("uint8", 255, 90), ("uint16", 65535, 44)])
def test_largest_supported_rings_do_not_overflow(dtype, full_scale, radius):
    image = np.full((190, 190), full_scale, dtype)
    image[95, 95] = full_scale - 1
    window = {"guard": 0, "train": radius, "looks": 1}
    assert not sarcfar.cfar(image, factor=1.001, **window).any()
    # A ring that holds the one darker pixel has a mean just under the full scale.
    expected = np.zeros(image.shape, bool)
    expected[95 - radius : 96 + radius, 95 - radius : 96 + radius], expected[95, 95] = True, False
    assert_array_equal(sarcfar.cfar(image, factor=1, **window), expected)


@pytest.mark.parametrize("decibels", [-200, -120, -60, 60, 120, 200])
@pytest.mark.parametrize("region", [np.s_[30:], np.s_[:30], np.s_[:, 100:], np.s_[40, 50]], ids=str)
def test_floats_of_extreme_contrast_match_the_reference(rng, decibels, region):
    power = rng.standard_exponential((70, 200))
    power[region] *= 10.0 ** (decibels / 10)
    assert assert_matches_reference(power.astype("float32"), "intensity", pfa=0.1, guard=1, train=2).any()


@pytest.mark.parametrize("level", [1e-30, 1e-18, 1e18, 1e30])
def test_powers_outside_float32_range_match_the_reference(rng, level):
    image = rng.rayleigh(1, (30, 90))
    image[:, 45:] *= level
    assert assert_matches_reference(image.astype("float32"), pfa=0.1, guard=1, train=2)[:, 50:].any()


def test_constant_float_image_is_decided_within_tolerance():
    image = np.full((40, 300), 0.3, "float32")
    assert not sarcfar.cfar(image, scale="intensity", factor=1 + 1e-5, looks=1).any()
    assert sarcfar.cfar(image, scale="intensity", factor=1 - 1e-5, looks=1).all()
