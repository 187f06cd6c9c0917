"""Morphology on masks packed 64 pixels per word.

A stack of masks is stored in one flat array, with gaps between rows and between images at least as wide as
any footprint. A neighbour offset is then the same bit shift of that array for every pixel.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sarcfar._base.jit import compile_allocation_free, compile_inline
from sarcfar._base.scratch import allocate_aligned_zeros, get_scratch_buffer
from sarcfar._core.cpu.kernel_interface import compile_cpu_kernel
from sarcfar._core.cpu.simd import (
    BLOCK,
    LANES,
    Lanes,
    cast,
    load,
    load_block_bits,
    load_block_within,
    prefetch,
    store,
    store_bits,
    store_within,
)
from sarcfar._core.footprints import Steps

_PREFETCH_ROWS = 4  # the hardware does not prefetch across the gaps between the rows of a tile
_MAX_TAPS = 5  # neighbour offsets per pass

# Pass types: overwrite the source in place, initialize or accumulate into the result, or end the step.
_GROW, _START, _ADD, _END, _ADD_AND_END = range(5)


MaskWorkspace = tuple[NDArray[np.uint8], NDArray[np.uint64], NDArray[np.uint64], int, NDArray[np.int64]]
"""Two stacks (the first is the input), the same as flat arrays, and the last three `MaskLayout` fields."""


class MaskLayout(NamedTuple):
    """The layout of a stack of masks in the flat array, and the passes that implement its steps."""

    shape: tuple[int, int, int]
    """Images, rows and bytes, gaps included."""
    strides: tuple[int, ...]
    """In bytes: of the two flat arrays, and of the shape's axes."""
    margin: int
    """Words before and after the stack."""
    pixel_bits: NDArray[np.uint64]
    """The flat array with the bits of all pixels set, and those of the gaps clear."""
    passes: NDArray[np.int64]
    """One row per pass: its type, whether an ending pass inverts, the tap count and the offsets in bits."""

    def get_workspace(self) -> MaskWorkspace:
        """Return this thread's buffers for this layout."""
        buffers = get_scratch_buffer("bits", (2, len(self.pixel_bits)), np.uint64)
        stacks = np.ndarray((2, *self.shape), np.uint8, buffers, 8 * self.margin, self.strides)
        return stacks, buffers, self.pixel_bits, self.margin, self.passes


