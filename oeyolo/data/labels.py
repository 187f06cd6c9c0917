"""What the readers of every layout produce, and the checks that they share."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, JpegImagePlugin

from sarcfar.pictures import read_image_shape

_MAX_REPORTED_ERRORS = 5


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its objects; it may have none."""

    path: Path
    shape: tuple[int, int]
    boxes: np.ndarray
    """(N, 4) float32: x0, y0, x1, y1 on pixel edges."""
    labels: np.ndarray
    """(N,) int64 indices into the data set's class names."""
    crowd: np.ndarray
    """(N,) bool: COCO's crowds, which are not trained on and are neither hits nor misses."""
    corners: np.ndarray = field(default_factory=lambda: np.empty((0, 4, 2), np.float32))
    """(N, 4, 2) float32: x, y of each rotated box's corners; NaN for an object that has none."""
    source: int = 0
    """Which of several joined data sets the image belongs to."""
    image_id: int | str | None = None
    """The image's id in its COCO file."""

    def __post_init__(self) -> None:
        if not len(self.corners):
            object.__setattr__(self, "corners", np.full((len(self.boxes), 4, 2), np.nan, np.float32))


class Label(NamedTuple):
    name: str
    box: tuple[float, float, float, float]
    crowd: bool = False
    corners: tuple[float, ...] | None = None
    """x, y of the four corners of its rotated box."""


@dataclass
class Manifest:
    """A data set as its files give it: each image's labels, the classes it declares, its splits."""

    labels: dict[Path, list[Label]] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    splits: dict[str, list[Path]] = field(default_factory=dict)
    shapes: dict[Path, tuple[int, int]] = field(default_factory=dict)
    files: dict[Path, Path] = field(default_factory=dict)
    """The label file of each image that has one."""
    image_ids: dict[Path, int | str] = field(default_factory=dict)
    category_ids: dict[str, int] = field(default_factory=dict)
    """The COCO ids, with which predictions can be scored against its files."""
    copies: dict[Path, Path] = field(default_factory=dict)
    """For each file that is a copy of an image in `labels`, that image."""

    def add_image(self, path: Path) -> tuple[int, int]:
        """Add an image, with no labels yet, and return its rows and columns."""
        self.labels[path] = []
        if path in self.shapes:
            return self.shapes[path]
        self.shapes[path] = read_image_shape(path)
        if _has_exif_rotation(path):
            raise ValueError(
                f"{path}: has an EXIF rotation, which only some labelling tools apply; "
                "save it without that tag, in the orientation in which it was labelled"
            )
        return self.shapes[path]

    def check_size(self, path: Path, width: object, height: object) -> None:
        """Reject labels that were drawn on a resized copy. Missing and swapped sizes are common."""
        stated = parse_numbers([width or 0, height or 0])
        rows, columns = self.shapes[path]
        sides = zip(sorted(stated), sorted((rows, columns)), strict=True)
        if min(stated) > 0 and any(abs(stated_side - side) > 0.05 * side for stated_side, side in sides):
            raise ValueError(f"is for an image of {width} x {height}, and {path.name} is {columns} x {rows}")

    def add_label(self, path: Path, name: str, box: Sequence[float], *, crowd: bool = False) -> None:
        """Add an object, clipped to its image. A side of length 0 becomes 1 pixel."""
        rows, columns = self.shapes[path]
        x0, y0, x1, y1 = box
        text = f"the box ({x0:g}, {y0:g}) to ({x1:g}, {y1:g})"
        if not all(map(math.isfinite, box)) or x1 < x0 or y1 < y0:
            raise ValueError(f"{text} must run from its top left to its bottom right")
        if x1 < 0 or y1 < 0 or x0 > columns or y0 > rows:
            raise ValueError(f"{text} lies outside {path.name}, which is {columns} x {rows}")
        (x0, x1), (y0, y1) = _clip_interval(x0, x1, columns), _clip_interval(y0, y1, rows)
        self.labels[path].append(Label(name, (x0, y0, x1, y1), crowd))

    def add_outline(self, path: Path, name: str, points: Sequence[float], *, crowd: bool = False) -> None:
        """Add an object by x, y of its polygon's points, as their bounding box."""
        if len(points) < 4 or not all(map(math.isfinite, points)):
            raise ValueError(
                f"an outline needs at least 2 points with finite coordinates, got {list(points)[:8]}"
            )
        xs, ys = points[::2], points[1::2]
        self.add_label(path, name, (min(xs), min(ys), max(xs), max(ys)), crowd=crowd)

    def add_rotated(self, path: Path, name: str, corners: Sequence[float], box: Sequence[float] = ()) -> None:
        """Add an object by x, y of its four corners. Its axis-aligned box is `box`, or else their bounds."""
        if not all(map(math.isfinite, corners)):
            raise ValueError(f"a rotated box's corners must be finite, got {list(corners)}")
        xs, ys = corners[::2], corners[1::2]
        self.add_label(path, name, box or (min(xs), min(ys), max(xs), max(ys)))
        # Some tools list the corners row by row. Sorting by angle about the centre gives cyclic order.
        centre_x, centre_y = sum(xs) / 4, sum(ys) / 4
        points = sorted(zip(xs, ys, strict=True), key=lambda p: math.atan2(p[1] - centre_y, p[0] - centre_x))
        in_order = tuple(value for point in points for value in point)
        self.labels[path][-1] = self.labels[path][-1]._replace(corners=in_order)


