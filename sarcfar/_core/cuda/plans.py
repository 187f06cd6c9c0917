"""Selection of kernel variants and of the tiled kernels' block shapes."""

import functools
from typing import NamedTuple

import numpy as np

from sarcfar._base import codes
from sarcfar._core import footprints
from sarcfar._core.cuda.build import Macro, Program, build_program
from sarcfar._core.operations import Cfar

Strides = tuple[int, int, int]
"""In bytes, from image to image, from row to row and from column to column."""

PATCH_ROWS = 8
"""The rows that a thread unpacks, as in `crosses.cu`."""

_MAX_CROSSES = 4
_CROSSES = {step: int(step.erodes) for step in footprints.build_disc_steps(1, (True, False))}


class Gpu(NamedTuple):
    """The GPU properties that launch planning uses."""

    architecture: str
    """The compute capability, such as "90"."""
    shared_bytes: int
    """The maximum shared memory per block."""
    processors: int
    fast_doubles: bool
    """True if float64 has at least 1/4 of float32's throughput. Most GPUs have 1/64."""


class Tiling(NamedTuple):
    """A tiled kernel and its tile; `tiles.cu` explains the terms."""

    program: Program
    name: str
    rows: int
    cols: int
    threads: int
    scratch_bytes: int
    spills: bool


# (columns, threads) of a tile, in order of preference. Surplus threads process the halo columns.
_TILE_SHAPES = ((192, 256), (128, 192), (96, 160), (64, 128))

# Tile rows by sum type: the maximum without register spills for the default ring.
_TILE_ROWS = {"uint32": 32, "float32": 24, "int64": 16, "float64": 16}


def _plan_tiling(
    files: tuple[str, ...],
    rows: int,
    plane_rows: int,
    width: int,
    shared_limit: int,
    macros: dict[str, Macro],
) -> Tiling:
    """Select the widest tile that fits in shared memory twice, else once, else spill to global memory."""
    sum_type, outer_cols = macros["SUM"], macros["OUTER_COLS"]
    assert isinstance(sum_type, np.dtype) and isinstance(outer_cols, int)

    def compute_bytes(cols: int) -> int:
        # Each column also has 16 bytes for its validity bits.
        return (plane_rows * sum_type.itemsize + 16) * ((cols + 2 * outer_cols) | 1)

    shapes = [shape for shape in _TILE_SHAPES if shape[0] % rows == 0]
    shapes = [shape for shape in shapes if shape[0] <= width] or shapes[-1:]
    fitting = [
        s
        for limit in (shared_limit // 2 - 1024, shared_limit)
        for s in shapes
        if compute_bytes(s[0]) <= limit
    ]
    cols, threads = (fitting or shapes)[0]
    scratch_bytes = compute_bytes(cols)
    blocks = max(min(shared_limit // scratch_bytes if fitting else 2, 512 // threads), 1)
    shape = {"ROWS": rows, "COLS": cols, "THREADS": threads, "BLOCKS_PER_SM": blocks}
    kernels = build_program(
        ("tiles", *files), **shape, SCRATCH_BYTES=scratch_bytes, SPILL=not fitting, **macros
    )
    return Tiling(kernels, f"run_{files[-1]}", rows, cols, threads, scratch_bytes, not fitting)


def select_tile_width(width: int) -> int:
    """Return the maximum tile width. Chips of 64, 128 or 256 columns would underfill 192-column tiles."""
    return 64 if width <= 64 else 128 if width <= 128 or 192 < width <= 256 else 192


def is_always_valid(job: Cfar, masked: bool) -> bool:
    """Whether no pixel can be invalid, so that rings need no counting."""
    return job.sum_type.kind != "f" and not masked and job.pixel_format.nodata is None


@functools.lru_cache(maxsize=64)
def count_trailing_crosses(steps: footprints.Steps) -> tuple[int, int]:
    """Count the trailing steps that `crosses.cu` supports; also return a bit mask of their erosions."""
    crosses = erodes = 0
    for step in reversed(steps[-_MAX_CROSSES:]):
        if step not in _CROSSES:
            break
        crosses, erodes = crosses + 1, erodes << 1 | _CROSSES[step]
    return crosses, erodes


def build_cfar_macros(job: Cfar, pixel_dtype: np.dtype, masked: bool) -> dict[str, Macro]:
    """Return the ring and pixel format macros that all CFAR kernels use."""
    return {name.upper(): size for name, size in job.ring._asdict().items()} | {
        "PIXEL": np.dtype(np.uint8) if pixel_dtype.kind == "b" else pixel_dtype,
        "DOMAIN": job.rule.domain,
        "SCALE": job.pixel_format.scale,
        "MASKED": masked,
        "HAS_NODATA": job.pixel_format.nodata is not None,
        "NODATA_IS_ZERO": job.pixel_format.nodata == 0,
        "ALWAYS_VALID": is_always_valid(job, masked),
    }


@functools.lru_cache(maxsize=64)
def plan_cfar(job: Cfar, pixel_dtype: np.dtype, masked: bool, width: int, shared_limit: int) -> Tiling:
    """Plan the general or the ordered-statistic CFAR kernel for `pixel_dtype`."""
    ring, rule = job.ring, job.rule
    macros = build_cfar_macros(job, pixel_dtype, masked) | {
        "SUM": job.sum_type,
        "TERM_TYPE": job.sum_type if job.sum_type.kind == "f" else np.dtype(np.uint32),
        "STATISTIC": rule.statistic,
        "THRESHOLDS": job.result_type.kind == "f",
    }
    rows = _TILE_ROWS[job.sum_type.name]
    if rule.statistic == codes.ORDERED:
        files = "pixels", "thresholding", "ordered_statistic"
        return _plan_tiling(files, rows, rows + 2 * ring.outer_rows, width, shared_limit, macros)
    terms = 1 + rule.has_squares + (not is_always_valid(job, masked))
    planes = terms * (1 + rule.has_halves) + 1
    return _plan_tiling(
        ("pixels", "thresholding", "rules", "cfar"), rows, planes * rows, width, shared_limit, macros
    )


@functools.lru_cache(maxsize=64)
def plan_window_sum(
    radius: tuple[int, int], pixel_dtype: np.dtype, sum_type: np.dtype, width: int, shared_limit: int
) -> Tiling:
    """Plan the box-sum kernel for `pixel_dtype`."""
    macros: dict[str, Macro] = {
        "PIXEL": pixel_dtype,
        "SUM": sum_type,
        "OUTER_ROWS": radius[0],
        "OUTER_COLS": radius[1],
    }
    return _plan_tiling(("window_sum",), 16, 16, width, shared_limit, macros)
