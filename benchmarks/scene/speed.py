"""Time and peak memory of `sarcfar detect`, from a file to GeoJSON in a new process, against a script.

Usage: python -m benchmarks.scene.speed [--directory DIR] [--cases NAME...] [--runs N]

The scenes, 0.85 GB and 8.5 GB, are made in the directory if they are not there. Results are merged into
benchmarks/results/scene/speed.json.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.paths import RESULTS, ROOT
from sarcfar import simulate
from sarcfar._base import devices

SCENE_RESULTS = RESULTS / "scene"
BASELINE_SCRIPT = ROOT / "benchmarks/scene/baseline_script.py"
BAND_ROWS = 1000
ENGLISH_CHANNEL = ("EPSG:32630", 480_000, 5_660_000)
PRODUCT = "S1A_IW_GRDH_1SDV_20240102T030405_20240102T030430_051234_063ABC_1F2E"
OPEN_PACIFIC = ("EPSG:32606", 100_000, 3_000_000)

# Name: shape, CRS and origin, whether land is masked, whether the script runs too.
CASES = {
    "coast": ((17_000, 25_000), ENGLISH_CHANNEL, True, True),
    "open sea": ((17_000, 25_000), OPEN_PACIFIC, True, True),
    "no land mask": ((17_000, 25_000), OPEN_PACIFIC, False, True),
    "zip of two polarisations": ((17_000, 25_000), OPEN_PACIFIC, True, False),
    "ten times the area": ((54_000, 79_000), OPEN_PACIFIC, True, True),
}


def make_scene(path, shape, origin, ships_per_band=None):
    """Write uint16 sea like Sentinel-1's, with zero fringes and a ship per megapixel; return the ships."""
    import rasterio

    height, width = shape
    band = (BAND_ROWS, width - 400)
    ships = simulate.random_ships(
        band, ships_per_band or width // 1000, length_px=(6, 36), contrast_db=(14, 28), seed=1
    )
    shifts = np.random.default_rng(2).integers(0, band[1], height // BAND_ROWS)
    truth = [
        (k * BAND_ROWS + s.row, 200 + (s.col + shift) % band[1])
        for k, shift in enumerate(shifts)
        for s in ships
    ]
    if not path.exists():
        pixels = simulate.to_uint16(simulate.sea(band, ships, looks=4.4, correlated=True).image)
        profile = {"height": height, "width": width, "count": 1, "dtype": "uint16", "crs": origin[0]}
        transform = rasterio.Affine(10, 0, origin[1], 0, -10, origin[2])
        with (
            rasterio.Env(GDAL_CACHEMAX=1 << 28),
            rasterio.open(path, "w", transform=transform, **profile) as out,
        ):
            for k, shift in enumerate(shifts):
                rows = np.pad(np.roll(pixels, shift, axis=1), ((0, 0), (200, 200)))
                out.write(rows, 1, window=((k * BAND_ROWS, (k + 1) * BAND_ROWS), (0, width)))
    return np.array(truth)


def build_annotation(shape):
    """The XML of a product with 10 m pixels on the open Pacific, seen from 700 km above a flat Earth."""
    import pyproj

    plane, points = pyproj.Proj(proj="aeqd", lon_0=-140, lat_0=25, ellps="WGS84"), []
    for row in np.linspace(0, shape[0] - 1, 10).round():
        for col in np.linspace(0, shape[1] - 1, 21).round():
            (lon, lat), ground_range = plane(10 * col, 10 * row, inverse=True), 450e3 + 10 * col
            echo_seconds = 2 * np.hypot(ground_range, 700e3) / 299_792_458
            incidence = np.degrees(np.arctan(ground_range / 700e3))
            points.append(
                f"<geolocationGridPoint><slantRangeTime>{echo_seconds}</slantRangeTime>"
                f"<line>{row}</line><pixel>{col}</pixel><latitude>{lat}</latitude><longitude>{lon}</longitude>"
                f"<height>0</height><incidenceAngle>{incidence}</incidenceAngle>"
                "</geolocationGridPoint>"
            )
    return f"""<product><adsHeader><productType>GRD</productType></adsHeader>
        <imageAnnotation><imageInformation>
        <productFirstLineUtcTime>2024-01-02T03:04:05.000000</productFirstLineUtcTime>
        <azimuthTimeInterval>1.5e-03</azimuthTimeInterval>
        <rangePixelSpacing>10</rangePixelSpacing><azimuthPixelSpacing>10</azimuthPixelSpacing>
        <numberOfSamples>{shape[1]}</numberOfSamples><numberOfLines>{shape[0]}</numberOfLines>
        </imageInformation></imageAnnotation>
        <geolocationGrid><geolocationGridPointList>{"".join(points)}</geolocationGridPointList></geolocationGrid>
        </product>"""


def make_zip(image, shape):
    """Write a Sentinel-1 product, deflated as it is downloaded, that has `image` as both VV and VH."""
    path = image.with_suffix(".zip")
    if not path.exists():
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for stem in ("s1a-iw-grd-vv-001", "s1a-iw-grd-vh-002"):
                archive.writestr(f"{PRODUCT}.SAFE/annotation/{stem}.xml", build_annotation(shape))
                archive.write(image, f"{PRODUCT}.SAFE/measurement/{stem}.tiff")
    return path


def measure_process(command):
    """Seconds and peak megabytes of a new process."""
    # A child's peak starts at its parent's size, so the parent of the command is a small process.
    launcher = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL);"
    )
    launcher += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    kilobytes = subprocess.check_output(
        [sys.executable, "-S", "-c", launcher, *map(str, command)], env=environment
    )
    return time.perf_counter() - start, int(kilobytes) / 1024


