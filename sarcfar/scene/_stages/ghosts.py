"""Rejection of azimuth ghosts: faint replicas of a bright source, offset by kilometres along the track.

A product's metadata gives the offset. For a raster without it, the offset is estimated by voting: it is where
significantly more faint objects have a much brighter echo than expected by chance.
"""

import dataclasses
import functools
import math
import re
from typing import NamedTuple

import numpy as np

from sarcfar._objects import tuning
from sarcfar.scene._scene import Scene
from sarcfar.scene._ships import Ship, reject_ships
from sarcfar.scene._stages.echoes import MAX_SOURCE_DISTANCE_METRES, get_peak_powers
from sarcfar.scene._stages.point_index import PointIndex

_MAX_VOTERS = 400
_SIMILAR_POWER_RANGE = (1 / tuning.GHOST_RATIO, tuning.GHOST_RATIO)
_CONTROL_ANGLE = 0.2  # radians
_MAX_OFFSETS = 6  # three sub-swaths, in each of which the offset varies slightly with range
# The side, in grid steps, of the window of offsets that estimates the background vote count.
_BACKGROUND_WINDOW = 13
# The shifts in metres, along an offset's direction, that estimate the background in a shipping lane.
_RADIAL_SHIFTS = np.outer((-1, 1), np.arange(300, 1501, 150)).ravel()
_SENTINEL1_IW_NAME = re.compile(r"s1[a-z][-_]+iw", re.IGNORECASE)
_MAX_HEADING_LATITUDE = 65.0  # nearer to a pole, the track's heading varies too much across the swath


class _Scatterers(NamedTuple):
    """Objects or echoes: position in metres along the row and column axes, peak power and band index."""

    y: np.ndarray
    x: np.ndarray
    power: np.ndarray
    band: np.ndarray

    def take_points(self, selection: np.ndarray) -> "_Scatterers":
        return _Scatterers(*(column[selection] for column in self))


def reject_ghosts(ships: list[Ship], scene: Scene, echoes: np.ndarray) -> list[Ship]:
    """Flag the ships that have a much brighter echo at the azimuth ambiguity offset."""
    if not (ships and len(echoes) and scene.pixel_size):
        return ships
    peaks = get_peak_powers(ships)
    faint_indices = np.flatnonzero(peaks * tuning.GHOST_RATIO <= echoes["power"].max())
    if not faint_indices.size:
        return ships
    (height, width), detections = scene.pixel_size, [ship.detection for ship in ships]
    rows, cols, bands = np.array([(d.row, d.col, d.band) for d in detections]).T
    objects = _Scatterers(rows * height, cols * width, peaks, bands)
    echoes = echoes[echoes["power"] >= peaks.min() * tuning.GHOST_RATIO]
    sources = _Scatterers(echoes["row"] * height, echoes["col"] * width, echoes["power"], echoes["band"])

    if scene.acquisition:
        row_offset, col_offset = scene.acquisition.compute_ghost_offset(
            rows[faint_indices], cols[faint_indices]
        )
        offsets, tolerance = [(row_offset * height, col_offset * width)], 0.0
    else:
        offsets, tolerance = _estimate_offsets(objects, sources, scene), tuning.GHOST_VOTE[1] / 2
    x0, y0, x1, y1 = np.array([detections[k].box for k in faint_indices]).T
    half_sizes = ((y1 - y0) * height / 2 + tolerance, (x1 - x0) * width / 2 + tolerance)
    find_paired = functools.partial(_find_paired_objects, objects.take_points(faint_indices), half_sizes)
    for offset in offsets:
        ghosts, source_ids = find_paired(offset, sources)
        if not scene.acquisition:
            # Two controls: in a dense cluster, a slightly rotated offset matches as many objects; on a
            # lattice, such as a wind farm, this offset also pairs objects of similar power.
            control_count = sum(len(find_paired(control, sources)[0]) for control in _rotate_offset(offset))
            if len(ghosts) <= max(control_count, len(find_paired(offset, objects, _SIMILAR_POWER_RANGE)[0])):
                continue
        ships = reject_ships(ships, faint_indices[ghosts], "ghost")
        for index, (row, col) in zip(
            faint_indices[ghosts], echoes[["row", "col"]][source_ids].tolist(), strict=True
        ):
            ships[index] = dataclasses.replace(ships[index], ghost_source_row=row, ghost_source_col=col)
    return ships


