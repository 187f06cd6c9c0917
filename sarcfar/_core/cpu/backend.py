"""The backend for NumPy arrays and torch's CPU tensors."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np

from sarcfar._base.arrays import Array, is_instance
from sarcfar._base.devices import to_host
from sarcfar._base.threads import get_threads, run_parallel
from sarcfar._core.cpu import box_sums, detection, direct, packed_masks, tiles
from sarcfar._core.cpu.rows import to_contiguous_rows
from sarcfar._core.cpu.selection import Kernel, select_kernel
from sarcfar._core.cpu.tiles import TileSize
from sarcfar._core.operations import Cfar, Morphology

_NO_CONTEXT = contextlib.nullcontext()

# Keyed by the kernel's workspace bytes per pixel; morphology needs almost none.
_TILES = {
    0: TileSize(8192, 2**22, 400_000),
    1: TileSize(2048, 2**20, 100_000),
    2: TileSize(1152, 2**19, 50_000),
    4: TileSize(1024, 2**19, 50_000),
    8: TileSize(1024, 2**18, 25_000),
}
# Keyed by the pixel's size in bytes. The fused kernel buffers only a window's height of rows.
_AVERAGING_TILES = {
    1: TileSize(1344, 2**20, 120_000),
    2: TileSize(1024, 2**20, 70_000),
    4: TileSize(1024, 2**20, 55_000),
}
# Keyed by the sum's `dtype.kind`. Writing the result dominates, and is fastest in whole rows; but float sums
# buffer a window's height of rows, which must fit the cache.
_SUM_TILES = {
    "i": TileSize(8192, 2**20, 100_000),
    "u": TileSize(8192, 2**20, 100_000),
    "f": TileSize(2048, 2**20, 100_000),
    "c": TileSize(1024, 2**18, 25_000),
}


class CpuBackend:
    """The `Backend` for host memory. It operates on NumPy views of its arrays."""

    empty = staticmethod(np.empty)
    broadcast = staticmethod(np.broadcast_to)
    overlaps = staticmethod(np.shares_memory)

    def active(self) -> contextlib.AbstractContextManager[None]:
        return _NO_CONTEXT

    def adopt(self, array: Array) -> np.ndarray:
        if type(array) is np.ndarray:
            return array
        if getattr(array, "is_cuda", False) or is_instance(array, "cupy", "ndarray"):
            raise ValueError("valid is on a GPU, but the image is not; put both on one device")
        return to_host(array)

    def dtype(self, array: np.ndarray) -> np.dtype:
        return array.dtype

    def like(self, result: np.ndarray, image: Array) -> Array:
        return sys.modules["torch"].from_numpy(result) if is_instance(image, "torch", "Tensor") else result

    def can_write(self, out: Array) -> bool:
        return (
            out.flags.writeable
            if isinstance(out, np.ndarray)
            else is_instance(out, "torch", "Tensor") and out.is_cpu and out.element_size() != 2
        )

    def is_dense(self, array: np.ndarray) -> bool:
        return array.flags.c_contiguous

    def cfar(self, job: Cfar, image: np.ndarray, valid: np.ndarray | None, out: np.ndarray) -> None:
        if len(image) == 1 and valid is None and not job.halo[0]:  # The rows are profiles.
            job_indices = np.zeros(image.shape[1], np.int64)
            unprocessed = self.run_cfar_per_image(
                [job], job_indices, (False, False), image.swapaxes(0, 1), out.swapaxes(0, 1)
            )
            if not len(unprocessed):
                return
            rows = slice(unprocessed[0], unprocessed[-1] + 1)
            image, out = image[:, rows], out[:, rows]
        run_tile = functools.partial(detection.run_tile, job, image, valid, out)
        _run_tiled(run_tile, image, job.halo, _select_tile_size(job))

    def run_cfar_per_image(
        self,
        jobs: Sequence[Cfar],
        job_indices: np.ndarray,
        wrap: tuple[bool, bool],
        image: np.ndarray,
        out: np.ndarray,
    ) -> np.ndarray:
        """Run ``jobs[job_indices[i]]`` on image i with the direct kernel. Returns the unprocessed indices."""
        if select_kernel(jobs[0], image.shape, wraps=any(wrap)) is not Kernel.DIRECT:
            return np.arange(len(image))
        return direct.write_masks(jobs, job_indices, wrap, image, out)

    def morphology(self, job: Morphology, mask: np.ndarray, out: np.ndarray) -> None:
        def run_tile(tile: tiles.TileSlices) -> None:
            pixels = mask[tile.source]
            pixels = pixels.view(np.uint8) if pixels.itemsize == 1 else pixels != 0
            workspace = packed_masks.plan_layout(*pixels.shape, job.steps).get_workspace()
            pixels, target = to_contiguous_rows(pixels, np.uint8), out[tile.target].view(np.uint8)
            packed_masks.write_morphology(pixels, workspace, tile.top, tile.left, target)

        _run_tiled(run_tile, mask, job.halo, _TILES[0])

    def window_sum(self, image: np.ndarray, radius: tuple[int, int], out: np.ndarray) -> None:
        radius = min(radius[0], image.shape[1] - 1), min(radius[1], image.shape[2] - 1)
        run_tile = functools.partial(box_sums.write_window_sums, image, radius, out)
        _run_tiled(run_tile, image, radius, _SUM_TILES[out.dtype.kind])

    def integral_image(self, image: np.ndarray, out: np.ndarray) -> None:
        box_sums.write_integral_image(image, out, get_threads())


def _select_tile_size(job: Cfar) -> TileSize:
    if select_kernel(job, None) is Kernel.FUSED:
        return _AVERAGING_TILES[job.pixel_type.itemsize]
    if job.result_type.kind != "b":
        return _TILES[8]
    return _TILES[(job.pixel_type if job.pixel_type.kind == "u" else job.sum_type).itemsize]


def _run_tiled(
    run_tile: Callable[[tiles.TileSlices], None], image: np.ndarray, halo: tuple[int, int], size: TileSize
) -> None:
    # `get_threads` costs a tenth of a small call.
    thread_count = get_threads() if image.size > size.pixels_per_wakeup else 1
    run_parallel(run_tile, tiles.split_into_tiles(image.shape, halo, thread_count, size), thread_count)
