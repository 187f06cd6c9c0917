"""`peaks` against SciPy's maximum filter and slow references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import sarcfar
from sarcfar._core.peak_search import host, host_kernel
from tests.core import reference

WINDOW = {"scale": "power", "guard": (1, 2), "train": (3, 2)}


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("axes", [(1, 2), (2, 0), (1,)])
def test_peaks_are_the_flagged_local_maxima_strongest_first(rng, axes, wrap):
    power = rng.exponential(size=(20, 30, 40))
    valid = rng.random(power.shape) < 0.9
    settings = {
        "scale": "power",
        "pfa": 0.1,
        "guard": 1,
        "train": 3,
        "axes": axes,
        "wrap": wrap,
        "valid": valid,
    }
    local_maximum = ndimage.maximum_filter(power * valid, 3, mode="wrap" if wrap else "constant", axes=axes)
    expected = np.argwhere(sarcfar.cfar(power, **settings) & (power == local_maximum))
    expected = expected[np.argsort(-power[*expected.T])]
    targets = sarcfar.peaks(power, **settings)
    assert_array_equal(targets.index, expected, strict=True)
    assert_array_equal(targets.power, power[*expected.T])
    assert_allclose(targets.noise, sarcfar.threshold(power, factor=1, **settings)[*expected.T])
    assert_allclose(targets.snr_db, 10 * np.log10(targets.power / targets.noise))


@pytest.mark.parametrize("method", ["ca", "go", "so"])
@pytest.mark.parametrize("rows", [1, 150], ids=["few peaks", "levels from the threshold kernel"])
def test_noise_is_the_methods_level(rng, method, rows):
    def compute_level(left, right):
        means = [half.mean() for half in (left, right) if half.size]
        return {"ca": np.concatenate([left, right]).mean(), "go": max(means), "so": min(means)}[method]

    decibels = 10 * np.log10(rng.exponential(size=(20, 30)))
    targets = sarcfar.peaks(
        np.tile(decibels, (rows, 1, 1)), method=method, pfa=0.3, **WINDOW | {"scale": "db"}
    )
    expected = reference.apply_per_pixel(
        10 ** (decibels / 10), WINDOW["guard"], WINDOW["train"], compute_level
    )
    assert_allclose(targets.noise, expected[*targets.index.T[1:]], rtol=1e-9)


@pytest.mark.parametrize("looks", [1, 5])
def test_ordered_noise_is_the_mean_power_even_beside_another_target(rng, looks):
    power = rng.gamma(looks, 3 / looks, (50, 400))
    power[:, 200], power[:, 210] = 1e3, 1e5
    targets = sarcfar.peaks(power, scale="power", axes=1, method="os", looks=looks, guard=2, train=30)
    assert targets.index[:, 1].tolist() == [210] * 50 + [200] * 50
    assert targets.noise.mean() == pytest.approx(3, rel=0.08)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", "db"), ("f4", "amplitude"), ("f4", "power"), ("c8", None)]
)
def test_numba_kernel_equals_the_general_host_path(rng, monkeypatch, dtype, scale):
    image = (rng.rayleigh(3, (3, 20, 30)).round() - 1).astype(dtype)
    image[:, ::7, ::4] = np.nan
    settings = WINDOW | {"scale": scale, "pfa": 0.1, "looks": 1, "wrap": (True, False)}
    settings["valid"] = rng.random(image.shape) < 0.9
    monkeypatch.setattr(host, "_MAX_READS_PER_PIXEL", 100)
    by_kernel = sarcfar.peaks(image, **settings)
    monkeypatch.setattr(host_kernel, "PIXEL_TYPES", ())
    assert len(by_kernel.index) > 20
    general = sarcfar.peaks(image, **settings)
    for column, expected in zip(by_kernel, general, strict=True):
        assert_allclose(column, expected, rtol=1e-6)
    assert_allclose(by_kernel.position, general.position, atol=1e-6)


def test_many_wrapped_maps_give_the_peaks_of_each(rng):
    maps = rng.gamma([[[1]], [[4]]] * 20, size=(40, 128, 256)).astype("float32")
    targets = sarcfar.peaks(maps, pfa=1e-3, wrap=True, **WINDOW)
    for number in (0, 39):
        alone, is_in_map = (
            sarcfar.peaks(maps[number], pfa=1e-3, wrap=True, **WINDOW),
            targets.index[:, 0] == number,
        )
        assert_array_equal(targets.index[is_in_map, 1:], alone.index)
        assert_allclose(targets.noise[is_in_map], alone.noise)


def test_equal_neighbours_give_one_peak_even_across_a_wrapped_edge():
    profile = np.ones(50)
    profile[[0, 49, 20, 21]] = 1000
    assert sarcfar.peaks(profile, scale="power", guard=2, train=4, wrap=True).index.tolist() == [[0], [20]]


def test_channels_give_the_total_power_and_the_mean_ratio():
    power = np.ones((30, 30, 2)) * [1, 100]
    power[10, 12], power[10, 13] = (
        [500, 100],
        [1, 2000],
    )  # The second has more power, but a lower ratio to its noise.
    targets = sarcfar.peaks(power, scale="power", channel_axis=-1, guard=2, train=3)
    assert (targets.index.tolist(), targets.power.tolist()) == ([[10, 12]], [600])
    assert_allclose(targets.snr_db, 10 * np.log10((500 + 1) / 2))


def test_zero_fill_is_excluded_from_the_noise(rng):
    image = rng.rayleigh(10, (200, 200)).round().astype("uint8")
    image[:, :100], image[50, 100], image[150, 20] = 0, 255, 254
    assert_allclose(sarcfar.peaks(image).noise, [200, 0], rtol=0.1)


@pytest.mark.parametrize("shape", [(0, 9, 9), (2, 9, 9), (1, 1, 2)])
@pytest.mark.parametrize("settings", [{}, {"method": "os"}])
def test_no_target_gives_empty_columns(shape, settings):
    targets = sarcfar.peaks(np.ones(shape, "uint8"), **settings)
    assert [column.shape for column in targets] == [(0, 3), (0,), (0,), (0,)]
    assert (len(targets), targets.count, targets.position.shape) == (0, 0, (0, 3))


def test_a_real_map_gives_pyaprils_hits(real_data):
    directory = real_data / "range_doppler"
    echo, baseline = np.load(directory / "rd_map.npy"), np.load(directory / "reference_ca_cfar.npz")
    settings = {"guard": 1, "train": (1, 9), "factor": 10**1.4}
    assert_array_equal(sarcfar.cfar(echo, **settings), baseline["hits"])
    targets = sarcfar.peaks(echo, **settings)
    assert len(targets.index) > 5
    assert_allclose(targets.power / targets.noise, baseline["snr"][*targets.index.T], rtol=1e-4)


def simulate_hann_maps(rng, positions, shape, snr_db):
    """One Hann-tapered map for each (row, col) of `positions`. `snr_db` is that of a target on a cell."""
    rows, cols = np.ogrid[: shape[0], : shape[1]]
    cycles = positions[:, :1, None] * rows / shape[0] + positions[:, 1:, None] * cols / shape[1]
    taper = np.hanning(shape[0] + 1)[:-1, None] * np.hanning(shape[1] + 1)[:-1]
    noise = rng.normal(size=(*cycles.shape, 2)).view(complex)[..., 0] / np.sqrt(2)
    noise_amplitude = taper.sum() / np.sqrt((taper**2).sum()) * 10 ** (-snr_db / 20)
    return np.fft.fft2((np.exp(2j * np.pi * cycles) + noise_amplitude * noise) * taper)


@pytest.mark.parametrize(("snr_db", "quantile", "max_error"), [(30, 0.9, 0.05), (80, 1, 0.02)])
def test_position_of_a_hann_tapered_target_is_accurate_across_wrapped_edges(rng, snr_db, quantile, max_error):
    shape = np.array([32, 64])
    expected = rng.random((400, 2)) * shape
    expected[:2] = [31.7, 0.2], [0.3, 63.8]
    maps = simulate_hann_maps(rng, expected, shape, snr_db)
    targets = sarcfar.peaks(maps, factor=100, guard=3, train=4, wrap=True)
    assert sorted(targets.index[:, 0]) == list(range(400))
    assert_array_equal(targets.position[:, 0], targets.index[:, 0])
    assert ((targets.position[:, 1:] >= 0) & (targets.position[:, 1:] < shape)).all()
    errors = (targets.position[:, 1:] - expected[targets.index[:, 0]] + shape / 2) % shape - shape / 2
    assert np.quantile(abs(errors), quantile) < max_error


def test_position_is_the_index_beside_an_edge_or_missing_cell():
    profile = np.ones(90)
    profile[:2], profile[30:33], profile[60:63] = (900, 500), (np.nan, 800, 500), (100, 700, 700)
    targets = sarcfar.peaks(profile, scale="power", looks=1, guard=2, train=4)
    assert targets.position.tolist() == [[0], [31], [61.5]]


@pytest.mark.parametrize("channel_axis", [None, 0])
def test_dask_positions_equal_numpys(rng, channel_axis):
    dask_array = pytest.importorskip("dask.array")
    power = rng.exponential(size=(2, 40, 60))
    settings = WINDOW | {"pfa": 0.05, "looks": 1, "wrap": (True, False), "channel_axis": channel_axis}
    actual = sarcfar.peaks(dask_array.from_array(power, (1, 20, 20)), max_count=500, **settings)
    assert_allclose(actual.position, sarcfar.peaks(power, max_count=500, **settings).position)


@pytest.mark.parametrize("max_count", [1, 3, 5])
def test_max_count_truncates_or_pads_the_rows(max_count):
    profile = np.ones(100)
    profile[[20, 50, 80]] = 200, 400, 300
    targets = sarcfar.peaks(profile, scale="power", looks=1, guard=1, train=8, max_count=max_count)
    assert (len(targets), targets.count) == (max_count, min(max_count, 3))
    assert targets.index[:, 0].tolist() == [50, 80, 20, -1, -1][:max_count]
    assert_array_equal(targets.power, [400, 300, 200, np.nan, np.nan][:max_count])
    assert_array_equal(targets.position[:, 0], [50, 80, 20, np.nan, np.nan][:max_count])


@pytest.mark.parametrize(("max_count", "error"), [(0, ValueError), (-1, ValueError), (2.5, TypeError)])
def test_invalid_max_count_is_rejected(max_count, error):
    with pytest.raises(error, match=f"max_count must be .*{max_count}"):
        sarcfar.peaks(np.ones(9, "uint8"), max_count=max_count)


def test_to_dataframe_has_one_row_per_peak_and_no_padding():
    pytest.importorskip("pandas")
    power = np.ones((30, 40))
    power[10, 20] = 1000
    targets = sarcfar.peaks(power, looks=1, max_count=4, **WINDOW)
    assert targets.to_dataframe().to_dict("records") == [
        {
            "index_0": 10,
            "index_1": 20,
            "position_0": 10,
            "position_1": 20,
            "power": 1000,
            "noise": 1,
            "snr_db": 30,
        }
    ]
    assert list(targets.to_dataframe(["doppler", "range"]))[:2] == ["index_doppler", "index_range"]
    with pytest.raises(ValueError, match="axis_names must be 2 distinct names"):
        targets.to_dataframe(["range"])
