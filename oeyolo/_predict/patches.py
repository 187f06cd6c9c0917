"""One patch of a scene, and the views of it that the network gets."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import sarcfar
from oeyolo._predict import prescreen
from oeyolo._predict.framing import MAX_ZOOM, Framing
from oeyolo._predict.result import Result
from oeyolo._preprocessing.levels import (
    SEA_GREY,
    band_to_levels,
    fit_white,
    get_trained_white,
    has_gaps,
    sample_pixels,
    stack_bands,
)
from oeyolo._spec import Spec
from sarcfar import Detection
from sarcfar.scene import Band, Layer
from sarcfar.support import Pair, Tile, Window

_STRETCH_SAMPLE = 8192  # cells

# A retry presents an echo as ship data sets present a ship. Lengths are in the network's pixels.
_SHIP_LENGTHS = (32, 96)
_MAX_COMPACT_LENGTH = 400
_STRONG_DB = 10.0
_PEAK_OVER_WHITE = 2.5  # in amplitude, as is the next
_MIN_WHITE_OVER_SEA = 4.0


@dataclass
class PrescreenBand:
    """One band of a scene, and the `cell` of its prescreen."""

    band_index: int
    layer: Layer
    cell: Pair

    @functools.cached_property
    def factor(self) -> float:
        """The prescreen's multiplier, which a plain image never needs."""
        return prescreen.compute_multiplier(self.layer, self.cell)


class View(NamedTuple):
    """One network input: the grey `levels` of a `window` of a patch, resized to `size`."""

    window: Window
    levels: np.ndarray
    size: Pair
    echo: Detection | None = None
    """The echo that this view retries, if any."""


def get_prescreen_cell(framing: Framing) -> Pair:
    """The pixels that the prescreen averages: about the area of the smallest detectable ship."""
    rows, cols = (1 if zoom >= 3 else max(2, round(2 / zoom)) for zoom in framing.zoom)
    return rows, cols


