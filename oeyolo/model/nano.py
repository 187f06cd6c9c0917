"""oeyolo-n: a thin network for ships of a few pixels, shaped for a CPU.

It is made of few, dense convolutions with ReLU, which run near a CPU's peak rate, and has no
concatenation or depthwise layer, which are bound by memory. Its outputs are at strides 4, 8 and 16;
stride 32 only supplies the context that distinguishes a quay from a ship. oeyolo-s has twice the width.
"""

from functools import partial

from torch import Tensor, nn

from oeyolo.model.blocks import Conv, Residual, Upsample, add_maps

STRIDES = (4, 8, 16)
OUTPUT_CHANNELS = (32, 64, 96)
"""At a width multiplier of 1."""
WIDTH_MULTIPLIERS = {"oeyolo-n": 1, "oeyolo-s": 2}

_build_conv = partial(Conv, slope=0.0)


class Nano(nn.Module):
    def __init__(self, channels: int, width_multiplier: int = 1) -> None:
        super().__init__()
        c16, c32, c64, c96, c128 = (width_multiplier * count for count in (16, 32, 64, 96, 128))
        self.stage2 = nn.Sequential(
            _build_conv(channels, c16, 3, 2), _build_conv(c16, c32, 3, 2), _build_residual_block(c32, c16)
        )
        self.stage3 = nn.Sequential(
            _build_conv(c32, c64, 3, 2), _build_residual_block(c64, c32), _build_residual_block(c64, c32)
        )
        self.stage4 = nn.Sequential(
            _build_conv(c64, c96, 3, 2), _build_residual_block(c96, c64), _build_residual_block(c96, c64)
        )
        self.stage5 = nn.Sequential(
            _build_conv(c96, c128, 3, 2), _build_residual_block(c128, c96), _build_residual_block(c128, c96)
        )
        self.up4 = nn.Sequential(_build_conv(c128, c96), Upsample())
        self.out4 = nn.Sequential(_build_residual_block(c96, c64), _build_conv(c96, c96, 3))
        self.up3 = nn.Sequential(_build_conv(c96, c64), Upsample())
        self.out3 = nn.Sequential(_build_residual_block(c64, c32), _build_conv(c64, c64))
        self.up2 = nn.Sequential(_build_conv(c64, c32), Upsample())
        self.out2 = _build_conv(c32, c32, 3)

    def forward(self, x: Tensor) -> list[Tensor]:
        c2 = self.stage2(x)
        c3 = self.stage3(c2)
        c4 = self.stage4(c3)
        n4 = self.out4(add_maps(self.up4(self.stage5(c4)), c4))
        n3 = self.out3(add_maps(self.up3(n4), c3))
        return [self.out2(add_maps(self.up2(n3), c2)), n3, n4]


def _build_residual_block(channels: int, hidden: int) -> nn.Module:
    return Residual(_build_conv(channels, hidden, 3), _build_conv(hidden, channels, 3))
