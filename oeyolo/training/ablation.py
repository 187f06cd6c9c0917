"""Ablation studies: variants of a model, trained with several seeds and compared by a paired bootstrap."""

import json
import multiprocessing
import signal
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch

from oeyolo._evaluation.evaluate import match_predictions
from oeyolo._evaluation.metrics import Matches
from oeyolo._predict.detector import load
from oeyolo.data import open_dataset
from oeyolo.training import train
from oeyolo.training.settings import Overrides
from sarcfar.support import StrPath, write_text

Variants = Mapping[str, Overrides]
"""The settings in which each named variant differs."""

PAPER_ABLATION: Variants = {
    "yolov7-tiny": {"model": "yolov7-tiny"},
    "mcfar": {"model": "oeyolo", "attention": False, "aff": False},
    "mcfar-attention": {"model": "oeyolo", "aff": False},
    "mcfar-aff": {"model": "oeyolo", "attention": False},
    "oeyolo": {"model": "oeyolo"},
}
_RESAMPLE_COUNT = 1000
_METRICS = ("precision", "recall", "ap50", "ap50_95")

VariantMetrics = dict[str, list[float]]
"""A variant's metrics, each by seed, and its gains, each with the two ends of its interval."""


class Comparison(TypedDict):
    split: str
    seeds: int
    variants: dict[str, VariantMetrics]


RunScore = tuple[Matches, float]
"""A run's matches on the reported split, and the score threshold that it chose on the validation split."""


def compare_variants(
    variants: Variants,
    data: Sequence[StrPath],
    out: StrPath,
    *,
    seeds: int = 3,
    split: str = "test",
    jobs: int = 1,
    device: str | None = None,
    log: Callable[[str], object] | None = None,
    **settings: Any,
) -> Comparison:
    """Train every variant with every seed, `jobs` at a time; write and return the summary.

    Each run has a directory in `out`. A second call resumes the unfinished runs and keeps the others.
    """
    if seeds < 1 or jobs < 1:
        raise ValueError(f"seeds and jobs must be 1 or more, got {seeds} and {jobs}")
    if conflicts := sorted(
        settings.keys() & {"seed", *(name for variant in variants.values() for name in variant)}
    ):
        raise ValueError(f"{conflicts[0]} is what the comparison varies, so it cannot be set")
    open_dataset(data, settings.get("split_seed", 0)).split(split)
    runs = [(name, seed) for seed in range(seeds) for name in variants]
    tasks = [
        (data, Path(out, f"{name}-seed{seed}"), split, device, {**settings, **variants[name], "seed": seed})
        for name, seed in runs
    ]
    run_scores: dict[str, list[RunScore]] = {name: [] for name in variants}
    threads = max(1, torch.get_num_threads() // jobs)
    with ProcessPoolExecutor(
        jobs, multiprocessing.get_context("spawn"), _initialize_worker, (threads,)
    ) as pool:
        results = (pool.map if jobs > 1 else map)(_train_and_score_run, *zip(*tasks, strict=True))
        for (name, seed), result in zip(runs, results, strict=True):
            run_scores[name].append(result)
            if log:
                log(
                    f"{name}, seed {seed}: "
                    f"AP50 {100 * result[0].compute_average_precision()[0]:.1f} on {split}"
                )
    summary: Comparison = {"split": split, "seeds": seeds, "variants": summarize_runs(run_scores)}
    write_text(Path(out, "comparison.json"), json.dumps(summary, indent=1) + "\n")
    return summary


def _initialize_worker(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C would only skip to the next run
    torch.set_num_threads(threads)


def _train_and_score_run(
    data: Sequence[StrPath], out: Path, split: str, device: str | None, settings: Overrides
) -> RunScore:
    detector = load(train(data, out, resume=True, device=device, **settings), device)
    dataset = open_dataset(data, detector.spec.split_seed)
    return match_predictions(detector, dataset.split(split), dataset.names), detector.spec.threshold


def summarize_runs(run_scores: Mapping[str, Sequence[RunScore]]) -> dict[str, VariantMetrics]:
    """Return each variant's metrics by seed, and its mean gain in AP over the first variant.

    A gain comes with its 95% interval from a paired bootstrap over the images, which excludes the variance
    between seeds.
    """
    image_count = len(next(iter(run_scores.values()))[0][0].object_counts)
    draws = np.random.default_rng(0).multinomial(
        image_count, np.full(image_count, 1 / image_count), _RESAMPLE_COUNT
    )
    counts = [np.ones(image_count), *draws]
    summary, baseline = {}, None
    for name, runs in run_scores.items():
        rows = [matches.compute_summary(threshold) for matches, threshold in runs]
        summary[name] = entry = {metric: [row[metric] for row in rows] for metric in _METRICS}
        means = np.mean([[matches.compute_average_precision(x) for x in counts] for matches, _ in runs], 0)
        baseline = means if baseline is None else baseline
        for metric, gains in zip(_METRICS[2:], (means - baseline).T, strict=True):
            entry[f"{metric}_gain"] = [gains[0], *np.percentile(gains[1:], [2.5, 97.5])]
    return summary


def format_comparison(summary: Comparison) -> str:
    """Return the result of `compare_variants` as a Markdown table, in percent."""
    lines = ["| Variant | P | R | AP50 | AP50:95 | Gain in AP50 | Gain in AP50:95 |", "|---" * 7 + "|"]
    for index, (name, entry) in enumerate(summary["variants"].items()):
        cells = [f"{100 * np.mean(entry[metric]):.1f}" for metric in _METRICS]
        if summary["seeds"] > 1:
            cells[2:] = (
                f"{x} ± {100 * np.std(entry[m], ddof=1):.1f}"
                for x, m in zip(cells[2:], _METRICS[2:], strict=True)
            )
        gains = (100 * np.array(entry[f"{metric}_gain"]) for metric in _METRICS[2:])
        cells += ("{:+.1f} ({:+.1f} to {:+.1f})".format(*gain) if index else "" for gain in gains)
        lines.append(f"| {' | '.join([name, *cells])} |")
    return "\n".join(lines)
