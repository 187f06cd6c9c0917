import functools
import os
import signal
import socket
from pathlib import Path

import pytest

from sarcfar.scene import Options, ShipFinder, detect_scenes
from sarcfar.scene._jobs import executors
from tests.scene import synthetic

distributed = pytest.importorskip("distributed")


class WorkerKillingFinder(ShipFinder):
    """Kills the first worker that reaches the centre tile of a scene."""

    def __init__(self, *arguments, marker_path):
        super().__init__(*arguments)
        self.marker_path = marker_path

    def find_bands(self, bands, tile):
        if tile.core.top == tile.core.left == 128 and not self.marker_path.exists():
            self.marker_path.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return super().find_bands(bands, tile)


def test_cluster_result_equals_local_result_after_a_worker_is_killed(tmp_path, monkeypatch):
    synthetic.write_raster(tmp_path / "a.tif", synthetic.simulate_sea_counts(), **synthetic.UTM)
    archive = synthetic.zip_product(
        synthetic.write_product(
            tmp_path, {"VV": synthetic.simulate_sea_counts(), "VH": synthetic.simulate_sea_counts(seed=1)}
        )
    )
    (tmp_path / "bad.tif").write_bytes(b"II*\0 and nothing more")
    synthetic.write_geojson(
        tmp_path / "rig.geojson", {"type": "Point", "coordinates": synthetic.utm_pixel_to_lonlat(60, 70)}
    )
    sources = ["a.tif", "bad.tif", archive.name]
    options = Options(land="none", exclude="rig.geojson", tile=128)
    finder = functools.partial(WorkerKillingFinder, marker_path=tmp_path / "killed")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**settings, local_directory=tmp_path / "dask") as cluster:
        monkeypatch.chdir(tmp_path)  # the workers keep another working directory
        remote = detect_scenes(
            sources,
            "remote.csv",
            options,
            finder=finder,
            scheduler=cluster.scheduler_address,
            quicklook="quicklooks",
        )
    assert int((tmp_path / "killed").read_text()) != os.getpid()
    assert remote == detect_scenes(sources, "local.csv", options)
    assert [len(result.ships) for result in remote.results] == [2, 3] and list(remote.failures) == [
        Path("bad.tif")
    ]
    assert (tmp_path / "remote.csv").read_text() == (tmp_path / "local.csv").read_text()
    assert len(list((tmp_path / "quicklooks").iterdir())) == 2


def test_unreachable_scheduler_raises_value_error(tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    with (
        socket.socket() as reserved_socket
    ):  # bound but not listening, so connections to this reserved port are refused
        reserved_socket.bind(("127.0.0.1", 0))
        with pytest.raises(ValueError, match="cannot be reached"):
            detect_scenes(tmp_path / "a.tif", scheduler=f"tcp://127.0.0.1:{reserved_socket.getsockname()[1]}")
