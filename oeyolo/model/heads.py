"""The last layer of each model, and the decoding of its outputs.

A head maps one feature map per level to one output map per level. `flatten` concatenates those to
(batch, cells, values), where a cell is one anchor at one position, and `grid` describes each cell.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from oeyolo.model.blocks import disable_autocast

DEFAULT_ANCHORS = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
_BOX = ("x", "y", "width", "height")
_ORIENTED_BOX = ("length", "beam", "cosine", "sine")
_INITIAL_BEAM_FRACTION = 0.25
"""An oriented box's width over the axis-aligned box's diagonal, for a raw output of 0."""


class Head(nn.Module):
    """Output layers, with `anchors` as (levels, anchors per position, width and height in pixels)."""

    anchors: Tensor
    rotated = False

    def __init__(self, layers: Sequence[nn.Conv2d], strides: Sequence[int], anchors: Tensor) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.strides = tuple(strides)
        self.register_buffer("anchors", anchors.float())

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        # bfloat16 would round a box's size by a percent.
        with disable_autocast(features[0]):
            return [layer(x.float()) for layer, x in zip(self.layers, features, strict=True)]

    def flatten_maps(self, maps: Sequence[Tensor]) -> Tensor:
        values = maps[0].shape[1] // self.anchors.shape[1]
        return torch.cat([x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, values) for x in maps], 1)

    def build_grid(self, height: int, width: int) -> Tensor:
        """Return (cells, 5) for an input of that size: centre x and y, stride, anchor width and height."""
        levels = []
        for stride, anchors in zip(self.strides, self.anchors, strict=True):
            y, x = (
                (torch.arange(n // stride, device=anchors.device) + 0.5) * stride for n in (height, width)
            )
            parts = (x[:, None], y[:, None, None], torch.full_like(x[:1], stride), *anchors.unbind(1))
            levels.append(torch.stack(torch.broadcast_tensors(*parts), 3).reshape(-1, 5))
        return torch.cat(levels)

    def decode_boxes(self, raw: Tensor, grid: Tensor) -> Tensor:
        """Return x0, y0, x1, y1 in input pixels, for cells' values and those cells' rows of `grid`."""
        shift, growth = self.decode_shift_and_growth(raw)
        centre, half = grid[..., :2] + shift * grid[..., 2:3], growth * grid[..., 3:] / 2
        return torch.cat([centre - half, centre + half], -1)

    def decode_shift_and_growth(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """Return a box's centre from the cell's, in strides, and its size over the anchor's."""
        raise NotImplementedError

    def decode_scores(self, raw: Tensor) -> Tensor:
        """Return one score per class."""
        raise NotImplementedError

    def decode_oriented_boxes(self, raw: Tensor, boxes: Tensor) -> Tensor:
        """Return the oriented boxes of a `rotated` head, for cells' values and those cells' `boxes`."""
        raise NotImplementedError

    def get_output_names(self, classes: Sequence[str]) -> list[str]:
        """Name each output channel. Channels of equal name have the same meaning in any head."""
        raise NotImplementedError


class ImplicitConv(nn.Conv2d):
    """YOLOv7's output layer: a learned shift before a 1 x 1 convolution, and a learned gain after it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)
        self.shift = nn.Parameter(0.02 * torch.randn(inputs))
        self.gain = nn.Parameter(1 + 0.02 * torch.randn(outputs))

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        bias = self.gain * (self.bias + self.weight.flatten(1) @ self.shift)
        return nn.functional.conv2d(x, self.weight * self.gain[:, None, None, None], bias)


class AnchorHead(Head):
    """Three anchors per position; per anchor x, y, width, height, objectness and `class_outputs` logits."""

    def __init__(self, channels: Sequence[int], class_outputs: int, *, implicit: bool) -> None:
        strides, outputs = (8, 16, 32), 3 * (5 + class_outputs)
        layers = [ImplicitConv(n, outputs) if implicit else nn.Conv2d(n, outputs, 1) for n in channels]
        super().__init__(layers, strides, torch.tensor(DEFAULT_ANCHORS))
        self.class_outputs = class_outputs
        for layer, stride in zip(layers, strides, strict=True):
            assert layer.bias is not None
            bias = layer.bias.data.view(3, -1)
            bias[:, 4] += math.log(8 * (stride / 640) ** 2)
            bias[:, 5:] += math.log(0.6 / (max(class_outputs, 1) - 0.99))

    def decode_shift_and_growth(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        doubled = 2 * raw[..., :4].sigmoid()
        return doubled[..., :2] - 1, doubled[..., 2:].square()

    def decode_scores(self, raw: Tensor) -> Tensor:
        objectness = raw[..., 4:5].sigmoid()
        return objectness * raw[..., 5:].sigmoid() if raw.shape[-1] > 6 else objectness

    def get_output_names(self, classes: Sequence[str]) -> list[str]:
        values = [*_BOX, "objectness", *(f"class {name}" for name in classes[: self.class_outputs])]
        return [f"anchor {anchor} {value}" for anchor in range(3) for value in values]


class PointHead(Head):
    """One box per position: its centre's offset, its log size, an oriented box, and a logit per class.

    Only a `rotated` head has the oriented box. Its length and width are log fractions of the box's diagonal,
    so images with only axis-aligned labels still supervise its position and size.
    """

    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], classes: int, *, rotated: bool = False
    ) -> None:
        first_class = len(_BOX) + rotated * len(_ORIENTED_BOX)
        layers = [nn.Conv2d(n, first_class + classes, 1) for n in channels]
        super().__init__(layers, strides, 4 * torch.tensor(strides)[:, None, None].repeat(1, 1, 2))
        self.rotated, self.first_class = rotated, first_class
        for layer, stride in zip(layers, strides, strict=True):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.01)
            layer.bias.data[:first_class] = 0
            layer.bias.data[first_class:] = math.log(4 * (stride / 256) ** 2 / classes)

    def decode_shift_and_growth(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        return raw[..., :2], raw[..., 2:4].clamp(-6, 6).exp()

    def decode_scores(self, raw: Tensor) -> Tensor:
        return raw[..., self.first_class :].sigmoid()

    def decode_oriented_boxes(self, raw: Tensor, boxes: Tensor) -> Tensor:
        diagonal = (boxes[..., 2:] - boxes[..., :2]).square().sum(-1, keepdim=True).sqrt()
        sides = raw[..., 4:6].clamp(-6, 6).exp() * diagonal
        return torch.cat([sides[..., :1], _INITIAL_BEAM_FRACTION * sides[..., 1:], raw[..., 6:8]], -1)

    def get_output_names(self, classes: Sequence[str]) -> list[str]:
        return [*_BOX, *(_ORIENTED_BOX if self.rotated else ()), *(f"class {name}" for name in classes)]
