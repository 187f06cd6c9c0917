"""Greatest-of, smallest-of and ordered-statistic multipliers in gamma-distributed power."""

import numpy as np
from scipy import special

from sarcfar._core.clutter import averaging
from sarcfar._core.clutter.nodes import fill_table, select_ring_sizes
from sarcfar._core.clutter.quadrature import (
    build_quadrature,
    compute_gamma_quantile,
    solve_for_rate,
    solve_multiplier,
)
from sarcfar._core.clutter.rule import Table


def compute_ordered_multipliers(ranks: Table, pfa: float, looks: float) -> Table:
    """Return, for each ring size N, the multiplier of the ranks[N]-th smallest cell."""
    cells = len(ranks) - 1
    sizes = select_ring_sizes(1, 4096 if looks == 1 else 160, cells, 1.1)
    rank = ranks[sizes]
    rest = sizes - rank + 1
    if looks == 1:

        def compute_rate(x: Table, case: np.ndarray) -> Table:
            return np.exp(
                special.betaln(rest[case] + np.exp(x), rank[case]) - special.betaln(rest[case], rank[case])
            )

        values = np.exp(solve_for_rate(compute_rate, pfa, len(sizes)))
    else:
        below, above, weights = build_quadrature(pfa, 0.08)
        a, b = rank[:, None], rest[:, None]
        levels = compute_gamma_quantile(
            looks, special.betaincinv(a, b, below), special.betaincinv(b, a, above)
        )
        values = solve_multiplier(np.nan_to_num(levels), weights, pfa, looks)

    # The rank is an integer, so the multiplier is not smooth in N. Its product with the cell's typical power
    # is.
    fractions = ranks / np.arange(1, cells + 2)
    fractions[0] = 0.5
    knots = np.unique(np.quantile(fractions, np.linspace(0, 1, 4097), method="nearest"))
    typical = np.interp(fractions, knots, compute_gamma_quantile(looks, knots, 1 - knots))
    return fill_table(cells, sizes, values * typical[sizes]) / typical


def compute_half_ring_tables(
    cells: int, pfa: float, looks: float, *, greatest: bool
) -> tuple[Table, Table, Table]:
    """Return the table, nodes and grid of a GREATEST or SMALLEST `Rule`."""
    sizes = select_ring_sizes(1, 128, cells, 1.05)
    below, above, weights = build_quadrature(pfa, 0.08)
    if greatest:  # the greater of two means is below x when both are
        below, above = np.sqrt(below), above / (1 + np.sqrt(below))
    else:
        below, above = below / (1 + np.sqrt(above)), np.sqrt(above)
    values = solve_multiplier(
        compute_gamma_quantile(sizes[:, None] * looks / 2, below, above), weights, pfa, looks
    )
    table = np.exp(fill_table(cells, sizes, np.log(values), power=0.5))

    half = cells // 2
    sizes = np.union1d(
        select_ring_sizes(1, 12, min(half, 200), 1.25), select_ring_sizes(min(half, 200), 200, half, 2)
    )
    grid = np.ones((len(sizes) + 1, len(sizes) + 1))
    first, second = np.triu_indices(len(sizes))
    ratios = _compute_unequal_gains(table, sizes[first], sizes[second], pfa, looks, greatest)
    grid[first + 1, second + 1] = grid[second + 1, first + 1] = ratios
    # With one half empty, the rule is cell averaging on the other.
    grid[0, 1:] = grid[1:, 0] = (
        averaging.compute_multiplier_table(half, pfa, looks)[sizes] / table[sizes if greatest else 2 * sizes]
    )
    node = np.nan_to_num(fill_table(cells, sizes, np.arange(1.0, len(grid)), power=0.5))
    return table, node, grid


def _compute_unequal_gains(
    table: Table, first: np.ndarray, second: np.ndarray, pfa: float, looks: float, greatest: bool
) -> Table:
    """Return the gain on the rule for equal halves that halves of sizes `first` and `second` need."""
    below, above, _ = build_quadrature(pfa, 0.25)
    gains = [table[first + second if greatest else 2 * size][:, None] for size in (first, second)]
    shapes = [size[:, None] * looks for size in (first, second)]
    # One half's mean may have a far narrower distribution than the other's, so bin at the quantiles of both.
    edges = np.hstack(
        [
            gain * compute_gamma_quantile(shape, below, above)
            for gain, shape in zip(gains, shapes, strict=True)
        ]
    )
    edges.sort(axis=1)
    with np.errstate(over="ignore"):
        p, q = (
            special.gammainc(shape, shape * edges / gain) for gain, shape in zip(gains, shapes, strict=True)
        )
    weights = np.diff(p * q if greatest else p + q - p * q, axis=1)
    return solve_multiplier(np.sqrt(edges[:, 1:]) * np.sqrt(edges[:, :-1]), weights, pfa, looks)
