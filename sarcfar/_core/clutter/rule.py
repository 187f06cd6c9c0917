"""`Rule`: the tables from which the kernels compute thresholds."""

import functools
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from sarcfar._base import codes

Table = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Rule:
    """How a ring of N valid cells, of mean m and standard deviation σ, gives a threshold.

    ======== ============================================================================
    MEAN     table[N] m
    GREATEST table[N] max(m1, m2) grid(node[N1], node[N2]), for halves of N1 and N2 cells
    SMALLEST min(table[2 N1] m1, table[2 N2] m2) grid(node[N1], node[N2])
    ORDERED  table[N] times the node[N]-th smallest cell
    SPREAD   m + table[N] σ
    TEXTURE  table[N] m grid(node[N], TEXTURE_STEPS σ / m)
    ======== ============================================================================

    `grid` is read by bilinear interpolation; it is 1 for equal halves. An empty half is ignored.
    A NaN in `table` means no threshold.
    """

    statistic: int
    domain: int
    table: Table
    explicit_node: Table | None = None
    grid: Table = field(default_factory=lambda: np.ones((2, 2)))

    def apply_gain(self, gain: float | Table) -> "Rule":
        """Return this rule with `table` multiplied by `gain`, a scalar or one value per ring size."""
        return self if np.all(gain == 1) else replace(self, table=self.table * gain)

    @functools.cached_property
    def node(self) -> Table:
        return np.zeros_like(self.table) if self.explicit_node is None else self.explicit_node

    @property
    def has_halves(self) -> bool:
        return self.statistic in (codes.GREATEST, codes.SMALLEST)

    @property
    def has_squares(self) -> bool:
        return self.statistic in (codes.SPREAD, codes.TEXTURE)

    @functools.cached_property
    def bounds(self) -> tuple[float, float, float, float]:
        """Bounds on the multiplier of the mean, which decide most pixels without a table look-up.

        They are its minimum in any ring; its minimum and maximum in a complete ring; and a slope such that it
        never exceeds that maximum plus slope x missing cells / valid cells. They include a margin for float32
        rounding.
        """
        table, ceiling = self.table[1:], 1e20
        minimum, low, high, slope = np.fmin.reduce(table) * self.grid.min(), table[-1], table[-1], np.inf
        if self.statistic == codes.TEXTURE:
            low, high = minimum, np.inf
        elif self.statistic == codes.MEAN:
            valid = np.arange(1, len(table))
            slope = np.max((table[:-1] - high) * valid / (len(table) - valid), initial=0)
        round_down, round_up = 1 - 2e-6, 1 + 2e-6
        return (
            float(min(minimum * round_down, ceiling)),
            float(min(low * round_down, ceiling)),
            float(high * round_up),
            float(slope * round_up),
        )
