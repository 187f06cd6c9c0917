import zipfile
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from PIL import Image

from sarcfar import simulate
from sarcfar.scene import Options, Window, detect_scene, open_scene
from sarcfar.scene._inputs.discovery import find_sources
from tests.scene import synthetic
from tests.scene.synthetic import SHIPS, UTM, assert_detected, write_raster

POWER = synthetic.simulate_sea_power()
COUNTS = simulate.to_uint16(POWER)
DB = (10 * np.log10(POWER) - 18).astype(np.float32)
BORDER = np.arange(400) < 40


def detect_without_land(path, **options):
    return detect_scene(path, Options(land="none", **options))


def find_scenes(inputs):
    return [source.name for source in find_sources(inputs)]


def summarize_ships(result):
    return [(ship.detection, ship.lon, ship.lat, ship.time, ship.polarisation) for ship in result.ships]


FORMS = {
    "strips": (COUNTS, {}),
    "compressed strips": (COUNTS, {"compress": "lzw"}),
    "big-endian tiles": (COUNTS, {"tiled": True, "endianness": "big"}),
    "COG": (COUNTS, {"driver": "COG", "blocksize": 128}),
    "int32": (COUNTS.astype("i4"), {}),
    "complex integers": (COUNTS * np.exp(1j * COUNTS), {"dtype": "complex_int16"}),
    "complex floats": ((COUNTS * np.exp(1j * COUNTS)).astype("c8"), {}),
    "dB": (DB, {}),
    "dB as float64": (DB.astype("f8"), {}),
    "positive dB, by its unit": (DB + 60, {"units": ["dB"]}),
    "packed dB": ((DB * 100).astype("i2"), {"scales": [0.01]}),
    "intensity, by its name": (POWER / 50, {"names": ["Sigma0_VV"]}),
    "dB under the name of intensity": (DB, {"names": ["Sigma0_VV"]}),
    "amplitude, by a tag": (np.sqrt(POWER), {"tags": {"scale": "Amplitude"}}),
    "RGB": (np.stack([simulate.to_uint8(POWER)] * 3), {}),
}


@pytest.mark.parametrize(("pixels", "profile"), FORMS.values(), ids=FORMS)
def test_raster_is_searched_correctly_without_options(tmp_path, pixels, profile):
    result = detect_without_land(write_raster(tmp_path / "a.tif", pixels, **UTM, **profile), tile=128)
    assert_detected(result.ships)
    assert result.settings["looks"] == [pytest.approx(4.4, rel=0.1)]
    assert result.searched_km2 == pytest.approx(12, rel=0.002)


BORDERS = {
    "undeclared zeros": (COUNTS, 0, None),
    "declared": (COUNTS, 65535, 65535),
    "zeros besides what is declared": (COUNTS, 0, 65535),
    "undeclared 0 dB": (DB, 0, None),
    "undeclared -9999": (DB, -9999, None),
    "undeclared lowest float": (DB, np.finfo("f4").min, None),
    "declared lowest float": (DB, np.finfo("f4").min, float(np.finfo("f4").min)),
    "NaN": (DB, np.nan, np.nan),
    "8-bit, declared": (simulate.to_uint8(POWER), 0, 0),
}


@pytest.mark.parametrize(("pixels", "fill", "declared"), BORDERS.values(), ids=BORDERS)
def test_border_fill_is_no_data(tmp_path, pixels, fill, declared):
    pixels = np.where(BORDER, fill, pixels).astype(pixels.dtype)
    result = detect_without_land(write_raster(tmp_path / "a.tif", pixels, nodata=declared, **UTM))
    assert_detected(result.ships)
    assert (result.nodata_share, result.masked_share) == pytest.approx((0.1, 0), abs=1e-3)


def test_nodata_option_and_alpha_band_mask_pixels(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.where(BORDER, 9999, COUNTS))
    assert detect_without_land(path, nodata=9999).nodata_share == pytest.approx(0.1)
    alpha = np.broadcast_to(~BORDER * np.uint8(255), POWER.shape)
    path = write_raster(tmp_path / "b.tif", np.stack([simulate.to_uint8(POWER), alpha]), alpha="yes")
    assert detect_without_land(path).nodata_share == pytest.approx(0.1)


@pytest.mark.parametrize(
    "pixels",
    [
        POWER,
        POWER - 0.5,
        20 * POWER - 12,
        np.where(BORDER, -9999, POWER),
        np.where(BORDER, -50, POWER),
        DB + 60,
    ],
    ids=["positive", "denoised", "denoised and scaled", "fill", "small fill", "positive dB"],
)
def test_ambiguous_scale_requires_scale_option(tmp_path, pixels):
    path = write_raster(tmp_path / "a.tif", pixels)
    with pytest.raises(ValueError, match=r"a\.tif: .*`scale`"):
        open_scene(path)
    assert open_scene(path, scale="intensity").channels[0].scale == "intensity"


