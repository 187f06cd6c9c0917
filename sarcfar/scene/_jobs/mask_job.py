"""The mask job: MCFAR masks of many input files."""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sarcfar import pictures
from sarcfar._base import devices, tiles
from sarcfar._base.files import StrPath
from sarcfar._base.threads import get_threads
from sarcfar._base.tiles import Tile, Window
from sarcfar._core.detectors import mcfar
from sarcfar.scene._inputs.discovery import find_sources
from sarcfar.scene._io.file_access import ProgressCallback
from sarcfar.scene._jobs.executors import get_tile_thread_count
from sarcfar.scene._jobs.workers import SceneFailure, TaskRunner, are_small_images, check_outputs, should_fork
from sarcfar.scene._scene import Channel, Scene
from sarcfar.scene._search.options import Options
from sarcfar.scene._writers import masks, quicklook

_STRIP_PIXELS = 1 << 23
_MAX_CONCURRENT_FILES = 16


class _Strip(NamedTuple):
    """Full-width rows of a scene's mask (0 or 255), and of its first band if an overlay is requested."""

    window: Window
    mask: np.ndarray
    image: np.ndarray | None


def write_mcfar_masks(
    inputs: Iterable[StrPath],
    output: StrPath,
    options: Options,
    *,
    overlay: bool = False,
    device: str = "cpu",
    progress: Callable[[float, float], None] = lambda completed, total: None,
    **settings: Any,
) -> Iterator[SceneFailure | None]:
    """Write each input's mask, and yield None on success or its `SceneFailure`.

    `output` is a PNG or TIFF path for a single input, or else a directory. `options` control how inputs are
    read. `settings` are passed to `sarcfar.mcfar` and must include its window sizes and radii. With several
    bands, the mask is the union of the bands' masks.
    """
    device = devices.choose_device(device)
    sources = find_sources(inputs)
    mask_candidates = masks.get_mask_candidates(output, [source.path for source in sources])
    overlay_paths = [_get_overlay_path(candidates[0]) for candidates in mask_candidates if overlay]
    check_outputs([*(path for candidates in mask_candidates for path in candidates), *overlay_paths], sources)
    # Validate `settings` once instead of per file. Compile the kernels on another thread, so that this one
    # can receive SIGINT.
    with ThreadPoolExecutor(1) as compiler:
        compiler.submit(mcfar, np.ones((1, 1), np.uint8), **settings).result()

    def write_source_mask(index: int) -> None:
        scene = options.open(sources[index], as_picture=True)
        strips: Iterable[_Strip] = _compute_strips(scene, device, settings, overlay, runner.raise_if_stopped)
        if overlay:
            strips = list(strips)
        blocks = ((strip.window, strip.mask) for strip in strips)
        masks.write_mask(
            masks.choose_mask_path(mask_candidates[index], scene),
            scene,
            blocks,
            thread_count=get_tile_thread_count(),
        )
        if overlay:
            pictures.write_picture(overlay_paths[index], _render_overlay(list(strips)))

    runner = TaskRunner(sources, write_source_mask)
    worker_count = min(get_threads(), _MAX_CONCURRENT_FILES)
    fork = device == "cpu" and should_fork(sources, worker_count)
    with runner.run_tasks(
        range(len(sources)), worker_count if fork or are_small_images(sources) else 1, fork
    ) as outcomes:
        for completed_count, outcome in enumerate(outcomes, 1):
            progress(completed_count, len(sources))
            yield outcome


def _compute_strips(
    scene: Scene, device: str, settings: dict[str, Any], overlay: bool, on_step: ProgressCallback
) -> Iterator[_Strip]:
    if overlay and Window.from_shape(scene.shape).size > pictures.MAX_PIXELS:
        raise ValueError(
            f"`overlay` supports at most {pictures.MAX_PIXELS:,} pixels, got shape {scene.shape}"
        )
    halo = settings["guard"] + settings["train"] + 2 * (settings["open_radius"] + settings["close_radius"])
    strip_height = max(_STRIP_PIXELS // scene.shape[1], 4 * halo)
    strips = tiles.split_into_tiles(
        scene.shape, (strip_height, scene.shape[1]), (halo, 0), (masks.TILE_SIZE, 1)
    )
    for strip in strips:
        on_step()
        band_masks, image = [], None
        for channel, patch in zip(
            scene.channels, scene.read(strip.outer, reuse=len(strips) > 1), strict=True
        ):
            pixels, valid = (None if array is None else devices.to_device(array, device) for array in patch)
            mask = mcfar(pixels, valid=valid, scale=channel.scale, nodata=channel.nodata, **settings)
            band_masks.append(devices.to_host(mask)[strip.inner.slices])
            if overlay and image is None:
                image = _crop_for_display(channel, patch, strip)
        union = functools.reduce(np.logical_or, band_masks).view(np.uint8)
        union *= 255
        yield _Strip(strip.core, union, image)
    scene.check(on_step)


def _crop_for_display(
    channel: Channel, patch: tuple[np.ndarray, np.ndarray | None], strip: Tile
) -> np.ndarray:
    """Return the strip's core for display: 8-bit pixels unchanged, other types as power."""
    band = channel.to_band(patch, strip.inner)
    return band.pixels.copy() if band.pixels.dtype == np.uint8 else band.power((1, 1))


def _render_overlay(strips: list[_Strip]) -> np.ndarray:
    image = np.vstack([strip.image for strip in strips if strip.image is not None])
    mask = np.vstack([strip.mask for strip in strips]) > 0
    return quicklook.draw_overlay(image if image.dtype == np.uint8 else quicklook.to_grey(image), mask)


def _get_overlay_path(mask_path: Path) -> Path:
    return mask_path.with_name(f"{mask_path.stem.removesuffix('_mask')}_overlay.png")
