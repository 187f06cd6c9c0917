"""What a CUDA graph needs of a training step, checked with no GPU.

The step is captured on torch's meta device. Its fake tensors have shapes and no values, so reading one back,
or making a shape from values, fails there as it would in a real capture.
"""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sarcfar
from oeyolo.data import open_dataset
from oeyolo.data.store import SampleStore
from oeyolo.training import initialization
from oeyolo.training.batches import BatchLoader
from oeyolo.training.graphs import GraphExecutor
from oeyolo.training.settings import complete_settings
from oeyolo.training.step import TrainingStep
from tests.detector.simulated import NATIVE_AUGMENTATION, simulate_images, write_obb

FAKE = torch.device("meta")


class Capture(TorchDispatchMode):
    """Records a graph's operations. A host tensor in one would be a constant or an upload in the capture."""

    def __init__(self, graph, *_, capture_error_mode):
        super().__init__()
        assert capture_error_mode == "thread_local"
        self.graph = graph

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.device == FAKE for tensor in tensors), operator
        self.graph.operations.append(operator.overloadpacket.__name__)
        return result


def check_fused_adam(weights, gradients, means, squares, _, steps, *, lr, **__):
    """It has no kernel for fake tensors, so check what its CUDA kernel demands."""
    for tensors in zip(weights, gradients, means, squares, strict=True):
        assert len({(x.device, x.dtype, x.shape, x.stride()) for x in tensors}) == 1
    assert all((x.device, x.dtype) == (FAKE, torch.float32) for x in (*steps, lr))


@pytest.fixture
def graphs(monkeypatch):
    """Replaces CUDA's streams and graphs, and gives weak references to the created graphs."""
    references = []

    class Graph:
        def __init__(self):
            self.operations, self.replays = [], 0
            references.append(weakref.ref(self))

        def replay(self):
            self.replays += 1

    fakes = {"CUDAGraph": Graph, "graph": Capture, "stream": contextlib.nullcontext}
    fakes |= dict.fromkeys(("Stream", "current_stream", "graph_pool_handle"), mock.Mock())
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch, "_fused_adamw_", check_fused_adam)
    monkeypatch.setattr(
        sarcfar, "mcfar", lambda pixels, valid, **_: valid & (pixels > 99)
    )  # tested separately
    return references


def run_steps(data, steps, **overrides):
    settings = complete_settings(
        {"data": ("",), "imgsz": 64, "degrade": 0.5, "mixup": 0.5, "device_cache_gb": 1, **overrides}
    )
    dataset = open_dataset(data)
    network, spec = initialization.initialize_network(dataset, settings)
    loader = BatchLoader(SampleStore(dataset.split("train"), (), 1e9), settings, FAKE, pad_slots=True)
    training_step = TrainingStep(network, spec, settings, FAKE, loader.steps_per_epoch, graphs=GraphExecutor)
    for step in range(steps):
        training_step.run_batch(loader[step], step)
    return training_step


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_obb(
        tmp_path_factory.mktemp("rotated"), {"train": simulate_images(6), "val": simulate_images(1)}
    )


@pytest.mark.parametrize(
    "overrides", [NATIVE_AUGMENTATION, {"model": "oeyolo"}, {"model": "yolov7-tiny", "assignment": "plain"}]
)
def test_a_step_is_two_graphs_that_read_nothing_back_and_upload_nothing(data, graphs, overrides):
    training_step = run_steps(data, 4, batch=2, **overrides)
    gradients, update = (graph() for graph in graphs)
    assert (gradients.replays, update.replays) == (3, 3)
    assert "convolution_backward" in gradients.operations
    assert "_foreach_zero_" in update.operations
    assert training_step.losses.device == FAKE


def test_a_graph_does_not_depend_on_the_batch_size_and_is_freed_with_its_step(data, graphs):
    training_steps = [run_steps(data, 2, batch=size, **NATIVE_AUGMENTATION) for size in (2, 6)]
    assert graphs[0]().operations == graphs[2]().operations
    gc.disable()
    try:
        del training_steps
        assert [graph() for graph in graphs] == [None] * 4
    finally:
        gc.enable()
