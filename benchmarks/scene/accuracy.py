"""How well `sarcfar.detect` and `sarcfar detect` find, measure and place ships, with default settings.

Usage: python -m benchmarks.scene.accuracy DATA [JOB...]

DATA holds `ssdd/` (Official-SSDD in VOC layout), `opensarship/` (`ships.csv` and `chips/`), `safe/`
(Sentinel-1 GRD products), `hrsid/` and `dssdd/` (YOLO layout) and `rasters/los_angeles_db.tif`.
Results are merged into benchmarks/results/scene/accuracy.json.
"""

import csv
import json
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import sarcfar
from benchmarks.scene.speed import store_results
from sarcfar import scene, simulate
from sarcfar.pictures import read_picture, write_picture
from sarcfar.scene._stages import REJECTION_FLAGS

FITTED_SCENES = ("E792", "54D0")
# The faint objects south of the breakwaters that have an echo over 20 dB brighter at the ambiguity distance.
LOS_ANGELES_GHOSTS = np.array(
    [
        (309, 222),
        (324, 210),
        (326, 294),
        (338, 460),
        (374, 414),
        (422, 223),
        (432, 352),
        (481, 418),
        (503, 397),
        (547, 403),
    ]
)
SEAS = {
    "1 look": {},
    "4.4 looks, correlated": {"looks": 4.4, "correlated": True},
    "4.4 looks, correlated, K texture of shape 4": {"looks": 4.4, "correlated": True, "texture": 4},
}


