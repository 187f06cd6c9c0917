"""Ring geometry."""

import operator
from typing import NamedTuple

from sarcfar._core.axes import Axes

MAX_RADIUS = 1024
"""The maximum half-width of a ring, box or footprint, in pixels."""

DEFAULT_GUARD, DEFAULT_TRAIN = 20, 10

Cells = int | tuple[int, ...]


def validate_radius(name: str, value: int) -> int:
    """Validate `value`, a half-width in pixels given as the argument `name`."""
    try:
        radius = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer number of pixels, got {value!r}") from None
    if not 0 <= radius <= MAX_RADIUS:
        raise ValueError(f"{name} must be between 0 and {MAX_RADIUS}, got {value!r}")
    return radius


def validate_radius_pair(name: str, value: Cells) -> tuple[int, int]:
    """Validate a half-width that is an integer or ``(rows, cols)``, and return it as a pair."""
    pair = tuple(value) if isinstance(value, tuple | list) or getattr(value, "ndim", 0) else (value, value)  # type: ignore[arg-type]
    if len(pair) != 2:
        raise ValueError(f"{name} must be one number or (rows, cols), got {value!r}")
    return validate_radius(name, pair[0]), validate_radius(name, pair[1])


class Ring(NamedTuple):
    """The training cells: the outer box minus the guard box, both given by their half-widths."""

    guard_rows: int
    guard_cols: int
    outer_rows: int
    outer_cols: int

    @classmethod
    def from_widths(cls, guard: Cells, train: Cells) -> "Ring":
        """Validate the `guard` and `train` arguments."""
        (guard_rows, guard_cols), (rows, cols) = (
            validate_radius_pair("guard", guard),
            validate_radius_pair("train", train),
        )
        ring = cls(guard_rows, guard_cols, guard_rows + rows, guard_cols + cols)
        if max(ring) > MAX_RADIUS:
            raise ValueError(
                f"guard + train must be at most {MAX_RADIUS}, got guard={guard!r}, train={train!r}"
            )
        if not ring.cells:
            raise ValueError(f"train must be at least 1 along one axis, or the ring is empty; got {train!r}")
        return ring

    @classmethod
    def fit_to_image(
        cls,
        guard: Cells | None,
        train: Cells | None,
        axes: Axes,
        shape: tuple[int, ...],
        wrap: tuple[bool, bool],
    ) -> "Ring":
        """Return the ring along `axes`. For a `guard` or `train` of None, shrink the default to the image."""
        sizes, default_side = axes.get_image_shape(shape), 2 * (DEFAULT_GUARD + DEFAULT_TRAIN) + 1
        guards, trains = [], []
        for size, is_wrapped, axis_guard, axis_train in zip(
            sizes,
            wrap,
            axes.expand_setting("guard", guard, 0),
            axes.expand_setting("train", train, 0),
            strict=True,
        ):
            # The centre cell has half of the axis on each side. On a wrapped axis no cell may be counted
            # twice.
            max_radius = max(size - 1, 0) // 2 if is_wrapped else size // 2
            if axis_guard is None:
                must_shrink = size < default_side and (is_wrapped or max(sizes) < default_side)
                axis_guard = (
                    max_radius * DEFAULT_GUARD // (DEFAULT_GUARD + DEFAULT_TRAIN)
                    if must_shrink
                    else DEFAULT_GUARD
                )
                if is_wrapped and axis_train is not None:
                    axis_guard = max(min(axis_guard, max_radius - validate_radius("train", axis_train)), 0)
            axis_guard = validate_radius("guard", axis_guard)
            if axis_train is None:
                axis_train = (
                    max(min(DEFAULT_TRAIN, max_radius - axis_guard), 0) if is_wrapped else DEFAULT_TRAIN
                )
            guards.append(axis_guard)
            trains.append(validate_radius("train", axis_train))
            if is_wrapped and size and guards[-1] + trains[-1] > max_radius:
                raise ValueError(
                    f"guard + train is {guards[-1] + trains[-1]} along a wrapped axis of {size} cells, "
                    f"so the ring would overlap itself; it must be at most {max_radius}"
                )
        if train is None and not any(trains):
            raise ValueError(f"wrapped axes of {sizes[-len(axes.spanned) :]} cells are too short for a ring")
        return cls.from_widths((guards[0], guards[1]), (trains[0], trains[1]))

    @property
    def cells(self) -> int:
        """The number of cells in a complete ring, which is twice that of each half."""
        outer = (2 * self.outer_rows + 1) * (2 * self.outer_cols + 1)
        return outer - (2 * self.guard_rows + 1) * (2 * self.guard_cols + 1)

    def clip_to_image(self, height: int, width: int) -> "Ring":
        """Return the smallest ring that covers the same cells in an image of `height` x `width`."""
        if self.outer_rows < height and self.outer_cols < width:
            return self
        return Ring(*map(min, self, (height - 1, width - 1) * 2))
