"""YOLOv3: Darknet-53 and a three-level neck."""

import torch
from torch import Tensor, nn

from oeyolo.model.blocks import Conv, Residual, Upsample

OUTPUT_CHANNELS = (256, 512, 1024)


class Yolov3(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stage3 = nn.Sequential(
            Conv(channels, 32, 3), _build_stage(64, 1), _build_stage(128, 2), _build_stage(256, 8)
        )
        self.stage4 = _build_stage(512, 8)
        self.stage5 = _build_stage(1024, 4)
        self.neck5, self.up4 = _build_neck(1024, 512), nn.Sequential(Conv(512, 256), Upsample())
        self.neck4, self.up3 = _build_neck(256 + 512, 256), nn.Sequential(Conv(256, 128), Upsample())
        self.neck3 = _build_neck(128 + 256, 128)
        self.widen = nn.ModuleList(Conv(width // 2, width, 3) for width in OUTPUT_CHANNELS)

    def forward(self, x: Tensor) -> list[Tensor]:
        c3 = self.stage3(x)
        c4 = self.stage4(c3)
        n5 = self.neck5(self.stage5(c4))
        n4 = self.neck4(torch.cat([self.up4(n5), c4], 1))
        n3 = self.neck3(torch.cat([self.up3(n4), c3], 1))
        return [widen(width) for widen, width in zip(self.widen, (n3, n4, n5), strict=True)]


def _build_stage(width: int, blocks: int) -> nn.Module:
    return nn.Sequential(
        Conv(width // 2, width, 3, 2),
        *(Residual(Conv(width, width // 2), Conv(width // 2, width, 3)) for _ in range(blocks)),
    )


def _build_neck(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        Conv(inputs, width),
        Conv(width, 2 * width, 3),
        Conv(2 * width, width),
        Conv(width, 2 * width, 3),
        Conv(2 * width, width),
    )
