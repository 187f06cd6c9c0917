"""Cell averaging and MCFAR against their definitions, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.core import reference

SMALL = {"pfa": 0.05, "guard": 2, "train": 3, "looks": 1}
SHAPES = [(1, 1), (1, 70), (70, 1), (2, 3), (33, 64), (40, 129), (67, 256), (131, 421)]


def simulate_sea(rng, shape, dtype="float32", level=30):
    """Return Rayleigh amplitude with 1% bright pixels."""
    amplitude = rng.rayleigh(level, shape) * np.where(rng.random(shape) < 0.01, 4, 1)
    return (amplitude.clip(0, np.iinfo(dtype).max) if np.dtype(dtype).kind in "iu" else amplitude).astype(
        dtype
    )


def check_against_reference(
    lib, image, *, scale=None, valid=None, nodata="auto", check_thresholds=True, **window
):
    power = reference.to_power(image, scale, valid, nodata)
    expected = reference.compute_ca_threshold(power, **window)
    settings = {"scale": scale, "valid": valid, "nodata": nodata, "looks": 1, **window}
    mask = lib.cfar(image, **settings)
    reference.assert_decisions(mask, power, expected)
    if check_thresholds:
        tolerance = {"atol": 4e-5} if scale == "db" else {"rtol": 5e-6}
        assert_allclose(lib.threshold(image, **settings), reference.from_power(expected, scale), **tolerance)
    return mask


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("masked", [False, True])
def test_every_shape_matches_the_reference(lib, rng, dtype, masked):
    for shape in SHAPES:
        valid = rng.random(shape) < 0.6 if masked else None
        check_against_reference(
            lib,
            simulate_sea(rng, shape, dtype),
            scale="amplitude",
            valid=valid,
            check_thresholds=shape[1] > 300,
            **SMALL,
        )


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
def test_the_default_window_matches_the_reference(lib, rng, dtype):
    image = simulate_sea(rng, (150, 330), dtype)
    image[100:, 300:] = 0
    assert check_against_reference(lib, image, scale="amplitude", pfa=0.01).any()


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    ("guard", "train"),
    [(0, 1), ((0, 5), (0, 9)), ((4, 0), (3, 0)), ((1, 17), (6, 30)), ((70, 2), (9, 1)), (1000, 24), (3, 400)],
)
def test_any_ring_matches_the_reference(lib, rng, dtype, guard, train):
    shape = (20, 45) if train == 400 else (90, 140)
    valid = rng.random(shape) < 0.9
    check_against_reference(
        lib,
        simulate_sea(rng, shape, dtype),
        scale="amplitude",
        valid=valid,
        check_thresholds=False,
        pfa=0.05,
        guard=guard,
        train=train,
    )


@pytest.mark.parametrize("looks", [0.7, 4.4, 50])
def test_any_number_of_looks_matches_the_reference(lib, rng, looks):
    check_against_reference(
        lib, rng.gamma(looks, size=(40, 150)).astype("float32"), scale="intensity", **SMALL | {"looks": looks}
    )


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "int16", "int32", "uint32", "int64", "uint64", "float16", "complex64", "complex128"],
)
def test_every_dtype_matches_the_reference(lib, rng, dtype):
    amplitude = simulate_sea(rng, (30, 150), level=12).clip(0, 127)
    if np.dtype(dtype).kind == "c":
        amplitude = amplitude * np.exp(2j * np.pi * rng.random(amplitude.shape))
    elif np.dtype(dtype).kind in "if":
        amplitude[::7, ::5] *= -1
    amplitude[5:9] = 0
    image = amplitude > 30 if dtype == "bool" else amplitude.astype(dtype)
    assert check_against_reference(
        lib, image, scale="amplitude", check_thresholds=dtype in ("int16", "complex64"), **SMALL
    ).any()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("scale", ["intensity", "db"])
def test_intensity_and_db_match_the_reference(lib, rng, dtype, scale):
    power = rng.exponential(20, (30, 150))
    values = 10 * np.log10(power) if scale == "db" else power - 3  # denoising leaves negative intensities
    image = (values.clip(0, 255) if dtype == "uint8" else values).astype(dtype)
    assert check_against_reference(lib, image, scale=scale, check_thresholds=dtype != "int16", **SMALL).any()


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [
        ("uint8", 0),
        ("uint8", 255),
        ("uint16", None),
        ("uint16", 65535),
        ("float32", 9999.9),
        ("complex64", 5),
    ],
)
def test_nodata_cells_are_excluded(lib, rng, dtype, nodata):
    image = simulate_sea(rng, (30, 150), dtype)
    image[:, :40] = nodata or 0
    image[20, 100] = -5 if dtype == "complex64" else 5
    check_against_reference(lib, image, scale="amplitude", nodata=nodata, **SMALL)


@pytest.mark.parametrize("nodata", [-1, 256, 0.5, np.nan])
def test_nodata_that_the_type_cannot_hold_matches_nothing(lib, rng, nodata):
    image = rng.integers(0, 256, (30, 150), dtype="uint8")
    assert_array_equal(lib.cfar(image, nodata=nodata, **SMALL), lib.cfar(image, **SMALL))


def test_non_finite_cells_are_excluded_from_the_rings(lib, rng):
    image = simulate_sea(rng, (50, 150))
    image[10, 10], image[20, 50], image[30, 90], image[40] = np.nan, np.inf, -np.inf, -1
    check_against_reference(lib, image, scale="amplitude", **SMALL)
    assert np.isfinite(lib.threshold(image, scale="amplitude", **SMALL)).all()


def test_an_empty_ring_gives_no_detection_and_no_threshold(lib):
    image = np.zeros((30, 150), "float32")
    image[15, 15] = 1e6
    assert not check_against_reference(lib, image, scale="amplitude", **SMALL).any()
    assert np.isnan(lib.threshold(image, scale="amplitude", **SMALL)[15, 15])


def test_an_isolated_pixel_among_zeros_is_detected(lib):
    image = np.zeros((30, 150), "uint8")
    image[15, 15] = 1
    assert_array_equal(lib.cfar(image, **SMALL), image)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_targets_100_db_over_the_clutter_leave_no_rounding_error(lib, rng, dtype):
    image = rng.exponential(size=(200, 330)).astype(dtype)
    image[rng.integers(0, 60, 40), rng.integers(0, 90, 40)] = 1e10
    check_against_reference(lib, image, scale="intensity", pfa=0.04)


@pytest.mark.parametrize("scale", ["amplitude", "intensity"])
def test_an_extreme_value_affects_only_the_rings_that_contain_it(lib, rng, scale):
    image = simulate_sea(rng, (60, 150))
    image[20:23, 30:34] = 1e30
    check_against_reference(lib, image, scale=scale, **SMALL)


@pytest.mark.parametrize(
    ("dtype", "gain"), [("float32", 2.0**-90), ("float32", 2.0**90), ("float64", 2.0**-400)]
)
def test_an_extreme_gain_matches_the_reference(lib, rng, dtype, gain):
    assert check_against_reference(
        lib, simulate_sea(rng, (30, 150), dtype) * gain, scale="amplitude", **SMALL
    ).any()


@pytest.mark.parametrize(
    ("dtype", "window"), [("uint8", (0, 128)), ("uint8", (0, 129)), ("uint16", (20, 10))]
)
def test_maximum_integers_do_not_overflow(lib, dtype, window):
    max_value = np.iinfo(dtype).max
    thresholds = lib.threshold(
        np.full((262, 262), max_value, dtype), guard=window[0], train=window[1], factor=4
    )
    assert_array_equal(thresholds, 2 * max_value)


def test_a_tie_is_no_detection(lib):
    assert not lib.cfar(np.full((30, 150), 49, "uint8"), guard=2, train=3, factor=1).any()


def test_the_images_of_a_batch_are_independent(lib, rng):
    batch = simulate_sea(rng, (2, 3, 21, 50), "uint16")
    valid = rng.random((3, 1, 50)) < 0.8
    for function in (lib.cfar, lib.mcfar):
        per_image = [[function(batch[i, j], valid=valid[j], **SMALL) for j in range(3)] for i in range(2)]
        assert_array_equal(function(batch, valid=valid, **SMALL), per_image)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 8, 8)])
def test_an_empty_input_gives_an_empty_result(lib, shape):
    for function in (lib.cfar, lib.threshold, lib.mcfar, lib.opening, lib.integral_image):
        assert function(np.zeros(shape, "uint8")).shape == shape


@pytest.mark.parametrize("radii", [(1, 1), (0, 1), (1, 0), (0, 0), (2, 1), (1, 5)])
@pytest.mark.parametrize("masked", [False, True])
def test_mcfar_is_cfar_opened_closed_and_cleared(lib, rng, radii, masked):
    for shape in SHAPES[2:]:
        image, valid = simulate_sea(rng, shape, "uint8"), rng.random(shape) < 0.97 if masked else None
        settings = {"pfa": 0.7, "looks": 1, "guard": 2, "train": 3, "valid": valid}
        opened = reference.opening(lib.cfar(image, **settings), reference.build_disc(radii[0]))
        expected = reference.closing(opened, reference.build_disc(radii[1])) & (valid if masked else True)
        assert_array_equal(
            lib.mcfar(image, open_radius=radii[0], close_radius=radii[1], **settings), expected
        )


def test_mcfar_defaults_keep_ships_and_drop_speckle(lib, rng):
    image = simulate_sea(rng, (150, 330), "uint8", level=20)
    image[70:80, 100:130] = 250
    mask = lib.mcfar(image)
    assert mask[71:79, 101:129].all()
    assert mask.sum() < 330
