"""Scenes: the screen, the views that the network gets, and one box for each ship."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from scipy import ndimage

import oeyolo
from oeyolo._predict.finder import compute_confidence
from oeyolo._predict.merging import merge_views
from oeyolo._predict.overlap import boxes_to_corners
from oeyolo._preprocessing.levels import SEA_GREY
from oeyolo._spec import Architecture, Scaling, Spec
from sarcfar import simulate
from sarcfar.scene import Window, detect_scene
from tests.scene import synthetic

SEAM_SHIPS = [
    simulate.Ship(100, 832, 30, 5, 80),
    simulate.Ship(200, 1660, 20, 4, 10),
    simulate.Ship(250, 500, 16, 3),
]


class BlobNetwork:
    """A fake network that returns the box of each bright blob, and records its inputs."""

    def __init__(self, min_side=0):
        self.inputs, self.min_side = [], min_side

    def __call__(self, images):
        boxes, scores = torch.zeros(len(images), 64, 4), torch.zeros(len(images), 64, 1)
        for index, image in enumerate(images.numpy()):
            self.inputs.append(255 * image[0])
            blobs = ndimage.find_objects(ndimage.label(image[0] > 0.7, np.ones((3, 3)))[0])
            for cell, (rows, cols) in enumerate(blobs):
                boxes[index, cell] = torch.tensor([cols.start, rows.start, cols.stop, rows.stop])
                is_large = max(rows.stop - rows.start, cols.stop - cols.start) >= self.min_side
                scores[index, cell] = is_large * (0.6 + 0.03 * ((7 * cell + rows.start + cols.start) % 10))
        return boxes, scores


def make_detector(network, **changes):
    spec = Spec(Architecture.from_name("oeyolo-n"), ("ship",), 256, True, 256, threshold=0.5)
    return oeyolo.Detector(network, dataclasses.replace(spec, **changes), torch.device("cpu"))


def search_scene(path, weights, screen=True, **options):
    finder = functools.partial(oeyolo.NetworkFinder, weights=weights, screen=screen)
    return detect_scene(path, land="none", finder=finder, **options)


def compute_row_col_centres(result):
    return (result.boxes[:, :2] + result.boxes[:, 2:])[:, ::-1] / 2 - 0.5


def assert_ships_located(result, ships, tolerance=3):
    assert len(result.boxes) == len(ships)
    for ship in ships:
        assert np.hypot(*(compute_row_col_centres(result) - (ship.row, ship.col)).T).min() < tolerance


@pytest.fixture(scope="module")
def shipped():
    return oeyolo.load(device="cpu")


def test_boxes_become_measured_ships_on_the_map(tmp_path):
    bands = {
        "VV": synthetic.simulate_sea_counts(ships=synthetic.SHIPS[:2]),
        "VH": synthetic.simulate_sea_counts(ships=synthetic.SHIPS[1:], seed=1) // 3,
    }
    ships = search_scene(synthetic.write_product(tmp_path, bands), make_detector(BlobNetwork())).ships
    ships.sort(key=lambda ship: ship.detection.row)
    assert [set(ship.polarisation.split("+")) for ship in ships] == [{"VV"}, {"VV", "VH"}, {"VH"}]
    for ship, truth in zip(ships, synthetic.SHIPS, strict=True):
        assert (
            synthetic.EARTH.inv(ship.lon, ship.lat, *synthetic.Radar().lonlat(truth.row, truth.col))[2] < 10
        )
        assert ship.length_m == pytest.approx(10 * truth.length_px, abs=20)
        assert ship.detection.axis_deg == pytest.approx(truth.axis_deg, abs=3)
        np.testing.assert_allclose(ship.detection.box, truth.box, atol=2)
        assert (ship.label, ship.confidence) == ("ship", compute_confidence(ship.score, 0.5))


@pytest.mark.parametrize("pixel_size", [10, (7, 14), 2])
def test_each_ship_is_reported_once_at_any_tiling_and_pixel_size(tmp_path, pixel_size):
    path = synthetic.write_raster(
        tmp_path / "a.tif", synthetic.simulate_sea_counts(shape=(300, 2100), ships=SEAM_SHIPS)
    )
    detector = make_detector(BlobNetwork())
    whole = search_scene(path, detector, pixel_size=pixel_size)
    synthetic.assert_detected(whole.ships, SEAM_SHIPS)
    assert search_scene(path, detector, pixel_size=pixel_size, tile=64).ships == whole.ships


def test_the_prescreen_skips_open_sea_and_loses_no_ship():
    counts = synthetic.simulate_sea_counts(shape=(300, 2100), ships=SEAM_SHIPS)
    screened, exhaustive = BlobNetwork(), BlobNetwork()
    (actual,) = make_detector(screened).predict(counts, pixel_size=10)
    (expected,) = make_detector(exhaustive).predict(counts, pixel_size=10, screen=False)
    assert_ships_located(actual, SEAM_SHIPS)
    assert sorted(actual.boxes.tolist()) == sorted(expected.boxes.tolist())
    assert sum(view.size for view in screened.inputs) < 0.1 * sum(view.size for view in exhaustive.inputs)


def test_a_box_without_an_echo_is_dropped():
    def predict_corner_box(images):
        return torch.tensor([[[4.0, 4, 24, 24]]] * len(images)), torch.full((len(images), 1, 1), 0.9)

    detector, sea = make_detector(predict_corner_box), simulate.clutter((96, 96), looks=4.4)
    image = np.ma.masked_array(simulate.to_uint8(sea), np.indices(sea.shape)[1] > 80)
    assert not len(detector.predict(sea, scale="intensity", screen=False)[0].boxes)
    assert not len(detector.predict(image)[0].boxes)
    sea[10:14, 10:18], image[10:14, 10:18] = 100, 255
    assert (
        len(detector.predict(sea, scale="intensity")[0].boxes) == len(detector.predict(image)[0].boxes) == 1
    )


def test_a_strong_echo_that_is_too_small_for_the_network_is_enlarged():
    boat = simulate.Ship(60, 70, 3, 2, 0, 30)
    sea = simulate.sea((128, 128), [boat], looks=4.4).image
    assert_ships_located(make_detector(BlobNetwork(min_side=9)).predict(sea, scale="intensity")[0], [boat])
    assert not len(make_detector(BlobNetwork(min_side=99)).predict(sea, scale="intensity")[0].boxes)


def test_radiometric_data_is_stretched_by_its_clutter_and_gaps_look_like_sea():
    power, network = np.where(np.arange(400) < 30, np.nan, synthetic.simulate_sea_power()), BlobNetwork()
    make_detector(network).predict(power * 1e-3, scale="intensity", screen=False)
    make_detector(network).predict(10 * np.log10(power) - 25, screen=False)
    first, second = (view[: power.shape[0], :400] for view in network.inputs)
    np.testing.assert_allclose(first, second, rtol=1e-3)
    assert np.median(first[:, 30:]) == pytest.approx(SEA_GREY, rel=0.05)
    np.testing.assert_allclose(first[:, :30], SEA_GREY, rtol=0.05)


def test_data_like_the_training_data_is_not_stretched():
    grey, counts, network = (
        simulate.picture(sea_level=9).image,
        synthetic.simulate_sea_counts(shape=(320, 416)),
        BlobNetwork(),
    )
    make_detector(network, scalings=(Scaling("amplitude", 2550.0),)).predict([grey, counts])
    np.testing.assert_allclose(network.inputs[0], grey, atol=1e-4)
    np.testing.assert_allclose(network.inputs[1], np.minimum(counts / 10, 255), rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_patches_merge_to_the_boxes_of_the_whole_image(seed):
    """Some boxes are longer than the patches' overlap, and many straddle a seam or a corner."""
    rng = np.random.default_rng(seed)
    image, truth = np.zeros((1100, 1700), np.uint8), []
    for _ in range(60):
        (x, y), sides = rng.integers(560, 900, 2), [rng.integers(4, 30), rng.integers(4, 400)]
        width, height = rng.permutation(sides)
        if not image[y - 2 : y + height + 2, x - 2 : x + width + 2].any():
            image[y : y + height, x : x + width] = 255
            truth.append([x, y, x + width, min(y + height, 1100)])
    (result,) = make_detector(BlobNetwork()).predict(image, screen=bool(seed % 2))
    assert sorted(result.boxes.tolist()) == sorted(truth)


