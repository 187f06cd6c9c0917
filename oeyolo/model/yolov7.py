"""YOLOv7-tiny, and OE-YOLO's changes to it (Wu et al., Remote Sensing 16(6), 1001, 2024)."""

import torch
from torch import Tensor, nn

from oeyolo.model.blocks import Conv, CoordinateAttention, Elan, PyramidPool, Upsample, WeightedFusion

Pyramid = tuple[Tensor, Tensor, Tensor]
"""Feature maps at strides 8, 16 and 32."""

OUTPUT_CHANNELS = (128, 256, 512)


class Yolov7Tiny(nn.Module):
    """The features of YOLOv7-tiny, with or without coordinate attention and the AFF neck."""

    def __init__(self, channels: int, *, attention: bool, aff: bool) -> None:
        super().__init__()
        self.stage2 = nn.Sequential(Conv(channels, 32, 3, 2), Conv(32, 64, 3, 2), Elan(64, 32, 64))
        self.stage3 = nn.Sequential(nn.MaxPool2d(2), Elan(64, 64, 128))
        self.attention = CoordinateAttention(128) if attention else nn.Identity()
        self.stage4 = nn.Sequential(nn.MaxPool2d(2), Elan(128, 128, 256))
        self.stage5 = nn.Sequential(nn.MaxPool2d(2), Elan(256, 256, 512))
        self.neck = FusionNeck() if aff else PathNeck()
        self.widen = nn.ModuleList(Conv(width // 2, width, 3) for width in OUTPUT_CHANNELS)

    def forward(self, x: Tensor) -> list[Tensor]:
        c3 = self.attention(self.stage3(self.stage2(x)))
        c4 = self.stage4(c3)
        return [
            widen(width) for widen, width in zip(self.widen, self.neck(c3, c4, self.stage5(c4)), strict=True)
        ]


class PathNeck(nn.Module):
    """YOLOv7-tiny's original neck: pyramid pooling, a path down the pyramid and a path back up."""

    def __init__(self) -> None:
        super().__init__()
        self.pool = PyramidPool(512, 256)
        self.up4, self.route4 = nn.Sequential(Conv(256, 128), Upsample()), Conv(256, 128)
        self.top4 = Elan(256, 64, 128)
        self.up3, self.route3 = nn.Sequential(Conv(128, 64), Upsample()), Conv(128, 64)
        self.out3 = Elan(128, 32, 64)
        self.down4, self.out4 = Conv(64, 128, 3, 2), Elan(256, 64, 128)
        self.down5, self.out5 = Conv(128, 256, 3, 2), Elan(512, 128, 256)

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> Pyramid:
        s5 = self.pool(c5)
        t4 = self.top4(torch.cat([self.route4(c4), self.up4(s5)], 1))
        n3 = self.out3(torch.cat([self.route3(c3), self.up3(t4)], 1))
        n4 = self.out4(torch.cat([self.down4(n3), t4], 1))
        return n3, n4, self.out5(torch.cat([self.down5(n4), s5], 1))


class FusionNeck(nn.Module):
    """Asymptotic feature fusion: strides 8 and 16 are fused first, and then all three.

    The paper gives no widths or blocks, so this is a reconstruction that fits its text and its counts.
    """

    def __init__(self) -> None:
        super().__init__()
        levels = [(64, 8), (128, 16), (256, 32)]
        self.narrow = nn.ModuleList(Conv(2 * width, width) for width, _ in levels)
        self.first = nn.ModuleList(WeightedFusion(*level, levels[:2]) for level in levels[:2])
        self.refine = nn.ModuleList(Elan(width, width // 2, width) for width, _ in levels[:2])
        self.second = nn.ModuleList(WeightedFusion(*level, levels) for level in levels)

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> Pyramid:
        l3, l4, l5 = (narrow(c) for narrow, c in zip(self.narrow, (c3, c4, c5), strict=True))
        m3, m4 = (refine(fuse(l3, l4)) for fuse, refine in zip(self.first, self.refine, strict=True))
        n3, n4, n5 = (fuse(m3, m4, l5) for fuse in self.second)
        return n3, n4, n5
