"""Running one task per input, on threads or, for many small inputs, on forked processes."""

import itertools
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from sarcfar import pictures
from sarcfar._base.errors import EXPECTED_ERRORS, SettingError, format_path_error, prefix_errors
from sarcfar._base.files import check_writable, discard_outputs_and_exit, protect_inputs
from sarcfar._base.threads import set_threads
from sarcfar.scene._inputs.discovery import Source

# Half of a small file's processing time is Python code, which the GIL serializes across threads.
_MIN_FILES_TO_FORK = 64
_MAX_PROCESSES = 16
_MAX_FILE_BYTES = 8 << 20
_CHUNK_SIZE = 16  # files per task submitted to a process


class SceneFailure(str):
    """A failed scene's one-line error message, together with the exception to raise for it.

    It is a `str` because `Report.failures` and the `on_scene` callback expose the message.
    """

    error: ValueError
    """A `SettingError` if a setting caused the failure, and otherwise a `ValueError`."""

    @classmethod
    def from_error(cls, source_name: object, error: Exception) -> Self:
        """Convert an exception that was raised while processing the input `source_name`."""
        reason = (
            error if isinstance(error, EXPECTED_ERRORS) else f"failed with {type(error).__name__}: {error}"
        )
        message = format_path_error(source_name, reason)
        failure = cls(message)
        # The original may not be picklable, and its traceback would keep the scene's tiles in memory.
        failure.error = SettingError(message) if isinstance(error, SettingError) else ValueError(message)
        return failure


class TaskRunner[Result]:
    """Runs `task` for each index of `sources`. An exception becomes that source's `SceneFailure`."""

    def __init__(self, sources: Sequence[Source], task: Callable[[int], Result]) -> None:
        self._sources, self._task, self._is_stopped = sources, task, False

    @contextmanager
    def run_tasks(
        self, indices: Sequence[int], worker_count: int, fork: bool
    ) -> Iterator[Iterator[Result | SceneFailure]]:
        """Yield an iterator over the outcomes at `indices`, in order.

        With `worker_count` 0, tasks run on the calling thread. With `fork`, this process must have used
        neither a GPU nor another library's thread pool.
        """
        if not worker_count:
            yield map(self.run_task, indices)
            return
        pool: futures.Executor = futures.ThreadPoolExecutor(worker_count, "sarcfar-scene")
        try:
            if fork:
                # Run one input before forking, or each process would compile the kernels and decompress the
                # coastline.
                first_outcomes = list(pool.map(self.run_task, indices[:1]))
                pool.shutdown()
                context = multiprocessing.get_context("fork")
                pool = futures.ProcessPoolExecutor(
                    min(worker_count, _MAX_PROCESSES), context, _initialize_worker, (self,)
                )
                pending: Iterator[Result | SceneFailure] = itertools.chain(
                    first_outcomes, pool.map(_run_task_in_worker, indices[1:], chunksize=_CHUNK_SIZE)
                )
            else:
                pending = pool.map(self.run_task, indices)
            yield (self._get_next_outcome(index, pending) for index in indices)
        except BaseException:
            self._is_stopped = True
            raise
        finally:
            pool.shutdown(wait=not self._is_stopped, cancel_futures=True)

    def run_task(self, index: int) -> Result | SceneFailure:
        name = self._sources[index].name
        try:
            with prefix_errors(name):
                return self._task(index)
        except Exception as error:
            # Unexpected errors too, such as a tile that kills its workers: they must not discard hours of
            # work on other scenes.
            return SceneFailure.from_error(name, error)

    def raise_if_stopped(self) -> None:
        """Only the main thread receives SIGINT, so long tasks on other threads call this between steps."""
        if self._is_stopped:
            raise InterruptedError

    def pass_unless_stopped[Item](self, item: Item) -> Item:
        """Call `raise_if_stopped` and return `item`, for tasks that iterate over a stream."""
        self.raise_if_stopped()
        return item

    def _get_next_outcome(
        self, index: int, pending: Iterator[Result | SceneFailure]
    ) -> Result | SceneFailure:
        try:
            return next(pending)
        except (futures.BrokenExecutor, StopIteration):
            reason = "not done, since a worker was killed, possibly out of memory"
            return SceneFailure.from_error(self._sources[index].name, ChildProcessError(reason))


def check_outputs(
    outputs: Sequence[Path], sources: Sequence[Source], extra_files: Sequence[Path] = ()
) -> None:
    """Raise before any processing if one of `outputs` is not writable or would overwrite an input."""
    check_writable(outputs)
    scene_paths = (file for source in sources for file in source.list_files())
    protect_inputs(outputs, itertools.chain(extra_files, scene_paths))


def are_small_images(sources: Sequence[Source]) -> bool:
    """Return whether all `sources` are image files small enough to process many concurrently."""
    return all(map(_is_small_image, sources))


def should_fork(sources: Sequence[Source], process_count: int) -> bool:
    return (
        process_count > 1
        and sys.platform == "linux"
        and len(sources) >= _MIN_FILES_TO_FORK
        and are_small_images(sources)
    )


def _is_small_image(source: Source) -> bool:
    if isinstance(source.name, str):  # a URL or an array
        return False
    try:
        return (
            source.path.suffix.lower() in pictures.SUFFIXES and source.name.stat().st_size < _MAX_FILE_BYTES
        )
    except OSError:
        return True  # it fails immediately


_runner: TaskRunner
"""The runner whose tasks a forked process executes."""


def _initialize_worker(runner: TaskRunner) -> None:
    global _runner
    _runner = runner
    set_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles SIGINT
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent process does; an orphaned worker would wait for tasks indefinitely."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    discard_outputs_and_exit(1)


def _run_task_in_worker(index: int) -> Any:
    return _runner.run_task(index)
