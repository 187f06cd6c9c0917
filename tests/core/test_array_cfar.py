"""The trimmed mean, log averaging and windows over three axes, against per-cell definitions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import sarcfar
from sarcfar._base import devices
from tests.fake_gpu import transfers
from tests.test_docs import ROOT, find_code_blocks

METHODS = [("tm", 0.75), ("tm", (0.25, 0.8)), ("log", 0.75)]
CUBE_WINDOW = {"axes": (0, 1, 2), "guard": (1, 0, 1), "train": (2, 1, 0), "wrap": (False, True, True)}
WINDOWS = [
    ((2, 40), {"axes": (1,), "guard": (1,), "train": (6,), "wrap": (False,)}),
    ((9, 11), {"axes": (0, 1), "guard": (1, 0), "train": (1, 3), "wrap": (True, False)}),
    ((8, 2, 5, 4), CUBE_WINDOW | {"axes": (0, 3, 2)}),
]


def compute_reference_levels(power, method, rank, axes, guard, train, wrap):
    """Return each ring's level and number of valid cells. NaN in `power` is invalid."""
    outer = np.add(guard, train)
    offsets = np.argwhere(np.ones(2 * outer + 1)) - outer
    offsets = offsets[(abs(offsets) > guard).any(axis=1)]
    low, high = rank if isinstance(rank, tuple) else (0, rank)
    levels, counts = np.full(power.shape, np.nan), np.zeros(power.shape, int)
    for index in np.ndindex(power.shape):
        cells, sizes = np.tile(index, (len(offsets), 1)), np.take(power.shape, axes)
        cells[:, axes] = np.where(wrap, (cells[:, axes] + offsets) % sizes, cells[:, axes] + offsets)
        ring = power[*cells[((cells >= 0) & (cells < power.shape)).all(axis=1)].T]
        ring = np.sort(ring[ring == ring])
        counts[index], stop = len(ring), math.ceil(round(high * len(ring), 9))
        kept = {"tm": ring[int(low * len(ring)) : stop], "os": ring[stop - 1 : stop]}.get(method, ring)
        if len(ring):
            levels[index] = np.exp(np.log(ring).mean()) if method == "log" else kept.mean()
    return levels, counts


@pytest.mark.parametrize(
    ("method", "rank", "shape", "window"),
    [(*method, *window) for method in METHODS for window in WINDOWS]
    + [(method, 0.75, *WINDOWS[2]) for method in ("ca", "os")],
)
def test_thresholds_and_masks_match_the_definition(lib, rng, method, rank, shape, window):
    power = (rng.exponential(size=shape) * rng.choice([1, 30], shape, p=[0.9, 0.1])).astype("f4")
    settings = {"scale": "power", "looks": 1, "pfa": 0.05, "method": method, "rank": rank, **window}
    for valid in (None, rng.random(shape) > 0.2):
        masked = power.astype(float) if valid is None else np.where(valid, power, np.nan)
        levels, counts = compute_reference_levels(masked, method, rank, **window)
        expected = levels * sarcfar.multiplier(0.05, counts, method=method, rank=rank)
        assert_allclose(lib.threshold(power, valid=valid, **settings), expected, rtol=1e-5)
        assert_array_equal(lib.cfar(power, valid=valid, **settings), masked > expected)


@pytest.mark.parametrize(("method", "rank"), METHODS)
def test_a_target_beside_a_stronger_one_is_listed_with_the_mean_noise(lib, rng, method, rank):
    power = rng.exponential(3, size=(40, 40))
    power[20, 20], power[20, 26] = 3e5, 150
    settings = {"scale": "power", "looks": 1, "guard": 1, "train": 10}
    assert len(sarcfar.peaks(power, **settings)) == 1
    targets = sarcfar.peaks(lib.to_device(power), method=method, rank=rank, **settings)
    assert devices.to_host(targets.index).tolist() == [[20, 20], [20, 26]]
    assert_allclose(devices.to_host(targets.noise), 3, rtol=0.15)


