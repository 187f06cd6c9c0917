"""CFAR in NumPy, CuPy or torch array operations, for what the kernels lack: robust means and three axes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from sarcfar._base import codes
from sarcfar._base.arrays import Array, copy_as_dtype, get_array_module, get_numpy_dtype
from sarcfar._base.pixels import PixelFormat, from_power, get_real_dtype, has_data, to_power
from sarcfar._base.threads import get_threads, raise_if_cancelled, run_parallel
from sarcfar._core import footprints
from sarcfar._core.backend import Backend
from sarcfar._core.clutter import Rule, RuleSettings
from sarcfar._core.operations import Cfar, Morphology
from sarcfar._core.window import Ring

# The cells processed at a time: on the host they fit the cache, and on a device they bound memory use.
_HOST_BATCH_CELLS, _DEVICE_BATCH_CELLS = 2**16, 2**24
_INDEX = np.dtype(np.int64)


class Window(NamedTuple):
    """A ring along the axes of a stack after the first: each axis's half-widths, and whether it wraps."""

    guard: tuple[int, ...]
    outer: tuple[int, ...]
    wrap: tuple[bool, ...]

    @property
    def cells(self) -> int:
        return math.prod(2 * radius + 1 for radius in self.outer) - math.prod(2 * r + 1 for r in self.guard)

    def clip_to_shape(self, shape: Sequence[int]) -> "Window":
        """Return the smallest window that covers the same cells in an image of `shape`."""
        limits = [size - 1 for size in shape]
        return Window(tuple(map(min, self.guard, limits)), tuple(map(min, self.outer, limits)), self.wrap)

    def build_footprint(self) -> np.ndarray:
        """Return the outer box as a mask of the ring's cells."""
        margins = [(outer - guard,) * 2 for guard, outer in zip(self.guard, self.outer, strict=True)]
        return np.pad(np.zeros([2 * guard + 1 for guard in self.guard], bool), margins, constant_values=True)

    def pad_stack(self, backend: Backend, stack: Array, fill_value: float) -> Array:
        """Pad `stack` by `outer`: circularly along wrapped axes, and with `fill_value` along the others."""
        sizes = stack.shape[1:]
        shape = len(stack), *(size + 2 * radius for size, radius in zip(sizes, self.outer, strict=True))
        padded = backend.empty(shape, get_numpy_dtype(stack))
        interior = (slice(radius, radius + size) for size, radius in zip(sizes, self.outer, strict=True))
        padded[:, *interior] = stack
        for axis, (size, radius, wraps) in enumerate(zip(sizes, self.outer, self.wrap, strict=True), 1):
            view = padded.swapaxes(0, axis)
            view[:radius] = view[size : size + radius] if wraps else fill_value
            view[size + radius :] = view[radius : 2 * radius] if wraps else fill_value
        return padded

    def sum_rings(self, backend: Backend, stack: Array) -> Array:
        """Sum each cell's ring. Nothing is subtracted, so a strong target leaves no rounding error."""
        # In the flat padded stack a shift along any axis is an offset, so every addition is contiguous.
        padded = self.pad_stack(backend, stack, 0)
        cells, strides = (
            padded.reshape(-1),
            [math.prod(padded.shape[axis + 1 :]) for axis in range(1, stack.ndim)],
        )
        span = 2 * int(np.dot(strides, self.outer))
        step = max(_HOST_BATCH_CELLS, 2 * span) if type(stack) is np.ndarray else len(cells)
        for start in range(0, len(cells) - span, step):
            stop = min(start + step, len(cells) - span)
            # Each sum replaces its window's first cell, which no later window reads.
            cells[start:stop] = self._sum_flat_rings(cells[start : stop + span], strides)
        return padded[:, *map(slice, stack.shape[1:])]

    def _sum_flat_rings(self, box: Array, strides: list[int]) -> Array:
        ring = None
        # After each axis, `box` and `ring` are the sums over the guard box and the ring of the axes so far.
        for stride, guard, outer in zip(strides, self.guard, self.outer, strict=True):
            size, margin = len(box) - 2 * outer * stride, (outer - guard) * stride
            ring = None if ring is None else _sum_runs(ring, 2 * outer + 1, stride)
            if margin:
                sides = _sum_runs(box, outer - guard, stride)
                sides = sides[:size] + sides[-size:]
                if ring is not None:
                    sides += ring
                ring = sides
            box = box[margin : len(box) - margin]
            box = _sum_runs(box, 2 * guard + 1, stride) if stride > 1 else box[:size]
        return 0 if ring is None else ring

    def locate_cells(self, cells: Array, shape: Sequence[int]) -> Array:
        """Convert flat indices in a stack of `shape` to those of their windows' corners in the padded one."""
        corners, stride = 0, 1
        for size, radius in zip(shape[:0:-1], self.outer[::-1], strict=True):
            corners, cells, stride = (
                corners + cells % size * stride,
                cells // size,
                stride * (size + 2 * radius),
            )
        return corners + cells * stride


