"""The speed of prediction on a CPU, and the recall that its prescreen loses.

Usage: python -m benchmarks.detector.prediction DATA [JOB...] [--peer PYTHON] [--weights FILE]
       [--directory DIR]

DATA is laid out as for `benchmarks.scene.accuracy`. PYTHON is the interpreter of an environment that has
ultralytics. The large scene, 0.85 GB, is made in the directory if it is not there. Results for the shipped
weights are merged into benchmarks/results/detector/prediction.json.
"""

import argparse
import csv
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
import torch

import oeyolo
import sarcfar
from benchmarks.detector import baseline_script
from benchmarks.paths import RESULTS
from benchmarks.scene import speed
from oeyolo._evaluation.metrics import MIN_SCORE, match_detections
from oeyolo._predict.export import export_onnx
from oeyolo._predict.finder import compute_confidence
from oeyolo._predict.overlap import compute_centres
from oeyolo.data import open_dataset
from sarcfar import pictures, scene, simulate
from sarcfar._base import devices

RESULTS_PATH = RESULTS / "detector" / "prediction.json"
ROUNDS = 5
RASTERS = {
    "Los Angeles": ("rasters/los_angeles_db.tif", {}),
    "Los Angeles, with its land": ("rasters/los_angeles_db.tif", {"land": "none"}),
    "a coast in a single-look product": ("rasters/coast_slc_cint16.tiff", {}),
    "Panama": ("rasters/panama_mostly_nan_db.tif", {"scale": "db", "land": "none"}),
    "Cape Hatteras": ("formats/hatteras/iw-vv.tiff", {}),
}


def measure_rates(options):
    """Images per second from file to boxes. The tools take turns, and each one's median counts."""
    files = [str(sample.path) for sample in open_dataset(options.data / "ssdd").split("test")][::3][:64]
    detector = oeyolo.load(options.weights, "cpu")
    assert sum(len(result.boxes) > 0 for result in detector.predict(files, imgsz=256)) > 0.8 * len(files)
    with start_baseline(options.peer) as baseline_tools:
        tools = {
            "oeyolo-n": functools.partial(baseline_script.measure_rate, detector.predict),
            **baseline_tools,
        }
        metrics = {}
        for imgsz, batch in [(256, 1), (256, 16), (512, 1), (512, 16)]:
            rounds = [[tool(files, imgsz, batch) for tool in tools.values()] for _ in range(1 + ROUNDS)]
            medians = (round(statistics.median(item), 1) for item in zip(*rounds[1:], strict=True))
            metrics[f"{imgsz} px, {batch} a call"] = dict(zip(tools, medians, strict=True))
    return metrics


@contextmanager
def start_baseline(python):
    """Yield the baseline's rate function by name. Offline and with a font, it uses no network."""
    if not python:
        yield {}
        return
    with tempfile.TemporaryDirectory() as directory:
        font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
        Path(directory, "Ultralytics").mkdir()
        for settings in (directory, Path(directory, "Ultralytics")):
            shutil.copy(font, Path(settings, "Arial.ttf"))
        environment = {**os.environ, "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": directory}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([python, "-P", baseline_script.__file__], env=environment, **pipes) as process:

            def request_rate(*case):
                print(json.dumps(case), file=process.stdin, flush=True)
                return float(process.stdout.readline())

            yield {"YOLO11n": request_rate}


def measure_large_scene(options):
    """`oeyolo predict` on 425 Mpx of simulated sea with 510 ships, from file to file in a new process."""
    path, output = options.directory / "25000x17000-510-ships.tif", options.directory / "network.geojson"
    truth = speed.make_scene(path, (17_000, 25_000), speed.OPEN_PACIFIC, ships_per_band=30)
    command = [sys.executable, "-m", "oeyolo", "predict", path, "-o", output, "--device", "cpu"]
    runs = [speed.measure_process([*command, "--weights", options.weights]) for _ in range(4)]
    seconds, megabytes = zip(*runs[1:], strict=True)
    measured = {"seconds": round(statistics.median(seconds), 1), "peak_mb": round(max(megabytes))}
    return {"ships": len(truth), **speed.score_detections(output, truth), **measured}


