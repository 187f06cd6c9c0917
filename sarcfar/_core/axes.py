"""The roles of an array's axes: image axes, channel axis and batch axes."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from sarcfar._base.arrays import Array, get_array_module

Axis = int | str
"""An axis index, or the name of a `DataArray` dimension."""
AxisOrAxes = Axis | Sequence[Axis] | None


class Axes(NamedTuple):
    """The non-negative axis indices of an array with `ndim` dimensions.

    Operations work on stacks of shape (N, H, W), or (N, C, H, W) with channels. `spanned` holds the axes that
    the window spans; if there is only one, H is 1, and if there are three, the first two are merged into H.
    """

    ndim: int
    spanned: tuple[int, ...]
    channel: int | None
    in_order: bool
    """Whether the axes are already in stack order."""

    @classmethod
    def from_shape(
        cls,
        shape: tuple[int, ...],
        axes: AxisOrAxes = None,
        channel_axis: Axis | None = None,
        name: str = "image",
    ) -> "Axes":
        """Validate the `axes` and `channel_axis` arguments against the `shape` of the argument `name`."""
        ndim = len(shape)
        if math.isnan(sum(shape)):
            raise ValueError(f"{name} has the unknown shape {shape}; call its compute_chunk_sizes() first")
        channel = None if channel_axis is None else _normalize_axis("channel_axis", channel_axis, shape)
        if axes is None:
            spanned = tuple(axis for axis in range(ndim) if axis != channel)[-2:]
            if not spanned:
                raise ValueError(f"{name} of shape {shape} has no axis that the window can span")
            if ndim > 2 and shape[-1] in (1, 3, 4) and channel is None:
                raise ValueError(
                    f"{name} of shape {shape} looks like a colour image; pass one channel, {name}[..., 0], "
                    "move the channels in front of the rows, or specify the image axes"
                )
        else:
            spanned = tuple(_normalize_axis("axes", axis, shape) for axis in _to_list(axes))
            if len(spanned) not in (1, 2, 3) or len(set(spanned)) < len(spanned):
                raise ValueError(f"axes must be one to three different axes, got {axes!r}")
            if channel in spanned:
                raise ValueError(f"channel_axis={channel_axis!r} is also among axes={axes!r}")
            if channel is not None and len(spanned) == 3:
                raise ValueError(
                    f"channel_axis needs one or two axes, got axes={axes!r}; sum the power first"
                )
        trailing_axes = spanned if channel is None else (channel, *spanned)
        return cls(ndim, spanned, channel, trailing_axes == tuple(range(ndim - len(trailing_axes), ndim)))

    @classmethod
    def from_last_two(cls, shape: tuple[int, ...]) -> "Axes":
        """Return the axes for a function that accepts only arrays of shape (..., H, W)."""
        if len(shape) < 2:
            raise ValueError(f"image must have shape (..., H, W), got {shape}")
        return cls.from_shape(shape)

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.ndim) if axis not in self.spanned and axis != self.channel)

    @property
    def without_channel(self) -> "Axes":
        """The corresponding axes of the result, which has no channel axis."""
        if self.channel is None:
            return self
        return Axes.from_shape(
            (0,) * (self.ndim - 1), [axis - (axis > self.channel) for axis in self.spanned]
        )

    def expand_setting[Value](
        self, name: str, value: Value | Sequence[Value], default: Value
    ) -> tuple[Value, Value]:
        """Expand a scalar or per-axis `value` to (rows, cols). If one axis is spanned, rows is `default`."""
        values = self.list_setting(name, value)
        return (values[0], values[1]) if len(values) == 2 else (default, values[0])

    def list_setting[Value](self, name: str, value: Value | Sequence[Value]) -> list[Value]:
        """Expand a scalar or per-axis `value` to one value for each spanned axis."""
        values: list = _to_list(value) if _is_sequence(value) else [value] * len(self.spanned)
        if len(values) != len(self.spanned):
            raise ValueError(
                f"{name} must be one value, or one for each of the {len(self.spanned)} axes; got {value!r}"
            )
        return values

    def get_image_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return (H, W) of the stack."""
        return math.prod(shape[axis] for axis in self.spanned[:-1]), shape[self.spanned[-1]]

    def get_stack_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        channels = () if self.channel is None else (shape[self.channel],)
        return math.prod(shape[axis] for axis in self.batch), *channels, *self.get_image_shape(shape)

    def get_result_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(shape) if axis != self.channel)

    def to_stack_order(self, array: Array) -> Array:
        """Return a view of `array` with its axes in stack order."""
        trailing_axes = self.spanned if self.channel is None else (self.channel, *self.spanned)
        return (
            array
            if self.in_order
            else get_array_module(array).moveaxis(array, trailing_axes, tuple(range(-len(trailing_axes), 0)))
        )

    def from_stack(self, stack: Array, shape: tuple[int, ...]) -> Array:
        """Return a view of the contiguous (N, H, W) `stack` as an array with `shape` and these axes."""
        array = stack.reshape([shape[axis] for axis in (*self.batch, *self.spanned)])
        return get_array_module(array).moveaxis(array, tuple(range(-len(self.spanned), 0)), self.spanned)


def resolve_axis_names(axes: AxisOrAxes, names: Sequence[object]) -> AxisOrAxes:
    """Replace the dimension names in `axes` with their indices in `names`."""
    if _is_sequence(axes):
        return tuple(resolve_axis_names(axis, names) for axis in _to_list(axes))  # type: ignore[misc]
    if isinstance(axes, str) and axes not in names:
        raise ValueError(f"the array has no dimension {axes!r}, only {tuple(names)}")
    return names.index(axes) if isinstance(axes, str) else axes


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range) or bool(getattr(value, "ndim", 0))


def _to_list(value: object) -> list:
    return list(value) if _is_sequence(value) else [value]  # type: ignore[call-overload]


def _normalize_axis(name: str, axis: Axis, shape: tuple[int, ...]) -> int:
    try:
        index = operator.index(axis)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be integers, or dimension names of a DataArray; got {axis!r}") from None
    if not -len(shape) <= index < len(shape):
        raise ValueError(f"{name} has axis {index}, which is out of range for shape {shape}")
    return index % len(shape)
