"""The review page: one self-contained HTML file with its images, data and script, which works offline."""

import base64
import contextlib
import hashlib
import io
import json
import math
import os
import string
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

from sarcfar._base.errors import EXPECTED_ERRORS, format_error
from sarcfar._base.extras import require_module
from sarcfar._base.files import write_text
from sarcfar._base.tiles import Window
from sarcfar.scene._georeferencing.geolocation import Geolocator
from sarcfar.scene._scene import Scene
from sarcfar.scene._search.columns import COLUMNS, Table, to_json
from sarcfar.scene._search.results import SceneResult, build_ship_table, compute_box_corners
from sarcfar.scene._ships import REJECTION_FLAGS
from sarcfar.scene._writers.quicklook import to_grey
from sarcfar.scene._writers.run_metadata import Job, Json, build_run_metadata

_MAX_SHIPS = 100_000
_SCRIPT_NAMES = (
    "dom",
    "model",
    "decisions",
    "list",
    "detail",
    "scenes",
    "map",
    "gestures",
    "files",
    "controls",
)
"""The files of the page's script, in execution order. They are concatenated, so they share one scope."""
_DATA_START_TAG = '<script id="data" type="application/json">'

_CHIP_SIDE_RANGE = (48, 768)
"""The minimum and maximum side, in scene pixels, of the chip around a ship."""
_THUMBNAIL_SIDE = 160
_OVERVIEW_SIDE_RANGE = (256, 3200)
_OVERVIEW_PIXEL_BUDGET = 40e6
"""The total for the overviews of all scenes."""
_CHIP_BATCH_SIZE = 1000
_UNSEEN_CHIP_METRES = 1500
"""The side of an undetected AIS ship's chip, which allows for the azimuth shift of a moving ship."""
_PEAK_RADIUS_PIXELS = 4
_MAX_GRID_SIDE = 33


def write_review_page(path: Path, job: Job) -> None:
    """Write the page on which an analyst keeps, rejects and adds ships."""
    table = build_ship_table(job.results)
    if len(table["id"]) > _MAX_SHIPS:
        raise ValueError(
            f"{path}: a review page supports at most {_MAX_SHIPS:,} ships, got {len(table['id']):,}; "
            "pass fewer scenes"
        )
    overview_side = int(
        np.clip(math.sqrt(_OVERVIEW_PIXEL_BUDGET / max(len(job.results), 1)), *_OVERVIEW_SIDE_RANGE)
    )
    data = {
        "name": path.stem,
        "table": table,
        "floatColumns": [column.name for column in COLUMNS if column.cell_type is float],
        "rejectionFlags": sorted(REJECTION_FLAGS),
        "legacyKey": _compute_legacy_key(table),
        "legacyPages": _read_legacy_pages(path, table),
        "scenes": [_build_scene_entry(result, job, overview_side) for result in job.results],
        "runMetadata": build_run_metadata(job),
    }
    assets = resources.files(__package__) / "page"
    page, style, *modules = (
        (assets / name).read_text("utf-8")
        for name in ("review.html", "review.css", *(f"{name}.js" for name in _SCRIPT_NAMES))
    )
    script = "\n".join(['"use strict";', *modules])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Escaping "<" prevents a string in the data from closing its script element.
    substitutions = {
        "data": to_json(data).replace("<", "\\u003c"),
        "style": style,
        "script": script,
        "digest": digest,
    }
    write_text(path, string.Template(page).substitute(substitutions))


def _compute_legacy_key(table: Table) -> str:
    """Return the digest under which a page of version 0.2.0 stored the decisions of `table`, by row index."""
    return hashlib.sha256(to_json([table[name] for name in ("id", "row", "col")]).encode()).hexdigest()[:16]


def _read_legacy_pages(path: Path, table: Table) -> dict[str, list[str | None]]:
    """Return the ship ids, by digest, of the version 0.2.0 page that is or was at `path`.

    Its decisions can then be migrated even if the ships have changed. Ids that are not in `table` are None.
    """
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        data, _ = json.JSONDecoder().raw_decode(path.read_text("utf-8").partition(_DATA_START_TAG)[2])
        pages = {data["key"][:16]: data["table"]["id"]} if "key" in data else data["legacyPages"]
        current_ids = set(table["id"])
        return {key: [id_ if id_ in current_ids else None for id_ in ids] for key, ids in pages.items()}
    return {}


def _build_scene_entry(result: SceneResult, job: Job, overview_side: int) -> Json:
    """Return a scene's images and geometry. If reading fails, the page lists the ships without them."""
    entry: Json = {
        "key": hashlib.blake2b(os.fsencode(result.path), digest_size=6).hexdigest(),
        "shape": result.shape,
        "summary": result.summary().removeprefix(f"{result.path}: "),
        "darkReasons": [ship.dark_reason for ship in result.ships],
    }
    if job.reopen is None:
        return entry
    try:
        scene = job.reopen(result)
        power, step = scene.overview(overview_side)
        entry |= {
            "overview": _to_jpeg_url(Image.fromarray(to_grey(power))),
            "step": step,
            "pixelSize": scene.pixel_size,
            "chips": _render_ship_chips(result, scene),
            "ghostSources": _measure_ghost_sources(result, scene),
        }
        if scene.geo:
            entry["lonLatGrid"] = _sample_lonlat_grid(scene.geo, scene.shape)
            entry["searchedRings"] = _project_searched_area(result, scene.geo)
        if scene.geo and result.unseen:
            entry["unseenImages"] = _render_unseen_chips(result, scene, scene.geo)
    except EXPECTED_ERRORS as error:
        entry["error"] = format_error(error)
    return entry


