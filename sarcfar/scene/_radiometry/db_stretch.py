"""Detection and decoding of dB values that are stretched linearly over the range of an integer type."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sarcfar._base.errors import SettingError
from sarcfar.scene._scene import Channel

Stretch = tuple[float, float]
"""The dB values of 0 and of the dtype's maximum."""

_BLOCK_SIDE = 16  # pixels; small enough for homogeneous clutter
_LOW, _MIDDLE, _HIGH = slice(4, 22), slice(96, 160), slice(-22, -4)  # ranks: about 5%, 50% and 95%
_MIN_BLOCK_COUNT, _PRESCREEN_BLOCK_COUNT = 16, 47
_SIGN_TEST_SIGMAS = 4.0  # significance of the sign test on the blocks' skews
_MAX_DB_SKEW = 0.1  # on real coasts, dB has a skew of up to 0.05 and amplitude of 0.19 or more
_MAX_SEA_SKEW = 0.075  # of the darker half; SSDD's smoothest amplitude has 0.1
# The skew and range in dB of speckle at 1, 2 and 4.4 looks. With more looks, texture keeps real sea as wide.
_SKEWS, _RANGES_DB = (-0.28, -0.20, -0.15), (17.9, 11.3, 7.3)
_MAX_SPAN_DB = 90.0
_CLUTTER_DB = -20.0  # CFAR does not depend on the level


def check_stretch(stretch: Stretch | None) -> Stretch | None:
    """Validate `stretch` and return it as two floats."""
    if stretch is None:
        return None
    if len(stretch) != 2 or not (math.isfinite(stretch[1] - stretch[0]) and stretch[0] < stretch[1]):
        raise SettingError(f"`stretch` must be increasing dB values low,high such as -30,5; got {stretch}")
    return float(stretch[0]), float(stretch[1])


def apply_stretch(channel: Channel, stretch: Stretch) -> Channel:
    """Return `channel` decoded as dB. 0 is no-data: it is either a border or below the measured range."""
    if channel.dtype.kind not in "ui":
        raise SettingError(f"has dtype {channel.dtype}, but `stretch` is for integers; omit it")
    low, high = stretch
    gain = (high - low) / np.iinfo(channel.dtype).max
    return channel._replace(scale="db", packing=(gain, low), fills=tuple({*channel.fills, 0}))


