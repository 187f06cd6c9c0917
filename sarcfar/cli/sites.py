"""`sarcfar sites`."""

from pathlib import Path
from typing import Annotated

import typer

from sarcfar._base.errors import format_count
from sarcfar.cli import console


def run_sites(
    results: Annotated[
        list[Path],
        typer.Argument(metavar="RESULT", help="GeoJSON, CSV or GeoPackage results, or directories of them."),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="A .geojson, .csv or .gpkg file for --exclude."),
    ],
    radius: Annotated[float, typer.Option(help="Clustering radius of a site, in metres.")] = 100.0,
    min_seen: Annotated[int, typer.Option(help="Minimum days with a detection, for a fixed site.")] = 3,
    min_share: Annotated[
        float, typer.Option(help="Minimum fraction of covering scenes with a detection.")
    ] = 0.6,
    min_span_days: Annotated[
        float, typer.Option(help="Minimum days from the first to the last detection of a fixed site.")
    ] = 14.0,
) -> None:
    """Identify fixed sites, such as platforms and turbines, in a series of scenes."""
    from sarcfar.scene._sites import find_sites

    sites = find_sites(
        results, output, radius=radius, min_seen=min_seen, min_share=min_share, min_span_days=min_span_days
    )
    fixed_count = sum(site.fixed for site in sites)
    console.print_line(f"wrote {format_count(len(sites), 'site')} to {output}, {fixed_count} of them fixed")
