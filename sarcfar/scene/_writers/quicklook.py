"""Preview images: a scene with its ships marked, and a mask overlaid on its image."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sarcfar._base.files import StrPath, resolve_output_paths
from sarcfar.pictures import write_picture
from sarcfar.scene._search.plan import PartResult, SearchPlan
from sarcfar.scene._search.results import SceneResult, compute_box_corners

_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")

_MIN_IMAGE_SIDE = 1100
_MARKER_COLOUR = (255, 64, 48)
_MASKED_TINT = (0.74, 0.68, 0.54)
_NO_DATA_COLOUR = (28, 36, 64)


def to_grey(power: np.ndarray, sea: np.ndarray | bool = True) -> np.ndarray:
    """Return 8-bit amplitude, scaled so that the median of the valid `sea` is dark grey. NaN is black."""
    stride = max(1, int(math.sqrt(power.size / 1e5)))
    sample, is_sea = power[::stride, ::stride], np.broadcast_to(sea, power.shape)[::stride, ::stride]
    is_positive = sample > 0
    values = sample[is_positive & is_sea] if (is_positive & is_sea).any() else sample[is_positive]
    sea_level = np.median(values) if values.size else 1.0
    amplitude = np.sqrt(np.nan_to_num(power) / sea_level)
    return (255 * np.tanh(0.19 * amplitude)).astype(np.uint8)


def draw_overlay(grey: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return an RGB image of `grey` with the true pixels of `mask` in red."""
    image = np.repeat(grey[..., None], 3, axis=2)
    image[mask] = image[mask] // 4 + np.array(_MARKER_COLOUR, np.uint8) // 4 * 3
    return image


def get_quicklook_paths(target: StrPath, sources: Sequence[Path]) -> list[Path]:
    """Return each source's quick-look path: `target` itself, or a PNG in that directory."""
    return resolve_output_paths(target, sources, "_quicklook.png", _SUFFIXES)


def write_quicklook(path: Path, plan: SearchPlan, parts: Sequence[PartResult], result: SceneResult) -> None:
    """Write the downsampled first band, with masked areas tinted and each ship outlined and circled."""
    overview_factor = plan.overview_factor
    signed_power = np.empty([-(-side // overview_factor) for side in plan.scene.shape], np.float32)
    for part in parts:
        top, bottom, left, right = (-(-edge // overview_factor) for edge in part.core)
        signed_power[top:bottom, left:right] = part.overview
    is_masked = np.signbit(signed_power)
    grey = to_grey(abs(signed_power), ~is_masked)
    colours = np.repeat(grey[..., None], 3, axis=2)
    colours[is_masked] = (np.arange(256)[:, None] * _MASKED_TINT).astype(np.uint8)[grey[is_masked]]
    colours[np.isnan(signed_power)] = _NO_DATA_COLOUR

    zoom = min(-(-_MIN_IMAGE_SIDE // max(signed_power.shape)), 8)
    height, width = (zoom * side for side in signed_power.shape)
    text_size = max(width // 80, 11)
    canvas = Image.new("RGB", (width, height + 2 * text_size))
    canvas.paste(Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST))
    draw = ImageDraw.Draw(canvas)
    for corners in (
        compute_box_corners(result, plan.scene.pixel_size)[..., ::-1] + 0.5
    ) * zoom / overview_factor - 0.5:
        centre, radius = corners.mean(axis=0), math.dist(corners[0], corners[2]) / 2
        draw.ellipse([*(centre - radius - 7), *(centre + radius + 7)], outline=_MARKER_COLOUR, width=2)
        if radius > 4:
            draw.polygon(corners.ravel().tolist(), outline=(255, 220, 0))
    draw.rectangle((0, height, width, canvas.height), fill="black")
    caption = Path(result.path).name + result.summary().removeprefix(str(result.path))
    draw.text(
        (text_size // 2, height + text_size // 2),
        caption.encode("ascii", "replace").decode(),
        font=ImageFont.load_default(text_size),
    )
    write_picture(path, np.asarray(canvas))
