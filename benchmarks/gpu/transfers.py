"""Bytes that cross between host and device, and synchronizations, counted under the fake GPU.

Usage: python -m benchmarks.gpu.transfers

It needs g++ and no GPU. Calls are counted after a warm-up, which uploads constant tables. For torch the
counts are an upper bound: every byte that passes between a tensor and NumPy or Python.
"""

import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import oeyolo
import sarcfar
from benchmarks import report
from oeyolo._predict import loading
from oeyolo.training import process_group, train
from sarcfar import simulate
from tests import fake_gpu
from tests.detector.simulated import simulate_images, write_obb
from tests.fake_gpu import fake_cupy, fake_torch
from tests.fake_gpu.transfers import count_transfers

BATCH_SIZE, SIDE = 4, 256


def count_call(call):
    """Return the bytes to the host, the bytes to the device and the synchronizations of a warm `call`."""
    call()
    with count_transfers() as counts:
        call()
    return np.array(dataclasses.astuple(counts))


def count_detect():
    image = np.tile(simulate.to_uint16(simulate.clutter((1024, 1024), looks=4.4, correlated=True)), (6, 6))
    image[1000:1300, 2000:2300] = simulate.to_uint16(simulate.sea((300, 300), 12, looks=4.4).image)
    call = functools.partial(sarcfar.detect, fake_cupy.asarray(image), pixel_size=10)
    return "`detect`, 6144² uint16 with 12 ships", image.nbytes, *count_call(call)


def count_peaks(max_count):
    maps = np.random.default_rng(0).standard_exponential((4, 256, 128), "float32")
    maps[:, ::50, ::50] += 100
    settings = {"scale": "power", "guard": 2, "train": 4, "wrap": True, "looks": 1, "max_count": max_count}
    call = functools.partial(sarcfar.peaks, fake_cupy.asarray(maps), **settings)
    return f"`peaks`, 4 maps of 256 × 128, `max_count={max_count}`", maps.nbytes, *count_call(call)


def count_prediction():
    images = np.stack([simulate.picture((SIDE, SIDE), 3, looks=4, seed=k).image for k in range(BATCH_SIZE)])
    call = functools.partial(oeyolo.load(device="cuda").predict, torch.from_numpy(images[:, None]).cuda())
    return f"`predict`, {BATCH_SIZE} × {SIDE}² in a CUDA tensor", images.nbytes, *count_call(call)


def count_training_step(directory):
    """The difference between runs of n + 1 and n steps, in which setup and validation cancel."""
    data = write_obb(
        directory / "data", {"train": simulate_images(BATCH_SIZE, (SIDE, SIDE)), "val": simulate_images(1)}
    )
    settings = {"model": "oeyolo-n", "imgsz": SIDE, "batch": BATCH_SIZE, "epochs": 1, "device_cache_gb": 1}
    totals = []
    for index, step_count in enumerate((2, 2, 3)):  # The first run is the warm-up.
        with count_transfers() as counts:
            train(data, directory / str(index), device="cuda", epoch_size=step_count * BATCH_SIZE, **settings)
        totals.append(np.array(dataclasses.astuple(counts)))
    return f"a training step, {BATCH_SIZE} × {SIDE}²", BATCH_SIZE * SIDE**2, *(totals[2] - totals[1])


def main():
    cuda = torch.device("cuda")  # created before the fake GPU starts, so that its type stays "cuda"
    with (
        fake_gpu.install_fake_gpu(),
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory() as directory,
    ):
        patch.setattr(loading, "choose_device", lambda _: cuda)
        patch.setattr(process_group, "choose_device", lambda _: torch.device("cpu"))
        fake_torch.force_cuda_backend(patch)
        rows = [count_detect(), count_peaks(None), count_peaks(1024), count_prediction()]
        rows.append(count_training_step(Path(directory)))
    header = ["input bytes", "bytes to the host", "bytes to the device", "synchronizations"]
    print(report.format_markdown_table(header, [[name, *(f"{n:,}" for n in row)] for name, *row in rows]))


if __name__ == "__main__":
    main()
