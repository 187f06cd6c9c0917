import numpy as np
import pytest
from PIL import Image

from sarcfar import simulate
from sarcfar.pictures import DecodedImage, read_picture
from sarcfar.scene import Options, Window, detect_scene, open_scene
from tests.scene import synthetic
from tests.scene.synthetic import UTM, read_all_bands, write_raster

POWER = synthetic.simulate_sea_power()
DB = 10 * np.log10(POWER) - 18
NO_LAND = Options(land="none")


def quantize_db(db, low, high, dtype):
    return np.rint(((db - low) / (high - low)).clip(0, 1) * np.iinfo(dtype).max).astype(dtype)


def infer_scale(pixels, **options):
    return open_scene(DecodedImage(pixels, None), **options).channels[0].scale


@pytest.mark.parametrize("names", [("i_VV", "q_VV"), ("Real", "Imaginary"), ("q_HH", "i_HH"), ()])
@pytest.mark.parametrize(("dtype", "gain"), [("i2", 35), ("f4", 3), ("f4", 1e-3)])
def test_iq_pair_becomes_one_complex_band(tmp_path, names, dtype, gain):
    z = gain * np.sqrt(POWER) * np.exp(2j * np.pi * np.random.default_rng(0).random(POWER.shape))
    parts = np.stack([z.real, z.imag]).astype(dtype)
    scene = open_scene(write_raster(tmp_path / "a.tif", parts, names, nodata=0))
    power = (parts.astype(float) ** 2).sum(axis=0)
    assert len(scene.channels) == 1
    np.testing.assert_allclose(
        scene.chip(Window.from_shape(z.shape)), np.where(power, power, np.nan), rtol=1e-5
    )


@pytest.mark.parametrize("offset", [0, 18, 18.5])
def test_two_db_bands_are_not_merged_as_iq(tmp_path, offset):
    other = 10 * np.log10(synthetic.simulate_sea_power(seed=1)) - 18
    scene = open_scene(write_raster(tmp_path / "a.tif", np.stack([DB, other]) + offset))
    assert [channel.scale for channel in scene.channels] == ["db", "db"]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(("low", "high"), [(-30, 10), (-50, 10), (-25, 0)])
def test_stretched_db_is_recognised_and_its_span_estimated(tmp_path, dtype, low, high):
    path = write_raster(tmp_path / "a.tif", quantize_db(DB, low, high, dtype), **UTM)
    scene = open_scene(path)
    assert scene.channels[0].packing[0] * np.iinfo(dtype).max == pytest.approx(high - low, rel=0.1)
    assert "stretched dB" in scene.notes[0]
    synthetic.assert_detected(detect_scene(path, NO_LAND).ships)


@pytest.mark.parametrize("quality", [75, 95])
def test_stretched_db_is_recognised_in_a_jpeg(tmp_path, quality):
    Image.fromarray(quantize_db(DB, -30, 10, "u1")).save(tmp_path / "a.jpg", quality=quality)
    assert open_scene(tmp_path / "a.jpg").channels[0].packing[0] * 255 == pytest.approx(40, rel=0.15)
    synthetic.assert_detected(detect_scene(tmp_path / "a.jpg", pixel_size=10).ships)


@pytest.mark.parametrize("number", [992, 994, 1156])
def test_smooth_real_amplitude_is_not_classified_as_stretched_db(real_data, number):
    assert infer_scale(read_picture(real_data / "ssdd" / "JPEGImages" / f"{number:06}.jpg")) == "amplitude"


@pytest.mark.parametrize("offset", [0, 50])
def test_signed_hundredths_of_db_are_decoded(offset):
    scene = open_scene(DecodedImage(((DB + offset) * 100).astype("i2"), None))
    assert scene.channels[0].packing[0] == pytest.approx(0.01, rel=0.1)
    assert np.median(read_all_bands(scene)) == pytest.approx(-20, abs=1)
    assert open_scene(DecodedImage(np.rint(DB).astype("i2"), None)).channels[0].packing == (1, 0)


