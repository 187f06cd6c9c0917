"""Learning rates, gradient accumulation and the moving average's decay, for every step of a run."""

from typing import NamedTuple

import numpy as np

from oeyolo.training.settings import Settings

MAX_STEPS = 10_000_000


class Schedule(NamedTuple):
    rates: np.ndarray
    """(steps, 3): the learning rate of weights, that of biases, and the step of the moving average."""
    updates: np.ndarray
    """(steps,) bool: the summed gradients are applied after this step; always so at an epoch's end."""


def count_accumulated_batches(settings: Settings) -> int:
    """Return how many batches make one update."""
    return max(1, round(settings.nominal_batch / settings.batch))


def build_schedule(settings: Settings, steps_per_epoch: int) -> Schedule:
    """Return a linear warm-up and a cosine decay, which in the paper's recipe changes once per epoch."""
    if settings.epochs * steps_per_epoch > MAX_STEPS:
        raise ValueError(
            f"{settings.epochs:,} epochs of {steps_per_epoch:,} steps are over {MAX_STEPS:,} steps"
        )
    is_paper = settings.recipe == "paper"
    steps = np.arange(settings.epochs * steps_per_epoch)
    progress = steps // steps_per_epoch / settings.epochs if is_paper else steps / len(steps)
    rate = settings.lr * (settings.final_lr + (1 - settings.final_lr) * (1 + np.cos(np.pi * progress)) / 2)
    if is_paper and settings.warmup_steps:
        warmup = np.minimum(steps / max(settings.warmup_steps, 3 * steps_per_epoch), 1)
    else:
        warmup = np.minimum((steps + 1) / max(1, min(settings.warmup_steps, len(steps) // 5)), 1)

    updates, accumulated = np.zeros(len(steps), bool), 0
    for step, required in enumerate(np.rint(1 + warmup * (count_accumulated_batches(settings) - 1)).tolist()):
        accumulated += 1
        if accumulated >= required or (step + 1) % steps_per_epoch == 0:
            updates[step], accumulated = True, 0
    update_counts = np.maximum(updates.cumsum(), 1)
    # The default averages over about the last twentieth of the updates so far, however long the run.
    average = 1 - 0.9999 * -np.expm1(-update_counts / 2000) if is_paper else 20 / (update_counts + 19)
    return Schedule(
        np.column_stack([rate * warmup, rate * warmup + is_paper * 0.1 * (1 - warmup), average]), updates
    )
