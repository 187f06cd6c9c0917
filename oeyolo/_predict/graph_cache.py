"""Replaying repeated calls as CUDA graphs: one launch in place of several hundred."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

type TensorFunction = Callable[[Tensor], tuple[Tensor, ...]]

EAGER_CALL_COUNT = 2
"""Calls with one key before its capture, which costs as much as some fifty of them."""

_MAX_GRAPH_COUNT = 8  # each keeps its activations allocated
_MAX_COUNTED_KEYS = 1024


class _CapturedCall(NamedTuple):
    graph: torch.cuda.CUDAGraph
    argument: Tensor
    outputs: tuple[Tensor, ...]


class GraphCache:
    """Runs functions of one tensor, eagerly at first and then as graphs. Many threads may share it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._call_counts: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, _CapturedCall] = {}

    def run_function(self, function: TensorFunction, argument: Tensor, key: Hashable) -> tuple[Tensor, ...]:
        """Return ``function(argument)``. Functions of equal `key` must be equal, and must not synchronize."""
        # Replays on one stream are ordered, so they can share their input and output buffers.
        key = key, argument.shape, argument.dtype, torch.cuda.current_stream(self._device).cuda_stream
        with self._lock:
            if key not in self._captured and self._count_call(key) > EAGER_CALL_COUNT:
                self._captured[key] = self._capture_call(function, argument)
            if captured := self._captured.get(key):
                captured.argument.copy_(argument)
                captured.graph.replay()
                return tuple(output.clone() for output in captured.outputs)
        return function(argument)

    def _count_call(self, key: Hashable) -> int:
        if len(self._captured) >= _MAX_GRAPH_COUNT:
            return 0
        if len(self._call_counts) >= _MAX_COUNTED_KEYS:
            self._call_counts.clear()
        self._call_counts[key] += 1
        return self._call_counts[key]

    def _capture_call(self, function: TensorFunction, argument: Tensor) -> _CapturedCall:
        argument = argument.clone(memory_format=torch.contiguous_format)
        current_stream = torch.cuda.current_stream(self._device)
        capture_stream, graph = torch.cuda.Stream(self._device), torch.cuda.CUDAGraph()
        capture_stream.wait_stream(current_stream)
        with torch.cuda.stream(capture_stream):
            function(argument)  # cuDNN and cuBLAS allocate per thread and stream, which a capture forbids
            with torch.cuda.graph(graph, stream=capture_stream, capture_error_mode="thread_local"):
                outputs = function(argument)
        current_stream.wait_stream(capture_stream)
        return _CapturedCall(graph, argument, outputs)
