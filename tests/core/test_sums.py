"""Integral images and box sums against NumPy, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sarcfar

TYPES = {
    "bool": "int64",
    "uint8": "int64",
    "int16": "int64",
    "uint16": "int64",
    "int64": "int64",
    "uint64": "uint64",
}
TYPES |= {"float16": "float64", "float32": "float64", "float64": "float64", "complex64": "complex128"}


def make_pixels(rng, shape, dtype):
    """Return random integer values, so that every sum is exact."""
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(max(limits.min, -(2**47)), min(limits.max, 2**47), shape, dtype, endpoint=True)
    values = rng.integers(-1000, 1000, shape)
    return (
        values > 0
        if dtype == "bool"
        else (values * (1 + 2j) if dtype == "complex64" else values).astype(dtype)
    )


def compute_reference_window_sum(image, rows, cols, dtype):
    out = np.empty(image.shape, dtype)
    for y, x in np.ndindex(image.shape[-2:]):
        out[..., y, x] = image[..., max(y - rows, 0) : y + rows + 1, max(x - cols, 0) : x + cols + 1].sum(
            (-2, -1), dtype
        )
    return out


@pytest.mark.parametrize(("dtype", "sum_type"), TYPES.items())
def test_every_dtype_matches_numpy(lib, rng, dtype, sum_type):
    image = make_pixels(rng, (2, 37, 141), dtype)
    assert_array_equal(lib.integral_image(image), image.astype(sum_type).cumsum(1).cumsum(2), strict=True)
    assert_array_equal(
        lib.window_sum(image, 3), compute_reference_window_sum(image, 3, 3, sum_type), strict=True
    )


@pytest.mark.parametrize("radius", [(0, 0), (0, 5), (11, 23), (40, 70), (1024, 1024)])
@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex64"])
def test_any_radius_matches_numpy(lib, rng, radius, dtype):
    for shape in [(1, 140), (50, 301)]:
        image = make_pixels(rng, shape, dtype)
        assert_array_equal(
            lib.window_sum(image, radius), compute_reference_window_sum(image, *radius, TYPES[dtype])
        )


def test_nan_and_huge_values_affect_only_the_boxes_that_contain_them(lib, rng):
    image = rng.exponential(size=(40, 150)).astype("float32")
    image[5, 5], image[20, 30] = np.nan, 1e30
    sums = lib.window_sum(image, 3)
    assert np.isnan(sums).sum() == 49
    assert_allclose(sums, compute_reference_window_sum(image, 3, 3, float), rtol=1e-13)


@pytest.mark.parametrize("radius", [90, 91, 128])
@pytest.mark.parametrize(("dtype", "value"), [("uint16", 65535), ("int16", -32768)])
def test_full_boxes_do_not_overflow(radius, dtype, value):
    sums = sarcfar.window_sum(np.full((260, 260), value, dtype), radius)
    assert sums[130, 130] == value * (2 * radius + 1) ** 2


@pytest.mark.parametrize("dtype", ["uint8", "int16", ">u2", "float32", "float64", "complex64"])
def test_column_major_images_on_several_threads_match_numpy(rng, threads, dtype):
    threads(3)
    native = np.dtype(dtype).newbyteorder("=").name
    image = make_pixels(rng, (2, 1003, 1101), native).astype(dtype).swapaxes(1, 2)
    assert_array_equal(sarcfar.integral_image(image), image.astype(TYPES[native]).cumsum(1).cumsum(2))


@pytest.mark.parametrize("dtype", ["bool", "uint64", "float32", "complex64"])
@pytest.mark.parametrize("chunks", [(1, 10, 7), (2, -1, 30), (2, (1, 30, 6), -1)])
def test_the_integral_image_of_dask_chunks_matches_numpy(rng, dtype, chunks):
    image = np.ma.array(make_pixels(rng, (2, 37, 41), dtype), mask=rng.random((2, 37, 41)) < 0.3)
    lazy = sarcfar.integral_image(pytest.importorskip("dask.array").from_array(image, chunks, asarray=False))
    expected = image.filled(0).astype(TYPES[dtype]).cumsum(1).cumsum(2)
    assert_array_equal(lazy.compute(), expected, strict=True)
