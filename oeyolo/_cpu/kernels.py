"""The convolutions, and the loop in which threads share them.

A map is float32 memory for (rows + 2, columns + 2, channels): its pixels inside a border of zeros, so that no
kernel tests for an edge. Kernels work on whole groups of pixels, and may read `count_overread` floats past a
map's end; results from those are never stored. Output channels are padded to whole vectors.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import cgutils

from sarcfar.support.kernels import (
    compile_inline,
    compile_kernel,
    intrinsic,
    multiply_add,
    simd,
    store,
    where,
)

LANES = simd.WORDS
"""The float32 lanes of a vector register."""
load, load_two = simd.load_words, simd.load_half_block

type Vector = Any

GROUP = 8
"""The pixels, or tiles, that are multiplied at a time. Their sums stay in registers."""

REPLACE, ADD, ADD_ENLARGED = range(3)
"""How a result is written to the target map. The last adds each pixel to 2 x 2 pixels of a larger map."""

_FIELDS = (
    "source rows columns inputs weights bias outputs width side stride has_relu is_winograd target mode parts"
)
STEP = np.dtype([(name, np.int64) for name in _FIELDS.split()])
"""One convolution. `source`, `target`, `weights` and `bias` are offsets, and `rows` and `columns` are the
source's. Weights are (outputs / `width`, side, side, inputs, `width`), with a side of 4 if `is_winograd`.
The output's rows are divided into `parts` for the threads."""

WINOGRAD = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
"""Transforms three weights into the four that multiply a tile (Lavin and Gray, CVPR 2016)."""

_MAX_SPIN_COUNT = 1 << 19  # polls of a counter, about a millisecond in total


def count_overread(columns: int, channels: int) -> int:
    return (columns + 2 + 2 * GROUP) * channels


def choose_group_width(outputs: int) -> int:
    """Return the output channels per multiplication. Only AVX-512 has registers for two vectors of them."""
    return 2 * LANES if LANES == 16 and outputs % (2 * LANES) == 0 else LANES


def count_workspace(inputs: int) -> int:
    """Return the workspace size, in floats, of a convolution with `inputs` input channels."""
    return 16 * (GROUP * 2 * LANES + GROUP * inputs + LANES)


