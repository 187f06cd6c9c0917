"""The network input of `prepare` for one image, written by Numba into the CPU kernels' layout."""

import numpy as np

import sarcfar
from oeyolo._preprocessing import resample
from oeyolo._preprocessing.network_input import MAX_NODATA_FRACTION
from oeyolo._spec import Spec
from sarcfar.support import Pair
from sarcfar.support.kernels import compile_kernel


def write_input(image: np.ndarray, size: Pair, spec: Spec, input_map: np.ndarray) -> None:
    """Fill the zeroed, bordered `input_map` with the bands at `size`, from 0 to 1, then their masks."""
    architecture = spec.architecture
    for band_index, levels in enumerate(image.reshape(-1, *image.shape[-2:])):
        levels = _to_read_only(levels if levels.shape == size else _resize_levels(levels, size))
        _write_channel(levels, np.float32(255), input_map, band_index)
        if architecture.mcfar:
            mask = sarcfar.mcfar(levels, scale="amplitude", **spec.mcfar).view(np.uint8)
            _write_channel(_to_read_only(mask), np.float32(1), input_map, architecture.bands + band_index)


def _resize_levels(levels: np.ndarray, size: Pair) -> np.ndarray:
    filters = (
        *resample.compute_area_filter(levels.shape[0], size[0]),
        *resample.compute_area_filter(levels.shape[1], size[1]),
    )
    resized, is_8_bit = np.empty(size, levels.dtype), levels.dtype == np.uint8
    _apply_separable_filter(_to_read_only(levels), *filters, is_8_bit, resized)
    if not (is_8_bit or levels.all()):
        _apply_separable_filter(
            _to_read_only((levels == 0).astype(np.float32)), *filters, False, gaps := np.empty_like(resized)
        )
        resized[gaps > MAX_NODATA_FRACTION] = 0
    return resized


def _to_read_only(array: np.ndarray) -> np.ndarray:
    """Numba compiles a kernel again for each memory layout, and for writable and read-only arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@compile_kernel
def _apply_separable_filter(
    levels: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    is_integer: bool,
    out: np.ndarray,
) -> None:
    """Each row of `out` comes from a weighted sum of `rows`, and each pixel from one of its `columns`."""
    line, sums = np.empty(levels.shape[1], np.float32), np.empty(out.shape[1], np.float32)
    for i in range(len(out)):
        line.fill(0)
        sums.fill(0)
        for tap in range(len(rows)):
            source, weight = levels[rows[tap, i]], row_weights[tap, i]
            for j in range(len(line)):
                line[j] += weight * np.float32(source[j])
        for tap in range(len(columns)):
            for j in range(len(sums)):
                sums[j] += column_weights[tap, j] * line[columns[tap, j]]
        for j in range(len(sums)):
            out[i, j] = np.rint(sums[j]) if is_integer else sums[j]


@compile_kernel
def _write_channel(plane: np.ndarray, white: float, input_map: np.ndarray, channel: int) -> None:
    line = np.empty(plane.shape[1], np.float32)
    for i in range(len(plane)):
        for j in range(len(line)):
            line[j] = np.float32(plane[i, j]) / white
        for j in range(len(line)):
            input_map[i + 1, j + 1, channel] = line[j]
