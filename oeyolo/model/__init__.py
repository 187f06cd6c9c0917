"""The networks. Loss, assignment and preprocessing are in other packages."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oeyolo._boxes import compute_oriented_corners
from oeyolo._spec import CUSTOM, Architecture
from oeyolo.model import nano, yolov3, yolov7
from oeyolo.model.custom import CustomBody
from oeyolo.model.heads import AnchorHead, Head, PointHead

__all__ = ["Network", "Predictions", "build"]


class Predictions(NamedTuple):
    """What every cell of a network's output predicts, before suppression, in the input's pixels."""

    boxes: Tensor
    """(N, cells, 4): x0, y0, x1, y1."""
    scores: Tensor
    """(N, cells, classes), from 0 to 1."""
    hulls: Tensor | None
    """(N, cells, 4), if the model is rotated: length, width, and cosine and sine of twice the angle."""

    @property
    def corners(self) -> Tensor | None:
        """(N, cells, 4, 2): x, y of the corners of each rotated box."""
        return None if self.hulls is None else compute_oriented_corners(self.boxes, self.hulls)


class Network(nn.Module):
    """Maps (N, channels, H, W), with sides that are multiples of 32, to one raw output map per level."""

    body: nn.Module
    head: Head

    def __init__(self, architecture: Architecture, body: nn.Module | None = None) -> None:
        super().__init__()
        if (architecture.name == CUSTOM) != (body is not None):
            raise ValueError(f"the model {CUSTOM}, and no other, takes a torch module as its body")
        self.architecture = architecture
        channels, classes = architecture.channels, architecture.classes
        if body is not None:
            self.body = custom_body = CustomBody(body, channels)
            self.head = PointHead(
                custom_body.channels, custom_body.strides, classes, rotated=architecture.rotated
            )
        elif architecture.name in nano.WIDTH_MULTIPLIERS:
            multiplier = nano.WIDTH_MULTIPLIERS[architecture.name]
            self.body = nano.Nano(channels, multiplier)
            output_channels = [multiplier * count for count in nano.OUTPUT_CHANNELS]
            self.head = PointHead(output_channels, nano.STRIDES, classes, rotated=architecture.rotated)
        elif architecture.name == "yolov3":
            self.body = yolov3.Yolov3(channels)
            self.head = AnchorHead(yolov3.OUTPUT_CHANNELS, classes if classes > 1 else 0, implicit=False)
        else:
            self.body = yolov7.Yolov7Tiny(channels, attention=architecture.attention, aff=architecture.aff)
            self.head = AnchorHead(yolov7.OUTPUT_CHANNELS, classes, implicit=True)

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.head(self.body(x))

    def decode(self, maps: Sequence[Tensor]) -> Predictions:
        """Return the boxes and scores that the network's output `maps` encode.

        Examples
        --------
        >>> import torch
        >>> network = build("oeyolo-n", rotated=True)
        >>> predictions = network.decode(network(torch.zeros(2, 2, 64, 64)))
        >>> predictions.boxes.shape, predictions.corners.shape
        (torch.Size([2, 336, 4]), torch.Size([2, 336, 4, 2]))
        """
        head = self.head
        raw, (rows, columns) = head.flatten_maps(maps), maps[0].shape[2:]
        boxes = head.decode_boxes(raw, head.build_grid(rows * head.strides[0], columns * head.strides[0]))
        return Predictions(
            boxes, head.decode_scores(raw), head.decode_oriented_boxes(raw, boxes) if head.rotated else None
        )

    def place(self, device: torch.device) -> "Network":
        """Move to `device`, in the channels-last layout that is fastest on both CPU and CUDA."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_seeded_network(architecture: Architecture, seed: int, body: nn.Module | None = None) -> Network:
    """Return an untrained network initialized from `seed`, without changing torch's global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Network(architecture, body)


def build(
    name: str | nn.Module,
    classes: int = 1,
    *,
    mcfar: bool | None = None,
    attention: bool | None = None,
    aff: bool | None = None,
    rotated: bool = False,
    bands: int = 1,
) -> Network:
    """Return an untrained network.

    Parameters
    ----------
    name : {"oeyolo-n", "oeyolo-s", "oeyolo", "yolov7-tiny", "yolov3"} or torch.nn.Module
        A custom module returns one or more feature maps, and a copy of it gets oeyolo-n's head.
    mcfar, attention, aff : bool, optional
        Switch the MCFAR channel, coordinate attention and the AFF neck. None is the model's default.
    rotated : bool
        Also predict rotated boxes. The papers' models cannot.
    bands : int
        The number of channels in an image, such as 2 for VV and VH.

    Examples
    --------
    >>> build("oeyolo-n", bands=2).architecture.channels
    4
    """
    model, body = (name, None) if isinstance(name, str) else (CUSTOM, name)
    architecture = Architecture.from_name(
        model, classes, mcfar=mcfar, attention=attention, aff=aff, rotated=rotated, bands=bands
    )
    return Network(architecture, body)
