"""AIS matching for a job: the files are read once, and then each scene is matched separately."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from sarcfar._base.errors import EXPECTED_ERRORS, format_count, format_error
from sarcfar._base.extras import require_module
from sarcfar.scene._ais import coverage
from sarcfar.scene._ais.file_reader import read_ais
from sarcfar.scene._ais.matching import Assignment, PredictedPositions, assign_detections, predict_positions
from sarcfar.scene._ais.reports import KNOT, AisReports, ReportFilter, Vessel
from sarcfar.scene._ais.tracks import Fixes, Tracks, compute_bearing
from sarcfar.scene._scene import Scene
from sarcfar.scene._search.results import SceneResult
from sarcfar.scene._search.selection import list_candidates, select_ships
from sarcfar.scene._ships import AisShip, Ship, accept_ship

_WINDOW_SECONDS = 3 * 3600.0
"""Reports within this many seconds of a scene's time are read; `Fixes.is_current` narrows it per ship."""
_MARGIN_METRES = 100e3
"""Reports within this many metres of a scene are used."""
_MAX_SIGMA_METRES, _MAX_AGE_SECONDS = 1000.0, 1800.0
"""An AIS ship with a larger position uncertainty, or only older reports, is never reported as unseen."""


def match_ais(
    results: Sequence[SceneResult], paths: Sequence[Path], reopen_scene: Callable[[SceneResult], Scene]
) -> list[SceneResult]:
    """Return `results` with each ship matched to the AIS files or marked dark, and with `unseen` filled."""
    results, scenes = list(results), {}
    for index, result in enumerate(results):
        try:
            scenes[index] = _strip_channels(reopen_scene(result))
        except EXPECTED_ERRORS as error:
            results[index] = mark_unmatched(result, format_error(error))
    times = [_get_middle_time(scene) for scene in scenes.values()]
    bounds = [scene.geo.compute_bounds(_MARGIN_METRES) for scene in scenes.values() if scene.geo]
    ais_reports = read_ais(paths, ReportFilter(times, _WINDOW_SECONDS, bounds))
    reports, file_notes = ais_reports.sort_by_time(), ais_reports.notes
    for (index, scene), time, scene_bounds in zip(scenes.items(), times, bounds, strict=True):
        start, end = np.searchsorted(reports["time"], [time - _WINDOW_SECONDS, time + _WINDOW_SECONDS])
        nearby = reports[start:end]
        scene_filter = ReportFilter([time], _WINDOW_SECONDS, [scene_bounds])
        nearby = nearby[scene_filter.contains_positions(nearby["lon"], nearby["lat"])]
        result = replace(results[index], notes=(*results[index].notes, *file_notes))
        results[index], file_notes = _match_scene(result, scene, nearby, ais_reports), []
    return results


def mark_unmatched(result: SceneResult, reason: str) -> SceneResult:
    """Return `result` with `reason` as a note and as the `dark_reason` of every ship."""
    ships = [
        ship if ship.is_rejected else replace(ship, dark_reason=reason) for ship in list_candidates(result)
    ]
    return _add_match_counts(
        select_ships(result, ships), [f"is not matched to AIS: {reason}"], is_undetermined=True
    )


def format_ais_summary(result: SceneResult) -> str:
    """Return a one-line summary of a scene's AIS matches."""
    counts = result.settings["ais"]
    if not counts["covered"] and not counts["matched"]:
        return f"{result.path}: no ship is matched to AIS or classified as dark"
    unseen = format_count(counts["unseen"], "AIS ship")
    undetermined_count = sum(ship.dark_reason is not None for ship in result.ships)
    dark = f"{counts['dark']} dark" + (f", {undetermined_count} undetermined" if undetermined_count else "")
    return f"{result.path}: {counts['matched']} matched to AIS, {dark}; {unseen} not seen"


def _strip_channels(scene: Scene) -> Scene:
    """Return `scene` with only its geometry and time, so that its files can be closed."""
    if scene.geo is None:
        raise ValueError("the scene has no georeferencing")
    if scene.start_time is None:
        raise ValueError("the acquisition time is not known; pass `time`")
    return replace(scene, channels=())


