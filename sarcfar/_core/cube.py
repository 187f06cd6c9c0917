"""CFAR and peak grouping over three axes, such as range, Doppler and angle."""

import dataclasses
import functools
import math
import numbers
from typing import Any, Self

import numpy as np

from sarcfar._base import devices
from sarcfar._base.arrays import Array, get_array_module, take_indices
from sarcfar._base.pixels import PixelFormat, get_real_dtype, to_power
from sarcfar._core.array_cfar import ArrayDetector, Window, estimate_noise
from sarcfar._core.axes import Axes
from sarcfar._core.backend import Backend
from sarcfar._core.batching import BatchedCfar
from sarcfar._core.clutter import Clutter, RuleSettings
from sarcfar._core.window import MAX_RADIUS, validate_radius

_MAX_GATHERED_CELLS = 2**18
_CROSS = [4, 10, 12, 13, 14, 16, 22]  # the centre of a flat 3 x 3 x 3 box, and its neighbours along the axes


@dataclasses.dataclass(frozen=True, eq=False)
class CubeCfar:
    """CFAR on a stack of cubes, which dispatch passes with the shape (N, D x H, W)."""

    window: Window
    shape: tuple[int, ...]
    """(D, H, W)."""
    result_type: np.dtype
    pixel_format: PixelFormat
    planes: tuple[BatchedCfar, BatchedCfar]
    """Two-axis operations on the views (D x H, W) and (D, H x W), which estimate the clutter."""
    halo = None

    @classmethod
    def from_settings(cls, settings: Any, dtype: np.dtype, shape: tuple[int, ...], axes: Axes) -> Self:
        """Validate the `CfarSettings` of a call with three `axes`."""
        if settings.method in ("go", "so") or settings.clutter != "rayleigh":
            raise ValueError(
                "three axes need method 'ca', 'os', 'tm' or 'log' and clutter 'rayleigh'; got "
                f"method={settings.method!r}, clutter={settings.clutter!r}"
            )
        if not isinstance(settings.looks, str | numbers.Real):
            raise ValueError("with three axes, looks must be a number or 'auto'; a model describes two axes")
        if settings.guard is None or settings.train is None:
            raise ValueError("guard and train have no default with three axes; pass both, such as 2 and 4")
        sizes, wrap = tuple(shape[axis] for axis in axes.spanned), axes.list_setting("wrap", settings.wrap)
        if not all(isinstance(wraps, bool | np.bool_) for wraps in wrap):
            raise TypeError(
                f"wrap must be True or False, or one of them for each axis; got {settings.wrap!r}"
            )
        guard, train = (
            [validate_radius(name, value) for value in axes.list_setting(name, getattr(settings, name))]
            for name in ("guard", "train")
        )
        window = Window(tuple(guard), tuple(np.add(guard, train).tolist()), tuple(wrap))
        if not 0 < window.cells <= (2 * MAX_RADIUS + 1) ** 2:
            raise ValueError(
                f"guard={settings.guard!r}, train={settings.train!r} give a ring of {window.cells} cells; it "
                f"must have 1 to {(2 * MAX_RADIUS + 1) ** 2}"
            )
        for size, radius, wraps in zip(sizes, window.outer, wrap, strict=True):
            if wraps and 0 < size <= 2 * radius:
                raise ValueError(
                    f"guard + train is {radius} along a wrapped axis of {size} cells, so the ring would "
                    f"overlap itself; it must be at most {(size - 1) // 2}"
                )
        plane = settings._replace(function="peaks", axes=(0, 1), guard=2, train=2, wrap=False)
        first, second = (
            plane.plan(dtype, (math.prod(sizes[:split]), math.prod(sizes[split:])))[0] for split in (2, 1)
        )
        result_type = get_real_dtype(dtype) if settings.function == "threshold" else np.dtype(bool)
        return cls(window, sizes, result_type, first.pixel_format, (first, second))

    def run(self, backend: Backend, image: Array, valid: Array, out: Array) -> None:
        self._run_detectors(backend, image, valid, out)

    def find_peaks(self, backend: Backend, image: Array, valid: Array) -> tuple[np.ndarray, ...]:
        """Return, on the host, the peaks' flat indices, powers, noises and (7, K) powers along the axes."""
        mask = backend.empty(tuple(image.shape), np.dtype(bool))
        looks, pixel_format = self._run_detectors(backend, image, valid, mask)
        flagged = devices.to_host(get_array_module(mask).where(mask.reshape(-1))[0])
        pixels, valid = image.reshape(-1), None if valid is None else valid.reshape(-1)
        box, window = np.ones((3, 3, 3), bool), self.window.clip_to_shape(self.shape)
        footprint, batch_size = window.build_footprint(), _MAX_GATHERED_CELLS // max(window.cells, 27) + 1
        parts = []
        for start in range(0, max(len(flagged), 1), batch_size):
            cells = flagged[start : start + batch_size]
            power, neighbours = self._gather_power(pixels, pixel_format, valid, cells, box)
            is_peak = ~((power > power[13]) | ((power == power[13]) & (neighbours < cells))).any(axis=0)
            cells, power = cells[is_peak], power[:, is_peak]
            rings = self._gather_power(pixels, pixel_format, valid, cells, footprint)[0]
            noise = estimate_noise(rings, self.planes[0].rule_settings, looks[cells // math.prod(self.shape)])
            parts.append((cells, power[13], noise, power[_CROSS]))
        return tuple(np.concatenate(column, axis=-1) for column in zip(*parts, strict=True))

    def _gather_power(
        self, pixels: Array, pixel_format: PixelFormat, valid: Array, cells: np.ndarray, footprint: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (footprint cells, K) power under `footprint` around K `cells`, and its flat indices."""
        index, remainder = np.divmod(cells, math.prod(self.shape))
        centres, is_inside = np.unravel_index(remainder, self.shape), np.True_
        for axis, offsets in enumerate(np.nonzero(footprint)):
            size, side = self.shape[axis], footprint.shape[axis]
            lines = centres[axis] + np.arange(side)[:, None] - side // 2
            is_inside = is_inside & (((lines >= 0) & (lines < size)) | self.window.wrap[axis])[offsets]
            index = index * size + (lines % size)[offsets]
        if valid is not None:
            is_inside = is_inside & devices.to_host(valid[index])
        return to_power(devices.to_host(take_indices(pixels, index)), pixel_format, is_inside), index

    def _run_detectors(
        self, backend: Backend, image: Array, valid: Array, out: Array
    ) -> tuple[np.ndarray, PixelFormat]:
        """Write the masks or thresholds to `out`. Return each cube's looks, and the format with any fill."""
        count, depth = len(image), self.shape[0]
        views = [None if array is None else array.reshape(count, depth, -1) for array in (image, valid)]
        clutters, indices = self.planes[0]._group_by_clutter(image, valid)
        depth_clutters, depth_indices = self.planes[1]._group_by_clutter(*views)
        fills = [0.0 if clutter.zero_is_fill else clutter.nodata for clutter in clutters]
        nodata = next((fill for fill in fills if fill is not None), self.pixel_format.nodata)
        pixel_format = self.pixel_format._replace(nodata=nodata)
        for cube in range(count):
            clutter = clutters[indices[cube]]
            correlation = depth_clutters[depth_indices[cube]].correlation[0], *clutter.correlation
            detector = _build_detector(
                self.window, self.planes[0].rule_settings, pixel_format, clutter, correlation
            )
            arrays = (None if a is None else a[cube].reshape(1, *self.shape) for a in (image, valid, out))
            detector.run(backend, *arrays)
        return np.array([clutter.looks for clutter in clutters])[indices], pixel_format


@functools.lru_cache(maxsize=32)
def _build_detector(
    window: Window,
    settings: RuleSettings,
    pixel_format: PixelFormat,
    clutter: Clutter,
    correlation: tuple[float, ...],
) -> ArrayDetector:
    """Build the detector. Correlated cells take the multiplier of their effective number."""
    # Without correlation, a rule depends only on its ring's number of cells.
    table = settings.build_rule(window, clutter._replace(correlation=(0, 0))).table  # type: ignore[arg-type]
    if any(correlation) and settings.factor is None:
        footprint = covariances = window.build_footprint()
        for neighbours in correlation:  # Each product moves its axis to the end.
            lags = np.subtract.outer(*[np.arange(len(covariances))] * 2)
            covariances = np.tensordot(covariances, neighbours ** (lags * lags), (0, 0))
        sizes = np.arange(1.0, len(table))
        effective_sizes = sizes / covariances[footprint].mean()
        table = np.append(np.nan, np.exp(np.interp(-1 / effective_sizes, -1 / sizes, np.log(table[1:]))))
    return ArrayDetector(window, settings, table, pixel_format)
