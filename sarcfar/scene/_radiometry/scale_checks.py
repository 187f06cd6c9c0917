"""Tests for pixel statistics that contradict a band's scale. A search on the wrong scale finds no ships."""

from collections.abc import Sequence

import numpy as np

from sarcfar.scene._radiometry.db_stretch import compute_block_statistics, estimate_stretch, split_into_blocks

_MIN_VALUE_COUNT = 4096
_QUANTIZED_MAX = 60_000
_MIN_LINEAR_SKEW = 0.1  # on real coasts, dB has a skew of up to 0.05
_MIN_SPECKLE_RANGE_DB = 0.5  # the central 90% of 800 looks
_MIN_STRETCHED_STEP = 200  # counts of a 16-bit type; 0.3 dB of a 100 dB stretch

Patches = Sequence[np.ma.MaskedArray]


def is_iq_component(values: np.ndarray) -> bool:
    """Return whether `values` are symmetric about 0, as I and Q are. Speckle in dB has a negative skew."""
    if values.size < _MIN_VALUE_COUNT:
        return False
    magnitudes = abs(values)
    thresholds = np.percentile(magnitudes, [0, 50, 80, 94])
    return all(abs(np.sign(values[magnitudes >= threshold]).mean()) < 0.2 for threshold in thresholds)


def infer_contradicting_scale(patches: Patches, scale: str, maximum: float) -> str | None:
    """Return "dB" or "linear" if the speckle of non-negative `patches` contradicts `scale`, else None."""
    gain = _QUANTIZED_MAX / maximum
    quantized = [(patch.filled(0).clip(0, maximum) * gain).astype(np.uint16) for patch in patches]
    quantized_patches = [np.ma.masked_array(patch) for patch in quantized]
    if scale != "db":
        return "dB" if estimate_stretch(quantized_patches, np.dtype(np.uint16)) else None
    blocks = np.concatenate([split_into_blocks(patch) for patch in quantized_patches])
    if blocks.size < _MIN_VALUE_COUNT:
        return None
    stats = compute_block_statistics(blocks)
    skews = stats.skews[np.isfinite(stats.skews)]
    is_linear = skews.size >= 16 and (
        np.median(skews) > _MIN_LINEAR_SKEW or np.median(stats.ranges) < _MIN_SPECKLE_RANGE_DB * gain
    )
    return "linear" if is_linear else None


def is_clipped_stretch(patches: Patches) -> bool:
    """Return whether 16-bit `patches` have speckle that is clipped at their minimum, as a dark dB stretch is.

    Noise removal also clips amplitude, but its square root leaves few values just above the minimum.
    """
    pairs = [np.stack([data[:, :-1], data[:, 1:]]).reshape(2, -1) for data in map(np.ma.getdata, patches)]
    pixels, neighbours = np.concatenate([np.empty((2, 0), np.uint16), *pairs], axis=1)
    floor = 1 if np.count_nonzero(pixels == 1) > 0.01 * pixels.size else 0  # 0 may be reserved for no-data
    # A solid border has few edges, and clipped speckle has many.
    edge_values = neighbours[(pixels <= floor) & (neighbours > floor)]
    if edge_values.size < max(0.02 * np.count_nonzero(pixels), 500) or np.unique(edge_values).size <= 256:
        return False
    low, median = np.percentile(edge_values, [5, 50])
    return bool(median > _MIN_STRETCHED_STEP and low < 0.17 * median)
