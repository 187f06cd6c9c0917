"""Morphology and sums on the CPU, against OpenCV. Both sides reuse their output where they can."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sarcfar
from benchmarks import baselines

cv2 = pytest.importorskip("cv2")

DISC = np.hypot(*np.mgrid[-7:8, -7:8]) <= 7
JOBS = {
    "erode, 3 × 3 square": (sarcfar.erode, cv2.MORPH_ERODE, np.ones((3, 3), bool)),
    "dilate, cross": (sarcfar.dilate, cv2.MORPH_DILATE, baselines.CROSS),
    "opening, 3 × 3 square": (sarcfar.opening, cv2.MORPH_OPEN, np.ones((3, 3), bool)),
    "closing, cross": (sarcfar.closing, cv2.MORPH_CLOSE, baselines.CROSS),
    "dilate, disc of radius 7": (sarcfar.dilate, cv2.MORPH_DILATE, DISC),
}
SHAPES = [(800, 800), (4096, 4096)]


@pytest.mark.parametrize("tool", ["sarcfar", "OpenCV"])
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_morphology(race, sea, shape, job, tool):
    function, operation, footprint = JOBS[job]
    mask = sea(shape, "uint8") > (70 if function is sarcfar.dilate else 12)
    run_sarcfar = functools.partial(function, mask, footprint, out=np.empty_like(mask))
    run_baseline = functools.partial(
        cv2.morphologyEx, mask.view("uint8"), operation, footprint.astype("uint8"), np.empty(shape, "uint8")
    )
    assert_array_equal(run_sarcfar(), run_baseline())
    race(
        "morphology",
        f"{job}, {baselines.format_shape(shape)}",
        tool,
        run_sarcfar if tool == "sarcfar" else run_baseline,
        mask.size,
    )


@pytest.mark.parametrize("tool", ["sarcfar", "OpenCV"])
@pytest.mark.parametrize("job", ["integral_image", "window_sum"])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sums(race, sea, shape, dtype, job, tool):
    image = sea(shape, dtype)
    arguments = (image, 30) if job == "window_sum" else (image,)
    run_sarcfar, run_baseline = (
        functools.partial(getattr(sarcfar, job), *arguments),
        getattr(baselines, f"create_opencv_{job}")(*arguments),
    )
    assert_allclose(run_sarcfar(), run_baseline())
    race(
        "sums",
        f"{job}, {dtype}, {baselines.format_shape(shape)}",
        tool,
        run_sarcfar if tool == "sarcfar" else run_baseline,
        image.size,
    )
