"""Measured false-alarm and detection rates against their design values.

To keep these tests fast, a rate is the mean tail probability of the clutter distribution beyond each
threshold. That has the same mean as counting false alarms, and far less variance.
"""

import numpy as np
import pytest
from scipy import special, stats

import sarcfar
from tests.core.distributions import (
    DISTRIBUTIONS,
    make_g0_distribution,
    make_k_distribution,
    measure_regional_rates,
)


@pytest.mark.parametrize("looks", [1, 4.4])
@pytest.mark.parametrize("window", [(20, 10), (1, 2)])
def test_the_counted_rate_holds_in_the_interior_at_borders_and_under_a_mask(rng, looks, window):
    power = rng.standard_gamma(looks, (96, 256, 256), dtype="float32")
    settings = {"scale": "intensity", "pfa": 5e-3, "looks": looks, "guard": window[0], "train": window[1]}
    mask, valid = sarcfar.cfar(power, **settings), rng.random(power.shape) < 0.5
    border = np.pad(np.zeros((252, 252), bool), 2, constant_values=True)
    rates = (
        mask[:, 30:-30, 30:-30].mean(),
        mask[:, border].mean(),
        sarcfar.cfar(power, valid=valid, **settings)[valid].mean(),
    )
    assert rates == pytest.approx([5e-3] * 3, rel=0.1)


def test_a_zero_filled_border_does_not_raise_the_rate_beside_it(rng):
    image = np.sqrt(rng.exponential(1e6, (200, 400, 100))).astype("uint16")
    image[..., :50] = 0
    assert sarcfar.cfar(image, pfa=1e-2)[..., 50:53].mean() == pytest.approx(1e-2, rel=0.1)


@pytest.mark.parametrize("pfa", [1e-3, 1e-5])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_each_detector_has_the_design_rate_in_its_distribution(name, pfa):
    distribution = DISTRIBUTIONS[name]
    interior, *others = measure_regional_rates(distribution, pfa, images=24).values()
    allowed = 1.5 if distribution.settings.get("clutter") in ("weibull", "k", "g0") else 1.2
    assert 1 / allowed < interior / pfa < allowed
    assert all(0.5 < rate / pfa < 2 for rate in others), others


@pytest.mark.parametrize("train", [8, 16])
@pytest.mark.parametrize(
    "distribution",
    [
        make_k_distribution(0.5, 1),
        make_k_distribution(2, 1),
        make_k_distribution(8, 4),
        make_g0_distribution(3, 4),
    ],
    ids=range(4),
)
def test_the_rate_is_bounded_for_textured_clutter_in_a_small_ring(rng, distribution, train):
    """With estimated texture the rate holds. A small ring alone cannot estimate it, so its rate is lower."""
    power, window = (
        distribution.draw(rng, 200_000),
        {"scale": "power", "pfa": 1e-3, "guard": 2, "train": train},
    )
    auto, fixed = (
        distribution.tail(sarcfar.threshold(power, **window, **distribution.settings | looks)[::4]).mean()
        / 1e-3
        for looks in ({"looks": "auto"}, {})
    )
    assert 1 / 1.5 < auto < 1.5
    assert 0.1 < fixed < 1.5


@pytest.mark.parametrize(
    ("distribution", "looks"),
    [(make_k_distribution(2, 1), 1), (make_k_distribution(8, 4), 4), (make_g0_distribution(3, 4), 4)],
)
def test_the_looks_of_textured_clutter_exclude_the_texture(rng, distribution, looks):
    estimate = sarcfar.estimate_looks(
        distribution.draw(rng, (500, 500)), scale="power", clutter=distribution.settings["clutter"]
    )
    assert estimate == pytest.approx(looks, rel=0.12)


@pytest.mark.parametrize("method", ["go", "so", "os"])
@pytest.mark.parametrize("looks", [1, 4.4])
def test_tiny_and_asymmetric_rings_have_the_design_rate(rng, method, looks):
    power = rng.gamma(looks, size=(40_000, 3, 6))
    thresholds = sarcfar.threshold(
        power, scale="intensity", method=method, looks=looks, guard=0, train=2, pfa=1e-2
    )
    np.testing.assert_allclose(special.gammaincc(looks, thresholds).mean(axis=0), 1e-2, rtol=0.12)


@pytest.mark.parametrize("looks", [1, 4.4])
def test_multipliers_of_large_rings_are_the_f_quantiles(looks):
    from sarcfar._core.clutter import make_rule

    table = make_rule(4_000_000, "ca", "rayleigh", pfa=1e-7, looks=looks, rank=1, factor=None).table
    sizes = np.array([1, 2, 4096, 4097, 5001, 123_457, 4_000_000])
    np.testing.assert_allclose(stats.f.sf(table[sizes], 2 * looks, 2 * looks * sizes), 1e-7, rtol=1e-6)


@pytest.mark.parametrize("snr_db", [5, 12, 20])
def test_swerling_1_detection_has_the_closed_form(rng, snr_db):
    power, gain = rng.exponential(size=(20_000, 7, 7)), 1 + 10 ** (snr_db / 10)
    power[:, 3, 3] *= gain
    mask = sarcfar.cfar(power, scale="intensity", pfa=1e-4, guard=1, train=2, looks=1)[:, 3, 3]
    assert mask.mean() == pytest.approx((1 + (1e-4 ** (-1 / 40) - 1) / gain) ** -40, abs=0.01)
