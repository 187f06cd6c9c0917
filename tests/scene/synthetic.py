"""Synthetic rasters, vector files and Sentinel-1 products with known ground truth."""

import json
import math
import warnings
import zipfile

import numpy as np
import pytest

from sarcfar import simulate
from sarcfar.scene import Window
from sarcfar.scene._georeferencing.geoid import compute_sea_level

rasterio = pytest.importorskip("rasterio")
pyproj = pytest.importorskip("pyproj")

EARTH = pyproj.Geod(ellps="WGS84")
UTM = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 6_100_000)}  # the North Sea
SHIPS = [
    simulate.Ship(60, 70, 20, 4, 30),
    simulate.Ship(128, 256, 30, 5, 120),
    simulate.Ship(230, 330, 12, 3, 90),
]
PRODUCT = "S1A_IW_GRDH_1SDV_20240102T030405_20240102T030430_051234_063ABC_1F2E"


def simulate_sea_power(shape=(300, 400), ships=SHIPS, seed=0):
    return simulate.sea(shape, ships, looks=4.4, correlated=True, seed=seed).image


def simulate_sea_counts(**arguments):
    return simulate.to_uint16(simulate_sea_power(**arguments))


def get_positions(ships):
    """Return the sorted (row, col) of simulated ships, detections or located ships."""
    ships = [getattr(ship, "detection", ship) for ship in ships]
    return np.array(sorted((ship.row, ship.col) for ship in ships)).reshape(-1, 2)


def assert_detected(ships, expected=SHIPS):
    np.testing.assert_allclose(get_positions(ships), get_positions(expected), atol=1.5)


def utm_pixel_to_lonlat(row, col):
    x, y = 500_000 + 10 * (col + 0.5), 6_100_000 - 10 * (row + 0.5)
    return pyproj.Transformer.from_crs(32631, 4326, always_xy=True).transform(x, y)


def write_raster(path, pixels, names=(), tags=None, units=None, scales=None, **profile):
    bands = pixels.reshape(-1, *pixels.shape[-2:])
    size = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, "w", **{"driver": "GTiff", "dtype": bands.dtype} | size | profile) as out:
            out.update_tags(**tags or {})
            for number, name in enumerate(names, 1):
                out.set_band_description(number, name)
            if units:
                out.units = units
            if scales:
                out.scales = scales
            out.write(bands)
    return path


def write_geojson(path, *geometries, crs=None):
    features = [{"type": "Feature", "properties": {}, "geometry": geometry} for geometry in geometries]
    crs_member = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    path.write_text(json.dumps({"type": "FeatureCollection", **crs_member, "features": features}))
    return path


def make_pixel_ring(top, bottom, left, right):
    """Return a pixel rectangle of the UTM scene as a ring of (longitude, latitude)."""
    corners = [(top, left), (top, right), (bottom, right), (bottom, left), (top, left)]
    return [list(utm_pixel_to_lonlat(row - 0.5, col - 0.5)) for row, col in corners]


