"""The options that control how scenes are read and where they are searched."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sarcfar._base.errors import SettingError
from sarcfar._base.pixels import parse_scale
from sarcfar._objects import Criteria
from sarcfar._objects.grid import check_pixel_size
from sarcfar.scene._inputs.discovery import Source
from sarcfar.scene._inputs.scene_opening import open_scene, parse_time_argument
from sarcfar.scene._radiometry.db_stretch import check_stretch
from sarcfar.scene._regions.coastline import estimate_lake_height
from sarcfar.scene._regions.region_inputs import (
    RegionSource,
    list_region_files,
    normalize_region,
    normalize_regions,
)
from sarcfar.scene._scene import Scene

DEFAULT_LAND_BUFFER_METRES = 300.0
_MAX_BUFFER_METRES = 100_000.0
_MAX_SEA_HEIGHT_METRES = 6000.0
_READER_SETTINGS = ("band", "scale", "stretch", "nodata", "pixel_size", "time", "sea_height", "assumed_scale")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings that do not depend on the detector.

    A region is a vector file, a table of points, a raster whose non-zero pixels are inside, a box as
    "west,south,east,north" or four numbers, or shapely or GeoPandas geometry. Geometry without a CRS is in
    longitude and latitude.

    Attributes
    ----------
    band, scale, stretch, nodata, pixel_size, time, sea_height, assumed_scale
        As for `open_scene`.
    land : "auto", "none" or region
        "auto" is the built-in coastline, where a scene is georeferenced.
    land_buffer : float
        The distance in metres by which the land mask is dilated. The excess over 300 m is an output filter.
    water : region or list of them
        Searched up to its outline, overriding the land mask and its buffer.
    aoi : region, optional
        The area of interest.
    exclude : region or list of them
        Nothing is reported in it, or within `exclude_radius` metres of it. Only fixed sites apply.
    min_length, max_length, min_contrast_db : float
        Report only the ships within these limits: metres, or pixels where the pixel size is unknown.
    keep_rejected : bool
        Also report ghosts, sidelobes and other rejected detections, with the reason in their flags.
    tile : int, optional
        The side of a tile in pixels. It changes speed and memory, not the result.

    Examples
    --------
    >>> Options(land_buffer=500, aoi=(-5.5, 35.9, -5.3, 36.1)).aoi
    '-5.5,35.9,-5.3,36.1'
    """

    band: str | int | None = None
    scale: str | None = None
    stretch: tuple[float, float] | None = None
    nodata: float | None = None
    pixel_size: float | tuple[float, float] | None = None
    time: str | datetime | None = None
    sea_height: float | None = None
    assumed_scale: str | None = None
    land: RegionSource = "auto"
    land_buffer: float = DEFAULT_LAND_BUFFER_METRES
    water: Sequence[RegionSource] = ()
    aoi: RegionSource | None = None
    exclude: Sequence[RegionSource] = ()
    exclude_radius: float = 150.0
    min_length: float = 0.0
    max_length: float | None = None
    min_contrast_db: float = 0.0
    keep_rejected: bool = False
    tile: int | None = None

    def __post_init__(self) -> None:
        is_keyword = self.land is None or (
            isinstance(self.land, str) and self.land.lower() in ("auto", "none")
        )
        normalised = {
            "scale": None if self.scale is None else parse_scale(self.scale),
            # Non-finite pixels are always treated as no data.
            "nodata": self.nodata if self.nodata is not None and math.isfinite(self.nodata) else None,
            "stretch": check_stretch(self.stretch),
            "pixel_size": check_pixel_size(self.pixel_size),
            "time": parse_time_argument(self.time),
            "land": str(self.land).lower() if is_keyword else normalize_region(self.land, "land"),
            "water": normalize_regions(self.water, "water"),
            "aoi": None if self.aoi is None else normalize_region(self.aoi, "aoi"),
            "exclude": normalize_regions(self.exclude, "exclude"),
        }
        for name, value in normalised.items():
            object.__setattr__(self, name, value)
        self._check_ranges()

    def _check_ranges(self) -> None:
        for name in ("land_buffer", "exclude_radius"):
            if not 0 <= getattr(self, name) <= _MAX_BUFFER_METRES:
                raise SettingError(
                    f"`{name}` must be from 0 to {_MAX_BUFFER_METRES:g} m, got {getattr(self, name)!r}"
                )
        if self.sea_height is not None and not abs(self.sea_height) <= _MAX_SEA_HEIGHT_METRES:
            raise SettingError(
                f"`sea_height` must be within {_MAX_SEA_HEIGHT_METRES:g} m of the ellipsoid, "
                f"got {self.sea_height!r}"
            )
        if self.tile is not None and not (
            isinstance(self.tile, numbers.Integral) and 64 <= self.tile <= 32768
        ):
            raise SettingError(f"`tile` must be an integer from 64 to 32768 pixels, got {self.tile!r}")
        Criteria(min_length=self.min_length, max_length=self.max_length, min_contrast_db=self.min_contrast_db)

    @property
    def has_limits(self) -> bool:
        """Whether a length or contrast filter is set."""
        return bool(self.min_length or self.max_length or self.min_contrast_db)

    @property
    def regions(self) -> list[tuple[str, RegionSource]]:
        """The (setting name, region) pairs of all user-supplied regions."""
        sources_by_setting = {
            "land": [] if self.land in ("auto", "none") else [self.land],
            "water": self.water,
            "aoi": [] if self.aoi is None else [self.aoi],
            "exclude": self.exclude,
        }
        return [(name, source) for name, sources in sources_by_setting.items() for source in sources]

    def with_absolute_paths(self) -> "Options":
        """Return a copy with absolute region paths, for a process with another working directory."""
        absolute_paths = {
            source: str(Path(str(source)).absolute())
            for _, source in self.regions
            if list_region_files(source)
        }
        return dataclasses.replace(
            self,
            land=absolute_paths.get(self.land, self.land),
            water=[absolute_paths.get(source, source) for source in self.water],
            aoi=self.aoi and absolute_paths.get(self.aoi, self.aoi),
            exclude=[absolute_paths.get(source, source) for source in self.exclude],
        )

    def open(self, source: Source | Scene, as_picture: bool = False) -> Scene:
        """Open `source` with these reader settings."""
        if isinstance(source, Scene):
            return source
        settings = {name: value for name in _READER_SETTINGS if (value := getattr(self, name)) is not None}
        scene = open_scene(source, **settings, as_picture=as_picture)
        # A product's geolocation depends on the water's height, and lakes are above sea level.
        if self.sea_height is None and scene.terrain:
            height = estimate_lake_height(*scene.terrain)
            if height is not None:
                return open_scene(source, **settings, sea_height=height)
        return scene
