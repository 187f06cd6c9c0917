"""`detect` with the prescreen on a GPU: the CPU's detections, with few bytes and synchronizations."""

import numpy as np
import pytest

import sarcfar
from sarcfar import simulate
from sarcfar._base.pixels import PixelFormat
from sarcfar._base.tiles import Window
from sarcfar._objects import Band, Layer, device_search
from sarcfar._objects.device import DeviceStack
from sarcfar._objects.search import ShipSearch
from tests.fake_gpu.transfers import count_transfers

pytestmark = pytest.mark.gpu

POWER = simulate.sea((601, 523), 20, looks=4.4, correlated=True, sidelobes=True).image
COUNTS = simulate.to_uint16(POWER)


@pytest.fixture(params=["cupy", "torch"])
def upload(request, real_gpu, monkeypatch):
    """A function that copies a NumPy array to the GPU."""
    if request.param == "cupy":
        return pytest.importorskip("cupy").asarray
    torch = pytest.importorskip("torch")
    if not real_gpu:
        from tests.fake_gpu.fake_torch import force_cuda_backend

        force_cuda_backend(monkeypatch)
    return lambda array: torch.from_numpy(np.array(array)).cuda()


def make_chips(count, ship_interval):
    """uint8 chips of varying looks, of which every `ship_interval`-th has faint ships."""
    seas = [
        simulate.picture(
            (96, 112), 0 if k % ship_interval else 2, looks=1 + k % 5, contrast_db=(6, 16), seed=k
        )
        for k in range(count)
    ]
    return np.stack([sea.image for sea in seas])


def make_image(dtype, scale):
    if dtype.startswith("complex"):
        return (np.sqrt(POWER) * np.exp(1j * np.arange(POWER.shape[1]))).astype(dtype)
    if dtype == "bool":
        return POWER > 5
    values = {"amplitude": 8 * np.sqrt(POWER), "intensity": 20 * POWER - 2, "db": 10 * np.log10(POWER)}[scale]
    if dtype.startswith("float"):
        values = values.clip(None, 6e4).astype(dtype)
        values[:3, :90], values[300, 200:204] = np.nan, [np.inf, -np.inf, -1, 0]
        return values
    return values.clip(np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**30)).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "scale", "nodata"),
    [
        ("uint8", "amplitude", "auto"),
        ("int8", "db", 0),
        ("int16", "amplitude", 7),
        ("uint32", "intensity", "auto"),
        ("int64", "intensity", None),
        ("float16", "amplitude", "auto"),
        ("float32", "intensity", "auto"),
        ("float32", "db", "auto"),
        ("float64", "amplitude", -1),
        ("complex64", None, "auto"),
        ("complex128", None, 3),
        ("bool", None, "auto"),
    ],
)
def test_every_dtype_and_scale_gives_the_cpu_detections(dtype, scale, nodata):
    import cupy

    image = make_image(dtype, scale)
    options = {"scale": scale, "nodata": nodata, "pixel_size": 10, "keep_rejected": True}
    expected = sarcfar.detect(image, **options)
    assert sarcfar.detect(cupy.asarray(image), **options) == expected
    assert len(expected) >= 10 or dtype == "bool"


@pytest.mark.parametrize("pixel_size", [None, 10, 40, (2.3, 14.0)])
def test_masked_strided_image_gives_the_cpu_detections(upload, pixel_size):
    valid = np.ones(COUNTS.shape, bool)
    valid[:230, :301] = valid[::7, ::5] = False
    expected = sarcfar.detect(COUNTS.T, valid=valid.T, pixel_size=pixel_size)
    assert sarcfar.detect(upload(COUNTS).T, valid=upload(valid).T, pixel_size=pixel_size) == expected
    assert len(expected) >= 5


def test_objects_larger_than_the_cfar_window_are_measured_in_full(upload):
    lengths = [(150, 120, 30), (300, 420, 330), (500, 130, 140), (590, 690, 20)]
    ships = [simulate.Ship(row, col, length, length / 8, 70, 17) for row, col, length in lengths]
    image = simulate.to_uint16(simulate.sea((600, 700), ships, looks=4.4).image)
    image[300, 420] = 3000
    for options in ({}, {"guard": 20, "train": 60}):
        expected = sarcfar.detect(image, **options)
        assert sarcfar.detect(upload(image), **options) == expected
        assert max(ship.length_px for ship in expected) > 300


