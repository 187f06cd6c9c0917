"""Reading small files in full, by the same rules as scenes, for training and for data set images."""

import math
from typing import NamedTuple

import numpy as np

from sarcfar import pictures
from sarcfar._base.errors import prefix_errors
from sarcfar._base.files import StrPath
from sarcfar._base.pixels import parse_scale
from sarcfar._base.tiles import Window
from sarcfar.scene._formats import plain_images
from sarcfar.scene._inputs import band_selection, scene_opening
from sarcfar.scene._radiometry.scale_inference import ScaleHints
from sarcfar.scene._scene import OpenRequest


class Bands(NamedTuple):
    """All pixels of a file."""

    pixels: np.ndarray
    """(C, H, W)."""
    valid: np.ndarray | None
    """(H, W): False where any band is no-data, masked or transparent. None if all pixels are valid."""
    scale: str | None
    """The first band's scale. None for floats whose metadata and values do not determine it."""
    names: tuple[str, ...]
    """Each band's polarisation or name, or an empty string."""


def read_bands(
    path: StrPath, *, band: str | int | None = None, scale: str | None = None, nodata: float | None = None
) -> Bands:
    """Read the bands named as polarisations, or else all bands. Integers keep their stored dtype."""
    if band is None and nodata is None and str(path).lower().endswith(plain_images.SUFFIXES):
        pixels, valid = pictures.decode_bands(path)
        return Bands(pixels, valid, parse_scale(scale or "amplitude"), ("",) * len(pixels))
    request, hints = (
        OpenRequest(band_selection.parse_band_names(band), georeference=False),
        ScaleHints(detect_image_stretch=False),
    )
    source = scene_opening.resolve_single_source(path)
    with prefix_errors(source):
        scene = scene_opening.read_scene(source, request, hints, nodata, max_unnamed=math.inf)
        if len(scene.channels) * math.prod(scene.shape) > pictures.MAX_PIXELS:
            raise ValueError(
                f"is too large to read in full: {len(scene.channels)} bands of shape {scene.shape} exceed "
                f"{pictures.MAX_PIXELS:,} values"
            )
        layers, masks = zip(*scene.read(Window.from_shape(scene.shape)), strict=True)
        scene.check()
    valid = np.logical_and.reduce([mask for mask in masks if mask is not None])
    first = scene.channels[0]
    return Bands(
        layers[0][None] if len(layers) == 1 else np.stack(layers),
        None if np.all(valid) else valid,
        "amplitude" if first.dtype.kind == "c" else parse_scale(scale) if scale else first.scale,
        tuple(channel.polarisation or channel.name for channel in scene.channels),
    )
