"""Small data sets of simulated ships, written in each layout."""

import json

import numpy as np
import torch
from PIL import Image

from oeyolo.training.targets import Targets
from sarcfar import simulate

NO_AUGMENTATION = {
    "mosaic": 0,
    "min_zoom": 1,
    "max_zoom": 1,
    "translate": 0,
    "gain": 0,
    "gamma": 0,
    "flips": False,
    "turns": False,
}
"""The training settings that disable augmentation."""
NATIVE_AUGMENTATION = {"stretch": 0.5, "speckle": 0.5, "gaps": 0.5, "moor": 0.5}
SHIPPED_AUGMENTATION = {
    "stretch": 0.12,
    "speckle": 0.1,
    "gaps": 0.1,
    "moor": 0.1,
    "degrade": 0.18,
    "min_zoom": 0.45,
    "max_zoom": 2.2,
    "gamma": 0.3,
}


def simulate_images(count, shape=(64, 64), ships=2, seed=0, length_px=(12, 22)):
    return [
        simulate.picture(shape, ships, length_px=length_px, contrast_db=(16, 22), seed=seed + index)
        for index in range(count)
    ]


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def format_yolo_labels(sea, labels=None):
    rows, columns = sea.image.shape
    boxes = sea.boxes.astype(float) / [columns, rows, columns, rows]
    labels = np.zeros(len(boxes), int) if labels is None else labels
    return "".join(
        f"{label} {(x0 + x1) / 2:.7f} {(y0 + y1) / 2:.7f} {x1 - x0:.7f} {y1 - y0:.7f}\n"
        for label, (x0, y0, x1, y1) in zip(labels, boxes, strict=True)
    )


def write_yolo(root, splits, names=("ship",), get_label=None, suffix=".png"):
    """Write {split: images}; `get_label` gives a simulated ship's class."""
    for split, images in splits.items():
        for index, sea in enumerate(images):
            labels = get_label and [get_label(ship) for ship in sea.ships]
            save_image(root / "images" / split / f"{split}{index}{suffix}", sea.image)
            write_text_file(root / "labels" / split / f"{split}{index}.txt", format_yolo_labels(sea, labels))
    lines = [f"{split}: images/{split}" for split in splits]
    write_text_file(root / "data.yaml", "\n".join([*lines, f"names: {json.dumps(list(names))}", ""]))
    return root


def compute_ship_corners(ship):
    """Return (4, 2) x, y of the corners of a simulated ship, whose axis is clockwise from up."""
    sin, cos = np.sin(np.radians(ship.axis_deg)), np.cos(np.radians(ship.axis_deg))
    steps = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * [ship.length_px, ship.width_px] / 2
    return steps @ [[sin, -cos], [cos, sin]] + [ship.col + 0.5, ship.row + 0.5]


def write_obb(root, splits):
    """Write {split: images} as YOLO-OBB."""
    write_yolo(root, splits)
    for split, images in splits.items():
        for index, sea in enumerate(images):
            normalized = [(compute_ship_corners(ship) / sea.image.shape[::-1]).ravel() for ship in sea.ships]
            lines = [" ".join(map(str, [0, *corners])) + "\n" for corners in normalized]
            write_text_file(root / "labels" / split / f"{split}{index}.txt", "".join(lines))
    return root


def format_voc_labels(sea):
    objects = "".join(
        "<object>\n<name>ship</name>\n<bndbox>"
        f"<xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox>\n</object>\n"
        for x0, y0, x1, y1 in sea.boxes.tolist()
    )
    return f"<annotation>\n<filename>wrong.xml</filename>\n{objects}</annotation>\n"


def write_voc(root, splits):
    for split, images in splits.items():
        for index, sea in enumerate(images):
            save_image(root / "JPEGImages" / f"{split}{index}.png", sea.image)
            write_text_file(root / "Annotations" / f"{split}{index}.xml", format_voc_labels(sea))
        write_text_file(
            root / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{split}{n}\n" for n in range(len(images)))
        )
    return root


def build_coco_document(images, names):
    return {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
        "categories": [{"id": 0, "name": "vessels"}, {"id": 7, "name": "ship"}],
        "annotations": [
            {"image_id": index, "category_id": 7, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for index, sea in enumerate(images)
            for x0, y0, x1, y1 in sea.boxes.tolist()
        ],
    }


def write_coco(root, splits):
    for split, images in splits.items():
        names = [f"{split}{index}.png" for index in range(len(images))]
        for name, sea in zip(names, images, strict=True):
            save_image(root / f"{split}2017" / name, sea.image)
        write_text_file(
            root / "annotations" / f"instances_{split}2017.json",
            json.dumps(build_coco_document(images, names)),
        )
    return root


def build_targets(batch, slots):
    """Return the `Targets` of each sample's rows of x0, y0, x1, y1, class and an optional oriented box."""
    rows = [
        [[*row, 0, 0, 0, 0][:9] for row in objects + [[0, 0, 1, 1, -1]] * (slots - len(objects))]
        for objects in batch
    ]
    table = torch.tensor(rows, dtype=torch.float32)
    return Targets(table[..., :4], table[..., 4].long(), table[..., 5:], torch.ones(table.shape[:2]))
