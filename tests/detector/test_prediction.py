"""Prediction with the shipped weights: every input type, tiling, weights files and ONNX."""

import dataclasses
import itertools
import json
import pickle
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import oeyolo
from oeyolo import _checkpoint as checkpoint
from oeyolo._memory import convert_memory_errors
from oeyolo._predict.export import export_onnx
from oeyolo._predict.selection import Selection
from oeyolo._predict.standalone import Standalone
from oeyolo._preprocessing import network_input as inputs
from oeyolo._spec import Architecture, Scaling, Spec
from oeyolo.model.inference import InferenceNetwork
from sarcfar import simulate
from tests.detector import reference
from tests.detector.simulated import save_image
from tests.detector.test_cpu_kernels import build_untrained

SEA = simulate.picture((200, 300), 4, looks=4, length_px=(25, 45), contrast_db=(18, 22), seed=1)


@pytest.fixture(scope="module")
def detector():
    return oeyolo.load(device="cpu")


def assert_boxes_detected(result, boxes, min_iou=0.5):
    assert len(result.boxes) == len(boxes)
    for box in boxes:
        assert max(reference.compute_iou(box, actual) for actual in result.boxes) > min_iou


def test_the_shipped_weights_are_small_and_find_ships(detector):
    assert checkpoint.SHIPPED.stat().st_size <= 8e6
    (result,) = detector.predict([SEA.image])
    assert_boxes_detected(result, SEA.boxes)
    assert (result.boxes.dtype, result.scores.dtype, result.labels.dtype) == ("float32", "float32", "int64")
    assert result.scores.tolist() == sorted(result.scores, reverse=True)
    assert result.scores.min() >= detector.spec.threshold


def test_the_shipped_weights_reach_their_regression_snapshot_on_ssdd(detector, real_data):
    """A regression snapshot: the bounds lie just under the measured figures, and are not requirements."""
    figures = oeyolo.evaluate(detector, real_data / "ssdd")
    assert figures["ap50"] > 0.95
    assert figures["ap50_95"] > 0.62
    assert (
        oeyolo.evaluate(detector, [real_data / "ssdd", real_data / "rotated" / "ssdd"])["rotated"]["ap50"]
        > 0.93
    )


def test_files_arrays_and_colour_images_give_equal_boxes(detector, tmp_path):
    colour = np.dstack([SEA.image] * 3)
    save_image(tmp_path / "grey.png", SEA.image)
    save_image(tmp_path / "colour.TIF", colour)
    sources = [
        tmp_path / "grey.png",
        str(tmp_path / "colour.TIF"),
        colour,
        SEA.image[..., None],
        SEA.image.T.copy().T,
        np.dstack([colour, np.full_like(SEA.image, 255)]),
        Image.fromarray(colour),
        torch.from_numpy(colour).permute(2, 0, 1),
        torch.from_numpy(SEA.image),
    ]
    other = simulate.picture((199, 290), 2).image
    (expected,) = detector.predict(SEA.image)
    results = [*detector.predict([other, *sources])[1:], *detector.predict(np.stack([SEA.image] * 2))]
    results += detector.predict(torch.from_numpy(SEA.image).expand(2, 1, -1, -1))
    assert len(results) == len(sources) + 4
    for result in [*results, *detector.predict(sources[0])]:
        np.testing.assert_allclose(result.boxes, expected.boxes, atol=0.01)


def test_a_directory_gives_a_drawable_result_for_each_image(detector, tmp_path):
    save_image(tmp_path / "in" / "a.png", SEA.image)
    save_image(tmp_path / "in" / "b.png", np.full((40, 50), 20, np.uint8))
    ships, calm = detector.predict(tmp_path / "in")
    assert (ships.path.name, len(ships.boxes), calm.path.name, len(calm.boxes)) == ("a.png", 4, "b.png", 0)
    drawn = ships.plot(tmp_path / "drawn.png")
    np.testing.assert_array_equal(drawn, Image.open(tmp_path / "drawn.png"))
    changed = (drawn != SEA.image[..., None]).any(2)
    assert changed.mean() < 0.1
    assert all(changed[y0 - 3 : y1 + 3, x0 - 3 : x1 + 3].any() for x0, y0, x1, y1 in SEA.boxes.astype(int))


