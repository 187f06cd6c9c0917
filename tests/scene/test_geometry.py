"""Tile geometry, and regions rasterized window by window."""

import numpy as np
import pytest

from sarcfar._base import tiles
from sarcfar._base.tiles import Window
from sarcfar.scene._regions.rasterization import Region, build_ring_edges


@pytest.mark.parametrize("seed", range(10))
def test_tiles_are_aligned_to_step_and_cover_each_pixel_once(seed):
    shape, size, halo, step = (
        tuple(pair) for pair in np.random.default_rng(seed).integers(1, [[90], [40], [9], [7]], (4, 2))
    )
    cover_count = np.zeros(shape, int)
    for tile in tiles.split_into_tiles(shape, size, halo, step):
        assert tile.core.top % step[0] == tile.core.left % step[1] == 0
        for core, outer in tiles.subdivide_tile(tile, (5, 6), halo):
            cover_count[core.slices] += 1
            expanded = np.add(core, [-halo[0], halo[0], -halo[1], halo[1]])
            assert outer == tuple(expanded.clip(0, np.repeat(shape, 2)))
    assert (cover_count == 1).all()


def test_first_sample_windows_are_spread_over_the_area():
    windows = tiles.select_sample_windows(Window(1000, 18_000, 0, 25_000))
    assert len(set(windows)) == 256 and {window.shape for window in windows} == {(256, 256)}
    first_windows = np.array(windows[:7])
    assert (
        first_windows[:, 0].min() >= 1000
        and np.ptp(first_windows[:, 0]) > 10_000
        and np.ptp(first_windows[:, 2]) > 14_000
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("buffer", [(0.0, 0.0), (4.3, 4.3), (2.0, 9.0), (70.0, 20.0)])
def test_regions_match_shapely_in_any_window(seed, buffer):
    shapely = pytest.importorskip("shapely")
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    stars = (
        rng.uniform(0, 100, (2, 1, 2))
        + rng.uniform(12, 50, (2, 12, 1)) * np.c_[np.sin(angles), np.cos(angles)]
    )
    hole = (stars[0].mean(axis=0) + 0.2 * (stars[0] - stars[0].mean(axis=0)))[::-1]
    region = Region(build_ring_edges(np.array([*stars, hole])), buffer)

    unit = np.where(buffer, buffer, 1)
    shape = shapely.Polygon(stars[0] / unit, [hole / unit]).union(shapely.Polygon(stars[1] / unit))
    centres = shapely.points(np.dstack(np.mgrid[:90, :110]) / unit)
    expected = shapely.distance(shape, centres) <= (1 if buffer[0] else 0)
    for size in [(90, 110), (7, 13)]:
        actual = np.empty(expected.shape, bool)
        for window, _ in tiles.split_into_tiles(expected.shape, size):
            actual[window.slices] = region.rasterize_window(window)
        np.testing.assert_array_equal(actual, expected)
    rows, cols = rng.integers(0, expected.shape, (300, 2)).T
    np.testing.assert_array_equal(region.contains_points(rows + 0.3, cols - 0.3), expected[rows, cols])


def test_wide_buffer_around_an_irregular_coast_matches_shapely():
    shapely = pytest.importorskip("shapely")
    coast = np.random.default_rng(0).normal(size=(3000, 2)).cumsum(axis=0) + np.array([-150, 100])
    line = np.vstack([coast, coast[::-1]])
    region, shape = Region(build_ring_edges(line[None]), (200.0, 200.0)), shapely.LineString(coast)
    shapely.prepare(shape)
    expected = shapely.dwithin(shape, shapely.points(np.dstack(np.mgrid[:200, :260])), 200)
    assert 0.1 < expected.mean() < 0.9
    for size in [(200, 260), (37, 50)]:
        for window, _ in tiles.split_into_tiles(expected.shape, size):
            assert (region.rasterize_window(window) == expected[window.slices]).all()


def test_window_far_from_every_edge_returns_a_scalar_mask():
    region = Region(build_ring_edges(np.array([[[0.0, 0], [0, 1e4], [1e4, 1e4], [1e4, 0]]])), (20.0, 20.0))
    assert region.rasterize_window(Window(100, 9000, 100, 9000)) is True
    assert region.rasterize_window(Window(100, 9000, 10_100, 19_000)) is False
    assert region.contains_points(np.array([-19, -22]), np.array([5, 5])).tolist() == [True, False]
