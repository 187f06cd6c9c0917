"""Fast CFAR detection and binary morphology for radar images, on the CPU and on CUDA."""

import importlib
from typing import TYPE_CHECKING, Any

from sarcfar._base.threads import get_threads, set_threads
from sarcfar._core.clutter import ClutterModel
from sarcfar._core.clutter_map import ClutterMap
from sarcfar._core.detectors import cfar, mcfar, threshold
from sarcfar._core.morphology import closing, dilate, erode, opening
from sarcfar._core.sums import integral_image, window_sum
from sarcfar._core.targets import Peaks, peaks
from sarcfar._core.theory import detection_probability, multiplier

if TYPE_CHECKING:
    from sarcfar._core.looks import estimate_clutter, estimate_looks
    from sarcfar._objects import Detection, detect

__version__ = "0.2.0"

__all__ = [
    "ClutterMap",
    "ClutterModel",
    "Detection",
    "Peaks",
    "cfar",
    "closing",
    "detect",
    "detection_probability",
    "dilate",
    "erode",
    "estimate_clutter",
    "estimate_looks",
    "get_threads",
    "integral_image",
    "mcfar",
    "multiplier",
    "opening",
    "peaks",
    "set_threads",
    "threshold",
    "window_sum",
]

# These import SciPy, torch or rasterio, so they load on first use.
_LAZY_NAMES = {
    "detect": "_objects",
    "Detection": "_objects",
    "estimate_clutter": "_core.looks",
    "estimate_looks": "_core.looks",
}
_LAZY_MODULES = ("nn", "pictures", "scene", "simulate")


def __getattr__(name: str) -> Any:
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f".{_LAZY_NAMES[name]}", __name__), name)
    if name in _LAZY_MODULES:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_MODULES, "__version__"]
