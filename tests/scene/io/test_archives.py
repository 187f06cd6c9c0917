import errno
import pickle
import struct
import tarfile
import zipfile
import zlib
from unittest import mock

import numpy as np
import pytest

from sarcfar._base.errors import format_error
from sarcfar._base.zip_members import translate_archive_errors
from sarcfar.scene import Options, Window, detect_scene, open_scene
from sarcfar.scene._io import decompression
from tests.scene import synthetic
from tests.scene.synthetic import UTM, read_all_bands, write_raster

COUNTS = synthetic.simulate_sea_counts()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(decompression, "_MIN_CHUNK_BYTES", 5000)


@pytest.fixture
def product(tmp_path):
    return synthetic.write_product(tmp_path / "in", {"VV": COUNTS})


def write_zip(path, directory, method=zipfile.ZIP_DEFLATED, rename=str, **options):
    with zipfile.ZipFile(path, "w", method, **options) as archive:
        for file in sorted(filter(lambda file: file.is_file(), directory.rglob("*"))):
            with archive.open(
                rename(file.relative_to(directory).as_posix()), "w", force_zip64=True
            ) as member:
                member.write(file.read_bytes())
    return path


ZIP_VARIANTS = {
    "stored": {"method": zipfile.ZIP_STORED},
    "bzip2": {"method": zipfile.ZIP_BZIP2},
    "LZMA": {"method": zipfile.ZIP_LZMA},
    "backslashes": {"rename": lambda name: name.replace("/", "\\")},
    "from ./": {"rename": lambda name: f"./{name}"},
    "from the root, in directories": {"rename": lambda name: f"/data/2024/{name}"},
    "no directory": {"rename": lambda name: name.partition("/")[2]},
    "upper case": {"rename": str.upper},
}


@pytest.mark.parametrize("variant", ZIP_VARIANTS.values(), ids=ZIP_VARIANTS)
def test_zipped_product_reads_identically_in_every_variant(tmp_path, product, variant):
    scene = pickle.loads(
        pickle.dumps(open_scene(write_zip(tmp_path / f"{synthetic.PRODUCT}.zip", product.parent, **variant)))
    )
    np.testing.assert_array_equal(scene.chip(Window(200, 220, 5, 9)), COUNTS[200:220, 5:9].astype("f4") ** 2)
    np.testing.assert_array_equal(read_all_bands(scene)[0], COUNTS)
    scene.check()
    assert (scene.product, scene.row_seconds) == (synthetic.PRODUCT, 1.5e-3)


def test_deflate64_member_is_decoded(tmp_path):
    deflater = pytest.importorskip("inflate64").Deflater()
    data = write_raster(tmp_path / "a.tif", COUNTS).read_bytes()
    compressed = deflater.deflate(data) + deflater.flush()
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.tif", compressed)
        entry = archive.infolist()[0]
        entry.compress_type, entry.file_size, entry.CRC = 9, len(data), zlib.crc32(data)
    np.testing.assert_array_equal(read_all_bands(open_scene(path))[0], COUNTS)


def test_linked_and_nested_zips_are_read(tmp_path, product):
    blob = write_zip(tmp_path / "0a1b2c", product.parent)
    (tmp_path / "outer").mkdir()
    (link := tmp_path / "outer" / "product.zip").symlink_to(blob)
    for path in (blob, link, write_zip(tmp_path / "twice.zip", link.parent)):
        np.testing.assert_array_equal(read_all_bands(open_scene(path))[0], COUNTS)


@pytest.mark.parametrize(("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz"), ("a.TGZ", "w:gz")])
def test_tar_is_read_and_truncated_tar_is_rejected(tmp_path, product, name, mode):
    with tarfile.open(path := tmp_path / name, mode) as archive:
        archive.add(product, product.name)
    np.testing.assert_array_equal(read_all_bands(scene := open_scene(path))[0], COUNTS)
    scene.check()
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(ValueError, match=f"{name}: cannot be read"):
        open_scene(path)


def test_product_with_linked_files_keeps_its_annotation(tmp_path, product):
    image = next(product.glob("measurement/*"))
    (outside := tmp_path / "elsewhere.tif").symlink_to(image)
    assert open_scene(outside).row_seconds
    image.rename(tmp_path / "blob")
    image.symlink_to(tmp_path / "blob")
    assert open_scene(image).row_seconds and open_scene(product).row_seconds