@pytest.mark.parametrize("method", ["tm", "log"])
def test_other_inputs_match_float_power(rng, method):
    amplitude = (rng.rayleigh(30, (30, 30)) + 1).astype("u1")
    amplitude[10:14, 10:14] = 255
    settings = {"looks": 1, "pfa": 0.04, "guard": 4, "train": 2, "method": method}
    expected = sarcfar.cfar(amplitude**2.0, scale="power", **settings)
    assert_array_equal(sarcfar.cfar(amplitude, **settings), expected)
    assert_array_equal(sarcfar.cfar(amplitude * np.float32(1e30), scale="amplitude", **settings), expected)
    assert_array_equal(sarcfar.cfar(20 * np.log10(amplitude * 1.0), scale="db", **settings), expected)
    assert_array_equal(sarcfar.mcfar(amplitude, **settings), sarcfar.closing(sarcfar.opening(expected)))
    assert not sarcfar.cfar(amplitude[:2, :2], **settings).any()


def simulate_cube(rng, shape, targets=()):
    """Return the Hann-tapered spectrum of unit noise and of (position, amplitude) `targets`."""
    samples, grids = rng.normal(size=(*shape, 2)).view(complex)[..., 0], np.ix_(*map(np.arange, shape))
    for position, amplitude in targets:
        samples += amplitude * np.exp(2j * np.pi * sum(map(np.multiply, grids, np.divide(position, shape))))
    return np.fft.fftn(samples * math.prod(np.hanning(grid.size + 1)[grid] for grid in grids))


def test_one_target_in_a_cube_is_one_peak(lib, rng):
    positions = [(20.3, 31.7, 5.4), (44.0, 10.2, 15.8)]
    cube = simulate_cube(rng, (64, 32, 16), zip(positions, (1.5, 1), strict=True))
    settings = {"axes": (0, 1, 2), "guard": 2, "train": (4, 4, 2), "wrap": (False, True, True), "pfa": 1e-8}
    targets = sarcfar.peaks(lib.to_device(cube), **settings)
    assert_allclose(devices.to_host(targets.position), positions, atol=0.05)
    assert_allclose(devices.to_host(targets.noise), np.median(abs(cube) ** 2) / math.log(2), rtol=0.25)
    assert len(sarcfar.peaks(cube, axes=(0, 1), guard=2, train=4, wrap=(False, True))) >= 6


