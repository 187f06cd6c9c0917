"""The public estimators of the clutter model and of the equivalent number of looks."""

import math
import sys

import numpy as np

from sarcfar._base.arrays import (
    Array,
    check_broadcast,
    get_array_module,
    get_numpy_dtype,
    is_instance,
    to_valid_mask,
    unwrap_data_array,
)
from sarcfar._base.pixels import Nodata, PixelFormat, has_data
from sarcfar._core.array_dispatch import resolve_task_axes
from sarcfar._core.axes import Axes, Axis, AxisOrAxes, resolve_axis_names
from sarcfar._core.batching import BatchedCfar
from sarcfar._core.clutter import MAX_LOOKS, TEXTURED_DISTRIBUTIONS, ClutterModel, check_detector
from sarcfar._core.dispatch import get_valid_shape
from sarcfar._core.estimation.estimator import (
    MIN_SAMPLE_CELLS,
    check_not_decibels,
    measure_speckle,
    sample_power,
)
from sarcfar._core.estimation.sampling import MAX_BLOCK_ROWS, BlockGrid, build_grid, read_sample
from sarcfar._core.estimation.speckle import LOOKS, VALID
from sarcfar._core.settings import CfarSettings
from sarcfar._core.window import Cells

_SAMPLE_CELLS = 2**18
_DENSE_SAMPLE_FACTOR = 64  # the sample size factor for a scene that is almost entirely invalid
_MODEL_SAMPLE_CELLS = (2**20, 2**24)  # The second is for a scene that is almost entirely invalid.
_MODEL_CORRELATION_STEP = 0.02


