"""`axes`, `wrap` and `channel_axis` against their definitions, on every backend and array type."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sarcfar
from sarcfar._base import devices
from tests.core import reference
from tests.core.distributions import simulate_tapered_noise

BASE_SETTINGS = {"scale": "power", "pfa": 0.05, "looks": 1, "guard": 2, "train": 3}


def compute_reference_thresholds(power, axes, wrap, factor=None):
    """Compute reference thresholds image by image, with each wrapped axis tiled three times."""
    last = range(-len(axes), 0)
    moved = np.moveaxis(power.astype(float), axes, last)
    images = moved.reshape(-1, *(1, *moved.shape[-len(axes) :])[-2:])
    wrap, guard, train = ((0, *np.broadcast_to(value, len(axes)))[-2:] for value in (wrap, 2, 3))
    thresholds = []
    for image in images:
        tiled = np.tile(image, [1 + 2 * wraps for wraps in wrap])
        total, count = reference.sum_rings(tiled, guard, train)
        tiled_thresholds = (
            reference.compute_ca_threshold(tiled, 0.05, guard, train)
            if factor is None
            else factor * total / count
        )
        top, left = np.multiply(wrap, image.shape)
        thresholds.append(tiled_thresholds[top : top + image.shape[0], left : left + image.shape[1]])
    return np.moveaxis(np.reshape(thresholds, moved.shape), last, axes)


CASES = [
    ((150,), (0,), False),
    ((150,), (0,), True),
    ((40, 3), (0,), True),
    ((3, 2, 140), (2,), False),
    ((14, 140), (0, 1), (True, False)),
    ((140, 2, 14), (2, 0), True),
    ((12, 140, 3), (0, 1), (False, True)),
]


@pytest.mark.parametrize(("shape", "axes", "wrap"), CASES)
def test_any_axes_and_wrap_match_the_reference(lib, rng, shape, axes, wrap):
    power, valid = rng.exponential(size=shape).astype("float32"), rng.random(shape) < 0.9
    level = np.where(valid, power, np.nan)
    expected, settings = (
        compute_reference_thresholds(level, axes, wrap),
        {"axes": axes, "wrap": wrap, "valid": valid, **BASE_SETTINGS},
    )
    reference.assert_decisions(lib.cfar(power, **settings), level, expected)
    assert_allclose(lib.threshold(power, **settings), expected, rtol=5e-6)


def test_a_window_for_each_axis_follows_the_order_of_axes(rng):
    power = rng.exponential(size=(30, 40))
    transposed = sarcfar.threshold(power, axes=(1, 0), **BASE_SETTINGS | {"guard": (4, 1)})
    assert_allclose(transposed, sarcfar.threshold(power, **BASE_SETTINGS | {"guard": (1, 4)}))


def test_a_batch_of_wrapped_maps_equals_circular_padding_also_with_out(rng):
    maps = rng.integers(1, 999, (60, 128, 100), "uint16")
    settings = BASE_SETTINGS | {"scale": None, "wrap": True, "pfa": 0.3}
    expected = sarcfar.cfar(np.pad(maps, ((0, 0), (5, 5), (5, 5)), "wrap"), **settings)[:, 5:-5, 5:-5]
    assert_array_equal(sarcfar.cfar(maps, **settings), expected)
    out = np.empty((128, 100, 60), bool)
    assert sarcfar.cfar(maps.transpose(1, 2, 0), axes=(0, 1), out=out, **settings) is out
    assert_array_equal(out, expected.transpose(1, 2, 0))


@pytest.mark.parametrize("scale", ["amplitude", "db"])
def test_each_channel_is_divided_by_its_level_and_summed(lib, rng, scale):
    power = rng.exponential(size=(14, 3, 140)) * np.array([1, 100, 0.01])[:, None]
    power[5, 1, 50:60] = np.nan
    image, valid = reference.from_power(power, scale).astype("float32"), rng.random((14, 140)) < 0.9
    power = reference.to_power(image, scale, valid[:, None])
    score = (
        np.nansum(power / compute_reference_thresholds(power, (0, 2), (True, False), factor=1), axis=1) / 3
    )
    settings = BASE_SETTINGS | {
        "scale": scale,
        "channel_axis": 1,
        "wrap": (True, False),
        "factor": 1.5,
        "valid": valid,
    }
    reference.assert_decisions(lib.cfar(image, **settings), score, np.full(score.shape, 1.5))
    thresholds = reference.to_power(lib.threshold(image, **settings), scale)
    assert_allclose((np.nansum(power, axis=1) / thresholds)[valid], score[valid] / 1.5, rtol=2e-5)


@pytest.mark.parametrize(
    ("noise_type", "looks"),
    [("independent", 1), ("independent", "auto"), ("tapered", "auto"), ("copies", "auto")],
)
@pytest.mark.parametrize("window", [{}, {"guard": 2, "train": 2}])
def test_summed_channels_have_the_design_false_alarm_rate(rng, noise_type, looks, window):
    shape = (4, 8, 256, 256)
    power = (
        simulate_tapered_noise(rng, shape, (2, 3), 1, np.hanning)
        if noise_type == "tapered"
        else rng.standard_exponential(shape, "f4")
    )
    power = power[[0, 1, 0, 1]] if noise_type == "copies" else power
    power[1] *= np.geomspace(1, 3, 256) * 100
    mask = sarcfar.cfar(power, scale="power", pfa=1e-3, looks=looks, channel_axis=0, **window)
    assert 1 / 1.4 < mask.mean() / 1e-3 < 1.4


ALL_SETTINGS = {
    "scale": "amplitude",
    "pfa": 0.05,
    "guard": 2,
    "train": 3,
    "wrap": (True, False),
    "channel_axis": 2,
}


def simulate_cube(rng):
    return np.sqrt(rng.gamma([[[[1]]], [[[6]]]], 1e4, (2, 40, 3, 140))).astype("uint16")


def check_array_type(rng, convert):
    image, valid = simulate_cube(rng), rng.random((40, 140)) < 0.9
    for array, settings in [(image, ALL_SETTINGS), (image[:, :, 0], ALL_SETTINGS | {"channel_axis": None})]:
        for function in (sarcfar.cfar, sarcfar.threshold):
            result = function(convert(array), valid=convert(valid), **settings)
            assert type(result) is type(convert(array))
            assert_allclose(devices.to_host(result), function(array, valid=valid, **settings), rtol=1e-5)
        actual, expected = (
            sarcfar.peaks(source, valid=valid, **settings) for source in (convert(array), array)
        )
        assert len(expected.index) > 50
        for column, expected_column in zip(actual, expected, strict=True):
            assert_allclose(devices.to_host(column), expected_column, rtol=1e-5)


@pytest.mark.parametrize("library_name", ["torch", "dask", "xarray"])
def test_every_array_type_matches_numpy(rng, library_name):
    library = pytest.importorskip("dask.array" if library_name == "dask" else library_name)
    if library_name == "dask":
        check_array_type(rng, lambda array: library.from_array(array, (*[1, 25, 2][-array.ndim + 1 :], 50)))
    elif library_name == "xarray":
        names = {2: "yx", 3: "tyx", 4: "tycx"}
        check_array_type(rng, lambda array: library.DataArray(array, dims=list(names[array.ndim])))
    else:
        check_array_type(rng, library.from_numpy)


@pytest.mark.gpu
@pytest.mark.parametrize("library_name", ["cupy", "torch"])
def test_every_gpu_array_type_matches_numpy(rng, library_name):
    library = pytest.importorskip(library_name)
    check_array_type(
        rng, library.asarray if library_name == "cupy" else lambda array: library.from_numpy(array).cuda()
    )


def test_data_array_axes_can_be_given_by_name(rng):
    xarray = pytest.importorskip("xarray")
    image = simulate_cube(rng)
    coords = {"antenna": list("abc"), "range": np.arange(140)}
    labelled = xarray.DataArray(image, coords, ("frame", "doppler", "antenna", "range"))
    mask = sarcfar.cfar(labelled, **ALL_SETTINGS | {"axes": ("doppler", "range"), "channel_axis": "antenna"})
    assert (mask.dims, list(mask.coords)) == (("frame", "doppler", "range"), ["range"])
    assert_array_equal(mask, sarcfar.cfar(image, **ALL_SETTINGS))
    with pytest.raises(ValueError, match="no dimension 'speed'"):
        sarcfar.cfar(labelled, axes="speed")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"axes": 3}, "axes has axis 3"),
        ({"axes": (0, -3)}, "three different"),
        ({"axes": ()}, "one to three"),
        ({"axes": "x"}, "must be integers"),
        ({"axes": 1, "channel_axis": 1}, "also among"),
        ({"axes": 1, "guard": (1, 2)}, "guard must be one value"),
        ({"wrap": (True,)}, "wrap must be one value"),
        ({"wrap": "doppler"}, "wrap must be True or False"),
        ({"wrap": True, "guard": 2, "train": 3}, "overlap itself.*at most 4"),
        ({"channel_axis": 0, "clutter": "weibull"}, "with channel_axis"),
        ({"channel_axis": 0, "valid": np.ones((2, 9), bool)}, "valid of shape"),
    ],
)
def test_invalid_axis_arguments_raise(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sarcfar.cfar(np.ones((2, 9, 9), "uint8"), **settings)
