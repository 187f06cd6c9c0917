"""A trained network prepared for inference: BatchNorm folded into the convolutions, and boxes decoded."""

import copy
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from oeyolo.model import Network
from oeyolo.model.blocks import Conv

_CACHED_GRID_COUNT = 64


class FoldedConv(nn.Module):
    """A convolution and LeakyReLU of the given slope; a slope of 0 is ReLU."""

    def __init__(self, conv: nn.Conv2d, slope: float) -> None:
        super().__init__()
        self.conv, self.slope = conv, slope

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu_(self.conv(x), self.slope) if self.slope else self.conv(x).relu_()


class InferenceNetwork(nn.Module):
    """Maps network input to boxes (N, cells, 4) in its pixels, scores (N, cells, classes) and oriented boxes.

    It works on a copy of `network`. If `portable`, it has no per-shape cache, and can be exported.
    """

    def __init__(self, network: Network, device: torch.device, *, portable: bool = False) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).place(device).eval().requires_grad_(False)
        for parent in list(self.network.modules()):
            for name, child in parent.named_children():
                if isinstance(child, Conv):
                    setattr(parent, name, FoldedConv(fuse_conv_bn_eval(child.conv, child.norm), child.slope))
        grid = self.network.head.build_grid
        self.get_grid = (
            grid if portable else lru_cache(_CACHED_GRID_COUNT)(lambda *size: _to_column_major(grid(*size)))
        )
        self.eval()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        raw = _to_column_major(self.network.head.flatten_maps(self.network(x)))
        return self.decode_cells(raw, self.get_grid(x.shape[2], x.shape[3]))

    def decode_cells(self, raw: Tensor, grid: Tensor) -> tuple[Tensor, ...]:
        """Return the boxes, scores and any oriented boxes of cells, from their outputs and rows of `grid`."""
        head = self.network.head
        boxes, scores = head.decode_boxes(raw, grid), head.decode_scores(raw)
        return (boxes, scores, head.decode_oriented_boxes(raw, boxes)) if head.rotated else (boxes, scores)


def _to_column_major(rows: Tensor) -> Tensor:
    """Return the same values in column-major layout, so that operations on a few columns vectorize."""
    return rows.mT.contiguous().mT
