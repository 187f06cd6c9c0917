"""The Numba decorators, SIMD intrinsics and scratch buffers."""

from sarcfar._base.jit import compile_inline, compile_kernel
from sarcfar._base.scratch import allocate_aligned_zeros, get_scratch_buffer
from sarcfar._core.cpu import simd
from sarcfar._core.cpu.simd import intrinsic, multiply_add, store, where

__all__ = [
    "allocate_aligned_zeros",
    "compile_inline",
    "compile_kernel",
    "get_scratch_buffer",
    "intrinsic",
    "multiply_add",
    "simd",
    "store",
    "where",
]
