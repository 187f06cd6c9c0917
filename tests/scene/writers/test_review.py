"""The review page, in Chromium and Firefox."""

import csv
import json
import re
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from sarcfar import scene
from sarcfar.scene._ships import REJECTION_FLAGS
from tests.scene import synthetic
from tests.scene.ais.test_matching import TIME, make_report_rows, write_ais
from tests.scene.writers import browsers


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_tab(request, tmp_path_factory):
    launch = getattr(browsers, f"launch_{request.param}")
    with launch(tmp_path_factory.mktemp(request.param)) as tab:
        yield tab


@pytest.fixture
def open_page(browser_tab):
    """``open_page(path)`` loads a page with empty storage. It must raise no error and open no dialog."""

    def open_with_empty_storage(path):
        browser_tab.evaluate(
            "location.protocol === 'file:' && [localStorage.clear(), sessionStorage.clear()]"
        )
        browser_tab.resize(1400, 800)
        browser_tab.open(path)
        return browser_tab

    browser_tab.errors.clear()
    yield open_with_empty_storage
    assert not browser_tab.errors


@pytest.fixture
def page_path(tmp_path):
    return tmp_path / "ships.html"


def write_page(path, *results):
    scene.write_ships(path, results, reopen=lambda result: scene.open_scene(result.path))
    return path


def detect_in_raster(path, pixels=None, profile=synthetic.UTM, **options):
    raster = synthetic.write_raster(
        path, synthetic.simulate_sea_counts() if pixels is None else pixels, **profile
    )
    return scene.detect_scene(raster, **{"land": "none", "time": TIME} | options)


def get_column_texts(tab, number):
    return tab.get_texts(f"#rows .row > :nth-child({number})")


def get_statuses(tab):
    return get_column_texts(tab, 2)


def get_properties(tab):
    return dict(zip(tab.get_texts("#properties dt"), tab.get_texts("#properties dd"), strict=True))


def get_screen_position(tab, row, col):
    """Return the position of a pixel of a 300 x 400 scene while the whole scene is displayed."""
    tab.wait_for_frame()
    box = tab.scroll_to("#map")
    zoom = 0.98 * min(box["width"] / 400, box["height"] / 300)
    return box["x"] + box["width"] / 2 + (col - 199.5) * zoom, box["y"] + box["height"] / 2 + (
        row - 149.5
    ) * zoom


def get_map_colour(tab, row, col):
    (x, y), box = get_screen_position(tab, row, col), tab.scroll_to("#map")
    return tab.query(
        "#map", f"[...element.getContext('2d').getImageData({x - box['x']}, {y - box['y']}, 1, 1).data]"
    )[0]


def load_review(tab, path):
    tab.upload("#review-file", path)
    return browsers.wait_until(lambda: path.name in (text := tab.get_text("#message")) and text)


def export_geojson(tab, path):
    document = json.loads(tab.download("#export-geojson", path).read_text())
    return [feature["properties"] for feature in document["features"]], document["sarcfar"]["scenes"]


def test_decisions_and_undo_persist_across_reload_and_apply_to_exports(
    run_job, open_page, page_path, tmp_path
):
    result = run_job(page_path, tmp_path / "ships.csv")
    tab = open_page(page_path)
    assert "=</script><img src=x" in get_properties(tab)["AIS"]
    assert "=<b>&'sea.tif" in tab.get_text("#scene")
    assert tab.query("#chip img", "element.naturalWidth")[0] >= 48

    tab.press(*"krr")
    tab.reload()
    tab.press("u")
    assert get_statuses(tab) == ["kept", "rejected", "to review"]

    tab.click("#headings :nth-child(4)")
    assert get_statuses(tab) == ["to review", "kept", "rejected"]
    tab.set_value("#status-filter", "dark")
    assert get_statuses(tab) == ["to review", "rejected"]
    tab.set_value("#min-length", "200")
    assert get_statuses(tab) == ["rejected"]
    tab.click("#search")
    tab.press(*"kr")
    assert (get_statuses(tab), tab.get_text("#progress")) == ([], "1 to review, 1 kept, 1 rejected")

    header, first, _, third = (tmp_path / "ships.csv").read_text().splitlines()
    lines = tab.download("#export-csv", tmp_path / "export.csv").read_text().splitlines()
    assert lines == [f"{header},review_status", f"{first},accepted", f"{third},unreviewed"]
    rows, (metadata,) = export_geojson(tab, tmp_path / "export.geojson")
    assert [row["id"] for row in rows] == [result.ships[0].id, result.ships[2].id]
    assert (metadata["ships"], metadata["rejected"]) == (2, len(result.rejected) + 1)
    assert (metadata["settings"]["ais"]["matched"], metadata["settings"]["ais"]["dark"]) == (1, 1)


