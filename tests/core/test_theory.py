"""`multiplier` and `detection_probability` against closed forms and simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sarcfar


@pytest.mark.parametrize("looks", [1, 4.4])
def test_the_multiplier_of_cell_averaging_is_an_f_quantile(looks):
    pfa, cells = np.array([[1e-2], [1e-7]]), np.array([1, 16, 2040])
    assert_allclose(
        stats.f.sf(sarcfar.multiplier(pfa, cells, looks=looks), 2 * looks, 2 * looks * cells) / pfa, 1
    )


METHODS = ["ca", "go", "so", "os", "tm", "log"]


def compute_levels(rings, method):
    """Return the level of each row of `rings`, with the default rank."""
    halves, stop = rings.reshape(len(rings), 2, -1).mean(axis=2), rings.shape[1] * 3 // 4
    if method in ("os", "tm"):
        return np.sort(rings)[:, stop - 1 if method == "os" else 0 : stop].mean(axis=1)
    if method == "log":
        return np.exp(np.log(rings).mean(axis=1))
    return {"ca": np.mean, "go": np.max, "so": np.min}[method](halves, axis=1)


@pytest.mark.parametrize(
    ("method", "cells", "looks"),
    [(method, 16, 2) for method in METHODS]
    + [(method, *case) for method in ("tm", "log") for case in ((8, 1), (32, 0.5), (60, 20), (200, 4.4))],
)
def test_the_multiplier_gives_its_rate(rng, method, cells, looks):
    levels = compute_levels(rng.gamma(looks, size=(1_600_000 // cells, cells)), method)
    factor = sarcfar.multiplier(1e-3, cells, looks=looks, method=method)
    assert type(factor) is float
    assert stats.gamma.sf(factor * levels, looks).mean() == pytest.approx(1e-3, rel=0.04)


@pytest.mark.parametrize("looks", [1, 3])
def test_robust_means_reduce_to_known_detectors_in_the_far_tail(looks):
    def compute_multiplier(cells, method, rank=0.75):
        return sarcfar.multiplier(1e-9, cells, looks=looks, method=method, rank=rank)

    assert compute_multiplier(8, "tm", 1) == pytest.approx(compute_multiplier(8, "ca"), rel=1e-3)
    assert compute_multiplier(8, "tm", (0.7, 0.75)) == pytest.approx(compute_multiplier(8, "os"), rel=5e-3)
    assert compute_multiplier(1, "log") == pytest.approx(compute_multiplier(1, "ca"), rel=0.1)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(("swerling", "looks"), [(0, 1), (1, 1), (4, 3)])
def test_detection_probability_of_each_method_matches_simulation(rng, method, swerling, looks):
    trials, snr = 40_000, 20 if looks == 1 else 5
    order = 1 if swerling < 3 else 2
    target = snr * (rng.gamma(order, 1 / order, (trials, looks)) if swerling else 1)
    noise = rng.normal(size=(trials, looks, 2)).view(complex)[..., 0] / np.sqrt(2)
    power, settings = (abs(np.sqrt(target) + noise) ** 2).sum(axis=1), {"looks": looks, "method": method}
    levels = compute_levels(rng.gamma(looks, size=(trials, 16)), method)
    detections = power > sarcfar.multiplier(1e-4, 16, **settings) * levels
    rate, probability = sarcfar.detection_probability(
        [-np.inf, 10 * np.log10(snr)], 1e-4, 16, swerling=swerling, **settings
    )
    assert rate == pytest.approx(1e-4, rel=0.03)
    assert probability == pytest.approx(detections.mean(), abs=0.009)


@pytest.mark.parametrize("cells", [1, 32, 100_000])
def test_swerling_1_in_one_look_has_a_closed_form(cells):
    snr_db = np.array([-np.inf, 0, 13, 30, 70, 200])
    expected = (1 + (1e-6 ** (-1 / cells) - 1) / (1 + 10 ** (snr_db / 10))) ** -cells
    assert_allclose(sarcfar.detection_probability(snr_db, 1e-6, cells), expected, rtol=1e-4)


@pytest.mark.parametrize("looks", [1, 4])
@pytest.mark.parametrize("swerling", [0, 1, 2, 3, 4])
def test_detection_probability_matches_simulation(rng, swerling, looks):
    trials, snr = 40_000, 10 if looks == 1 else 4
    order, draws = 1 if swerling < 3 else 2, (trials, looks if swerling in (2, 4) else 1)
    target = snr * (rng.gamma(order, 1 / order, draws) if swerling else np.ones(draws))
    noise = rng.normal(size=(trials, looks, 2)).view(complex)[..., 0] / np.sqrt(2)
    power = (abs(np.sqrt(target) + noise) ** 2).sum(axis=1)
    detections = power > stats.f.isf(1e-4, 2 * looks, 48 * looks) * rng.gamma(24 * looks, 1 / 24, trials)
    expected = sarcfar.detection_probability(10 * np.log10(snr), 1e-4, 24, looks=looks, swerling=swerling)
    assert detections.mean() == pytest.approx(expected, abs=0.009)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sarcfar.multiplier(0, 16), "pfa must"),
        (lambda: sarcfar.multiplier(0.1, 2.5), "cells must be an integer"),
        (lambda: sarcfar.multiplier(0.1, 15, method="go"), "cells must be even"),
        (lambda: sarcfar.multiplier(0.1, 16, looks="auto"), "looks must"),
        (lambda: sarcfar.detection_probability(10, 0.1, 0), "cells must"),
        (lambda: sarcfar.detection_probability(10, 0.1, 16, swerling=6), "swerling must"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
