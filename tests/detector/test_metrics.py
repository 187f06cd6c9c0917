"""Suppression and metrics against plain references."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from oeyolo._evaluation.evaluate import map_classes
from oeyolo._evaluation.metrics import AREA_RANGES, match_detections
from oeyolo._predict.overlap import (
    average_matching_boxes,
    compute_paired_overlap,
    corners_to_boxes,
    suppress_overlaps,
)
from oeyolo._predict.result import Result
from oeyolo.data import Sample
from oeyolo.training import ablation
from tests.detector import reference


def draw_boxes(rng, count):
    corners = rng.uniform(0, 60, (count, 2))
    return np.hstack([corners, corners + rng.uniform(8, 30, (count, 2))]).astype(np.float32)


@pytest.mark.parametrize("seed", range(4))
def test_suppression_equals_the_reference(seed):
    rng = np.random.default_rng(seed)
    count = 80 * seed
    boxes, scores, labels = draw_boxes(rng, count), rng.random(count).round(2), rng.integers(2, size=count)
    expected = reference.apply_nms(boxes.tolist(), scores, labels, 0.4)
    assert suppress_overlaps(boxes, scores, labels, 0.4, 1000).tolist() == expected
    assert suppress_overlaps(boxes, scores, labels, 0.4, 5).tolist() == expected[:5]


def test_voting_averages_overlapping_boxes_by_squared_score():
    rng = np.random.default_rng(0)
    boxes, scores, labels = draw_boxes(rng, 400), rng.random(400), rng.integers(2, size=400)
    kept = suppress_overlaps(boxes, scores, labels, 0.5, 30)
    voted = average_matching_boxes(boxes, scores, labels, kept)
    for box, i in zip(voted, kept, strict=True):
        close = [
            j
            for j in range(400)
            if labels[j] == labels[i] and reference.compute_iou(boxes[i], boxes[j]) > 0.6
        ]
        np.testing.assert_allclose(box, np.average(boxes[close], 0, scores[close] ** 2), rtol=1e-5)
    assert not np.allclose(voted, boxes[kept])


def simulate_results(seed, noise=2.0, image_count=25):
    rng, samples, results = np.random.default_rng(seed), [], []
    for _ in range(image_count):
        count = rng.integers(5)
        boxes, labels = draw_boxes(rng, count), rng.integers(2, size=count)
        samples.append(Sample(Path("x"), (99, 99), boxes, labels, rng.random(count) < 0.1))
        detections = np.vstack([boxes + noise * rng.uniform(-1, 1, boxes.shape), draw_boxes(rng, 2)])
        results.append(
            Result(
                detections,
                rng.random(count + 2) + (np.arange(count + 2) < count) / 2,
                np.append(labels, [0, 2]),
            )
        )
    return samples, results


def compute_pycocotools_ap(samples, results, stats=(1, 0)):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))

    def build_entry(image, box, label):
        x0, y0, x1, y1 = map(float, box)
        return {"image_id": image, "category_id": int(label), "bbox": [x0, y0, x1 - x0, y1 - y0]}

    labelled = [
        build_entry(image, box, label)
        | {"iscrowd": int(crowd), "area": float(np.prod(box[2:] - box[:2])), "id": 100 * image + number + 1}
        for image, s in enumerate(samples)
        for number, (box, label, crowd) in enumerate(zip(s.boxes, s.labels, s.crowd, strict=True))
    ]
    truth = coco.COCO()
    images, categories = ([{"id": n} for n in range(count)] for count in (len(samples), 3))
    truth.dataset = {"info": {}, "images": images, "categories": categories, "annotations": labelled}
    truth.createIndex()
    detected = [
        build_entry(image, box, label) | {"score": score}
        for image, result in enumerate(results)
        for box, score, label in zip(*result, strict=True)
    ]
    evaluator = cocoeval.COCOeval(truth, truth.loadRes(detected), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return tuple(evaluator.stats[list(stats)])


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_equals_cocos_with_repeated_images(seed):
    samples, results = simulate_results(seed)
    matches = match_detections(samples, results, 3)
    assert matches.compute_average_precision() == pytest.approx(compute_pycocotools_ap(samples, results))

    drawn = np.random.default_rng(seed).integers(len(samples), size=len(samples))
    expected = compute_pycocotools_ap([samples[n] for n in drawn], [results[n] for n in drawn])
    assert matches.compute_average_precision(np.bincount(drawn, minlength=len(samples))) == pytest.approx(
        expected
    )


def test_average_precision_by_size_is_cocos():
    samples, results = simulate_results(5, image_count=60)
    zooms = [1 + 2 * (number % 4) for number in range(60)]
    samples = [
        dataclasses.replace(item, boxes=item.boxes * zoom) for item, zoom in zip(samples, zooms, strict=True)
    ]
    results = [
        dataclasses.replace(item, boxes=item.boxes * zoom) for item, zoom in zip(results, zooms, strict=True)
    ]
    by_size = [
        match_detections(samples, results, 3, areas=areas).compute_average_precision()[1]
        for areas in AREA_RANGES.values()
    ]
    assert by_size == pytest.approx(compute_pycocotools_ap(samples, results, stats=(3, 4, 5)))


def test_the_classes_average_to_the_whole():
    matches = match_detections(*simulate_results(0), 3)
    by_class = [matches.select_class(label).compute_average_precision() for label in (0, 1)]
    assert by_class[0] != by_class[1]
    assert np.mean(by_class, 0) == pytest.approx(matches.compute_average_precision())


def build_rectangle(x, y, length, width, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    sides = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (length / 2, width / 2)
    return sides @ [[cos, sin], [-sin, cos]] + (x, y)


def test_rotated_overlap_is_shapelys():
    shapely, rng = pytest.importorskip("shapely"), np.random.default_rng(0)
    first, second = (
        np.array([build_rectangle(*row) for row in rng.uniform(1, [20, 20, 40, 15, 180], (300, 5))])
        for _ in range(2)
    )
    second[:100], second[100:120] = second[:100, ::-1], first[100:120]
    a, b = shapely.polygons(first), shapely.polygons(second)
    shared = shapely.area(shapely.intersection(a, b))
    expected = shared / shapely.area(shapely.union(a, b)), shared / shapely.area(a)
    np.testing.assert_allclose(compute_paired_overlap(first, second), expected, atol=1e-9)


def test_rotated_matching_rejects_a_perpendicular_box_and_ignores_objects_without_corners():
    truth = np.array([build_rectangle(x, 50, 40, 8, 45) for x in (50, 150, 250)], np.float32)
    detections = np.array([truth[0], build_rectangle(150, 50, 40, 8, -45), truth[2]])
    labels, boxes = np.zeros(3, int), corners_to_boxes(truth)
    truth[2] = np.nan
    sample = Sample(Path("x"), (99, 299), boxes, labels, np.zeros(3, bool), truth)
    result = Result(corners_to_boxes(detections), np.array([0.9, 0.8, 0.7]), labels, detections)
    axis_aligned, rotated = (
        match_detections([sample], [result], 1, rotated=x).compute_summary(0.5) for x in (False, True)
    )
    assert (axis_aligned["precision"], axis_aligned["recall"], rotated["precision"], rotated["recall"]) == (
        1,
        1,
        0.5,
        0.5,
    )


def test_suppression_keeps_a_moored_neighbour_and_drops_a_part_of_a_ship():
    ships = [(50, 50, 60, 10), (42.9, 57.1, 60, 10), (51, 51, 56, 10), (60, 60, 20, 10)]
    boxes = corners_to_boxes(np.array([build_rectangle(*ship, 45) for ship in ships]))
    rows = np.hstack([boxes, [[length, width, 0, 1] for _, _, length, width in ships]])
    scores, labels = np.array([0.9, 0.8, 0.7, 0.6]), np.zeros(4, int)
    assert suppress_overlaps(boxes, scores, labels, 0.5, 9).tolist() == [0, 3]
    assert suppress_overlaps(rows, scores, labels, 0.5, 9).tolist() == [0, 1]


def test_ties_and_the_best_hundred_count_as_in_coco():
    rng, samples, results = np.random.default_rng(0), [], []
    for _ in range(4):
        corners = rng.integers(0, 12, (190, 2))
        boxes = np.hstack([corners, corners + rng.integers(2, 6, (190, 2))]).astype(np.float32)
        samples.append(Sample(Path("x"), (99, 99), boxes[:60], np.zeros(60, int), rng.random(60) < 0.1))
        results.append(Result(boxes[60:], rng.random(130).round(1), np.zeros(130, int)))
    assert match_detections(samples, results, 3).compute_average_precision() == pytest.approx(
        compute_pycocotools_ap(samples, results)
    )


def test_every_object_of_a_crowded_image_is_matched():
    boxes = np.array([[10 * n, 0, 10 * n + 8, 8] for n in range(500)], np.float32)
    sample = Sample(Path("x"), (9, 5000), boxes, np.zeros(500, int), np.zeros(500, bool))
    matches = match_detections([sample], [Result(boxes, np.linspace(1, 0.6, 500), sample.labels)], 1)
    assert set(matches.compute_summary(0.5).values()) == {1}


def test_precision_recall_and_threshold_equal_known_values():
    ships = np.array([[20 * n, 0, 20 * n + 10, 10] for n in range(4)], np.float32)
    sample = Sample(Path("x"), (99, 99), ships, np.zeros(4, int), np.zeros(4, bool))
    false = [50, 50, 60, 60]
    result = Result(
        np.array([ships[0], false, ships[1], ships[2], ships[2]]),
        np.array([0.9, 0.8, 0.7, 0.6, 0.2]),
        np.zeros(5, int),
    )
    matches = match_detections([sample], [result], 1)
    assert matches.find_best_threshold() == pytest.approx(0.4)
    assert [(x["precision"], x["recall"]) for x in map(matches.compute_summary, (0.95, 0.8, 0.4))] == [
        (0, 0),
        (0.5, 0.25),
        (0.75, 0.75),
    ]
    assert (matches.compute_recall_at(0.9), matches.compute_recall_at(0.7)) == (0.25, 0.75)

    for empty in (
        match_detections([sample], [result.take([])], 1),
        match_detections(
            [dataclasses.replace(sample, boxes=ships[:0], labels=sample.labels[:0], crowd=[])], [result], 1
        ),
    ):
        assert set(empty.compute_summary(0.5).values()) == {0}
        assert empty.find_best_threshold() is None


def test_classes_are_matched_by_name():
    assert map_classes(["0"], ["ship"], [0]).tolist() == [0]
    assert map_classes(["Rig", "ship", "buoy"], ["ship", "rig"], [0, 1]).tolist() == [1, 0, -1]
    with pytest.raises(ValueError, match="has the class 'buoy'"):
        map_classes(["ship", "buoy"], ["ship"], [0, 1])


def test_bootstrap_interval_excludes_zero_only_for_a_real_gain():
    rough, fine = ([(match_detections(*simulate_results(0, noise), 3), 0.5)] for noise in (3.0, 0.5))
    summary = ablation.summarize_runs({"rough": rough, "same": rough, "fine": fine})
    assert summary["same"]["ap50_95_gain"] == [0, 0, 0]
    gain, low, high = summary["fine"]["ap50_95_gain"]
    assert gain == pytest.approx(summary["fine"]["ap50_95"][0] - summary["rough"]["ap50_95"][0])
    assert 0 < low < gain < high
