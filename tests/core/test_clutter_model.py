"""`estimate_clutter`, the tail fit, and the inputs that the clutter estimation corrects or refuses."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

import sarcfar
from sarcfar import ClutterModel

LOOKS = 4.4
TAIL_MODEL = ClutterModel(10.0, (0.25, 0.25), (1.41, 1.93, 2.44))


def simulate_speckle(shape, looks=LOOKS, seed=0):
    return np.random.default_rng(seed).standard_gamma(looks, shape, np.float32) / np.float32(looks)


@pytest.fixture(scope="module")
def bilinear_power():
    return ndimage.rotate(simulate_speckle((1500, 1500)), 12, reshape=False, order=1)[150:-150, 150:-150]


@pytest.mark.parametrize("settings", [{}, {"method": "go"}, {"guard": 2, "train": 4}])
def test_rate_holds_after_bilinear_resampling(bilinear_power, settings):
    for pfa in (1e-3, 1e-4):
        assert 1 / 1.5 < sarcfar.cfar(bilinear_power, scale="power", pfa=pfa, **settings).mean() / pfa < 1.5


def test_tail_is_fitted_with_half_of_the_cells_masked(rng, bilinear_power):
    valid = rng.random(bilinear_power.shape) < 0.5
    assert 0.7 < sarcfar.cfar(bilinear_power, scale="power", pfa=1e-3, valid=valid)[valid].mean() / 1e-3 < 1.4


@pytest.mark.parametrize("pfa", [1e-3, 1e-5])
def test_thresholds_are_gamma_quantiles_after_noise_subtraction(pfa):
    thresholds = sarcfar.threshold(simulate_speckle((800, 800)) - 0.3, scale="power", pfa=pfa)
    assert 0.5 < stats.gamma.sf(thresholds[::5, ::5] + 0.3, LOOKS, scale=1 / LOOKS).mean() / pfa < 2


@pytest.mark.parametrize("method", ["ca", "os"])
def test_rate_holds_for_uint16_power_taken_for_amplitude(method):
    pixels = (1000 * simulate_speckle((700, 700), looks=1)).astype(np.uint16)
    assert 0.5 < sarcfar.cfar(pixels, pfa=2e-4, method=method).mean() / 2e-4 < 2


@pytest.mark.parametrize("contrast_db", [0, 5, 10, 20])
def test_ships_and_land_do_not_raise_the_threshold(rng, contrast_db):
    power = simulate_speckle((1000, 1000))
    for row, col in rng.integers(10, 990, (200, 2)):
        power[row - 1 : row + 2, col - 7 : col + 8] *= 10 ** (contrast_db / 10)
    power[:, 700:] *= rng.lognormal(2, 0.5, (1000, 300))
    auto, fixed = (sarcfar.threshold(power, scale="power", looks=looks) for looks in ("auto", LOOKS))
    assert abs(10 * np.log10(np.mean(auto / fixed))) < 0.3


def test_tail_fit_of_a_batch_equals_a_loop_and_dask(bilinear_power):
    da = pytest.importorskip("dask.array")
    batch = np.stack([simulate_speckle((500, 500)), bilinear_power[:500, :500] ** 2])
    expected = [sarcfar.cfar(image, scale="power", pfa=1e-3) for image in batch]
    assert_array_equal(sarcfar.cfar(batch, scale="power", pfa=1e-3), expected)
    assert_array_equal(sarcfar.cfar(da.from_array(batch, (1, 300, 200)), scale="power", pfa=1e-3), expected)


def test_model_pools_a_batch_of_small_frames(bilinear_power):
    frames = bilinear_power.reshape(12, 100, 12, 100).swapaxes(1, 2)
    model = sarcfar.estimate_clutter(frames, scale="power")
    assert model.tail_quantiles == pytest.approx(np.quantile(frames, [0.9, 0.99, 0.999]), rel=0.015)
    assert pickle.loads(pickle.dumps(model)) == model
    assert 1 / 1.5 < sarcfar.cfar(frames, scale="power", looks=model, pfa=1e-4).mean() / 1e-4 < 1.5


def test_model_of_ideal_speckle_has_only_looks():
    power = simulate_speckle((2, 400, 400))
    power[:, :100] *= np.random.default_rng(1).lognormal(size=(100, 400))
    valid = np.arange(400)[:, None] >= 100
    model = sarcfar.estimate_clutter(power, scale="power", valid=valid)
    assert model == ClutterModel(pytest.approx(LOOKS, rel=0.03))
    assert sarcfar.estimate_clutter(power, scale="power", valid=valid, channel_axis=0).channels == 2


def test_model_of_a_data_array_dask_array_or_masked_array_equals_numpy(bilinear_power):
    xarray, da = pytest.importorskip("xarray"), pytest.importorskip("dask.array")
    power = bilinear_power[:300, :400]
    expected = sarcfar.estimate_clutter(power, scale="power", valid=power > 0.4)
    lazy = xarray.DataArray(da.from_array(np.where(power > 0.4, power, np.nan), 128), dims=("y", "x"))
    assert sarcfar.estimate_clutter(lazy, scale="power", axes=("y", "x")) == expected
    assert sarcfar.estimate_clutter(np.ma.masked_less_equal(power, 0.4), scale="power") == expected


def test_model_gives_its_quantile_as_the_threshold(lib):
    model = TAIL_MODEL._replace(correlation=(0, 0))
    thresholds = lib.threshold(np.ones((70, 70), "float32"), scale="power", looks=model, pfa=1e-3)
    assert thresholds[35, 35] == pytest.approx(2.44, rel=2e-3)


def test_model_with_zero_fill_equals_auto():
    pixels = (50 * np.sqrt(simulate_speckle((200, 200), looks=1))).clip(1, 255).astype(np.uint8)
    pixels[:, :60] = 0
    model = sarcfar.estimate_clutter(pixels)
    assert model.fill_value == 0
    assert_allclose(sarcfar.threshold(pixels, looks=model), sarcfar.threshold(pixels), rtol=0.02)


def test_model_passes_through_the_torch_operator(bilinear_power):
    torch = pytest.importorskip("torch")
    batch = torch.from_numpy(bilinear_power[:128, :64].copy()).reshape(2, 64, 64)

    def compute_mask(image):
        return sarcfar.cfar(image, scale="power", pfa=0.01, looks=TAIL_MODEL)

    assert torch.equal(torch.vmap(compute_mask)(batch), compute_mask(batch))
    assert torch.equal(
        torch.compile(compute_mask, backend="eager", fullgraph=True)(batch), compute_mask(batch)
    )


@pytest.mark.parametrize(
    "fields", [{"correlation": (1, 0)}, {"tail_quantiles": (3, 2, 1)}, {"texture": 0.1}, {"channels": 0}]
)
def test_invalid_model_is_refused(fields):
    with pytest.raises(ValueError, match=f"ClutterModel.{next(iter(fields))}"):
        sarcfar.cfar(np.ones((9, 9)), scale="power", looks=ClutterModel(1, **fields))


@pytest.mark.parametrize("image", [np.empty((0, 9)), np.full((9, 9), np.nan)])
def test_image_without_valid_pixels_is_refused(image):
    with pytest.raises(ValueError, match=r"no (valid )?pixels"):
        sarcfar.estimate_clutter(image, scale="power")


@pytest.mark.parametrize("fill_value", [-99, -9999, np.finfo("float32").min])
def test_undeclared_db_fill_acts_as_nodata(fill_value):
    decibels = 10 * np.log10(simulate_speckle((200, 200))) - 20
    decibels[:, :80], decibels[100, 82] = fill_value, 0
    expected = sarcfar.threshold(decibels, scale="db", nodata=fill_value)
    assert_array_equal(sarcfar.threshold(decibels, scale="db"), expected)
    model = sarcfar.estimate_clutter(decibels, scale="db")
    assert model.fill_value == fill_value
    for looks in ("auto", model):
        assert sarcfar.peaks(decibels, scale="db", looks=looks).noise[0] == pytest.approx(0.01, rel=0.05)


def test_quantized_dbm_noise_has_no_fill():
    decibels = np.rint(10 * np.log10(simulate_speckle((200, 200))) - 110).clip(-115)
    assert sarcfar.estimate_clutter(decibels, scale="db").fill_value is None


@pytest.mark.parametrize("looks", [1, 4])
def test_uint16_log_magnitudes_without_a_scale_are_refused(looks):
    pixels = (128 * np.log2(simulate_speckle((128, 128), looks)) + 3000).astype(np.uint16)
    with pytest.raises(ValueError, match=r"log magnitudes.*scale='db'"):
        sarcfar.cfar(pixels)
    assert not sarcfar.cfar(pixels, scale="amplitude").any()


@pytest.mark.parametrize("side", [13, 15])
def test_small_chips_keep_half_the_design_rate(side):
    assert (
        0.5 < sarcfar.cfar(simulate_speckle((2000, side, side)), scale="power", pfa=1e-2).mean() / 1e-2 < 1.3
    )


def test_mcfar_module_refuses_a_standardized_cpu_batch():
    torch = pytest.importorskip("torch")
    batch, module = torch.from_numpy(simulate_speckle((2, 3, 64, 64))), sarcfar.nn.MCFAR(scale="amplitude")
    with pytest.raises(ValueError, match="mean was subtracted"):
        module(batch - 1)
    assert not module(batch - 1, valid=torch.zeros(64, 64, dtype=torch.bool))[:, 3].any()
