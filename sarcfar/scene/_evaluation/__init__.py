"""Scoring a detection result against true ship positions."""

import dataclasses
import json
import math
import warnings
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sarcfar._base.errors import SettingError, format_count, prefix_errors
from sarcfar._base.extras import require_module
from sarcfar._base.files import StrPath, check_writable, escape_csv_formula, protect_inputs, write_text
from sarcfar.scene._evaluation.matching import MAX_SHORE_METRES, match_positions, measure_shore_distances
from sarcfar.scene._evaluation.truth import TruthPoint, read_truth
from sarcfar.scene._formats.name_parsing import parse_product_name, parse_time
from sarcfar.scene._regions.vector_files import list_vector_files
from sarcfar.scene._search.columns import Column, build_table
from sarcfar.scene._sites.result_reader import parse_number, read_result_file
from sarcfar.scene._stages import REJECTION_FLAGS
from sarcfar.scene._writers import text_formats, vector_layers

_SHORE_BIN_NAMES, _SHORE_EDGES_METRES = ("0-2 km", "2-10 km", "over 10 km"), (2000.0, MAX_SHORE_METRES)
_NUMBER_COLUMNS = ("lon", "lat", "length_m", "confidence")
_CONFIDENCE_THRESHOLDS = (0.25, 0.5, 0.75, 0.9)
_MAX_DISTANCE_METRES = 10_000.0
_ERROR_COLUMNS = (
    Column("outcome", str),
    Column("file", str),
    Column("id", str),
    Column("lon", float, 6),
    Column("lat", float, 6),
    Column("length_m", float, 1),
    Column("confidence", float, 3),
)


