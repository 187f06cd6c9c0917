"""`sarcfar.detect` on data in GPU memory, against the same call on the CPU."""

import functools

import numpy as np
import pytest

import sarcfar
from benchmarks.gpu.images import IS_DRY_RUN
from sarcfar import simulate

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

SCENE_SIDE, SHIP_COUNT = 20_000, 300  # a Sentinel-1 IW scene of busy open sea, at 10 m
CHIP_COUNT = 1024
TOOLS = ["CuPy", "torch", "CPU", "host input"]


@functools.cache
def make_scene(side):
    """uint16 amplitude: repeated 4.4-look clutter, with ships at random positions."""
    rng, period = np.random.default_rng(0), min(side, 2000)
    clutter = simulate.clutter((period, period), looks=4.4, correlated=True)
    scene = np.tile(simulate.to_uint16(clutter), (side // period, side // period))
    for _ in range(max(SHIP_COUNT * side**2 // SCENE_SIDE**2, 3)):
        top, left = rng.integers(0, side - 64, 2)
        patch = simulate.sea((64, 64), 1, looks=4.4, correlated=True, seed=rng).image
        scene[top : top + 64, left : left + 64] = simulate.to_uint16(patch)
    return scene


@functools.cache
def make_chips(count, ship_interval):
    """256 x 256 uint8 chips, of which every `ship_interval`-th has three ships."""
    empty, occupied = ([simulate.picture(ships=ships, seed=k).image for k in range(8)] for ships in (0, 3))
    return np.stack([empty[k % 8] if k % ship_interval else occupied[k % 7] for k in range(count)])


@functools.lru_cache(maxsize=1)
def prepare_case(case):
    """The host array, the arguments of `detect`, and the CPU's detections."""
    if "scene" in case:
        image = make_scene(1000 if IS_DRY_RUN else SCENE_SIDE).astype(case.split()[0], copy=False)
        options = {"pixel_size": None if "no pixel size" in case else 10, "scale": "amplitude"}
    else:
        image, options = make_chips(4 if IS_DRY_RUN else CHIP_COUNT, 64 if "few" in case else 1), {}
    return image, options, sarcfar.detect(image, **options)


@pytest.mark.benchmark(max_time=0.3, min_rounds=3)
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    "case",
    [
        "uint16 scene",
        "uint16 scene, no pixel size",
        "float32 scene",
        "chips, all with ships",
        "chips, few with ships",
    ],
)
def test_detect(race, case, tool):
    image, options, expected = prepare_case(case)
    if tool == "torch":
        source = pytest.importorskip("torch").from_numpy(image).cuda()
    else:
        source = cupy.asarray(image) if tool == "CuPy" else image
    detect = functools.partial(
        sarcfar.detect, source, device="cuda" if tool == "host input" else "cpu", **options
    )
    assert detect() == expected and any(expected)
    race("gpu-detect", case, tool, detect, image.size)
