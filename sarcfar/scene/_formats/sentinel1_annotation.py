"""The annotation of a Sentinel-1 product: geolocation, timing and imaging geometry."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from sarcfar.scene._formats.name_parsing import parse_time
from sarcfar.scene._georeferencing.acquisition import LIGHT_SPEED, Acquisition, Swath
from sarcfar.scene._georeferencing.geoid import compute_sea_level
from sarcfar.scene._georeferencing.geolocation import Geolocator, SplineGeolocator, compute_height_shift
from sarcfar.scene._georeferencing.interpolation_grid import Grid, build_grid_from_lines

_GRID_FIELDS = ("line", "pixel", "longitude", "latitude", "height", "incidenceAngle", "slantRangeTime")


class GridPoints(NamedTuple):
    """The points of the geolocation grid, as one array for each field.

    The schema puts the heights "above sea level", but they fit the orbit only as heights above the ellipsoid.
    """

    rows: np.ndarray
    cols: np.ndarray
    lons: np.ndarray
    lats: np.ndarray
    heights: np.ndarray
    incidence_deg: np.ndarray
    slant_range: np.ndarray


class Annotation:
    """The annotation of one polarisation of a GRD product."""

    def __init__(self, root: Element) -> None:
        self._root = root
        product_type = _parse_text(root, "adsHeader/productType")
        if product_type != "GRD":
            raise UnsupportedProductError(f"is a Sentinel-1 {product_type} product; only GRD is supported")
        prefix = "imageAnnotation/imageInformation/"
        self.shape = (
            int(_parse_text(root, prefix + "numberOfLines")),
            int(_parse_text(root, prefix + "numberOfSamples")),
        )
        self.spacing = (
            _parse_positive(root, prefix + "azimuthPixelSpacing"),
            _parse_positive(root, prefix + "rangePixelSpacing"),
        )
        self.start = _parse_utc_time(root, prefix + "productFirstLineUtcTime")
        self.interval = _parse_positive(root, prefix + "azimuthTimeInterval")
        if not (self.interval < 1 and max(self.spacing) < 1e4 and all(1 < n < 1 << 32 for n in self.shape)):
            raise ValueError(
                f"its image size {self.shape}, spacing {self.spacing} m or line interval {self.interval} s "
                "is out of range"
            )
        points = root.iterfind("geolocationGrid/*/geolocationGridPoint")
        grid = np.array([[_parse_number(point, name) for name in _GRID_FIELDS] for point in points])
        if not len(grid):
            raise LookupError("no geolocation grid")
        grid[:, -1] *= LIGHT_SPEED / 2  # two-way delay to slant range
        self.points = GridPoints(*grid.T)
        incidence = self.points.incidence_deg
        if not ((incidence > 0) & (incidence < 90) & (self.points.slant_range > 0)).all():
            raise ValueError("its grid needs incidence angles in (0, 90) degrees and positive slant ranges")

    def build_geolocator(self, sea_height: float | None) -> SplineGeolocator:
        """Fit a spline to the geolocation grid, projected to the geoid or to the height `sea_height`."""
        rows, cols, lons, lats, heights, incidence_deg, slant_range = self.points
        shift = compute_height_shift(
            heights - compute_sea_level(lons, lats, sea_height), incidence_deg, slant_range
        )
        column_offsets = self._compute_column_offsets()
        if column_offsets is None:
            return SplineGeolocator(self.shape, (rows, cols), (lons, lats), shift)
        # The grid uses the record nearest in time, whereas the image interpolates between records.
        nearest = column_offsets.rows[abs(rows[:, None] - column_offsets.rows).argmin(axis=1)]
        return SplineGeolocator(
            self.shape, (rows, cols + column_offsets(nearest, cols)), (lons, lats), shift, column_offsets
        )

    def build_acquisition(self, geo: Geolocator) -> Acquisition | None:
        """Return the imaging geometry, or None if the annotation lacks its records."""
        general = self._root.find("generalAnnotation")
        if general is None:
            return None
        try:
            frequency = _parse_positive(general, "productInformation/radarFrequency")
            swaths = self._parse_swaths(general)
        except LookupError:
            return None
        orbits = general.findall("orbitList/orbit")
        if not (orbits and swaths):
            return None
        speeds = [
            math.hypot(*(_parse_number(orbit, f"velocity/{axis}") for axis in "xyz")) for orbit in orbits
        ]
        points = self.points
        rows, cols = (np.linspace(0, side - 1, 9) for side in self.shape)
        # A long baseline averages out the column offsets that terrain causes.
        bearing, metres = geo.measure_steps(*np.meshgrid(rows, cols, indexing="ij"), self.shape[0] / 4, 0)
        make_grid = functools.partial(Grid, rows, cols)
        return Acquisition(
            wavelength=LIGHT_SPEED / frequency,
            speed=float(np.median(speeds)),
            row_seconds=self.interval,
            swaths=swaths,
            slant_range=build_grid_from_lines(points.rows, points.cols, points.slant_range),
            incidence_deg=build_grid_from_lines(points.rows, points.cols, points.incidence_deg),
            row_metres=make_grid(metres / (self.shape[0] / 4)),
            track_east=make_grid(np.sin(np.radians(bearing))),
            track_north=make_grid(np.cos(np.radians(bearing))),
        )

    def _parse_swaths(self, general: Element) -> tuple[Swath, ...]:
        """Return the swaths, from near to far range.

        A stripmap product has one swath and no bounds. Assembled slices repeat each swath's records.
        """
        prfs = {
            _parse_text(record, "swath"): _parse_positive(record, "prf")
            for record in general.iterfind("*/downlinkInformation")
        }
        merges = {
            _parse_text(record, "swath"): record
            for record in self._root.iterfind("swathMerging/*/swathMerge")
        }
        processing = {
            _parse_text(record, "swath"): record for record in self._root.iterfind(".//swathProcParams")
        }
        swaths = []
        for name in sorted(prfs):
            edges = [(0.0, 0.0)]
            if len(prfs) > 1:
                edges = sorted(
                    (_parse_number(bounds, end), _parse_number(bounds, "firstRangeSample"))
                    for bounds in merges[name].iterfind("*/swathBounds")
                    for end in ("firstAzimuthLine", "lastAzimuthLine")
                )
            if not edges:
                raise LookupError("no swathBounds")
            lines, first_cols = np.transpose(edges)
            widths = [
                _compute_response_width(processing[name], f"{axis}Processing/")
                if name in processing
                else math.nan
                for axis in ("azimuth", "range")
            ]
            first_col_grid = Grid(lines, np.zeros(1), first_cols[:, None])
            swaths.append(Swath(first_col_grid, prfs[name], widths[0], widths[1] * LIGHT_SPEED / 2))
        return tuple(swaths)

    def _compute_column_offsets(self) -> Grid | None:
        """Return each pixel's column offset from the column of equal slant range in the middle row.

        The processor spaces the columns evenly at the terrain height, and updates that height every second.
        Near mountains this displaces the columns between the grid's lines by up to 100 m.
        """
        records = self._root.findall("coordinateConversion/*/coordinateConversion")
        if len(records) < 2:
            return None
        seconds = np.array(
            [(_parse_utc_time(record, "azimuthTime") - self.start).total_seconds() for record in records]
        )
        seconds, first_indices = np.unique(seconds, return_index=True)  # assembled slices overlap
        ground_ranges = np.linspace(0, self.shape[1], 128) * self.spacing[1]
        slant_ranges = np.array(
            [
                np.polyval(
                    _parse_numbers(records[k], "grsrCoefficients")[::-1],
                    ground_ranges - _parse_number(records[k], "gr0"),
                )
                for k in first_indices
            ]
        )
        # Invert the middle record's slant range to second order.
        middle = slant_ranges[len(slant_ranges) // 2]
        slope = np.gradient(middle, ground_ranges)
        if not (slope > 0).all():
            raise ValueError("its slant range must increase with the column")
        offsets = (slant_ranges - middle) / slope
        offsets -= offsets**2 * np.gradient(slope, ground_ranges) / (2 * slope)
        return Grid(seconds / self.interval, ground_ranges / self.spacing[1], offsets / self.spacing[1])


class UnsupportedProductError(ValueError):
    """The annotation is valid, but its product type is not supported."""


def parse_calibration(calibration: Element) -> Grid:
    """Return the grid of factors from squared counts to sigma nought in a `calibration` file."""
    vectors = calibration.findall("calibrationVectorList/calibrationVector")
    cols, gains = ([_parse_numbers(vector, name) for vector in vectors] for name in ("pixel", "sigmaNought"))
    if not vectors or list(map(len, cols)) != list(map(len, gains)) or min(map(min, gains)) <= 0:
        raise ValueError("its calibration vectors need one positive sigmaNought for each pixel entry")
    rows = np.repeat([_parse_number(vector, "line") for vector in vectors], list(map(len, cols)))
    return build_grid_from_lines(rows, np.concatenate(cols), np.concatenate(gains) ** -2)


@contextmanager
def translate_xml_errors(description: str) -> Iterator[None]:
    """Convert the errors that corrupt XML raises in the block to a `ValueError` about `description`."""
    try:
        with np.errstate(all="raise", under="ignore"):
            yield
    except UnsupportedProductError:
        raise
    except (ElementTree.ParseError, LookupError, ValueError, ArithmeticError) as error:
        raise ValueError(f"{description} is damaged ({error})") from None


def _compute_response_width(parameters: Element, axis: str) -> float:
    """Return the half-power width, in seconds, of one look's impulse response with its Hamming window."""
    is_hamming = parameters.findtext(axis + "windowType") == "Hamming"
    coefficient = _parse_number(parameters, axis + "windowCoefficient") if is_hamming else 1.0
    offsets = np.linspace(0, 0.8, 81)  # in units of 1 / bandwidth
    response = np.sinc(offsets) + (1 - coefficient) / (2 * coefficient) * (
        np.sinc(offsets - 1) + np.sinc(offsets + 1)
    )
    return (
        2
        * float(np.interp(-0.5, -(response**2), offsets))
        / _parse_positive(parameters, axis + "lookBandwidth")
    )


def _parse_text(element: Element, path: str) -> str:
    text = (element.findtext(path) or "").strip()
    if not text:
        raise LookupError(f"no {path}")
    return text


def _parse_numbers(element: Element, path: str) -> np.ndarray:
    numbers = np.array(_parse_text(element, path).split(), float)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{path} must be finite, got {numbers[~np.isfinite(numbers)][0]}")
    return numbers


def _parse_number(element: Element, path: str) -> float:
    number = float(_parse_text(element, path))
    if not math.isfinite(number):
        raise ValueError(f"{path} must be finite, got {number}")
    return number


def _parse_positive(element: Element, path: str) -> float:
    if (number := _parse_number(element, path)) <= 0:
        raise ValueError(f"{path} must be positive, got {number}")
    return number


def _parse_utc_time(element: Element, path: str) -> datetime:
    if (time := parse_time(_parse_text(element, path))) is None:
        raise ValueError(f"{path} must be an ISO 8601 time, got {_parse_text(element, path)[:40]!r}")
    return time
