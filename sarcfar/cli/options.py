"""The options that `sarcfar detect` and `oeyolo predict` share, declared once.

This module imports nothing slow, so that ``--help`` is quick.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer


def make_option(*names: str, help: str, metavar: str | None = None) -> typer.models.OptionInfo:
    return typer.Option(*names, help=help, metavar=metavar)


# `str`, because `Path` would remove a slash from a URL.
Inputs = Annotated[
    list[str],
    typer.Argument(metavar="INPUT...", help="Products, rasters, images, directories of them, or STAC items."),
]
Scale = Annotated[
    str | None,
    make_option(
        metavar="amplitude|intensity|db", help="Pixel scale, if it cannot be inferred from the file."
    ),
]
Bands = Annotated[
    str | None, make_option(metavar="BANDS", help="Polarisations or band numbers, such as VV or 1,2; or all.")
]
Nodata = Annotated[
    float | None, make_option(help="No-data value, in addition to any in the file's metadata.")
]
Stretch = Annotated[
    str | None, make_option(metavar="LOW,HIGH", help="dB values of black and white, for integer-encoded dB.")
]
Threads = Annotated[int | None, make_option(help="CPU threads; all cores by default.")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchArguments:
    """The search arguments that do not depend on the detector."""

    inputs: Inputs
    output: Annotated[
        list[Path],
        make_option(
            "--output",
            "--out",
            "-o",
            metavar="FILE",
            help="A .geojson, .csv, .gpkg, .kml or .html file; may be repeated.",
        ),
    ]
    quicklook: Annotated[
        Path | None, make_option(help="Annotated preview image; a directory for several scenes.")
    ] = None
    mask: Annotated[
        Path | None, make_option(help="Raster of ship, sea and unsearched pixels; or a directory.")
    ] = None
    ais: Annotated[
        list[Path] | None,
        make_option(metavar="FILE", help="AIS reports to match, as CSV or NMEA; may be repeated."),
    ] = None
    keep_rejected: Annotated[
        bool, make_option("--keep-rejected", help="Also write ghosts, sidelobes and wakes, with the reason.")
    ] = False
    land: Annotated[
        str, make_option(metavar="auto|none|FILE", help="Land mask: built-in, disabled, or a file.")
    ] = "auto"
    land_buffer: Annotated[float, make_option(help="Seaward buffer of the land mask, in metres.")] = 300.0
    water: Annotated[
        list[str] | None,
        make_option(
            metavar="FILE", help="Rivers, canals and basins to search up to their banks; may be repeated."
        ),
    ] = None
    aoi: Annotated[str | None, make_option(metavar="FILE|W,S,E,N", help="Area of interest.")] = None
    exclude: Annotated[
        list[str] | None,
        make_option(metavar="FILE", help="Known platforms and turbines to exclude; may be repeated."),
    ] = None
    exclude_radius: Annotated[float, make_option(help="Radius around excluded geometries, in metres.")] = (
        150.0
    )
    min_length: Annotated[float, make_option(help="Minimum ship length, in metres or else pixels.")] = 0.0
    max_length: Annotated[float | None, make_option(help="Maximum ship length.")] = None
    min_contrast_db: Annotated[float, make_option(help="Minimum contrast, in dB.")] = 0.0
    band: Bands = None
    scale: Scale = None
    stretch: Stretch = None
    nodata: Nodata = None
    pixel_size: Annotated[
        str | None, make_option(metavar="M|ROWS,COLS", help="Metres per pixel, if the metadata has none.")
    ] = None
    time: Annotated[
        str | None, make_option(metavar="ISO", help="Acquisition time in UTC, if the metadata has none.")
    ] = None
    sea_height: Annotated[
        float | None,
        make_option(help="Water height above the WGS 84 ellipsoid, in metres; the geoid's by default."),
    ] = None
    tile: Annotated[
        int | None, make_option(help="Tile size in pixels; the result does not depend on it.")
    ] = None
    requester_pays: Annotated[
        bool, make_option("--requester-pays", help="Accept AWS charges for the assets of STAC items.")
    ] = False
    threads: Threads = None
    scheduler: Annotated[
        str | None, make_option(metavar="ADDRESS", help="Address of a dask.distributed scheduler.")
    ] = None


def add_search_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to a Typer command, which receives them first, as a `SearchArguments`."""
    shared = inspect.signature(SearchArguments).parameters
    _, *specific = inspect.signature(command).parameters.values()
    parameters = [
        *shared.values(),
        *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in specific),
    ]

    @functools.wraps(command)
    def call_command(**values):  # type: ignore[no-untyped-def]
        command(SearchArguments(**{name: values.pop(name) for name in shared}), **values)

    call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_command


def parse_numbers(text: str | None, name: str, expected_format: str) -> tuple[float, ...] | None:
    """Parse the comma-separated value of option `name`; `expected_format` is for the error message."""
    if text is None:
        return None
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise ValueError(f"{name} must be {expected_format}; got {text!r}") from None
