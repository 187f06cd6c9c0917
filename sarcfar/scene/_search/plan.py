"""One scene's search: the plan that is built before the first tile, and the search of each tile."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from sarcfar._base import tiles
from sarcfar._base.tiles import Pair, Tile, Window
from sarcfar._objects import Band, Criteria, Found, Layer, ShipFinder
from sarcfar.scene._inputs.discovery import Source
from sarcfar.scene._regions.rasterization import Region
from sarcfar.scene._regions.region_inputs import buffer_region, build_coastline_region, read_region
from sarcfar.scene._regions.search_area import SearchArea
from sarcfar.scene._scene import Channel, Scene
from sarcfar.scene._search.coverage import CoverageSamples, sample_tile
from sarcfar.scene._search.options import DEFAULT_LAND_BUFFER_METRES, Options
from sarcfar.scene._stages import EchoCollector

_DEFAULT_TILE_SIZE = (1024, 4096)
_STRIP_BYTES = 52 << 20
_PART_WIDTH = 2048
_CONTEXT_METRES = 5000.0
"""The distance from `aoi` within which a ship can affect the flags or the AIS match of one inside it."""
_CONTEXT_MARGIN_METRES = 1200.0  # so that a ship on the context's boundary is measured completely
LIMIT_NAMES = ("min_length", "max_length", "min_contrast_db")
_MAX_OVERVIEW_SIDE = 3400


class Finder(Protocol):
    """A detector that runs tile by tile. It must be picklable and thread-safe."""

    step: Pair
    """The origin of each tile's core is a multiple of this."""
    halo: Pair
    """The margin that a tile needs around its core."""

    def find_bands(self, bands: Sequence[Band], tile: Tile) -> Any:
        """Return the candidates in the core of `tile`. `bands` has the pixels of `tile.outer` per layer."""

    def merge(self, candidates: Sequence[Any]) -> list[Found]:
        """Return the ships, given the `find_bands` result of every tile."""

    def settings(self) -> dict[str, Any]:
        """Return the settings to record with the results."""


FinderFactory = Callable[[Sequence[Layer], Pair, tuple[float, float] | None], Finder]
"""Creates the finder from a scene's layers, shape and pixel size."""


@dataclass(frozen=True)
class SearchPlan:
    """The inputs of every tile's search. `overview_factor` is the quick-look's downsampling, or 0."""

    scene: Scene
    sea: SearchArea
    """The area in which ships are reported."""
    context: SearchArea
    """The area in which ships are detected and classified: `sea` itself, or more if filters restrict it."""
    limits: Criteria
    excluded_region: Region | None
    finder: Finder
    echo_collector: EchoCollector
    tile_size: Pair
    overview_factor: int
    dark_powers: tuple[float | None, ...]
    """The clutter power of each band's darker areas; empty if land is masked."""

    @property
    def step(self) -> Pair:
        rows, cols = (math.lcm(step, self.overview_factor or 1) for step in self.finder.step)
        return rows, cols

    @functools.cached_property
    def tiles(self) -> list[Tile]:
        return tiles.split_into_tiles(self.scene.shape, self.tile_size, self.finder.halo, self.step)


class PartResult(NamedTuple):
    """The result for one part of a tile. The pixel counts refer to `core`."""

    core: Window
    sea_pixels: int
    searched_pixels: int
    context_pixels: int
    samples: CoverageSamples
    candidates: list[Any]
    echoes: list[np.ndarray]
    overview: np.ndarray | None
    """The first band's downsampled power, negated where it is masked."""


