"""Pixel formats: which pixels are valid, and how their values convert to power.

`has_data` and `to_power` are the definitions. The kernels reimplement them for speed, and are tested against
them.
"""

import math
import numbers
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from sarcfar._base import codes
from sarcfar._base.arrays import (
    Array,
    cast_to_dtype,
    copy_as_dtype,
    fill_masked,
    get_array_module,
    get_numpy_dtype,
    is_instance,
)

SCALES = {"amplitude": codes.AMPLITUDE, "intensity": codes.INTENSITY, "db": codes.DB}

NEPERS_PER_DB = math.log(10) / 10
"""The increase of the natural logarithm of power per decibel."""

MAX_NEGATIVE_FILL = -99
"""A repeated minimum at or below this value is an undeclared fill value."""

Nodata = float | str | None


def convert_db_to_power(value_db: Array) -> Array:
    """Return ``10 ** (value_db / 10)`` for a number or a NumPy, CuPy or torch array."""
    return 10 ** (value_db / 10)


def convert_power_to_db(power: Array) -> Array:
    """Return ``10 * log10(power)`` for a number or a NumPy, CuPy or torch array. Zero gives -inf."""
    if isinstance(power, float | int) and power > 0:
        return 10 * math.log10(power)
    with np.errstate(divide="ignore"):
        return 10 * get_array_module(power).log10(power)


def parse_scale(scale: str) -> str:
    """Validate the `scale` argument, and return its key in `SCALES`."""
    name = scale.lower() if isinstance(scale, str) else ""
    name = "intensity" if name == "power" else name
    if name not in SCALES:
        raise ValueError(f"scale must be 'amplitude', 'intensity' (or 'power') or 'db', got {scale!r}")
    return name


class PixelFormat(NamedTuple):
    """An image's scale code, and its no-data value if its dtype can represent one."""

    scale: int
    nodata: float | None
    complex_nodata: float | None = None
    """Kernels see only the magnitudes of complex pixels, so a no-data value other than 0 is masked first."""

    @classmethod
    def from_dtype(cls, dtype: np.dtype, scale: str | None, nodata: Nodata) -> "PixelFormat":
        """Validate the `scale` and `nodata` arguments against the image's `dtype`."""
        if dtype.kind not in "buifc":
            raise TypeError(f"the array must hold numbers, got dtype {dtype}")
        if scale is None and (dtype.kind == "f" or (dtype.kind in "ui" and dtype.itemsize > 2)):
            raise ValueError(
                f"scale is required for a {dtype.name} image: pass scale='amplitude', 'intensity' or 'db'"
            )
        name = "amplitude" if scale is None else parse_scale(scale)
        if dtype.kind == "c" and name != "amplitude":
            raise ValueError(f"scale={scale!r} is invalid for a complex image, whose power is |z|²; omit it")
        if isinstance(nodata, str) and nodata == "auto":
            nodata = None if dtype.itemsize == 1 or name == "db" else 0
        if nodata is not None and not isinstance(nodata, numbers.Real):
            raise ValueError(f"nodata must be a real number, 'auto' or None, got {nodata!r}")
        stored = None if nodata is None else cast_to_dtype(float(nodata), dtype)
        if dtype.kind == "c" and stored:
            return cls(codes.AMPLITUDE, None, stored)
        return cls(SCALES[name], stored)


POWER = PixelFormat(codes.INTENSITY, None)
"""The format of the result of `to_power`."""


def has_data(pixels: Array, pixel_format: PixelFormat, valid: Array = None) -> Array:
    """Return the mask of the valid pixels of a NumPy, CuPy or torch array.

    A pixel is invalid if `valid` is false, or if it is masked, non-finite, the no-data value or a negative
    amplitude. There is no upper limit on finite values.
    """
    library, dtype_code = get_array_module(pixels), get_numpy_dtype(pixels).kind
    values = np.asarray(pixels) if library is np else pixels
    valid_mask = library.isfinite(values)
    for nodata in (pixel_format.nodata, pixel_format.complex_nodata):
        if nodata is not None:
            valid_mask &= values != (nodata if dtype_code in "fc" else int(nodata))
    if pixel_format.scale == codes.AMPLITUDE and dtype_code in "if":
        valid_mask &= values >= 0
    if is_instance(pixels, "numpy.ma", "MaskedArray"):
        valid_mask &= ~np.ma.getmaskarray(pixels)
    if valid is not None:
        valid_mask &= valid
    return valid_mask


def to_power(
    pixels: Array, pixel_format: PixelFormat, valid: Array = None, dtype: DTypeLike = np.float64
) -> Array:
    """Return linear power as a new array of `dtype`, with NaN where `has_data` is false.

    A negative intensity, which results from noise subtraction, becomes 0. Power that overflows `dtype`
    becomes infinity.
    """
    library, dtype_code = get_array_module(pixels), get_numpy_dtype(pixels).kind
    values = np.asarray(pixels) if library is np else pixels
    with np.errstate(over="ignore", invalid="ignore"):
        power = copy_as_dtype(abs(values) if dtype_code == "c" else values, np.dtype(dtype))
        if pixel_format.scale == codes.AMPLITUDE:
            power *= power
        elif pixel_format.scale == codes.DB:
            power *= NEPERS_PER_DB
            library.exp(power, out=power)
        elif dtype_code in "if":
            library.clip(power, 0, None, out=power)
    fill_masked(power, ~has_data(pixels, pixel_format, valid), math.nan)
    return power


def from_power(power: Array, scale: int) -> Array:
    """Convert linear `power` to the scale with the code `scale`."""
    if scale == codes.DB:
        return convert_power_to_db(power)
    return get_array_module(power).sqrt(power) if scale == codes.AMPLITUDE else power


def find_undeclared_fills(values: np.ndarray) -> tuple[float, ...]:
    """Return the undeclared fill values, such as -9999 or 3.4e38, in a sample of real pixels.

    A fill value is the finite minimum or maximum of `values`, if it is physically implausible and occurs in
    more than 1% of the sample.
    """
    values = values[np.isfinite(values)]
    if not values.size:
        return ()
    min_value, max_value = values.min().item(), values.max().item()
    candidates = [
        value for value in {min_value, max_value} if value == min_value <= MAX_NEGATIVE_FILL or value >= 1e29
    ]
    return tuple(sorted(value for value in candidates if (values == value).mean() > 0.01))


def get_real_dtype(dtype: np.dtype) -> np.dtype:
    """Return the smaller of float32 and float64 that represents values of `dtype`, or their magnitudes."""
    fits_float32 = dtype.itemsize <= {"f": 4, "c": 8}.get(dtype.kind, 2)
    return np.dtype(np.float32 if fits_float32 else np.float64)
