"""Every command, end to end."""

import csv
import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import oeyolo
from oeyolo import _checkpoint as checkpoint
from oeyolo import cli
from oeyolo._evaluation import error_montage
from oeyolo._predict import network
from oeyolo.data import open_dataset
from sarcfar import simulate
from tests.detector.simulated import save_image, write_coco
from tests.scene import synthetic

SEAS = [
    simulate.picture((160, 200), n, looks=4, length_px=(25, 40), contrast_db=(18, 22), seed=n)
    for n in (2, 3, 0)
]


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """``run(command)`` works in a temporary directory and returns the status, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)

    def run_command(command):
        monkeypatch.setattr(sys, "argv", ["oeyolo", *command.split()])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code or 0, *capsys.readouterr()

    return run_command


@pytest.fixture
def image_directory(tmp_path):
    for name, sea in zip(("=a.png", "b.JPG", "calm.tif"), SEAS, strict=True):
        save_image(tmp_path / "in" / name, sea.image)
    return tmp_path / "in"


def test_a_run_trains_resumes_and_validates(run, tiny_set, tmp_path):
    command = f"train --data {tiny_set} --model oeyolo --no-aff --imgsz 64 --epochs 1 --out r"
    command += " --batch 4 --set mixup=0.5"
    status, out, _ = run(command)
    assert (status, out.splitlines()[-1][:9]) == (0, "epoch 1/1")
    settings = json.loads((tmp_path / "r" / "settings.json").read_text())["settings"]
    assert (settings["aff"], settings["mixup"]) == (False, 0.5)
    assert run(command) == (1, "", "error: r: is not empty; choose another directory, or resume the run\n")
    assert run(f"{command} --resume")[0] == run("train --out r --resume")[0] == 0

    status, out, _ = run(f"val --data {tiny_set} --split test --weights r/best.safetensors")
    assert status == 0
    assert out.startswith("test: 4 images, 8 objects")


def test_fine_tuning_the_shipped_weights_records_its_settings(run, tiny_set, tmp_path):
    assert (
        run(f"train --data {tiny_set} --weights shipped --freeze --degrade --imgsz 64 --epochs 1 -o r")[0]
        == 0
    )
    settings = json.loads((tmp_path / "r" / "settings.json").read_text())["settings"]
    assert (settings["model"], settings["freeze"], settings["degrade"]) == ("oeyolo-n", True, 0.75)


def test_val_with_degrade_reports_each_resolution(run, tmp_path):
    labels = write_coco(tmp_path / "set", {"test": SEAS}) / "annotations" / "instances_test2017.json"
    status, out, _ = run(f"val --data {labels} --degrade -o figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert (status, figures["split"], figures["objects"], figures["recall"]) == (0, "test", 5, 1)
    assert list(figures["resolutions"]) == ["256", "181", "128", "86"]
    assert figures["resolutions"]["86"]["ap50_95"] != figures["ap50_95"]
    assert out.count("detection rate") == 4
    assert "is also an input" in run(f"val --data set --split test -o {labels}")[2]


def test_val_writes_predictions_that_pycocotools_scores_alike_and_a_sheet(run, tmp_path):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    labels = write_coco(tmp_path / "set", {"test": SEAS}) / "annotations" / "instances_test2017.json"
    document = json.loads(labels.read_text()) | {"info": {}}
    document["annotations"][0]["bbox"] = [1, 1, 12, 12]  # so one is missed, and one ship is a false alarm
    for index, item in enumerate(document["annotations"], 1):
        item |= {"id": index, "iscrowd": 0, "area": item["bbox"][2] * item["bbox"][3]}
    labels.write_text(json.dumps(document))
    status, out, _ = run(f"val --data {labels} -o figures.json --predictions boxes.json --sheet worst.png")
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert (status, figures["recall"], "small, " in out, "drawn at random" in out) == (0, 0.8, True, False)
    assert figures == oeyolo.evaluate("shipped", labels)

    truth = coco.COCO(labels)
    evaluator = cocoeval.COCOeval(truth, truth.loadRes("boxes.json"), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    expected = figures["ap50_95"], figures["classes"]["ship"]["ap50"], figures["sizes"]["small"]["ap50_95"]
    assert expected == pytest.approx(evaluator.stats[[0, 1, 3]])

    assert "the sheet must be" in run(f"val --data {labels} --sheet worst.pdf")[2]
    assert "is also an input" in run(f"val --data {labels} --sheet set/test2017/test0.png")[2]
    top, bottom = np.array_split(np.asarray(Image.open("worst.png")), 2)
    assert (top == error_montage.BLUE).all(2).any() and (bottom == error_montage.RED).all(2).any()


def test_val_says_when_it_drew_the_split(run, tmp_path):
    for index in range(12):
        save_image(tmp_path / "set" / f"{index}.png", SEAS[0].image[:64, :64])
        (tmp_path / "set" / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.2")
    assert "no split val, so 1 of its 12 images were drawn at random" in run("val --data set")[1]
    assert "drawn" not in run("val --data set --split all")[1]


def test_a_result_depends_on_neither_the_output_nor_the_other_inputs(run, image_directory, tmp_path):
    counts = SEAS[1].image.astype(np.uint16) * 40 + 1
    counts[:, :6] = 65535
    synthetic.write_raster(tmp_path / "fringed.tif", counts, nodata=65535)
    synthetic.write_raster(tmp_path / "placed.tif", counts, nodata=65535, **synthetic.UTM)
    inputs = ["in/b.JPG", "fringed.tif", "placed.tif"]
    assert run(f"predict {' '.join(inputs)} --land none -o all.csv -o all.geojson -o drawn")[0] == 0
    with (tmp_path / "all.csv").open() as file:
        rows = list(csv.DictReader(file))
    features = [item["properties"] for item in json.loads((tmp_path / "all.geojson").read_text())["features"]]
    assert len(list((tmp_path / "drawn").iterdir())) == 3
    for name, result in zip(inputs, oeyolo.load().predict(inputs, land="none"), strict=True):
        assert run(f"predict {name} --land none -o alone.json")[0] == 0
        (image,) = json.loads((tmp_path / "alone.json").read_text())["images"]
        tables = [
            [[float(row[side]) for side in ("x0", "y0", "x1", "y1")] for row in table if row["file"] == name]
            for table in (rows, features)
        ]
        assert len(result.boxes) == 3
        for boxes in ([item["box"] for item in image["detections"]], *tables):
            np.testing.assert_allclose(sorted(boxes), sorted(result.boxes.tolist()), atol=0.02)


def test_predict_writes_json_and_csv(run, image_directory, tmp_path, monkeypatch):
    assert run("predict in -o out.json")[0] == 0
    images = json.loads((tmp_path / "out.json").read_text())["images"]
    assert [(x["file"], x["width"], len(x["detections"])) for x in images] == [
        ("in/=a.png", 200, 2),
        ("in/b.JPG", 200, 3),
        ("in/calm.tif", 200, 0),
    ]
    expected = oeyolo.load().predict(SEAS[0].image)[0].boxes
    np.testing.assert_allclose([x["box"] for x in images[0]["detections"]], expected, atol=0.02)

    monkeypatch.chdir(image_directory)
    assert run("predict =a.png -o ../out.CSV")[0] == 0
    with (tmp_path / "out.CSV").open() as file:
        rows = list(csv.DictReader(file))
    assert {(row["file"], row["label"]) for row in rows} == {("'=a.png", "ship")}
    np.testing.assert_allclose(
        [[float(row[x]) for x in ("x0", "y0", "x1", "y1")] for row in rows], expected, atol=0.02
    )


@pytest.mark.parametrize("rotated", [True, False])
def test_saved_labels_are_read_back_as_the_predictions_and_train(run, image_directory, tmp_path, rotated):
    weights = checkpoint.SHIPPED
    if not rotated:
        shipped, spec = checkpoint.load_weights(weights)
        tensors = shipped.state_dict()
        for name in [name for name in tensors if name.startswith("head.layers")]:
            tensors[name] = tensors[name][[0, 1, 2, 3, 8]]
        architecture = dataclasses.replace(spec.architecture, rotated=False)
        axis_aligned = oeyolo.model.Network(architecture)
        axis_aligned.load_state_dict(tensors)
        weights = tmp_path / "axis_aligned.safetensors"
        checkpoint.save_weights(weights, axis_aligned, dataclasses.replace(spec, architecture=architecture))
    shutil.copytree(image_directory, "set/images")
    status, _, error = run(f"predict set/images --weights {weights} --save-labels set/labels")
    assert (status, error) == (0, "")
    written = sorted(path.name for path in (tmp_path / "set" / "labels").iterdir())
    assert written == ["=a.txt", "b.txt", "calm.txt", "classes.txt"]

    dataset = open_dataset("set")
    samples = sorted(dataset.split("all"), key=lambda sample: sample.path)
    assert (dataset.names, [len(sample.boxes) for sample in samples]) == (("ship",), [2, 3, 0])
    for sample, result in zip(samples, oeyolo.load(weights).predict("set/images"), strict=True):
        if rotated:
            np.testing.assert_allclose(np.sort(sample.corners, 1), np.sort(result.corners, 1), atol=0.01)
        else:
            np.testing.assert_allclose(sample.boxes, result.boxes, atol=0.01)
    assert run("train --data set --imgsz 64 --epochs 1 --batch 2 -o r")[0] == 0


@pytest.mark.filterwarnings("always:.*not overwritten")
def test_save_labels_keeps_an_existing_label_file_and_warns(run, image_directory, tmp_path):
    (image_directory / "b.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    status, _, error = run("predict in --save-labels in -o out.json")
    assert (status, "b.txt: not overwritten" in error) == (0, True)
    assert (image_directory / "b.txt").read_text() == "0 0.5 0.5 0.1 0.1\n"
    assert len((image_directory / "=a.txt").read_text().splitlines()) == 2
    assert (tmp_path / "out.json").exists()


def test_save_labels_refuses_equal_stems_and_other_classes(run, image_directory):
    (image_directory / "classes.txt").write_text("platform\nship\n")
    assert "lists the classes ['platform', 'ship']" in run("predict in --save-labels in")[2]
    shutil.copy(image_directory / "b.JPG", image_directory / "calm.jpg")
    assert "calm.txt: would hold both" in run("predict in --save-labels labels")[2]


def test_predict_without_an_output_is_a_usage_error(run, image_directory):
    status, _, error = run("predict in")
    assert (status, "--save-labels" in error) == (2, True)


def test_predict_draws_images_and_never_overwrites_an_input(run, image_directory, tmp_path):
    shutil.copy(image_directory / "b.JPG", image_directory / "calm.jpg")
    assert run("predict in -o drawn")[0] == run("predict in/b.JPG -o one.png")[0] == 0
    coloured = {
        path.name: np.ptp(np.asarray(Image.open(path)), axis=2).any()
        for path in (tmp_path / "drawn").iterdir()
    }
    assert coloured == {
        "=a.ships.png": True,
        "b.ships.png": True,
        "calm_jpg.ships.png": True,
        "calm_tif.ships.png": False,
    }
    assert Image.open(tmp_path / "one.png").size == (200, 160)
    assert run("predict in/b.JPG -o in/b.JPG") == (
        1,
        "",
        "error: in/b.JPG: is also an input; choose another output\n",
    )


def test_an_unreadable_image_fails_alone(run, image_directory, tmp_path):
    (image_directory / "b.JPG").write_text("not an image")
    status, out, error = run("predict in -o out.json")
    assert (status, error.count("\n")) == (1, 1)
    assert error.startswith("error: in/b.JPG: ") and "wrote 2 ships to out.json" in out
    before = (tmp_path / "out.json").read_text()
    assert len(json.loads(before)["images"]) == 2
    assert run("predict in/b.JPG -o out.json")[0] == 1
    assert (tmp_path / "out.json").read_text() == before


@pytest.mark.parametrize("name", ["ships.geojson", "ships.json"])
def test_a_georeferenced_raster_gives_coordinates(run, tmp_path, name):
    rasterio = pytest.importorskip("rasterio")
    georeference = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 6_200_000)}
    with rasterio.open(
        tmp_path / "sea.tif", "w", "GTiff", 200, 160, 1, dtype="uint8", **georeference
    ) as raster:
        raster.write(SEAS[1].image, 1)
    assert run(f"predict sea.tif -o {name} --land none")[0] == 0
    positions = [x["geometry"]["coordinates"] for x in json.loads((tmp_path / name).read_text())["features"]]
    np.testing.assert_allclose(positions, [[3.016, 55.938]] * 3, atol=0.02)


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
@pytest.mark.parametrize("dtype", ["complex64", "float64"])
def test_a_complex_or_float64_tiff_is_read_as_a_scene(run, tmp_path, dtype):
    rasterio = pytest.importorskip("rasterio")
    with rasterio.open(tmp_path / "sea.tif", "w", "GTiff", 200, 160, 1, dtype=dtype) as raster:
        raster.write(SEAS[1].image.astype(dtype) + 1, 1)
    assert run("predict sea.tif -o ships.csv --scale amplitude")[0] == 0
    assert len((tmp_path / "ships.csv").read_text().splitlines()) == 1 + 3


def test_running_out_of_memory_gets_one_line(run, image_directory, monkeypatch):
    monkeypatch.setattr(network, "select_boxes", lambda *_: torch.empty(1 << 50))
    status, _, error = run("predict in/b.JPG -o out.json")
    assert (status, error.count("\n")) == (1, 1)
    assert error.startswith("error: in/b.JPG: out of memory")


def test_a_standalone_export_finds_the_same_boxes_on_onnxruntime_alone(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert run("export --format onnx --standalone")[:2] == (0, "oeyolo-n.onnx\n")
    assert str(checkpoint.SHIPPED.parents[1]).encode() not in (tmp_path / "oeyolo-n.onnx").read_bytes()
    session = onnxruntime.InferenceSession("oeyolo-n.onnx")
    images = [sea.image for sea in SEAS] + [SEAS[1].image[:90], np.zeros((1, 1), np.uint8)]
    for image, expected in zip(images, oeyolo.load(device="cpu").predict(images), strict=True):
        onnx_outputs = session.run(None, {"pixels": image})
        for item, column in zip(
            onnx_outputs, [*expected, expected.corners][: len(onnx_outputs)], strict=True
        ):
            np.testing.assert_allclose(item, column, atol=0.01)
    ships = [simulate.Ship(16 + 32 * row, 16 + 32 * col, 18, 5, 40) for row in range(30) for col in range(32)]
    crowded = simulate.picture((960, 1024), ships, looks=4).image
    expected_boxes = oeyolo.load(device="cpu").predict(crowded)[0].boxes
    boxes = session.run(None, {"pixels": crowded})[0]
    assert len(boxes) == len(expected_boxes) > 900
    assert abs(boxes[:, None] - expected_boxes).max(2).min(0).max() < 0.05
    assert "is a standalone file" in run("predict . -o out.json --weights oeyolo-n.onnx")[2]


def test_ablate_trains_the_papers_five_rows(run, tiny_set, tmp_path):
    status, out, _ = run(f"ablate --data {tiny_set} -o study --seeds 1 --imgsz 64 --epochs 1 --batch 8")
    assert status == 0
    variants = json.loads((tmp_path / "study" / "comparison.json").read_text())["variants"]
    built = [
        checkpoint.load_weights(tmp_path / "study" / f"{name}-seed0" / "best.safetensors")[1].architecture
        for name in variants
    ]
    assert [(x.mcfar, x.attention, x.aff) for x in built] == [
        (0, 0, 0),
        (1, 0, 0),
        (1, 1, 0),
        (1, 0, 1),
        (1, 1, 1),
    ]
    assert all(f"| {name} |" in out for name in variants)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data absent -o r", "absent: no such data set"),
        ("train -o r", "data is needed"),
        ("train -o r --resume", "r: holds no run to resume"),
        ("train --data in -o r --model yolo", "model must be one of"),
        ("train --data in -o r --set colour=1", "colour"),
        ("train --data in -o r --set epoch=1", "did you mean"),
        ("train --data in -o r --set epochs", "--set epochs: give NAME=VALUE"),
        ("train --data in -o r --device tpu", "device must be"),
        ("train --data in -o in/b.JPG", "is a file"),
        ("val --data in", "in: contains no images with"),
        ("predict absent.png -o out.json", "absent.png: no such file"),
        ("predict in -o out.txt", "out.txt: the output must be"),
        ("predict in -o out.png", "pass a directory"),
        ("predict in -o in/b.JPG/out.json", "b.JPG: is a file"),
        ("val --data in -o in/b.JPG/out.json", "b.JPG: is a file"),
        ("train --data in -o r --set weights=5", "5: no such weights file"),
        ("predict in -o out.json --conf 2", "conf must be"),
        ("predict in -o out.json --weights in/b.JPG", "is not a safetensors file"),
        ("predict in -o out.json --iou 2", "iou must be"),
        ("predict in --save-labels in/b.JPG", "b.JPG: is a file"),
        ("export --conf 0.5", "exported with --standalone"),
        ("export --format tflite", "format must be onnx"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(run, image_directory, tmp_path, command, message):
    status, _, error = run(command)
    assert status == 1
    assert message in error
    assert error.count("\n") == 1
    assert list(tmp_path.iterdir()) == [image_directory]


def test_without_torch_the_command_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; from oeyolo.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "export"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "[detector]" in done.stderr
