"""Rejection of sidelobes of undetected sources, and of a neural detector's wakes and overlong objects.

The CFAR finder's merge has already applied the same rules among its detections. Objects on unmasked land
are not rejected, but get a lower confidence.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sarcfar._objects import classification, tuning
from sarcfar._objects.grid import SampleGrid
from sarcfar._objects.oriented_box import OBJECT_DTYPE
from sarcfar.scene._scene import Scene
from sarcfar.scene._ships import Ship, reject_ships
from sarcfar.scene._stages.echoes import MAX_SOURCE_DISTANCE_METRES, get_peak_powers
from sarcfar.scene._stages.point_index import PointIndex

# The distance in samples within which sidelobes are connected to their source.
_MIN_SIDELOBE_DISTANCE = 15.0


def reject_wakes(ships: list[Ship], scene: Scene, max_length: float | None) -> list[Ship]:
    """Flag wakes, smear and overlong objects among the ships that have a neural detector's `score`."""
    scored = [k for k, ship in enumerate(ships) if ship.score is not None and ship.detection.peak_power]
    if not (scored and scene.pixel_size):
        return ships
    grid = SampleGrid(scene.pixel_size)
    records = grid.to_records([ships[k].detection for k in scored])
    records["confidence"] = [ships[k].confidence or ships[k].score or 1.0 for k in scored]
    # The bounding box is unused here, so its "top" field carries the ship's index.
    records["bands"], records["top"] = 1, scored
    records = classification.classify_candidates(
        records, records["mass"].copy(), grid.aspect, grid.compute_max_length(max_length)
    )
    for decision in (classification.WAKE, classification.TOO_LONG):
        ships = reject_ships(
            ships,
            records["top"][records["decision"] == decision].astype(int),
            *classification.FLAGS[decision],
        )
    return ships


def penalize_land(ships: list[Ship], dark_powers: Sequence[float | None]) -> list[Ship]:
    """Lower the confidence of the ships whose clutter is far brighter than their band's `dark_powers`."""
    min_excess_db, slope, max_penalty = tuning.LAND_PENALTY

    def apply_penalty(ship: Ship) -> Ship:
        peak_power, dark_power = ship.detection.peak_power, dark_powers[ship.detection.band]
        if not (ship.confidence and peak_power and dark_power):
            return ship
        excess_db = 10 * math.log10(peak_power / dark_power) - ship.detection.contrast_db - min_excess_db
        if not excess_db > 0:
            return ship
        weighted = ship.confidence * math.exp(-min(slope * excess_db, max_penalty))
        return replace(ship, confidence=weighted / (weighted + 1 - ship.confidence))

    return list(map(apply_penalty, ships)) if dark_powers else ships


def reject_sidelobes(ships: list[Ship], scene: Scene, echoes: np.ndarray) -> list[Ship]:
    """Flag the ships that lie on a sidelobe arm of a much brighter echo, on land or at sea."""
    if not (ships and len(echoes)):
        return ships
    grid, peaks = SampleGrid(scene.pixel_size), get_peak_powers(ships)
    # The radius in samples within which each echo's sidelobes can be as bright as the faintest ship.
    radii = np.sqrt(tuning.ARM_LEAK[0] * echoes["power"] / peaks.min())
    echoes, radii = echoes[radii > _MIN_SIDELOBE_DISTANCE], radii[radii > _MIN_SIDELOBE_DISTANCE]
    if not len(echoes):
        return ships
    radii = np.minimum(
        radii, min(tuning.SIDELOBE_RADIUS, 0.9 * MAX_SOURCE_DISTANCE_METRES / grid.unit / max(grid.aspect, 1))
    )
    rows, cols = np.array([(ship.detection.row, ship.detection.col) for ship in ships]).T
    sources, candidates = PointIndex(rows, cols, 64 * grid.step[0]).query_boxes(
        echoes["row"], echoes["col"], radii * grid.step[0], radii * grid.step[1]
    )
    row_offsets = (rows[candidates] - echoes["row"][sources]) / grid.step[0]
    col_offsets = (cols[candidates] - echoes["col"][sources]) / grid.step[1]
    is_faint = (
        peaks[candidates] * np.maximum(row_offsets**2 + col_offsets**2, _MIN_SIDELOBE_DISTANCE**2)
        < tuning.ARM_LEAK[0] * echoes["power"][sources]
    )
    sources, candidates = echoes[sources[is_faint]], candidates[is_faint]

    if not candidates.size:
        return ships
    source_records = np.zeros(len(sources), OBJECT_DTYPE)
    source_records["peak_row"] = (sources["row"] + 0.5) / grid.step[0] - 0.5
    source_records["peak_col"] = (sources["col"] + 0.5) / grid.step[1] - 0.5
    source_records["band"], source_records["band_peak"] = sources["band"], sources["power"]
    is_sidelobe = classification.are_sidelobes(
        grid.to_records([ships[k].detection for k in candidates]), source_records
    )
    return reject_ships(ships, candidates[is_sidelobe], "sidelobe")
