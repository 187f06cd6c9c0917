"""Simulated inputs, and `detect` with the arguments that suit them."""

import sarcfar
from sarcfar import simulate


def simulate_power(ships, shape=(200, 240), **options):
    return simulate.sea(shape, ships, **{"looks": 4.4, "correlated": True} | options).image


def detect_ships(power, **options):
    return sarcfar.detect(power, **{"scale": "intensity", "pixel_size": 10} | options)
