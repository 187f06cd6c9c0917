import re
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.interpolate import make_interp_spline

from sarcfar.scene import open_scene
from sarcfar.scene._formats.sentinel1_annotation import Annotation, parse_calibration
from sarcfar.scene._georeferencing.geoid import compute_sea_level
from tests.scene import synthetic
from tests.scene.synthetic import EARTH, Radar, rasterio

PIXELS = np.full((300, 400), 100, "u2")


@pytest.fixture
def product(tmp_path):
    return synthetic.write_product(tmp_path, {"VV": PIXELS})


def test_geoid_heights_match_reference_points():
    # Three of NGA's test points for EGM96, and its minimum.
    lons, lats = [269.779155, -54.978886, 102.448729, 78.8], [38.628155, -14.621217, 46.874319, 4.7]
    np.testing.assert_allclose(compute_sea_level(lons, lats), [-31.6, -3.0, -43.6, -107], atol=1)
    assert compute_sea_level(180, 10) == compute_sea_level(-180, 10) and compute_sea_level(0, 0, 12.5) == 12.5


def test_standalone_measurement_file_is_geolocated_like_its_product(tmp_path):
    radar = Radar()
    points = [
        rasterio.control.GroundControlPoint(*point)
        for point in radar.generate_control_points(PIXELS.shape, (0, 0))
    ]
    path = synthetic.write_raster(tmp_path / "s1a-iw-grd-vv-001.tiff", PIXELS, gcps=points, crs="EPSG:4326")
    for sea_height, distance_m in ((0, 0.1), (None, 10)):
        lonlat = open_scene(path, sea_height=sea_height).geo.lonlat(100, 200)
        assert EARTH.inv(*lonlat, *radar.lonlat(100, 200, sea_height))[2] < distance_m


def test_ghost_offset_and_resolution_follow_swath_parameters(product):
    acquisition, radar = open_scene(product).acquisition, Radar()
    cols = np.array([0, 199, 200, 399])
    prfs = np.array([1700, 1700, 1450, 1450])
    distance_m = radar.WAVELENGTH * np.vectorize(radar.compute_slant_range)(cols) * prfs / (2 * radar.SPEED)
    np.testing.assert_allclose(
        acquisition.compute_ghost_offset(150, cols), [distance_m / 10, 0 * cols], rtol=1e-3
    )
    track_deg = np.degrees(np.arctan2(acquisition.track_east(150, 0), acquisition.track_north(150, 0))) % 360
    assert track_deg == pytest.approx(348, abs=0.1)
    incidence = np.arctan(radar.NEAR / radar.ALTITUDE)
    assert acquisition.incidence_deg(0, 0) == pytest.approx(np.degrees(incidence), abs=0.2)
    # Without a window, the width of the impulse response is 0.886 / bandwidth.
    expected = (0.886 / 300 / 1.5e-3 * 10, 0.886 * 3e8 / 2 / 14e6 / np.sin(incidence))
    assert acquisition.compute_resolution(0, 0) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("heading", [-12, 193])
@pytest.mark.parametrize("velocity", [(8, 0), (-3, 9)])
def test_moving_ship_is_imaged_at_its_minimum_range(tmp_path, heading, velocity):
    radar = Radar(heading=heading)
    acquisition = open_scene(synthetic.write_product(tmp_path, {"VV": PIXELS}, radar)).acquisition
    sin, cos = np.sin(radar.heading), np.cos(radar.heading)
    along, across = velocity[0] * sin + velocity[1] * cos, velocity[0] * cos - velocity[1] * sin
    times = np.linspace(-0.2, 0.2, 40001)
    ranges = np.hypot((radar.SPEED - along) * times, radar.NEAR + 1000 + across * times)
    expected_offset = radar.SPEED * times[ranges.argmin()] / 10
    assert acquisition.compute_motion_offset(150, 100, *velocity) == pytest.approx(
        (expected_offset, 0), rel=0.01, abs=0.1
    )


def test_cross_section_uses_interpolated_calibration(product):
    assert open_scene(product).cross_section(1.0, 0, 0) is None
    vectors = "".join(
        f"<calibrationVector><line>{line}</line><pixel>{cols}</pixel><sigmaNought>{gains}</sigmaNought>"
        "</calibrationVector>"
        for line, cols, gains in [(-50, "0 399", "500 500"), (350, "0 100 399", "500 600 700")]
    )
    (directory := product / "annotation" / "calibration").mkdir()
    (directory / f"calibration-{next(product.glob('annotation/*.xml')).name}").write_text(
        f"<calibration><calibrationVectorList>{vectors}</calibrationVectorList></calibration>"
    )
    areas = open_scene(product).cross_section([1e6, 1e6], [150, 150], [0, 100])
    np.testing.assert_allclose(areas, 1e6 * 100 / np.array([500, 550]) ** 2, rtol=0.03)