def test_review_file_transfers_decisions_and_invalid_files_change_nothing(
    run_job, open_page, page_path, tmp_path
):
    ship_id = run_job(page_path).ships[2].id
    tab = open_page(page_path)
    tab.press(*"kra")
    tab.click_at(*get_screen_position(tab, 200, 100))
    review_path = tab.download("#save-review", tmp_path / "saved.json")
    review = json.loads(review_path.read_text())
    review["decisions"]["0123456789ab-1-2"] = "rejected"
    review_path.write_text(json.dumps(review), "utf-8-sig")

    tab = open_page(page_path)
    tab.press("r")
    invalid_files = {
        "it is not valid JSON": json.dumps(review)[:-5],
        "not a file that Save review wrote": '{"type": "FeatureCollection"}',
        "must be 1, got 2": '{"sarcfar_review": 2}',
        'got "maybe"': json.dumps(review | {"decisions": {ship_id: "accepted", "other": "maybe"}}),
    }
    for index, (expected, text) in enumerate(invalid_files.items()):
        (path := tmp_path / f"invalid{index}.json").write_text(text)
        assert expected in load_review(tab, path)
    assert get_statuses(tab) == ["rejected", "to review", "to review"]
    assert load_review(tab, review_path) == (
        "Loaded 3 decisions from saved.json, replaced 1 of yours, "
        "ignored 1 for ships that are not on this page."
    )
    assert get_statuses(tab) == ["kept", "rejected", "to review", "added"]
    tab.click("#undo")
    assert get_statuses(tab) == ["rejected", "to review", "to review"]


def test_decisions_survive_the_addition_of_a_scene(open_page, page_path, tmp_path):
    first, second = (detect_in_raster(tmp_path / name) for name in ("a.tif", "b.tif"))
    tab = open_page(write_page(page_path, second))
    tab.press(*"kr")
    tab.open(write_page(page_path, first, second))
    assert get_statuses(tab) == [*["to review"] * 3, "kept", "rejected", "to review"]
    assert tab.get_texts("#scene option") == ["a.tif (3 to review)", "b.tif (1 to review)"]


# The key and ids that commit 4c4bd0d embeds for the three ships below, and its storage format.
LEGACY_PAGE = """<!doctype html><meta charset="utf-8">
<script id="data" type="application/json">{
"key": "aaf6976d6f62ab6737e1afe5fa9cc1d4742865f7944ab58bb99267e15fce5377",
"table": {"id": ["s-60-70", "s-128-256", "s-230-330"]}}</script><script>
const { key } = JSON.parse(document.getElementById("data").textContent);
for (const [index, value] of ["kept", "rejected", "rejected"].entries()) {
  localStorage.setItem(`sarcfar:${key.slice(0, 16)}:${index}`, value);
}
</script>"""


