"""Write the public training data as compact 8-bit COCO data sets.

    python -m benchmarks.detector.crops DATA EXPORTED OUTPUT_DIRECTORY

DATA holds `ssdd/`, `rotated/`, `sar_ship/` and `opensarship/`. EXPORTED holds the whole `hrsid/`, `rsdd/` and
`dssdd/` in YOLO layout. Large images are mostly empty sea, so each gives a crop around its ships and some
give a crop of their strongest clutter. No test split is read.
"""

import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import tifffile
import typer
from PIL import Image
from scipy import ndimage

import sarcfar
from benchmarks.detector import extras
from oeyolo._preprocessing.levels import fit_scaling, to_levels
from oeyolo.data import open_dataset
from sarcfar.pictures import read_picture

JPEG_BLOCK = 8
"""Crops start on the source's JPEG block grid, so that compressing again adds no second grid."""
MIN_VISIBLE_FRACTION = 0.6
CLUTTER_CROP_FRACTION = 0.25
MIN_CLUTTER_STD = 12
"""Standard deviation, in gray levels, of the block means of a crop that is likely to show land."""
VALIDATION_MEGABYTES = 1.2
DSSDD_VALIDATION_PERIOD = 10
"""DSSDD has no validation split, so one in this many of its training chips is held out."""
IGNORED_MARGIN = 4


def choose_ship_origin(sample, side, rng):
    """Return the x, y of the crop that holds the most whole boxes, among random crops around ships."""
    max_origin = np.maximum(np.array(sample.shape[::-1]) - side, 0)
    centers = sample.boxes.reshape(-1, 2, 2).mean(1)[rng.integers(len(sample.boxes), size=32)]
    origins = (centers - side * rng.uniform(0.15, 0.85, centers.shape)).clip(0, max_origin).astype(int)
    origins -= origins % JPEG_BLOCK
    boxes = sample.boxes - np.tile(origins, 2)[:, None]
    return origins[((boxes >= 0) & (boxes <= side)).all(-1).sum(-1).argmax()]


