import functools

import numpy as np
import pytest

import sarcfar
from sarcfar import cli, pictures, scene, simulate

pytestmark = pytest.mark.gpu

COUNTS = simulate.to_uint16(simulate.sea((1300, 900), 40, looks=4.4, correlated=True).image)


def test_detect_on_cuda_gives_the_cpu_detections():
    import cupy

    expected = sarcfar.detect(COUNTS, pixel_size=10)
    assert sarcfar.detect(COUNTS, pixel_size=10, device="cuda") == expected
    assert sarcfar.detect(cupy.asarray(COUNTS), pixel_size=10, valid=cupy.ones(900, bool)) == expected
    assert len(expected) == 40


def test_detect_scene_on_cuda_gives_the_cpu_detections(tmp_path):
    pictures.write_picture(path := tmp_path / "a.png", COUNTS)
    options = scene.Options(pixel_size=10, tile=256)
    on_gpu = scene.detect_scene(path, options, finder=functools.partial(scene.ShipFinder, device="cuda"))
    assert on_gpu.ships == scene.detect_scene(path, options).ships and on_gpu.settings["device"] == "cuda:0"


def test_mcfar_command_on_cuda_writes_the_cpu_mask(tmp_path, monkeypatch):
    pictures.write_picture(path := tmp_path / "a.png", COUNTS)
    mask = tmp_path / "mask.png"
    monkeypatch.setattr("sys.argv", ["sarcfar", "mcfar", str(path), "-o", str(mask), "--device", "cuda"])
    with pytest.raises(SystemExit) as exit_info:
        cli.main()
    assert not exit_info.value.code
    np.testing.assert_array_equal(pictures.read_picture(mask) > 0, sarcfar.mcfar(COUNTS))
