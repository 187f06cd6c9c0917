"""Ground truth: `Objects` on the host, and a batch's `Targets` on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from oeyolo.data import Sample
from oeyolo.training.indexing import compute_starts, expand_ranges

IGNORE_LABEL = -2
"""The label of an ignore region, whose cells are not trained as background."""
MIN_EDGE_WEIGHT = 0.2
"""The lowest weight of a box whose edges are supervised."""


class Objects(NamedTuple):
    """Labelled objects, one per row."""

    boxes: np.ndarray
    """(K, 4): x0, y0, x1, y1."""
    labels: np.ndarray
    """(K,): the class index, or `IGNORE_LABEL`."""
    sides: np.ndarray
    """(K, 2, 2): x, y of the vectors along two adjoining sides of the rotated box; 0 where there is none."""
    weights: np.ndarray
    """(K,): as in `Targets`."""

    @classmethod
    def from_corners(cls, boxes: np.ndarray, labels: np.ndarray, corners: np.ndarray) -> "Objects":
        """Return objects whose (K, 4, 2) `corners` are each rotated box's in order, or NaN."""
        a, b, c, d = np.nan_to_num(corners).transpose(1, 0, 2)
        return cls(boxes, labels, np.stack([b - a + c - d, c - b + d - a], 1) / 2, np.ones(len(boxes)))

    @classmethod
    def concatenate(cls, parts: Sequence["Objects"]) -> "Objects":
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def take(self, rows: np.ndarray) -> "Objects":
        """Return the objects that the integer indices or the boolean mask `rows` select."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Objects(*(column.take(rows, 0) for column in self))  # several times faster than indexing

    def translate(self, offsets: np.ndarray) -> "Objects":
        """Return the objects moved by (K, 2) `offsets` in x and y."""
        return self._replace(boxes=self.boxes + np.concatenate([offsets, offsets], 1))

    def scale(self, factors: np.ndarray) -> "Objects":
        """Return the objects scaled about the origin by positive (K, 2) `factors` in x and y."""
        return self._replace(boxes=self.boxes * np.tile(factors, 2), sides=self.sides * factors[:, None])

    def to_oriented_boxes(self) -> np.ndarray:
        """Return (K, 4) oriented boxes as `oeyolo._boxes` defines them, all 0 where there is none."""
        first, second = np.hypot(self.sides[..., 0], self.sides[..., 1]).T
        x, y = np.where((first >= second)[:, None], self.sides[:, 0], self.sides[:, 1]).T
        length, width = np.maximum(first, second), np.minimum(first, second)
        norm = np.maximum(length**2, 1e-12)
        return (np.array([length, width, (x * x - y * y) / norm, 2 * x * y / norm]) * (width > 0)).T


class ObjectTable:
    """The objects of all images as one ragged array. An image's ignore regions follow its other objects."""

    def __init__(self, objects: Objects, counts: np.ndarray) -> None:
        self.counts, self.starts = counts, compute_starts(counts)
        self.image_indices = np.repeat(np.arange(len(counts)), counts)
        is_labelled = objects.labels >= 0
        self.objects = objects.take(np.lexsort((~is_labelled, self.image_indices)))
        self.labelled_counts = np.bincount(self.image_indices[is_labelled], minlength=len(counts))

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> "ObjectTable":
        """Return the objects of `samples`, whose crowds become ignore regions."""
        boxes, labels, crowd, corners = (
            np.concatenate(column)
            for column in zip(*((s.boxes, s.labels, s.crowd, s.corners) for s in samples), strict=True)
        )
        corners[crowd] = np.nan
        objects = Objects.from_corners(boxes, np.where(crowd, IGNORE_LABEL, labels), corners)
        return cls(objects, np.array([len(sample.boxes) for sample in samples]))

    def gather_objects(self, images: np.ndarray) -> tuple[Objects, np.ndarray]:
        """Return the objects of `images`, and for each the position of its image in `images`."""
        positions, rows = expand_ranges(self.starts[images], self.counts[images])
        return self.objects.take(rows), positions


