"""The fourth data set of the shipped weights: Sentinel-1's own 10 m pixels, and simulated sea.

    python benchmarks/detector/extras.py OPENSARSHIP OUT

OPENSARSHIP holds `chips/`. Only the two scenes that the ship finder was tuned on are used, so the other two
stay a test. A chip's ship is model-labelled: its rotated box is the one that `sarcfar.detect` measures.
OUT becomes a YOLO-OBB data set.
"""

import math
from pathlib import Path

import numpy as np
import typer
from PIL import Image

import sarcfar
from sarcfar import scene, simulate
from sarcfar.pictures import write_picture

TUNING_SCENES = ("E792", "54D0")
SIDE = 384
MOSAIC_COUNT, SEA_COUNT = 90, 90
BLUR_PX = 1.5  # what a bright echo adds to a oriented box's length and width in an image


def compute_corners(ship, margin=0.0):
    """Return (4, 2) x, y of a simulated or detected ship's oriented box, on pixel edges."""
    sin, cos = math.sin(math.radians(ship.axis_deg)), math.cos(math.radians(ship.axis_deg))
    along = np.array([sin, -cos]) * (ship.length_px + margin) / 2
    across = np.array([cos, sin]) * (ship.width_px + margin) / 2
    center = np.array([ship.col, ship.row]) + 0.5
    return center + np.array([-along - across, along - across, along + across, -along + across])


def generate_single_ship_chips(directory):
    """Yield each band of each single-ship chip, divided by its median, with the ship's corners."""
    for path in sorted((directory / "chips").glob("*.tif")):
        if path.name[9:13] not in TUNING_SCENES:
            continue
        chip = scene.open_scene(path, scale="amplitude")
        for channel in chip.channels:
            amplitude = channel.read_patch(scene.Window.from_shape(chip.shape))[0].astype(np.float32)
            detections = sarcfar.detect(amplitude, scale="amplitude", pixel_size=10)
            center = (np.array(chip.shape) - 1) / 2
            if (
                len(detections) == 1
                and math.dist((detections[0].row, detections[0].col), center) < len(amplitude) / 4
            ):
                yield amplitude / np.median(amplitude), compute_corners(detections[0], BLUR_PX)


def build_mosaic(chips, rng):
    """Return a mosaic of chips on simulated sea, at native scale or enlarged, and their oriented boxs."""
    zoom = rng.choice([1, 1.5, 2])
    side = round(SIDE / zoom)
    sea = np.sqrt(simulate.clutter((side, side), looks=4.4, correlated=True, seed=rng))
    is_free, oriented_boxes = np.ones(sea.shape, bool), []
    for index in rng.integers(len(chips), size=30):
        chip, oriented_box = chips[index]
        if max(chip.shape) >= side:
            continue
        top, left = rng.integers(side - np.array(chip.shape))
        window = np.s_[top : top + chip.shape[0], left : left + chip.shape[1]]
        if is_free[window].all():
            sea[window], is_free[window] = chip, False
            oriented_boxes.append((oriented_box + np.array([left, top])) * SIDE / side)
    gray = Image.fromarray((sea * rng.uniform(10, 35)).clip(0, 255).astype(np.float32))
    return np.rint(gray.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).astype(np.uint8), oriented_boxes


def simulate_sample(index, rng):
    """Return a sea that is empty, or has small ships or a very large one, and their oriented boxs."""
    ships, lengths = [(0, (8, 32)), (8, (8, 40)), (0, (8, 32)), (1, (90, 240))][index % 4]
    sea = simulate.sea(
        (SIDE, SIDE),
        ships,
        looks=rng.choice([1, 1, 2, 4.4]),
        texture=rng.choice([None, 2, 4, 8]),
        correlated=rng.random() < 0.5,
        sidelobes=rng.random() < 0.3,
        length_px=lengths,
        contrast_db=(12, 26),
        seed=rng,
    )
    return simulate.to_uint8(sea.image, rng.uniform(12, 50)), [compute_corners(ship) for ship in sea.ships]


def main(opensarship: Path, output_directory: Path):
    rng = np.random.default_rng(0)
    chips = list(generate_single_ship_chips(opensarship))
    samples = [build_mosaic(chips, rng) for _ in range(MOSAIC_COUNT)] + [
        simulate_sample(n, rng) for n in range(SEA_COUNT)
    ]
    for index, (image, oriented_boxes) in enumerate(samples):
        split = "val" if index >= len(samples) - 4 else "train"
        write_picture(output_directory / split / f"{index:03}.png", image)
        lines = (
            " ".join(["0", *(f"{x:.6f}" for x in oriented_box.ravel() / SIDE)]) + "\n"
            for oriented_box in oriented_boxes
        )
        (output_directory / split / f"{index:03}.txt").write_text("".join(lines))
    (output_directory / "data.yaml").write_text("train: train\nval: val\nnames: [ship]\n")
    print(f"{len(chips)} bands of chips in {MOSAIC_COUNT} sheets, and {SEA_COUNT} simulated seas")


if __name__ == "__main__":
    typer.run(main)
