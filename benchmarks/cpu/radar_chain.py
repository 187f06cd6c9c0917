"""Time clutter maps, robust means and cubes, and measure their rates, for docs/range-doppler.md.

Usage: python -m benchmarks.cpu.radar_chain
"""

import functools
import math
import time

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

import sarcfar
from benchmarks import report
from benchmarks.cpu.radar_speed import GUARD, PFA, TRAIN, measure_median_seconds

RADIUS, INNER, OUTER = GUARD + TRAIN, 2 * GUARD + 1, 2 * (GUARD + TRAIN) + 1
SETTINGS = {"scale": "power", "looks": 1, "pfa": PFA, "guard": GUARD, "train": TRAIN, "wrap": True}


def build_clutter_map_calls(rng):
    frame, clutter_map = rng.standard_exponential((512, 256), "float32"), sarcfar.ClutterMap(scale="power")
    levels, scratch = frame.copy(), frame.copy()

    def run_numpy():
        mask = frame > np.multiply(levels, 20, out=scratch)
        np.add(levels, np.multiply(np.subtract(frame, levels, out=scratch), 0.1, out=scratch), out=levels)
        return mask

    def run_opencv():
        mask = cv2.compare(frame, np.multiply(levels, 20, out=scratch), cv2.CMP_GT)
        cv2.accumulateWeighted(frame, levels, 0.1)
        return mask

    return functools.partial(clutter_map.detect_frame, frame), {"NumPy": run_numpy, "OpenCV": run_opencv}


def build_robust_calls(rng, method):
    maps, cells = rng.standard_exponential((4, 256, 128), "float32"), OUTER**2 - INNER**2
    maps[:, ::50, ::50] += 100
    factor, stop = sarcfar.multiplier(PFA, cells, method=method), cells * 3 // 4
    footprint = np.pad(np.zeros((INNER, INNER), bool), TRAIN, constant_values=True)

    def run_numpy_sort(power):
        rings = sliding_window_view(np.pad(power, RADIUS, "wrap"), footprint.shape)[..., footprint]
        return power > factor * np.sort(np.ascontiguousarray(rings))[..., :stop].mean(axis=-1)

    def run_scipy(power):
        logs = np.log(power)
        outer, inner = (
            ndimage.uniform_filter(logs, n, mode="wrap") * (n * n / cells) for n in (OUTER, INNER)
        )
        return logs > outer - inner + math.log(factor)

    def run_opencv(power):
        logs = cv2.copyMakeBorder(np.log(power), *[RADIUS] * 4, cv2.BORDER_WRAP)
        outer, inner = (cv2.boxFilter(logs, -1, (n, n), normalize=False) for n in (OUTER, INNER))
        mask = logs > cv2.addWeighted(outer, 1 / cells, inner, -1 / cells, math.log(factor))
        return mask[RADIUS:-RADIUS, RADIUS:-RADIUS]

    scripts = {"NumPy": run_numpy_sort} if method == "tm" else {"SciPy": run_scipy, "OpenCV": run_opencv}
    scripts = {
        name: lambda run=run: np.array([run(power) for power in maps]) for name, run in scripts.items()
    }
    run_sarcfar = functools.partial(sarcfar.cfar, maps, method=method, **SETTINGS)
    assert all(np.array_equal(script(), run_sarcfar()) for script in scripts.values())
    return run_sarcfar, scripts


def build_cube_calls(rng):
    cube, cells = rng.standard_exponential((256, 128, 16), "float32"), OUTER**3 - INNER**3
    cube[::50, ::50, 3] += 100

    def run_scipy():
        outer, inner = (ndimage.uniform_filter(cube, n, mode="wrap") * n**3 for n in (OUTER, INNER))
        index = np.argwhere(cube > (PFA ** (-1 / cells) - 1) * (outer - inner))
        neighbours = (index[:, None] + np.argwhere(np.ones((3, 3, 3))) - 1) % cube.shape
        return index[cube[*neighbours.T].argmax(axis=0) == 13]

    run_sarcfar = functools.partial(sarcfar.peaks, cube, axes=(0, 1, 2), **SETTINGS)
    assert sorted(run_sarcfar().index.tolist()) == run_scipy().tolist()
    return run_sarcfar, {"SciPy": run_scipy}


def measure_speed_rows():
    rng = np.random.default_rng(0)
    cases = {
        "`ClutterMap`, a frame of 512 × 256": build_clutter_map_calls(rng),
        '`method="tm"`, 4 maps of 256 × 128': build_robust_calls(rng, "tm"),
        '`method="log"`, the same': build_robust_calls(rng, "log"),
        "three axes, 256 × 128 × 16, to peaks": build_cube_calls(rng),
    }
    for name, (run_sarcfar, scripts) in cases.items():
        times = measure_median_seconds({"sarcfar": run_sarcfar} | scripts, 0.6, time.process_time)
        sarcfar_time = times.pop("sarcfar")
        comparisons = (
            f"{key} {value * 1e3:.3g} ms ({value / sarcfar_time:.1f}×)" for key, value in times.items()
        )
        yield [name, f"{sarcfar_time * 1e3:.3g} ms", ", ".join(comparisons)]


def measure_rate_rows(pfa=1e-4):
    """Yield the false-alarm rate over `pfa` in 4 million cells of noise, with the default `looks`."""
    shape = 8, 128, 128, 32
    samples = np.random.default_rng(0).standard_normal((*shape, 2), "float32").view("complex64")[..., 0]
    taper = math.prod(np.hanning(grid.size + 1)[grid] for grid in np.ix_(*map(np.arange, shape[1:])))
    spectra = samples, np.fft.fftn(samples * taper.astype("float32"), axes=(1, 2, 3))
    for method in ("ca", "tm", "log"):
        settings = {"pfa": pfa, "guard": 2, "train": 2, "wrap": True, "method": method}
        rates = (
            sarcfar.cfar(x, axes=axes, **settings).mean() for axes in ((1, 2), (1, 2, 3)) for x in spectra
        )
        yield [f'`"{method}"`', *(f"{rate / pfa:.2f}" for rate in rates)]


if __name__ == "__main__":
    sarcfar.set_threads(1)
    cv2.setNumThreads(1)
    rate_columns = [f"{axes} axes, {taper}" for axes in ("two", "three") for taper in ("no taper", "Hann")]
    blocks = {
        "chain": report.format_markdown_table(["sarcfar", "scripts"], list(measure_speed_rows())),
        "rates": report.format_markdown_table(rate_columns, list(measure_rate_rows())),
    }
    print(*blocks.values())
    page = report.ROOT / "docs" / "range-doppler.md"
    page.write_text(report.fill_page(page.read_text(), blocks))
