"""Running commands under time limits, so that whatever they wrote survives in one archive."""

import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import tarfile
import time
from pathlib import Path
from typing import NamedTuple

from sarcfar._base.files import create_atomic_path

MAX_FILE_BYTES = 6 * 2**20
"""Larger files, such as a training's state, stay out of the archive, to keep its download small."""

_ARCHIVE_INTERVAL_S = 20
_NO_TESTS_STATUS = 5  # pytest's exit status


class StageGroup(NamedTuple):
    """Named commands that run in parallel for `timeout` seconds plus the unused time of earlier groups."""

    timeout: float
    commands: dict[str, list[str]]


class StageRunner:
    """Logs go to `directory`, which is packed into `archive` periodically."""

    def __init__(
        self, directory: Path, archive: Path, environment: dict[str, str], cwd: Path, max_parallel: int
    ):
        self.directory, self.archive, self.environment = directory, archive, environment
        self.cwd, self.max_parallel = cwd, max_parallel
        self.outcomes, self._running, self._archived_at = {}, {}, 0.0

    def run_groups(self, groups):
        """Run every group, whatever the others do, and return whether none failed."""
        deadline = time.monotonic()
        try:
            for group in groups:
                deadline += group.timeout
                self._run_group(dict(group.commands), deadline)
        finally:
            for name in list(self._running):
                self._terminate_stage(name, "FAILED, interrupted")
            self._write_archive()
        return not any(outcome.startswith("FAILED") for outcome in self.outcomes.values())

    def _run_group(self, pending, deadline):
        while (pending or self._running) and time.monotonic() < deadline:
            while pending and len(self._running) < self.max_parallel:
                name = next(iter(pending))
                self._start_stage(name, pending.pop(name))
            time.sleep(0.05)
            for name, (process, _) in list(self._running.items()):
                if (status := process.poll()) is not None:
                    self._terminate_stage(
                        name,
                        {0: "passed", _NO_TESTS_STATUS: "skipped"}.get(
                            status, f"FAILED with status {status}"
                        ),
                    )
            if time.monotonic() > self._archived_at + _ARCHIVE_INTERVAL_S:
                self._write_archive()
        for name in list(self._running):
            self._terminate_stage(name, "FAILED, timeout")
        for name in pending:
            self._record_outcome(name, "FAILED, timeout before it started")
        self._write_archive()

    def _start_stage(self, name, command):
        if shutil.which(command[0]) is None:
            self._record_outcome(name, f"skipped, {command[0]} is not on the PATH")
            return
        with (self.directory / f"{name}.log").open("w") as log:
            # In a process group of its own, so that its children and theirs can be ended with it.
            process = subprocess.Popen(
                command, cwd=self.cwd, env=self.environment, stdout=log, stderr=log, process_group=0
            )
        self._running[name] = process, time.monotonic()

    def _terminate_stage(self, name, outcome):
        process, start = self._running.pop(name)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        last_line = (self.directory / f"{name}.log").read_text(errors="replace").strip().rpartition("\n")[2]
        self._record_outcome(name, f"{outcome} in {time.monotonic() - start:.0f} s: {last_line[:200]}")

    def _record_outcome(self, name, outcome):
        self.outcomes[name] = outcome
        print(f"{name}: {outcome}", flush=True)

    def _write_archive(self):
        (self.directory / "summary.txt").write_text(
            "".join(f"{name}: {text}\n" for name, text in self.outcomes.items())
        )
        # Each stage has its own file of timings; `benchmarks.report` takes them as one.
        if parts := [
            json.loads(path.read_text()) for path in sorted(self.directory.glob("[!.]*.timings.json"))
        ]:
            merged = parts[0] | {"benchmarks": [timing for part in parts for timing in part["benchmarks"]]}
            (self.directory / "gpu.json").write_text(json.dumps(merged))
        with (
            create_atomic_path(self.archive) as temporary_path,
            tarfile.open(temporary_path, "w:gz", compresslevel=1) as archive,
        ):
            for path in sorted(self.directory.rglob("*")):
                # A running stage may replace or remove its files at any moment.
                with contextlib.suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
                    entry = archive.gettarinfo(arcname=path.relative_to(self.directory.parent), fileobj=file)
                    if entry.size <= MAX_FILE_BYTES:
                        content = file.read()
                        entry.size = len(content)
                        archive.addfile(entry, io.BytesIO(content))
        self._archived_at = time.monotonic()
