"""A user-supplied module as the body of a network."""

import copy

import torch
from torch import Tensor, nn

from oeyolo._spec import STRIDE

_PROBE_SIDE = 4 * STRIDE


class CustomBody(nn.Module):
    """A copy of `module`, with the `channels` and `strides` of its feature maps measured in one forward pass.

    The module returns one map, or a sequence or a dict of them from the finest to the coarsest.
    """

    def __init__(self, module: nn.Module, input_channels: int) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).cpu()
        probe = torch.zeros(2, input_channels, _PROBE_SIDE, _PROBE_SIDE)
        try:
            with torch.no_grad():
                shapes = [tuple(x.shape) for x in self.eval()(probe)]
        except RuntimeError as error:
            raise ValueError(
                f"body must take (N, {input_channels}, H, W), the grey channels and their masks: {error}"
            ) from error
        self.train()
        sides = [shape[2] if len(shape) == 4 and shape[2] == shape[3] else 0 for shape in shapes]
        allowed_sides = [_PROBE_SIDE // stride for stride in (1, 2, 4, 8, 16, STRIDE)]
        if not sides or sides != [side for side in allowed_sides if side in sides]:
            raise ValueError(
                f"body must return feature maps at rising strides that divide {STRIDE}; "
                f"for {_PROBE_SIDE} x {_PROBE_SIDE} pixels it gave {shapes}"
            )
        self.channels = [shape[1] for shape in shapes]
        self.strides = [_PROBE_SIDE // side for side in sides]

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = self.module(x)
        if isinstance(maps, Tensor):
            return [maps]
        return list(maps.values() if isinstance(maps, dict) else maps)
