"""Inference of a raster's scale (amplitude, intensity or dB) and of its undeclared no-data values."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sarcfar._base.errors import SettingError
from sarcfar._base.pixels import find_undeclared_fills
from sarcfar._base.tiles import Pair, Window
from sarcfar.scene._radiometry import scale_checks
from sarcfar.scene._radiometry.db_stretch import (
    Stretch,
    apply_stretch,
    estimate_stretch,
    is_clearly_amplitude,
    split_into_blocks,
)
from sarcfar.scene._radiometry.patch_sampling import find_first_valid_tile, read_masked_patch, sample_patches
from sarcfar.scene._scene import Channel

SCALE_REMEDY = "pass `scale` amplitude, intensity or db"
_MAX_ABS_DB = 150.0
_PATCH_COUNT = 12
_VALUES_PER_PATCH = 8192


class ScaleHints(NamedTuple):
    """The user's settings that describe the pixel values."""

    scale: str | None = None
    stretch: Stretch | None = None
    assumed_scale: str | None = None
    """The fallback scale, used if neither metadata nor values determine one."""
    detect_image_stretch: bool = True
    """Whether to test integer images without georeferencing for undeclared stretched dB."""


def resolve_scale(
    channel: Channel, shape: Pair, hints: ScaleHints, may_be_stretched: bool
) -> tuple[Channel, str | None]:
    """Return `channel` with its scale set from `hints`, its values or its metadata, and an optional note.

    The scale of a real band remains None if none of these determines it.
    """
    dtype_kind, note = channel.physical_dtype.kind, None
    estimate = _find_stretch(channel, shape, hints, may_be_stretched) if dtype_kind in "ui" else None
    if stretch := hints.stretch or estimate:
        channel = apply_stretch(channel, stretch)
    elif dtype_kind == "c":
        channel = channel._replace(scale=hints.scale)
    elif dtype_kind in "ub" and (hints.scale or channel.scale) != "db":
        assumed = hints.assumed_scale if channel.dtype.itemsize > 1 else None
        channel = channel._replace(scale=hints.scale or channel.scale or assumed or "amplitude")
    else:
        channel = _infer_scale_from_values(channel, shape, hints)
    if estimate:
        note = (
            f"its values are stretched dB, with about {estimate[1] - estimate[0]:.0f} dB from 0 to "
            f"{np.iinfo(channel.dtype).max}; for exact contrasts, pass `stretch` with the dB of each"
        )
    return _finalize_channel(channel), note


