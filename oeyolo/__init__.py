"""Ship detectors for radar (SAR) images that take a CFAR mask as an input channel.

`load` makes a trained `Detector`, `evaluate` scores one, and `build` makes an untrained network.
`oeyolo.training.train` trains one.
"""

from typing import TYPE_CHECKING

from sarcfar.support import require_module

if TYPE_CHECKING:
    from oeyolo._evaluation.evaluate import evaluate
    from oeyolo._predict.detector import Detector, load
    from oeyolo._predict.finder import NetworkFinder
    from oeyolo._predict.result import Result
    from oeyolo.model import build

__all__ = ["Detector", "NetworkFinder", "Result", "build", "evaluate", "load"]

_LAZY_IMPORTS = {
    "Detector": "_predict.detector.Detector",
    "NetworkFinder": "_predict.finder.NetworkFinder",
    "Result": "_predict.result.Result",
    "build": "model.build",
    "evaluate": "_evaluation.evaluate.evaluate",
    "load": "_predict.detector.load",
}


def __getattr__(name: str) -> object:
    """Import torch on first use, so that the command line starts and prints its help without it."""
    if name in ("data", "training"):
        return require_module(f"oeyolo.{name}", "detector")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'oeyolo' has no attribute {name!r}")
    module, _, attribute = _LAZY_IMPORTS[name].rpartition(".")
    return getattr(require_module(f"oeyolo.{module}", "detector"), attribute)
