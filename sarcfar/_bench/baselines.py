"""The fastest MCFAR that other libraries allow, on amplitudes. Each factory returns a call of no arguments.

Only torch's counts the cells at borders or takes a mask, so masks are compared in the interior.
"""

import importlib
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from sarcfar._base.arrays import Array, get_numpy_dtype
from sarcfar._base.devices import to_host
from sarcfar._core.settings import CfarSettings

Call = Callable[[], Array]
ImageFunction = Callable[[np.ndarray, np.ndarray], object]

PFA = 0.04
CROSS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)


def compute_ring_sizes(guard: int, train: int) -> tuple[int, int, int]:
    """The sides of the outer and guard boxes, and the cells between them."""
    outer, inner = 2 * (guard + train) + 1, 2 * guard + 1
    return outer, inner, outer**2 - inner**2


def compute_sum_multiplier(cell_count: int) -> float:
    """The multiplier of the ring's sum."""
    return PFA ** (-1 / cell_count) - 1


def is_equal_in_interior(actual: Array, expected: Array, margin: int, tolerance: float = 0.002) -> bool:
    """Whether the masks differ, inside `margin`, in at most a fraction `tolerance` of the set pixels."""
    actual, expected = (
        to_host(mask)[..., margin:-margin, margin:-margin] != 0 for mask in (actual, expected)
    )
    return bool((actual != expected).sum() <= tolerance * expected.sum() + 2)


def create_per_image_call(
    images: np.ndarray, dtype: DTypeLike, process_image: ImageFunction, padding: int = 0, reuse: bool = False
) -> Call:
    """Call ``step(image, out)`` on each image; `out` has `padding` more rows and columns in front."""
    shape = (*images.shape[:-2], images.shape[-2] + padding, images.shape[-1] + padding)
    buffer = np.empty(shape, dtype) if reuse else None

    def compute_result() -> np.ndarray:
        out = np.empty(shape, dtype) if buffer is None else buffer
        if images.ndim == 2:
            process_image(images, out)
        else:
            for image, image_out in zip(images, out, strict=True):
                process_image(image, image_out)
        return out[..., padding:, padding:] if padding else out

    return compute_result


class OpenCvRings:
    """Cell averaging on two box filters, in float32 buffers that are used again for every image."""

    def __init__(self, shape: tuple[int, ...], guard: int, train: int) -> None:
        self.cv2 = importlib.import_module("cv2")
        self.outer, self.inner, self.cell_count = compute_ring_sizes(guard, train)
        self.outer_sums, self.scratch = np.empty((2, *shape[-2:]), "float32")

    def compute_sums(self, image: np.ndarray) -> np.ndarray:
        cv2 = self.cv2
        cv2.sqrBoxFilter(image, cv2.CV_32F, (self.outer, self.outer), self.outer_sums, normalize=False)
        cv2.sqrBoxFilter(image, cv2.CV_32F, (self.inner, self.inner), self.scratch, normalize=False)
        return cv2.subtract(self.outer_sums, self.scratch, self.outer_sums)

    def compute_mask(self, image: np.ndarray, out: np.ndarray) -> np.ndarray:
        cv2, sums = self.cv2, self.compute_sums(image)
        cv2.multiply(image, image, self.scratch, 1 / compute_sum_multiplier(self.cell_count), cv2.CV_32F)
        return cv2.compare(self.scratch, sums, cv2.CMP_GT, out)


def create_opencv_mcfar(images: np.ndarray, guard: int, train: int) -> Call:
    rings, cross = OpenCvRings(images.shape, guard, train), CROSS.astype("uint8")
    cv2, (mask, opened) = rings.cv2, np.empty((2, *images.shape[-2:]), "uint8")

    def process_image(image: np.ndarray, out: np.ndarray) -> None:
        cv2.morphologyEx(rings.compute_mask(image, mask), cv2.MORPH_OPEN, cross, opened)
        cv2.morphologyEx(opened, cv2.MORPH_CLOSE, cross, out)

    return create_per_image_call(images, "uint8", process_image, reuse=True)


def create_scipy_mcfar(images: np.ndarray, guard: int, train: int) -> Call:
    from scipy import ndimage

    outer, inner, cell_count = compute_ring_sizes(guard, train)

    def process_image(image: np.ndarray, out: np.ndarray) -> None:
        power = np.square(image, dtype="float32")
        outer_sums, guard_sums = (ndimage.uniform_filter(power, side) * side**2 for side in (outer, inner))
        opened = ndimage.binary_opening(
            power > (outer_sums - guard_sums) * compute_sum_multiplier(cell_count), CROSS
        )
        ndimage.binary_closing(opened, CROSS, output=out)

    return create_per_image_call(images, bool, process_image, reuse=True)