def choose_clutter_origin(image, side):
    """Return the x, y of the crop whose block means vary the most, or None if the image is uniform sea."""
    means = np.asarray(Image.fromarray(image).reduce(JPEG_BLOCK), float)
    size = side // JPEG_BLOCK
    variance = ndimage.uniform_filter(means**2, size) - ndimage.uniform_filter(means, size) ** 2
    variance = variance[size // 2 : 1 - size // 2, size // 2 : 1 - size // 2]
    if not variance.size or variance.max() < MIN_CLUTTER_STD**2:
        return None
    return np.array(np.unravel_index(variance.argmax(), variance.shape)[::-1]) * JPEG_BLOCK


def crop_sample(image, sample, origin, side):
    """Return the crop and its COCO annotations. A ship that the crop mostly cuts off becomes a crowd."""
    crop = image[origin[1] : origin[1] + side, origin[0] : origin[0] + side]
    annotations = []
    for box, corners, is_crowd in zip(sample.boxes, sample.corners - origin, sample.crowd, strict=True):
        low, high = (box.reshape(2, 2) - origin).clip(0, crop.shape[::-1])
        if (high - low).min() < 1:
            continue
        visible_fraction = np.prod(high - low) / np.prod(box[2:] - box[:2])
        is_crowd |= visible_fraction < MIN_VISIBLE_FRACTION
        is_rotated = np.isfinite(corners).all() and visible_fraction > 0.95 and not is_crowd
        values = corners.ravel() if is_rotated else [*low, *(high - low)]
        annotations.append({"bbox": [round(float(value), 2) for value in values], "iscrowd": int(is_crowd)})
    return crop, annotations


def generate_crops(samples, side, rng):
    for index in rng.permutation(len(samples)):
        sample = samples[index]
        image = read_picture(sample.path)
        origin = choose_ship_origin(sample, side, rng) if len(sample.boxes) else np.zeros(2, int)
        yield crop_sample(image, sample, origin, side)
        if rng.random() < CLUTTER_CROP_FRACTION:
            clutter_origin = choose_clutter_origin(image, side)
            if clutter_origin is not None and abs(clutter_origin - origin).max() > side / 2:
                yield crop_sample(image, sample, clutter_origin, side)


def generate_dssdd_chips(samples, rng):
    """Yield one band of each chip. What CFAR detects outside the labels, under 70 m, becomes a crowd."""
    for index in rng.permutation(len(samples)):
        sample = samples[index]
        bands = tifffile.imread(sample.path)
        band = (bands if len(bands) == 2 else np.moveaxis(bands, -1, 0))[int(rng.random() < 0.4)]
        boxes = sample.boxes.tolist()
        for ship in sarcfar.detect(band, scale="intensity", pixel_size=10):
            is_labelled = any(x0 <= ship.col <= x1 and y0 <= ship.row <= y1 for x0, y0, x1, y1 in boxes)
            if ship.length_m < 70 and not is_labelled:
                boxes.append(np.add(ship.box, np.array([-1, -1, 1, 1]) * IGNORED_MARGIN))
        sample = dataclasses.replace(
            sample,
            boxes=np.reshape(boxes, (-1, 4)),
            crowd=np.arange(len(boxes)) >= len(sample.boxes),
            corners=np.empty((0, 4, 2)),
        )
        image = np.rint(to_levels(band, fit_scaling(band, "intensity"))).astype(np.uint8)
        yield crop_sample(image, sample, np.zeros(2, int), max(image.shape))


def write_split(directory, split, crops, quality, megabytes):
    """Write crops until they fill `megabytes`."""
    images, annotations, byte_count = [], [], 0
    (directory / "images" / split).mkdir(parents=True, exist_ok=True)
    for image_id, (crop, crop_annotations) in enumerate(crops):
        Image.fromarray(crop).save(encoded := io.BytesIO(), "JPEG", quality=quality, optimize=True)
        if (byte_count := byte_count + encoded.tell()) > megabytes * 2**20:
            break
        name = f"{split}{image_id}.jpg"
        (directory / "images" / split / name).write_bytes(encoded.getvalue())
        images.append({"id": image_id, "file_name": name, "height": crop.shape[0], "width": crop.shape[1]})
        for annotation in crop_annotations:
            annotations.append({"id": len(annotations), "image_id": image_id, "category_id": 1, **annotation})
    (directory / "annotations").mkdir(exist_ok=True)
    labels = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "ship"}]}
    (directory / "annotations" / f"{split}.json").write_text(json.dumps(labels))
    print(f"{directory.name} {split}: {len(images)} images, {len(annotations)} boxes, {byte_count >> 20} MiB")


def main(data: Path, exported: Path, output_directory: Path):
    rng = np.random.default_rng(0)
    extras.main(data / "opensarship", output_directory / "extras")
    # The paths, the crop's side, the JPEG quality and the training split's megabytes of each data set.
    sources = {
        "ssdd": ([data / "ssdd", data / "rotated/ssdd"], 800, 85, 40),
        "hrsid": ([exported / "hrsid"], 320, 75, 56),
        "rsdd": ([exported / "rsdd"], 256, 75, 44),
        "sar_ship": ([data / "sar_ship"], 256, 75, 36),
    }
    for name, (paths, side, quality, megabytes) in sources.items():
        dataset = open_dataset(paths)
        for split, limit in (("train", megabytes), ("val", VALIDATION_MEGABYTES)):
            crops = generate_crops(dataset.split(split), side, rng)
            write_split(output_directory / name, split, crops, quality, limit)
    samples = open_dataset(exported / "dssdd").split("all")
    samples = sorted((s for s in samples if s.path.parent.name == "train"), key=lambda sample: sample.path)
    validation = samples[::DSSDD_VALIDATION_PERIOD]
    training = [sample for sample in samples if sample not in validation]
    for split, chosen, limit in (("train", training, 16), ("val", validation, VALIDATION_MEGABYTES)):
        write_split(output_directory / "dssdd", split, generate_dssdd_chips(chosen, rng), 85, limit)


if __name__ == "__main__":
    typer.run(main)
