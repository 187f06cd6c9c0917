import functools
import importlib.metadata

import pytest

from sarcfar._base import devices
from sarcfar._bench import cases


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["sarcfar"] = description = devices.describe_environment()
    for package in ("opencv-python-headless", "kornia"):
        if next(importlib.metadata.distributions(name=package), None):
            description[package] = importlib.metadata.version(package)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not devices.count_gpus():
        pytest.skip("needs a CUDA device")


_simulate_sea = functools.lru_cache(maxsize=2)(cases.simulate_sea)


@pytest.fixture
def sea():
    """``sea(shape, dtype)``: Rayleigh amplitude with ships and no zero."""
    return _simulate_sea


@pytest.fixture
def race(benchmark):
    """``race(table, case, tool, function, pixels)`` times one entry of a table in the docs.

    With a `column`, the entry shares a cell with its baseline's.
    """

    def time_entry(table, case, tool, function, pixels=None, **column):
        benchmark.group = f"{table}: {', '.join([case, *column.values()])}"
        benchmark.extra_info.update(table=table, case=case, tool=tool, pixels=pixels, **column)
        function()
        benchmark(function)

    return time_entry