@dataclasses.dataclass(frozen=True)
class Metrics:
    """Detection counts, and the length errors of the matches. A ratio is None if its denominator is 0."""

    true_positives: int
    false_positives: int
    false_negatives: int
    precision: float | None
    recall: float | None
    f1: float | None
    length_mae_m: float | None
    """The mean absolute error."""
    length_bias_m: float | None
    """The mean of the detected minus the true length."""


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The metrics of a result: in total, by distance from the shore and by minimum confidence."""

    overall: Metrics
    by_shore_distance: dict[str, Metrics]
    by_min_confidence: dict[float, Metrics]
    ignored_truth_count: int
    """The true positions outside the searched scenes and areas, or labelled as uncertain or not a vessel."""


class _Record(NamedTuple):
    """A detection, a missed ship, or a match, which is at the true position."""

    outcome: str
    file: str
    id: str | None
    lon: float
    lat: float
    length_m: float | None
    confidence: float | None = None
    length_error: float = math.nan


class _ScoredScene(NamedTuple):
    file: str
    product: str
    time: datetime | None
    area: object
    detections: list[_Record]


def evaluate_detections(
    result: StrPath,
    truth: StrPath,
    output: StrPath | None = None,
    *,
    max_distance: float = 200.0,
    errors: StrPath | None = None,
) -> Evaluation:
    """Match the ships in a result file to true positions, one to one, within the searched area.

    Parameters
    ----------
    result : path
        A GeoJSON, CSV or GeoPackage file from `detect_scenes`.
    truth : path
        A table of lon and lat, a vector file or xView3's label CSV. For several scenes of one area, it needs
        a column scene or time. A column length_m gives the length errors.
    output, errors : path, optional
        A .json file for the metrics, and a .geojson, .csv or .gpkg file for the false and missed ships.
    max_distance : float
        The largest distance of a match, in metres.

    Examples
    --------
    >>> from sarcfar import simulate
    >>> import xarray
    >>> coordinates = {"y": 6_100_000 - 10 * np.arange(300), "x": 500_000 + 10 * np.arange(300)}
    >>> pixels = simulate.sea((300, 300), ships=4, looks=4.4).image
    >>> image = xarray.DataArray(pixels, coordinates, attrs={"crs": "EPSG:32631"})
    >>> _ = detect_scene(image, outputs="found.csv", scale="intensity", land="none")
    >>> evaluate_detections("found.csv", truth="found.csv").overall.f1
    1.0
    """
    if not 0 < max_distance <= _MAX_DISTANCE_METRES:
        raise SettingError(f"`max_distance` must be in (0, {_MAX_DISTANCE_METRES:g}] m, got {max_distance!r}")
    result, truth = Path(result), Path(truth)
    for path, suffixes in ((output, (".json",)), (errors, (".geojson", ".csv", ".gpkg"))):
        if path and Path(path).suffix.lower() not in suffixes:
            raise ValueError(f"{path}: the output must end in {' or '.join(suffixes)}")
    outputs = [path for path in (output, errors) if path]
    check_writable(outputs)
    protect_inputs(outputs, [result, text_formats.get_sidecar_path(result), *list_vector_files(truth)])
    with prefix_errors(result):
        try:
            scenes = _read_scenes(result)
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"does not have the structure of a detection result ({error!r})") from None
    with prefix_errors(truth):
        points = read_truth(truth)
        scored, unscored = _assign_truth(points, scenes)
    ignored_count = len(points) - len({index for indices in scored for index in indices})
    if points and ignored_count == len(points):
        warnings.warn(
            f"{truth}: no ship is in a searched area; check its coordinates and times", stacklevel=2
        )

    def match_scenes(min_confidence: float) -> list[_Record]:
        return [
            record
            for scene, ships, others in zip(scenes, scored, unscored, strict=True)
            for record in _match_scene(
                scene, [points[k] for k in ships], [points[k] for k in others], max_distance, min_confidence
            )
        ]

    records = match_scenes(-math.inf)
    shore_metres = measure_shore_distances(_get_positions(records))
    bin_indices = np.digitize(shore_metres, _SHORE_EDGES_METRES).tolist()
    has_confidence = any(ship.confidence is not None for scene in scenes for ship in scene.detections)
    evaluation = Evaluation(
        _compute_metrics(records),
        {
            name: _compute_metrics([r for r, k in zip(records, bin_indices, strict=True) if k == index])
            for index, name in enumerate(_SHORE_BIN_NAMES)
        },
        {limit: _compute_metrics(match_scenes(limit)) for limit in _CONFIDENCE_THRESHOLDS if has_confidence},
        ignored_count,
    )
    if output:
        report = {"result": str(result), "truth": str(truth), "max_distance_m": max_distance}
        write_text(output, json.dumps(report | dataclasses.asdict(evaluation), indent=1) + "\n")
    if errors:
        _write_errors(Path(errors), [record for record in records if record.outcome != "true_positive"])
    return evaluation


def _read_scenes(path: Path) -> list[_ScoredScene]:
    shapely = require_module("shapely", "geo")
    rows, metadata = read_result_file(path)
    entries = (metadata or {}).get("scenes", [])
    if not any(entry.get("searched_area") for entry in entries):
        raise ValueError(
            "records no searched area; it must be georeferenced, and a CSV needs its .settings.json beside it"
        )
    scenes = {
        escape_csv_formula(entry["file"]): _ScoredScene(
            entry["file"],
            entry.get("product") or "",
            parse_time(entry.get("time") or ""),
            shapely.make_valid(shapely.geometry.shape(entry.get("searched_area") or shapely.Polygon())),
            [],
        )
        for entry in entries
    }
    for row in rows:
        lon, lat, length, confidence = (parse_number(row.get(key)) for key in _NUMBER_COLUMNS)
        if (
            lon is not None
            and lat is not None
            and REJECTION_FLAGS.isdisjoint((row.get("flags") or "").split(";"))
        ):
            scene = scenes[escape_csv_formula(row["file"])]
            scene.detections.append(
                _Record("false_positive", scene.file, row.get("id"), lon, lat, length, confidence)
            )
    return list(scenes.values())


def _assign_truth(
    points: Sequence[TruthPoint], scenes: Sequence[_ScoredScene]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return, for each scene, the indices of its points that are scored and of those that are not."""
    shapely, positions = require_module("shapely", "geo"), _get_positions(points)
    names = {point.scene for point in points} - {""}
    names_by_scene = [{name for name in names if _is_scene_name(name, scene)} for scene in scenes]
    uses_names = any(names_by_scene)
    # A single name is unambiguous, even if the scene's file was renamed.
    if len(names) > 1 and not uses_names and not all(point.period for point in points):
        raise ValueError(
            f"its scenes, such as {min(names)!r}, name none of the result's, such as {scenes[0].file!r}"
        )
    is_ship = np.array([not point.is_ignored for point in points], bool)
    is_attributed, scene_counts = np.zeros(len(points), bool), np.zeros(len(points), int)
    scored, unscored = [], []
    for scene, scene_names in zip(scenes, names_by_scene, strict=True):
        belongs = np.ones(len(points), bool)
        for index, point in enumerate(points):
            if uses_names and point.scene:
                belongs[index], is_attributed[index] = point.scene in scene_names, True
            elif point.period and scene.time:
                belongs[index], is_attributed[index] = point.period[0] <= scene.time < point.period[1], True
        if scene.detections and points and not belongs.any():
            count = format_count(len(scene.detections), "detection")
            warnings.warn(f"{scene.file}: has no truth row, so its {count} count as false", stacklevel=3)
        is_scored = belongs & is_ship & shapely.intersects_xy(scene.area, *positions.T)
        scene_counts += is_scored
        scored.append(np.flatnonzero(is_scored))
        unscored.append(np.flatnonzero(belongs & ~is_scored))
    if (ambiguous := np.flatnonzero((scene_counts > 1) & ~is_attributed)).size:
        lon, lat = positions[ambiguous[0]]
        raise ValueError(f"several scenes cover the ship at {lon:.5f}, {lat:.5f}; add a column scene or time")
    return scored, unscored


