"""AIS matching on simulated traffic in a real product's geometry, and the cost of a day's AIS file.

Usage: python -m benchmarks.scene.ais traffic DATA | day DIRECTORY

Where the radar draws a moving ship comes from the product's orbit alone, as the line of zero Doppler.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyproj
from scipy.optimize import brentq

from benchmarks.scene.orbit import EARTH, Orbit, write_product_with_ships
from sarcfar import scene
from sarcfar.scene._ais import match_ais

KNOT = 1852 / 3600
TO_ECEF = pyproj.Transformer.from_crs(4979, 4978, always_xy=True).transform
TO_GEODETIC = pyproj.Transformer.from_crs(4978, 4979, always_xy=True).transform


def compute_position(ship, seconds):
    """The longitude, latitude and course of a ship that turns steadily."""
    half_turn = np.radians(ship.turn * seconds) / 2
    chord = ship.knots * KNOT * seconds * np.sinc(half_turn / np.pi)
    lon, lat, _ = EARTH.fwd(ship.lon, ship.lat, ship.course + np.degrees(half_turn), chord)
    return lon, lat, (ship.course + ship.turn * seconds) % 360


def compute_apparent_position(ship, orbit):
    """The place at rest that has the moving ship's range at the moment when that range stops changing."""

    def compute_range_rate(seconds):
        ranges = [
            np.linalg.norm(TO_ECEF(*compute_position(ship, t)[:2], 0) - orbit.position(t))
            for t in (seconds - 0.05, seconds + 0.05)
        ]
        return ranges[1] - ranges[0]

    seconds = brentq(compute_range_rate, -20, 50, xtol=1e-4)
    point, velocity = np.array(TO_ECEF(*compute_position(ship, seconds)[:2], 0)), orbit.position(seconds, 1)
    point -= velocity * ((point - orbit.position(seconds)) @ velocity) / (velocity @ velocity)
    return TO_GEODETIC(*point)[:2]


