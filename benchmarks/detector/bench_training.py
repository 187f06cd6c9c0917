"""Training speed at 256 px, on simulated images of SSDD's size.

    pytest benchmarks/detector/bench_training.py [-m gpu]

Each benchmark's extra_info holds its rate in images per second. A step runs from decoded images, resident
on a GPU, to updated weights, with the shipped augmentation for oeyolo-n. The fake GPU uses minimal sizes.
"""

import itertools
import os
import statistics
import time

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

pytest.importorskip("safetensors")

import sarcfar
from oeyolo.data import open_dataset
from oeyolo.data.store import SampleStore
from oeyolo.training import initialization
from oeyolo.training.augmentation.pipeline import render_batch
from oeyolo.training.batches import BatchLoader
from oeyolo.training.settings import complete_settings
from oeyolo.training.step import TrainingStep
from sarcfar import pictures, simulate
from sarcfar._base import devices
from tests.detector.simulated import SHIPPED_AUGMENTATION, compute_ship_corners

MODELS = ["oeyolo", "oeyolo-n"]
CUDA = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not devices.count_gpus(), reason="needs CUDA")]
)
IS_FAKE_GPU = bool(devices.count_gpus()) and not torch.cuda.is_available()
BATCH = {"cpu": 16, "cuda": 2 if IS_FAKE_GPU else 128}
STEPS = {"cpu": 1, "cuda": 1 if IS_FAKE_GPU else 20}
ROUNDS = 1 if IS_FAKE_GPU else 5
SIDE = 64 if IS_FAKE_GPU else 256


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ships")
    for index in range(BATCH["cuda"] + 1):
        sea = simulate.picture((350, 500), 3, length_px=(15, 90), seed=index)
        path = directory / ("train" if index else "val") / f"{index}.png"
        pictures.write_picture(path, sea.image)
        corners = np.array([compute_ship_corners(ship) for ship in sea.ships]) / [500, 350]
        np.savetxt(path.with_suffix(".txt"), np.column_stack([[0] * 3, corners.reshape(3, 8)]), "%g")
    return directory


def build_trainer(data, model, device, *, loader_device, **overrides):
    settings = complete_settings(
        {
            "data": (str(data),),
            "model": model,
            "batch": BATCH[device],
            "imgsz": SIDE,
            "epochs": 1000,
            **overrides,
        }
    )
    dataset = open_dataset(data)
    network, spec = initialization.initialize_network(dataset, settings)
    loader = BatchLoader(SampleStore(dataset.splits["train"], (), 1e9), settings, torch.device(loader_device))
    return TrainingStep(network, spec, settings, torch.device(device), loader.steps_per_epoch), loader


def repeat_step(step, device):
    """Return a function that does one round of steps and waits for the device."""

    def run_round():
        for _ in range(STEPS[device]):
            step()
        if device == "cuda":
            torch.cuda.synchronize()

    return run_round


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_step(benchmark, step, device, warmup_rounds=1):
    """Time `step`, and return the seconds that one takes."""
    benchmark.pedantic(repeat_step(step, device), rounds=ROUNDS, warmup_rounds=warmup_rounds)
    step_seconds = benchmark.stats["median"] / STEPS[device]
    benchmark.extra_info["images_per_s"] = round(BATCH[device] / step_seconds, 1)
    return step_seconds