def create_cupyx_mcfar(images: Array, guard: int, train: int) -> Call:
    cupy, signal, ndimage = map(importlib.import_module, ("cupy", "cupyx.signal", "cupyx.scipy.ndimage"))
    cross = cupy.asarray(CROSS[(None,) * (images.ndim - 2)])

    def compute_result() -> Array:
        power = cupy.square(images, dtype="float32")
        stack = power.reshape(-1, *power.shape[-2:])
        masks = [signal.ca_cfar(image, (guard, guard), (train, train), PFA)[1] for image in stack]
        mask = cupy.stack(masks) if images.ndim > 2 else masks[0]
        return ndimage.binary_closing(ndimage.binary_opening(mask, cross), cross)

    return compute_result


def create_torch_mcfar(images: Array, guard: int, train: int, radius: int = 1) -> Call:
    """The formulation in plain torch operations, which also serves ONNX and other vendors' GPUs."""
    from sarcfar._core.torch import portable

    settings = CfarSettings("mcfar", PFA, guard, train, "amplitude", 1, "ca", "rayleigh", 0.75, None, None)
    settings = settings._replace(open_radius=radius, close_radius=radius)
    job, _ = settings.plan(get_numpy_dtype(images), tuple(images.shape))
    return lambda: portable.compute_cfar(job, images)  # type: ignore[arg-type]


def create_kornia_mcfar(images: Array, guard: int, train: int) -> Call:
    """torch's CFAR with kornia's morphology."""
    torch, morphology = map(importlib.import_module, ("torch", "kornia.morphology"))
    cfar, cross = (
        create_torch_mcfar(images, guard, train, radius=0),
        torch.from_numpy(CROSS).float().to(images.device),
    )

    def compute_result() -> Array:
        mask = cfar().reshape(-1, 1, *images.shape[-2:]).float()
        return morphology.closing(morphology.opening(mask, cross), cross).reshape(images.shape) > 0.5

    return compute_result


def create_uniform_filter_mcfar(images: Array, guard: int, train: int) -> Call:
    """Two float32 box filters of ``cupyx.scipy.ndimage``, and its binary morphology."""
    cupy, ndimage = map(importlib.import_module, ("cupy", "cupyx.scipy.ndimage"))
    outer_side, guard_side, cell_count = compute_ring_sizes(guard, train)
    batch_sides, factor = (1,) * (images.ndim - 2), compute_sum_multiplier(cell_count)
    cross = cupy.asarray(CROSS.reshape(*batch_sides, 3, 3))

    def compute_mask() -> Array:
        power = cupy.square(images, dtype="float32")
        outer_mean, guard_mean = (
            ndimage.uniform_filter(power, (*batch_sides, side, side)) for side in (outer_side, guard_side)
        )
        mask = power > outer_mean * (outer_side**2 * factor) - guard_mean * (guard_side**2 * factor)
        return ndimage.binary_closing(ndimage.binary_opening(mask, cross), cross)

    return compute_mask


def create_compiled_torch_mcfar(images: Array, guard: int, train: int) -> Call:
    """An integral image and boolean shifts under ``torch.compile``.

    8-bit images are summed in int32, whose overflow cancels in the differences; 16-bit ones in int64.
    """
    torch = importlib.import_module("torch")
    pad, (height, width) = torch.nn.functional.pad, images.shape[-2:]
    sum_type = torch.float64 if images.is_floating_point() else torch.int64
    sum_type = torch.int32 if images.dtype == torch.uint8 else sum_type
    outer_radius, factor = guard + train, compute_sum_multiplier(compute_ring_sizes(guard, train)[2])

    def sum_boxes(integral: Array, radius: int) -> Array:
        starts = outer_radius - radius, outer_radius + radius + 1
        (a, b), (c, d) = ([integral[..., y : y + height, x : x + width] for x in starts] for y in starts)
        return d - b - c + a

    def combine_neighbors(mask: Array, combine: Callable[[Array, Array], Array]) -> Array:
        padded = pad(mask, (1, 1, 1, 1))
        for y, x in ((0, 1), (2, 1), (1, 0), (1, 2)):
            mask = combine(mask, padded[..., y : y + height, x : x + width])
        return mask

    def compute_mask(pixels: Array) -> Array:
        power = pixels.to(sum_type).square()
        padded = pad(power, (outer_radius + 1, outer_radius) * 2)
        integral = padded.cumsum(-1, dtype=sum_type).cumsum(-2, dtype=sum_type)
        mask = power > (sum_boxes(integral, outer_radius) - sum_boxes(integral, guard)) * factor
        for combine in (torch.logical_and, torch.logical_or, torch.logical_or, torch.logical_and):
            mask = combine_neighbors(mask, combine)
        return mask

    torch.compiler.reset()  # Each shape and type is a recompilation, and torch allows only a few.
    compiled = torch.compile(compute_mask, dynamic=False, fullgraph=True)
    return lambda: compiled(images)
