import dataclasses
import math

import numpy as np
import pytest

import sarcfar
from sarcfar import _objects as objects
from sarcfar import simulate
from sarcfar._base.pixels import PixelFormat, to_power
from sarcfar.simulate import Ship
from tests.objects.simulation import detect_ships, simulate_power


def assert_matches(detections, ships, tolerance=1.5):
    assert len(detections) == len(ships)
    for ship in ships:
        assert (
            min(math.dist((ship.row, ship.col), (detection.row, detection.col)) for detection in detections)
            < tolerance
        )


def compute_axis_error(first, second):
    return abs((first - second + 90) % 180 - 90)


def test_noise_free_rectangle_is_measured_exactly():
    power = np.ones((100, 120), np.float32)
    power[40:44, 30:50] = 1000
    (ship,) = detect_ships(power)
    assert ship.box == (30, 40, 50, 44)
    measured = (ship.row, ship.col, ship.length_px, ship.width_px, ship.length_m, ship.width_m, ship.axis_deg)
    assert (*measured, ship.contrast_db) == pytest.approx((41.5, 39.5, 20, 4, 200, 40, 90, 30))
    assert {type(value) for value in (*measured, *ship.box, ship.contrast_db)} == {float}


@pytest.mark.parametrize("seed", range(12))
def test_random_ship_has_accurate_size_and_axis(seed):
    (truth,) = simulate.random_ships((200, 240), 1, length_px=(12, 38), contrast_db=(14, 35), seed=seed)
    (ship,) = detect_ships(simulate_power([truth], looks=[1, 4.4][seed % 2], seed=seed))
    assert_matches([ship], [truth], 1)
    assert (ship.length_px, ship.width_px) == pytest.approx((truth.length_px, truth.width_px), abs=1.3)
    assert compute_axis_error(ship.axis_deg, truth.axis_deg) < 3 and 0 <= ship.axis_deg < 180
    assert truth.contrast_db < ship.contrast_db < truth.contrast_db + 7
    np.testing.assert_allclose(ship.box, truth.box, atol=1.6)


def test_adjacent_fragments_merge_into_one_ship():
    power = simulate_power(
        [Ship(100, 105, 12, 4, 90), Ship(100, 119, 10, 4, 90, 26), Ship(100, 131, 8, 4, 90)]
    )
    (ship,) = detect_ships(power)
    assert ship.length_px == pytest.approx(36, abs=3)


@pytest.mark.parametrize("axis", [0, 35, 90])
def test_sidelobes_add_no_detection_and_no_length(axis):
    (ship,) = detect_ships(simulate_power([Ship(100, 120, 26, 5, axis, 30)], sidelobes=True))
    assert (ship.length_px, ship.width_px) == pytest.approx((26, 5), abs=3.5)
    assert compute_axis_error(ship.axis_deg, axis) < 4


def test_echo_is_rejected_on_a_sidelobe_arm_and_detected_off_it():
    power = simulate_power([Ship(100, 120, 20, 4, 45, 30)])
    power[99:102, 119:122] = 1e6
    power[99:102, 169:173] = power[139:142, 149:153] = 60
    assert [round(ship.row) for ship in detect_ships(power)] == [100, 140]


def test_single_bright_pixel_is_detected_only_with_coarse_pixels():
    power = simulate_power([])
    power[90, 90] = 3000
    assert detect_ships(power) == []
    assert_matches(detect_ships(power, pixel_size=40), [Ship(90, 90, 1, 1)])


def test_faint_ship_among_bright_ships_is_detected():
    ring = [Ship(100 + 48 * math.sin(a), 120 + 48 * math.cos(a), 25, 5, 70 * a, 40) for a in range(6)]
    ships = [*ring, Ship(100, 120, 10, 3, 20, 10)]
    assert_matches(detect_ships(simulate_power(ships)), ships)


def test_parallel_adjacent_ships_are_separated():
    ships = [Ship(100, 100 + 12 * k, 24, 4, 0, 18 + 3 * k) for k in range(4)]
    assert_matches(detect_ships(simulate_power(ships)), ships)