def test_scale_is_inferred_for_almost_empty_raster():
    pixels = np.full((9000, 40), np.nan, "f4")
    assert infer_scale(pixels) == "amplitude"
    pixels[:40] = DB[:40, :40]
    assert infer_scale(pixels) == "db"


def test_explicit_stretch_decodes_exactly(tmp_path):
    path = write_raster(tmp_path / "a.tif", quantize_db(DB, -45, 25, "u2"))
    np.testing.assert_allclose(read_all_bands(open_scene(path, stretch=(-45, 25)))[0], DB, atol=1e-3)
    with pytest.raises(ValueError, match="`stretch` must be"):
        open_scene(path, stretch=(5, -30))
    with pytest.raises(ValueError, match="`stretch` is for integers"):
        open_scene(write_raster(tmp_path / "b.tif", DB), stretch=(-30, 5))


def test_amplitude_and_noise_are_not_classified_as_stretched_db():
    rng, coast = np.random.default_rng(0), np.where(np.arange(300) < 100, 6, 1)
    seas = [simulate.clutter((300, 300), looks=looks, correlated=True) for looks in (1, 4.4, 30)]
    images = [rng.integers(0, 256, (300, 300), "u1"), rng.normal(100, 15, (300, 300)).astype("u1")]
    images += [simulate.to_uint16(sea * land) for sea in seas for land in (1, coast)]
    images += [(60 * np.sqrt(sea * coast) - 30).clip(0, 255).astype("u1") for sea in seas]
    assert {infer_scale(image) for image in images} == {"amplitude"}
    db = quantize_db(DB, -30, 10, "u1")
    assert (
        infer_scale(db) == "db"
        and infer_scale(db, assumed_scale="grey") == infer_scale(db, scale="amplitude") != "db"
    )


@pytest.mark.parametrize(("low", "high"), [(-30, 10), (-25, 0), (-25, 5), (-50, 10)])
def test_stretch_of_real_coast_is_estimated(real_data, low, high):
    db = read_all_bands(open_scene(real_data / "rasters" / "los_angeles_db.tif"))[0]
    scene = open_scene(DecodedImage(quantize_db(db, low, high, "u1"), db != 0))
    assert scene.channels[0].packing[0] * 255 == pytest.approx(high - low, rel=0.2)
    assert infer_scale((500 * 10 ** (db / 20) * (db != 0)).clip(0, 65535).astype("u2")) == "amplitude"


@pytest.mark.parametrize("fill", [np.nan, -9999])
def test_zero_is_data_in_denoised_power_that_declares_another_fill(tmp_path, fill):
    def compute_valid_fraction(pixels, nodata):
        scene = open_scene(write_raster(tmp_path / "a.tif", pixels, nodata=nodata), scale="intensity")
        return np.isfinite(scene.chip(Window.from_shape(scene.shape))).mean()

    clipped, border = (POWER - 0.9).clip(0), np.arange(400) < 20
    assert compute_valid_fraction(np.where(border, np.float32(fill), clipped), fill) == 0.95
    assert compute_valid_fraction(clipped, 0) == (clipped > 0).mean()
    assert compute_valid_fraction(np.where(border, 0, POWER), fill) == 0.95


def simulate_border_noise(width, rng, sea_level=100):
    """Return a sea between two strips of border noise, and the sea mask."""
    cols = np.arange(width)
    left, right = 200 + np.repeat(rng.integers(-60, 60, (2, 15, 1)), 20, axis=1)
    is_sea = (cols >= left) & (cols < width - right)
    pixels = np.sqrt(simulate.clutter((300, width), looks=4.4, correlated=True)) * np.where(
        is_sea, sea_level, 12
    )
    return np.where((cols < 80) | (cols >= width - 30), 0, pixels.clip(1)).astype("u2"), is_sea


