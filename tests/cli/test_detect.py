import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import sarcfar
from tests.scene import synthetic


@pytest.fixture
def raster(run):
    return synthetic.write_raster(Path("sea.tif"), synthetic.simulate_sea_counts(), **synthetic.UTM)


def test_zipped_product_with_default_options_writes_geolocated_ships(run):
    archive = synthetic.zip_product(synthetic.write_product(Path(), {"VV": synthetic.simulate_sea_counts()}))
    status, out, err = run("detect", archive, "-o", "ships.geojson")
    assert (status, err) == (0, "")
    assert out == f"{archive}: 3 ships in 12.00 km2 (0% masked, 0% no data)\nwrote 3 ships to ships.geojson\n"
    first = json.loads(Path("ships.geojson").read_text())["features"][0]
    assert first["geometry"]["coordinates"] == pytest.approx(synthetic.Radar().lonlat(60, 70), abs=1e-4)


def test_options_are_passed_to_the_search(run, raster):
    rig = synthetic.write_geojson(
        Path("rig.geojson"), {"type": "Point", "coordinates": synthetic.utm_pixel_to_lonlat(60, 70)}
    )
    settings = {
        "land_buffer": 10,
        "exclude_radius": 90,
        "min_length": 150,
        "max_length": 900,
        "min_contrast_db": 3,
    }
    settings |= {
        "pfa": 1e-5,
        "looks": 4,
        "guard": 350,
        "train": 150,
        "nodata": 7,
        "sea_height": 2,
        "aoi": "0,50,9,60",
    }
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    options += [
        "--exclude",
        rig,
        "--land",
        "NONE",
        "--pixel-size",
        "10,10",
        "--band",
        1,
        "--scale",
        "amplitude",
        "--tile",
        64,
    ]
    assert (
        run("detect", raster, "-o", "a.csv", "--mask", "m.tif", "--quicklook", "q.jpg", *options).status == 0
    )
    (ship,) = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert float(ship["length_m"]) == pytest.approx(300, abs=10)
    recorded = json.loads(Path("a.settings.json").read_text())["scenes"][0]["settings"]
    assert (settings | {"looks": [4], "land": "none"}).items() <= recorded.items()
    assert Image.open("m.tif").size == (400, 300) and Image.open("q.jpg").format == "JPEG"


def test_inland_scene_reports_no_sea_and_succeeds(run):
    inland = synthetic.write_product(Path(), {"VV": synthetic.simulate_sea_counts()}, synthetic.Radar(10, 48))
    status, out, _ = run("detect", inland, "-o", "a.geojson", "--quicklook", "q.png", "--mask", "m.tif")
    assert status == 0 and "no sea is left" in out
    assert json.loads(Path("a.geojson").read_text())["features"] == []


def test_corrupt_scene_is_reported_and_the_others_are_written(run, raster):
    Path("bad.tif").write_bytes(raster.read_bytes()[:3000])
    status, out, err = run("detect", ".", "-o", "a.csv", "--land", "none")
    assert status == 1 and err.startswith("error: bad.tif: cannot be read") and err.count("\n") == 1
    assert out.endswith("wrote 3 ships to a.csv; 1 of 2 scenes failed\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o a.shp", "must end in .geojson, .csv"),
        ("-o a.csv --land coast.shp", "--land coast.shp: no such file"),
        ("-o a.csv --aoi 3,60,4,50", "west,south,east,north"),
        ("-o a.csv --pixel-size ten", "--pixel-size"),
        ("-o a.csv --land-buffer -1", "--land-buffer must be"),
        ("-o a.csv --ais absent.csv", "absent.csv"),
        ("-o a.csv --time noon", "--time must be"),
        ("-o a.csv --pfa 0", "pfa"),
        ("-o a.csv --scale db", "cannot be db"),
        ("-o a.csv --band VH", "no band VH"),
        ("-o a.csv --device cuda:99", "cuda"),
        ("-o a.csv --mask m.tif --quicklook m.tif", "two outputs"),
        ("-o a.csv --mask m.jpg", "m.jpg"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(run, raster, arguments, message):
    status, _, err = run("detect", raster, *arguments.split())
    assert status == 1 and err.count("\n") == 1 and message in err
    assert list(Path().iterdir()) == [raster]


def test_fixed_sites_are_excluded(run, raster):
    for day in (1, 2, 3):
        ships = synthetic.SHIPS if day == 1 else synthetic.SHIPS[:1]
        synthetic.write_raster(
            Path(f"{day}.tif"), synthetic.simulate_sea_counts(ships=ships, seed=day), **synthetic.UTM
        )
        assert run("detect", f"{day}.tif", "-o", f"{day}.csv", "--time", f"2024-0{day}-01T03:00Z").status == 0
    for name in ("sites.geojson", "sites.csv", "sites.gpkg"):
        assert run("sites", "1.csv", "2.csv", "3.csv", "-o", name).status == 0
        out = run("detect", raster, "-o", "a.csv", "--exclude", name).out
        assert "2 ships in" in out and "1 excluded" in out


def test_demo_detects_all_simulated_ships(run):
    status, out, _ = run("demo", "-o", "shown")
    assert status == 0 and "with 40 ships" in out and "scene.tif: 40 ships in" in out
    assert len(json.loads(Path("shown/ships.geojson").read_text())["features"]) == 40
    assert Image.open("shown/mcfar.png").width > 1200 and Image.open("shown/quicklook.png").width > 1000


def test_info_and_version_print_the_environment(run):
    fields = dict(line.split(":", 1) for line in run("info").out.splitlines())
    assert int(fields["threads"]) == sarcfar.get_threads() and {"numba", "cuda"} <= set(fields)
    assert run("--version") == (0, f"sarcfar {sarcfar.__version__}\n", "")


def test_detect_on_a_product_avoids_slow_imports(tmp_path):
    product = synthetic.write_product(tmp_path, {"VV": synthetic.simulate_sea_counts()})
    command = ["-X", "importtime", "-m", "sarcfar", "detect", product, "-o", tmp_path / "ships.geojson"]
    log = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numba" in imported
    assert not imported & {
        "scipy.interpolate",
        "scipy.spatial",
        "scipy.optimize",
        "pandas",
        "pyarrow",
        "pyogrio",
    }
