import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from sarcfar import Detection, scene
from sarcfar.scene._sites import find_sites
from tests.scene import synthetic

START = datetime(2024, 1, 2, 6, tzinfo=UTC)
TURBINE, EASTERN_SITE = (3.0, 55.0), (3.5, 55.0)


def make_result(day, positions, east=4.0, flags=()):
    """Return a result that covers 2° E to `east`, with up to 30 m of noise on each of `positions`."""
    rng, time = np.random.default_rng(day), START + timedelta(days=day)
    detection = Detection(1, 1, (0, 0, 2, 2), 2, 2, 20, 20, 0, 20)
    noisy_positions = [
        synthetic.EARTH.fwd(*position, rng.uniform(0, 360), rng.uniform(0, 30))[:2] for position in positions
    ]
    ships = [
        scene.Ship(detection, *position, 0, 20, 20, time, None, None, None, flags=flags)
        for position in noisy_positions
    ]
    area = {"type": "Polygon", "coordinates": [[(2, 54), (east, 54), (east, 56), (2, 56), (2, 54)]]}
    return scene.SceneResult(
        Path(f"{day}.tif"), None, ships, 1, 1e4, 0, 0, 0, {}, (), time=time, searched_area=area
    )


def summarize_sites(sites):
    return [(round(site.lon, 2), site.seen, site.covered, site.fixed) for site in sites]


@pytest.mark.parametrize("suffix", ["geojson", "csv", "gpkg"])
def test_site_is_fixed_if_detected_in_most_scenes_that_cover_it(tmp_path, suffix):
    anchored, passing = (2.5, 55.0), (2.75, 55.0)
    results = [make_result(12 * k, [TURBINE, EASTERN_SITE, anchored]) for k in range(3)]
    results += [make_result(12 * k, [TURBINE], east=3.2) for k in range(3, 7)]
    results += [
        make_result(100, [passing], east=3.2),
        make_result(112, [anchored], east=3.2, flags=("ghost",)),
    ]
    scene.write_ships(tmp_path / f"a.{suffix}", results[:5])
    scene.write_ships(tmp_path / f"b.{suffix}", results[3:])  # two scenes are in both files
    sites = find_sites(tmp_path, tmp_path / f"sites.{suffix}")
    expected = [(2.5, 3, 9, False), (2.75, 1, 9, False), (3.0, 7, 9, True), (3.5, 3, 3, True)]
    assert sorted(summarize_sites(sites)) == expected
    assert (sites[0].first, sites[0].last) == (START, START + timedelta(days=72))
    assert synthetic.EARTH.inv(sites[0].lon, sites[0].lat, *TURBINE)[2] < 20
    assert find_sites(tmp_path, tmp_path / f"sites.{suffix}") == sites
    with pytest.raises(ValueError, match="also an input"):
        find_sites(tmp_path, tmp_path / f"a.{suffix}")
    with pytest.raises(ValueError, match=f"sites.{suffix}: "):
        find_sites(tmp_path / f"sites.{suffix}")


def test_turbine_built_during_the_series_is_fixed_and_a_shipping_lane_is_not(tmp_path):
    lane = [synthetic.EARTH.fwd(*EASTERN_SITE, 0, 90 * k)[:2] for k in range(30)]
    scene.write_ships(
        tmp_path / "a.csv", [make_result(12 * k, [lane[k], TURBINE][: 1 + (k > 20)]) for k in range(30)]
    )
    assert [site for site in summarize_sites(find_sites(tmp_path / "a.csv")) if site[3]] == [
        (3.0, 9, 30, True)
    ]


def test_ship_at_anchor_on_consecutive_days_is_not_fixed(tmp_path):
    scene.write_ships(path := tmp_path / "a.csv", [make_result(day, [TURBINE]) for day in range(3)])
    assert summarize_sites(find_sites(path)) == [(3.0, 3, 3, False)]
    assert summarize_sites(find_sites(path, min_span_days=2)) == [(3.0, 3, 3, True)]
    with pytest.raises(ValueError, match="min_span_days"):
        find_sites(path, min_span_days=-1)


def test_site_reported_by_one_of_two_overlapping_scenes_is_fixed(tmp_path):
    results = [make_result(day, [TURBINE]) for day in (0, 12, 24)]
    results += [replace(result, path=Path(f"east_{result.path}"), ships=[]) for result in results]
    scene.write_ships(path := tmp_path / "a.geojson", results)
    assert summarize_sites(find_sites(path)) == [(3.0, 3, 6, True)]


def test_coverage_is_estimated_for_results_without_a_searched_area(tmp_path):
    scene.write_ships(
        path := tmp_path / "a.geojson",
        [make_result(12 * k, [TURBINE, EASTERN_SITE][: 1 + (k < 3)]) for k in range(8)],
    )
    document = json.loads(path.read_text())
    for entry in document["sarcfar"]["scenes"]:
        del entry["searched_area"], entry["time"]
    path.write_text(json.dumps(document))
    assert summarize_sites(find_sites(path)) == [(3.0, 8, 8, True), (3.5, 3, 8, False)]


@pytest.mark.parametrize("suffix", ["geojson", "csv", "gpkg"])
def test_site_file_passed_as_exclude_removes_fixed_detections(tmp_path, suffix):
    for day, ships in enumerate([synthetic.SHIPS, synthetic.SHIPS[:1], synthetic.SHIPS[:1]]):
        raster = synthetic.write_raster(
            tmp_path / f"{day}.tif", synthetic.simulate_sea_counts(ships=ships, seed=day), **synthetic.UTM
        )
        scene.detect_scene(
            raster, outputs=tmp_path / f"{day}.csv", time=START + timedelta(12 * day), land="none"
        )
    find_sites(tmp_path, sites := tmp_path / f"sites.{suffix}")
    synthetic.assert_detected(
        scene.detect_scene(tmp_path / "0.tif", exclude=[str(sites)], land="none").ships, synthetic.SHIPS[1:]
    )