def test_a_data_array_is_read_by_the_names_of_its_dimensions(detector):
    xarray = pytest.importorskip("xarray")
    power = simulate.sea((200, 300), SEA.ships, looks=4).image
    power[:, :4] = 9999
    series = xarray.DataArray(np.stack([power] * 2), dims=("time", "y", "x"), attrs={"_FillValue": 9999})
    results = detector.predict(series, scale="intensity")
    assert len(results) == 2
    assert_boxes_detected(results[1], SEA.boxes)


@pytest.mark.parametrize(("dtype", "count"), [("uint8", 2), ("uint16", 2), ("uint16", 4), ("float32", 4)])
def test_a_channel_of_data_is_neither_alpha_nor_a_batch(detector, dtype, count):
    """Only the last channel shows the ships."""
    calm = [simulate.picture((200, 300), 0, looks=4, seed=seed).image for seed in range(count - 1)]
    channels = np.dstack([*calm, SEA.image]).clip(1).astype(dtype)
    (result,) = detector.predict(channels, scale="amplitude")
    assert_boxes_detected(result, SEA.boxes)


def test_a_stream_yields_the_results_of_the_list_in_order(detector):
    images = [SEA.image, SEA.image[:90], SEA.image.astype(np.uint16) * 40 + 1, SEA.image.T]
    for actual, expected in zip(detector.predict(images, stream=True), detector.predict(images), strict=True):
        np.testing.assert_array_equal(actual.boxes, expected.boxes)
    assert list(detector.predict([], stream=True)) == []


def test_a_stream_keeps_a_bounded_number_of_an_endless_input_in_memory(detector):
    references = []

    def generate_images():
        while True:
            image = np.zeros((32, 32), np.uint8)
            references.append(weakref.ref(image))
            yield image

    results = detector.predict(generate_images(), stream=True)
    assert not references
    for index, _ in enumerate(itertools.islice(results, 400)):
        assert len(references) - index <= 64
        assert sum(reference() is not None for reference in references) <= 100


def test_a_stream_validates_its_settings_before_it_is_iterated(detector):
    with pytest.raises(ValueError, match="conf must be"):
        detector.predict(SEA.image, 2, stream=True)


def test_a_result_unpacks_and_survives_pickling(detector):
    (result,) = detector.predict(SEA.image)
    boxes, scores, labels = restored = pickle.loads(pickle.dumps(result))
    np.testing.assert_equal((boxes, scores, labels), (result.boxes, result.scores, result.labels))
    np.testing.assert_array_equal(restored.corners, result.corners)
    np.testing.assert_array_equal(restored.plot(), result.plot())


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes",
    ],
)
def test_each_out_of_memory_message_of_torch_becomes_a_memory_error(message):
    with pytest.raises(MemoryError, match="advice"), convert_memory_errors("advice"):
        raise RuntimeError(message)


def test_iou_sets_the_suppression(detector):
    assert len(detector.predict(SEA.image, iou=1)[0].boxes) > 2 * len(SEA.boxes)


def test_a_mistyped_setting_suggests_the_nearest(detector):
    with pytest.raises(TypeError, match="no setting 'pixelsize'; did you mean 'pixel_size'"):
        detector.predict(SEA.image, pixelsize=10)


def test_weights_of_two_bands_take_them_together_in_any_layout(tmp_path):
    network, spec = build_untrained(bands=2, scalings=(Scaling("amplitude", 300), Scaling("amplitude", 900)))
    detector = oeyolo.Detector.of(network, spec, torch.device("cpu"))
    bands = np.stack([SEA.image[:60, :90], SEA.image[60:120, :90]]).astype(np.float32) + 1
    first, last, swapped = detector.predict([bands, bands.transpose(1, 2, 0), bands[::-1]])
    assert len(first.boxes) and np.allclose(first.boxes, last.boxes, atol=1e-3)
    assert not np.allclose(first.scores[:5], swapped.scores[:5])
    with pytest.raises(ValueError, match="image 0: these weights take 2 channels together, and it has 1"):
        detector.predict(bands[0])


@pytest.mark.parametrize(
    "switches",
    [
        {"rotated": True},
        {"bands": 2, "scalings": (Scaling("intensity", 16), Scaling("intensity", 9))},
        {"name": "oeyolo"},
    ],
)
def test_the_standalone_module_equals_predict(switches):
    network, spec = build_untrained(**switches)
    pixels = SEA.image[:70, :90]
    if spec.scalings:
        pixels = np.stack([pixels, pixels[::-1]]).astype(np.float32) + 1
    (expected,) = oeyolo.Detector.of(network, spec, torch.device("cpu")).predict(pixels, scale="intensity")
    decoded = InferenceNetwork(network, torch.device("cpu"), portable=True)
    actual = Standalone(decoded, spec, Selection.from_settings(spec, None, None))(
        torch.from_numpy(pixels.copy())
    )
    columns = [*expected, *([expected.corners] if "rotated" in switches else [])]
    assert len(expected.scores) > 5
    for output, column in zip(actual, columns, strict=True):
        np.testing.assert_allclose(output[:20], column[:20], atol=0.05)


