import csv
import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from sarcfar import scene, simulate
from sarcfar.scene._ais.matching import assign_detections
from sarcfar.scene._ais.reports import KNOT, AisReports
from sarcfar.scene._ais.tracks import Tracks
from sarcfar.scene._georeferencing.acquisition import Acquisition, Grid, Swath
from tests.scene import synthetic
from tests.scene.synthetic import EARTH, SHIPS, UTM, utm_pixel_to_lonlat, write_raster

TIME = datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC)


def make_report_rows(mmsi, position, knots=0.0, course=0.0, time=TIME, seconds=(-400, -220, -40, 140, 320)):
    """Yield the CSV rows of a ship that is at `position` at `time`."""
    for elapsed in seconds:
        lon, lat, _ = EARTH.fwd(*position, course, knots * KNOT * elapsed)
        timestamp = time + timedelta(seconds=elapsed)
        yield f"{mmsi},{timestamp:%Y-%m-%dT%H:%M:%S.%f},{lat},{lon},{knots},{course},=SHIP {mmsi}"


def write_ais(path, *ships):
    path.write_text(
        "\n".join(["MMSI,BaseDateTime,LAT,LON,SOG,COG,VesselName", *(r for s in ships for r in s)])
    )
    return path


@pytest.fixture
def raster(tmp_path):
    return write_raster(tmp_path / "sea.tif", synthetic.simulate_sea_counts(), **UTM)


def detect_with_ais(raster, *ships, **options):
    ais = write_ais(raster.with_name("ais.csv"), *ships)
    return scene.detect_scene(raster, ais=[ais], **{"time": TIME, "land": "none"} | options)


def test_ships_are_classified_as_matched_dark_or_unseen(raster):
    first, second, _ = (utm_pixel_to_lonlat(ship.row, ship.col) for ship in SHIPS)
    empty, outside = utm_pixel_to_lonlat(250, 60), utm_pixel_to_lonlat(250, -200)
    result = detect_with_ais(
        raster,
        make_report_rows(1, first),
        make_report_rows(2, second, 20, 10),
        make_report_rows(3, empty),
        make_report_rows(4, outside),
    )
    assert [(ship.mmsi, ship.dark) for ship in result.ships] == [(1, False), (2, False), (None, True)]
    assert result.ships[1].vessel_name == "=SHIP 2"
    assert max(ship.ais_distance_m for ship in result.ships[:2]) < 15
    (unseen,) = result.unseen
    assert (unseen.mmsi, unseen.time) == (3, TIME)
    np.testing.assert_allclose((unseen.lon, unseen.lat), empty, atol=1e-6)


def test_ais_ship_matches_at_most_one_detection(tmp_path):
    ships = [simulate.Ship(100, 100, 12, 3, 0), simulate.Ship(100, 125, 12, 3, 0)]
    raster = write_raster(tmp_path / "sea.tif", synthetic.simulate_sea_counts(ships=ships), **UTM)
    result = detect_with_ais(raster, make_report_rows(1, utm_pixel_to_lonlat(100, 116)))
    assert [ship.dark for ship in sorted(result.ships, key=lambda ship: ship.lon)] == [True, False]


@pytest.mark.parametrize(
    ("position", "time", "options", "expected_note"),
    [
        (utm_pixel_to_lonlat(0, 0), TIME + timedelta(days=1), {}, "no report near"),
        (utm_pixel_to_lonlat(0, 0), TIME - timedelta(minutes=20), {}, "do not cover the time"),
        (utm_pixel_to_lonlat(0, 7000), TIME, {}, "do not cover the position"),
        ((-120, 33), TIME, {}, "no report near"),
        (utm_pixel_to_lonlat(0, 0), TIME, {"time": None}, "time is not known"),
    ],
)
def test_no_ship_is_dark_outside_ais_coverage(raster, position, time, options, expected_note):
    result = detect_with_ais(raster, make_report_rows(1, position, time=time), **options)
    assert [ship.dark for ship in result.ships] == [None] * 3
    assert expected_note in result.notes[-1]
    assert all(expected_note in ship.dark_reason for ship in result.ships)


def get_ship_positions():
    return [utm_pixel_to_lonlat(ship.row, ship.col) for ship in SHIPS]


def test_matched_row_has_the_ais_ship_data(raster):
    rows = [f"{row},IMO9307839,Cargo,208" for row in make_report_rows(1, get_ship_positions()[0], 8.5, 346)]
    header = "MMSI,BaseDateTime,LAT,LON,SOG,COG,VesselName,IMO,Ship type,Length"
    (path := raster.with_name("ais.csv")).write_text("\n".join([header, *rows]))
    table = scene.detect_scene(raster, ais=path, time=TIME, land="none").to_geodataframe()
    table = table[["ais_length_m", "ais_speed_kn", "ais_course_deg", "vessel_type", "imo"]]
    assert table.iloc[0].tolist() == [208, 8.5, 346, "Cargo", 9307839]
    assert table.iloc[1:].isna().all(axis=None)


