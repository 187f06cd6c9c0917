"""`ClutterMap` against a plain recursion, and its false-alarm rate."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import sarcfar
from sarcfar._base import devices
from sarcfar._core.clutter.levels import compute_recursive_multipliers
from tests.fake_gpu import transfers


def compute_reference_masks(frames, pfa, forgetting_factor):
    """Apply the one-look definition to each column of power in `frames`, skipping NaN."""
    masks, levels = np.zeros(frames.shape, bool), np.full(frames.shape[1], np.nan)
    weights, multipliers = [np.ones(1)], []
    for count in range(1, len(frames) + 1):
        multipliers.append(optimize.brentq(lambda a: np.prod(1 + a * weights[-1]) - 1 / pfa, 0, 2 / pfa))
        weight = max(forgetting_factor, 1 / (count + 1))
        weights.append(np.append(weights[-1] * (1 - weight), weight))
    for cell, column in enumerate(frames.T):
        for count, index in enumerate(np.flatnonzero(column == column)):
            masks[index, cell] = count and column[index] > multipliers[count - 1] * levels[cell]
            levels[cell] = weights[count] @ column[column == column][: count + 1]
    return masks, levels


@pytest.mark.parametrize(
    ("scale", "dtype"), [("power", "f4"), ("amplitude", "f8"), ("db", "f4"), (None, "c8")]
)
@pytest.mark.parametrize("has_mask", [False, True])
def test_masks_and_levels_match_the_recursion(lib, rng, scale, dtype, has_mask):
    power = rng.exponential(10 ** rng.uniform(-3, 3, 60), (30, 60))
    power[12:][rng.random((18, 60)) < 0.05] = power[12:14, 0] = np.nan
    valid = rng.random(power.shape) > (0.1 if has_mask else -1)
    values = {"power": power, "amplitude": power**0.5, "db": 10 * np.log10(power), None: power**0.5 * 1j}[
        scale
    ]
    clutter_map, masks = sarcfar.ClutterMap(pfa=0.05, forgetting_factor=0.3, scale=scale), []
    for frame, frame_valid in zip(
        values.astype(dtype).reshape(-1, 6, 10), valid.reshape(-1, 6, 10), strict=True
    ):
        frame = lib.to_device(frame.T)
        mask = clutter_map.detect_frame(frame, valid=lib.to_device(frame_valid.T) if has_mask else None)
        assert type(mask) is type(frame)
        masks.append(devices.to_host(mask).T.ravel())
    expected_masks, expected_levels = compute_reference_masks(np.where(valid, power, np.nan), 0.05, 0.3)
    assert_array_equal(masks, expected_masks)
    assert_allclose(devices.to_host(clutter_map.clutter_power).T.ravel(), expected_levels, rtol=1e-5)


@pytest.mark.parametrize(("looks", "forgetting_factor"), [(1, 0.1), (4, 0.15), (0.5, 0.6), (2, 1)])
def test_the_rate_holds_from_the_second_frame(rng, looks, forgetting_factor):
    clutter_map = sarcfar.ClutterMap(
        pfa=0.01, forgetting_factor=forgetting_factor, looks=looks, scale="power"
    )
    levels = 10 ** rng.uniform(0, 6, 100_000)
    rates = [clutter_map.detect_frame(rng.gamma(looks, levels)).mean() for _ in range(16)]
    assert rates[0] == 0
    assert_allclose(rates[1:], 0.01, rtol=0.12)
    assert np.mean(rates[1:]) == pytest.approx(0.01, rel=0.03)


@pytest.mark.parametrize("looks", [0.3, 4.4, 300])
@pytest.mark.parametrize("pfa", [1e-2, 1e-9])
def test_multipliers_of_equal_weights_are_f_quantiles(looks, pfa):
    table = compute_recursive_multipliers(0.05, pfa, looks)
    assert_allclose(stats.f.sf(table[1:21], 2 * looks, 2 * looks * np.arange(1, 21)), pfa, rtol=0.02)


def test_array_types_are_preserved(rng):
    torch, xarray = pytest.importorskip("torch"), pytest.importorskip("xarray")
    frames = rng.exponential(size=(5, 8, 9))
    results = []
    for convert in (np.asarray, torch.from_numpy, lambda frame: xarray.DataArray(frame, dims=("y", "x"))):
        clutter_map = sarcfar.ClutterMap(pfa=0.2, scale="power")
        for frame in map(convert, frames):
            clutter_map = pickle.loads(pickle.dumps(clutter_map))
            mask = clutter_map.detect_frame(frame)
        assert type(mask) is type(frame)
        assert torch.is_tensor(clutter_map.clutter_power) == torch.is_tensor(frame)
        results.append(np.asarray(mask))
    assert results[0].any()
    assert_array_equal(results[1:], [results[0]] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_later_frames_transfer_nothing(rng, library, real_gpu, monkeypatch):
    module, frames = pytest.importorskip(library), rng.exponential(size=(6, 50)).astype("f4")
    if library == "torch" and not real_gpu:
        from tests.fake_gpu import fake_torch

        fake_torch.force_cuda_backend(monkeypatch)
    device_frames = module.asarray(frames) if library == "cupy" else module.from_numpy(frames).cuda()
    clutter_map = sarcfar.ClutterMap(pfa=0.1, scale="power")
    masks = [clutter_map.detect_frame(device_frames[0])]
    with transfers.count_transfers() as counts:
        masks += [clutter_map.detect_frame(device_frames[index]) for index in range(1, 6)]
    assert counts == transfers.TransferCounts()
    assert_array_equal(list(map(devices.to_host, masks)), compute_reference_masks(frames, 0.1, 0.1)[0])


def test_invalid_arguments_raise():
    for name, value in {"forgetting_factor": 0, "pfa": 1, "looks": "auto", "scale": "linear"}.items():
        with pytest.raises(ValueError, match=f"{name} must"):
            sarcfar.ClutterMap(**{name: value})
    with pytest.raises(ValueError, match="scale is required"):
        sarcfar.ClutterMap().detect_frame(np.ones(4))
    clutter_map = sarcfar.ClutterMap(scale="power")
    clutter_map.detect_frame(np.ones(4))
    with pytest.raises(ValueError, match="reset_history"):
        clutter_map.detect_frame(np.ones(5))
    clutter_map.reset_history()
    assert not clutter_map.detect_frame(np.ones(5)).any()
