"""The commands' other jobs as threaded OpenCV scripts, for `bench_commands` to race.

Usage: python file_baselines.py masks DIRECTORY OUT | ships DIRECTORY OUT.csv | mask SCENE.tif OUT.tif

They have sarcfar's windows and false-alarm rates, are given the looks, and reflect the image at its borders.
"""

import csv
import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
SQUARE = np.ones((3, 3), np.uint8)
CORE_COUNT = len(os.sched_getaffinity(0))
STRIP, HALO = 512, 34


@functools.lru_cache(maxsize=64)
def get_buffers(thread, shape):
    return np.empty((2, *shape), "float32")


def compute_cfar(amplitude, guard, outer, factor):
    outer_sums, guard_sums = get_buffers(threading.get_ident(), amplitude.shape)
    for sums, radius in ((outer_sums, outer), (guard_sums, guard)):
        cv2.sqrBoxFilter(amplitude, cv2.CV_32F, (2 * radius + 1,) * 2, sums, normalize=False)
    cv2.subtract(outer_sums, guard_sums, outer_sums)
    cell_count = (2 * outer + 1) ** 2 - (2 * guard + 1) ** 2
    return cv2.compare(
        cv2.multiply(amplitude, amplitude, guard_sums, cell_count / factor, cv2.CV_32F),
        outer_sums,
        cv2.CMP_GT,
    )


def compute_mcfar(amplitude):
    mask = compute_cfar(amplitude, 20, 30, 2040 * (0.04 ** (-1 / 2040) - 1))
    return cv2.morphologyEx(cv2.morphologyEx(mask, cv2.MORPH_OPEN, CROSS), cv2.MORPH_CLOSE, CROSS)


def compute_cfar_in_strips(pool, amplitude, guard, outer, factor):
    """`cfar` on a strip per core, since OpenCV's box filters use one."""
    axis = int(np.argmax(amplitude.shape))
    edges = np.linspace(0, amplitude.shape[axis], CORE_COUNT + 1).astype(int)

    def process_item(start, stop):
        leading_slices, first = (slice(None),) * axis, max(start - outer, 0)
        mask = compute_cfar(amplitude[*leading_slices, first : stop + outer], guard, outer, factor)
        return mask[*leading_slices, start - first : stop - first]

    return np.concatenate(list(pool.map(process_item, edges, edges[1:])), axis)


def detect_ships(amplitude, guard=40, outer=60, factor=5.1, compute_cfar=compute_cfar):
    """(row, col, length, width, axis) of each object. Outlines are quicker than connected components."""
    mask = cv2.morphologyEx(compute_cfar(amplitude, guard, outer, factor), cv2.MORPH_CLOSE, SQUARE)
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    fits = [cv2.minAreaRect(contour) for contour in contours if cv2.contourArea(contour) >= 4]
    return [(y, x, max(sides), min(sides), angle) for (x, y), sides, angle in fits]


def write_directory_masks(pool, directory, output):
    def process_item(path):
        cv2.imwrite(
            f"{output}/{path.stem}_mask.png", compute_mcfar(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
        )

    Path(output).mkdir(exist_ok=True)
    list(pool.map(process_item, sorted(Path(directory).iterdir())))


def write_directory_ships(pool, directory, output):
    def process_item(path):
        return [
            (path, *ship) for ship in detect_ships(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), 96, 128, 5.1)
        ]

    with Path(output).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "row", "col", "length_px", "width_px", "axis_deg"])
        for rows in pool.map(process_item, sorted(Path(directory).iterdir())):
            writer.writerows(rows)


def write_scene_mask(pool, path, output):
    import rasterio

    def process_item(top):
        with rasterio.Env(GTIFF_DIRECT_IO="YES"), rasterio.open(path) as source:
            rows = max(top - HALO, 0), min(top + STRIP + HALO, source.height)
            pixels = source.read(1, window=(rows, (0, source.width)))
        return compute_mcfar(pixels.astype("float32"))[top - rows[0] :][:STRIP]

    with rasterio.open(path) as source:
        profile = source.to_raster_profile | {
            "dtype": "uint8",
            "tiled": True,
            "blockxsize": 256,
            "blockysize": 256,
        }
    tops = range(0, profile["height"], STRIP)
    with rasterio.open(output, "w", **profile, compress="deflate", zlevel=1, num_threads="all_cpus") as out:
        for top, mask in zip(tops, pool.map(process_item, tops), strict=True):
            out.write(mask, 1, window=((top, top + len(mask)), (0, out.width)))


if __name__ == "__main__":
    cv2.setNumThreads(1)
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        {"masks": write_directory_masks, "ships": write_directory_ships, "mask": write_scene_mask}[
            sys.argv[1]
        ](pool, *sys.argv[2:])
