"""The work for each scene of a job: the search, the mask and quick-look, and the checkpoint record."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sarcfar._base.errors import EXPECTED_ERRORS, format_path_error
from sarcfar.scene._inputs.discovery import Source
from sarcfar.scene._jobs.checkpoints import JobCheckpoint
from sarcfar.scene._jobs.executors import SceneSearch, get_tile_thread_count, open_tile_executor
from sarcfar.scene._jobs.workers import SceneFailure, TaskRunner, should_fork
from sarcfar.scene._scene import Scene
from sarcfar.scene._search.merging import merge_tile_results
from sarcfar.scene._search.options import Options
from sarcfar.scene._search.plan import FinderFactory, PartResult, SearchPlan, build_plan
from sarcfar.scene._search.results import SceneResult
from sarcfar.scene._writers import masks, quicklook

if TYPE_CHECKING:
    from distributed import Client

_TILE_PROGRESS_FRACTION = 0.98  # the fraction of a scene's progress that its tiles account for
_REMOTE_TILE_SIZE = 1024  # square tiles fetch less outside the area of interest than the default strips


class SceneTask(NamedTuple):
    """An input and its image outputs. `masks.choose_mask_path` selects one of `mask_candidates`."""

    source: Source
    mask_candidates: tuple[Path, ...] = ()
    quicklook_path: Path | None = None
    scene: Scene | None = None
    """The scene, if the caller passed one that is already open."""

    @property
    def image_paths(self) -> list[Path]:
        return [path for path in (*self.mask_candidates, self.quicklook_path) if path]


@dataclasses.dataclass
class SceneSearcher:
    """Searches `tasks`. With a `checkpoint`, stored results are reused and new ones are appended."""

    tasks: Sequence[SceneTask]
    options: Options
    finder_factory: FinderFactory
    checkpoint: JobCheckpoint | None
    progress: Callable[[float, float], None]

    def __post_init__(self) -> None:
        # Cluster workers have a different working directory.
        self._portable_options = self.options.with_absolute_paths()
        self._lock, self._completed_count, self._fractions = threading.Lock(), 0.0, [0.0] * len(self.tasks)
        self.restored_results: dict[int, SceneResult] = {}
        """The results restored from the checkpoint, by task index."""
        if self.checkpoint and self.checkpoint.has_results():
            for index, task in enumerate(self.tasks):
                if result := self.checkpoint.get_result(
                    task.source.name, task.source.compute_fingerprint() or (), task.image_paths
                ):
                    self.restored_results[index] = result

    def iter_outcomes(
        self, scheduler: "str | Client | None", thread_count: int, process_count: int
    ) -> Generator[SceneResult | SceneFailure, None, None]:
        """Yield each task's result or failure, in task order."""
        sources = [task.source for task in self.tasks]
        pending_indices = [index for index in range(len(sources)) if index not in self.restored_results]
        fork = scheduler is None and should_fork([sources[index] for index in pending_indices], process_count)
        with open_tile_executor(scheduler, 0 if fork else thread_count) as (search_scene, worker_count):
            if fork:
                worker_count = process_count
            elif any(task.scene for task in self.tasks):
                # Open scenes are typically passed in a loop, and torch initializes slowly on each new thread.
                worker_count = 0
            runner: TaskRunner[SceneResult] = TaskRunner(
                sources, lambda index: self._process_scene(index, runner, search_scene, not fork)
            )
            with runner.run_tasks(pending_indices, worker_count, fork) as outcomes:
                for index in range(len(sources)):
                    yield self.restored_results.get(index) or next(outcomes)
                    self._report_progress(index, 1.0)

    def _process_scene(
        self,
        index: int,
        runner: TaskRunner[SceneResult],
        search_scene: SceneSearch,
        reports_tile_progress: bool,
    ) -> SceneResult:
        task = self.tasks[index]
        source = task.scene or task.source
        options = self._portable_options
        if task.source.item_file and options.aoi and not options.tile:
            options = dataclasses.replace(options, tile=_REMOTE_TILE_SIZE)
        plan, tile_results = search_scene(
            functools.partial(build_plan, source, options, self.finder_factory, bool(task.quicklook_path))
        )
        parts: list[PartResult] = []
        for tile_count, tile_result in enumerate(tile_results, 1):
            parts += runner.pass_unless_stopped(tile_result)
            if reports_tile_progress:
                self._report_progress(index, _TILE_PROGRESS_FRACTION * tile_count / len(plan.tiles))
        plan.scene.check(runner.raise_if_stopped)
        result = merge_tile_results(task.source.name, plan, self.options, parts)
        if task.image_paths:
            result = _write_images(task, plan, parts, result, runner)
        if self.checkpoint and not result.unwritten:
            signatures = task.source.compute_fingerprint() if task.source.item_file else plan.scene.stamps
            self.checkpoint.add_result(result, signatures or (), task.image_paths)
        return result

    def _report_progress(self, index: int, fraction: float) -> None:
        with self._lock:
            self._completed_count += fraction - self._fractions[index]
            self._fractions[index] = fraction
            self.progress(min(self._completed_count, len(self.tasks)), len(self.tasks))


def _write_images(
    task: SceneTask,
    plan: SearchPlan,
    parts: Sequence[PartResult],
    result: SceneResult,
    runner: TaskRunner[SceneResult],
) -> SceneResult:
    """Write the scene's quick-look and mask. Errors are recorded in `unwritten` instead of being raised."""
    accepted = dataclasses.replace(result, ships=[ship for ship in result.ships if not ship.is_rejected])
    writers = {}
    if task.quicklook_path:
        writers[task.quicklook_path] = functools.partial(
            quicklook.write_quicklook, plan=plan, parts=parts, result=accepted
        )
    if task.mask_candidates:
        blocks = map(runner.pass_unless_stopped, masks.render_mask_blocks(plan, accepted))
        writers[masks.choose_mask_path(task.mask_candidates, plan.scene)] = functools.partial(
            masks.write_mask,
            scene=plan.scene,
            blocks=blocks,
            nodata=masks.NOT_SEARCHED,
            thread_count=get_tile_thread_count(),
        )
    for path, write in writers.items():
        try:
            write(path)
        except EXPECTED_ERRORS as error:
            result = dataclasses.replace(
                result, unwritten=(*result.unwritten, format_path_error(path, error))
            )
    return result
