"""Everything that prediction needs to know about a network besides its weights."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import sarcfar
from sarcfar.support import SCALES

MODELS = ("yolov7-tiny", "oeyolo", "yolov3", "oeyolo-n", "oeyolo-s")
CUSTOM = "custom"
"""The model whose body is a user-supplied module, followed by the head of oeyolo-n."""
POINT_MODELS = ("oeyolo-n", "oeyolo-s", CUSTOM)
"""The models that predict one box per output cell. The papers' models have anchors."""
WIDER_MODELS = {"oeyolo-n": "oeyolo-s"}
"""For a model, the one of twice its width that can start from its weights."""
STRIDE = 32
"""Both sides of a network's input are multiples of this."""

MAX_CLASSES = 10_000
MAX_BANDS = 64
POLARISATIONS = {"VV", "VH", "HH", "HV"}
MCFAR_SETTINGS = {"pfa": 0.04, "guard": 20, "train": 10, "open_radius": 1, "close_radius": 1}


@dataclass(frozen=True)
class Architecture:
    """A model and its switches: the MCFAR channel, coordinate attention and the AFF neck.

    A `rotated` model also gives each ship's rotated box. `bands` is the number of channels in an image,
    such as two for VV and VH.
    """

    name: str
    classes: int
    mcfar: bool
    attention: bool
    aff: bool
    rotated: bool = False
    bands: int = 1

    @classmethod
    def from_name(
        cls,
        name: str,
        classes: int = 1,
        *,
        mcfar: bool | None = None,
        attention: bool | None = None,
        aff: bool | None = None,
        rotated: bool = False,
        bands: int = 1,
    ) -> "Architecture":
        """Return the model `name`, with its default for each switch that is None."""
        if name not in (*MODELS, CUSTOM):
            raise ValueError(f"model must be one of {', '.join(MODELS)}; got {name!r}")
        if not 1 <= classes <= MAX_CLASSES:
            raise ValueError(f"classes must be from 1 to {MAX_CLASSES:,}, got {classes}")
        if (attention or aff) and name not in ("yolov7-tiny", "oeyolo"):
            raise ValueError(f"attention and aff are switches of yolov7-tiny and oeyolo, not of {name}")
        if rotated and name not in POINT_MODELS:
            raise ValueError(f"rotated boxes need the model oeyolo-n or oeyolo-s, not {name}")
        if not 1 <= bands <= MAX_BANDS:
            raise ValueError(f"bands must be from 1 to {MAX_BANDS}, got {bands}")
        return cls(
            name,
            classes,
            mcfar=name in ("oeyolo", *POINT_MODELS) if mcfar is None else mcfar,
            attention=name == "oeyolo" if attention is None else attention,
            aff=name == "oeyolo" if aff is None else aff,
            rotated=rotated,
            bands=bands,
        )

    @property
    def wider_name(self) -> str:
        """The widest model that can start from this one's weights, which may be this one."""
        return WIDER_MODELS.get(self.name, self.name)

    @property
    def grey_channels(self) -> int:
        """The papers' models take an image of one band three times."""
        return self.bands if self.name in POINT_MODELS or self.bands > 1 else 3

    @property
    def channels(self) -> int:
        """The network's input is the grey channels, and then each band's MCFAR mask."""
        return self.grey_channels + self.bands * self.mcfar

    @property
    def fill(self) -> int:
        """The grey level of padding."""
        return 0 if self.name in POINT_MODELS else 114


@dataclass(frozen=True)
class Scaling:
    """How pixels of more than 8 bits become grey levels: the amplitude `white` is level 255."""

    scale: str
    white: float


