"""Decoded images: kept in memory while they fit, and read from disk again when they do not."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oeyolo._prefetch import map_prefetched
from oeyolo._preprocessing import levels
from oeyolo._spec import POLARISATIONS, Scaling
from oeyolo.data.labels import ErrorCollector, Sample
from sarcfar.scene import open_scene
from sarcfar.support import MissingExtraError, format_count
from sarcfar.support.scenes import Bands, read_bands

READ_THREAD_COUNT = min(8, os.cpu_count() or 1)
_SCALING_PIXELS = 1 << 23
_GEOREFERENCED_SAMPLE_COUNT = 16


class ImageProperties(NamedTuple):
    """What the images of a data set have in common."""

    bands: int
    band_names: tuple[str, ...]
    """The polarisations, if there are several bands and every file has the same ones."""
    scalings: tuple[Scaling, ...]
    """One for each band, if any image has over 8 bits."""


class _ImageSummary(NamedTuple):
    path: Path
    names: tuple[str, ...]
    scale: str | None
    values: list[np.ndarray]
    """A sample of each band's pixels, or nothing for an 8-bit image."""


def inspect_images(samples: Sequence[Sample], scale: str | None) -> ImageProperties:
    """Decode every image once. Raises `ValueError` naming those that are corrupt or inconsistent.

    `scale` defaults to the files' metadata, or else to dB for mostly negative pixels and amplitude otherwise.
    """
    errors, count = ErrorCollector(), max(16, _SCALING_PIXELS // len(samples))

    def summarize_image(sample: Sample) -> _ImageSummary | None:
        with errors.collect_at():
            bands = read_bands(sample.path, scale=scale)
            deep_items = [] if bands.pixels.dtype == np.uint8 else list(_to_masked_array(bands))
            return _ImageSummary(
                sample.path,
                bands.names,
                bands.scale,
                [levels.sample_pixels(band, count) for band in deep_items],
            )
        return None

    summaries = [
        summary for summary in map_prefetched(summarize_image, samples, READ_THREAD_COUNT) if summary
    ]
    errors.messages.sort()
    errors.raise_if_any()
    first = summaries[0]
    if other := next((summary for summary in summaries if len(summary.names) != len(first.names)), None):
        raise ValueError(
            f"{other.path}: has {format_count(len(other.names), 'band')} "
            f"and {first.path} has {len(first.names)}"
        )
    polarisations = POLARISATIONS.intersection(first.names)
    has_band_names = len(polarisations) == len(first.names) > 1 and all(
        set(x.names) == polarisations for x in summaries
    )
    deep_items = [summary for summary in summaries if summary.values]
    path_by_scale = {summary.scale: summary.path for summary in deep_items if summary.scale}
    if len(path_by_scale) > 1:
        descriptions = " and ".join(f"{path} seems to be {name}" for name, path in path_by_scale.items())
        raise ValueError(f"{descriptions}; convert them to one scale or, if they are all of one, set scale")
    scalings = []
    for number, name in enumerate(first.names if deep_items else ()):
        values = np.concatenate(
            [
                summary.values[summary.names.index(name) if has_band_names else number]
                for summary in deep_items
            ]
        )
        scalings.append(_fit_band_scaling(values, next(iter(path_by_scale), None)))
    return ImageProperties(len(first.names), first.names if has_band_names else (), tuple(scalings))


def estimate_pixel_size(samples: Sequence[Sample]) -> float | None:
    """Return the median pixel size in metres of a few of the images, if they are georeferenced."""
    sizes = []
    for sample in samples[:: len(samples) // _GEOREFERENCED_SAMPLE_COUNT + 1]:
        if sample.path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            # To train on an image, it need not open as a scene.
            with suppress(ValueError, MissingExtraError):
                sizes.append(open_scene(sample.path, scale="amplitude").pixel_size)
    known_sizes = [max(size) for size in sizes if size]
    return float(np.median(known_sizes)) if known_sizes else None


def _to_masked_array(bands: Bands) -> np.ndarray:
    if bands.valid is None:
        return bands.pixels
    return np.ma.masked_array(bands.pixels, np.broadcast_to(~bands.valid, bands.pixels.shape))


def _fit_band_scaling(values: np.ndarray, scale: str | None) -> Scaling:
    mostly_negative = np.isrealobj(values) and np.count_nonzero(values < 0) > np.count_nonzero(values > 0)
    return levels.fit_scaling(values, scale or ("db" if mostly_negative else "amplitude"))


class SampleStore:
    """The grey levels of `samples`, by index, as (H, W) or (bands, H, W).

    They are float32 if there are `scalings` or the image declares no data, and otherwise uint8.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        scalings: Sequence[Scaling],
        cache_bytes: float,
        band_names: Sequence[str] = (),
    ) -> None:
        self.samples, self.scalings, self._band = samples, scalings, ",".join(band_names) or None
        self._free_cache_bytes = cache_bytes
        self._cache: dict[int, np.ndarray] = {}

    @property
    def is_fully_cached(self) -> bool:
        """Whether every image is in memory."""
        return len(self._cache) == len(self.samples)

    def __getitem__(self, index: int) -> np.ndarray:
        if (image := self._cache.get(index)) is None:
            scale = self.scalings[0].scale if self.scalings else None
            pixels = _to_masked_array(read_bands(self.samples[index].path, band=self._band, scale=scale))
            image = levels.bands_to_levels(pixels[0] if len(pixels) == 1 else pixels, self.scalings)
            if self.scalings:
                image = levels.to_float_levels(image)
            if image.nbytes <= self._free_cache_bytes and self._cache.setdefault(index, image) is image:
                self._free_cache_bytes -= image.nbytes
        return image
