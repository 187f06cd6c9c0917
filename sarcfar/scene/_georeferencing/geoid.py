"""The height of the sea above the WGS 84 ellipsoid.

`egm96.npy` stores the public-domain EGM96 geoid of NGA and NASA, in centimetres at each whole
degree from 90° S to 90° N and from 0° to 360° E. docs/inputs.md has the recipe that made it.
"""

import functools
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from sarcfar.scene._georeferencing.interpolation_grid import Grid


def compute_sea_level(lons: ArrayLike, lats: ArrayLike, sea_height: float | None = None) -> np.ndarray:
    """Return the sea's ellipsoidal height in metres at each position: `sea_height`, or else the geoid."""
    if sea_height is not None:
        return np.full(np.shape(lons), float(sea_height))
    return _load_geoid()(lats, np.mod(lons, 360))


@functools.cache
def _load_geoid() -> Grid:
    centimetres = np.load(Path(__file__).with_name("egm96.npy"))
    return Grid(np.arange(-90.0, 91), np.arange(361.0), centimetres / 100)
