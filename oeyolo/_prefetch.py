"""Mapping a function on threads, with a bounded prefetch distance."""

import functools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

# Threads persist between calls, and so do their workspaces.
_get_pool = functools.cache(functools.partial(ThreadPoolExecutor, thread_name_prefix="oeyolo"))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def map_prefetched[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], threads: int
) -> Generator[Output, None, None]:
    """`Executor.map` with at most two pending results per thread, which Python has only from 3.14.

    `function` must not call this itself: the shared pool would deadlock.
    """
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(_get_pool(threads).submit(function, item))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
