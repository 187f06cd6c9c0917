"""The `moor` augmentation: pasting a copy of a ship alongside it.

Data sets have few such pairs, and a network merges them. Candidate offsets are validated against the pixels
once, at start-up, so that drawing a batch needs no pixels on the host.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oeyolo.training.indexing import expand_ranges
from oeyolo.training.targets import Objects, ObjectTable

_MIN_WIDTH = 5
"""The width in pixels below which two adjacent ships cannot be distinguished from one."""
_SPACING_RANGE = (1.0, 1.5)
"""The distance between the two long axes, in ship widths."""
_OFFSET_COUNT = 4
"""Candidate offsets per ship."""
_PROBE_GRID = np.stack(np.meshgrid([-1 / 3, 0, 1 / 3], np.linspace(-0.44, 0.44, 9)), -1).reshape(-1, 2)
"""The points at which brightness is sampled, in widths and lengths from an oriented box's centre."""


class PasteCandidates(NamedTuple):
    """The offsets at which a copy lies inside its image and overlaps no other object."""

    rows: np.ndarray
    """(K,) ascending: the ship's row in the `ObjectTable`."""
    columns: np.ndarray
    """(K,): which of the ship's candidate offsets this is."""
    offsets: np.ndarray
    """(K, 2): x, y in whole pixels."""
    probes: np.ndarray
    """(K, 2, points, 2): x, y of pixels on the ship, and of those that its copy would cover."""


class Pastes(NamedTuple):
    """The pastes of a batch. Their number is fixed, and unused ones have an empty box."""

    samples: Tensor
    """(M,) int64, all different."""
    parameters: Tensor
    """(M, 11): the copy's box, its width and length vectors, its offset from the original, and its gain."""


def propose_offsets(table: ObjectTable, image_sizes: np.ndarray, rng: np.random.Generator) -> PasteCandidates:
    """Draw offsets for every elongated ship with a rotated label, given the images' widths and heights."""
    sides = _sort_sides(table.objects.sides)
    widths, lengths = np.linalg.norm(sides, axis=2).T
    ships = np.flatnonzero((widths >= _MIN_WIDTH) & (lengths >= 2 * widths) & (table.objects.labels >= 0))
    rows, columns = np.repeat(ships, _OFFSET_COUNT), np.tile(np.arange(_OFFSET_COUNT), len(ships))
    count, sides, images = len(rows), sides[rows], table.image_indices[rows]
    lateral = (2 * (columns % 2) - 1) * rng.uniform(*_SPACING_RANGE, count)
    offsets = np.rint(sides[:, 0] * lateral[:, None] + sides[:, 1] * rng.uniform(-0.2, 0.2, (count, 1)))
    boxes = table.objects.boxes[rows]
    copies = boxes + np.tile(offsets, 2)

    valid = _are_inside(boxes, copies, image_sizes[images])
    candidates, others = expand_ranges(table.starts[images], table.counts[images])
    paired, other_boxes = copies[candidates], table.objects.boxes[others]
    overlaps = ((other_boxes[:, :2] < paired[:, 2:]) & (other_boxes[:, 2:] > paired[:, :2])).all(1)
    valid[candidates[overlaps & (others != rows[candidates])]] = False

    boxes, offsets, limits = boxes[valid], offsets[valid], image_sizes[images[valid], None, None] - 1
    points = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2 + _PROBE_GRID @ sides[valid]
    probes = np.stack([points, points + offsets[:, None]], 1).clip(0, limits).astype(np.int32)
    return PasteCandidates(rows[valid], columns[valid], offsets, probes)


def tabulate_offsets(candidates: PasteCandidates, brightness: np.ndarray, object_count: int) -> np.ndarray:
    """Return (objects, candidates, 2) offsets, given the `brightness` at the probes; NaN where there is none.

    A copy may only cover pixels that are at most half as bright as the ship, on average.
    """
    ship, covered = brightness.mean(2).T
    is_dark = covered <= ship / 2
    offsets = np.full((object_count, _OFFSET_COUNT, 2), np.nan)
    offsets[candidates.rows[is_dark], candidates.columns[is_dark]] = candidates.offsets[is_dark]
    return offsets


def draw_pastes(
    ships: Objects,
    offsets: np.ndarray,
    samples: np.ndarray,
    window_sizes: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Pastes, Objects, np.ndarray]:
    """Return the pastes into `samples`, the objects that they add, and the sample index of each object.

    Every argument has a row per entry of `samples`: a ship in window coordinates, its tabulated offsets, and
    the window's width and height.
    """
    count = len(samples)
    offsets = offsets[np.arange(count), rng.integers(_OFFSET_COUNT, size=count)]
    copies = ships.translate(offsets)
    valid = _are_inside(ships.boxes, copies.boxes, window_sizes)  # false for NaN
    gains = rng.uniform(0.7, 1, count)
    parameters = np.column_stack([copies.boxes, _sort_sides(ships.sides).reshape(-1, 4), offsets, gains])
    parameters[~valid] = 0
    pastes = Pastes(torch.from_numpy(samples), torch.from_numpy(parameters.astype(np.float32)))
    return pastes, copies.take(valid), samples[valid]


def apply_pastes(pixels: Tensor, pastes: Pastes) -> Tensor:
    """Return the (N, bands, H, W) windows `pixels` with the copies pasted in."""
    if not len(pastes.samples):
        return pixels
    windows = pixels[pastes.samples]
    height, width = windows.shape[2:]
    values = pastes.parameters[:, :, None, None, None].unbind(1)
    x0, y0, x1, y1, width_x, width_y, length_x, length_y, offset_x, offset_y, gain = values
    columns = torch.arange(width, device=pixels.device)
    rows = torch.arange(height, device=pixels.device)[:, None]
    x, y = columns + 0.5 - (x0 + x1) / 2, rows + 0.5 - (y0 + y1) / 2
    inside = (x.abs() < (x1 - x0) / 2) & (y.abs() < (y1 - y0) / 2)
    for side_x, side_y in ((width_x, width_y), (length_x, length_y)):
        inside &= (x * side_x + y * side_y).abs_() <= (side_x * side_x + side_y * side_y) / 2
    shifted = windows.gather(2, (rows - offset_y.long()).clamp_(0, height - 1).expand_as(windows))
    shifted = shifted.gather(3, (columns - offset_x.long()).clamp_(0, width - 1).expand_as(windows))
    copies = (shifted * gain).mul_(inside).to(pixels.dtype)
    return pixels.index_put((pastes.samples,), torch.maximum(windows, copies))


def _sort_sides(sides: np.ndarray) -> np.ndarray:
    """Return (K, 2, 2) side vectors with the shorter one first."""
    lengths = np.hypot(sides[..., 0], sides[..., 1])
    return np.where((lengths[:, 0] > lengths[:, 1])[:, None, None], sides[:, ::-1], sides)


def _are_inside(boxes: np.ndarray, copies: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return ((np.minimum(boxes, copies)[:, :2] >= 0) & (np.maximum(boxes, copies)[:, 2:] <= sizes)).all(1)
