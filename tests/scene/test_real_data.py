import csv
from xml.etree import ElementTree

import numpy as np
import pytest

import sarcfar
from sarcfar.pictures import read_picture
from sarcfar.scene import detect_scene, open_scene

rasterio = pytest.importorskip("rasterio")


def test_ssdd_offshore_f1_is_at_least_0_95(real_data):
    directory, true_positives, total = real_data / "ssdd", 0, 0
    for name in (directory / "ImageSets/Main/test_offshore.txt").read_text().split():
        labels = ElementTree.parse(directory / "Annotations" / f"{name}.xml").iter("bndbox")
        boxes = np.array(
            [[float(box.findtext(tag)) for tag in ("xmin", "ymin", "xmax", "ymax")] for box in labels]
        )
        ships = sarcfar.detect(read_picture(directory / "JPEGImages" / f"{name}.jpg"))
        centres = np.reshape([(ship.col + 0.5, ship.row + 0.5) for ship in ships], (-1, 1, 2))
        true_positives += (
            ((boxes[:, :2] <= centres) & (centres <= boxes[:, 2:])).all(axis=2).any(axis=0).sum()
        )
        total += len(ships) + len(boxes)
    assert 2 * true_positives / total >= 0.95


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_measured_sizes_agree_with_ais_dimensions(real_data):
    length_errors, width_ratios, directory = [], [], real_data / "opensarship"
    for record in csv.DictReader((directory / "ships.csv").read_text().splitlines()):
        length, beam = float(record["ais_length_m"]), float(record["ais_width_m"])
        with rasterio.open(directory / "chips" / record["chip"]) as file:
            chip = file.read(file.count)
        ships, centre = sarcfar.detect(chip, scale="amplitude", pixel_size=10), len(chip) / 2
        if 20 <= length <= 400 and beam and ships:
            ship = min(ships, key=lambda ship: np.hypot(ship.row - centre, ship.col - centre))
            length_errors.append(abs(ship.length_m - length))
            width_ratios.append(ship.width_m / beam)
    assert len(length_errors) > 180 and np.mean(length_errors) < 19 and 0.8 < np.median(width_ratios) < 1.2


def test_los_angeles_counts_match_regression_snapshot(real_data):
    """Regression snapshot: the counts are this detector's recorded output, not ground truth."""
    result = detect_scene(real_data / "rasters" / "los_angeles_db.tif")
    assert sum(ship.detection.contrast_db > 19 for ship in result.ships) == 43
    # South of the breakwaters, all but one faint object are ghosts of the port and its ships.
    assert sum(ship.detection.contrast_db < 19 and ship.detection.row > 300 for ship in result.ships) == 1
    assert sum("ghost" in ship.flags for ship in result.rejected) >= 10


def test_inland_mostly_nan_and_complex_rasters_are_interpreted_correctly(real_data):
    rasters = real_data / "rasters"
    assert "no sea is left" in detect_scene(rasters / "inland_db.tif").summary()
    panama = detect_scene(rasters / "panama_mostly_nan_db.tif")
    assert panama.settings["scale"] == ["db"] and panama.nodata_share == pytest.approx(0.95, abs=0.01)
    complex_chip = detect_scene(rasters / "coast_slc_cint16.tiff")
    assert complex_chip.settings["looks"] == [pytest.approx(1, abs=0.2)] and complex_chip.ships[0].lon is None
    on_land = [ship.confidence for ship in complex_chip.ships if ship.detection.row < 300]
    assert len(on_land) > 30 and np.median(on_land) < 0.2


def test_sentinel1_product_metadata_is_parsed(real_data):
    scene = open_scene(next((real_data / "safe").glob("S1B*")))
    assert (scene.shape, scene.pixel_size, scene.channels[0].polarisation) == ((16705, 26102), (10, 10), "VV")
    assert scene.time_at(16704).isoformat().startswith("2021-12-23T05:11:47.593")
