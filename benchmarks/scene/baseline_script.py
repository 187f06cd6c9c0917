"""The scene job as a careful rasterio + OpenCV script, for `speed` and `bench_commands` to race.

Usage: python baseline_script.py SCENE.tif SHIPS.geojson|SHIPS.csv [land]

It has the same window and false-alarm rate, skips zeros and land, and uses every core. It is spared what
sarcfar also does: estimating the looks, keeping ships out of the ring, sidelobes, and a fine coastline.
"""

import csv
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import rasterio
from rasterio.warp import transform

GUARD, OUTER = 40, 60
FACTOR = 5.1  # the 1e-6 quantile for 4.4 looks
TILE, HALO, LAND_STEP = 2048, 96, 32


def compute_ring_sums(image):
    outer, inner = (
        cv2.boxFilter(image, cv2.CV_32F, (2 * r + 1,) * 2, normalize=False, borderType=cv2.BORDER_CONSTANT)
        for r in (OUTER, GUARD)
    )
    return cv2.subtract(outer, inner, dst=outer)


def compute_sea_mask(land, source, rows, cols):
    row_grid, col_grid = np.meshgrid(
        *(np.arange(*ends, LAND_STEP) + LAND_STEP / 2 for ends in (rows, cols)), indexing="ij"
    )
    lons, lats = transform(
        source.crs, "EPSG:4326", *(source.transform * (col_grid.ravel(), row_grid.ravel()))
    )
    return ~land.contains_many(np.array(lons), np.array(lats)).reshape(row_grid.shape)


def search_tile(path, land, top, left):
    with rasterio.Env(GTIFF_DIRECT_IO="YES"), rasterio.open(path) as source:
        rows = max(top - HALO, 0), min(top + TILE + HALO, source.height)
        cols = max(left - HALO, 0), min(left + TILE + HALO, source.width)
        sea = compute_sea_mask(land, source, rows, cols) if land else np.True_
        if not sea.any():
            return []
        pixels = source.read(1, window=(rows, cols))
        is_inner = pixels.shape == (TILE + 2 * HALO,) * 2
    if not sea.all():
        sea = cv2.resize(
            sea.view(np.uint8), None, fx=LAND_STEP, fy=LAND_STEP, interpolation=cv2.INTER_NEAREST
        )
        pixels *= sea[: pixels.shape[0], : pixels.shape[1]]
    power = cv2.multiply(pixels, pixels, dtype=cv2.CV_32F)
    sums = compute_ring_sums(power)
    if is_inner and cv2.countNonZero(pixels) == pixels.size:
        sums *= FACTOR / ((2 * OUTER + 1) ** 2 - (2 * GUARD + 1) ** 2)
    else:
        cv2.divide(sums, compute_ring_sums((pixels > 0).view(np.uint8)), dst=sums, scale=FACTOR)
    mask = cv2.compare(power, sums, cv2.CMP_GT)
    cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8), dst=mask)
    ships = []
    for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        if cv2.contourArea(contour) >= 4:
            (x, y), sides, angle = cv2.minAreaRect(contour)
            row, col = y + rows[0], x + cols[0]
            if top <= row < top + TILE and left <= col < left + TILE:
                size = {"length_m": 10 * max(sides), "width_m": 10 * min(sides)}
                ships.append({"row": row, "col": col, **size, "axis_deg": angle})
    return ships


def main(path, output, with_land=False):
    land = None
    if with_land:
        import roaring_landmask

        land = roaring_landmask.RoaringMask.new(roaring_landmask.LandmaskProvider.Osm)
    cv2.setNumThreads(1)
    with rasterio.open(path) as source, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        corners = [
            (top, left) for top in range(0, source.height, TILE) for left in range(0, source.width, TILE)
        ]
        ships = [
            ship
            for tile_ships in pool.map(lambda corner: search_tile(path, land, *corner), corners)
            for ship in tile_ships
        ]
        x, y = source.transform * np.array([(ship["col"] + 0.5, ship["row"] + 0.5) for ship in ships]).T
        positions = zip(*transform(source.crs, "EPSG:4326", x, y), strict=True)
    with open(output, "w", newline="") as file:  # noqa: PTH123
        if output.endswith(".csv"):
            rows = ([*ship.values(), *position] for ship, position in zip(ships, positions, strict=True))
            csv.writer(file).writerows([[*ships[0], "lon", "lat"], *rows])
            return
        features = [
            {"type": "Feature", "geometry": {"type": "Point", "coordinates": position}, "properties": ship}
            for ship, position in zip(ships, positions, strict=True)
        ]
        file.write(json.dumps({"type": "FeatureCollection", "features": features}))


if __name__ == "__main__":
    main(*sys.argv[1:])