@pytest.mark.parametrize("seconds", [(-2100, 1500), (-5400, 5400), (-3000,), (-6600, -3000)])
def test_anchored_ships_with_sparse_reports_are_matched(raster, seconds):
    first, second, _ = get_ship_positions()
    sparse_rows = make_report_rows(1, first, seconds=seconds)
    result = detect_with_ais(raster, sparse_rows, make_report_rows(2, second))
    assert [(ship.mmsi, ship.dark) for ship in result.ships] == [(1, False), (2, False), (None, True)]


def test_ship_that_stopped_transmitting_is_dark(raster):
    first, second, third = get_ship_positions()
    stopped = make_report_rows(1, first, seconds=range(-9000, -7000, 180))
    result = detect_with_ais(raster, stopped, make_report_rows(2, second), make_report_rows(3, third))
    assert [ship.dark for ship in result.ships] == [True, False, False]


def test_no_ship_is_dark_during_a_receiver_outage(raster):
    seconds = [*range(-3000, -900, 180), *range(900, 3000, 180)]
    result = detect_with_ais(raster, make_report_rows(1, get_ship_positions()[0], seconds=seconds))
    assert [ship.dark for ship in result.ships] == [False, None, None]
    assert "do not cover the time" in result.ships[1].dark_reason


def test_no_ship_is_dark_near_a_moving_ship_with_sparse_reports(raster):
    sparse_rows = make_report_rows(2, utm_pixel_to_lonlat(150, 700), 15, seconds=(-7000, 7000))
    result = detect_with_ais(raster, make_report_rows(1, get_ship_positions()[0]), sparse_rows)
    assert not any(ship.dark for ship in result.ships)
    assert "sparse reports" in result.notes[-1]


@pytest.mark.parametrize(("is_cropped", "expected_dark"), [(True, None), (False, True)])
def test_no_ship_is_dark_outside_the_exported_bounding_box(raster, is_cropped, expected_dark):
    """Three ships cross the export's western limit, 10 km east of the scene, at different times."""
    limit = utm_pixel_to_lonlat(0, 1300)
    rows = [
        row
        for mmsi in range(3)
        for row in make_report_rows(
            mmsi + 1, (limit[0] + mmsi / 200, limit[1]), 12, 270, seconds=range(-900, 900, 60)
        )
        if not is_cropped or float(row.split(",")[3]) > limit[0]
    ]
    anchored = make_report_rows(9, utm_pixel_to_lonlat(0, 1500), seconds=range(-900, 900, 60))
    assert [ship.dark for ship in detect_with_ais(raster, rows, anchored).ships] == [expected_dark] * 3


@pytest.mark.parametrize(("knots", "delay"), [(0, 0), (0, 90), (8, 3), (8, 60)])
def test_two_ships_with_one_mmsi_are_both_matched(raster, knots, delay):
    first, second, _ = get_ship_positions()
    seconds = np.arange(-400.0, 400, 180)
    result = detect_with_ais(
        raster,
        make_report_rows(1, first, knots, 346, seconds=seconds),
        make_report_rows(1, second, knots, 346, seconds=seconds + delay),
    )
    assert [(ship.mmsi, ship.vessel_name) for ship in result.ships] == [(1, None), (1, None), (None, None)]
    assert result.notes[-1] == "2 ships transmit MMSI 1" and not result.unseen


def test_ais_match_overrides_too_long_flag(tmp_path):
    ships = [simulate.Ship(100, 100, 60, 6, 0), simulate.Ship(200, 250, 60, 6, 0)]
    raster = write_raster(tmp_path / "sea.tif", synthetic.simulate_sea_counts(ships=ships), **UTM)
    result = detect_with_ais(raster, make_report_rows(1, utm_pixel_to_lonlat(100, 100)))
    assert [(ship.mmsi, ship.flags) for ship in result.ships] == [(1, ())]
    assert [(ship.flags, ship.dark) for ship in result.rejected] == [(("too_long",), None)]


def test_filtered_ships_keep_their_ais_match(raster):
    reports = [make_report_rows(mmsi, position) for mmsi, position in enumerate(get_ship_positions(), 1)]
    result = detect_with_ais(raster, *reports, min_length=440)
    assert (result.ships, result.unseen) == ([], ())
    assert [ship.mmsi for ship in result.filtered] == [1, 2, 3]


def test_ais_error_after_the_search_is_raised_after_writing_outputs(raster):
    ais, output = (
        write_ais(raster.with_name("ais.csv"), make_report_rows(1, (3, 50))),
        raster.with_name("a.csv"),
    )
    with pytest.raises(ValueError, match=r"ais\.csv: has no header"):
        scene.detect_scenes(
            raster, output, ais=ais, time=TIME, land="none", on_scene=lambda _: ais.write_text("")
        )
    with output.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["dark"], "has no header" in row["dark_reason"]) for row in rows] == [("", True)] * 3


