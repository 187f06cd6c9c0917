"""The random geometry of a training batch. It is a few parameters per sample, drawn on the host.

A sample is a grid of 3 x 3 cells, split by two cuts per axis, and each cell shows part of one image of the
batch. A mosaic of nine uses every cell, a mosaic of four has a middle row and column of no width, and a plain
sample has its cuts outside the frame. Pairs are in the order x, y.
"""

from typing import NamedTuple

import numpy as np

from oeyolo.training.indexing import compute_starts, expand_ranges
from oeyolo.training.settings import Settings
from oeyolo.training.targets import IGNORE_LABEL, Objects

_UNZOOMED_FRACTION = 0.3
"""The fraction of native cells that are not resampled, so that the network also sees unfiltered speckle."""
_WHOLE_SHIP_FRACTION = 0.85
"""The fraction of native cells that show all of their ship of interest, if it can fit."""
_LARGE_SHIP_FRACTION = 0.4
"""A ship that is longer than this fraction of a sample's side disables the sample's mosaic."""
_MIN_ORIENTED_VISIBLE = 0.85
"""A box that is cut to less of its area than this loses its rotated label."""


class Layout(NamedTuple):
    cuts: np.ndarray
    """(N, 2 axes, 2): where the middle row or column starts and ends."""
    sources: np.ndarray
    """(N, 3, 3): the image that each cell shows."""
    zooms: np.ndarray
    """(N, 3, 3, 2): an image's point p maps to zoom * p + shift; a negative zoom flips."""
    shifts: np.ndarray
    turned: np.ndarray
    """(N,): x and y are swapped afterwards, which with the flips gives every quarter turn."""
    blend: np.ndarray
    """(N,): the weight of the sample before this one, for mixup."""
    gain: np.ndarray
    gamma: np.ndarray


def draw_layout(sizes: np.ndarray, focus: np.ndarray, settings: Settings, rng: np.random.Generator) -> Layout:
    """Draw one sample per image, given the images' (N, 2) `sizes` and a box of interest in each.

    `focus` is (N, 2, 2): that box's centre and its sides, which are 0 for a point.
    """
    count = len(sizes)
    mosaic = rng.random(count) < settings.mosaic
    sources = rng.integers(count, size=(count, 3, 3))
    sources[:, 0, 0] = sources[:, 1, 1] = np.arange(count)
    flipped = rng.random((count, 3, 3, 2)) < [0.5 * settings.flips, 0.5 * settings.turns]
    sizes = sizes.take(sources, 0)
    if settings.native:
        centres, extents = focus[:, 0].take(sources, 0), focus[:, 1].take(sources, 0)
        focus_points = np.where(flipped, sizes - centres, centres)
        cuts, zooms, corners = _draw_cropped_mosaic(sizes, focus_points, extents, mosaic, settings, rng)
    else:
        cuts, zooms, corners = _draw_tiled_mosaic(sizes, mosaic, settings, rng)
    return Layout(
        cuts,
        sources,
        np.where(flipped, -zooms, zooms),
        corners + flipped * zooms * sizes,
        turned=rng.random(count) < 0.5 * settings.turns,
        blend=(rng.random(count) < settings.mixup) * rng.beta(8, 8, count),
        gain=1 + settings.gain * rng.uniform(-1, 1, count),
        gamma=np.exp(settings.gamma * rng.uniform(-1, 1, count)),
    )


def transform_objects(
    layout: Layout, objects: Objects, counts: np.ndarray, sizes: np.ndarray, settings: Settings
) -> tuple[Objects, np.ndarray]:
    """Return the objects that are visible in the samples, and the ascending index of each one's sample.

    `objects` is ordered by source image, with `counts` rows for each. Boxes may extend outside their image.
    """
    # Coordinates are transposed to (2, rows), because NumPy is slow along a short trailing axis.
    cell_low, cell_high = (x.reshape(-1, 2).T for x in _compute_cell_bounds(layout.cuts, settings.imgsz))
    sources = layout.sources.ravel()
    has_area = (cell_high[0] > cell_low[0]) & (cell_high[1] > cell_low[1])
    cells, rows = expand_ranges(compute_starts(counts)[sources], counts[sources] * has_area)
    zooms, shifts = layout.zooms.reshape(-1, 2).T, layout.shifts.reshape(-1, 2).T
    per_cell = np.array([zooms, shifts, cell_low, cell_high, sizes[sources].T])
    zoom, shift, cell_low, cell_high, limit = per_cell.take(cells, 2)

    corners = objects.boxes.T.take(rows, 1).reshape(2, 2, -1)
    first, second = np.minimum(np.maximum(corners, 0), limit) * zoom + shift
    ends = np.array([np.minimum(first, second), np.maximum(first, second)])
    ends = np.minimum(np.maximum(ends, cell_low), cell_high)
    (width, height), (full_width, full_height) = ends[1] - ends[0], abs(corners[1] * zoom - corners[0] * zoom)
    area, full_area = width * height, full_width * full_height
    short, long = np.minimum(width, height), np.maximum(width, height)
    min_side = 1 if settings.native else 2
    is_trainable = (short > min_side) & (long < 20 * short) & (area > settings.min_visible * full_area)
    kept = np.flatnonzero(np.where(objects.labels[rows] == IGNORE_LABEL, area > 0, is_trainable))

    objects, sample_indices = objects.take(rows[kept]), cells[kept] // 9
    is_oriented = area[kept] > _MIN_ORIENTED_VISIBLE * full_area[kept]
    sides = objects.sides * (zoom.take(kept, 1) * is_oriented).T[:, None]
    boxes, turned = ends.take(kept, 2).transpose(2, 0, 1), layout.turned[sample_indices, None, None]
    boxes, sides = (np.where(turned, x[..., ::-1], x) for x in (boxes, sides))
    objects = objects._replace(boxes=boxes.reshape(-1, 4), sides=sides)
    if not settings.mixup or len(counts) == 1:
        return objects, sample_indices
    following = (sample_indices + 1) % len(counts)
    mixed = layout.blend[following] > 0
    sample_indices = np.concatenate([sample_indices, following[mixed]])
    order = np.argsort(sample_indices, kind="stable")
    return Objects.concatenate([objects, objects.take(mixed)]).take(order), sample_indices[order]


