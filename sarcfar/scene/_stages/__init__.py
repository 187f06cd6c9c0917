"""The stages that run on a scene's ships after the merge, for any detector.

A stage takes the ships, the scene and its bright echoes, and returns the same ships in the same order with
updated fields. It rejects a ship by adding one of `REJECTION_FLAGS` to its flags. `reject_wakes` and
`reject_interference` run before `STAGES` and `penalize_land` after them, since they need other arguments.
"""

from collections.abc import Callable

import numpy as np

from sarcfar.scene._scene import Scene
from sarcfar.scene._ships import REJECTION_FLAGS, Ship
from sarcfar.scene._stages.artefacts import penalize_land, reject_sidelobes, reject_wakes
from sarcfar.scene._stages.cross_section import add_radiometry
from sarcfar.scene._stages.echoes import EchoCollector, join_echoes
from sarcfar.scene._stages.ghosts import reject_ghosts
from sarcfar.scene._stages.interference import reject_interference

__all__ = [
    "REJECTION_FLAGS",
    "STAGES",
    "EchoCollector",
    "Stage",
    "join_echoes",
    "penalize_land",
    "reject_interference",
    "reject_wakes",
]

Stage = Callable[[list[Ship], Scene, np.ndarray], list[Ship]]

STAGES: tuple[Stage, ...] = (reject_sidelobes, reject_ghosts, add_radiometry)
