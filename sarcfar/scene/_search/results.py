"""The result of one scene's search, and the tables and oriented boxes derived from results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sarcfar._base.errors import format_count
from sarcfar._objects import Detection
from sarcfar.scene._search.columns import (
    COLUMNS,
    UNSEEN_COLUMNS,
    Cell,
    Column,
    Table,
    build_geodataframe,
    build_table,
)
from sarcfar.scene._ships import AisShip, Ship

if TYPE_CHECKING:
    import geopandas

_TABLE_BATCH_SIZE = 1000
_MIN_VALID_FRACTION = 0.01  # of the unmasked area


@dataclass(frozen=True)
class SceneResult:
    """The ships of one scene, with the search's settings and coverage.

    Attributes
    ----------
    path : Path or str
        The input as it was passed; a string for a URL or an array.
    ships : list of Ship
        In order of increasing row. They include the `rejected` only with `Options.keep_rejected`.
    rejected : list of Ship
        Ghosts, sidelobes, wakes and objects that are too long; their `flags` give the reason.
    masked_share, nodata_share : float
        The fraction of the image that is land or outside the area of interest, and the fraction that is
        unmasked but has no data. The remainder was searched.
    searched_area : dict or None
        The remainder as a simplified GeoJSON geometry in longitude and latitude, split at 180°.
    excluded : int
        The number of ships that `Options.exclude` removed.
    time : datetime or None
        The start of the acquisition, in UTC.
    unseen : tuple of AisShip
        The AIS ships in the searched area that match no detection.
    shape : (rows, cols)
        The size of the image.
    unwritten : tuple of str
        An error message for each quick-look or mask that could not be written.
    filtered : list of Ship
        The detections that an output filter removed; their `filter_reason` names it.
    classified_km2 : float or None
        The area of `ships`, `rejected` and `filtered` together.
    """

    path: Path | str
    product: str | None
    ships: list[Ship]
    searched_pixels: int
    searched_km2: float | None
    masked_share: float
    nodata_share: float
    excluded: int
    settings: dict[str, Any]
    notes: tuple[str, ...]
    rejected: list[Ship] = field(default_factory=list)
    time: datetime | None = None
    searched_area: dict[str, Any] | None = field(default=None, repr=False)
    unseen: tuple[AisShip, ...] = ()
    shape: tuple[int, int] = (0, 0)
    unwritten: tuple[str, ...] = ()
    filtered: list[Ship] = field(default_factory=list, repr=False)
    classified_km2: float | None = None

    def summary(self) -> str:
        """Return a one-line summary of the search."""
        ship_count = sum(not ship.is_rejected for ship in self.ships)
        if not self.searched_pixels and not self.nodata_share:
            advice = "" if self.settings.get("land") == "none" else "; `land=none` disables the land mask"
            return f"{self.path}: no sea is left to search ({self._format_fractions()}){advice}"
        if not ship_count and self.nodata_share > (1 - _MIN_VALID_FRACTION) * (1 - self.masked_share):
            return f"{self.path}: its sea holds no data ({self._format_fractions()})"
        area = f"{self.searched_pixels:,} pixels"
        if self.searched_km2 is not None:
            area = f"{self.searched_km2:,.{0 if self.searched_km2 >= 100 else 2}f} km2"
        details = [self._format_fractions()]
        if self.excluded:
            details.append(f"{self.excluded} excluded")
        if self.rejected:
            details.append(f"{len(self.rejected)} rejected")
        return f"{self.path}: {format_count(ship_count, 'ship')} in {area} ({', '.join(details)})"

    def to_geodataframe(self) -> "geopandas.GeoDataFrame":
        """Return the ships as points in WGS 84, with the columns of the output files."""
        return build_geodataframe(build_ship_table([self]))

    def _format_fractions(self) -> str:
        masked = f"{self.masked_share:.0%} masked"
        if self.settings.get("land") == "none":
            masked = f"no land mask, {masked}" if self.masked_share else "no land mask"
        return f"{masked}, {self.nodata_share:.0%} no data"


_SCENE_COLUMNS: dict[str, Callable[[SceneResult], Cell]] = {
    "file": lambda result: str(result.path),
    "product": lambda result: result.product,
}
"""Getters for the columns that are constant within a scene."""


def build_ship_table(results: Sequence[SceneResult]) -> Table:
    """Return a table with one row for each ship of each scene."""
    return _tabulate_ships(COLUMNS, [(result, ship) for result in results for ship in result.ships])


def iter_ship_tables(results: Sequence[SceneResult]) -> Iterator[Table]:
    """Yield the ship table in one or more batches that fit in the CPU cache."""
    ships = [(result, ship) for result in results for ship in result.ships]
    for start in range(0, len(ships) or 1, _TABLE_BATCH_SIZE):
        yield _tabulate_ships(COLUMNS, ships[start : start + _TABLE_BATCH_SIZE])


def build_unseen_table(results: Sequence[SceneResult]) -> Table:
    """Return a table with one row for each undetected AIS ship of each scene."""
    return _tabulate_ships(UNSEEN_COLUMNS, [(result, ship) for result in results for ship in result.unseen])


def _tabulate_ships(columns: Sequence[Column], ships: Sequence[tuple[SceneResult, object]]) -> Table:
    ship_columns = [column for column in columns if column.name not in _SCENE_COLUMNS]
    table = build_table(ship_columns, [ship for _, ship in ships])
    for name, getter in _SCENE_COLUMNS.items():
        table[name] = [getter(result) for result, _ in ships]
    return {column.name: table[column.name] for column in columns}


def compute_axis_vectors(
    detections: Sequence[Detection], pixel_size: tuple[float, float] | None
) -> np.ndarray:
    """Return each detection's major and minor axis as (row, col) vectors in pixels, of shape (2, 2, N)."""
    height, width = pixel_size or (1.0, 1.0)
    angles = np.radians([detection.axis_deg for detection in detections])
    lengths = np.array([detection.length_m or detection.length_px for detection in detections])
    widths = np.array([detection.width_m or detection.width_px for detection in detections])
    sin, cos = np.sin(angles), np.cos(angles)
    return np.array([[-cos / height, sin / width] * lengths, [sin / height, cos / width] * widths])


def compute_box_corners(result: SceneResult, pixel_size: tuple[float, float] | None) -> np.ndarray:
    """Return the (row, col) of the corners of each ship's oriented box, of shape (N, 4, 2)."""
    detections = [ship.detection for ship in result.ships]
    half_major, half_minor = compute_axis_vectors(detections, pixel_size).transpose(0, 2, 1) / 2
    centres = np.array([(detection.row, detection.col) for detection in detections]).reshape(-1, 2)
    return np.stack(
        [centres + a * half_major + b * half_minor for a, b in ((1, 1), (1, -1), (-1, -1), (-1, 1))], axis=1
    )
