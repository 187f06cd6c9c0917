"""Land, the area of interest and exclusions."""

import numpy as np
import pytest
from PIL import Image

from sarcfar.scene import Options, Window, detect_scene, open_scene
from sarcfar.scene._regions import coastline
from sarcfar.scene._regions.region_inputs import build_coastline_region
from tests.scene import synthetic
from tests.scene.synthetic import (
    SHIPS,
    UTM,
    assert_detected,
    make_pixel_ring,
    pyproj,
    rasterio,
    utm_pixel_to_lonlat,
    write_geojson,
    write_raster,
)

shapely = pytest.importorskip("shapely")
pyogrio = pytest.importorskip("pyogrio")

WEST = {"type": "Polygon", "coordinates": [make_pixel_ring(-50, 350, -50, 100)]}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_raster(tmp_path_factory.mktemp("sea") / "sea.tif", synthetic.simulate_sea_counts(), **UTM)


def detect_with_options(path, **options):
    return detect_scene(path, Options(**{"land": "none"} | options))


def write_vector(path, geometry, code):
    to_crs = pyproj.Transformer.from_crs(4326, code, always_xy=True).transform
    shape = shapely.transform(shapely.geometry.shape(geometry), to_crs, interleaved=False)
    pyogrio.raw.write(
        path,
        shapely.to_wkb([shape]),
        [],
        [],
        crs=f"EPSG:{code}",
        geometry_type=shape.geom_type,
        driver="KML" if path.suffix == ".kml" else None,
    )
    return path


@pytest.mark.parametrize(
    ("name", "code"),
    [("a.geojson", 4326), ("a.geojson", 32631), ("a.gpkg", 3857), ("a.shp", 3035), ("a.kml", 4326)],
)
def test_land_polygons_in_any_crs_are_masked(path, tmp_path, name, code):
    result = detect_with_options(path, land=write_vector(tmp_path / name, WEST, code), land_buffer=200)
    assert_detected(result.ships, SHIPS[1:])
    assert result.masked_share == pytest.approx(120 / 400, abs=0.003)
    assert result.searched_km2 == pytest.approx(8.4, abs=0.04)


def test_land_raster_in_another_crs_is_masked(path, tmp_path):
    transform = rasterio.Affine(2e-4, 0, 2.98, 0, -2e-4, 55.06)
    lons = 2.98 + 2e-4 * (np.arange(600) + 0.5)
    land = np.broadcast_to(np.where(lons < utm_pixel_to_lonlat(150, 99.5)[0], 1, 0), (300, 600)).astype(
        np.uint8
    )
    mask = write_raster(tmp_path / "land.tif", land, crs="EPSG:4326", transform=transform)
    result = detect_with_options(path, land=mask, land_buffer=0)
    assert_detected(result.ships, SHIPS[1:])
    assert result.masked_share == pytest.approx(0.25, abs=0.004)


@pytest.mark.parametrize("name", ["land.png", "land.tif"])
def test_land_image_must_match_scene_shape_and_is_masked(tmp_path, name):
    land = np.zeros((300, 400), bool)
    land[:100, :100] = land[200:, 300:] = True
    land[205:260, 305:360] = False
    Image.fromarray(land.astype(np.uint8)).save(tmp_path / name)
    plain = write_raster(tmp_path / "plain.tif", synthetic.simulate_sea_counts())
    result = detect_with_options(plain, land=tmp_path / name)
    assert_detected(result.ships, SHIPS[1:])
    assert result.searched_pixels == (~land).sum()
    Image.fromarray(land[1:]).save(tmp_path / name)
    with pytest.raises(ValueError, match="must match"):
        detect_with_options(plain, land=tmp_path / name)


def test_holes_are_sea_and_overlaps_are_land_in_any_ring_orientation(path, tmp_path):
    lake = {
        "type": "Polygon",
        "coordinates": [make_pixel_ring(-9, 309, -9, 409), make_pixel_ring(90, 290, 200, 390)],
    }
    overlap = {"type": "Polygon", "coordinates": [make_pixel_ring(0, 100, 0, 100)[::-1]]}
    result = detect_with_options(
        path, land=write_geojson(tmp_path / "a.geojson", lake, overlap), land_buffer=0
    )
    assert_detected(result.ships, SHIPS[1:])
    assert result.searched_pixels == 200 * 190


