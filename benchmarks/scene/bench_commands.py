"""The commands, as new processes, and `sarcfar.detect`, on many files, many objects and less usual arrays."""

import csv
import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

import sarcfar
from benchmarks import baselines
from benchmarks.cpu.bench_interfaces import SQUARE, to_dask, to_torch
from benchmarks.paths import ROOT
from benchmarks.scene.speed import BASELINE_SCRIPT, OPEN_PACIFIC, make_scene
from sarcfar import pictures, simulate

FILE_BASELINE_SCRIPT = ROOT / "benchmarks/scene/file_baselines.py"
SEA = {"looks": 4.4, "correlated": True}
FILE_COUNT, DISTINCT_IMAGE_COUNT = 20_000, 50
LARGE_SHAPE = (10_000, 15_000)
SHIP_GRID, SPACING, REPEATS = (25, 40), 64, (10, 5)  # ships per block, pixels between them, and blocks
parametrize_tool = pytest.mark.parametrize("tool", ["sarcfar", "peer"])


def get_centers(ships):
    return np.array([(ship.row, ship.col) for ship in ships]).reshape(-1, 2)


def assert_detected(detections, truth):
    """Recall and precision are both at least 0.9."""
    distance, nearest = KDTree(truth).query(detections)
    assert len(set(nearest[distance < 6])) >= 0.9 * max(len(detections), len(truth))


def read_ships(path):
    if path.suffix == ".csv":
        return list(csv.DictReader(path.read_text().splitlines()))
    return [feature["properties"] for feature in json.loads(path.read_text())["features"]]


def write_images(directory, count=FILE_COUNT):
    """Write 256² JPEGs with three ships each; return each ship's (1000 x file, row, col)."""
    seas = [simulate.picture(looks=4.4, seed=seed) for seed in range(DISTINCT_IMAGE_COUNT)]
    for k in range(count):
        if k < DISTINCT_IMAGE_COUNT:
            pictures.write_picture(directory / f"{k:05}.jpg", seas[k].image)
        else:
            (directory / f"{k:05}.jpg").write_bytes(
                (directory / f"{k % DISTINCT_IMAGE_COUNT:05}.jpg").read_bytes()
            )
    return [
        (1000 * k, *position)
        for k in range(count)
        for position in get_centers(seas[k % DISTINCT_IMAGE_COUNT].ships)
    ]


def write_dense_scene(path, repeats=REPEATS):
    """Write a GeoTIFF with ships all over it; return their positions."""
    import rasterio

    rng, shape = np.random.default_rng(0), np.multiply(SHIP_GRID, SPACING)
    positions = (np.argwhere(np.ones(SHIP_GRID)) + 0.5) * SPACING + rng.uniform(
        -12, 12, (np.prod(SHIP_GRID), 2)
    )
    ships = [
        simulate.Ship(*position, rng.uniform(6, 20), 3, rng.uniform(0, 180), 15) for position in positions
    ]
    block = simulate.to_uint16(simulate.sea(tuple(shape), ships, **SEA).image)
    height, width = (shape * repeats).tolist()
    position = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 6_100_000)}
    with rasterio.open(path, "w", height=height, width=width, count=1, dtype="uint16", **position) as out:
        out.write(np.tile(block, repeats), 1)
    return (np.argwhere(np.ones(repeats))[:, None] * shape + positions).reshape(-1, 2)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return (path := tmp_path_factory.mktemp("images")), write_images(path)


@pytest.fixture(scope="module")
def dense_scene(tmp_path_factory):
    return (path := tmp_path_factory.mktemp("crowd") / "crowd.tif"), write_dense_scene(path)


@pytest.fixture(scope="module")
def large_scene(tmp_path_factory):
    make_scene(path := tmp_path_factory.mktemp("large") / "large.tif", LARGE_SHAPE, OPEN_PACIFIC)
    return path