class Patch:
    """The `bands` that the network takes together, in `tile.outer`, whose corner is the origin."""

    def __init__(
        self,
        bands: Sequence[Band],
        channels: Sequence[PrescreenBand],
        tile: Tile,
        framing: Framing,
        spec: Spec,
    ) -> None:
        self.bands, self.channels, self.tile, self._framing = bands, channels, tile, framing
        self._cell = get_prescreen_cell(framing)
        self._trained_whites = [
            get_trained_white(spec, k, band, channels[k].layer.scale) for k, band in enumerate(bands)
        ]
        self.is_stretched = None in self._trained_whites
        """Whether it is unlike the training images, and so is stretched by its clutter."""

    @functools.cached_property
    def has_gaps(self) -> bool:
        return any(map(has_gaps, self.bands))

    def make_whole_views(self) -> list[View]:
        """One view of everything, unless there is no data."""
        has_data = any(band.count_valid() for band in self.bands)
        return [self._make_view(Window.from_shape(self.tile.outer.shape))] if has_data else []

    def make_prescreened_views(self) -> list[View]:
        """Views of the echoes in the core, at the scale and stretch of the whole view."""
        shape = self.tile.outer.shape
        windows = prescreen.find_echo_windows(
            self._echoes, self._cell, self._framing.block, shape, self.tile.inner
        )
        return [self._make_view(window) for window in windows]

    def contain_echoes(self, boxes: np.ndarray) -> np.ndarray:
        """Whether each box contains an echo."""
        return np.array([self._echoes[self._box_to_cell_slices(box)].any() for box in boxes], bool)

    def make_retry_views(self, detections: Result, pixel_size: tuple[float, float] | None) -> list[View]:
        """Views of each strong, compact echo at sea that has no box, at an adapted scale and stretch."""
        unmatched, core = self._echoes.copy(), self.tile.inner
        for box in detections.boxes:
            unmatched[self._box_to_cell_slices(box)] = False
        if not unmatched[self._box_to_cell_slices((core.left, core.top, core.right, core.bottom))].any():
            return []
        views = []
        for band_index in range(len(self.bands)):
            for echo in self._detect_compact_echoes(band_index, pixel_size):
                row, col = echo.row + 0.5, echo.col + 0.5
                in_core = core.top <= row < core.bottom and core.left <= col < core.right
                if (
                    in_core
                    and echo.contrast_db >= _STRONG_DB
                    and not contains_echo(detections.boxes, echo).any()
                ):
                    views += self._make_echo_views(echo)
        return views

    def _detect_compact_echoes(
        self, band_index: int, pixel_size: tuple[float, float] | None
    ) -> list[Detection]:
        """The CFAR finder's detections in one band, with any bright ground masked."""
        band, cells = self.bands[band_index], self._cells[band_index]
        sea = max(
            _compute_positive_quantile(sample_pixels(cells, _STRETCH_SAMPLE), 0.25),
            self.channels[band_index].layer.levels[0],
        )
        ground = prescreen.mask_bright_ground(cells, sea)
        if ground.any():
            height, width = band.pixels.shape
            band = band.within(~ground.repeat(self._cell[0], 0).repeat(self._cell[1], 1)[:height, :width])
        return sarcfar.detect(
            band.pixels,
            valid=band.valid,
            scale="amplitude" if band.squared else "intensity",
            nodata=None if band.zero_is_data else 0,
            pixel_size=pixel_size,
        )

    @functools.cached_property
    def _cells(self) -> list[np.ndarray]:
        return [band.power(self._cell) for band in self.bands]

    @functools.cached_property
    def _echoes(self) -> np.ndarray:
        masks = [
            prescreen.find_echoes(cells, channel.layer, channel.factor)
            for cells, channel in zip(self._cells, self.channels, strict=True)
        ]
        return functools.reduce(np.logical_or, masks)

    @functools.cached_property
    def _whites(self) -> list[float]:
        return [
            white or fit_white(sample_pixels(self._cells[k], _STRETCH_SAMPLE))
            for k, white in enumerate(self._trained_whites)
        ]

    def _box_to_cell_slices(self, box: Sequence[float] | np.ndarray) -> tuple[slice, slice]:
        (x0, y0, x1, y1), (rows, cols) = np.maximum(box, 0).tolist(), self._cell
        return slice(int(y0 / rows), math.ceil(y1 / rows)), slice(int(x0 / cols), math.ceil(x1 / cols))

    def _make_view(self, window: Window) -> View:
        return View(
            window, self._compute_levels(window, self._whites), self._framing.scale_shape(window.shape)
        )

    def _make_echo_views(self, echo: Detection) -> list[View]:
        x0, y0, x1, y1 = echo.box
        down, across = self._framing.zoom
        length = math.hypot((y1 - y0) * down, (x1 - x0) * across)
        if length > _MAX_COMPACT_LENGTH:
            return []
        enlargement = min(np.clip(length, *_SHIP_LENGTHS) / length, MAX_ZOOM / min(down, across))
        views = []
        for factor in (1.0,) if 0.85 < enlargement < 1.15 else (enlargement, 1.0):
            side = 128 + 64 * round(length * factor / 64)
            radius = math.ceil(side / 2 / (down * factor)), math.ceil(side / 2 / (across * factor))
            row, col, (height, width) = round(echo.row), round(echo.col), self.tile.outer.shape
            window = Window(
                max(row - radius[0], 0),
                min(row + radius[0], height),
                max(col - radius[1], 0),
                min(col + radius[1], width),
            )
            size = (
                round(window.shape[0] * side / 2 / radius[0]),
                round(window.shape[1] * side / 2 / radius[1]),
            )
            views.append(
                View(window, self._compute_levels(window, self._fit_echo_whites(echo, window)), size, echo)
            )
        return views

    def _fit_echo_whites(self, echo: Detection, window: Window) -> list[float]:
        """Each band's white, at which the echo saturates and its sidelobes do not."""
        around = self._box_to_cell_slices((window.left, window.top, window.right, window.bottom))
        whites = []
        for cells, trained in zip(self._cells, self._trained_whites, strict=True):
            sea, peak = (
                _compute_positive_quantile(cells[around], 0.4),
                _compute_positive_quantile(cells[self._box_to_cell_slices(echo.box)], 1),
            )
            fitted = max(math.sqrt(peak) / _PEAK_OVER_WHITE, math.sqrt(sea) * _MIN_WHITE_OVER_SEA)
            whites.append(trained or fitted)
        return whites

    def _compute_levels(self, window: Window, whites: Sequence[float]) -> np.ndarray:
        planes = []
        for band, trained, white in zip(self.bands, self._trained_whites, whites, strict=True):
            plane = band_to_levels(band.crop(window), white)
            if trained is None and not plane.all():
                # Among black, a pocket of open water would look like a ship.
                plane[plane == 0] = min(_compute_positive_quantile(plane, 0.5), SEA_GREY)
            planes.append(plane)
        return stack_bands(planes)


def contains_echo(boxes: np.ndarray, echo: Detection) -> np.ndarray:
    """Whether each box contains the echo's centre."""
    centre = (echo.col + 0.5, echo.row + 0.5)
    return np.all((boxes[:, :2] <= centre) & (centre <= boxes[:, 2:]), axis=1)


def _compute_positive_quantile(values: np.ndarray, fraction: float) -> float:
    """Return the quantile `fraction` of the positive `values`, or 1 if there are none."""
    values = values[values > 0]
    rank = round(fraction * (values.size - 1))
    return float(np.partition(values, rank)[rank]) if values.size else 1.0
