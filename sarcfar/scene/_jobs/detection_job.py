"""The detection job: search the inputs, match ships to AIS and write the outputs."""

import dataclasses
import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from sarcfar._base.arrays import is_instance
from sarcfar._base.errors import EXPECTED_ERRORS, format_error
from sarcfar._base.files import StrPath, to_paths
from sarcfar._objects import ShipFinder
from sarcfar.scene._inputs.discovery import Source, find_sources
from sarcfar.scene._jobs.checkpoints import JobCheckpoint
from sarcfar.scene._jobs.executors import get_tile_thread_count
from sarcfar.scene._jobs.scene_tasks import SceneSearcher, SceneTask
from sarcfar.scene._jobs.workers import SceneFailure, check_outputs
from sarcfar.scene._regions.region_inputs import check_region, list_region_files
from sarcfar.scene._scene import Scene
from sarcfar.scene._search.options import Options
from sarcfar.scene._search.plan import FinderFactory
from sarcfar.scene._search.results import SceneResult
from sarcfar.scene._search.selection import remove_duplicates
from sarcfar.scene._writers import tables
from sarcfar.scene._writers.masks import get_mask_candidates
from sarcfar.scene._writers.quicklook import get_quicklook_paths

if TYPE_CHECKING:
    from distributed import Client
    from xarray import DataArray

SceneOpener = Callable[[SceneResult], Scene]
Writer = Callable[[list[SceneResult], dict[Path | str, str], SceneOpener], object]


class Report(NamedTuple):
    """The results of the searched scenes, and a one-line error message for each failed scene."""

    results: list[SceneResult]
    failures: dict[Path | str, str]


def _warn_about_write_errors(outcome: SceneResult | str) -> None:
    for error in () if isinstance(outcome, str) else outcome.unwritten:
        warnings.warn(error, stacklevel=2)


def detect_scenes(
    sources: "StrPath | DataArray | Scene | Iterable[StrPath | DataArray]",
    outputs: StrPath | Iterable[StrPath] = (),
    options: Options | None = None,
    *,
    finder: FinderFactory = ShipFinder,
    mask: StrPath | None = None,
    quicklook: StrPath | None = None,
    ais: StrPath | Iterable[StrPath] = (),
    writers: Mapping[Path, Writer] | None = None,
    scheduler: "str | Client | None" = None,
    threads: int | None = None,
    processes: int = 1,
    progress: Callable[[float, float], None] = lambda done, total: None,
    on_scene: Callable[[SceneResult | str], None] = _warn_about_write_errors,
    on_resume: Callable[[list[SceneResult]], None] | None = None,
    **settings: Any,
) -> Report:
    """Detect ships in products, rasters, images and directories of them.

    A scene that fails is listed in the report, and the others are kept. If all fail, nothing is written.
    If a multi-scene job is interrupted or some scenes fail, repeating the call resumes from its checkpoint.

    Parameters
    ----------
    outputs : paths
        Files for the ships of all scenes, in the formats of `write_ships`.
    options, **settings
        How to read and where to search: an `Options`, its fields as keywords, or both.
    finder : callable
        Creates each scene's `Finder`, such as ``functools.partial(ShipFinder, criteria=Criteria(pfa=1e-5))``.
    mask, quicklook : path, optional
        A file for a single scene, or else a directory.
    ais : paths
        AIS reports, as CSV, Parquet, JSON or NMEA, to match the ships to. If a file is damaged beyond the
        rows checked before the search, `outputs` are written without matches and `ValueError` is raised.
    writers : mapping, optional
        Custom outputs: for each path, a function of the results, the failures and ``reopen(result)``.
    scheduler : str or distributed.Client, optional
        The Dask cluster to run on. Its workers must have access to the inputs at the same paths.
    threads : int, optional
        The number of tiles searched concurrently without a cluster; by default one per core, from 2 to 5.
    processes : int
        The number of processes for many small files, on Linux. They are forked, so neither the finder nor
        this program may have used a GPU, torch or GDAL's threads.
    progress : callable
        Called with the fractional number of completed scenes and the total.
    on_scene : callable
        Called with each scene's result or error message, in input order.
    on_resume : callable, optional
        Called with the results restored from the checkpoint, which are then not passed to `on_scene`.

    Examples
    --------
    >>> detect_scenes(["absent.tif"], land_buffer=500).failures.popitem()[1]
    'absent.tif: no such file or directory'
    """
    options = dataclasses.replace(options or Options(), **settings)
    tasks, output_paths, ais = _build_tasks(sources, mask, quicklook), to_paths(outputs), to_paths(ais)
    _validate_job(tasks, output_paths, ais, options)
    all_outputs = [*output_paths, *(writers or {})]
    # A job on catalog items keeps its checkpoint, so that a later run processes only the new items.
    is_incremental = any(isinstance(t.source.name, str) and t.source.compute_fingerprint() for t in tasks)
    has_checkpoint = all_outputs and (len(tasks) > 1 or is_incremental)
    checkpoint = JobCheckpoint(all_outputs[0], options, finder) if has_checkpoint else None
    searcher = SceneSearcher(tasks, options, finder, checkpoint, progress)
    if on_resume and searcher.restored_results:
        on_resume(list(searcher.restored_results.values()))
    report = Report([], {})
    with closing(
        searcher.iter_outcomes(scheduler, threads or get_tile_thread_count(), processes)
    ) as outcomes:
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, SceneFailure):
                report.failures[tasks[index].source.name] = outcome
            else:
                report.results.append(outcome)
            if not (on_resume and index in searcher.restored_results):
                on_scene(outcome)
    if not report.results:
        return report

    sources_by_name = {task.source.name: task.scene or task.source for task in tasks}

    def reopen_scene(result: SceneResult) -> Scene:
        return options.open(sources_by_name[result.path])

    results, ais_error = report.results, None
    if ais:
        from sarcfar.scene._ais import mark_unmatched, match_ais

        try:
            results = match_ais(results, ais, reopen_scene)
        except EXPECTED_ERRORS as error:  # raised after the writers, so that the search is not lost
            results, ais_error = [mark_unmatched(result, format_error(error)) for result in results], error
    report = report._replace(results=remove_duplicates(results))
    builtin_writers = [functools.partial(tables.write_ships, path) for path in output_paths]
    _run_writers([*builtin_writers, *(writers or {}).values()], report, reopen_scene)
    if ais_error:
        raise ais_error
    if checkpoint and not (report.failures or is_incremental):
        checkpoint.delete_file()
    return report


