"""Fit the weights of the CFAR ship finder's confidence, for sarcfar/_objects/tuning.py.

Usage: python -m benchmarks.scene.confidence DATA [DSSDD]

It is a logistic regression on the objects in SSDD's `train` and `val` splits and in simulated images, for
`CONFIDENCE`. With DSSDD (YOLO layout), it fits `RADIOMETRIC_CONFIDENCE` on that set's `train` split instead.
"""

import itertools
import sys
from pathlib import Path

import numpy as np

from benchmarks.scene.accuracy import match_centers, read_dssdd_labels, read_ssdd_images
from sarcfar import scene, simulate
from sarcfar._base.tiles import split_into_tiles
from sarcfar._objects import Band, Layer, ShipFinder, classification, tuning
from sarcfar._objects.confidence import compute_features

RIDGE = 0.1


def simulate_images(count=120):
    """Seas from nearly black to gray, with faint ships and saturated ones, which SSDD alone lacks."""
    levels = np.exp(np.random.default_rng(0).uniform(np.log(3), np.log(50), count))
    for k, level in enumerate(levels):
        settings = {"looks": [1, 4.4][k % 2], "correlated": k % 4 > 1}
        simulated = simulate.sea((256, 256), 5, length_px=(8, 40), contrast_db=(11, 30), seed=k, **settings)
        yield simulate.to_uint8(simulated.image, level), simulated.boxes.tolist()


def extract_examples(image, boxes):
    """The traits of each object in an image that the confidence decides on, and whether it is a ship."""
    finder, levels = ShipFinder([], image.shape, None), Layer.survey(image.dtype, None, ()).levels
    objects = finder.judged(finder.find_in_chips(Band(np.array(image[None]), None, True, True), levels))
    objects = objects[~np.isin(objects["decision"], (classification.PART, classification.SIDELOBE))]
    objects = objects[np.argsort(-objects["mass"])]
    return zip(
        map(compute_features, objects),
        match_centers(zip(objects["row"], objects["col"], strict=True), boxes),
        strict=True,
    )


def simulate_radiometric_bands(count=180):
    """Faint and small ships, which DSSDD does not label."""
    for k in range(count):
        settings = {"looks": 4.4 if k % 3 else 1, "correlated": k % 4 > 0, "texture": None if k % 5 else 6}
        simulated = simulate.sea((256, 256), 5, length_px=(3, 36), contrast_db=(7, 26), seed=k, **settings)
        yield [Band(simulated.image, None, False, True)], simulated.boxes.tolist()


def read_dssdd_bands(directory):
    for path, boxes in read_dssdd_labels(directory, "train"):
        chip = scene.open_scene(path, scale="intensity")
        window = scene.Window.from_shape(chip.shape)
        yield [channel.to_band(channel.read_patch(window)) for channel in chip.channels], boxes


def extract_radiometric_examples(bands, boxes):
    """The same for 10 m intensity, without the unmatched objects that may be unlabelled boats."""
    shape = bands[0].pixels.shape
    finder = ShipFinder([Layer("intensity", False, [band]) for band in bands], shape, (10.0, 10.0))
    objects = finder.judged(finder.find_bands(bands, split_into_tiles(shape, shape)[0]))
    objects = objects[np.isin(objects["decision"], (classification.SHIP, classification.CLUTTER))]
    objects = objects[np.argsort(-objects["evidence"])]
    is_hit = match_centers(zip(objects["row"], objects["col"], strict=True), boxes)
    columns = [list(tuning.CONFIDENCE).index(name) for name in tuning.RADIOMETRIC_CONFIDENCE]
    return [
        (np.take(compute_features(record), columns), is_ship)
        for record, ship, is_ship in zip(
            objects, finder.search.grid.to_detections(objects), is_hit, strict=True
        )
        if is_ship or ship.length_m >= tuning.CLUTTER_METRES[0]
    ]


def fit_weights(features, is_ship):
    """The weights of most likelihood, by Newton's method."""
    weights = np.zeros(features.shape[1])
    for _ in range(15):
        probability = 1 / (1 + np.exp(-features @ weights))
        hessian = (features.T * probability * (1 - probability)) @ features + RIDGE * np.eye(len(weights))
        weights += np.linalg.solve(hessian, features.T @ (is_ship - probability) - RIDGE * weights)
    return weights


if __name__ == "__main__":
    data = Path(sys.argv[1])
    if len(sys.argv) > 2:
        names = list(tuning.RADIOMETRIC_CONFIDENCE)
        samples = itertools.chain(read_dssdd_bands(Path(sys.argv[2])), simulate_radiometric_bands())
        rows = [row for sample in samples for row in extract_radiometric_examples(*sample)]
    else:
        names = list(tuning.CONFIDENCE)[:-1]  # without "evidence_fraction"
        samples = (*read_ssdd_images(data, "train"), *read_ssdd_images(data, "val"), *simulate_images())
        rows = [
            (features[:-1], is_ship) for sample in samples for features, is_ship in extract_examples(*sample)
        ]
    for name, weight in zip(names, fit_weights(*map(np.array, zip(*rows, strict=True))), strict=True):
        print(f'"{name}": {weight:.2f},')
