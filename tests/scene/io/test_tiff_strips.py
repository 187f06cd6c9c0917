import numpy as np
import pytest

from sarcfar.scene import Options, ShipFinder, Window, detect_scenes, open_scene
from sarcfar.scene._io import decompression, tiff_strips
from tests.scene import synthetic
from tests.scene.synthetic import write_raster

COUNTS = synthetic.simulate_sea_counts(shape=(150, 220), ships=0)
COUNTS[40:90, :150] = 0  # long runs, as in a no-data border


@pytest.fixture(autouse=True)
def small_strip_limits(monkeypatch):
    monkeypatch.setattr(tiff_strips, "LARGE_STRIP_BYTES", 0)
    monkeypatch.setattr(tiff_strips, "_ROW_READ_BYTES", 200)
    monkeypatch.setattr(decompression, "_MIN_CHUNK_BYTES", 3001)
    monkeypatch.setattr(decompression, "_CACHED_CHUNKS", 2)


LAYOUTS = {
    "plain": ("u2", {}),
    "big-endian planes": ("f4", {"endianness": "big", "interleave": "band"}),
    "differences": ("u2", {"predictor": 2, "endianness": "big"}),
    "float differences": ("f4", {"predictor": 3}),
    "several strips": ("i4", {"blockysize": 64, "interleave": "band"}),
}


@pytest.mark.parametrize("compress", ["none", "lzw", "deflate", "zstd", "lzma"])
@pytest.mark.parametrize(("dtype", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_any_window_matches_pixels_written_by_gdal(tmp_path, compress, dtype, layout):
    bands, rng = np.stack([COUNTS, COUNTS[::-1] * 3]).astype(dtype), np.random.default_rng(0)
    path = write_raster(tmp_path / "a.tif", bands, compress=compress, **{"blockysize": 150} | layout)
    scene = open_scene(path, band="2,1", scale="amplitude")
    assert isinstance(scene.channels[0].store, tiff_strips.StripStore) or compress == "none"
    for _ in range(5):
        rows, cols = (np.sort(rng.choice(side + 1, 2, replace=False)).tolist() for side in COUNTS.shape)
        window = Window(*rows, *cols)
        actual = [pixels for pixels, _ in scene.read(window, reuse=True)]
        np.testing.assert_array_equal(actual, bands[(slice(None, None, -1), *window.slices)], strict=True)


def test_corrupt_lzw_gives_pixels_or_error(tmp_path):
    path = write_raster(tmp_path / "a.tif", COUNTS, compress="lzw", blockysize=150)
    original, rng, rejected_count = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(40):
        data, offset, count = (
            bytearray(original),
            rng.integers(400, len(original) - 2000),
            rng.choice([1, 8, 2000]),
        )
        data[offset : offset + count] = rng.choice([rng.bytes(count), bytes(count), b"\xff" * count]).ljust(
            count, b"\0"
        )
        path.write_bytes(data)
        try:
            assert synthetic.read_all_bands(open_scene(path, scale="amplitude")).shape == (1, *COUNTS.shape)
        except ValueError as error:
            rejected_count += "damaged" in str(error)
    assert rejected_count > 15


@pytest.mark.parametrize("profile", [{}, {"tiled": True}], ids=["strips", "tiles"])
@pytest.mark.parametrize("change", ["truncated", "rewritten", "removed"])
def test_file_changed_during_search_fails_only_its_scene(tmp_path, change, profile):
    paths = [
        write_raster(tmp_path / name, synthetic.simulate_sea_counts(), **profile)
        for name in ("a.tif", "b.tif")
    ]
    write_raster(paths[0], synthetic.simulate_sea_counts(shape=(301, 400)), **profile)

    def create_finder(layers, shape, pixel_size):
        if shape[0] == 301 and change == "rewritten":
            write_raster(paths[0], synthetic.simulate_sea_counts(shape=shape, seed=1), **profile)
        elif shape[0] == 301:
            paths[0].write_bytes(paths[0].read_bytes()[:5000]) if change == "truncated" else paths[0].unlink()
        return ShipFinder(layers, shape, pixel_size)

    report = detect_scenes(paths, options=Options(tile=128), finder=create_finder)
    assert [len(result.ships) for result in report.results] == [3]
    assert "a.tif: changed while it was being read" in next(iter(report.failures.values()))
