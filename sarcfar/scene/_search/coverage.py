"""A coarse map of a scene's searched area, assembled from its tiles."""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from sarcfar._base.extras import require_module
from sarcfar._base.tiles import Pair, Window
from sarcfar._objects import Band
from sarcfar.scene._georeferencing.geolocation import Geolocator
from sarcfar.scene._regions.spherical_geometry import explode_shapes, repair_shapes, split_at_antimeridian
from sarcfar.scene._regions.vectorization import project_pixel_shapes, vectorize_mask

_MASKED, _NO_DATA, _SEARCHED = range(3)
_MAX_SAMPLES = 1024  # per axis
# Runs of fewer than 2**4 no-data samples are dark speckle, not a gap in the image.
_GAP_DOUBLINGS = 4
_EDGE_MARGIN_PIXELS = 2
_MAX_SEGMENT_SAMPLES = 64


class CoverageSamples(NamedTuple):
    """A tile's part of the map: its window on the sample grid, and its states or one state for all."""

    window: Window
    states: np.ndarray | int


def sample_tile(
    shape: Pair, core: Window, band: Band | None, search_mask: np.ndarray | bool
) -> CoverageSamples:
    """Sample `search_mask` over `core`, in an image of `shape`. `band` is None if all pixels are valid."""
    stride = _compute_stride(shape)
    window = Window(*(-(-edge // stride) for edge in core))
    grid = np.s_[-core.top % stride :: stride, -core.left % stride :: stride]
    states: np.ndarray | int = _SEARCHED
    if band is not None and window.size:
        valid = None if band.valid is None else band.valid[grid].copy()
        power = band._replace(pixels=band.pixels[grid].copy(), valid=valid).power((1, 1))
        states = np.where(np.isnan(power), _NO_DATA, _SEARCHED).astype(np.uint8)
    if isinstance(search_mask, np.ndarray):
        return CoverageSamples(window, np.where(search_mask[grid], states, _MASKED).astype(np.uint8))
    return CoverageSamples(window, states if search_mask else _MASKED)


class CoverageMap:
    """The state of the pixels on a regular sample grid: masked, no data, or searched."""

    def __init__(self, shape: Pair, parts: Iterable[CoverageSamples]) -> None:
        self._shape, self._stride = shape, _compute_stride(shape)
        self._states = np.full([-(-side // self._stride) for side in shape], _MASKED, np.uint8)
        for window, states in parts:
            self._states[window.slices] = states
        self._gaps = self._states == _NO_DATA
        if self._gaps.any():
            self._gaps = _remove_short_gaps(self._gaps)

    def is_at_edge(self, boxes: np.ndarray) -> np.ndarray:
        """Return whether each (x0, y0, x1, y1) touches the image edge or is within a sample of a data gap."""
        starts, stops = boxes[:, 1::-1] - _EDGE_MARGIN_PIXELS, boxes[:, :1:-1] + _EDGE_MARGIN_PIXELS
        at_edge = (starts <= 0).any(axis=1) | (stops >= self._shape).any(axis=1)
        if not self._gaps.any():
            return at_edge
        first_samples = np.floor(starts / self._stride).clip(0).astype(int).tolist()
        last_samples = np.ceil(stops / self._stride).astype(int).tolist()
        is_near_gap = [
            self._gaps[top : bottom + 1, left : right + 1].any()
            for (top, left), (bottom, right) in zip(first_samples, last_samples, strict=True)
        ]
        return at_edge | np.array(is_near_gap, bool)

    def compute_searched_area(self, geo: Geolocator) -> dict[str, Any] | None:
        """Return the searched area as a GeoJSON geometry, split at the antimeridian."""
        shapely, (height, width) = require_module("shapely", "geo"), self._shape
        outlines = vectorize_mask((self._states != _MASKED) & ~self._gaps)
        if not outlines.size:
            return None

        def to_pixels(corners: np.ndarray) -> np.ndarray:
            """A sample is the centre of its cell, but the outermost cells end at the image edge."""
            pixels = np.where(corners < self._states.shape[::-1], (corners - 0.5) * self._stride, math.inf)
            return pixels.clip(-0.5, (width - 0.5, height - 0.5))

        area = shapely.simplify(shapely.transform(shapely.multipolygons(outlines), to_pixels), self._stride)
        parts = repair_shapes(
            project_pixel_shapes(np.array([area]), geo, _MAX_SEGMENT_SAMPLES * self._stride)
        )
        area = shapely.union_all([split_at_antimeridian(part) for part in parts], grid_size=1e-5)
        polygons = explode_shapes(np.array([area]))
        polygons = shapely.orient_polygons(polygons[shapely.get_dimensions(polygons) == 2])
        if not polygons.size:
            return None
        return json.loads(
            shapely.to_geojson(shapely.multipolygons(polygons) if polygons.size > 1 else polygons[0])
        )


def _compute_stride(shape: Pair) -> int:
    return math.ceil(max(shape) / _MAX_SAMPLES)


def _remove_short_gaps(gaps: np.ndarray) -> np.ndarray:
    """Return the samples of `gaps` that belong to a long vertical or horizontal run."""
    return _open_vertically(gaps) | _open_vertically(gaps.T).T


def _open_vertically(gaps: np.ndarray) -> np.ndarray:
    """Apply a vertical opening by doubling, which avoids loading the kernels of `sarcfar.opening`."""
    runs, steps = gaps.copy(order="K"), [1 << power for power in range(_GAP_DOUBLINGS)]
    for step in steps:
        runs[:-step] &= runs[step:]
        runs[-step:] = False
    for step in steps:
        runs[step:] |= runs[:-step]
    return runs