@pytest.mark.parametrize("has_same_ships", [True, False])
def test_decisions_of_version_0_2_0_are_migrated(open_page, page_path, tmp_path, has_same_ships):
    result = detect_in_raster(tmp_path / "a.tif")
    ships = [
        replace(ship, id=f"s-{row}-{col}", detection=replace(ship.detection, row=row + 0.25, col=float(col)))
        for ship, (row, col) in zip(result.ships, [(60, 70), (128, 256), (230, 330)], strict=True)
    ]
    page_path.write_text(LEGACY_PAGE)
    tab = open_page(page_path)
    if has_same_ships:
        page_path.unlink()
        expected = ["kept", "rejected", "rejected"]
    else:
        ships = [ships[2], replace(ships[1], id="new"), ships[0]]
        write_page(page_path, replace(result, ships=ships))  # is overwritten before any browser opens it
        expected = ["rejected", "to review", "kept"]
    tab.open(write_page(page_path, replace(result, ships=ships)))
    assert get_statuses(tab) == expected

    tab.click("#rows .row")
    tab.press("r" if has_same_ships else "k")
    tab.reload()
    assert get_statuses(tab) == ["rejected" if has_same_ships else "kept", *expected[1:]]


@pytest.mark.parametrize(
    ("crs", "left", "top"),
    [("EPSG:32631", 500_000, 6_100_000), ("EPSG:3832", 3_338_000, 1_000_000)],
    ids=["utm", "antimeridian"],
)
def test_added_ship_is_exported_at_the_displayed_coordinates(open_page, page_path, tmp_path, crs, left, top):
    profile = {"crs": crs, "transform": synthetic.rasterio.Affine(10, 0, left, 0, -10, top)}
    tab = open_page(write_page(page_path, detect_in_raster(tmp_path / "a.tif", profile=profile)))
    tab.click("#add")
    tab.click_at(*get_screen_position(tab, 200, 170))
    assert tab.get_text("#coordinates") == get_properties(tab)["Position"]
    tab.reload()

    rows, (metadata,) = export_geojson(tab, tmp_path / "export.geojson")
    added = rows[-1]
    assert (added["review_status"], metadata["ships"], len(rows)) == ("added", 4, 4)
    assert (added["row"], added["col"]) == pytest.approx((200, 170), abs=1)
    to_lonlat = synthetic.pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform
    expected = to_lonlat(left + 10 * (added["col"] + 0.5), top - 10 * (added["row"] + 0.5))
    assert (added["lon"], added["lat"]) == pytest.approx(expected, abs=2e-6)
    assert len(scene.find_sites(tmp_path / "export.geojson")) == 4
    tab.click("#undo")
    assert get_statuses(tab) == ["to review"] * 3


def test_ghost_is_explained_and_exported_unflagged_once_restored(open_page, page_path, tmp_path):
    result = detect_in_raster(tmp_path / "a.tif")
    pixels = np.full((300, 400), 100, np.uint16)
    pixels[60, 70], pixels[260, 70] = 1000, 10_000
    synthetic.write_raster(result.path, pixels, **synthetic.UTM)
    ghost = replace(
        result.ships[0],
        detection=replace(result.ships[0].detection, row=60.0, col=70.0),
        flags=("near_shore", "ghost"),
        confidence=0.0,
        ghost_source_row=260.0,
        ghost_source_col=70.0,
    )
    other = replace(result.ships[1], flags=(*sorted(REJECTION_FLAGS), "at_edge"))
    tab = open_page(write_page(page_path, replace(result, ships=[ghost, other], rejected=[ghost, other])))
    properties = get_properties(tab)
    assert "azimuth ambiguity" in properties["ghost"]
    assert properties["Source"] == "2.00 km away, 20 dB brighter"
    assert any(
        get_map_colour(tab, row, 70)[0] > 2 * get_map_colour(tab, row, 90)[0] for row in range(150, 156)
    )

    tab.press("k")
    assert all(get_properties(tab)[flag] != "flagged" for flag in other.flags)
    (row,), (metadata,) = export_geojson(tab, tmp_path / "export.geojson")
    assert (row["flags"], row["confidence"], row.get("ghost_source_row")) == ("near_shore", None, None)
    assert (metadata["ships"], metadata["rejected"]) == (1, 1)
    csv_path = tab.download("#export-csv", tmp_path / "export.csv")
    assert [row["review_status"] for row in csv.DictReader(csv_path.read_text().splitlines())] == ["accepted"]
    assert [len(scene.find_sites(path)) for path in (csv_path, tmp_path / "export.geojson")] == [1, 1]