def _get_middle_time(scene: Scene) -> float:
    return float(_get_row_times(scene, np.array(scene.shape[0] / 2)))


def _get_row_times(scene: Scene, rows: np.ndarray) -> np.ndarray:
    assert scene.start_time is not None
    return scene.start_time.timestamp() + np.nan_to_num(rows).clip(0, scene.shape[0]) * scene.row_seconds


def _match_scene(
    result: SceneResult, scene: Scene, reports: np.ndarray, ais_reports: AisReports
) -> SceneResult:
    assert scene.geo is not None
    if not reports.size:
        return mark_unmatched(result, coverage.NO_REPORTS)
    tracks = Tracks(reports)
    # A scene's acquisition lasts many seconds, so each ship is evaluated at the time of its image row.
    fixes = tracks.interpolate_fixes(np.full(len(tracks.mmsi), _get_middle_time(scene)))
    times = _get_row_times(scene, scene.geo.rowcol(fixes.lon, fixes.lat)[0])
    fixes = tracks.interpolate_fixes(times)
    if not fixes.is_current.any():
        return mark_unmatched(result, coverage.TIME_NOT_COVERED)
    times, fixes = times[fixes.is_current], Fixes(*(field[fixes.is_current] for field in fixes))
    vessels = [ais_reports.vessels.get(mmsi, Vessel()) for mmsi in fixes.mmsi.tolist()]

    lon, lat = scene.geo.lonlat(np.array([scene.shape[0] / 2]), np.array([scene.shape[1] / 2]))
    projection = require_module("pyproj", "geo").Proj(proj="aeqd", lon_0=lon[0], lat_0=lat[0], ellps="WGS84")

    def to_plane(lons: np.ndarray, lats: np.ndarray) -> np.ndarray:
        east, north = projection(lons, lats)
        return np.nan_to_num(np.array(east) + 1j * np.array(north), nan=1e9, posinf=1e9, neginf=1e9)

    ships = list_candidates(result)
    lons, lats, measured_m = np.array([(s.lon, s.lat, s.length_m) for s in ships], float).reshape(-1, 3).T
    detections = to_plane(lons, lats)
    accepted = np.flatnonzero([not ship.is_rejected for ship in ships])
    overridable = np.flatnonzero([ship.is_overridable for ship in ships])
    reported_m = np.array([vessel.length_m for vessel in vessels], float)
    searched_m2 = 1e6 * (result.classified_km2 or result.searched_km2 or 0)

    def assign_subset(predicted: PredictedPositions, vessel_ids: np.ndarray, ids: np.ndarray) -> Assignment:
        subset = assign_detections(
            to_plane(predicted.lon, predicted.lat)[vessel_ids],
            np.hypot(predicted.sigma_m, max(scene.pixel_size or [0]))[vessel_ids],
            reported_m[vessel_ids],
            detections[ids],
            measured_m[ids],
            searched_m2,
        )
        return Assignment(vessel_ids[subset.vessel_indices], ids[subset.detection_indices], *subset[2:])

    def assign_all(predicted: PredictedPositions) -> tuple[Assignment, PredictedPositions]:
        """Rejected detections compete only for the remaining AIS ships, so no wake takes its ship's MMSI."""
        first = assign_subset(predicted, np.arange(len(vessels)), accepted)
        remaining = np.setdiff1d(np.flatnonzero(fixes.sigma_m < _MAX_SIGMA_METRES), first.vessel_indices)
        second = assign_subset(predicted, remaining, overridable)
        arrays = (np.concatenate(pair) for pair in zip(first[:3], second[:3], strict=True))
        return Assignment._make([*arrays, first.log_odds + second.log_odds]), predicted

    hypotheses = map(assign_all, predict_positions(fixes, scene))
    assignment, predicted = max(hypotheses, key=lambda hypothesis: hypothesis[0].log_odds)

    reasons = coverage.find_coverage_gaps(detections, to_plane(fixes.lon, fixes.lat), fixes).astype(object)
    reasons[coverage.is_outside_export(lons, lats, tracks, lon[0])] = coverage.POSITION_NOT_COVERED
    is_ambiguous = coverage.is_near_uncertain_track(
        detections, to_plane(predicted.lon, predicted.lat), fixes.sigma_m, assignment
    )
    reasons[is_ambiguous & (reasons == "")] = coverage.SPARSE_REPORTS
    for index in accepted:
        ships[index] = replace(
            ships[index], dark=not reasons[index] or None, dark_reason=reasons[index] or None
        )
    match_counts = Counter(fixes.mmsi[assignment.vessel_indices].tolist())
    for vessel_index, index, distance_m in zip(*assignment[:3], strict=True):
        # The static data of a shared MMSI may belong to either ship.
        vessel = vessels[vessel_index] if match_counts[fixes.mmsi[vessel_index]] == 1 else Vessel()
        ships[index] = _add_ais_fields(ships[index], fixes, vessel_index, vessel, distance_m)

    is_recent = (fixes.age_seconds <= _MAX_AGE_SECONDS) | fixes.is_in_regular_interval
    unseen = {
        fixes.mmsi[index]: _build_ais_ship(fixes, index, vessels[index], times[index])
        for index in np.flatnonzero(_is_searched(result, predicted) & is_recent)[::-1]
        if fixes.mmsi[index] not in match_counts
    }
    result = replace(select_ships(result, ships), unseen=tuple(reversed(unseen.values())))
    reason_counts = Counter(ship.dark_reason for ship in result.ships if ship.dark_reason)
    notes = [f"{reason} of {format_count(count, 'ship')}" for reason, count in reason_counts.items()]
    notes += [f"{count} ships transmit MMSI {mmsi}" for mmsi, count in match_counts.items() if count > 1]
    return _add_match_counts(result, notes, is_undetermined=bool(reason_counts))


