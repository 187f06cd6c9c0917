"""The validated jobs that make one kernel call on a stack of shape (N, H, W), and the kernel interface."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sarcfar._base import codes
from sarcfar._base.arrays import Array
from sarcfar._base.pixels import PixelFormat, get_real_dtype
from sarcfar._core import footprints
from sarcfar._core.clutter import Rule
from sarcfar._core.window import Ring

_BOOL = np.dtype(bool)

# The float32 rounding error grows with the number of terms; up to this half-width it is well below 1e-5.
_MAX_FLOAT32_RADIUS = 128


class Kernels(Protocol):
    """The four kernels of a backend.

    They take stacks of shape (N, H, W) with no zero dimension. Inputs may have any strides; `out` is
    C-contiguous.
    """

    def cfar(self, job: "Cfar", image: Array, valid: Array, out: Array, /) -> None:
        """Write the mask or the thresholds of `job` to `out`. `valid` is a boolean stack, or None."""

    def morphology(self, job: "Morphology", mask: Array, out: Array, /) -> None:
        """Apply ``job.steps`` to the non-zero pixels of `mask`."""

    def window_sum(self, image: Array, radius: tuple[int, int], out: Array, /) -> None:
        """Write the sum of the box of half-width `radius` around each pixel."""

    def integral_image(self, image: Array, out: Array, /) -> None:
        """Write the cumulative sums along both axes."""


def _merge_profiles(halo: tuple[int, int], *stacks: Array) -> tuple[Array, ...]:
    """Reinterpret N one-row images as one N-row image, if the job's row `halo` is 0."""
    return tuple(stack if stack is None or halo[0] else stack.swapaxes(0, 1) for stack in stacks)


@dataclass(frozen=True, eq=False)
class Cfar:
    """A CFAR job: the detection mask followed by morphology, or the thresholds."""

    ring: Ring
    rule: Rule
    pixel_format: PixelFormat
    steps: footprints.Steps
    pixel_type: np.dtype
    """The kernels' input dtype: uint8, uint16, float32 or float64."""
    sum_type: np.dtype
    """The kernels' accumulator dtype."""
    result_type: np.dtype
    halo: tuple[int, int]
    tolerance: float
    """The relative error allowed in ring sums; far smaller for integer images, so that backends agree."""

    @classmethod
    def from_dtype(
        cls,
        dtype: np.dtype,
        ring: Ring,
        rule: Rule,
        pixel_format: PixelFormat,
        steps: footprints.Steps | None,
    ) -> "Cfar":
        """Select the kernels' dtypes for an image of `dtype`. `steps` of None selects thresholds."""
        pixel_type = get_real_dtype(dtype)
        sum_type: np.dtype = np.dtype(np.float64)
        is_small_unsigned = dtype.kind in "bu" and dtype.itemsize <= 2
        if rule.statistic in (codes.MEAN, codes.GREATEST, codes.SMALLEST):
            if is_small_unsigned and pixel_format.scale == codes.AMPLITUDE:
                fits_uint32 = dtype.itemsize == 1 and ring.cells * 255**2 < 2**32
                pixel_type = np.dtype(np.uint8 if fits_uint32 else np.uint16)
                sum_type = np.dtype(np.uint32 if fits_uint32 else np.int64)
            elif dtype.kind in "fc" and max(ring) <= _MAX_FLOAT32_RADIUS:
                sum_type = pixel_type
        rows, cols = footprints.get_halo(steps or ())
        result_type = get_real_dtype(dtype) if steps is None else _BOOL
        halo = ring.outer_rows + rows, ring.outer_cols + cols
        return cls(
            ring,
            rule,
            pixel_format,
            steps or (),
            pixel_type,
            sum_type,
            result_type,
            halo,
            2e-6 if dtype.kind in "fc" else 1e-10,
        )

    def run(self, kernels: Kernels, image: Array, valid: Array, out: Array) -> None:
        if image.shape[1] == 1:
            image, valid, out = _merge_profiles(self.halo, image, valid, out)
        kernels.cfar(self, image, valid, out)


@dataclass(frozen=True)
class Morphology:
    """Steps of erosion and dilation on the non-zero pixels."""

    steps: footprints.Steps
    result_type = _BOOL
    pixel_format = None

    @property
    def halo(self) -> tuple[int, int]:
        return footprints.get_halo(self.steps)

    def run(self, kernels: Kernels, image: Array, valid: Array, out: Array) -> None:
        if image.shape[1] == 1:
            image, out = _merge_profiles(self.halo, image, out)
        kernels.morphology(self, image, out)


@dataclass(frozen=True)
class Sums:
    """Box sums with the half-width `reach`, or the integral image if that is None."""

    result_type: np.dtype
    halo: tuple[int, int] | None
    pixel_format = None

    @classmethod
    def from_dtype(cls, radius: tuple[int, int] | None, dtype: np.dtype) -> "Sums":
        sum_type = {"f": "f8", "c": "c16"}.get(
            dtype.kind, "u8" if (dtype.kind, dtype.itemsize) == ("u", 8) else "i8"
        )
        return cls(np.dtype(sum_type), radius)

    def run(self, kernels: Kernels, image: Array, valid: Array, out: Array) -> None:
        if self.halo is None:
            kernels.integral_image(image, out)
        else:
            kernels.window_sum(image, self.halo, out)
