"""Cropping a batch's windows: from a data set that is resident on the device, or from host memory."""

import math
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from oeyolo._prefetch import map_prefetched
from oeyolo._preprocessing.levels import to_float_levels
from oeyolo.data.store import SampleStore
from oeyolo.training.image_statistics import DECODE_THREADS
from oeyolo.training.indexing import compute_starts

_UPLOAD_CHUNK_BYTES = 1 << 24


class ImagePool:
    """All training images in one flat device tensor, without padding between them."""

    def __init__(self, pixels: Tensor, shapes: np.ndarray, bands: int, canvas_shape: tuple[int, int]) -> None:
        device, (height, width) = pixels.device, canvas_shape
        self._row_view = pixels.unfold(0, width, 1)  # row i is the `width` pixels from offset i
        self._layouts = torch.from_numpy(
            np.column_stack([compute_starts(bands * shapes.prod(1)), shapes])
        ).to(device)
        self._bands = torch.arange(bands, device=device)[:, None]
        self._rows, self._columns = torch.arange(height, device=device), torch.arange(width, device=device)

    @classmethod
    def from_store(
        cls, store: SampleStore, canvas_shape: tuple[int, int], device: torch.device, max_bytes: float
    ) -> "ImagePool | None":
        """Upload every image of `store`, or return None if that takes more than `max_bytes`."""
        shapes, bands = np.array([sample.shape for sample in store.samples]), math.prod(store[0].shape[:-2])
        element_counts = bands * shapes.prod(1)
        # An 8-bit image with a no-data mask decodes to float32, which is only known once it is read.
        for dtype in (torch.float32,) if store.scalings else (torch.uint8, torch.float32):
            element_count = int(element_counts.sum()) + canvas_shape[1]
            if element_count * dtype.itemsize > max_bytes:
                break
            pixels = torch.zeros(element_count, dtype=dtype, device=device)
            if _upload_images(store, element_counts, pixels):
                return cls(pixels, shapes, bands, canvas_shape)
            del pixels
        return None

    def crop_windows(self, windows: Tensor) -> Tensor:
        """Return what `crop_on_host` returns, for `windows` on the device."""
        _, top, left = windows[:, :, None, None].unbind(1)
        start, height, width = self._layouts[windows[:, 0], :, None, None].unbind(1)
        rows = top + self._rows
        pixels = self._row_view[
            start + (self._bands * height + torch.minimum(rows, height - 1)) * width + left
        ]
        pixels.mul_((rows < height)[..., None]).mul_((left + self._columns < width)[:, :, None])
        return pixels.squeeze(1)


def crop_on_host(
    store: SampleStore, windows: np.ndarray, canvas_shape: tuple[int, int], *, pin: bool
) -> Tensor:
    """Return (N, H, W) or (N, bands, H, W) pixels for (N, 3) `windows`: image index, top and left.

    Pixels outside the image are 0, because sampling at its edge reads them with a weight of only nearly 0.
    """
    height, width = canvas_shape
    crops = [
        store[index][..., top : top + height, left : left + width] for index, top, left in windows.tolist()
    ]
    dtype = torch.uint8
    if any(crop.dtype != np.uint8 for crop in crops):
        crops, dtype = [to_float_levels(crop) for crop in crops], torch.float32
    pixels = torch.empty((len(crops), *crops[0].shape[:-2], height, width), dtype=dtype, pin_memory=pin)
    for plane, crop in zip(pixels.numpy(), crops, strict=True):
        row_count, column_count = crop.shape[-2:]
        plane[..., :row_count, :column_count] = crop
        plane[..., row_count:, :] = plane[..., column_count:] = 0
    return pixels


def _upload_images(store: SampleStore, element_counts: np.ndarray, pixels: Tensor) -> bool:
    """Fill `pixels` in chunks of several images. Return False if it is uint8 and an image is float32."""
    starts = compute_starts(element_counts)
    boundaries = np.flatnonzero(np.diff(starts * pixels.itemsize // _UPLOAD_CHUNK_BYTES)) + 1
    chunks, is_float = np.split(np.arange(len(starts)), boundaries), pixels.is_floating_point()

    def read_chunk(indices: np.ndarray) -> np.ndarray:
        images = [store[index] for index in indices.tolist()]
        return np.concatenate([(to_float_levels(image) if is_float else image).ravel() for image in images])

    with closing(map_prefetched(read_chunk, chunks, DECODE_THREADS)) as decoded:
        for indices, values in zip(chunks, decoded, strict=True):
            if not is_float and values.dtype != np.uint8:
                return False
            pixels.narrow(0, int(starts[indices[0]]), len(values)).copy_(torch.from_numpy(values))
    return True
