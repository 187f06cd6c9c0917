"""The settings of a training run, and the recipes that fill in those not given."""

import dataclasses
import difflib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np

import sarcfar
from oeyolo._spec import CUSTOM, MCFAR_SETTINGS, POINT_MODELS, Architecture, Spec, check_imgsz, check_scale
from sarcfar.support import StrPath, to_paths

Overrides = dict[str, Any]
"""Settings by name, as the user passed them, before validation."""


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result. A model's recipe changes some of these defaults.

    docs/training.md describes each field.
    """

    data: tuple[str, ...]
    model: str = "oeyolo-n"
    mcfar: bool | None = None
    attention: bool | None = None
    aff: bool | None = None
    rotated: bool | None = None
    recipe: str = "default"
    weights: str | None = None
    freeze: bool = False
    freeze_statistics: bool | None = None
    imgsz: int = 256
    native: bool = False
    scale: str | None = None
    pixel_size: float | None = None
    epochs: int = 100
    epoch_size: int = 0
    shares: tuple[float, ...] = ()
    tighten: bool = False
    rotated_only: tuple[bool, ...] = ()
    batch: int = 16
    seed: int = 0
    split_seed: int = 0
    patience: int = 0

    mcfar_pfa: float = 0.04
    mcfar_guard: int = 20
    mcfar_train: int = 10
    mcfar_open_radius: int = 1
    mcfar_close_radius: int = 1

    optimizer: str = "adamw"
    lr: float = 0.002
    final_lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 0.05
    nominal_batch: int = 1
    warmup_steps: int = 100
    assignment: str = "ota"
    pool_levels: bool = True
    refit_anchors: bool = True

    mosaic: float = 1.0
    nine: float = 0.2
    min_zoom: float = 0.5
    max_zoom: float = 1.6
    translate: float = 0.1
    min_visible: float = 0.1
    mixup: float = 0.0
    gain: float = 0.4
    gamma: float = 0.0
    flips: bool = True
    turns: bool = True
    degrade: float = 0.0
    stretch: float = 0.0
    speckle: float = 0.0
    gaps: float = 0.0
    moor: float = 0.0

    val_every: int = 1
    save_every: int = 1
    cache_gb: float = 4.0
    device_cache_gb: float | None = None
    amp: bool | None = None
    graphs: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.shares, tuple) or not all(
            isinstance(weight, int | float) and 0 < weight < math.inf for weight in self.shares
        ):
            raise ValueError(f"shares must be a positive number for each data set, got {self.shares!r}")
        if not isinstance(self.rotated_only, tuple) or not all(x in (False, True) for x in self.rotated_only):
            raise ValueError(
                f"rotated_only must be true or false for each data set, got {self.rotated_only!r}"
            )
        for field in dataclasses.fields(self):
            if field.name in ("data", *_PER_DATA_SET):
                continue
            value, types = getattr(self, field.name), get_args(field.type) or (field.type,)
            value_type = float if isinstance(value, float) else type(value)
            if value_type not in types and not (value_type is int and float in types):
                raise ValueError(f"{field.name} must be {types[0].__name__}, got {value!r}")
        if self.pixel_size is not None and not 0 < self.pixel_size < math.inf:
            raise ValueError(f"pixel_size must be a positive number of metres, got {self.pixel_size}")
        if self.device_cache_gb is not None and not self.device_cache_gb >= 0:
            raise ValueError(f"device_cache_gb must be 0 or more, got {self.device_cache_gb}")
        for names, (low, high) in _RANGES.items():
            for name in names:
                if not low <= getattr(self, name) <= high:
                    raise ValueError(f"{name} must be from {low:g} to {high:g}, got {getattr(self, name)}")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {getattr(self, name)!r}")
        if self.min_zoom > self.max_zoom:
            raise ValueError(f"min_zoom {self.min_zoom} is over max_zoom {self.max_zoom}")
        if self.freeze and not self.weights:
            raise ValueError("freeze needs weights to start from")
        for name in _NATIVE_ONLY:
            if getattr(self, name) and not self.native:
                raise ValueError(f"{name} needs native, since it works on crops at native resolution")
        check_imgsz(self.imgsz)
        check_scale(self.scale)
        self.build_architecture(1)
        if self.mcfar_keywords != MCFAR_SETTINGS:
            try:
                sarcfar.mcfar(np.ones((1, 1), np.uint8), **self.mcfar_keywords)  # validates the keywords
            except ValueError as error:
                raise ValueError(f"the mcfar settings are wrong: {error}") from None

    @property
    def mcfar_keywords(self) -> Overrides:
        return {keyword: getattr(self, name) for name, keyword in MCFAR_NAMES.items()}

    def build_architecture(self, classes: int, *, rotated: bool = False, bands: int = 1) -> Architecture:
        """Return the architecture. It is `rotated` if the model supports that; the setting overrides this."""
        rotated = rotated and self.model in POINT_MODELS if self.rotated is None else self.rotated
        return Architecture.from_name(
            self.model,
            classes,
            mcfar=self.mcfar,
            attention=self.attention,
            aff=self.aff,
            rotated=rotated,
            bands=bands,
        )


NAMES = frozenset(field.name for field in dataclasses.fields(Settings)) - {"data"}
MCFAR_NAMES = {f"mcfar_{keyword}": keyword for keyword in MCFAR_SETTINGS}
"""The settings of the mask channel, and the keyword of `sarcfar.mcfar` that each is."""
_NATIVE_ONLY = ("stretch", "speckle", "gaps", "moor")
_PER_DATA_SET = ("shares", "rotated_only")
SINCE_FORMAT_2 = {
    "rotated",
    "epoch_size",
    "shares",
    "tighten",
    "patience",
    "pixel_size",
    *_NATIVE_ONLY,
    *MCFAR_NAMES,
}
"""The settings that a run of format 1 lacks. Their defaults are what such a run did."""
_RANGES = {
    _NATIVE_ONLY: (0, 1),
    ("epoch_size", "patience"): (0, 1e8),
    ("epochs", "val_every", "save_every"): (1, 1e6),
    ("batch", "nominal_batch"): (1, 1 << 16),
    ("seed", "split_seed", "warmup_steps"): (0, 2**32 - 1),
    ("lr", "weight_decay", "cache_gb"): (0, math.inf),
    ("final_lr", "mosaic", "nine", "translate", "min_visible", "mixup", "gain", "gamma", "degrade"): (0, 1),
    ("momentum",): (0, 0.999),
    ("min_zoom", "max_zoom"): (0.1, 10),
}
_FOREIGN_NAMES = {
    "learning_rate": "lr",
    "lr0": "lr",
    "lrf": "final_lr",
    "batch_size": "batch",
    "fliplr": "flips",
}
"""Other trainers' names for a setting, where they are too different for fuzzy matching."""
_CHOICES = {
    "recipe": ("default", "paper"),
    "optimizer": ("adam", "adamw", "muon"),
    "assignment": ("ota", "plain"),
}