@functools.lru_cache(maxsize=64)
def plan_layout(count: int, height: int, width: int, steps: Steps) -> MaskLayout:
    """Plan the layout of `count` masks for `steps`."""
    gap_rows, gap_cols = max([0, *(s.radius_rows for s in steps)]), max([0, *(s.radius_cols for s in steps)])
    words = -(-(width + gap_cols) // 64)
    margin = -(-((gap_rows + 2) * words + 2 * LANES) // LANES) * LANES
    size = -(-count * (height + gap_rows) * words // LANES) * LANES

    pixel_bits = allocate_aligned_zeros((size + 2 * margin,), np.uint64)
    shape = count, height + gap_rows, 8 * words
    stack = np.ndarray(shape, np.uint8, pixel_bits, 8 * margin)
    stack[:, :height] = np.packbits(np.arange(64 * words) < width, bitorder="little")
    return MaskLayout(
        shape, (pixel_bits.nbytes, *stack.strides), margin, pixel_bits, _plan_passes(steps, 64 * words)
    )


def _plan_passes(steps: Steps, pitch: int) -> NDArray[np.int64]:
    """Erosion is dilation of the complement. A run of n cells is one tap of a mask dilated to width n."""
    erodes = [*(step.erodes for step in steps), False]
    passes = [(_END, erodes[0], [0])]
    for index, step in enumerate(steps):
        runs = step.runs
        if sum(length for _, _, length in runs) <= _MAX_TAPS:
            runs = tuple((row, col + k, 1) for row, col, length in runs for k in range(length))
        run_width, started = 1, False
        for length, group in itertools.groupby(runs, key=lambda run: run[2]):
            while run_width < length:
                offsets = sorted({min(k * run_width, length - run_width) for k in range(_MAX_TAPS - 1)})
                passes.append((_GROW, False, offsets))
                run_width += offsets[-1]
            offsets = [row * pitch + col for row, col, _ in group]
            for first in range(0, len(offsets), _MAX_TAPS):
                passes.append((_ADD if started else _START, False, offsets[first : first + _MAX_TAPS]))
                started = True
        pass_type, _, offsets = passes.pop()
        passes.append(
            (_ADD_AND_END if pass_type == _ADD else _END, erodes[index] != erodes[index + 1], offsets)
        )
    return np.array(
        [
            [pass_type, inverts, len(tap_offsets), *tap_offsets, *[0] * (_MAX_TAPS - len(tap_offsets))]
            for pass_type, inverts, tap_offsets in passes
        ]
    )


@compile_inline
def _load_shifted(words: np.ndarray, word: int, offset: int) -> Lanes:
    word, shift = word + (offset >> 6), offset & 63
    if shift == 0:
        return load(words, word)
    return (load(words, word) >> shift) | (load(words, word + 1) << (64 - shift))


@compile_allocation_free
def _run_passes(buffers: np.ndarray, pixel_bits: np.ndarray, margin: int, passes: np.ndarray) -> int:
    """Apply `passes` to the masks in ``buffers[0]``, and return the index of the result's buffer."""
    current, end = 0, len(pixel_bits) - margin
    for index in range(len(passes)):
        pass_row = passes[index]
        pass_type, invert_mask, tap_count = pass_row[0], -pass_row[1], pass_row[2]
        a, b, c, d, e = pass_row[3], pass_row[4], pass_row[5], pass_row[6], pass_row[7]
        source, target = buffers[current], buffers[current if pass_type == _GROW else 1 - current]
        for word in range(0 if pass_type == _GROW else margin, end, LANES):
            combined = _load_shifted(source, word, a)
            if tap_count > 1:
                combined |= _load_shifted(source, word, b)
            if tap_count > 2:
                combined |= _load_shifted(source, word, c)
            if tap_count > 3:
                combined |= _load_shifted(source, word, d)
            if tap_count > 4:
                combined |= _load_shifted(source, word, e)
            if pass_type in (_ADD, _ADD_AND_END):
                combined |= load(target, word)
            store(
                target,
                word,
                (combined ^ invert_mask) & load(pixel_bits, word) if pass_type >= _END else combined,
            )
        if pass_type >= _END:
            for word in range(0, margin, LANES):
                store(target, word, cast(0, target))
                store(target, end + word, cast(0, target))
            current = 1 - current
    return current


@compile_allocation_free
def _pack_masks(masks: np.ndarray, bits: np.ndarray) -> None:
    """Set a bit for each non-zero byte."""
    count, height, width = masks.shape
    for image in range(count):
        for y in range(height):
            source, row = masks[image, y], bits[image, y]
            for x in range(0, width, BLOCK):
                store_bits(row, x, load_block_within(source, x, width) != 0)


@compile_allocation_free
def _unpack_masks(bits: np.ndarray, valid: np.ndarray, left: int, out: np.ndarray) -> None:
    """Write a byte for each bit from column `left` on, which is a multiple of 8; invalid pixels get 0."""
    count, height, width = out.shape
    for image in range(count):
        for y in range(height):
            row, valid_row, target = bits[image, y], valid[image, y], out[image, y]
            prefetch_row = out[image, min(y + _PREFETCH_ROWS, height - 1)]
            for x in range(0, width, BLOCK):
                prefetch(prefetch_row, x)
                store_within(
                    target,
                    x,
                    cast(load_block_bits(row, left + x) & load_block_bits(valid_row, left + x), out),
                    width,
                )


@compile_inline
def apply_steps(workspace: MaskWorkspace, top: int, left: int, valid: np.ndarray, out: np.ndarray) -> None:
    """Apply the morphology steps, and write the `valid` pixels from (`top`, `left`) on to `out`."""
    stacks, buffers, pixel_bits, margin, passes = workspace
    result = _run_passes(buffers, pixel_bits, margin, passes)
    _unpack_masks(stacks[result, :, top:], valid, left, out)


@compile_cpu_kernel(readonly_count=0)
def write_detections(
    workspace: MaskWorkspace, top: int, left: int, valid: np.ndarray, out: np.ndarray
) -> None:
    """The Python entry point of `apply_steps`."""
    apply_steps(workspace, top, left, valid, out)


@compile_cpu_kernel(readonly_count=1)
def write_morphology(
    masks: np.ndarray, workspace: MaskWorkspace, top: int, left: int, out: np.ndarray
) -> None:
    """Apply the steps to the non-zero bytes, and write the result from (`top`, `left`) on to `out`."""
    stacks, buffers, pixel_bits, margin, passes = workspace
    _pack_masks(masks, stacks[0])
    result = stacks[_run_passes(buffers, pixel_bits, margin, passes), :, top:]
    _unpack_masks(result, result, left, out)