@pytest.mark.parametrize(
    ("pixels", "scale"),
    [(DB, "amplitude"), (DB, "intensity"), (POWER * 1e4, "db"), (COUNTS, "db"), (POWER - 1, "amplitude")],
)
def test_impossible_scale_is_rejected(tmp_path, pixels, scale):
    with pytest.raises(ValueError, match=f"cannot be {scale}"):
        open_scene(write_raster(tmp_path / "a.tif", pixels), scale=scale)


def test_scale_option_overrides_metadata(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.sqrt(POWER), names=["gamma0"])
    assert open_scene(path, scale="amplitude").channels[0].scale == "amplitude"


def test_band_option_selects_searched_bands(tmp_path):
    stack = np.stack(
        [
            synthetic.simulate_sea_counts(ships=SHIPS[:2]),
            synthetic.simulate_sea_counts(ships=SHIPS[1:], seed=1),
            COUNTS,
        ]
    )
    named = write_raster(tmp_path / "named.tif", stack, names=["Amplitude_VV", "vh", "angle"], **UTM)
    assert [ship.polarisation for ship in detect_without_land(named).ships] == ["VV", "VV+VH", "VH"]
    assert_detected(detect_without_land(named, band="vh").ships, SHIPS[1:])
    assert_detected(detect_without_land(write_raster(tmp_path / "two.tif", stack[:2])).ships)
    three = write_raster(tmp_path / "three.tif", stack)
    assert_detected(detect_without_land(three, band=1).ships, SHIPS[:2])
    assert_detected(detect_without_land(three, band="all").ships)
    with pytest.raises(ValueError, match="`band` 1, 2, 3 or all"):
        detect_without_land(three)
    with pytest.raises(ValueError, match="no band HH; `band` can be VV, VH, 3"):
        detect_without_land(named, band="HH")


def test_raster_name_gives_time_product_and_polarisation(tmp_path):
    result = detect_without_land(write_raster(tmp_path / f"{synthetic.PRODUCT}_VH.tif", COUNTS))
    assert (result.product, result.ships[0].polarisation) == (synthetic.PRODUCT, "VH")
    assert result.ships[0].time == datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC)


def test_image_with_pixel_size_gives_lengths_in_metres(tmp_path):
    Image.fromarray(simulate.to_uint8(POWER)).save(tmp_path / "a.png")
    ships = detect_without_land(tmp_path / "a.png", pixel_size=5).ships
    assert [ship.length_m for ship in ships] == pytest.approx([100, 150, 60], abs=6)


@pytest.fixture
def product(tmp_path):
    bands = {
        "VV": synthetic.simulate_sea_counts(ships=SHIPS[:2]),
        "VH": synthetic.simulate_sea_counts(ships=SHIPS[1:], seed=1),
    }
    return synthetic.write_product(tmp_path / "in {a} directory!", bands)


def test_product_gives_same_ships_in_every_form(product):
    result = detect_without_land(product)
    assert_detected(result.ships)
    assert [ship.polarisation for ship in result.ships] == ["VV", "VV+VH", "VH"]
    start = datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert abs(result.ships[2].time - start - timedelta(seconds=230 * 1.5e-3)) < timedelta(seconds=0.003)
    for method in (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED):
        zipped = detect_without_land(
            synthetic.zip_product(product, method).rename(product.with_name(f"{method}.ZIP")), tile=128
        )
        assert (summarize_ships(zipped), zipped.product) == (summarize_ships(result), synthetic.PRODUCT)
    assert summarize_ships(detect_without_land(product / "manifest.safe")) == summarize_ships(result)
    assert summarize_ships(detect_without_land(next(product.glob("measurement/*vh*")))) == summarize_ships(
        detect_without_land(product, band="VH")
    )


def test_corrupt_polarisation_is_named_and_other_remains_usable(product):
    next(product.glob("measurement/*vh*")).write_bytes(b"")
    with pytest.raises(ValueError, match=r"SAFE: s1a-iw-grd-vh.*cannot be read"):
        detect_without_land(product)
    assert_detected(detect_without_land(product, band="VV").ships, SHIPS[:2])
    next(product.glob("measurement/*vh*")).unlink()
    assert "vh-2024" in detect_without_land(product).notes[0]