def _is_scene_name(name: str, scene: _ScoredScene) -> bool:
    """Return whether `name` is the scene's product, or its file's path, name, stem or directory."""
    path = Path(scene.file)
    product = parse_product_name(name)
    # Some catalogs omit the checksum at the end of a product's name.
    is_product = product and scene.product and product[:62] == scene.product[:62]
    return bool(is_product) or name in (scene.file, scene.product, path.name, path.stem, path.parent.name)


def _match_scene(
    scene: _ScoredScene,
    ships: Sequence[TruthPoint],
    unscored: Sequence[TruthPoint],
    max_distance: float,
    min_confidence: float,
) -> list[_Record]:
    """Return the scene's matches and errors. A detection that matches only an `unscored` point is dropped."""
    detections = [
        ship for ship in scene.detections if ship.confidence is None or ship.confidence >= min_confidence
    ]
    pairs = dict(match_positions(_get_positions(ships), _get_positions(detections), max_distance).tolist())
    records = []
    for index, ship in enumerate(ships):
        record = _Record("false_negative", scene.file, None, ship.lon, ship.lat, ship.length_m)
        if index in pairs:
            error = (detections[pairs[index]].length_m or math.nan) - ship.length_m
            record = record._replace(outcome="true_positive", length_error=error)
        records.append(record)
    matched = set(pairs.values())
    unmatched = [ship for index, ship in enumerate(detections) if index not in matched]
    dropped = set(match_positions(_get_positions(unmatched), _get_positions(unscored), max_distance)[:, 0])
    return records + [ship for index, ship in enumerate(unmatched) if index not in dropped]


def _get_positions(points: Sequence[TruthPoint] | Sequence[_Record]) -> np.ndarray:
    return np.array([(point.lon, point.lat) for point in points], float).reshape(-1, 2)


def _compute_metrics(records: Sequence[_Record]) -> Metrics:
    def divide(numerator: float, denominator: int) -> float | None:
        return numerator / denominator if denominator else None

    outcomes = [record.outcome for record in records]
    tp, fp, fn = map(outcomes.count, ("true_positive", "false_positive", "false_negative"))
    errors = [record.length_error for record in records if not math.isnan(record.length_error)]
    ratios = divide(tp, tp + fp), divide(tp, tp + fn), divide(2 * tp, 2 * tp + fp + fn)
    return Metrics(
        tp, fp, fn, *ratios, divide(sum(map(abs, errors)), len(errors)), divide(sum(errors), len(errors))
    )


def _write_errors(path: Path, records: Sequence[_Record]) -> None:
    table = build_table(_ERROR_COLUMNS, records)
    if path.suffix.lower() == ".csv":
        text_formats.write_csv_rows(path, [table])
    elif path.suffix.lower() == ".geojson":
        text_formats.write_geojson_points(path, [table], {})
    else:
        vector_layers.write_layers(path, {"errors": vector_layers.build_point_layer(table, _ERROR_COLUMNS)})