def _draw_tiled_mosaic(
    sizes: np.ndarray, mosaic: np.ndarray, settings: Settings, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The paper's mosaic: whole images side by side, zoomed together. Returns cuts, zooms and corners."""
    count, side = len(sizes), settings.imgsz
    zoom = rng.uniform(settings.min_zoom, settings.max_zoom, (count, 1))
    centre = side * (0.5 + settings.translate * rng.uniform(-1, 1, (count, 2)))
    centre += mosaic[:, None] * zoom * side * rng.uniform(-0.5, 0.5, (count, 2))
    has_middle = ~mosaic | (rng.random(count) < settings.nine)
    extents = sizes * zoom[:, None, None]
    half = has_middle[:, None] * extents[:, 1, 1] / 2
    cuts = np.stack([centre - half, centre + half], 2)
    corners = _broadcast_to_cells(cuts[..., [0, 0, 1]]) - extents * _broadcast_to_cells(
        np.array([[[1, 0, 0]] * 2])
    )
    cuts[~mosaic] = 0, side
    return cuts, np.broadcast_to(zoom[:, None, None], sizes.shape), corners


def _draw_cropped_mosaic(
    sizes: np.ndarray,
    focus_points: np.ndarray,
    extents: np.ndarray,
    mosaic: np.ndarray,
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Crops that each contain their image's box of interest, with independent zooms.

    Most ships are kept whole: a network trained on large ships cut by seams detects them in parts.
    """
    count, side = len(sizes), settings.imgsz
    zooms = np.exp(rng.uniform(np.log(settings.min_zoom), np.log(settings.max_zoom), (count, 3, 3, 1)))
    zooms[rng.random(zooms.shape) < _UNZOOMED_FRACTION] = np.clip(1, settings.min_zoom, settings.max_zoom)
    large = (extents * zooms)[:, 1, 1].max(1) > _LARGE_SHIP_FRACTION * side
    cuts = np.repeat(rng.integers(side // 4, 3 * side // 4, (count, 2, 1)), 2, axis=2).astype(float)
    cuts[~mosaic | large] = 0, side
    low, high = _compute_cell_bounds(cuts, side)

    extents = extents * (rng.random(zooms.shape) < _WHOLE_SHIP_FRACTION)
    fitting = 0.95 * (high - low) / np.maximum(extents, 1e-6)
    zooms = np.minimum(zooms, np.maximum(np.minimum(fitting[..., :1], fitting[..., 1:]), settings.min_zoom))
    slack = high - low - extents * zooms
    corners = low + extents * zooms / 2 + slack * rng.uniform(0.05, 0.95, low.shape) - focus_points * zooms
    # Slide each image until it fills its cell or, if it is the smaller, lies inside it.
    last = high - sizes * zooms
    corners = corners.clip(np.minimum(low, last), np.maximum(low, last)).round()
    return cuts, np.broadcast_to(zooms, sizes.shape), corners


def _compute_cell_bounds(cuts: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    edges = np.zeros((len(cuts), 2, 4))
    edges[..., 1:3], edges[..., 3] = cuts.clip(0, side), side
    return _broadcast_to_cells(edges[..., :3]), _broadcast_to_cells(edges[..., 1:])


def _broadcast_to_cells(values: np.ndarray) -> np.ndarray:
    """Broadcast (N, 2 axes, 3) values of the columns and the rows over the cells, as (N, 3, 3, 2)."""
    return np.stack(np.broadcast_arrays(values[:, 0, None, :], values[:, 1, :, None]), 3)
