import functools
import pickle

import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator

from sarcfar import simulate
from sarcfar.scene import Options, detect_scene, open_scene
from sarcfar.scene._georeferencing.geolocation import SplineGeolocator, create_tangent_plane
from tests.scene import synthetic
from tests.scene.synthetic import EARTH, SHIPS, Radar, pyproj, rasterio

Affine = rasterio.Affine
NO_LAND = Options(land="none")


def assert_geolocated(ships, lonlat, tolerance_m):
    """Check centres, axes and lengths against `lonlat`, which maps (row, col) to (longitude, latitude)."""
    synthetic.assert_detected(ships)
    for ship, truth in zip(ships, SHIPS, strict=True):
        angle = np.radians(truth.axis_deg)
        half = np.array([-np.cos(angle), np.sin(angle)]) * truth.length_px / 2
        centre = np.array([truth.row, truth.col])
        bearing, _, length = EARTH.inv(*lonlat(*centre - half), *lonlat(*centre + half))
        assert EARTH.inv(ship.lon, ship.lat, *lonlat(*centre))[2] < tolerance_m and -180 <= ship.lon <= 180
        assert abs((ship.axis_deg - bearing + 90) % 180 - 90) < 3 and 0 <= ship.axis_deg < 180
        assert ship.length_m / ship.detection.length_px == pytest.approx(length / truth.length_px, rel=0.03)


MAPS = {
    "UTM far from its meridian": (32633, Affine(10, 0, 250_000, 0, -10, 8_300_000)),
    "rotated": (32631, Affine.translation(5e5, 6.1e6) @ Affine.rotation(40) @ Affine.scale(10, -10)),
    "south up": (32631, Affine(10, 0, 5e5, 0, 10, 6.1e6)),
    "degrees at 60 north": (4326, Affine(1e-4, 0, 2, 0, -1e-4, 60)),
    "degrees across 180": (4326, Affine(1e-4, 0, 179.98, 0, -1e-4, -10)),
    "UTM across 180": (32660, Affine(10, 0, 831_900, 0, -10, 100_000)),
    "Mercator across 180": (3857, Affine(20, 0, 20_033_000, 0, -20, 8_400_000)),
    "polar": (3413, Affine(10, 0, 200_000, 0, -10, 300_000)),
    "US feet": (2229, Affine(33, 0, 6.3e6, 0, -33, 1.5e6)),
}


@pytest.mark.parametrize(("code", "transform"), MAPS.values(), ids=MAPS)
def test_projected_raster_geolocates_ships_in_any_crs(tmp_path, code, transform):
    path = synthetic.write_raster(
        tmp_path / "a.tif", synthetic.simulate_sea_counts(), crs=f"EPSG:{code}", transform=transform
    )
    wgs84_transformer = pyproj.Transformer.from_crs(code, 4326, always_xy=True).transform
    ships = detect_scene(path, NO_LAND).ships
    assert_geolocated(ships, lambda row, col: wgs84_transformer(*transform @ (col + 0.5, row + 0.5)), 6)
    positions = open_scene(path).geo.rowcol([ship.lon for ship in ships], [ship.lat for ship in ships])
    np.testing.assert_allclose(np.transpose(positions), synthetic.get_positions(ships), atol=1e-3)


RADARS = {
    "ascending": Radar(),
    "descending": Radar(heading=193),
    "across 180": Radar(179.98, -10),
    "at the pole": Radar(10, 89.99),
}


@pytest.mark.parametrize("radar", RADARS.values(), ids=RADARS)
def test_product_with_elevated_control_points_geolocates_ships_at_sea_level(tmp_path, radar):
    product = synthetic.write_product(tmp_path, {"VV": synthetic.simulate_sea_counts()}, radar)
    ships = detect_scene(product, NO_LAND).ships
    if radar is RADARS["at the pole"]:  # where the direction of north varies within a ship's length
        assert (
            max(
                EARTH.inv(s.lon, s.lat, *radar.lonlat(t.row, t.col))[2]
                for s, t in zip(ships, SHIPS, strict=True)
            )
            < 6
        )
    else:
        assert_geolocated(ships, radar.lonlat, 6)