def _sum_runs(values: Array, length: int, stride: int) -> Array:
    """Sum every run of `length` elements that are `stride` apart in the flat `values`, by doubling."""
    sums, offset = values, stride
    for digit in f"{length:b}"[1:]:
        sums, offset = sums[:-offset] + sums[offset:], 2 * offset
        if digit == "1":
            sums = sums[:-stride]
            sums += values[offset:]
            offset += stride
    return sums


def _is_in_single_range(minimum: float, maximum: float) -> bool:
    return minimum > codes.SINGLE_LOW and maximum < codes.SINGLE_HIGH


def get_trim_fractions(settings: RuleSettings) -> tuple[float, float] | None:
    """Return the fractions of a sorted ring that the method averages, or None if it does not sort."""
    return {"tm": (settings.lower_rank, settings.rank), "os": (settings.rank,) * 2}.get(settings.method)


def estimate_noise(rings: np.ndarray, settings: RuleSettings, looks: float | np.ndarray) -> np.ndarray:
    """Return the mean clutter power that the method estimates from `rings`, of shape (..., cells, K)."""
    from sarcfar._core.clutter import levels

    fractions = get_trim_fractions(settings)
    with np.errstate(invalid="ignore", divide="ignore"):
        if fractions is None:
            values = np.log(np.where(rings > 0, rings, np.nan)) if settings.method == "log" else rings
            means = np.nansum(values, axis=-2) / (values == values).sum(axis=-2)
            if settings.method == "ca":
                return means
            return np.exp(means) / levels.compute_asymptotic_level(looks, None)
        counts = (rings == rings).sum(axis=-2)
        start, stop = levels.compute_trim_ranks(counts, fractions)
        ranks = np.arange(rings.shape[-2])[:, None]
        is_kept = (ranks >= start[..., None, :]) & (ranks < stop[..., None, :])
        means = np.sort(rings, axis=-2).mean(axis=-2, where=is_kept)
        return means / levels.compute_asymptotic_level(looks, (start / counts, stop / counts))


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayDetector:
    """Cell averaging, log averaging, the trimmed mean or the ordered statistic over any number of axes."""

    window: Window
    settings: RuleSettings
    multipliers: np.ndarray
    """The multiplier of the level for each number of valid cells."""
    pixel_format: PixelFormat

    def run(self, backend: Backend, image: Array, valid: Array, out: Array) -> None:
        """Write the mask to `out` if that is boolean, and else the thresholds."""
        window, on_host = self.window.clip_to_shape(image.shape[1:]), type(image) is np.ndarray
        batch_size = max(
            (_HOST_BATCH_CELLS if on_host else _DEVICE_BATCH_CELLS) // math.prod(image.shape[1:]), 1
        )
        is_mask = get_numpy_dtype(out).kind == "b"

        def run_batch(batch: slice) -> None:
            with np.errstate(all="ignore"):
                power = self._compute_power(image[batch], None if valid is None else valid[batch])
                thresholds = self._compute_thresholds(backend, window, power, is_mask and on_host)
                out[batch] = (
                    power > thresholds if is_mask else from_power(thresholds, self.pixel_format.scale)
                )

        batches = [slice(start, start + batch_size) for start in range(0, len(image), batch_size)]
        run_parallel(run_batch, batches, get_threads() if on_host else 1)

    def _compute_power(self, image: Array, valid: Array) -> Array:
        """Return the power in float32 if that cannot overflow or underflow in a sum, else in float64."""
        if type(image) is np.ndarray and get_real_dtype(image.dtype) == np.float32:
            is_power = image.dtype == np.float32 and self.pixel_format.scale == codes.INTENSITY
            if (
                is_power
                and valid is None
                and not self.pixel_format.nodata
                and _is_in_single_range(image.min(), image.max())
            ):
                return image
            power = to_power(image, self.pixel_format, valid, np.float32)
            if _is_in_single_range(np.fmin.reduce(power, axis=None), np.fmax.reduce(power, axis=None)):
                return power
        is_single_only = getattr(image, "is_mps", False)
        return to_power(image, self.pixel_format, valid, np.float32 if is_single_only else np.float64)

    def _compute_thresholds(self, backend: Backend, window: Window, power: Array, prescreen: bool) -> Array:
        """Return the thresholds. With `prescreen`, those of unflagged cells may be lower or infinite."""
        library, is_log = get_array_module(power), self.settings.method == "log"
        is_valid = power > 0 if is_log else power == power
        is_complete = library is np and is_valid.all()
        if is_complete:
            counts, gains = _build_complete_gains(self, backend, window, power.shape[1:], power.dtype)
        else:
            counts, gains = self._compute_gains(backend, window, is_valid, get_numpy_dtype(power))
        if get_trim_fractions(self.settings) is not None:
            return self._compute_trimmed_thresholds(backend, window, power, counts, gains, prescreen)
        values = library.log(power) if is_log else power
        sums = window.sum_rings(backend, values if is_complete else library.where(is_valid, values, 0))
        if not is_log:
            return sums * gains
        thresholds = library.exp(library.divide(sums, counts, out=values), out=values)
        thresholds *= gains
        return thresholds

    def _compute_gains(
        self, backend: Backend, window: Window, is_valid: Array, dtype: np.dtype
    ) -> tuple[Array, Array]:
        """Return each ring's number of valid cells, and the factor from its sum or level to the threshold."""
        counts = window.sum_rings(backend, copy_as_dtype(is_valid, np.dtype(np.int32)))
        table = backend.adopt(self._tables[0].astype(dtype))
        return copy_as_dtype(counts, dtype), table[counts]

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, ...]:
        """By ring size: the gain, and the start and stop of the sorted cells that are summed."""
        sizes, fractions = np.arange(len(self.multipliers)), get_trim_fractions(self.settings)
        if fractions is None:
            return (self.multipliers / (1 if self.settings.method == "log" else sizes.clip(1)),)
        from sarcfar._core.clutter.levels import compute_trim_ranks

        start, stop = compute_trim_ranks(sizes, fractions)
        return self.multipliers / (stop - start), start, stop

    def _compute_trimmed_thresholds(
        self, backend: Backend, window: Window, power: Array, counts: Array, gains: Array, prescreen: bool
    ) -> Array:
        library, shape = get_array_module(power), tuple(power.shape)
        starts, stops = (backend.adopt(table) for table in self._tables[1:])
        sizes = copy_as_dtype(counts, _INDEX)
        sums = backend.empty(shape, get_numpy_dtype(power))
        sums[...] = math.inf
        if prescreen:
            bounds = self._compute_lower_bounds(backend, window, power, counts, starts[sizes], stops[sizes])
            cells = np.flatnonzero(power > bounds * gains)
        else:
            cells = library.cumsum(library.ones_like(sums, dtype=library.int64).reshape(-1), 0) - 1
        padded = window.pad_stack(backend, library.where(power == power, power, math.inf), math.inf)
        offsets = backend.adopt(np.ravel_multi_index(np.nonzero(window.build_footprint()), padded.shape[1:]))
        ranks, sizes = backend.adopt(np.arange(len(offsets))), sizes.reshape(-1)
        batch_size = max(
            (4 * _HOST_BATCH_CELLS if library is np else _DEVICE_BATCH_CELLS) // max(len(ranks), 1), 1
        )
        for first in range(0, len(cells), batch_size):
            raise_if_cancelled()
            batch = cells[first : first + batch_size]
            rings = padded.reshape(-1)[window.locate_cells(batch, shape)[:, None] + offsets]
            rings = library.sort(rings)
            rings, batch_sizes = getattr(rings, "values", rings), sizes[batch % len(sizes)][:, None]
            is_kept = (ranks >= starts[batch_sizes]) & (ranks < stops[batch_sizes])
            sums.reshape(-1)[batch] = library.where(is_kept, rings, 0).sum(1)
        return sums * gains

    def _compute_lower_bounds(
        self, backend: Backend, window: Window, power: Array, counts: Array, start: Array, stop: Array
    ) -> np.ndarray:
        """Return lower bounds on the trimmed sums, without sorting a ring.

        For any pivot t, the k smallest of N cells sum to at least sum(min(cell, t)) - (N - k) t; exactly that
        if t is the k-th smallest. The pivot is that quantile of each image.
        """
        sample = power.reshape(len(power), -1)
        sample = np.sort(sample[:, :: sample.shape[1] // 128 | 1], axis=1)
        ranks = ((sample == sample).sum(axis=1, keepdims=True) - 1).clip(0) * self.settings.rank
        pivots = np.nan_to_num(np.take_along_axis(sample, ranks.astype(int), 1), posinf=0)
        pivots = pivots.reshape(-1, *[1] * (power.ndim - 1))
        sums = window.sum_rings(backend, np.fmax(np.minimum(power, pivots), 0))
        # The margin covers rounding. Discarding the smallest cells can only raise the mean.
        margin, fraction = (
            (counts * 1.00001 - stop).astype(power.dtype),
            ((stop - start) / stop).astype(power.dtype),
        )
        return (sums - margin * pivots) * fraction


@functools.lru_cache(maxsize=8)
def _build_small_gains(
    detector: ArrayDetector, backend: Backend, window: Window, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[Array, Array]:
    return detector._compute_gains(backend, window, np.ones((1, *shape), bool), dtype)


def _build_complete_gains(
    detector: ArrayDetector, backend: Backend, window: Window, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[Array, Array]:
    """Return the counts and gains of one image with no invalid cell; from a cache unless it is large."""
    build_gains = _build_small_gains if math.prod(shape) <= 2**20 else _build_small_gains.__wrapped__
    return build_gains(detector, backend, window, shape, dtype)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, eq=False)
class RobustCfar(Cfar):
    """A CFAR job whose level is the trimmed or the geometric mean."""

    detector: ArrayDetector

    @classmethod
    def from_settings(
        cls,
        dtype: np.dtype,
        ring: Ring,
        rule: Rule,
        pixel_format: PixelFormat,
        steps: footprints.Steps | None,
        settings: RuleSettings,
    ) -> Self:
        detector = ArrayDetector(
            Window(ring[:2], ring[2:], (False, False)), settings, rule.table, pixel_format
        )
        return cls(**vars(Cfar.from_dtype(dtype, ring, rule, pixel_format, steps)), detector=detector)

    def run(self, backend: Backend, image: Array, valid: Array, out: Array) -> None:  # type: ignore[override]
        mask = backend.empty(tuple(out.shape), self.result_type) if self.steps else out
        self.detector.run(backend, image, valid, mask)
        if self.steps:
            Morphology(self.steps).run(backend, mask, None, out)
            out &= has_data(image, self.pixel_format, valid)
