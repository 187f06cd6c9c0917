"""Measuring and correcting each data set's annotation bias.

Annotators leave different margins around a ship, and their tools use different pixel conventions. A network
that is trained on several conventions learns to identify the data set, and then guesses one for a user's
image. So the margin between each side of a box and the ship's echo is measured, on ships in open water.
"""

from typing import NamedTuple

import numpy as np

from oeyolo._prefetch import map_prefetched
from oeyolo.data.store import READ_THREAD_COUNT, SampleStore
from oeyolo.training.targets import MIN_EDGE_WEIGHT, Objects, ObjectTable

_MAX_IMAGE_COUNT = 1000
_MIN_SHIP_COUNT = 20
_SEARCH_RADIUS = 6
"""How many pixels around a box are searched for its echo."""
_MAX_TRIM_FRACTION = 0.2
"""No side moves by more than this fraction of its box."""


class AnnotationBias(NamedTuple):
    margins: np.ndarray
    """The median margin in pixels on the left, top, right and bottom."""
    deviation: float
    """The median absolute deviation of the margins."""


def correct_annotation_bias(store: SampleStore, table: ObjectTable) -> Objects:
    """Return the table's objects with boxes centred on the echo and no looser than the first data set's.

    The edges of a set whose margins deviate more than the first set's are weighted by inverse variance.
    """
    sources = np.array([sample.source for sample in store.samples])
    biases = {
        source: measure_bias(store, table, np.flatnonzero(sources == source)) for source in set(sources)
    }
    reference = biases[sources.min()]
    if reference is None:
        raise ValueError(f"tighten needs {_MIN_SHIP_COUNT} ships in open water in the first data set")
    boxes, weights = table.objects.boxes.astype(float), table.objects.weights.copy()
    for source, bias in biases.items():
        if bias is not None:
            rows = (sources[table.image_indices] == source) & (table.objects.labels >= 0)
            target_margin = min(bias.margins.mean(), reference.margins.mean())
            limit = _MAX_TRIM_FRACTION * np.tile(boxes[rows, 2:] - boxes[rows, :2], 2)
            boxes[rows] += (bias.margins - target_margin).clip(-limit, limit) * [1, 1, -1, -1]
            weights[rows] *= np.clip((reference.deviation / bias.deviation) ** 2, MIN_EDGE_WEIGHT, 1)
    return table.objects._replace(boxes=boxes, weights=weights)


def measure_bias(store: SampleStore, table: ObjectTable, images: np.ndarray) -> AnnotationBias | None:
    """Return the bias of the labels in `images`, or None if too few ships are in open water."""
    indices = images[:: len(images) // _MAX_IMAGE_COUNT + 1].tolist()
    rows = [
        margins
        for index, image in zip(
            indices, map_prefetched(store.__getitem__, indices, READ_THREAD_COUNT), strict=True
        )
        for box in table.objects.boxes[table.starts[index] :][: table.labelled_counts[index]]
        if (margins := _measure_margins(image, box)) is not None
    ]
    if len(rows) < _MIN_SHIP_COUNT:
        return None
    margins = np.median(rows, 0)
    return AnnotationBias(margins, max(float(np.median(abs(rows - margins))), 0.5))


def _measure_margins(image: np.ndarray, box: np.ndarray) -> np.ndarray | None:
    """Return how far each side of `box` lies outside the echo, or None unless dark water surrounds it."""
    x0, y0, x1, y1 = (box.round().astype(int) + _SEARCH_RADIUS * np.array([-1, -1, 1, 1])).tolist()
    if min(x0, y0) < 0 or y1 > image.shape[-2] or x1 > image.shape[-1]:
        return None
    chip = image[..., y0:y1, x0:x1].reshape(-1, y1 - y0, x1 - x0).mean(0)
    border = np.concatenate([chip[0], chip[-1], chip[:, 0], chip[:, -1]])
    threshold = (np.median(border) + chip.max()) / 2
    bright = chip > threshold
    if (border > threshold).mean() > 0.01 or not bright.any():
        return None
    # The echo ends at the interpolated 1% and 99% quantiles of its pixels, which excludes thin sidelobes.
    ends = []
    for counts in (bright.sum(0), bright.sum(1)):
        cumulative = np.concatenate([[0], counts.cumsum()]) / counts.sum()
        ends.append(np.interp([0.01, 0.99], cumulative, np.arange(len(cumulative))))
    (left, right), (top, bottom) = ends
    return np.array([x0 + left - box[0], y0 + top - box[1], box[2] - x0 - right, box[3] - y0 - bottom])
