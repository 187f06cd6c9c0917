"""Simulated sea clutter and ships with ground truth, for the demo, tests and benchmarks. All are seeded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sarcfar._base.pixels import convert_db_to_power

__all__ = ["Sea", "Ship", "add_ship", "clutter", "picture", "random_ships", "sea", "to_uint8", "to_uint16"]

Seed = int | Sequence[int] | np.random.Generator


@dataclass(frozen=True)
class Ship:
    """A simulated ship, in the conventions of `sarcfar.Detection`.

    `contrast_db` is the hull's mean power over the clutter's.
    """

    row: float
    col: float
    length_px: float
    width_px: float
    axis_deg: float = 0.0
    contrast_db: float = 20.0

    @property
    def box(self) -> tuple[float, float, float, float]:
        """x0, y0, x1, y1 of the hull, on pixel edges: the first pixel alone is (0, 0, 1, 1)."""
        sin, cos = (abs(f(math.radians(self.axis_deg))) for f in (math.sin, math.cos))
        half_x = (self.length_px * sin + self.width_px * cos) / 2
        half_y = (self.length_px * cos + self.width_px * sin) / 2
        x, y = self.col + 0.5, self.row + 0.5
        return x - half_x, y - half_y, x + half_x, y + half_y


class Sea(NamedTuple):
    """A simulated image and the ships in it."""

    image: np.ndarray
    ships: list[Ship]

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) float32 boxes of the ships: x0, y0, x1, y1."""
        return np.array([ship.box for ship in self.ships], np.float32).reshape(-1, 4)


def clutter(
    shape: tuple[int, ...],
    *,
    looks: float = 1.0,
    texture: float | None = None,
    correlated: bool = False,
    seed: Seed = 0,
) -> np.ndarray:
    """Return float32 intensity of mean 1: gamma speckle, which for one look has Rayleigh amplitude.

    Parameters
    ----------
    looks : float
        Equivalent number of looks.
    texture : float, optional
        Shape of a gamma texture that multiplies the speckle and makes it K-distributed.
        Smaller values give heavier tails.
    correlated : bool
        Correlate neighbours, as in a product with a resolution of two pixels. The marginal distribution
        is unchanged.

    Examples
    --------
    >>> power = clutter((200, 200), looks=4.4)
    >>> round(float(power.mean() ** 2 / power.var()))
    4
    """
    rng = np.random.default_rng(seed)
    power = _sample_gamma(shape, looks, correlated, rng)
    if texture is not None:
        power *= _sample_gamma(shape, texture, correlated, rng)
    return power


def random_ships(
    shape: tuple[int, int],
    count: int,
    *,
    length_px: tuple[float, float] = (8.0, 32.0),
    contrast_db: tuple[float, float] = (14.0, 24.0),
    allowed: np.ndarray | None = None,
    seed: Seed = 0,
) -> list[Ship]:
    """Return `count` ships that lie wholly inside the image and apart, centred where `allowed` is true.

    Lengths and contrasts are drawn uniformly from the given ranges. Raises `ValueError` if they do not fit.

    Examples
    --------
    >>> len(random_ships((200, 300), 5, length_px=(10, 20)))
    5
    """
    rng = np.random.default_rng(seed)
    ships: list[Ship] = []
    circles = np.empty((count, 3))
    for _ in range(200 * count):
        length = rng.uniform(*length_px)
        width = max(2.0, length / rng.uniform(4.5, 7.0))
        radius = math.hypot(length, width) / 2 + 1
        if 2 * radius >= min(shape) - 1:
            continue
        row, col = (rng.uniform(radius, side - 1 - radius) for side in shape)
        rows, cols, radii = circles[: len(ships)].T
        if (np.hypot(rows - row, cols - col) < radii + radius + 8).any():
            continue
        if allowed is not None and not allowed[round(row), round(col)]:
            continue
        circles[len(ships)] = row, col, radius
        ships.append(Ship(row, col, length, width, rng.uniform(0, 180), rng.uniform(*contrast_db)))
        if len(ships) == count:
            break
    if len(ships) < count:
        raise ValueError(f"count: {count} ships of {length_px} pixels do not fit in an image of {shape}")
    return ships


