"""Rejection flags, confidence, and images with dark clutter."""

import numpy as np
import pytest

import sarcfar
from sarcfar import simulate
from sarcfar.simulate import Ship
from tests.objects.simulation import simulate_power


def detect_flags(power, **options):
    options = {"scale": "intensity", "pixel_size": 10, "keep_rejected": True} | options
    return [ship.flags for ship in sarcfar.detect(power, **options)]


def test_sidelobe_is_flagged_and_reported_only_with_keep_rejected():
    power = simulate_power([Ship(100, 120, 20, 4, 45, 30)])
    power[99:102, 119:122], power[99:102, 169:173] = 1e6, 60
    assert sorted(detect_flags(power)) == [(), ("sidelobe",)]
    assert detect_flags(power, keep_rejected=False) == [()]


@pytest.mark.parametrize("axis", [0, 50])
def test_trailing_streak_is_a_wake_and_a_parallel_boat_is_a_ship(axis):
    down, right = np.cos(np.radians(axis)), -np.sin(np.radians(axis))
    boat = Ship(70, 120, 10, 3, axis, 28)
    wake = Ship(70 + 28 * down, 120 + 28 * right, 24, 3, axis, 9)
    abreast = Ship(70 + 20 * right, 120 - 20 * down, 12, 3, axis, 14)
    assert detect_flags(simulate_power([boat, wake])) == [(), ("wake",)]
    assert detect_flags(simulate_power([boat, abreast])) == [(), ()]


def test_object_over_the_maximum_length_is_flagged_too_long():
    power = simulate_power([Ship(50, 120, 56, 7, 80), Ship(150, 120, 40, 6, 80)])
    assert detect_flags(power) == [("too_long",), ()]
    assert detect_flags(power, max_length=700) == detect_flags(power, pixel_size=None) == [(), ()]


def test_length_limit_allows_for_coarse_pixels():
    power = simulate_power([Ship(50, 120, 3, 2, 80, 30), Ship(150, 120, 9, 2, 80, 30)])
    assert detect_flags(power, pixel_size=200) == [(), ("too_long",)]


def test_saturated_ships_are_not_sidelobes_of_each_other():
    amplitude = np.sqrt(simulate_power([Ship(100, 50, 15, 3, 90, 20), Ship(100, 190, 15, 3, 90, 20)]))
    low, high = np.percentile(amplitude, [2, 98])
    pixels = ((amplitude - low) / (high - low) * 255).clip(0, 255).astype(np.uint8)
    assert ("sidelobe",) not in detect_flags(pixels, scale="amplitude")


def test_bent_pier_is_clutter_and_a_ship_at_the_image_edge_is_not():
    power = simulate_power([Ship(190, 200, 30, 5, 10, 22)])
    power[50:52, 60:90] *= 30
    power[52:75, 60:62] *= 30
    assert detect_flags(power) == [("clutter",), ()]


def test_two_ships_in_line_are_not_one_overlong_object():
    power = simulate_power([Ship(100, 100, 30, 5, 90, 24), Ship(100, 129, 18, 3, 90, 20)])
    ships = sarcfar.detect(power, scale="intensity", pixel_size=10)
    assert ships and ships[0].length_m == pytest.approx(300, abs=20)


def test_confidence_increases_with_contrast_and_decreases_near_land():
    def measure_confidence(contrast_db, land_fraction=0):
        power = simulate_power([Ship(100, 120, 12, 3, 30, contrast_db)])
        clutter = np.kron(np.random.default_rng(0).random((50, 60)) < land_fraction, np.ones((4, 4), bool))
        clutter[80:120, 100:140] = False
        ships = sarcfar.detect(power * np.where(clutter, 12, 1), scale="intensity", pixel_size=10)
        return min(ships, key=lambda ship: abs(ship.row - 100) + abs(ship.col - 120)).confidence

    assert 0 < measure_confidence(6) < measure_confidence(12) < measure_confidence(25) < 1
    assert (
        measure_confidence(12, land_fraction=0.12) < measure_confidence(12) and measure_confidence(25) > 0.95
    )


@pytest.mark.parametrize("contrast_db", [(12, 20), (14, 42)])
@pytest.mark.parametrize("level", [3, 6, 10])
def test_dark_clutter_gives_the_same_ships_in_uint8_and_uint16(level, contrast_db):
    simulated = simulate.picture(
        (400, 400), 10, looks=4.4, sea_level=level, contrast_db=contrast_db, seed=level
    )
    uint8_ships, uint16_ships = (sarcfar.detect(simulated.image.astype(dtype)) for dtype in ("u1", "u2"))
    assert len(uint8_ships) == len(uint16_ships) == 10
    assert uint8_ships == uint16_ships
