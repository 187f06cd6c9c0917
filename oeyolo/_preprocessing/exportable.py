"""The preprocessing of `levels` and `prepare` for one image of symbolic size, which ONNX can hold."""

import torch
from torch import Tensor
from torch.nn import functional as F

import sarcfar
from oeyolo._preprocessing.levels import MIN_LEVEL, WHITE
from oeyolo._preprocessing.network_input import filter_levels
from oeyolo._spec import STRIDE, Scaling, Spec
from sarcfar.support import register_torch_operator


def pixels_to_levels(pixels: Tensor, spec: Spec) -> Tensor:
    """Return the (bands, H, W) grey levels of (H, W) or (bands, H, W) `pixels`, at the network's scale."""
    levels = pixels[None] if pixels.ndim == 2 else pixels
    if spec.scalings:
        levels = torch.stack([_scale_band(levels[k], scaling) for k, scaling in enumerate(spec.scalings)])
    return levels if spec.native else filter_levels(levels, lambda x: _resize_long_side(x, spec.imgsz))


def levels_to_input(levels: Tensor, spec: Spec) -> Tensor:
    """Return the (1, channels, H, W) network input for (bands, H, W) grey `levels`."""
    architecture = spec.architecture
    right, below = ((side + STRIDE - 1) // STRIDE * STRIDE - side for side in levels.shape[:0:-1])
    planes = [F.pad(levels.float(), (0, right, 0, below), value=architecture.fill) / WHITE]
    planes *= architecture.grey_channels // architecture.bands
    if architecture.mcfar:
        masks = register_torch_operator(sarcfar.mcfar)(levels, scale="amplitude", **spec.mcfar)
        planes.append(F.pad(masks.float(), (0, right, 0, below)))
    return torch.cat(planes)[None]


def length_to_tensor(length: int | torch.SymInt) -> Tensor:
    """Return a float32 scalar that follows the symbolic `length` after export."""
    return torch.full((), length, dtype=torch.float32)  # type: ignore[arg-type]


def _scale_band(pixels: Tensor, scaling: Scaling) -> Tensor:
    has_data = pixels.isfinite()
    if scaling.scale == "db":
        amplitude = 10 ** (pixels / 20)
    elif scaling.scale == "intensity":
        amplitude, has_data = pixels.relu().sqrt(), has_data & (pixels != 0)
    else:
        amplitude, has_data = pixels, has_data & (pixels > 0)
    return torch.where(has_data, (amplitude * (WHITE / scaling.white)).clamp(MIN_LEVEL, WHITE), 0)


def _resize_long_side(levels: Tensor, side: int) -> Tensor:
    """Resize (bands, H, W) `levels` by area averaging, as two dense matrix products."""
    long_side = torch.sym_max(levels.shape[1], levels.shape[2])
    resized = levels.float()
    for length in levels.shape[1:]:
        target = torch.sym_max((2 * length * side + long_side) // (2 * long_side), 1)
        spacing = length_to_tensor(length) / length_to_tensor(target)
        radius, index = spacing.clamp(min=1) / 2, torch.arange(length)[:, None]
        centres = (torch.arange(target) + 0.5) * spacing
        weights = (torch.minimum(index + 1, centres + radius) - torch.maximum(index, centres - radius)).relu()
        resized = resized.transpose(1, 2) @ (weights / weights.sum(0))
    return resized