def simulate_fleet(opened_scene, rng, count=1000):
    """Two fifths roam, two fifths follow a lane 4 km wide, and a fifth lie at anchor 600 m apart."""
    rows, cols = rng.uniform(0.05, 0.95, (2, count)) * np.array(opened_scene.shape)[:, None]
    group_index = np.arange(count) % 5
    in_lane, berth = group_index >= 3, np.arange(count) // 5
    rows[in_lane] = opened_scene.shape[0] / 2 + rng.uniform(-200, 200, in_lane.sum())
    rows[group_index == 0], cols[group_index == 0] = (
        2000 + 60 * (berth // 15)[group_index == 0],
        2000 + 60 * (berth % 15)[group_index == 0],
    )
    lons, lats = opened_scene.geo.lonlat(rows, cols)
    lane = opened_scene.geo.measure_steps(rows, cols, 0, 1)[0] + 180 * (rows > opened_scene.shape[0] / 2)
    ships = {
        "lon": lons,
        "lat": lats,
        "knots": np.where(group_index == 0, 0, rng.uniform(0, 25, count)),
        "course": np.where(in_lane, lane, rng.uniform(0, 360, count)),
        "turn": rng.normal(0, np.where(in_lane, 0.02, 0.1)),
        "length": rng.uniform(20, 330, count).round(),
        "is_dark": rng.random(count) < 0.1,
    }
    return list(pd.DataFrame(ships).itertuples())


def check_matches(source, directory, seed, has_geometry):
    rng = np.random.default_rng(seed)
    product = write_product_with_ships(source, directory, 1)[0]
    opened_scene, orbit = scene.open_scene(product), Orbit(next(product.glob("annotation/*.xml")))
    empty_result = scene.SceneResult(product, None, [], 1, np.prod(opened_scene.shape) / 1e4, 0, 0, 0, {}, ())
    ships, detections, reports = simulate_fleet(opened_scene, rng), [], []
    for ship in ships:
        # A detection is 25 m and a quarter of its length off. The antenna is anywhere along the oriented box.
        lon, lat, _ = EARTH.fwd(
            *compute_apparent_position(ship, orbit), rng.uniform(0, 360), rng.rayleigh(18)
        )
        length = ship.length * rng.lognormal(0, 0.25)
        pixel = SimpleNamespace(row=ship.Index, col=0)  # keeps the order of the result's ships
        detections.append(scene.Ship(pixel, lon, lat, 0, length, 20, None, None, None, None))
        antenna = rng.uniform(-0.45, 0.45) * ship.length
        for seconds in () if ship.is_dark else np.arange(-900, 900, 180) + rng.integers(180):
            timestamp = opened_scene.start_time.replace(microsecond=0) + timedelta(seconds=int(seconds))
            lon, lat, course = compute_position(ship, (timestamp - opened_scene.start_time).total_seconds())
            lon, lat, _ = EARTH.fwd(lon, lat, course, antenna + rng.normal(0, 10))
            motion = abs(ship.knots + rng.normal(0, 0.2)), (course + rng.normal(0, 2)) % 360
            reports.append((200_000_000 + ship.Index, timestamp.isoformat(), lat, lon, *motion, ship.length))
    column_names = ["MMSI", "BaseDateTime", "LAT", "LON", "SOG", "COG", "Length"]
    pd.DataFrame(reports, columns=column_names).to_csv(directory / "ais.csv", index=False)
    if not has_geometry:
        opened_scene = replace(opened_scene, acquisition=None, row_seconds=0.0)
    (result,) = match_ais(
        [replace(empty_result, ships=detections)], [directory / "ais.csv"], lambda _: opened_scene
    )
    return [
        detection.dark is True if ship.is_dark else detection.mmsi == 200_000_000 + ship.Index
        for ship, detection in zip(ships, result.ships, strict=True)
    ]


def measure_match_accuracy(data):
    for has_geometry, name in ((True, "a product"), (False, "a bare raster with its start time")):
        is_correct = []
        for seed, source in enumerate(sorted((data / "safe").glob("*.SAFE"))):
            with tempfile.TemporaryDirectory() as directory:
                is_correct += check_matches(source, Path(directory), seed, has_geometry)
        print(f"{name}: {np.mean(is_correct):.1%} of {len(is_correct)} ships matched rightly")


def time_daily_file(directory, rows=10_000_000):
    """Time a new process on a file in NOAA's layout, all of whose ships are near the scene."""
    path, rng = directory / "day.csv", np.random.default_rng(0)
    if not path.exists():
        import pyarrow.csv

        mmsi = 366_000_000 + rng.integers(15_000, size=rows)
        times = np.datetime64("2024-01-02T00:00:00") + rng.integers(86_400, size=rows)
        columns = {"MMSI": mmsi, "BaseDateTime": times}
        columns |= {
            name: rng.uniform(*value_range, rows).round(5) for name, value_range in _VALUE_RANGES.items()
        }
        columns |= {
            "VesselName": pyarrow.array(mmsi).cast("string"),
            "IMO": mmsi,
            "CallSign": mmsi,
            "Length": mmsi % 300,
        }
        pyarrow.csv.write_csv(pyarrow.table(columns), path)
        return print(f"wrote {path}; run this again to time it")
    sarcfar_script = (
        "import sys, pathlib; from sarcfar.scene._ais import file_reader, reports; "
        "selection = reports.ReportFilter([1704196800], 3 * 3600, [(-120, 32, -117, 35)]); "
        "rows = file_reader.read_ais([pathlib.Path(sys.argv[1])], selection).sort_by_time(); "
        "print(len(rows), 'reports kept')"
    )
    baseline_script = (
        "import sys, pandas; pandas.read_csv(sys.argv[1], usecols=[0, 1, 2, 3, 4, 5, 7, 10], parse_dates=[1])"
    )
    for name, code in (("sarcfar", sarcfar_script), ("pandas.read_csv", baseline_script)):
        start = time.perf_counter()
        usage = os.wait4(subprocess.Popen([sys.executable, "-c", code, path]).pid, 0)[2]
        print(f"{name}: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:.0f} MB")


_VALUE_RANGES = {"LAT": (32, 35), "LON": (-120, -117), "SOG": (0, 20), "COG": (0, 360), "Heading": (0, 360)}

if __name__ == "__main__":
    {"traffic": measure_match_accuracy, "day": time_daily_file}[sys.argv[1]](Path(sys.argv[2]))
