"""The scene pipeline's ships as a `Result`, and the background image to draw them on."""

from collections.abc import Callable

import numpy as np

from oeyolo._predict.result import Result
from oeyolo._preprocessing.levels import WHITE, band_to_levels, fit_white, sample_pixels
from oeyolo._spec import Spec
from sarcfar.scene import Band, Scene, SceneResult
from sarcfar.support import Window

_MAX_DRAWING_SIDE = 8192


def to_result(scene_result: SceneResult, spec: Spec) -> Result:
    """Return the network's boxes of a scene's ships, best first."""
    ships = sorted(scene_result.ships, key=lambda ship: -(ship.score or 0))
    class_indices = {name: index for index, name in enumerate(spec.names)}
    rotated = spec.architecture.rotated
    return Result(
        np.array([ship.detection.box for ship in ships], np.float32).reshape(-1, 4),
        np.array([ship.score for ship in ships], np.float32),
        np.array([class_indices[ship.label or ""] for ship in ships], np.int64),
        np.array([ship.corners for ship in ships], np.float32).reshape(-1, 4, 2) if rotated else None,
    )


def read_background(reopen: Callable[[], Scene]) -> tuple[np.ndarray, int]:
    """Return the first band of a scene as an 8-bit image, and its downsampling factor."""
    scene, shrink = reopen(), 1
    channel = scene.channels[0]
    if max(scene.shape) <= _MAX_DRAWING_SIDE:
        band = channel.to_band(channel.read_patch(Window.from_shape(scene.shape)))
    else:
        power, shrink = scene.overview(_MAX_DRAWING_SIDE)
        band = Band(power, None, squared=False, zero_is_data=True)
    white = WHITE if channel.physical_dtype == np.uint8 else fit_white(sample_pixels(band.power((1, 1))))
    levels = band_to_levels(band, white)
    return levels if levels.dtype == np.uint8 else levels.round().astype(np.uint8), shrink