def test_sea_height_option_shifts_positions(tmp_path):
    product = synthetic.write_product(tmp_path, {"VV": synthetic.simulate_sea_counts()})
    ships = detect_scene(product, Options(land="none", sea_height=60)).ships
    assert_geolocated(ships, lambda row, col: Radar().lonlat(row, col, 60), 6)


@pytest.mark.parametrize("max_height", [0, 1800])
@pytest.mark.parametrize("radar", [Radar(), Radar(179.98, -10)], ids=["plain", "across 180"])
def test_tiff_with_control_points_geolocates_ships(tmp_path, radar, max_height):
    gcp_type = rasterio.control.GroundControlPoint
    points = [
        gcp_type(row + 0.5, col + 0.5, *coordinates)
        for row, col, *coordinates in radar.generate_control_points((300, 400), (0, max_height))
    ]
    path = synthetic.write_raster(
        tmp_path / "a.tif", synthetic.simulate_sea_counts(), gcps=points, crs="EPSG:4326"
    )
    # Control points of equal height do not determine the shift per metre of height.
    lonlat = functools.partial(radar.lonlat, height=None if max_height else 0)
    assert_geolocated(detect_scene(path, NO_LAND).ships, lonlat, 12)


def test_uncorrectable_height_adds_note_and_collinear_points_are_rejected(tmp_path):
    gcp_type, pixels = rasterio.control.GroundControlPoint, simulate.to_uint16(simulate.clutter((50, 50)))
    corners = [gcp_type(row, col, col / 1e4, -row / 1e4, 900) for row in (0, 50) for col in (0, 50)]
    high = synthetic.write_raster(tmp_path / "high.tif", pixels, gcps=corners, crs="EPSG:4326")
    assert "900 m high" in open_scene(high).notes[0]
    with pytest.raises(ValueError, match=r"line\.tif: .*three that are not collinear"):
        open_scene(synthetic.write_raster(tmp_path / "line.tif", pixels, gcps=corners[:2], crs="EPSG:4326"))


def test_transform_without_crs_gives_no_positions(tmp_path):
    result = detect_scene(
        synthetic.write_raster(
            tmp_path / "a.tif", synthetic.simulate_sea_counts(), transform=synthetic.UTM["transform"]
        )
    )
    assert [ship.lon for ship in result.ships] == [None] * 3 and "no CRS" in result.notes[0]


def test_control_point_interpolation_matches_thin_plate_spline():
    rng = np.random.default_rng(0)
    pixels, queries = rng.uniform(0, 2000, (2, 40)), rng.uniform(-500, 2500, (2, 100))
    lonlats = pixels[::-1] * 1e-4 + [[3], [55]] + rng.normal(0, 1e-4, pixels.shape)
    geo = pickle.loads(pickle.dumps(SplineGeolocator((2000, 2000), tuple(pixels), tuple(lonlats))))
    plane = create_tangent_plane(*lonlats)
    expected = RBFInterpolator(pixels.T, np.column_stack(plane(*lonlats)), kernel="thin_plate_spline")
    np.testing.assert_allclose(plane(*geo.lonlat(*queries)), expected(queries.T).T, rtol=0, atol=1e-3)


def test_contradictory_control_points_raise_without_printing(capfd):
    rows, cols = np.array([[0, 0, 90, 90, 40], [0, 90, 0, 90, 50]], float)
    lons, lats = 3 + cols * 1e-4, 55 - rows * 1e-4
    lons[4], lats[4] = lons[0], lats[0]
    with pytest.raises(ValueError, match="contradict"):
        SplineGeolocator((100, 100), (rows, cols), (lons, lats))
    assert capfd.readouterr() == ("", "")
