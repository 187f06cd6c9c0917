"""The commands that measure the kernels, as far as they can be tried without a GPU."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tarfile
import zipfile
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks import report
from benchmarks.gpu import check, instructions, pack, stages
from benchmarks.gpu.stages import MAX_FILE_BYTES, StageGroup, StageRunner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GPU runs are for Linux")


def build_python_command(code):
    return [sys.executable, "-c", code]


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which would turn the stage's timing off
    (directory := tmp_path / "results").mkdir()
    return StageRunner(directory, tmp_path / "out.tar.gz", dict(os.environ), pack.ROOT, max_parallel=4)


def read_archive(runner):
    with tarfile.open(runner.archive) as archive:
        return {entry.name.removeprefix("results/"): archive.extractfile(entry).read() for entry in archive}


def test_failed_stages_do_not_stop_the_others(runner):
    write_large_file = f"open({str(runner.directory / 'state')!r}, 'wb').write(bytes({MAX_FILE_BYTES + 1}))"
    groups = [
        StageGroup(0.2, {"slow": ["sleep", "60"]}),
        StageGroup(
            60,
            {
                "fine": build_python_command(f"{write_large_file}; print('7 done')"),
                "broken": build_python_command("exit(3)"),
                "absent": ["no-such"],
            },
        ),
    ]
    assert not runner.run_groups(groups)
    files = read_archive(runner)
    for line in (
        "slow: FAILED, timeout",
        "fine: passed",
        "broken: FAILED with status 3",
        "absent: skipped",
    ):
        assert line in files["summary.txt"].decode()
    assert files["fine.log"] == b"7 done\n"
    assert "state" not in files


def test_timeout_kills_the_child_processes_of_a_stage(runner, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = subprocess.Popen(["cat", pipe])  # It ends when the last writer has.
    runner.run_groups([StageGroup(1, {"parent": ["sh", "-c", f"sleep 60 > {pipe} & wait"]})])
    assert reader.wait(20) == 0


def test_killed_stage_keeps_its_failures_and_timings(runner, tmp_path):
    pytest.importorskip("pytest_benchmark")
    (tests := tmp_path / "bench_it.py").write_text(
        "import os\n"
        "def test_timed(race): race('gpu-calls', 'sum', 'uint8', int, 1)\n"
        "def test_failing(): raise KeyError('the cause')\n"
        f"def test_killed(): os.kill(os.getpid(), {int(signal.SIGKILL)})\n"
    )
    plugins = ["-p", "benchmarks.gpu.results_plugin", "-p", "benchmarks.conftest", "-p", "no:cacheprovider"]
    options = ["--benchmark-max-time=0.001", f"--timings={runner.directory / 'it.timings.json'}"]
    assert not runner.run_groups(
        [StageGroup(120, {"it": [sys.executable, "-m", "pytest", str(tests), *plugins, *options]})]
    )
    files = read_archive(runner)
    assert b"KeyError: 'the cause'" in files["it.log"]
    (entry,) = report.summarize_run(json.loads(files["gpu.json"]))["entries"]
    assert entry["case"] == "sum" and entry["seconds"] > 0


@pytest.fixture(params=["measure", "tune", "train"])
def groups(request, tmp_path):
    planner = check.RunPlanner(tmp_path, tmp_path, tmp_path, is_dry_run=False)
    return getattr(planner, f"plan_{request.param}")()


def test_run_ends_within_nine_minutes_if_every_stage_hangs(groups, runner, monkeypatch):
    """The clock and the processes are simulated."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    hung_process = SimpleNamespace(pid=None, poll=lambda: None, wait=lambda: None)
    system = mock.Mock(**{"Popen.return_value": hung_process})
    monkeypatch.setattr(stages, "time", clock)
    for module in ("os", "subprocess", "shutil"):
        monkeypatch.setattr(stages, module, system)
    assert not runner.run_groups(groups)
    assert 60 < clock.now < 530
    assert system.killpg.call_count == system.Popen.call_count >= len(groups)
    summary = read_archive(runner)["summary.txt"].decode()
    assert all(f"{name}: FAILED, timeout" in summary for group in groups for name in group.commands)
    assert summary.splitlines()[-1].startswith("bench: FAILED, timeout in")


def test_stages_name_modules_files_and_tests_that_exist(groups):
    for command in (command for group in groups for command in group.commands.values()):
        for option, value in pairwise(command):
            if option in ("-m", "-p") and "." in value:
                assert importlib.util.find_spec(value)
            elif ".py" in value and value != sys.executable:
                path, _, function = value.partition("::")
                assert f"def {function or 'test_'}" in (pack.ROOT / path).read_text()


def test_measure_starts_with_the_headline_timings(tmp_path):
    groups = check.RunPlanner(tmp_path, tmp_path, tmp_path, is_dry_run=False).plan_measure()
    assert [[*group.commands] for group in groups[:4]] == [
        ["headline"],
        ["peaks"],
        ["detect"],
        ["prediction"],
    ]


def test_dry_run_of_the_sweep_writes_the_shape_table(tmp_path):
    assert check.main([str(tmp_path), "--run", "tune", "--only", "sweep-uint8", "--rehearse"]) == 0
    with tarfile.open(tmp_path / "gpu-tune.tar.gz") as archive:
        shapes = json.load(archive.extractfile("gpu-tune/sliding_window_configs.json"))
    assert shapes["90"]["uint8"].keys() == shapes["any"]["uint8"].keys()


def test_missing_gpu_exits_with_status_1(monkeypatch, capsys):
    monkeypatch.setattr(check.devices, "count_gpus", lambda: 0)
    with pytest.raises(SystemExit, match="1"):
        check.main([])
    assert "no CUDA device" in capsys.readouterr().err


def test_pack_size_is_within_max_bytes(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(pack, "list_tracked_files", lambda: [pack.ROOT / "setup.cfg"])
    tar, counts = pack.write_pack(real_data, tmp_path / "pack", max_bytes=pack.RESERVED_BYTES + 2**20)
    assert 2**19 < tar.stat().st_size < 1.1 * 2**20
    with zipfile.ZipFile(tmp_path / "pack" / "chips.zip") as chips:
        labels = json.loads(chips.read("annotations/train.json"))
        assert {f"images/train/{image['file_name']}" for image in labels["images"]} < set(chips.namelist())
    assert len(labels["annotations"]) >= len(labels["images"]) == counts["train"] > counts["val"] > 0


@pytest.mark.parametrize(
    ("image", "max_count"), [("uint8", 40), ("masked uint8", 70), ("uint16", 80), ("float32", 90)]
)
def test_instructions_per_pixel_regression_snapshot(image, max_count):
    """The bounds are measured counts plus a margin, not requirements."""
    pytest.importorskip("cupy")
    if instructions.find_nvdisasm() is None:
        pytest.skip("needs nvdisasm")
    default_count = instructions.count_instructions(image, window=61, gaps=image == "masked uint8")
    assert default_count.total <= max_count
    assert (
        min(default_count.parts[part] for part in ("threshold_row", "finish_group", "add_rows")) > 1
    )  # all were found
    assert (
        instructions.count_instructions(image, window=201, gaps=image == "masked uint8").total
        <= 1.3 * default_count.total
    )
