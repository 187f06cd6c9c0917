import csv
import dataclasses
import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from sarcfar import pictures, scene, simulate
from sarcfar.scene._writers import geopackage
from tests.scene import synthetic

pyogrio = pytest.importorskip("pyogrio")


def test_every_format_contains_the_same_ships(run_job, tmp_path):
    paths = {suffix: tmp_path / f"ships.{suffix}" for suffix in ("geojson", "csv", "GPKG", "kml")}
    result = run_job(*paths.values())
    positions = [(ship.lon, ship.lat) for ship in result.ships]
    frames = [pyogrio.read_dataframe(paths[suffix], layer=0) for suffix in ("geojson", "GPKG", "kml")]
    for frame in [*frames, result.to_geodataframe()]:
        assert frame.crs.to_epsg() == 4326
        np.testing.assert_allclose(frame.get_coordinates(), positions, atol=1e-6)
        assert frame["dark"].tolist() == [False, True, True]
        assert (frame["mmsi"].isna().tolist(), int(frame["mmsi"][0])) == ([False, True, True], 7)
        assert frame["vessel_name"][0].startswith("=</script><img")
        assert frame.get("Name", frame["id"]).tolist() == [ship.id for ship in result.ships]

    with paths["csv"].open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["dark"], row["mmsi"]) for row in rows] == [("false", "7"), ("true", ""), ("true", "")]
    assert rows[0]["vessel_name"].startswith("'=")
    document = json.loads(paths["geojson"].read_text())
    assert list(rows[0]) == list(document["features"][0]["properties"])
    assert json.loads((tmp_path / "ships.settings.json").read_text()) == document["sarcfar"]
    assert [ship["mmsi"] for ship in document["sarcfar"]["scenes"][0]["unseen"]] == [8]


@pytest.mark.parametrize("suffix", ["gpkg", "kml"])
def test_oriented_boxes_and_searched_area_are_written_as_layers(run_job, tmp_path, suffix):
    result = run_job(path := tmp_path / f"ships.{suffix}")
    layers = {name: pyogrio.read_dataframe(path, name).to_crs(32631) for name, _ in pyogrio.list_layers(path)}
    assert {name: len(frame) for name, frame in layers.items()} == {
        "ships": 3,
        "hulls": 3,
        "searched": 1,
        "unseen": 1,
    }
    sizes = [ship.length_m * ship.width_m for ship in result.ships]
    np.testing.assert_allclose(layers["hulls"].area, sizes, rtol=0.01)
    assert layers["hulls"].contains(layers["ships"]).all()
    np.testing.assert_allclose(layers["searched"].area, 12e6, rtol=0.05)


@pytest.mark.parametrize("suffix", ["geojson", "csv", "gpkg", "kml", "html"])
@pytest.mark.parametrize("count", [0, 2])
def test_empty_and_ungeoreferenced_results_are_written(tmp_path, suffix, count):
    pictures.write_picture(tmp_path / "sea.png", simulate.picture(ships=count).image)
    result = scene.detect_scene(tmp_path / "sea.png", outputs=[path := tmp_path / f"ships.{suffix}"])
    assert len(result.ships) == len(result.to_geodataframe()) == count
    assert path.stat().st_size
    if suffix in ("geojson", "gpkg"):
        assert pyogrio.read_dataframe(path, layer=0).geometry.isna().tolist() == [True] * count


@pytest.mark.parametrize("count", [0, 1, 1000, 2001])
def test_all_rows_are_written_across_batch_boundaries(run_job, tmp_path, count):
    result = run_job()
    ships = [dataclasses.replace(result.ships[0], id=f"[]{index}") for index in range(count)]
    for name in ("many.geojson", "many.csv"):
        scene.write_ships(tmp_path / name, [dataclasses.replace(result, ships=ships)])
    features = json.loads((tmp_path / "many.geojson").read_text())["features"]
    header, *rows = csv.reader((tmp_path / "many.csv").read_text().splitlines())
    assert [feature["properties"]["id"] for feature in features] == [ship.id for ship in ships]
    assert [row[header.index("id")] for row in rows] == [ship.id for ship in ships]


