"""The CFAR ship finder: its settings, and the conversion of tiles or chips to classified detections."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sarcfar._base import devices
from sarcfar._base.tiles import Pair, Tile
from sarcfar._core.clutter import MAX_LOOKS, MIN_LOOKS
from sarcfar._core.clutter.averaging import compute_multiplier
from sarcfar._core.estimation.estimator import estimate_looks_per_image
from sarcfar._objects import tuning
from sarcfar._objects.background import Levels
from sarcfar._objects.band import Band
from sarcfar._objects.classification import (
    LOW_CONFIDENCE,
    SHIP,
    classify_candidates,
    reject_clutter,
    select_significant,
)
from sarcfar._objects.detection import Detection
from sarcfar._objects.device import Seeds
from sarcfar._objects.grid import PixelSize
from sarcfar._objects.layer import Layer
from sarcfar._objects.oriented_box import concatenate_records
from sarcfar._objects.polarisations import retest_across_bands
from sarcfar._objects.search import ShipSearch

_MAX_BAND_COUNT = 52  # the band mask is stored in a float64
_MIN_SAMPLE_CELLS = 512  # per chip, for the looks estimate


@dataclass(frozen=True)
class Criteria:
    """The detection criteria: the arguments of `sarcfar.detect` with the same names."""

    pfa: float = 1e-6
    guard: float | None = None
    train: float | None = None
    looks: float | None = None
    min_length: float = 0.0
    max_length: float | None = None
    min_contrast_db: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and name in ("guard", "train", "looks", "max_length"):
                continue
            allows_zero = name.startswith("min_")
            if not (
                isinstance(value, numbers.Real)
                and (0 < float(value) < math.inf or (allows_zero and value == 0))
            ):
                raise ValueError(
                    f"{name} must be a finite number {'>=' if allows_zero else '>'} 0, got {value!r}"
                )
        if self.pfa >= 1:
            raise ValueError(f"pfa must be strictly between 0 and 1, got {self.pfa!r}")
        if self.max_length is not None and self.max_length < self.min_length:
            raise ValueError(
                f"max_length must be >= min_length ({self.min_length!r}), got {self.max_length!r}"
            )

    def admit(self, ship: Detection) -> bool:
        """Whether `ship` is within the limits of length and contrast."""
        in_range = self.min_length <= (ship.length_m or ship.length_px) <= (self.max_length or math.inf)
        return in_range and (not self.min_contrast_db or ship.contrast_db >= self.min_contrast_db)


class Found(NamedTuple):
    """A detection, the bands in which it is detected, and a learned detector's additional outputs."""

    detection: Detection
    bands: Sequence[int]
    score: float | None = None
    label: str | None = None
    corners: tuple[tuple[float, float], ...] | None = None


