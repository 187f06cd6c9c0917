import numpy as np
import pytest
from PIL import Image

from sarcfar._base import tiles
from sarcfar.scene import open_scene
from sarcfar.scene._writers import masks
from tests.scene.synthetic import UTM, write_raster


@pytest.mark.parametrize("nodata", [None, 255])
@pytest.mark.parametrize("ship_pixel_count", [0, 4, 500])
def test_pillow_reads_every_tile_of_a_sparse_mask(tmp_path, nodata, ship_pixel_count):
    rng, shape = np.random.default_rng(ship_pixel_count), (700, 1100)
    mask = np.full(shape, nodata or 0, np.uint8)
    mask[rng.integers(shape[0], size=ship_pixel_count), rng.integers(shape[1], size=ship_pixel_count)] = 1
    mask[-1, -1] = 1 if ship_pixel_count else mask[0, 0]
    scene = open_scene(write_raster(tmp_path / "scene.tif", np.ones(shape, "u2"), **UTM))
    blocks = ((tile.core, mask[tile.core.slices]) for tile in tiles.split_into_tiles(shape, (512, 768)))
    masks.write_mask(tmp_path / "mask.tif", scene, blocks, nodata)
    with Image.open(tmp_path / "mask.tif") as written:
        np.testing.assert_array_equal(written, mask)
