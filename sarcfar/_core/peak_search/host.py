"""Listing and measuring peaks on the host, from the flagged cells of a stack on any device."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from sarcfar._base import devices
from sarcfar._base.arrays import Array, get_array_module, take_indices
from sarcfar._base.pixels import PixelFormat, to_power
from sarcfar._core import dispatch
from sarcfar._core.array_cfar import estimate_noise
from sarcfar._core.backend import Backend
from sarcfar._core.clutter import Clutter, RuleSettings
from sarcfar._core.cube import CubeCfar
from sarcfar._core.peak_search.noise import (
    compute_rank_and_quantile_ratio,
    get_looks_and_fills,
    with_estimates,
)
from sarcfar._core.settings import BatchedCfar
from sarcfar._core.window import Ring

_MAX_GATHERED_CELLS = 2**17  # cells around peaks that are in memory at a time
_MAX_READS_PER_PIXEL = 4  # beyond this, sliding sums over the whole image are faster than summing each ring

type Coordinates = tuple[np.ndarray, ...]
"""The image, row and column indices of some cells in a stack."""


class _StackPeaks(NamedTuple):
    cells: np.ndarray
    """(K,) indices into the flat (N, H, W) mask."""
    power: np.ndarray
    noise: np.ndarray
    cross_scores: np.ndarray
    """(5, K): the scores of the cells above, left, at, right of and below each peak."""


def list_peaks(
    backend: Backend, plan: dispatch.PlannedTask, image: Array, pixels: Array, valid: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The peaks' indices, powers, noises and sub-cell offsets as NumPy arrays, in any order."""
    search, axes = plan.operation, plan.axes.without_channel
    if 0 in plan.result_shape:
        return np.empty((0, axes.ndim), np.int64), np.empty(0), np.empty(0), np.empty((0, axes.ndim))
    stack, valid = dispatch.build_stacks(backend, plan, image, pixels, valid)
    if isinstance(search, CubeCfar):
        cells, power, noise, cross_scores = search.find_peaks(backend, stack, valid)
    else:
        assert isinstance(search, BatchedCfar)
        search = with_estimates(search, stack, valid)
        cells, power, noise, cross_scores = _PeakReader(backend, search, stack, valid).find_peaks()
    order = (*axes.batch, *axes.spanned)
    index, offsets = np.empty((len(cells), axes.ndim), np.int64), np.zeros((len(cells), axes.ndim))
    index[:, order] = np.transpose(np.unravel_index(cells, [plan.result_shape[axis] for axis in order]))
    offsets[:, axes.spanned] = _interpolate_offsets(cross_scores)[-len(axes.spanned) :].T
    return index, power, noise, offsets


def _interpolate_offsets(cross_scores: np.ndarray) -> np.ndarray:
    """(axes, K): along each axis, the vertex of the parabola through three log scores; 0 if undefined."""
    centre = len(cross_scores) // 2
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        drops = np.log(cross_scores[centre] / cross_scores)
        rise, fall = drops[:centre], drops[:centre:-1]
        offsets = 0.5 * (rise - fall) / (rise + fall)
    return np.where(np.isfinite(offsets), offsets, 0)