class ErrorCollector:
    """Collects a data set's errors, so that one message can name several files."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collect_at(self, location: object = None) -> Iterator[None]:
        """Record a `ValueError` or `OSError` in the block, prefixed with `location`, and suppress it."""
        try:
            yield
        except (ValueError, OSError) as error:
            self.messages.append(str(error) if location is None else f"{location}: {error}")

    def raise_if_any(self) -> None:
        if self.messages:
            omitted_count = len(self.messages) - _MAX_REPORTED_ERRORS
            raise ValueError(
                "; ".join(self.messages[:_MAX_REPORTED_ERRORS])
                + (f"; and {omitted_count} more" if omitted_count > 0 else "")
            )


def compute_rotated_corners(x: float, y: float, width: float, height: float, angle: float) -> list[float]:
    """Return x, y of the corners of a box rotated about its centre by radians, clockwise on the screen."""
    cos, sin = math.cos(angle), math.sin(angle)
    halves = [(a * width / 2, b * height / 2) for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return [value for u, v in halves for value in (x + u * cos - v * sin, y + u * sin + v * cos)]


def rotate_box(box: Sequence[float], degrees: float) -> list[float]:
    """Return the corners of the axis-aligned `box` after the rotation that CVAT stores as its "rotation"."""
    x0, y0, x1, y1 = box
    return compute_rotated_corners((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, math.radians(degrees))


def parse_numbers(texts: Iterable[object]) -> list[float]:
    """Return `texts` as numbers, or raise `ValueError` with the one that is not."""
    values = []
    for text in texts:
        try:
            values.append(float(str(text)))
        except ValueError:
            raise ValueError(f"{text!r} is not a number") from None
    return values


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path}: is not UTF-8 text; save it as UTF-8") from None


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Return the lines of a text file that are not empty or comments, each after its "path:number"."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return [(f"{path}:{number}", line) for number, line in lines if line and not line.startswith("#")]


def _has_exif_rotation(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(2) != b"\xff\xd8":
            return False
        file.seek(0)
        return JpegImagePlugin.JpegImageFile(file).getexif().get(ExifTags.Base.Orientation) in range(2, 9)


def _clip_interval(low: float, high: float, length: int) -> tuple[float, float]:
    low, high = max(low, 0), min(high, length)
    if low < high:
        return low, high
    return min(low, length - 1), min(low + 1, length)
