"""Checking a implementation's masks against the CPU's, and timing it."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sarcfar._base.devices import to_host
from sarcfar._base.errors import format_error
from sarcfar._bench import baselines
from sarcfar._bench.cases import Case
from sarcfar._bench.implementations import GUARD, TRAIN, Implementation

# A float within 1e-5 of its threshold may fall either way, and morphology spreads that to its neighbours.
_FLOAT_MISMATCH_FRACTION, _NEIGHBORHOOD_PIXELS = 1e-5, 25


class Timing(NamedTuple):
    """One implementation on one case. Times are in seconds for each array."""

    tool: str
    seconds: float
    first_call: float
    """Of the whole case, in excess of the median: the time to compile or load kernels."""
    agrees: bool
    error: str | None = None
    """Why a baseline has no time."""


def time_implementations(case: Case, columns: Sequence[Implementation], seconds: float) -> list[Timing]:
    """Time each implementation for about `seconds`. The first one's masks are the reference."""
    timings: list[Timing] = []
    expected: list[np.ndarray] = []
    for implementation in columns:
        try:
            timing, masks = _measure_implementation(case, implementation, seconds, expected)
        except Exception as error:
            if implementation.is_sarcfar:
                raise
            timing = Timing(implementation.name, float("nan"), 0.0, False, format_error(error))
        timings.append(timing)
        expected = expected or masks
    return timings


def _measure_implementation(
    case: Case, implementation: Implementation, seconds: float, expected: list[np.ndarray]
) -> tuple[Timing, list[np.ndarray]]:
    calls = [implementation.prepare(image, case.nodata) for image in case.images]

    def run_calls() -> None:
        for call in calls:
            call()
        implementation.synchronize()

    implementation.synchronize()
    start_time = time.perf_counter()
    masks = [to_host(call()) for call in calls]
    first_seconds = time.perf_counter() - start_time
    agrees = all(
        _is_mask_expected(*pair, case, implementation) for pair in zip(masks, expected or masks, strict=True)
    )
    median_seconds = _measure_median_seconds(run_calls, seconds)
    return Timing(
        implementation.name, median_seconds / len(calls), max(first_seconds - median_seconds, 0), agrees
    ), masks


def _is_mask_expected(
    mask: np.ndarray, expected: np.ndarray, case: Case, implementation: Implementation
) -> bool:
    if not implementation.is_sarcfar:
        return baselines.is_equal_in_interior(mask, expected, GUARD + TRAIN + 6)
    max_mismatch_count = (
        _FLOAT_MISMATCH_FRACTION * mask.size + _NEIGHBORHOOD_PIXELS if case.dtype == "float32" else 0
    )
    return bool((mask != expected).sum() <= max_mismatch_count)


def _measure_median_seconds(run_calls: Callable[[], None], seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start_time := time.perf_counter()) < end or not times:
        run_calls()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)