def score_detections(output, truth):
    """How many ships a GeoJSON holds, and how many of them are true."""
    from scipy.spatial import KDTree

    ships = [feature["properties"] for feature in json.loads(output.read_text())["features"]]
    distance, nearest = KDTree(truth).query([(ship["row"], ship["col"]) for ship in ships])
    return {"reported": len(ships), "true": len(set(nearest[distance < 15]))}


def measure_case(name, directory, runs):
    shape, origin, land, has_baseline = CASES[name]
    path = directory / f"{shape[1]}x{shape[0]}-{origin[0][5:]}.tif"
    truth, output = make_scene(path, shape, origin), directory / "ships.geojson"
    path = make_zip(path, shape) if name.startswith("zip") else path
    commands = {
        "sarcfar": ["-m", "sarcfar", "detect", path, "-o", output, "--land", "auto" if land else "none"]
    }
    if has_baseline:
        commands["rasterio + OpenCV"] = [BASELINE_SCRIPT, path, output, *["land"] * land]
    results, measurements = {}, {tool: [] for tool in commands}
    for tool, command in commands.items():  # also fills the caches of the file, the kernels and the coastline
        measure_process([sys.executable, *command])
        results[tool] = score_detections(output, truth)
        assert results[tool]["true"] > 0.9 * max(results[tool]["reported"], 0.5 * len(truth)), results
    for _ in range(runs):
        for tool, command in commands.items():
            measurements[tool].append(measure_process([sys.executable, *command]))
    for tool, samples in measurements.items():
        seconds, megabytes = zip(*samples, strict=True)
        results[tool] |= {"seconds": round(statistics.median(seconds), 2), "peak_mb": round(max(megabytes))}
    return {"shape": shape, "ships": len(truth), **results}


def store_results(name, results):
    """Merge `results` into a file of results/scene, with the machine that gave them."""
    path = SCENE_RESULTS / name
    model = next(
        (line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), ""
    )
    machine = {
        "processor": model.partition(": ")[2],
        "cores": os.cpu_count(),
        **devices.describe_environment(),
    }
    SCENE_RESULTS.mkdir(parents=True, exist_ok=True)
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | results | {"machine": machine}, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--directory", type=Path, help="where to keep the scenes; a temporary directory by default"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.cases:
            result = measure_case(name, arguments.directory or Path(temporary_directory), arguments.runs)
            print(name, json.dumps(result), flush=True)
            store_results("speed.json", {name: result})


if __name__ == "__main__":
    main()