@pytest.mark.parametrize("side", [13, 21, 45])
def test_ship_is_detected_in_a_chip_smaller_than_the_window(side):
    ship = Ship(side // 2, side // 2, side / 3, 2.5, 40)
    assert_matches(detect_ships(simulate_power([ship], (side, side))), [ship])


@pytest.mark.parametrize(("level", "contrast_db"), [(0.3, 55), (3, 32), (25, 16), (90, 16)])
def test_uint8_ships_are_detected_at_any_clutter_level(level, contrast_db):
    simulated = simulate.picture(
        (256, 256), 4, sea_level=level, length_px=(16, 30), contrast_db=(contrast_db,) * 2
    )
    detections = sarcfar.detect(simulated.image)
    assert_matches(detections, simulated.ships)
    assert detections[0].length_m is None and all(0 < ship.contrast_db < 70 for ship in detections)


def test_ship_wider_than_a_censoring_block_is_detected():
    ship = Ship(200, 220, 120, 44, 60, 15)
    assert_matches(detect_ships(simulate_power([ship], (400, 440)), pixel_size=None), [ship], 3)


def test_saturated_frame_line_is_not_detected():
    image = simulate.picture((200, 300), 0).image
    image[-1] = 255
    assert sarcfar.detect(image) == []


@pytest.mark.parametrize("clutter", [{"looks": 1}, {}, {"texture": 2}, {"looks": 1, "texture": 1}], ids=str)
def test_clutter_alone_gives_no_detections(clutter):
    assert detect_ships(simulate_power([], (1500, 1500), **clutter)) == []


@pytest.mark.parametrize("attenuation", [0, 0.02, 0.2])
@pytest.mark.parametrize("convert", [simulate.to_uint8, simulate.to_uint16])
def test_clutter_edges_give_no_false_detections(attenuation, convert):
    rows, cols = np.ogrid[:500, :500]
    power = simulate_power([ship := Ship(250, 300, 14, 3)], (500, 500)) * np.where(
        cols < 150 + rows / 3, attenuation, 1
    )
    image = convert(power, 40) * (power > 0)
    assert_matches(sarcfar.detect(image, pixel_size=10), [ship])


def test_every_scale_and_dtype_gives_the_same_ships():
    counts = simulate.to_uint16(simulate_power(4))
    power = counts.astype(float) ** 2
    expected = sarcfar.detect(counts, pixel_size=10)
    variants = [
        (counts.astype(">u2"), None),
        (np.asfortranarray(counts.astype(np.int64)), "amplitude"),
        (np.repeat(counts, 2, axis=1)[:, ::2], None),
        (np.pad(counts, 5)[5:-5, 5:-5], None),
        (counts[::-1].copy()[::-1], None),
        (counts * np.exp(1j * power), None),
        (counts.tolist(), "amplitude"),
        (power * 1e-12, "intensity"),
        (10 * np.log10(power) - 63, "db"),
    ]
    assert len(expected) == 4
    for image, scale in variants:
        detections = sarcfar.detect(image, scale=scale, pixel_size=10)
        for ship, other in zip(detections, expected, strict=True):
            assert ship.box == other.box
            assert (ship.row, ship.length_m, ship.contrast_db) == pytest.approx(
                (other.row, other.length_m, other.contrast_db), 1e-4
            )


@pytest.mark.parametrize("library", ["torch", "xarray", "dask.array"])
@pytest.mark.parametrize("max_size", [0, 1 << 20])
def test_other_array_types_give_the_numpy_detections(library, max_size, monkeypatch):
    monkeypatch.setattr(objects.arrays, "_MAX_COMPUTED_BYTES", max_size)
    monkeypatch.setattr(objects.arrays, "_MAX_CHIP_PIXELS", max_size)
    module = pytest.importorskip(library)
    wrap = getattr(module, "DataArray", None) or module.asarray
    power = simulate_power(3)
    valid = np.indices(power.shape)[1] > 30
    assert detect_ships(wrap(power), valid=wrap(valid)) == detect_ships(power, valid=valid) != []


def test_dimension_names_and_masked_chunks_are_respected(monkeypatch):
    da, xarray = map(pytest.importorskip, ("dask.array", "xarray"))
    monkeypatch.setattr(objects.arrays, "_MAX_COMPUTED_BYTES", 0)
    power = simulate_power(3)
    valid = np.broadcast_to(np.arange(240) > 120, power.shape)
    expected = detect_ships(power, valid=valid)
    assert [] != expected != detect_ships(power)
    labelled, transposed = (
        xarray.DataArray(power, dims=("y", "x")),
        xarray.DataArray(valid.T, dims=("x", "y")),
    )
    assert detect_ships(labelled, valid=transposed) == expected
    assert detect_ships(da.from_array(np.ma.array(power, mask=~valid), 100, asarray=False)) == expected


@pytest.mark.parametrize("marking", ["valid", "masked", "nan", "inf", "nodata"])
def test_invalid_pixels_neither_add_nor_mask_ships(marking):
    power, land = (
        simulate_power([Ship(100, 60, 20, 4), ship := Ship(100, 135, 12, 3, 0, 12)]),
        np.arange(240) < 120,
    )
    power[:, land] *= 300
    fill = {"nan": np.nan, "inf": np.inf, "nodata": 777}.get(marking)
    image = power if fill is None else np.where(land, fill, power)
    image = np.ma.masked_array(image, np.broadcast_to(land, image.shape)) if marking == "masked" else image
    options = {"valid": {"valid": ~land}, "nodata": {"nodata": 777}}.get(marking, {})
    assert_matches(detect_ships(image, **options), [ship])


def test_non_square_pixels_give_ground_size_and_axis():
    fine = simulate_power([Ship(150, 150, 60, 10, 60)], (300, 300), looks=1, correlated=False)
    (ship,) = detect_ships(fine.reshape(100, 3, 300).mean(axis=1), pixel_size=(12, 4))
    assert (ship.row, ship.col) == pytest.approx((149 / 3, 150), abs=1)
    assert (ship.length_m, ship.width_m) == pytest.approx((240, 40), abs=12)
    assert (
        ship.length_px == pytest.approx(math.hypot(10, 52), abs=3)
        and compute_axis_error(ship.axis_deg, 60) < 3
    )


def test_fine_resolution_scales_the_windows_in_metres():
    (ship,) = detect_ships(
        simulate_power([Ship(450, 500, 600, 90, 100)], (900, 1000), looks=1, correlated=False), pixel_size=0.5
    )
    assert (ship.length_m, ship.width_m) == pytest.approx((300, 45), abs=4)


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("looks", [1, 4.4, 20])
def test_looks_estimate_is_robust_to_ships_and_gradients(looks, correlated):
    power = (
        simulate_power(6, (512, 512), looks=looks, correlated=correlated)
        * np.geomspace(1, 30, 512, dtype="f4")[:, None]
    )
    layer = objects.Layer("intensity", False, [objects.Band(power, None, False, False)])
    assert objects.ShipFinder([layer], power.shape, None).settings()["looks"] == [pytest.approx(looks, 0.06)]


@pytest.mark.parametrize("step", [(1, 1), (2, 2), (3, 5)])
@pytest.mark.parametrize("shape", [(31, 40), (30, 41)])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_cells_are_means_of_the_valid_pixels(dtype, shape, step):
    rng = np.random.default_rng(0)
    pixels = (rng.integers(1, 65536, shape) * (rng.random(shape) > 0.4)).astype(dtype)
    band = objects.Band(pixels, None, squared=True, zero_is_data=dtype == "u1")
    power = np.ma.masked_equal(pixels.astype(float) ** 2, -1 if dtype == "u1" else 0)
    rows, cols = (range(0, side, size) for side, size in zip(shape, step, strict=True))
    expected = [
        [np.ma.filled(power[i : i + step[0], j : j + step[1]].mean(), np.nan) for j in cols] for i in rows
    ]
    np.testing.assert_allclose(band.power(step), expected, rtol=1e-6)
    masked = band.within(np.ones(shape, bool))
    np.testing.assert_array_equal(masked.power(step), band.power(step))
    assert band.count_valid() == masked.count_valid() == power.count()


@pytest.mark.parametrize("size", [1, 2, 63, 500])
def test_rank_selection_equals_sorting(size):
    values = np.random.default_rng(size).choice(
        [0, 1e-40, 1, 1, 2.5, np.inf, *np.geomspace(0.1, 9, 99)], size
    )
    values = values.astype(np.float32)
    assert [objects.background._select_rank(values, rank) for rank in range(size)] == sorted(values)


def test_length_and_contrast_limits_filter_the_ships():
    power = simulate_power([short := Ship(50, 50, 8, 3, 0, 30), long := Ship(150, 150, 30, 5, 0, 15)])
    assert_matches(detect_ships(power, min_length=150), [long])
    assert_matches(detect_ships(power, max_length=150), [short])
    assert_matches(
        detect_ships(power, min_contrast_db=26, looks=4.4, guard=300, train=100, pfa=1e-5), [short]
    )


@pytest.mark.parametrize("pixel_size", [None, 10, 30, (3, 14)])
def test_detections_are_independent_of_the_tiling(monkeypatch, pixel_size):
    counts = simulate.to_uint16(simulate_power(90, (700, 900), sidelobes=True, contrast_db=(6, 30)))
    expected = sarcfar.detect(counts, pixel_size=pixel_size, keep_rejected=True)
    monkeypatch.setattr(objects.arrays, "_TILE_SIZE", (100, 130))
    assert (
        sarcfar.detect(counts, pixel_size=pixel_size, keep_rejected=True) == expected and len(expected) > 60
    )


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (1, 200), (200, 1), (3, 3), (64, 64)])
@pytest.mark.parametrize("value", [0, 7, np.nan, 3e38])
def test_constant_or_empty_image_gives_no_detections(shape, value):
    assert detect_ships(np.full(shape, value)) == []


