"""Pixel formats: the definitions against precomputed values, and the kernels against the definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sarcfar
from sarcfar._base.arrays import to_valid_mask
from sarcfar._base.pixels import (
    PixelFormat,
    convert_db_to_power,
    convert_power_to_db,
    find_undeclared_fills,
    to_power,
)
from tests.core import reference

NAN = np.nan
EDGE_VALUES = [3, 0, -2, 20, 1e31, np.inf, -np.inf, NAN]


@pytest.mark.parametrize(
    ("pixels", "scale", "nodata", "power"),
    [
        (np.float32(EDGE_VALUES), "amplitude", "auto", [9, NAN, NAN, 400, 1e62, NAN, NAN, NAN]),
        (np.float32(EDGE_VALUES), "Power", 20, [3, 0, 0, NAN, 1e31, NAN, NAN, NAN]),
        (np.int16([0, -10, 20]), "dB", "auto", [1, 0.1, 100]),
        (np.uint8([0, 255]), None, "auto", [0, 255**2]),
        (np.uint16([0, 65535]), None, "auto", [NAN, 65535**2]),
        (np.complex64([3 + 4j, -5, 5, 0]), None, 5, [25, 25, NAN, 0]),
        (np.ma.array(np.uint8([2, 3]), mask=[True, False]), None, None, [NAN, 9]),
    ],
)
def test_to_power_applies_the_scale_and_nodata(pixels, scale, nodata, power):
    assert_allclose(to_power(pixels, PixelFormat.from_dtype(pixels.dtype, scale, nodata)), power, rtol=1e-6)


def test_db_conversions_accept_numbers_and_arrays():
    assert convert_db_to_power(20) == 100
    assert convert_power_to_db(100.0) == 20
    assert convert_power_to_db(0.0) == -np.inf
    assert_array_equal(convert_power_to_db(np.array([0, 1, 1000])), [-np.inf, 0, 30])


@pytest.mark.parametrize("scale", ["amplitude", "intensity", "db"])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_the_kernels_read_pixels_as_defined(lib, rng, dtype, scale):
    image = rng.uniform(0, 30, (30, 150)).astype(dtype)
    if dtype == "float32":
        image[rng.integers(30, size=80), rng.integers(150, size=80)] = EDGE_VALUES * 10
        image[image == np.float32(1e31)] = 200 if scale == "db" else 1e31
    power = to_power(image, PixelFormat.from_dtype(image.dtype, scale, "auto"))
    mask = lib.cfar(image, scale=scale, pfa=0.05, guard=2, train=3, looks=1)
    reference.assert_decisions(mask, power, reference.compute_ca_threshold(power, 0.05, 2, 3))


def test_every_form_of_valid_becomes_booleans():
    torch, da = map(pytest.importorskip, ("torch", "dask.array"))
    masked = np.ma.array([2.0, 0, NAN, 1], mask=[0, 0, 0, 1])
    filled = masked.filled(0)
    for form in (
        masked,
        filled,
        filled.tolist(),
        torch.tensor(filled),
        da.from_array(masked, 2, asarray=False),
    ):
        assert_array_equal(np.asarray(to_valid_mask(form)), [True, False, False, False], strict=True)


@pytest.mark.parametrize("attribute", ["_FillValue", "nodata"])
def test_a_data_arrays_declared_no_data_is_no_data(rng, attribute):
    xarray = pytest.importorskip("xarray")
    image = rng.uniform(-25, -15, (40, 50)).astype("float32")
    image[:, :5] = 0.1
    labelled = xarray.DataArray(image, attrs={attribute: np.float64(0.1)})
    settings = {"scale": "db", "looks": 4, "pfa": 0.1, "guard": 2, "train": 3}
    assert_array_equal(sarcfar.cfar(labelled, **settings), sarcfar.cfar(image, nodata=0.1, **settings))


@pytest.mark.parametrize(("fill", "is_fill"), [(-9999, True), (3e38, True), (-30, False), (65535, False)])
def test_only_implausible_frequent_extremes_are_undeclared_fills(rng, fill, is_fill):
    values = rng.normal(size=1000)
    values[:50] = fill
    assert find_undeclared_fills(values) == ((fill,) if is_fill else ())
