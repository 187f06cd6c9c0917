"""oeyolo-n's Numba kernels against torch, which runs the same network independently."""

import numpy as np
import pytest
import torch

from oeyolo._cpu import cells
from oeyolo._predict.network import LoadedNetwork
from oeyolo._preprocessing.cpu_kernel import write_input
from oeyolo._preprocessing.network_input import pad_shape
from oeyolo._spec import Architecture, Spec
from oeyolo.model import build_seeded_network
from oeyolo.model.inference import InferenceNetwork
from sarcfar import simulate
from sarcfar._base.scratch import get_scratch_buffer

CPU = torch.device("cpu")


def build_untrained(name="oeyolo-n", classes=2, scalings=(), **switches):
    """A network whose scores and boxes vary from cell to cell, and its `Spec`."""
    network = build_seeded_network(Architecture.from_name(name, classes, **switches), 0).train()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        network(
            torch.rand(2, network.architecture.channels, 64, 64, generator=torch.Generator().manual_seed(0))
        )
        for layer in network.head.layers:
            layer.weight *= 2 if name == "oeyolo-n" else 1
    names = tuple(map(str, range(classes)))
    return network.eval(), Spec(
        network.architecture, names, 64, name == "oeyolo-n", 90, scalings, threshold=0.01
    )


def simulate_bands(shape, bands):
    return np.array([simulate.picture(shape, 0, seed=band).image for band in range(bands)]).squeeze()


@pytest.mark.parametrize(
    "switches", [{"rotated": True}, {"name": "oeyolo-s"}, {"classes": 30, "bands": 3, "mcfar": False}]
)
def test_every_cell_equals_torch_at_any_thread_count(switches):
    network, spec = build_untrained(**switches)
    decoded = InferenceNetwork(network, CPU)
    finder = cells.CellFinder(decoded, spec)
    for shape in [(160, 290), (20, 30), (96, 33)]:  # with odd numbers of coarse cells, and partial groups
        image = simulate_bands(shape, spec.architecture.bands)
        get_scratch_buffer("oeyolo maps", (1 << 21,), np.float32).fill(np.nan)
        serial, parallel = (finder.find_cells(image, shape, 0, threads) for threads in (1, 3))
        np.testing.assert_array_equal(parallel.raw, serial.raw)
        with torch.no_grad():
            maps = network(LoadedNetwork(None, spec, CPU).preprocess_images([image], [shape]))
        np.testing.assert_allclose(serial.raw, network.head.flatten_maps(maps)[0], atol=2e-3, rtol=1e-4)
        np.testing.assert_array_equal(serial.grid, network.head.build_grid(*pad_shape(shape)))

        best = finder.decode_cells([serial])[0][1].max(1)
        min_score = float(np.median(best))
        chosen = finder.decode_cells([finder.find_cells(image, shape, min_score, 1)])[0][1].max(1)
        assert (
            np.count_nonzero(best >= min_score) == np.count_nonzero(chosen >= min_score) > 0.9 * len(chosen)
        )


@pytest.mark.parametrize("size", [(70, 90), (25, 32), (100, 128), (140, 45)])
@pytest.mark.parametrize("deep", [False, True])
def test_the_preprocessing_kernel_equals_the_definition(size, deep):
    spec = Spec(Architecture.from_name("oeyolo-n", bands=2), ("ship",), 96, True, 96)
    image = np.array([simulate.picture((70, 90), 2, seed=seed).image for seed in (0, 1)])
    if deep:
        image = np.where(np.arange(90) < 7, 0, image + 0.3).astype(np.float32)
    expected = LoadedNetwork(None, spec, CPU).preprocess_images([image], [size])[0].permute(1, 2, 0).numpy()
    input_map = np.zeros((expected.shape[0] + 2, expected.shape[1] + 2, 4), np.float32)
    write_input(image, size, spec, input_map)
    differs = ~np.isclose(input_map[1:-1, 1:-1], expected, atol=1e-5)
    assert differs.mean() <= (
        0 if size == (70, 90) else 0.002
    )  # a level of exactly a half may round either way
    assert expected[..., 2:].any()
