"""Ship detection in Sentinel-1 products, rasters and images, with georeferenced results."""

import importlib
from typing import TYPE_CHECKING

from sarcfar._base.errors import SettingError
from sarcfar._base.tiles import Tile, Window
from sarcfar._objects import Band, Criteria, Found, Layer, ShipFinder
from sarcfar.scene._inputs.scene_opening import open_scene
from sarcfar.scene._jobs.detection_job import Report, detect_scene, detect_scenes
from sarcfar.scene._scene import Scene
from sarcfar.scene._search.options import Options
from sarcfar.scene._search.plan import Finder
from sarcfar.scene._search.results import SceneResult
from sarcfar.scene._ships import AisShip, Ship
from sarcfar.scene._writers.tables import write_ships

if TYPE_CHECKING:
    from sarcfar.scene._catalog.search import CatalogItem, search_catalog
    from sarcfar.scene._evaluation import Evaluation, Metrics, evaluate_detections
    from sarcfar.scene._sites import Site, find_sites

__all__ = [
    "AisShip",
    "Band",
    "CatalogItem",
    "Criteria",
    "Evaluation",
    "Finder",
    "Found",
    "Layer",
    "Metrics",
    "Options",
    "Report",
    "Scene",
    "SceneResult",
    "SettingError",
    "Ship",
    "ShipFinder",
    "Site",
    "Tile",
    "Window",
    "detect_scene",
    "detect_scenes",
    "evaluate_detections",
    "find_sites",
    "open_scene",
    "search_catalog",
    "write_ships",
]

# These load on first use, because some import SciPy's spatial index.
_LAZY_MODULES = {
    **dict.fromkeys(("CatalogItem", "search_catalog"), "_catalog.search"),
    **dict.fromkeys(("Evaluation", "Metrics", "evaluate_detections"), "_evaluation"),
    **dict.fromkeys(("Site", "find_sites"), "_sites"),
}


def __getattr__(name: str) -> object:
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
