"""The sliding-window kernel's SASS instructions a pixel on an H100, counted without a GPU.

Usage: python -m benchmarks.gpu.instructions [--parts]

NVRTC builds the kernel that a call would launch, and `nvdisasm` lists it. Each basic block is put down to the
function of the source that most of its instructions come from, and counted as often as the launch runs that
function. So the count is of a whole launch: margins, idle lanes, the start of each band and the morphology
are all in it. Only what is run for a pixel too close to its threshold is left out.
"""

import argparse
import collections
import functools
import math
import re
import shutil
import statistics
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import sarcfar
from sarcfar._core.cpu.backend import CpuBackend
from sarcfar._core.cuda import build, plans, sliding_window

H100 = plans.Gpu("90", shared_bytes=227 * 1024, processors=132, fast_doubles=True)
SCENES = (4, 4096, 4096)
IMAGES = {
    "uint8": ("uint8", False),
    "masked uint8": ("uint8", True),
    "uint16": ("uint16", False),
    "float32": ("float32", False),
}
WINDOWS = {21: (5, 5), 61: (20, 10), 201: (80, 20)}
CASES = [(SCENES, window) for window in WINDOWS] + [((4, 4095, 4095), 61), ((1024, 256, 256), 61)]


class InstructionCount(NamedTuple):
    """Instructions a pixel by function, and the bytes that the kernel spills from registers."""

    parts: dict[str, float]
    spilled_bytes: int

    @property
    def total(self):
        return sum(self.parts.values())


def find_nvdisasm():
    """The disassembler on the PATH or from its wheel, or None."""
    for wheel in metadata.distributions(name="nvidia-cuda-nvdisasm"):
        return next(str(file.locate()) for file in wheel.files if file.stem == "nvdisasm")
    return shutil.which("nvdisasm")


def plan_launch(image, size, window):
    """The job and the launch plan of `sarcfar.mcfar` on a dense stack."""
    dtype, masked = np.dtype(IMAGES[image][0]), IMAGES[image][1]
    guard, train = WINDOWS[window]
    with mock.patch.object(CpuBackend, "cfar") as kernel:
        sarcfar.mcfar(np.ones((8, 8), dtype), scale="amplitude", guard=guard, train=train)
    job, cells = kernel.call_args.args[0], (size[1] * size[2], size[2], 1)
    strides = tuple(step * dtype.itemsize for step in cells)
    return job, sliding_window.plan_launch(job, dtype, size, strides, cells if masked else None, True, H100)


def count_executions(job, plan, size, gaps):
    """How many times a warp runs each function, over the whole launch."""
    image_count, height, width = size
    outer, guard, lane_cols = job.ring.outer_rows, job.ring.guard_rows, plan.shape.lane_cols
    warps = plan.threads // 32
    rows = warps * plan.shape.rows_per_warp
    total = collections.Counter(
        threshold_exactly=0, drop_zero_pixels=0, write_unaligned=0, clear_outside_columns=0
    )
    for strip in range(plan.strips):
        left = strip * (32 * lane_cols - 2 * plan.halo) - plan.halo
        first = max(left - math.ceil((job.ring.outer_cols + 1) / lane_cols) * lane_cols, 0)
        columns = min(left + 32 * lane_cols + job.ring.outer_cols, width) - first
        sliding = math.ceil(columns / 128)
        is_truncated = first + columns == width and width % 4 > 0
        for top in range(0, height, plan.band_rows):
            bottom = min(top + plan.band_rows, height)
            start, end = top - plan.crosses, bottom + plan.crosses
            edges = np.clip(start - 1 + np.array([-outer, -guard, guard + 1, outer + 1]), 0, height)
            steps = range(start, end, rows)
            inside = sum(outer < y <= height - rows - outer for y in steps)
            output_rows = range(max(start, 0), min(end, height))
            near_edge = sum(not outer <= y < height - outer for y in output_rows)
            patches = math.ceil((bottom - top) / plans.PATCH_ROWS) * lane_cols / 16
            edge_patches = (top == 0) + (bottom == height)
            total.update(
                run_sliding_window=warps,
                clear_outside_columns=rows * (warps - sliding + (first == 0)),
                initialize_sums=3 * sliding,
                add_rows=sliding * sum(math.ceil(part / 8) for part in np.diff(edges)),
                process_band=warps * len(steps),
                slide_no_gaps=(sliding - is_truncated) * inside * (not gaps),
                slide_with_gaps=(sliding - is_truncated) * inside * gaps,
                slide_at_edge=(sliding * len(steps) - (sliding - is_truncated) * inside)
                * plan.shape.rows_per_warp,
                threshold_row=len(output_rows),
                update_edge_inverses=min(near_edge + warps, len(output_rows)),
                finish_groups=patches + warps,
                finish_group=patches,
                apply_interior_crosses=patches - edge_patches,
                apply_edge_crosses=edge_patches,
                write_unaligned=patches * (width % 16 > 0),
            )
    return {function: image_count * execution_count for function, execution_count in total.items()}