def is_clearly_amplitude(pixels: np.ndarray) -> bool:
    """Prescreen a few blocks of an in-memory image, so that most images skip `estimate_stretch`."""
    rows, cols = (side // _BLOCK_SIDE for side in pixels.shape)
    if rows * cols < _MIN_BLOCK_COUNT:
        return True
    blocks = (
        pixels[: rows * _BLOCK_SIDE, : cols * _BLOCK_SIDE]
        .reshape(rows, _BLOCK_SIDE, cols, _BLOCK_SIDE)
        .swapaxes(1, 2)
    )
    block_indices = np.arange(_PRESCREEN_BLOCK_COUNT) * (rows * cols - 1) // (_PRESCREEN_BLOCK_COUNT - 1)
    sea = compute_block_statistics(
        blocks[np.divmod(block_indices, cols)].reshape(-1, _BLOCK_SIDE**2)
    ).select_darker_half()
    # dB that is clipped at 0 still has the range of its speckle.
    is_dark_amplitude = np.isnan(sea.skews) & (sea.ranges < 255 * _RANGES_DB[-1] / _MAX_SPAN_DB)
    return bool(np.count_nonzero((sea.skews > 0) | is_dark_amplitude) >= 0.7 * sea.skews.size)


def estimate_stretch(patches: Sequence[np.ma.MaskedArray], dtype: np.dtype) -> Stretch | None:
    """Estimate the stretch that decodes the integer `patches` to dB. Return None if they are not dB.

    Speckle is multiplicative. In amplitude its skew is positive and its range grows with the brightness. In
    dB the skew is negative, or zero with texture, and the range is constant. That range is known, which gives
    the gain.
    """
    offset = 0.0  # makes signed values positive
    if dtype.kind == "i":
        patches = [np.ma.masked_equal(patch.astype(float), 0) for patch in patches]
        offset = 1 - min([1.0, *(patch.min() for patch in patches)])
        patches = [patch + offset for patch in patches]
    blocks = np.concatenate([np.empty((0, _BLOCK_SIDE**2), dtype), *map(split_into_blocks, patches)])
    if len(blocks) < _MIN_BLOCK_COUNT:
        return None
    stats = compute_block_statistics(blocks)
    skews = stats.skews[np.isfinite(stats.skews)]
    if skews.size < _MIN_BLOCK_COUNT:
        return None
    sea = stats.select_darker_half()
    sea_skews = sea.skews[np.isfinite(sea.skews)]
    if sea_skews.size >= _MIN_BLOCK_COUNT and np.median(sea_skews) > _MAX_SEA_SKEW:
        return None
    gain = float(np.interp(np.median(skews), _SKEWS, _RANGES_DB) / np.median(sea.ranges))
    # Heavily averaged amplitude is symmetric too, but its range is too small for dB of any usual span.
    is_symmetric = np.median(skews) < _MAX_DB_SKEW and _has_constant_range(stats)
    is_symmetric &= gain * max(int(blocks.max()), 255) < _MAX_SPAN_DB
    if not (is_symmetric or _has_negative_skew(skews) or _has_negative_skew(sea_skews)):
        return None
    low = _CLUTTER_DB - gain * (float(np.median(sea.levels)) - offset)
    return low, low + gain * np.iinfo(dtype).max


class _BlockStats(NamedTuple):
    """For each block: the median level, the range of the central 90%, and the skew in [-1, 1]."""

    levels: np.ndarray
    ranges: np.ndarray
    skews: np.ndarray
    """NaN for blocks that are clipped at the minimum."""

    def select_darker_half(self) -> "_BlockStats":
        """Return the blocks that are most likely sea."""
        darker = np.argsort(self.levels)[: (self.levels.size + 1) // 2]
        return _BlockStats(*(values[darker] for values in self))


def split_into_blocks(patch: np.ma.MaskedArray) -> np.ndarray:
    """Return the complete blocks of `patch`, one per row, with 0 for no-data."""
    rows, cols = (side // _BLOCK_SIDE for side in patch.shape)
    pixels = patch.filled(0)[: rows * _BLOCK_SIDE, : cols * _BLOCK_SIDE]
    return pixels.reshape(rows, _BLOCK_SIDE, cols, _BLOCK_SIDE).swapaxes(1, 2).reshape(-1, _BLOCK_SIDE**2)


def compute_block_statistics(blocks: np.ndarray) -> _BlockStats:
    """Use order statistics, which are robust to ships. Skip half-black, saturated and smooth blocks."""
    ordered = np.sort(blocks.astype(np.float32))
    black = np.maximum(ordered[:, 0].min(), 1)
    white = ordered[:, -1].max()
    is_usable = (ordered[:, _MIDDLE.start] > black) & (ordered[:, _HIGH.stop] < white)
    ordered = ordered[is_usable & (ordered[:, _HIGH.start] - ordered[:, _LOW.stop] >= 4)]
    low, middle, high = (ordered[:, ranks].mean(axis=1) for ranks in (_LOW, _MIDDLE, _HIGH))
    is_clipped = ordered[:, _LOW.start] <= black
    ranges = np.where(is_clipped, 2 * (high - middle), high - low)
    return _BlockStats(middle, ranges, np.where(is_clipped, np.nan, (high + low - 2 * middle) / (high - low)))


def _has_negative_skew(skews: np.ndarray) -> bool:
    """Return whether `skews` are negative by a sign test, and by more than quantization explains."""
    negative_excess = np.count_nonzero(skews < 0) - np.count_nonzero(skews > 0)
    return bool(negative_excess > _SIGN_TEST_SIGMAS * math.sqrt(skews.size) and np.median(skews) < -0.03)


def _has_constant_range(stats: _BlockStats) -> bool:
    """Return whether the blocks' levels vary widely while their ranges stay nearly constant."""
    quartiles = np.array_split(np.argsort(stats.levels), 4)
    dark_level, bright_level = (
        np.median(stats.levels[quartile]) for quartile in (quartiles[0], quartiles[-1])
    )
    dark_range, bright_range = (
        np.median(stats.ranges[quartile]) for quartile in (quartiles[0], quartiles[-1])
    )
    # The range of amplitude grows with its level. If a black level was subtracted, it still grows by about
    # 0.8 times the increase in level.
    min_growth = (bright_level - dark_level) * min(dark_range / dark_level, 0.8)
    return bool(bright_level - dark_level > dark_range / 2 and bright_range - dark_range < min_growth / 2)
