"""The ring sizes at which expensive multipliers are computed, and interpolation between them."""

import math

import numpy as np
from numpy.typing import NDArray

from sarcfar._core.clutter.rule import Table


def select_ring_sizes(first: int, dense: int, last: int, growth: float) -> NDArray[np.int64]:
    """Return every size from `first` to `dense`, then sizes in a ratio of about `growth` up to `last`."""
    dense = min(dense, last)
    sparse = np.geomspace(dense, last, math.ceil(math.log(last / dense, growth)) + 1).round()
    return np.unique(np.concatenate([np.arange(first, dense + 1), sparse]).astype(np.int64))


def fill_table(cells: int, sizes: NDArray[np.int64] | Table, values: Table, power: float = 1) -> Table:
    """Interpolate `values` to 0 to `cells` cells, linearly in size^-power. Below ``sizes[0]`` it is NaN."""
    table = np.full(cells + 1, np.nan)
    first = int(sizes[0])
    table[first:] = np.interp(-(np.arange(first, cells + 1.0) ** -power), -(sizes ** -float(power)), values)
    return table
