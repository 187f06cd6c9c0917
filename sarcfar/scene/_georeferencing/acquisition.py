"""The radar's imaging geometry at each pixel of a scene."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sarcfar.scene._georeferencing.interpolation_grid import Grid

LIGHT_SPEED = 299_792_458.0


class Swath(NamedTuple):
    """One of a scene's adjacent beams."""

    first_cols: Grid
    """The first column of the swath, which may vary with the row."""
    prf: float
    """Pulse repetition frequency, in Hz."""
    azimuth_seconds: float
    slant_metres: float
    """With `azimuth_seconds`, the half-power width of the impulse response."""


@dataclass(frozen=True, eq=False)
class Acquisition:
    """The geometry of a right-looking radar, for a scene whose rows advance along its track.

    Each method takes `rows` and `cols` as numbers or arrays. Offsets are (row, column), in pixels.
    """

    wavelength: float
    """In metres."""
    speed: float
    """The satellite's speed in m/s, in the Earth-fixed frame."""
    row_seconds: float
    swaths: tuple[Swath, ...]
    """From near range to far."""
    slant_range: Grid
    """The distance from the radar, in metres."""
    incidence_deg: Grid
    row_metres: Grid
    """The distance on the ground from one row to the next."""
    track_east: Grid
    track_north: Grid
    """With `track_east`, the ground unit vector in the direction of increasing row."""

    def get_prf(self, rows: ArrayLike, cols: ArrayLike) -> np.ndarray:
        """Return the pulse repetition frequency of each pixel's swath, in Hz."""
        return np.take([swath.prf for swath in self.swaths], self._find_swath_index(rows, cols))

    def compute_resolution(self, rows: ArrayLike, cols: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the half-power width of the impulse response in ground metres: (azimuth, range)."""
        swath_index = self._find_swath_index(rows, cols)
        seconds = np.take([beam.azimuth_seconds for beam in self.swaths], swath_index)
        slant = np.take([beam.slant_metres for beam in self.swaths], swath_index)
        azimuth_resolution = seconds / self.row_seconds * self.row_metres(rows, cols)
        return azimuth_resolution, slant / np.sin(np.radians(self.incidence_deg(rows, cols)))

    def compute_ghost_offset(self, rows: ArrayLike, cols: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset from a target to its first azimuth ambiguity. The other has the opposite offset.

        An echo whose Doppler frequency is off by one PRF is focused at λ R PRF / (2 V) along the track.
        """
        return self._compute_azimuth_offset(rows, cols, self.wavelength * self.get_prf(rows, cols) / 2)

    def compute_motion_offset(
        self, rows: ArrayLike, cols: ArrayLike, east: ArrayLike, north: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset from a ship to its image, for the velocity (`east`, `north`) in m/s.

        A ship that approaches the radar at v is imaged R v / V ahead along the track, and a receding one
        behind.
        """
        approach_speed = self.track_east(rows, cols) * north - self.track_north(rows, cols) * east
        return self._compute_azimuth_offset(
            rows, cols, approach_speed * np.sin(np.radians(self.incidence_deg(rows, cols)))
        )

    def resample_geometry(self, origin: tuple[float, float], step: tuple[float, float]) -> "Acquisition":
        """Return the geometry of a subset or multilook whose pixels start at `origin`, `step` apart."""

        def map_grid(grid: Grid, values: np.ndarray | None = None) -> Grid:
            rows, cols = (grid.rows - origin[0]) / step[0], (grid.cols - origin[1]) / step[1]
            return Grid(rows, cols, grid.values if values is None else values)

        return replace(
            self,
            row_seconds=self.row_seconds * step[0],
            swaths=tuple(
                swath._replace(
                    first_cols=map_grid(swath.first_cols, (swath.first_cols.values - origin[1]) / step[1])
                )
                for swath in self.swaths
            ),
            slant_range=map_grid(self.slant_range),
            incidence_deg=map_grid(self.incidence_deg),
            row_metres=map_grid(self.row_metres, self.row_metres.values * step[0]),
            track_east=map_grid(self.track_east),
            track_north=map_grid(self.track_north),
        )

    def _compute_azimuth_offset(
        self, rows: ArrayLike, cols: ArrayLike, approach_speed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        row_offset = self.slant_range(rows, cols) * approach_speed / self.speed / self.row_metres(rows, cols)
        return row_offset, np.zeros_like(row_offset)

    def _find_swath_index(self, rows: ArrayLike, cols: ArrayLike) -> np.ndarray:
        index = np.zeros(np.broadcast(rows, cols).shape, int)
        for swath in self.swaths[1:]:
            index += np.asarray(cols) >= swath.first_cols(rows, 0) - 0.5
        return index
