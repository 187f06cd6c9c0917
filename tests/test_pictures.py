import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from sarcfar import pictures

GREY16 = np.random.default_rng(0).integers(0, 65536, (20, 30), np.uint16)
GREY = (GREY16 >> 8).astype(np.uint8)


def write_png16(path, rows, width, colour_type, height=None):
    """A 16-bit PNG written without Pillow, which cannot write these."""

    def encode_chunk(chunk_type, data):
        return (
            struct.pack(">I", len(data))
            + chunk_type
            + data
            + struct.pack(">I", zlib.crc32(chunk_type + data))
        )

    header = struct.pack(">IIBBBBB", width, height or len(rows), 16, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in rows))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", header)
        + encode_chunk(b"IDAT", data)
        + encode_chunk(b"IEND", b"")
    )
    return path


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "LA", "P"])
def test_grey_decodes_identically_in_every_mode(tmp_path, mode, suffix):
    Image.fromarray(GREY).convert(mode).save(path := tmp_path / f"a{suffix}")
    pixels, valid = pictures.decode_image(path)
    np.testing.assert_array_equal(pixels, GREY, strict=True)
    assert valid is None and pictures.read_image_shape(path) == GREY.shape


def test_a_palette_is_applied(tmp_path):
    image = Image.fromarray(GREY).convert("P")
    image.putpalette([255 - level for level in range(256) for _ in "rgb"])
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(pictures.read_picture(tmp_path / "a.png"), 255 - GREY)


@pytest.mark.parametrize(("colour_type", "greys", "alphas"), [(0, 1, 0), (4, 1, 1), (2, 3, 0), (6, 3, 1)])
def test_16_bit_png_keeps_every_bit(tmp_path, colour_type, greys, alphas):
    alpha = np.where(GREY16 % 5, 3, 0)
    path = write_png16(tmp_path / "a.png", np.dstack([GREY16] * greys + [alpha] * alphas), 30, colour_type)
    pixels, valid = pictures.decode_image(path)
    np.testing.assert_array_equal(pixels, GREY16, strict=True)
    np.testing.assert_array_equal(valid, alpha > 0 if alphas else None)


@pytest.mark.parametrize(
    "options", [{}, {"compress": "lzw"}, {"endianness": "big"}, {"endianness": "big", "compress": "deflate"}]
)
@pytest.mark.parametrize(
    "pixels",
    [GREY16, GREY16.astype("i2"), GREY16.astype("f4") / 7, np.stack([GREY16] * 3)],
    ids=["u2", "i2", "f4", "rgb"],
)
def test_high_depth_tiff_keeps_its_values(tmp_path, pixels, options):
    from tests.scene.synthetic import write_raster

    colour = {"photometric": "rgb"} if pixels.ndim == 3 else {}
    path = write_raster(tmp_path / "a.tif", pixels, **colour, **options)
    np.testing.assert_array_equal(pictures.read_picture(path), pixels.reshape(-1, 20, 30)[0])


@pytest.mark.parametrize("pixels", [GREY16.astype("u4") << 16, GREY.astype("i1")], ids=["u4", "i1"])
def test_tiff_keeps_its_sign(tmp_path, pixels):
    from tests.scene.synthetic import write_raster

    np.testing.assert_array_equal(pictures.read_picture(write_raster(tmp_path / "a.tif", pixels)), pixels)


def test_16_bit_colour_in_planes_keeps_every_bit(tmp_path):
    from tests.scene.synthetic import write_raster

    path = write_raster(tmp_path / "a.tif", np.stack([GREY16] * 3), photometric="rgb", interleave="band")
    np.testing.assert_array_equal(pictures.read_picture(path), GREY16, strict=True)


@pytest.mark.parametrize("count", [2, 4])
def test_a_channel_of_data_is_not_alpha(tmp_path, count):
    channels = np.stack([np.roll(GREY, k) for k in range(count)])
    Image.fromarray(np.dstack(channels)).save(tmp_path / "a.png")
    bands, valid = pictures.decode_bands(tmp_path / "a.png")
    np.testing.assert_array_equal(bands, channels, strict=True)
    assert valid is None and not channels[-1].all()


@pytest.mark.parametrize("options", [{}, {"endianness": "big", "compress": "deflate"}], ids=str)
def test_a_tiffs_declared_fill_is_not_valid(tmp_path, options):
    from tests.scene.synthetic import write_raster

    pixels = np.where(GREY < 64, -9999, GREY16.astype("f4"))
    path = write_raster(tmp_path / "a.tif", pixels, nodata=-9999, **options)
    np.testing.assert_array_equal(pictures.decode_image(path).valid, GREY >= 64)


def test_luma_matches_pillow():
    colours = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    expected = np.asarray(Image.fromarray(colours).convert("L"))
    np.testing.assert_array_equal(pictures.compute_luma(np.moveaxis(colours, -1, 0)), expected, strict=True)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_decodes_to_luma_in_every_mode(tmp_path, mode):
    smooth = np.add.outer(np.arange(40), np.arange(60)).astype(np.uint8) * 2
    Image.fromarray(smooth).convert(mode).save(tmp_path / "a.jpg", quality=95)
    np.testing.assert_allclose(pictures.read_picture(tmp_path / "a.jpg").astype(int), smooth, atol=3)


def test_transparent_pixels_are_not_valid(tmp_path):
    Image.fromarray(np.dstack([GREY, GREY, GREY, GREY // 64])).save(tmp_path / "a.png")
    np.testing.assert_array_equal(pictures.decode_image(tmp_path / "a.png").valid, GREY >= 64)


def test_a_transparent_grey_level_is_not_valid(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png", transparency=int(GREY[0, 0]))
    np.testing.assert_array_equal(pictures.decode_image(tmp_path / "a.png").valid, GREY[0, 0] != GREY)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.6])
def test_truncated_file_error_names_the_path(tmp_path, suffix, fraction):
    pictures.write_picture(path := tmp_path / f"cut{suffix}", GREY)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"cut\{suffix}: "):
        pictures.read_picture(path)


def test_size_limit_is_max_pixels_and_not_pillows_limit(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="exceeds the limit"):
        pictures.read_picture(write_png16(tmp_path / "huge.png", GREY16, 100_000, 0, height=100_000))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for name in ("a.tif", "a.png", "a.jpg"):
        pictures.write_picture(tmp_path / name, GREY)
        np.testing.assert_allclose(pictures.read_picture(tmp_path / name).astype(int), GREY, atol=20)


def test_header_size_beyond_the_file_capacity_is_rejected(tmp_path):
    pictures.write_picture(path := tmp_path / "a.jpg", GREY)
    path.write_bytes(
        path.read_bytes().replace(struct.pack(">BHH", 8, 20, 30), struct.pack(">BHH", 8, 9000, 9000))
    )
    with pytest.raises(ValueError, match="too short for 9000 x 9000"):
        pictures.read_picture(path)
    for name, options in {"b.jpg": {"optimize": True}, "c.jpg": {"progressive": True}, "d.png": {}}.items():
        Image.new("L" if options else "1", (4000, 4000)).save(tmp_path / name, **options)
        assert pictures.read_image_shape(tmp_path / name) == (4000, 4000)


def test_listing_skips_hidden_files_and_directories(tmp_path):
    for name in ("b.PNG", "a.jpeg", "._a.jpeg", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "directory.png").mkdir()
    assert [path.name for path in pictures.list_images(tmp_path)] == ["a.jpeg", "b.PNG"]
