"""Runs a search for either command, with a progress bar and one line of output per scene."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sarcfar._base.errors import format_count
from sarcfar._base.threads import get_threads, set_threads
from sarcfar.cli import console
from sarcfar.cli.options import SearchArguments, parse_numbers
from sarcfar.scene._inputs.discovery import find_sources
from sarcfar.scene._jobs.detection_job import Writer, detect_scenes
from sarcfar.scene._jobs.executors import get_tile_thread_count
from sarcfar.scene._search.options import Options
from sarcfar.scene._search.plan import FinderFactory
from sarcfar.scene._search.results import SceneResult


def run_search(
    search: SearchArguments,
    finder: FinderFactory,
    *,
    allow_fork: bool = False,
    writers: Mapping[Path, Writer] | None = None,
    assumed_scale: str | None = None,
) -> bool:
    """Run `search` with `finder`, and return whether every scene and output succeeded.

    With `allow_fork`, many small files are distributed over forked processes; torch and CUDA are not
    fork-safe. Outputs that are keys of `writers` are written by those writers.
    """
    console.freeze_loaded_objects()
    set_threads(search.threads)
    options = to_scene_options(vars(search) | {"assumed_scale": assumed_scale})
    core_count, tile_thread_count, logger = get_threads(), get_tile_thread_count(), _SceneLogger()
    # Divide the cores among the tiles; kernels that each request all cores would block each other.
    set_threads(max(core_count // tile_thread_count, 1))
    try:
        with console.enforce_interrupt_timeout(), console.show_progress_bar("Searching") as progress:
            results, failures = detect_scenes(
                find_sources(search.inputs, search.requester_pays),
                [path for path in search.output if path not in (writers or {})],
                options,
                finder=finder,
                mask=search.mask,
                quicklook=search.quicklook,
                ais=search.ais or (),
                writers=writers,
                scheduler=search.scheduler,
                threads=tile_thread_count,
                processes=core_count if allow_fork else 1,
                progress=progress,
                on_scene=logger.on_scene,
                on_resume=logger.on_resume,
            )
    finally:
        set_threads(core_count)
    if search.ais:
        logger.on_ais(results)
    if results and search.output:
        _print_total(results, len(failures), search.output)
    return not failures and not any(result.unwritten for result in results)


def to_scene_options(arguments: dict[str, Any]) -> Options:
    """Build the scene `Options` from a command's `arguments`."""
    pixel_size = parse_numbers(
        arguments.get("pixel_size"), "--pixel-size", "one number or ROWS,COLS, in metres"
    )
    arguments = arguments | {
        "pixel_size": pixel_size[0] if pixel_size and len(pixel_size) == 1 else pixel_size,
        "stretch": parse_numbers(arguments.get("stretch"), "--stretch", "LOW,HIGH in dB"),
    }
    names = [field.name for field in dataclasses.fields(Options)]
    return Options(**{name: arguments[name] for name in names if arguments.get(name) is not None})


class _SceneLogger:
    """Prints each scene's summary or error, and each of its notes once."""

    def __init__(self) -> None:
        self._printed_note_counts: dict[Path | str, int] = {}

    def on_resume(self, results: list[SceneResult]) -> None:
        console.print_line(
            f"resuming after {format_count(len(results), 'scene')} that an earlier run finished"
        )
        for result in results:
            self._print_notes(result)

    def on_scene(self, outcome: SceneResult | str) -> None:
        if isinstance(outcome, str):
            console.print_error(outcome)
            return
        self._print_notes(outcome)
        console.print_line(outcome.summary())
        for error in outcome.unwritten:
            console.print_error(error)

    def on_ais(self, results: list[SceneResult]) -> None:
        from sarcfar.scene._ais import format_ais_summary

        for result in results:
            self._print_notes(result)
            console.print_line(format_ais_summary(result))

    def _print_notes(self, result: SceneResult) -> None:
        for note in result.notes[self._printed_note_counts.get(result.path, 0) :]:
            console.print_warning(f"{result.path}: {note}")
        self._printed_note_counts[result.path] = len(result.notes)


def _print_total(results: list[SceneResult], failure_count: int, outputs: Sequence[Path]) -> None:
    ships = [ship for result in results for ship in result.ships]
    rejected_count = sum(ship.is_rejected for ship in ships)
    line = f"wrote {format_count(len(ships) - rejected_count, 'ship')}"
    if rejected_count:
        line += f" and {format_count(rejected_count, 'rejected detection')}"
    line += f" to {' and '.join(map(str, outputs))}"
    if failure_count:
        line += f"; {failure_count} of {failure_count + len(results)} scenes failed"
    console.print_line(line)
