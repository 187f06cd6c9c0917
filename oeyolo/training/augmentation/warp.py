"""Applying a `Layout` on the device: mosaic, zoom, flips and quarter turns are one `grid_sample`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oeyolo.training.augmentation.layout import Layout
from oeyolo.training.settings import Settings

_OUTSIDE = 3.0
"""A sampling coordinate outside the atlas, which reads 0."""


class PackedLayout(NamedTuple):
    """A `Layout` as tensors."""

    cells: Tensor
    """(N, 3, 3, 5): each cell's source, its zoom in x and y, and its shift."""
    cuts: Tensor
    turned: Tensor
    tones: Tensor
    """(N, 3): blend, gain and gamma."""


def pack_layout(layout: Layout) -> PackedLayout:
    cells = np.concatenate([layout.sources[..., None], layout.zooms, layout.shifts], 3)
    tones = np.column_stack([layout.blend, layout.gain, layout.gamma])
    parts = cells, layout.cuts, layout.turned, tones
    return PackedLayout(*(torch.from_numpy(part.astype(np.float32)) for part in parts))


def warp_images(atlas: Tensor, sizes: Tensor, layout: PackedLayout, side: int) -> Tensor:
    """Return (N, planes, side, side) samples of the (planes, N, H, W) images; 0 outside them.

    `sizes` holds each image's rows and columns.
    """
    planes, count, height, width = atlas.shape
    grid = _build_sampling_grid(sizes, layout, side, (count * height, width))
    atlas = atlas.reshape(1, planes, count * height, width).expand(count, -1, -1, -1)
    return F.grid_sample(atlas, grid, align_corners=False)


def apply_mixup(images: Tensor, layout: PackedLayout) -> Tensor:
    """Return each sample blended with the one before it, by its weight for mixup."""
    return torch.lerp(images, images.roll(1, 0), layout.tones[:, 0, None, None, None])


def adjust_brightness(grey: Tensor, layout: PackedLayout, settings: Settings) -> None:
    """Give (N, bands, side, side) `grey`, from 0 to 1, each sample's gamma and gain, in place."""
    gain, gamma = layout.tones[:, 1:, None, None, None].unbind(1)
    if settings.gamma:
        grey.log_().mul_(gamma).exp_()  # on a CPU, a third of the time that `pow_` takes
    grey.mul_(gain).clamp_(max=1)


def _build_sampling_grid(sizes: Tensor, layout: PackedLayout, side: int, atlas: tuple[int, int]) -> Tensor:
    """Return where each output pixel reads the atlas, in which the images lie one below another."""
    cells, count = layout.cells, len(layout.cells)
    centres = torch.arange(side, device=cells.device) + 0.5
    sources = cells[..., 0].long()
    points = (centres - cells[..., 3:, None]) / cells[..., 1:3, None]  # (N, 3, 3, 2 axes, side)
    limits = sizes[sources].flip(3)[..., None]
    outside = (points < 0) | (points > limits)
    points = torch.minimum(points.clamp(min=0.5), limits - 0.5)
    x, y = points.unbind(3)
    x.mul_(2 / atlas[1]).sub_(1)
    y.add_(sources[..., None] * (atlas[0] // count)).mul_(2 / atlas[0]).sub_(1)
    points.masked_fill_(outside, _OUTSIDE)
    bands = (centres >= layout.cuts[..., None]).sum(2)  # (N, 2 axes, side): 0, 1 or 2

    # A turned sample swaps its axes. `along` then changes along a row of the output, and `down` down it.
    turned = layout.turned[:, None, None] > 0
    along, down = torch.where(turned[..., None, None], points.transpose(1, 2).flip(3), points).unbind(3)
    column, row = torch.where(turned, bands.flip(1), bands).unbind(1)
    along = along.gather(2, column[:, None, None].expand(-1, 3, 1, -1)).squeeze(2)
    down = down.gather(1, row[:, None, None].expand(-1, 1, 3, -1)).squeeze(1)

    # A row of the grid is its band's `along`, plus each band of columns times its value of `down`.
    # That is one weighted sum of rows of a table, so the grid is written once.
    band_indices = torch.arange(3, device=cells.device)[:, None]
    is_down = (band_indices[:2, 0] == 1) ^ turned[..., None]
    table = torch.cat(
        [along[..., None] * ~is_down, (column[:, None] == band_indices)[..., None] & is_down], 1
    )
    index = torch.cat([row[:, None], (band_indices + 3).expand(count, 3, side)], 1)
    index += torch.arange(0, 6 * count, 6, device=cells.device)[:, None, None]
    index, weights = (x.mT.reshape(-1, 4) for x in (index, F.pad(down, (0, 0, 1, 0), value=1)))
    grid = F.embedding_bag(index, table.view(6 * count, -1), mode="sum", per_sample_weights=weights)
    return grid.view(count, side, side, 2)
