"""`sarcfar bench`: times MCFAR on every available backend and on the installed baselines."""

import collections
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sarcfar import set_threads
from sarcfar._base.errors import format_error
from sarcfar._bench.formatting import format_time
from sarcfar.cli import console
from sarcfar.cli.options import Scale, Threads, make_option

if TYPE_CHECKING:
    from sarcfar._bench.cases import Case
    from sarcfar._bench.implementations import Implementation
    from sarcfar._bench.timing import Timing

_COLUMN_WIDTH = 19


def run_bench(
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[IMAGE...]", help="Images, rasters or directories; simulated by default."),
    ] = None,
    json_file: Annotated[
        Path | None, make_option("--json", metavar="FILE", help="Also write the timings as JSON.")
    ] = None,
    scale: Scale = None,
    device: Annotated[
        str, make_option(metavar="auto|cpu|cuda:N", help="The GPU to time, or cpu for none.")
    ] = "auto",
    seconds: Annotated[float, typer.Option(min=0, max=60, help="Timing duration per call.")] = 0.1,
    threads: Threads = None,
) -> None:
    """Verify each backend, and time it against other libraries."""
    from sarcfar._base import devices, files
    from sarcfar._bench import cases, implementations, timing

    set_threads(threads)
    outputs = [json_file] if json_file else []
    files.protect_inputs(outputs, [file for path in inputs or () for file in cases.list_input_files(path)])
    files.check_writable(outputs)
    selected_cases = [case for path in inputs or () for case in cases.read_cases(path, scale)]
    selected_cases = selected_cases or [*cases.simulate_cases()]
    cpu, *cpu_baselines = implementations.list_cpu_implementations()
    gpu = (
        []
        if device.lower() == "cpu"
        else implementations.list_gpu_implementations(devices.choose_device(device))
    )
    tables = {"gpu": [cpu._replace(name="CPU"), *gpu]} if gpu else {}
    tables["cpu"] = [cpu, *cpu_baselines]

    machine = devices.describe_environment()
    console.print_line(
        f"MCFAR, window 61. CPU: {machine['cpu']}, threads: {machine['threads']}. CUDA: {machine['cuda']}."
    )
    console.print_line("Median time per image or batch. In brackets: ratio to the fastest sarcfar backend.")
    report = _BenchmarkReport(max(len(case.name) for case in selected_cases))
    for table, columns in tables.items():
        report.print_header(table, columns)
        for case in selected_cases:
            report.add_row(table, case, columns, timing.time_implementations(case, columns, seconds))
            if json_file:  # after every row, so that an interrupted run keeps its results
                files.write_text(
                    json_file, json.dumps({"machine": machine, "entries": report.entries}, indent=1)
                )
    report.print_summary(has_gpu=bool(gpu))
    if report.mismatches:
        raise typer.Exit(1)


class _BenchmarkReport:
    """Prints each row when it is measured, and the collected notes at the end."""

    def __init__(self, name_width: int) -> None:
        self.name_width = name_width
        self.entries: list[dict[str, object]] = []
        self.first_calls: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.notes: dict[str, None] = {}
        self.mismatches: list[str] = []

    def print_header(self, table: str, columns: Sequence["Implementation"]) -> None:
        print()
        self._print_row(f"On the {table.upper()}", "", [column.name for column in columns])

    def add_row(
        self, table: str, case: "Case", columns: Sequence["Implementation"], timings: Sequence["Timing"]
    ) -> None:
        pairs = list(zip(columns, timings, strict=True))
        fastest = min(timing.seconds for column, timing in pairs if column.is_sarcfar)
        self._print_row(case.name, case.dtype, [_format_cell(timing, fastest) for timing in timings])
        pixels = sum(image.size for image in case.images) // len(case.images)
        for column, timing in pairs:
            if timing.error:
                self.notes[f"{timing.tool} failed: {timing.error}"] = None
                continue
            identity = {"table": table, "case": f"{case.dtype}, {case.name}", "pixels": pixels}
            self.entries.append(
                identity | {key: value for key, value in timing._asdict().items() if key != "error"}
            )
            if column.is_sarcfar and timing.tool != "with transfers":
                backend = "CPU" if column is columns[0] else timing.tool
                first_calls = self.first_calls[backend]
                first_calls[case.dtype] = max(first_calls[case.dtype], round(timing.first_call * 1000))
            if column.is_sarcfar and not timing.agrees:
                self.mismatches.append(f"{timing.tool} disagrees with the CPU on {case.name} in {case.dtype}")
            elif not timing.agrees:
                self.notes[
                    "* This baseline's mask differs, which is expected near no-data or a very bright target."
                ] = None

    def print_summary(self, has_gpu: bool) -> None:
        print()
        for note in self.notes:
            console.print_line(note)
        for backend, by_dtype in self.first_calls.items():
            times = ", ".join(
                f"{dtype} {format_time(milliseconds / 1000)}" for dtype, milliseconds in by_dtype.items()
            )
            console.print_line(f"Kernel compile or load time, excluded above. {backend}: {times}.")
        for line in self.mismatches:
            console.print_error(line)
        if not self.mismatches:
            console.print_line("Every backend agrees with the CPU." if has_gpu else "No GPU was timed.")

    def _print_row(self, name: str, dtype: str, cells: Sequence[str]) -> None:
        # Not through `console.print_line`, which would collapse the whitespace.
        row = f"{format_error(name):{max(self.name_width, 10)}}  {dtype:7}" + "".join(
            cell.rjust(_COLUMN_WIDTH) for cell in cells
        )
        encoding = sys.stdout.encoding or "utf-8"
        print(row.encode(encoding, "replace").decode(encoding), flush=True)


def _format_cell(timing: "Timing", fastest: float) -> str:
    if timing.error:
        return "failed"
    marker = "" if timing.agrees else "*"
    return marker + format_time(timing.seconds, None if timing.seconds == fastest else fastest)
