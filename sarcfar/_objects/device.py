"""Images in GPU memory: the prescreen kernels' launches, and batched transfers of windows to the host."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from sarcfar._base import codes, devices
from sarcfar._base.arrays import Array
from sarcfar._base.extras import MissingExtraError
from sarcfar._base.pixels import PixelFormat
from sarcfar._base.tiles import Pair, Window
from sarcfar._core import dispatch
from sarcfar._core.cuda.backend import CudaBackend
from sarcfar._core.cuda.build import NO_STACK, Fields, Stack, build_program
from sarcfar._objects import tuning
from sarcfar._objects.background import BLOCK_SIDE, Levels
from sarcfar._objects.band import Band
from sarcfar._objects.seeds import SEED_RADIUS

_THREADS = 256
_WARPS = _THREADS // 32
_UINT8, _INT32, _FLOAT32, _BOOL = map(np.dtype, ("u1", "i4", "f4", "?"))

type WindowStack = tuple[np.ndarray, np.ndarray | None]
"""The raw pixels of windows of one shape, (K, H, W), and their valid mask."""


class Seeds(NamedTuple):
    """Seeds in row-major order."""

    positions: np.ndarray
    """(K, 3): the image index, and the row and column in cells."""
    ratios: np.ndarray
    """Each seed's power over the mean of its CFAR ring; infinite if the cell is censored."""


def is_on_gpu(array: Array) -> bool:
    """Whether the CUDA kernels can read `array`. Without CuPy, a CUDA tensor is processed on the host."""
    try:
        return isinstance(dispatch.select_backend(array), CudaBackend)
    except MissingExtraError:
        return False


