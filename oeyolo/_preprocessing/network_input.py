"""From grey levels to network input: the definition for training, validation and prediction."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import sarcfar
from oeyolo._preprocessing import resample
from oeyolo._spec import STRIDE, Spec

MAX_NODATA_FRACTION = 0.01
"""A resampled pixel with a larger fraction of no data is darkened, so it becomes no data too."""


class Canvas(NamedTuple):
    """A batch of images, each in the top left corner of one plane; the rest is undefined."""

    pixels: Tensor
    """(N, H, W) or (N, bands, H, W) grey levels from 0 to 255: uint8, or float32 in which 0 is no data."""
    sizes: Tensor
    """(N, 2) rows and columns of each image."""
    targets: Tensor
    """(N, 2) rows and columns of each image in the network's input."""
    ratios: Tensor
    """(N,) resolution to degrade each image to, as a fraction of the original."""


def compute_target_size(shape: Sequence[int], side: int | None) -> tuple[int, int]:
    """Return `shape` scaled to a long side of `side`, or as it is for None."""
    factor = 1 if side is None else side / max(shape)
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def pad_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return the smallest network input shape that contains `shape`."""
    return math.ceil(shape[0] / STRIDE) * STRIDE, math.ceil(shape[1] / STRIDE) * STRIDE


def stack_images(
    images: Sequence[np.ndarray],
    shape: tuple[int, int],
    side: int | None,
    ratios: Sequence[float],
    *,
    pin: bool,
) -> Canvas:
    """Copy (H, W) or (bands, H, W) `images` to a host canvas of `shape`, page-locked if `pin`."""
    dtype = torch.uint8 if images[0].dtype == np.uint8 else torch.float32
    pixels = torch.empty((len(images), *images[0].shape[:-2], *shape), dtype=dtype, pin_memory=pin)
    for plane, image in zip(pixels.numpy(), images, strict=True):
        plane[..., : image.shape[-2], : image.shape[-1]] = image
    sizes = [image.shape[-2:] for image in images]
    targets = [compute_target_size(size, side) for size in sizes]
    return Canvas(
        pixels, torch.tensor(sizes), torch.tensor(targets), torch.tensor(ratios, dtype=torch.float32)
    )


def preprocess_canvas(
    canvas: Canvas, spec: Spec, resized: tuple[int, int] | None, *, degraded: int, shrink: float | None = None
) -> Tensor:
    """Resize, degrade and run MCFAR; return (N, planes, H, W): each band's grey from 0 to 1, then its mask.

    `resized` is the shape of the result, or None to keep the canvas and each image's size. `shrink` is the
    maximum downsampling factor, if that is known. Only the first `degraded` images may have a ratio under
    1. All shapes are fixed by the arguments and nothing is read back, so a CUDA graph can capture the call.
    """
    pixels, sizes, targets, ratios = canvas
    count, bands = len(pixels), pixels.shape[1] if pixels.ndim == 4 else 1
    if bands > 1:  # each band is preprocessed as a separate image
        sizes, targets, ratios = (
            x[:, None].expand(count, bands, *x.shape[1:]).flatten(0, 1) for x in (sizes, targets, ratios)
        )
    pixels, degraded = pixels.reshape(count * bands, *pixels.shape[-2:]), degraded * bands
    if resized:
        # A short side rounds to a whole number of pixels, which can raise its factor up to 1.5 times.
        max_shrink = shrink or 1.5 * max(pixels.shape[1:]) / max(resized)
        pixels = filter_levels(
            pixels, lambda x: resample.resize_images(x, sizes, targets, resized, max_shrink)
        )
    if degraded:
        degrade = partial(resample.degrade_images, sizes=targets[:degraded], ratios=ratios[:degraded])
        pixels = torch.cat([filter_levels(pixels[:degraded], degrade), pixels[degraded:]])
    rows, columns = (torch.arange(n, device=pixels.device) for n in pixels.shape[1:])
    # As bytes, since a CPU has no vector code for broadcast booleans or for `where`.
    above, left = rows[:, None] < targets[:, 0, None, None], columns < targets[:, 1, None, None]
    ones = above.view(torch.uint8) & left.view(torch.uint8)
    inside, fill = ones.view(torch.bool), spec.architecture.fill
    grey = pixels * ones if pixels.dtype == torch.uint8 and not fill else torch.where(inside, pixels, fill)
    # Plane by plane in memory, which is how augmentation samples them.
    planes = torch.empty((1 + spec.architecture.mcfar, bands, count, *pixels.shape[1:]), device=pixels.device)
    image_major = planes.transpose(1, 2)
    image_major[0].copy_(grey.unflatten(0, (count, bands))).div_(255)
    if spec.architecture.mcfar:
        masks = sarcfar.mcfar(pixels, valid=inside, scale="amplitude", **spec.mcfar)
        image_major[1] = masks.view(torch.uint8).unflatten(0, (count, bands))
    return planes.flatten(0, 1).transpose(0, 1)


def to_network_input(planes: Tensor, spec: Spec, dtype: torch.dtype | None = None) -> Tensor:
    """Repeat a single grey plane as often as the network takes it, in channels-last layout."""
    (count, _, height, width), architecture = planes.shape, spec.architecture
    repeats = [planes[:, 0]] * (architecture.channels - planes.shape[1])
    images = planes.new_empty((count, height, width, architecture.channels), dtype=dtype)
    for channel, plane in enumerate([*repeats, *planes.unbind(1)]):
        images[..., channel] = plane  # a fifth of the time that `torch.stack` takes
    return images.permute(0, 3, 1, 2)


def preprocess_uniform_batch(
    levels: Tensor, size: tuple[int, int], ratio: float, spec: Spec, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the network input for (N, bands, H, W) `levels` resized to `size`, and their (N, 2) sizes in it.

    Nothing is copied from or to the host, so a CUDA graph can capture the call.
    """
    (count, _, height, width), shape = levels.shape, pad_shape(size)
    source_sizes, sizes = (
        torch.stack([levels.new_full((count,), side, dtype=torch.int64) for side in sides], 1)
        for sides in ((height, width), size)
    )
    is_resized = (height, width) != size
    if not is_resized and size != shape:
        levels = F.pad(levels, (0, shape[1] - width, 0, shape[0] - height))
    planes = preprocess_canvas(
        Canvas(
            levels.contiguous(), source_sizes, sizes, levels.new_full((count,), ratio, dtype=torch.float32)
        ),
        spec,
        shape if is_resized else None,
        degraded=count if ratio < 1 else 0,
        shrink=max(height / size[0], width / size[1]),
    )
    return to_network_input(planes, spec, dtype), sizes


def filter_levels(pixels: Tensor, resample_planes: Callable[[Tensor], Tensor]) -> Tensor:
    """Return ``resample_planes(pixels)`` in the dtype of `pixels`, with no data preserved."""
    levels = resample_planes(pixels)
    if pixels.dtype == torch.uint8:
        return levels.round_().to(torch.uint8)
    return levels.masked_fill_(resample_planes(pixels == 0) > MAX_NODATA_FRACTION, 0)
