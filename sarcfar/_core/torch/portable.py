"""Cell-averaging CFAR and morphology in plain torch operations.

They run on any device that torch has, and export to ONNX with dynamic shapes. No shape is read, and no branch
depends on a pixel. Sums never subtract, so a bright target leaves no rounding error beside it.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sarcfar._base import codes
from sarcfar._base.pixels import NEPERS_PER_DB, from_power
from sarcfar._core.footprints import Step, Steps
from sarcfar._core.operations import Cfar
from sarcfar._core.window import Ring

ROWS, COLS = -2, -1


def get_torch_dtype(dtype: np.dtype, device: torch.device) -> torch.dtype:
    """Return the torch dtype for `dtype` on `device`. MPS devices have no double precision."""
    narrower = {"float64": "float32", "complex128": "complex64"} if device.type == "mps" else {}
    return getattr(torch, narrower.get(dtype.name, dtype.name))


def compute_cfar(job: Cfar, image: Tensor, valid: Tensor | None = None) -> Tensor:
    """Return the mask or the thresholds of a cell-averaging `job`. `valid` broadcasts to `image`."""
    power, valid_mask = _compute_power(job, image, valid)
    total = _sum_rings(power, job.ring)
    cells = _count_cells(job.ring, image, valid_mask)

    # Integers are compared in float64, as in the kernels.
    real = power.dtype if power.is_floating_point() else get_torch_dtype(np.dtype(float), image.device)
    table = torch.tensor(job.rule.table, dtype=real, device=image.device)
    multiplier = table.index_select(0, cells.flatten()).view_as(cells)
    scaled_total, cells = multiplier * total.to(real), cells.to(real)
    if job.result_type.kind == "f":
        return from_power(scaled_total / cells, job.pixel_format.scale).to(
            get_torch_dtype(job.result_type, image.device)
        )
    detections = apply_steps(job.steps, power.to(real) * cells > scaled_total)
    return detections if valid_mask is None else detections & valid_mask


def apply_steps(steps: Steps, mask: Tensor) -> Tensor:
    """Apply `steps` to the boolean (..., H, W) `mask`."""
    for step in steps:
        mask = ~_dilate_by_runs(~mask, step) if step.erodes else _dilate_by_runs(mask, step)
    return mask


def _compute_power(job: Cfar, image: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the power, with 0 in invalid cells, and the valid mask, which is None if no cell can be invalid.

    Unlike `to_power`, this keeps the squares of integers exact and has no in-place operations.
    """
    scale, nodata, complex_nodata = job.pixel_format
    checks = [] if valid is None else [valid]
    if image.is_complex():
        if complex_nodata is not None:
            checks.append(image != complex_nodata)
        image = image.abs()
    if job.pixel_type.kind == "u":
        max_value = 256**job.pixel_type.itemsize - 1
        values = image.to(torch.int32 if job.ring.cells * max_value**2 < 2**31 else torch.int64)
        nodata = None if nodata is None else int(nodata)
    else:
        values = image.to(get_torch_dtype(job.sum_type, image.device))
        checks.append(values.isfinite())
        if scale == codes.AMPLITUDE:
            checks.append(values >= 0)
    if nodata is not None:
        checks.append(values != nodata)

    if scale == codes.AMPLITUDE:
        power = values * values
    elif scale == codes.DB:
        power = torch.exp(values * NEPERS_PER_DB)
    else:
        power = values.clamp(min=0)
    if not checks:
        return power, None
    valid_mask = checks.pop()
    for check in checks:
        valid_mask = valid_mask & check
    return torch.where(valid_mask, power, 0), valid_mask


def _count_cells(ring: Ring, image: Tensor, valid_mask: Tensor | None) -> Tensor:
    """Count the valid cells of each ring."""
    if valid_mask is not None:
        return _sum_rings(valid_mask.expand_as(image).to(torch.int32), ring)

    def count_inside(axis: int, radius: int) -> Tensor:
        ones = torch.ones(image.shape[axis], dtype=torch.int32, device=image.device)
        return _reduce_windows(pad(ones, (radius, radius)), 2 * radius + 1, -1, torch.add)

    outer = count_inside(ROWS, ring.outer_rows)[:, None] * count_inside(COLS, ring.outer_cols)
    return outer - count_inside(ROWS, ring.guard_rows)[:, None] * count_inside(COLS, ring.guard_cols)


def _sum_rings(values: Tensor, ring: Ring) -> Tensor:
    """Sum each ring as two bands, above and below the guard box, and two sides of the full height."""
    guard_rows, guard_cols, outer_rows, outer_cols = ring
    padded = pad(values, (0, 0, outer_rows, outer_rows))
    parts = []
    if outer_rows > guard_rows:
        bands = _sum_both_sides(padded, guard_rows, outer_rows, ROWS)
        parts.append(
            _reduce_windows(pad(bands, (guard_cols, guard_cols)), 2 * guard_cols + 1, COLS, torch.add)
        )
    if outer_cols > guard_cols:
        columns = _reduce_windows(padded, 2 * outer_rows + 1, ROWS, torch.add)
        parts.append(_sum_both_sides(pad(columns, (outer_cols, outer_cols)), guard_cols, outer_cols, COLS))
    return sum(parts[1:], parts[0])


def _sum_both_sides(padded: Tensor, guard: int, outer: int, axis: int) -> Tensor:
    """Sum the cells at distances in (`guard`, `outer`] along `axis`, which is padded by `outer`."""
    sides, offset = _reduce_windows(padded, outer - guard, axis, torch.add), outer + guard + 1
    return _trim_axis(sides, 0, offset, axis) + _trim_axis(sides, offset, 0, axis)


def _dilate_by_runs(mask: Tensor, step: Step) -> Tensor:
    """Return whether any cell of `mask` under the footprint of `step` is set."""
    rows, cols = step.radius_rows, step.radius_cols
    padded = pad(mask, (cols, cols, rows, rows))
    by_length = {
        length: _reduce_windows(padded, length, COLS, torch.logical_or) for _, _, length in set(step.runs)
    }
    result = None
    for row, col, length in step.runs:
        run = _trim_axis(by_length[length], rows + row, rows - row, ROWS)
        run = _trim_axis(run, cols + col, cols - (col + length - 1), COLS)
        result = run if result is None else result | run
    assert result is not None
    return result


def _reduce_windows(
    values: Tensor, length: int, axis: int, combine: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Reduce every window of `length` cells along `axis` with `combine`; the axis shrinks by length - 1.

    For each binary digit of `length` the window doubles, and grows by one more cell if the digit is 1.
    """
    windows, size = values, 1
    for digit in f"{length:b}"[1:]:
        windows = combine(_trim_axis(windows, 0, size, axis), _trim_axis(windows, size, 0, axis))
        size *= 2
        if digit == "1":
            windows = combine(_trim_axis(windows, 0, 1, axis), _trim_axis(values, size, 0, axis))
            size += 1
    return windows


def _trim_axis(values: Tensor, first: int, last: int, axis: int) -> Tensor:
    """Remove `first` cells from the start and `last` cells from the end of `axis`."""
    kept = slice(first, -last or None)
    return values[..., kept, :] if axis == ROWS else values[..., kept]
