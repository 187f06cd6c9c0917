"""CFAR that needs more than one kernel call.

It estimates each image's clutter, groups the images by it, pads wrapped axes and sums channels.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np

from sarcfar._base.arrays import Array, fill_masked, get_array_module, take_indices
from sarcfar._base.pixels import POWER, PixelFormat, from_power, get_real_dtype, to_power
from sarcfar._base.threads import get_threads, run_parallel
from sarcfar._core import footprints
from sarcfar._core.array_cfar import RobustCfar
from sarcfar._core.backend import Backend
from sarcfar._core.clutter import Clutter, RuleSettings
from sarcfar._core.operations import Cfar, Morphology
from sarcfar._core.window import Ring

if TYPE_CHECKING:
    from sarcfar._core.estimation.estimator import ClutterEstimator

GroupRunner = Callable[[Backend, Array, Array, Array], None]
"""Runs CFAR with the arguments (backend, image stack, valid, out)."""

# Where 0 is a fill value, a cell is also flagged if it exceeds this multiple of the threshold that counts
# zeros as clutter. This detects a ship whose ring is all zeros, and adds nothing if a quarter of the ring is
# non-zero.
_ZERO_RING_GAIN = 4

# Small images that must be copied before a kernel call are processed in batches of this many pixels: the
# first fits a core's cache, and the second bounds memory use.
_CACHED_BATCH_PIXELS, _MAX_BATCH_PIXELS = 2**19, 2**24
_MIN_CALL_PIXELS = 2**15  # On the host, an image with this many pixels amortizes a separate kernel call.

# If one group is this fraction of a stack, processing the other images twice costs less than copying it.
_DOMINANT_FRACTION = 0.7


@dataclasses.dataclass(frozen=True, eq=False)
class BatchedCfar:
    """CFAR on a stack whose images may have different clutter, wrapped axes or channels."""

    dtype: np.dtype
    ring: Ring
    pixel_format: PixelFormat
    rule_settings: RuleSettings
    steps: footprints.Steps | None
    """The morphology applied to the mask; None selects thresholds as the output."""
    wrap: tuple[bool, bool]
    fixed_clutter: Clutter
    """The clutter of all images, if there is no estimator."""
    estimator: "ClutterEstimator | None"
    clutter_estimates: np.ndarray | None = None
    """Precomputed clutter estimates: a Dask chunk receives those of the whole image."""

    @property
    def result_type(self) -> np.dtype:
        return get_real_dtype(self.dtype) if self.steps is None else np.dtype(bool)

    @property
    def halo(self) -> tuple[int, int]:
        rows, cols = footprints.get_halo(self.steps or ())
        return self.ring.outer_rows + rows, self.ring.outer_cols + cols

    def bind_estimates(self, estimates: np.ndarray) -> Self:
        """Return a copy that uses `estimates` instead of estimating the clutter of its input."""
        return dataclasses.replace(self, clutter_estimates=estimates)

    def get_job(self, clutter: Clutter, gain: float = 1) -> Cfar:
        """Return the cached kernel job for `clutter`, with its multipliers scaled by `gain`."""
        nodata = 0.0 if clutter.zero_is_fill else clutter.nodata
        pixel_format = self.pixel_format if nodata is None else self.pixel_format._replace(nodata=nodata)
        get_cached_job = _get_small_job if self.ring.cells <= _SMALL_RING_CELLS else _get_large_job
        return get_cached_job(
            self.dtype, self.ring, pixel_format, self.rule_settings, self.steps, clutter, gain
        )

    def run(self, backend: Backend, image: Array, valid: Array, out: Array) -> None:
        clutters, group_indices = self._group_by_clutter(image, valid)
        # The tables are computed here, once, and not by each thread.
        jobs = [self.get_job(clutter) for clutter in clutters]
        remaining = self._run_per_image_jobs(jobs, group_indices, backend, image, valid, out)
        if len(remaining):
            remaining_groups = group_indices[remaining]
            groups = [
                (self._select_runner(clutters[k], jobs[k], image.ndim), remaining[remaining_groups == k])
                for k in np.flatnonzero(np.bincount(remaining_groups))
            ]
            self._run_groups(groups, backend, image, valid, out)

    def _run_per_image_jobs(
        self,
        jobs: list[Cfar],
        group_indices: np.ndarray,
        backend: Backend,
        image: Array,
        valid: Array,
        out: Array,
    ) -> np.ndarray:
        """Try the backend's kernel with one job per image. Return the indices of the unprocessed images."""
        # The backend would also reject other images, but asking it costs 4% of a call on 64 x 64 pixels.
        is_candidate = image.ndim == 3 and valid is None and (image.shape[1] == 1 or any(self.wrap))
        if not (is_candidate and type(jobs[0]) is Cfar and hasattr(backend, "run_cfar_per_image")):
            return np.arange(len(image))
        return backend.run_cfar_per_image(jobs, group_indices, self.wrap, image, out)

    def _run_groups(
        self,
        groups: list[tuple[GroupRunner, np.ndarray]],
        backend: Backend,
        image: Array,
        valid: Array,
        out: Array,
    ) -> None:
        """Run each group, which is a runner and the indices of its images."""
        dominant_runner, members = max(groups, key=lambda group: len(group[1]))
        pixels, on_host = math.prod(image.shape[1:]), type(image) is np.ndarray
        cached_count = (
            _CACHED_BATCH_PIXELS // pixels if on_host and (any(self.wrap) or image.ndim == 4) else 0
        )
        # A stack with wrapped axes or channels is copied anyway, so it is processed in cache-sized batches.
        if len(image) == 1 or (not cached_count and len(members) >= _DOMINANT_FRACTION * len(image)):
            dominant_runner(backend, image, valid, out)
            groups = [group for group in groups if group[0] is not dominant_runner]

        def run_batch(batch: tuple[GroupRunner, np.ndarray]) -> None:
            runner, members = batch
            first, stop = int(members[0]), int(members[-1]) + 1
            if stop - first == len(members):
                runner(
                    backend, image[first:stop], None if valid is None else valid[first:stop], out[first:stop]
                )
            else:
                result = backend.empty((len(members), *out.shape[1:]), backend.dtype(out))
                runner(
                    backend,
                    take_indices(image, members),
                    None if valid is None else take_indices(valid, members),
                    result,
                )
                out[members] = result

        # Gather the images of a group into one call, unless each is large enough for a separate call.
        is_large = pixels >= (_MIN_CALL_PIXELS if on_host else _CACHED_BATCH_PIXELS)
        batch_size = cached_count or (1 if is_large else _MAX_BATCH_PIXELS // pixels)
        batches = [
            (runner, members[first : first + batch_size])
            for runner, members in groups
            for first in range(0, len(members), batch_size)
        ]
        # The kernels parallelize a large batch internally.
        is_parallel = len(batches) > 1 and on_host and batch_size * pixels <= _CACHED_BATCH_PIXELS
        run_parallel(run_batch, batches, get_threads() if is_parallel else 1)

    def _group_by_clutter(self, image: Array, valid: Array) -> tuple[list[Clutter], np.ndarray]:
        """Return the distinct clutter parameters in the stack, and each image's index into them."""
        if self.estimator is None:
            return [self.fixed_clutter], np.zeros(len(image), np.int64)
        estimates = (
            self.estimator.estimate_clutter(image, valid)
            if self.clutter_estimates is None
            else self.clutter_estimates
        )
        return self.estimator.group_estimates(estimates)

    def _select_runner(self, clutter: Clutter, job: Cfar, ndim: int) -> GroupRunner:
        """Return the runner for images with `clutter`, whose kernel job is `job`."""
        if ndim == 4:
            return functools.partial(self._run_channels, clutter)
        if clutter.zero_is_fill:
            return functools.partial(self._run_with_zero_fill, clutter)
        return functools.partial(self.run_job, job) if any(self.wrap) else job.run

    def run_job(self, job: Cfar, backend: Backend, image: Array, valid: Array, out: Array) -> None:
        """Run the kernel once, on a padded copy if an axis wraps."""
        rows, cols = self.wrap[0] * self.ring.outer_rows, self.wrap[1] * self.ring.outer_cols
        if not rows and not cols:
            job.run(backend, image, valid, out)
            return
        padded = _pad_circular(backend, image, rows, cols)
        result = backend.empty(padded.shape, backend.dtype(out))
        job.run(backend, padded, None if valid is None else _pad_circular(backend, valid, rows, cols), result)
        out[...] = result[:, rows : rows + out.shape[1], cols : cols + out.shape[2]]

    def _run_with_zero_fill(
        self, clutter: Clutter, backend: Backend, image: Array, valid: Array, out: Array
    ) -> None:
        """Exclude zeros from the rings, but still detect a ship that is surrounded only by zeros."""
        unfiltered = dataclasses.replace(self, steps=None if self.steps is None else ())
        self.run_job(unfiltered.get_job(clutter), backend, image, valid, out)

        # The other methods would estimate a level of 0 from the zero-filled part of a ring.
        averaging = dataclasses.replace(unfiltered, rule_settings=self.rule_settings._replace(method="ca"))
        with_zeros = backend.empty(out.shape, backend.dtype(out))
        job = averaging.get_job(clutter._replace(zero_is_fill=False), _ZERO_RING_GAIN)
        self.run_job(job, backend, image, valid, with_zeros)
        if self.steps is None:
            get_array_module(out).fmin(out, with_zeros, out=out)
        elif not self.steps:
            out |= with_zeros
        else:
            with_zeros |= out
            Morphology(self.steps).run(backend, with_zeros, None, out)
            if valid is not None:
                out &= valid

    def _run_channels(
        self, clutter: Clutter, backend: Backend, image: Array, valid: Array, out: Array
    ) -> None:
        """Flag the cells where the mean over channels of power / threshold exceeds 1."""
        library, real = get_array_module(image), get_real_dtype(self.dtype)
        pixel_format = self.pixel_format._replace(nodata=clutter.nodata or self.pixel_format.nodata)
        single_channel = dataclasses.replace(self, dtype=real, pixel_format=POWER, steps=None)
        compute_thresholds = single_channel._select_runner(clutter, single_channel.get_job(clutter), 3)
        thresholds = backend.empty(out.shape, real)
        channels = image.shape[1]
        ratio_sum = total = min_thresholds = 0
        for channel in range(channels):
            channel_valid = None if valid is None else valid[:, channel]
            power = to_power(image[:, channel], pixel_format, channel_valid, real)
            compute_thresholds(backend, power, None, thresholds)
            if self.steps is None:
                total = total + library.where(power == power, power, 0)
                min_thresholds = library.fmin(thresholds, min_thresholds if channel else thresholds)
            # In place, `power` becomes its ratio to the threshold, and then the sum of the ratios.
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                power /= thresholds
            fill_masked(power, power != power, 0)
            power += ratio_sum
            ratio_sum = power
        if self.steps is not None:
            library.greater(ratio_sum, channels, out=out)
            return
        # The total power at which a cell with these channel ratios is flagged. Zero power has no ratios.
        with np.errstate(invalid="ignore", divide="ignore"):
            total_threshold = channels * library.where(ratio_sum > 0, total / ratio_sum, min_thresholds)
        out[...] = from_power(total_threshold, self.pixel_format.scale)


def _pad_circular(backend: Backend, stack: Array, rows: int, cols: int) -> Array:
    """Return a copy of `stack`, padded circularly by `rows` and `cols` on each side."""
    count, height, width = stack.shape
    padded = backend.empty((count, height + 2 * rows, width + 2 * cols), backend.dtype(stack))
    middle = padded[:, rows : rows + height]
    middle[:, :, cols : cols + width] = stack
    if cols:
        middle[:, :, :cols], middle[:, :, -cols:] = stack[:, :, -cols:], stack[:, :, :cols]
    if rows:
        padded[:, :rows], padded[:, -rows:] = middle[:, -rows:], middle[:, :rows]
    return padded


def _build_job(
    dtype: np.dtype,
    ring: Ring,
    pixel_format: PixelFormat,
    rule_settings: RuleSettings,
    steps: footprints.Steps | None,
    clutter: Clutter,
    gain: float,
) -> Cfar:
    if rule_settings.method in ("tm", "log"):
        rule = rule_settings.build_rule(ring, clutter).apply_gain(gain)
        return RobustCfar.from_settings(dtype, ring, rule, pixel_format, steps, rule_settings)
    return Cfar.from_dtype(
        dtype, ring, rule_settings.build_rule(ring, clutter).apply_gain(gain), pixel_format, steps
    )


# A stack may need many jobs, but a job has a table entry per ring size, so large rings get a smaller cache.
_SMALL_RING_CELLS = 2**14
_get_small_job = functools.lru_cache(maxsize=512)(_build_job)
_get_large_job = functools.lru_cache(maxsize=16)(_build_job)
