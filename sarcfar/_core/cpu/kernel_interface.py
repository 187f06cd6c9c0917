"""The boundary between Python and the CPU kernels: their decorator, and the argument types they share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sarcfar._base import codes
from sarcfar._base.jit import compile_strided_kernel

_SOURCES = Path(__file__).parent, Path(codes.__file__)

Bounds = tuple[float, float, float, float]
"""`Rule.bounds`."""

RingTuple = tuple[int, int, int, int]
"""A `Ring` as a plain tuple, which Numba unboxes faster."""


def compile_cpu_kernel(*, readonly_count: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile an entry point whose first `readonly_count` arguments may be read-only."""
    return functools.partial(compile_strided_kernel, readonly_count=readonly_count, sources=_SOURCES)