class DeviceStack(NamedTuple):
    """An (N, H, W) stack of raw pixels on a GPU, with any dtype and strides."""

    backend: Array
    pixels: Array
    valid: Array
    pixel_format: PixelFormat

    @classmethod
    def from_array(cls, image: Array, valid: Array, pixel_format: PixelFormat) -> Self:
        """Flatten the leading axes of `image`. `valid` is boolean, broadcastable, and on any device."""
        backend: Array = dispatch.select_backend(image)
        shape = (math.prod(image.shape[:-2]), *image.shape[-2:])

        def to_stack(array: Array) -> Array:
            stack = backend.broadcast(backend.adopt(array), tuple(image.shape)).reshape(shape)
            has_32_bit_strides = max(map(abs, backend.get_strides(stack)[1:])) < 2**31
            return stack if has_32_bit_strides else backend.copy_array(stack, backend.dtype(stack))

        with backend.active():
            return cls(backend, to_stack(image), None if valid is None else to_stack(valid), pixel_format)

    @classmethod
    def from_band(cls, band: Band, device: str) -> Self:
        """Upload the pixels and the valid mask of `band`."""
        scale = codes.AMPLITUDE if band.squared else codes.INTENSITY
        pixel_format = PixelFormat(scale, None if band.zero_is_data else 0.0)
        return cls.from_array(devices.to_device(band.pixels, device), band.valid, pixel_format)

    def crop(self, *index: slice) -> Self:
        """A view of the stack, sliced along its images, rows and columns."""
        return self._replace(
            pixels=self.pixels[index], valid=None if self.valid is None else self.valid[index]
        )

    def find_seeds(
        self,
        cell: Pair,
        radii: Pair,
        levels: Levels,
        core: Window,
        apply_cfar: Callable[[Array, Array], Array],
    ) -> Seeds:
        """Run the prescreen with at most two synchronizations.

        `cell` is in pixels. `core` and `radii`, the guard and outer radius, are in cells.
        ``apply_cfar(cells, uncensored)`` returns the dense CFAR mask.
        """
        backend, (count, height, width) = self.backend, self.pixels.shape
        _, rows, cols = shape = (count, -(-height // cell[0]), -(-width // cell[1]))
        dtype = backend.dtype(self.pixels)
        nodata = self.pixel_format.complex_nodata or self.pixel_format.nodata
        is_half = dtype == np.float16
        kernels = build_program(
            ("prescreen",),
            PIXEL=np.dtype(np.uint16) if is_half else np.empty(0, dtype).real.dtype,
            IS_HALF=is_half,
            IS_COMPLEX=dtype.kind == "c",
            SCALE=self.pixel_format.scale,
            CELL_ROWS=cell[0],
            CELL_COLS=cell[1],
            BLOCK_SIDE=BLOCK_SIDE,
            SEED_RADIUS=SEED_RADIUS,
            NEAR_RADIUS=tuning.NEIGHBOURHOOD_RADIUS,
            THREADS=_THREADS,
        )
        block_count = count * -(-rows // BLOCK_SIDE) * -(-cols // BLOCK_SIDE)
        max_seed_count = count * -(-rows // 3) * -(-cols // 3)  # each is the maximum of its 5 x 5 cells
        with backend.active():
            cells, uncensored = backend.empty(shape, _FLOAT32), backend.empty(shape, _BOOL)
            seeds = backend.empty((1 + 2 * max_seed_count,), _INT32)
            fields = self._describe_inputs() | {
                "cells": backend.get_address(cells),
                "uncensored": backend.get_address(uncensored),
                "seeds": backend.get_address(seeds),
                "nodata": math.nan if nodata is None else nodata,
                "floor": levels.floor,
                "saturation": levels.saturation,
                "outlier_ratio": tuning.OUTLIER_RATIO,
                "ridge_fraction": tuning.RIDGE_FRACTION,
                "min_excess": tuning.MIN_NEIGHBOURHOOD_EXCESS,
                "height": height,
                "width": width,
                "rows": rows,
                "cols": cols,
                **{f"core_{side}": index for side, index in core._asdict().items()},
                "guard_radius": radii[0],
                "outer_radius": radii[1],
                "block_count": block_count,
            }
            grid_size = -(-block_count // _WARPS)
            backend.launch_kernel(
                kernels, "compute_cells", grid_size, _THREADS, 0, kernels.pack_params(fields)
            )
            flagged = apply_cfar(cells, uncensored)
            fields["flagged"] = backend.get_address(flagged)
            backend.launch_kernel(kernels, "find_seeds", grid_size, _THREADS, 0, kernels.pack_params(fields))
            seed_count = int(devices.to_host(seeds[:1])[0])
            records = devices.to_host(seeds[1 : 1 + 2 * seed_count]) if seed_count else np.empty(0, _INT32)
        order = records[::2].argsort()
        positions = np.stack(np.unravel_index(records[::2][order], shape), axis=1)
        return Seeds(positions, records[1::2][order].view(_FLOAT32))

    def read_windows(self, windows: np.ndarray) -> list[WindowStack]:
        """Copy windows to the host in one transfer, and stack consecutive ones of equal shape.

        Each row of `windows` is an image index, top, left, height and width.
        """
        backend, dtype = self.backend, self.backend.dtype(self.pixels)
        offsets = np.append(0, np.cumsum(windows[:, 3] * windows[:, 4]))
        pixel_count, words_per_pixel = int(offsets[-1]), 2 if dtype.kind == "c" else 1
        if not pixel_count:
            return []
        pixel_bytes = pixel_count * dtype.itemsize
        word = np.dtype(f"u{dtype.itemsize // words_per_pixel}")
        kernel = build_program(
            ("gather_windows",), WORD=word, WORDS_PER_PIXEL=words_per_pixel, THREADS=_THREADS
        )
        blocks_per_window = -(-int(windows[:, 3].max()) // (8 * _WARPS))
        with backend.active():
            table = backend.adopt(np.ascontiguousarray(np.column_stack([windows, offsets[:-1]]), np.int64))
            buffer = backend.empty((pixel_bytes + (0 if self.valid is None else pixel_count),), _UINT8)
            fields = self._describe_inputs() | {
                "windows": backend.get_address(table),
                "out_pixels": backend.get_address(buffer),
                "out_mask": backend.get_address(buffer) + pixel_bytes,
                "blocks_per_window": blocks_per_window,
            }
            grid_size = len(windows) * blocks_per_window
            backend.launch_kernel(
                kernel, "gather_windows", grid_size, _THREADS, 0, kernel.pack_params(fields)
            )
            received = devices.to_host(buffer)

        pixels, valid = received[:pixel_bytes].view(dtype), received[pixel_bytes:].view(bool)
        shape_changes = np.flatnonzero(np.diff(windows[:, 3:], axis=0).any(axis=1)) + 1
        stacks: list[WindowStack] = []
        for start, stop in itertools.pairwise([0, *shape_changes.tolist(), len(windows)]):
            span, shape = slice(offsets[start], offsets[stop]), (stop - start, *windows[start, 3:])
            stacks.append((pixels[span].reshape(shape), valid[span].reshape(shape) if valid.size else None))
        return stacks

    def _describe_inputs(self) -> Fields:
        def describe_stack(array: Array) -> Stack:
            return (
                NO_STACK
                if array is None
                else (self.backend.get_address(array), *self.backend.get_strides(array))
            )

        return {"pixels": describe_stack(self.pixels), "mask": describe_stack(self.valid)}