def _rotate_offset(offset: tuple[np.ndarray, np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return `offset` rotated by about `_CONTROL_ANGLE` in each direction."""
    dy, dx = offset
    return [(dy - angle * dx, dx + angle * dy) for angle in (-_CONTROL_ANGLE, _CONTROL_ANGLE)]


def _find_paired_objects(
    objects: _Scatterers,
    half_sizes: tuple[np.ndarray, np.ndarray],
    offset: tuple[np.ndarray, np.ndarray],
    sources: _Scatterers,
    ratio_range: tuple[float, float] = (tuning.GHOST_RATIO, math.inf),
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `objects` with a source at ±`offset`, and of each one's brightest source.

    The ratio of a source's power to the object's must be in `ratio_range`.
    """
    (dy, dx), (along_tolerance, cross_tolerance) = offset, tuning.GHOST_TOLERANCE
    distance = np.hypot(dy, dx)
    y_tolerance = half_sizes[0] + np.hypot(along_tolerance * dy, cross_tolerance * dx / distance)
    x_tolerance = half_sizes[1] + np.hypot(along_tolerance * dx, cross_tolerance * dy / distance)
    index, paired = PointIndex(sources.y, sources.x, 500.0), []
    for sign in (-1, 1):
        object_ids, source_ids = index.query_boxes(
            objects.y + sign * dy, objects.x + sign * dx, y_tolerance, x_tolerance
        )
        # Whether more distant echoes are collected depends on the tiling.
        separation = np.hypot(
            objects.y[object_ids] - sources.y[source_ids], objects.x[object_ids] - sources.x[source_ids]
        )
        is_ghost = _has_power_ratio(
            sources.take_points(source_ids), objects.take_points(object_ids), *ratio_range
        )
        paired.append(
            np.array([object_ids, source_ids])[:, is_ghost & (separation < MAX_SOURCE_DISTANCE_METRES)]
        )
    pairs = np.hstack(paired)
    object_ids, source_ids = pairs[:, np.argsort(-sources.power[pairs[1]], kind="stable")]
    object_ids, first_indices = np.unique(object_ids, return_index=True)
    return object_ids, source_ids[first_indices]


def _has_power_ratio(
    sources: _Scatterers, objects: _Scatterers, min_ratio: float, max_ratio: float
) -> np.ndarray:
    ratios = sources.power / objects.power
    return (sources.band == objects.band) & (min_ratio <= ratios) & (ratios < max_ratio)


def _estimate_offsets(
    objects: _Scatterers, sources: _Scatterers, scene: Scene
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (y, x) offsets in metres that have significantly many votes from the faintest objects."""
    ratio, step, min_votes, significance_level = tuning.GHOST_VOTE
    voters = objects.take_points(objects.power.argsort(kind="stable")[:_MAX_VOTERS])
    voters = voters.take_points(voters.power < math.inf)
    votes = _count_votes(voters, sources, ratio)
    if votes.max() < min_votes:
        return []
    centre = len(votes) // 2
    dy, dx = (np.indices(votes.shape) - centre) * step / 2
    min_distance, max_distance = tuning.GHOST_METRES
    is_candidate = (min_distance <= np.hypot(dy, dx)) & (np.hypot(dy, dx) <= max_distance) & (dy >= 0)
    expected_votes = np.maximum(_compute_local_mean(votes), votes[is_candidate].mean())
    # Ships in a channel vote for every offset along it, and ghosts only for one distance.
    is_candidate &= _is_plausible_offset(dy, dx, scene)
    is_tested = is_candidate & (votes >= min_votes)
    radial_means = _compute_radial_mean(votes, dy[is_tested], dx[is_tested])
    expected_votes[is_tested] = np.maximum(expected_votes[is_tested], radial_means)
    # The negative log of the Chernoff bound on the Poisson tail probability, with Stirling's factor.
    count = np.maximum(votes, np.maximum(expected_votes, 1))
    significance = (
        count * np.log(count / np.maximum(expected_votes, 1e-9))
        - count
        + expected_votes
        + np.log(2 * np.pi * count) / 2
    )
    significance[~is_tested] = 0

    offsets: list[tuple[np.ndarray, np.ndarray]] = []
    # Each vote counts for four offsets.
    min_significance = math.log(np.count_nonzero(is_candidate) / 4 / significance_level)
    while len(offsets) < _MAX_OFFSETS and significance.max() > min_significance:
        best = np.unravel_index(significance.argmax(), significance.shape)
        offsets.append((dy[best], dx[best]))
        significance[np.hypot(dy - dy[best], dx - dx[best]) < 1.5 * step] = 0
        # All true offsets are parallel to the satellite's track.
        cross_track = abs(dy * dx[best] - dx * dy[best]) / np.hypot(dy[best], dx[best])
        significance[cross_track > 2 * step] = 0
    return offsets


def _is_plausible_offset(dy: np.ndarray, dx: np.ndarray, scene: Scene) -> np.ndarray | bool:
    """Return whether each offset in metres fits the geometry of the sensor that `scene.product` names."""
    if not _SENTINEL1_IW_NAME.search(scene.product or ""):
        return True
    min_distance, max_distance, inclination, tolerance = tuning.SENTINEL1_IW_GHOSTS
    is_plausible = (min_distance <= np.hypot(dy, dx)) & (np.hypot(dy, dx) <= max_distance)
    if not (scene.geo and scene.pixel_size):
        return is_plausible
    rows, cols = np.full((2, 2), np.divide(scene.shape, 2)).T
    latitude = scene.geo.lonlat(rows, cols)[1][0]
    if not abs(latitude) <= _MAX_HEADING_LATITUDE:
        return is_plausible
    down, right = np.exp(1j * np.radians(scene.geo.measure_steps(rows, cols, *np.eye(2))[0]))
    degrees_from_meridian = 90 - abs(np.angle(dy * down + dx * right, deg=True) % 180 - 90)
    # The ascending and descending tracks are symmetric about the meridian.
    heading = math.asin(-math.cos(math.radians(inclination)) / math.cos(math.radians(latitude)))
    return is_plausible & (abs(degrees_from_meridian - math.degrees(heading)) <= tolerance)


def _compute_radial_mean(votes: np.ndarray, dy: np.ndarray, dx: np.ndarray) -> np.ndarray:
    """Return the mean votes of the shorter and longer offsets in the direction of each (`dy`, `dx`)."""
    distances = np.hypot(dy, dx)
    shifted = distances + _RADIAL_SHIFTS[:, None]
    is_counted = shifted <= tuning.GHOST_METRES[1]
    scale = shifted * is_counted / distances / (tuning.GHOST_VOTE[1] / 2)
    rows, cols = (np.rint(offset * scale).astype(int) + len(votes) // 2 for offset in (dy, dx))
    return votes[rows, cols].mean(axis=0, where=is_counted)


def _count_votes(voters: _Scatterers, sources: _Scatterers, ratio: float) -> np.ndarray:
    """Count, for each offset, the voters that have a source `ratio` times brighter at ± that offset.

    The offsets form a square grid centred on (0, 0), spaced by half the step in `tuning.GHOST_VOTE`.
    """
    spacing, radius = tuning.GHOST_VOTE[1] / 2, tuning.GHOST_METRES[1] + tuning.GHOST_VOTE[1]
    centre = math.ceil(radius / spacing) + 1
    side = 2 * centre + 1
    sources = sources.take_points(sources.power >= ratio * voters.power.min())
    index, votes = PointIndex(sources.y, sources.x, 1000.0), np.zeros(side * side, np.int64)
    for start in range(0, len(voters.power), 50):  # in batches, since a city has many echoes
        batch = voters.take_points(np.arange(start, min(start + 50, len(voters.power))))
        voter_ids, source_ids = index.query_boxes(batch.y, batch.x, radius, radius)
        is_source = _has_power_ratio(
            sources.take_points(source_ids), batch.take_points(voter_ids), ratio, math.inf
        )
        voter_ids, source_ids = voter_ids[is_source], source_ids[is_source]
        dy = sources.y[source_ids] - batch.y[voter_ids]
        dx = sources.x[source_ids] - batch.x[voter_ids]
        row, col = (np.floor(offset / spacing).astype(np.int64) + centre for offset in (dy, dx))
        # Each voter counts once for the four offsets around a source, and for their opposites.
        has_voted = np.zeros((len(batch.power), side * side), bool)
        for corner in (0, 1, side, side + 1):
            has_voted[voter_ids, row * side + col + corner] = True
            has_voted[voter_ids, side * side - 1 - (row * side + col + corner)] = True
        votes += has_voted.sum(axis=0, dtype=np.uint8)
    return votes.reshape(side, side)


def _compute_local_mean(votes: np.ndarray) -> np.ndarray:
    sums = np.pad(votes, _BACKGROUND_WINDOW // 2, "reflect").astype(float)
    for axis in (0, 1):
        sums = np.lib.stride_tricks.sliding_window_view(sums, _BACKGROUND_WINDOW, axis).sum(axis=-1)
    return sums / _BACKGROUND_WINDOW**2
