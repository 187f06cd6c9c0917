import csv
import dataclasses
import json
import pickle

import numpy as np
import pytest
from PIL import Image

import sarcfar
from sarcfar import simulate
from sarcfar.scene import Options, SettingError, detect_scene, detect_scenes, open_scene
from tests.scene import synthetic
from tests.scene.synthetic import SHIPS, UTM, rasterio, write_geojson, write_raster

NO_LAND = Options(land="none")


@pytest.fixture
def raster_path(tmp_path):
    return write_raster(tmp_path / "sea.tif", synthetic.simulate_sea_counts() * (np.arange(400) < 380), **UTM)


@pytest.mark.parametrize("profile", [{}, {"tiled": True}], ids=["strips", "tiles"])
def test_result_is_independent_of_tile_size(tmp_path, profile):
    boundary_ships = [simulate.Ship(128, 255.5, 30, 5, 45), simulate.Ship(63.5, 2048, 20, 4, 10)]
    ships = boundary_ships + [
        s for s in simulate.random_ships((400, 2400), 60, contrast_db=(6, 30)) if s.row > 170
    ]
    counts = simulate.to_uint16(simulate.sea((400, 2400), ships, looks=4.4, sidelobes=True).image)
    raster_path = write_raster(tmp_path / "a.tif", counts, **UTM, **profile)
    coast = [
        synthetic.utm_pixel_to_lonlat(*corner) for corner in [(500, 0), (250, 900), (500, 1500), (500, 0)]
    ]
    land = write_geojson(tmp_path / "land.geojson", {"type": "Polygon", "coordinates": [coast]})
    first, *others = (
        detect_scene(raster_path, Options(land=land, tile=tile)) for tile in (None, 64, 200, 4000)
    )
    assert all(other == first for other in others)
    synthetic.assert_detected(first.ships[:2], boundary_ships)
    from_file = [
        ship.detection for ship in detect_scene(raster_path, Options(land="none", pixel_size=10)).ships
    ]
    assert from_file == sarcfar.detect(counts, pixel_size=10)


def test_geojson_and_csv_contain_the_same_ships_and_settings(tmp_path):
    product = synthetic.write_product(tmp_path, {"VV": synthetic.simulate_sea_counts()})
    outputs = [tmp_path / "out" / "ships.geojson", tmp_path / "ships.CSV"]
    ships = detect_scene(product, NO_LAND, outputs=outputs).ships
    collection = json.loads(outputs[0].read_text())
    rows = list(csv.DictReader(outputs[1].read_text().splitlines()))
    assert list(rows[0])[:9] == [
        "file",
        "row",
        "col",
        "lon",
        "lat",
        "length_m",
        "width_m",
        "axis_deg",
        "contrast_db",
    ]
    for feature, row, ship in zip(collection["features"], rows, ships, strict=True):
        assert feature["geometry"]["coordinates"] == pytest.approx([ship.lon, ship.lat], abs=1e-6)
        assert {
            name: "" if value is None else str(value) for name, value in feature["properties"].items()
        } == row
    assert (rows[0]["time"][:21], rows[0]["product"], rows[0]["polarisation"]) == (
        "2024-01-02T03:04:05.0",
        synthetic.PRODUCT,
        "VV",
    )
    assert collection["sarcfar"] == json.loads((tmp_path / "ships.settings.json").read_text())
    (scene_metadata,) = collection["sarcfar"]["scenes"]
    assert scene_metadata["searched_km2"] == 12 and collection["sarcfar"]["format_version"] == 1
    expected = {
        "band": ["VV"],
        "pfa": 1e-6,
        "guard": 400,
        "unit": "m",
        "pixel_size": [10, 10],
        "land": "none",
    }
    assert expected.items() <= scene_metadata["settings"].items()


def test_gdal_reads_geojson_output_as_wgs84_points(raster_path, tmp_path):
    pyogrio = pytest.importorskip("pyogrio")
    detect_scene(raster_path, NO_LAND, outputs=tmp_path / "ships.geojson")
    layer = pyogrio.read_info(tmp_path / "ships.geojson")
    assert (layer["features"], layer["geometry_type"], layer["crs"]) == (3, "Point", "EPSG:4326")