def _run_steps(
    steps: np.ndarray,
    maps: np.ndarray,
    parameters: np.ndarray,
    counters: np.ndarray,
    workspace: np.ndarray,
    thread: int,
) -> None:
    """Run the parts of each step that no other thread has claimed. Many threads may call this at once.

    `parameters` holds all weights and biases. `counters` start at 0; a step's row counts its completed parts,
    and then flags each claimed part. A thread starts on the part of its index, whose source is in its cache.
    It returns after `_MAX_SPIN_COUNT` polls, so that no thread spins on a busy machine; the thread that it
    waited for continues.
    """
    for index in range(len(steps)):
        step, counts = steps[index], counters[index]
        rows, parts = step["rows"] // step["stride"], step["parts"]
        source, target = maps[step["source"] :], maps[step["target"] :]
        weights, bias = parameters[step["weights"] :], parameters[step["bias"] :]
        for attempt in range(parts):
            part = (thread + attempt) % parts
            if _fetch_and_add(counts, 1 + part, 1):
                continue
            first = rows * part // parts // 2 * 2
            stop = rows if part + 1 == parts else rows * (part + 1) // parts // 2 * 2
            if step["is_winograd"]:
                _convolve_tiles(step, source, weights, bias, target, workspace, first, stop)
            else:
                _convolve_direct(step, source, weights, bias, target, workspace, first, stop)
            if step["mode"] == REPLACE:
                _clear_border(target, rows, step["columns"] // step["stride"], step["outputs"], first, stop)
            _fetch_and_add(counts, 0, 1)
        for _ in range(_MAX_SPIN_COUNT):
            if _fetch_and_add(counts, 0, 0) == parts:
                break
        else:
            return


run_steps = compile_kernel(_run_steps, sources=(Path(simd.__file__),), _nrt=False)


@intrinsic
def _fetch_and_add(_: object, counters: Any, index: Any, amount: Any) -> Any:
    """Atomically add to a counter and return its previous value, with acquire-release ordering."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", cgutils.gep(builder, data, arguments[1]), arguments[2], "acq_rel")

    return numba.int64(counters, numba.int64, numba.int64), generate_ir


@compile_inline
def _convolve_direct(
    step: np.void,
    source: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    target: np.ndarray,
    workspace: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """Convolve directly, for the output's rows from `first` to `stop`."""
    inputs, outputs, width, mode = step["inputs"], step["outputs"], step["width"], step["mode"]
    side, stride, floor = step["side"], step["stride"], np.float32(0 if step["has_relu"] else -np.inf)
    columns, zoom = step["columns"] // stride, 2 if mode == ADD_ENLARGED else 1
    pitch, target_pitch = (step["columns"] + 2) * inputs, (zoom * columns + 2) * outputs
    layout = (stride * inputs, side, pitch, side * inputs)
    for row in range(first, stop):
        for column in range(0, columns, GROUP):
            start = (row * stride + 1 - side // 2) * pitch + (column * stride + 1 - side // 2) * inputs
            for output in range(0, outputs, LANES):
                lane = output & (width - 1)
                if not lane:
                    _multiply_group(
                        width, source, start, layout, weights, output * side * side * inputs, workspace, 0
                    )
                for k in range(min(GROUP, columns - column)):
                    value = load(workspace, k * width + lane) + load(bias, output)
                    offset = (zoom * row + 1) * target_pitch + (zoom * (column + k) + 1) * outputs + output
                    _store_output(target, offset, value, floor, mode)
                    if mode == ADD_ENLARGED:
                        _store_output(target, offset + outputs, value, floor, ADD)
                        _store_output(target, offset + target_pitch, value, floor, ADD)
                        _store_output(target, offset + target_pitch + outputs, value, floor, ADD)


@compile_inline
def _convolve_tiles(
    step: np.void,
    source: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    target: np.ndarray,
    workspace: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """A 3 x 3 convolution and ReLU by Winograd's method, for the rows from `first`, which is even, to `stop`.

    A tile of 2 x 2 outputs takes 16 multiplications in place of 36: its 4 x 4 inputs become 16 terms, which
    are sums and differences; each is multiplied by its weights; and the products are summed again.
    """
    inputs, outputs, width, mode = step["inputs"], step["outputs"], step["width"], step["mode"]
    rows, columns, floor = step["rows"], step["columns"], np.float32(0)
    pitch, target_pitch = (columns + 2) * inputs, (columns + 2) * outputs
    # `workspace` holds the 16 products of each tile of a group, and after them its 16 terms.
    product_pitch, terms, term_pitch = GROUP * width, 16 * GROUP * width, GROUP * inputs + LANES
    across = (columns + 1) // 2
    tiles = (stop + 1) // 2 * across
    for group in range(first // 2 * across, tiles, GROUP):
        count, corner = min(GROUP, tiles - group), (2 * (group // across), 2 * (group % across))
        row, column = corner
        for k in range(count):
            for channel in range(0, inputs, LANES):
                start = row * pitch + column * inputs + channel
                _write_terms(
                    source, start, pitch, inputs, workspace, terms + k * inputs + channel, term_pitch
                )
            row, column = (row, column + 2) if column + 2 < columns else (row + 2, 0)
        for output in range(0, outputs, LANES):
            lane = output & (width - 1)
            for term in range(0 if lane else 16):
                start, first_weight = terms + term * term_pitch, (16 * output + term * width) * inputs
                _multiply_group(
                    width,
                    workspace,
                    start,
                    (inputs, 1, 0, inputs),
                    weights,
                    first_weight,
                    workspace,
                    term * product_pitch,
                )
            row, column = corner
            for k in range(count):
                upper, lower = _compute_output_tile(
                    workspace, k * width + lane, product_pitch, load(bias, output)
                )
                offset = (row + 1) * target_pitch + (column + 1) * outputs + output
                has_right, has_lower = column + 1 < columns, row + 1 < rows
                _store_output(target, offset, upper[0], floor, mode)
                if has_right:
                    _store_output(target, offset + outputs, upper[1], floor, mode)
                if has_lower:
                    _store_output(target, offset + target_pitch, lower[0], floor, mode)
                if has_lower and has_right:
                    _store_output(target, offset + target_pitch + outputs, lower[1], floor, mode)
                row, column = (row, column + 2) if column + 2 < columns else (row + 2, 0)


def _make_group_multiplier(load_weights: Callable[..., Vector], width: int) -> Callable[..., None]:
    @compile_inline
    def multiply_group(
        source: np.ndarray,
        start: int,
        layout: tuple[int, int, int, int],
        weights: np.ndarray,
        first_weight: int,
        sums: np.ndarray,
        first_sum: int,
    ) -> None:
        """Write `width` sums of products for each of a `GROUP` of pixels.

        By `layout`, the pixels lie `pitch` apart, and the values of each are `runs` of `length`.
        """
        pitch, runs, run_pitch, length = layout
        any_vector = load_weights(weights, 0)
        a = b = c = d = e = f = g = h = any_vector - any_vector
        for run in range(runs):
            for k in range(length):
                offset = start + run * run_pitch + k
                weight = load_weights(weights, first_weight + (run * length + k) * width)
                a = multiply_add(weight, source[np.uint64(offset)], a)
                b = multiply_add(weight, source[np.uint64(offset + pitch)], b)
                c = multiply_add(weight, source[np.uint64(offset + 2 * pitch)], c)
                d = multiply_add(weight, source[np.uint64(offset + 3 * pitch)], d)
                e = multiply_add(weight, source[np.uint64(offset + 4 * pitch)], e)
                f = multiply_add(weight, source[np.uint64(offset + 5 * pitch)], f)
                g = multiply_add(weight, source[np.uint64(offset + 6 * pitch)], g)
                h = multiply_add(weight, source[np.uint64(offset + 7 * pitch)], h)
        accumulators = (a, b, c, d, e, f, g, h)
        for pixel in range(GROUP):
            store(sums, first_sum + pixel * width, accumulators[pixel])

    return multiply_group


_multiply_one_vector, _multiply_two_vectors = (
    _make_group_multiplier(load, LANES),
    _make_group_multiplier(load_two, 2 * LANES),
)


@compile_inline
def _multiply_group(width: int, *arguments: Any) -> None:
    if width == LANES:
        _multiply_one_vector(*arguments)
    else:
        _multiply_two_vectors(*arguments)


@compile_inline
def _write_terms(
    source: np.ndarray, start: int, pitch: int, step: int, terms: np.ndarray, first: int, term_pitch: int
) -> None:
    """Write the 16 terms of the 4 x 4 pixels from `start`: each row's four, combined down the columns."""
    top, upper = _compute_row_terms(source, start, step), _compute_row_terms(source, start + pitch, step)
    lower, bottom = (
        _compute_row_terms(source, start + 2 * pitch, step),
        _compute_row_terms(source, start + 3 * pitch, step),
    )
    for k in range(4):
        store(terms, first + k * term_pitch, top[k] - lower[k])
        store(terms, first + (4 + k) * term_pitch, upper[k] + lower[k])
        store(terms, first + (8 + k) * term_pitch, lower[k] - upper[k])
        store(terms, first + (12 + k) * term_pitch, upper[k] - bottom[k])


@compile_inline
def _compute_row_terms(source: np.ndarray, start: int, step: int) -> tuple[Vector, Vector, Vector, Vector]:
    a, b = load(source, start), load(source, start + step)
    c, d = load(source, start + 2 * step), load(source, start + 3 * step)
    return a - c, b + c, c - b, b - d


@compile_inline
def _compute_output_tile(
    products: np.ndarray, first: int, step: int, bias: Vector
) -> tuple[tuple[Vector, Vector], ...]:
    """A tile's two rows of outputs, from its 16 products."""
    top, upper = _compute_row_sums(products, first, step), _compute_row_sums(products, first + 4 * step, step)
    lower, bottom = (
        _compute_row_sums(products, first + 8 * step, step),
        _compute_row_sums(products, first + 12 * step, step),
    )
    left, right = upper[0] + bias, upper[1] + bias
    first_row = top[0] + left + lower[0], top[1] + right + lower[1]
    return first_row, (left - lower[0] - bottom[0], right - lower[1] - bottom[1])


@compile_inline
def _compute_row_sums(products: np.ndarray, first: int, step: int) -> tuple[Vector, Vector]:
    a, b = load(products, first), load(products, first + step)
    c, d = load(products, first + 2 * step), load(products, first + 3 * step)
    return a + b + c, b - c - d


@compile_inline
def _store_output(target: np.ndarray, offset: int, value: Vector, floor: np.float32, mode: int) -> None:
    """Store or add a vector, after its activation: ReLU if `floor` is 0."""
    value = where(value > floor, value, floor)
    store(target, offset, value if mode == REPLACE else value + load(target, offset))


@compile_inline
def _clear_border(target: np.ndarray, rows: int, columns: int, channels: int, first: int, stop: int) -> None:
    """Write the zeros that adjoin the rows from `first` to `stop`."""
    for row in range(first + (first > 0), stop + 1 + (stop == rows)):
        is_border = row == 0 or row == rows + 1
        for column in range(0, columns + 2, 1 if is_border else columns + 1):
            for channel in range(channels):
                target[np.uint64((row * (columns + 2) + column) * channels + channel)] = 0
