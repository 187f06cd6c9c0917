"""`sarcfar evaluate`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from sarcfar._base.errors import format_count
from sarcfar.cli import console
from sarcfar.cli.options import make_option

_HEADINGS = ("TP", "FP", "FN", "precision", "recall", "F1", "length MAE", "length bias")
_FORMATS = ("{}", "{}", "{}", "{:.3f}", "{:.3f}", "{:.3f}", "{:.1f} m", "{:+.1f} m")


def run_evaluate(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="A GeoJSON, CSV or GeoPackage result.")],
    truth: Annotated[Path, make_option(metavar="FILE", help="Point table, vector file or xView3 label CSV.")],
    max_distance: Annotated[float, make_option(help="Maximum distance of a match, in metres.")] = 200.0,
    output: Annotated[
        Path | None, make_option("--output", "-o", metavar="FILE", help="A .json file for the metrics.")
    ] = None,
    errors: Annotated[
        Path | None,
        make_option(metavar="FILE", help="A .geojson, .csv or .gpkg file of false positives and negatives."),
    ] = None,
) -> None:
    """Score a result against true ship positions."""
    from sarcfar.scene._evaluation import evaluate_detections

    evaluation = evaluate_detections(result, truth, output, max_distance=max_distance, errors=errors)
    groups = {"all": evaluation.overall}
    groups |= {f"shore {name}": metrics for name, metrics in evaluation.by_shore_distance.items()}
    groups |= {f"confidence >= {limit}": metrics for limit, metrics in evaluation.by_min_confidence.items()}
    rows = {"": list(_HEADINGS)}
    for name, metrics in groups.items():
        values = zip(_FORMATS, dataclasses.astuple(metrics), strict=True)
        rows[name] = ["-" if value is None else template.format(value) for template, value in values]
    widths = [max(map(len, column)) + 2 for column in zip(*rows.values(), strict=True)]
    for name, cells in rows.items():
        print(name.ljust(max(map(len, rows))) + "".join(map(str.rjust, cells, widths)))
    if count := evaluation.ignored_truth_count:
        console.print_line(
            f"ignored {format_count(count, 'truth row')}: not searched, uncertain or not a vessel"
        )
