"""Time and peak memory of `sarcfar detect` on one 425 Mpx scene, saved in different ways.

Usage: python -m benchmarks.scene.formats [--directory DIR]

The files, 3 GB in all, are made in the directory if they are not there.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import rasterio
import rasterio.shutil

from benchmarks.scene.speed import OPEN_PACIFIC, make_scene, measure_process, score_detections, store_results

SHAPE = (17_000, 25_000)
LAYOUTS = {
    "strips": {},
    "tiles": {"tiled": True},
    "one deflate strip": {"compress": "deflate", "zlevel": 1, "predictor": 2, "blockysize": SHAPE[0]},
    "one LZW strip": {"compress": "lzw", "blockysize": SHAPE[0]},
}


def measure_layouts(directory):
    truth, output, results = (
        make_scene(directory / "strips.tif", SHAPE, OPEN_PACIFIC),
        directory / "ships.geojson",
        {},
    )
    for name, profile in LAYOUTS.items():
        path = directory / f"{name}.tif"
        if not path.exists():
            with rasterio.Env(GDAL_CACHEMAX=3 << 30):
                rasterio.shutil.copy(directory / "strips.tif", path, **profile)
        command = [sys.executable, "-m", "sarcfar", "detect", path, "-o", output, "--land", "none"]
        measure_process(command)  # fills the caches of the file and the kernels
        seconds, megabytes = measure_process(command)
        results[name] = {
            "seconds": round(seconds, 2),
            "peak_mb": round(megabytes),
            **score_detections(output, truth),
        }
        print(name, results[name], flush=True)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--directory", type=Path, help="where to keep the files; a temporary directory by default"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        store_results(
            "formats.json", measure_layouts(parser.parse_args().directory or Path(temporary_directory))
        )