def test_invalid_ais_file_raises_before_any_search(raster):
    raster.with_name("ais.csv").write_text("name,lon,lat\n")
    with pytest.raises(ValueError, match=r"ais\.csv: has no header"):
        scene.detect_scenes(raster, ais=[raster.with_name("ais.csv")], on_scene=pytest.fail)


@pytest.mark.parametrize("heading", [-14, 194])
def test_track_heading_is_inferred_for_a_raster_without_metadata(raster, heading):
    """A right-looking radar displaces an approaching ship forward along its track."""
    ships = []
    for mmsi, (ship, course) in enumerate(zip(SHIPS, (80, 260, 100), strict=True), 1):
        approach = -24 * KNOT * math.cos(math.radians(course - heading - 90)) * math.sin(math.radians(38))
        position = EARTH.fwd(*utm_pixel_to_lonlat(ship.row, ship.col), heading, -approach * 850e3 / 7500)[:2]
        ships.append(make_report_rows(mmsi, position, 24, course))
    result = detect_with_ais(raster, *ships)
    assert [ship.mmsi for ship in result.ships] == [1, 2, 3]
    assert max(ship.ais_distance_m for ship in result.ships) < 60


def make_tracks(*rows):
    ais_reports = AisReports()
    ais_reports.add_reports(*np.array(rows, float).T)
    return Tracks(ais_reports.sort_by_time())


def test_turning_ship_is_interpolated_along_its_arc():
    radius, speed = 1500.0, 10.0

    def make_report(seconds):
        angle = math.degrees(speed * seconds / radius)
        return 1, seconds, *EARTH.fwd(179.999, 10, angle, radius)[:2], speed / KNOT, angle + 90

    for seconds in (1, 45, 90, 170):
        fixes = make_tracks(make_report(1), make_report(181)).interpolate_fixes(np.array([seconds]))
        assert (
            EARTH.inv(fixes.lon[0], fixes.lat[0], *make_report(seconds)[2:4])[2] < 15
        )  # linear interpolation would be 260 m off


def test_faulty_fix_and_single_report_use_dead_reckoning():
    tracks = make_tracks((1, 1, 3, 50, 10, 0), (1, 200, 9, 58, 10, 0), (2, 1, 3, 50, 10, 0))
    fixes = tracks.interpolate_fixes(np.full(3, 61))
    assert fixes.mmsi.tolist() == [1, 1, 2]
    np.testing.assert_allclose(fixes.lat[::2], EARTH.fwd(3, 50, 0, 600 * KNOT)[1], atol=1e-6)
    np.testing.assert_allclose(fixes.lon, [3, 9, 3], atol=1e-6)


def test_assignment_is_globally_optimal_and_lengths_break_ties():
    unknown_lengths, zero_sigmas = np.full(2, np.nan), np.zeros(2)
    chain = assign_detections(
        np.array([0, 150j]), zero_sigmas, unknown_lengths, np.array([90j, 250j]), unknown_lengths, 1e9
    )
    assert chain.detection_indices.tolist() == [0, 1]
    tie = assign_detections(
        np.array([0, 100j]),
        zero_sigmas,
        np.array([30, 300]),
        50j + np.array([-60, 60]),
        np.array([280, 35]),
        1e9,
    )
    assert tie.detection_indices.tolist() == [1, 0]


def test_product_matching_uses_per_ship_time_and_azimuth_shift(tmp_path):
    radar, speed, ships = synthetic.Radar(), 7500.0, []
    slant = radar.compute_slant_range(200)
    incidence = math.acos(radar.ALTITUDE / slant)
    values = (slant, math.degrees(incidence), 10, math.sin(radar.heading), math.cos(radar.heading))
    grids = [Grid(np.zeros(1), np.zeros(1), np.full((1, 1), value)) for value in values]
    swath = Swath(Grid(np.zeros(1), np.zeros(1), np.zeros((1, 1))), 1700, 3e-3, 12)
    product = scene.open_scene(
        synthetic.write_product(tmp_path, {"VV": synthetic.simulate_sea_counts()}, radar)
    )
    # A long row interval makes each row's time significant in this small scene.
    product = replace(product, acquisition=Acquisition(0.055, speed, 0.1, (swath,), *grids), row_seconds=0.1)
    for mmsi, (ship, course) in enumerate(zip(SHIPS, (80, 260, 100), strict=True), 1):
        range_velocity = 24 * KNOT * math.sin(math.radians(course) - radar.heading) * math.sin(incidence)
        row = ship.row + slant * range_velocity / speed / 10
        ships.append(make_report_rows(mmsi, radar.lonlat(row, ship.col), 24, course, product.time_at(row)))
    result = scene.detect_scene(product, ais=[write_ais(tmp_path / "ais.csv", *ships)], land="none")
    assert [ship.mmsi for ship in result.ships] == [1, 2, 3]
    assert max(ship.ais_distance_m for ship in result.ships) < 30  # the shifts are about 700 m
