import numpy as np
import pytest

import sarcfar
from sarcfar import simulate


@pytest.mark.parametrize("looks", [0.7, 1, 4.4, 30])
@pytest.mark.parametrize("correlated", [False, True])
def test_ships_land_and_wind_do_not_bias_the_estimate(rng, looks, correlated):
    power = simulate.sea((700, 900), 60, looks=looks, correlated=correlated).image
    power *= np.geomspace(1, 30, 900, dtype="float32")
    power[:, 400:] *= rng.lognormal(2, 1.2, (700, 500))
    assert sarcfar.estimate_looks(power, scale="intensity") == pytest.approx(looks, rel=0.06)


def test_small_chips_with_a_central_ship_give_the_true_looks():
    ship = simulate.Ship(16, 16, 20, 4, 40, contrast_db=30)
    chips = [simulate.sea((33, 33), [ship], looks=4.4, seed=seed).image for seed in range(30)]
    estimates = [sarcfar.estimate_looks(chip, scale="intensity") for chip in chips]
    assert np.median(estimates) == pytest.approx(4.4, rel=0.15)
    assert min(estimates) > 2.5


def test_every_scale_and_array_type_gives_the_same_estimate(rng):
    power = rng.gamma(4.4, 1e4, (3, 300, 200))
    expected = sarcfar.estimate_looks(power, scale="intensity")
    assert sarcfar.estimate_looks(10 * np.log10(power), scale="db") == pytest.approx(expected, rel=1e-3)
    assert sarcfar.estimate_looks(np.sqrt(power) * 1j) == pytest.approx(expected, rel=1e-3)
    assert sarcfar.estimate_looks(np.sqrt(power).round().astype("uint16")) == pytest.approx(
        expected, rel=3e-3
    )
    converters = [
        pytest.importorskip("torch").tensor,
        pytest.importorskip("dask.array").from_array,
        pytest.importorskip("xarray").DataArray,
    ]
    for convert in converters:
        assert sarcfar.estimate_looks(convert(power), scale="intensity") == expected


def test_invalid_cells_are_excluded(rng):
    power = rng.gamma(4.4, size=(400, 600))
    power[:, :300] = rng.gamma(40, size=(400, 300))
    power[::7], power[1::9] = 0, np.nan
    valid = np.arange(600) >= 300
    estimate = sarcfar.estimate_looks(power, scale="intensity", valid=valid)
    assert estimate == pytest.approx(4.4, rel=0.06)
    assert (
        sarcfar.estimate_looks(np.ma.array(power, mask=np.tile(~valid, (400, 1))), scale="intensity")
        == estimate
    )


def test_a_small_patch_in_a_large_empty_scene_is_sampled(rng):
    image = np.zeros((5000, 5000), "uint16")
    image[1000:1200, 3000:3200] = np.sqrt(rng.gamma(4.4, 1e4, (200, 200)))
    assert sarcfar.estimate_looks(image) == pytest.approx(4.4, rel=0.1)


@pytest.mark.parametrize(
    "image",
    [
        np.zeros((50, 50), "uint16"),
        np.ones((50, 50), "uint8"),
        np.ones((2, 2), "uint8"),
        np.ones((0, 9), "uint8"),
    ],
)
def test_an_image_without_speckle_raises(image):
    with pytest.raises(ValueError, match="enough valid, varying pixels"):
        sarcfar.estimate_looks(image)


def test_every_array_library_excludes_the_same_cells(rng):
    torch, da, xarray = map(pytest.importorskip, ("torch", "dask.array", "xarray"))
    image = (np.sqrt(rng.gamma(4, size=(200, 200))) * 12_000).astype("uint16")
    valid = np.tile(np.arange(200) < 60, (200, 1))
    image[~valid] = rng.rayleigh(300, (~valid).sum())
    expected = sarcfar.estimate_looks(image, valid=valid)
    assert 3.5 < expected < 4.5
    for array, valid_mask in [
        (torch.from_numpy(image), valid),
        (da.from_array(np.ma.array(image, mask=~valid), 50, asarray=False), None),
        (xarray.DataArray(image, dims=("y", "x")), xarray.DataArray(valid.T, dims=("x", "y"))),
    ]:
        assert sarcfar.estimate_looks(array, valid=valid_mask) == expected
