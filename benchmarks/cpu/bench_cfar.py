"""MCFAR on the CPU, against OpenCV and SciPy."""

import functools
import os

import numpy as np
import pytest

import sarcfar
from benchmarks import baselines

DTYPES = ["uint8", "uint16", "float32"]
SHAPES = [(256, 256), (800, 800), (3000, 4000), (64, 256, 256)]
BASELINES = {"OpenCV": baselines.create_opencv_mcfar, "SciPy": baselines.create_scipy_mcfar}


def run_mcfar(race, table, case, tool, image, guard=20, train=10):
    function = functools.partial(sarcfar.mcfar, image, scale="amplitude", guard=guard, train=train)
    if tool in BASELINES:
        expected, function = function(), BASELINES[tool](image, guard, train)
        baselines.assert_masks_agree(function(), expected, guard + train + 4)
    race(table, case, tool, function, image.size)


@pytest.mark.parametrize(
    ("dtype", "shape", "tool"),
    [
        (d, s, t)
        for d in DTYPES
        for s in SHAPES
        for t in ("sarcfar", *BASELINES)
        if t != "SciPy" or len(s) == 2
    ],
    ids=str,
)
def test_mcfar(race, sea, dtype, shape, tool):
    run_mcfar(race, "mcfar", f"{dtype}, {baselines.format_shape(shape)}", tool, sea(shape, dtype))


@pytest.mark.skipif(os.environ.get("NUMBA_CPU_NAME") != "haswell", reason="run by benchmarks.cpu.avx2")
@pytest.mark.parametrize("tool", ["sarcfar", "OpenCV"])
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_avx2(race, sea, dtype, shape, tool):
    run_mcfar(race, "avx2", f"{dtype}, {baselines.format_shape(shape)}", tool, sea(shape, dtype))


@pytest.mark.parametrize("tool", ["sarcfar", "OpenCV"])
@pytest.mark.parametrize(("guard", "train"), [(5, 5), (80, 20)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_window(race, sea, dtype, guard, train, tool):
    case = f"{dtype}, window {2 * (guard + train) + 1}"
    run_mcfar(race, "window", case, tool, sea((3000, 4000), dtype), guard, train)


@pytest.mark.parametrize("tool", ["no mask", "a coast", "half at random"])
@pytest.mark.parametrize("shape", [(800, 800), (3000, 4000)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_masks(race, sea, dtype, shape, tool):
    image, (rows, cols) = sea(shape, dtype), np.indices(shape, sparse=True)
    valid = {
        "no mask": lambda: None,
        "a coast": lambda: cols > shape[1] * (0.3 + 0.2 * np.sin(rows * 20 / shape[0])),
        "half at random": lambda: np.random.default_rng(0).random(shape) < 0.5,
    }[tool]()
    function = functools.partial(sarcfar.mcfar, image, scale="amplitude", valid=valid)
    race("masks", f"{dtype}, {baselines.format_shape(shape)}", tool, function, image.size)