def measure_mcfar_seconds(training_step, batch, device):
    """Time the MCFAR call of a step in isolation; on CUDA as part of a graph, which is how it runs."""
    grey = 255 * render_batch(batch, training_step.spec, training_step.settings)[:, 0].contiguous()
    pixels = grey if training_step.spec.native else grey.round().byte()
    valid = torch.ones_like(pixels, dtype=torch.bool)

    def run_mcfar():
        return sarcfar.mcfar(pixels, valid=valid, scale="amplitude", **training_step.spec.mcfar)

    assert run_mcfar().any()
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        # Loader threads may be pinning memory, which a global capture takes for an error.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run_mcfar()
    run = repeat_step(graph.replay if device == "cuda" else run_mcfar, device)
    return sorted(measure_seconds(run) for _ in range(9))[4] / STEPS[device]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_whole_step(benchmark, data, device, model):
    augmentation = SHIPPED_AUGMENTATION if model == "oeyolo-n" else {}
    training_step, loader = build_trainer(data, model, device, loader_device=device, **augmentation)
    stream = enumerate(loader.stream_batches(range(1000)))

    def run_step():
        index, batch = next(stream)
        training_step.run_batch(batch, index)

    step_seconds = measure_step(benchmark, run_step, device, warmup_rounds=2)
    assert training_step.is_finite()

    benchmark.extra_info["mcfar_share"] = round(
        measure_mcfar_seconds(training_step, loader[0], device) / step_seconds, 4
    )
    if device == "cpu":
        benchmark.extra_info |= compare_with_bare_network(run_step, training_step, loader[0])
    else:
        benchmark.extra_info["busiest_kernels_ms"] = profile_kernels(run_step)


@pytest.mark.parametrize("batch_size", [128, 256])
def test_host_sampling(benchmark, data, batch_size):
    """The host's part of a step when the images are resident on the device. It needs no GPU."""
    overrides = {"batch": batch_size, "device_cache_gb": 1, **SHIPPED_AUGMENTATION}
    _, loader = build_trainer(
        data, "oeyolo-n", "cpu", loader_device="cpu", epoch_size=100 * batch_size, **overrides
    )
    steps = itertools.count()
    benchmark.pedantic(lambda: loader.draw_step(next(steps)), rounds=100, warmup_rounds=2)
    benchmark.extra_info["images_per_s"] = round(batch_size / benchmark.stats["median"])
    uploaded = sum(leaf.nbytes for leaf in tree_leaves(loader.draw_step(0)) if torch.is_tensor(leaf))
    benchmark.extra_info["uploaded_bytes_per_image"] = round(uploaded / batch_size)


def profile_kernels(step):
    """Profile one step, and return the device time of the 25 kernels that take longest."""
    with torch.profiler.to_raster_profile() as profile:
        step()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    return {event.key[:120]: round(event.self_device_time_total / 1000, 3) for event in events[:25]}


def compare_with_bare_network(step, training_step, batch):
    """Time forward and backward alone, on ready input, alternating with `step` for an equal load."""
    images = render_batch(batch, training_step.spec, training_step.settings)

    def run_bare_network():
        sum(x.square().mean() for x in training_step.network(images)).backward()
        training_step.network.zero_grad()

    pairs = [(measure_seconds(run_bare_network), measure_seconds(step)) for _ in range(3 * ROUNDS + 1)][1:]
    alone, whole = (round(BATCH["cpu"] / statistics.median(x), 1) for x in zip(*pairs, strict=True))
    return {"images_per_s": whole, "bare_images_per_s": alone}


class HostRenderedBatches(torch.utils.data.Dataset):
    def __init__(self, loader, spec):
        self.loader, self.spec = loader, spec

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        batch = self.loader[index]
        return render_batch(batch, self.spec, self.loader.settings), batch.targets


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("device", [CUDA])
def test_eager_float32_with_loader_workers(benchmark, data, device, model):
    """The baseline: the same MCFAR and augmentation in CPU workers, and the same loss and optimiser."""
    training_step, loader = build_trainer(data, model, device, loader_device="cpu", amp=False, graphs=False)
    dataset = HostRenderedBatches(loader, training_step.spec)
    dataset[0]  # compiles the kernels before the workers fork
    workers = benchmark.extra_info["workers"] = 1 if IS_FAKE_GPU else min(8, os.cpu_count())
    stream = enumerate(
        torch.utils.data.DataLoader(
            dataset,
            None,
            num_workers=workers,
            multiprocessing_context="fork",  # not the default from Python 3.14
            pin_memory=not IS_FAKE_GPU,
            worker_init_fn=lambda _: sarcfar.set_threads(1),
        )
    )

    def run_step():
        index, (images, targets) = next(stream)
        training_step.compute_gradients(images.to(device, non_blocking=True), targets.to(device))
        training_step.update_weights(index)

    measure_step(benchmark, run_step, device)
    assert training_step.is_finite()
