"""Measurement of the ship in another detector's bounding box."""

import dataclasses
import math

from sarcfar._base.tiles import Window
from sarcfar._objects.band import Band
from sarcfar._objects.detection import Detection
from sarcfar._objects.grid import PixelSize, SampleGrid
from sarcfar._objects.layer import Layer
from sarcfar._objects.oriented_box import shift_records
from sarcfar._objects.segmentation import segment_box

_MARGIN = 24  # minimum samples of clutter around the box


def measure_box(
    band: Band,
    layer: Layer,
    box: tuple[float, float, float, float],
    window: Window,
    pixel_size: PixelSize | None,
) -> Detection | None:
    """Measure the ship inside `box`, which the result keeps; None if the box holds no echo.

    `box` is x0, y0, x1, y1 in image coordinates, and `band` holds the pixels of `window`.

    Examples
    --------
    >>> import numpy as np
    >>> power = np.ones((100, 120), np.float32)
    >>> power[40:44, 30:50] = 1000
    >>> band, layer = Band(power, None, False, False), Layer("intensity", False, ())
    >>> ship = measure_box(band, layer, (27, 37, 53, 47), Window.whole(power.shape), (10, 10))
    >>> round(ship.length_m), round(ship.width_m)
    (200, 40)
    """
    grid = SampleGrid(pixel_size)
    (rows, cols), (x0, y0, x1, y1) = grid.step, box
    inner = Window(int(y0 // rows), math.ceil(y1 / rows), int(x0 // cols), math.ceil(x1 / cols))
    margin = max(_MARGIN, max(inner.shape) // 2)
    top = max(inner.top - margin, math.ceil(window.top / rows))
    left = max(inner.left - margin, math.ceil(window.left / cols))
    outer = Window(top * rows, (inner.bottom + margin) * rows, left * cols, (inner.right + margin) * cols)
    power = band.crop(outer.add_offset(-window.top, -window.left)).power(grid.step)
    bounds = inner.add_offset(-top, -left).add_margin((0, 0), Window.from_shape(power.shape))
    if min(bounds.shape) < 1:
        return None
    records = shift_records(segment_box(power, bounds[:], grid.aspect, *layer.levels), top, left)
    return (
        dataclasses.replace(grid.to_detections(records)[0], box=box, confidence=None)
        if len(records)
        else None
    )
