"""A scene's bright echoes, on land and at sea: the potential sources of ghosts and sidelobes.

They are collected while the tiles are in memory, so that no stage has to read the scene again.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from sarcfar._base.tiles import Pair, Window
from sarcfar._objects import Band, Layer, tuning
from sarcfar.scene._scene import Scene
from sarcfar.scene._ships import Ship

ECHO_DTYPE = np.dtype(
    [("block", np.int64), ("band", np.int32), ("row", np.int32), ("col", np.int32), ("power", np.float32)]
)
"""The brightest pixel of one square block of one band."""

_BLOCK_METRES, _MIN_BLOCK_SIDE = 160.0, 4
MAX_SOURCE_DISTANCE_METRES = 8000.0
"""The distance from the searched area within which echoes are collected."""


class EchoCollector(NamedTuple):
    """The parameters for collecting a scene's echoes."""

    min_powers: tuple[float, ...]
    """For each band, the power that an echo must exceed."""
    radius: Pair
    """The maximum (rows, cols) from the searched area to a source. More distant echoes are not used."""
    block_size: int = _MIN_BLOCK_SIDE
    """The side of a block in pixels. Each block yields at most one echo."""

    @classmethod
    def from_scene(cls, scene: Scene, layers: Sequence[Layer]) -> Self:
        if not scene.pixel_size:
            return cls((math.inf,) * len(layers), (0, 0))
        min_powers = tuple(tuning.MIN_SOURCE_RATIO * (layer.sea_power() or math.inf) for layer in layers)
        rows, cols = (math.ceil(MAX_SOURCE_DISTANCE_METRES / spacing) for spacing in scene.pixel_size)
        return cls(
            min_powers, (rows, cols), max(round(_BLOCK_METRES / max(scene.pixel_size)), _MIN_BLOCK_SIDE)
        )

    def collect_echoes(self, band: Band, window: Window, band_index: int) -> np.ndarray:
        """Return the echoes of `band`, which is the scene's `window` without the land mask."""
        if self.min_powers[band_index] == math.inf:
            return np.empty(0, ECHO_DTYPE)
        peaks = band.block_peaks((window.top, window.left), self.block_size, self.min_powers[band_index])
        echoes = np.empty(len(peaks), ECHO_DTYPE)
        echoes["band"] = band_index
        echoes["row"], echoes["col"], echoes["power"] = peaks.T
        block_rows, block_cols = (peaks[:, :2] // self.block_size).astype(np.int64).T
        echoes["block"] = band_index << 54 | block_rows << 27 | block_cols
        return echoes


def join_echoes(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate the tiles' echoes, keeping one per block so that the result is independent of tiling."""
    echoes = np.frombuffer(bytearray().join(part.data for part in parts if len(part)), ECHO_DTYPE)
    if not len(echoes):
        return echoes
    echoes = echoes[np.lexsort((echoes["row"], echoes["col"], -echoes["power"], echoes["block"]))]
    return echoes[np.diff(echoes["block"], prepend=-1) != 0]


def get_peak_powers(ships: Sequence[Ship]) -> np.ndarray:
    """Return each ship's peak power, or infinity, which no echo exceeds, if the finder reported none."""
    return np.array([ship.detection.peak_power or math.inf for ship in ships])
