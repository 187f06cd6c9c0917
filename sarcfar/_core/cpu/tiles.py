"""Splits a stack of images into overlapping tiles that fit the caches and balance the threads."""

import functools
import itertools
from typing import NamedTuple

Index = tuple[slice, slice, slice]


class TileSlices(NamedTuple):
    """The slices of the stack that a tile reads and writes, and the offset of `target` in `source`."""

    source: Index
    target: Index
    top: int
    left: int


class TileSize(NamedTuple):
    """A kernel's preferred tile size, in pixels."""

    max_width: int
    area: int
    pixels_per_wakeup: int
    """The pixels that the kernel processes during a thread's wake-up latency, about 35 µs."""


def _split_range(size: int, part_count: int, multiple: int = 1) -> list[tuple[int, int]]:
    edges = {
        min(-(-size * index // (part_count * multiple)) * multiple, size) for index in range(part_count + 1)
    }
    return list(itertools.pairwise(sorted(edges)))


def _divide_up(size: int, divisor: int) -> int:
    return -(-size // divisor)


@functools.lru_cache(maxsize=32)
def split_into_tiles(
    shape: tuple[int, int, int], halo: tuple[int, int], thread_count: int, size: TileSize
) -> list[TileSlices]:
    """Return tiles of about `size`, or larger ones where the halo would dominate.

    `left` is a multiple of 8, so that packed masks are split at byte boundaries.
    """
    (count, height, width), (halo_rows, halo_cols) = shape, halo
    thread_count = max(min(thread_count, 2 * count * height * width // (5 * size.pixels_per_wakeup)), 1)
    group_count, grid_rows, grid_cols = _choose_grid(shape, halo, thread_count, size)

    # With one strip per thread, the caller's strip is longer by the workers' wake-up latency.
    caller_extra_rows = 0
    if thread_count > 1 and (group_count, grid_rows, grid_cols) == (1, thread_count, 1):
        caller_extra_rows = min(size.pixels_per_wakeup // width, height // (2 * grid_rows))
    edges = [
        0,
        *(stop + caller_extra_rows for _, stop in _split_range(height - caller_extra_rows, grid_rows)),
    ]

    tiles = []
    for (first, last), (y0, y1), (x0, x1) in itertools.product(
        _split_range(count, group_count), itertools.pairwise(edges), _split_range(width, grid_cols, 64)
    ):
        images, top, left = slice(first, last), min(halo_rows, y0), min(_divide_up(halo_cols, 8) * 8, x0)
        source = images, slice(y0 - top, y1 + halo_rows), slice(x0 - left, x1 + halo_cols)
        tiles.append(TileSlices(source, (images, slice(y0, y1), slice(x0, x1)), top, left))
    return tiles


def _choose_grid(
    shape: tuple[int, int, int], halo: tuple[int, int], thread_count: int, size: TileSize
) -> tuple[int, int, int]:
    """Return the number of partitions along the image, row and column axes."""
    (count, height, width), (halo_rows, halo_cols) = shape, halo
    grid_cols = _divide_up(width, max(size.max_width, min(10 * halo_cols, 2048), 2 * halo_cols))
    tile_width = _divide_up(width, grid_cols)
    grid_rows = _divide_up(
        height, max(size.area // (tile_width + 64), min(10 * halo_rows, 2048), 2 * halo_rows, 1)
    )
    padded_area = (height + halo_rows + 1) * (tile_width + halo_cols + 64)
    group_count = _divide_up(count, max(size.area // padded_area, 1)) if grid_rows == 1 else count

    # Round the task count up to a multiple of `thread_count`: first by smaller image groups, then by more
    # strips.
    task_count = _divide_up(group_count * grid_rows * grid_cols, thread_count) * thread_count
    if group_count < count:
        group_count = min(_divide_up(task_count, grid_cols), count)
    if group_count * grid_rows * grid_cols < 4 * thread_count:
        grid_rows = max(
            grid_rows, min(_divide_up(task_count, group_count * grid_cols), height // (halo_rows + 8))
        )
    return group_count, grid_rows, grid_cols
