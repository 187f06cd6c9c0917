"""Resizing and blurring of a batch in which every image has its own size and factor.

Images lie in the top left corner of a (N, H, W) canvas, and sizes are (N, 2) tensors of rows and columns.
Each output row is a weighted sum of a few input rows, which is one `embedding_bag` for the whole batch;
columns follow after a transpose. Nothing outside an image is read, and the result for one image does
not depend on the others or on the canvas.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

RESOLUTIONS = (256, 181, 128, 86)
"""The second paper's scale of resolution, on which 256 is the original resolution."""

_BLUR_RADIUS = 5  # over three standard deviations at the lowest resolution

Filter = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps output pixels' centres in the input, and their spacing, to input indices and their weights."""


def resize_images(
    pixels: Tensor, sizes: Tensor, targets: Tensor, shape: tuple[int, int], shrink: float
) -> Tensor:
    """Return a float32 canvas of `shape`, with images averaged by area or enlarged bilinearly.

    `shrink` is an upper bound on size over target; as a plain number it keeps all shapes fixed.
    """
    return _apply_filter(
        pixels, sizes, targets, shape, partial(_compute_area_taps, taps=math.ceil(max(shrink, 1)) + 1)
    )


@lru_cache(1024)
def compute_area_filter(length: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and weights, each (taps, `target`), of `resize_images` from `length` to `target`."""
    spacing = torch.tensor(length) / target
    index, weight = _compute_area_taps(
        (torch.arange(target)[:, None] + 0.5) * spacing, spacing, math.ceil(length / target) + 1
    )
    return index.T.numpy().clip(0, length - 1).astype(np.uint32, order="C"), weight.T.numpy().copy()


def degrade_images(pixels: Tensor, sizes: Tensor, ratios: Tensor) -> Tensor:
    """Blur each image, shrink it bilinearly by its ratio (a third to 1), and enlarge it again."""
    shape = (pixels.shape[1], pixels.shape[2])
    small = (sizes * ratios[:, None]).round().clamp(min=1).long()
    return resize_images(
        _apply_filter(pixels, sizes, small, shape, _compute_blur_taps), small, sizes, shape, 1
    )


def _apply_filter(
    pixels: Tensor, sizes: Tensor, targets: Tensor, shape: tuple[int, int], compute_taps: Filter
) -> Tensor:
    pixels = pixels.float()
    for axis, length in enumerate(shape):
        count, rows, columns = pixels.shape
        size = sizes[:, axis, None, None]
        spacing = size / targets[:, axis, None, None]
        index, weight = compute_taps(
            (torch.arange(length, device=pixels.device)[:, None] + 0.5) * spacing, spacing
        )
        first_row = torch.arange(0, count * rows, rows, device=pixels.device)[:, None, None]
        index = torch.minimum(index.long().clamp_(min=0), size - 1) + first_row
        summed = F.embedding_bag(
            index.flatten(0, 1),
            pixels.view(-1, columns),
            mode="sum",
            per_sample_weights=weight.flatten(0, 1),
        )
        pixels = summed.view(count, length, columns).transpose(1, 2).contiguous()
    return pixels


def _compute_area_taps(centres: Tensor, spacing: Tensor, taps: int) -> tuple[Tensor, Tensor]:
    """A box filter as wide as `spacing`; at a width of one pixel it equals bilinear interpolation."""
    width = spacing.clamp(min=1)
    start = centres - width / 2
    index = start.floor() + torch.arange(taps, device=centres.device)
    return index, (torch.minimum(index + 1, start + width) - torch.maximum(index, start)).relu_() / width


def _compute_blur_taps(centres: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor]:
    """The Gaussian widens an image's inherent blur, of half a pixel, to half of the output pixel."""
    variance = ((spacing.square() - 1) / 4).clamp(min=1e-4)
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=centres.device)
    gaussian = (-offsets.square() / (2 * variance)).softmax(-1)
    left = (centres - 0.5).floor()
    weight = torch.lerp(F.pad(gaussian, (0, 1)), F.pad(gaussian, (1, 0)), centres - 0.5 - left)
    return left - _BLUR_RADIUS + torch.arange(weight.shape[-1], device=centres.device), weight
