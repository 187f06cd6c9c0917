import numpy as np
import pytest
from scipy import stats

from sarcfar import simulate


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("looks", [1, 4.4])
def test_clutter_is_gamma_of_mean_one(looks, correlated):
    power = simulate.clutter((400, 400), looks=looks, correlated=correlated)
    assert power.dtype == np.float32
    assert stats.kstest(power[::2, ::2].ravel(), stats.gamma(looks, scale=1 / looks).cdf).pvalue > 0.001
    correlation = np.corrcoef(power[1:].ravel(), power[:-1].ravel())[0, 1]
    assert correlation == pytest.approx(0.5 * correlated, abs=0.02)


def test_texture_gives_the_second_moment_of_the_k_distribution():
    power = simulate.clutter((600, 600), looks=2, texture=3)
    assert (power**2).mean() == pytest.approx((1 + 1 / 2) * (1 + 1 / 3), rel=0.03)


@pytest.mark.parametrize("axis", [0, 30, 90, 135])
def test_a_ship_has_its_box_and_its_contrast(axis):
    ship, echo = simulate.Ship(40.3, 50.6, 40, 8, axis, 20), np.zeros((90, 100))
    simulate.add_ship(echo, ship)
    rows, cols = np.nonzero(echo)
    np.testing.assert_allclose([cols.min(), rows.min(), cols.max() + 1, rows.max() + 1], ship.box, atol=1.3)
    assert echo.sum() / (40 * 8) == pytest.approx(100, rel=0.1)


def test_axis_is_clockwise_from_up():
    echo = np.zeros((41, 41))
    simulate.add_ship(echo, simulate.Ship(20, 20, 30, 3, 45))
    assert echo[12, 28] > 0 and echo[12, 12] == 0


def test_output_is_determined_by_the_seed():
    first, repeated, other = (simulate.picture(seed=seed) for seed in (1, 1, 2))
    assert first.ships == repeated.ships != other.ships
    assert first.image.dtype == np.uint8 and (first.image == repeated.image).all()


def test_ships_stay_inside_and_where_allowed():
    allowed = np.zeros((200, 300), bool)
    allowed[:, 150:] = True
    simulated = simulate.sea((200, 300), simulate.random_ships((200, 300), 10, allowed=allowed))
    assert (simulated.boxes >= (130, 0, 0, 0)).all() and (simulated.boxes <= (300, 200, 300, 200)).all()
    assert simulate.sea(ships=0).boxes.shape == (0, 4)


def test_ships_that_do_not_fit_raise_value_error():
    with pytest.raises(ValueError, match="do not fit"):
        simulate.sea((40, 40), 9)
