"""Time clutter estimation, range profiles and range-Doppler maps, for the table in docs/range-doppler.md.

Usage: python -m benchmarks.cpu.radar_speed
"""

import functools
import time

import cv2
import numpy as np
from scipy import ndimage

import sarcfar
from benchmarks import report
from sarcfar import simulate

PFA, GUARD, TRAIN = 1e-5, 2, 4
PROFILE_GUARD, PROFILE_TRAIN = 4, 16


def measure_median_seconds(calls, duration=0.25, clock=time.perf_counter):
    """Each call's median time. Calls are interleaved, so that load spikes affect all equally."""
    times = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(3):
        for name, call in calls.items():
            end = time.perf_counter() + duration / 3
            while time.perf_counter() < end:
                start = clock()
                call()
                times[name].append(clock() - start)
    return {name: np.median(samples) for name, samples in times.items()}


def build_profile_baselines(power):
    """CA-CFAR along rows, with no care for the ends."""
    inner, outer = 2 * PROFILE_GUARD + 1, 2 * (PROFILE_GUARD + PROFILE_TRAIN) + 1
    factor = np.float32(PFA ** (-1 / (outer - inner)) - 1)
    weights = np.pad(np.zeros(inner, "float32"), PROFILE_TRAIN, constant_values=factor)
    thresholds, mask = np.empty_like(power), np.empty(power.shape, "uint8")

    def run_numpy():
        sums = np.pad(power, ((0, 0), (outer // 2 + 1, outer // 2))).cumsum(axis=1)
        sides = sums[:, PROFILE_TRAIN:] - sums[:, :-PROFILE_TRAIN]
        return power > factor * (sides[:, : power.shape[1]] + sides[:, -power.shape[1] :])

    def run_scipy():
        boxes = [ndimage.uniform_filter1d(power, side) * (factor * side) for side in (outer, inner)]
        return power > boxes[0] - boxes[1]

    def run_opencv():
        return cv2.compare(power, cv2.filter2D(power, -1, weights[None], thresholds), cv2.CMP_GT, mask)

    return {"NumPy": run_numpy, "SciPy": run_scipy, "OpenCV": run_opencv}


def build_map_baselines(power):
    """CA-CFAR on maps that wrap both ways, and the flagged cells that are the greatest of 3 x 3."""
    radius = GUARD + TRAIN
    inner, outer = 2 * GUARD + 1, 2 * radius + 1
    factor = PFA ** (-1 / (outer**2 - inner**2)) - 1

    def run_scipy():
        boxes = [
            ndimage.uniform_filter(power, (1, n, n), mode="wrap") * (factor * n * n) for n in (outer, inner)
        ]
        local_maxima = ndimage.maximum_filter(power, (1, 3, 3), mode="wrap")
        return np.argwhere((power > boxes[0] - boxes[1]) & (power == local_maxima))

    def run_opencv():
        indices = []
        for index, power_map in enumerate(power):
            padded = cv2.copyMakeBorder(power_map, *[radius] * 4, cv2.BORDER_WRAP)
            outer_sums, guard_sums = (
                cv2.boxFilter(padded, -1, (n, n), normalize=False) for n in (outer, inner)
            )
            flagged = (padded > cv2.addWeighted(outer_sums, factor, guard_sums, -factor, 0)) & (
                padded == cv2.dilate(padded, None)
            )
            cells = np.flatnonzero(flagged[radius:-radius, radius:-radius])
            indices.append(cells + index * power_map.size)
        return np.transpose(np.unravel_index(np.concatenate(indices), power.shape))

    return {"SciPy": run_scipy, "OpenCV": run_opencv}


def measure_row(name, run_sarcfar, scripts):
    times = measure_median_seconds(
        {"given": functools.partial(run_sarcfar, looks=1), "auto": run_sarcfar} | scripts
    )
    fastest = min(scripts, key=times.get)
    cells = [f"{times[key] * 1e3:.1f} ms ({times[fastest] / times[key]:.1f}×)" for key in ("given", "auto")]
    return [name, f"{times[fastest] * 1e3:.1f} ms ({fastest})", *cells]


def measure_radar_rows():
    rng = np.random.default_rng(0)
    profiles = rng.standard_exponential((10_000, 1024), "float32")
    window = {"guard": PROFILE_GUARD, "train": PROFILE_TRAIN}
    run_sarcfar = functools.partial(sarcfar.cfar, profiles, scale="power", pfa=PFA, axes=-1, **window)
    scripts, interior = build_profile_baselines(profiles), np.s_[:, 20:-20]
    for script in scripts.values():
        assert ((script()[interior] != 0) != run_sarcfar(looks=1)[interior]).sum() <= 2
    yield measure_row("10,000 profiles of 1,024 cells, to a mask", run_sarcfar, scripts)

    maps = rng.standard_exponential((64, 256, 128), "float32")
    maps.reshape(-1)[rng.integers(maps.size, size=640)] += 100
    run_sarcfar = functools.partial(
        sarcfar.peaks, maps, scale="power", pfa=PFA, guard=GUARD, train=TRAIN, wrap=True
    )
    scripts = build_map_baselines(maps)
    for script in scripts.values():
        assert set(map(tuple, script())) == set(map(tuple, run_sarcfar(looks=1).index))
    yield measure_row("64 wrapped maps of 256 × 128, to peaks", run_sarcfar, scripts)


def measure_estimation_rows():
    for name, shape in (("800²", (800, 800)), ("4096²", (4096, 4096)), ("64 × 256²", (64, 256, 256))):
        power, row = simulate.clutter(shape, looks=4.4, correlated=True), [name]
        for image in (simulate.to_uint8(power), simulate.to_uint16(power), np.sqrt(power)):
            call = functools.partial(sarcfar.cfar, image, scale="amplitude")
            times = measure_median_seconds({"given": functools.partial(call, looks=4.4), "auto": call})
            row.append(f"{times['auto'] / times['given'] - 1:+.0%} of {times['given'] * 1e3:.2f} ms")
        yield row


if __name__ == "__main__":
    tables = {
        "range-doppler.md": {
            "speed": report.format_markdown_table(
                ["best script", "`looks=1`", '`looks="auto"`'], list(measure_radar_rows())
            )
        },
        "detectors.md": {
            "survey": report.format_markdown_table(
                ["uint8", "uint16", "float32"], list(measure_estimation_rows())
            )
        },
    }
    for name, blocks in tables.items():
        print(*blocks.values())
        page = report.ROOT / "docs" / name
        page.write_text(report.fill_page(page.read_text(), blocks))
