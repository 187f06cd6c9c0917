"""The CUDA kernels through the public calls, against cupyx, torch with kornia, and the CPU kernels.

Data is on the device unless a case says otherwise, and each call is followed by a synchronization.
"""

import functools
import os

import pytest

import sarcfar
from benchmarks import baselines
from benchmarks.gpu.images import GRAPH_CALLS, SCENES, capture_graph, create_scattered_gaps_mask, simulate_sea
from sarcfar._base import devices

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

SHAPES = [(256, 256), (800, 800), (4096, 4096), (64, 256, 256)]
MCFAR = functools.partial(sarcfar.mcfar, scale="amplitude")


def add_synchronization(function):
    def call_and_synchronize():
        function()
        cupy.cuda.runtime.deviceSynchronize()

    return call_and_synchronize


@pytest.mark.parametrize("tool", ["sarcfar", "torch.compile", "cupyx uniform_filter"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_headline(race, dtype, tool):
    """MCFAR of large images beside the two strongest baselines."""
    host = simulate_sea(SCENES, dtype)
    image = pytest.importorskip("torch").from_numpy(host).cuda() if "torch" in tool else cupy.asarray(host)
    function = {
        "sarcfar": lambda: functools.partial(MCFAR, image),
        "torch.compile": lambda: baselines.create_compiled_torch_mcfar(image, 20, 10),
        "cupyx uniform_filter": lambda: baselines.create_uniform_filter_mcfar(image, 20, 10),
    }[tool]()
    baselines.assert_masks_agree(function(), MCFAR(host), 36)
    race(
        "gpu-headline",
        f"{dtype}, {baselines.format_shape(host.shape)}",
        tool,
        add_synchronization(function),
        host.size,
    )


@pytest.mark.parametrize("call", ["mcfar", "mcfar with gaps", "mcfar, window 201", "integral_image"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_on_the_device(race, dtype, call):
    """Replays of a graph, in which Python takes no time."""
    image = cupy.asarray(simulate_sea(SCENES, dtype))
    function = {
        "mcfar": MCFAR,
        "mcfar with gaps": functools.partial(MCFAR, valid=cupy.asarray(create_scattered_gaps_mask(SCENES))),
        "mcfar, window 201": functools.partial(MCFAR, guard=80, train=20),
        "integral_image": sarcfar.integral_image,
    }[call]
    graph = capture_graph(functools.partial(function, image))
    race("gpu-device", call, dtype, add_synchronization(graph.launch), GRAPH_CALLS * image.size)


@pytest.mark.parametrize("library", ["CuPy", "torch"])
def test_python_time(benchmark, library):
    """From the call until it returns, which is before the GPU has finished."""
    host = simulate_sea((64, 256, 256), "uint8")
    image = pytest.importorskip("torch").from_numpy(host).cuda() if library == "torch" else cupy.asarray(host)
    benchmark.extra_info.update(table="gpu-python", case="mcfar", tool=library, pixels=None)
    call, synchronize = functools.partial(sarcfar.mcfar, image), cupy.cuda.runtime.deviceSynchronize
    benchmark.pedantic(call, setup=synchronize, rounds=200, warmup_rounds=3)


@pytest.mark.parametrize(
    "tool", ["sarcfar", "cupyx", "torch", "torch + kornia", "sarcfar, torch", "with transfers", "CPU"]
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_mcfar(race, dtype, shape, tool):
    host = simulate_sea(shape, dtype)
    image = pytest.importorskip("torch").from_numpy(host).cuda() if "torch" in tool else cupy.asarray(host)
    function = {
        "cupyx": lambda: baselines.create_cupyx_mcfar(image, 20, 10),
        "torch": lambda: baselines.create_torch_mcfar(image, 20, 10),
        "torch + kornia": lambda: baselines.create_kornia_mcfar(image, 20, 10),
        "with transfers": lambda: lambda: devices.to_host(MCFAR(devices.to_device(host, "cuda"))),
        "CPU": lambda: functools.partial(MCFAR, host),
    }.get(tool, lambda: functools.partial(MCFAR, image))()
    # cupyx's float32 integral image of the whole image drifts, so it is held to less.
    baselines.assert_masks_agree(function(), MCFAR(host), 36, tolerance=0.1 if tool == "cupyx" else 0.002)
    race(
        "gpu-mcfar",
        f"{dtype}, {baselines.format_shape(shape)}",
        tool,
        add_synchronization(function),
        host.size,
    )


@pytest.mark.parametrize("tool", ["no mask", "a mask"])
@pytest.mark.parametrize(
    "shape", [(4096, 256, 256), (512, 800, 800), (16, 4096, 4096), (16, 4095, 4095)], ids=str
)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_throughput(race, dtype, shape, tool):
    image = cupy.asarray(simulate_sea(shape, dtype))
    valid = cupy.asarray(create_scattered_gaps_mask(shape)) if tool == "a mask" else None
    function = functools.partial(MCFAR, image, valid=valid)
    race(
        "gpu-throughput",
        f"{dtype}, {baselines.format_shape(shape)}",
        tool,
        add_synchronization(function),
        image.size,
    )


CALLS = {
    "mcfar, window 21": functools.partial(sarcfar.mcfar, guard=5, train=5),
    "mcfar, window 201": functools.partial(sarcfar.mcfar, guard=80, train=20),
    **{
        f"cfar, {m.upper()}": functools.partial(sarcfar.cfar, pfa=1e-4, looks=1, method=m)
        for m in ("ca", "go", "so", "os")
    },
    **{
        f"cfar, {c}": functools.partial(sarcfar.cfar, pfa=1e-4, looks=1, clutter=c)
        for c in ("gaussian", "lognormal", "k")
    },
    "cfar, looks from the image": functools.partial(sarcfar.cfar, pfa=1e-4),
    "threshold": functools.partial(sarcfar.threshold, looks=1),
    "opening, cross": lambda image, scale: sarcfar.opening(image),
    "dilate, disc of radius 7": lambda image, scale: sarcfar.dilate(image, radius=7),
    "integral_image": lambda image, scale: sarcfar.integral_image(image),
    "window_sum": lambda image, scale: sarcfar.window_sum(image, 30),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_every_call(race, dtype, call):
    image = cupy.asarray(simulate_sea(SCENES, dtype))
    race(
        "gpu-calls",
        call,
        dtype,
        add_synchronization(functools.partial(CALLS[call], image, scale="amplitude")),
        image.size,
    )


@pytest.mark.parametrize("threads", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("shape", [(800, 800), (3000, 4000), (64, 256, 256)], ids=str)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_cpu_threads(race, dtype, shape, threads):
    """The CPU kernels, here because machines with a GPU are the ones with many cores."""
    if threads > os.cpu_count():
        pytest.skip("too few cores")
    image, case = simulate_sea(shape, dtype), f"{dtype}, {baselines.format_shape(shape)}"
    sarcfar.set_threads(threads)
    try:
        race("gpu-threads", case, f"{threads} threads", functools.partial(MCFAR, image), image.size)
    finally:
        sarcfar.set_threads(None)
