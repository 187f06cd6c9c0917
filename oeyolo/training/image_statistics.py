"""What the sampler needs to know about the pixels, measured in one pass over the images at start-up."""

import os
from typing import NamedTuple

import numpy as np

from oeyolo._prefetch import map_prefetched
from oeyolo.data.store import SampleStore
from oeyolo.training.augmentation import copy_paste
from oeyolo.training.indexing import compute_starts
from oeyolo.training.settings import Settings
from oeyolo.training.targets import ObjectTable

DECODE_THREADS = min(16, os.cpu_count() or 1)

_BLOCK_SIDE = 16
_MIN_BACKGROUND_POINTS = 32
_PIXELS_PER_BACKGROUND_POINT = 128 * 128
_PROBES_PER_BACKGROUND_POINT = 4


class ImageStatistics(NamedTuple):
    roughness: np.ndarray
    """(images,): the standard deviation of block means, which is high for coasts and low for open sea."""
    background_points: np.ndarray
    """(points, 2): x, y of crop centres. Each is the brightest of a few random pixels, which favours land."""
    background_starts: np.ndarray
    """(images,): each image's first row in `background_points`."""
    background_counts: np.ndarray
    paste_offsets: np.ndarray
    """The result of `copy_paste.tabulate_offsets`, or an empty array without the setting `moor`."""


def measure_images(store: SampleStore, table: ObjectTable, settings: Settings) -> ImageStatistics:
    """Read every image once, which also fills the store's cache."""
    rng = np.random.default_rng([settings.seed, 3])
    sizes = np.array([sample.shape[::-1] for sample in store.samples])
    counts = np.maximum(sizes.prod(1) // _PIXELS_PER_BACKGROUND_POINT, _MIN_BACKGROUND_POINTS)
    limits = np.repeat(sizes, counts, 0)[:, None]
    probes = (rng.random((len(limits), _PROBES_PER_BACKGROUND_POINT, 2)) * limits).astype(np.int32)
    probe_sets = [(probes, counts)]
    if settings.moor:
        candidates = copy_paste.propose_offsets(table, sizes, rng)
        candidate_counts = np.bincount(table.image_indices[candidates.rows], minlength=len(sizes))
        probe_sets.append((candidates.probes, candidate_counts))
    brightness = [np.empty(points.shape[:-1], np.float32) for points, _ in probe_sets]
    boundaries = [[0, *row_counts.cumsum().tolist()] for _, row_counts in probe_sets]

    def measure_image(index: int) -> float:
        image = store[index]
        band = image[0] if image.ndim == 3 else image
        for (points, _), values, ends in zip(probe_sets, brightness, boundaries, strict=True):
            rows = slice(ends[index], ends[index + 1])
            values[rows] = band[points[rows, ..., 1], points[rows, ..., 0]]
        return _measure_roughness(band)

    roughness = np.array(list(map_prefetched(measure_image, range(len(sizes)), DECODE_THREADS)))
    paste_offsets = np.empty(0)
    if settings.moor:
        paste_offsets = copy_paste.tabulate_offsets(candidates, brightness[1], len(table.image_indices))
    points = probes[np.arange(len(probes)), brightness[0].argmax(1)]
    return ImageStatistics(roughness, points, compute_starts(counts), counts, paste_offsets)


def _measure_roughness(band: np.ndarray) -> float:
    row_count, column_count = (length // _BLOCK_SIDE for length in band.shape)
    if not row_count or not column_count:
        return 0.0
    subsampled = band[: row_count * _BLOCK_SIDE : 2, : column_count * _BLOCK_SIDE]
    # Rows first: NumPy reduces a leading axis several times faster than a short trailing one.
    row_sums = subsampled.reshape(row_count, _BLOCK_SIDE // 2, -1).sum(1, dtype=np.float32)
    return float(row_sums[:, ::2].reshape(row_count, column_count, -1).sum(2).std()) / (_BLOCK_SIDE // 2) ** 2
