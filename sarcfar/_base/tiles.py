"""The geometry of splitting an image into overlapping tiles."""

import functools
import itertools
from typing import NamedTuple

Pair = tuple[int, int]
"""A size or a step: (rows, cols)."""

_SAMPLE_SIDE = 256
_SAMPLES_PER_SIDE = 16


class Window(NamedTuple):
    """A rectangle of pixels; `bottom` and `right` are one past its end."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "Window":
        return cls(0, shape[0], 0, shape[1])

    @property
    def shape(self) -> Pair:
        return self.bottom - self.top, self.right - self.left

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def add_margin(self, margin: Pair, limit: "Window") -> "Window":
        """Return this window extended by `margin` on every side and clipped to `limit`."""
        return Window(
            max(self.top - margin[0], limit.top),
            min(self.bottom + margin[0], limit.bottom),
            max(self.left - margin[1], limit.left),
            min(self.right + margin[1], limit.right),
        )

    def add_offset(self, row_offset: int, col_offset: int) -> "Window":
        return Window(
            self.top + row_offset, self.bottom + row_offset, self.left + col_offset, self.right + col_offset
        )


class Tile(NamedTuple):
    """The `core` window for which a tile produces output, and the `outer` window that it reads."""

    core: Window
    outer: Window

    @property
    def inner(self) -> Window:
        """`core` in coordinates relative to the top-left corner of `outer`."""
        return self.core.add_offset(-self.outer.top, -self.outer.left)


def split_into_tiles(shape: Pair, size: Pair, halo: Pair = (0, 0), step: Pair = (1, 1)) -> list[Tile]:
    """Return tiles of about `size`, row by row, whose cores cover the image once.

    Cores start on multiples of `step`, and `outer` adds `halo` on each side that has a neighbour.
    """
    rows, cols = (_split_axis(*axis) for axis in zip(shape, size, halo, step, strict=True))
    return [
        Tile(Window(*row_core, *col_core), Window(*row_outer, *col_outer))
        for row_core, row_outer in rows
        for col_core, col_outer in cols
    ]


def subdivide_tile(tile: Tile, size: Pair, halo: Pair) -> list[Tile]:
    """Return smaller tiles that cover the core of `tile`, and whose halos stay within its outer window."""
    cores = [
        core.add_offset(tile.core.top, tile.core.left) for core, _ in split_into_tiles(tile.core.shape, size)
    ]
    return [Tile(core, core.add_margin(halo, tile.outer)) for core in cores]


@functools.lru_cache(maxsize=64)  # the images of a directory usually have the same shape
def select_sample_windows(area: Window) -> tuple[Window, ...]:
    """Return small disjoint windows across `area`, ordered so that every prefix is evenly distributed."""
    rows, cols = (_select_sample_spans(*ends) for ends in (area[:2], area[2:]))
    windows = [Window(*row, *col) for row in rows for col in cols]
    golden_ratio = 0.6180339887
    return tuple(windows[k] for k in sorted(range(len(windows)), key=lambda k: (k * golden_ratio + 0.5) % 1))


def _split_axis(length: int, size: int, halo: int, step: int) -> list[tuple[Pair, Pair]]:
    size = -(-size // step) * step
    return [
        ((start, min(start + size, length)), (max(start - halo, 0), min(start + size + halo, length)))
        for start in range(0, length, size)
    ]


def _select_sample_spans(start: int, stop: int) -> list[Pair]:
    count = min(-((start - stop) // _SAMPLE_SIDE), _SAMPLES_PER_SIDE)
    edges = [start + (stop - start) * k // count for k in range(count + 1)] if count > 0 else []
    gaps = [max(high - low - _SAMPLE_SIDE, 0) for low, high in itertools.pairwise(edges)]
    return [(edges[k] + gap // 2, edges[k + 1] - (gap + 1) // 2) for k, gap in enumerate(gaps)]
