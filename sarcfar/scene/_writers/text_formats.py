"""Point tables as GeoJSON and CSV, written in batches. These formats need no optional dependency."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

from sarcfar._base.files import create_text_file, escape_csv_formula, write_text
from sarcfar.scene._search.columns import Cell, Table, to_json, to_rows
from sarcfar.scene._search.results import iter_ship_tables
from sarcfar.scene._writers.run_metadata import Job, Json, build_run_metadata

_NETWORK_COLUMNS = ("file", "label", "score", "x0", "y0", "x1", "y1")


def write_geojson(path: Path, job: Job, **members: object) -> None:
    """Write the ships, with the run metadata as the member "sarcfar"."""
    write_geojson_points(path, iter_ship_tables(job.results), members | {"sarcfar": build_run_metadata(job)})


def write_geojson_points(path: Path, batches: Iterable[Table], members: Json) -> None:
    """Write a GeoJSON collection with a feature for each row, at its `lon` and `lat` if it has them."""
    skeleton = to_json({"type": "FeatureCollection", "features": []} | members)
    before, _, after = skeleton.partition("[]")
    with create_text_file(path) as file:
        file.write(before + "[")
        for index, table in enumerate(batches):
            features = to_json([_build_feature(row) for row in to_rows(table)])[1:-1]
            file.write(", " + features if index else features)
        file.write(f"]{after}\n")


def write_csv(path: Path, job: Job) -> None:
    """Write the ships, and the run metadata in a sidecar file. A neural detector's columns come first."""
    is_neural = any(result.settings.get("detector", "cfar") != "cfar" for result in job.results)
    leading_columns = _NETWORK_COLUMNS if is_neural else ()
    write_csv_rows(
        path,
        (
            {name: table[name] for name in (*leading_columns, *table)}
            for table in iter_ship_tables(job.results)
        ),
    )
    write_text(get_sidecar_path(path), to_json(build_run_metadata(job)) + "\n")


def write_csv_rows(path: Path, batches: Iterable[Table]) -> None:
    """Write a CSV file with a header."""
    with create_text_file(path) as file:
        writer = csv.writer(file)
        for index, table in enumerate(batches):
            if not index:
                writer.writerow(table)
            writer.writerows(format_csv_rows(table))


def format_csv_rows(table: Table) -> Iterator[tuple[Cell, ...]]:
    """Return the rows, with text escaped against spreadsheet formulas and booleans as true or false."""
    return zip(*map(_format_csv_cells, table.values()), strict=True)


def format_csv_line(row: Iterable[Cell]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(row)
    return text.getvalue()


def get_sidecar_path(path: Path) -> Path:
    """Return the path of the run metadata sidecar of the CSV file `path`."""
    return path.with_suffix(".settings.json")


def _build_feature(row: dict[str, Cell]) -> Json:
    coordinates = [row["lon"], row["lat"]]
    geometry = None if None in coordinates else {"type": "Point", "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": row}


def _format_csv_cells(cells: list[Cell]) -> list[Cell]:
    first_value = next((cell for cell in cells if cell is not None), None)
    if isinstance(first_value, bool):
        return [None if cell is None else str(cell).lower() for cell in cells]
    if isinstance(first_value, str):
        return [escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in cells]
    return cells