def _find_stretch(channel: Channel, shape: Pair, hints: ScaleHints, may_be_stretched: bool) -> Stretch | None:
    """Estimate the stretch of linearly quantized dB, unless `hints` or the metadata exclude one."""
    is_declared_db = (hints.scale or channel.scale) == "db"
    is_named_amplitude = channel.scale == "amplitude" and bool(channel.name)
    is_excluded = hints.scale or (channel.scale == "amplitude" and not channel.name) or not may_be_stretched
    if hints.stretch or (is_excluded and not is_declared_db):
        return None
    if channel.store.is_in_memory and channel.dtype == np.uint8 and not is_declared_db:
        pixels, _ = channel.store.read_patches([channel.number], Window.from_shape(shape))[0]
        if is_clearly_amplitude(pixels):
            return None
    patches = sample_patches(channel, shape, _PATCH_COUNT // 2)
    estimate = estimate_stretch(patches, channel.dtype)
    if channel.dtype.kind == "i" and scale_checks.is_iq_component(_collect_values(patches)):
        return None
    remedy = f"pass `stretch` with the dB of 0 and of {np.iinfo(channel.dtype).max}, or `scale=amplitude`"
    if estimate and is_named_amplitude and not is_declared_db:
        raise SettingError(f"its band {channel.name} has the speckle of stretched dB; {remedy}")
    if not estimate and channel.dtype == np.uint16 and scale_checks.is_clipped_stretch(patches):
        raise SettingError(f"its speckle is clipped at black, as that of stretched dB can be; {remedy}")
    if estimate and (is_declared_db or channel.dtype.kind == "i"):
        decibels_per_step = (estimate[1] - estimate[0]) / np.iinfo(channel.dtype).max
        return estimate if decibels_per_step < 0.5 else None  # a larger step means integer dB
    return estimate


def _collect_values(patches: list[np.ma.MaskedArray]) -> np.ndarray:
    """Return a sample of the valid nonzero values."""
    samples = [values[values != 0] for values in (patch.compressed() for patch in patches)]
    return np.concatenate([np.empty(0), *(part[:: part.size // _VALUES_PER_PATCH + 1] for part in samples)])


def _infer_scale_from_values(channel: Channel, shape: Pair, hints: ScaleHints) -> Channel:
    default = hints.assumed_scale or (None if channel.physical_dtype.kind == "f" else "amplitude")
    patches = sample_patches(channel, shape, _PATCH_COUNT)
    if not (patches or hints.scale or channel.scale or default):
        patches = find_first_valid_tile(channel, shape)
    values = _collect_values(patches)
    if fills := find_undeclared_fills(values):
        values = values[~np.isin(values, fills)]
        if channel.packing == (1, 0):
            channel = channel._replace(fills=(*channel.fills, *fills))
    if values.size and (minimum := values.min()) < 0 and (values == minimum).mean() > 0.01:
        values = values[values != minimum]  # a clipping floor carries no information on the scale
    if not values.size:
        is_empty = not patches or max(shape) <= 4096  # the samples cover an image of this size
        scale = hints.scale or channel.scale or default or ("amplitude" if is_empty else None)
        return channel._replace(scale=scale)

    if not (hints.scale or channel.scale == "db") and _is_lone_component(patches, values):
        raise SettingError(
            "its values are symmetric about 0, like I or Q without its other component; "
            "name the pair's bands i and q in one file, or pass `scale=db` if they are dB"
        )
    low, median, upper, high = np.percentile(values, [0.1, 50, 99, 99.9])
    fits_db = max(-low, high) < _MAX_ABS_DB
    # Denoised intensity has negative values too, but its skew is positive, and that of dB is negative.
    is_db = fits_db and low < -3 and (median < -3 or median - low > upper - median)
    scale = hints.scale or ("db" if is_db else channel.scale or default)
    impossible = {"db": not fits_db, "intensity": is_db, "amplitude": is_db or (values < 0).mean() > 0.1}
    if scale and impossible[scale]:
        remedy = "they are dB" if is_db else SCALE_REMEDY
        if channel.physical_dtype.kind in "ui" and not fits_db:
            max_value = np.iinfo(channel.dtype).max
            remedy = f"if they are stretched dB, pass `stretch` with the dB of 0 and of {max_value}"
        raise SettingError(f"values from {low:.4g} to {high:.4g} cannot be {scale}; {remedy}")
    is_testable = channel.scale and not hints.scale and fits_db and low >= 0
    if is_testable and (actual := scale_checks.infer_contradicting_scale(patches, str(scale), high)):
        raise SettingError(f"its name or metadata says {scale}, but its speckle is {actual}; {SCALE_REMEDY}")
    may_be_clipped = channel.declares_fill and channel.dtype.kind == "f" and scale != "db"
    return channel._replace(
        scale=scale, zero_is_data=may_be_clipped and _has_valid_zeros(channel, shape, patches)
    )


def _is_lone_component(patches: list[np.ma.MaskedArray], values: np.ndarray) -> bool:
    """Test for I or Q. Its sign is random in dark and bright areas alike, unlike that of zero-centred dB."""
    if not scale_checks.is_iq_component(values):
        return False
    blocks = np.sign(np.concatenate([split_into_blocks(patch) for patch in patches]))
    return bool(blocks.size and np.percentile(abs(blocks.mean(axis=1)), 90) < 0.3)


def _has_valid_zeros(channel: Channel, shape: Pair, patches: list[np.ma.MaskedArray]) -> bool:
    """Return whether zeros are scattered, as after noise removal, and not a solid undeclared border."""
    height, width = shape
    tops = [0] if channel.store.is_sequential else [0, height // 2, max(height - 64, 0)]
    edge_patches = [
        read_masked_patch(channel, Window(top, min(top + 64, height), left, min(left + 64, width)))
        for top in tops
        for left in (0, max(width - 64, 0))
    ]
    zero_masks = [patch.filled(1) == 0 for patch in (*patches, *edge_patches)]
    zero_masks = [mask for mask in zero_masks if mask.any()]
    return not zero_masks or any((mask[:, 1:] != mask[:, :-1]).sum() > mask.sum() / 2 for mask in zero_masks)


def _finalize_channel(channel: Channel) -> Channel:
    if channel.scale and channel.pixel_format.nodata == 0 and channel.packing == (1, 0):
        # The kernels skip zeros, so a declared fill of 0 needs no mask.
        channel = channel._replace(fills=tuple(fill for fill in channel.fills if fill != 0))
    if channel.physical_dtype.kind == "f" and "sigma0" in channel.name.lower():
        channel = channel._replace(calibration=_get_unit_calibration)
    return channel


def _get_unit_calibration(rows: ArrayLike, cols: ArrayLike) -> np.ndarray:
    return np.ones(np.broadcast(rows, cols).shape)
