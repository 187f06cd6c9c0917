"""Poles, lakes, named water, the distance to the shore, and the area that was searched."""

import numpy as np
import pytest
from PIL import Image

from sarcfar import simulate
from sarcfar._base.tiles import Window
from sarcfar.scene import detect_scene, open_scene
from sarcfar.scene._regions.coastline import estimate_lake_height
from sarcfar.scene._regions.region_inputs import build_coastline_region, read_region
from tests.scene import synthetic
from tests.scene.synthetic import (
    SHIPS,
    UTM,
    assert_detected,
    make_pixel_ring,
    pyproj,
    rasterio,
    write_geojson,
    write_raster,
)

shapely = pytest.importorskip("shapely")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_raster(tmp_path_factory.mktemp("sea") / "sea.tif", synthetic.simulate_sea_counts(), **UTM)


def write_centred_raster(path, pixels, code, lon, lat, pixel_size=10):
    """Write a raster centred on (`lon`, `lat`). Return its path and the centre's x and y."""
    x, y = pyproj.Transformer.from_crs(4326, code, always_xy=True).transform(lon, lat)
    transform = rasterio.Affine(
        pixel_size,
        0,
        x - pixel_size * pixels.shape[1] / 2,
        0,
        -pixel_size,
        y + pixel_size * pixels.shape[0] / 2,
    )
    return write_raster(path, pixels, crs=f"EPSG:{code}", transform=transform), x, y


def make_pixel_box(*edges):
    return shapely.Polygon(make_pixel_ring(*edges))


@pytest.mark.parametrize(
    ("code", "lon", "lat"),
    [(3031, 180, -75), (3413, 135, 76), (3413, 180, 80), (3413, 0, 90), (3031, 20, -89.99)],
)
@pytest.mark.parametrize("source_type", ["vector", "raster"])
def test_polar_regions_rasterize_across_antimeridian_and_pole(tmp_path, code, lon, lat, source_type):
    path, x, y = write_centred_raster(tmp_path / "a.tif", np.ones((60, 80), "u2"), code, lon, lat, 100)
    expected = np.zeros((60, 80), bool)
    expected[10:50, 15:70] = True
    expected[25:33, 36:47] = False
    if source_type == "raster":
        source = write_centred_raster(tmp_path / "mask.tif", expected.astype("u1"), code, lon, lat, 100)[0]
    else:
        shape = shapely.box(x - 2500, y - 2000, x + 3000, y + 2000) - shapely.box(
            x - 400, y - 300, x + 700, y + 500
        )
        source = write_geojson(tmp_path / "a.json", shape.__geo_interface__, crs=f"EPSG:{code}")
    region = read_region([str(source)], open_scene(path), 0)
    np.testing.assert_array_equal(region.rasterize_window(Window.from_shape((60, 80))), expected)


def test_a_large_lake_is_searched_but_not_its_island(tmp_path):
    superior = write_centred_raster(tmp_path / "a.tif", synthetic.simulate_sea_counts(), 32616, -87.3, 47.6)[
        0
    ]
    assert_detected(detect_scene(superior).ships)
    isle_royale = write_centred_raster(tmp_path / "b.tif", np.ones((50, 50), "u2"), 32616, -88.85, 48.0)[0]
    assert np.all(
        build_coastline_region(open_scene(isle_royale), 0).rasterize_window(Window.from_shape((50, 50)))
    )


def test_lake_height_is_used_only_where_lakes_outnumber_sea():
    superior, shore, atlantic = (-87.3, 47.6, 148), (-88.5, 46.3, 450), (-30, 40, 0)
    assert estimate_lake_height(*np.array([superior, shore, shore]).T) == 148
    assert estimate_lake_height(*np.array([superior, atlantic, atlantic]).T) is None


