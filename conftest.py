"""Fixtures shared by tests/ and the tests of the benchmark tools."""

import os
import signal
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The directory of real SAR data, which is not part of the repository."""
    directory = Path(os.environ.get("SARCFAR_DATA", Path(__file__).parents[1] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("real SAR data is absent; set SARCFAR_DATA to its directory")
    return directory


@pytest.fixture(scope="session", autouse=True)
def default_sigint_handler():
    """Background jobs of a shell, and their child processes, inherit SIG_IGN for SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
