"""`sarcfar search`."""

from pathlib import Path
from typing import Annotated

from sarcfar._base.errors import format_count
from sarcfar.cli import console
from sarcfar.cli.options import make_option


def run_catalog_search(
    aoi: Annotated[str, make_option(metavar="FILE|W,S,E,N", help="Area of interest.")],
    start: Annotated[str, make_option(metavar="DATE", help="First date or time, in ISO 8601 and UTC.")],
    end: Annotated[str | None, make_option(metavar="DATE", help="Last date or time; now by default.")] = None,
    output: Annotated[
        Path | None, make_option("--output", "-o", metavar="FILE", help="A .json file for sarcfar detect.")
    ] = None,
    catalog: Annotated[
        str,
        make_option(metavar="NAME|URL", help="planetary-computer, copernicus, earth-search or a STAC API."),
    ] = "planetary-computer",
    collection: Annotated[
        str, make_option(metavar="ID", help="Collection to search, such as sentinel-1-rtc.")
    ] = "sentinel-1-grd",
) -> None:
    """Find Sentinel-1 scenes of an area in a STAC catalog."""
    from sarcfar.scene._catalog.search import search_catalog

    items = search_catalog(aoi, start, end, output, catalog=catalog, collection=collection)
    for item in items:
        polarisations = "+".join(item.polarisations)
        console.print_line(
            f"{item.time:%Y-%m-%d %H:%M} {item.mode} {polarisations} covers {item.coverage:.0%}: {item.id}"
        )
    if not items:
        console.print_line(f"no {collection} scene intersects the area from {start} to {end or 'now'}")
    if output:
        console.print_line(f"wrote {format_count(len(items), 'item')} to {output}")
