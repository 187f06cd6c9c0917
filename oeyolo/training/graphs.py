"""Running a function of tensors as a CUDA graph, which costs one launch in place of a thousand."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

Action = Callable[..., None]
Signature = tuple[tuple[torch.Size, torch.dtype], ...]


class GraphExecutor:
    """Calls one action on static copies of its arguments: eagerly for new shapes, and then as a graph.

    The eager call is the warm-up that capture needs, and its results are kept. The action must write its
    results to existing tensors, which also lets all graphs share one memory pool. The action is not stored:
    a bound method would form a reference cycle between its instance and these graphs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._arguments: dict[Signature, list[Tensor]] = {}
        self._graphs: dict[Signature, torch.cuda.CUDAGraph] = {}

    def run_action(self, action: Action, *tensors: Tensor) -> None:
        signature = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        is_new = signature not in self._arguments
        if is_new:
            self._arguments[signature] = [torch.empty_like(tensor, device=self.device) for tensor in tensors]
        arguments = self._arguments[signature]
        for argument, tensor in zip(arguments, tensors, strict=True):
            argument.copy_(tensor, non_blocking=True)
        if is_new:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                action(*arguments)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if signature not in self._graphs:
            gc.collect()  # an old graph that was freed during the capture would invalidate it
            graph = torch.cuda.CUDAGraph()
            # Prefetch threads must be able to pin memory during the capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                action(*arguments)
            self._graphs[signature] = graph
        self._graphs[signature].replay()


class EagerExecutor:
    """Calls an action eagerly, on a CPU or with graphs disabled."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def run_action(self, action: Action, *tensors: Tensor) -> None:
        action(*tensors)
