"""`sarcfar demo`: MCFAR on a simulated image, and ship detection on a simulated georeferenced scene."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sarcfar import simulate
from sarcfar._base import gdal
from sarcfar._base.extras import format_install_hint, require_module
from sarcfar._base.files import write_text
from sarcfar._core.detectors import mcfar
from sarcfar.pictures import write_picture
from sarcfar.scene import Scene, Window, detect_scene, open_scene
from sarcfar.scene._ais import format_ais_summary
from sarcfar.scene._ais.reports import KNOT
from sarcfar.scene._georeferencing.geolocation import AffineGeolocator, get_ellipsoid
from sarcfar.scene._io.tiff_pages import create_tiff
from sarcfar.scene._regions.region_inputs import build_coastline_region
from sarcfar.scene._search.columns import Cell
from sarcfar.scene._writers.quicklook import draw_overlay
from sarcfar.scene._writers.text_formats import format_csv_line

_SHAPE = (2200, 3000)
_CRS, _CORNER, _PIXEL_SIZE = "EPSG:32630", (264_000.0, 4_002_000.0), 10.0  # the Strait of Gibraltar
_SHIP_COUNT, _DARK_SHIP_COUNT = 40, 4
_TIME = datetime(2024, 6, 1, 18, 17, 30, tzinfo=UTC)


def write_demo(directory: Path) -> Iterator[str]:
    """Write the demo's files into `directory`, and yield a line about each step."""
    write_picture(directory / "mcfar.png", render_mcfar_panels())
    yield f"{directory / 'mcfar.png'}: a simulated image, its MCFAR mask and their overlay"
    if not gdal.is_installed():
        yield f"for the georeferenced part of the demo, {format_install_hint('geo')}"
        return
    scene, ais, page = directory / "scene.tif", directory / "ais.csv", directory / "ships.html"
    truth = write_scene(scene)
    yield f"{scene}: the Strait of Gibraltar, simulated at 10 m with {len(truth)} ships"
    write_ais(ais, scene, truth)
    yield f"{ais}: simulated AIS, with {_DARK_SHIP_COUNT} dark ships and one too small to detect"
    outputs = [page, directory / "ships.geojson", directory / "ships.csv"]
    result = detect_scene(
        scene, outputs=outputs, quicklook=directory / "quicklook.png", ais=[ais], time=_TIME
    )
    yield result.summary()
    yield format_ais_summary(result)
    yield f"equivalent command: sarcfar detect {scene} --ais {ais} --time {_TIME:%Y-%m-%dT%H:%M:%S} -o {page}"
    yield f"open {page} in a browser to review the ships"


def render_mcfar_panels() -> np.ndarray:
    """Render a simulated image, its mask and the overlay side by side, in RGB."""
    image = simulate.picture(
        (400, 400), 9, length_px=(14, 38), contrast_db=(11, 18), sea_level=40, seed=3
    ).image
    mask = mcfar(image)
    panels = {"input": image, "MCFAR mask": mask, "overlay": draw_overlay(image, mask)}
    canvas = Image.new("RGB", (3 * 408 + 8, 440), "white")
    for index, (title, pixels) in enumerate(panels.items()):
        canvas.paste(Image.fromarray(pixels), (8 + 408 * index, 32))
        ImageDraw.Draw(canvas).text((8 + 408 * index, 6), title, "black", ImageFont.load_default(17))
    return np.asarray(canvas)


def write_scene(path: Path) -> list[simulate.Ship]:
    """Write a GeoTIFF that looks like Sentinel-1, with a real coast and a no-data wedge; return its ships."""
    rasterio = require_module("rasterio", "geo")
    transform = rasterio.Affine(_PIXEL_SIZE, 0, _CORNER[0], 0, -_PIXEL_SIZE, _CORNER[1])
    geo = AffineGeolocator(_SHAPE, transform, rasterio.CRS.from_string(_CRS))
    empty_scene, full_window = Scene(_SHAPE, (), geo, (_PIXEL_SIZE, _PIXEL_SIZE)), Window.from_shape(_SHAPE)
    land, inshore = (
        np.asarray(build_coastline_region(empty_scene, metres).rasterize_window(full_window))
        for metres in (0, 600)
    )
    rows, cols = np.ogrid[: _SHAPE[0], : _SHAPE[1]]
    inset = cols - 0.12 * rows
    ships = simulate.random_ships(
        _SHAPE, _SHIP_COUNT, length_px=(6, 36), allowed=~inshore & (inset > 40), seed=1
    )
    power = simulate.clutter(_SHAPE, looks=4.4, correlated=True, seed=2)
    for index, ship in enumerate(ships):
        simulate.add_ship(power, ship, sidelobes=ship.length_px > 28, seed=index)
    power[land] *= 12 * simulate.clutter(_SHAPE, looks=0.6, correlated=True, seed=4)[land]
    pixels = simulate.to_uint16(power) * (inset > 0)
    profile = {
        "height": _SHAPE[0],
        "width": _SHAPE[1],
        "count": 1,
        "dtype": "uint16",
    } | geo.to_raster_profile()
    with create_tiff(path, **profile) as out:
        out.write(pixels, 1)
        out.set_band_description(1, "VV")
    return ships


def write_ais(path: Path, scene: Path, ships: list[simulate.Ship]) -> None:
    """Write AIS reports at 3-minute intervals, in NOAA's format, for all `ships` except the dark ones."""
    earth, geo = get_ellipsoid(), open_scene(scene).geo
    assert geo is not None
    rng = np.random.default_rng(5)
    yacht = simulate.Ship(row=1250, col=1500, length_px=1.2, width_px=0.4, axis_deg=80)
    rows: list[list[Cell]] = [["MMSI", "BaseDateTime", "LAT", "LON", "SOG", "COG", "VesselName", "Length"]]
    for number, ship in enumerate([*ships[_DARK_SHIP_COUNT:], yacht], 1):
        knots, course = round(rng.uniform(0, 18), 1), round(ship.axis_deg + 180 * rng.integers(2), 1)
        start = geo.lonlat(ship.row, ship.col)
        for seconds in np.arange(-900, 900, 180) + rng.integers(180):
            lon, lat, _ = earth.fwd(*start, course, knots * KNOT * seconds)
            time = f"{_TIME + timedelta(seconds=int(seconds)):%Y-%m-%dT%H:%M:%S}"
            report: list[Cell] = [200_000_000 + number, time, round(lat, 5), round(lon, 5), knots, course]
            rows.append([*report, f"SIMULATED {number}", round(ship.length_px * _PIXEL_SIZE)])
    write_text(path, "".join(map(format_csv_line, rows)))
