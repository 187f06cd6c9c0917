"""MCFAR on real radar images."""

import json

import numpy as np
from PIL import Image

import sarcfar
from tests.core import reference


def read_grayscale(path):
    return np.asarray(Image.open(path).convert("L"))


def test_real_images_match_the_reference(lib, real_data):
    for name in ("ssdd/JPEGImages/000002.jpg", "ls_ssdd/JPEGImages_sub/01_2_17.jpg"):
        image = read_grayscale(real_data / name)[:200, :330]
        power = reference.to_power(image)
        reference.assert_decisions(
            lib.cfar(image, pfa=0.04, looks=1), power, reference.compute_ca_threshold(power, 0.04)
        )


def test_the_defaults_keep_nearly_every_ship_and_little_else(real_data):
    labels = json.loads((real_data / "ssdd/coco/train.json").read_text())
    kept, flagged = [], []
    for entry in labels["images"][::5]:
        mask = sarcfar.mcfar(read_grayscale(real_data / "ssdd/JPEGImages" / entry["file_name"]))
        background = np.ones(mask.shape, bool)
        for x, y, width, height in (
            map(round, a["bbox"]) for a in labels["annotations"] if a["image_id"] == entry["id"]
        ):
            kept.append(mask[y : y + height, x : x + width].any())
            background[y : y + height, x : x + width] = False
        flagged.append(mask[background].mean())
    assert np.mean(kept) > 0.94
    assert np.mean(flagged) < 0.015