@pytest.fixture
def time_command(benchmark, tool, tmp_path):
    """A function that checks the output of a command's first run, and times its second."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def time_process(case, run_sarcfar, run_baseline, check_output):
        command = [
            sys.executable,
            *map(str, ["-m", "sarcfar", *run_sarcfar] if tool == "sarcfar" else run_baseline),
        ]

        def run_command():
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)

        def clear_outputs():
            for path in tmp_path.iterdir():
                path.unlink()

        run_command()
        check_output()
        benchmark.group = f"commands: {case}"
        benchmark.extra_info.update(table="commands", case=case, tool=tool, pixels=None)
        benchmark.pedantic(run_command, setup=clear_outputs, rounds=1)

    return time_process


@parametrize_tool
def test_mcfar_on_a_directory(time_command, directory, tmp_path):
    def check_output():
        assert len(list(tmp_path.iterdir())) == FILE_COUNT
        expected = sarcfar.mcfar(pictures.read_picture(directory[0] / "04321.jpg"))
        baselines.assert_masks_agree(pictures.read_picture(tmp_path / "04321_mask.png"), expected, 34)

    run_sarcfar, run_baseline = (
        ["mcfar", directory[0], "-o", tmp_path],
        [FILE_BASELINE_SCRIPT, "masks", directory[0], tmp_path],
    )
    time_command("`sarcfar mcfar`, 20,000 JPEGs of 256²", run_sarcfar, run_baseline, check_output)


@parametrize_tool
def test_detect_on_a_directory(time_command, directory, tmp_path):
    def check_output():
        ships = read_ships(output)
        assert_detected([(1000 * int(Path(s["file"]).stem), s["row"], s["col"]) for s in ships], directory[1])

    output = tmp_path / "ships.csv"
    run_sarcfar, run_baseline = (
        ["detect", directory[0], "-o", output],
        [FILE_BASELINE_SCRIPT, "ships", directory[0], output],
    )
    time_command("`sarcfar detect`, 20,000 JPEGs of 256²", run_sarcfar, run_baseline, check_output)


@parametrize_tool
def test_mcfar_on_a_scene(time_command, large_scene, tmp_path):
    def check_output():
        import rasterio

        with rasterio.open(large_scene) as image, rasterio.open(output) as mask:
            window = ((4000, 6000), (7000, 8000))
            baselines.assert_masks_agree(
                mask.read(1, window=window), sarcfar.mcfar(image.read(1, window=window)), 34
            )

    output = tmp_path / "mask.tif"
    run_sarcfar, run_baseline = (
        ["mcfar", large_scene, "-o", output],
        [FILE_BASELINE_SCRIPT, "mask", large_scene, output],
    )
    time_command("`sarcfar mcfar`, a GeoTIFF of 150 Mpx", run_sarcfar, run_baseline, check_output)


@parametrize_tool
@pytest.mark.parametrize("file_format", ["GeoJSON", "CSV"])
def test_detect_on_a_dense_scene(time_command, dense_scene, tmp_path, file_format):
    def check_output():
        assert_detected([(ship["row"], ship["col"]) for ship in read_ships(output)], dense_scene[1])

    output = tmp_path / f"ships.{file_format.lower()}"
    run_sarcfar, run_baseline = (
        ["detect", dense_scene[0], "-o", output, "--land", "none"],
        [BASELINE_SCRIPT, dense_scene[0], output],
    )
    time_command(
        f"`sarcfar detect`, 50,000 ships in 205 Mpx, to {file_format}",
        run_sarcfar,
        run_baseline,
        check_output,
    )


@pytest.fixture
def pool():
    with ThreadPoolExecutor(sarcfar.get_threads()) as threads:
        yield threads


def to_float32(image):
    return image.astype("float32")


# The images' number, shape and ships; how users hold one, how OpenCV gets amplitude, and sarcfar's settings.
ARRAYS = {
    "a chip of 256²": (1, (256, 256), 3, None, to_float32, {}),
    "1,000 chips of 64²": (1000, (64, 64), 1, None, to_float32, {}),
    "100 × 100,000": (1, (100, 100_000), 100, None, to_float32, {}),
    "100,000 × 100": (1, (100_000, 100), 100, None, to_float32, {}),
    "2001 × 2003": (1, SQUARE, 40, None, to_float32, {}),
    "an all-true mask": (1, SQUARE, 40, None, to_float32, {"valid": np.ones(SQUARE, bool)}),
    "every other column": (1, SQUARE, 40, lambda x: x.repeat(2, 1)[:, ::2], to_float32, {}),
    "float64": (1, SQUARE, 40, lambda x: x.astype(float), to_float32, {}),
    "float32 dB": (
        1,
        SQUARE,
        40,
        lambda x: 20 * np.log10(x),
        lambda x: np.exp(x * 0.115129),
        {"scale": "db"},
    ),
    "complex64": (1, SQUARE, 40, lambda x: x * np.complex64(0.6 + 0.8j), np.abs, {}),
    "no pixel size, 4096²": (1, (4096, 4096), 160, None, to_float32, {"pixel_size": None}),
    "a torch tensor": (1, SQUARE, 40, lambda x: to_torch(to_float32(x)), np.asarray, {}),
    "a Dask array, 4096²": (1, (4096, 4096), 160, to_dask, lambda x: to_float32(x.compute()), {}),
}


@parametrize_tool
@pytest.mark.parametrize("case", ARRAYS)
def test_arrays(race, pool, case, tool):
    baseline = pytest.importorskip("benchmarks.scene.file_baselines")
    count, shape, ships, to_input, convert, settings = ARRAYS[case]
    seas = [
        simulate.sea(shape, ships, looks=4.4, seed=seed) for seed in range(min(count, DISTINCT_IMAGE_COUNT))
    ]
    images = [simulate.to_uint16(sea.image) for sea in seas] * (count // len(seas))
    images = list(map(to_input, images)) if to_input else images
    settings = {"scale": "amplitude", "pixel_size": 10} | settings
    window = (40, 60) if min(shape) > 64 else (16, 32)  # as sarcfar shrinks its own in a small chip
    window = window if settings["pixel_size"] else (96, 128)
    cfar = (
        functools.partial(baseline.compute_cfar_in_strips, pool)
        if np.prod(shape) > 1e6
        else baseline.compute_cfar
    )

    stack = np.stack(images) if count > 1 else None

    def run_sarcfar():
        if count > 1:
            return sarcfar.detect(stack, **settings)
        return [sarcfar.detect(image, **settings) for image in images]

    def run_baseline():
        return [baseline.detect_ships(convert(image), *window, cfar=cfar) for image in images]

    detections = (
        map(get_centers, run_sarcfar())
        if tool == "sarcfar"
        else ([ship[:2] for ship in rows] for rows in run_baseline())
    )
    pairs = list(enumerate(zip(detections, seas, strict=False)))
    assert_detected(
        [(1000 * k, *position) for k, (rows, _) in pairs for position in rows],
        [(1000 * k, *position) for k, (_, sea) in pairs for position in get_centers(sea.ships)],
    )
    race(
        "commands",
        f"`detect`, {case}",
        tool,
        run_sarcfar if tool == "sarcfar" else run_baseline,
        count * np.prod(shape).item(),
    )
