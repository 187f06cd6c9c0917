import dataclasses
import functools

import numpy as np
import pytest

from sarcfar import scene, simulate
from sarcfar._objects import Band, Found, measure_box
from sarcfar.scene._georeferencing.acquisition import Acquisition, Grid, Swath
from sarcfar.scene._stages import EchoCollector, join_echoes
from sarcfar.scene._stages.point_index import PointIndex
from sarcfar.simulate import Ship
from tests.scene.synthetic import (
    UTM,
    assert_detected,
    get_positions,
    make_pixel_ring,
    rasterio,
    write_geojson,
    write_raster,
)

WAVELENGTH, SPEED, RANGE, PRF = 0.0555, 7600.0, 800e3, 1717.0
COARSE_TRANSFORM = rasterio.Affine(30, 0, 500_000, 0, -30, 6_100_000)
GHOST_ROWS = WAVELENGTH * RANGE * PRF / (2 * SPEED) / 10


def make_constant_grid(value):
    return Grid(np.array([0.0, 1.0]), np.array([0.0, 1.0]), np.full((2, 2), float(value)))


ACQUISITION = Acquisition(
    WAVELENGTH,
    SPEED,
    1.5e-3,
    (Swath(make_constant_grid(0), PRF, 3e-3, 12.0),),
    *map(make_constant_grid, (RANGE, 35, 10, 0, 1)),
)


def write_sea_raster(tmp_path, ships, shape, **profile):
    power = simulate.sea(shape, ships, looks=4.4).image
    return write_raster(tmp_path / "a.tif", simulate.to_uint16(power, 30), **UTM | profile)


def open_as_product(path):
    return dataclasses.replace(scene.open_scene(path), acquisition=ACQUISITION)


def make_ghost(ship, row_offset, col_offset=0.0, loss_db=24):
    return dataclasses.replace(
        ship, row=ship.row + row_offset, col=ship.col + col_offset, contrast_db=ship.contrast_db - loss_db
    )


def get_flagged_ships(result, flag):
    return [ship for ship in result.rejected if flag in ship.flags]


SOURCE = Ship(600, 100, 20, 4, 30, 38)
GHOSTS = [make_ghost(SOURCE, -GHOST_ROWS), make_ghost(SOURCE, GHOST_ROWS, 2)]
UNRELATED_SHIPS = [
    make_ghost(SOURCE, 380),
    make_ghost(SOURCE, GHOST_ROWS, 70),
    Ship(300, 220, 20, 4, 0, 30),
    Ship(300 + GHOST_ROWS, 220, 20, 4, 0, 20),
]


@pytest.mark.parametrize("tile", [None, 128])
def test_product_ghosts_are_rejected_and_other_faint_ships_are_kept(tmp_path, tile):
    product = open_as_product(write_sea_raster(tmp_path, [SOURCE, *GHOSTS, *UNRELATED_SHIPS], (1200, 300)))
    result = scene.detect_scene(product, land="none", tile=tile)
    assert_detected(result.ships, [SOURCE, *UNRELATED_SHIPS])
    assert_detected(get_flagged_ships(result, "ghost"), GHOSTS)
    assert {ship.confidence for ship in result.rejected} == {0}
    for ghost in result.rejected:
        offset = ghost.ghost_source_row - SOURCE.row, ghost.ghost_source_col - SOURCE.col
        assert np.hypot(*offset) <= SOURCE.length_px / 2 + 1


@pytest.mark.parametrize("setting", ["land", "aoi", "min_length"])
def test_ghost_is_rejected_when_its_source_is_masked_or_filtered(tmp_path, setting):
    source = dataclasses.replace(SOURCE, length_px=6) if setting == "min_length" else SOURCE
    product = open_as_product(write_sea_raster(tmp_path, [source, GHOSTS[1]], (1200, 300)))
    ring = make_pixel_ring(0, 900, 0, 300) if setting == "land" else make_pixel_ring(1000, 1200, 0, 300)
    region = str(write_geojson(tmp_path / "a.geojson", {"type": "Polygon", "coordinates": [ring]}))
    options = {"land": "none"} | {setting: 120 if setting == "min_length" else region}
    result = scene.detect_scene(product, tile=128, **options)
    assert not result.ships
    assert_detected(get_flagged_ships(result, "ghost"), GHOSTS[1:])


