"""The fastest pipelines that other libraries allow. Each factory returns a function of no arguments.

Those for MCFAR are in the package, for `sarcfar bench`. None counts cells at borders or takes a mask, so
their answers are compared in the interior only.
"""

import numpy as np
import pytest
from scipy import ndimage

from sarcfar._base import devices
from sarcfar._bench import baselines
from sarcfar._bench.baselines import (
    CROSS,
    PFA,
    compute_ring_sizes,
    compute_sum_multiplier,
    create_per_image_call,
    create_scipy_mcfar,
    create_torch_mcfar,
)
from sarcfar._bench.formatting import format_shape

__all__ = [
    "CROSS",
    "PFA",
    "compute_ring_sizes",
    "create_per_image_call",
    "create_scipy_mcfar",
    "create_torch_mcfar",
    "format_shape",
]


def assert_masks_agree(actual, expected, margin, tolerance=0.002):
    assert devices.to_host(expected)[..., margin:-margin, margin:-margin].any()
    assert baselines.is_equal_in_interior(actual, expected, margin, tolerance)


def _require_module(module, factory):
    return lambda *arguments: pytest.importorskip(module) and factory(*arguments)


create_opencv_mcfar = _require_module("cv2", baselines.create_opencv_mcfar)
create_cupyx_mcfar = _require_module("cupyx.signal", baselines.create_cupyx_mcfar)
create_uniform_filter_mcfar = _require_module("cupyx.scipy.ndimage", baselines.create_uniform_filter_mcfar)
create_compiled_torch_mcfar = _require_module("torch", baselines.create_compiled_torch_mcfar)
create_kornia_mcfar = _require_module("kornia", baselines.create_kornia_mcfar)
_create_opencv_rings = _require_module("cv2", baselines.OpenCvRings)


def create_opencv_cfar(images, guard, train):
    return create_per_image_call(
        images, "uint8", _create_opencv_rings(images.shape, guard, train).compute_mask, reuse=True
    )


def create_opencv_threshold(images, guard, train):
    rings = _create_opencv_rings(images.shape, guard, train)
    sqrt, factor = rings.cv2.sqrt, compute_sum_multiplier(rings.cell_count)
    return create_per_image_call(
        images, "float32", lambda x, out: sqrt(np.multiply(rings.compute_sums(x), factor, out), out)
    )


def _create_opencv_sums(images, call, padding=0):
    """OpenCV takes complex values as two channels."""
    if images.dtype.kind != "c":
        return create_per_image_call(images, "float64", call, padding)
    return create_per_image_call(
        images,
        "complex128",
        lambda *arrays: call(*(x[..., None].view(x.real.dtype) for x in arrays)),
        padding,
    )


def create_opencv_window_sum(images, radius):
    cv2, box = pytest.importorskip("cv2"), (2 * radius + 1,) * 2
    options = {"normalize": False, "borderType": cv2.BORDER_CONSTANT}
    return _create_opencv_sums(
        images, lambda image, out: cv2.boxFilter(image, cv2.CV_64F, box, out, **options)
    )


def create_opencv_integral_image(images):
    cv2 = pytest.importorskip("cv2")
    return _create_opencv_sums(images, lambda image, out: cv2.integral(image, out, cv2.CV_64F), 1)


def create_opencv_two_parameter_cfar(image, guard, train, rule, clutter):
    """A two-parameter rule on four box filters, with the multipliers of sarcfar's `rule` for a whole ring."""
    cv2 = pytest.importorskip("cv2")
    outer, inner, cell_count = compute_ring_sizes(guard, train)
    values, mean, std, scratch = np.empty((4, *image.shape), "float32")
    mask = np.empty(image.shape, "uint8")
    multipliers = np.float32(
        [[np.interp(rule.node[-1], range(len(rule.grid)), column) for column in rule.grid.T]]
    )
    multipliers *= rule.table[-1]
    zeros = np.zeros(image.shape, "float32")

    def compute_mask():
        source = image
        if clutter == "k":
            source = cv2.multiply(image, image, values)
        elif clutter != "gaussian":
            source = cv2.log(image, values)
        for box, out in ((cv2.boxFilter, mean), (cv2.sqrBoxFilter, std)):
            box(source, cv2.CV_32F, (outer, outer), out, normalize=False)
            box(source, cv2.CV_32F, (inner, inner), scratch, normalize=False)
            cv2.addWeighted(out, 1 / cell_count, scratch, -1 / cell_count, 0, out)
        cv2.sqrt(cv2.subtract(std, cv2.multiply(mean, mean, scratch), std), std)
        if clutter == "k":
            cv2.remap(
                multipliers,
                cv2.divide(std, mean, std, 128),
                zeros,
                cv2.INTER_LINEAR,
                scratch,
                cv2.BORDER_REPLICATE,
            )
            cv2.multiply(scratch, mean, scratch)
        else:
            cv2.scaleAdd(std, rule.table[-1], mean, scratch)
        return cv2.compare(source, scratch, cv2.CMP_GT, mask)

    return compute_mask


def create_scipy_os_cfar(image, guard, train, rule):
    outer, inner, cell_count = compute_ring_sizes(guard, train)
    ring = np.pad(np.zeros((inner, inner), bool), (outer - inner) // 2, constant_values=True)

    def compute_mask():
        power = np.square(image)
        return power > rule.table[cell_count] * ndimage.rank_filter(
            power, int(rule.node[cell_count]) - 1, footprint=ring
        )

    return compute_mask
