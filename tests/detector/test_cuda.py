"""Training and prediction on a CUDA device."""

import numpy as np
import pytest
import torch

import oeyolo
from oeyolo._predict import loading
from oeyolo.data import open_dataset
from oeyolo.data.store import SampleStore
from oeyolo.model import build_seeded_network
from oeyolo.training import initialization, process_group, train
from oeyolo.training.augmentation.pipeline import render_batch
from oeyolo.training.batches import BatchLoader
from oeyolo.training.graphs import EagerExecutor, GraphExecutor
from oeyolo.training.settings import complete_settings
from oeyolo.training.step import TrainingStep
from tests.detector.simulated import (
    NATIVE_AUGMENTATION,
    NO_AUGMENTATION,
    SHIPPED_AUGMENTATION,
    simulate_images,
    write_obb,
)
from tests.fake_gpu.transfers import count_transfers

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def cuda_or_fake_gpu(real_gpu, monkeypatch):
    """Under the fake GPU, the device check must not ask torch whether it has CUDA."""
    if real_gpu and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    if not real_gpu:
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        for module in (process_group, loading):
            monkeypatch.setattr(module, "choose_device", lambda _: torch.device("cpu"))


@pytest.fixture(scope="module")
def ships(tmp_path_factory, real_gpu):
    train_count, val_count = (128, 16) if real_gpu else (2, 1)
    splits = {
        "train": simulate_images(train_count, (150, 160), 3, length_px=(14, 30)),
        "val": simulate_images(val_count, (150, 160), 3, 1000, (14, 30)),
    }
    return write_obb(tmp_path_factory.mktemp("ships"), splits)


def build_loader(data, device="cuda", **overrides):
    settings = complete_settings({"data": (str(data),), "imgsz": 128, "device_cache_gb": 1, **overrides})
    dataset = open_dataset(data)
    _, spec = initialization.initialize_network(dataset, settings)
    store = SampleStore(dataset.splits["train"], (), 1e9)
    return settings, spec, BatchLoader(store, settings, torch.device(device), pad_slots=True)


@pytest.mark.parametrize(
    "model", ["oeyolo-n", pytest.param("oeyolo", marks=pytest.mark.gpu(allow_fake=False))]
)
def test_training_converges_and_the_cpu_detects_the_same_ships(ships, tmp_path, model, real_gpu):
    """The fake GPU is too slow to generalize from 128 images, so it overfits two."""
    overrides = {"data": ships, "imgsz": 128, "epochs": 80}
    if not real_gpu:
        data = write_obb(tmp_path / "data", {"train": simulate_images(2), "val": simulate_images(2)})
        overrides = {
            "data": data,
            "imgsz": 64,
            "epochs": 80,
            "batch": 2,
            "device_cache_gb": 1,
            **NO_AUGMENTATION,
        }
    rows = []
    overrides |= {"model": model, "val_every": 80, "save_every": 80}
    best = train(out=tmp_path / "run", device="cuda", on_epoch=rows.append, **overrides)
    assert rows[-1]["ap50"] > 0.9
    image = overrides["data"] / "images" / "val" / "val0.png"
    on_gpu, on_cpu = (oeyolo.load(best, device).predict(image)[0].boxes for device in ("cuda", "cpu"))
    assert len(on_cpu) > 0
    np.testing.assert_allclose(np.sort(on_gpu, 0), np.sort(on_cpu, 0), atol=1.5)


@pytest.mark.parametrize("device_cache_gb", [0, 1])
@pytest.mark.parametrize("native", [False, True])
def test_the_device_renders_the_same_input_as_the_cpu(ships, native, device_cache_gb):
    overrides = {
        "model": "oeyolo",
        "native": native,
        "degrade": 0.5,
        "mixup": 0.5,
        **(NATIVE_AUGMENTATION if native else {}),
    }
    settings, spec, loader = build_loader(ships, device_cache_gb=device_cache_gb, **overrides)
    assert (loader.pool is not None) == bool(device_cache_gb)
    actual, expected = (
        next(loader.stream_batches(range(1))),
        build_loader(ships, "cpu", device_cache_gb=0, **overrides)[2][0],
    )
    torch.testing.assert_close(actual.to_tensors(), expected.to_tensors(), rtol=0, atol=0, check_device=False)
    on_gpu, on_cpu = (render_batch(batch, spec, settings).cpu() for batch in (actual, expected))
    # A grey level that rounds the other way may also flip a mask pixel.
    assert ((on_gpu - on_cpu).abs() > 0.01).float().mean() < 1e-4


@pytest.mark.parametrize(
    "overrides", [{"degrade": 0.5, **NATIVE_AUGMENTATION}, {"model": "oeyolo", "recipe": "paper"}]
)
def test_graphs_give_the_eager_loss_and_no_step_synchronizes(ships, overrides, real_gpu):
    # The fake GPU also runs what it captures, which is one update more, and does not replay Numba's kernels.
    losses, reduced = [], {"imgsz": 64, "batch": 2, "lr": 0, "warmup_steps": 0, "mcfar": False}
    for graphs in (EagerExecutor, GraphExecutor):
        settings, spec, loader = build_loader(ships, **overrides, **({} if real_gpu else reduced))
        network, device = build_seeded_network(spec.architecture, 0), torch.device("cuda")
        training_step = TrainingStep(network, spec, settings, device, loader.steps_per_epoch, graphs=graphs)
        for step in range(12 if real_gpu else 3):
            if not real_gpu:
                training_step.losses.zero_()
            torch.cuda.set_sync_debug_mode("error" if step > 1 and graphs is EagerExecutor else "default")
            try:
                training_step.run_batch(loader[step], step)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        losses.append(training_step.losses.cpu())
    torch.testing.assert_close(*losses, rtol=0.05, atol=0)


def test_a_resident_data_set_uploads_under_1_kb_an_image_and_reads_nothing_back(ships, real_gpu):
    batch_size, step_count = 16, 4
    settings, spec, loader = build_loader(
        ships, imgsz=256, batch=batch_size, mcfar=False, **SHIPPED_AUGMENTATION
    )
    render_batch(loader[0], spec, settings)  # uploads the noise table
    with count_transfers() as counts:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch in loader.stream_batches(range(step_count)):
                render_batch(batch, spec, settings)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    if not real_gpu:
        assert 0 < counts.bytes_to_device < 1000 * batch_size * step_count
        assert (counts.bytes_to_host, counts.synchronization_count) == (0, 0)
