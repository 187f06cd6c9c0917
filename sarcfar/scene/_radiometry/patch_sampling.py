"""Sampling of patches across a band, for inferring its scale and no-data values."""

import numpy as np

from sarcfar._base import tiles
from sarcfar._base.tiles import Pair, Window
from sarcfar.scene._scene import Channel


def sample_patches(channel: Channel, shape: Pair, max_count: int) -> list[np.ma.MaskedArray]:
    """Return up to `max_count` patches of physical values that are not all 0, with no-data masked."""
    windows = list(tiles.select_sample_windows(Window.from_shape(shape)))
    if channel.store.is_sequential:  # reading out of row order would decompress the stream twice
        windows.sort(key=lambda window: window.top)
    patches = []
    for window in windows:
        patch = read_masked_patch(channel, window)
        if patch.filled(0).any():
            patches.append(patch)
            if len(patches) == max_count:
                break
    return patches


def find_first_valid_tile(channel: Channel, shape: Pair) -> list[np.ma.MaskedArray]:
    """Return the first tile with valid nonzero data, if any. For bands whose data the samples miss."""
    size = (256, shape[1]) if channel.store.is_striped else (1024, 4096)
    patches = (read_masked_patch(channel, tile.core) for tile in tiles.split_into_tiles(shape, size))
    return next(([patch] for patch in patches if patch.filled(0).any()), [])


def read_masked_patch(channel: Channel, window: Window) -> np.ma.MaskedArray:
    """Return the physical values in `window`, masked where they are no-data or not finite."""
    pixels, valid = channel.read_patch(window)
    return np.ma.masked_array(
        pixels, ~np.isfinite(pixels) if valid is None else ~(np.isfinite(pixels) & valid)
    )
