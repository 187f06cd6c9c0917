"""Patches that redirect torch's "cuda" to "cpu", with graphs that replay recorded operations."""

import contextlib
import functools
import re

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sarcfar._core import dispatch
from sarcfar._core.cuda import libraries
from tests.fake_gpu import fake_cuda, transfers

_READS_VALUES = {"numpy", "tolist", "item", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_DATA_DEPENDENT_SIZE = {"nonzero", "argwhere", "unique", "masked_select", "bincount"}


def _redirect_device(value):
    is_cuda = isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value))
    return "cpu" if is_cuda else value


def _record_transfers(function_name, arguments):
    if function_name in _READS_VALUES:
        transfers.record_synchronization(arguments[0].nbytes)
    elif function_name in _DATA_DEPENDENT_SIZE or (function_name == "where" and len(arguments) == 1):
        transfers.record_synchronization(8)
    elif function_name == "__getitem__":
        if any(getattr(part, "dtype", None) is torch.bool for part in tree_leaves(arguments[1])):
            transfers.record_synchronization(8)
    elif function_name in ("tensor", "as_tensor", "asarray") and isinstance(arguments[0], np.ndarray):
        transfers.record_upload(arguments[0].nbytes)


def _from_numpy(array, convert=torch.from_numpy):
    transfers.record_upload(array.nbytes)
    return convert(array)


class _CudaToCpuMode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        _record_transfers(getattr(function, "__name__", ""), arguments)
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return arguments[0].clone()
        if function is torch.device and _redirect_device(arguments[0] if arguments else None) == "cpu":
            return function("cpu")
        keywords = {name: _redirect_device(value) for name, value in (keywords or {}).items()}
        keywords.pop("pin_memory", None)
        return function(*map(_redirect_device, arguments), **keywords)


def _replay_operation(operation, arguments, keywords, results):
    with torch.no_grad():
        for old, new in zip(
            tree_leaves(results), tree_leaves(operation(*arguments, **keywords)), strict=True
        ):
            if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                old.copy_(new)


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            fake_cuda.raise_if_capturing("reading a tensor's value")
        # An operator is replayed whole, so the kernels that it launches are not recorded separately.
        steps = fake_cuda.get_captured_steps()
        fake_cuda.set_captured_steps([])
        results = operation(*arguments, **(keywords or {}))
        fake_cuda.set_captured_steps(steps)
        steps.append(functools.partial(_replay_operation, operation, arguments, keywords or {}, results))
        return results


class _Graph(fake_cuda.Graph):
    replay = fake_cuda.Graph.launch

    def __init__(self):
        super().__init__([])


@contextlib.contextmanager
def _capture_graph(graph, pool=None, stream=None, capture_error_mode="global"):
    fake_cuda.set_captured_steps(graph.steps)
    try:
        with _Recorder():
            yield
    finally:
        fake_cuda.set_captured_steps(None)


def _return_zero(*arguments, **keywords):
    return 0


class _Stream:
    cuda_stream = 0
    wait_stream = synchronize = _return_zero

    def __init__(self, device=None):
        pass


@contextlib.contextmanager
def redirect_cuda_to_cpu(patch):
    """Keep tensors that are moved to "cuda" on the CPU, where the CPU kernels process them."""
    fakes = {
        "Stream": _Stream,
        "current_stream": _Stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": _Graph,
        "graph": _capture_graph,
    }
    no_op_names = (
        "synchronize",
        "set_sync_debug_mode",
        "_sleep",
        "reset_peak_memory_stats",
        "memory_allocated",
    )
    for name, fake in (fakes | dict.fromkeys(no_op_names, _return_zero)).items():
        patch.setattr(torch.cuda, name, fake)
    patch.setattr(torch, "from_numpy", _from_numpy)
    # A torch function mode routes calls through sarcfar's operators. A GPU does not, so ignore this mode.
    patch.setattr(
        torch.overrides, "has_torch_function_unary", lambda _: torch._C._len_torch_function_stack() > 1
    )
    with _CudaToCpuMode():
        yield


def force_cuda_backend(patch):
    """Dispatch every tensor to the real torch backend, and thus to the CUDA kernels."""
    select_default = dispatch.select_backend

    def select_torch_backend(image):
        if isinstance(image, torch.Tensor):
            return libraries.TorchBackend(image.device)
        return select_default(image)

    patch.setattr(dispatch, "select_backend", select_torch_backend)
