"""The product metadata that ESA's SNAP writes to a BEAM-DIMAP header or to GeoTIFF tag 65000."""

from __future__ import annotations

import dataclasses
import re
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from sarcfar.scene._formats import name_parsing
from sarcfar.scene._formats.sentinel1_annotation import Annotation, translate_xml_errors
from sarcfar.scene._georeferencing.geoid import compute_sea_level
from sarcfar.scene._georeferencing.geolocation import (
    Points,
    SplineGeolocator,
    compute_height_shift,
    subsample_control_points,
)
from sarcfar.scene._georeferencing.interpolation_grid import build_grid_from_lines
from sarcfar.scene._scene import Channel, OpenRequest, Scene

if TYPE_CHECKING:
    import pyproj

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_TIME = re.compile(rf"(\d\d)-({'|'.join(_MONTHS)})-(\d{{4}}) (\S+)")


class BandInfo(NamedTuple):
    """One band in the header. A virtual band is an expression, and may have no pixels in the files."""

    number: str
    is_virtual: bool
    name: str
    unit: str
    fill: float | None
    packing: tuple[float, float]
    is_logarithm: bool

    def annotate_channel(self, channel: Channel) -> Channel:
        scale, (gain, offset) = (
            name_parsing.parse_scale(self.unit) or name_parsing.parse_scale(self.name),
            self.packing,
        )
        if self.is_logarithm:
            db_factor = 20 if scale == "amplitude" else 10
            scale, gain, offset = "db", db_factor * gain, db_factor * offset
        return channel.add_fill_value(self.fill)._replace(
            name=self.name,
            polarisation=name_parsing.parse_polarisation(self.name),
            scale=scale,
            packing=(gain, offset),
        )


class Document:
    """A product's header."""

    def __init__(self, text: str | bytes) -> None:
        with translate_xml_errors("its SNAP metadata"):
            if isinstance(text, str) and text.rstrip().endswith("</Image_Interpretation>"):
                text += "</Dimap_Document>"  # the tag was truncated after the band list
            self.root = ElementTree.fromstring(text)
            self.bands = [_parse_band_info(band) for band in self.root.iterfind("*/Spectral_Band_Info")]

    def annotate_scene(self, scene: Scene, bands: list[BandInfo] | None = None) -> Scene:
        """Add band metadata, product name and start time to a `scene` whose channels match `bands`."""
        choices = [bands] if bands else [self.bands, [band for band in self.bands if not band.is_virtual]]
        stored = next((choice for choice in choices if len(choice) == len(scene.channels)), None)
        channels = tuple(map(BandInfo.annotate_channel, stored, scene.channels)) if stored else scene.channels
        return dataclasses.replace(
            scene,
            channels=channels,
            product=name_parsing.parse_product_name(self.root.findtext("*/DATASET_NAME", ""))
            or scene.product,
            start_time=self._parse_start_time() or scene.start_time,
        )

    def parse_annotation(self) -> Annotation | None:
        """Return the annotation of the source Sentinel-1 GRD product, if SNAP has retained it."""
        original = ".//MDElem[@name='Original_Product_Metadata']"
        product = self.root.find(f"{original}/MDElem[@name='annotation']/*/MDElem[@name='product']")
        if product is None or self.root.findall(".//MDElem[@name='Slice_Metadata']/*"):
            return None  # for assembled slices, only the first slice's grid is stored
        with suppress(ValueError, RecursionError), translate_xml_errors("its annotation"):
            return Annotation(_restore_xml(product))
        return None

    def _parse_start_time(self) -> datetime | None:
        if match := _TIME.match(self.root.findtext("*/PRODUCT_SCENE_RASTER_START_TIME", "").strip().upper()):
            day, month, year, time_of_day = match.groups()
            return name_parsing.parse_time(f"{year}-{_MONTHS.index(month) + 1:02}-{day}T{time_of_day}")
        return None


def georeference_by_tie_points(
    scene: Scene,
    pixels: Points,
    coordinates: Points,
    wgs84_transformer: pyproj.Transformer,
    document: Document | None,
    request: OpenRequest,
) -> Scene:
    """Georeference a `scene` in radar geometry by its tie points.

    SNAP interpolates them from the product's geolocation grid, whose points are on the terrain. The product's
    annotation provides their heights, for the projection to sea level, and the imaging geometry.
    """
    if not np.isfinite(pixels[0].sum() + pixels[1].sum()):
        raise ValueError("its tie points are not finite")
    kept_indices = subsample_control_points(*pixels)
    rows, cols = pixels = pixels[0][kept_indices], pixels[1][kept_indices]
    lonlats = wgs84_transformer.transform(coordinates[0][kept_indices], coordinates[1][kept_indices])
    scene = dataclasses.replace(scene, geo=SplineGeolocator(scene.shape, pixels, lonlats))
    annotation = document.parse_annotation() if document else None
    if annotation is None:
        return scene
    grid = annotation.points
    lines, samples = SplineGeolocator(annotation.shape, grid[:2], (grid.lons, grid.lats)).rowcol(*lonlats)
    (row_step, first_line), (col_step, first_sample) = (
        np.polyfit(rows, lines, 1),
        np.polyfit(cols, samples, 1),
    )
    is_rotated = max(np.std(lines - row_step * rows), np.std(samples - col_step * cols)) > 100
    if is_rotated:
        return scene
    heights, incidence_deg, slant_range = (
        build_grid_from_lines(grid.rows, grid.cols, values)(lines, samples)
        for values in (grid.heights, grid.incidence_deg, grid.slant_range)
    )
    shift = compute_height_shift(
        heights - compute_sea_level(*lonlats, request.sea_height), incidence_deg, slant_range
    )
    with translate_xml_errors("its annotation"):
        acquisition = annotation.build_acquisition(annotation.build_geolocator(request.sea_height))
        start = annotation.start + timedelta(seconds=first_line * annotation.interval)
    is_unflipped = row_step > 0 and col_step > 0
    return dataclasses.replace(
        scene,
        geo=SplineGeolocator(scene.shape, pixels, lonlats, np.sign(col_step) * shift),
        start_time=start,
        row_seconds=row_step * annotation.interval,
        acquisition=(
            acquisition.resample_geometry((first_line, first_sample), (row_step, col_step))
            if acquisition and is_unflipped
            else None
        ),
        terrain=(grid.lons, grid.lats, grid.heights),
    )


def _parse_band_info(band: Element) -> BandInfo:
    def is_true(tag: str) -> bool:
        return band.findtext(tag, "").strip().lower() == "true"

    return BandInfo(
        number=band.findtext("BAND_INDEX", "").strip(),
        is_virtual=is_true("VIRTUAL_BAND"),
        name=band.findtext("BAND_NAME", "").strip(),
        unit=band.findtext("PHYSICAL_UNIT", ""),
        fill=float(band.findtext("NO_DATA_VALUE", "0")) if is_true("NO_DATA_VALUE_USED") else None,
        packing=(float(band.findtext("SCALING_FACTOR", "1")), float(band.findtext("SCALING_OFFSET", "0"))),
        is_logarithm=is_true("LOG10_SCALED"),
    )


def _restore_xml(stored: Element) -> Element:
    """Rebuild the XML that SNAP stores as named elements. One with attributes has its text in a child."""
    element = Element(stored.get("name", ""))
    element.text = stored.text
    for child in map(_restore_xml, stored):
        if child.tag == element.tag and not len(child):
            element.text = child.text
        else:
            element.append(child)
    return element