def test_result_is_independent_of_tile_and_transfer_sizes(upload, monkeypatch):
    monkeypatch.setattr(device_search, "_MAX_TILE_CELLS", 128 * 96)
    monkeypatch.setattr(device_search, "_MAX_TILE_COLS", 128)
    monkeypatch.setattr(device_search, "_MAX_TRANSFER_PIXELS", 50_000)
    monkeypatch.setattr(device_search, "_TASK_PIXELS", 20_000)
    images, valid = np.stack([COUNTS, COUNTS[::-1]]), np.arange(COUNTS.shape[1]) > 40
    options = {"valid": valid, "pixel_size": 10}
    assert sarcfar.detect(upload(images), **options) == sarcfar.detect(images, **options)
    chips = make_chips(12, 2)
    assert sarcfar.detect(upload(chips)) == sarcfar.detect(chips)


@pytest.mark.parametrize("options", [{}, {"pixel_size": 10, "keep_rejected": True}, {"looks": 2}], ids=str)
def test_chip_batch_gives_the_cpu_detections(upload, options):
    chips = make_chips(12, 2).reshape(2, 6, 1, 96, 112)
    expected = sarcfar.detect(chips, **options)
    assert sarcfar.detect(upload(chips), **options) == expected
    assert sarcfar.detect(upload(chips[1, 0, 0]), **options) == expected[1][0][0] != []
    assert sarcfar.detect(chips[:, :, 0], device="cuda", **options) == sarcfar.detect(
        chips[:, :, 0], **options
    )


@pytest.mark.parametrize("shape", [(0, 9), (0, 9, 9), (2, 0, 9, 9), (1, 1), (2, 5, 70), (600, 600)], ids=str)
def test_empty_and_constant_images_have_no_ships(upload, shape):
    for value in (0, 7):
        image = np.full(shape, value, np.uint16)
        assert sarcfar.detect(upload(image)) == sarcfar.detect(image)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_device_seeds_equal_the_cpu_seeds_in_spiky_clutter(dtype):
    import cupy

    power = simulate.sea((333, 401), 9, texture=1.5, correlated=True).image
    image = simulate.to_uint8(power, 50) if dtype == "uint8" else simulate.to_uint16(power)
    image[100:180, :77] = 0
    pixel_format, levels = (
        PixelFormat.from_dtype(image.dtype, None, "auto"),
        Layer.survey(image.dtype, None, ()).levels,
    )
    search, core = ShipSearch(image.shape, (10, 10), None, None, "cpu"), Window(3, 160, 32, 201)
    cells = Band.of(image, None, pixel_format).power(search.cell)[None]
    expected = search._find_host_seeds(cells, np.array([3.0]), levels, core)
    stack = DeviceStack.from_array(cupy.asarray(image), None, pixel_format)
    np.testing.assert_array_equal(search.find_device_seeds(stack, 3.0, levels, core).positions, expected)
    assert len(expected) > 20


def test_open_sea_transfers_under_two_percent_of_the_input(real_gpu):
    import cupy

    background = simulate.to_uint16(simulate.clutter((1024, 1024), looks=4.4, correlated=True))
    image = np.tile(background, (6, 6))
    image[1000:1300, 2000:2300] = simulate.to_uint16(simulate.sea((300, 300), 12, looks=4.4).image)
    uploaded = cupy.asarray(image)
    with count_transfers() as counts:
        ships = sarcfar.detect(uploaded, pixel_size=10)
    assert ships == sarcfar.detect(image, pixel_size=10) and len(ships) == 12
    if not real_gpu:
        assert counts.bytes_to_host + counts.bytes_to_device < 0.02 * image.nbytes
        assert counts.synchronization_count <= 4 + 4  # the first call also uploads the CFAR tables


def test_only_chips_with_a_seed_are_transferred(upload, real_gpu):
    chips = np.stack([simulate.picture(ships=2 * (k == 9), looks=1 + k % 5, seed=k).image for k in range(60)])
    uploaded = upload(chips)
    expected = sarcfar.detect(uploaded)
    with count_transfers() as counts:
        assert sarcfar.detect(uploaded) == expected
    if not real_gpu:
        assert 0 < counts.bytes_to_host < 0.02 * chips.nbytes
        assert counts.synchronization_count == 3


def test_host_image_is_uploaded_once_as_raw_pixels(real_gpu):
    expected = sarcfar.detect(COUNTS, pixel_size=10, device="cuda")
    with count_transfers() as counts:
        assert sarcfar.detect(COUNTS, pixel_size=10, device="cuda") == expected
    assert expected == sarcfar.detect(COUNTS, pixel_size=10)
    if not real_gpu:
        assert counts.bytes_to_device == COUNTS.nbytes
        assert counts.bytes_to_host < 1000 and counts.synchronization_count == 2
