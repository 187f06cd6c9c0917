"""Each function on less usual shapes, layouts, types and array libraries, against OpenCV."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sarcfar
from benchmarks import baselines

cv2 = pytest.importorskip("cv2")

SQUARE = (2001, 2003)


def to_torch(image):
    return pytest.importorskip("torch").from_numpy(image)


def to_dask(image):
    return pytest.importorskip("dask.array").from_array(image, chunks=2048, name=False)


def to_xarray(image):
    return pytest.importorskip("xarray").DataArray(image, dims=("y", "x"))


def add_bright_targets(amplitude):
    amplitude[::200, ::200] = 2e8
    return amplitude


class Case(NamedTuple):
    shape: tuple = SQUARE
    dtype: str = "uint8"
    to_input: Callable = np.asarray
    """From plain pixels of that shape and type to what users hold."""
    to_amplitude: Callable | None = None
    """How OpenCV gets plain amplitudes back, if it cannot read them as they are held."""
    settings: dict | None = None
    """Settings of CFAR; the other functions have no such case."""


CASES = {
    "one 64² chip": Case((64, 64)),
    "10,000 × 64²": Case((10_000, 64, 64)),
    "100 × 100,000": Case((100, 100_000)),
    "100,000 × 100": Case((100_000, 100)),
    "2001 × 2003": Case(),
    "every other column": Case(to_input=lambda x: x.repeat(2, 1)[:, ::2], to_amplitude=np.copyto),
    "column-major": Case(to_input=np.asfortranarray, to_amplitude=lambda out, x: cv2.transpose(x.T, out)),
    "big-endian uint16": Case(dtype="uint16", to_input=lambda x: x.astype(">u2"), to_amplitude=np.copyto),
    "int16": Case(dtype="int16"),
    "float32": Case(dtype="float32"),
    "float64": Case(dtype="float64"),
    "complex64": Case(SQUARE, "float32", lambda x: x * (0.6 + 0.8j), lambda out, x: np.abs(x, out=out)),
    "float32 dB": Case(
        SQUARE,
        "float32",
        lambda x: 20 * np.log10(x),
        lambda out, x: np.exp(x * 0.11512925, out=out),
        {"scale": "db"},
    ),
    "an all-true mask": Case(settings={"valid": np.ones(SQUARE, bool)}),
    "a target 120 dB up in every tile": Case(dtype="float32", to_input=add_bright_targets, settings={}),
    "torch": Case(to_input=to_torch),
    "xarray": Case(to_input=to_xarray),
}
CASES_WITHOUT_SETTINGS = [name for name, case in CASES.items() if case.settings is None]
parametrize_tool = pytest.mark.parametrize("tool", ["sarcfar", "OpenCV"])


def build_calls(case, pixels, function, create_baseline):
    """The two calls to time, each from what users hold to a NumPy array."""
    user_input, pipeline = case.to_input(pixels), create_baseline(pixels)

    def run_baseline():
        if case.to_amplitude:
            case.to_amplitude(pixels, user_input)
        return pipeline()

    return {"sarcfar": lambda: np.asarray(function(user_input)), "OpenCV": run_baseline}


@parametrize_tool
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("function", ["mcfar", "cfar", "threshold"])
def test_cfar(race, sea, function, name, tool):
    case = CASES[name]
    settings = {"scale": "amplitude", "pfa": baselines.PFA, "looks": 1, **(case.settings or {})}
    calls = build_calls(
        case,
        sea(case.shape, case.dtype).copy(),
        lambda image: getattr(sarcfar, function)(image, **settings),
        lambda pixels: getattr(baselines, f"create_opencv_{function}")(pixels, 20, 10),
    )
    if function == "threshold" and settings["scale"] == "db":
        calls["OpenCV"] = lambda amplitude=calls["OpenCV"]: 8.6858896 * cv2.log(amplitude())
    # OpenCV's float32 sums lose the sea beside a very bright target.
    if min(case.shape[-2:]) > 68 and case.to_input is not add_bright_targets:
        actual, run_baseline = (call() for call in calls.values())
        if function == "threshold":
            assert_allclose(run_baseline[30:-30, 30:-30], actual[30:-30, 30:-30], 1e-3)
        else:
            baselines.assert_masks_agree(run_baseline, actual, 34)
    race("interfaces", name, tool, calls[tool], column=function)


@parametrize_tool
@pytest.mark.parametrize("name", [n for n in CASES_WITHOUT_SETTINGS if CASES[n].dtype == "uint8"])
@pytest.mark.parametrize(
    ("function", "operation"), [("erode", cv2.MORPH_ERODE), ("closing", cv2.MORPH_CLOSE)]
)
def test_morphology(race, sea, function, operation, name, tool):
    case, cross = CASES[name], baselines.CROSS.astype("uint8")
    calls = build_calls(
        case,
        (sea(case.shape, case.dtype) > 12).view("uint8"),
        getattr(sarcfar, function),
        lambda pixels: baselines.create_per_image_call(
            pixels, "uint8", lambda x, out: cv2.morphologyEx(x, operation, cross, out)
        ),
    )
    assert_array_equal(*(call() for call in calls.values()))
    race("interfaces", name, tool, calls[tool], column=function)


@parametrize_tool
@pytest.mark.parametrize("name", CASES_WITHOUT_SETTINGS)
@pytest.mark.parametrize("function", ["window_sum", "integral_image"])
def test_sums(race, sea, function, name, tool):
    case, arguments = CASES[name], (30,) * (function == "window_sum")
    pixels = sea(case.shape, case.dtype).copy()
    if name == "complex64":
        pixels, case = case.to_input(pixels), Case()
    calls = build_calls(
        case,
        pixels,
        lambda image: getattr(sarcfar, function)(image, *arguments),
        lambda pixels: getattr(baselines, f"create_opencv_{function}")(pixels, *arguments),
    )
    assert_allclose(*(call()[..., ::7, ::7] for call in calls.values()))
    race("interfaces", name, tool, calls[tool], column=function)


@parametrize_tool
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("shape", [(10_000, 1, 64, 64), (16, 3, 800, 800)], ids=str)
def test_module(race, sea, shape, dtype, tool):
    torch = pytest.importorskip("torch")
    gray = sea((shape[0], *shape[2:]), dtype).copy()
    batch, pixels = to_torch(gray)[:, None].expand(shape).contiguous(), to_torch(gray)
    module, pipeline = sarcfar.nn.MCFAR(scale="amplitude"), baselines.create_opencv_mcfar(gray, 20, 10)

    def run_baseline():
        if shape[1] > 1:
            pixels.copy_(batch.mean(1, dtype=torch.float32))
        mask = to_torch(pipeline())[:, None]
        return torch.cat([batch, mask if dtype == "uint8" else mask / 255], 1)

    if shape[2] > 68:
        baselines.assert_masks_agree(run_baseline()[:, -1], module(batch)[:, -1], 34)
    calls = {"sarcfar": lambda: module(batch), "OpenCV": run_baseline}
    race("module", f"{dtype}, {baselines.format_shape(shape)}", tool, calls[tool])


@pytest.mark.parametrize("tool", ["sarcfar", "NumPy"])
@pytest.mark.parametrize("shape", [(256, 256), SQUARE, (10_000, 64, 64), (8192, 8192)], ids=str)
def test_looks(race, sea, shape, tool):
    image = sea(shape, "uint16")

    def estimate_looks_by_blocks():
        power = np.square(image[..., : shape[-2] // 16 * 16, : shape[-1] // 16 * 16], dtype="float32")
        blocks = power.reshape(-1, 16, shape[-1] // 16, 16)
        return np.median(blocks.mean((1, 3)) ** 2 / blocks.var((1, 3)))

    calls = {"sarcfar": lambda: sarcfar.estimate_looks(image), "NumPy": estimate_looks_by_blocks}
    assert_allclose(*(call() for call in calls.values()), 0.1)
    race("looks", baselines.format_shape(shape), tool, calls[tool])
