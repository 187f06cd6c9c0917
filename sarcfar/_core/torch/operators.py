"""The functions as torch operators, ``torch.ops.sarcfar.<name>(image, array, settings)``.

`array` is `valid` or `footprint`, or None. `settings` is the other keywords as JSON, so that a saved graph
holds them as one constant, and a new keyword needs no new operator.
"""

import functools
import inspect
import json
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from torch import Tensor

from sarcfar._base.arrays import get_numpy_dtype
from sarcfar._base.pixels import get_real_dtype
from sarcfar._core.clutter import ClutterModel
from sarcfar._core.operations import Sums
from sarcfar._core.torch import portable
from sarcfar._core.torch.onnx import decompose_call
from sarcfar._core.torch.registry import FUNCTIONS

Settings = dict[str, Any]

_PARAMETERS = {name: tuple(inspect.signature(function).parameters) for name, function in FUNCTIONS.items()}


def call_operator(name: str, args: tuple[Any, ...], keywords: Settings) -> Any:
    """Call the operator `name`, or decompose it into portable operations during ONNX export."""
    parameters = _PARAMETERS[name]
    settings = dict(zip(parameters, args, strict=False)) | keywords
    image = settings.pop(parameters[0])
    if not _is_tensor(image):  # another library's array, in compiled code
        return torch.compiler.disable(FUNCTIONS[name])(*args, **keywords)

    out, array = settings.pop("out", None), settings.pop(_get_array_keyword(name), None)
    if not torch.compiler.is_dynamo_compiling() and torch.onnx.is_in_onnx_export():
        result = decompose_call(FUNCTIONS[name], image.detach(), array, settings)
    else:
        if array is not None and not _is_tensor(array):
            array = torch.as_tensor(array)
        text = _encode_settings({key: _specialize_setting(value) for key, value in settings.items()})
        result = getattr(torch.ops.sarcfar, name)(image.detach(), array, text)
    return result if out is None else out.copy_(result)


def _is_tensor(value: object) -> bool:
    return isinstance(value, (Tensor, torch.fx.Proxy))


def _get_array_keyword(name: str) -> str:
    return "footprint" if "footprint" in _PARAMETERS[name] else "valid"


def _specialize_setting(setting: Any) -> object:
    """Specialize a symbolic `setting` to its value. The guard recompiles for a different value."""
    if isinstance(setting, (tuple, list)):
        return tuple(_specialize_setting(part) for part in setting)
    if type(setting) in (int, float) and torch.compiler.is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_scalar(setting)
    return setting


@torch.compiler.assume_constant_result
def _encode_settings(settings: Settings) -> str:
    return json.dumps(settings, default=lambda value: np.asarray(value).tolist())


@functools.lru_cache(maxsize=64)
def _decode_settings(text: str) -> Settings:
    settings = {key: _specialize_setting(value) for key, value in json.loads(text).items()}
    if isinstance(looks := settings.get("looks"), tuple):
        settings["looks"] = ClutterModel(*looks)
    return settings


def _run_function(name: str, image: Tensor, array: Tensor | None, text: str) -> Tensor:
    arrays = {} if array is None else {_get_array_keyword(name): array}
    return FUNCTIONS[name](image, **arrays, **_decode_settings(text)).contiguous()


def _get_result_dtype(name: str, image: Tensor) -> torch.dtype:
    result = get_real_dtype(get_numpy_dtype(image)) if name == "threshold" else np.dtype(bool)
    if name in ("integral_image", "window_sum"):
        result = Sums.from_dtype(None, get_numpy_dtype(image)).result_type
    return portable.get_torch_dtype(result, image.device)


def _make_fake_result(name: str, image: Tensor, array: Tensor | None, text: str) -> Tensor:
    """The fake implementation: return an empty tensor with the result's shape and dtype."""
    shape, channel_axis = list(image.shape), _decode_settings(text).get("channel_axis")
    if channel_axis is not None:
        del shape[channel_axis]
    return image.new_empty(shape, dtype=_get_result_dtype(name, image))


def _run_vmapped(
    name: str, info: Any, axes: tuple[int | None, ...], image: Tensor, array: Tensor | None, text: str
) -> tuple[Tensor, int]:
    """The batching rule for `torch.vmap`: the mapped axis becomes a leading batch axis."""
    operator, count = getattr(torch.ops.sarcfar, name), info.batch_size
    image = image.expand(count, *image.shape) if axes[0] is None else image.movedim(axes[0], 0)
    settings = _to_batched_settings(_decode_settings(text), image.ndim - 1)
    if array is not None and axes[1] is not None:
        array = array.movedim(axes[1], 0)
        if _get_array_keyword(name) == "footprint" or settings.get("channel_axis") is not None:
            return torch.stack([operator(*pair, text) for pair in zip(image, array, strict=True)]), 0
        array = array.reshape(count, *[1] * (image.ndim - array.ndim), *array.shape[1:])
    return operator(image, array, _encode_settings(settings)), 0


def _to_batched_settings(settings: Settings, ndim: int) -> Settings:
    """Convert the axes in `settings` to negative indices, which a leading batch axis leaves unchanged."""
    stacked, channel = dict(settings), settings.get("channel_axis")
    if channel is not None:
        channel = stacked["channel_axis"] = normalize_axis_index(channel, ndim) - ndim
    if settings.get("axes") is not None:
        stacked["axes"] = [axis - ndim for axis in normalize_axis_tuple(settings["axes"], ndim)]
    elif len(others := [axis for axis in range(-ndim, 0) if axis != channel]) == 1:
        stacked["axes"] = others
    return stacked


for _name in FUNCTIONS:
    _operator = f"sarcfar::{_name}"
    torch.library.define(_operator, "(Tensor image, Tensor? array, str settings) -> Tensor")
    torch.library.impl(_operator, "default", functools.partial(_run_function, _name))
    torch.library.register_fake(_operator, functools.partial(_make_fake_result, _name))
    torch.library.register_vmap(_operator, functools.partial(_run_vmapped, _name))