def test_deep_images_are_stretched_for_8_bit_weights(detector):
    simulated = simulate.sea((200, 300), SEA.ships, looks=4)
    simulated.image[:, :3] = np.nan
    assert_boxes_detected(detector.predict(simulate.to_uint16(np.nan_to_num(simulated.image)))[0], SEA.boxes)
    assert_boxes_detected(detector.predict(simulated.image * 1e-3, scale="intensity")[0], SEA.boxes)
    assert_boxes_detected(detector.predict(10 * np.log10(simulated.image) - 25, scale="db")[0], SEA.boxes)
    with pytest.raises(ValueError, match=r"image 0: .*scale"):
        detector.predict(simulated.image)


def test_boxes_are_in_source_pixels_after_resizing(detector):
    large = SEA.image.repeat(3, 0).repeat(3, 1)
    assert_boxes_detected(detector.predict(large, imgsz=288)[0], SEA.boxes * 3)


@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (700, 3), (33, 31)])
@pytest.mark.parametrize("imgsz", [None, 64])
def test_a_blank_image_of_any_size_gives_empty_arrays(detector, shape, imgsz):
    (result,) = detector.predict([np.zeros(shape, np.uint8)], imgsz=imgsz)
    assert (result.boxes.shape, result.scores.shape, result.labels.shape) == ((0, 4), (0,), (0,))


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((0, 5), np.uint8), {}, "image 0: must be numbers of shape"),
        (np.zeros(9, np.uint8), {}, "image 0: must be numbers of shape"),
        (np.zeros((99, 99, 6), np.uint8), {}, "image 0: .*may be channels"),
        (SEA.image, {"channel_axis": 0}, "channel_axis cannot be 0"),
        (SEA.image, {"iou": 2}, "iou must be"),
        (SEA.image, {"imgsz": 64, "pixel_size": 10}, "is for plain images"),
        (SEA.image, {"conf": 25}, "conf must be"),
        (SEA.image, {"imgsz": 100}, "imgsz must be"),
        (SEA.image, {"resolution": 10}, "resolution must be"),
    ],
)
def test_invalid_input_raises_value_error(detector, image, options, message):
    with pytest.raises(ValueError, match=message):
        detector.predict([image], **options)


def test_ships_on_patch_seams_are_detected_once(detector):
    shape = (260, 2600)
    edges = (736, 832, 928, 1664)  # where patches and their cores end
    ships = [
        simulate.Ship(row, x + shift, 44, 9, 70)
        for x in edges
        for row, shift in ((50, 0), (130, 14), (210, -19))
    ]
    simulated = simulate.picture(shape, ships, looks=4)
    assert len(ships) >= 12
    assert_boxes_detected(detector.predict(simulated.image)[0], simulated.boxes)


def test_small_images_are_batched_apart_from_a_large_one(detector, monkeypatch):
    canvases, prepare = [], inputs.preprocess_canvas
    monkeypatch.setattr(
        inputs,
        "preprocess_canvas",
        lambda x, *arguments, **keywords: (
            canvases.append(x.pixels.shape) or prepare(x, *arguments, **keywords)
        ),
    )
    detector.predict([np.zeros((side, side), np.uint8) for side in (50, 900, 60)], imgsz=96, resolution=128)
    assert canvases == [(2, 60, 60), (1, 900, 900)]


def test_a_weights_file_carries_all_that_prediction_needs(tmp_path):
    network = oeyolo.build("oeyolo", 2, aff=False)
    network.head.anchors *= 0.5
    spec = Spec(network.architecture, ("a", "b"), 128, False, 300, threshold=0.4)
    spec = dataclasses.replace(spec, mcfar=spec.mcfar | {"pfa": 0.01})
    checkpoint.save_weights(tmp_path / "w.safetensors", network, spec)
    loaded, loaded_spec = checkpoint.load_weights(tmp_path / "w.safetensors")
    assert loaded_spec == spec
    torch.testing.assert_close(loaded.state_dict(), network.state_dict())