@pytest.mark.filterwarnings("error")
def test_corrupt_annotation_gives_finite_geometry_or_named_error(product):
    path = next(product.glob("annotation/*.xml"))
    text, rng, rejected_count = path.read_text(), np.random.default_rng(0), 0
    value_spans = {match[1]: match.span(2) for match in re.finditer(r"<(\w+)>([^<\s][^<]*)</", text)}
    for start, stop in value_spans.values():
        for value in rng.choice(
            ["", "x", "0", "-1", "nan", "1e308", "1e-308", "1 2", "9" * 30], 3, replace=False
        ):
            path.write_text(text[:start] + value + text[stop:])
            try:
                scene = open_scene(product)
            except ValueError as error:
                rejected_count += "annotation" in str(error)
            else:
                assert np.isfinite(scene.geo.lonlat(5, 5)).all() and scene.time_at(299)
                assert (
                    scene.acquisition is None
                    or np.isfinite(scene.acquisition.compute_ghost_offset(5, 5)).all()
                )
    assert rejected_count > 30


def test_real_annotation_geometry_matches_fm_rate_and_beta_nought(real_data):
    for product in real_data.glob("safe/*.SAFE"):
        path = min(product.glob("annotation/*.xml"))
        root = ElementTree.parse(path).getroot()
        annotation = Annotation(root)
        acquisition = annotation.build_acquisition(annotation.build_geolocator(None))
        rates = root.findall(".//azimuthFmRate")
        rate, row = rates[len(rates) // 2], annotation.shape[0] / 2
        cols = np.linspace(0, annotation.shape[1] - 1, 7)
        delays = 2 * acquisition.slant_range(row, cols) / 299_792_458 - float(rate.findtext("t0"))
        fm_rate = np.polyval(np.array(rate.findtext("azimuthFmRatePolynomial").split()[::-1], float), delays)
        expected = acquisition.get_prf(row, cols) / -fm_rate / annotation.interval
        np.testing.assert_allclose(acquisition.compute_ghost_offset(row, cols)[0], expected, rtol=0.01)
        if "_IW_" in product.name:  # ESA's figures are 20 x 22 m
            assert len(set(acquisition.get_prf(row, cols))) == 3
            assert acquisition.compute_resolution(row, cols[3]) == pytest.approx((22.5, 20.3), rel=0.1)
        calibration = ElementTree.parse(path.parent / "calibration" / f"calibration-{path.name}").getroot()
        beta_nought = float(calibration.findtext(".//betaNought").split()[0]) ** -2
        sines = np.sin(np.radians(acquisition.incidence_deg(row, cols)))
        np.testing.assert_allclose(parse_calibration(calibration)(row, cols), beta_nought * sines, rtol=0.02)


def test_real_product_geolocation_matches_orbit(real_data):
    """A sea pixel is at zero Doppler at its row's time, and at its column's slant range."""
    for product in real_data.glob("safe/*.SAFE"):
        root = ElementTree.parse(min(product.glob("annotation/*.xml"))).getroot()
        annotation, start = Annotation(root), np.datetime64(root.findtext(".//productFirstLineUtcTime"))

        def parse_seconds(records, name, start=start):
            return [(np.datetime64(r.findtext(name)) - start) / np.timedelta64(1, "s") for r in records]

        states, conversions = (
            root.findall(".//orbitList/orbit"),
            root.findall(".//coordinateConversionList/*"),
        )
        positions = [[float(state.findtext(f"position/{axis}")) for axis in "xyz"] for state in states]
        orbit = make_interp_spline(parse_seconds(states, "time"), positions, k=5)
        rows, cols = np.random.default_rng(0).uniform(0, annotation.shape, (100, 2)).T
        lons, lats = annotation.build_geolocator(None).lonlat(rows, cols)
        to_xyz = synthetic.pyproj.Transformer.from_crs(4979, 4978, always_xy=True).transform
        times = rows * annotation.interval
        line_of_sight = np.transpose(to_xyz(lons, lats, compute_sea_level(lons, lats))) - orbit(times)
        along_track_error = (line_of_sight * orbit(times, 1)).sum(axis=1) / np.linalg.norm(
            orbit(times, 1), axis=1
        )
        terms = [np.array(record.findtext("grsrCoefficients").split()[::-1], float) for record in conversions]
        ranges = [
            np.interp(
                time,
                parse_seconds(conversions, "azimuthTime"),
                [np.polyval(coefficients, 10 * col) for coefficients in terms],
            )
            for time, col in zip(times, cols, strict=True)
        ]
        assert (
            abs(along_track_error).max() < 10
            and abs(np.linalg.norm(line_of_sight, axis=1) - ranges).max() < 10
        )
