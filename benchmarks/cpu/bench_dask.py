"""Dask arrays, against other libraries mapped over the same chunks. Times run to a NumPy array.

SciPy under `map_overlap` is how dask-image works. The integral image's baseline is Dask's own `cumsum`.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import sarcfar
from benchmarks import baselines

cv2, da = pytest.importorskip("cv2"), pytest.importorskip("dask.array")

SHAPE, CHUNK = (8192, 8192), 2048


def map_over_chunks(function, halo, dtype):
    return lambda x: x.map_overlap(function, depth=halo, boundary="none", meta=np.empty((0, 0), dtype))


def compute_opencv_box_sum(chunk):
    return cv2.boxFilter(chunk, cv2.CV_64F, (61, 61), normalize=False, borderType=cv2.BORDER_CONSTANT)


CALLS = {
    "mcfar": {
        "sarcfar": sarcfar.mcfar,
        "OpenCV": map_over_chunks(lambda chunk: baselines.create_opencv_mcfar(chunk, 20, 10)(), 34, "uint8"),
        "SciPy or Dask": map_over_chunks(
            lambda chunk: baselines.create_scipy_mcfar(chunk, 20, 10)(), 34, bool
        ),
    },
    "erode": {
        "sarcfar": sarcfar.erode,
        "OpenCV": map_over_chunks(lambda chunk: cv2.erode(chunk, baselines.CROSS.view("uint8")), 1, "uint8"),
        "SciPy or Dask": map_over_chunks(
            lambda chunk: ndimage.binary_erosion(chunk, border_value=1), 1, bool
        ),
    },
    "window_sum": {
        "sarcfar": lambda x: sarcfar.window_sum(x, 30),
        "OpenCV": map_over_chunks(compute_opencv_box_sum, 30, float),
        "SciPy or Dask": map_over_chunks(
            lambda x: ndimage.uniform_filter(x, 61, float, "constant") * 61**2, 30, float
        ),
    },
    "integral_image": {
        "sarcfar": sarcfar.integral_image,
        "SciPy or Dask": lambda x: x.cumsum(0, dtype="int64").cumsum(1),
    },
}


@pytest.mark.parametrize(("name", "tool"), [(name, tool) for name in CALLS for tool in CALLS[name]])
def test_dask(race, sea, name, tool):
    image = np.tile(sea((CHUNK, CHUNK), "uint8"), (SHAPE[0] // CHUNK, SHAPE[1] // CHUNK))
    lazy = da.from_array((image > 12).view("uint8") if name == "erode" else image, chunks=CHUNK, name=False)
    expected, actual = (CALLS[name][key](lazy)[:2200, :2200].compute() for key in ("sarcfar", tool))
    if name == "mcfar":
        baselines.assert_masks_agree(actual, expected, 34)
    else:
        assert_allclose(actual[::3, ::3], expected[::3, ::3])
    race("dask", f"`{name}`", tool, lambda: CALLS[name][tool](lazy).compute(), image.size)
