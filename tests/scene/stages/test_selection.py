"""Output filters and duplicate removal select rows, and never change them."""

import dataclasses
import functools
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from sarcfar import scene, simulate
from sarcfar.scene._ships import accept_ship
from sarcfar.simulate import Ship
from tests.scene.stages.test_stages import ACQUISITION, GHOST_ROWS, make_ghost
from tests.scene.synthetic import UTM, assert_detected, make_pixel_ring, rasterio, write_geojson, write_raster

shapely = pytest.importorskip("shapely")

TIME = datetime(2024, 6, 1, 6, 10, tzinfo=UTC)
SHAPE, LAND_COLS = (1100, 700), 40


def make_polygon(top, bottom, left, right):
    return shapely.Polygon(make_pixel_ring(top, bottom, left, right))


def write_ais(path, ships):
    rows = [
        f"{244000100 + k},{TIME + timedelta(seconds=offset):%FT%T},{ship.lat},{ship.lon},0,0"
        for k, ship in enumerate(ships)
        for offset in (-90, 90)
    ]
    path.write_text("\n".join(["MMSI,BaseDateTime,LAT,LON,SOG,COG", *rows]))
    return path


@pytest.fixture(scope="module", params=["raster", "product"])
def detect_ships(request, tmp_path_factory):
    """Return `detect_scene` bound to a coast with ships, their ghosts, and AIS for every second ship."""
    directory = tmp_path_factory.mktemp("selection")
    sources = [Ship(40 + 173 * k % 400, 110 + 75 * k, 8 + 3 * k, 4, 25 * k, 38) for k in range(8)]
    ghosts = [make_ghost(ship, GHOST_ROWS) for ship in sources]
    boats = [Ship(1000 + 9 * k, 120 + 110 * k, 6 + 4 * k, 3, 40 * k, 13 + 3 * k) for k in range(5)]
    power = simulate.sea(SHAPE, [*sources, *ghosts, *boats], looks=4.4).image
    path = write_raster(directory / "a.tif", simulate.to_uint16(power, 30), **UTM)
    source = scene.open_scene(path, time=TIME)
    if request.param == "product":
        source = dataclasses.replace(source, acquisition=ACQUISITION)
    ring = make_pixel_ring(-500, 2000, -500, LAND_COLS)
    land = write_geojson(directory / "land.geojson", {"type": "Polygon", "coordinates": [ring]})
    detect = functools.partial(scene.detect_scene, source, land=land, keep_rejected=True)
    result = detect()
    assert_detected(result.rejected, ghosts)
    transmitting = [ship for ship in result.ships if not ship.is_rejected][::2]
    return functools.partial(detect, ais=write_ais(directory / "ais.csv", transmitting))


@pytest.mark.parametrize("seed", range(10))
def test_random_filters_select_unchanged_rows(detect_ships, seed):
    rng, unfiltered = np.random.default_rng(seed), detect_ships()
    assert sum(ship.mmsi is not None for ship in unfiltered.ships) == 7

    def draw_box():
        top, left = rng.integers(0, 750), rng.integers(0, 350)
        return top, top + rng.integers(200, 600), left, left + rng.integers(200, 600)

    def is_inside(ship, top, bottom, left, right):
        return top <= ship.detection.row + 0.5 < bottom and left <= ship.detection.col + 0.5 < right

    aoi, excluded = draw_box(), draw_box()
    min_length, max_length, min_contrast, buffer = rng.uniform((50, 200, 15, 400), (200, 440, 30, 4000))
    filters = [
        ({"aoi": make_polygon(*aoi)}, lambda ship: is_inside(ship, *aoi)),
        (
            {"exclude": make_polygon(*excluded), "exclude_radius": 0},
            lambda ship: not is_inside(ship, *excluded),
        ),
        ({"min_length": min_length}, lambda ship: ship.detection.length_m >= min_length),
        ({"max_length": max_length}, lambda ship: ship.detection.length_m <= max_length),
        ({"min_contrast_db": min_contrast}, lambda ship: ship.detection.contrast_db >= min_contrast),
        ({"land_buffer": buffer}, lambda ship: ship.shore_m > buffer),
    ]
    chosen = [filters[k] for k in {seed % len(filters), rng.integers(len(filters))}]
    options = {name: value for settings, _ in chosen for name, value in settings.items()}
    result = detect_ships(**options, tile=int(rng.choice([128, 512])))
    assert result.ships == [
        # The projection that measures `shore_m` is centred on the detections, which changes its rounding.
        dataclasses.replace(ship, shore_m=pytest.approx(ship.shore_m, abs=1e-3))
        for ship in unfiltered.ships
        if all(admits(ship) for _, admits in chosen)
    ]
    assert not result.unseen


def test_limits_in_the_finder_criteria_are_output_filters(detect_ships):
    finder = functools.partial(scene.ShipFinder, criteria=scene.Criteria(min_length=200))
    assert detect_ships(finder=finder).ships == detect_ships(min_length=200).ships


def test_accepted_ghost_regains_its_confidence(detect_ships):
    ghost = detect_ships().rejected[0]
    ship = accept_ship(ghost)
    assert ghost.is_overridable and not dataclasses.replace(ghost, flags=("ghost", "sidelobe")).is_overridable
    assert not ship.is_rejected and ship.ghost_source_row is None and ship.confidence > 0.5


@pytest.mark.parametrize(
    ("times", "expected_count"),
    [
        ((None, None), 4),
        ((TIME, TIME + timedelta(seconds=25)), 4),
        ((TIME, TIME + timedelta(hours=12)), 6),
    ],
)
def test_overlapping_scenes_of_one_pass_report_each_ship_once(tmp_path, times, expected_count):
    ships = [Ship(40 + 60 * k, col, 20, 4, 90, 22) for k, col in enumerate([50, 200, 255, 350])]
    pixels = simulate.to_uint16(simulate.sea((260, 400), ships, looks=4.4).image)
    for time, (start, stop) in zip(times, [(0, 260), (150, 400)], strict=True):
        name = f"S1A_IW_GRDH_1SDV_{time:%Y%m%dT%H%M%S}_{start}.tif" if time else f"tile{start}.tif"
        transform = UTM["transform"] @ rasterio.Affine.translation(start, 0)
        write_raster(tmp_path / name, pixels[:, start:stop], **UTM | {"transform": transform})
    results = scene.detect_scenes(tmp_path, land="none").results
    lengths = [ship.length_m for result in results for ship in result.ships]
    assert len(lengths) == expected_count
    assert sum(length > 180 for length in lengths) == min(expected_count, 5)  # the first tile cuts one ship
