"""Scene-sized masks, written block by block with the scene's georeferencing."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from sarcfar import pictures
from sarcfar._base import tiles
from sarcfar._base.files import StrPath, resolve_output_paths
from sarcfar._base.tiles import Window
from sarcfar.scene._io.tiff_pages import create_tiff
from sarcfar.scene._regions.rasterization import Region, build_ring_edges
from sarcfar.scene._scene import Scene
from sarcfar.scene._search.plan import SearchPlan
from sarcfar.scene._search.results import SceneResult, compute_box_corners

SUFFIXES = (".tif", ".tiff", ".png")
SEA, SHIP, NOT_SEARCHED = 0, 1, 255
TILE_SIZE = 256
"""The tile size of a GeoTIFF mask. Blocks that are aligned to it are written fastest."""


def get_mask_candidates(target: StrPath, sources: Sequence[Path]) -> list[tuple[Path, ...]]:
    """Return each source's candidate mask paths: `target` itself, or a PNG and a TIFF in that directory."""
    paths = resolve_output_paths(target, sources, "_mask.png", SUFFIXES)
    return [(paths[0],)] if paths == [Path(target)] else [(path, path.with_suffix(".tif")) for path in paths]


def choose_mask_path(paths: Sequence[Path], scene: Scene) -> Path:
    """Select from a source's candidate `paths`: the TIFF if `scene` is georeferenced or too large."""
    return paths[-1 if scene.geo or Window.from_shape(scene.shape).size > pictures.MAX_PIXELS else 0]


def write_mask(
    path: Path,
    scene: Scene,
    blocks: Iterable[tuple[Window, np.ndarray]],
    nodata: int | None = None,
    *,
    thread_count: int = 1,
) -> None:
    """Write the uint8 `blocks` that cover `scene`, as a GeoTIFF or a plain image.

    `thread_count` is the number of GDAL compression threads.
    """
    is_small = Window.from_shape(scene.shape).size <= pictures.MAX_PIXELS
    if path.suffix.lower() == ".png" or (is_small and not scene.geo):
        if not is_small:
            raise ValueError(
                f"a PNG mask supports at most {pictures.MAX_PIXELS:,} pixels, got shape {scene.shape}; "
                f"write {path.with_suffix('.tif')} instead"
            )
        mask = np.empty(scene.shape, np.uint8)
        for window, block in blocks:
            mask[window.slices] = block
        pictures.write_picture(path, mask)
        return
    profile = {
        "height": scene.shape[0],
        "width": scene.shape[1],
        "count": 1,
        "dtype": "uint8",
        "nodata": nodata,
        "tiled": True,
        "compress": "deflate",
        "zlevel": 1,
        "num_threads": thread_count,
        "bigtiff": "if_safer",
    }
    with create_tiff(path, **profile, **(scene.geo.to_raster_profile() if scene.geo else {})) as dataset:
        for window, block in blocks:
            for part in _find_non_empty_runs(block, nodata or 0):
                destination = part.add_offset(window.top, window.left)
                dataset.write(block[part.slices][None], window=(destination[:2], destination[2:]))


def _find_non_empty_runs(block: np.ndarray, fill_value: int) -> Iterator[Window]:
    """Yield the runs of tiles that are not all `fill_value`. GDAL fills the rest and compresses it once."""
    height, width = block.shape
    for top in range(0, height, TILE_SIZE):
        rows = block[top : top + TILE_SIZE]
        is_non_empty = (rows.min(axis=0) != fill_value) | (rows.max(axis=0) != fill_value)
        is_non_empty = np.logical_or.reduceat(is_non_empty, range(0, width, TILE_SIZE))
        ends = TILE_SIZE * np.flatnonzero(np.diff(is_non_empty, prepend=False, append=False))
        for left, right in ends.reshape(-1, 2).tolist():
            yield Window(top, top + len(rows), left, min(right, width))


def render_mask_blocks(plan: SearchPlan, result: SceneResult) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield the mask in blocks, with `SHIP` in the oriented boxes, `SEA` and `NOT_SEARCHED`."""
    # The small buffer ensures that a box narrower than a pixel still covers pixel centres.
    box_region = Region(build_ring_edges(compute_box_corners(result, plan.scene.pixel_size)), (0.25, 0.25))
    first_channel, (rows, cols) = plan.scene.channels[0], plan.tile_size
    for window, _ in tiles.split_into_tiles(plan.scene.shape, (rows // 4, cols), step=(TILE_SIZE, TILE_SIZE)):
        block = np.full(window.shape, NOT_SEARCHED, np.uint8)
        search_mask = plan.sea.compute_searched_mask(plan.sea.compute_readable_mask(window), window)
        if np.any(search_mask):
            has_data = np.isfinite(first_channel.to_band(first_channel.read_patch(window)).power((1, 1)))
            np.putmask(block, has_data & search_mask, SEA)
        if (in_box := box_region.rasterize_window(window)) is not False:
            block[in_box] = SHIP
        yield window, block
