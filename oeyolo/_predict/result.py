"""The result of prediction on one image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from oeyolo._predict.drawing import draw_boxes
from sarcfar.pictures import write_picture
from sarcfar.support import StrPath

BackgroundReader = Callable[[], tuple[np.ndarray, int]]
"""Returns an image as uint8, and its downsampling factor."""


@dataclass(eq=False, slots=True)
class Result:
    """The objects in one image, best first. It unpacks as ``boxes, scores, labels``.

    Attributes
    ----------
    boxes : (K, 4) float32
        x0, y0, x1, y1 on the edges of the source image's pixels.
    scores : (K,) float32
        From 0 to 1.
    labels : (K,) int64
        Indices into `names`.
    corners : (K, 4, 2) float32, or None
        x and y of each rotated box's corners, in cyclic order. None if the weights have no rotated boxes.
    path : Path or None
        The file that the image was read from.
    names : tuple of str
        The detector's class names.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    corners: np.ndarray | None = None
    path: Path | str | None = None
    names: tuple[str, ...] = ()
    _read_background: BackgroundReader | None = field(default=None, repr=False)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.boxes, self.scores, self.labels))

    def take(self, index: np.ndarray) -> "Result":
        """Return the objects that an array of indices or booleans selects."""
        corners = None if self.corners is None else self.corners[index]
        subset = Result(self.boxes[index], self.scores[index], self.labels[index], corners)
        return subset.about(self.path, self.names, self._read_background)

    def plot(self, path: StrPath | None = None) -> np.ndarray:
        """Return the image with each box and score, as (H, W, 3) uint8, and save it at `path` if given.

        Rotated boxes are drawn where there are any. The source is read again, and one of over 8,192 pixels a
        side is shrunk.

        Examples
        --------
        >>> import oeyolo
        >>> from sarcfar import simulate
        >>> (result,) = oeyolo.load().predict(simulate.picture((120, 160)).image)
        >>> result.plot().shape
        (120, 160, 3)
        """
        image, shrink = self.picture()
        captions = [
            f"{self.names[label]} {score:.2f}" if len(self.names) > 1 else f"{score:.2f}"
            for score, label in zip(self.scores, self.labels, strict=True)
        ]
        drawn = draw_boxes(image, (self.boxes if self.corners is None else self.corners) / shrink, captions)
        if path is not None:
            write_picture(path, drawn)
        return drawn

    def picture(self) -> tuple[np.ndarray, int]:
        """Return the grey image that `plot` draws on, and its downsampling factor."""
        if self._read_background is None:
            raise ValueError("only a result of Detector.predict has a source image to draw on")
        return self._read_background()

    def about(
        self, path: Path | str | None, names: tuple[str, ...], backdrop: BackgroundReader | None
    ) -> "Result":
        """Set this result's path, class names and the reader of the image for `plot`, and return it."""
        self.path, self.names, self._read_background = path, names, backdrop
        return self

    def moved(self, down: int, right: int) -> "Result":
        """Return the same objects translated by `down` rows and `right` columns."""
        shift = np.array([right, down], np.float32)
        corners = None if self.corners is None else self.corners + shift
        return Result(self.boxes + np.tile(shift, 2), self.scores, self.labels, corners)

    @staticmethod
    def joined(results: Sequence["Result"]) -> "Result":
        """Return a copy of all the objects of `results`, in their order."""
        empty = np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64)
        boxes, scores, labels = map(np.concatenate, zip(empty, *results, strict=True))
        corners = [result.corners for result in results if result.corners is not None]
        return Result(boxes, scores, labels, np.concatenate(corners) if corners else None)
