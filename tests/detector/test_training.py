"""End-to-end runs: convergence, the run directory, resuming, fine-tuning and several processes."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch

import oeyolo
import sarcfar
from oeyolo import _checkpoint as checkpoint
from oeyolo._evaluation.metrics import Matches
from oeyolo._preprocessing.levels import to_levels
from oeyolo.data import open_dataset
from oeyolo.training import DivergedError, TrainingSet, train
from oeyolo.training.step import TrainingStep
from sarcfar import simulate
from sarcfar.pictures import read_picture
from tests.detector.simulated import NO_AUGMENTATION, simulate_images, write_yolo

ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1"}


def read_rows(run):
    with (run / "results.csv").open() as file:
        return list(csv.DictReader(file))


def has_same_tensors(first, second):
    first_tensors, second_tensors = (checkpoint.read_tensors(path)[0] for path in (first, second))
    return first_tensors.keys() == second_tensors.keys() and all(
        torch.equal(first_tensors[name], second_tensors[name]) for name in first_tensors
    )


def assert_same_run(first, second):
    for name in ("state.safetensors", "best.safetensors", "last.safetensors"):
        assert has_same_tensors(first / name, second / name)
    untimed = {"seconds": 0, "images_per_s": 0}
    assert [row | untimed for row in read_rows(first)] == [row | untimed for row in read_rows(second)]


@pytest.mark.parametrize(
    ("model", "epochs", "settings"),
    [
        ("oeyolo-n", 60, {}),
        ("yolov7-tiny", 120, {"lr": 0.008, "final_lr": 0.1}),
        ("oeyolo", 120, {"lr": 0.008, "final_lr": 0.1}),
        ("yolov3", 70, {"assignment": "plain", "lr": 0.004, "final_lr": 0.1, "momentum": 0.6}),
    ],
)
def test_each_model_overfits(run_training, tmp_path, model, epochs, settings):
    """Training must converge far enough that processor-dependent rounding cannot reorder the scores.

    A batch has each image twice, since BatchNorm would otherwise see only 8 values at stride 32.
    """
    images = simulate_images(2)
    data = write_yolo(tmp_path / "data", {"train": images, "val": images})
    sparse = {"val_every": epochs, "save_every": epochs}
    run = run_training(
        data=data, model=model, epochs=epochs, batch=4, **sparse, **NO_AUGMENTATION, **settings
    )
    assert float(read_rows(run)[-1]["ap50"]) > 0.95


def test_two_classes_are_distinguished(run_training, tmp_path):
    images = simulate_images(4, length_px=(8, 26))
    names = ("boat", "tanker")
    data = write_yolo(
        tmp_path / "data", {"train": images, "val": images}, names, lambda ship: int(ship.length_px > 17)
    )
    detector = oeyolo.load(
        run_training(data=data, epochs=70, val_every=70, save_every=70, **NO_AUGMENTATION)
        / "best.safetensors",
        "cpu",
    )
    assert detector.names == names
    assert open_dataset(data).split("val")[0].labels.size
    assert {
        int(label) for result in detector.predict([sea.image for sea in images]) for label in result.labels
    } == {0, 1}
    assert oeyolo.evaluate(detector, [data], "val")["ap50"] > 0.9


def test_a_short_run_on_ssdd_exceeds_70_ap50(run_training, real_data):
    run = run_training(data=real_data / "ssdd", imgsz=128, batch=16, epochs=7, val_every=7, save_every=7)
    assert float(read_rows(run)[-1]["ap50"]) > 0.7


def test_a_run_writes_the_documented_files_and_is_not_overwritten(run_training):
    run = run_training(epochs=3, val_every=2)
    assert {path.name for path in run.iterdir()} == {
        *(f"{name}.safetensors" for name in ("best", "last", "state")),
        *(f"{name}.png" for name in ("batch", "loss", "precision-recall")),
        *("settings.json", "splits.json", "results.csv"),
    }
    assert [(row["epoch"], bool(row["ap50"])) for row in read_rows(run)] == [
        ("1", False),
        ("2", True),
        ("3", True),
    ]
    assert json.loads((run / "splits.json").read_text())["test"] == [f"test{n}.png" for n in range(4)]

    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(FileExistsError, match="not empty"):
        run_training()
    with pytest.raises(ValueError, match="begun with epochs 3"):
        run_training(epochs=4, resume=True)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_resuming_refuses_what_has_changed_and_loses_nothing(run_training, tiny_set, tmp_path):
    data = shutil.copytree(tiny_set, tmp_path / "data")
    run = run_training(data=data, epochs=1)
    for path, old, new, message in [
        (run / "settings.json", '"imgsz": 64', '"imgsz": 96', "imgsz has changed"),
        (run / "settings.json", '"native": true', '"native": false', "native has changed"),
        (run / "settings.json", '"lr": 0.004,', "", "the field 'lr' is missing"),
        (run / "settings.json", '"format": 2', '"format": 3', "has format 3"),
        (run / "splits.json", "val0", "val9", "images have changed"),
        (data / "data.yaml", "ship", "rig", "begun with the classes ship"),
    ]:
        text = path.read_text()
        path.write_text(text.replace(old, new))
        with pytest.raises(ValueError, match=message):
            train(None, run, resume=True, device="cpu")
        path.write_text(text)
    with pytest.raises(ValueError, match="begun with data"):
        train(tiny_set, run, resume=True, device="cpu")

    (run / "state.safetensors").unlink()
    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(FileNotFoundError, match=r"state\.safetensors: is missing"):
        train(None, run, resume=True, device="cpu")
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_a_run_over_the_step_limit_is_refused(run_training, tiny_set):
    with pytest.raises(ValueError, match="over 10,000,000 steps"):
        run_training(data=[tiny_set] * 2, epochs=10**6, batch=1)


def test_a_run_is_repeatable_from_its_seed(run_training):
    first, again, other = (run_training(name, seed=seed) for name, seed in (("a", 5), ("b", 5), ("c", 6)))
    assert_same_run(first, again)
    assert not has_same_tensors(first / "last.safetensors", other / "last.safetensors")


@pytest.mark.parametrize(
    "settings", [{"degrade": 0.5}, {"model": "oeyolo", "recipe": "paper", "warmup_steps": 2}]
)
def test_an_interrupted_run_resumes_to_the_same_weights(run_training, tmp_path, monkeypatch, settings):
    uninterrupted, step = run_training("unbroken", **settings), TrainingStep.run_batch
    for stop in (1, 3):  # before the first state is saved, and after it

        def interrupt_step(self, batch, step_index, stop=stop):
            if step_index == stop:
                raise KeyboardInterrupt
            step(self, batch, step_index)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(TrainingStep, "run_batch", interrupt_step)
            run_training("broken", resume=True, **settings)
    train(None, tmp_path / "broken", resume=True, device="cpu")
    assert_same_run(uninterrupted, tmp_path / "broken")


def test_a_killed_run_resumes_to_the_same_weights(run_training, tiny_set, tmp_path):
    out = tmp_path / "killed"
    options = ["--data", tiny_set, "--out", out, "--imgsz=64", "--batch=4", "--epochs=8", "--device=cpu"]
    with subprocess.Popen([sys.executable, "-m", "oeyolo", "train", *options], env=ONE_THREAD) as process:
        while process.poll() is None and not (out / "state.safetensors").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    (out / ".state.0123abcd.partial.safetensors").write_bytes(b"cut short")
    assert_same_run(run_training("killed", epochs=8, resume=True), run_training("unbroken", epochs=8))
    assert not list(out.glob(".*"))


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_finite_state(run_training, tmp_path, monkeypatch):
    compute_gradients = TrainingStep.compute_gradients
    calls = iter(range(100))
    with monkeypatch.context() as patch, pytest.raises(DivergedError, match=r"epoch 2 \(.*keeps epoch 1\)"):
        patch.setattr(
            TrainingStep,
            "compute_gradients",
            lambda self, x, boxes: compute_gradients(self, x / (next(calls) != 2), boxes),
        )
        run_training("broken")
    assert len(read_rows(tmp_path / "broken")) == 1
    assert_same_run(run_training("broken", resume=True), run_training("unbroken"))


def test_a_corrupt_image_is_named_before_anything_is_written(run_training, tmp_path):
    data = write_yolo(tmp_path / "data", {"train": simulate_images(3), "val": simulate_images(1)})
    image_path = data / "images" / "train" / "train1.png"
    image_path.write_bytes(image_path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"train1\.png: cannot be read"):
        run_training(data=data)
    assert not (tmp_path / "run").exists()


def test_freezing_changes_the_last_layer_only(run_training):
    start = run_training("start", model="oeyolo") / "best.safetensors"
    tuned = run_training("tuned", weights=start, freeze=True, degrade=0.75) / "last.safetensors"
    before, after = (checkpoint.read_tensors(path)[0] for path in (start, tuned))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert all(name.startswith("head.layers.") for name in changed)


def test_fine_tuning_on_other_classes_keeps_the_body(run_training, tmp_path):
    start = run_training("start") / "best.safetensors"
    data = write_yolo(
        tmp_path / "data", {"train": simulate_images(2), "val": simulate_images(1)}, names=("boat", "rig")
    )
    network, spec = checkpoint.load_weights(
        run_training("tuned", data, weights=start, freeze=True) / "best.safetensors"
    )
    assert spec.names == ("boat", "rig")
    torch.testing.assert_close(network.body.state_dict(), checkpoint.load_weights(start)[0].body.state_dict())
    with pytest.raises(ValueError, match="has model oeyolo-n, not yolov3"):
        run_training("other", weights=start, model="yolov3")


@pytest.mark.parametrize(
    ("scale", "convert"), [("amplitude", simulate.to_uint16), ("db", lambda power: 10 * np.log10(power) - 22)]
)
def test_images_of_over_8_bits_train_with_a_scaling_that_the_weights_store(
    run_training, tmp_path, scale, convert
):
    simulated = [simulate.sea((64, 64), 2, length_px=(12, 22), seed=seed) for seed in range(2)]
    images = [sea._replace(image=convert(sea.image)) for sea in simulated]
    data = write_yolo(tmp_path / "data", {"train": images, "val": images}, suffix=".tif")
    run = run_training(data=data, epochs=60, batch=2, val_every=60, save_every=60, **NO_AUGMENTATION)
    detector = oeyolo.load(run / "best.safetensors", "cpu")
    assert detector.spec.scalings[0].scale == scale
    assert len(np.unique(to_levels(images[0].image, detector.spec.scalings[0]))) > 256
    assert [len(result.boxes) for result in detector.predict([sea.image for sea in images])] == [2, 2]


def test_one_more_class_keeps_the_boxes_and_the_known_class(tiny_set, tmp_path):
    data = write_yolo(
        tmp_path, {"train": simulate_images(2), "val": simulate_images(1)}, names=("rig", "Ship")
    )
    tuned = TrainingSet(data, weights="shipped", imgsz=64).network.eval()
    shipped, images = (
        checkpoint.load_weights("shipped")[0].eval(),
        TrainingSet(tiny_set, imgsz=64, **NO_AUGMENTATION)[0][0][None],
    )
    before, after = (network.decode(network(images)) for network in (shipped, tuned))
    assert before.scores.max() > 0.5
    torch.testing.assert_close(after.boxes, before.boxes, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(after.scores[..., 1:], before.scores)


def test_an_anchor_model_keeps_its_boxes_for_other_classes(tiny_set, tmp_path):
    first = TrainingSet(tiny_set, model="oeyolo", imgsz=64, refit_anchors=False)
    first.save(tmp_path / "start.safetensors", first.network)
    data = write_yolo(
        tmp_path / "data", {"train": simulate_images(2), "val": simulate_images(1)}, names=("rig", "ship")
    )
    tuned = TrainingSet(data, weights=tmp_path / "start.safetensors").network
    before, after = (network.eval()(first[0][0][None] * 0)[0] for network in (first.network, tuned))
    torch.testing.assert_close(*(x.unflatten(1, (3, -1))[:, :, :5] for x in (before, after)))


def write_two_bands(root):
    """VV, and a VH that is 12 dB darker, as amplitude in one TIFF each."""
    simulated = [simulate.sea((64, 64), 2, length_px=(12, 22), seed=seed) for seed in range(2)]
    images = [sea._replace(image=np.sqrt(sea.image)) for sea in simulated]
    write_yolo(root, {"train": images, "val": images}, suffix=".tif")
    for path in root.rglob("*.tif"):
        vv = tifffile.imread(path)
        tifffile.imwrite(path, np.stack([vv, vv / 4]), photometric="minisblack", planarconfig="separate")
    return root


@pytest.mark.parametrize("overrides", [{}, {"model": "oeyolo"}, {"weights": "shipped"}])
def test_each_band_has_a_separate_scaling_and_mask(tmp_path, overrides):
    samples = TrainingSet(write_two_bands(tmp_path), imgsz=64, **NO_AUGMENTATION, **overrides)
    vv, vh = samples.spec.scalings
    assert vv.white == pytest.approx(4 * vh.white)
    images, _ = samples[0]
    assert images.shape == (4, 64, 64)
    torch.testing.assert_close(images[::2], images[1::2])
    assert images[2].any()
    if "weights" in overrides:  # equal bands are what the weights saw in one
        one_band = checkpoint.load_weights("shipped")[0].eval()(images[None, ::2])
        torch.testing.assert_close(samples.network.eval()(images[None]), one_band, atol=1e-3, rtol=1e-3)


def test_two_bands_train_and_other_numbers_are_refused(run_training, tmp_path):
    data = write_two_bands(tmp_path / "data")
    assert (
        checkpoint.load_weights(run_training(data=data, epochs=1) / "best.safetensors")[1].architecture.bands
        == 2
    )
    tifffile.imwrite(data / "images" / "train" / "train1.tif", np.ones((64, 64), np.float32))
    with pytest.raises(ValueError, match=r"train1\.tif: has 1 band and .*train0\.tif has 2"):
        run_training("other", data)


def test_named_bands_are_read_in_one_order_and_their_pixel_size_is_kept(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    georeferencing = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
    for path in write_two_bands(tmp_path).rglob("*.tif"):
        order = slice(None, None, -1 if path.stem == "train1" else 1)
        bands = tifffile.imread(path)[order]
        with rasterio.open(path, "w", "GTiff", 64, 64, 2, dtype="float32", **georeferencing) as file:
            file.write(bands)
            file.descriptions = ("VV", "VH")[order]
    samples = TrainingSet(tmp_path, imgsz=64, scale="amplitude", **NO_AUGMENTATION)
    assert samples.spec.band_names == ("VV", "VH")
    assert samples.spec.pixel_size == pytest.approx(10, rel=0.01)
    for images, _ in (samples[0], samples[1]):
        torch.testing.assert_close(images[0], images[1])


def test_mcfars_settings_make_the_mask_and_stay_with_the_weights(run_training, tiny_set):
    overrides = {"mcfar_pfa": 0.2, "mcfar_guard": 5, "mcfar_open_radius": 0}
    images, _ = TrainingSet(tiny_set, imgsz=64, **NO_AUGMENTATION, **overrides)[0]
    expected = sarcfar.mcfar(simulate_images(1)[0].image, pfa=0.2, guard=5, open_radius=0)
    assert (images[1].numpy() != expected).mean() < 0.01 < expected.mean()
    best = run_training(epochs=1, **overrides) / "best.safetensors"
    tuned = TrainingSet(tiny_set, weights=best, mcfar_guard=7).spec.mcfar
    assert (tuned["pfa"], tuned["guard"], tuned["open_radius"]) == (0.2, 7, 0)


def test_early_stopping_persists_across_resume_and_each_epoch_is_reported(run_training, monkeypatch, capsys):
    scores, reported = iter([0.1, 0.3, 0.2, 0.3]), []
    summary = dict.fromkeys(("precision", "recall", "ap50"), 0.5)
    monkeypatch.setattr(Matches, "compute_summary", lambda *_: summary | {"ap50_95": next(scores)})
    for _ in range(2):
        run = run_training(epochs=9, patience=2, save_every=9, on_epoch=reported.append, resume=True)
    assert [(row["epoch"], row["ap50_95"]) for row in reported] == [(1, 0.1), (2, 0.3), (3, 0.2), (4, 0.3)]
    assert len(read_rows(run)) == 4
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("resume", [False, True])
def test_a_locked_directory_is_refused(run_training, resume):
    def start_second_run(_):
        with pytest.raises(FileExistsError, match="another training is using it"):
            run_training(epochs=1, resume=resume)
        attempts.append(True)

    attempts = []
    run_training(epochs=1, on_epoch=start_second_run)
    assert attempts


@pytest.mark.parametrize("location", ["a weight", "the threshold"])
def test_one_changed_byte_in_the_weights_fails_the_checksum(tiny_set, tmp_path, location):
    samples, path = TrainingSet(tiny_set), tmp_path / "weights.safetensors"
    samples.save(path, samples.network)
    data = bytearray(path.read_bytes())
    data[len(data) - 4000 if location == "a weight" else data.index(b"0.25") + 3] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="checksum does not match"):
        oeyolo.load(path)


def test_two_processes_train_one_network(tiny_set, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, torch\n"
        "from oeyolo.training import run, train\n"
        "train_epochs = run.Run.train_epochs\n"
        "def train_and_save(self):\n"
        "    train_epochs(self)\n"
        "    kept = [dict(self.training_step.network.named_parameters()), self.loader[0].targets.boxes]\n"
        "    torch.save(kept, f'{sys.argv[2]}.{self.group.rank}')\n"
        "run.Run.train_epochs = train_and_save\n"
        "train(*sys.argv[1:], imgsz=64, batch=4, epochs=2, patience=5, device='cpu', log=print)\n"
    )
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    result = subprocess.run(
        [*launch, script, tiny_set, tmp_path / "run"], env=ONE_THREAD, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("epoch 2/2") == 1
    (first, first_boxes), (second, second_boxes) = (torch.load(tmp_path / f"run.{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(first_boxes) == 2
    assert not torch.equal(first_boxes, second_boxes)
    assert len(read_rows(tmp_path / "run")) == 2


@pytest.mark.parametrize("freeze_statistics", [None, False])
def test_fine_tuning_on_few_images_keeps_the_batch_norm_statistics(run_training, freeze_statistics):
    run = run_training(weights="shipped", epochs=1, freeze_statistics=freeze_statistics)
    before, after = (
        checkpoint.load_weights(x)[0].body.stage2[0].norm for x in ("shipped", run / "last.safetensors")
    )
    assert torch.equal(before.running_mean, after.running_mean) == (freeze_statistics is None)
    assert not torch.equal(before.weight, after.weight)


def test_fine_tuning_with_an_added_class_keeps_92_ap50_on_ssdd(run_training, real_data, tmp_path):
    splits = open_dataset(real_data / "ssdd").splits
    subsets = {"train": splits["train"][::33][:24], "val": splits["test"]}
    images = {
        split: [SimpleNamespace(image=read_picture(x.path), boxes=x.boxes, ships=x.boxes) for x in samples]
        for split, samples in subsets.items()
    }
    data = write_yolo(tmp_path / "data", images, ("platform", "ship"), lambda _: 1)
    run = run_training(data=data, weights="shipped", imgsz=256, epochs=4, val_every=4, save_every=4)
    assert float(read_rows(run)[-1]["ap50"]) > 0.92
