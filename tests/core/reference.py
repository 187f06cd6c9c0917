"""Slow, direct reference implementations that share no code with the library."""

import math

import numpy as np
from scipy import ndimage, stats


def to_pair(value):
    return (value, value) if np.isscalar(value) else tuple(value)


def build_disc(radius):
    dy, dx = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    return dy * dy + dx * dx <= radius * radius


def erode(mask, footprint):
    return ndimage.binary_erosion(mask, footprint, border_value=1)


def dilate(mask, footprint):
    return ndimage.binary_dilation(mask, footprint, border_value=0)


def opening(mask, footprint):
    return dilate(erode(mask, footprint), footprint)


def closing(mask, footprint):
    return erode(dilate(mask, footprint), footprint)


def to_power(image, scale=None, valid=None, nodata="auto"):
    """Return power in float64, with NaN in invalid cells."""
    if nodata == "auto":
        nodata = None if image.dtype.itemsize == 1 or scale == "db" else 0
    is_valid = np.isfinite(image) & (True if valid is None else valid)
    if nodata is not None:
        is_valid &= image != nodata
    x = np.abs(image.astype(complex)) if image.dtype.kind == "c" else image.astype(float)
    with np.errstate(all="ignore"):
        if scale == "db":
            return np.where(is_valid, 10 ** (x / 10), np.nan)
        if scale == "intensity":
            return np.where(is_valid, np.maximum(x, 0), np.nan)
        return np.where(is_valid & (x >= 0), x * x, np.nan)


def from_power(power, scale):
    with np.errstate(all="ignore"):
        return {"db": 10 * np.log10(power), "intensity": power}.get(scale, np.sqrt(power))


def list_ring_offsets(guard, train):
    """Return the ring's offsets (dy, dx), and the mask of those in its left half."""
    (gy, gx), (ty, tx) = to_pair(guard), to_pair(train)
    dy, dx = np.mgrid[-gy - ty : gy + ty + 1, -gx - tx : gx + tx + 1]
    ring = (abs(dy) > gy) | (abs(dx) > gx)
    dy, dx = dy[ring], dx[ring]
    return dy, dx, (dx < 0) | ((dx == 0) & (dy < 0))


def sum_rings(values, guard, train):
    """Return the sum and the count of the non-NaN cells of each ring, adding one offset at a time."""
    height, width = values.shape
    total, count = np.zeros(values.shape), np.zeros(values.shape, int)
    is_valid, filled = ~np.isnan(values), np.nan_to_num(values, posinf=np.inf)
    dy, dx, _ = list_ring_offsets(guard, train)
    near = (abs(dy) < height) & (abs(dx) < width)
    for y, x in zip(dy[near], dx[near], strict=True):
        target = np.s_[max(-y, 0) : height - max(y, 0), max(-x, 0) : width - max(x, 0)]
        source = np.s_[max(y, 0) : height + min(y, 0), max(x, 0) : width + min(x, 0)]
        total[target] += filled[source]
        count[target] += is_valid[source]
    return total, count


def compute_ca_threshold(power, pfa=1e-6, guard=20, train=10, looks=1):
    """Return the cell-averaging threshold, in units of power."""
    total, count = sum_rings(power, guard, train)
    sizes, index = np.unique(count, return_inverse=True)
    with np.errstate(all="ignore"):
        multiplier = stats.f.isf(pfa, 2 * looks, 2 * sizes * looks)[index.reshape(count.shape)]
        return multiplier * total / count


def apply_per_pixel(values, guard, train, rule):
    """Apply ``rule(left, right)`` to the valid cells of each ring's halves; NaN for an empty ring."""
    dy, dx, left = list_ring_offsets(guard, train)
    radius = max(dy.max(), dx.max())
    padded = np.pad(values, radius, constant_values=np.nan)
    out = np.full(values.shape, np.nan)
    for y, x in np.ndindex(values.shape):
        cells = padded[y + radius + dy, x + radius + dx]
        is_valid = ~np.isnan(cells)
        if is_valid.any():
            out[y, x] = rule(cells[is_valid & left], cells[is_valid & ~left])
    return out


def select_ordered_statistic(cells, rank):
    return np.sort(cells)[math.ceil(round(rank * len(cells), 9)) - 1]


def assert_decisions(mask, level, threshold):
    """Assert that `mask` equals ``level > threshold``, except within 1e-5 (relative) of `threshold`."""
    assert mask.dtype == bool
    assert mask.shape == level.shape
    with np.errstate(invalid="ignore"):
        close = (abs(level - threshold) <= 1e-5 * abs(threshold)) & (threshold != 0) & np.isfinite(threshold)
    wrong = (mask != (level > threshold)) & ~close
    assert not wrong.any(), f"{wrong.sum()} wrong decisions, first at {np.argwhere(wrong)[0]}"
