"""The choice among the CPU's CFAR kernels."""

import enum

import numpy as np

from sarcfar._base import codes
from sarcfar._core.cpu.fused.column_sums import MAX_RADIUS, MAX_WIDTH
from sarcfar._core.cpu.simd import LANES
from sarcfar._core.operations import Cfar

_DIRECT_MAX_ROWS, _DIRECT_MAX_COLS = 14, 64  # ring radii; beyond these, sliding sums are faster
_DIRECT_MAX_PIXELS, _DIRECT_MAX_WIDTH = 2**20, 2**16  # one thread processes a whole image

_FUSED_MAX_CELLS = 2**15  # below this, a ring's sum of squared uint8 values fits in int32
# For pixels wider than a byte, the general kernels are faster beyond these limits: with more cells the low
# part has so few bits that all clutter overflows it, and more rows overflow the cache.
_FUSED_MAX_WIDE_CELLS, _FUSED_MAX_WIDE_ROWS = 2**13, 62


class Kernel(enum.IntEnum):
    """The CFAR kernels, in fallback order."""

    DIRECT = enum.auto()
    FUSED = enum.auto()
    ORDERED = enum.auto()
    SLIDING = enum.auto()


def select_kernel(
    job: Cfar, shape: tuple[int, ...] | None, *, wraps: bool = False, first: Kernel = Kernel.DIRECT
) -> Kernel:
    """Return the fastest kernel, from `first` on, that supports `job` on a stack or tile of `shape`.

    A kernel may still reject the pixel values. The caller then selects again with a later `first`.

    ========== ================================================ ============================================
    Kernel     Supports                                         Rejects at run time
    ========== ================================================ ============================================
    DIRECT     cell-averaging masks of float32 profiles, or of  an image with no-data, zeros or powers near
               maps with an axis that `wraps`; no morphology    the limits of float32
    FUSED      cell-averaging masks of uint8, uint16, float32   floats that no quantization step represents
    ORDERED    the ordered statistic, which needs no ring sum   nothing
    SLIDING    every other rule, as masks or thresholds         floats whose quantization error may matter
    ========== ================================================ ============================================

    Floats that SLIDING rejects go to the last fallback, `general.block_sums`, which accepts any values.

    DIRECT takes whole images and no `valid` mask, so tiles start from FUSED. A `shape` of None means that
    the tiles are not planned yet, and skips the limits on their size.
    """
    if job.rule.statistic == codes.MEAN and job.result_type.kind == "b":
        if first is Kernel.DIRECT and shape is not None and _is_direct_supported(job, shape, wraps):
            return Kernel.DIRECT
        if first <= Kernel.FUSED and _is_fused_supported(job, shape):
            return Kernel.FUSED
    return Kernel.ORDERED if job.rule.statistic == codes.ORDERED else Kernel.SLIDING


def _is_direct_supported(job: Cfar, shape: tuple[int, ...], wraps: bool) -> bool:
    height, width = shape[-2:]
    return (
        (height == 1 or wraps)
        and job.sum_type == np.float32
        and not job.steps
        and job.ring.outer_rows <= _DIRECT_MAX_ROWS
        and job.ring.outer_cols <= _DIRECT_MAX_COLS
        and 2 * LANES <= width <= _DIRECT_MAX_WIDTH
        and height * width <= _DIRECT_MAX_PIXELS
    )


def _is_fused_supported(job: Cfar, shape: tuple[int, ...] | None) -> bool:
    if shape is not None and (
        shape[-1] > MAX_WIDTH or job.ring.clip_to_image(*shape[-2:]).outer_cols > MAX_RADIUS
    ):
        return False
    if job.pixel_type.itemsize == 1:
        return job.ring.cells < _FUSED_MAX_CELLS
    is_small = job.ring.cells < _FUSED_MAX_WIDE_CELLS and job.ring.outer_rows <= _FUSED_MAX_WIDE_ROWS
    return is_small and (job.pixel_type.kind == "u" or job.sum_type.itemsize == 4)