def detect_scene(
    path: "StrPath | DataArray | Scene", options: Options | None = None, **arguments: Any
) -> SceneResult:
    """Detect ships in one scene: a file or product, a georeferenced `DataArray`, or an open `Scene`.

    It takes the keywords of `detect_scenes` and of `Options`. A failed scene raises `ValueError`.

    Examples
    --------
    >>> import numpy as np, xarray
    >>> from sarcfar import simulate
    >>> metres = 10 * np.arange(300)
    >>> image = xarray.DataArray(
    ...     simulate.sea((300, 300), ships=4, looks=4.4).image,
    ...     {"y": 6_100_000 - metres, "x": 500_000 + metres},
    ...     attrs={"crs": "EPSG:32631"},
    ... )
    >>> len(detect_scene(image, scale="intensity", land="none").ships)
    4
    """
    if isinstance(path, str | os.PathLike) and (scene_count := len(find_sources([path]))) > 1:
        raise ValueError(f"{path}: contains {scene_count} scenes, expected 1; use detect_scenes")
    results, failures = detect_scenes(path, options=options, **arguments)
    if failures:
        (failure,) = failures.values()
        raise cast(SceneFailure, failure).error
    return results[0]


def _build_tasks(inputs: Any, mask: StrPath | None, quicklook: StrPath | None) -> list[SceneTask]:
    scene = inputs if isinstance(inputs, Scene) else None
    if scene:
        sources = [Source("array")]
    else:
        is_single_input = isinstance(inputs, str | os.PathLike) or is_instance(inputs, "xarray", "DataArray")
        sources = _deduplicate_names(find_sources([inputs] if is_single_input else inputs))
    paths = [source.path for source in sources]
    mask_candidates = get_mask_candidates(mask, paths) if mask else [()] * len(paths)
    quicklooks = get_quicklook_paths(quicklook, paths) if quicklook else [None] * len(paths)
    return [SceneTask(*fields, scene) for fields in zip(sources, mask_candidates, quicklooks, strict=True)]


def _deduplicate_names(sources: list[Source]) -> list[Source]:
    """Make source names unique: arrays may have equal names, as may URLs that differ only in their query."""
    counts = Counter[object]()
    for index, source in enumerate(sources):
        counts[source.name] += 1
        if counts[source.name] > 1:
            sources[index] = dataclasses.replace(source, name=f"{source.name} ({counts[source.name]})")
    return sources


def _validate_job(tasks: Sequence[SceneTask], outputs: list[Path], ais: list[Path], options: Options) -> None:
    """Raise, before the first scene is read, errors that would affect every scene or occur after the last."""
    if not tasks:
        raise ValueError("sources must contain at least one scene, got none")
    output_files = [file for path in outputs for file in tables.list_output_files(path)]
    output_files += [path for task in tasks for path in task.image_paths]
    region_paths = [file for _, region in options.regions for file in list_region_files(region)]
    check_outputs(output_files, [task.source for task in tasks], [*region_paths, *ais])
    for setting, region in options.regions:
        check_region(region, setting)
    if ais:
        from sarcfar.scene._ais import check_ais  # slow to import

        check_ais(ais)


def _run_writers(writers: Sequence[Writer], report: Report, reopen: SceneOpener) -> None:
    """Run every writer, then raise the first error, so that one failed output does not prevent the others."""
    errors = []
    for write in writers:
        try:
            write(report.results, report.failures, reopen)
        except EXPECTED_ERRORS as error:
            errors.append(error)
    if errors:
        raise errors[0]