@pytest.mark.parametrize(
    ("name", "profile"), [("a.tif", {"driver": "COG"}), ("a.img", {"driver": "ENVI"})], ids=["COG", "ENVI"]
)
def test_zip_with_one_raster_opens_and_with_two_is_rejected(tmp_path, name, profile):
    path = write_raster(tmp_path / "in" / name, COUNTS, **UTM, **profile)
    (path.parent / "preview.png").touch()
    scene = open_scene(write_zip(tmp_path / "a.zip", path.parent))
    np.testing.assert_array_equal(read_all_bands(scene)[0], COUNTS)
    assert scene.geo.lonlat(5, 7) == pytest.approx(synthetic.utm_pixel_to_lonlat(5, 7))
    write_raster(path.with_stem("b"), COUNTS, **UTM, **profile)
    with pytest.raises(ValueError, match="contains 2 scenes; extract it"):
        open_scene(write_zip(tmp_path / "a.zip", path.parent))


@pytest.mark.parametrize("profile", [{}, {"tiled": True}], ids=["strips", "tiles"])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_bit_flip_outside_searched_area_fails_crc_check(tmp_path, method, profile):
    write_raster(
        tmp_path / "in" / "a.tif", synthetic.simulate_sea_counts(shape=(2000, 256), ships=0), **UTM, **profile
    )
    path = write_zip(tmp_path / "a.zip", tmp_path / "in", method, compresslevel=0)
    aoi = "{},{},{},{}".format(*synthetic.utm_pixel_to_lonlat(50, 0), *synthetic.utm_pixel_to_lonlat(0, 50))
    options = Options(land="none", aoi=aoi, tile=128)
    assert detect_scene(path, options).searched_pixels
    data = bytearray(path.read_bytes())
    data[len(data) * 7 // 8] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.zip: .*a\.tif is damaged \(CRC mismatch"):
        detect_scene(path, options)
    with pytest.raises(ValueError, match="CRC"):
        pickle.loads(pickle.dumps(open_scene(path, scale="amplitude"))).check()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_interrupted_crc_check_can_be_resumed(tmp_path, method):
    write_raster(tmp_path / "in" / "a.tif", np.ones((5000, 1024), np.uint16), **UTM)
    path = write_zip(tmp_path / "a.zip", tmp_path / "in", method, compresslevel=0)
    data = bytearray(path.read_bytes())
    data[len(data) * 7 // 8] ^= 1
    path.write_bytes(data)
    scene = open_scene(path, scale="amplitude")
    with pytest.raises(KeyboardInterrupt):
        scene.check(mock.Mock(side_effect=[None, KeyboardInterrupt]))
    with pytest.raises(ValueError, match="CRC"):
        scene.check()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_corrupt_zip_gives_original_pixels_or_error(tmp_path, method):
    pixels = COUNTS[:20, :30]
    write_raster(tmp_path / "in" / "a.tif", pixels)
    original, rng, rejected_count = (
        write_zip(tmp_path / "a.zip", tmp_path / "in", method).read_bytes(),
        np.random.default_rng(0),
        0,
    )
    for _ in range(100):
        data, offset = (
            bytearray(original),
            rng.choice([rng.integers(60), len(original) - 4 - rng.integers(90), 700]),
        )
        data[offset : offset + 2] = struct.pack(
            "<H", rng.choice([0, 9, 12, 14, 0xFFFF, rng.integers(1 << 16)])
        )
        (tmp_path / "a.zip").write_bytes(data)
        try:
            scene = open_scene(tmp_path / "a.zip")
            actual = read_all_bands(scene)[0]
            scene.check()
        except ValueError as error:
            rejected_count += "a.zip" in str(error) or "its member" in str(error)
        else:
            np.testing.assert_array_equal(actual, pixels)
    assert rejected_count > 30


def test_zipped_netcdf_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.nc", b"CDF\x01" + bytes(100))
    with pytest.raises(ValueError, match=r"contains a\.nc, which .*; extract it first"):
        open_scene(tmp_path / "a.zip")


def test_encrypted_zip_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.tif", b"secret")
        archive.infolist()[0].flag_bits |= 1
    with pytest.raises(ValueError, match="has a password"):
        open_scene(tmp_path / "a.zip")


def test_full_disk_during_extraction_is_not_reported_as_corrupt_zip():
    with pytest.raises(OSError) as caught, translate_archive_errors():
        raise OSError(errno.ENOSPC, "No space left on device")
    assert format_error(caught.value).endswith("it): no space left on device while extracting a zip")