class Targets(NamedTuple):
    """The objects of a batch of N samples, padded to one number of slots so that shapes are fixed."""

    boxes: Tensor
    """(N, slots, 4): x0, y0, x1, y1 in the sample's pixels."""
    labels: Tensor
    """(N, slots) int64: the class index; -1 in an empty slot, and -2 for an ignore region."""
    hulls: Tensor
    """(N, slots, 4): length, width, cosine and sine of twice the angle; 0 where there is no rotated box."""
    weights: Tensor
    """(N, slots): the weight of the box's edges in the loss, up to 1. With 0, its size is not supervised."""

    @classmethod
    def of(
        cls,
        boxes: Sequence[ArrayLike],
        labels: Sequence[ArrayLike] | None = None,
        corners: Sequence[ArrayLike] | None = None,
    ) -> "Targets":
        """Return the targets for custom labels: per sample (K, 4) boxes, (K,) classes and (K, 4, 2) corners.

        Examples
        --------
        >>> Targets.of([[[10, 10, 30, 20]], []]).labels.tolist()
        [[0], [-1]]
        """
        counts = [np.asarray(sample_boxes).size // 4 for sample_boxes in boxes]

        def concatenate_rows(arrays: Sequence[ArrayLike], *shape: int) -> np.ndarray:
            parts = zip(arrays, counts, strict=True)
            return np.concatenate([np.asarray(array).reshape(count, *shape) for array, count in parts])

        objects = Objects.from_corners(
            concatenate_rows(boxes, 4),
            np.zeros(sum(counts)) if labels is None else concatenate_rows(labels),
            np.zeros((sum(counts), 4, 2)) if corners is None else concatenate_rows(corners, 4, 2),
        )
        sample_indices = np.repeat(np.arange(len(boxes)), counts)
        return PackedTargets.from_objects(objects, sample_indices, len(boxes), pad_slots=False).to_targets()

    def to(self, device: str | torch.device) -> "Targets":
        """Return the same targets on `device`."""
        return Targets(*(tensor.to(device, non_blocking=True) for tensor in self))


class PackedTargets(NamedTuple):
    """`Targets` without the empty slots, which would be most of a batch's upload."""

    values: Tensor
    """(K, 10): box, label, oriented box and weight."""
    positions: Tensor
    """(K,) int64: sample index * slots + slot index."""
    shape: tuple[int, int]
    """The number of samples and of slots."""

    @classmethod
    def from_objects(
        cls, objects: Objects, sample_indices: np.ndarray, sample_count: int, *, pad_slots: bool
    ) -> "PackedTargets":
        """Pack `objects`, given the ascending index of each one's sample.

        The slot count is the largest object count of a sample or, with `pad_slots`, a power of two >= 32.
        """
        slots = np.arange(len(sample_indices)) - np.searchsorted(sample_indices, sample_indices)
        last_slot = int(slots.max(initial=0))
        slot_count = max(32, 1 << last_slot.bit_length()) if pad_slots else last_slot + 1
        values = np.column_stack(
            [objects.boxes, objects.labels, objects.to_oriented_boxes(), objects.weights]
        )
        arrays = values.astype(np.float32, order="C"), sample_indices * slot_count + slots
        return cls(torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1]), (sample_count, slot_count))

    def to_targets(self) -> Targets:
        """Scatter the objects into their slots, on the tensors' device."""
        table = self.values.new_zeros((*self.shape, self.values.shape[1]))
        table[..., 2:4].fill_(1)
        table[..., 4].fill_(-1)
        table.flatten(0, 1).index_copy_(0, self.positions, self.values)
        boxes, oriented_boxes, weights = (table[..., x].contiguous() for x in (slice(4), slice(5, 9), 9))
        return Targets(boxes, table[..., 4].long(), oriented_boxes, weights)
