"""Morphology against SciPy, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

import sarcfar
from tests.core import reference

FUNCTIONS = ["erode", "dilate", "opening", "closing"]
SHAPES = [(1, 1), (1, 70), (70, 1), (9, 31), (17, 64), (40, 129), (67, 256)]


def make_blob_mask(rng, shape, radius):
    """Return a mask with holes and components both larger and smaller than `radius`."""
    side = 2 * radius + 3
    coarse = np.kron(
        rng.random((shape[0] // side + 1, shape[1] // side + 1)) < 0.6, np.ones((side, side), bool)
    )
    return coarse[: shape[0], : shape[1]] ^ (rng.random(shape) < 0.3 / side**2)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("radius", [0, 1, 2, 7, 18])
def test_discs_match_scipy(lib, rng, function, radius):
    for shape in SHAPES:
        mask = make_blob_mask(rng, shape, radius)
        expected = getattr(reference, function)(mask, reference.build_disc(radius))
        assert_array_equal(getattr(lib, function)(mask, radius=radius), expected, strict=True)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_any_footprint_matches_scipy(lib, rng, function):
    sizes = [(1, 1), (2, 2), (3, 3), (4, 5), (1, 150), (40, 1), (6, 70)]
    footprints = [np.ones(size, bool) for size in sizes] + [rng.random(size) < 0.5 for size in sizes[2:]]
    footprints += [[[1, 0, 0], [0, 0, 0], [0, 0, 0]], [[0, 0, 0, 0, 1]]]
    for footprint in footprints:
        for density in (0.003, 0.5, 0.997):
            mask = rng.random((45, 200)) < density
            assert_array_equal(
                getattr(lib, function)(mask, footprint), getattr(reference, function)(mask, footprint)
            )


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int64", "float16", "float32", "complex64"])
def test_non_zero_is_true(lib, rng, dtype):
    mask = make_blob_mask(rng, (20, 64), 1)
    value = {"uint8": 128, "int8": -2, "uint16": 256, "int64": 2**40, "complex64": 1j}.get(dtype, 0.25)
    assert_array_equal(
        lib.erode((mask * value).astype(dtype)), reference.erode(mask, reference.build_disc(1))
    )


@pytest.mark.parametrize("radius", [1, 3])
def test_opening_and_closing_of_a_batch_are_idempotent_dual_and_ordered(lib, rng, radius):
    masks = np.stack([make_blob_mask(rng, (21, 50), radius) for _ in range(6)]).reshape(2, 3, 21, 50)
    opened, closed = lib.opening(masks, radius=radius), lib.closing(masks, radius=radius)
    assert_array_equal(opened, reference.opening(masks, reference.build_disc(radius)[None, None]))
    assert_array_equal(lib.opening(opened, radius=radius), opened)
    assert_array_equal(closed, ~lib.opening(~masks, radius=radius))
    assert (opened <= masks).all() and (masks <= closed).all()


def test_the_border_does_not_erode(lib):
    assert lib.erode(np.ones((5, 7), bool), radius=100).all()


SCIPY = dict(zip(FUNCTIONS, ["erosion", "dilation", "opening", "closing"], strict=True))


def make_scipy_case(rng):
    """Return a random mask, footprint and set of SciPy keywords."""
    shape = [(70,), (9, 70), (5, 9, 3)][rng.integers(3)]
    axes = tuple(sorted(rng.permutation(len(shape))[: rng.integers(1, 3)].tolist()))
    footprint = rng.random(rng.integers(1, 4, len(axes)) + (shape == (70,))) < 0.7
    centre = [rng.integers(size) for size in footprint.shape]
    footprint[*centre] = True
    settings = {
        "iterations": int(rng.choice([1, 2, 3, 40, 0, -1])),
        "border_value": int(rng.integers(2)),
        "origin": tuple(np.subtract(centre, np.array(footprint.shape) // 2).tolist()),
        "axes": axes,
    }
    return rng.random(shape) < rng.choice([0.05, 0.6, 0.95]), footprint, settings


@pytest.mark.parametrize("function", FUNCTIONS)
def test_scipy_keywords_match_scipy(lib, rng, function):
    for _ in range(60 if lib.name == "cpu" else 4):
        mask, footprint, settings = make_scipy_case(rng)
        expected = getattr(ndimage, f"binary_{SCIPY[function]}")(
            mask, footprint, brute_force=True, **settings
        )
        assert_array_equal(getattr(lib, function)(mask, footprint, **settings), expected, str(settings))


def test_scipy_keywords_match_scipy_on_torch_and_dask(rng):
    torch, da = map(pytest.importorskip, ("torch", "dask.array"))
    for _ in range(12):
        mask, footprint, settings = make_scipy_case(rng)
        expected = ndimage.binary_closing(mask, footprint, brute_force=True, **settings)
        for array in (torch.from_numpy(mask), da.from_array(mask, 20)):
            assert_array_equal(np.asarray(sarcfar.closing(array, footprint, **settings)), expected)


def test_very_many_iterations_stop_once_nothing_changes():
    assert sarcfar.dilate(np.arange(100) == 3, iterations=10**12).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"origin": 2}, "origin moves"),
        ({"origin": 0.5}, "origin must"),
        ({"iterations": 1.5}, "iterations must"),
        ({"border_value": 2}, "border_value must"),
        ({"footprint": np.ones(3)}, "2-D array.*axes="),
        ({"footprint": [1, 0, 1], "axes": 1, "iterations": 0}, "does not converge"),
    ],
)
def test_invalid_arguments_raise(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sarcfar.dilate(np.eye(9), **settings)
