"""Where a Sentinel-1 GRD product shows a place, from its orbit alone; and simulated ships put there.

It shares only the geoid with sarcfar's geolocation, which uses the control points and not the orbit.
"""

import shutil
from xml.etree import ElementTree

import numpy as np
import pyproj
import rasterio
from scipy.interpolate import make_interp_spline
from scipy.optimize import brentq

from sarcfar import simulate
from sarcfar.scene._georeferencing.geoid import compute_sea_level

EARTH = pyproj.Geod(ellps="WGS84")
PATCH = 256


class Orbit:
    """The range-Doppler equations of one annotation file."""

    def __init__(self, annotation):
        root = ElementTree.parse(annotation).getroot()
        start = np.datetime64(root.findtext(".//productFirstLineUtcTime"))

        def read_seconds(element, name):
            return (np.datetime64(element.findtext(name)) - start) / np.timedelta64(1, "s")

        self.shape = int(root.findtext(".//numberOfLines")), int(root.findtext(".//numberOfSamples"))
        self.interval = float(root.findtext(".//azimuthTimeInterval"))
        self.spacing = float(root.findtext(".//rangePixelSpacing"))
        states = root.findall(".//orbitList/orbit")
        positions = [[float(state.findtext(f"position/{axis}")) for axis in "xyz"] for state in states]
        self.position = make_interp_spline([read_seconds(state, "time") for state in states], positions, k=5)
        self.conversions = [
            (
                read_seconds(c, "azimuthTime"),
                float(c.findtext("sr0")),
                np.array(c.findtext("srgrCoefficients").split(), float),
            )
            for c in root.findall(".//coordinateConversionList/coordinateConversion")
        ]
        names = ("line", "pixel", "longitude", "latitude", "height")
        self.grid = np.array(
            [[float(p.findtext(name)) for name in names] for p in root.iter("geolocationGridPoint")]
        )
        self._to_xyz = pyproj.Transformer.from_crs(4979, 4978, always_xy=True).transform

    def compute_pixel(self, lon, lat, height=None):
        """The (row, col) at which the product shows a point `height` above the ellipsoid, or on the sea."""
        height = float(compute_sea_level(lon, lat, height))
        point = np.array(self._to_xyz(lon, lat, height))
        time = brentq(lambda t: (point - self.position(t)) @ self.position(t, 1), -20, 50)
        slant = np.linalg.norm(point - self.position(time))
        ground_ranges = [np.polyval(terms[::-1], slant - near) for _, near, terms in self.conversions]
        return time / self.interval, np.interp(
            time, [c[0] for c in self.conversions], ground_ranges
        ) / self.spacing


def write_product_with_ships(source, directory, count, seed=0):
    """Copy a product's metadata, and give it a sparse image with ships all over it, at sea level.

    Returns the copy, and each ship's longitude, latitude and axis from true north.
    """
    annotation = sorted(source.glob("annotation/*.xml"))[-1]
    product = directory / source.name
    for name in ("annotation", "measurement"):
        (product / name).mkdir(parents=True)
    shutil.copyfile(annotation, product / "annotation" / annotation.name)
    shutil.copyfile(source / "manifest.safe", product / "manifest.safe")
    orbit, rng, truth, used_centers = Orbit(annotation), np.random.default_rng(seed), [], []
    profile = {
        "height": orbit.shape[0],
        "width": orbit.shape[1],
        "count": 1,
        "dtype": "uint16",
        "sparse_ok": True,
    }
    points = [rasterio.control.GroundControlPoint(*point) for point in orbit.grid]
    image = product / "measurement" / f"{annotation.stem}.tiff"
    with rasterio.open(
        image, "w", gcps=points, crs="EPSG:4326", tiled=True, compress="zstd", **profile
    ) as out:
        while len(truth) < count:
            lon, lat = rng.uniform(orbit.grid[:, 2:4].min(axis=0), orbit.grid[:, 2:4].max(axis=0))
            center, axis = np.array(orbit.compute_pixel(lon, lat)), rng.uniform(0, 180)
            top, left = corner = center.astype(int) - PATCH // 2
            if (corner < 0).any() or (corner + PATCH > orbit.shape).any():
                continue
            if any(abs(center - other).max() < PATCH for other in used_centers):
                continue
            row_step, col_step = orbit.compute_pixel(*EARTH.fwd(lon, lat, axis, 100)[:2]) - center
            ship = simulate.Ship(*(center - corner), 20, 4, np.degrees(np.arctan2(col_step, -row_step)) % 180)
            sea = simulate.sea((PATCH, PATCH), [ship], looks=4.4, correlated=True, seed=rng)
            out.write(simulate.to_uint16(sea.image), 1, window=((top, top + PATCH), (left, left + PATCH)))
            truth.append((lon, lat, axis))
            used_centers.append(center)
    return product, np.array(truth)
