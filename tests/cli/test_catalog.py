"""`sarcfar search`, and detection from STAC items. Every request goes to the test's server on loopback."""

import json
import os
import pickle
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from sarcfar import scene
from sarcfar.scene._catalog import search, transport
from sarcfar.scene._inputs.discovery import find_sources
from tests.cli.catalog_server import CatalogServer
from tests.scene import synthetic

pytest.importorskip("pystac_client")

BOX = "-30.1,39.9,-29.9,40.1"
CALIBRATION = "<calibration><calibrationVectorList>{}</calibrationVectorList></calibration>".format(
    "".join(
        f"<calibrationVector><line>{line}</line><pixel>0 400</pixel><sigmaNought>500 600</sigmaNought>"
        "</calibrationVector>"
        for line in (0, 300)
    )
)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The server, which also replaces the default catalog, its token service and the storage endpoints."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
        monkeypatch.delenv(name)
    with CatalogServer(tmp_path / "store") as server:
        environment = {
            "no_proxy": "127.0.0.1",
            "AWS_S3_ENDPOINT": server.url.removeprefix("http://"),
            "AWS_HTTPS": "NO",
            "AWS_VIRTUAL_HOSTING": "FALSE",
            "AWS_ACCESS_KEY_ID": "test-id",
            "AWS_SECRET_ACCESS_KEY": "test-key",
            "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=id;AccountKey=a2V5;BlobEndpoint={server.url}",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(transport, "PLANETARY_COMPUTER_URL", server.url)
        monkeypatch.setattr(transport, "_tokens", {})
        monkeypatch.setattr(transport, "_BACKOFF_SECONDS", 0)
        monkeypatch.setattr(search, "CATALOG_URLS", {"planetary-computer": f"{server.url}/stac/v1"})
        yield server
        server.shutdown()


def add_item(server, name="first", day=2, prefix=None, bounds=(-31, 39, -29, 41), **properties):
    """Add an item that lists the RFI file as its annotation, and return its simulated product."""
    product = synthetic.write_product(server.directory / name, {"VV": synthetic.simulate_sea_counts()})
    (image,) = product.glob("measurement/*")
    (product / "annotation/calibration").mkdir()
    (product / f"annotation/calibration/calibration-{image.stem}.xml").write_text(CALIBRATION)
    root = f"{prefix or server.url + '/blob'}/{name}/{product.name}"
    hrefs = {
        "vv": f"{root}/measurement/{image.name}",
        "schema-product-vv": f"{root}/annotation/rfi/rfi-{image.stem}.xml",
        "schema-calibration-vv": f"{root}/annotation/calibration/calibration-{image.stem}.xml",
    }
    west, south, east, north = bounds
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    properties |= {"sar:instrument_mode": "IW", "sar:polarizations": ["VV"]}
    server.items.append(
        {
            "id": name,
            "collection": "sentinel-1-grd",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {"datetime": f"2024-01-{day:02}T03:04:05Z"} | properties,
            "links": [{"rel": "root", "href": f"{server.url}/stac/v1/"}],
            "assets": {key: {"href": href} for key, href in hrefs.items()},
        }
    )
    return product


def run_search(run, end="2024-01-31", *options, aoi=BOX):
    return run("search", "--aoi", aoi, "--start", "2024-01-01", "--end", end, "-o", "items.json", *options)


def describe_ships(result):
    return [(ship.lon, ship.lat, ship.time, ship.incidence_deg, ship.rcs_dbsm) for ship in result.ships]


def test_search_follows_pages_retries_and_reports_coverage(run, server):
    add_item(server, "half", 31, bounds=(-30, 39, -29, 41))
    add_item(server, "whole", 2)
    add_item(server, "disjoint", 3, bounds=(-20, 39, -19, 41))
    server.error_statuses += [429, 503]
    assert run_search(run).out.splitlines() == [
        "2024-01-02 03:04 IW VV covers 100%: whole",
        "2024-01-31 03:04 IW VV covers 50%: half",
        "wrote 2 items to items.json",
    ]
    assert server.search_bodies[0]["collections"] == ["sentinel-1-grd"]
    assert server.search_bodies[0]["bbox"] == pytest.approx([-30.1, 39.9, -29.9, 40.1])


def test_search_across_the_antimeridian(run, server):
    add_item(server, bounds=(179.5, 0, -179, 1))
    assert "covers 75%" in run_search(run, aoi="179,0,-179,1").out
    assert [body["bbox"] for body in server.search_bodies] == [[-180, 0, -179, 1], [179, 0, 180, 1]]


def test_empty_search_is_reported_by_both_commands(run, server):
    result = run_search(run)
    assert result.status == 0 and "no sentinel-1-grd scene intersects" in result.out
    assert "items.json: contains no STAC items" in run("detect", "items.json", "-o", "ships.csv").err


def test_search_errors_are_one_line_without_the_key(run, server):
    server.error_statuses += [500] * 6
    result = run_search(run, "2024-01-31", "--catalog", f"{server.url}/v1?api_key=secret")
    assert result == (1, "", f"error: {server.url}/v1: the server returned HTTP 500 Internal Server Error\n")
    assert "--end must be an ISO 8601 date" in run_search(run, "01/02/2024").err
    assert "--start must not be after --end" in run_search(run, "2023-01-01").err
    assert not Path("items.json").exists()


def test_signed_hrefs_are_stored_unsigned(run, server):
    add_item(server)
    server.items[0]["assets"]["vv"]["href"] += "?se=2024&sig=secret"
    assert "stored unsigned" in run_search(run).err
    assert "secret" not in Path("items.json").read_text()


@pytest.mark.parametrize("prefix", [None, "s3://bucket", "az://container"])
def test_item_gives_the_result_of_the_local_product(server, prefix):
    expected = scene.detect_scene(add_item(server, prefix=prefix), land="none")
    result = scene.detect_scene(f"{server.url}/stac/v1/collections/grd/items/first", land="none")
    synthetic.assert_detected(result.ships)
    assert describe_ships(result) == describe_ships(expected) and result.ships[0].rcs_dbsm is not None
    if prefix:
        scheme = "AWS4-HMAC-SHA256 Credential=test-id" if prefix.startswith("s3") else "SharedKey id"
        assert all(headers["Authorization"].startswith(scheme) for _, headers, _ in server.file_requests)


@pytest.mark.parametrize("setting", [{"token_lifetime": timedelta(0)}, {"requests_per_token": 2}])
def test_expired_token_is_renewed_and_never_pickled(run, server, setting):
    add_item(server)
    vars(server).update(setting)
    run_search(run)
    opened = scene.open_scene("items.json")
    data = pickle.dumps(opened)
    assert b"secret" not in data
    np.testing.assert_array_equal(
        synthetic.read_all_bands(pickle.loads(data))[0], synthetic.simulate_sea_counts()
    )
    assert server.token_count > 1


def test_requester_pays_needs_the_option(run, server):
    add_item(server, prefix="s3://paid", **{"storage:requester_pays": True})
    run_search(run)
    arguments = "detect", "items.json", "-o", "ships.csv", "--land", "none"
    assert "pass --requester-pays" in run(*arguments).err and not server.file_requests
    assert "wrote 3 ships" in run(*arguments, "--requester-pays").out
    assert all(headers["x-amz-request-payer"] == "requester" for _, headers, _ in server.file_requests)


def test_later_end_processes_only_new_items(run, server):
    add_item(server, "first", 2)
    add_item(server, "second", 14)
    for end, name, ship_count in (("2024-01-10", "first", 3), ("2024-01-20", "second", 6)):
        server.file_requests.clear()
        run_search(run, end)
        result = run("detect", "items.json", "--aoi", BOX, "-o", "ships.csv", "--land", "none")
        assert f"wrote {ship_count} ships" in result.out and "secret" not in result.out + result.err
        assert {path.split("/")[2] for path, _, _ in server.file_requests} == {name}
    assert not any(b"secret" in path.read_bytes() for path in Path().iterdir() if path.is_file())
    assert "is also an input" in run("detect", "items.json", "-o", "items.json").err


def test_invalid_items_fail_separately(run, server):
    for name in ("valid", "local", "missing"):
        add_item(server, name, prefix="file:///data" if name == "local" else None)
    shutil.rmtree(server.directory / "missing")
    run_search(run)
    result = run("detect", "items.json", "-o", "ships.csv", "--land", "none")
    assert "wrote 3 ships" in result.out and "secret" not in result.err
    local, missing = result.err.splitlines()
    assert "local: asset vv must be an http" in local and "missing: " in missing and "404" in missing


def test_rtc_item_has_its_polarisations_and_time(run, server):
    add_item(server)
    item = server.items[0] | {"collection": "sentinel-1-rtc", "assets": {}}
    for name in ("vh", "vv"):
        power = synthetic.simulate_sea_power().astype("f4") / 100
        synthetic.write_raster(server.directory / f"iw-{name}.rtc.tiff", power, **synthetic.UTM)
        item["assets"][name] = {"href": f"{server.url}/blob/iw-{name}.rtc.tiff"}
    Path("item.json").write_text(json.dumps(item))
    result = scene.detect_scene("item.json", land="none")
    synthetic.assert_detected(result.ships)
    assert (result.time.isoformat(), result.ships[0].polarisation) == ("2024-01-02T03:04:05+00:00", "VV+VH")


@pytest.mark.parametrize("catalog", ["planetary_computer", "earth_search", "cdse"])
def test_recorded_items_are_summarized_and_mapped_to_products(run, server, real_data, catalog):
    """No asset is read: the items name real hosts."""
    item = json.loads((real_data / f"stac/{catalog}_s1_grd_item.json").read_text())
    server.items.append(item)
    (summary,) = scene.search_catalog((-180, -80, 180, 80), "2014-01-01", output="items.json")
    assert summary.polarisations == tuple(item["properties"]["sar:polarizations"])
    (source,) = find_sources(["items.json"])
    images, annotations = (
        [file for file in source.parts[0].find_child(name).list_children() if file.is_file()]
        for name in ("measurement", "annotation")
    )
    assert [file.address for file in annotations] == [
        image.address.replace("/measurement/", "/annotation/").replace(".tiff", ".xml") for image in images
    ]
    assert [image.is_requester_pays for image in images] == [catalog == "earth_search"] * len(
        summary.polarisations
    )
