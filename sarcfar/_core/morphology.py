"""Binary morphology.

By default, results equal SciPy's ``binary_erosion(border_value=1)`` and ``binary_dilation(border_value=0)``:
the border does not erode a ship at the edge, and opening or closing by an even-sized footprint has no shift.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sarcfar._base import devices
from sarcfar._base.arrays import Array
from sarcfar._core import array_dispatch, footprints
from sarcfar._core.axes import Axes, AxisOrAxes
from sarcfar._core.backend import Backend, Operation
from sarcfar._core.footprints import Step, Steps
from sarcfar._core.operations import Morphology
from sarcfar._core.torch.tracing import register_torch_operator
from sarcfar._core.window import validate_radius

_MAX_STEPS_PER_CALL = 32


@register_torch_operator
def erode(
    mask: Array,
    footprint: Array = None,
    *,
    radius: int = 1,
    iterations: int = 1,
    border_value: bool | int | None = None,
    origin: int | tuple[int, int] = 0,
    axes: AxisOrAxes = None,
    out: Array = None,
) -> Array:
    """Keep the pixels around which the whole footprint is set.

    Parameters
    ----------
    mask : array
        Non-zero is true. The axes that the footprint does not span are a batch.
    footprint : bool array, optional
        With one axis for each of `axes`. The default is the disc dx² + dy² <= radius², or along one axis a
        line.
    radius : int
        The disc's radius, at most 1024; 1 is the cross.
    iterations : int
        The number of erosions. Below 1, they repeat until nothing changes, which synchronizes a GPU.
    border_value : bool, optional
        The value outside the mask. By default, cells outside are ignored. SciPy's default is 0.
    origin : int, or one for each of `axes`
        Moves the footprint's centre from ``shape // 2``.
    axes : int or (int, int), optional
        The one or two axes that the footprint spans: by default the last two, or a 1-D array's only one.
    out : bool array, optional
        The output array.

    Returns
    -------
    bool array
        Of `mask`'s array type and shape, and on its device.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> sarcfar.erode(np.array([0, 1, 1, 1, 0, 1, 0, 0, 0])).astype(int)
    array([0, 0, 1, 0, 0, 0, 0, 0, 0])
    """
    task = _Settings((True,), _pack_footprint(footprint), radius, iterations, border_value, origin, axes)
    return array_dispatch.apply_task(task, mask, None, out)


@register_torch_operator
def dilate(
    mask: Array,
    footprint: Array = None,
    *,
    radius: int = 1,
    iterations: int = 1,
    border_value: bool | int | None = None,
    origin: int | tuple[int, int] = 0,
    axes: AxisOrAxes = None,
    out: Array = None,
) -> Array:
    """Set the pixels that the footprint covers around every set pixel. The arguments are those of `erode`.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> sarcfar.dilate(np.array([0, 1, 1, 1, 0, 1, 0, 0, 0])).astype(int)
    array([1, 1, 1, 1, 1, 1, 1, 0, 0])
    """
    task = _Settings((False,), _pack_footprint(footprint), radius, iterations, border_value, origin, axes)
    return array_dispatch.apply_task(task, mask, None, out)


@register_torch_operator
def opening(
    mask: Array,
    footprint: Array = None,
    *,
    radius: int = 1,
    iterations: int = 1,
    border_value: bool | int | None = None,
    origin: int | tuple[int, int] = 0,
    axes: AxisOrAxes = None,
    out: Array = None,
) -> Array:
    """Erode, then dilate, which removes what the footprint does not fit in.

    The arguments are those of `erode`. All of the erosions come before the dilations.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> sarcfar.opening(np.array([0, 1, 1, 1, 0, 1, 0, 0, 0])).astype(int)
    array([0, 1, 1, 1, 0, 0, 0, 0, 0])
    """
    task = _Settings(
        (True, False), _pack_footprint(footprint), radius, iterations, border_value, origin, axes
    )
    return array_dispatch.apply_task(task, mask, None, out)


@register_torch_operator
def closing(
    mask: Array,
    footprint: Array = None,
    *,
    radius: int = 1,
    iterations: int = 1,
    border_value: bool | int | None = None,
    origin: int | tuple[int, int] = 0,
    axes: AxisOrAxes = None,
    out: Array = None,
) -> Array:
    """Dilate, then erode, which fills the gaps that the footprint does not fit in.

    The arguments are those of `erode`. All of the dilations come before the erosions.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> sarcfar.closing(np.array([0, 1, 1, 1, 0, 1, 0, 0, 0])).astype(int)
    array([1, 1, 1, 1, 1, 1, 0, 0, 0])
    """
    task = _Settings(
        (False, True), _pack_footprint(footprint), radius, iterations, border_value, origin, axes
    )
    return array_dispatch.apply_task(task, mask, None, out)


PackedFootprint = tuple[bytes, tuple[int, ...]]
"""The bytes and shape of a footprint, which are hashable."""


def _pack_footprint(footprint: Array) -> PackedFootprint | None:
    if footprint is None:
        return None
    cells = devices.to_host(footprint).astype(bool, copy=False)
    return cells.tobytes(), cells.shape


class _Settings(NamedTuple):
    """The unvalidated arguments of `erode`, `dilate`, `opening` or `closing`."""

    erodes: tuple[bool, ...]
    footprint: PackedFootprint | None
    radius: int
    iterations: int
    border_value: bool | int | None
    origin: int | tuple[int, int]
    axes: AxisOrAxes

    def plan(self, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[Operation, Axes]:
        axes = Axes.from_shape(shape, self.axes, name="mask")
        origin = [
            _validate_integer("origin", shift) for shift in axes.expand_setting("origin", self.origin, 0)
        ]
        iterations, border = max(_validate_integer("iterations", self.iterations), 0), self.border_value
        if border is not None and not (np.isscalar(border) and border in (0, 1)):
            raise ValueError(f"border_value must be 0, 1 or None, got {border!r}")
        steps = footprints.build_footprint_steps(
            self._build_footprint(len(axes.spanned)), self.erodes, (origin[0], origin[1])
        )

        # `border_value` affects an erosion if it is 0, and a dilation if it is 1.
        border_has_effect = border is not None and any(step.erodes != border for step in steps)
        if border_has_effect or not 1 <= iterations * len(steps) <= _MAX_STEPS_PER_CALL:
            return _IteratedMorphology(steps, iterations, None if border is None else bool(border)), axes
        return Morphology(
            tuple(step for step in steps for _ in range(iterations) if step.radius_rows or step.radius_cols)
        ), axes

    def _build_footprint(self, axis_count: int) -> np.ndarray:
        """Return the footprint as a 2-D array, which has one row if `axis_count` is 1."""
        if self.footprint is None:
            radius = validate_radius("radius", self.radius)
            return footprints.build_disc(radius) if axis_count == 2 else np.ones((1, 2 * radius + 1), bool)
        cells, shape = self.footprint
        if len(shape) != axis_count:
            hint = (
                "name the axes that it spans with axes=" if shape else "for a disc, pass radius= by keyword"
            )
            raise ValueError(f"footprint must be a {axis_count}-D array, got shape {shape}; {hint}")
        return np.frombuffer(cells, bool).reshape(shape if axis_count == 2 else (1, *shape))


def _validate_integer(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


@dataclass(frozen=True)
class _IteratedMorphology:
    """Morphology in several kernel calls, for an effective `border_value` or many iterations."""

    steps: Steps
    iterations: int
    """The iteration count of each step; 0 iterates until convergence."""
    border: bool | None
    result_type = np.dtype(bool)
    pixel_format = None

    @property
    def halo(self) -> tuple[int, int] | None:
        rows, cols = footprints.get_halo(self.steps)
        return (rows * self.iterations, cols * self.iterations) if self.iterations else None

    def run(self, backend: Backend, image: Array, valid: Array, out: Array) -> None:
        for step in self.steps:
            image = self._repeat_step(backend, step, image, out if step is self.steps[-1] else None)
        if image is not out:
            out[...] = image

    def _repeat_step(self, backend: Backend, step: Step, mask: Array, out: Array) -> Array:
        """Return `mask` after all iterations of `step`. The result is `out` if one kernel call suffices."""
        border_has_effect = self.border is not None and step.erodes != self.border
        # After this many steps a change has crossed the mask. Only a footprint without its centre can need
        # more.
        crossing_steps = 2 * sum(mask.shape[1:]) * max(step.radius_rows, step.radius_cols, 1)
        max_steps, step_count, count = self.iterations or crossing_steps + 2 * _MAX_STEPS_PER_CALL, 0, 0
        while step_count < max_steps:
            # Batches of steps alternate with a single step, which tests for convergence.
            count = 1 if border_has_effect or count > 1 else min(_MAX_STEPS_PER_CALL, max_steps - step_count)
            step_count += count
            is_only_call = count == max_steps and out is not None
            previous, mask = mask, out if is_only_call else backend.empty(mask.shape, self.result_type)
            Morphology((step,) * count).run(backend, previous, None, mask)
            if border_has_effect:
                top, bottom, left, right = step.get_margins()
                height, width = mask.shape[1:]
                mask[:, :top] = mask[:, max(height - bottom, 0) :] = self.border
                mask[:, :, :left] = mask[:, :, max(width - right, 0) :] = self.border
            if (
                count == 1
                and (not self.iterations or step_count > crossing_steps)
                and bool((mask == (previous != 0)).all())
            ):
                return mask
        if not self.iterations:
            raise ValueError("the mask does not converge under this footprint; pass iterations of 1 or more")
        return mask