def test_water_region_is_searched_without_land_buffer(path):
    land, basin = make_pixel_box(-900, 900, -900, 300), make_pixel_box(20, 100, 40, 110)
    assert detect_scene(path, land=land, land_buffer=500).ships == []
    result = detect_scene(path, land=land, land_buffer=500, water=basin, tile=64)
    assert_detected(result.ships, SHIPS[:1])
    assert result.searched_pixels == 80 * 70 + 300 * 50
    assert result.ships[0].shore_m == pytest.approx(305, abs=15)


def test_shore_distance_includes_land_outside_image(path):
    near, far = (detect_scene(path, land=make_pixel_box(-100, 400, -9000, edge)).ships for edge in (0, -4000))
    expected = [10 * (ship.detection.col + 0.5) / 0.9996 for ship in near]
    assert [ship.shore_m for ship in near] == pytest.approx(expected, abs=2)
    assert [ship.shore_m - 40_016 for ship in far] == pytest.approx(expected, abs=2)
    assert [ship.flags for ship in near] == [("near_shore",), (), ()]
    assert {ship.shore_m for ship in detect_scene(path, land="none").ships} == {None}


def test_shore_distance_uses_mask_without_georeferencing(tmp_path):
    Image.fromarray(np.tile(np.arange(400) < 10, (300, 1))).save(tmp_path / "land.png")
    plain = write_raster(tmp_path / "a.tif", synthetic.simulate_sea_counts())
    ships = detect_scene(plain, land=tmp_path / "land.png", pixel_size=10).ships
    assert [ship.shore_m for ship in ships] == pytest.approx([10 * (s.col - 9.5) for s in SHIPS], abs=15)


def test_ships_at_data_boundary_are_flagged(tmp_path):
    ships = [
        simulate.Ship(4, 100, 20, 4, 0),
        simulate.Ship(150, 200, 20, 4, 0),
        simulate.Ship(250, 345, 20, 4, 90),
    ]
    counts = synthetic.simulate_sea_counts(ships=ships) * (np.arange(400) < 350)
    counts[160, 204] = 0
    detected = detect_scene(write_raster(tmp_path / "a.tif", counts, **UTM), land="none").ships
    assert ["at_edge" in ship.flags for ship in detected] == [True, False, True]


def test_searched_area_excludes_land_and_no_data(tmp_path):
    path = write_raster(
        tmp_path / "a.tif", synthetic.simulate_sea_counts(shape=(300, 2400)) * (np.arange(2400) < 2000), **UTM
    )
    result = detect_scene(path, land=make_pixel_box(100, 200, 500, 900), land_buffer=0)
    expected = make_pixel_box(0, 300, 0, 2000) - make_pixel_box(100, 200, 500, 900)
    assert (shapely.geometry.shape(result.searched_area) ^ expected).area < 0.015 * expected.area


@pytest.mark.parametrize(("code", "lat"), [(32660, 10), (3413, 90)])
def test_the_searched_area_is_split_at_180(tmp_path, code, lat):
    result = detect_scene(
        write_centred_raster(tmp_path / "a.tif", synthetic.simulate_sea_counts(), code, 180, lat)[0],
        land="none",
    )
    area = shapely.geometry.shape(result.searched_area)
    assert area.is_valid and area.bounds[::2] == (-180, 180)
    assert all(area.intersects(shapely.Point(ship.lon, ship.lat)) for ship in result.ships)
    square_metres = synthetic.EARTH.geometry_area_perimeter(shapely.segmentize(area, 0.5))[0]
    assert square_metres / 1e6 == pytest.approx(result.searched_km2, rel=0.01)


def test_summary_reports_missing_land_mask_and_empty_sea(tmp_path, path):
    assert "3 ships in 12.01 km2 (no land mask, 0% no data)" in detect_scene(path, land="none").summary()
    counts = synthetic.simulate_sea_counts() * (np.arange(400) < 101)
    result = detect_scene(
        write_raster(tmp_path / "a.tif", counts, **UTM), land=make_pixel_box(-9, 309, -9, 100), land_buffer=0
    )
    assert "its sea holds no data" in result.summary()
