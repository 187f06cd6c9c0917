"""Validation of the arguments of the CFAR functions, which gives the operation to run."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sarcfar._base import codes
from sarcfar._base.pixels import Nodata, PixelFormat
from sarcfar._core import footprints
from sarcfar._core.axes import Axes, Axis, AxisOrAxes
from sarcfar._core.backend import Operation
from sarcfar._core.batching import BatchedCfar
from sarcfar._core.clutter import TEXTURED_DISTRIBUTIONS, Clutter, ClutterModel, RuleSettings
from sarcfar._core.cube import CubeCfar
from sarcfar._core.window import Cells, Ring, validate_radius

if TYPE_CHECKING:
    from sarcfar._core.estimation.estimator import ClutterEstimator


class CfarSettings(NamedTuple):
    """The unvalidated arguments of `cfar`, `threshold`, `mcfar` or `peaks`."""

    function: str
    pfa: float
    guard: Cells | None
    train: Cells | None
    scale: str | None
    looks: float | str | ClutterModel
    method: str
    clutter: str
    rank: float | tuple[float, float]
    factor: float | None
    nodata: Nodata
    axes: AxisOrAxes = None
    wrap: bool | tuple[bool, ...] = False
    channel_axis: Axis | None = None
    open_radius: int = 0
    close_radius: int = 0

    def plan(self, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[Operation, Axes]:
        """Validate the settings. Return a `Cfar` if one kernel call suffices, else a `BatchedCfar`."""
        axes = (
            Axes.from_last_two(shape)
            if self.function == "mcfar"
            else Axes.from_shape(shape, self.axes, self.channel_axis)
        )
        if len(axes.spanned) == 3:
            return CubeCfar.from_settings(self, dtype, shape, axes), axes
        wrap = axes.expand_setting("wrap", self.wrap, False)
        if not all(isinstance(is_wrapped, bool | np.bool_) for is_wrapped in wrap):
            raise TypeError(f"wrap must be True or False, or one of them for each axis; got {self.wrap!r}")
        ring = Ring.fit_to_image(self.guard, self.train, axes, shape, wrap)
        pixel_format = PixelFormat.from_dtype(dtype, self.scale, self.nodata)
        rule_settings = RuleSettings.from_arguments(
            self.method, self.clutter, self.pfa, self.rank, self.factor
        )
        steps = footprints.build_disc_steps(validate_radius("open_radius", self.open_radius), (True, False))
        steps += footprints.build_disc_steps(
            validate_radius("close_radius", self.close_radius), (False, True)
        )

        channels = 1 if axes.channel is None else shape[axes.channel]
        if axes.channel is not None:
            rule_settings.check_channels(channels)
        is_auto_looks = isinstance(self.looks, str) and self.looks == "auto"
        if isinstance(self.looks, ClutterModel):
            fixed_clutter = Clutter.from_model(self.looks, self.clutter, channels)
            if self.looks.fill_value == 0:
                zero_is_fill = self._may_zero_be_fill(dtype, pixel_format, rule_settings)
                fixed_clutter = fixed_clutter._replace(zero_is_fill=zero_is_fill)
            elif self.looks.fill_value is not None and isinstance(self.nodata, str):
                pixel_format = PixelFormat.from_dtype(dtype, self.scale, self.looks.fill_value)
        else:
            fixed_clutter = Clutter.from_looks(1 if is_auto_looks else self.looks, channels)
        estimator = (
            self._build_estimator(dtype, axes.get_image_shape(shape), ring, pixel_format, rule_settings)
            if is_auto_looks
            else None
        )
        operation = BatchedCfar(
            dtype,
            ring,
            pixel_format,
            rule_settings,
            None if self.function == "threshold" else steps,
            wrap,
            fixed_clutter,
            estimator,
        )
        is_single_call = estimator is None and not any(wrap) and not fixed_clutter.zero_is_fill
        if is_single_call and axes.channel is None and self.function != "peaks":
            return operation.get_job(fixed_clutter), axes
        return operation, axes

    def _may_zero_be_fill(
        self, dtype: np.dtype, pixel_format: PixelFormat, rule_settings: RuleSettings
    ) -> bool:
        is_auto_nodata = isinstance(self.nodata, str) and pixel_format.scale != codes.DB
        return dtype == np.uint8 and is_auto_nodata and rule_settings.domain != codes.LOG_POWER

    def _build_estimator(
        self,
        dtype: np.dtype,
        shape: tuple[int, int],
        ring: Ring,
        pixel_format: PixelFormat,
        rule_settings: RuleSettings,
    ) -> "ClutterEstimator | None":
        """Return the clutter estimator, or None if no estimate could change the result."""
        zero_may_be_fill = self._may_zero_be_fill(dtype, pixel_format, rule_settings)
        may_have_db_fill = isinstance(self.nodata, str) and pixel_format.scale == codes.DB
        if 0 in shape or (rule_settings.factor is not None and not (zero_may_be_fill or may_have_db_fill)):
            return None
        # Imported lazily, since it imports Numba.
        from sarcfar._core.estimation.estimator import (
            MIN_TAIL_IMAGE_CELLS,
            ClutterEstimator,
            build_sample_grids,
            compute_fade_weight,
        )

        return ClutterEstimator(
            pixel_format,
            is_complex=dtype.kind == "c",
            zero_may_be_fill=zero_may_be_fill,
            may_have_db_fill=may_have_db_fill,
            may_be_logarithmic=self.scale is None and dtype.kind in "ui" and dtype.itemsize == 2,
            fits_tail=rule_settings.uses_tail and math.prod(shape) >= MIN_TAIL_IMAGE_CELLS,
            texture=rule_settings.clutter if rule_settings.clutter in TEXTURED_DISTRIBUTIONS else None,
            # Quantization is coarser where tables are slower to compute, or less sensitive to the value.
            looks_steps=1 if rule_settings.statistic == codes.MEAN else 2,
            correlation_step=min(0.07 * math.sqrt(max(ring.cells / 64, 1)), 0.4),
            fade_weight=compute_fade_weight(shape, ring.cells, rule_settings.pfa),
            grids=build_sample_grids(shape),
        )
