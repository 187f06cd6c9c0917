"""`detect`: ship detection in an array or a batch of arrays."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from sarcfar._base import devices, tiles
from sarcfar._base.arrays import Array, check_broadcast, get_numpy_dtype, is_instance, unwrap_data_array
from sarcfar._base.pixels import Nodata, PixelFormat
from sarcfar._base.threads import get_threads, run_parallel
from sarcfar._core.axes import Axes
from sarcfar._objects import device_search
from sarcfar._objects.background import Levels
from sarcfar._objects.band import Band
from sarcfar._objects.detection import Detection
from sarcfar._objects.device import DeviceStack, is_on_gpu
from sarcfar._objects.finder import Criteria, ShipFinder
from sarcfar._objects.grid import PixelSize, check_pixel_size
from sarcfar._objects.layer import Layer

Ships = list[Any]
"""`Detection`s, in lists with one level of nesting per batch axis."""

_TILE_SIZE = (1024, 4096)
_MAX_CHIP_PIXELS = 1 << 18  # an image up to this size is searched without tiling
_TASK_PIXELS = 1 << 19  # per stack of chips, so that its workspace stays in the cache
# A Dask array up to this size is computed whole, since each tile would recompute its neighbours' chunks.
_MAX_COMPUTED_BYTES = 1 << 28


def detect(
    image: Array,
    *,
    scale: str | None = None,
    pixel_size: float | tuple[float, float] | None = None,
    valid: Array = None,
    nodata: Nodata = "auto",
    pfa: float = 1e-6,
    guard: float | None = None,
    train: float | None = None,
    looks: float | None = None,
    min_length: float = 0.0,
    max_length: float | None = None,
    min_contrast_db: float = 0.0,
    keep_rejected: bool = False,
    device: str = "cpu",
) -> Ships:
    """Find and measure the ships in an image, sorted by row. The list is empty if there are none.

    Parameters
    ----------
    image : (..., H, W) array
        Of any type and dtype that `cfar` takes. A CuPy array or a CUDA tensor is prescreened on its GPU,
        and only windows around candidates are copied to the host. Leading axes are a batch, which gives
        the same result as a loop over its images, and is much faster if they are small.
    scale, valid, nodata
        As for `cfar`. Mark land False in `valid`.
    pixel_size : float or (rows, cols), optional
        In metres. With it, the lengths among these arguments are metres; without it, pixels.
    pfa : float
        The false-alarm rate of the CFAR prescreen. Its false alarms rarely become detections, since an
        object must also be significant as a whole.
    guard, train : float, optional
        Widths of the guard box and of the training ring, per side: 400 and 200 m, or 96 and 32 pixels.
    looks : float, optional
        The equivalent number of looks; estimated from the image by default.
    min_length, max_length, min_contrast_db : float
        Report only the ships within these limits.
    keep_rejected : bool
        Also report sidelobes, wakes, clutter and objects over 450 m, with the reason in their `flags`.
    device : {"cpu", "auto", "cuda", "cuda:N"}
        Where the prescreen of a host array runs.

    Returns
    -------
    list of `Detection`
        For a batch, a list of these for each image, nested like the leading axes.

    Examples
    --------
    >>> import numpy as np, sarcfar
    >>> power = np.ones((100, 120), np.float32)
    >>> power[40:44, 30:50] = 1000
    >>> (ship,) = sarcfar.detect(power, scale="intensity", pixel_size=10)
    >>> ship.box, round(ship.length_m), round(ship.width_m)
    ((30.0, 40.0, 50.0, 44.0), 200, 40)
    >>> [len(ships) for ships in sarcfar.detect(np.stack([power, 0 * power + 1]), scale="intensity")]
    [1, 0]
    """
    criteria = Criteria(pfa, guard, train, looks, min_length, max_length, min_contrast_db)
    image, valid = map(_to_sliceable, unwrap_data_array(image, valid))
    if image.ndim < 2:
        raise ValueError(f"image must have shape (..., H, W), got {tuple(image.shape)}")
    if image.ndim > 2:
        Axes.from_shape(tuple(image.shape))  # rejects a colour image
    on_gpu = is_on_gpu(image) and 0 not in image.shape
    if on_gpu or isinstance(image, np.ndarray):
        dtype = get_numpy_dtype(image)
    else:
        dtype = _to_host(image[(slice(1),) * image.ndim]).dtype
    pixel_format = PixelFormat.from_dtype(dtype, scale, nodata)
    if valid is not None and valid.shape != image.shape:
        check_broadcast(tuple(valid.shape), tuple(image.shape))
        valid = valid if on_gpu else np.broadcast_to(_to_host(valid), image.shape)
    request = _Request(
        dtype, scale, pixel_format, tuple(image.shape[-2:]), check_pixel_size(pixel_size), criteria, device
    )
    return (_detect_on_gpu if on_gpu else _detect_on_host)(image, valid, request, keep_rejected)


class _Request(NamedTuple):
    """The validated arguments of `detect`. `shape` is that of one image."""

    dtype: np.dtype
    scale: str | None
    pixel_format: PixelFormat
    shape: tiles.Pair
    pixel_size: PixelSize | None
    criteria: Criteria
    device: str

    def create_finder(self, layers: list[Layer]) -> ShipFinder:
        return ShipFinder(layers, self.shape, self.pixel_size, self.criteria, self.device)


def _detect_on_gpu(image: Array, valid: Array, request: _Request, keep_rejected: bool) -> Ships:
    valid = valid if valid is None or is_on_gpu(valid) else _to_host(valid)
    stack, ships = DeviceStack.from_array(image, valid, request.pixel_format), Ships()
    if math.prod(request.shape) <= _MAX_CHIP_PIXELS:
        ships = device_search.detect_in_chips(stack, *_get_chip_finder(request), keep_rejected)
    else:
        for index in range(len(stack.pixels)):
            single = stack.crop(slice(index, index + 1))
            layer = Layer.survey(request.dtype, request.scale, device_search.read_sample_patches(single))
            finder = request.create_finder([layer])
            candidates = device_search.find_image_candidates(single, finder, layer.levels)
            ships.append(_merge_candidates(finder, candidates, keep_rejected))
    for length in reversed(image.shape[:-2]):
        ships = [ships[start : start + length] for start in range(0, len(ships), length)]
    return ships[0]


def _detect_on_host(image: Array, valid: Array, request: _Request, keep_rejected: bool) -> Ships:
    batch_shape, pixel_count = image.shape[:-2], math.prod(request.shape)

    def read_band(index: tuple[int | slice | None, ...]) -> Band:
        pixels, valid_mask = _to_host(image[index]), None if valid is None else _to_host(valid[index])
        if isinstance(pixels, np.ma.MaskedArray):
            valid_mask = ~np.ma.getmaskarray(pixels) & (True if valid_mask is None else valid_mask)
        return Band.of(np.asarray(pixels), valid_mask, request.pixel_format)

    def search_image(index: tuple[int, ...]) -> list[Detection]:
        windows = tiles.select_sample_windows(tiles.Window.from_shape(request.shape))
        patches = (read_band(index + window.slices) for window in windows)
        finder = request.create_finder([Layer.survey(request.dtype, request.scale, patches)])
        candidates: list[np.ndarray] = []
        run_parallel(
            lambda tile: candidates.append(finder.find(read_band(index + tile.outer.slices), tile, 0)),
            tiles.split_into_tiles(request.shape, _TILE_SIZE, finder.halo, finder.step),
            get_threads(),
        )
        return _merge_candidates(finder, candidates, keep_rejected)

    def search_chips(index: tuple[int, ...]) -> list[list[Detection]]:
        (finder, levels), chip_count = _get_chip_finder(request), batch_shape[-1] if batch_shape else 1
        ships: list[list[Detection]] = [[] for _ in range(chip_count)]

        def search_slice(span: slice) -> None:
            chips = read_band((*index, span if batch_shape else None))
            ships[span] = finder.merge_chips(
                finder.find_in_chips(chips, levels), len(chips.pixels), keep_rejected
            )

        step = _TASK_PIXELS // pixel_count
        run_parallel(search_slice, [slice(k, k + step) for k in range(0, chip_count, step)], get_threads())
        return ships

    def search_batch(index: tuple[int, ...]) -> Ships:
        """Return the ships of the images whose batch index starts with `index`."""
        remaining_axes = len(batch_shape) - len(index)
        if remaining_axes <= 1 and 0 < pixel_count <= _MAX_CHIP_PIXELS:
            return search_chips(index) if batch_shape else search_chips(index)[0]
        if remaining_axes:
            return [search_batch((*index, k)) for k in range(batch_shape[len(index)])]
        return search_image(index)

    return search_batch(())


def _merge_candidates(
    finder: ShipFinder, candidates: list[np.ndarray], keep_rejected: bool
) -> list[Detection]:
    detections = filter(finder.criteria.admit, (result.detection for result in finder.merge(candidates)))
    return [detection for detection in detections if keep_rejected or not detection.flags]


@functools.lru_cache(maxsize=16)
def _get_chip_finder(request: _Request) -> tuple[ShipFinder, Levels]:
    """Cached, since creating these would take 10% of the time of a loop over chips."""
    return request.create_finder([]), Layer.survey(request.dtype, request.scale, ()).levels


def _to_sliceable(array: Array) -> Array:
    if is_instance(array, "dask.array", "Array") and array.nbytes <= _MAX_COMPUTED_BYTES:
        return array.compute()
    return array if array is None or hasattr(array, "shape") else np.asarray(array)


def _to_host(array: Array) -> np.ndarray:
    """Unlike `np.asarray`, this preserves the mask of a masked array, also in a Dask array's chunks."""
    array = array.compute() if is_instance(array, "dask.array", "Array") else array
    return array if isinstance(array, np.ndarray) else devices.to_host(array)
