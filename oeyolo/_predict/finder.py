"""The network as the detector of sarcfar's scene pipeline."""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oeyolo._predict.framing import Framing
from oeyolo._predict.loading import load_network, resolve_weights_path
from oeyolo._predict.merging import merge_views
from oeyolo._predict.network import LoadedNetwork
from oeyolo._predict.patches import Patch, PrescreenBand, View, contains_echo, get_prescreen_cell
from oeyolo._predict.result import Result
from oeyolo._predict.selection import Selection
from oeyolo._preprocessing.resample import RESOLUTIONS
from oeyolo._preprocessing.sources import check_bands
from sarcfar import Detection
from sarcfar.scene import Band, Found, Layer
from sarcfar.support import Pair, StrPath, Tile, Window, subdivide_tile
from sarcfar.support.scenes import measure_box

CALIBRATION = (2.21, 1.07)
"""The log-odds that a box is a ship: this slope times its score's log-odds above the weights' threshold, plus
this offset. The job `confidence` of `benchmarks.detector.prediction` fits them, for the shipped weights on
the validation splits of SSDD and HRSID."""

_loading_lock = threading.Lock()


class _ViewDetections(NamedTuple):
    """The boxes of one view, in the scene's pixels, and the oriented box measured in each."""

    window: Window
    boxes: Result
    measurements: list[Detection]
    bands: tuple[int, ...]
    is_plain: bool


class NetworkFinder:
    """A `sarcfar.scene.Finder` that runs the network. Its result does not depend on the tiling.

    Give ``functools.partial(NetworkFinder, ...)``, with the keywords below, as the `finder` of
    `sarcfar.scene.detect_scene`, which fills in `layers`, `shape` and `pixel_size`.

    Parameters
    ----------
    weights : path or Detector, optional
        As for `load`, or what that returned. The workers of a cluster need a path.
    device : str, optional
        As for `load`.
    conf, iou, imgsz, screen, resolution
        As for `Detector.predict`.
    measure : bool
        False saves fitting an oriented box in each box, and takes a ship's centre and size from the box.

    Examples
    --------
    >>> import oeyolo
    >>> from sarcfar import pictures, scene, simulate
    >>> sea = simulate.sea((300, 300), ships=3, looks=4.4, length_px=(15, 25))
    >>> pictures.write_picture("sea.tif", simulate.to_uint16(sea.image))
    >>> len(scene.detect_scene("sea.tif", pixel_size=10, finder=oeyolo.NetworkFinder).ships)
    3
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        shape: Pair,
        pixel_size: tuple[float, float] | None,
        weights: StrPath | LoadedNetwork | None = None,
        conf: float | None = None,
        device: str | None = None,
        *,
        iou: float | None = None,
        imgsz: int | None = None,
        screen: bool = True,
        resolution: int = RESOLUTIONS[0],
        measure: bool = True,
    ) -> None:
        self._weights = (
            weights if isinstance(weights, LoadedNetwork) else resolve_weights_path(weights).absolute()
        )
        self._device, self._shape, self._pixel_size, self._screen = device, shape, pixel_size, screen
        spec = self._get_network().spec
        self._selection = Selection.from_settings(spec, conf, iou, resolution)
        self._framing = framing = Framing.from_image(spec, shape, pixel_size, imgsz)
        self._imgsz, self._measure = imgsz, measure
        self.step, self.halo = shape if framing.is_whole else framing.core, framing.halo

        check_bands(spec, len(layers))
        channels = [
            PrescreenBand(index, layer, get_prescreen_cell(framing)) for index, layer in enumerate(layers)
        ]
        self._groups = [channels] if spec.architecture.bands > 1 else [[channel] for channel in channels]

    def settings(self) -> dict[str, object]:
        network = self._get_network()
        name = self._weights.name if isinstance(self._weights, Path) else None
        return {
            "detector": network.spec.architecture.name,
            "weights": "shipped" if self._weights == resolve_weights_path(None).absolute() else name,
            "conf": self._selection.conf,
            "iou": self._selection.iou,
            "imgsz": self._imgsz,
            "screen": self._screen,
            "device": str(network.device),
        }

    def find_bands(self, bands: Sequence[Band], tile: Tile) -> list[_ViewDetections]:
        return self._search_patches(self._cut_patches(bands, tile))

    def merge(self, candidates: Sequence[list[_ViewDetections]]) -> list[Found]:
        """Keep the best of the boxes that several views give one ship, and return them best first."""
        spec = self._get_network().spec
        views = sorted(
            (view for part in candidates for view in part), key=lambda view: (view.window, view.bands)
        )
        measurements = [measurement for view in views for measurement in view.measurements]
        bands = [view.bands for view in views for _ in view.measurements]
        ships, members = merge_views(
            [view.boxes for view in views],
            [view.window for view in views],
            self._shape,
            drop_nested=not all(view.is_plain for view in views),
        )
        merged = []
        for k, (rows, box, score, label) in enumerate(
            zip(members, *(x.tolist() for x in ships), strict=True)
        ):
            measurement = _fit_to_box(measurements[rows[0]], tuple(box))
            merged.append(
                Found(
                    dataclasses.replace(measurement, confidence=compute_confidence(score, spec.threshold)),
                    sorted({band for row in rows for band in bands[row]}),
                    score,
                    spec.names[label],
                    None if ships.corners is None else tuple(map(tuple, ships.corners[k].tolist())),
                )
            )
        return merged

    def _cut_patches(self, bands: Sequence[Band], tile: Tile) -> list[Patch]:
        patches, spec = [], self._get_network().spec
        for part in subdivide_tile(tile, self.step, self.halo):
            window = part.outer.add_offset(-tile.outer.top, -tile.outer.left)
            for channels in self._groups:
                cropped = [bands[channel.band_index].crop(window) for channel in channels]
                patches.append(Patch(cropped, channels, part, self._framing, spec))
        return patches

    def _search_patches(self, patches: Sequence[Patch]) -> list[_ViewDetections]:
        """Predict on each patch's views, and then retry the strong echoes that have no box."""
        views = []
        for patch in patches:
            skips_prescreen = not self._screen or (self._is_plain(patch) and self._framing.is_whole)
            views += [
                (patch, view)
                for view in (patch.make_whole_views() if skips_prescreen else patch.make_prescreened_views())
            ]
        first, views = self._predict_views(views), []
        for patch in patches:
            if not self._is_plain(patch):
                detections = Result.joined([boxes for owner, _, boxes in first if owner is patch])
                views += [(patch, view) for view in patch.make_retry_views(detections, self._pixel_size)]
        return [self._measure_view(*outcome) for outcome in first + self._predict_views(views)]

    def _is_plain(self, patch: Patch) -> bool:
        """Whether it is like the training images, and so needs no retry."""
        return not (self._pixel_size or patch.is_stretched)

    def _predict_views(self, views: Sequence[tuple[Patch, View]]) -> list[tuple[Patch, View, Result]]:
        """The views in which the network finds ships, and their boxes in the patch's pixels."""
        results = self._get_network().predict_batch(
            [view.levels for _, view in views], [view.size for _, view in views], self._selection
        )
        nonempty = []
        for (patch, view), result in zip(views, results, strict=True):
            result = result.moved(view.window.top, view.window.left)
            if view.echo:
                result = result.take(np.flatnonzero(contains_echo(result.boxes, view.echo))[:1])
            elif not self._is_plain(patch) or (
                self._screen and (patch.has_gaps or not self._framing.is_whole)
            ):
                result = result.take(patch.contain_echoes(result.boxes))
            if len(result.scores):
                nonempty.append((patch, view, result))
        return nonempty

    def _measure_view(self, patch: Patch, view: View, result: Result) -> _ViewDetections:
        core, outer = patch.tile
        result = result.moved(outer.top, outer.left)
        low, high = result.boxes[:, :2], result.boxes[:, 2:]
        result = result.take(
            np.all((low < (core.right, core.bottom)) & (high > (core.left, core.top)), axis=1)
        )
        channel, measurements = patch.channels[0], []
        for box in map(tuple, result.boxes.tolist()):
            measurement = self._measure and measure_box(
                patch.bands[0], channel.layer, box, outer, self._pixel_size
            )
            measurements.append(
                dataclasses.replace(
                    measurement or _box_to_detection(box, self._pixel_size), band=channel.band_index
                )
            )
        band_indices = tuple(channel.band_index for channel in patch.channels)
        return _ViewDetections(
            view.window.add_offset(outer.top, outer.left),
            result,
            measurements,
            band_indices,
            self._is_plain(patch),
        )

    def _get_network(self) -> LoadedNetwork:
        if isinstance(self._weights, LoadedNetwork):
            return self._weights
        return load_shared_network(self._weights, self._device)


