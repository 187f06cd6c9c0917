"""CFAR on one tile: threshold it, apply the morphology and write the result."""

from typing import NamedTuple

import numpy as np

from sarcfar._base.scratch import cache_per_thread, get_scratch_buffer
from sarcfar._core.cpu import packed_masks
from sarcfar._core.cpu.fused import cell_averaging
from sarcfar._core.cpu.general import driver
from sarcfar._core.cpu.rows import to_contiguous_rows
from sarcfar._core.cpu.selection import Kernel, select_kernel
from sarcfar._core.cpu.tiles import TileSlices
from sarcfar._core.operations import Cfar
from sarcfar._core.window import Ring


class _TilePlan(NamedTuple):
    """One thread's parameters and buffers for all of a job's tiles of one shape."""

    ring: Ring
    first_row: int
    """The first row to threshold. Morphology needs decisions beyond the tile's target rows."""
    row_count: int
    workspace: packed_masks.MaskWorkspace
    valid_bits: np.ndarray
    """One validity bit per pixel, and a final row of zeros."""
    all_valid: np.ndarray
    fused: cell_averaging.FusedPlan | None


def run_tile(
    job: Cfar, image: np.ndarray, valid: np.ndarray | None, out: np.ndarray, tile: TileSlices
) -> None:
    """Write the tile's part of `out`."""
    pixels, target = to_contiguous_rows(image[tile.source], job.pixel_type), out[tile.target]
    plan = _plan_tile(job, pixels.shape, tile.top, tile.left, target.shape[1])
    user_mask = plan.all_valid if valid is None else to_contiguous_rows(valid[tile.source], np.uint8, "mask")
    if plan.fused and cell_averaging.write_masks(pixels, user_mask, plan.fused, target.view(np.uint8)):
        return

    (count, _, width), is_mask = pixels.shape, job.result_type.kind == "b"
    detections = plan.workspace[0][0, :, : plan.row_count]
    padded_width = 0 if is_mask else -(-width // 64) * 64
    thresholds = get_scratch_buffer("thresholds", (count, plan.row_count, padded_width), np.float64)
    arguments = plan.valid_bits, plan.first_row, width, (*plan.ring,), detections, thresholds
    driver.threshold_tile(job, pixels, user_mask, arguments)
    if is_mask:
        top, valid_bits = tile.top - plan.first_row, plan.valid_bits[:, tile.top :]
        packed_masks.write_detections(plan.workspace, top, tile.left, valid_bits, target.view(np.uint8))
    else:
        driver.write_thresholds(job, thresholds[:, :, tile.left :], target)


@cache_per_thread
def _plan_tile(job: Cfar, shape: tuple[int, int, int], top: int, left: int, target_rows: int) -> _TilePlan:
    (count, height, width), morphology_halo = shape, job.halo[0] - job.ring.outer_rows
    first_row = max(top - morphology_halo, 0)
    row_count = min(top + target_rows + morphology_halo, height) - first_row
    ring = job.ring.clip_to_image(height, width)
    workspace = packed_masks.plan_layout(count, row_count, width, job.steps).get_workspace()
    valid_bits = get_scratch_buffer("valid", (count, height + 1, -(-width // 128) * 16), np.uint8)
    fused = None
    if select_kernel(job, shape, first=Kernel.FUSED) is Kernel.FUSED:
        row_range = first_row, row_count, top, left
        fused = cell_averaging.plan_tile(job, ring, width, row_range, valid_bits, workspace)
    all_valid = np.broadcast_to(np.ones(width, np.uint8), shape)
    return _TilePlan(ring, first_row, row_count, workspace, valid_bits, all_valid, fused)
