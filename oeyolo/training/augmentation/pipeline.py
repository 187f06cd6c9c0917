"""From a batch of cropped windows to augmented network input, in fixed shapes and without a readback."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from oeyolo._preprocessing import network_input as inputs
from oeyolo._spec import Spec
from oeyolo.training.augmentation import warp
from oeyolo.training.augmentation.copy_paste import Pastes, apply_pastes
from oeyolo.training.augmentation.photometric import MIN_LEVEL, PhotometricParameters, apply_photometric
from oeyolo.training.settings import Settings
from oeyolo.training.targets import Targets


class Batch(NamedTuple):
    """The device tensors of one step."""

    canvas: inputs.Canvas
    pastes: Pastes
    layout: warp.PackedLayout
    photometric: PhotometricParameters
    targets: Targets

    def to_tensors(self) -> list[Tensor]:
        return [tensor for part in self for tensor in part]

    @classmethod
    def from_tensors(cls, tensors: Iterable[Tensor]) -> "Batch":
        """Invert `to_tensors`."""
        remaining = iter(tensors)
        types = inputs.Canvas, Pastes, warp.PackedLayout, PhotometricParameters, Targets
        return cls(*(part(*islice(remaining, len(part._fields))) for part in types))  # type: ignore[arg-type]


def render_batch(batch: Batch, spec: Spec, settings: Settings) -> Tensor:
    """Return the augmented network input, on the batch's device."""
    planes = (_render_native if spec.native else _render_resized)(batch, spec, settings)
    return inputs.to_network_input(planes, spec)


def count_degradable(batch_size: int, settings: Settings) -> int:
    """Return how many samples at the start of a batch may be degraded; the others skip that filter."""
    return math.ceil(batch_size * settings.degrade)


def _render_resized(batch: Batch, spec: Spec, settings: Settings) -> Tensor:
    """The paper's order: MCFAR runs on whole images, and its masks are warped but get no gain or gamma."""
    canvas, side, bands = batch.canvas, spec.imgsz, spec.architecture.bands
    fill = spec.architecture.fill / 255
    degraded = count_degradable(len(canvas.pixels), settings)
    planes = inputs.preprocess_canvas(canvas, spec, (side, side), degraded=degraded)
    planes[:, :bands] -= fill
    planes = warp.warp_images(planes.transpose(0, 1), canvas.targets, batch.layout, side)
    planes[:, bands:].round_()
    if settings.mixup:
        planes = warp.apply_mixup(planes, batch.layout)
    warp.adjust_brightness(planes[:, :bands].add_(fill).clamp_(min=0), batch.layout, settings)
    return planes


def _render_native(batch: Batch, spec: Spec, settings: Settings) -> Tensor:
    """Augment first, and then preprocess the result exactly as prediction would."""
    canvas, side, bands = batch.canvas, spec.imgsz, spec.architecture.bands
    pixels = canvas.pixels.view(len(canvas.pixels), bands, *canvas.pixels.shape[-2:])
    pixels = apply_pastes(pixels, batch.pastes)
    atlas = pixels.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if pixels.dtype == torch.uint8:
        atlas.clamp_(min=255 * MIN_LEVEL)
    grey = warp.warp_images(atlas, canvas.sizes, batch.layout, side).div_(255)
    if settings.mixup:
        grey = warp.apply_mixup(grey, batch.layout)
    warp.adjust_brightness(grey, batch.layout, settings)
    apply_photometric(grey, batch.photometric, settings)
    levels = grey.mul_(255).view(*canvas.pixels.shape[:-2], side, side)
    sizes = torch.full_like(canvas.sizes, side)
    augmented = inputs.Canvas(levels, sizes, sizes, canvas.ratios)
    planes = inputs.preprocess_canvas(augmented, spec, None, degraded=count_degradable(len(levels), settings))
    if fill := spec.architecture.fill:
        planes[:, :bands].masked_fill_(grey == 0, fill / 255)
    return planes
