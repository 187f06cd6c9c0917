"""From a mask to a list of point targets."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from sarcfar._base import devices
from sarcfar._base.arrays import Array, is_instance, unwrap_data_array
from sarcfar._base.extras import require_module
from sarcfar._base.pixels import Nodata
from sarcfar._core import array_dispatch, dispatch
from sarcfar._core.axes import Axis, AxisOrAxes
from sarcfar._core.clutter import ClutterModel
from sarcfar._core.peak_search.host import list_peaks
from sarcfar._core.settings import CfarSettings
from sarcfar._core.window import Cells

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(eq=False, slots=True)
class Peaks:
    """The K targets that `peaks` found, the strongest first.

    ``len()`` is K, which is `max_count` if that was given. Iteration yields `index`, `power`, `noise` and
    `snr_db`, so the result can be unpacked into those four.
    """

    index: Array
    """(K, ndim) int64: where each is in the mask that `cfar` returns."""
    power: Array
    """(K,) float64: its linear power, whatever the image's scale; with channels, their total."""
    noise: Array
    """(K,) float64: the clutter's power in its ring, as the method takes it."""
    snr_db: Array
    """(K,) float64: `power` over `noise`, in decibels."""
    position: Array
    """(K, ndim) float64: `index` refined along `axes` by a parabola through the log power of three cells.

    It is `index` where a neighbour is missing or 0. On a wrapped axis of n cells it is in [0, n).
    """
    count: Array
    """() int64: the number of rows that are not padding, on the device of the other fields."""

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[Array]:
        return iter((self.index, self.power, self.noise, self.snr_db))

    def to_dataframe(self, axis_names: Sequence[str] | None = None) -> "pd.DataFrame":
        """Copy the peaks, without padding, to a pandas table.

        Its columns are ``index_AXIS`` and ``position_AXIS`` for each axis, then `power`, `noise` and
        `snr_db`. AXIS is the axis's number, or its entry in `axis_names`.
        """
        pandas = require_module("pandas", "geo")
        ndim, count = self.index.shape[1], int(self.count)
        names = (
            range(ndim) if axis_names is None else [axis_names] if isinstance(axis_names, str) else axis_names
        )
        if len(set(names)) != ndim or len(names) != ndim:
            raise ValueError(
                f"axis_names must be {ndim} distinct names, one for each axis; got {axis_names!r}"
            )
        columns: dict[str, np.ndarray] = {}
        for field in ("index", "position"):
            values = devices.to_host(getattr(self, field)[:count])
            columns |= {f"{field}_{name}": values[:, axis] for axis, name in enumerate(names)}
        for field in ("power", "noise", "snr_db"):
            columns[field] = devices.to_host(getattr(self, field)[:count])
        return pandas.DataFrame(columns)


