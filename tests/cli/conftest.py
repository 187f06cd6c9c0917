import sys
from typing import NamedTuple

import pytest

from sarcfar import cli, set_threads


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(monkeypatch, capfd, tmp_path):
    """``run(*arguments)`` runs `sarcfar` in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["sarcfar", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CommandResult(exit_info.value.code or 0, *capfd.readouterr())

    yield run_command
    set_threads(None)