@pytest.mark.parametrize("options", [{"imgsz": 1024}, {}, {"pixel_size": (5, 10)}])
def test_corners_are_in_source_pixels_whether_resized_cut_or_searched_as_a_scene(options):
    def predict_with_oriented_boxes(images):
        boxes, scores = BlobNetwork()(images)
        sides = boxes[..., 2:] - boxes[..., :2]
        return boxes, scores, torch.cat([sides, torch.tensor([1.0, 0]).expand_as(sides)], -1)

    image = np.full((100, 2000), 20, np.uint8)
    image[30:40, 820:860] = image[60:68, 1800:1830] = 255
    detector = make_detector(
        predict_with_oriented_boxes, architecture=Architecture.from_name("oeyolo-n", rotated=True)
    )
    (result,) = detector.predict(image, **options)
    np.testing.assert_allclose(
        sorted(result.boxes.tolist()), [[820, 30, 860, 40], [1800, 60, 1830, 68]], atol=2
    )
    np.testing.assert_allclose(result.corners, boxes_to_corners(result.boxes), atol=0.01)
    assert np.ptp(result.plot()[27:33, 830], axis=1).any()


def test_neighbours_that_two_views_both_see_stay_two_ships():
    boxes, labels = np.array([[10, 10, 60, 60], [17, 17, 67, 67]], np.float32), np.zeros(2, int)
    views = [oeyolo.Result(boxes + k, np.array(s), labels) for k, s in enumerate([[0.9, 0.6], [0.7, 0.8]])]
    ships, members = merge_views(views, [Window(0, 99, 0, 99)] * 2, (99, 99))
    assert (ships.scores.tolist(), members) == ([0.9, 0.8], [[0, 2], [3, 1]])


