"""Synthetic files in the layouts of OPERA CSLC and NISAR GCOV and GSLC."""

import pickle
from datetime import UTC, datetime

import numpy as np
import pytest

from sarcfar.scene import detect_scenes, open_scene
from tests.scene import synthetic
from tests.scene.synthetic import read_all_bands

h5py = pytest.importorskip("h5py")

POWER = synthetic.simulate_sea_power()
COMPLEX = (np.sqrt(POWER) * np.exp(2j * np.pi * np.random.default_rng(0).random(POWER.shape))).astype("c8")
START_TIME = datetime(2025, 3, 14, 17, 30, 20, 500_000, UTC)


def write_grid(path, group_name, layers, coordinate_names=("yCoordinates", "xCoordinates")):
    """Append `layers` on the grid of `synthetic.UTM`."""
    with h5py.File(path, "a") as file:
        group = file.create_group(group_name)
        group.update(layers)
        height, width = next(iter(layers.values())).shape
        group[coordinate_names[0]] = 6_099_995.0 - 10 * np.arange(height)
        group[coordinate_names[1]] = 500_005.0 + 10 * np.arange(width)
        group["projection"] = np.uint32(32631)
    return path


def test_opera_cslc_is_searched_as_file_and_in_directory(tmp_path):
    path = tmp_path / "OPERA_L2_CSLC-S1_T088-187000-IW2_20250314T173020Z_20250315T080000Z_S1A_VV_v1.1.h5"
    write_grid(path, "data", {"VV": COMPLEX, "flattening_phase": POWER}, ("y_coordinates", "x_coordinates"))
    with h5py.File(path, "a") as file:
        file["identification/zero_doppler_start_time"] = np.bytes_("2025-03-14 17:30:20.500000")
    for source in (path, tmp_path):
        (result,), failures = detect_scenes([source], land="none")
        assert not failures and result.time == START_TIME
        synthetic.assert_detected(result.ships)
    assert open_scene(path).geo.lonlat(5, 7) == pytest.approx(synthetic.utm_pixel_to_lonlat(5, 7), abs=1e-9)


def test_nisar_gcov_gives_diagonal_terms_of_frequency_a(tmp_path):
    layers = {"HVHV": POWER / 9, "HHHH": POWER, "HHHV": COMPLEX, "rtcGammaToSigmaFactor": POWER}
    path = write_grid(tmp_path / "a.h5", "science/LSAR/GCOV/grids/frequencyA", layers)
    write_grid(path, "science/LSAR/GCOV/grids/frequencyB", {"VVVV": POWER[:50, :50]})
    with h5py.File(path, "a") as file:
        file["science/LSAR/identification/zeroDopplerStartTime"] = np.bytes_("2025-03-14T17:30:20.500000000")
    scene = pickle.loads(pickle.dumps(open_scene(path)))
    assert [(band.polarisation, band.scale) for band in scene.channels] == [
        ("HH", "intensity"),
        ("HV", "intensity"),
    ]
    np.testing.assert_array_equal(read_all_bands(scene), [POWER, POWER / 9])
    assert scene.geo.lonlat(5, 7) == pytest.approx(synthetic.utm_pixel_to_lonlat(5, 7), abs=1e-9)
    assert scene.start_time == START_TIME


def test_nisar_gslc_in_half_precision_is_complex(tmp_path):
    pairs = np.rec.fromarrays([COMPLEX.real, COMPLEX.imag], [("r", "f2"), ("i", "f2")])
    path = write_grid(tmp_path / "a.h5", "science/LSAR/GSLC/grids/frequencyA", {"HH": pairs})
    np.testing.assert_allclose(read_all_bands(open_scene(path))[0], COMPLEX, rtol=1e-3)


def test_invalid_product_is_rejected_and_other_hdf5_is_read(tmp_path):
    path = write_grid(tmp_path / "a.h5", "science/LSAR/GCOV/grids/frequencyA", {"HHHH": POWER})
    (tmp_path / "truncated.h5").write_bytes(path.read_bytes()[:100_000])
    with h5py.File(path, "a") as file:
        del file["science/LSAR/GCOV/grids/frequencyA/projection"]
    for name in ("truncated.h5", "a.h5"):
        with pytest.raises(ValueError, match=f"{name}: cannot be read as HDF5"):
            open_scene(tmp_path / name)
    with h5py.File(tmp_path / "sigma0_VV.h5", "w") as file:
        file["data"] = POWER
    np.testing.assert_array_equal(read_all_bands(open_scene(tmp_path / "sigma0_VV.h5"))[0], POWER)
