"""An interrupted job resumes from its checkpoint file."""

import functools
from pathlib import Path

import pytest

from sarcfar.scene import Criteria, ShipFinder, detect_scenes
from tests.scene import synthetic


@pytest.fixture(autouse=True)
def scenes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    synthetic.write_raster(Path("in/a.tif"), synthetic.simulate_sea_counts(), **synthetic.UTM)
    synthetic.write_product(Path("in"), {"VV": synthetic.simulate_sea_counts(seed=1)})
    synthetic.write_geojson(
        Path("rig.json"), {"type": "Point", "coordinates": synthetic.utm_pixel_to_lonlat(60, 70)}
    )


def run_job(**arguments):
    """Return the report, and the name prefixes of the scenes that were searched instead of restored."""
    searched = []
    defaults = {"land": "none", "exclude": "rig.json", "on_scene": searched.append, "on_resume": len}
    report = detect_scenes("in", "ships.geojson", **defaults | arguments)
    return report, [result.path.stem[:3] for result in searched]


def interrupt_job_before_writing(**arguments):
    def raise_interrupt(completed, total):
        if completed == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_job(progress=raise_interrupt, **arguments)
    assert not Path("ships.geojson").exists()
    return Path(".ships.geojson.progress")


def test_resumed_job_equals_an_uninterrupted_job():
    checkpoint_path = interrupt_job_before_writing()
    report, searched = run_job(tile=64)
    written = Path("ships.geojson").read_text()
    assert searched == [] and not checkpoint_path.exists()
    assert run_job() == (report, ["S1A", "a"]) and Path("ships.geojson").read_text() == written


@pytest.mark.parametrize(
    ("modify_files", "searched"),
    [
        (
            lambda: synthetic.write_raster(
                Path("in/a.tif"), synthetic.simulate_sea_counts(seed=2), **synthetic.UTM
            ),
            ["a"],
        ),
        (lambda: next(Path("in").glob("*/annotation/*")).touch(), ["S1A"]),
        (lambda: Path("quicklooks/a_quicklook.png").unlink(), ["a"]),
        (lambda: Path("rig.json").touch(), ["S1A", "a"]),
    ],
    ids=["raster", "annotation", "quick-look", "region"],
)
def test_scenes_with_modified_files_are_searched_again(modify_files, searched):
    interrupt_job_before_writing(quicklook="quicklooks")
    modify_files()
    assert run_job(quicklook="quicklooks")[1] == searched


@pytest.mark.parametrize(
    "settings",
    [
        {"exclude_radius": 10},
        {"finder": functools.partial(ShipFinder, criteria=Criteria(pfa=1e-5))},
        {"finder": lambda *scene: ShipFinder(*scene)},
    ],
)
def test_changed_settings_invalidate_the_checkpoint(settings):
    interrupt_job_before_writing(finder=functools.partial(ShipFinder, criteria=Criteria()))
    assert run_job(**{"finder": functools.partial(ShipFinder, criteria=Criteria())} | settings)[1] == [
        "S1A",
        "a",
    ]


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-9], lambda data: data.replace(b'"row": ', b'"row": 1', 1)]
)
def test_scene_with_a_corrupted_record_is_searched_again(corrupt):
    checkpoint_path = interrupt_job_before_writing()
    checkpoint_path.write_bytes(corrupt(checkpoint_path.read_bytes()))
    report, searched = run_job()
    assert len(searched) == 1 and report == run_job()[0]


def test_empty_directory_fails_without_affecting_other_inputs():
    Path("empty").mkdir()
    report = detect_scenes(["empty", "in"], "ships.csv", land="none")
    assert len(report.results) == 2 and list(report.failures) == [Path("empty")]


def test_ships_are_written_when_the_quicklook_write_fails():
    name = Path("in/a.tif").rename("a" * 243 + ".tif")
    with pytest.warns(UserWarning, match="name too long"):
        (result,) = detect_scenes(name, "ships.csv", land="none", quicklook="quicklooks").results
    assert len(result.ships) == len(Path("ships.csv").read_text().splitlines()) - 1 == 3