def read_ssdd_images(data, split):
    """Each image of a split, with its ships' boxes."""
    for name in (data / "ssdd" / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        labels = ElementTree.parse(data / "ssdd" / "Annotations" / f"{name}.xml").iter("bndbox")
        boxes = [[float(box.findtext(side)) for side in ("xmin", "ymin", "xmax", "ymax")] for box in labels]
        yield read_picture(data / "ssdd" / "JPEGImages" / f"{name}.jpg"), boxes


def read_hrsid_images(data):
    """The same for all of HRSID that is at hand, none of which the CFAR finder was tuned on."""
    for path in sorted((data / "hrsid" / "images").glob("*/*.jpg")):
        image = read_picture(path)
        labels = (data / "hrsid" / "labels" / path.parent.name / f"{path.stem}.txt").read_text().split()
        centers, sizes = np.split(np.array(labels, float).reshape(-1, 5)[:, 1:], 2, axis=1)
        corners = np.hstack([centers - sizes / 2, centers + sizes / 2]) * (image.shape[::-1] * 2)
        yield image, corners.tolist()


def read_dssdd_labels(directory, split):
    """The path of each 256 x 256 chip of a split, with its ships' boxes."""
    for path in sorted((directory / "images" / split).glob("*.tif")):
        labels = (directory / "labels" / split / f"{path.stem}.txt").read_text().split()
        centers, sizes = np.split(256 * np.array(labels, float).reshape(-1, 5)[:, 1:], 2, axis=1)
        yield path, np.hstack([centers - sizes / 2, centers + sizes / 2]).tolist()


def match_centers(centers, boxes):
    """For each (row, col) in turn, whether it is inside a box that no earlier one has claimed."""
    boxes, is_hit = list(boxes), []
    for row, col in centers:
        containing = [box for box in boxes if box[0] <= col + 0.5 <= box[2] and box[1] <= row + 0.5 <= box[3]]
        is_hit.append(bool(containing))
        if containing:
            boxes.remove(containing[0])
    return is_hit


def evaluate_ssdd(data, split="test_offshore"):
    """Precision, recall and F1."""
    hit_count = detection_count = label_count = 0
    for image, boxes in read_ssdd_images(data, split):
        is_hit = match_centers([(ship.row, ship.col) for ship in sarcfar.detect(image)], boxes)
        hit_count, detection_count, label_count = (
            hit_count + sum(is_hit),
            detection_count + len(is_hit),
            label_count + len(boxes),
        )
    scores = {
        "precision": hit_count / detection_count,
        "recall": hit_count / label_count,
        "f1": 2 * hit_count / (detection_count + label_count),
    }
    return {"ships": label_count} | {name: round(score, 3) for name, score in scores.items()}


def evaluate_dssdd(data, split="test"):
    """Scores with no land mask. Unmatched detections under 70 m may be unlabelled boats, and are ignored."""
    rows, label_count = [], 0
    for path, boxes in read_dssdd_labels(data / "dssdd", split):
        ships = scene.detect_scene(path, pixel_size=10, scale="intensity").ships
        ships.sort(key=lambda ship: -ship.confidence)
        is_hit = match_centers([(ship.detection.row, ship.detection.col) for ship in ships], boxes)
        rows += [(hit, ship.length_m < 70, ship.confidence) for hit, ship in zip(is_hit, ships, strict=True)]
        label_count += len(boxes)
    is_hit, is_short, confidences = map(np.array, zip(*rows, strict=True))
    is_counted = is_hit | ~is_short
    scores = {
        "precision": is_hit.sum() / is_counted.sum(),
        "recall": is_hit.sum() / label_count,
        "f1": 2 * is_hit.sum() / (is_counted.sum() + label_count),
        "median_confidence_of_hits": np.median(confidences[is_hit]),
        "median_confidence_of_false_detections": np.median(confidences[~is_hit & ~is_short]),
    }
    counts = {"ships": label_count, "detections_under_70_m": int(is_short.sum())}
    return counts | {name: round(float(score), 3) for name, score in scores.items()}


def measure_reliability(samples):
    """Mean confidence and precision in five bins, of equal width and of equal count."""
    confidences, is_hit = [], []
    for image, boxes in samples:
        ships = sorted(sarcfar.detect(image), key=lambda ship: -ship.confidence)
        confidences += [ship.confidence for ship in ships]
        is_hit += match_centers([(ship.row, ship.col) for ship in ships], boxes)
    confidences, is_hit = np.array(confidences), np.array(is_hit)
    binnings = {
        "equal_width": [np.flatnonzero(np.minimum(confidences // 0.2, 4) == k) for k in range(5)],
        "equal_count": np.array_split(confidences.argsort(), 5),
    }
    return {
        name: [
            {
                "detections": len(subset),
                "confidence": round(confidences[subset].mean(), 3),
                "ships": round(is_hit[subset].mean(), 3),
            }
            for subset in bins
            if len(subset)
        ]
        for name, bins in binnings.items()
    }


def evaluate_confidence(data):
    """Reliability on SSDD `test`, inshore and offshore with no land mask, and on HRSID."""
    return {
        "ssdd_test": measure_reliability(read_ssdd_images(data, "test")),
        "hrsid": measure_reliability(read_hrsid_images(data)),
    }


def evaluate_opensarship(
    data, detect_ships=lambda chip: sarcfar.detect(chip, scale="amplitude", pixel_size=10)
):
    """Size against AIS on the VV band. A ship is missed if nothing is in the middle half of its chip."""
    groups = {"fitted scenes": [], "other scenes": []}
    for record in csv.DictReader((data / "opensarship" / "ships.csv").read_text().splitlines()):
        length, beam = float(record["ais_length_m"]), float(record["ais_width_m"])
        if not 20 <= length <= 400:
            continue
        chips = scene.open_scene(data / "opensarship" / "chips" / record["chip"], scale="amplitude")
        chip = chips.channels[-1].read_patch(scene.Window.from_shape(chips.shape))[0]
        center = (np.array(chip.shape) - 1) / 2
        near = [
            (math.dist((ship.row, ship.col), center), ship.length_m, ship.width_m)
            for ship in detect_ships(chip)
        ]
        offset, *size = min(near, default=(math.inf,))
        size = size if offset <= len(chip) / 4 else (math.nan, math.nan)
        group = "fitted scenes" if record["chip"][9:13] in FITTED_SCENES else "other scenes"
        groups[group].append((size[0] - length, size[1] / (beam or math.nan)))
    return {
        group: {
            "ships": len(errors),
            "missed": int(np.isnan(errors).sum()),
            "mean_error_m": round(float(np.nanmean(np.abs(errors))), 1),
            "bias_m": round(float(np.nanmean(errors)), 1),
            "median_width_over_beam": round(float(np.nanmedian(widths)), 2),
        }
        for group, subset in groups.items()
        for errors, widths in [np.transpose(subset)]
    }


def evaluate_los_angeles(data, finder=scene.ShipFinder):
    """What is reported of the anchored ships south of the breakwaters, where nothing else exceeds 3 dB."""
    from scipy import ndimage

    path = data / "rasters" / "los_angeles_db.tif"
    opened_scene = scene.open_scene(path)
    decibels = opened_scene.channels[0].read_patch(scene.Window.from_shape(opened_scene.shape))[0]
    bright = ndimage.binary_dilation(decibels > 3, iterations=3)
    bright[:270] = bright[:, :200] = False
    labels, count = ndimage.label(bright)
    anchored = np.array(ndimage.center_of_mass(bright, labels, range(1, count + 1)))
    result = scene.detect_scene(path, finder=finder)
    ships = [ship.detection for ship in result.ships]
    detections = np.array([(ship.row, ship.col) for ship in ships])
    near = np.linalg.norm(anchored[:, None] - detections, axis=2) < 12
    # The sea is some -22 dB and the land -10 dB; no data is 0.
    surroundings = ndimage.median_filter(decibels[::2, ::2], 13)[tuple(detections.astype(int).T // 2)]
    return {
        "anchored": count,
        "reported_once": int((near.sum(axis=1) == 1).sum()),
        "reported": len(ships),
        "over_19_db": sum(ship.contrast_db > 19 for ship in ships),
        "ghosts_reported": int((np.linalg.norm(LOS_ANGELES_GHOSTS[:, None] - detections, axis=2) < 8).sum()),
        "rejected": Counter(
            flag for ship in result.rejected for flag in ship.flags if flag in REJECTION_FLAGS
        ),
        "on_land_or_no_data": int((surroundings > -14).sum()),
    }


def evaluate_network(data):
    """The same two checks on radiometric data, for the weights that ship with oeyolo."""
    from oeyolo import NetworkFinder

    def detect_ships(chip):
        with tempfile.TemporaryDirectory() as directory:
            write_picture(path := Path(directory) / "chip.tif", chip)
            options = scene.Options(scale="amplitude", pixel_size=10)
            return [ship.detection for ship in scene.detect_scene(path, options, finder=NetworkFinder).ships]

    return {
        "opensarship": evaluate_opensarship(data, detect_ships),
        "los_angeles": evaluate_los_angeles(data, NetworkFinder),
    }


def measure_position_errors(path, truth):
    """Metres and degrees from each true (lon, lat, axis) to the nearest ship, and the count of ships."""
    from benchmarks.scene.orbit import EARTH

    ships = scene.detect_scene(path, scene.Options(land="none")).ships
    errors = [
        min((EARTH.inv(lon, lat, s.lon, s.lat)[2], abs((s.axis_deg - axis + 90) % 180 - 90)) for s in ships)
        for lon, lat, axis in truth
    ]
    return *np.array(errors).T, len(ships)


def evaluate_geolocation(data, count=200):
    """Errors of simulated ships in each product's geometry, and in its image file alone."""
    from benchmarks.scene.orbit import write_product_with_ships

    results = {}
    for source in sorted((data / "safe").iterdir()):
        with tempfile.TemporaryDirectory() as directory:
            product, truth = write_product_with_ships(source, Path(directory), count)
            metres, degrees, detected_count = measure_position_errors(product, truth)
            image_only_errors = measure_position_errors(
                next(product.glob("measurement/*")).rename(Path(directory) / "alone.tif"), truth
            )[0]
        metrics = {"median_m": np.median(metres), "worst_m": metres.max(), "worst_axis_deg": degrees.max()}
        metrics |= {
            "image_alone_median_m": np.median(image_only_errors),
            "image_alone_worst_m": image_only_errors.max(),
        }
        results[source.stem] = {"ships": count, "found": detected_count} | {
            k: round(float(v), 1) for k, v in metrics.items()
        }
    return results


def evaluate_ghosts(data):
    """Counts for 1,000 simulated ships and their ghosts in an IW product, and in its image file alone."""
    from scipy.spatial import KDTree

    from benchmarks.scene.ghosts import write_product_with_ghosts

    def count_near(positions, ships):
        detections = np.reshape([(ship.detection.row, ship.detection.col) for ship in ships], (-1, 2))
        return int((KDTree(detections).query(positions)[0] < 12).sum())

    results = {}
    with tempfile.TemporaryDirectory() as directory:
        product, ships, ghosts = write_product_with_ghosts(
            next((data / "safe").glob("S1B*")), Path(directory)
        )
        for name in ("product", "image alone"):
            path = (
                product
                if name == "product"
                else next(product.glob("measurement/*")).rename(f"{directory}/a.tif")
            )
            result = scene.detect_scene(path, land="none")
            detection_count, rejected = count_near(ghosts, result.ships), count_near(ghosts, result.rejected)
            results[name] = {
                "ships": len(ships),
                "ships_lost": len(ships) - count_near(ships, result.ships),
                "ghosts_detected": detection_count + rejected,
                "share_rejected": round(rejected / (detection_count + rejected), 3),
            }
    return results


def count_false_ships(data, image_count=25, side=4000):
    """Ships reported in 400 megapixels of each kind of empty sea."""
    seas = {
        name: (simulate.clutter((side, side), seed=k, **settings) for k in range(image_count))
        for name, settings in SEAS.items()
    }
    return {
        name: sum(len(sarcfar.detect(simulate.to_uint16(sea), pixel_size=10)) for sea in subset)
        for name, subset in seas.items()
    }


JOBS = {
    "ssdd": evaluate_ssdd,
    "dssdd": evaluate_dssdd,
    "confidence": evaluate_confidence,
    "opensarship": evaluate_opensarship,
    "los_angeles": evaluate_los_angeles,
    "ghosts": evaluate_ghosts,
    "geolocation": evaluate_geolocation,
    "false_ships": count_false_ships,
    "network": evaluate_network,
}

if __name__ == "__main__":
    for name in sys.argv[2:] or JOBS:
        result = JOBS[name](Path(sys.argv[1]))
        print(name, json.dumps(result, indent=1), flush=True)
        store_results("accuracy.json", {name: result})