def evaluate_prescreen(options):
    """How many ships a search of everything finds in real data, and how many of them the screen loses."""
    detector = oeyolo.load(options.weights, "cpu")
    cases = {name: ([options.data / file], keywords) for name, (file, keywords) in RASTERS.items()}
    cases["OpenSARShip"] = [options.data / "opensarship" / "chips"], {"scale": "amplitude", "pixel_size": 10}
    # With a pixel size, images are searched as scenes are.
    for name, split in (("ssdd", "test"), ("hrsid", "val")):
        samples = open_dataset(options.data / name).split(split)
        cases[f"{name.upper()} {split}"] = [sample.path for sample in samples], {"pixel_size": 3}
    metrics = {}
    for name, (sources, keywords) in cases.items():
        unscreened, screened = (detector.predict(sources, screen=on, **keywords) for on in (False, True))
        pairs = zip(unscreened, screened, strict=True)
        lost = sum(
            np.count_nonzero(~compute_containment(item.boxes, compute_centres(reference.boxes)).any(0))
            for reference, item in pairs
        )
        counts = (sum(len(result.boxes) for result in results) for results in (unscreened, screened))
        metrics[name] = dict(zip(("everything", "screened"), counts, strict=True)) | {"lost": int(lost)}
    return metrics


def evaluate_opensarship(options):
    """How many chips of one ship have a box in their middle half, and how many boxes lie outside it."""
    detector, directory = oeyolo.load(options.weights, "cpu"), options.data / "opensarship"
    paths = [
        directory / "chips" / row["chip"]
        for row in csv.DictReader((directory / "ships.csv").read_text().splitlines())
    ]
    sides = [scene.open_scene(path, scale="amplitude").shape[0] for path in paths]
    metrics = {"ships": len(paths)}
    for name, pixel_size in (("with the pixel size", 10), ("without it", None)):
        results = detector.predict(paths, scale="amplitude", pixel_size=pixel_size)
        central = [
            np.hypot(*(compute_centres(result.boxes) - side / 2).T) <= side / 4
            for result, side in zip(results, sides, strict=True)
        ]
        metrics[name] = {
            "found": int(sum(map(np.any, central))),
            "others": int((~np.concatenate(central)).sum()),
        }
    return metrics


def evaluate_confidence(options):
    """The calibration that SSDD's and HRSID's `val` ask for, and how true confidence is on SSDD `test`.

    A box is a ship if its center is in a labelled box that no better box has claimed.
    """
    from scipy import optimize, special

    detector = oeyolo.load(options.weights, "cpu")

    def collect_outcomes(samples):
        scores, are_ships = [], []
        for sample, result in zip(
            samples, detector.predict([item.path for item in samples], 0.05), strict=True
        ):
            is_unmatched = np.ones(len(sample.boxes), bool)
            for inside in compute_containment(sample.boxes, compute_centres(result.boxes)).T:
                claimed = np.flatnonzero(inside & is_unmatched)[:1]
                is_unmatched[claimed] = False
                are_ships.append(bool(claimed.size))
            scores += result.scores.tolist()
        return np.array(scores), np.array(are_ships)

    def compute_log_loss(calibration):
        log_odds = (
            calibration[0] * (special.logit(scores) - special.logit(detector.spec.threshold)) + calibration[1]
        )
        return np.logaddexp(0, np.where(are_ships, -log_odds, log_odds)).sum()

    scores, are_ships = collect_outcomes(
        open_dataset([options.data / "ssdd", options.data / "hrsid"]).split("val")
    )
    fitted = optimize.minimize(compute_log_loss, (1, 0)).x.round(2).tolist()
    scores, are_ships = collect_outcomes(open_dataset(options.data / "ssdd").split("test"))
    confidences = np.array([compute_confidence(score, detector.spec.threshold) for score in scores])
    bins = [np.minimum(confidences * 5, 4).astype(int) == index for index in range(5)]
    table = [
        {
            "boxes": int(item.sum()),
            "confidence": round(confidences[item].mean(), 2),
            "ships": round(are_ships[item].mean(), 2),
        }
        for item in bins
        if item.any()
    ]
    return {"fitted on val": fitted, "test": table}


def evaluate_standalone(options):
    """AP50 and AP50:95 in percent on SSDD `test`: of `predict`, and of the standalone file on onnxruntime."""
    import onnxruntime

    samples = open_dataset(options.data / "ssdd").split("test")
    images = [pictures.read_picture(sample.path) for sample in samples]
    with tempfile.TemporaryDirectory() as directory:
        export_onnx(options.weights, path := Path(directory, "model.onnx"), standalone=True, conf=MIN_SCORE)
        session = onnxruntime.InferenceSession(path)
    predictions = {
        "predict": oeyolo.load(options.weights, "cpu").predict(images, MIN_SCORE),
        "standalone": [oeyolo.Result(*session.run(None, {"pixels": image})) for image in images],
    }
    return {
        name: [round(100 * ap, 2) for ap in match_detections(samples, results, 1).compute_average_precision()]
        for name, results in predictions.items()
    }


