"""Rejection of radio interference: clusters of parallel streaks along range, in one polarisation only.

Anchored ships are parallel too, but they appear in every polarisation, so one band alone is never tested.
"""

from collections.abc import Sequence

import numpy as np

from sarcfar._objects import tuning
from sarcfar.scene._scene import Scene
from sarcfar.scene._ships import Ship, reject_ships
from sarcfar.scene._stages.point_index import PointIndex


def reject_interference(ships: list[Ship], scene: Scene, bands: Sequence[Sequence[int]]) -> list[Ship]:
    """Flag the single-band detections among such streaks. `bands` has the band indices of each ship."""
    min_count, min_fraction, radius, member_radius = tuning.INTERFERENCE_CLUSTER
    if len(scene.channels) < 2 or len(ships) < min_count or not scene.pixel_size:
        return ships
    min_elongation, range_tolerance, parallel_tolerance = tuning.INTERFERENCE_STREAK
    detections = [ship.detection for ship in ships]
    y, x = (np.array([(d.row, d.col) for d in detections]) * scene.pixel_size).T
    axes, lengths, widths = np.array([(d.axis_deg, d.length_m, d.width_m) for d in detections], float).T
    only_band = np.array([indices[0] if len(indices) == 1 else -1 for indices in bands])
    # Range is along the rows in radar geometry, and roughly east-west in a map projection of a polar orbit.
    is_streak = (only_band >= 0) & (lengths >= min_elongation * widths) & (abs(axes - 90) <= range_tolerance)

    index, streaks = PointIndex(y, x, radius), np.flatnonzero(is_streak)
    boxes, neighbours = index.query_boxes(y[streaks], x[streaks], radius, radius)
    is_parallel = is_streak[neighbours] & (only_band[neighbours] == only_band[streaks[boxes]])
    is_parallel &= abs(axes[neighbours] - axes[streaks[boxes]]) <= parallel_tolerance
    counts = np.bincount(boxes, is_parallel, len(streaks))
    is_core = counts >= np.maximum(min_count, min_fraction * np.bincount(boxes, minlength=len(streaks)))

    # Overlapping streaks merge into other shapes, so a nearby object of that band needs no particular shape.
    centres = streaks[boxes]
    is_near = (abs(y[neighbours] - y[centres]) <= member_radius) & (
        only_band[neighbours] == only_band[centres]
    )
    return reject_ships(
        ships, np.unique(neighbours[is_core[boxes] & (is_parallel | is_near)]), "interference"
    )
