"""The blocks that the models share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LEAKY_SLOPE = 0.1


def build_batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=0.001, momentum=0.03)


def disable_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def add_maps(temporary: Tensor, other: Tensor) -> Tensor:
    """Return the sum, in the memory of `temporary` unless autograd needs its values."""
    return temporary + other if temporary.requires_grad else temporary.add_(other)


class Conv(nn.Module):
    """Convolution, BatchNorm and LeakyReLU of the given slope; a slope of 0 is ReLU."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, slope: float = LEAKY_SLOPE
    ) -> None:
        super().__init__()
        padding = kernel // 2 if kernel % 2 else 0
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
        self.norm = build_batch_norm(outputs)
        self.slope = slope

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        return F.leaky_relu_(x, self.slope) if self.slope else x.relu_()


class Residual(nn.Sequential):
    """Adds its layers' result to their input."""

    def forward(self, x: Tensor) -> Tensor:
        return add_maps(super().forward(x), x)


class Elan(nn.Module):
    """YOLOv7-tiny's aggregation block."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.bypass = Conv(inputs, hidden)
        self.enter = Conv(inputs, hidden)
        self.first = Conv(hidden, hidden, 3)
        self.second = Conv(hidden, hidden, 3)
        self.merge = Conv(4 * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        entered = self.enter(x)
        first = self.first(entered)
        return self.merge(torch.cat([self.second(first), first, entered, self.bypass(x)], 1))


class PyramidPool(nn.Module):
    """Spatial pyramid pooling over windows of 5, 9 and 13 cells."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.bypass = Conv(inputs, outputs)
        self.enter = Conv(inputs, outputs)
        self.mix = Conv(4 * outputs, outputs)
        self.merge = Conv(2 * outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.enter(x)]
        for _ in range(3):  # each further pool of 5 widens the window by 4
            pooled.insert(0, F.max_pool2d(pooled[0], 5, 1, 2))
        return self.merge(torch.cat([self.mix(torch.cat(pooled, 1)), self.bypass(x)], 1))


class CoordinateAttention(nn.Module):
    """Gates each channel by row and by column (Hou, Zhou and Feng, CVPR 2021)."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden = max(8, channels // reduction)
        self.squeeze = nn.Conv2d(channels, hidden, 1)
        self.norm = build_batch_norm(hidden)
        self.row_gate = nn.Conv2d(hidden, channels, 1)
        self.column_gate = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        profiles = torch.cat([x.mean(3), x.mean(2)], 2).unsqueeze(3)
        squeezed = F.hardswish(self.norm(self.squeeze(profiles)))
        rows, columns = squeezed[:, :, : x.shape[2]], squeezed[:, :, x.shape[2] :]
        return x * self.row_gate(rows).sigmoid() * self.column_gate(columns).sigmoid().transpose(2, 3)


class Upsample(nn.Upsample):
    """Upsampling in its input's precision, which mixed precision would otherwise widen to float32."""

    def __init__(self, factor: int = 2, mode: str = "nearest") -> None:
        super().__init__(scale_factor=factor, mode=mode)

    def forward(self, x: Tensor) -> Tensor:
        with disable_autocast(x):
            return super().forward(x)


class WeightedFusion(nn.Module):
    """Brings feature maps to one level and sums them with learned weights per pixel.

    `sources` holds each map's channels and stride; `channels` and `stride` describe the result.
    """

    def __init__(self, channels: int, stride: int, sources: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.align = nn.ModuleList(_build_alignment(*source, channels, stride) for source in sources)
        self.describe = nn.ModuleList(Conv(channels, 8) for _ in sources)
        self.weigh = nn.Conv2d(8 * len(sources), len(sources), 1)
        self.refine = Conv(channels, channels, 3)

    def forward(self, *maps: Tensor) -> Tensor:
        aligned = [align(x) for align, x in zip(self.align, maps, strict=True)]
        described = torch.cat([describe(x) for describe, x in zip(self.describe, aligned, strict=True)], 1)
        weights = self.weigh(described).softmax(1).to(aligned[0].dtype).split(1, 1)
        total = aligned[0] * weights[0]
        for x, weight in zip(aligned[1:], weights[1:], strict=True):
            total = total + x * weight
        return self.refine(total)


def _build_alignment(inputs: int, input_stride: int, outputs: int, stride: int) -> nn.Module:
    if input_stride > stride:
        return nn.Sequential(Conv(inputs, outputs), Upsample(input_stride // stride, "bilinear"))
    if input_stride < stride:
        return Conv(inputs, outputs, stride // input_stride, stride // input_stride)
    return nn.Identity()