def build_plan(
    source: Source | Scene, options: Options, finder_factory: FinderFactory, quicklook: bool
) -> SearchPlan:
    """Open a scene, project the regions onto it, and create the finder from samples of its sea."""
    scene = options.open(source)
    sea = _build_search_area(scene, options)
    context = _build_context_area(scene, sea, options)
    excluded_region = read_region(options.exclude, scene, options.exclude_radius) if options.exclude else None
    layers = [
        Layer.survey(
            channel.physical_dtype, channel.scale, _sample_sea_patches(channel, scene.shape, context)
        )
        for channel in scene.channels
    ]
    finder = finder_factory(layers, scene.shape, scene.pixel_size)
    limits = dataclasses.replace(
        finder.criteria if isinstance(finder, ShipFinder) else Criteria(),
        **{name: value for name in LIMIT_NAMES if (value := getattr(options, name))},
    )
    if isinstance(finder, ShipFinder):
        finder.criteria = limits  # a `max_length` over 450 m also raises the threshold of "too_long"
    overview_factor = (
        1 << max(math.ceil(math.log2(max(scene.shape) / _MAX_OVERVIEW_SIDE)), 0) if quicklook else 0
    )
    return SearchPlan(
        scene,
        sea,
        context,
        limits,
        excluded_region,
        finder,
        EchoCollector.from_scene(scene, layers),
        _choose_tile_size(scene, options.tile),
        overview_factor,
        () if sea.land else tuple(layer.estimate_dark_power() for layer in layers),
    )


def _build_search_area(scene: Scene, options: Options) -> SearchArea:
    land = None
    if options.land not in ("auto", "none"):
        land = read_region([options.land], scene, options.land_buffer)
    elif options.land == "auto" and scene.geo:
        land = build_coastline_region(scene, options.land_buffer)
    water = read_region(options.water, scene, 0.0) if land and options.water else None
    aoi = None if options.aoi is None else read_region([options.aoi], scene, 0.0)
    return SearchArea(land, water, aoi, aoi)


def _build_context_area(scene: Scene, sea: SearchArea, options: Options) -> SearchArea:
    """Return the area to search so that `aoi` and a large `land_buffer` change no result inside `sea`."""
    context = sea
    if sea.land and options.land_buffer > DEFAULT_LAND_BUFFER_METRES:
        context = context._replace(land=buffer_region(sea.land, scene, DEFAULT_LAND_BUFFER_METRES))
    if sea.aoi is None or not sea.aoi.compute_extent(scene.shape).size:
        return context
    if not scene.acquisition:  # the ghost offset is estimated from all of the scene's detections
        return context._replace(aoi=None, around_aoi=None)
    return context._replace(
        aoi=buffer_region(sea.aoi, scene, _CONTEXT_METRES),
        around_aoi=buffer_region(sea.aoi, scene, _CONTEXT_METRES + _CONTEXT_MARGIN_METRES),
    )


