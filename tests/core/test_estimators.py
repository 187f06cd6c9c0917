"""The other estimators and clutter distributions against slow references, on every backend."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import sarcfar
from sarcfar._core import dispatch
from tests.core import reference

WINDOW = {"guard": (1, 2), "train": (3, 2)}
CELLS, SHAPE = 66, (26, 140)
ON_CUDA = [
    pytest.param("cupy", marks=[pytest.mark.gpu, pytest.mark.emulated]),
    pytest.param("torch", marks=pytest.mark.gpu(allow_fake=False)),
]


def simulate_scene(rng, dtype, masked):
    image = rng.rayleigh(40, SHAPE).clip(1, 255).astype(dtype)
    valid = None
    if masked:
        valid = rng.random(SHAPE) < 0.7
        valid[8:22, 60:75] = False
    return image, valid


def check_against_reference(
    lib, image, valid, level, expected, to_scale=np.sqrt, scale="amplitude", **settings
):
    settings = {"scale": scale, "valid": valid, "looks": 1, **WINDOW, **settings}
    mask = lib.cfar(image, **settings)
    reference.assert_decisions(mask, level, expected)
    assert mask.any()
    assert_allclose(lib.threshold(image, **settings), to_scale(expected), rtol=5e-6)


@pytest.mark.parametrize("method", ["ca", "go", "so", "os"])
@pytest.mark.parametrize(("dtype", "masked"), [("uint8", False), ("uint16", True), ("float32", True)])
def test_factor_multiplies_each_methods_level(lib, rng, method, dtype, masked):
    def compute_level(left, right):
        means = [half.mean() for half in (left, right) if half.size]
        cells = np.concatenate([left, right])
        return {
            "ca": cells.mean(),
            "go": max(means),
            "so": min(means),
            "os": reference.select_ordered_statistic(cells, 0.55),
        }[method]

    image, valid = simulate_scene(rng, dtype, masked)
    power = reference.to_power(image, valid=valid)
    expected = 2.1 * reference.apply_per_pixel(power, *WINDOW.values(), compute_level)
    check_against_reference(lib, image, valid, power, expected, method=method, factor=2.1, rank=0.55)


def check_threshold_rule(lib, rng, compute_threshold, **settings):
    """Compare the thresholds of a masked float scene with ``compute_threshold(left, right)`` of each ring."""
    image, valid = simulate_scene(rng, "float32", True)
    power = reference.to_power(image, valid=valid)
    check_against_reference(
        lib,
        image,
        valid,
        power,
        reference.apply_per_pixel(power, *WINDOW.values(), compute_threshold),
        **settings,
    )


def solve_multiplier(compute_rate, pfa):
    return math.exp(optimize.brentq(lambda x: compute_rate(math.exp(x)) - pfa, -9, 30, xtol=1e-12))


@pytest.mark.parametrize("rank", [0.01, 0.75, 1])
def test_os_has_rohlings_multiplier(lib, rng, rank):
    @functools.cache
    def compute_multiplier(n):
        k = math.ceil(round(rank * n, 9))
        return solve_multiplier(lambda a: math.prod((n - i) / (n - i + a) for i in range(k)), 0.02)

    def compute_threshold(left, right):
        cells = np.concatenate([left, right])
        return compute_multiplier(len(cells)) * reference.select_ordered_statistic(cells, rank)

    check_threshold_rule(lib, rng, compute_threshold, method="os", rank=rank, pfa=0.02)


@pytest.mark.parametrize("method", ["go", "so"])
def test_go_and_so_have_the_closed_form_multiplier_in_a_whole_ring(lib, method):
    n, pfa = CELLS // 2, 1e-5

    def compute_rate(a):
        k = np.arange(n)
        smallest = 2 * np.sum(special.comb(n - 1 + k, k) * (2 + a / n) ** -(n + k.astype(float)))
        return smallest if method == "so" else 2 * (1 + a / n) ** -n - smallest

    thresholds = lib.threshold(np.ones(SHAPE, "uint8"), method=method, pfa=pfa, looks=1, **WINDOW)
    assert_allclose(thresholds[4:-4, 4:-4] ** 2, solve_multiplier(compute_rate, pfa), rtol=1e-6)


def make_spread_rule(k):
    def compute_threshold(left, right):
        cells = np.concatenate([left, right])
        return cells.mean() + k(len(cells)) * cells.std()

    return compute_threshold


@functools.cache
def compute_student_factor(n):
    return stats.t.isf(0.02, n - 1) * math.sqrt((n + 1) / (n - 1)) if n > 1 else np.nan


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [("uint8", "amplitude", 0), ("float32", "db", -100), ("float64", "intensity", -50)],
)
def test_gaussian_works_on_the_values_as_given(lib, rng, dtype, scale, offset):
    image, valid = simulate_scene(rng, dtype, True)
    image = image + offset
    values = np.where(valid, image.astype(float), np.nan)
    expected = reference.apply_per_pixel(values, *WINDOW.values(), make_spread_rule(compute_student_factor))
    check_against_reference(
        lib, image, valid, values, expected, np.asarray, scale, clutter="gaussian", pfa=0.02
    )


@pytest.mark.parametrize(
    ("settings", "k"),
    [
        ({"clutter": "lognormal", "pfa": 0.02}, compute_student_factor),
        ({"clutter": "weibull", "factor": 1.5}, lambda n: 1.5),
    ],
)
@pytest.mark.parametrize("scale", ["amplitude", "db"])
def test_lognormal_and_weibull_work_on_log_power(lib, rng, settings, k, scale):
    image, valid = simulate_scene(rng, "float32", True)
    power = reference.to_power(image, scale, valid)
    expected = np.exp(reference.apply_per_pixel(np.log(power), *WINDOW.values(), make_spread_rule(k)))
    check_against_reference(
        lib, image, valid, power, expected, lambda p: reference.from_power(p, scale), scale, **settings
    )


def test_k_follows_its_table_of_count_and_variation(lib, rng):
    from scipy.ndimage import map_coordinates

    from sarcfar._core.clutter import make_rule

    rule = make_rule(CELLS, "ca", "k", pfa=0.02, looks=2, rank=1, factor=None)

    def compute_threshold(left, right):
        cells = np.concatenate([left, right])
        coordinates = [[rule.node[len(cells)]], [128 * cells.std() / cells.mean()]]
        return (
            rule.table[len(cells)]
            * cells.mean()
            * map_coordinates(rule.grid, coordinates, order=1, mode="nearest")[0]
        )

    check_threshold_rule(lib, rng, compute_threshold, clutter="k", looks=2, pfa=0.02)


@pytest.mark.parametrize("clutter", ["gaussian", "lognormal"])
def test_constant_regions_are_never_flagged(lib, clutter):
    flat = np.float32([0.1, 1, 3.3, 77.7])[:, None, None] * np.ones(SHAPE, "float32")
    assert not lib.cfar(
        flat, scale="amplitude", clutter=clutter, valid=np.ones(SHAPE, bool), pfa=0.02, **WINDOW
    ).any()


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "go"}, {"method": "so"}, {"method": "os"}, {"clutter": "weibull"}, {"clutter": "k"}],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("lib", ON_CUDA, indirect=True)
def test_integer_masks_equal_the_cpus(lib, rng, monkeypatch, settings, dtype):
    image, valid = (
        rng.rayleigh(4, (70, 300)).astype(dtype),
        rng.random((70, 300)) < 0.8,
    )  # few levels, so many near ties
    mask = lib.mcfar(image, valid=valid, pfa=0.3, open_radius=0, **WINDOW, **settings)
    monkeypatch.setattr(dispatch, "select_backend", lambda image: dispatch._get_cpu_backend())
    assert_array_equal(mask, sarcfar.mcfar(image, valid=valid, pfa=0.3, open_radius=0, **WINDOW, **settings))


@pytest.mark.parametrize(("method", "is_detected"), [("ca", False), ("so", True), ("os", True)])
def test_only_so_and_os_detect_a_weak_ship_beside_a_strong_one(lib, rng, method, is_detected):
    image = rng.exponential(size=(64, 100)).astype("float32")
    image[26:38, 62:70], image[31:33, 39:41] = 1e4, 60
    assert (lib.cfar(image, scale="intensity", method=method)[31:33, 39:41] == is_detected).all()


@pytest.mark.parametrize("seed", range(24))
def test_any_contrast_within_an_image_matches_the_reference(lib, seed):
    """The contrast ranges from mild to far beyond the range of one fixed-point scale or of float32."""
    rng = np.random.default_rng(seed)
    image = rng.rayleigh(1, (16, 140)) * 10 ** rng.uniform(-9, 9)
    image[:, 70:] *= 10 ** (seed / 2)
    image[rng.integers(16, size=9), rng.integers(140, size=9)] *= 10 ** rng.uniform(0, 5, 9)
    image, valid = image.astype("float32"), rng.random(image.shape) < 0.9
    power = reference.to_power(image, valid=valid)
    if seed % 3 == 0:
        level = np.sqrt(power)
        expected = reference.apply_per_pixel(level, *WINDOW.values(), make_spread_rule(lambda n: 1.5))
        check_against_reference(
            lib, image, valid, level, expected, np.asarray, clutter="gaussian", factor=1.5
        )
    else:
        method, select = ("go", max) if seed % 3 == 1 else ("so", min)
        means = reference.apply_per_pixel(
            power, *WINDOW.values(), lambda *halves: select(h.mean() for h in halves if h.size)
        )
        check_against_reference(lib, image, valid, power, 2 * means, method=method, factor=2)
