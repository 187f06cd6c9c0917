"""Tile executors, which build a scene's plan and search its tiles locally or on a Dask cluster."""

import functools
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from sarcfar._base.errors import EXPECTED_ERRORS, SettingError
from sarcfar._base.extras import require_module
from sarcfar._base.threads import get_threads
from sarcfar.scene._search.plan import PartResult, SearchPlan, search_tile

if TYPE_CHECKING:
    from distributed import Client

_PlanAndResults = tuple[SearchPlan, Iterator[list[PartResult]]]
SceneSearch = Callable[[Callable[[], SearchPlan]], _PlanAndResults]
"""Builds a plan with the given factory and searches its tiles. Results are yielded in tile order."""

# Each thread holds a tile, so this bounds memory; the CFAR step uses the remaining cores.
_MAX_TILE_THREADS = 5
# Scenes run concurrently so that tiles are queued while another scene is planned or merged.
_MIN_ACTIVE_SCENES, _MAX_ACTIVE_SCENES = 3, 32
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 120


class TileExecutor(NamedTuple):
    search_scene: SceneSearch
    active_scene_count: int


def get_tile_thread_count() -> int:
    """Return the local tile thread count: at least 2, so that reading overlaps with computation."""
    return min(max(get_threads(), 2), _MAX_TILE_THREADS)


@contextmanager
def open_tile_executor(scheduler: "str | Client | None", thread_count: int) -> Iterator[TileExecutor]:
    """Yield an executor on the Dask `scheduler`, or on `thread_count` threads (0: the calling thread)."""
    if scheduler is not None:
        with _open_client(scheduler) as client:
            worker_thread_count = sum(client.nthreads().values())
            scene_count = min(max(worker_thread_count, _MIN_ACTIVE_SCENES), _MAX_ACTIVE_SCENES)
            yield TileExecutor(functools.partial(_search_on_cluster, client), scene_count)
        return
    pool = ThreadPoolExecutor(thread_count, "sarcfar-tile") if thread_count else None
    try:
        yield TileExecutor(functools.partial(_search_locally, pool), max(thread_count, _MIN_ACTIVE_SCENES))
    finally:
        if pool:
            pool.shutdown(wait=False, cancel_futures=True)


def _search_locally(pool: Executor | None, plan_factory: Callable[[], SearchPlan]) -> _PlanAndResults:
    plan = plan_factory()
    search_one_tile = functools.partial(search_tile, plan=plan)
    # Dispatching a single tile to another thread would only add latency.
    map_tiles = pool.map if pool and len(plan.tiles) > 1 else map
    return plan, map_tiles(search_one_tile, plan.tiles)


def _search_on_cluster(client: "Client", plan_factory: Callable[[], SearchPlan]) -> _PlanAndResults:
    """Submit tile tasks that depend on the plan's future. Dask cancels tasks whose futures are released."""
    plan_future = client.submit(functools.partial(_run_on_worker, plan_factory), key=f"plan-{uuid.uuid4()}")
    plan = plan_future.result()
    tile_futures = [
        client.submit(
            functools.partial(_run_on_worker, search_tile, tile), plan_future, key=f"tile-{uuid.uuid4()}"
        )
        for tile in plan.tiles
    ]
    return plan, (future.result() for future in tile_futures)


def _run_on_worker[Result](task: Callable[..., Result], *arguments: object) -> Result:
    try:
        return task(*arguments)
    except EXPECTED_ERRORS as error:
        # GDAL's exceptions cannot be unpickled, so one in the context would corrupt this exception.
        error.__context__ = None
        raise


@contextmanager
def _open_client(scheduler: "str | Client") -> Iterator["Client"]:
    client = _connect_client(scheduler) if isinstance(scheduler, str) else scheduler
    try:
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise SettingError(
                f"`scheduler` {scheduler} has no workers after {_WORKER_TIMEOUT_SECONDS} s; "
                "start one with: dask worker ADDRESS"
            ) from None
        yield client
    finally:
        if client is not scheduler:
            client.close()


def _connect_client(address: str) -> "Client":
    if not address.strip():
        raise SettingError(f"`scheduler` must be an address such as tcp://host:8786, got {address!r}")
    try:
        return require_module("distributed", "dask").Client(
            address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise SettingError(f"`scheduler` {address} cannot be reached ({error})") from None
