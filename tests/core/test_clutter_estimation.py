"""``looks="auto"``: the clutter estimates, and the false-alarm rate that they give."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import special

import sarcfar
from sarcfar import simulate
from sarcfar._core.estimation.estimator import estimate_looks_per_image, estimate_patch_looks
from tests.core.distributions import simulate_tapered_noise

PFA = 1e-5


def measure_rate_ratio(power, looks, **settings):
    """Return the rate over `PFA`, from the gamma tail beyond each threshold, for power of mean 1."""
    thresholds = sarcfar.threshold(power, scale="intensity", pfa=PFA, **settings).ravel()[::7]
    return special.gammaincc(looks, looks * thresholds.astype(float)).mean() / PFA


@pytest.mark.parametrize("looks", [1, 3, 10])
@pytest.mark.parametrize("noise_type", ["independent", "resampled", "hanning", "hamming"])
def test_default_settings_give_the_design_rate(rng, noise_type, looks):
    for shape, axes, train in [((8, 256, 256), (1, 2), 4), ((100, 1024), (1,), 8)]:
        if noise_type in ("independent", "resampled"):
            power = simulate.clutter(shape, looks=looks, correlated=noise_type == "resampled")
        else:
            power = simulate_tapered_noise(rng, shape, axes, looks, getattr(np, noise_type))
        for window in ({}, {"guard": 2, "train": train}):
            assert 1 / 1.5 < measure_rate_ratio(power, looks, axes=axes, **window) < 1.5


@pytest.mark.parametrize("noise_type", ["resampled", "hanning"])
@pytest.mark.parametrize("train", [2, 4])
def test_one_look_profiles_with_a_short_ring_have_the_design_rate(rng, noise_type, train):
    shape = 3000, 1024
    if noise_type == "resampled":
        power = simulate.clutter(shape, correlated=True)
    else:
        power = simulate_tapered_noise(rng, shape, (1,), 1, np.hanning)
    thresholds = sarcfar.threshold(power, scale="intensity", pfa=PFA, axes=1, guard=2, train=train)
    assert 1 / 1.5 < np.exp(-thresholds).mean() / PFA < 1.5


@pytest.mark.parametrize("method", ["ca", "go", "so", "os"])
def test_the_counted_rate_holds_after_a_tapered_fft(rng, method):
    power = simulate_tapered_noise(rng, (12, 256, 256), (1, 2), 1, np.hanning)
    mask = sarcfar.cfar(power, scale="power", pfa=5e-4, guard=2, train=2, method=method)
    assert 1 / 1.5 < mask.mean() / 5e-4 < 1.5


def test_targets_and_land_do_not_bias_the_thresholds(rng):
    power = np.stack(
        [simulate.sea((600, 800), 50, looks=4.4, correlated=True, seed=seed).image for seed in range(5)]
    )
    power[..., 500:] *= rng.lognormal(2, 1.2, (600, 300))
    auto, fixed = (sarcfar.threshold(power, scale="power", looks=looks) for looks in ("auto", 4.4))
    assert np.mean(auto / fixed) == pytest.approx(1, abs=0.035)


def make_mixed_batch(rng, count=7):
    looks = np.resize([1, 8, 1, 3], count)[:, None, None]
    batch = np.sqrt(rng.gamma(looks, 900 / looks, (count, 40, 150))).astype("uint8")
    batch[-1, :, :50] = 0
    return batch


SMALL = {"pfa": 0.05, "guard": 2, "train": 3}


def test_a_batch_equals_a_loop_over_it(lib, rng):
    batch, valid = make_mixed_batch(rng), rng.random((40, 150)) < 0.9
    mask = lib.cfar(batch, valid=valid, **SMALL)
    assert_array_equal(mask, [lib.cfar(image, valid=valid, **SMALL) for image in batch])
    assert mask[:-1, valid].mean(axis=1) == pytest.approx(0.05, rel=0.25)


def test_a_batch_with_a_dominant_group_or_large_images_equals_a_loop_over_it(rng):
    for batch in (make_mixed_batch(rng)[[0, 0, 0, 1, 0]], np.tile(make_mixed_batch(rng, 3), (20, 5))):
        assert_array_equal(sarcfar.cfar(batch, **SMALL), [sarcfar.cfar(image, **SMALL) for image in batch])


@pytest.mark.parametrize("chunks", [(2, 23, 70), (7, 200, 31), (1, -1, -1)])
def test_dask_is_lazy_and_its_chunks_do_not_matter(rng, chunks):
    da = pytest.importorskip("dask.array")
    batch, valid = np.tile(make_mixed_batch(rng, 3), (3, 1)), rng.random((120, 150)) < 0.9
    lazy = da.from_array(batch, chunks)
    sarcfar.cfar(lazy.map_blocks(lambda block: 1 / 0, meta=batch))
    assert_array_equal(sarcfar.cfar(lazy, valid=valid, **SMALL), sarcfar.cfar(batch, valid=valid, **SMALL))


def test_complex_small_and_flat_data_have_one_look(rng):
    four_looks = np.sqrt(rng.gamma(4, size=(100, 100))) * np.exp(1j * rng.random((100, 100)))
    for image in (four_looks, abs(four_looks[:1, :60]), np.ones((100, 100))):
        auto, one = (sarcfar.threshold(image, scale="amplitude", looks=looks) for looks in ("auto", 1))
        np.testing.assert_allclose(auto, one, rtol=0.002)


def test_a_scene_that_is_nearly_all_invalid_is_sampled_more_densely(rng):
    power = np.full((1500, 1500), np.nan, "float32")
    power[700:800, 50:200] = rng.gamma(4.4, size=(100, 150))
    auto, fixed = (sarcfar.threshold(power, scale="power", looks=looks)[750, 120] for looks in ("auto", 4.4))
    assert auto == pytest.approx(fixed, rel=0.08)


@pytest.mark.parametrize("border", ["left", "narrow", "wide", "slanting"])
@pytest.mark.parametrize("method", ["ca", "so"])
def test_the_rate_holds_beside_a_zero_filled_border(border, method):
    pixels = simulate.to_uint8(simulate.clutter((3000, 300)))
    rows, cols = np.indices(pixels.shape)
    inside = cols - {"left": 100, "narrow": 8, "wide": 250, "slanting": rows // 15}[border]
    pixels[inside < 0] = 0
    assert (
        0.7 < sarcfar.cfar(pixels, pfa=1e-2, method=method)[(inside >= 0) & (inside < 10)].mean() / 1e-2 < 1.3
    )


@pytest.mark.parametrize("land", [False, True])
def test_ships_on_a_black_sea_are_flagged(lib, rng, land):
    pixels, ships = np.zeros((140, 300), "uint8"), np.zeros((140, 300), bool)
    ships[60:64, 40:58] = ships[20:30, 120:126] = True
    pixels[ships] = rng.integers(100, 256, ships.sum())
    pixels[:, 200:] = land * rng.rayleigh(50, (140, 100)).clip(1, 255)
    assert lib.cfar(pixels)[ships].all()
    assert_array_equal(lib.cfar(pixels), pixels > lib.threshold(pixels))
    assert lib.mcfar(pixels, looks="auto")[61:63, 41:57].all()


def test_nodata_none_keeps_the_zeros_in_the_rings(rng):
    pixels = make_mixed_batch(rng)[-1]
    kept, excluded = (sarcfar.threshold(pixels, nodata=nodata)[20, 50] for nodata in (None, "auto"))
    assert (kept / excluded) ** 2 == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(("scale", "offset"), [("amplitude", 0), ("amplitude", -20), ("intensity", -20)])
def test_decibels_under_another_scale_raise(scale, offset):
    decibels = 10 * np.log10(simulate.clutter((100, 100), looks=4.4)) + offset
    for function in (sarcfar.cfar, sarcfar.estimate_looks):
        with pytest.raises(ValueError, match=r"negative.*scale='db'"):
            function(decibels, scale=scale)


def test_negative_fills_and_denoised_intensity_are_not_taken_for_decibels():
    power = simulate.clutter((100, 100))
    power[80, 80] = 1000
    assert sarcfar.cfar(power - 1, scale="intensity")[80, 80]
    power[:60] = -9999
    assert sarcfar.cfar(power, scale="amplitude")[80, 80]


@pytest.mark.parametrize("shape", [(2, 2), (16, 16), (41, 41), (1, 32), (32,), (9,), (5, 60)])
@pytest.mark.parametrize("wrap", [False, True])
def test_the_default_window_gives_every_cell_of_a_small_image_a_ring(shape, wrap):
    if wrap and shape == (2, 2):
        with pytest.raises(ValueError, match="too short for a ring"):
            sarcfar.threshold(np.ones(shape), scale="power", wrap=True)
    else:
        assert np.isfinite(sarcfar.threshold(np.ones(shape), scale="power", wrap=wrap)).all()


def test_patches_and_stacks_give_the_true_looks_unless_invalid(rng):
    power = rng.gamma(4.4, size=(20, 64, 64)).astype("float32")
    power[0] = np.nan
    per_image = estimate_looks_per_image(power)
    assert np.isnan(per_image[0])
    assert per_image[1:] == pytest.approx(4.4, rel=0.12)
    assert estimate_patch_looks([power[0], power[1], power[2, :40]]) == pytest.approx(4.4, rel=0.1)
    assert estimate_patch_looks([power[0]]) is None


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_the_rate_holds_on_a_real_uniform_patch(real_data):
    rasterio = pytest.importorskip("rasterio")
    with rasterio.open(real_data / "formats/uniform_grd_patch.tiff") as file:
        amplitude = file.read(1)
    assert 0.6 < sarcfar.cfar(amplitude, scale="amplitude", pfa=1e-2).mean() / 1e-2 < 1.5