class ShipFinder:
    """Finds ships tile by tile. The result is the same for any tiling that respects `step` and `halo`."""

    def __init__(
        self,
        layers: Sequence[Layer],
        shape: Pair,
        pixel_size: PixelSize | None,
        criteria: Criteria = Criteria(),
        device: str = "cpu",
    ) -> None:
        if len(layers) > _MAX_BAND_COUNT:
            raise ValueError(f"at most {_MAX_BAND_COUNT} bands can be searched together, got {len(layers)}")
        self.criteria, self.device, self.pixel_size = criteria, devices.choose_device(device), pixel_size
        self.search = search = ShipSearch(shape, pixel_size, criteria.guard, criteria.train, self.device)
        self.step, self.halo, self._layers = search.step, search.halo, layers
        self.factors = self._compute_factors(
            lambda step: np.array([layer.looks(step) for layer in layers], float)
        )

    def settings(self) -> dict[str, object]:
        """The settings in use, with the defaults and estimates filled in."""
        pixel_looks = [self.criteria.looks or layer.looks((1, 1)) for layer in self._layers]
        return vars(self.criteria) | {
            "detector": "cfar",
            "guard": self.search.window[0],
            "train": self.search.window[1],
            "unit": "m" if self.pixel_size else "px",
            "looks": [looks and round(looks, 2) for looks in pixel_looks],
            "device": self.device,
        }

    def find(self, band: Band, tile: Tile, layer: int) -> np.ndarray:
        """The candidates whose brightest cell is in the core of `tile`, whose outer pixels are `band`."""
        min_evidence = tuning.MIN_EVIDENCE * (tuning.JOINT_TEST_FRACTION if len(self._layers) > 1 else 1)
        records = self.search.search_tile(
            band, tile, self.factors[layer], self._layers[layer].levels, min_evidence
        )
        if layer:
            records["band"], records["bands"] = layer, 1 << layer
        return records

    def find_bands(self, bands: Sequence[Band], tile: Tile) -> np.ndarray:
        """Like `find` for each band, plus the candidates that are significant only in the bands' mean."""
        records = concatenate_records([self.find(band, tile, layer) for layer, band in enumerate(bands)])
        if len(bands) == 1:
            return records
        return concatenate_records([records, *retest_across_bands(records, bands, tile, self.search)])

    def merge(self, candidates: Sequence[np.ndarray]) -> list[Found]:
        """Return the ships among the candidates of all tiles and layers, and rejected objects with flags.

        The limits of `criteria` are output filters, which the caller applies after all classification.
        """
        records = self.judged(concatenate_records(candidates))
        records = records.compress(records["decision"] < LOW_CONFIDENCE)
        bands = map(_list_set_bits, records["bands"].astype(np.int64).tolist())
        return list(map(Found, self.search.grid.to_detections(records), bands))

    def find_in_chips(self, chips: Band, levels: Levels, prescreened: Seeds | None = None) -> np.ndarray:
        """The candidates in a stack of chips, with the looks estimated for each chip separately."""
        cells = chips.power(self.search.cell, "cells")
        sample_cells = max(cells[0].size // 8, _MIN_SAMPLE_CELLS)
        factors = self._compute_factors(
            lambda step: estimate_looks_per_image(
                cells if step == self.search.cell else chips.power(step), sample_cells
            )
        )
        return self.search.search_chips(chips, cells, factors, levels, prescreened)

    def merge_chips(self, candidates: np.ndarray, count: int, keep_rejected: bool) -> list[list[Detection]]:
        """Like `merge`, for each of the `count` images of a stack."""
        records = self.judged(candidates)
        records = records.compress(
            records["decision"] < LOW_CONFIDENCE if keep_rejected else records["decision"] == SHIP
        )
        ships: list[list[Detection]] = [[] for _ in range(count)]
        detections = self.search.grid.to_detections(records)
        for image, ship in zip(records["image"].tolist(), detections, strict=True):
            if self.criteria.admit(ship):
                ships[int(image)].append(ship)
        return ships

    def judged(self, candidates: np.ndarray) -> np.ndarray:
        """The records of the significant objects among `candidates`, each with its decision."""
        grid, min_area = self.search.grid, tuning.MIN_AREA[0 if self.pixel_size else 1]
        records = select_significant(candidates, min_area if self.search.cell_size > 1 else 0.0)
        strengths = records["mass"].copy()
        if len(self._layers) > 1:
            clutter_powers = np.array([layer.sea_power() or 1.0 for layer in self._layers])
            strengths /= clutter_powers[records["band"].astype(int)]
        max_length = grid.compute_max_length(self.criteria.max_length)
        records = classify_candidates(records, strengths, grid.aspect, max_length)
        if tuning.RADIOMETRIC_METRES[0] <= grid.unit < tuning.RADIOMETRIC_METRES[1]:
            reject_clutter(records, grid.unit)
        return records

    def _compute_factors(self, estimate_looks: Callable[[Pair], np.ndarray]) -> np.ndarray:
        """The CFAR multiplier of each band or chip. ``estimate_looks(step)`` gives NaN where it fails."""
        cell_looks = estimate_looks(self.search.cell)
        min_looks, default_looks, max_looks = tuning.CELL_LOOKS
        if self.criteria.looks:
            # Averaging correlated pixels gains fewer looks than their number, so the gain is measured.
            gain = np.fmax(cell_looks / estimate_looks((1, 1)), 1)
            cell_looks, min_looks, max_looks = self.criteria.looks * gain, MIN_LOOKS, MAX_LOOKS
        clamped = [
            min(max(looks if looks > 0 else default_looks, min_looks), max_looks)
            for looks in cell_looks.tolist()
        ]
        steps, pfa = list(map(_quantize_looks, clamped)), self.criteria.pfa
        factors = {step: _compute_multiplier(pfa, self.search.ring_cells, step) for step in set(steps)}
        return np.array([factors[step] for step in steps])


def compute_min_factor(finder: ShipFinder) -> float:
    """Return the lowest CFAR multiplier that `finder` can use for any image."""
    max_looks = MAX_LOOKS if finder.criteria.looks else tuning.CELL_LOOKS[2]
    return _compute_multiplier(finder.criteria.pfa, finder.search.ring_cells, _quantize_looks(max_looks))


def _quantize_looks(looks: float) -> int:
    """Round to quarter octaves, which is below a chip's estimation error, so that chips share CFAR plans."""
    return round(4 * math.log2(looks))


@functools.lru_cache(maxsize=256)
def _list_set_bits(mask: int) -> tuple[int, ...]:
    return tuple(k for k in range(mask.bit_length()) if mask >> k & 1)


@functools.lru_cache(maxsize=256)
def _compute_multiplier(pfa: float, cell_count: int, looks_step: int) -> float:
    """The multiplier of a full ring. A ring cut by land or an edge has enough cells for the same one."""
    return float(compute_multiplier(np.array([cell_count]), pfa, 2 ** (looks_step / 4))[0])