def _sample_lonlat_grid(geo: Geolocator, shape: tuple[int, int]) -> list[object] | None:
    """Return (lon, lat) on a square grid from the first pixel's outer corner to the last pixel's."""
    side = min(max(shape) // 256 + 2, _MAX_GRID_SIDE)
    rows, cols = np.meshgrid(*(np.linspace(-0.5, length - 0.5, side) for length in shape), indexing="ij")
    grid = np.column_stack(geo.lonlat(rows.ravel(), cols.ravel())).reshape(side, side, 2)
    return list(grid.round(7).tolist()) if np.isfinite(grid).all() else None


def _project_searched_area(result: SceneResult, geo: Geolocator) -> list[object]:
    """Return the rings of the searched area as lists of (row, col)."""
    if result.searched_area is None:
        return []
    shapely = require_module("shapely", "geo")
    area = shapely.segmentize(shapely.geometry.shape(result.searched_area), 0.1)
    rings = shapely.get_rings(shapely.get_parts(area))
    return [
        np.nan_to_num(np.column_stack(geo.rowcol(*shapely.get_coordinates(ring).T))).round(1).tolist()
        for ring in rings
    ]


def _measure_ghost_sources(result: SceneResult, scene: Scene) -> dict[int, Json]:
    """Return each ghost's source position, and its peak power over the ghost's in dB, by ship index."""
    positions = {
        index: [(ship.ghost_source_row, ship.ghost_source_col), (ship.detection.row, ship.detection.col)]
        for index, ship in enumerate(result.ships)
        if ship.ghost_source_row is not None
    }
    centres = np.array(list(positions.values()), float).reshape(-1, 2)
    origins = centres.round().astype(int) - _PEAK_RADIUS_PIXELS
    chips = _read_chips(scene, origins, np.full_like(origins, 2 * _PEAK_RADIUS_PIXELS + 1))
    peaks = np.reshape([np.fmax.reduce(chip, axis=None, initial=0) for chip in chips], (-1, 2)).tolist()
    return {
        index: {"row": row, "col": col, "db": 10 * math.log10(ratio) if 0 < ratio < math.inf else None}
        for (index, ((row, col), _)), (source, ghost) in zip(positions.items(), peaks, strict=True)
        for ratio in [source / ghost if ghost else 0]
    }


def _render_ship_chips(result: SceneResult, scene: Scene) -> list[Json]:
    """Return each ship's chip, with its oriented box in percent of the chip."""
    corners = compute_box_corners(result, scene.pixel_size) + 0.5
    ground_sides = 2.5 * (np.ptp(corners, axis=1) * (scene.pixel_size or 1)).max(axis=1, initial=0)
    sources, origins, sizes = _render_chips(scene, corners.mean(axis=1), ground_sides)
    outlines = (100 * (corners - origins[:, None]) / sizes[:, None])[..., ::-1].round(1).tolist()
    return [{"source": source, "outline": outline} for source, outline in zip(sources, outlines, strict=True)]


def _render_unseen_chips(result: SceneResult, scene: Scene, geo: Geolocator) -> list[Json]:
    """Return each undetected AIS ship's pixel position, and the chip that is centred on it."""
    centres = np.column_stack(geo.rowcol(*np.array([(ship.lon, ship.lat) for ship in result.unseen]).T))
    sources, _, _ = _render_chips(scene, centres + 0.5, np.full(len(centres), _UNSEEN_CHIP_METRES))
    return [
        {"row": row, "col": col, "source": source}
        for (row, col), source in zip(centres.tolist(), sources, strict=True)
    ]


def _render_chips(
    scene: Scene, centres: np.ndarray, ground_sides: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the JPEG URLs, pixel origins and pixel sizes of chips that are square on the ground."""
    spacing = np.array(scene.pixel_size or (1.0, 1.0))
    ground_sides = ground_sides.clip(*np.multiply(_CHIP_SIDE_RANGE, spacing.min()))
    sizes = np.ceil(ground_sides[:, None] / spacing).astype(int)
    origins = np.round(centres - sizes / 2).astype(int)
    sources = []
    for power in _read_chips(scene, origins, sizes):
        image = Image.fromarray(_to_log_grey(power))
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        sources.append(_to_jpeg_url(image))
    return sources, origins, sizes


def _read_chips(scene: Scene, origins: np.ndarray, sizes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the power in each window. Reading in batches bounds the memory."""
    windows = [
        Window(top, top + height, left, left + width)
        for (top, left), (height, width) in zip(origins.tolist(), sizes.tolist(), strict=True)
    ]
    for start in range(0, len(windows), _CHIP_BATCH_SIZE):
        yield from scene.chips(windows[start : start + _CHIP_BATCH_SIZE])


def _to_log_grey(power: np.ndarray) -> np.ndarray:
    """Map power to grey on a dB scale from just below the sea to the peak, so bright ships keep detail."""
    positive = power[power > 0]
    if not positive.size:
        return np.zeros(power.shape, np.uint8)
    black = np.median(positive) / 3
    white = max(positive.max(), 100 * black)
    fraction = np.log(np.fmax(power, black) / black) / np.log(white / black)
    return (255 * fraction).astype(np.uint8)


def _to_jpeg_url(image: Image.Image) -> str:
    image.save(encoded := io.BytesIO(), "JPEG", quality=82)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getbuffer()).decode()