def test_each_scene_is_listed_with_its_warnings_and_masked_area(open_page, page_path, tmp_path):
    position = synthetic.utm_pixel_to_lonlat(60, 70)
    ais = write_ais(tmp_path / "ais.csv", make_report_rows(7, position, time=TIME - timedelta(days=1)))
    paths = [tmp_path / f"S1A_IW_GRDH_1SDV_202401{day}_calibrated.tif" for day in ("02", "14", "26")]
    corners = [synthetic.utm_pixel_to_lonlat(*pixel) for pixel in [(320, -20), (-20, 200), (-20, 420)]]
    results = [
        detect_in_raster(paths[0], ais=[ais]),
        detect_in_raster(paths[1], land=(*corners[0], *corners[2])),
        detect_in_raster(paths[2], aoi=(*corners[0], *corners[1])),
    ]
    tab = open_page(write_page(page_path, *results))
    assert [text.lstrip("⚠ ") for text in tab.get_texts("#scene option")] == [
        "…20240102… (3 to review)",
        "…20240114… (no detections)",
        "…20240126… (1 to review)",
    ]
    notes = tab.get_text("#scene-notes")
    assert ("3 unknown" in notes, "dark" in notes.partition("⚠")[0]) == (True, False)
    assert results[0].notes[-1] in notes
    tab.set_value("#status-filter", "dark")
    assert "The AIS status of 3 ships is unknown" in get_properties(tab)["Note"]
    tab.set_value("#status-filter", "all")

    tab.click("#next-scene")
    assert "no sea is left to search (100% masked" in get_properties(tab)["Note"]
    assert tab.get_text("#scene-progress") == "Scene 2 of 3, 2 left to review"
    tab.press(*"knk")
    assert get_statuses(tab) == [*["to review"] * 3, "kept"]
    assert tab.get_text("#scene-progress") == "Scene 3 of 3, 1 left to review"
    searched, masked = (get_map_colour(tab, 200, col) for col in (190, 210))
    assert (searched[0] == searched[2], masked[0] > masked[2] + 20) == (True, True)

    tab.set_value("#scene", tab.get_texts("#scene option")[0])
    tab.press("ArrowDown", "ArrowDown", "p")
    assert (tab.evaluate("document.activeElement.id"), tab.get_text("#scene-progress")[:7]) == (
        "scene",
        "Scene 2",
    )


def test_undetected_ais_ship_is_displayed_and_takes_no_decision(run_job, open_page, page_path):
    run_job(page_path)
    tab = open_page(page_path)
    ship_chip = tab.query("#chip img", "element.src")
    tab.click_at(*get_screen_position(tab, 250, 60))
    lon, lat = synthetic.utm_pixel_to_lonlat(250, 60)
    properties = get_properties(tab)
    assert (properties["AIS"], properties["Speed"]) == ("=SHIP 8, MMSI 8", "0.0 kn")
    assert [float(text) for text in re.findall(r"[\d.]+", properties["Position"])] == pytest.approx(
        [lat, lon], abs=1e-5
    )
    assert tab.query("#chip img", "element.src") != ship_chip
    tab.press(*"kr")
    assert get_statuses(tab) == ["to review"] * 3

    tab.click("#rows .row")
    tab.click("#unseen summary")
    tab.click("#unseen button")
    assert get_properties(tab) == properties


