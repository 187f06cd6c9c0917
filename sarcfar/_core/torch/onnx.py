"""Decompose a call into portable torch operations for ONNX export, which has no sarcfar operators."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sarcfar._base import codes
from sarcfar._base.arrays import Array, get_numpy_dtype, to_valid_mask
from sarcfar._base.devices import to_host
from sarcfar._core.footprints import build_disc_steps, build_footprint_steps
from sarcfar._core.operations import Cfar
from sarcfar._core.settings import CfarSettings
from sarcfar._core.torch import portable
from sarcfar._core.window import validate_radius

_ERODES = {"erode": (True,), "dilate": (False,), "opening": (True, False), "closing": (False, True)}

# The size assumed for a dynamic axis: large enough that the default window does not shrink.
_DYNAMIC_SIZE = 2**16


def decompose_call(
    function: Callable[..., Array], image: Tensor, array: Array, keywords: dict[str, Any]
) -> Tensor:
    """Compute the public `function` with the given `keywords`. `array` is its `valid` or `footprint`."""
    name, parameters = function.__name__, inspect.signature(function).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    if name in _ERODES and image.ndim >= 2:
        if unsupported := [key for key in keywords if key != "radius" and keywords[key] != defaults.get(key)]:
            raise ValueError(
                f"{name} with {unsupported[0]}={keywords[unsupported[0]]!r} cannot be exported to ONNX"
            )
        if array is None:
            steps = build_disc_steps(
                validate_radius("radius", (defaults | keywords)["radius"]), _ERODES[name]
            )
        else:
            steps = build_footprint_steps(to_host(array), _ERODES[name])
        return portable.apply_steps(steps, image != 0)
    if name not in ("cfar", "threshold", "mcfar") or image.ndim < 2:
        raise ValueError(f"{name} of a {image.ndim}-D tensor cannot be exported to ONNX")

    settings = CfarSettings(
        name, **{key: defaults[key] for key in CfarSettings._fields if key in defaults} | keywords
    )
    shape = tuple(size if isinstance(size, int) else _DYNAMIC_SIZE for size in image.shape)
    job, axes = settings.plan(get_numpy_dtype(image), shape)
    spans_last_two = tuple(axes.spanned) == (image.ndim - 2, image.ndim - 1)
    if not (isinstance(job, Cfar) and job.rule.statistic == codes.MEAN and spans_last_two):
        raise ValueError(
            f"to export {name} to ONNX, pass a number for looks, and leave method, clutter, axes, wrap and "
            "channel_axis at their defaults"
        )
    valid = None if array is None else torch.as_tensor(to_valid_mask(array), device=image.device)
    return portable.compute_cfar(job, image, valid)
