"""The thread pool of the CPU kernels.

Its workers are Python threads that call kernels which release the GIL. Numba's threading layers are either
not fork-safe or not thread-safe.
"""

import collections
import contextlib
import ctypes
import numbers
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence

MAX_THREADS = 1024

_get_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None

_thread_count: int | None = None
_job_queue: "queue.SimpleQueue[Callable[[], None]]" = queue.SimpleQueue()
_workers: list[threading.Thread] = []


class _WorkerState(threading.local):
    errors: Sequence[BaseException] = ()
    """The exceptions raised so far in the `run_parallel` call that this worker is serving."""
    next_migration_time = 0.0


_worker_state = _WorkerState()


def set_threads(count: int | None) -> None:
    """Set how many threads one call may use on the CPU; None restores the default of `get_threads`.

    Parameters
    ----------
    count : int or None
        From 1 to 1024. Results do not depend on it.

    Examples
    --------
    >>> import sarcfar
    >>> sarcfar.set_threads(1)
    >>> sarcfar.get_threads()
    1
    >>> sarcfar.set_threads(None)
    """
    global _thread_count
    if count is not None and not (isinstance(count, numbers.Integral) and 1 <= count <= MAX_THREADS):
        raise ValueError(f"threads must be an integer from 1 to {MAX_THREADS}, got {count!r}")
    _thread_count = None if count is None else int(count)


def get_threads() -> int:
    """Return the count from `set_threads`, else ``SARCFAR_THREADS``, else the cores this process may use.

    Examples
    --------
    >>> import sarcfar
    >>> sarcfar.get_threads() >= 1
    True
    """
    if _thread_count is not None:
        return _thread_count
    text = os.environ.get("SARCFAR_THREADS", "").strip()
    if not text:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"SARCFAR_THREADS must be an integer from 1 to {MAX_THREADS}, got {text!r}")
    return int(text)


def run_parallel[Task](function: Callable[[Task], None], tasks: Sequence[Task], threads: int) -> None:
    """Call `function` exactly once per task, on the calling thread and on up to ``threads - 1`` workers."""
    worker_count = min(threads, len(tasks)) - 1
    if worker_count < 1:
        for task in tasks:
            function(task)
        return

    # `popleft` is atomic. A shared iterator is not: on a free-threaded build it can yield an item twice.
    pending, caller_core = collections.deque(tasks), _get_current_core() if _get_current_core else None
    errors: list[BaseException] = []

    def run_pending_tasks() -> None:
        try:
            while pending:
                try:
                    task = pending.popleft()
                except IndexError:  # another thread took the last task
                    return
                function(task)
        except BaseException as error:
            errors.append(error)
            pending.clear()

    def run_on_worker() -> None:
        # A worker holds its lock only while it runs tasks, so the caller never waits for one that is still
        # serving another call.
        _worker_state.errors = errors
        if _get_current_core and _get_current_core() == caller_core:
            _migrate_from_core(_get_current_core())
        with unclaimed_locks.pop():
            run_pending_tasks()
        _worker_state.errors = ()

    locks = [threading.Lock() for _ in range(worker_count)]
    unclaimed_locks = locks.copy()
    while len(_workers) < worker_count:
        worker = threading.Thread(target=_serve_jobs, args=(_job_queue,), name="sarcfar", daemon=True)
        _workers.append(worker)
        worker.start()
    for _ in locks:
        _job_queue.put(run_on_worker)
    run_pending_tasks()
    try:
        # After a KeyboardInterrupt the caller does not wait for the workers, since one may be compiling.
        for lock in locks if all(isinstance(error, Exception) for error in errors) else ():
            with lock:
                pass
    except KeyboardInterrupt as error:
        errors.insert(0, error)
        pending.clear()
    if errors:
        raise errors[0]


def raise_if_cancelled() -> None:
    """In a `run_parallel` task, raise `InterruptedError` if a task failed or the caller got SIGINT."""
    if _worker_state.errors:
        raise InterruptedError("task cancelled: another task failed, or the caller was interrupted")


def _migrate_from_core(core: int) -> None:
    """Migrate the calling thread from `core` to another core, then restore its affinity mask.

    Unless it sees an idle core, Linux wakes a thread on the waker's core, where the two cannot run in
    parallel. Migrating to a busy core costs a time slice, so it is limited to once per second.
    """
    if time.monotonic() < _worker_state.next_migration_time:
        return
    _worker_state.next_migration_time = time.monotonic() + 1
    affinity = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # `affinity` has no other core
        os.sched_setaffinity(0, affinity - {core})
        os.sched_setaffinity(0, affinity)


def _serve_jobs(job_queue: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        job_queue.get()()


def _reset_pool() -> None:
    global _job_queue
    _job_queue = queue.SimpleQueue()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)
