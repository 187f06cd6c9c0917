import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sarcfar
from sarcfar import simulate
from sarcfar.pictures import read_picture, write_picture

POWER = simulate.sea((120, 150), 3).image
GREY = simulate.to_uint8(POWER)
GREY16 = simulate.to_uint16(
    POWER, 20
)  # nearly all below 256, so keeping only the high byte would lose the sea


def assert_mask(path, expected):
    assert expected.any()
    np.testing.assert_array_equal(read_picture(path), expected * np.uint8(255), strict=True)


def test_directory_of_mixed_formats_gives_one_mask_per_file(run):
    Path("in").mkdir()
    write_picture("in/grey.png", GREY)
    write_picture("in/colour.TIF", np.dstack([GREY] * 3))
    write_picture("in/deep.png", GREY16)
    write_picture("in/deep.tif", GREY16)
    write_picture("in/photo.jpg", GREY)
    assert run("mcfar", "in", "-o", "out") == (0, "wrote 5 masks to out\n", "")
    images = {
        "grey": GREY,
        "colour": GREY,
        "deep_png": GREY16,
        "deep_tif": GREY16,
        "photo": read_picture("in/photo.jpg"),
    }
    for name, image in images.items():
        assert_mask(f"out/{name}_mask.png", sarcfar.mcfar(image))


def test_options_are_passed_to_the_detector(run):
    write_picture("a.png", GREY)
    settings = {
        "pfa": 0.1,
        "guard": 9,
        "train": 4,
        "open_radius": 0,
        "close_radius": 2,
        "looks": 1.5,
        "method": "go",
    }
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert run("mcfar", "a.png", "-o", "m.tif", "--threads", 1, *options).status == 0
    assert_mask("m.tif", sarcfar.mcfar(GREY, **settings))


def test_strips_give_the_whole_images_mask(run, monkeypatch):
    monkeypatch.setattr("sarcfar.scene._jobs.mask_job._STRIP_PIXELS", 1)
    image = simulate.to_uint16(simulate.sea((900, 150), 20).image)
    write_picture("a.tif", image)
    run("mcfar", "a.tif", "-o", ".", "--overlay", "--pfa", 0.3, "--close-radius", 3)
    assert_mask("a_mask.png", sarcfar.mcfar(image, pfa=0.3, close_radius=3))
    assert Image.open("a_overlay.png").size == (150, 900)


def test_float_input_requires_the_scale_option(run):
    write_picture("a.tif", POWER)
    status, _, err = run("mcfar", "a.tif", "-o", "m.png")
    assert status == 1 and err.startswith("error: a.tif: ") and "--scale" in err
    assert run("mcfar", "a.tif", "-o", "m.png", "--scale", "Intensity").status == 0
    assert_mask("m.png", sarcfar.mcfar(POWER, scale="intensity"))


@pytest.mark.parametrize("image", [GREY, GREY16], ids=["8-bit", "16-bit"])
def test_overlay_is_red_on_the_mask_alone(run, image):
    write_picture("a.png", image)
    run("mcfar", "a.png", "-o", ".", "--overlay")
    overlay = np.asarray(Image.open("a_overlay.png"))
    np.testing.assert_array_equal(overlay[..., 0] > overlay[..., 1], sarcfar.mcfar(image))
    assert 15 < np.median(overlay) < 70


def test_geotiff_mask_keeps_georeferencing_and_honours_nodata(run):
    from tests.scene.synthetic import UTM, rasterio, write_raster

    decibels = np.where(np.arange(150) < 20, 55, 10 * np.log10(POWER.astype(float)) - 20)
    write_raster(Path("a.tif"), decibels, nodata=55, **UTM)
    assert run("mcfar", "a.tif", "-o", "out").status == 0
    assert_mask("out/a_mask.tif", sarcfar.mcfar(decibels, scale="db", nodata=55))
    with rasterio.open("out/a_mask.tif") as mask:
        assert (mask.crs, mask.transform) == (UTM["crs"], UTM["transform"])


def test_unreadable_files_are_reported_and_the_others_are_written(run):
    write_picture("valid.png", GREY)
    Path("truncated.png").write_bytes(Path("valid.png").read_bytes()[:500])
    status, out, err = run("mcfar", "truncated.png", "valid.png", "absent.jpg", "-o", "out")
    assert (status, out) == (1, "wrote 1 mask to out; 2 failed\n")
    assert [line.split(": ")[1] for line in err.splitlines()] == ["truncated.png", "absent.jpg"]
    assert [path.name for path in Path("out").iterdir()] == ["valid_mask.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.png -o a.png", "is also an input"),
        ("a.png a_mask.png -o .", "is also an input"),
        ("a.png a_mask.png -o one.png", "pass a directory"),
        ("a.png -o m.jpg", "end in .tif"),
        ("a.png a_mask.png -o out --pfa 2", "pfa"),
        ("a.png -o out --scale linear", "scale"),
        ("a.png -o out --device tpu", "device"),
        ("a.png -o out --threads 0", "threads"),
        ("a.png -o a.png/out", "directory is required"),
        ("empty -o out", "holds no"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(run, arguments, message):
    for name in ("a.png", "a_mask.png"):
        write_picture(name, GREY)
    Path("empty").mkdir()
    status, _, err = run("mcfar", *arguments.split())
    assert status == 1 and err.count("\n") == 1 and message in err
    assert len(list(Path().iterdir())) == 3 and (read_picture("a.png") == read_picture("a_mask.png")).all()


def test_plain_images_need_no_optional_dependency(tmp_path):
    Image.fromarray(GREY16).save(tmp_path / "a.tif", tiffinfo={33922: (0, 0, 0, 1, 1, 0)})  # a tie point
    write_picture(tmp_path / "b.png", GREY)
    absent = "rasterio pyproj shapely pyogrio roaring_landmask dask distributed torch cupy"
    script = f"""if True:
        import sys
        sys.modules.update(dict.fromkeys({absent.split()}))
        from sarcfar.cli import main
        for command in ("mcfar a.tif -o m.png", "detect a.tif b.png -o s.csv --mask m --quicklook m", "demo"):
            sys.argv[1:] = command.split()
            try:
                main()
            except SystemExit as end:
                print("status", end.code)
    """
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert [line for line in process.stdout.splitlines() if line.startswith("status")] == [
        "status 0",
        "status 1",
        "status 0",
    ]
    assert process.stderr.startswith("error: a.tif: rasterio is not installed") and "[geo]" in process.stderr
    assert_mask(tmp_path / "m.png", sarcfar.mcfar(GREY16))
    assert (
        len((tmp_path / "s.csv").read_text().splitlines()) == 4 and (tmp_path / "demo" / "mcfar.png").exists()
    )


def test_tiff_unsupported_by_pillow_names_the_geo_extra(tmp_path, monkeypatch):
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", np.ones((8, 8)))
    monkeypatch.setattr("sarcfar._base.gdal.is_installed", lambda: False)
    with pytest.raises(ValueError, match=r"a\.tif: cannot be read by Pillow .*sarcfar\[geo\]"):
        read_picture(tmp_path / "a.tif")


def test_real_files_give_the_library_mask(run, real_data):
    pytest.importorskip("rasterio")
    image_path = real_data / "ssdd" / "JPEGImages" / "000001.jpg"
    assert run("mcfar", real_data / "rasters", image_path, "-o", "out") == (0, "wrote 5 masks to out\n", "")
    assert_mask("out/000001_mask.png", sarcfar.mcfar(read_picture(image_path)))
