"""One-to-one matching of positions, and their distance from the shore. Positions are rows of (lon, lat)."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

from sarcfar._base.extras import require_module
from sarcfar.scene._georeferencing.geolocation import create_tangent_plane
from sarcfar.scene._regions.coastline import load_land_near
from sarcfar.scene._regions.spherical_geometry import MAX_EDGE_DEGREES, clip_to_bounds

MAX_SHORE_METRES = 10_000.0


def match_positions(first: np.ndarray, second: np.ndarray, max_distance: float) -> np.ndarray:
    """Return rows of (index in `first`, index in `second`): the most pairs, then the least total distance."""
    if not (len(first) and len(second)):
        return np.empty((0, 2), int)
    edges = KDTree(_to_geocentric(first)).sparse_distance_matrix(
        KDTree(_to_geocentric(second)), max_distance, output_type="ndarray"
    )
    # Each row has a dummy column that costs more than all real pairs. The 1 keeps zero distances as edges.
    dummy_cost = (max_distance + 1) * (len(first) + 1)
    costs = sparse.coo_array((edges["v"] + 1, (edges["i"], edges["j"])), (len(first), len(second)))
    graph = sparse.hstack([costs, dummy_cost * sparse.eye_array(len(first))], format="csr")
    pairs = np.column_stack(min_weight_full_bipartite_matching(graph))
    return pairs[pairs[:, 1] < len(second)]


def measure_shore_distances(positions: np.ndarray) -> np.ndarray:
    """Return the metres to the built-in land mask, or infinity beyond `MAX_SHORE_METRES`."""
    shapely = require_module("shapely", "geo")
    distances, cells = np.full(len(positions), np.inf), np.floor(positions)
    for west, south in np.unique(cells, axis=0).tolist():
        indices = np.flatnonzero((cells == (west, south)).all(axis=1))
        margin = MAX_SHORE_METRES / 110e3 / np.array([np.cos(np.radians(min(abs(south) + 1, 89))), 1])
        points = positions[indices]
        bounds = (*(points.min(axis=0) - margin).tolist(), *(points.max(axis=0) + margin).tolist())
        land = shapely.segmentize(clip_to_bounds(load_land_near(bounds), bounds), MAX_EDGE_DEGREES)
        if land.size:
            plane = create_tangent_plane(*points.T)
            tree = shapely.STRtree(shapely.transform(land, plane, interleaved=False))
            (near_indices, _), metres = tree.query_nearest(
                shapely.points(*plane(*points.T)), MAX_SHORE_METRES, return_distance=True, all_matches=False
            )
            distances[indices[near_indices]] = metres
    return distances


def _to_geocentric(positions: np.ndarray) -> np.ndarray:
    projection = require_module("pyproj", "geo").Transformer.from_pipeline("+proj=cart +ellps=WGS84")
    return np.column_stack(projection.transform(*positions.T, np.zeros(len(positions))))