def test_the_pieces_of_a_cut_ship_join_in_one_rotated_box():
    def make_piece(x0, x1):
        corners = np.array([[[x0, 10], [x1, 10], [x1, 20], [x0, 20]]], np.float32)
        return oeyolo.Result(np.array([[x0, 10, x1, 20]], np.float32), np.ones(1), np.zeros(1, int), corners)

    ships, _ = merge_views(
        [make_piece(10, 60), make_piece(40, 90)], [Window(0, 30, 0, 60), Window(0, 30, 40, 99)], (30, 99)
    )
    np.testing.assert_allclose(ships.corners, make_piece(10, 90).corners)


def test_the_shipped_weights_find_simulated_ships_in_a_product(shipped, tmp_path):
    synthetic.assert_detected(
        search_scene(
            synthetic.write_product(tmp_path, {"VV": synthetic.simulate_sea_counts()}), shipped
        ).ships
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_the_shipped_weights_find_small_bright_boats_and_ships_beside_a_bright_strip(shipped, transposed):
    ships = [simulate.Ship(60, 60, 3, 1.5, 30, 41), simulate.Ship(150, 80, 2, 1, 100, 41)]
    ships += [simulate.Ship(row, 205, 14, 3, 20, 16) for row in (50, 140)]
    power = simulate.sea((200, 300), ships, looks=4.4, correlated=True).image
    power[:, 220:] *= 100
    if transposed:
        power, ships = power.T, [simulate.Ship(ship.col, ship.row, 1, 1) for ship in ships]
    assert_ships_located(shipped.predict(power, scale="intensity", pixel_size=10)[0], ships)


def test_the_shipped_weights_take_no_pocket_of_water_for_a_ship(shipped):
    power = np.full((200, 200), np.nan)
    sea = simulate.clutter(power.shape, looks=4.4, correlated=True)
    for k in range(4):
        pocket = np.s_[20 + 40 * k : 26 + 42 * k, 30 + 30 * k : 55 + 30 * k]
        power[pocket] = sea[pocket]
    assert not len(shipped.predict(power, scale="intensity", pixel_size=10, screen=False)[0].boxes)


def test_the_shipped_weights_find_the_anchored_ships_off_los_angeles(shipped, real_data):
    """South of the breakwaters, only the anchored ships exceed 3 dB."""
    rasterio = pytest.importorskip("rasterio")
    path = real_data / "rasters" / "los_angeles_db.tif"
    with rasterio.open(path) as raster:
        bright = ndimage.binary_dilation(raster.read(1) > 3, iterations=3)
    bright[:270] = bright[:, :200] = False
    labels, count = ndimage.label(bright)
    anchored = np.array(ndimage.center_of_mass(bright, labels, range(1, count + 1)))
    near = np.linalg.norm(anchored[:, None] - compute_row_col_centres(shipped.predict(path)[0]), axis=2) < 12
    assert (count, (near.sum(1) == 1).sum() >= 25) == (27, True)


def test_confidence_rises_with_the_score_from_better_than_even_odds_at_the_threshold():
    for threshold in (0.2, 0.6):
        probabilities = [compute_confidence(score, threshold) for score in (0, 0.1, threshold, 0.9, 1)]
        assert probabilities == sorted(probabilities)
        assert probabilities[0] < 0.01 and 0.5 < probabilities[2] < 0.8 and probabilities[-1] > 0.99