def test_cube_peaks_are_the_flagged_local_maxima(rng):
    power = rng.exponential(size=(12, 9, 7, 2))
    settings = {"scale": "power", "looks": 1, "pfa": 0.1, **CUBE_WINDOW}
    maxima = ndimage.maximum_filter(power, (3, 3, 3, 1), mode=("constant", "wrap", "wrap", "wrap"))
    expected = np.argwhere(sarcfar.cfar(power, **settings) & (power == maxima))
    targets = sarcfar.peaks(power, **settings)
    assert sorted(targets.index.tolist()) == expected.tolist()
    assert_allclose(targets.noise, sarcfar.threshold(power, factor=1, **settings)[*targets.index.T])
    assert len(sarcfar.peaks(np.ones((5, 5, 5)), **settings)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("window", [CUBE_WINDOW, CUBE_WINDOW | {"method": "tm"}, {"method": "log"}])
def test_cuda_tensors_equal_the_cpu_and_stay_on_the_device(rng, real_gpu, monkeypatch, window):
    torch, power = pytest.importorskip("torch"), rng.exponential(size=(12, 10, 8))
    if not real_gpu:
        from tests.fake_gpu import fake_torch

        fake_torch.force_cuda_backend(monkeypatch)
    settings = {"scale": "power", "looks": 1, "pfa": 0.1, "guard": 1, "train": 2} | window
    tensor = torch.from_numpy(power).cuda()
    with transfers.count_transfers() as counts:
        mask = sarcfar.cfar(tensor, **settings)
    assert counts.bytes_to_host == 0
    assert_array_equal(devices.to_host(mask), sarcfar.cfar(power, **settings))
    targets = sarcfar.peaks(tensor, **settings)
    assert_allclose(devices.to_host(targets.position), sarcfar.peaks(power, **settings).position)


@pytest.mark.parametrize("method", ["tm", "log"])
def test_a_large_image_with_uneven_clutter_matches_its_crops(rng, method):
    power = (rng.exponential(size=(400, 300)) * np.geomspace(1e-3, 1e3, 300)).astype("f4")
    settings = {"scale": "power", "looks": 1, "pfa": 0.01, "guard": 1, "train": 2, "method": method}
    expected = power[180:260] > sarcfar.threshold(power[177:263], **settings)[3:-3]
    assert_array_equal(sarcfar.cfar(power, **settings)[180:260], expected)


def test_the_guide_finds_the_moving_objects_of_real_frames(real_data):
    blocks = [code for _, code in find_code_blocks(ROOT / "docs" / "range-doppler.md", "python")]
    namespace = {"np": np, "sarcfar": sarcfar}
    exec(next(code for code in blocks if "def find_objects" in code).partition("\nwall =")[0], namespace)
    for name, count, strongest in [
        ("doppler_example", 4, [[73, 15], [54, 15]]),
        ("simple_frame_1", 5, [[56, 41]]),
    ]:
        objects = namespace["find_objects"](np.load(real_data / "range_doppler" / f"{name}.npy"))
        assert len(objects) == count
        assert objects[objects.snr_db > 30][["index_doppler", "index_range"]].to_numpy().tolist() == strongest


def test_an_undeclared_db_fill_is_excluded_from_a_cube(rng):
    decibels = 10 * np.log10(rng.exponential(size=(40, 32, 16)))
    decibels[:10], decibels[11, 5, 5] = -9999, 30
    targets = sarcfar.peaks(decibels, scale="db", axes=(0, 1, 2), guard=1, train=4)
    assert targets.index.tolist() == [[11, 5, 5]]
    assert targets.noise[0] == pytest.approx(1, rel=0.1)


def test_dask_chunks_do_not_change_the_result(rng):
    dask_array, power = pytest.importorskip("dask.array"), rng.exponential(size=(12, 10, 8))
    for window in (CUBE_WINDOW, {"method": "tm", "guard": 1, "train": 1}):
        settings, chunked = (
            {"scale": "power", "looks": 1, "pfa": 0.1, **window},
            dask_array.from_array(power, 5),
        )
        assert_array_equal(sarcfar.cfar(chunked, **settings), sarcfar.cfar(power, **settings))
        assert_array_equal(sarcfar.peaks(chunked, **settings).index, sarcfar.peaks(power, **settings).index)


@pytest.mark.parametrize("method", ["ca", "tm", "log"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 1)])
def test_the_default_rate_holds_under_a_taper(rng, method, axes):
    cube = simulate_cube(rng, (128, 64, 32))
    mask = sarcfar.cfar(cube, axes=axes, guard=2, train=2, wrap=True, pfa=1e-3, method=method)
    assert mask.mean() == pytest.approx(1e-3, rel=0.35)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "go"}, "three axes need method"),
        ({"guard": None}, "no default with three axes"),
        ({"guard": (1, 1)}, "guard must be one value"),
        ({"train": 0}, "ring of 0 cells"),
        ({"train": 4}, "overlap itself"),
        ({"channel_axis": 3}, "channel_axis needs one or two axes"),
        ({"rank": (0.2, 0.8)}, "method='tm'"),
        ({"rank": (0.8, 0.2), "method": "tm"}, "low < high"),
    ],
)
def test_invalid_arguments_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        sarcfar.cfar(np.ones((8, 8, 8, 2)), scale="power", **CUBE_WINDOW | settings)
