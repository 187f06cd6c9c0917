"""Integral images and box sums."""

from typing import NamedTuple

import numpy as np

from sarcfar._base.arrays import Array
from sarcfar._core import array_dispatch
from sarcfar._core.axes import Axes
from sarcfar._core.operations import Sums
from sarcfar._core.torch.tracing import register_torch_operator
from sarcfar._core.window import Cells, validate_radius_pair


class _SumSettings(NamedTuple):
    radius: tuple[int, int] | None

    def plan(self, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[Sums, Axes]:
        return Sums.from_dtype(self.radius, dtype), Axes.from_last_two(shape)


@register_torch_operator
def integral_image(image: Array) -> Array:
    """Return, at each pixel, the sum of all pixels above and to the left of it, itself included.

    Parameters
    ----------
    image : (..., H, W) array
        Leading axes are a batch.

    Returns
    -------
    (..., H, W) array
        int64 for integers (uint64 for uint64), float64 for floats and complex128 for complex values;
        of `image`'s array type and on its device.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> sarcfar.integral_image(np.ones((2, 3), "uint8"))
    array([[1, 2, 3],
           [2, 4, 6]])
    """
    return array_dispatch.apply_task(_SumSettings(None), image)


@register_torch_operator
def window_sum(image: Array, radius: Cells) -> Array:
    """Return the sum of the box around each pixel, clipped at the border.

    Nothing is subtracted, so a NaN or a huge value changes only the boxes that contain it.

    Parameters
    ----------
    image : (..., H, W) array
        Leading axes are a batch.
    radius : int or (rows, cols)
        The box's half-width, at most 1024.

    Returns
    -------
    (..., H, W) array
        Of the dtypes that `integral_image` returns.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> sarcfar.window_sum(np.ones((2, 3), "uint8"), 1)
    array([[4, 6, 4],
           [4, 6, 4]])
    """
    return array_dispatch.apply_task(_SumSettings(validate_radius_pair("radius", radius)), image)
