"""`sarcfar evaluate`, on result files whose matches are known by construction."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from sarcfar import scene
from sarcfar.scene._evaluation.matching import match_positions, measure_shore_distances
from tests.scene import synthetic
from tests.scene.synthetic import EARTH

AREA = {"type": "Polygon", "coordinates": [[[-31, 39], [-29, 39], [-29, 41], [-31, 41], [-31, 39]]]}
TIMES = {"a/VV_dB.tif": "2024-01-02T03:04:05Z", "b/VV_dB.tif": "2024-01-14T03:04:05Z"}


def offset_east(metres):
    return EARTH.fwd(-30, 40, 90, metres)[:2]


def write_result(ships, files=("a/VV_dB.tif",)):
    """Write `ships`, each (metres east, properties), as the result of a search of `files`."""
    features = []
    for metres, properties in ships:
        lon, lat = offset_east(metres)
        defaults = {"file": files[0], "lon": lon, "lat": lat, "length_m": 100, "confidence": 0.95}
        features.append({"type": "Feature", "geometry": None, "properties": defaults | properties})
    scenes = [{"file": file, "time": TIMES[file], "searched_area": AREA} for file in files]
    metadata = {"format_version": 1, "scenes": scenes}
    Path("ships.geojson").write_text(json.dumps({"features": features, "sarcfar": metadata}))


def write_truth(header, *rows):
    lines = [",".join(map(str, (*offset_east(metres), *cells))) for metres, *cells in rows]
    Path("truth.csv").write_text("\n".join([header, *lines]))


def get_counts(truth="truth.csv", result="ships.geojson"):
    metrics = scene.evaluate_detections(result, truth).overall
    return metrics.true_positives, metrics.false_positives, metrics.false_negatives


def test_metrics_table_and_error_layer(run):
    ghost, weak = {"flags": "ghost"}, {"confidence": 0.3}
    write_result([(199, {}), (1000, weak), (1050, weak), (2201, {}), (3000, ghost)])
    write_truth("lon,lat,length_m", (0, 90), (1000, 130), (2000, ""), (3000, 50), (200_000, 50))
    result = run("evaluate", "ships.geojson", "--truth", "truth.csv", "-o", "m.json", "--errors", "e.csv")
    assert (result.status, result.err) == (0, "")
    assert " ".join(result.out.splitlines()[1].split()) == "all 2 2 2 0.500 0.500 0.500 20.0 m -10.0 m"
    report = json.loads(Path("m.json").read_text())
    assert report["ignored_truth_count"] == 1
    assert report["by_shore_distance"]["over 10 km"] == report["overall"]
    assert report["by_shore_distance"]["0-2 km"]["precision"] is None
    assert list(report["by_min_confidence"]["0.5"].values())[:5] == [1, 1, 3, 0.5, 0.25]
    rows = csv.DictReader(Path("e.csv").read_text("utf-8-sig").splitlines())
    errors = {round(EARTH.inv(-30, 40, float(r["lon"]), float(r["lat"]))[2]): r["outcome"][6:] for r in rows}
    assert errors == {1050: "positive", 2201: "positive", 2000: "negative", 3000: "negative"}


@pytest.mark.parametrize("centre", [(3, 55), (180, -70)])
def test_matching_equals_dense_assignment(centre):
    rng = np.random.default_rng(0)
    first, second = (
        np.column_stack(
            EARTH.fwd(*np.tile(centre, (n, 1)).T, rng.uniform(0, 360, n), rng.uniform(0, 1500, n))[:2]
        )
        for n in (60, 50)
    )
    distances = EARTH.inv(*np.repeat(first, 50, axis=0).T, *np.tile(second, (60, 1)).T)[2].reshape(60, 50)
    pairs = np.column_stack(linear_sum_assignment(np.where(distances <= 200, distances, 1e6)))
    expected = pairs[distances[*pairs.T] <= 200]
    np.testing.assert_array_equal(match_positions(first, second, 200), expected)


def test_xview3_labels_are_selected_by_scene_and_uncertain_ones_are_ignored(run):
    write_result([(0, {}), (1000, {}), (2000, {}), (4000, {})])
    write_truth(
        "detect_lon,detect_lat,scene_id,is_vessel,confidence",
        *[(0, "a", True, "HIGH"), (1000, "a", "", "LOW"), (2000, "a", False, "HIGH")],
        *[(3000, "a", True, "MEDIUM"), (4000, "other", True, "HIGH"), (5000, "a", True, "LOW")],
    )
    assert get_counts() == (1, 1, 1)


def test_overlapping_scenes_need_a_scene_or_time_column(run):
    write_result([(0, {}), (1000, {"file": "b/VV_dB.tif"})], tuple(TIMES))
    write_truth("lon,lat,time", (0, "2024-01-02T03:05:00Z"), (1000, "2024-01-14"), (0, "2024-01-14"))
    assert get_counts() == (2, 0, 1)
    write_truth("lon,lat", (0,))
    with pytest.raises(ValueError, match=r"truth\.csv: several scenes cover .* add a column scene or time"):
        get_counts()


@pytest.mark.parametrize("suffix", [".geojson", ".csv", ".gpkg"])
def test_detected_ships_match_simulated_ones_in_a_projected_layer(run, suffix):
    geopandas = pytest.importorskip("geopandas")
    synthetic.write_raster(Path("sea.tif"), synthetic.simulate_sea_counts(), **synthetic.UTM)
    scene.detect_scene("sea.tif", outputs=f"ships{suffix}", scale="amplitude", land="none")
    rows, cols = synthetic.get_positions(synthetic.SHIPS).T
    points = geopandas.points_from_xy(500_005 + 10 * cols, 6_099_995 - 10 * rows, crs=32631)
    geopandas.GeoDataFrame({"Length (m)": [200, 300, 120]}, geometry=points.buffer(50)).to_file("truth.gpkg")
    result = scene.evaluate_detections(f"ships{suffix}", "truth.gpkg", max_distance=20, errors=f"e{suffix}")
    assert result.overall.f1 == 1 and result.overall.length_mae_m < 30
    assert get_counts(f"ships{suffix}", f"ships{suffix}") == (3, 0, 0)


def test_shore_distance_increases_by_the_offset_from_a_straight_coast():
    # The Dutch coast at Zandvoort runs along a bearing of 22 degrees.
    positions = np.array(
        [EARTH.fwd(4.524, 52.372, 292, metres)[:2] for metres in (-1000, 1500, 4000, 30_000)]
    )
    np.testing.assert_allclose(measure_shore_distances(positions), [0, 1500, 4000, np.inf], atol=250)


def test_lengths_in_other_units_are_rejected(run):
    write_result([(0, {})])
    write_truth("lon,lat,Length (m)", (0, 90))
    assert scene.evaluate_detections("ships.geojson", "truth.csv").overall.length_bias_m == 10
    write_truth("lon,lat,Length (ft)", (0, 300))
    with pytest.raises(ValueError, match=r"must be in metres, got the column 'Length \(ft\)'"):
        get_counts()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--truth", "absent.csv"], "absent.csv: no such file"),
        (["--truth", "truth.csv", "--max-distance", "0"], "--max-distance must be in"),
        (["--truth", "truth.csv", "--errors", "truth.csv"], "is also an input"),
        (["--truth", "truth.csv"], "truth.csv: the time in line 2 must be ISO 8601"),
    ],
)
def test_invalid_input_gives_one_line(run, arguments, message):
    write_result([])
    write_truth("lon,lat,time", (0, "01/02/2024"))
    result = run("evaluate", "ships.geojson", *arguments)
    assert result.status == 1 and message in result.err and result.err.count("\n") == 1