def test_ship_on_aoi_boundary_is_measured_in_full(path, tmp_path):
    aoi = write_geojson(
        tmp_path / "a.geojson", {"type": "Polygon", "coordinates": [make_pixel_ring(0, 300, 0, 259)]}
    )
    result = detect_with_options(path, aoi=aoi, tile=64)
    assert [ship.length_m for ship in result.ships] == pytest.approx(
        [s.length_m for s in detect_with_options(path).ships[:2]], 0.01
    )
    assert result.searched_pixels == 300 * 259


def test_aoi_box_limits_search(path):
    (west, north), (east, south) = utm_pixel_to_lonlat(200, 300), utm_pixel_to_lonlat(260, 360)
    assert_detected(detect_with_options(path, aoi=f"{west},{south},{east},{north}").ships, SHIPS[2:])
    outside = detect_with_options(path, aoi="-10,-10,-9,-9")
    assert outside.ships == [] and "no sea is left" in outside.summary()


def test_aoi_box_across_antimeridian_limits_search(tmp_path):
    transform = rasterio.Affine(1e-4, 0, 179.98, 0, -1e-4, -10)
    path = write_raster(
        tmp_path / "a.tif", synthetic.simulate_sea_counts(), crs="EPSG:4326", transform=transform
    )
    assert_detected(detect_with_options(path, aoi="179,-11,-179.99,-9").ships, SHIPS[:2])


def test_point_line_and_polygon_exclusions_remove_ships(path, tmp_path):
    point = write_geojson(
        tmp_path / "point.geojson", {"type": "Point", "coordinates": utm_pixel_to_lonlat(128, 268)}
    )
    line = {
        "type": "LineString",
        "coordinates": [utm_pixel_to_lonlat(225, -900), utm_pixel_to_lonlat(225, 900)],
    }
    result = detect_with_options(path, exclude=point)
    assert_detected(result.ships, SHIPS[::2])
    assert result.excluded == 1 and result.masked_share == 0
    assert_detected(detect_with_options(path, exclude=[point], exclude_radius=100).ships)
    assert_detected(
        detect_with_options(path, exclude=[write_geojson(tmp_path / "both.json", line, WEST)]).ships,
        SHIPS[1:2],
    )


@pytest.mark.parametrize(
    "template",
    [
        "name,lon,lat\nA,{0},{1}\n",
        "\ufeffLatitude;Longitude\r\n{1};{0}\r\n;\r\n\r\n",
        "LON\tLAT\n{0}\t{1}",
        "Windparks\n\nname;lon;lat\n\xd6l;{0};{1}\n",
        "name, lon, lat\nA, {0}, {1}\n",
    ],
)
def test_exclusion_table_removes_ships(path, tmp_path, template):
    (table := tmp_path / "rigs.CSV").write_text(template.format(*utm_pixel_to_lonlat(60, 70)), newline="")
    assert_detected(detect_with_options(path, exclude=table).ships, SHIPS[1:])


@pytest.mark.parametrize(
    ("name", "text", "option", "message"),
    [
        ("a.csv", "east,north\n1,2\n", "exclude", "lon and lat"),
        ("a.csv", "lon,lat\n1,2\n3,unknown\n", "exclude", "line 3"),
        ("a.geojson", "{", "land", "cannot be read as geojson"),
        ("a.geojson", '{"type": "Point", "coordinates": [3, 55]}', "aoi", "contains no polygon"),
        ("a.geojson", '{"type": "Point", "coordinates": [500000, 6100000]}', "exclude", "with its CRS"),
        (
            "a.json",
            '{"type": "Feature", "geometry": null, "properties": {}}',
            "exclude",
            "feature 1 has no geometry",
        ),
        ("a.doc", "", "land", "must be a raster or"),
        ("a.tif", "", "land", "cannot be read"),
        ("a.png", "", "land", "is not a PNG"),
        ("a.zip", "", "land", "cannot be read as a zip"),
    ],
)
def test_invalid_region_error_names_file(path, tmp_path, name, text, option, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        detect_with_options(path, **{option: tmp_path / name})


def test_polygon_region_without_georeferencing_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="without georeferencing"):
        detect_with_options(write_raster(tmp_path / "a.tif", synthetic.simulate_sea_counts()), aoi="0,0,1,1")


