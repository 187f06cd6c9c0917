"""The run metadata that every output includes: the searched scenes, their settings, and the failures."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sarcfar import __version__
from sarcfar.scene._scene import Scene
from sarcfar.scene._search.columns import format_iso_time, to_rows
from sarcfar.scene._search.results import SceneResult, build_unseen_table

FORMAT_VERSION = 1

Json = dict[str, Any]


class Job(NamedTuple):
    """The input of a writer. `reopen` opens a result's scene with the options of its search."""

    results: Sequence[SceneResult]
    failures: Mapping[Path, str]
    reopen: Callable[[SceneResult], Scene] | None = None


def build_run_metadata(job: Job) -> Json:
    """Return the job's metadata, without its ships."""
    return {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "scenes": [_build_scene_metadata(result) for result in job.results],
        "failed": [{"file": str(file), "error": error} for file, error in job.failures.items()],
    }


def _build_scene_metadata(result: SceneResult) -> Json:
    metadata: Json = {
        "file": str(result.path),
        "product": result.product,
        "time": format_iso_time(result.time),
        "ships": len(result.ships),
        "excluded": result.excluded,
        "rejected": len(result.rejected),
        "searched_pixels": result.searched_pixels,
        "searched_km2": result.searched_km2 and round(result.searched_km2, 4),
        "masked_share": round(result.masked_share, 4),
        "nodata_share": round(result.nodata_share, 4),
        "notes": result.notes,
        "settings": result.settings,
        "searched_area": result.searched_area,
    }
    if "ais" in result.settings:
        metadata["unseen"] = to_rows(build_unseen_table([result]))
    return metadata