@dataclass(frozen=True)
class Spec:
    """The metadata that a weights file stores with the tensors.

    Attributes
    ----------
    imgsz : int
        Side of the training samples.
    native : bool
        Images keep their resolution. Otherwise their long side is resized to `imgsz`.
    picture_side : int
        Median long side of the training images.
    scalings : tuple of Scaling
        One for each band, or none if the training images had 8 bits.
    mcfar : dict
        The keywords of `sarcfar.mcfar` that make the mask channel.
    threshold : float
        The score with the best F1 on the validation split.
    vote : bool
        Each box that suppression keeps is averaged with those close to it.
    split_seed : int
        Seed of the splits that the data set does not declare.
    band_names : tuple of str
        The polarisation of each of several bands, if the training files named them.
    pixel_size : float or None
        The training images' pixel size in metres, if it is known.
    """

    architecture: Architecture
    names: tuple[str, ...]
    imgsz: int
    native: bool
    picture_side: int
    scalings: tuple[Scaling, ...] = ()
    mcfar: dict[str, Any] = field(default_factory=lambda: dict(MCFAR_SETTINGS))
    threshold: float = 0.25
    nms_iou: float = 0.5
    vote: bool = True
    split_seed: int = 0
    band_names: tuple[str, ...] = ()
    pixel_size: float | None = None

    def resolve_confidence(self, conf: float | None) -> float:
        """Return the lowest score that counts: `conf`, or `threshold` for None."""
        conf = self.threshold if conf is None else conf
        if not 0 <= conf <= 1:
            raise ValueError(f"conf must be from 0 to 1, got {conf!r}")
        return conf

    def to_json(self) -> str:
        """One band's scaling is stored as "scaling", where programs that run an ONNX file look for it."""
        fields = dataclasses.asdict(self)
        if len(self.scalings) <= 1:
            fields["scaling"] = next(iter(fields.pop("scalings")), None)
        return json.dumps(fields)

    @classmethod
    def from_json(cls, text: str) -> "Spec":
        """Raises `KeyError`, `TypeError` or `ValueError` for values that are invalid."""
        fields = json.loads(text)
        fields["architecture"] = Architecture.from_name(**fields["architecture"])
        fields["names"], fields["band_names"] = tuple(fields["names"]), tuple(fields.get("band_names", ()))
        if "scaling" in fields:
            single_scaling = fields.pop("scaling")
            fields["scalings"] = [single_scaling] if single_scaling else []
        fields["scalings"] = tuple(Scaling(**scaling) for scaling in fields["scalings"])
        spec = cls(**fields)
        spec._check_fields()
        return spec

    def _check_fields(self) -> None:
        check_imgsz(self.imgsz)
        classes, bands = self.architecture.classes, self.architecture.bands
        switches = {self.architecture.mcfar, self.architecture.rotated}
        validity = {
            "architecture": isinstance(classes, int) and isinstance(bands, int) and switches <= {False, True},
            "names": len(self.names) == classes and all(isinstance(name, str) for name in self.names),
            "imgsz": isinstance(self.imgsz, int),
            "picture_side": isinstance(self.picture_side, int) and self.picture_side > 0,
            "scalings": len(self.scalings) in (0, bands)
            and all(scaling.scale in SCALES and 0 < scaling.white < math.inf for scaling in self.scalings),
            "mcfar": isinstance(self.mcfar, dict) and self.mcfar.keys() == MCFAR_SETTINGS.keys(),
            "band_names": len(self.band_names) in (0, bands) and set(self.band_names) <= POLARISATIONS,
            "pixel_size": self.pixel_size is None or 0 < self.pixel_size < math.inf,
            "threshold": 0 <= self.threshold <= 1,
            "nms_iou": 0 <= self.nms_iou <= 1,
        }
        for name, is_valid in validity.items():
            if not is_valid:
                raise ValueError(f"{name} cannot be {str(getattr(self, name))[:80]}")
        if self.mcfar != MCFAR_SETTINGS:
            sarcfar.mcfar(np.ones((1, 1), np.uint8), **self.mcfar)  # raises for invalid settings


def check_scale(scale: str | None) -> None:
    if scale is not None and scale not in SCALES:
        raise ValueError(f"scale must be one of {', '.join(SCALES)}; got {scale!r}")


def check_imgsz(imgsz: int) -> None:
    if imgsz % STRIDE or not 2 * STRIDE <= imgsz <= 4096:
        raise ValueError(f"imgsz must be a multiple of {STRIDE} from {2 * STRIDE} to 4096, got {imgsz}")