_MODEL_DEFAULTS: dict[str, dict[str, object]] = {
    "oeyolo-n": {"native": True, "optimizer": "muon", "lr": 0.004, "gamma": 0.2},
    "oeyolo-s": {"native": True, "optimizer": "muon", "lr": 0.004, "gamma": 0.2},
    "oeyolo": {"optimizer": "muon", "lr": 0.003},
    "yolov7-tiny": {"optimizer": "muon", "lr": 0.003},
    CUSTOM: {"native": True, "gamma": 0.2},
}
_NATIVE = {"mosaic": 0.6, "min_zoom": 0.6, "min_visible": 0.3}
_FINE_TUNING = {"lr": 0.0005, "warmup_steps": 20}
_PAPER = {
    "native": False,
    "optimizer": "adam",
    "lr": 0.01,
    "momentum": 0.937,
    "weight_decay": 0.0005,
    "nominal_batch": 64,
    "warmup_steps": 1000,
    "pool_levels": False,
    "mixup": 0.05,
    "gamma": 0.0,
    "turns": False,
}
_PAPER_FINE_TUNING = {
    "lr": 1e-4,
    "final_lr": 1,
    "momentum": 0.9,
    "batch": 8,
    "nominal_batch": 8,
    "warmup_steps": 0,
}


def normalize_overrides(data: StrPath | Sequence[StrPath] | None, overrides: Overrides) -> Overrides:
    """Return the settings that are not None, with absolute paths; raise on an unknown name."""
    if unknown := sorted(overrides.keys() - NAMES):
        raise ValueError(f"there is no setting called {unknown[0]!r}{_format_suggestion(unknown[0], NAMES)}")
    overrides = {name: value for name, value in overrides.items() if value is not None}
    overrides |= {
        name: tuple(overrides[name]) for name in _PER_DATA_SET if isinstance(overrides.get(name), list)
    }
    if data:
        overrides["data"] = tuple(str(path.absolute()) for path in to_paths(data))
    if overrides.get("weights", "shipped") != "shipped":
        overrides["weights"] = str(Path(str(overrides["weights"])).absolute())
    return overrides


def complete_settings(overrides: Overrides, initial_spec: Spec | None = None) -> Settings:
    """Return `overrides` filled in from its recipe, and from the `Spec` of the initial weights."""
    if "data" not in overrides:
        raise ValueError("data is needed: a data set's directory, COCO .json or YOLO .yaml")
    inherited: Overrides = {}
    if initial_spec:
        trained = initial_spec.architecture
        fixed = {
            "model": trained.name,
            "mcfar": trained.mcfar,
            "attention": trained.attention,
            "aff": trained.aff,
        }
        if overrides.get("model") == initial_spec.architecture.wider_name:
            fixed["model"] = initial_spec.architecture.wider_name
        for name, value in fixed.items():
            if overrides.get(name, value) != value:
                raise ValueError(f"{overrides['weights']}: has {name} {value}, not {overrides[name]}")
        inherited = {
            **fixed,
            "imgsz": initial_spec.imgsz,
            "native": initial_spec.native,
            "split_seed": initial_spec.split_seed,
        }
        inherited |= {name: initial_spec.mcfar[keyword] for name, keyword in MCFAR_NAMES.items()}
    merged = inherited | overrides
    recipe: Overrides = dict(_MODEL_DEFAULTS.get(merged.get("model", Settings.model), {}))
    if merged.get("recipe") == "paper":
        recipe |= _PAPER | (_PAPER_FINE_TUNING if initial_spec else {})
    elif initial_spec:
        recipe |= _FINE_TUNING
    if (recipe | merged).get("native"):
        recipe |= _NATIVE
    return Settings(**recipe | merged)


def _format_suggestion(name: str, known: Collection[str]) -> str:
    """Return a question that offers the known name nearest to `name`, if one is near."""
    name = name.lower()
    aliases = [alias for alias in (f"mcfar_{name}", _FOREIGN_NAMES.get(name, "")) if alias in known]
    nearest = aliases or difflib.get_close_matches(name, known, 1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
