"""`Detector.predict` with the shipped weights on a GPU, beside the eager float32 network alone.

Every call of `predict` ends with its boxes on the host, so it needs no further synchronization.
"""

import copy
import functools

import numpy as np
import pytest

import oeyolo
from oeyolo._predict.selection import Selection
from oeyolo._preprocessing.network_input import preprocess_uniform_batch
from sarcfar import simulate

pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(max_time=0.25, min_rounds=5)]
torch = pytest.importorskip("torch")

SIDE = 256
DISTINCT_IMAGE_COUNT = 32
TOOLS = ["predict, CUDA tensor", "predict, NumPy", "predict, float32", "network alone, float32"]


@pytest.fixture(scope="module")
def images():
    """Open sea with one to four ships an image."""
    settings = {"looks": 4, "length_px": (18, 45), "contrast_db": (18, 22)}
    return np.stack(
        [
            simulate.picture((SIDE, SIDE), 1 + seed % 4, seed=seed, **settings).image
            for seed in range(DISTINCT_IMAGE_COUNT)
        ]
    )[:, None]


@pytest.fixture(scope="module")
def cpu_results(images):
    return oeyolo.load(device="cpu").predict(images)


@functools.cache
def load_detector(half):
    return oeyolo.load(device="cuda", half=half)


def assert_boxes_agree(results, cpu_results):
    for index, result in enumerate(results):
        expected = cpu_results[index % len(cpu_results)].boxes
        np.testing.assert_allclose(np.sort(result.boxes, 0), np.sort(expected, 0), atol=0.5)


@pytest.mark.parametrize("batch_size", [1024, 64, 1])
@pytest.mark.parametrize("tool", TOOLS)
def test_prediction_rate(race, images, cpu_results, tool, batch_size):
    batch = images[np.arange(batch_size) % len(images)]
    detector = load_detector(half=False if "float32" in tool else None)
    if tool.startswith("predict"):
        function = functools.partial(
            detector.predict, batch if "NumPy" in tool else torch.from_numpy(batch).cuda()
        )
        for _ in range(4):  # the later calls replay a graph
            results = function()
        assert len(results) == batch_size
        assert_boxes_agree(results, cpu_results)
    else:
        network_input = detector.preprocess_images(list(batch), [(SIDE, SIDE)] * batch_size)

        @torch.inference_mode()
        def function():
            detector.run(network_input)
            torch.cuda.synchronize()

    race("gpu-predict", f"{batch_size} x {SIDE} x {SIDE}", tool, function, batch.size)


STAGES = ["preprocessing", "network", "network, unfused", "network, cuDNN search", "first layer", "selection"]


@pytest.mark.parametrize("stage", STAGES)
def test_stage_rate(race, images, stage):
    """The stages of `predict` in half precision, and the alternatives for its network."""
    detector = load_detector(half=True)
    cuda, spec = detector._cuda, detector.spec
    # torch caches cuDNN's choice by shape, so the search needs a batch size that nothing else uses.
    batch_size = 248 if "search" in stage else 256
    levels = torch.from_numpy(images[np.arange(batch_size) % len(images)]).cuda()
    preprocess = functools.partial(preprocess_uniform_batch, levels, (SIDE, SIDE), 1.0, spec, torch.float16)
    network_input, sizes = preprocess()
    body = copy.deepcopy(detector.run.network.body).half() if "unfused" in stage else cuda._body
    run_stage = functools.partial(cuda._run_network, body, network_input)
    if stage == "preprocessing":
        run_stage = preprocess
    elif stage == "first layer":
        run_stage = functools.partial(body.stage2[0], network_input)
    elif stage == "selection":
        grid, selection = detector.run.get_grid(SIDE, SIDE), Selection.from_settings(spec, None, None)
        run_stage = functools.partial(cuda._select_boxes, run_stage(), grid, sizes, selection, 1)

    def function():
        run_stage()
        torch.cuda.synchronize()

    with torch.backends.cudnn.flags(enabled=True, benchmark="search" in stage, allow_tf32=True):
        race("gpu-predict-stages", f"{SIDE} x {SIDE}", stage, function, levels.numel())
