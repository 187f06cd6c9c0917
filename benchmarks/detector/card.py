"""The model card's figures and its image of failures.

    python -m benchmarks.detector.card DATA [--weights FILE --split val]

DATA holds `ssdd/`, `rotated/ssdd/`, `hrsid/`, `sar_ship/`, `opensarship/` and `ls_ssdd/`. For the shipped
weights on `test`, it rewrites benchmarks/results/detector/shipped.json and docs/images/detector-failures.jpg.
`--split val` reads no test data, and is the one to choose between weights by.
"""

import csv
import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image

import oeyolo
from benchmarks.paths import ROOT
from oeyolo._boxes import compute_iou
from oeyolo._evaluation.metrics import MIN_SCORE, match_detections
from oeyolo.data import open_dataset
from sarcfar import scene, simulate
from sarcfar.pictures import read_picture

SENTINEL_SCENES = {"val": ("E792", "54D0"), "test": ("36F7", "2D00")}
LARGE_PX = 128
SEAS = [{}, {"looks": 4.4, "correlated": True}, {"looks": 4.4, "correlated": True, "texture": 4}]


def rotate_180(image, boxes):
    return image[::-1, ::-1], np.tile(image.shape[::-1], 2) - boxes[:, [2, 3, 0, 1]]


def apply_log_stretch(image, boxes):
    return np.rint(255 * np.log1p(image.astype(float)) / np.log(256)).astype(np.uint8), boxes


def resize_sample(image, boxes, factor):
    size = np.rint(np.multiply(image.shape[::-1], factor)).astype(int)
    resampling = Image.Resampling.BOX if factor < 1 else Image.Resampling.BILINEAR
    transformed = np.asarray(Image.fromarray(image).resize(tuple(size), resampling))
    return transformed, boxes * np.tile(size / image.shape[::-1], 2)


TRANSFORMS = {
    "turned by 180": rotate_180,
    "log-stretched": apply_log_stretch,
    "at half size": lambda image, boxes: resize_sample(image, boxes, 0.5),
    "at double size": lambda image, boxes: resize_sample(image, boxes, 2),
}


def score_transformed(detector, samples, transform):
    transformed = [transform(read_picture(sample.path), sample.boxes) for sample in samples]
    results = detector.predict([image for image, _ in transformed], MIN_SCORE)
    transformed_samples = [
        dataclasses.replace(sample, shape=image.shape, boxes=boxes.astype(np.float32))
        for sample, (image, boxes) in zip(samples, transformed, strict=True)
    ]
    return match_detections(transformed_samples, results, 1).compute_summary(detector.spec.threshold)


def score_by_centers(detector, samples):
    """A hit is a center inside a box that no better detection has claimed, however loose that box is."""
    hit_count = detection_count = label_count = 0
    for sample, result in zip(samples, detector.predict([sample.path for sample in samples]), strict=True):
        boxes = sample.boxes.tolist()
        detection_count, label_count = detection_count + len(result.boxes), label_count + len(boxes)
        for x, y in result.boxes.reshape(-1, 2, 2).mean(1):
            if containing := [box for box in boxes if box[0] <= x <= box[2] and box[1] <= y <= box[3]]:
                boxes.remove(containing[0])
                hit_count += 1
    return {
        "precision": hit_count / detection_count,
        "recall": hit_count / label_count,
        "f1": 2 * hit_count / (detection_count + label_count),
    }


def count_large_ships(detector, samples):
    overlaps = []
    for sample in samples:
        large = sample.boxes[(sample.boxes[:, 2:] - sample.boxes[:, :2]).max(1) > LARGE_PX]
        if len(large):
            detections = torch.from_numpy(detector.predict(sample.path)[0].boxes)
            overlaps += [
                compute_iou(box, detections).numpy().max(initial=0) for box in torch.from_numpy(large)
            ]
    return {"ships": len(overlaps), "found": int((np.array(overlaps) >= 0.5).sum())}


def count_sentinel_misses(detector, directory, scenes):
    """On the VV band. A ship is missed if nothing is in the middle half of its chip."""
    missed = []
    for record in csv.DictReader((directory / "ships.csv").read_text().splitlines()):
        if record["chip"][9:13] in scenes and 20 <= float(record["ais_length_m"]) <= 400:
            bands = scene.open_scene(directory / "chips" / record["chip"], scale="amplitude")
            chip = bands.channels[-1].read_patch(scene.Window.from_shape(bands.shape))[0]
            (result,) = detector.predict(chip, scale="amplitude", pixel_size=10)
            center = np.array(chip.shape[::-1]) / 2
            centers = result.boxes.reshape(-1, 2, 2).mean(1)
            missed.append(all(math.dist(point, center) > len(chip) / 4 for point in centers))
    return {"ships": len(missed), "missed": sum(missed)}


def count_false_ships(detector, ls_ssdd, sea_count=25, side=4000):
    empty = [sample.path for sample in open_dataset(ls_ssdd).split("all") if not len(sample.boxes)]
    in_chips, in_seas = sum(len(result.boxes) for result in detector.predict(empty)), 0
    for seed in range(sea_count):
        sea = simulate.to_uint16(simulate.clutter((side, side), seed=seed, **SEAS[seed % len(SEAS)]))
        in_seas += len(detector.predict(sea, pixel_size=10)[0].boxes)
    return {
        "LS-SSDD chips": len(empty),
        "in them": in_chips,
        "Mpx of sea": sea_count * side**2 / 1e6,
        "in it": in_seas,
    }


def generate_metrics(detector, data, split, montage_path):
    """Yield each row's name and figures."""
    ssdd = [data / "ssdd", data / "rotated" / "ssdd"]
    yield "SSDD", oeyolo.evaluate(detector, ssdd, split, degrade=True, sheet=montage_path)
    samples = open_dataset(ssdd[0]).split(split)
    for name, transform in TRANSFORMS.items():
        yield f"SSDD {name}", score_transformed(detector, samples, transform)
    yield f"SSDD, over {LARGE_PX} px", count_large_ships(detector, samples)
    yield "HRSID val", oeyolo.evaluate(detector, data / "hrsid", "val")
    yield "SAR-Ship", oeyolo.evaluate(detector, data / "sar_ship", split)
    yield "SAR-Ship by centres", score_by_centers(detector, open_dataset(data / "sar_ship").split(split))
    yield "OpenSARShip", count_sentinel_misses(detector, data / "opensarship", SENTINEL_SCENES[split])
    if split == "test":
        for part in ("inshore", "offshore"):
            yield f"SSDD {part}", oeyolo.evaluate(detector, ssdd, f"test_{part}")
        yield "false ships", count_false_ships(detector, data / "ls_ssdd")


def main(data: Path, weights: str = "shipped", split: str = "test"):
    is_card, metrics = (weights, split) == ("shipped", "test"), {}
    montage_path = ROOT / "docs/images/detector-failures.jpg" if is_card else None
    for name, row in generate_metrics(oeyolo.load(weights), data, split, montage_path):
        metrics[name] = row
        parts = {"": row, " rotated": row.get("rotated"), " at 86": row.get("resolutions", {}).get(86)}
        for part, values in parts.items():
            if values:
                numbers = (
                    f"{key} {value:.4g}" for key, value in values.items() if isinstance(value, int | float)
                )
                print(f"{name}{part}:", ", ".join(numbers), flush=True)
    if is_card:
        (ROOT / "benchmarks/results/detector/shipped.json").write_text(json.dumps(metrics, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