@pytest.mark.parametrize("width", [900, 4000])
def test_border_noise_is_no_data_in_any_window(tmp_path, width):
    pixels, is_sea = simulate_border_noise(width, rng := np.random.default_rng(0))
    scene = open_scene(synthetic.write_product(tmp_path, {"VV": pixels, "VH": pixels}))
    actual = read_all_bands(scene)
    assert ((actual > 0) != is_sea).sum(axis=2).max() <= 6
    for left in rng.integers(0, width - 50, 20).tolist():
        window = Window(10, 40, left, left + 50)
        np.testing.assert_array_equal(next(scene.read(window))[0], actual[0][window.slices])


def test_dark_sea_and_newer_product_are_not_masked(tmp_path):
    dark = simulate.to_uint16(POWER) // 5 + 1
    np.testing.assert_array_equal(
        read_all_bands(open_scene(synthetic.write_product(tmp_path, {"VV": dark})))[0], dark
    )
    pixels, _ = simulate_border_noise(900, np.random.default_rng(0))
    path = write_raster(tmp_path / "iw-vv.tiff", pixels, tags={"TIFFTAG_SOFTWARE": "Sentinel-1 IPF 003.31"})
    np.testing.assert_array_equal(read_all_bands(open_scene(path))[0], pixels)


@pytest.mark.parametrize("looks", [1, 4.4, 30])
def test_scale_in_file_name_is_refused_only_if_speckle_contradicts_it(tmp_path, looks):
    power = simulate.sea((400, 400), 3, looks=looks, correlated=True, seed=0).image
    images = {"intensity": power / 50, "amplitude": np.sqrt(power), "db": 10 * np.log10(power) + 60}
    for scale, pixels in images.items():
        assert open_scene(write_raster(tmp_path / f"{scale}_VV.tif", pixels)).channels[0].scale == scale
    for name, scale in [("intensity", "db"), ("amplitude", "db"), ("db", "intensity")]:
        path = write_raster(tmp_path / f"{name}_VV.tif", images[scale])
        with pytest.raises(ValueError, match=f"says {name}, but .* pass `scale`"):
            open_scene(path)
        assert open_scene(path, scale=scale).channels[0].scale == scale


def test_stretched_db_in_band_named_amplitude_is_refused(tmp_path):
    path = write_raster(tmp_path / "a.tif", quantize_db(DB, -30, 10, "u2"), ["Amplitude_VV"], **UTM)
    with pytest.raises(ValueError, match="Amplitude_VV has the speckle of stretched dB"):
        open_scene(path)


@pytest.mark.parametrize(("looks", "black_db"), [(4.4, -2), (30, -1), (30, 0), (30, 0.5)])
def test_16_bit_stretch_that_clips_the_sea_is_refused(looks, black_db):
    power = simulate.sea((400, 400), 3, looks=looks, correlated=True, seed=0).image
    pixels = quantize_db(10 * np.log10(power), black_db, 30, "u2")
    for stored in (pixels, pixels.clip(1)):
        with pytest.raises(ValueError, match=r"clipped at black.*pass `stretch`"):
            infer_scale(stored)
    assert infer_scale(pixels, stretch=(black_db, 30)) == "db"
    assert infer_scale((1000 * np.sqrt((power - 0.9).clip(0))).astype("u2")) == "amplitude"  # denoised


@pytest.mark.parametrize(("q_gain", "offset"), [(1, 0), (1.3, 0), (1, 4)])
def test_imperfect_iq_pair_is_merged_and_lone_component_is_refused(q_gain, offset):
    parts = np.random.default_rng(0).normal(0, 40, (2, *POWER.shape)) * np.sqrt(POWER)
    parts = np.rint(parts * np.reshape([1, q_gain], (2, 1, 1)) + offset).astype("i2")
    assert [channel.dtype for channel in open_scene(DecodedImage(parts, None)).channels] == [np.complex64]
    with pytest.raises(ValueError, match="like I or Q"):
        infer_scale(parts[0])
