"""The other estimators and clutter distributions on the CPU."""

import functools

import pytest

import sarcfar
from benchmarks import baselines
from sarcfar._core.clutter import make_rule

PFA = 1e-4


def build_rule(guard, train, method, clutter):
    return make_rule(
        baselines.compute_ring_sizes(guard, train)[2],
        method,
        clutter,
        pfa=PFA,
        looks=1,
        rank=0.75,
        factor=None,
    )


@pytest.mark.parametrize("method", ["ca", "go", "so"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_half_window_methods(race, sea, dtype, method):
    image = sea((4096, 4096), dtype)
    function = functools.partial(sarcfar.cfar, image, scale="amplitude", pfa=PFA, looks=1, method=method)
    race("halves", f"{dtype}, 4096²", method.upper(), function, image.size)


@pytest.mark.parametrize("tool", ["sarcfar", "OpenCV"])
@pytest.mark.parametrize("clutter", ["gaussian", "lognormal", "weibull", "k"])
@pytest.mark.parametrize("shape", [(800, 800), (4096, 4096)], ids=str)
def test_distributions(race, sea, shape, clutter, tool):
    image = sea(shape, "float32")
    run_sarcfar = functools.partial(sarcfar.cfar, image, scale="amplitude", pfa=PFA, looks=1, clutter=clutter)
    run_baseline = baselines.create_opencv_two_parameter_cfar(
        image, 20, 10, build_rule(20, 10, "ca", clutter), clutter
    )
    baselines.assert_masks_agree(run_baseline(), run_sarcfar(), 30)
    race(
        "laws",
        f"{clutter}, {baselines.format_shape(shape)}",
        tool,
        run_sarcfar if tool == "sarcfar" else run_baseline,
        image.size,
    )


@pytest.mark.parametrize("tool", ["sarcfar", "SciPy"])
@pytest.mark.parametrize(("side", "guard", "train"), [(512, 5, 5), (256, 20, 10)])
def test_ordered_statistic(race, sea, side, guard, train, tool):
    image = sea((side, side), "float32")
    function = functools.partial(
        sarcfar.cfar, image, scale="amplitude", pfa=PFA, looks=1, method="os", guard=guard, train=train
    )
    if tool == "SciPy":
        run_sarcfar, function = (
            function(),
            baselines.create_scipy_os_cfar(image, guard, train, build_rule(guard, train, "os", "rayleigh")),
        )
        baselines.assert_masks_agree(function(), run_sarcfar, guard + train)
    race("ordered", f"window {2 * (guard + train) + 1}, {side}²", tool, function, image.size)