@dataclasses.dataclass(frozen=True)
class _PeakReader:
    """Searches a stack, gathers the few cells around the flagged ones, and processes those on the host."""

    backend: Backend
    search: BatchedCfar
    stack: Array
    valid: Array

    def find_peaks(self) -> _StackPeaks:
        shape = len(self.stack), *self.stack.shape[-2:]
        mask = self.backend.empty(shape, np.dtype(bool))
        self.search.run(self.backend, self.stack, self.valid, mask)
        cells = devices.to_host(get_array_module(mask).where(mask.reshape(-1))[0])
        if self._is_kernel_applicable(len(cells)):
            return self._run_kernel(cells)
        flagged = np.unravel_index(cells, shape)

        # Channels must be weighted by their noise before cells can be compared.
        noise = self._estimate_noise(flagged) if self.stack.ndim == 4 else None
        batch_size = _MAX_GATHERED_CELLS // 9
        batches = [slice(start, start + batch_size) for start in range(0, max(len(cells), 1), batch_size)]
        comparisons = [
            self._compare_neighbours(
                _select_cells(flagged, batch), None if noise is None else noise[:, batch]
            )
            for batch in batches
        ]
        is_peak, power, scores = (np.concatenate(parts, axis=-1) for parts in zip(*comparisons, strict=True))
        cells, power, scores = cells[is_peak], power[..., is_peak], scores[:, is_peak]
        if noise is None:
            return _StackPeaks(cells, power, self._estimate_noise(_select_cells(flagged, is_peak)), scores)
        with np.errstate(divide="ignore", invalid="ignore"):
            total = np.nansum(power, axis=0)
            return _StackPeaks(cells, total, total / np.nanmean(power / noise[:, is_peak], axis=0), scores)

    def _is_kernel_applicable(self, flagged_count: int) -> bool:
        search, stack = self.search, self.stack
        if type(stack) is not np.ndarray or stack.ndim == 4 or search.rule_settings.method != "ca":
            return False
        from sarcfar._core.peak_search import host_kernel  # This imports Numba.

        return (
            stack.dtype in host_kernel.PIXEL_TYPES
            and not self._looks_and_fills[1].any()
            and flagged_count * search.ring.cells < _MAX_READS_PER_PIXEL * stack.size
        )

    def _run_kernel(self, cells: np.ndarray) -> _StackPeaks:
        from sarcfar._core.peak_search import host_kernel

        ring, (scale, nodata, _) = self.search.ring, self.search.pixel_format
        rows = _build_padded_indices(self.stack.shape[1], ring.outer_rows + 1, self.search.wrap[0])
        cols = _build_padded_indices(self.stack.shape[2], ring.outer_cols + 1, self.search.wrap[1])
        valid = np.empty((0, 0, 0), bool) if self.valid is None else self.valid
        nodata = math.nan if nodata is None else nodata
        cells, noise, scores = host_kernel.measure_peaks(
            self.stack, valid, cells, (rows, cols), (*ring,), scale, nodata
        )
        return _StackPeaks(cells, scores[2], noise, scores)

    def _compare_neighbours(
        self, coordinates: Coordinates, noise: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Whether each cell is the maximum of its neighbours, its power, and its `cross_scores`."""
        steps, is_profile = np.arange(-1, 2), self.stack.shape[-2] == 1
        offsets = (0 * steps, steps) if is_profile else (np.repeat(steps, 3), np.tile(steps, 3))
        power, cells = self._gather_power(coordinates, *offsets)
        with np.errstate(divide="ignore", invalid="ignore"):
            score = power if noise is None else np.nansum(power / noise[:, None].clip(1e-200), axis=0)
        centre = len(score) // 2
        is_suppressed = (score > score[centre]) | ((score == score[centre]) & (cells < cells[centre]))
        cross = [1, 0, 1, 2, 1] if is_profile else [1, 3, 4, 5, 7]
        return ~is_suppressed.any(axis=0), power[..., centre, :], score[cross]

    def _estimate_noise(self, coordinates: Coordinates) -> np.ndarray:
        """The clutter's power in the rings of these cells: (K,), or (C, K) with channels."""
        looks, fills = (per_image[coordinates[0]] for per_image in self._looks_and_fills)
        noise = np.empty((*self.stack.shape[1:-2], len(fills)))
        max_ring_reads = max(math.prod(self.stack.shape) // 2, _MAX_GATHERED_CELLS)
        for zero_is_fill in np.unique(fills).tolist():
            is_selected = fills == zero_is_fill
            selected = _select_cells(coordinates, is_selected)
            is_dense = len(selected[0]) * self.search.ring.cells > max_ring_reads
            if is_dense and self.search.rule_settings.method in ("ca", "go", "so"):
                noise[..., is_selected] = self._compute_levels_by_thresholds(selected, zero_is_fill)
            else:
                noise[..., is_selected] = self._compute_levels_by_rings(
                    selected, zero_is_fill, looks[is_selected]
                )
        return np.nan_to_num(noise, posinf=np.inf)  # A ring with only fill values has a noise of 0.

    def _compute_levels_by_thresholds(self, coordinates: Coordinates, zero_is_fill: bool) -> np.ndarray:
        """Compute the level of every ring in the stack, which is faster than gathering very many rings."""
        detector = self.search.rule_settings._replace(clutter="rayleigh", factor=1.0)
        search = dataclasses.replace(self.search, rule_settings=detector, steps=None)
        job = search.get_job(Clutter(1, zero_is_fill=zero_is_fill))
        thresholds = self.backend.empty((len(self.stack), *self.stack.shape[-2:]), np.dtype(float))
        threshold_format, levels = PixelFormat(search.pixel_format.scale, None), []
        for channel in np.ndindex(*self.stack.shape[1:-2]):
            channel_index = (slice(None), *channel)
            valid = None if self.valid is None else self.valid[channel_index]
            search.run_job(job, self.backend, self.stack[channel_index], valid, thresholds)
            levels.append(to_power(devices.to_host(thresholds[coordinates]), threshold_format))
        return np.reshape(levels, (*self.stack.shape[1:-2], -1))

    def _compute_levels_by_rings(
        self, coordinates: Coordinates, zero_is_fill: bool, looks: np.ndarray
    ) -> np.ndarray:
        row_offsets, col_offsets = _build_ring_offsets(self.search.ring.clip_to_image(*self.stack.shape[-2:]))
        levels = np.empty((*self.stack.shape[1:-2], len(looks)))
        batch_size = max(_MAX_GATHERED_CELLS // max(len(row_offsets) * math.prod(levels.shape[:-1]), 1), 1)
        for start in range(0, len(looks), batch_size):
            batch = slice(start, start + batch_size)
            power = self._gather_power(_select_cells(coordinates, batch), row_offsets, col_offsets)[0]
            if zero_is_fill:
                power[power == 0] = np.nan
            levels[..., batch] = _compute_level(power, self.search.rule_settings, looks[batch])
        return levels

    def _gather_power(
        self, coordinates: Coordinates, row_offsets: np.ndarray, col_offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The power at these offsets from K cells as ([C,] offsets, K), and its indices in the flat stack.

        The power is NaN where there is no data, and beyond an edge that does not wrap.
        """
        (height, width), wrap = self.stack.shape[-2:], self.search.wrap
        images, centre_rows, centre_cols = coordinates
        rows, is_row_inside = _build_window_indices(centre_rows, row_offsets, height, wrap[0])
        cols, is_col_inside = _build_window_indices(centre_cols, col_offsets, width, wrap[1])
        window_rows, window_cols = row_offsets + len(rows) // 2, col_offsets + len(cols) // 2
        index = cells = (rows * width + images * math.prod(self.stack.shape[1:]))[window_rows]
        cells += cols[window_cols]
        if self.stack.ndim == 4:
            index = cells + np.arange(self.stack.shape[1])[:, None, None] * height * width
        valid = is_row_inside[window_rows] & is_col_inside[window_cols]
        flat_pixels, flat_valid = self._flat_arrays
        if flat_valid is not None:
            valid = valid & devices.to_host(flat_valid[index])
        return to_power(
            devices.to_host(take_indices(flat_pixels, index)), self.search.pixel_format, valid
        ), cells

    @functools.cached_property
    def _flat_arrays(self) -> tuple[Array, Array]:
        return self.stack.reshape(-1), None if self.valid is None else self.valid.reshape(-1)

    @functools.cached_property
    def _looks_and_fills(self) -> tuple[np.ndarray, np.ndarray]:
        return get_looks_and_fills(self.search, len(self.stack))


def _compute_level(rings: np.ndarray, detector: RuleSettings, looks: np.ndarray) -> np.ndarray:
    """The clutter's power as the method estimates it from `rings`: columns of power, the left half first."""
    if detector.method in ("tm", "log"):
        return estimate_noise(rings, detector, looks)
    is_valid = rings == rings
    if detector.method == "os":
        ranks, quantile_ratios = compute_rank_and_quantile_ratio(is_valid.sum(axis=-2), detector.rank, looks)
        ranked = np.take_along_axis(np.sort(rings, axis=-2), ranks[..., None, :] - 1, axis=-2)[..., 0, :]
        return ranked / quantile_ratios
    parts_shape = (*rings.shape[:-2], 1 if detector.method == "ca" else 2, -1, rings.shape[-1])
    sums = np.fmax(rings, 0).reshape(parts_shape).sum(axis=-2)
    with np.errstate(invalid="ignore"):
        means = sums / is_valid.reshape(parts_shape).sum(axis=-2, dtype=np.int32)
    return (np.fmin if detector.method == "so" else np.fmax).reduce(means, axis=-2)


def _select_cells(coordinates: Coordinates, selection: slice | np.ndarray) -> Coordinates:
    return tuple(indices[selection] for indices in coordinates)


@functools.lru_cache(maxsize=4)
def _build_padded_indices(size: int, radius: int, wraps: bool) -> np.ndarray:
    """The indices of an axis that is padded by `radius` at both ends; -1 for those outside it."""
    indices = np.arange(-radius, size + radius)
    return indices % size if wraps else np.where((indices >= 0) & (indices < size), indices, -1)


def _build_window_indices(
    centres: np.ndarray, offsets: np.ndarray, size: int, wraps: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, the indices of a window around each centre that covers `offsets`, and which exist."""
    radius = abs(offsets).max(initial=0)
    indices = _build_padded_indices(size, radius, wraps)[np.arange(2 * radius + 1)[:, None] + centres]
    return indices.clip(0), indices >= 0


@functools.lru_cache(maxsize=16)
def _build_ring_offsets(ring: Ring) -> tuple[np.ndarray, np.ndarray]:
    """The row and column offsets of a ring's cells from its centre, the left half first."""
    cols, rows = np.mgrid[-ring.outer_cols : ring.outer_cols + 1, -ring.outer_rows : ring.outer_rows + 1]
    is_in_ring = (abs(rows) > ring.guard_rows) | (abs(cols) > ring.guard_cols)
    return rows[is_in_ring], cols[is_in_ring]
