"""The outputs that only `oeyolo predict` has: boxes by image as JSON, and images with their boxes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from oeyolo._predict.scene_results import read_background, to_result
from oeyolo._spec import Spec
from sarcfar.pictures import SUFFIXES
from sarcfar.scene import Scene, SceneResult
from sarcfar.support import check_writable, protect_inputs, resolve_output_paths
from sarcfar.support.scenes import Job, Writer, find_sources, tables, write_geojson

FORMAT = 1


def create_writers(inputs: Sequence[str], outputs: Sequence[Path], spec: Spec) -> dict[Path, Writer]:
    """Check the `outputs` that the scene pipeline does not write, and return a writer for each."""
    sources = find_sources(inputs)
    writers: dict[Path, Writer] = {}
    files: list[Path] = []
    for output in outputs:
        suffix = "" if output.is_dir() else output.suffix.lower()
        if suffix == ".json":
            files.append(output)
            writers[output] = functools.partial(_write_json, output, spec)
        elif suffix in ("", *SUFFIXES):
            targets = resolve_output_paths(
                output, [source.path for source in sources], ".ships.png", SUFFIXES
            )
            files += targets
            writers[output] = functools.partial(
                _draw_results, dict(zip(map(str, sources), targets, strict=True)), spec
            )
        elif suffix not in tables.SUFFIXES:
            suffixes = ", ".join([*tables.SUFFIXES, *sorted(SUFFIXES)])
            raise ValueError(f"{output}: the output must be a directory, or end in {suffixes}")
    protect_inputs(files, (file for source in sources for file in source.list_files()))
    check_writable(files)
    return writers


def _write_json(
    path: Path,
    spec: Spec,
    results: Sequence[SceneResult],
    failures: Mapping[Path, str],
    reopen: Callable[[SceneResult], Scene],
) -> None:
    """One layout for images and scenes: the ships as GeoJSON, with each input's boxes beside them."""
    images = [
        {
            "file": str(scene_result.path),
            "width": scene_result.shape[1],
            "height": scene_result.shape[0],
            "detections": _format_detections(scene_result, spec),
        }
        for scene_result in results
    ]
    write_geojson(path, Job(results, failures), format=FORMAT, images=images)


def _format_detections(scene_result: SceneResult, spec: Spec) -> list[dict[str, object]]:
    result = to_result(scene_result, spec)
    rows: list[dict[str, object]] = [
        {
            "box": box.astype(float).round(2).tolist(),
            "score": round(float(score), 4),
            "label": spec.names[label],
        }
        for box, score, label in zip(result.boxes, result.scores, result.labels, strict=True)
    ]
    if result.corners is not None:
        for row, corners in zip(rows, result.corners.astype(float).round(2).tolist(), strict=True):
            row["corners"] = corners
    return rows


def _draw_results(
    targets: Mapping[str, Path],
    spec: Spec,
    results: Sequence[SceneResult],
    failures: Mapping[Path, str],
    reopen: Callable[[SceneResult], Scene],
) -> None:
    for scene_result in results:
        read_image = functools.partial(read_background, functools.partial(reopen, scene_result))
        to_result(scene_result, spec).about(scene_result.path, spec.names, read_image).plot(
            targets[str(scene_result.path)]
        )