def test_invalid_products_raise_specific_errors(product, tmp_path):
    archive = synthetic.zip_product(product)
    archive.write_bytes(archive.read_bytes()[:100_000])
    with pytest.raises(ValueError, match="download may be incomplete"):
        detect_without_land(archive)
    with pytest.raises(ValueError, match="SLC product; only GRD"):
        detect_without_land(synthetic.write_product(tmp_path / "slc", {"VV": COUNTS}, product_type="SLC"))
    write_raster(next(product.glob("measurement/*vh*")), COUNTS[:100])
    with pytest.raises(ValueError, match="annotation specifies"):
        detect_without_land(product)
    annotation = next(product.glob("annotation/*vv*"))
    for text in (annotation.read_text().replace("latitude", "other"), "<product>"):
        annotation.write_text(text)
        with pytest.raises(ValueError, match=r"annotation s1a.* is damaged"):
            detect_without_land(product)
    annotation.unlink()
    next(product.glob("annotation/*")).unlink()
    with pytest.raises(ValueError, match="not a Sentinel-1 product"):
        detect_without_land(product)


@pytest.mark.parametrize("profile", [{}, {"tiled": True}, {"compress": "deflate"}], ids=str)
def test_truncated_raster_raises_error(tmp_path, profile):
    path = write_raster(
        tmp_path / "cut.tif", synthetic.simulate_sea_counts(shape=(3000, 400)), **UTM, **profile
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 96 // 100])
    with pytest.raises(ValueError, match=r"cut\.tif: cannot be read"):
        detect_without_land(path)


def test_zip_with_corrupt_middle_raises_error(tmp_path):
    archive = synthetic.zip_product(
        synthetic.write_product(tmp_path, {"VV": synthetic.simulate_sea_counts(shape=(3000, 400))})
    )
    data = bytearray(archive.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4000] = bytes(4000)
    archive.write_bytes(data)
    with pytest.raises(ValueError, match=r"\.zip: .*cannot be read"):
        detect_without_land(archive)


def test_other_format_with_tiff_suffix_is_rejected(tmp_path):
    with synthetic.rasterio.open(write_raster(tmp_path / "b.tif", COUNTS, **UTM)) as source:
        pytest.importorskip("rasterio.shutil").copy(source, tmp_path / "a.tif", driver="VRT")
    with pytest.raises(ValueError, match="is not a PNG, JPEG, BMP or TIFF"):
        open_scene(tmp_path / "a.tif")


def test_directory_lists_each_scene_once(product):
    directory = product.parent
    expected = [product, synthetic.zip_product(product), write_raster(directory / "b.TIFF", COUNTS)]
    (directory / "notes.txt").touch()
    assert find_scenes([directory, product]) == sorted(expected)


def test_links_to_one_file_are_separate_inputs(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "b.png").symlink_to("a.png")
    assert find_scenes([tmp_path, tmp_path / "a.png"]) == [tmp_path / "a.png", tmp_path / "b.png"]


@pytest.mark.parametrize(("dtype", "options"), [("u1", {"compress": "lerc"}), ("u2", {})])
def test_colour_tiff_is_read_as_masked_luma(tmp_path, dtype, options):
    colours = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, (3, 20, 30), dtype, endpoint=True)
    path = write_raster(tmp_path / "a.tif", colours, photometric="rgb", **UTM, **options)
    with synthetic.rasterio.open(path, "r+") as dataset:
        dataset.write_mask(colours[0] % 2 == 0)
    ((pixels, valid),) = open_scene(path).read(Window(0, 20, 0, 30))
    np.testing.assert_allclose(pixels, np.tensordot([0.299, 0.587, 0.114], colours, 1), 2e-4, 0.51)
    assert pixels.dtype == dtype and (valid == (colours[0] % 2 == 0)).all()


def test_palette_tiff_is_read_as_luma_of_its_colours(tmp_path):
    indices = np.arange(600).reshape(20, 30).astype(np.uint8)
    path = write_raster(tmp_path / "a.tif", indices, photometric="palette", nodata=7, **UTM)
    with synthetic.rasterio.open(path, "r+") as dataset:
        dataset.write_colormap(1, {k: (255 - k,) * 3 for k in range(256)})
    ((pixels, valid),) = open_scene(path).read(Window(0, 20, 0, 30))
    assert (pixels == 255 - indices).all() and (valid == (indices != 7)).all()


def test_nested_product_directory_and_unusual_zip_name_open(product):
    archive = synthetic.zip_product(product).rename(product.with_name("é [1] }.ZIP"))
    (outer := product.with_name("outer.SAFE")).mkdir()
    product.rename(outer / product.name)
    for path in (outer, archive):
        scene = open_scene(path)
        assert (scene.product, [c.polarisation for c in scene.channels]) == (synthetic.PRODUCT, ["VV", "VH"])


def test_image_without_annotation_adds_note(product):
    next(product.glob("annotation/*-vh-*")).unlink()
    assert "has no annotation" in open_scene(product).notes[0]
