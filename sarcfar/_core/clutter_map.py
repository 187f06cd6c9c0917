"""Clutter-map CFAR: each cell is compared with its own history."""

import numbers

import numpy as np

from sarcfar._base import codes
from sarcfar._base.arrays import (
    Array,
    check_broadcast,
    copy_as_dtype,
    get_array_module,
    get_numpy_dtype,
    unwrap_data_array,
)
from sarcfar._base.pixels import POWER, Nodata, PixelFormat, get_real_dtype, parse_scale, to_power
from sarcfar._core import dispatch
from sarcfar._core.backend import Backend
from sarcfar._core.clutter import Clutter, RuleSettings


class ClutterMap:
    """A detector for a sequence of frames whose clutter varies from cell to cell, but not over time.

    It keeps a recursive mean of each cell's power. The multiplier depends on the number of frames in that
    mean, so `pfa` holds from the second frame on. The first flags nothing.

    Parameters
    ----------
    pfa : float
        The probability that a clutter cell is flagged, if its power is independent between frames.
    forgetting_factor : float
        The weight of the newest frame in the mean, from 0.001 to 1. Frame n has at least the weight 1 / n.
    looks : float
        The number of looks, or of pulses or antennas whose power is summed in a cell.
    scale, nodata
        As for `cfar`.

    Examples
    --------
    >>> import numpy as np
    >>> import sarcfar
    >>> frames = np.random.default_rng(0).exponential([1, 1000, 1], size=(30, 3))
    >>> frames[-1, 2] = 100
    >>> clutter_map = sarcfar.ClutterMap(pfa=1e-6, scale="power")
    >>> np.argwhere([clutter_map.detect_frame(frame) for frame in frames])
    array([[29,  2]])
    """

    def __init__(
        self,
        *,
        pfa: float = 1e-6,
        forgetting_factor: float = 0.1,
        looks: float = 1,
        scale: str | None = None,
        nodata: Nodata = "auto",
    ) -> None:
        from sarcfar._core.clutter.levels import compute_recursive_multipliers  # This imports SciPy.

        if not (isinstance(forgetting_factor, numbers.Real) and 0.001 <= float(forgetting_factor) <= 1):
            raise ValueError(f"forgetting_factor must be between 0.001 and 1, got {forgetting_factor!r}")
        pfa = RuleSettings.from_arguments("ca", "rayleigh", pfa, 1, None).pfa
        table = compute_recursive_multipliers(float(forgetting_factor), pfa, Clutter.from_looks(looks).looks)
        # By the number of frames in a cell's mean: its multiplier, and the weight of the next frame.
        weights = np.maximum(1 / np.arange(1, len(table) + 1), forgetting_factor)
        self._host_tables: np.ndarray = np.stack([table, weights])
        self._scale: str | None = None if scale is None else parse_scale(scale)
        self._nodata: Nodata = nodata
        self.reset_history()

    def reset_history(self) -> None:
        """Discard all frames. The next one may have another shape, array type or device."""
        self._levels: Array = None
        self._counts: Array = None
        self._tables: Array = None
        self._layout: tuple[object, ...] | None = None

    @property
    def clutter_power(self) -> Array:
        """A copy of each cell's mean power: NaN before its first valid value, and None before any frame."""
        if self._levels is None:
            return None
        power = get_array_module(self._levels).where(self._counts > 0, self._levels, np.nan)
        if self._layout is not None and self._layout[1] == "torch" and type(power) is np.ndarray:
            import torch

            return torch.from_numpy(power)
        return power

    def detect_frame(self, frame: Array, *, valid: Array = None) -> Array:
        """Flag the cells of `frame` that exceed their thresholds, and then add the frame to the map.

        Parameters
        ----------
        frame : array
            NumPy, CuPy, torch or xarray, with any number of axes. Its shape, array type and device are those
            of the first frame. On a GPU, later calls do not synchronize.
        valid : bool array, optional
            As for `cfar`. An invalid cell is not flagged, and keeps its history.

        Returns
        -------
        bool array
            Of `frame`'s array type and shape, and on its device.
        """
        data, valid = unwrap_data_array(frame, valid)
        backend = dispatch.select_backend(data)
        with backend.active():
            pixels = backend.adopt(data)
            dtype, shape = backend.dtype(pixels), tuple(pixels.shape)
            pixel_format = PixelFormat.from_dtype(dtype, self._scale, self._nodata)
            if valid is not None:
                check_broadcast(tuple(valid.shape), shape)
                valid = backend.broadcast(backend.adopt(valid), shape)
            if isinstance(data, np.ma.MaskedArray):
                valid = ~np.ma.getmaskarray(data) & (True if valid is None else valid)
            layout = shape, get_array_module(data).__name__, str(getattr(data, "device", "cpu"))
            if self._layout is None:
                self._allocate_state(backend, shape, get_real_dtype(dtype))
                self._layout = layout
            elif layout != self._layout:
                raise ValueError(
                    f"frame has the shape, library and device {layout}, but the map has {self._layout}; "
                    "call reset_history() first"
                )
            update_map = self._update_on_host if type(pixels) is np.ndarray else self._update_on_device
            mask = backend.like(update_map(pixels, pixel_format, valid), data)
        return mask if data is frame else type(frame)(mask, frame.coords, frame.dims, frame.name)

    def _allocate_state(self, backend: Backend, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._tables = backend.adopt(self._host_tables.clip(None, np.finfo(dtype).max).astype(dtype))
        self._levels = backend.empty(shape, dtype)
        self._counts = backend.empty(shape, np.dtype(np.int16))
        self._levels[...] = self._counts[...] = 0

    def _update_on_host(self, pixels: np.ndarray, pixel_format: PixelFormat, valid: Array) -> np.ndarray:
        from sarcfar._core.cpu import clutter_map_kernel  # This imports Numba.

        is_direct = pixels.dtype in clutter_map_kernel.PIXEL_TYPES and pixel_format.scale != codes.DB
        pixels = pixels.reshape(-1)
        if valid is not None or not is_direct or pixel_format.complex_nodata is not None:
            valid = None if valid is None else valid.reshape(-1)
            pixels, pixel_format = to_power(pixels, pixel_format, valid, self._levels.dtype), POWER
        mask = np.empty(self._levels.shape, bool)
        state = self._levels.reshape(-1), self._counts.reshape(-1), mask.reshape(-1)
        nodata = np.nan if pixel_format.nodata is None else pixel_format.nodata
        is_amplitude = pixel_format.scale == codes.AMPLITUDE
        clutter_map_kernel.update_map(
            np.ascontiguousarray(pixels), is_amplitude, nodata, self._tables, *state
        )
        return mask

    def _update_on_device(self, pixels: Array, pixel_format: PixelFormat, valid: Array) -> Array:
        """Update the state in place, so that a CUDA graph can replay the call."""
        library, counts = get_array_module(pixels), copy_as_dtype(self._counts, np.dtype(np.int32))
        power = to_power(pixels, pixel_format, valid, get_numpy_dtype(self._levels))
        is_valid = library.isfinite(power)
        mask = is_valid & (power > self._tables[0][counts] * self._levels)
        weights = self._tables[1][counts]
        self._levels[...] = library.where(
            is_valid, self._levels * (1 - weights) + power * weights, self._levels
        )
        self._counts += is_valid & (counts < self._tables.shape[1] - 1)
        return mask
