"""The networks: their sizes, their blocks, and their folded form."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import oeyolo
from oeyolo import _checkpoint as checkpoint
from oeyolo.model.blocks import CoordinateAttention, PyramidPool
from oeyolo.model.heads import ImplicitConv
from oeyolo.model.inference import InferenceNetwork
from oeyolo.model.widening import widen_network


@pytest.mark.parametrize(
    ("name", "switches", "parameters", "gflops"),
    [
        ("yolov7-tiny", {}, 6_014_988, 13.02),
        ("oeyolo", {"attention": False, "aff": False}, 6_015_276, 13.08),
        ("oeyolo", {"aff": False}, 6_018_628, 13.08),
        ("oeyolo", {"attention": False}, 5_860_129, 14.17),
        ("oeyolo", {}, 5_863_481, 14.17),
        ("yolov7-tiny", {"classes": 80}, 6_228_762, None),
        ("yolov3", {}, 61_518_349, None),
        ("yolov3", {"classes": 80}, 61_949_149, None),
        # Regression snapshots: no publication gives these two counts.
        ("oeyolo-n", {}, 1_204_847, None),
        ("oeyolo-s", {}, 4_808_911, None),
    ],
)
def test_parameter_count_and_flops_equal_the_expected_values(name, switches, parameters, gflops):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = oeyolo.build(name, **switches)
        network(torch.empty(1, network.architecture.channels, 640, 640))
    assert sum(p.numel() for p in network.parameters()) == parameters
    if gflops:
        assert counter.get_total_flops() / 1e9 == pytest.approx(gflops, abs=0.006)


@pytest.mark.parametrize(
    ("name", "classes", "inputs", "outputs", "strides"),
    [
        ("yolov7-tiny", 1, 3, 18, (8, 16, 32)),
        ("oeyolo", 3, 4, 24, (8, 16, 32)),
        ("yolov3", 1, 3, 15, (8, 16, 32)),
        ("oeyolo-n", 2, 2, 6, (4, 8, 16)),
        ("oeyolo-s", 2, 2, 6, (4, 8, 16)),
    ],
)
def test_output_shapes_follow_the_strides(name, classes, inputs, outputs, strides):
    with torch.device("meta"):
        maps = oeyolo.build(name, classes)(torch.empty(2, inputs, 64, 96))
    assert [x.shape for x in maps] == [(2, outputs, 64 // stride, 96 // stride) for stride in strides]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "yolov8"}, "must be one of"),
        ({"name": "oeyolo", "classes": 0}, "classes"),
        ({"name": "yolov3", "aff": True}, "switches"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        oeyolo.build(**arguments)


@pytest.mark.parametrize("name", ["yolov7-tiny", "oeyolo", "oeyolo-n"])
def test_folding_batch_norm_preserves_the_outputs(name):
    torch.manual_seed(0)
    network = oeyolo.build(name, 2)
    x = torch.rand(2, network.architecture.channels, 64, 96)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            torch.nn.init.uniform_(module.bias, 0.5, 1)
    with torch.no_grad():
        network(x)
        raw = network.head.flatten_maps(network.eval()(x))
        folded = InferenceNetwork(network, torch.device("cpu"))
        boxes, scores = folded(x)
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules()) == (name == "oeyolo")
    torch.testing.assert_close(
        boxes, network.head.decode_boxes(raw, network.head.build_grid(64, 96)), atol=0.05, rtol=1e-3
    )
    torch.testing.assert_close(scores, network.head.decode_scores(raw), atol=1e-4, rtol=1e-3)


def test_implicit_terms_surround_the_convolution():
    layer, x = ImplicitConv(8, 6), torch.randn(2, 8, 3, 3)
    expected = layer.gain[:, None, None] * F.conv2d(x + layer.shift[:, None, None], layer.weight, layer.bias)
    torch.testing.assert_close(layer(x), expected)


def test_initial_biases_encode_the_objectness_and_class_priors():
    for layer, objectness in zip(oeyolo.build("oeyolo").head.layers, (-6.685, -5.298, -3.912), strict=True):
        offsets = layer.bias.view(3, 6) - torch.tensor([0, 0, 0, 0, objectness, 4.094])
        assert offsets.abs().max() < 1 / math.sqrt(layer.in_channels) + 1e-3


def test_pyramid_pool_has_windows_of_5_9_and_13():
    block, x = PyramidPool(4, 2).eval(), torch.randn(1, 4, 20, 20)
    entered = block.enter(x)
    pools = [F.max_pool2d(entered, size, 1, size // 2) for size in (13, 9, 5, 1)]
    torch.testing.assert_close(
        block(x), block.merge(torch.cat([block.mix(torch.cat(pools, 1)), block.bypass(x)], 1))
    )


def test_attention_is_a_row_gate_times_a_column_gate():
    block, x = CoordinateAttention(16).eval(), torch.rand(1, 16, 5, 7) + 1

    def apply_gate(layer, profile):
        return layer(F.hardswish(block.norm(block.squeeze(profile)))).sigmoid()

    rows, columns = (
        apply_gate(block.row_gate, x.mean(3, keepdim=True)),
        apply_gate(block.column_gate, x.mean(2, keepdim=True)),
    )
    torch.testing.assert_close(block(x), x * rows * columns)


@pytest.mark.parametrize("is_training", [False, True])
def test_widening_preserves_the_outputs(is_training):
    narrow = checkpoint.load_weights("shipped")[0].train(is_training)
    wide, x = widen_network(narrow), torch.rand(2, 2, 64, 96)
    assert wide.architecture.name == "oeyolo-s"
    torch.testing.assert_close(wide(x), narrow(x), atol=1e-3, rtol=1e-3)


def test_widening_gives_duplicated_channels_different_gradients():
    torch.manual_seed(0)
    wide = widen_network(oeyolo.build("oeyolo-n"))
    sum(output.square().sum() for output in wide(torch.rand(2, 2, 64, 64))).backward()
    for name, parameter in wide.body.named_parameters():
        first, second = parameter.grad.chunk(2)
        assert (first - second).norm() > 0.1 * first.norm(), name


def test_widening_another_model_is_rejected():
    with (
        torch.device("meta"),
        pytest.raises(ValueError, match="only oeyolo-n can be widened, got 'oeyolo-s'"),
    ):
        widen_network(oeyolo.build("oeyolo-s"))
