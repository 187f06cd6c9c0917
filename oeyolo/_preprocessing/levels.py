"""Pixels of any depth as grey levels from 0 to 255.

8-bit images are grey levels already. Deeper ones become unrounded float32 levels, in which 0 is no data.
"""

from collections.abc import Sequence

import numpy as np

from oeyolo._spec import Scaling, Spec
from sarcfar.scene import Band
from sarcfar.support import PixelFormat, to_power

WHITE = 255.0
MIN_LEVEL = 1e-6
"""The level of black among float levels, in which 0 is no data."""
SEA_GREY = 25.5
"""The grey level of the median of stretched data, as in the images of ship data sets."""

_MAX_SATURATED_FRACTION = 0.005
_SAMPLE_SIZE = 1 << 18


def sample_pixels(pixels: np.ndarray, count: int = _SAMPLE_SIZE) -> np.ndarray:
    """Return about `count` evenly spread pixels that are not masked and are finite."""
    step = max(1, int((pixels.size / count) ** 0.5))
    values = np.ma.compressed(pixels[::step, ::step])
    return values[np.isfinite(values)]


def fit_white(power: np.ndarray) -> float:
    """Return the amplitude that maps to white, as in ship data sets: dark clutter, little saturation."""
    amplitudes = np.sqrt(power[np.isfinite(power) & (power > 0)])
    if not amplitudes.size:
        return 1.0
    median, top = np.quantile(amplitudes, [0.5, 1 - _MAX_SATURATED_FRACTION])
    return float(max(median * WHITE / SEA_GREY, top))


def fit_scaling(pixels: np.ndarray, scale: str) -> Scaling:
    """Return the scaling that `fit_white` gives pixels of that scale."""
    return Scaling(scale, fit_white(_compute_power(pixels, scale)))


def to_levels(pixels: np.ndarray, scaling: Scaling | None) -> np.ndarray:
    """Return the grey levels of one (H, W) band, which may be masked. Only 8-bit pixels need no `scaling`."""
    if pixels.dtype == np.uint8:
        return (
            _power_to_levels(_compute_power(pixels, "amplitude"), WHITE)
            if np.ma.is_masked(pixels)
            else np.asarray(pixels)
        )
    if scaling is None:
        raise ValueError(f"pixels of dtype {pixels.dtype} need a scaling, got None")
    return _power_to_levels(_compute_power(pixels, scaling.scale), scaling.white)


def bands_to_levels(pixels: np.ndarray, scalings: Sequence[Scaling]) -> np.ndarray:
    """Return the levels of (H, W) or (bands, H, W) pixels, with one of `scalings` per band, if any."""
    bands = pixels if pixels.ndim == 3 else [pixels]
    return stack_bands([to_levels(band, scalings[k] if scalings else None) for k, band in enumerate(bands)])


def get_trained_white(spec: Spec, band_index: int, band: Band, scale: str) -> float | None:
    """Return the amplitude that training mapped to white in such a band, or None if it had no such band.

    `band_index` is the band's position among the network's input bands.
    """
    if band.pixels.dtype == np.uint8:
        return WHITE
    return (
        spec.scalings[band_index].white
        if spec.scalings and spec.scalings[band_index].scale == scale
        else None
    )


def band_to_levels(band: Band, white: float) -> np.ndarray:
    """Return the grey levels of a band of a scene."""
    if band.pixels.dtype != np.uint8:
        return _power_to_levels(band.power((1, 1)), white)
    return (
        _power_to_levels(band._replace(squared=True).power((1, 1)), white) if has_gaps(band) else band.pixels
    )


def has_gaps(band: Band) -> bool:
    """Whether any pixel of `band` is masked or no data."""
    return band.count_valid() < band.pixels.size


def stack_bands(levels: Sequence[np.ndarray]) -> np.ndarray:
    """Return the levels of one band unchanged, and those of several as (bands, H, W) of one dtype."""
    if len({band.dtype for band in levels}) > 1:
        levels = [to_float_levels(band) for band in levels]
    return np.stack(levels) if len(levels) > 1 else levels[0]


def to_float_levels(levels: np.ndarray) -> np.ndarray:
    """Return grey levels as float32, with black raised to `MIN_LEVEL` so that it is not no data."""
    return np.maximum(levels, np.float32(MIN_LEVEL)) if levels.dtype == np.uint8 else levels


def _compute_power(pixels: np.ndarray, scale: str) -> np.ndarray:
    pixel_format = PixelFormat.from_dtype(pixels.dtype, None if pixels.dtype.kind == "c" else scale, "auto")
    return to_power(pixels, pixel_format, dtype=np.float32)


def _power_to_levels(power: np.ndarray, white: float) -> np.ndarray:
    """Convert float32 `power`, in which NaN is no data, to levels in place."""
    levels = np.sqrt(power, out=power)
    with np.errstate(over="ignore"):
        levels *= np.float32(WHITE / white)
    return np.fmax(levels.clip(MIN_LEVEL, WHITE, out=levels), 0, out=levels)
