"""Separating fixed installations from ships: positions with repeated detections in a series of scenes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from sarcfar._base.errors import SettingError
from sarcfar._base.extras import require_module
from sarcfar._base.files import StrPath, check_writable, protect_inputs, to_paths
from sarcfar.scene._search.columns import Column, build_table, format_iso_time
from sarcfar.scene._sites.result_reader import StoredScene, list_result_files, read_scenes
from sarcfar.scene._writers import text_formats, vector_layers
from sarcfar.scene._writers.run_metadata import FORMAT_VERSION

_DAY_SECONDS = 86_400
_LONG_LIVED_SPAN_DAYS, _LONG_LIVED_MIN_DAYS = 90, 6
"""A site detected on this many days over this long was built or removed during the series, not a ship."""

_COLUMNS = (
    Column("lon", float, 6),
    Column("lat", float, 6),
    Column("seen", int),
    Column("covered", int),
    Column("first", str, getter=lambda site: format_iso_time(site.first)),
    Column("last", str, getter=lambda site: format_iso_time(site.last)),
    Column("fixed", bool),
)


@dataclass(frozen=True)
class Site:
    """A position with one or more detections.

    Attributes
    ----------
    lon, lat : float
        The mean position of its detections, in degrees.
    seen, covered : int
        The number of scenes with a detection there, and the number whose searched area includes it.
    first, last : datetime or None
        The times of the first and last scenes with a detection there.
    fixed : bool
        Whether it is detected too consistently to be a ship.
    """

    lon: float
    lat: float
    seen: int
    covered: int
    first: datetime | None
    last: datetime | None
    fixed: bool


def find_sites(
    results: StrPath | Iterable[StrPath],
    output: StrPath | None = None,
    *,
    radius: float = 100.0,
    min_seen: int = 3,
    min_share: float = 0.6,
    min_span_days: float = 14.0,
) -> list[Site]:
    """Cluster the detections of many scenes by position, and classify each site as fixed or not.

    Parameters
    ----------
    results : paths
        GeoJSON, CSV or GeoPackage files that `detect_scenes` wrote, or directories of them.
    output : path, optional
        A ``.geojson``, ``.csv`` or ``.gpkg`` file to write, which then serves as `Options.exclude`.
    radius : float
        Detections within this many metres of a site belong to it.
    min_seen, min_share : int, float
        A fixed site is detected on at least `min_seen` different days, and on at least the fraction
        `min_share` of the days on which a scene covers it.
    min_span_days : float
        The minimum time from its first to its last detection, since a ship can stay at anchor for days.

    Returns
    -------
    list of Site
        In order of decreasing `seen`.

    Examples
    --------
    >>> from pathlib import Path
    >>> rows = [f"day{day}.tif,3.0,55.0,2024-01-{day}T06:00Z" for day in (10, 22, 28)]
    >>> _ = Path("ships.csv").write_text("\\n".join(["file,lon,lat,time", *rows]))
    >>> [(site.seen, site.fixed) for site in find_sites("ships.csv")]
    [(3, True)]
    """
    if not 0 < radius <= 10_000:
        raise SettingError(f"`radius` must be over 0 and at most 10,000 metres, got {radius}")
    if min_seen < 1:
        raise SettingError(f"`min_seen` must be at least 1, got {min_seen}")
    if not 0 <= min_share <= 1:
        raise SettingError(f"`min_share` must be from 0 to 1, got {min_share}")
    if not 0 <= min_span_days < math.inf:
        raise SettingError(f"`min_span_days` must be a finite number >= 0, got {min_span_days}")
    input_paths = to_paths(results)
    files = list_result_files(input_paths)
    if output is not None:
        if Path(output).suffix.lower() not in (".geojson", ".json", ".csv", ".gpkg", ".kml"):
            raise ValueError(f"{output}: the output must end in .geojson, .csv or .gpkg")
        check_writable([output])
    scenes, read_paths = read_scenes(files, input_paths)
    if output is not None:
        protect_inputs([output], read_paths)
    sites = _compute_sites(scenes, radius, min_seen, min_share, min_span_days)
    if output is not None:
        _write_sites(Path(output), sites)
    return sites


def _compute_sites(
    scenes: Sequence[StoredScene], radius: float, min_seen: int, min_fraction: float, min_span_days: float
) -> list[Site]:
    positions = np.concatenate([np.empty((0, 2)), *(scene.positions for scene in scenes)])
    if not len(positions):
        return []
    to_geocentric = require_module("pyproj", "geo").Transformer.from_crs(
        "EPSG:4979", "EPSG:4978", always_xy=True
    )
    points = np.column_stack(to_geocentric.transform(*positions.T, np.zeros(len(positions))))
    site_ids = _cluster_points(points, radius)
    sums = np.column_stack([np.bincount(site_ids, axis) for axis in points.T])
    lons, lats, _ = to_geocentric.transform(*(sums / np.bincount(site_ids)[:, None]).T, direction="INVERSE")
    lons, lats = np.atleast_1d(lons, lats)

    shapely = require_module("shapely", "geo")
    tree = shapely.STRtree(shapely.points(lons, lats))
    ends = np.cumsum([len(scene.positions) for scene in scenes])
    sites_by_scene = [
        np.unique(site_ids[end - len(scene.positions) : end]) for scene, end in zip(scenes, ends, strict=True)
    ]
    scenes_by_site: list[list[StoredScene]] = [[] for _ in lons]
    for scene, detected_sites in zip(scenes, sites_by_scene, strict=True):
        for site in detected_sites:
            scenes_by_site[site].append(scene)
    times = [[scene.time for scene in site_scenes if scene.time] for site_scenes in scenes_by_site]
    first_times, last_times = (
        [extremum(site_times, default=None) for site_times in times] for extremum in (min, max)
    )

    first_unix, last_unix = (
        np.array([time and time.timestamp() for time in bounds], float)
        for bounds in (first_times, last_times)
    )
    # Overlapping scenes of one pass report a site once, so the fraction is of days and not of scenes.
    covered_counts, covered_days, days_while_present = np.zeros((3, len(lons)), int)
    sites_by_day, sites_while_present = defaultdict(list), defaultdict(list)
    for scene, detected_sites in zip(scenes, sites_by_scene, strict=True):
        in_area = np.union1d(detected_sites, tree.query(scene.area, predicate="intersects"))
        time = scene.time.timestamp() if scene.time else math.nan
        covered_counts[in_area] += 1
        sites_by_day[_get_day_key(scene)].append(in_area)
        is_absent = (time < first_unix[in_area]) | (time > last_unix[in_area])
        sites_while_present[_get_day_key(scene)].append(in_area[~is_absent])
    for day, day_sites in sites_by_day.items():
        covered_days[np.unique(np.concatenate(day_sites))] += 1
        days_while_present[np.unique(np.concatenate(sites_while_present[day]))] += 1

    sites = []
    for site, site_scenes in enumerate(scenes_by_site):
        day_count = len(set(map(_get_day_key, site_scenes)))
        span_days = (last_unix[site] - first_unix[site]) / _DAY_SECONDS
        is_long_lived = day_count >= _LONG_LIVED_MIN_DAYS and span_days >= _LONG_LIVED_SPAN_DAYS
        opportunity_count = days_while_present[site] if is_long_lived else covered_days[site]
        is_brief = len(times[site]) == len(site_scenes) and span_days < min_span_days  # unknown without times
        fixed = bool(day_count >= max(min_seen, min_fraction * opportunity_count - 1e-9) and not is_brief)
        position = float(lons[site]), float(lats[site])
        sites.append(
            Site(
                *position,
                len(site_scenes),
                int(covered_counts[site]),
                first_times[site],
                last_times[site],
                fixed,
            )
        )
    return sorted(sites, key=lambda site: (-site.seen, -site.lat, site.lon))


def _get_day_key(scene: StoredScene) -> object:
    """Return the scene's date, or a unique key if it has no time."""
    return scene.time.date() if scene.time else id(scene)