def test_an_invalid_weights_file_raises_an_error_that_names_it(tmp_path):
    tensors, metadata = checkpoint.read_tensors(checkpoint.SHIPPED)
    checkpoint.write_tensors(tmp_path / "newer.safetensors", tensors, metadata | {"oeyolo_format": "99"})
    checkpoint.write_tensors(tmp_path / "foreign.safetensors", tensors, {})
    checkpoint.write_tensors(tmp_path / "partial.safetensors", dict(list(tensors.items())[1:]), metadata)
    corrupted = tensors | {"head.anchors": tensors["head.anchors"] * torch.nan}
    checkpoint.write_tensors(tmp_path / "spoilt.safetensors", corrupted, metadata)
    checkpoint.write_tensors(tmp_path / "state.safetensors", {}, metadata | {"history": "[]"})
    (tmp_path / "cut.safetensors").write_bytes(checkpoint.SHIPPED.read_bytes()[:99_999])
    torch.save(tensors, tmp_path / "pickled.pt")
    (tmp_path / "empty.onnx").write_bytes(b"")
    for name, message in {
        "newer.safetensors": "has format 99",
        "foreign.safetensors": "was not written by oeyolo",
        "partial.safetensors": "does not hold the weights of oeyolo-n",
        "spoilt.safetensors": "is damaged",
        "state.safetensors": "is a run's state",
        "cut.safetensors": "is not a safetensors file, or is cut short",
        "pickled.pt": "is not a safetensors file",
        "absent.safetensors": "no such weights file",
        "empty.onnx": "is not an ONNX model",
    }.items():
        with pytest.raises((ValueError, OSError), match=f"{name}: {message}"):
            oeyolo.load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("classes", 10**9),
        ("imgsz", 10**6),
        ("names", []),
        ("guard", 10**9),
        ("picture_side", 0),
        ("threshold", 7),
        ("scaling", {"scale": "db", "white": 0}),
    ],
)
def test_out_of_range_metadata_raises_an_error_that_names_the_field(tmp_path, name, value):
    metadata = checkpoint.build_metadata(Spec(Architecture.from_name("oeyolo-n"), ("ship",), 256, True, 256))
    spec = json.loads(metadata["spec"])
    next(part for part in (spec, spec["architecture"], spec["mcfar"]) if name in part)[name] = value
    checkpoint.write_tensors(tmp_path / "w.safetensors", {}, metadata | {"spec": json.dumps(spec)})
    with pytest.raises(ValueError, match=rf"w\.safetensors: has damaged settings \({name}"):
        oeyolo.load(tmp_path / "w.safetensors")


def test_an_exported_anchor_model_gives_the_same_cells_at_any_size(run_training, tmp_path):
    weights = run_training(model="oeyolo", epochs=1) / "best.safetensors"
    export_onnx(weights, tmp_path / "model.onnx")
    original, exported = oeyolo.load(weights, "cpu"), oeyolo.load(tmp_path / "model.onnx")
    assert exported.spec == original.spec
    for count, side in ((1, 64), (3, 160)):
        images = original.preprocess_images([SEA.image] * count, [(side, side + 32)] * count)
        torch.testing.assert_close(exported.run(images), original.run(images), atol=0.02, rtol=0.01)


def test_an_onnx_file_of_format_1_opens(tmp_path):
    """It has the released layout and metadata, and a network that always gives one box."""
    onnx = pytest.importorskip("onnx")
    spec = (
        '{"architecture": {"name": "oeyolo-n", "classes": 1, "mcfar": true, "attention": false, '
        '"aff": false}, '
        '"names": ["ship"], "imgsz": 256, "native": true, "picture_side": 500, "scaling": null, "mcfar": '
        '{"pfa": 0.04, "guard": 20, "train": 10, "open_radius": 1, "close_radius": 1}, "threshold": 0.35, '
        '"nms_iou": 0.5, "vote": true, "split_seed": 0}'
    )
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        released (float[batch, 2, rows, columns] images) => (float[1, 1, 4] boxes, float[1, 1, 1] scores) {
            boxes = Constant <value = float[1, 1, 4] {1, 2, 30, 12}> ()
            scores = Constant <value = float[1, 1, 1] {0.75}> ()
        }""")
    onnx.helper.set_model_props(model, {"oeyolo_format": "1", "spec": spec})
    onnx.save(model, tmp_path / "old.onnx")
    (result,) = oeyolo.load(tmp_path / "old.onnx").predict(SEA.image)
    assert (result.boxes.tolist(), result.scores.tolist(), result.corners) == ([[1, 2, 30, 12]], [0.75], None)