def test_unknown_values_are_empty_and_csv_formulas_are_escaped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(simulate.picture().image).save('=cmd,"é".png')
    detect_scenes('=cmd,"é".png', ["a.csv", "a.geojson"])
    row = next(csv.DictReader((tmp_path / "a.csv").read_text("utf-8").splitlines()))
    assert (row["file"], row["lon"], row["length_m"], row["time"]) == ('\'=cmd,"é".png', "", "", "")
    assert json.loads((tmp_path / "a.geojson").read_text())["features"][0]["geometry"] is None


def test_numpy_scalar_settings_are_serialized_as_numbers(raster_path, tmp_path):
    detect_scene(
        raster_path,
        Options(land="none", land_buffer=np.float32(5), band=np.int64(1)),
        outputs=tmp_path / "a.json",
    )
    assert (
        json.loads((tmp_path / "a.json").read_text())["sarcfar"]["scenes"][0]["settings"]["land_buffer"] == 5
    )


def test_mask_marks_ships_and_unsearched_pixels(raster_path, tmp_path):
    land = write_geojson(
        tmp_path / "a.geojson", {"type": "Polygon", "coordinates": [synthetic.make_pixel_ring(0, 20, 0, 400)]}
    )
    detect_scene(raster_path, Options(land=land, land_buffer=0, tile=64), mask=tmp_path / "mask.tif")
    with rasterio.open(tmp_path / "mask.tif") as dataset:
        assert (dataset.crs, dataset.transform, dataset.nodata) == (UTM["crs"], UTM["transform"], 255)
        mask = dataset.read(1)
    ship_power = np.zeros(mask.shape)
    for ship in SHIPS:
        simulate.add_ship(ship_power, ship)
    assert ((mask == 255) == ((np.arange(300) < 20)[:, None] | (np.arange(400) >= 380))).all()
    assert (mask[ship_power > 50] == 1).mean() > 0.95 and (ship_power[mask == 1] > 0).mean() > 0.85


def test_product_mask_has_sea_level_control_points(tmp_path):
    product = synthetic.write_product(tmp_path, {"VV": synthetic.simulate_sea_counts()})
    detect_scene(product, NO_LAND, mask=tmp_path / "masks")
    geo = open_scene(tmp_path / "masks" / f"{synthetic.PRODUCT}_mask.tif").geo
    assert synthetic.EARTH.inv(*geo.lonlat(100, 200), *synthetic.Radar().lonlat(100, 200))[2] < 1


@pytest.mark.parametrize("width", [400, 7000])
def test_quicklook_marks_each_ship(tmp_path, width):
    raster_path = write_raster(tmp_path / "a.tif", synthetic.simulate_sea_counts(shape=(300, width)), **UTM)
    expected = detect_scene(raster_path, NO_LAND)
    assert detect_scene(raster_path, NO_LAND, quicklook=tmp_path / "quicklook.png") == expected
    image = np.asarray(Image.open(tmp_path / "quicklook.png")).astype(int)
    marker_pixels = np.argwhere(image[..., 0] - image[..., 2] > 150) * width / image.shape[1]
    distances = np.linalg.norm(marker_pixels[:, None] - synthetic.get_positions(SHIPS), axis=2)
    assert distances.min(axis=1).max() < 60 and set(distances.argmin(axis=1)) == {0, 1, 2}


