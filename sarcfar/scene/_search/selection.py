"""The selection of the reported rows from the classified detections: output filters and duplicates.

Filters only set `Ship.filter_reason`, so AIS matching and duplicate removal see every detection.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, time

import numpy as np

from sarcfar.scene._search.results import SceneResult
from sarcfar.scene._ships import AisShip, Ship

_PASS_SECONDS = 120.0
"""Adjacent slices start about 25 s apart, and consecutive passes of any satellite at least 90 minutes."""
_DUPLICATE_METRES = 60.0
"""The geolocation tolerance between two scenes of one pass. Half the ship's length is added to it."""
_EARTH_RADIUS_METRES = 6_371_000.0


def list_candidates(result: SceneResult) -> list[Ship]:
    """Return each classified detection of `result` once, in an order that no output filter changes."""
    accepted = [ship for ship in result.ships if not ship.is_rejected]
    return sorted(
        [*accepted, *result.rejected, *result.filtered],
        key=lambda ship: (ship.detection.row, ship.detection.col),
    )


def select_ships(result: SceneResult, candidates: Sequence[Ship]) -> SceneResult:
    """Return `result` with `candidates` distributed over its `ships`, `rejected` and `filtered`."""
    reported = [ship for ship in candidates if not ship.filter_reason]
    return replace(
        result,
        ships=[ship for ship in reported if result.settings.get("keep_rejected") or not ship.is_rejected],
        rejected=[ship for ship in reported if ship.is_rejected],
        filtered=[ship for ship in candidates if ship.filter_reason],
        excluded=sum(ship.filter_reason == "exclude" for ship in candidates),
    )


def remove_duplicates(results: Sequence[SceneResult]) -> list[SceneResult]:
    """Return `results` with one row for each ship that overlapping scenes of one pass have in common."""
    results = list(results)
    if len(results) < 2:
        return results
    candidates = [list_candidates(result) for result in results]
    changed_indices = set()
    for scene_index, index in list(_find_duplicates(candidates)):
        candidates[scene_index][index] = replace(candidates[scene_index][index], filter_reason="duplicate")
        changed_indices.add(scene_index)
    for index in changed_indices:
        results[index] = select_ships(results[index], candidates[index])

    times_by_mmsi: dict[int, list[datetime]] = defaultdict(list)
    for ship in itertools.chain(*candidates):
        if ship.mmsi and ship.time:
            times_by_mmsi[ship.mmsi].append(ship.time)

    def register_unseen(ship: AisShip) -> bool:
        """Return False if another scene of the pass has already matched or listed `ship`."""
        times = times_by_mmsi[ship.mmsi]
        is_new = all(abs((ship.time - other).total_seconds()) > _PASS_SECONDS for other in times)
        times.append(ship.time)
        return is_new

    return [
        _update_ais_counts(replace(result, unseen=tuple(filter(register_unseen, result.unseen))))
        for result in results
    ]


def _update_ais_counts(result: SceneResult) -> SceneResult:
    if "ais" not in result.settings:
        return result
    counts = {
        "matched": sum(ship.dark is False for ship in result.ships),
        "dark": sum(ship.dark is True for ship in result.ships),
        "unseen": len(result.unseen),
    }
    return replace(result, settings=result.settings | {"ais": result.settings["ais"] | counts})


def _find_duplicates(candidates: Sequence[Sequence[Ship]]) -> Iterator[tuple[int, int]]:
    """Yield the (scene index, ship index) of each detection that has a preferable one in another scene."""
    # Copies of one file keep their rows. Only one is indexed, since their pair count is quadratic.
    entries_by_key = {
        (ship.lon, ship.lat, ship.time, ship.detection.box): (ship, scene_index, index)
        for scene_index, ships in enumerate(candidates)
        for index, ship in enumerate(ships)
        if ship.lon is not None
    }
    entries = list(entries_by_key.values())
    if not entries:
        return
    from scipy.spatial import KDTree  # slow to import

    entries.sort(key=lambda entry: _rank_duplicate(entry[0]))
    lons, lats = np.radians(np.array([(ship.lon, ship.lat) for ship, _, _ in entries], float)).T
    directions = np.column_stack([np.cos(lats) * np.cos(lons), np.cos(lats) * np.sin(lons), np.sin(lats)])
    # Time is a fourth coordinate in metres per second, so a long series at one position has few neighbours.
    seconds = [ship.time.timestamp() if ship.time else 0 for ship, _, _ in entries]
    points = np.column_stack([_EARTH_RADIUS_METRES * directions, np.divide(seconds, _PASS_SECONDS / 10)])
    radii = [_DUPLICATE_METRES + (ship.length_m or 0) / 2 for ship, _, _ in entries]
    is_duplicate = np.zeros(len(entries), bool)
    for rank, neighbours in enumerate(KDTree(points).query_ball_point(points, radii)):
        if is_duplicate[rank] or len(neighbours) == 1:
            continue
        ship, visited_scenes = entries[rank][0], {entries[rank][1]}
        for other_rank in sorted(neighbours, key=lambda k: math.dist(points[k], points[rank])):
            other, scene_index, index = entries[other_rank]
            if scene_index in visited_scenes or other_rank < rank or is_duplicate[other_rank]:
                continue
            visited_scenes.add(scene_index)
            if _is_same_echo(ship, other):
                is_duplicate[other_rank] = True
                yield scene_index, index


def _rank_duplicate(ship: Ship) -> tuple[bool, ...]:
    """Return a sort key that prefers an AIS match, then a scene with the echo's source, then a whole hull."""
    return ship.mmsi is None, {"ghost", "sidelobe"}.isdisjoint(ship.flags), "at_edge" in ship.flags


def _is_same_echo(ship: Ship, other: Ship) -> bool:
    """Whether two detections at one position are from overlapping scenes of one pass."""
    first, second = ship.detection, other.detection
    if ship.mmsi and other.mmsi and ship.mmsi != other.mmsi:
        return False
    if ship.time and other.time and ship.time.time() != time.min:
        is_same_pass = abs((ship.time - other.time).total_seconds()) <= _PASS_SECONDS
    else:  # without a time of day, only equal pixel values identify the pass
        is_same_pass = ship.time == other.time and first.peak_power == second.peak_power
    # Inputs on the same pixel grid are versions of one scene, which the user wants to compare.
    has_same_grid = math.dist((first.row, first.col), (second.row, second.col)) < 2
    return is_same_pass and not has_same_grid