def write_user_layer(path, name):
    frame = pytest.importorskip("geopandas").GeoSeries.from_xy([3], [55], crs=4326).to_frame("geometry")
    pyogrio.write_dataframe(frame.assign(note="survey"), path, name, dataset_metadata={"owner": "port"})


def count_features(path):
    return {name: pyogrio.read_info(path, name)["features"] for name, _ in pyogrio.list_layers(path)}


def test_geopackage_update_preserves_other_layers_and_replaces_earlier_results(run_job, tmp_path):
    write_user_layer(path := tmp_path / "project.gpkg", "truth")
    with closing(sqlite3.connect(path)) as open_connection:  # as a GIS holds it, with a write-ahead log
        open_connection.executescript(
            "PRAGMA journal_mode=WAL; CREATE TABLE notes (n INTEGER); INSERT INTO notes VALUES (7)"
        )
        result = run_job(path)
        assert open_connection.execute("SELECT count(*) FROM ships, notes").fetchall() == [(3,)]
    assert count_features(path).items() >= {"truth": 1, "ships": 3, "unseen": 1}.items()
    scene.detect_scene(result.path, outputs=[path], land="none")
    assert count_features(path).items() >= {"truth": 1, "ships": 3, "hulls": 3, "unseen": 0}.items()
    metadata = pyogrio.read_info(path, "truth")["dataset_metadata"]
    assert metadata["owner"] == "port" and "ais.csv" not in metadata["sarcfar"]
    assert not list(tmp_path.glob(".*"))


def test_geopackage_update_preserves_raster_layer(run_job, tmp_path):
    pixels = np.full((64, 64), 9, np.uint8)
    path = synthetic.write_raster(tmp_path / "chart.gpkg", pixels, driver="GPKG", **synthetic.UTM)
    run_job(path)
    with synthetic.rasterio.open(path) as dataset:
        np.testing.assert_array_equal(dataset.read(1), pixels)
    assert count_features(path)["ships"] == 3


def test_geopackage_with_foreign_ships_layer_or_lock_is_not_modified(run_job, tmp_path, monkeypatch):
    write_user_layer(path := tmp_path / "labels.gpkg", "Ships")
    with pytest.raises(ValueError, match="layer 'ships' is not a sarcfar result"):
        run_job(path)
    assert count_features(path) == {"Ships": 1}
    write_user_layer(path := tmp_path / "locked.gpkg", "truth")
    monkeypatch.setattr(geopackage, "_LOCK_TIMEOUT_S", 0.01)
    with closing(sqlite3.connect(path)) as open_connection:
        open_connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(OSError, match=r"locked\.gpkg: .*another program has locked it"):
            run_job(path)
    assert count_features(path) == {"truth": 1}


def test_kml_preserves_cdata_delimiters_in_text(run_job, tmp_path):
    result, names = run_job(), ["A]]>B & <C>", "<![CDATA[<b>", "x <![CDATA[y]]> <z/>"]
    ships = [dataclasses.replace(result.ships[0], id=name) for name in names]
    scene.write_ships(path := tmp_path / "ships.kml", [dataclasses.replace(result, ships=ships)])
    assert pyogrio.read_dataframe(path, "ships")["Name"].tolist() == names


def test_kml_splits_oriented_box_at_antimeridian(run_job, tmp_path):
    result = run_job()
    ship = dataclasses.replace(result.ships[0], lon=179.9999, lat=-17.0)
    scene.write_ships(path := tmp_path / "ships.kml", [dataclasses.replace(result, ships=[ship])])
    parts = pyogrio.read_dataframe(path, "hulls").explode()
    assert len(parts) == 2 and parts.bounds.eval("maxx - minx").max() < 0.01
    assert parts.to_crs(32760).area.sum() == pytest.approx(ship.length_m * ship.width_m, rel=0.01)
