"""A real Sentinel-1 product's geometry, filled with simulated sea, ships and their azimuth ghosts.

The ghosts' places come from the annotation's azimuth FM rates, which sarcfar's own reader does not use.
"""

import shutil
from xml.etree import ElementTree

import numpy as np
import rasterio
from scipy import ndimage

from sarcfar import simulate

PATCH, STRIP = 96, 1024


def compute_ghost_row_offsets(root, cols):
    """How many rows from a source in each column its ghosts lie: PRF over the Doppler rate, in time."""
    points = [p for p in root.iter("geolocationGridPoint") if p.findtext("line") == "0"]
    pixels, delays = ([float(p.findtext(name)) for p in points] for name in ("pixel", "slantRangeTime"))
    delay = np.interp(cols, pixels, delays)
    prfs = {d.findtext("swath"): float(d.findtext("prf")) for d in root.iter("downlinkInformation")}
    prf = np.zeros(len(cols))
    for merge in root.iter("swathMerge"):
        prf[cols >= int(merge.findtext(".//firstRangeSample"))] = prfs[merge.findtext("swath")]
    rates = list(root.iter("azimuthFmRate"))
    origins = np.array([float(rate.findtext("t0")) for rate in rates])
    doppler_rate = np.empty(len(cols))
    for k, column_delay in enumerate(delay):
        nearest = np.argmin(np.where(origins <= column_delay + 1e-6, column_delay - origins, 1))
        terms = np.array(rates[nearest].findtext("azimuthFmRatePolynomial").split(), float)
        doppler_rate[k] = np.polyval(terms[::-1], column_delay - origins[nearest])
    return prf / abs(doppler_rate) / float(root.findtext(".//azimuthTimeInterval"))


def write_product_with_ghosts(source, directory, count=1000, seed=0):
    """Copy a product's metadata, and give it a whole image. Return the copy, the ships and the ghosts.

    Every ship, of 14 to 42 dB, has a ghost on each side that is 20 to 30 dB down, defocused along the track
    and moved by up to three pixels in range.
    """
    annotation = sorted(source.glob("annotation/*.xml"))[-1]
    product, root = directory / source.name, ElementTree.parse(annotation).getroot()
    for name in ("annotation", "measurement"):
        (product / name).mkdir(parents=True)
    shutil.copyfile(annotation, product / "annotation" / annotation.name)
    shutil.copyfile(source / "manifest.safe", product / "manifest.safe")
    height, width = int(root.findtext(".//numberOfLines")), int(root.findtext(".//numberOfSamples"))
    rng = np.random.default_rng(seed)
    ships = simulate.random_ships(
        (height - 2 * PATCH, width - 2 * PATCH), count, contrast_db=(14, 42), seed=rng
    )
    positions = np.array([(ship.row, ship.col) for ship in ships]).round().astype(int) + PATCH

    sea = simulate.to_uint16(simulate.clutter((STRIP, width), looks=4.4, correlated=True, seed=rng), 30)
    image, ghosts = np.resize(sea, (height, width)), []

    def add_echo(echo, row, col):
        window = image[row - PATCH // 2 : row + PATCH // 2, col - PATCH // 2 : col + PATCH // 2]
        window[:] = simulate.to_uint16((window / 30) ** 2 + echo, 30)

    for ship, (row, col), rows in zip(
        ships, positions, compute_ghost_row_offsets(root, positions[:, 1]), strict=True
    ):
        centered = simulate.Ship(
            PATCH / 2, PATCH / 2, ship.length_px, ship.width_px, ship.axis_deg, ship.contrast_db
        )
        echoes = np.zeros((3, PATCH, PATCH))
        for echo in echoes:
            simulate.add_ship(echo, centered, seed=rng)
        add_echo(echoes[0], row, col)
        for echo, sign in zip(echoes[1:], (-1, 1), strict=True):
            ghost = round(row + sign * rows), col + rng.integers(0, 4)
            if PATCH < ghost[0] < height - PATCH:
                blurred = ndimage.gaussian_filter1d(echo, rng.uniform(0.1, 3), axis=0)
                add_echo(blurred * 10 ** (-rng.uniform(20, 30) / 10), *ghost)
                ghosts.append(ghost)

    names = ("line", "pixel", "longitude", "latitude", "height")
    points = [
        rasterio.control.GroundControlPoint(*(float(point.findtext(name)) for name in names))
        for point in root.iter("geolocationGridPoint")
    ]
    profile = {"height": height, "width": width, "count": 1, "dtype": "uint16", "crs": "EPSG:4326"}
    with rasterio.open(
        product / "measurement" / f"{annotation.stem}.tiff", "w", gcps=points, **profile
    ) as out:
        out.write(image, 1)
    return product, positions, np.array(ghosts)
