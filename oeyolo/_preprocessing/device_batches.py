"""Arrays of uint8 images that are preprocessed on the network's device, without sarcfar's reader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sarcfar.pictures import compute_luma
from sarcfar.support import Pair, devices

_LUMA_WEIGHTS = (19595, 38470, 7471)  # those of `compute_luma`, in 16-bit fixed point


class ImageBatch(NamedTuple):
    """(N, C, H, W) uint8 `pixels`: a tensor, or a NumPy or CuPy array. C counts bands, or is 3 for colour."""

    pixels: Any


def regroup_batches(
    batches: Iterable[ImageBatch], count_images: Callable[[Pair], int], max_part_count: int | None
) -> Iterator[list[Any]]:
    """Split and join consecutive `batches` into lists of arrays with one (C, H, W).

    A list has at most ``count_images((H, W))`` images, in at most `max_part_count` arrays.
    """
    parts: list[Any] = []
    free_count = 0
    for (pixels,) in batches:
        if parts and parts[0].shape[1:] != pixels.shape[1:]:
            yield parts
            parts = []
        while len(pixels):
            if not parts:
                free_count = count_images((pixels.shape[2], pixels.shape[3]))
            parts.append(pixels[:free_count])
            pixels, free_count = pixels[free_count:], free_count - len(parts[-1])
            if not free_count or len(parts) == max_part_count:
                yield parts
                parts = []
    if parts:
        yield parts


def to_device_levels(parts: Sequence[Any], bands: int, device: torch.device) -> Tensor:
    """Return the images of all `parts` as (N, `bands`, H, W) grey levels on `device`."""
    tensors = [_to_tensor(pixels).to(device) for pixels in parts]
    levels = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
    if levels.shape[1] == bands:
        return levels
    red, green, blue = (levels[:, k : k + 1].int() * weight for k, weight in enumerate(_LUMA_WEIGHTS))
    return ((red + green + blue + (1 << 15)) >> 16).to(torch.uint8)


def read_grey_image(pixels: Any, bands: int, index: int) -> tuple[np.ndarray, int]:
    """Return the first band of one image on the host, and its downsampling factor, for `Result.plot`."""
    channels = devices.to_host(pixels[index])
    return channels[0] if len(channels) == bands else compute_luma(channels), 1


def _to_tensor(pixels: Any) -> Tensor:
    """Share the memory of `pixels` where torch can. It supports no negative stride or read-only array."""
    if isinstance(pixels, Tensor):
        return pixels
    if min(pixels.strides) < 0 or (isinstance(pixels, np.ndarray) and not pixels.flags.writeable):
        pixels = pixels.copy()
    # DLPack makes torch's stream wait for CuPy's.
    return torch.from_numpy(pixels) if isinstance(pixels, np.ndarray) else torch.from_dlpack(pixels)
