"""Tiles, threads and forks change no result."""

import concurrent.futures
import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sarcfar
from sarcfar._base.threads import _migrate_from_core, run_parallel
from sarcfar._core.cpu import backend
from sarcfar._core.cpu.general import ordered_statistic
from sarcfar._core.cpu.tiles import TileSize
from tests.core import reference


@pytest.mark.parametrize("seed", range(40))
def test_tiled_results_equal_untiled_results(monkeypatch, threads, seed):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 5), rng.integers(1, 120), rng.integers(5, 400))
    image = rng.rayleigh(8, shape).astype(rng.choice(["uint8", "uint16", "int16"]))
    choices = [
        {},
        {},
        {"method": "go"},
        {"method": "so"},
        {"method": "os"},
        {"clutter": "gaussian"},
        {"clutter": "lognormal"},
    ]
    window = {
        "guard": tuple(rng.integers(0, 4, 2)),
        "train": tuple(rng.integers(1, 5, 2)),
        **choices[seed % 7],
    }
    window |= {"valid": rng.random(shape) < 0.95, "pfa": 0.5, "looks": 1}
    footprint, radii = rng.random((4, 7)) < 0.7, rng.integers(0, 3, 2)

    def compute_results():
        masks = (
            sarcfar.mcfar(image, open_radius=radii[0], close_radius=radii[1], **window),
            sarcfar.opening(image, footprint),
        )
        sums = [sarcfar.window_sum(image * one, window["train"]) for one in (1, 1.0, 1 + 2j)]
        return (*masks, *sums), sarcfar.threshold(image, **window)

    threads(1)
    untiled, thresholds = compute_results()
    threads(int(rng.integers(2, 6)))
    for name in ("_TILES", "_AVERAGING_TILES", "_SUM_TILES"):
        monkeypatch.setattr(backend, name, dict.fromkeys(getattr(backend, name), TileSize(64, 3000, 300)))
    tiled, tiled_thresholds = compute_results()
    for one, other in zip(untiled, tiled, strict=True):
        assert_array_equal(one, other)
    assert_allclose(tiled_thresholds, thresholds, rtol=1e-6)


def test_large_images_on_several_threads_match_the_reference(rng, threads):
    threads(3)
    power = rng.standard_exponential((2, 1500, 2300), "float32")
    power[0, 700, 1000], power[1, 5, 5] = 1e10, 1e30
    masks = sarcfar.cfar(power, scale="intensity", pfa=0.04, guard=1, train=1, looks=1)
    for image, mask in zip(power, masks, strict=True):
        image = reference.to_power(image, "intensity")
        reference.assert_decisions(mask, image, reference.compute_ca_threshold(image, 0.04, 1, 1))
    counts = rng.integers(0, 256, (2, 1500, 2300), "uint8")
    assert_array_equal(sarcfar.integral_image(counts), counts.cumsum(1, int).cumsum(2))


@pytest.fixture
def images(rng):
    return rng.rayleigh(30, (6, 800, 900)).astype("uint8")


def test_concurrent_calls_equal_one_batched_call(images, threads):
    threads(3)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        masks = list(pool.map(lambda image: sarcfar.mcfar(image, pfa=0.5), [*images] * 8))
    assert_array_equal(masks, [*sarcfar.mcfar(images, pfa=0.5)] * 8)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_loader_workers_run_after_the_parent_has_started_threads(images, threads):
    data = pytest.importorskip("torch.utils.data")
    threads(2)
    expected = sarcfar.mcfar(images, pfa=0.5)
    loader = data.DataLoader(
        images,
        num_workers=2,
        collate_fn=lambda batch: sarcfar.mcfar(batch[0], pfa=0.5),
        multiprocessing_context=multiprocessing.get_context("fork"),
        timeout=120,
    )
    assert_array_equal(list(loader), expected)


class NonAtomicTasks(list):
    """A list whose iterator reads and advances its index in two steps, as on a free-threaded build."""

    def __iter__(self):
        self.next_index = 0
        return iter(self.get_next_task, None)

    def get_next_task(self):
        index = self.next_index
        time.sleep(0.001)  # releases the GIL
        if index >= len(self):
            return None
        self.next_index = index + 1
        return self[index]


@pytest.mark.parametrize("tasks", [NonAtomicTasks(range(50)), range(100_000)], ids=["non-atomic", "range"])
def test_each_task_runs_exactly_once(tasks):
    completed = []
    run_parallel(completed.append, tasks, 4)
    assert sorted(completed) == list(range(len(tasks)))


def test_a_failing_task_is_raised_to_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_parallel(lambda task: 1 / (task - 7), range(20), 3)


@pytest.mark.parametrize("count", [1, 2])
def test_sigint_stops_a_long_ordered_statistic(rng, threads, count, monkeypatch):
    threads(count)
    image, calls, kernel = rng.rayleigh(1, (1500, 1500)), [], ordered_statistic.run_ordered_statistic
    stopped = threading.Event()

    def interrupt_kernel(*arguments):
        calls.append(threading.current_thread())
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return kernel(*arguments)

    monkeypatch.setattr(ordered_statistic, "run_ordered_statistic", interrupt_kernel)
    with pytest.raises(KeyboardInterrupt):
        sarcfar.threshold(image, scale="amplitude", looks=1, method="os", factor=3, guard=0, train=100)
    # A worker that was still processing its tile could not take a new task.
    run_parallel(lambda task: stopped.set() if task else stopped.wait(60), [0, 1], 2)
    assert stopped.is_set()
    assert len(calls) < 10


def test_a_resumed_ordered_statistic_matches_the_reference(rng):
    """The rings are so large that the kernel returns and resumes several times."""
    power = rng.standard_exponential((3, 130, 130))
    power[:, :, 65:] *= 1000
    settings = {"scale": "intensity", "looks": 1, "method": "os", "factor": 0.5, "guard": 0, "train": 64}
    thresholds = sarcfar.threshold(power, **settings)
    for image, y, x in rng.integers(0, (3, 130, 130), (50, 3)):
        ring = power[image].copy()
        ring[y, x] = np.nan
        cells = ring[max(y - 64, 0) : y + 65, max(x - 64, 0) : x + 65]
        assert thresholds[image, y, x] == 0.5 * reference.select_ordered_statistic(
            cells[~np.isnan(cells)], 0.75
        )
    assert_array_equal(sarcfar.cfar(power, **settings), power > thresholds)


@pytest.mark.skipif(sys.platform != "linux", reason="threads are migrated only on Linux")
def test_a_migrated_worker_keeps_its_affinity_mask():
    def migrate_and_compare_affinity():
        before = os.sched_getaffinity(0)
        _migrate_from_core(min(before))
        return os.sched_getaffinity(0) == before

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(migrate_and_compare_affinity).result()


def test_set_threads_overrides_the_environment_and_invalid_counts_raise(monkeypatch, threads):
    monkeypatch.setenv("SARCFAR_THREADS", "5")
    assert sarcfar.get_threads() == 5
    monkeypatch.setenv("SARCFAR_THREADS", "many")
    with pytest.raises(ValueError, match="SARCFAR_THREADS"):
        sarcfar.get_threads()
    threads(3)
    assert sarcfar.get_threads() == 3
    with pytest.raises(ValueError, match="threads must"):
        threads(0)
