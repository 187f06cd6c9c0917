"""Behaviour that needs a separate process: forked workers, SIGINT and a full disk."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import sarcfar
from sarcfar import simulate
from sarcfar.pictures import read_picture, write_picture
from sarcfar.scene import detect_scenes
from tests.cli.test_mcfar import assert_mask

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")


def start_command(*arguments):
    command = [sys.executable, "-m", "sarcfar", *arguments, "--threads", "2"]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.fixture
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for k in range(70):
        write_picture(f"in/{k:02}.png", simulate.picture((64, 64), 1, seed=k).image)
    Path("in/33.png").write_text("no")


def test_forked_workers_match_a_single_process(input_directory):
    process = start_command("detect", "in", "-o", "forked.geojson")
    assert process.communicate()[1] == "error: in/33.png: is not a PNG, JPEG, BMP or TIFF image\n"
    assert process.returncode == 1 and len(detect_scenes("in", "plain.geojson").results) == 69
    assert Path("forked.geojson").read_text() == Path("plain.geojson").read_text()


def test_sigint_stops_forked_workers_and_leaves_complete_files(input_directory):
    for k in range(3000):
        Path(f"in/more{k}.png").hardlink_to("in/00.png")
    process = start_command("mcfar", "in", "-o", "out")
    while not Path("out/69_mask.png").exists():
        assert process.poll() is None
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate()[1] and process.returncode != 0
    masks = list(Path("out").iterdir())
    assert 69 <= len(masks) < 3000
    for mask in masks:
        assert_mask(mask, sarcfar.mcfar(read_picture(f"in/{mask.name.replace('_mask', '')}")))


def test_sigint_does_not_wait_for_a_long_kernel(input_directory):
    script = """if True:
        import os, signal, sys, threading
        from sarcfar import cli, pictures
        from sarcfar._base.files import create_atomic_path

        def block_forever(path, pixels):
            with create_atomic_path(path) as partial:
                partial.touch()
                os.kill(os.getpid(), signal.SIGINT)
                threading.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        pictures.write_picture, sys.argv[1:] = block_forever, ["mcfar", "in/00.png", "-o", "out"]
        cli.main()
    """
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 130
    assert list(Path("out").iterdir()) == []


def test_killed_worker_gives_an_error_per_unprocessed_file():
    script = """if True:
        import os, signal
        from sarcfar.scene._inputs.discovery import find_sources
        from sarcfar.scene._jobs.workers import TaskRunner
        work = lambda k: os.kill(os.getpid(), signal.SIGKILL) if k == 40 else k
        runner = TaskRunner(find_sources(map(str, range(70))), work)
        with runner.run_tasks(range(70), 1, fork=True) as results:
            print(*results, sep="\\n")
    """
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert (
        len(lines) == 70
        and lines[0] == "0"
        and lines[40].startswith("40: not done, since a worker was killed")
    )


@pytest.mark.parametrize("output", ["mcfar -o o.tif", "mcfar -o o.png", "detect -o o.csv --land none"])
def test_a_full_disk_is_one_line_and_keeps_the_earlier_file(run, output):
    import resource

    from tests.scene import synthetic

    synthetic.write_raster(Path("a.tif"), synthetic.simulate_sea_counts(), **synthetic.UTM)
    arguments, name = [*output.split(), "a.tif"], output.split()[2]
    assert run(*arguments).status == 0
    before, limits = (
        {path: path.read_bytes() for path in Path().iterdir()},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[Path(name)]) - 1, limits[1]))
    try:
        status, _, err = run(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and err.count("\n") == 1 and err.endswith(f"{name}: file too large\n")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