def time_inputs(options):
    """Large and unusual inputs, once each, in CPU seconds on one thread."""
    torch.set_num_threads(1)
    sarcfar.set_threads(1)
    detector, metrics = oeyolo.load(options.weights, "cpu"), {}

    def time_call(name, function, *arguments, **keywords):
        start_time = time.process_time()
        result = function(*arguments, **keywords)
        metrics[name] = round(time.process_time() - start_time, 2)
        return result

    sea = simulate.picture((1000, 1000), 30, looks=4, length_px=(15, 45)).image
    chips = sea[:960, :960].reshape(15, 64, 15, 64).swapaxes(1, 2)
    arrays = {
        "1,000 x 1,000": sea,
        "10,000 chips of 64 x 64": np.resize(chips, (10_000, 64, 64)),
        "100 x 100,000": np.tile(sea[:100], (1, 100)),
        "100,000 x 100": np.tile(sea[:100], (1, 100)).T,
        "200 pictures of odd sizes": [sea[: 201 + 7 * (n % 37), : 201 + 13 * (n % 23)] for n in range(200)],
        "1,999 x 1,997 float64": np.tile(sea, (2, 2))[:1999, :1997].astype(float),
    }
    detector.predict([sea, sea.astype(float)], scale="amplitude")
    for name, images in arrays.items():
        time_call(name, detector.predict, images, scale="amplitude")

    chip = simulate.picture((256, 256), 2, looks=4, length_px=(20, 45))
    dense_tile = simulate.picture((96, 96), 6, looks=4, length_px=(10, 16), contrast_db=(18, 22))
    dense_boxes = np.concatenate([dense_tile.boxes + [96 * x, 96 * y] * 2 for x, y in np.ndindex(46, 46)])
    with tempfile.TemporaryDirectory() as directory:
        data = write_linked_dataset(Path(directory, "chips"), 2000, chip.image, chip.boxes)
        time_call("val, 2,000 JPEGs of 256 x 256", oeyolo.evaluate, detector, data, "all")
        finder = functools.partial(oeyolo.NetworkFinder, weights=detector)
        time_call(
            "the scene pipeline, the same",
            scene.detect_scenes,
            data,
            Path(directory, "ships.csv"),
            finder=finder,
        )
        data = write_linked_dataset(
            Path(directory, "crowd"), 1, np.tile(dense_tile.image, (46, 46)), dense_boxes
        )
        report = time_call(
            f"val, one picture of {len(dense_boxes):,} ships", oeyolo.evaluate, detector, data, "all"
        )
        assert report["recall"] > 0.9
    return metrics


def write_linked_dataset(directory, count, image, boxes):
    """Write a YOLO set of `count` links to one image."""
    low, high = (boxes.reshape(-1, 2, 2) / image.shape[::-1]).swapaxes(0, 1)
    pictures.write_picture(directory / "0.jpg", image)
    np.savetxt(directory / "0.txt", np.column_stack([0 * low[:, 0], (low + high) / 2, high - low]), "%g")
    for index in range(1, count):
        for suffix in ("jpg", "txt"):
            os.link(directory / f"0.{suffix}", directory / f"{index}.{suffix}")
    return directory


def compute_containment(boxes, points):
    """(boxes, points): whether the box holds the point."""
    return ((boxes[:, None, :2] <= points) & (points <= boxes[:, None, 2:])).all(2)


JOBS = {
    "rates": measure_rates,
    "large_scene": measure_large_scene,
    "screen": evaluate_prescreen,
    "opensarship": evaluate_opensarship,
    "confidence": evaluate_confidence,
    "standalone": evaluate_standalone,
    "inputs": time_inputs,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--peer")
    parser.add_argument("--weights", default="shipped")
    parser.add_argument("--directory", type=Path, default=Path(tempfile.gettempdir()))
    options = parser.parse_args()
    machine = devices.describe_environment()
    for name in options.jobs or JOBS:
        metrics = JOBS[name](options)
        print(name, json.dumps(metrics), flush=True)
        if options.weights == "shipped":
            stored = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
            RESULTS_PATH.write_text(json.dumps(stored | {"machine": machine, name: metrics}, indent=1) + "\n")


if __name__ == "__main__":
    main()
