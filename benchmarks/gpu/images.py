"""Simulated images for the GPU's benchmarks, and graphs that take Python out of a timing."""

import functools
import math
import os

import numpy as np

from sarcfar import simulate

IS_DRY_RUN = "SARCFAR_REHEARSAL" in os.environ
"""Whether the CPU stands in for the GPU, in which case images shrink."""

SCENES = (4, 4096, 4096)
GRAPH_CALLS = 1 if IS_DRY_RUN else 5


def limit_shape(shape):
    """The shape itself, except in a dry run."""
    *batch, height, width = shape
    return (*(1 for _ in batch), min(height, 160), min(width, 528)) if IS_DRY_RUN else shape


@functools.cache
def _simulate_power(height, width):
    return simulate.sea((height, width), min(height * width // 12_000, 100)).image


def simulate_sea(shape, dtype):
    """Rayleigh amplitude with ships and no zero. One simulated tile of up to 1024² is repeated."""
    shape = limit_shape(shape)
    tile = (
        np.sqrt(_simulate_power(min(shape[-2], 1024), min(shape[-1], 1024)))
        * (25 if dtype == "uint8" else 200)
        + 1
    )
    tile = tile.clip(0, np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else None).astype(dtype)
    repeats = [math.ceil(size / tile_size) for size, tile_size in zip(shape[-2:], tile.shape, strict=True)]
    image = np.tile(tile, repeats)[: shape[-2], : shape[-1]]
    return np.broadcast_to(image, shape).copy()


def create_scattered_gaps_mask(shape):
    """A `valid` that leaves a gap in every ring, which is the kernels' slowest case."""
    return np.random.default_rng(0).random(limit_shape(shape)[-2:], "float32") < 0.95


def capture_graph(call):
    """A graph of GRAPH_CALLS calls. It runs on the stream that is current when it is launched."""
    import cupy

    call()
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(GRAPH_CALLS):
            call()
        return stream.end_capture()
