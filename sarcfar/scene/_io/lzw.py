"""Incremental decoding of TIFF LZW. GDAL and libtiff buffer a whole strip, which may be a whole scene."""

from __future__ import annotations

import copy

import numpy as np

from sarcfar._base.jit import compile_kernel
from sarcfar.scene._io.decompression import ByteRange

_CLEAR, _END, _FIRST_FREE_CODE, _TABLE_SIZE = 256, 257, 258, 4096
_MAX_RUN_BYTES = _TABLE_SIZE * _TABLE_SIZE
"""The maximum number of bytes decoded between two Clear codes."""


class LzwDecoder:
    """A `Decoder` that resumes only at Clear codes, so its state is just a position in the stream."""

    def __init__(self, compressed: ByteRange) -> None:
        self._compressed, self._bit_offset, self._skip_bytes = compressed, 0, 0

    def read(self, count: int) -> bytes:
        min_size = self._skip_bytes + count
        # A code has at most 12 bits and decodes to at least one byte.
        compressed = self._compressed.read_bytes(self._bit_offset // 8, min_size * 3 // 2 + 4 * _TABLE_SIZE)
        out = np.empty(min_size + _TABLE_SIZE, np.uint8)
        output_size, cleared_bit, cleared_offset = _decode_lzw(
            np.frombuffer(compressed, np.uint8), self._bit_offset % 8, out, min_size
        )
        if output_size < 0 or min_size - cleared_offset > _MAX_RUN_BYTES:
            raise ValueError("invalid LZW code sequence")
        data = out[self._skip_bytes : min(output_size, min_size)].tobytes()
        self._bit_offset, self._skip_bytes = (
            self._bit_offset // 8 * 8 + cleared_bit,
            min_size - cleared_offset,
        )
        return data

    def create_checkpoint(self) -> LzwDecoder:
        return copy.copy(self)


@compile_kernel
def _decode_lzw(
    compressed: np.ndarray, bit_offset: int, out: np.ndarray, min_size: int
) -> tuple[int, int, int]:
    """Decode at least `min_size` bytes into `out`, starting at `bit_offset` with an empty table.

    Returns the decoded size, or -1 for an invalid code, and the input bit and output byte offsets of the last
    table reset. Each table entry is a (start, length) range of `out`.
    """
    starts, lengths = np.zeros(_TABLE_SIZE, np.int64), np.zeros(_TABLE_SIZE, np.int64)
    output_size, cleared_bit, cleared_offset = 0, bit_offset, 0
    next_code, code_width, previous_length = _FIRST_FREE_CODE, 9, 0
    while output_size < min_size and bit_offset + code_width <= 8 * compressed.size:
        byte_index = bit_offset >> 3
        three_bytes = np.int64(compressed[byte_index]) << 16 | np.int64(compressed[byte_index + 1]) << 8
        if byte_index + 2 < compressed.size:
            three_bytes |= np.int64(compressed[byte_index + 2])
        code = three_bytes >> (24 - code_width - (bit_offset & 7)) & ((1 << code_width) - 1)
        bit_offset += code_width
        if code == _END:
            break
        if code == _CLEAR:
            next_code, code_width, previous_length = _FIRST_FREE_CODE, 9, 0
            cleared_bit, cleared_offset = bit_offset, output_size
            continue
        if previous_length and next_code < _TABLE_SIZE:  # the previous string, and the first byte of this one
            starts[next_code], lengths[next_code] = output_size - previous_length, previous_length + 1
            next_code += 1
            if next_code + 1 == 1 << code_width and code_width < 12:
                code_width += 1
        if code < _CLEAR:
            out[output_size] = code
            previous_length = 1
        elif code < next_code:
            previous_length = lengths[code]
            for k in range(previous_length):
                out[output_size + k] = out[starts[code] + k]
        else:
            return -1, 0, 0
        output_size += previous_length
    return output_size, cleared_bit, cleared_offset
