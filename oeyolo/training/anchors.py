"""Refitting anchors to a data set's boxes."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.vq import kmeans

from oeyolo.data.labels import Sample
from oeyolo.training.assignment import MIN_FIT

_TARGET_COVERAGE = 0.98
_MUTATION_COUNT = 1000
_MAX_BOX_COUNT = 20_000


def refit_anchors(anchors: np.ndarray, samples: Sequence[Sample], side: int | None, seed: int) -> np.ndarray:
    """Return anchors fitted to `samples` at a long side of `side`, or `anchors` if none cover more boxes."""
    rng = np.random.default_rng([seed, 2])
    zooms = [1 if side is None else side / max(sample.shape) for sample in samples]
    sizes = np.concatenate(
        [
            (s.boxes[:, 2:] - s.boxes[:, :2]) * z * rng.uniform(0.9, 1.1)
            for s, z in zip(samples, zooms, strict=True)
        ]
    )
    sizes = rng.permutation(sizes)[:_MAX_BOX_COUNT]
    visible, count = sizes[(sizes >= 2).any(1)], anchors.size // 2
    if len(visible) < count or compute_coverage(anchors, sizes) >= _TARGET_COVERAGE:
        return anchors
    deviation = visible.std(0).clip(min=1e-6)
    best = kmeans(visible / deviation, count, seed=rng)[0] * deviation
    best = best[np.arange(count) % len(best)]  # k-means drops empty clusters
    best_fitness = _compute_fitness(best, visible)
    for _ in range(_MUTATION_COUNT):
        mutation = (rng.random(best.shape) < 0.9) * rng.random() * rng.standard_normal(best.shape)
        trial = (best * (1 + 0.1 * mutation).clip(0.3, 3)).clip(min=2)
        if (fitness := _compute_fitness(trial, visible)) > best_fitness:
            best, best_fitness = trial, fitness
    best = best[np.argsort(best.prod(1))].reshape(anchors.shape)
    return best if compute_coverage(best, sizes) > compute_coverage(anchors, sizes) else anchors


def compute_coverage(anchors: np.ndarray, sizes: np.ndarray) -> float:
    """Return the fraction of boxes, given as widths and heights, that some anchor fits."""
    return float((_compute_best_fit(anchors, sizes) > MIN_FIT).mean())


def _compute_fitness(anchors: np.ndarray, sizes: np.ndarray) -> float:
    fit = _compute_best_fit(anchors, sizes)
    return float((fit * (fit > MIN_FIT)).mean())


def _compute_best_fit(anchors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    ratios = sizes.T[:, None] / anchors.reshape(-1, 2).T[..., None]
    return np.minimum(ratios, 1 / ratios).min(0).max(0)
