"""The output formats for ships. A new format is one function and one entry of `_WRITERS`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sarcfar._base.files import StrPath
from sarcfar.scene._scene import Scene
from sarcfar.scene._search.results import SceneResult
from sarcfar.scene._writers import review, text_formats, vector_layers
from sarcfar.scene._writers.run_metadata import Job

_WRITERS: dict[str, Callable[[Path, Job], None]] = {
    ".geojson": text_formats.write_geojson,
    ".json": text_formats.write_geojson,
    ".csv": text_formats.write_csv,
    ".gpkg": vector_layers.write_ship_layers,
    ".kml": vector_layers.write_ship_layers,
    ".html": review.write_review_page,
}
SUFFIXES = tuple(_WRITERS)


def list_output_files(path: Path) -> list[Path]:
    """Return the files that `write_ships` creates (two for a CSV), or raise if the format is unavailable."""
    writer = _WRITERS.get(path.suffix.lower())
    if writer is None:
        raise ValueError(
            f"{path}: the output must end in .geojson, .csv, .gpkg, .kml or .html, got {path.suffix!r}"
        )
    if writer is vector_layers.write_ship_layers:
        vector_layers.check_ship_layers(path)
    return [path, text_formats.get_sidecar_path(path)] if writer is text_formats.write_csv else [path]


def write_ships(
    path: StrPath,
    results: Sequence[SceneResult],
    failures: Mapping[Path, str] | None = None,
    reopen: Callable[[SceneResult], Scene] | None = None,
) -> None:
    """Write all scenes' ships as GeoJSON, CSV, GeoPackage, KML or a review page, by the suffix of `path`.

    `reopen` opens a result's scene, from which the review page reads its images.

    Examples
    --------
    >>> from sarcfar import pictures, scene, simulate
    >>> pictures.write_picture("sea.png", simulate.picture().image)
    >>> scene.write_ships("ships.csv", [scene.detect_scene("sea.png")])
    """
    output_path = list_output_files(Path(path))[0]
    _WRITERS[output_path.suffix.lower()](output_path, Job(results, failures or {}, reopen))