def peaks(
    image: Array,
    *,
    pfa: float = 1e-6,
    guard: Cells | None = None,
    train: Cells | None = None,
    scale: str | None = None,
    looks: float | str | ClutterModel = "auto",
    method: str = "ca",
    clutter: str = "rayleigh",
    rank: float | tuple[float, float] = 0.75,
    factor: float | None = None,
    axes: AxisOrAxes = None,
    wrap: bool | tuple[bool, ...] = False,
    channel_axis: Axis | None = None,
    valid: Array = None,
    nodata: Nodata = "auto",
    max_count: int | None = None,
) -> Peaks:
    """List the cells that `cfar` flags and that are the greatest of their neighbours along `axes`.

    The arguments are those of `cfar`. Of equal neighbours, the first counts. With `channel_axis`, cells are
    compared by the sum of each channel's power over its own clutter level.

    Parameters
    ----------
    max_count : int, optional
        Return exactly this many rows: the strongest peaks, then padding with index -1 and NaN elsewhere.
        On a GPU the call then does not synchronize unless ``looks="auto"``, and a CUDA graph can capture it.
        With three axes, or the methods "tm" and "log", the host always reads the cells around the peaks.

    Returns
    -------
    Peaks
        Its arrays are torch's or CuPy's, on the image's device, if the image is; else NumPy's. A Dask array
        is computed.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> profile = np.ones(100)
    >>> profile[39:42] = 300, 1000, 200
    >>> targets = sarcfar.peaks(profile, scale="intensity", guard=2, train=8)
    >>> targets.index, targets.snr_db
    (array([[40]]), array([30.]))
    >>> len(targets), targets.position.round(2)
    (1, array([[39.93]]))
    """
    detector = (pfa, guard, train, scale, looks, method, clutter, rank, factor, nodata)
    settings = CfarSettings("peaks", *detector, axes, wrap, channel_axis)
    if max_count is not None:
        max_count = _check_max_count(max_count)
    if is_instance(image, "xarray", "DataArray"):
        settings = array_dispatch.resolve_task_axes(settings, image)
    image, valid = unwrap_data_array(image, valid)
    if is_instance(image, "dask.array", "Array"):
        from sarcfar._core import chunks

        shape = dispatch.get_plan(settings, image.dtype, image.shape).result_shape
        return Peaks(
            *_build_fields(shape, max_count, *chunks.collect_columns(settings, image, valid, list_peaks))
        )
    image = image if hasattr(image, "shape") else np.asarray(image)
    backend = dispatch.select_backend(image)
    with backend.active():
        pixels = backend.adopt(image)
        plan = dispatch.get_plan(settings, backend.dtype(pixels), pixels.shape)
        has_kernels = method not in ("tm", "log") and len(plan.axes.spanned) < 3
        if hasattr(backend, "gpu") and has_kernels and 0 not in plan.result_shape:
            stack, valid = dispatch.build_stacks(backend, plan, image, pixels, valid)
            return Peaks(*_import_gpu_search().find_peaks(backend, plan, stack, valid, max_count))
        fields = _build_fields(plan.result_shape, max_count, *list_peaks(backend, plan, image, pixels, valid))
        return Peaks(*(backend.like(backend.adopt(field), image) for field in fields))


@functools.cache
def _import_gpu_search() -> ModuleType:
    from sarcfar._core.peak_search import gpu

    return gpu


def _check_max_count(max_count: int) -> int:
    try:
        number = operator.index(max_count)
    except TypeError:
        raise TypeError(f"max_count must be an integer or None, got {max_count!r}") from None
    if number < 1:
        raise ValueError(f"max_count must be at least 1, or None for all peaks; got {max_count!r}")
    return number


def _build_fields(
    shape: tuple[int, ...],
    max_count: int | None,
    index: np.ndarray,
    power: np.ndarray,
    noise: np.ndarray,
    offsets: np.ndarray,
) -> list[np.ndarray]:
    """The fields of `Peaks` from unordered peaks in a mask of this `shape`."""
    order = np.argsort(-power)
    if (power[order[1:]] == power[order[:-1]]).any():  # Peaks of equal power are ordered by their indices.
        order = np.lexsort((*index.T[::-1], -power))
    order = order[:max_count]
    index, power, noise = index.take(order, axis=0), power[order], noise[order]
    position = index + offsets.take(order, axis=0)
    wrapped = np.flatnonzero(position < 0)  # Only a wrapped axis has a neighbour before index 0.
    if len(wrapped):
        sizes = np.take(shape, wrapped % len(shape))
        position.put(wrapped, (position.take(wrapped) + sizes) % sizes)  # The sum can round up to the size.
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = [index, power, noise, 10 * np.log10(power / noise), position]
    if max_count is not None:
        columns = [_pad_rows(column, max_count) for column in columns]
    return [*columns, np.array(len(order), np.int64)]


def _pad_rows(column: np.ndarray, row_count: int) -> np.ndarray:
    padded = np.full((row_count, *column.shape[1:]), -1 if column.dtype.kind == "i" else np.nan, column.dtype)
    padded[: len(column)] = column
    return padded
