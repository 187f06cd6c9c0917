"""Find the sliding-window kernel's best shape on this GPU, for each kind of image.

Usage: python -m benchmarks.gpu.sweep OUT [--image-type TYPE ...] [--profile]

Each shape must give the CPU's mask before it is timed, with events, over replays of a graph. The fastest go
to OUT/sliding_window_configs.json, which can replace the one in sarcfar/_core/cuda/.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
from pathlib import Path
from unittest import mock

import cupy

import sarcfar
from benchmarks.gpu.images import (
    GRAPH_CALLS,
    IS_DRY_RUN,
    SCENES,
    capture_graph,
    create_scattered_gaps_mask,
    simulate_sea,
)
from sarcfar._base.files import create_atomic_path
from sarcfar._core.cuda import backend, device, sliding_window
from sarcfar._core.cuda.sliding_window import LaunchConfig

SHAPES = [LaunchConfig(16, turns, blocks) for turns, blocks in itertools.product((1, 2), (3, 2, 1))]
SHAPES += [LaunchConfig(8, turns, blocks) for turns, blocks in itertools.product((1, 2), (5, 3))]
IMAGE_TYPES = list(sliding_window.load_tuned_configs("any"))
FLOAT_MISMATCH_FRACTION = 1e-5
"""The fraction of pixels by which masks of floats may differ from the CPU's, near their thresholds."""


@contextlib.contextmanager
def force_shape(image_type, shape):
    """Calls use this shape, or with None the general kernel."""
    name, replacement = ("load_tuned_configs", {image_type: shape}) if shape else ("plan_launch", None)
    backend._plan_sliding_window.cache_clear()
    with mock.patch.object(sliding_window, name, return_value=replacement):
        yield
    backend._plan_sliding_window.cache_clear()


def measure_device_seconds(call):
    graph, start, end, times = capture_graph(call), cupy.cuda.Event(), cupy.cuda.Event(), []
    for _ in range(1 if IS_DRY_RUN else 21):
        start.record()
        graph.launch()
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end) / 1000 / GRAPH_CALLS)
    return statistics.median(times)


def sweep_shapes(image_type):
    """Yield each shape that gives the CPU's mask, with its Gpx/s; None is the general kernel."""
    host, host_valid = (
        simulate_sea(SCENES, image_type.split()[0]),
        create_scattered_gaps_mask(SCENES) if "gaps" in image_type else None,
    )
    mcfar = functools.partial(sarcfar.mcfar, scale="amplitude", pfa=0.3)  # so that much of the mask is set
    expected = cupy.asarray(mcfar(host, valid=host_valid))
    image, valid = cupy.asarray(host), None if host_valid is None else cupy.asarray(host_valid)
    out = cupy.empty(host.shape, bool)
    call = functools.partial(mcfar, image, valid=valid, out=out)
    max_mismatch_count = FLOAT_MISMATCH_FRACTION * host.size if host.dtype.kind == "f" else 0
    for shape in [*(SHAPES[::9] if IS_DRY_RUN else SHAPES), None]:
        with force_shape(image_type, shape):
            out[...] = ~expected
            if (mismatch_count := int((call() != expected).sum())) > max_mismatch_count:
                raise SystemExit(f"{image_type}, {shape}: {mismatch_count} pixels differ from the CPU's mask")
            yield shape, host.size / measure_device_seconds(call) / 1e9


def store_shape(path, image_type, shape):
    source = path if path.exists() else Path(sliding_window.__file__).with_name("sliding_window_configs.json")
    tables = json.loads(source.read_text())
    tables.setdefault(device.get_device(0).gpu.architecture, {})[image_type] = shape._asdict()
    with create_atomic_path(path) as temporary_path:
        temporary_path.write_text(json.dumps(tables, indent=2) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--image-type", nargs="+", choices=IMAGE_TYPES, default=IMAGE_TYPES)
    parser.add_argument(
        "--profile", action="store_true", help="only launch three kernels once, for a profiler"
    )
    options = parser.parse_args()
    if options.profile:
        bytes_, floats = (cupy.asarray(simulate_sea(SCENES, dtype)) for dtype in ("uint8", "float32"))
        sarcfar.mcfar(bytes_), sarcfar.mcfar(floats, scale="amplitude"), sarcfar.integral_image(bytes_)
        cupy.cuda.runtime.deviceSynchronize()
        return
    for image_type in options.image_type:
        best_rate = 0
        for shape, rate in sweep_shapes(image_type):
            print(f"{image_type}, {shape or 'the general kernel'}: {rate:.0f} Gpx/s", flush=True)
            if shape and rate > best_rate:
                best_rate = rate
                store_shape(options.out / "sliding_window_configs.json", image_type, shape)


if __name__ == "__main__":
    main()
