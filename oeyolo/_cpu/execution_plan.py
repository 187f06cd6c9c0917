"""The layers of `oeyolo.model.nano` as a list of steps for `kernels`."""

import functools
from typing import NamedTuple

import numpy as np
from torch import nn

from oeyolo._cpu import kernels
from oeyolo._cpu.kernels import ADD, ADD_ENLARGED, LANES, REPLACE
from oeyolo.model import Network
from oeyolo.model.blocks import Residual, Upsample
from oeyolo.model.inference import FoldedConv
from sarcfar.support import Pair, run_parallel
from sarcfar.support.kernels import allocate_aligned_zeros, get_scratch_buffer

_MIN_PART_MULTIPLICATIONS = 1e6  # multiplications


class Map(NamedTuple):
    """A feature map's offset in a plan's memory, and its shape."""

    start: int
    rows: int
    columns: int
    channels: int

    def get_view(self, memory: np.ndarray) -> np.ndarray:
        """Return the map with its border, as (rows + 2, columns + 2, channels)."""
        return np.ndarray(
            (self.rows + 2, self.columns + 2, self.channels), np.float32, memory, 4 * self.start
        )


class CompiledNano:
    """Runs oeyolo-n, with BatchNorm folded, on one image at a time. Many threads may share it."""

    def __init__(self, network: Network) -> None:
        self._network, self._starts = network, {}
        arrays, length = [], 0
        for conv in network.modules():
            if isinstance(conv, nn.Conv2d):
                weights, bias = _pack_weights(conv)
                self._starts[conv] = length, length + weights.size
                arrays += [weights, bias]
                length += weights.size + bias.size
        self._parameters = np.concatenate(arrays, out=allocate_aligned_zeros((length,), np.float32))
        self._max_input_channels = max(conv.in_channels for conv in self._starts)
        self._plan = functools.lru_cache(256)(self._make_plan)

    def allocate_input(self, shape: Pair) -> tuple[np.ndarray, np.ndarray]:
        """Return this thread's memory for a run, and in it the bordered map of the input, all zeros."""
        plan = self._plan(shape, 1)
        memory = get_scratch_buffer("oeyolo maps", (plan.size,), np.float32)
        bordered = plan.input.get_view(memory)
        bordered.fill(0)
        return memory, bordered

    def run_network(self, memory: np.ndarray, shape: Pair, threads: int) -> list[np.ndarray]:
        """Return the head's (rows, columns, values) at each stride, which lie in `memory`."""
        plan = self._plan(shape, threads)
        counters = np.zeros((len(plan.steps), 1 + threads), np.int64)

        def run_worker(thread: int) -> None:
            workspace = get_scratch_buffer(
                "oeyolo workspace", (kernels.count_workspace(self._max_input_channels),), np.float32
            )
            kernels.run_steps(plan.table, memory, self._parameters, counters, workspace, thread)

        threads = min(threads, plan.max_part_count)
        run_parallel(run_worker, range(threads), threads)
        return [output.get_view(memory)[1:-1, 1:-1] for output in plan.outputs]

    def _make_plan(self, shape: Pair, threads: int) -> "_Plan":
        plan = _Plan(self._starts, shape, self._network.architecture.channels, threads)
        body = dict(self._network.body.named_children())
        features, skip_features = plan.input, []
        for level in (2, 3, 4, 5):
            features = plan.add_stage(body[f"stage{level}"], features, "down")
            skip_features.append(features)
        for level, head in zip((4, 3, 2), reversed(self._network.head.layers), strict=True):
            conv, enlarge = body[f"up{level}"].children()
            assert isinstance(enlarge, Upsample)
            joined = plan.add_convolution(conv, features, skip_features[level - 2], ADD_ENLARGED)
            features = plan.add_stage(body[f"out{level}"], joined, "up")
            plan.outputs.insert(0, plan.add_convolution(head, features, "head"))
        return plan


class _Plan:
    """The steps for an input of one shape, and the offsets of their maps in one block of memory."""

    def __init__(self, starts: dict[nn.Conv2d, Pair], shape: Pair, channels: int, threads: int) -> None:
        self._starts, self._threads = starts, threads
        self._maps: dict[tuple[str, int, int, int], Map] = {}
        self.size, self.max_part_count = 0, 1
        self.steps: list[tuple[int, ...]] = []
        self.outputs: list[Map] = []
        self.input = self._allocate_map("input", *shape, channels)

    @functools.cached_property
    def table(self) -> np.ndarray:
        return np.array(self.steps, kernels.STEP)

    def add_stage(self, stage: nn.Module, features: Map, role: str) -> Map:
        """Add layers and residual blocks. A block adds to its input in place, and a layer makes a new map."""
        for part in [stage] if isinstance(stage, FoldedConv) else stage.children():
            if isinstance(part, Residual):
                first, second = part.children()
                self.add_convolution(second, self.add_convolution(first, features, "hidden"), features, ADD)
            else:
                features = self.add_convolution(part, features, role)
        return features

    def add_convolution(self, layer: nn.Module, source: Map, target: Map | str, mode: int = REPLACE) -> Map:
        """Add a convolution, with ReLU if it is a `FoldedConv`, and return `target`: a map, or its role."""
        conv = layer.conv if isinstance(layer, FoldedConv) else layer
        assert isinstance(conv, nn.Conv2d)
        side, stride, outputs = conv.kernel_size[0], conv.stride[0], _round_to_vectors(conv.out_channels)
        rows, columns = source.rows // stride, source.columns // stride
        if isinstance(target, str):
            target = self._allocate_map(target, rows, columns, outputs)
        parts = max(
            min(
                self._threads,
                rows // 2,
                int(rows * columns * conv.weight.numel() / _MIN_PART_MULTIPLICATIONS),
            ),
            1,
        )
        self.max_part_count = max(self.max_part_count, parts)
        weights = *self._starts[conv], outputs, kernels.choose_group_width(outputs)
        attributes = side, stride, conv is not layer, _uses_winograd(conv)
        self.steps.append((*source, *weights, *attributes, target.start, mode, parts))
        return target

    def _allocate_map(self, role: str, rows: int, columns: int, channels: int) -> Map:
        """Maps of one role and size share their memory."""
        key = role, rows, columns, channels
        if key not in self._maps:
            self._maps[key] = Map(self.size, rows, columns, channels)
            self.size += _round_to_vectors(
                (rows + 2) * (columns + 2) * channels + kernels.count_overread(columns, channels)
            )
        return self._maps[key]


def _pack_weights(conv: nn.Conv2d) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat weights and bias of `conv`, in the layout that `kernels.STEP` describes."""
    assert conv.bias is not None
    outputs = _round_to_vectors(conv.out_channels)
    padding = (0, outputs - conv.out_channels)
    weights = np.pad(conv.weight.numpy(force=True), [padding, (0, 0), (0, 0), (0, 0)])
    if _uses_winograd(conv):
        weights = np.einsum("ai,oxij,bj->oxab", kernels.WINOGRAD, weights, kernels.WINOGRAD, optimize=True)
    groups = weights.reshape(-1, kernels.choose_group_width(outputs), *weights.shape[1:])
    return groups.transpose(0, 3, 4, 2, 1).astype(np.float32).ravel(), np.pad(
        conv.bias.numpy(force=True), padding
    )


def _uses_winograd(conv: nn.Conv2d) -> bool:
    return conv.kernel_size == (3, 3) and conv.stride == (1, 1)


def _round_to_vectors(count: int) -> int:
    return -(-count // LANES) * LANES
