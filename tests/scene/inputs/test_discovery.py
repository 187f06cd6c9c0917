from datetime import UTC, datetime

import numpy as np
import pytest

from sarcfar.scene import Options, detect_scenes, open_scene
from sarcfar.scene._inputs.discovery import find_sources
from tests.scene import synthetic
from tests.scene.synthetic import UTM, write_raster

POWER = synthetic.simulate_sea_power()
HYP3 = "S1A_IW_20240102T030405_DVP_RTC10_G_gpuned_1A2B"
OPERA = "OPERA_L2_RTC-S1_T069-147170-IW1_20240102T030405Z_20240301T140222Z_S1A_30_v1.0"
MEASUREMENT = "s1a-iw-grd-{}-20240102t030405-20240102t030430-051234-063abc-00{}.tiff"
# The directory, the images and the ancillary files.
PUBLISHED = {
    "HyP3": (
        HYP3,
        [f"{HYP3}_VV.tif", f"{HYP3}_VH.tif"],
        [
            HYP3 + suffix
            for suffix in ("_ls_map.tif", "_area.tif", "_inc_map.tif", "_dem.tif", "_rgb.tif", ".png")
        ],
    ),
    "OPERA": (
        OPERA,
        [f"{OPERA}_VV.tif", f"{OPERA}_VH.tif"],
        [OPERA + suffix for suffix in ("_mask.tif", "_BROWSE.png", ".h5", "_number_of_looks.tif")],
    ),
    "Planetary Computer": (
        synthetic.PRODUCT,
        ["measurement/iw-vv.rtc.tiff", "measurement/iw-vh.rtc.tiff"],
        [],
    ),
    "xView3": ("05bc615a9b0e1159t", ["VV_dB.tif", "VH_dB.tif"], ["bathymetry.tif", "owiWindSpeed.tif"]),
    "ALOS": (
        "N23W161_20",
        ["N23W161_20_sl_HH_F02DAR.tif", "N23W161_20_sl_HV_F02DAR.tif"],
        [f"N23W161_20_{layer}_F02DAR.tif" for layer in ("date", "linci", "mask")],
    ),
    "measurement files": ("grd", [MEASUREMENT.format("vv", 1), MEASUREMENT.format("vh", 2)], []),
}


def create_empty_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize(("name", "images", "ancillary_files"), PUBLISHED.values(), ids=PUBLISHED)
def test_acquisition_is_one_scene_for_every_input_form(tmp_path, name, images, ancillary_files):
    create_empty_files(directory := tmp_path / name, images + ancillary_files)
    individual_files = sorted(directory / file for file in images + ancillary_files)
    for inputs in ([directory], [tmp_path], individual_files, [directory / images[1], directory]):
        (source,) = find_sources(inputs)
        assert source.list_files() == [directory / image for image in images]
    assert [source.list_files() for source in find_sources([directory / images[1]])] == [
        [directory / images[1]]
    ]


@pytest.mark.parametrize("publisher", ["HyP3", "OPERA", "Planetary Computer"])
def test_file_names_give_time_and_scale(tmp_path, publisher):
    name, images, _ = PUBLISHED[publisher]
    for image in images:
        write_raster(tmp_path / name / image, POWER, nodata=0, **UTM)
    (result,), _ = detect_scenes(tmp_path / name, options=Options(land="none"))
    synthetic.assert_detected(result.ships)
    assert {(ship.polarisation, ship.time) for ship in result.ships} == {
        ("VV+VH", datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC))
    }


def test_unrelated_files_with_similar_names_are_not_grouped(tmp_path):
    names = ["1.png", "a_1_VV.tif", "a_2_VH.tif", "bay_VV.tif", "bay_area_VV.tif", "c_VH.png", "c_VV.png"]
    names += ["port_mask.tif", "wind_farm.tif"]
    create_empty_files(tmp_path, [*names, "old/bay_VV.tif", "masks/bay_VV_mask.tif"])
    assert [source.path.name for source in find_sources([tmp_path])] == names


def test_acquisition_on_two_grids_is_rejected(tmp_path):
    write_raster(tmp_path / "a_VV.tif", synthetic.simulate_sea_counts(), **UTM)
    shifted = UTM["transform"] @ synthetic.rasterio.Affine.translation(9, 0)
    write_raster(tmp_path / "a_VH.tif", synthetic.simulate_sea_counts(), **UTM | {"transform": shifted})
    with pytest.raises(ValueError, match="on different grids"):
        open_scene(tmp_path)
    assert open_scene(tmp_path, band="vh").channels[0].polarisation == "VH"


def test_empty_directory_fails_only_when_opened(tmp_path):
    (source,) = find_sources([tmp_path])
    with pytest.raises(ValueError, match="holds no product, raster or image"):
        open_scene(source)


def test_file_name_too_long_for_sidecar_opens(tmp_path):
    path = write_raster(tmp_path / "a.tif", synthetic.simulate_sea_counts()).rename(
        tmp_path / f"{'a' * 250}.tif"
    )
    assert open_scene(path).shape == (300, 400)


def test_fingerprint_changes_when_any_file_changes(tmp_path):
    product = synthetic.write_product(tmp_path, {"VV": np.ones((9, 9), "u2")})
    (source,) = find_sources([product])
    before = source.compute_fingerprint()
    assert before == source.compute_fingerprint()
    next(product.glob("annotation/*")).write_text("<product/>")
    assert before != source.compute_fingerprint()


def test_time_argument_overrides_file_time(tmp_path):
    path = write_raster(tmp_path / f"{synthetic.PRODUCT}.tif", np.ones((9, 9), "u2"))
    for time in ("2020-05-06T09:08+02:00", "2020-05-06 07:08", datetime(2020, 5, 6, 7, 8)):
        assert open_scene(path, time=time).start_time == datetime(2020, 5, 6, 7, 8, tzinfo=UTC)
    with pytest.raises(ValueError, match="`time` must be in ISO 8601"):
        open_scene(path, time="06/05/2020")
