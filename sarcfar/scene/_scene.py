"""An opened scene, whose pixels are read by window in any process."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sarcfar._base import tiles
from sarcfar._base.pixels import PixelFormat
from sarcfar._base.tiles import Pair, Window
from sarcfar._objects import Band
from sarcfar.scene._georeferencing.geolocation import Geolocator
from sarcfar.scene._georeferencing.raster_georeferencing import Terrain
from sarcfar.scene._io.file_access import FileSignature, ProgressCallback
from sarcfar.scene._io.pixel_stores import Patch, Store

if TYPE_CHECKING:
    from sarcfar.scene._georeferencing.acquisition import Acquisition
    from sarcfar.scene._io.archives import Archive

Calibration = Callable[[ArrayLike, ArrayLike], np.ndarray]
"""Maps (rows, cols) to the factor from a band's power to sigma nought."""

_CHIP_CELL_SHAPE = (256, 1024)  # chips that start in the same cell are read together
_OVERVIEW_PIXELS = 1 << 23  # pixels per read


class OpenRequest(NamedTuple):
    """The user's settings that a reader needs."""

    bands: tuple[str, ...] = ()
    """Band names or numbers, in upper case. The reader may omit the other bands."""
    sea_height: float | None = None
    georeference: bool = True
    """Whether to read the scene's georeferencing."""


class Channel(NamedTuple):
    """One band of a scene, with the metadata that interprets its stored values."""

    store: Store
    number: int
    dtype: np.dtype
    polarisation: str | None = None
    fills: tuple[float, ...] = ()
    """Stored values that mean no data, besides the 0 of `nodata`."""
    packing: tuple[float, float] = (1.0, 0.0)
    """The gain and offset from stored to physical values."""
    scale: str | None = None
    name: str = ""
    declares_fill: bool = False
    """Whether the file or the user declares a no-data value other than 0, which may be NaN."""
    zero_is_data: bool = False
    """Whether 0 is a measurement in a float band, as where noise removal has clipped the power."""
    calibration: Calibration | None = None

    @property
    def physical_dtype(self) -> np.dtype:
        return self.dtype if self.packing == (1, 0) else np.result_type(self.dtype, np.float32)

    @property
    def nodata(self) -> float | str | None:
        """The `nodata` argument for `sarcfar.cfar`. In a file, exactly 0.0 dB is undeclared no-data too."""
        if self.zero_is_data:
            return None
        return 0 if self.dtype.kind == "f" else "auto"

    @property
    def pixel_format(self) -> PixelFormat:
        return PixelFormat.from_dtype(self.physical_dtype, self.scale, self.nodata)

    def add_fill_value(self, fill: float | None) -> Channel:
        """Return this band with `fill` as an additional no-data value."""
        if fill is None:
            return self
        fills = (*self.fills, fill) if math.isfinite(fill) else self.fills
        return self._replace(fills=fills, declares_fill=self.declares_fill or fill != 0)

    def decode_patch(self, patch: Patch) -> Patch:
        """Convert the stored values of `patch` to physical values, and mask the fill values."""
        pixels, valid = patch
        for fill in self.fills:
            valid = pixels != fill if valid is None else valid & (pixels != fill)
        if self.packing != (1, 0):
            pixels = pixels.astype(self.physical_dtype)
            pixels *= self.packing[0]
            pixels += self.packing[1]
        return pixels, valid

    def read_patch(self, window: Window) -> Patch:
        return self.decode_patch(self.store.read_patches([self.number], window)[0])

    def to_band(self, patch: Patch, window: Window | None = None) -> Band:
        """Return the physical values of `patch`, cropped to `window`, as the `Band` that finders take."""
        pixels, valid = patch
        part = window.slices if window else ...
        return Band.of(pixels[part], None if valid is None else valid[part], self.pixel_format)


