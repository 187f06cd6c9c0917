"""A band's properties and clutter samples, from which a finder is configured before the search."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sarcfar._base.pixels import parse_scale
from sarcfar._base.tiles import Pair
from sarcfar._core.estimation.estimator import estimate_patch_looks
from sarcfar._objects import tuning
from sarcfar._objects.background import Levels
from sarcfar._objects.band import Band
from sarcfar._objects.segmentation import SATURATED_POWER

SAMPLE_COUNT = 7


class Layer(NamedTuple):
    """A band's scale, whether it is 8-bit amplitude, and sample patches of its clutter."""

    scale: str
    is_picture: bool
    samples: Sequence[Band]

    @classmethod
    def survey(cls, dtype: np.dtype, scale: str | None, patches: Iterable[Band]) -> "Layer":
        """Keep the first 7 of `patches` that have at least 25% valid pixels, and read no further."""
        scale = parse_scale(scale or "amplitude")
        usable = (band for band in patches if 4 * band.count_valid() >= band.pixels.size)
        is_picture = dtype == np.uint8 and scale == "amplitude"
        return cls(scale, is_picture, list(itertools.islice(usable, SAMPLE_COUNT)))

    def looks(self, step: Pair) -> float | None:
        """Estimate the equivalent looks of means over `step` pixels; None if the samples are insufficient."""
        return estimate_patch_looks([band.power(step) for band in self.samples])

    def sea_power(self) -> float | None:
        """Estimate the median clutter power; None if the samples have no positive power."""
        power = np.concatenate([np.empty(0), *(band.power((4, 4)) for band in self.samples)], None)
        power = power[power > 0]
        return float(np.median(power)) if power.size else None

    def estimate_dark_power(self) -> float | None:
        """Estimate the clutter power of the darker areas, which are sea if the samples include land."""
        power = np.concatenate([np.empty(0), *(band.power((16, 16)) for band in self.samples)], None)
        power = power[power > 0]
        return float(np.quantile(power, 0.2)) if power.size else None

    @property
    def levels(self) -> Levels:
        """The quantization floor and the saturation power of 8-bit amplitude; otherwise 0 and infinity."""
        return (
            Levels(tuning.MIN_CLUTTER_AMPLITUDE**2, SATURATED_POWER)
            if self.is_picture
            else Levels(0.0, math.inf)
        )