def map_lines_to_functions(source):
    """The function that each (file, line) of a joined source is in."""
    result, file, line_number, function = {}, None, 0, None
    for line in source.splitlines():
        line_number += 1
        if directive := re.match(r'#line 1 "(.*)"', line):
            file, line_number = directive[1], 0
        elif heading := re.search(r"(?:INLINE|__global__ void \S+ \S+) [^(]*?(\w+)\(", line):
            function = heading[1]
        result[file, line_number] = function
    return result


@functools.cache
def list_basic_blocks(source):
    """The kernel's blocks, each with whether it is in a loop, and the bytes that the kernel spills.

    An instruction is its text and the calls that led to it, innermost first.
    """
    binary, log = build.compile_cubin(source, H100.architecture, "-lineinfo", "--ptxas-options=-v")
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "sliding_window.cubin")).write_bytes(binary)
        listing = subprocess.check_output([find_nvdisasm(), "--print-code", "-gi", path], text=True)
    line_functions, blocks, labels, calls, is_new_instruction = (
        map_lines_to_functions(source),
        [[]],
        {},
        [],
        True,
    )
    for line in listing.splitlines():
        if locations := re.findall(r'"(?:.*?/)?([^"/]*)", line (\d+)', line):
            calls = ([] if is_new_instruction else calls) + [
                line_functions.get((file, int(line_number))) for file, line_number in locations
            ]
            is_new_instruction = False
        elif label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(blocks)
            blocks.append([])
        elif instruction := re.match(r"\s+/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", line):
            blocks[-1].append((instruction[1], calls))
            is_new_instruction = True
            if re.search(r"\b(BRA|EXIT|RET)\b", instruction[1]):
                blocks.append([])
    spilled_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    reachable = find_reachable_blocks(blocks, labels)
    loops = [
        range(target, index + 1)
        for index in reachable
        if (target := get_jump_target(blocks[index], labels)) is not None
    ]
    return [
        (blocks[index], any(index in loop for loop in loops)) for index in reachable if blocks[index]
    ], spilled_bytes


def get_jump_target(block, labels):
    """The block that this one may jump to, unless that is only for a warp that has diverged."""
    jump = block and re.search(r"BRA(?!\.DIV).*`\((.*)\)", block[-1][0])
    return labels[jump[1]] if jump else None


def find_reachable_blocks(blocks, labels):
    """The blocks that a warp can reach. The compiler also writes copies for a warp that has diverged."""
    result, pending = set(), [0]
    while pending:
        if (index := pending.pop()) in result or index == len(blocks):
            continue
        result.add(index)
        if (target := get_jump_target(blocks[index], labels)) is not None:
            pending.append(target)
        if not (blocks[index] and re.fullmatch(r"EXIT ?|BRA `.*", blocks[index][-1][0])):
            pending.append(index + 1)
    return sorted(result)


def find_source_function(block, functions):
    """The one of these functions that most of the block's instructions come from."""
    innermost = [next((call for call in calls if call in functions), "process_band") for _, calls in block]
    return statistics.mode(innermost)


def count_instructions(image, size=SCENES, window=61, gaps=False):
    """MCFAR's instructions a pixel on a stack of this size; with `gaps`, every ring has an invalid cell."""
    job, plan = plan_launch(image, size, window)
    execution_count, parts = count_executions(job, plan, size, gaps), collections.Counter()
    blocks, spilled_bytes = list_basic_blocks(plan.program.source)
    for block, is_in_loop in blocks:
        function = find_source_function(block, execution_count) if is_in_loop else "run_sliding_window"
        parts[function] += 32 * len(block) * execution_count[function] / math.prod(size)
    return InstructionCount(dict(parts), spilled_bytes)


def format_table():
    """The table in docs/gpu.md."""
    lines = [["Stack", "Window", *IMAGES], ["---"] * (2 + len(IMAGES))]
    for size, window in CASES:
        totals = [f"{count_instructions('uint8', size, window).total:.0f}"]
        for image in list(IMAGES)[1:]:
            clean, with_gaps = (count_instructions(image, size, window, gaps).total for gaps in (False, True))
            totals.append(f"{clean:.0f} to {with_gaps:.0f}")
        lines.append([f"{size[0]} × {size[1]}²", str(window), *totals])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parts", action="store_true", help="show each function's share at window 61")
    if not parser.parse_args().parts:
        print(format_table())
        return
    for image in IMAGES:
        parts = count_instructions(image).parts
        print(f"{image}: {', '.join(f'{function} {fraction:.1f}' for function, fraction in parts.items())}")


if __name__ == "__main__":
    main()
