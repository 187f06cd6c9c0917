"""From the tiles' candidates to a scene's result: merge, georeference, classify and filter."""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sarcfar._objects import Detection, Found
from sarcfar.scene._regions.rasterization import Region
from sarcfar.scene._search.columns import to_json
from sarcfar.scene._search.coverage import CoverageMap
from sarcfar.scene._search.options import Options
from sarcfar.scene._search.plan import LIMIT_NAMES, PartResult, SearchPlan
from sarcfar.scene._search.results import SceneResult, compute_axis_vectors
from sarcfar.scene._search.selection import select_ships
from sarcfar.scene._ships import Ship
from sarcfar.scene._stages import STAGES, join_echoes, penalize_land, reject_interference, reject_wakes

_NEAR_SHORE_METRES = 1000.0


def merge_tile_results(
    path: Path | str, plan: SearchPlan, options: Options, parts: Sequence[PartResult]
) -> SceneResult:
    """Merge the results of all tile `parts` into the scene's result."""
    scene = plan.scene
    merged_ships = plan.finder.merge([candidates for part in parts for candidates in part.candidates])
    coverage = CoverageMap(scene.shape, (part.samples for part in parts))
    ships = _georeference_ships(path, merged_ships, plan, options, coverage)
    echoes = join_echoes(echoes for part in parts for echoes in part.echoes)
    ships = reject_wakes(ships, scene, plan.limits.max_length)
    ships = reject_interference(ships, scene, [ship.bands for ship in merged_ships])
    for stage in STAGES:
        ships = stage(ships, scene, echoes)
    ships = penalize_land(ships, plan.dark_powers)
    pixel_km2 = math.prod(scene.pixel_size) / 1e6 if scene.pixel_size else None
    sea_pixels = sum(part.sea_pixels for part in parts)
    searched_pixels = sum(part.searched_pixels for part in parts)
    total_pixels = math.prod(scene.shape)
    result = SceneResult(
        path=path,
        product=scene.product,
        ships=[],
        searched_pixels=searched_pixels,
        searched_km2=pixel_km2 and pixel_km2 * searched_pixels,
        classified_km2=pixel_km2 and pixel_km2 * sum(part.context_pixels for part in parts),
        masked_share=1 - sea_pixels / total_pixels,
        nodata_share=(sea_pixels - searched_pixels) / total_pixels,
        excluded=0,
        settings=_collect_settings(plan, options),
        notes=scene.notes,
        time=scene.start_time,
        searched_area=coverage.compute_searched_area(scene.geo) if scene.geo else None,
        shape=scene.shape,
    )
    return select_ships(result, _mark_filtered_ships(ships, plan))


def _collect_settings(plan: SearchPlan, options: Options) -> dict[str, Any]:
    """Return the effective settings as JSON values, including those inferred by the reader and the finder."""
    scene = plan.scene
    settings = vars(options) | plan.finder.settings()
    settings |= {
        "band": [channel.polarisation or channel.number for channel in scene.channels],
        "scale": [channel.scale or "amplitude" for channel in scene.channels],
        "pixel_size": scene.pixel_size and [round(side, 3) for side in scene.pixel_size],
        "land": options.land if plan.sea.land else "none",
    }
    settings |= {name: getattr(plan.limits, name) for name in LIMIT_NAMES}
    del settings["tile"], settings["assumed_scale"]
    return json.loads(to_json(settings))


def _mark_filtered_ships(ships: list[Ship], plan: SearchPlan) -> list[Ship]:
    """Set `filter_reason` where an output filter applies, and drop the ships outside the context area."""
    rows, cols = np.reshape([(ship.detection.row, ship.detection.col) for ship in ships], (-1, 2)).T

    def is_inside(region: Region | None, default: bool = False) -> np.ndarray:
        return region.contains_points(rows, cols) if region else np.full(len(ships), default)

    sea = plan.sea
    masks = {
        "limits": np.array([not plan.limits.admit(ship.detection) for ship in ships], bool),
        "aoi": ~is_inside(sea.aoi, True),
        "land_buffer": is_inside(None if sea.land is plan.context.land else sea.land) & ~is_inside(sea.water),
        "exclude": is_inside(plan.excluded_region),
    }
    reasons = np.select(list(masks.values()), list(masks), "").tolist()
    return [
        dataclasses.replace(ship, filter_reason=reason) if reason else ship
        for ship, reason, is_in_context in zip(ships, reasons, is_inside(plan.context.aoi, True), strict=True)
        if is_in_context
    ]


def _georeference_ships(
    path: Path | str, merged_ships: Sequence[Found], plan: SearchPlan, options: Options, coverage: CoverageMap
) -> list[Ship]:
    if not merged_ships:
        return []
    scene, detections = plan.scene, [ship.detection for ship in merged_ships]
    rows, cols = np.array([(detection.row, detection.col) for detection in detections]).T
    lons = lats = [None] * len(merged_ships)
    axis_angles, lengths, widths = zip(
        *((detection.axis_deg, detection.length_m, detection.width_m) for detection in detections),
        strict=True,
    )
    if scene.geo:
        lons, lats = (values.tolist() for values in scene.geo.lonlat(rows, cols))
        major_axis, minor_axis = (
            scene.geo.measure_steps(rows, cols, *vector)
            for vector in compute_axis_vectors(detections, scene.pixel_size)
        )
        axis_angles = (major_axis[0] % 180).tolist()
        if options.pixel_size is None:  # an explicit `pixel_size` overrides the projection's scale
            lengths, widths = major_axis[1].tolist(), minor_axis[1].tolist()
    shore_distances = plan.sea.measure_shore_distance(options.land, scene, rows, cols).tolist()
    at_edge = coverage.is_at_edge(np.array([detection.box for detection in detections])).tolist()
    polarisations = {
        bands: "+".join(filter(None, (scene.channels[k].polarisation for k in bands))) or None
        for bands in {tuple(ship.bands) for ship in merged_ships}
    }
    ids = _generate_ids(path, detections)
    return [
        Ship(
            detection=ship.detection,
            lon=lons[k],
            lat=lats[k],
            axis_deg=axis_angles[k],
            length_m=lengths[k],
            width_m=widths[k],
            time=scene.time_at(ship.detection.row),
            polarisation=polarisations[tuple(ship.bands)],
            score=ship.score,
            label=ship.label,
            id=ids[k],
            confidence=ship.detection.confidence,
            flags=ship.detection.flags + _get_position_flags(shore_distances[k], at_edge[k]),
            shore_m=None if math.isnan(shore_distances[k]) else shore_distances[k],
            corners=ship.corners,
        )
        for k, ship in enumerate(merged_ships)
    ]


def _get_position_flags(shore_metres: float, is_at_edge: bool) -> tuple[str, ...]:
    near_shore = ("near_shore",) if shore_metres < _NEAR_SHORE_METRES else ()
    return (*near_shore, "at_edge") if is_at_edge else near_shore


def _generate_ids(path: Path | str, detections: Sequence[Detection]) -> list[str]:
    """Return ids made of the input name's digest, the row and the column, independent of other ships."""
    digest = hashlib.blake2b(os.fsencode(path), digest_size=6).hexdigest()
    ids: dict[str, None] = {}
    for detection in detections:
        ship_id = f"{digest}-{round(detection.row)}-{round(detection.col)}"
        while ship_id in ids:
            ship_id += "b"
        ids[ship_id] = None
    return list(ids)
