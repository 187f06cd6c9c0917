"""Size measurements of ships simulated as point scatterers convolved with a windowed sinc."""

import math

import numpy as np
import pytest

from sarcfar import simulate
from sarcfar._base.tiles import Window
from sarcfar._objects import Band, Layer, measure_box
from sarcfar.simulate import Ship
from tests.objects.simulation import detect_ships

SIDE = 140


def compute_response(offset, resolution=2.1):
    """The power response of a Hamming window of 0.72, as in Sentinel-1's products."""
    x = 1.02 * offset / resolution
    return (np.sinc(x) + 0.14 / 0.72 * (np.sinc(x - 1) + np.sinc(x + 1))) ** 2


def simulate_radar_image(length, beam, axis, seed, dominant_db=None, track_deg=0.0):
    """A ship of about 20 dB contrast, with 10 m pixels. `track_deg` is the track's angle to the columns."""
    rng = np.random.default_rng(seed)
    count = round(3 * length * beam)
    along, across = rng.uniform(-0.5, 0.5, (2, count)) * [[length], [beam]]
    powers = 7 * rng.lognormal(-0.3, 0.8, count)
    if dominant_db:
        along[0], across[0], powers[0] = 0.3 * length, 0, 10 ** (dominant_db / 10)
    sin, cos = math.sin(math.radians(axis)), math.cos(math.radians(axis))
    down, right = np.indices((SIDE, SIDE, 1))[:2] - SIDE / 2
    down, right = down + along * cos - across * sin, right - along * sin - across * cos
    sin, cos = math.sin(math.radians(track_deg)), math.cos(math.radians(track_deg))
    echo = (
        (compute_response(down * cos + right * sin) * compute_response(right * cos - down * sin)) @ powers
        if track_deg
        else (compute_response(down[:, 0]) * powers) @ compute_response(right[0]).T
    )
    return (1 + echo) * simulate.clutter((SIDE, SIDE), looks=4.4, correlated=True, seed=rng)


@pytest.mark.parametrize(("length", "beam"), [(9, 1.4), (18, 3), (30, 4.8)])
def test_blur_is_subtracted_from_length_and_width(length, beam):
    ships = [detect_ships(simulate_radar_image(length, beam, 23 * seed, seed))[0] for seed in range(8)]
    assert np.median([ship.width_px for ship in ships]) == pytest.approx(beam, abs=0.6)
    assert np.median([ship.length_px for ship in ships]) == pytest.approx(length, abs=1.5)


@pytest.mark.parametrize("axis", [25, 60, 135])
@pytest.mark.parametrize("dominant_db", [42, 52])
def test_one_bright_scatterer_does_not_shrink_a_ship(axis, dominant_db):
    (ship,) = detect_ships(simulate_radar_image(30, 4.8, axis, axis, dominant_db))
    assert ship.length_m == pytest.approx(300, abs=30) and abs(ship.axis_deg - axis) < 6


def test_rotated_sidelobes_do_not_lengthen_a_ship():
    (ship,) = detect_ships(simulate_radar_image(12, 2, 55, 0, 52, track_deg=12))
    assert ship.length_m == pytest.approx(120, abs=35)


@pytest.mark.parametrize(
    ("length", "options"), [(38, {"guard": 80, "train": 120}), (330, {"pixel_size": None})]
)
def test_ship_longer_than_the_guard_has_its_full_length(length, options):
    ship = Ship(300, 300, length, length / 8, 70, 17)
    power = simulate.sea((600, 600), [ship], looks=4.4).image
    bow = (
        round(300 - 0.46 * length * math.cos(math.radians(70))),
        round(300 + 0.46 * length * math.sin(math.radians(70))),
    )
    power[bow] = 400
    (detection,) = detect_ships(power, **options)
    assert detection.length_px == pytest.approx(length, rel=0.05)


def test_measure_box_agrees_with_detect():
    power = simulate_radar_image(20, 3, 40, 0).astype(np.float32)
    (expected,), band, box = detect_ships(power), Band(power, None, False, False), (58.0, 57.0, 84.0, 85.0)
    measured = measure_box(band, Layer("intensity", False, ()), box, Window.from_shape(power.shape), (10, 10))
    assert (measured.length_m, measured.width_m, measured.row) == pytest.approx(
        (expected.length_m, expected.width_m, expected.row), abs=3
    )
    assert measured.box == box and measured.peak_power == power.max()


def test_echo_power_is_the_sum_above_the_clutter():
    power = np.full((100, 120), 2, np.float32)
    power[40:44, 30:50] = 502
    (ship,) = detect_ships(power)
    assert (ship.peak_power, ship.echo_power) == pytest.approx((502, 80 * 500))
