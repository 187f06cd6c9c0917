"""A pytest plugin that writes each failure and each timing as it comes, so that a time limit loses none."""

import json
import sys
from pathlib import Path

import pytest

from sarcfar._base.files import create_atomic_path


def pytest_addoption(parser):
    parser.addoption("--timings", type=Path, help="pytest-benchmark's JSON, rewritten after each benchmark")


def pytest_configure(config):
    config.pluginmanager.register(ResultRecorder(config))


class ResultRecorder:
    def __init__(self, config):
        self.config, self.machine, self.benchmarks = config, None, []

    def pytest_runtest_logreport(self, report):
        if report.failed and not hasattr(self.config, "workerinput"):  # xdist's workers pass reports on
            terminal = self.config.get_terminal_writer()
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        benchmark = item.funcargs.get("benchmark") if report.when == "call" else None
        if report.failed and not is_cuda_context_valid():
            item.session.shouldstop = "the GPU's context is lost, so every later test would fail too"
        elif report.passed and benchmark is not None and benchmark.stats and self.config.option.timings:
            self.write_timing(benchmark.stats.as_dict(include_data=False))
        return report

    def write_timing(self, timing):
        if self.machine is None:
            self.machine = self.config.hook.pytest_benchmark_generate_machine_info(config=self.config)
            self.config.hook.pytest_benchmark_update_machine_info(
                config=self.config, machine_info=self.machine
            )
        self.benchmarks.append(timing)
        with create_atomic_path(self.config.option.timings) as temporary_path:
            temporary_path.write_text(
                json.dumps({"machine_info": self.machine, "benchmarks": self.benchmarks}, default=str)
            )


def is_cuda_context_valid():
    """After a kernel has read a bad address, every call to CUDA in that process fails."""
    try:
        if cupy := sys.modules.get("cupy"):
            cupy.cuda.runtime.deviceSynchronize()
    except RuntimeError:
        return False
    return True