class Radar:
    """A radar 700 km above a flat Earth, flying along `heading` and looking right, with 10 m pixels."""

    ALTITUDE, NEAR, SPEED, WAVELENGTH = 700e3, 450e3, 7600.0, 299_792_458 / 5.405e9

    def __init__(self, lon=-30.0, lat=40.0, heading=-12.0):
        self.plane = pyproj.Proj(proj="aeqd", lon_0=lon, lat_0=lat, ellps="WGS84")
        self.heading = math.radians(heading)

    def compute_slant_range(self, col):
        return math.hypot(self.NEAR + 10 * col, self.ALTITUDE)

    def lonlat(self, row, col, height=None):
        """Return a pixel's (longitude, latitude) at the ellipsoidal `height`, by default at sea level."""
        if height is None:
            height = float(compute_sea_level(*self.lonlat(row, col, 0)))
        ground_range = (
            math.sqrt(self.compute_slant_range(col) ** 2 - (self.ALTITUDE - height) ** 2) - self.NEAR
        )
        sin, cos = math.sin(self.heading), math.cos(self.heading)
        return self.plane(
            10 * row * sin + ground_range * cos, 10 * row * cos - ground_range * sin, inverse=True
        )

    def generate_control_points(self, shape, heights=(0, 1800)):
        """Yield (row, col, lon, lat, height) of control points at random `heights`."""
        rng = np.random.default_rng(0)
        for row in np.linspace(0, shape[0] - 1, 5).round():
            for col in np.linspace(0, shape[1] - 1, 11).round():
                height = rng.uniform(*heights)
                yield row, col, *self.lonlat(row, col, height), height

    def build_swath_xml(self, shape):
        """Return the XML records of two swaths that meet at the middle column."""
        downlink = merges = processing = ""
        for name, prf, first_col in (("IW1", 1700, 0), ("IW2", 1450, shape[1] // 2)):
            downlink += f"<downlinkInformation><swath>{name}</swath><prf>{prf}</prf></downlinkInformation>"
            merges += f"""<swathMerge><swath>{name}</swath><swathBoundsList><swathBounds>
                <firstAzimuthLine>0</firstAzimuthLine><lastAzimuthLine>{shape[0] - 1}</lastAzimuthLine>
                <firstRangeSample>{first_col}</firstRangeSample></swathBounds></swathBoundsList></swathMerge>"""
            processing += f"""<swathProcParams><swath>{name}</swath>
                <rangeProcessing><lookBandwidth>14e6</lookBandwidth></rangeProcessing>
                <azimuthProcessing><lookBandwidth>300</lookBandwidth></azimuthProcessing></swathProcParams>"""
        return f"""<generalAnnotation>
            <productInformation><radarFrequency>5.405e9</radarFrequency></productInformation>
            <downlinkInformationList>{downlink}</downlinkInformationList>
            <orbitList><orbit><velocity><x>0</x><y>0</y><z>{self.SPEED}</z></velocity></orbit></orbitList>
            </generalAnnotation><swathMerging><swathMergeList>{merges}</swathMergeList></swathMerging>
            <swathProcParamsList>{processing}</swathProcParamsList>"""

    def build_annotation_xml(self, shape, product_type="GRD", heights=(0, 1800)):
        points = "".join(
            "<geolocationGridPoint>"
            f"<slantRangeTime>{self.compute_slant_range(col) * 2 / 299_792_458}</slantRangeTime>"
            f"<line>{row}</line><pixel>{col}</pixel><latitude>{lat}</latitude><longitude>{lon}</longitude>"
            f"<height>{height}</height><incidenceAngle>"
            f"{math.degrees(math.acos((self.ALTITUDE - height) / self.compute_slant_range(col)))}"
            "</incidenceAngle></geolocationGridPoint>"
            for row, col, lon, lat, height in self.generate_control_points(shape, heights)
        )
        header = f"<adsHeader><productType>{product_type}</productType></adsHeader>"
        return f"""<product>{header}{self.build_swath_xml(shape)}
            <imageAnnotation><imageInformation>
            <productFirstLineUtcTime>2024-01-02T03:04:05.000000</productFirstLineUtcTime>
            <azimuthTimeInterval>1.5e-03</azimuthTimeInterval>
            <rangePixelSpacing>1e+01</rangePixelSpacing><azimuthPixelSpacing>1e+01</azimuthPixelSpacing>
            <numberOfSamples>{shape[1]}</numberOfSamples><numberOfLines>{shape[0]}</numberOfLines>
            </imageInformation></imageAnnotation>
            <geolocationGrid><geolocationGridPointList>{points}</geolocationGridPointList></geolocationGrid>
            </product>"""


def write_product(directory, bands, radar=None, product_type="GRD"):
    """Write `bands`, {polarisation: pixels}, as a SAFE directory."""
    product = directory / f"{PRODUCT}.SAFE"
    (product / "annotation").mkdir(parents=True)
    (product / "manifest.safe").write_text("<manifest/>")
    for number, (polarisation, pixels) in enumerate(bands.items(), 1):
        stem = f"s1a-iw-grd-{polarisation.lower()}-20240102t030405-20240102t030430-051234-063abc-00{number}"
        (product / "annotation" / f"{stem}.xml").write_text(
            (radar or Radar()).build_annotation_xml(pixels.shape, product_type)
        )
        write_raster(product / "measurement" / f"{stem}.tiff", pixels)
    return product


def zip_product(product, method=zipfile.ZIP_DEFLATED):
    path = product.with_suffix(".zip")
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(product.rglob("*")):
            archive.write(file, file.relative_to(product.parent))
    return path


def read_all_bands(scene):
    """Return the physical values of all bands of `scene`, as (C, H, W)."""
    return np.stack([pixels for pixels, _ in scene.read(Window.from_shape(scene.shape))])