def test_failed_scene_is_reported_and_other_results_are_written(raster_path, tmp_path):
    (tmp_path / "bad.zip").write_text("no")
    steps, outcomes = [], []
    sources = [tmp_path / "bad.zip", raster_path, tmp_path / "absent.tif"]
    report = detect_scenes(
        sources,
        tmp_path / "a.geojson",
        NO_LAND,
        progress=lambda *step: steps.append(step),
        on_scene=outcomes.append,
    )
    assert list(report.failures) == sources[::2] and outcomes[1] is report.results[0]
    assert outcomes[2] == f"{sources[2]}: no such file or directory"
    written = json.loads((tmp_path / "a.geojson").read_text())
    assert len(written["features"]) == 3 and len(written["sarcfar"]["failed"]) == 2
    assert steps == sorted(steps) and steps[-1] == pytest.approx((3, 3))


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_reason"),
    [
        (SettingError("no keyword in this message"), SettingError, "no keyword in this message"),
        (ValueError("corrupt tag `name`"), ValueError, "corrupt tag `name`"),
        (KeyError("key"), ValueError, "failed with KeyError: 'key'"),
    ],
)
def test_failure_type_depends_on_the_exception_and_not_its_message(
    raster_path, error, expected_type, expected_reason
):
    def raise_error(layers, shape, pixel_size):
        raise error

    with pytest.raises(ValueError) as raised:
        detect_scene(raster_path, NO_LAND, finder=raise_error)
    assert (raised.type, str(raised.value)) == (expected_type, f"{raster_path}: {expected_reason}")

    # Forked workers return their failures by pickling.
    failure = detect_scenes(raster_path, options=NO_LAND, finder=raise_error).failures[raster_path]
    restored = pickle.loads(pickle.dumps(failure))
    assert (type(restored.error), restored) == (expected_type, str(raised.value))


def test_existing_output_is_unchanged_when_all_scenes_fail(tmp_path):
    (output := tmp_path / "a.csv").write_text("previous")
    assert detect_scenes(tmp_path / "absent.tif", output).results == []
    assert output.read_text() == "previous"


def test_ids_do_not_depend_on_other_inputs_or_other_ships(raster_path, tmp_path):
    (duplicate := tmp_path / "twin" / raster_path.name).parent.mkdir()
    duplicate.hardlink_to(raster_path)
    ids = [
        ship.id
        for result in detect_scenes([duplicate, raster_path], options=NO_LAND).results
        for ship in result.ships
    ]
    assert len(set(ids)) == 6
    assert [ship.id for ship in detect_scene(raster_path, NO_LAND, min_length=250).ships] == ids[4:5]


def test_rejected_ships_are_included_only_with_keep_rejected(raster_path, monkeypatch):
    def flag_first_as_ghost(ships, scene, echoes):
        return [dataclasses.replace(ships[0], flags=("ghost",)), *ships[1:]]

    monkeypatch.setattr("sarcfar.scene._search.merging.STAGES", [flag_first_as_ghost])
    default, kept = (detect_scene(raster_path, NO_LAND, keep_rejected=keep) for keep in (False, True))
    assert kept.ships == default.rejected + default.ships and len(default.rejected) == 1
    assert "2 ships in" in kept.summary() and "1 rejected" in kept.summary()


def test_oriented_box_has_the_ship_size_and_axis(raster_path):
    ship = detect_scene(raster_path, NO_LAND).ships[0]
    lons, lats = np.transpose(ship.hull)
    bearings, _, sides = synthetic.EARTH.inv(lons, lats, np.roll(lons, -1), np.roll(lats, -1))
    assert sides == pytest.approx([ship.width_m, ship.length_m] * 2)
    assert bearings[3] == pytest.approx(ship.axis_deg, abs=0.01)


def test_output_that_is_also_an_input_raises(raster_path, tmp_path):
    aoi = write_geojson(
        tmp_path / "aoi.geojson", {"type": "Polygon", "coordinates": [synthetic.make_pixel_ring(0, 9, 0, 9)]}
    )
    product = synthetic.write_product(tmp_path, {"VV": synthetic.simulate_sea_counts()})
    for source, outputs in [
        (raster_path, {"mask": raster_path}),
        (raster_path, {"quicklook": raster_path}),
        (raster_path, {"outputs": aoi}),
        (product, {"mask": next(product.glob("measurement/*"))}),
    ]:
        with pytest.raises(ValueError, match="is also an input"):
            detect_scene(source, Options(aoi=aoi), **outputs)


@pytest.mark.parametrize(
    "options",
    [{"scale": "linear"}, {"land_buffer": -1}, {"exclude_radius": np.nan}, {"tile": 3}, {"sea_height": 1e6}],
)
def test_invalid_option_raises_an_error_that_names_it(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Options(**options)


def test_job_without_sources_raises():
    with pytest.raises(ValueError, match="at least one scene"):
        detect_scenes([])