COASTS = {
    "Dover": (4326, (1.0, 51.3), 0.001, [(1.30, 51.14)], [(1.35, 51.05)]),
    "Taveuni, across 180": (
        4326,
        (179.8, -16.65),
        0.001,
        [(179.97, -16.88), (-179.93, -16.78)],
        [(-179.85, -16.92)],
    ),
    "Taveuni in UTM": (
        32760,
        (798_000, 8_157_000),
        110,
        [(179.97, -16.88), (-179.93, -16.78)],
        [(-179.85, -16.92)],
    ),
    "Chukotka in polar": (
        3413,
        (-2_100_000, 2_000_000),
        2000,
        [(179.0, 67.0), (-177.0, 67.0)],
        [(-179.0, 70.0)],
    ),
    "around the South Pole": (3031, (-2e6, 1.5e6), 10_000, [(0, -89.0), (179, -86.0)], [(-50, -72.0)]),
}


@pytest.mark.parametrize(("code", "corner", "size", "land", "sea"), COASTS.values(), ids=COASTS)
def test_built_in_coastline_separates_land_and_sea(tmp_path, code, corner, size, land, sea):
    transform = rasterio.Affine(size, 0, corner[0], 0, -size, corner[1])
    scene = open_scene(
        write_raster(tmp_path / "a.tif", np.ones((300, 400), "u2"), crs=f"EPSG:{code}", transform=transform)
    )
    mask = build_coastline_region(scene, 200).rasterize_window(Window.from_shape(scene.shape))
    rows, cols = np.round(scene.geo.rowcol(*np.transpose(land + sea))).astype(int)
    assert min(*rows, *cols) >= 0
    assert mask[rows, cols].tolist() == [True] * len(land) + [False] * len(sea)


def test_land_is_masked_by_default(path, tmp_path):
    assert_detected(detect_scene(path).ships)
    inland = synthetic.write_product(
        tmp_path, {"VV": synthetic.simulate_sea_counts()}, synthetic.Radar(10, 48)
    )
    result = detect_scene(inland)
    assert (result.ships, result.masked_share) == ([], 1) and "no sea is left" in result.summary()


def test_cached_coastline_is_used_without_extraction(monkeypatch):
    bounds = (1.0, 50.9, 1.5, 51.3)
    first = coastline._query_land_polygons(bounds)
    monkeypatch.setattr(coastline, "_cached_arrays", [])
    monkeypatch.delattr("roaring_landmask.Shapes")
    monkeypatch.delattr("subprocess.run")
    assert shapely.equals_exact(coastline._query_land_polygons(bounds), first).all() and first.size


@pytest.mark.filterwarnings("ignore:Non closed ring")
def test_self_intersecting_rings_and_empty_holes_keep_their_area(path, tmp_path):
    bow_tie = [utm_pixel_to_lonlat(*corner) for corner in [(0, 50), (120, 50), (0, 200), (120, 200), (0, 50)]]
    ring = make_pixel_ring(30, 90, 40, 100)
    for rings, pixels in [([bow_tie], 120 * 150 / 2), ([ring, ring[:2]], 60 * 60)]:
        land = write_geojson(tmp_path / f"{pixels}.geojson", {"type": "Polygon", "coordinates": rings})
        assert detect_with_options(path, land=land, land_buffer=0).masked_share * 120_000 == pytest.approx(
            pixels, 0.01
        )


def test_truncated_shapefile_is_rejected(path, tmp_path):
    land = write_vector(tmp_path / "a.shp", WEST, 4326)
    land.write_bytes(land.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"a\.shp: is shorter than its header specifies"):
        detect_with_options(path, land=land)


@pytest.mark.parametrize("name", ["land.png", "land.tif"])
@pytest.mark.parametrize(
    ("land", "sea"),
    [((0, 255, 0), (0, 0, 0)), ((9, 9, 9, 255), (9, 9, 9, 0)), ((9, 9, 9, 255), (0, 0, 0, 255))],
)
def test_land_from_colour_image_is_masked(path, tmp_path, name, land, sea):
    pixels = np.where(np.arange(400)[:, None] < 100, land, sea).astype(np.uint8)
    Image.fromarray(np.tile(pixels, (300, 1, 1))).save(tmp_path / name)
    assert detect_with_options(path, land=tmp_path / name, land_buffer=0).masked_share == 0.25


def test_exclusion_without_shapes_warns(path, tmp_path):
    with pytest.warns(UserWarning, match="excludes nothing"):
        assert_detected(detect_with_options(path, exclude=write_geojson(tmp_path / "a.geojson")).ships)
