"""The grid of nearly square samples on which objects are measured, and conversion to pixels and metres."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sarcfar._base.jit import compile_package_kernel, compile_subroutine
from sarcfar._objects import tuning
from sarcfar._objects.classification import FLAGS
from sarcfar._objects.detection import Detection
from sarcfar._objects.oriented_box import OBJECT_DTYPE

PixelSize = tuple[float, float]

_MIN_SAMPLE_METRES = 2.5  # finer pixels are averaged to about this size
_MIN_CLUTTER_FRACTION = 0.01  # of the clutter level: replaces a clutter mean of 0


class SampleGrid:
    """Samples of `step` (rows, cols) pixels, each `unit` metres or pixels high and `aspect` times as wide."""

    def __init__(self, pixel_size: PixelSize | None) -> None:
        self.pixel_size = pixel_size
        self._pixel = height, width = pixel_size or (1.0, 1.0)
        side = max(height, width, _MIN_SAMPLE_METRES) if pixel_size else 1.0
        self.step = (max(1, round(side / height)), max(1, round(side / width)))
        self.unit = height * self.step[0]
        self.aspect = width * self.step[1] / self.unit

    def compute_max_length(self, max_length: float | None) -> float:
        """Return the length in samples above which an object is too long, for the filter `max_length`."""
        if not self.pixel_size:
            return math.inf
        metres = max(tuning.MAX_LENGTH_METRES, max_length or 0)
        return max(metres / self.unit, tuning.MAX_SHIP_METRES / self.unit + tuning.POINT_TARGET_LENGTH)

    def to_detections(self, records: np.ndarray) -> list[Detection]:
        """Convert `OBJECT_DTYPE` records, in samples from the image's origin, to `Detection`s."""
        table = _convert_to_pixels(records, *self.step, *self._pixel, self.unit).tolist()
        row, col, x0, y0, x1, y1, length_px, width_px, length, width, axis, contrast = table[:12]
        confidence, decisions, band, peak, echo = table[12:]
        metres = (length, width) if self.pixel_size else ([None] * len(records),) * 2
        boxes, flags = zip(x0, y0, x1, y1, strict=True), [FLAGS.get(decision, ()) for decision in decisions]
        geometry = (row, col, boxes, length_px, width_px, *metres, axis)
        return list(map(Detection, *geometry, contrast, confidence, flags, map(int, band), peak, echo))

    def to_records(self, ships: Sequence[Detection]) -> np.ndarray:
        """Convert any detector's ships, with measured powers, to `OBJECT_DTYPE` records to classify."""
        records, (rows, cols) = np.zeros(len(ships), OBJECT_DTYPE), self.step
        records["row"] = records["peak_row"] = [(ship.row + 0.5) / rows - 0.5 for ship in ships]
        records["col"] = records["peak_col"] = [(ship.col + 0.5) / cols - 0.5 for ship in ships]
        records["length"] = [(ship.length_m or ship.length_px) / self.unit for ship in ships]
        records["width"] = [(ship.width_m or ship.width_px) / self.unit for ship in ships]
        records["axis"] = np.radians([ship.axis_deg for ship in ships])
        records["area"] = records["length"] * records["width"]
        records["mass"] = [max(ship.echo_power or 0, ship.peak_power or 0) for ship in ships]
        records["peak"] = records["band_peak"] = [ship.peak_power for ship in ships]
        records["band"] = [ship.band for ship in ships]
        return records


@compile_package_kernel
def _convert_to_pixels(
    records: np.ndarray, rows: int, cols: int, height: float, width: float, unit: float
) -> np.ndarray:
    """Return a table with one row for each numeric field of `Detection`, in the order of its fields."""
    table = np.empty((17, records.size))
    for k in range(records.size):
        record, ship = records[k], table[:, k]
        sin, cos = math.sin(record["axis"]), math.cos(record["axis"])
        length, beam = _subtract_blur(record)
        ship[0], ship[1] = (record["row"] + 0.5) * rows - 0.5, (record["col"] + 0.5) * cols - 0.5
        ship[2], ship[3] = record["left"] * cols, record["top"] * rows
        ship[4], ship[5] = record["right"] * cols, record["bottom"] * rows
        ship[6] = length * unit * math.hypot(cos / height, sin / width)
        ship[7] = beam * unit * math.hypot(sin / height, cos / width)
        ship[8], ship[9] = length * unit, beam * unit
        ship[10] = math.degrees(record["axis"]) % 180
        clutter = max(record["clutter_mean"], record["clutter_level"] * _MIN_CLUTTER_FRACTION)
        ship[11] = 10 * math.log10(record["peak"] / clutter)
        ship[12], ship[13], ship[14] = record["confidence"], record["decision"], record["band"]
        ship[15], ship[16] = record["band_peak"], record["echo"] * rows * cols
    return table


@compile_subroutine
def _subtract_blur(record: np.void) -> tuple[float, float]:
    """Return a record's length and beam without the blur.

    As the blur's fraction of the width grows, the beam tends to that of a ship of typical elongation.
    """
    length = record["length"] - tuning.LENGTH_BLUR * record["blur"]
    blur_fraction = record["blur"] / record["width"]
    beam = (record["width"] - record["blur"]) ** (1 - blur_fraction) * (
        length / tuning.TYPICAL_ELONGATION
    ) ** blur_fraction
    return length, min(beam, record["width"])


def check_pixel_size(pixel_size: ArrayLike | None) -> PixelSize | None:
    """Return `pixel_size`, one number or two, as (rows, cols) in metres."""
    if pixel_size is None:
        return None
    sizes = np.ravel(pixel_size).tolist()
    if len(sizes) not in (1, 2) or not all(
        type(size) in (int, float) and 0.01 <= size <= 1e5 for size in sizes
    ):
        raise ValueError(
            f"pixel_size must be a number or (rows, cols), from 0.01 to 100000 metres, got {pixel_size!r}"
        )
    return float(sizes[0]), float(sizes[-1])