def search_tile(tile: Tile, plan: SearchPlan) -> list[PartResult]:
    """Read `tile` and find its candidates, unless it is far from the searched area."""
    # A wide strip is fast to read, but narrower parts fit in the cache and are usually all sea or all land.
    size = (tile.core.shape[0], -(-_PART_WIDTH // plan.step[1]) * plan.step[1])
    area = plan.context.restrict_to_rows(tile.outer.top, tile.outer.bottom)
    parts = [_Part.from_tile(part, area, plan) for part in tiles.subdivide_tile(tile, size, plan.finder.halo)]
    parts = [part for part in parts if part.is_near_sea or plan.overview_factor]
    if not parts:
        return []
    tops, bottoms, lefts, rights = zip(*(part.tile.outer for part in parts), strict=True)
    extent = Window(min(tops), max(bottoms), min(lefts), max(rights))
    patches = list(zip(plan.scene.channels, plan.scene.read(extent, reuse=True), strict=True))
    results = []
    for part in parts:
        window = part.tile.outer.add_offset(-extent.top, -extent.left)
        results.append(
            _search_part(part, [channel.to_band(patch, window) for channel, patch in patches], plan)
        )
    return results


def _search_part(part: "_Part", bands: Sequence[Band], plan: SearchPlan) -> PartResult:
    tile, search_mask = part.tile, part.context_mask
    cores = [band.crop(tile.inner) for band in bands]
    context_pixels = searched_pixels = _count_valid_pixels(cores[0], search_mask)
    if plan.context is not plan.sea and _has_true_pixel(search_mask):
        search_mask = plan.sea.restrict_to_rows(tile.core.top, tile.core.bottom).compute_readable_mask(
            tile.core
        )
        searched_pixels = _count_valid_pixels(cores[0], search_mask)
    sea_pixels = _count_true_pixels(search_mask, tile.core)
    samples = sample_tile(
        plan.scene.shape, tile.core, cores[0] if searched_pixels < sea_pixels else None, search_mask
    )
    candidates, echoes, overview = [], [], None
    if part.is_near_sea:
        echoes = [
            plan.echo_collector.collect_echoes(core, tile.core, band_index)
            for band_index, core in enumerate(cores)
        ]
    if part.has_readable_pixels:
        candidates = [
            plan.finder.find_bands(
                [band.within(_to_optional_mask(part.readable_mask)) for band in bands], tile
            )
        ]
    if factor := plan.overview_factor:
        overview = cores[0].power((factor, factor))
        overview[~np.broadcast_to(search_mask, tile.core.shape)[::factor, ::factor]] *= -1
    return PartResult(
        tile.core, sea_pixels, searched_pixels, context_pixels, samples, candidates, echoes, overview
    )


class _Part(NamedTuple):
    """A part of a tile, with masks of the usable pixels of `tile.outer` and the searched ones of its core."""

    tile: Tile
    readable_mask: np.ndarray | bool
    context_mask: np.ndarray | bool
    has_readable_pixels: bool
    is_near_sea: bool
    """Whether a bright scatterer in this part could cause a ghost in the searched area."""

    @classmethod
    def from_tile(cls, tile: Tile, area: SearchArea, plan: SearchPlan) -> "_Part":
        readable_mask = area.compute_readable_mask(tile.outer)
        core_mask = readable_mask if isinstance(readable_mask, bool) else readable_mask[tile.inner.slices]
        has_readable_pixels = _has_true_pixel(core_mask)
        neighbourhood = tile.core.add_margin(plan.echo_collector.radius, Window.from_shape(plan.scene.shape))
        is_near_sea = has_readable_pixels or plan.context.may_intersect_window(neighbourhood)
        return cls(
            tile if has_readable_pixels else tile._replace(outer=tile.core),  # only the finder needs the halo
            readable_mask,
            area.compute_searched_mask(core_mask, tile.core),
            has_readable_pixels,
            is_near_sea,
        )


def _has_true_pixel(mask: np.ndarray | bool) -> bool:
    return mask if isinstance(mask, bool) else bool(mask.any())


def _count_true_pixels(mask: np.ndarray | bool, window: Window) -> int:
    return window.size * mask if isinstance(mask, bool) else int(np.count_nonzero(mask))


def _count_valid_pixels(band: Band, mask: np.ndarray | bool) -> int:
    return band.within(_to_optional_mask(mask)).count_valid() if _has_true_pixel(mask) else 0


def _to_optional_mask(mask: np.ndarray | bool) -> np.ndarray | None:
    return None if isinstance(mask, bool) else mask


def _sample_sea_patches(channel: Channel, shape: Pair, sea: SearchArea) -> Iterator[Band]:
    """Yield patches of the whole scene's sea, so that the clutter estimate does not depend on `aoi`."""
    if sea.aoi and not sea.aoi.compute_extent(shape).size:
        return
    sea = sea._replace(aoi=None, around_aoi=None)
    windows = tiles.select_sample_windows(Window.from_shape(shape))
    # Random access to a compressed zip would decompress it twice, so sample from the top down.
    for window in sorted(windows, key=lambda window: window.top) if channel.store.is_sequential else windows:
        readable_mask = sea.compute_readable_mask(window)
        if _has_true_pixel(readable_mask):
            yield channel.to_band(channel.read_patch(window)).within(_to_optional_mask(readable_mask))


def _choose_tile_size(scene: Scene, side: int | None) -> Pair:
    if side:
        return side, side
    if any(channel.store.is_striped for channel in scene.channels):
        width = min(scene.shape[1], 1 << 17)
        bytes_per_pixel = sum(channel.physical_dtype.itemsize for channel in scene.channels)
        return min(max(_STRIP_BYTES // (bytes_per_pixel * width) // 64 * 64, 128), 1024), width
    return _DEFAULT_TILE_SIZE