def test_search_and_limits_agree_with_the_displayed_values(open_page, page_path, tmp_path):
    result = detect_in_raster(tmp_path / "a.tif")
    ships = [
        replace(
            result.ships[0],
            id=f"ab12cd-{number}",
            mmsi=212_000_000 + number,
            vessel_name=f"SIMULATED {number}",
        )
        for number in range(40)
    ]
    ships = [replace(ship, length_m=99.4, confidence=0.894) for ship in ships]
    ships[:2] = replace(ships[0], length_m=99.6), replace(ships[1], confidence=0.896)
    tab = open_page(write_page(page_path, replace(result, ships=ships)))
    for selector, value, expected_id in [
        ("#search", "simulated  12", "ab12cd-12"),
        ("#search", "ab12cd-3", "ab12cd-3"),
        ("#search", "a.tif, 212000007", "ab12cd-7"),
        ("#min-length", "100", "ab12cd-0"),
        ("#min-confidence", "0.9", "ab12cd-1"),
    ]:
        tab.set_value(selector, value)
        assert (tab.get_text("#count"), get_properties(tab)["Id"]) == ("1 of 40", expected_id)
        tab.set_value(selector, "")


def test_repeated_input_decides_one_ship_and_controls_keep_the_focus(run_job, open_page, page_path):
    run_job(page_path)
    tab = open_page(page_path)
    for repeat_input in (
        lambda: tab.click("#reject", 2),
        lambda: tab.hold_key("r", 3),
        lambda: tab.hold_key("Enter", 3),
    ):
        repeat_input()
        assert get_statuses(tab) == ["rejected", "to review", "to review"]
        tab.press("u")

    tab.click("#headings :nth-child(4)")
    ascending = get_column_texts(tab, 4)
    tab.press("Enter")
    assert get_column_texts(tab, 4) == ascending[::-1]
    tab.set_value("#status-filter", "unreviewed")
    tab.press("r")
    assert tab.evaluate("[document.activeElement.id, document.activeElement.value]") == [
        "status-filter",
        "unreviewed",
    ]
    assert get_statuses(tab) == ["to review"] * 2


def test_small_windows_show_the_list_and_whole_headings(run_job, open_page, page_path):
    run_job(page_path)
    tab = open_page(page_path)
    tab.click("#headings :nth-child(3)")
    for size in [(780, 360), (1200, 360), (390, 750)]:
        tab.resize(*size)
        tab.wait_for_frame()
        assert tab.scroll_to("#list")["height"] >= 104
        assert not any(tab.query("html, #headings button", "element.scrollWidth > element.clientWidth"))


def test_pinch_and_wheel_zoom_about_their_position(run_job, open_page, page_path):
    ship = run_job(page_path).ships[1]
    tab = open_page(page_path)
    x, y = get_screen_position(tab, ship.detection.row, ship.detection.col)
    tab.touch([[(x - offset, y), (x + offset, y)] for offset in range(30, 91, 20)])
    tab.wait_for_frame()
    assert get_properties(tab)["Id"] != ship.id
    left, _ = get_screen_position(tab, ship.detection.row, ship.detection.col - 20)
    tab.click_at(x + 3 * (left - x), y)
    expected = synthetic.utm_pixel_to_lonlat(ship.detection.row, ship.detection.col - 20)[::-1]
    displayed = [float(text) for text in re.findall(r"[\d.]+", tab.get_text("#coordinates"))]
    assert displayed == pytest.approx(expected, abs=2e-4)
    tab.scroll_at(x, y, -400)
    tab.wait_for_frame()
    tab.click_at(x, y)
    assert get_properties(tab)["Id"] == ship.id


def test_large_list_is_virtualized(run_job, open_page, page_path):
    result = run_job()
    ships = [replace(result.ships[0], id=str(number)) for number in range(2000)]
    scene.write_ships(page_path, [replace(result, ships=ships)])
    tab = open_page(page_path)
    tab.press("End", "r")
    assert len(get_statuses(tab)) < 20
    assert (get_statuses(tab)[-1], get_properties(tab)["Id"]) == ("rejected", "1999")
