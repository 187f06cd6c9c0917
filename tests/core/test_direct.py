"""The CPU's kernel for range profiles and small maps, against the definition."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sarcfar
from sarcfar._core.cpu import direct
from tests.core import reference


@pytest.fixture
def unprocessed(monkeypatch):
    """The image indices that each call of the direct kernel left unprocessed."""
    calls, write_masks = [], direct.write_masks

    def record_call(*arguments):
        calls.append(write_masks(*arguments))
        return calls[-1]

    monkeypatch.setattr(direct, "write_masks", record_call)
    return calls


def assert_matches_reference(images, scale, wrap, guard, train, pfa=0.1):
    settings = {"scale": scale, "wrap": wrap, "guard": guard, "train": train, "pfa": pfa, "looks": 1}
    padding = np.add(guard, train) * wrap
    for image, mask in zip(images, sarcfar.cfar(images, **settings), strict=True):
        power = reference.to_power(image, scale)
        threshold = reference.compute_ca_threshold(
            np.pad(power, np.c_[padding, padding], "wrap"), pfa, guard, train
        )
        reference.assert_decisions(
            mask, power, threshold[padding[0] :, padding[1] :][: len(image), : image.shape[1]]
        )


@pytest.mark.parametrize("seed", range(60))
def test_random_rings_scales_and_wraps_match_the_reference(unprocessed, seed):
    rng = np.random.default_rng(seed)
    is_profile, scale = seed % 2, ["intensity", "amplitude", "db"][seed % 3]
    wrap = (
        (False, seed % 4 == 1) if is_profile else [(True, True), (True, False), (False, True)][seed // 6 % 3]
    )
    guard = 0 if is_profile else rng.integers(3), rng.integers(20)
    train = (0, rng.integers(1, 45)) if is_profile else (rng.integers(1, 3), rng.integers(20))
    min_shape = 2 * np.add(guard, train) * wrap + 1
    shape = (
        3,
        1 if is_profile else min_shape[0] + rng.integers(1, 20),
        max(min_shape[1], 32) + rng.integers(130),
    )
    power = rng.standard_exponential(shape) * np.where(rng.random(shape) < 0.01, 1e12, 1)
    images = {"intensity": power, "amplitude": np.sqrt(power), "db": 10 * np.log10(power)}[scale]
    assert_matches_reference(images.astype("float32"), scale, wrap, guard, train)
    assert [len(indices) for indices in unprocessed] == [0]


@pytest.mark.parametrize("unsupported_value", [np.nan, np.inf, 0, -1, 1e-35, 1e35])
@pytest.mark.parametrize(("height", "wraps"), [(1, False), (1, True), (12, True)])
def test_unsupported_values_fall_back_to_the_other_kernels(
    unprocessed, rng, unsupported_value, height, wraps
):
    images = rng.rayleigh(size=(5, height, 70)).astype("float32")
    images[1, -1, -1] = images[3, 0, 20] = unsupported_value
    assert_matches_reference(images, "amplitude", (False, wraps), (0, 1), (height // 6, 3))
    assert_array_equal(unprocessed[0], [1, 3])


@pytest.mark.parametrize("wrap", [False, True])
def test_near_ties_are_decided_in_float64(wrap):
    profile = np.full(100, 0.3, "float32")
    profile[[0, 50, 98]] = np.nextafter(profile[0], np.float32(1))
    mask = sarcfar.cfar(profile, scale="power", factor=1, guard=1, train=16, wrap=wrap)
    assert_array_equal(np.flatnonzero(mask), [0, 50, 98])


@pytest.mark.parametrize(("shape", "axes"), [((600, 512), (1,)), ((37, 64, 128), (1, 2))])
def test_batch_of_mixed_looks_matches_a_loop_and_the_thresholds(rng, threads, shape, axes):
    threads(2)
    looks = np.resize([1, 8, 1, 3, 1], (shape[0],) + (1,) * len(axes))
    power = rng.gamma(looks, size=shape).astype("float32")
    power[5, ..., 7], power[20, ..., :9] = np.nan, 0
    settings = {"scale": "power", "pfa": 0.02, "guard": 1, "train": 4, "wrap": len(axes) == 2}
    mask = sarcfar.cfar(power, axes=axes, **settings)
    assert_array_equal(mask, [sarcfar.cfar(image, **settings) for image in power])
    reference.assert_decisions(mask, power, sarcfar.threshold(power, axes=axes, **settings))
    transposed = sarcfar.cfar(np.moveaxis(power, 0, -1).copy(), axes=tuple(range(len(axes))), **settings)
    assert_array_equal(np.moveaxis(transposed, -1, 0), mask)