def test_ghost_offset_is_estimated_for_a_raster_without_metadata(tmp_path):
    sources = simulate.random_ships((300, 500), 6, length_px=(6, 10), contrast_db=(36, 42), seed=1)
    ghosts = [make_ghost(ship, 190, 33) for ship in sources]
    boats = [Ship(510 + 4 * k, 60 + 90 * k, 5, 2, 90, 15) for k in range(5)]
    path = write_sea_raster(
        tmp_path,
        [*sources, *ghosts, *boats],
        (560, 560),
        transform=COARSE_TRANSFORM,
    )
    result = scene.detect_scene(path, land="none")
    assert_detected(get_flagged_ships(result, "ghost"), ghosts)
    assert_detected(result.ships, [*sources, *boats])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", ["scattered", "lattice"])
def test_raster_without_ghosts_has_no_ghost_flags(tmp_path, layout, seed):
    ships = simulate.random_ships((600, 600), 144, length_px=(3, 5), contrast_db=(15, 42), seed=seed)
    if layout == "lattice":
        ships = [
            dataclasses.replace(s, row=25 + 50 * (k // 12), col=25 + 50 * (k % 12))
            for k, s in enumerate(ships)
        ]
    path = write_sea_raster(tmp_path, ships, (600, 600), transform=COARSE_TRANSFORM)
    result = scene.detect_scene(path, land="none")
    assert not get_flagged_ships(result, "ghost") and len(result.ships) > 130


@pytest.mark.parametrize("slope", [0, 0.18])
@pytest.mark.parametrize("seed", range(4))
def test_ships_in_a_narrow_channel_have_no_ghost_flags(tmp_path, seed, slope):
    rng = np.random.default_rng(seed)
    rows, jitter, contrasts = rng.uniform(15, 785, 40), rng.normal(0, 1.5, 40), rng.choice([16, 38], 40)
    ships = [
        Ship(row, 30 + slope * row + offset, 3, 2, 0, contrast)
        for row, offset, contrast in zip(rows, jitter, contrasts, strict=True)
    ]
    result = scene.detect_scene(
        write_sea_raster(tmp_path, ships, (800, 200), transform=COARSE_TRANSFORM), land="none"
    )
    assert not get_flagged_ships(result, "ghost") and len(result.ships) > 20


@pytest.mark.parametrize(
    ("offset", "expected_count"), [((170, 45), 6), ((170, -45), 6), ((120, 30), 0), ((125, 125), 0)]
)
def test_sentinel1_name_restricts_the_ghost_offset(tmp_path, offset, expected_count):
    sources = [Ship(20 + 37 * k % 90, 70 + 60 * k, 8, 2, 30 * k, 40) for k in range(6)]
    ships = [*sources, *(make_ghost(ship, *offset) for ship in sources)]
    raster = scene.open_scene(write_sea_raster(tmp_path, ships, (320, 520), transform=COARSE_TRANSFORM))
    named = dataclasses.replace(raster, product="S1A_IW_GRDH_1SDV_20210809T173953_20210809T174018")
    assert len(get_flagged_ships(scene.detect_scene(raster, land="none"), "ghost")) == 6
    assert len(get_flagged_ships(scene.detect_scene(named, land="none"), "ghost")) == expected_count


@pytest.mark.parametrize(
    ("band_indices", "axis", "is_interference"),
    [([1], 90, True), ([0], 102, True), ([0, 1], 90, False), ([1], 20, False)],
)
def test_parallel_range_streaks_in_one_band_are_interference(tmp_path, band_indices, axis, is_interference):
    streaks = [Ship(20 + 35 * (k // 4) + 4 * k, 50 + 90 * (k % 4), 22, 3, axis, 13) for k in range(12)]
    ship = Ship(97, 185, 14, 3, 90, 22)
    bands = [
        simulate.sea((200, 400), [ship, *(streaks if k in band_indices else [])], looks=4.4, seed=k).image
        for k in (0, 1)
    ]
    path = write_raster(tmp_path / "a.tif", np.stack(bands), ("VV", "VH"), **UTM)
    result = scene.detect_scene(path, scale="intensity", land="none")
    assert_detected(result.ships, [ship] if is_interference else [ship, *streaks])
    assert len(get_flagged_ships(result, "interference")) == 12 * is_interference


def test_object_on_unmasked_land_has_a_lower_confidence_than_at_sea(tmp_path):
    power = simulate.sea(
        (400, 300), [Ship(90, 150, 5, 3, 0, 12), Ship(310, 150, 5, 3, 0, 12)], looks=4.4
    ).image
    options = {"scale": "intensity", "land": "none"}
    expected = scene.detect_scene(write_raster(tmp_path / "a.tif", power, **UTM), **options).ships
    power[:200] *= 40
    on_land, at_sea = scene.detect_scene(write_raster(tmp_path / "b.tif", power, **UTM), **options).ships
    assert at_sea.confidence == pytest.approx(expected[1].confidence)
    odds = [ship.confidence / (1 - ship.confidence) for ship in (on_land, expected[0])]
    assert odds[0] < 0.1 * odds[1]


def test_dense_periodic_scene_has_no_ghost_flags(tmp_path):
    ships = simulate.random_ships((270, 270), 90, length_px=(3, 5), contrast_db=(15, 42), seed=0)
    block = simulate.to_uint16(simulate.sea((270, 270), ships, looks=4.4).image, 30)
    path = write_raster(tmp_path / "a.tif", np.tile(block, (5, 5)), **UTM | {"transform": COARSE_TRANSFORM})
    result = scene.detect_scene(path, land="none")
    assert not get_flagged_ships(result, "ghost") and len(result.ships) > 2000


def test_sidelobe_of_a_source_on_land_is_rejected(tmp_path):
    power = simulate.sea(
        (200, 300), [boat := Ship(150, 150, 5, 3, 0, 15), arm := Ship(100, 150, 5, 3, 90, 15)], looks=4.4
    ).image
    power[99:102, 89:92] = 3e6
    path = write_raster(tmp_path / "a.tif", power, **UTM)
    land = write_geojson(
        tmp_path / "a.geojson", {"type": "Polygon", "coordinates": [make_pixel_ring(0, 200, 0, 100)]}
    )
    result = scene.detect_scene(path, scale="intensity", land=str(land), land_buffer=0)
    assert_detected(result.ships, [boat])
    assert_detected(get_flagged_ships(result, "sidelobe"), [arm])


class StubFinder:
    """A stub neural detector that returns the given ships with a score of 0.9."""

    step, halo = (1024, 1024), (0, 0)

    def __init__(self, layers, shape, pixel_size, ships):
        self.layer, self.pixel_size, self.ships = layers[0], pixel_size, ships

    def find_bands(self, bands, tile):
        return [
            measure_box(bands[0], self.layer, ship.box, tile.outer, self.pixel_size) for ship in self.ships
        ]

    def merge(self, candidates):
        return [Found(ship, [0], 0.9) for ship in candidates[0]]

    def settings(self):
        return {}


def test_stages_reject_false_alarms_of_a_neural_detector(tmp_path):
    others = {"wake": Ship(634, 80, 24, 3, 30, 12), "too_long": Ship(300, 150, 60, 6, 90), "ghost": GHOSTS[0]}
    ships = [SOURCE, *others.values()]
    product = open_as_product(write_sea_raster(tmp_path, ships, (700, 300)))
    result = scene.detect_scene(product, land="none", finder=functools.partial(StubFinder, ships=ships))
    assert_detected(result.ships, [SOURCE])
    for flag, ship in others.items():
        assert_detected(get_flagged_ships(result, flag), [ship])


def test_cross_section_and_incidence_are_set_only_for_products(tmp_path):
    sigma0 = np.full((2, 200, 200), [[[0.02]], [[0.002]]], np.float32)
    sigma0[0, 40:44, 30:50] += 5  # 80 pixels of 100 m², so 40,000 m²
    sigma0[1, 40:44, 30:50] += 2  # with a higher contrast in the second band
    sigma0[1, 140:144, 30:40] += 0.5
    path = write_raster(tmp_path / "a.tif", sigma0, ("Sigma0_VV", "Sigma0_VH"), **UTM)
    product = dataclasses.replace(scene.open_scene(path, scale="intensity"), acquisition=ACQUISITION)
    ships = scene.detect_scene(product, land="none").ships
    assert [(ship.polarisation, ship.incidence_deg) for ship in ships] == [("VV+VH", 35), ("VH", 35)]
    assert [ship.rcs_dbsm for ship in ships] == pytest.approx(10 * np.log10([40_000, 2_000]), abs=0.01)
    (raster_ship, *_) = scene.detect_scene(
        write_sea_raster(tmp_path, [Ship(50, 50, 20, 4)], (100, 100)), land="none"
    ).ships
    assert raster_ship.rcs_dbsm is raster_ship.incidence_deg is None


def test_joint_polarisations_detect_more_ships_than_separate_ones(tmp_path):
    ships = simulate.random_ships((700, 700), 40, length_px=(14, 20), contrast_db=(3.5, 4), seed=0)
    bands = [simulate.sea((700, 700), ships, looks=4.4, correlated=True, seed=k).image for k in (1, 2)]
    pixels = np.stack([simulate.to_uint16(bands[0], 150), simulate.to_uint16(bands[1], 40)])
    path = write_raster(tmp_path / "a.tif", pixels, ("VV", "VH"), **UTM)

    def detect_ships(**options):
        positions = get_positions(scene.detect_scene(path, land="none", **options).ships)
        distances = np.linalg.norm(get_positions(ships)[:, None] - positions, axis=2)
        assert (distances.min(axis=0, initial=99) < 10).all()
        return set(distances.argmin(axis=0)), positions

    (joint, positions), separate = detect_ships(), detect_ships(band="VV")[0] | detect_ships(band="VH")[0]
    assert separate <= joint and len(joint) >= len(separate) + 8 and len(positions) == len(joint)
    np.testing.assert_array_equal(detect_ships(tile=128)[1], positions)


def test_echoes_are_block_maxima_independent_of_tiling():
    pixels = np.random.default_rng(0).integers(1, 90, (96, 128)).astype("u2")
    band, collector = Band(pixels, None, True, False), EchoCollector((88.0**2,), (0, 0), 8)
    parts = [scene.Window(0, 37, 0, 128), scene.Window(37, 96, 0, 51), scene.Window(37, 96, 51, 128)]
    expected = join_echoes([collector.collect_echoes(band, scene.Window.from_shape(pixels.shape), 0)])
    np.testing.assert_array_equal(
        join_echoes(collector.collect_echoes(band.crop(w), w, 0) for w in parts), expected
    )
    peaks = pixels.reshape(12, 8, 16, 8).max(axis=(1, 3))
    np.testing.assert_array_equal(
        np.argwhere(peaks > 88), np.transpose([expected["row"], expected["col"]]) // 8
    )
    assert (pixels[expected["row"], expected["col"]] == 89).all()


def test_point_index_query_matches_brute_force():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 90, (2, 300))
    centres = rng.uniform(-30, 120, (2, 50))
    half_sizes = rng.uniform(0, 25, (2, 50))
    inside = (abs(centres[..., None] - points[:, None]) <= half_sizes[..., None]).all(axis=0)
    assert sorted(zip(*PointIndex(*points, 7).query_boxes(*centres, *half_sizes), strict=True)) == list(
        map(tuple, np.argwhere(inside))
    )