@pytest.mark.parametrize("seed", range(20))
def test_extreme_values_give_finite_detections_within_the_image(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 70, 2))
    choices = np.array([0, 1, 1e-42, 1e-20, 1e29, np.nan, -1, 500])
    image = rng.choice(choices, shape, p=rng.dirichlet(np.full(8, 0.3)))
    for ship in detect_ships(image, pixel_size=[None, 10, 40][seed % 3], nodata=[None, "auto"][seed % 2]):
        values = [value for value in dataclasses.astuple(ship) if isinstance(value, float)]
        assert np.isfinite(values).all() and -0.5 < ship.row < shape[0] and -0.5 < ship.col < shape[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": None}, "scale"),
        ({"pixel_size": 0}, "pixel_size"),
        ({"pixel_size": (1, 2, 3)}, "pixel_size"),
        ({"pixel_size": "10"}, "pixel_size"),
        ({"pfa": 1}, "pfa"),
        ({"guard": -1}, "guard"),
        ({"guard": 1e6}, "guard"),
        ({"looks": np.nan}, "looks"),
        ({"min_length": 9, "max_length": 3}, "max_length"),
        ({"valid": np.ones((3, 3), bool)}, "valid"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_invalid_argument_is_named_in_the_error(options, message):
    with pytest.raises(ValueError, match=message):
        detect_ships(np.ones((20, 20)), **options)


@pytest.mark.parametrize(("shape", "message"), [((20, 20, 3), "colour image"), ((20,), "H, W")])
def test_colour_and_1d_images_are_rejected(shape, message):
    with pytest.raises(ValueError, match=message):
        sarcfar.detect(np.ones(shape, np.uint8))


@pytest.mark.parametrize("settings", [{}, {"pixel_size": (10, 5), "looks": 4.4, "keep_rejected": True}])
@pytest.mark.parametrize("shape", [(63, 66), (64, 64)])
def test_chip_batch_equals_a_loop(monkeypatch, shape, settings):
    monkeypatch.setattr(objects.arrays, "_TASK_PIXELS", 5 * 64 * 64)
    seas = [
        simulate_power(k % 3, shape, looks=[1, 4.4, 12][k % 3], length_px=(8, 14), seed=k) for k in range(24)
    ]
    chips = simulate.to_uint16(np.stack(seas)).reshape(2, 12, *shape)
    valid = np.arange(shape[1]) > 4
    expected = [[sarcfar.detect(chip, valid=valid, **settings) for chip in row] for row in chips]
    assert sarcfar.detect(chips, valid=valid, **settings) == expected
    assert sum(len(ships) for row in expected for ships in row) >= 22
    assert sarcfar.detect(chips[:, :0]) == [[], []]


def test_batch_of_tiled_images_equals_the_chip_path(monkeypatch):
    images = np.stack([simulate_power(2, seed=1), simulate_power(3, seed=2)])
    as_chips = detect_ships(images)
    monkeypatch.setattr(objects.arrays, "_MAX_CHIP_PIXELS", 100)
    assert detect_ships(images) == as_chips and list(map(len, as_chips)) == [2, 3]


@pytest.mark.parametrize("scale", ["amplitude", "intensity", "db"])
@pytest.mark.parametrize("nodata", ["auto", None, 7])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_band_power_equals_to_power(dtype, nodata, scale):
    huge = np.finfo(dtype).max
    pixels = np.array([[0, 7, 3.5, -2, np.nan, np.inf, -np.inf, 1e31, huge]], dtype)
    pixel_format = PixelFormat.from_dtype(pixels.dtype, scale, nodata)
    expected = np.minimum(to_power(pixels, pixel_format), 1e30)
    np.testing.assert_allclose(objects.Band.of(pixels, None, pixel_format).power((1, 1)), expected, 1e-6)