def load_shared_network(weights: Path, device: str | None) -> LoadedNetwork:
    """Return one network for all the scenes and tiles of a process, reloaded if its file changes."""
    with _loading_lock:
        return _load_cached(weights, weights.stat().st_mtime_ns if weights.exists() else None, device)


def compute_confidence(score: float, threshold: float) -> float:
    """Return the probability that a box is a ship, from its `score` and the weights' `threshold`."""
    slope, offset = CALIBRATION
    return 1 / (1 + math.exp(-slope * (_compute_log_odds(score) - _compute_log_odds(threshold)) - offset))


def _compute_log_odds(probability: float) -> float:
    return math.log(max(probability, 1e-6) / max(1 - probability, 1e-6))


@functools.lru_cache(maxsize=2)
def _load_cached(weights: Path, modification_time: int | None, device: str | None) -> LoadedNetwork:
    return LoadedNetwork(*load_network(weights, device))


def _fit_to_box(measurement: Detection, box: tuple[float, ...]) -> Detection:
    """Return `measurement` for the merged `box`. If it was of a piece, its length grows as the box has."""
    if box == measurement.box:
        return measurement
    (x0, y0, x1, y1), piece = box, measurement.box
    growth = math.dist((x0, y0), (x1, y1)) / math.dist(piece[:2], piece[2:])
    return dataclasses.replace(
        measurement,
        row=(y0 + y1 - 1) / 2,
        col=(x0 + x1 - 1) / 2,
        box=(x0, y0, x1, y1),
        length_px=measurement.length_px * growth,
        length_m=measurement.length_m and measurement.length_m * growth,
    )


def _box_to_detection(box: tuple[float, ...], pixel_size: tuple[float, float] | None) -> Detection:
    """Return a detection whose centre and size are those of `box`."""
    x0, y0, x1, y1 = box
    row, col, height, width = (y0 + y1 - 1) / 2, (x0 + x1 - 1) / 2, y1 - y0, x1 - x0
    beam, length = sorted([height, width])
    beam_m, length_m = sorted([height * pixel_size[0], width * pixel_size[1]]) if pixel_size else (None, None)
    axis = 90.0 if width > height else 0.0
    return Detection(row, col, (x0, y0, x1, y1), length, beam, length_m, beam_m, axis, contrast_db=0.0)