def _add_ais_fields(ship: Ship, fixes: Fixes, index: int, vessel: Vessel, distance_m: float) -> Ship:
    knots, course_deg = (
        None if np.isnan(values[index]) else round(float(values[index]), 2)
        for values in (fixes.knots, fixes.course_deg)
    )
    return replace(
        accept_ship(ship) if ship.is_rejected else ship,
        mmsi=int(fixes.mmsi[index]),
        vessel_name=vessel.name,
        vessel_type=vessel.vessel_type,
        imo=vessel.imo,
        ais_length_m=vessel.length_m,
        ais_speed_kn=knots,
        ais_course_deg=course_deg,
        ais_distance_m=float(distance_m),
        dark=False,
        dark_reason=None,
    )


def _is_searched(result: SceneResult, predicted: PredictedPositions) -> np.ndarray:
    """Return whether each AIS ship's predicted position is reliably inside the searched area."""
    if result.searched_area is None:
        return np.zeros(len(predicted.lon), bool)
    shapely = require_module("shapely", "geo")
    area = shapely.geometry.shape(result.searched_area)
    return shapely.intersects_xy(area, predicted.lon, predicted.lat) & (predicted.sigma_m < _MAX_SIGMA_METRES)


def _build_ais_ship(fixes: Fixes, index: int, vessel: Vessel, time: float) -> AisShip:
    velocity = fixes.velocity[index]
    return AisShip(
        mmsi=int(fixes.mmsi[index]),
        vessel_name=vessel.name,
        lon=float(fixes.lon[index]),
        lat=float(fixes.lat[index]),
        time=datetime.fromtimestamp(time, UTC),
        speed_knots=float(abs(velocity) / KNOT),
        course_deg=float(compute_bearing(velocity)) if velocity else None,
        length_m=vessel.length_m,
    )


def _add_match_counts(result: SceneResult, notes: Sequence[str], is_undetermined: bool) -> SceneResult:
    counts = {
        "covered": any(ship.dark for ship in result.ships) or not is_undetermined,
        "matched": sum(ship.dark is False for ship in result.ships),
        "dark": sum(ship.dark is True for ship in result.ships),
        "unseen": len(result.unseen),
    }
    return replace(result, notes=(*result.notes, *notes), settings=result.settings | {"ais": counts})
