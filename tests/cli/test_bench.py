import json
from pathlib import Path

import numpy as np
import pytest

from sarcfar import pictures, simulate
from sarcfar._bench import baselines, cases, implementations

QUICK_OPTIONS = ("--seconds", 0, "--json", "times.json")


@pytest.fixture
def image_path(run):
    Path("chips").mkdir()
    for name in ("a.png", "chips/b.png", "chips/c.PNG"):
        pictures.write_picture(name, simulate.to_uint8(simulate.sea((110, 120), 1, seed=len(name)).image))
    return "a.png"


def read_entries():
    return json.loads(Path("times.json").read_text())["entries"]


def test_files_and_directories_are_timed_in_each_dtype(run, image_path):
    status, out, err = run("bench", image_path, "chips", "--device", "cpu", *QUICK_OPTIONS)
    assert (status, err) == (0, "")
    names = ("a.png, 110 × 120", "chips, 2 images")
    assert {entry["case"] for entry in read_entries()} == {
        f"{t}, {name}" for name in names for t in cases.TYPES
    }
    assert {"sarcfar", "SciPy"} <= {entry["tool"] for entry in read_entries()}
    assert all(
        entry["agrees"] and entry["seconds"] > 0 and entry["pixels"] == 13_200 for entry in read_entries()
    )
    assert out.count("chips, 2 images") == 3
    assert "No GPU was timed" in out


def test_no_input_times_simulated_images(run, monkeypatch):
    monkeypatch.setattr(cases, "SHAPES", [(2, 90, 140)])
    assert run("bench", "--device", "cpu", *QUICK_OPTIONS).status == 0
    assert {entry["case"] for entry in read_entries()} == {f"{t}, 2 × 90 × 140" for t in cases.TYPES}


@pytest.mark.gpu
def test_gpu_is_timed_and_agrees_with_the_cpu(run, image_path, monkeypatch):
    monkeypatch.setattr(cases, "TYPES", ("uint8",))
    status, out, _ = run("bench", image_path, *QUICK_OPTIONS)
    assert status == 0
    assert "Every backend agrees with the CPU" in out
    assert {"CPU", "CUDA", "with transfers"} <= {
        entry["tool"] for entry in read_entries() if entry["table"] == "gpu"
    }


def test_incorrect_backend_fails_but_a_baseline_error_does_not(run, image_path, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(baselines, "create_scipy_mcfar", raise_out_of_memory)
    status, out, _ = run("bench", image_path, "--device", "cpu", *QUICK_OPTIONS)
    assert status == 0
    assert "SciPy failed: out of memory" in out

    incorrect_backend = implementations.Implementation(
        "CUDA", True, lambda image, nodata: lambda: np.zeros(image.shape, bool)
    )
    monkeypatch.setattr(implementations, "list_gpu_implementations", lambda device: [incorrect_backend])
    status, out, err = run("bench", image_path, *QUICK_OPTIONS)
    assert status == 1
    assert "CUDA disagrees with the CPU on a.png, 110 × 120 in uint8" in err
    assert "agrees" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent.png"], "absent.png"), (["."], "no image"), (["chips", "--json", "chips/b.png"], "b.png")],
)
def test_invalid_arguments_print_one_error_line(run, image_path, arguments, message):
    Path(image_path).unlink()
    status, out, err = run("bench", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_real_db_rasters_are_timed_as_float32(run, real_data):
    pytest.importorskip("rasterio")
    rasters = real_data / "rasters"
    assert (
        run("bench", rasters / "inland_db.tif", rasters / "panama_mostly_nan_db.tif", *QUICK_OPTIONS).status
        == 0
    )
    assert {entry["case"].split(",")[0] for entry in read_entries()} == {"float32"}
