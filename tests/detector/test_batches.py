"""Training batches: augmentation, and that the labels follow it."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

import sarcfar
from oeyolo._predict.detector import Detector
from oeyolo._spec import Scaling, Spec
from oeyolo.data import open_dataset
from oeyolo.data.store import SampleStore
from oeyolo.training.annotation_bias import correct_annotation_bias
from oeyolo.training.augmentation.pipeline import render_batch
from oeyolo.training.batches import BatchLoader
from oeyolo.training.settings import complete_settings
from oeyolo.training.targets import IGNORE_LABEL, ObjectTable
from sarcfar import simulate
from tests.detector.simulated import (
    NATIVE_AUGMENTATION,
    NO_AUGMENTATION,
    save_image,
    simulate_images,
    write_obb,
    write_yolo,
)


def build_loader(root, scalings=(), cache=1e9, **overrides):
    settings = complete_settings({"data": (str(root),), **overrides})
    store = SampleStore(open_dataset(root).split("train"), scalings, cache)
    spec = Spec(settings.build_architecture(1), ("ship",), settings.imgsz, settings.native, 100, scalings)
    return BatchLoader(store, settings), spec, settings


@pytest.mark.parametrize("is_16_bit", [False, True])
@pytest.mark.parametrize("degrade", [0.0, 1.0])
@pytest.mark.parametrize(("model", "side"), [("oeyolo", 141), ("oeyolo-n", 96)])
def test_training_and_prediction_build_the_same_input(tmp_path, model, side, degrade, is_16_bit):
    (sea,) = simulate_images(1, (side, side))
    if is_16_bit:
        sea = sea._replace(image=sea.image.astype(np.uint16) * 150 + 1)
    root = write_yolo(tmp_path, {"train": [sea], "val": [sea]})
    scalings = (Scaling("amplitude", 30_000),) if is_16_bit else ()
    loader, spec, settings = build_loader(
        root, scalings, model=model, imgsz=96, batch=2, degrade=degrade, **NO_AUGMENTATION
    )
    batch, detector = loader[0], Detector(None, spec, torch.device("cpu"))
    for trained_on, ratio in zip(
        render_batch(batch, spec, settings), batch.canvas.ratios.tolist(), strict=True
    ):
        predicted_on = detector.preprocess_images([loader.store[0]], [(96, 96)], ratio)[0]
        torch.testing.assert_close(trained_on[:-1], predicted_on[:-1], atol=0.51 / 255, rtol=0)
        assert (trained_on[-1] != predicted_on[-1]).sum() <= 0.03 * predicted_on[-1].sum() > 0


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """Flat, dark seas of several sizes with bright axis-aligned rectangles, whose boxes are exact."""
    images = []
    for seed, shape in enumerate([(128, 96), (100, 128), (128, 128), (90, 110), (260, 300)]):
        rng, step = np.random.default_rng(seed), max(1, max(shape) // 128)
        image, ships = np.full(shape, 20, np.uint8), []
        for y, x in np.array([(12, 10), (50, 60)]) * step + rng.integers(10, size=(2, 2)):
            height, width = rng.permutation([10, 20]) * step
            image[y : y + height, x : x + width] = 200
            ships.append(simulate.Ship(y + height / 2 - 0.5, x + width / 2 - 0.5, height, width))
        images.append(simulate.Sea(image, ships))
    return write_yolo(tmp_path_factory.mktemp("blocks"), {"train": images, "val": images[:1]})


def rasterize_boxes(boxes, margin):
    centres = np.arange(128) + 0.5
    inside = np.zeros((128, 128), bool)
    for x0, y0, x1, y1 in boxes.tolist():
        inside |= np.outer(
            (centres > y0 - margin) & (centres < y1 + margin),
            (centres > x0 - margin) & (centres < x1 + margin),
        )
    return inside


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [{"mosaic": 0}, {"mosaic": 1, "nine": 0}, {"mosaic": 1, "nine": 1}, {"mixup": 0.5}, {"turns": False}],
)
def test_boxes_grey_and_mask_stay_aligned(blocks, native, overrides):
    loader, spec, settings = build_loader(
        blocks, imgsz=128, batch=8, native=native, min_visible=0, **overrides
    )
    box_pixel_count = 0
    for step in range(4):
        batch = loader[step]
        for index, (grey, mask) in enumerate(render_batch(batch, spec, settings).numpy()):
            boxes = batch.targets.boxes[index, batch.targets.labels[index] >= 0]
            core = rasterize_boxes(boxes, -1.6)
            box_pixel_count += core.sum()
            assert (grey[core] > 0.05).all()
            if core.any() and not native:  # MCFAR on a native sample may lose a block beside another
                assert (mask[core] > 0).mean() > 0.97
            # All that may show without a box is a sliver of under 3 px; a seam or padding would be a line.
            for stray in (mask > 0, grey > 0.3):
                assert not ndimage.binary_erosion(stray & ~rasterize_boxes(boxes, 1.6), np.ones((4, 4))).any()
            assert "mixup" in overrides or set(np.unique(mask)) <= {0, 1}
    assert box_pixel_count > 3000


def test_seams_and_padding_of_resized_images_are_never_in_the_mask(tmp_path):
    flat = [simulate.Sea(np.full((40 + 17 * n, 130 - 13 * n), 5 + 50 * n, np.uint8), []) for n in range(6)]
    root = write_yolo(tmp_path, {"train": flat, "val": flat[:1]})
    loader, spec, settings = build_loader(root, model="oeyolo", imgsz=64, batch=6, mixup=0.3, degrade=0.5)
    samples = torch.cat([render_batch(loader[step], spec, settings) for step in range(8)])
    assert samples[:, 0].flatten(1).std(1).max() > 0.2
    assert not samples[:, -1].any()


def test_gain_does_not_change_the_mask_of_resized_images(blocks):
    plain, changed = (
        render_batch(loader[0], spec, settings)
        for loader, spec, settings in (
            build_loader(blocks, imgsz=64, native=False, gain=x, gamma=x) for x in (0, 0.5)
        )
    )
    assert torch.equal(plain[:, 1], changed[:, 1])
    assert not torch.allclose(plain[:, 0], changed[:, 0], atol=0.05)


def test_a_streamed_set_gives_the_same_batches(blocks):
    (cached, spec, settings), (streamed, _, _) = (
        build_loader(blocks, cache=size, imgsz=64) for size in (1e9, 0)
    )
    assert torch.equal(render_batch(cached[3], spec, settings), render_batch(streamed[3], spec, settings))
    assert not streamed.store._cache


def test_an_epoch_samples_every_image_and_ranks_partition_each_batch(blocks):
    whole, _, settings = build_loader(blocks, model="oeyolo", imgsz=64, batch=2)
    halves = [BatchLoader(whole.store, settings, rank=rank, world_size=2) for rank in (0, 1)]
    batch_sizes = [whole[step].canvas.sizes for step in range(whole.steps_per_epoch)]
    assert {tuple(size) for size in torch.cat(batch_sizes).tolist()} == {
        sample.shape for sample in whole.store.samples
    }
    assert all(
        torch.equal(sizes, torch.cat([half[step].canvas.sizes for half in halves]))
        for step, sizes in enumerate(batch_sizes)
    )


def test_a_stretch_is_logarithmic_and_the_mask_is_that_of_the_stretched_image(tmp_path):
    (sea,) = simulate_images(1)
    root = write_yolo(tmp_path, {"train": [sea], "val": [sea]})
    loader, spec, settings = build_loader(root, imgsz=64, batch=4, stretch=1.0, **NO_AUGMENTATION)
    batch = loader[0]
    strengths = batch.photometric.stretches.numpy()
    for (grey, mask), k in zip(render_batch(batch, spec, settings).numpy(), strengths, strict=True):
        expected = np.log1p(k * (sea.image / 255)) / np.log1p(k)
        np.testing.assert_allclose(grey, expected, atol=1e-3)
        assert (mask != sarcfar.mcfar(expected, scale="amplitude", nodata=None)).mean() < 0.002
    assert strengths.min() >= 4


@pytest.mark.parametrize("name", ["speckle", "gaps", "stretch"])
def test_a_photometric_augmentation_changes_the_requested_fraction_of_samples(tmp_path, name):
    flat = [simulate.Sea(np.full((64, 64), 100, np.uint8), [])]
    root = write_yolo(tmp_path, {"train": flat, "val": flat})
    loader, spec, settings = build_loader(root, imgsz=64, batch=8, **{name: 0.3}, **NO_AUGMENTATION)
    grey = torch.cat([render_batch(loader[step], spec, settings)[:, 0] for step in range(25)])
    changed = ((grey - 100 / 255).abs() > 0.01).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(0.3, abs=0.07)
    assert (grey == 0).any() == (name == "gaps")


def test_declared_no_data_stays_no_data(tmp_path):
    (sea,) = simulate_images(1, ships=0)
    alpha = np.full((64, 64), 255, np.uint8)
    alpha[:, 12:] = 0
    masked = sea._replace(image=np.dstack([sea.image, alpha]))
    root = write_yolo(tmp_path, {"train": [sea], "val": [sea]})
    save_image(root / "images" / "train" / "train0.png", masked.image)
    loader, spec, settings = build_loader(root, imgsz=64, batch=1, **NO_AUGMENTATION)
    grey, mask = render_batch(loader[0], spec, settings)[0]
    assert grey[:, 13:].max() == 0
    assert mask.sum() < 10  # beside black that counted as sea, the strip would be a target


def test_shares_balance_sets_of_any_size(tmp_path):
    small = write_yolo(tmp_path / "small", {"train": simulate_images(1, (64, 64)), "val": simulate_images(1)})
    large = write_yolo(tmp_path / "large", {"train": simulate_images(9, (70, 70)), "val": simulate_images(1)})
    store = SampleStore(open_dataset([small, large]).split("train"), (), 1e9)
    overrides = {"data": ("",), "imgsz": 64, "batch": 10, "epoch_size": 40}
    loader = BatchLoader(store, complete_settings(overrides | {"shares": (3, 1)}))
    sides = torch.cat([loader[step].canvas.sizes[:, 0] for step in range(loader.steps_per_epoch)])
    assert ((sides == 64).sum(), len(sides)) == (30, 40)
    with pytest.raises(ValueError, match="shares has 3 numbers, for 2 data sets"):
        BatchLoader(store, complete_settings(overrides | {"shares": (1, 1, 1)}))


def test_tighten_corrects_loose_and_shifted_boxes(tmp_path):
    rng, exact = np.random.default_rng(0), simulate_images(40, (96, 96), 1, length_px=(30, 40))
    loose = [
        SimpleNamespace(image=sea.image, boxes=sea.boxes + np.array([-4, -3, 1, 2]) + rng.normal(0, 1.5, 4))
        for sea in exact
    ]
    roots = [
        write_yolo(tmp_path / x, {"train": images, "val": images[:1]})
        for x, images in (("a", exact), ("b", loose))
    ]
    store = SampleStore(open_dataset(roots).split("train"), (), 1e9)
    result = correct_annotation_bias(store, ObjectTable.from_samples(store.samples))
    first, second = result.boxes.reshape(2, 40, 4)
    np.testing.assert_allclose(first, [sample.boxes[0] for sample in store.samples[:40]], atol=0.3)
    np.testing.assert_allclose(np.median(second - first, 0), 0, atol=1)  # of 1 to 4 px, through noise
    assert result.weights[0] == 1 > 0.5 > result.weights[-1]


def test_a_large_ship_is_mostly_shown_whole(tmp_path):
    images = simulate_images(3, (300, 300), 1, length_px=(90, 100))
    root = write_obb(tmp_path, {"train": images, "val": images[:1]})
    loader, _, _ = build_loader(root, imgsz=128, batch=16, mosaic=1.0)
    oriented_boxes, labels = zip(
        *((x.hulls, x.labels) for x in (loader[step].targets for step in range(6))), strict=True
    )
    assert sum((x[..., 1] > 0).sum() for x in oriented_boxes) > 0.7 * sum((x >= 0).sum() for x in labels)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("pixel_format", ["uint8", "two bands", "float"])
def test_resident_images_give_the_same_batches_as_host_images(tmp_path, native, pixel_format):
    shapes = [(70, 150), (130, 64), (200, 210), (64, 64)]
    images = [simulate_images(1, shape, 1, seed, (24, 30))[0] for seed, shape in enumerate(shapes)]
    root = write_obb(tmp_path, {"train": images, "val": images[:1]})
    store = SampleStore(open_dataset(root).split("train"), (), 1e9)
    for index in range(len(shapes)):
        if pixel_format == "two bands":
            store._cache[index] = np.stack([store[index], 255 - store[index]])
        elif pixel_format == "float" and index == 2:  # as for one image with a no-data mask
            store._cache[index] = store[index].astype(np.float32)
    overrides = {
        "data": ("",),
        "imgsz": 64,
        "batch": 8,
        "native": native,
        **(NATIVE_AUGMENTATION if native else {}),
    }
    on_host, resident = (
        BatchLoader(store, complete_settings(overrides | {"device_cache_gb": x})) for x in (1e-5, 1)
    )
    assert on_host.pool is None
    assert resident.pool is not None
    for step in range(3):
        torch.testing.assert_close(resident[step].to_tensors(), on_host[step].to_tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("has_quay", [False, True])
def test_moor_pastes_a_labelled_copy_only_onto_dark_water(tmp_path, has_quay):
    sea = simulate.picture((64, 64), [simulate.Ship(31.5, 31.5, 40, 8, 0, 30)], looks=20, sea_level=10)
    if has_quay:
        sea.image[:, :26] = sea.image[:, 38:] = 255
    root = write_obb(tmp_path, {"train": [sea], "val": [sea]})
    loader, spec, settings = build_loader(root, imgsz=64, batch=16, moor=1.0, **NO_AUGMENTATION)
    batch = loader[0]
    object_counts = (batch.targets.labels >= 0).sum(1)
    assert object_counts.max() == (1 if has_quay else 2)
    for grey, count in zip(render_batch(batch, spec, settings)[:, 0].numpy(), object_counts, strict=True):
        pasted_area = (grey - sea.image / 255 > 0.3).sum()
        assert pasted_area == pytest.approx(40 * 8 * (int(count) - 1), rel=0.15)


def test_crowds_become_ignore_regions_that_follow_the_augmentation(blocks):
    loader, spec, settings = build_loader(blocks, imgsz=128, batch=8)
    crowds = [dataclasses.replace(x, crowd=np.ones(len(x.boxes), bool)) for x in loader.store.samples]
    batch = BatchLoader(SampleStore(crowds, (), 1e9), settings)[0]
    assert set(batch.targets.labels.unique().tolist()) == {IGNORE_LABEL, -1}
    for grey, boxes, labels in zip(
        render_batch(batch, spec, settings)[:, 0], *batch.targets[:2], strict=True
    ):
        regions = boxes[labels == IGNORE_LABEL]
        assert (grey.numpy()[rasterize_boxes(regions, -1.6)] > 0.3).all()
        assert (grey.numpy()[~rasterize_boxes(regions, 1.6)] < 0.3).all()


def test_rotated_only_gives_the_boxes_of_its_data_sets_weight_zero(tmp_path):
    roots = [
        write_obb(tmp_path / str(x), {"train": simulate_images(2, (x, x)), "val": simulate_images(1)})
        for x in (64, 60)
    ]
    store = SampleStore(open_dataset(roots).split("train"), (), 1e9)
    overrides = {"data": ("",), "imgsz": 64, "batch": 4, **NO_AUGMENTATION}
    batch = BatchLoader(store, complete_settings(overrides | {"rotated_only": (False, True)}))[0]
    assert torch.equal(batch.targets.weights[:, 0], (batch.canvas.sizes[:, 0] == 64).float())
    with pytest.raises(ValueError, match="rotated_only has 1 numbers, for 2 data sets"):
        BatchLoader(store, complete_settings(overrides | {"rotated_only": (True,)}))