@dataclass(frozen=True, eq=False)
class Scene:
    """An opened product, raster or image. Create one with `open_scene`."""

    shape: Pair
    channels: tuple[Channel, ...]
    geo: Geolocator | None = None
    pixel_size: tuple[float, float] | None = None
    product: str | None = None
    start_time: datetime | None = None
    row_seconds: float = 0.0
    notes: tuple[str, ...] = ()
    acquisition: Acquisition | None = None
    """The imaging geometry, if the product includes it."""
    terrain: Terrain | None = None
    """The control points, if the geolocation depends on the sea height."""
    stamps: tuple[FileSignature, ...] = ()
    """The size and modification time of each file when the scene was opened."""
    archives: tuple[Archive, ...] = ()

    def read(self, window: Window, reuse: bool = False) -> Iterator[Patch]:
        """Return the physical values and the valid mask of each channel in `window`.

        With `reuse`, the arrays are valid only until this thread's next read with `reuse`.
        """
        patches: dict[tuple[Store, int], Patch] = {}
        try:
            for slot, store in enumerate(dict.fromkeys(channel.store for channel in self.channels)):
                numbers = [channel.number for channel in self.channels if channel.store is store]
                stored = store.read_patches(numbers, window, slot if reuse else None)
                patches |= {(store, number): patch for number, patch in zip(numbers, stored, strict=True)}
        finally:
            self.check_unchanged()
        return (channel.decode_patch(patches[channel.store, channel.number]) for channel in self.channels)

    def chip(self, window: Window, layer: int = 0) -> np.ndarray:
        """Return band `layer`'s power in `window` as float32, with NaN for no-data and outside the scene."""
        return self.chips([window], layer)[0]

    def chips(self, windows: Sequence[Window], layer: int = 0) -> list[np.ndarray]:
        """Return the `chip` of each window. Windows are read in row order, and adjacent ones together."""
        channel = self.channels[layer]
        chips = [np.full(window.shape, np.nan, np.float32) for window in windows]
        cells: dict[Pair, list[tuple[Window, np.ndarray]]] = defaultdict(list)
        for window, chip in zip(windows, chips, strict=True):
            top, left = max(int(window.top), 0), max(int(window.left), 0)
            bottom, right = min(int(window.bottom), self.shape[0]), min(int(window.right), self.shape[1])
            if top < bottom and left < right:
                clipped = Window(top, bottom, left, right)
                out = chip[clipped.add_offset(-window.top, -window.left).slices]
                cells[top // _CHIP_CELL_SHAPE[0], left // _CHIP_CELL_SHAPE[1]].append((clipped, out))
        for cell in sorted(cells):
            tops, bottoms, lefts, rights = zip(*(clipped for clipped, _ in cells[cell]), strict=True)
            union = Window(min(tops), max(bottoms), min(lefts), max(rights))
            patch = channel.read_patch(union)
            for clipped, out in cells[cell]:
                out[:] = channel.to_band(patch, clipped.add_offset(-union.top, -union.left)).power((1, 1))
        self.check_unchanged()
        return chips

    def overview(self, side: int = 2048, layer: int = 0) -> tuple[np.ndarray, int]:
        """Return band `layer`'s block-mean power, at most `side` blocks on each axis, and the block size."""
        channel, step = self.channels[layer], -(-max(self.shape) // side)
        power = np.empty([-(-length // step) for length in self.shape], np.float32)
        width = self.shape[1] if channel.store.is_striped else 4096
        for window, _ in tiles.split_into_tiles(
            self.shape, (_OVERVIEW_PIXELS // width + 1, width), step=(step, step)
        ):
            patch = channel.decode_patch(channel.store.read_patches([channel.number], window, 0)[0])
            top, bottom, left, right = (-(-edge // step) for edge in window)
            power[top:bottom, left:right] = channel.to_band(patch).power((step, step))
        self.check_unchanged()
        return power, step

    def cross_section(
        self, power: ArrayLike, rows: ArrayLike, cols: ArrayLike, layer: int = 0
    ) -> np.ndarray | None:
        """Return the radar cross-section in m² of objects of summed `power`; None without calibration."""
        calibration = self.channels[layer].calibration
        if calibration is None or self.pixel_size is None:
            return None
        return np.asarray(power) * calibration(rows, cols) * math.prod(self.pixel_size)

    def time_at(self, row: float) -> datetime | None:
        """Return the acquisition time of `row`, in UTC."""
        return self.start_time and self.start_time + timedelta(seconds=row * self.row_seconds)

    def check(self, on_step: ProgressCallback = lambda: None) -> None:
        """Raise `ValueError` if a file has changed or an archive member fails its CRC.

        Opened members are read in full. `on_step` is called every few megabytes, and may raise to cancel.
        """
        try:
            for archive in self.archives:
                archive.verify_members(on_step)
        finally:
            self.check_unchanged()

    def check_unchanged(self) -> None:
        """Raise `ValueError` if a file has changed since the scene was opened."""
        if any(FileSignature.from_path(signature.path) != signature for signature in self.stamps):
            raise ValueError("changed while it was being read; run again when it is complete")