def _cluster_points(points: np.ndarray, radius: float) -> np.ndarray:
    """Return each point's site index. The densest seeds are assigned first, so lanes do not form chains."""
    order = np.lexsort(points.T)  # makes the clusters independent of the file order
    points = points[order]
    tree = KDTree(points)
    neighbour_counts = tree.query_ball_point(points, radius, return_length=True)
    site_ids, site_count = np.full(len(points), -1), 0
    for seed in np.argsort(-neighbour_counts, kind="stable"):
        if site_ids[seed] >= 0:
            continue
        members = seed
        if neighbour_counts[seed] > 1:
            neighbours = np.array(tree.query_ball_point(points[seed], radius))
            centroid = points[neighbours[site_ids[neighbours] < 0]].mean(axis=0)
            neighbours = np.array([seed, *tree.query_ball_point(centroid, radius)])
            members = neighbours[site_ids[neighbours] < 0]
        site_ids[members] = site_count
        site_count += 1
    return site_ids[np.argsort(order)]


def _write_sites(path: Path, sites: Sequence[Site]) -> None:
    table = build_table(_COLUMNS, sites)
    if path.suffix.lower() == ".csv":
        text_formats.write_csv_rows(path, [table])
    elif path.suffix.lower() in (".geojson", ".json"):
        text_formats.write_geojson_points(path, [table], {"sarcfar": {"format_version": FORMAT_VERSION}})
    else:
        vector_layers.write_layers(path, {"sites": vector_layers.build_point_layer(table, _COLUMNS)})