def estimate_clutter(
    image: Array,
    *,
    scale: str | None = None,
    valid: Array = None,
    nodata: Nodata = "auto",
    axes: AxisOrAxes = None,
    channel_axis: Axis | None = None,
    clutter: str = "rayleigh",
    pfa: float = 1e-6,
    guard: Cells | None = None,
    train: Cells | None = None,
) -> ClutterModel:
    """Return what ``looks="auto"`` estimates, from a larger sample, as a model to pass as `looks`.

    A call with the model does no estimation and no device synchronization. It serves a stream of frames, the
    tiles of a scene and CUDA graphs.

    Parameters
    ----------
    image : array
        A batch is pooled into one model. Only the sampled rows and columns are read, or copied from a GPU.
    scale, valid, nodata, axes, channel_axis, clutter
        As for `cfar`. Use the same `axes`, `channel_axis` and `clutter` with the model.
    pfa, guard, train
        As for `cfar`. They matter only for profiles with a ring of under about 20 cells, where they set
        the model's `fade_correlation`.

    Returns
    -------
    ClutterModel
        It has one look if the image is too small or too smooth for an estimate.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> frames = np.random.default_rng(0).gamma(4, size=(10, 200, 200))
    >>> model = sarcfar.estimate_clutter(frames, scale="intensity")
    >>> round(model.looks)
    4
    >>> sarcfar.cfar(frames[0], scale="intensity", looks=model).shape
    (200, 200)
    """
    if isinstance(axes, tuple | list) and len(axes) > 2:
        raise ValueError(f"a ClutterModel describes one or two axes, got axes={axes!r}")
    arguments = (pfa, guard, train, scale, "auto", "ca", clutter, 0.75, None, nodata)
    settings = CfarSettings("cfar", *arguments, axes, False, channel_axis)
    if is_instance(image, "xarray", "DataArray"):
        settings = resolve_task_axes(settings, image)
    image, valid = unwrap_data_array(image, valid)
    image = image if hasattr(image, "shape") else np.asarray(image)
    shape = tuple(image.shape)
    operation, layout = settings.plan(get_numpy_dtype(image), shape)
    if 0 in shape:
        raise ValueError(f"image of shape {shape} has no pixels to estimate the clutter from")
    assert isinstance(operation, BatchedCfar)
    assert operation.estimator is not None
    if valid is not None:
        valid = to_valid_mask(valid)
        valid = valid.reshape(get_valid_shape(tuple(valid.shape), shape, layout))

    for cells in _MODEL_SAMPLE_CELLS:
        stack = _subsample_batch(image, shape, layout, cells)
        grid = build_grid(layout.get_image_shape(shape), cells // len(stack), MAX_BLOCK_ROWS)
        pixels = _concatenate_samples(stack, grid)
        valid_mask = has_data(pixels, operation.pixel_format)
        if valid is not None:
            valid_mask &= _concatenate_samples(_subsample_batch(valid, shape, layout, cells), grid)
        if valid_mask.mean() > 1 / 16 or math.prod(shape) <= cells:
            break
    if not valid_mask.any():
        raise ValueError("image has no valid pixels in the sample to estimate the clutter from")
    height, width = pixels.shape[-2:]
    tops, lefts = np.arange(0, height, grid.rows), np.arange(0, width, grid.cols)
    estimator = operation.estimator._replace(
        fits_tail=operation.rule_settings.uses_tail,
        correlation_step=_MODEL_CORRELATION_STEP,
        grids=(BlockGrid((height, width), grid.rows, grid.cols, tops, lefts),) * 3,
    )
    estimate = estimator.estimate_clutter(np.ma.getdata(pixels), valid_mask)[0]
    return estimator.decode_estimate(estimate.tolist()).to_model(layout.channel is not None)


def _concatenate_samples(stack: Array, grid: BlockGrid) -> np.ndarray:
    """Return a stack of one image, whose rows are the sampled rows of every image in `stack`."""
    sample = np.moveaxis(read_sample(stack, grid), 0, -3)
    return sample.reshape(1, *sample.shape[:-3], -1, sample.shape[-1])


def estimate_looks(
    image: Array,
    *,
    scale: str | None = None,
    valid: Array = None,
    nodata: Nodata = "auto",
    axes: AxisOrAxes = None,
    clutter: str = "rayleigh",
) -> float:
    """Return the equivalent number of looks, as ``looks="auto"`` does but from a larger sample.

    The estimate comes from the more uniform of many small blocks, so ships, land and changes in brightness
    have little effect on it.

    Parameters
    ----------
    image : array
        A batch gives one number. Only the sampled rows and columns are read, or copied from a GPU.
    scale, valid, nodata, axes
        As for `cfar`.
    clutter : str
        The clutter distribution. "k" and "g0" model texture separately, so the result is the looks of the
        speckle alone. For the others, texture as fine as speckle counts as speckle.

    Returns
    -------
    float
        Between 0.1 and 10,000.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> sea = np.random.default_rng(0).gamma(4.4, size=(500, 500))
    >>> round(sarcfar.estimate_looks(sea, scale="intensity"), 1)
    4.4
    """
    check_detector("ca", clutter)
    axes = resolve_axis_names(axes, image.dims) if is_instance(image, "xarray", "DataArray") else axes
    image, valid = unwrap_data_array(image, valid)
    image = image if hasattr(image, "shape") else np.asarray(image)
    shape = tuple(image.shape)
    layout, pixel_format = (
        Axes.from_shape(shape, axes),
        PixelFormat.from_dtype(get_numpy_dtype(image), scale, nodata),
    )
    if valid is not None:
        check_broadcast(tuple(valid.shape), shape)

    looks = math.nan
    for cells in (_SAMPLE_CELLS, _DENSE_SAMPLE_FACTOR * _SAMPLE_CELLS) if 0 not in shape else ():
        pixels = _subsample_batch(image, shape, layout, cells)
        valid_stack = None if valid is None else _subsample_batch(valid, shape, layout, cells)
        grid = build_grid(layout.get_image_shape(shape), cells // len(pixels))
        if not isinstance(pixels, np.ndarray):  # Read the sample only once.
            pixels = read_sample(pixels, grid)
            valid_stack = None if valid_stack is None else read_sample(valid_stack, grid)
            grid = grid.condensed
        measurements, suspect_count = measure_speckle(pixels, valid_stack, pixel_format, grid, pooled=True)
        if suspect_count:
            check_not_decibels(pixels, valid_stack, pixel_format, grid)
        looks = measurements[0, LOOKS]
        if measurements[0, VALID] > 1 / _DENSE_SAMPLE_FACTOR or math.prod(shape) <= cells:
            break
    if math.isnan(looks):
        raise ValueError("image has no small block with enough valid, varying pixels to estimate looks")
    if clutter in TEXTURED_DISTRIBUTIONS:
        from sarcfar._core.clutter.texture import separate_texture

        blocks = grid.to_blocks(sample_power(pixels, valid_stack, pixel_format, grid))
        looks = separate_texture(blocks.reshape(1, -1, blocks.shape[-1]), clutter)[0][0]
    return float(min(looks, MAX_LOOKS))


def _subsample_batch(array: Array, shape: tuple[int, ...], axes: Axes, cells: int) -> Array:
    """Return a stack of evenly spaced images of the batch, few enough to divide `cells` among them."""
    if tuple(array.shape) != shape:
        is_lazy = is_instance(array, "dask.array", "Array")
        array = (sys.modules["dask.array"] if is_lazy else get_array_module(array)).broadcast_to(array, shape)
    if axes.batch:
        max_images = cells // min(math.prod(axes.get_image_shape(shape)), MIN_SAMPLE_CELLS)
        steps = [1] * len(shape)
        while math.prod(sizes := [-(-shape[axis] // steps[axis]) for axis in axes.batch]) > max_images:
            longest = axes.batch[sizes.index(max(sizes))]
            steps[longest] += -(-steps[longest] // 2)
        array = array[tuple(slice(None, None, step) for step in steps)]
    return axes.to_stack_order(array).reshape(-1, *axes.get_stack_shape(shape)[1:])