def add_ship(intensity: np.ndarray, ship: Ship, *, sidelobes: bool = False, seed: Seed = 0) -> None:
    """Add a speckled rectangular hull, in place, to float `intensity` whose clutter has mean 1.

    With `sidelobes`, also add a scatterer 20 dB brighter at the centre, with its cross-shaped sidelobes.

    Examples
    --------
    >>> power = clutter((64, 64))
    >>> add_ship(power, Ship(row=32, col=32, length_px=20, width_px=4))
    >>> bool(power[24:40, 32].mean() > 50)
    True
    """
    rng = np.random.default_rng(seed)
    radius = ship.length_px / 2 + ship.width_px + (60 if sidelobes else 2)
    rows, cols = (
        np.arange(max(0, math.floor(centre - radius)), min(side, math.ceil(centre + radius) + 1))
        for centre, side in zip((ship.row, ship.col), intensity.shape, strict=True)
    )
    row_offset, col_offset = rows[:, None] - ship.row, cols - ship.col
    sin, cos = math.sin(math.radians(ship.axis_deg)), math.cos(math.radians(ship.axis_deg))
    along, across = col_offset * sin - row_offset * cos, col_offset * cos + row_offset * sin
    coverage = np.clip(ship.length_px / 2 + 0.5 - abs(along), 0, 1)
    coverage *= np.clip(ship.width_px / 2 + 0.5 - abs(across), 0, 1)
    echo = coverage * rng.gamma(4.0, 0.25, coverage.shape)
    if sidelobes:
        echo += 100 * _compute_point_response(row_offset) * _compute_point_response(col_offset)
    intensity[np.ix_(rows, cols)] += convert_db_to_power(ship.contrast_db) * echo


def sea(
    shape: tuple[int, int] = (512, 512),
    ships: int | Sequence[Ship] = 8,
    *,
    looks: float = 1.0,
    texture: float | None = None,
    correlated: bool = False,
    sidelobes: bool = False,
    length_px: tuple[float, float] = (8.0, 32.0),
    contrast_db: tuple[float, float] = (14.0, 24.0),
    seed: Seed = 0,
) -> Sea:
    """Return float32 intensity, clutter of mean 1, with the given ships or that many random ones.

    Examples
    --------
    >>> simulated = sea((128, 128), ships=2, looks=4.4)
    >>> simulated.image.shape, simulated.boxes.shape
    ((128, 128), (2, 4))
    """
    rng = np.random.default_rng(seed)
    if isinstance(ships, int | np.integer):
        ships = random_ships(shape, int(ships), length_px=length_px, contrast_db=contrast_db, seed=rng)
    intensity = clutter(shape, looks=looks, texture=texture, correlated=correlated, seed=rng)
    for ship in ships:
        add_ship(intensity, ship, sidelobes=sidelobes, seed=rng)
    return Sea(intensity, list(ships))


def picture(
    shape: tuple[int, int] = (256, 256),
    ships: int | Sequence[Ship] = 3,
    *,
    looks: float = 1.0,
    sea_level: float = 25.0,
    length_px: tuple[float, float] = (8.0, 32.0),
    contrast_db: tuple[float, float] = (14.0, 24.0),
    seed: Seed = 0,
) -> Sea:
    """Return `sea` as an 8-bit amplitude image, as in ship detection data sets.

    Examples
    --------
    >>> picture((128, 128), ships=2).image.dtype
    dtype('uint8')
    """
    simulated = sea(shape, ships, looks=looks, length_px=length_px, contrast_db=contrast_db, seed=seed)
    return Sea(to_uint8(simulated.image, sea_level), simulated.ships)


def to_uint8(intensity: np.ndarray, sea_level: float = 25.0) -> np.ndarray:
    """Return 8-bit amplitude, in which an intensity of 1 is `sea_level`; bright ships saturate.

    Examples
    --------
    >>> to_uint8(np.array([1, 4, 1000])).tolist()
    [25, 50, 255]
    """
    return np.rint(np.sqrt(intensity) * sea_level).clip(0, 255).astype(np.uint8)


def to_uint16(intensity: np.ndarray, sea_level: float = 100.0) -> np.ndarray:
    """Return 16-bit amplitude like a GRD product's, never 0, since that means no data.

    Examples
    --------
    >>> to_uint16(np.array([0, 1, 100])).tolist()
    [1, 100, 1000]
    """
    return np.rint(np.sqrt(intensity) * sea_level).clip(1, 65535).astype(np.uint16)


def _sample_gamma(
    shape: tuple[int, ...], order: float, correlated: bool, rng: np.random.Generator
) -> np.ndarray:
    if not order > 0:
        raise ValueError(f"looks and texture must be positive, got {order!r}")
    if not correlated:
        return rng.standard_gamma(order, shape, np.float32) / np.float32(order)
    # Gamma shapes add, so overlapping 2 x 2 sums of quarter-order variates have exactly the same
    # distribution.
    parts = rng.standard_gamma(order / 4, (*shape[:-2], shape[-2] + 1, shape[-1] + 1), np.float32)
    pairs = parts[..., 1:, :] + parts[..., :-1, :]
    return (pairs[..., 1:] + pairs[..., :-1]) / np.float32(order)


def _compute_point_response(offset: np.ndarray) -> np.ndarray:
    """Power envelope of a point's image along one axis: a main lobe, and sidelobes from 21 dB down."""
    return np.exp(-0.7 * offset**2) + 0.07 / np.maximum(abs(offset), 3.0) ** 2
