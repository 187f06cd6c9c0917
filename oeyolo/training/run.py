"""A training run, epoch by epoch."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from oeyolo import _checkpoint as checkpoint
from oeyolo._evaluation.evaluate import format_metrics, match_predictions
from oeyolo._evaluation.metrics import Matches
from oeyolo._predict.detector import Detector
from oeyolo.model import build_seeded_network
from oeyolo.training import initialization, plots
from oeyolo.training.augmentation.pipeline import Batch, render_batch
from oeyolo.training.batches import BatchLoader, draw_resolutions
from oeyolo.training.loss import PARTS
from oeyolo.training.process_group import ProcessGroup
from oeyolo.training.run_directory import History, RunDirectory
from oeyolo.training.settings import Settings
from oeyolo.training.step import TrainingStep

_REPORT_SECONDS = 1.0
_PLOT_SECONDS = 60.0
_MIN_IMAGES_FOR_STATISTICS = 500
"""Fine-tuning on fewer images keeps BatchNorm's statistics. Re-estimating them from 24 costs 8 AP50."""


class DivergedError(ValueError):
    """The loss or the weights stopped being finite."""


class Callbacks(NamedTuple):
    """How a run reports, as `train` describes."""

    log: Callable[[str], object] | None = None
    progress: Callable[[int, int, str], object] | None = None
    on_epoch: Callable[[dict[str, float]], object] | None = None


class Run:
    """Reads and checks the data, restores the directory's state if there is one, and continues training."""

    def __init__(
        self,
        settings: Settings,
        directory: RunDirectory,
        group: ProcessGroup,
        callbacks: Callbacks,
        body: nn.Module | None = None,
    ) -> None:
        if settings.batch % group.size:
            raise ValueError(f"batch {settings.batch} does not divide among {group.size} processes")
        self.settings, self.directory, self.group, self.body = settings, directory, group, body
        self.callbacks = callbacks if group.rank == 0 else Callbacks()
        self.dataset = initialization.open_training_data(settings)
        self.history: History = []
        saved = None
        if directory.state.exists():
            saved, self.spec, self.history = directory.read_state()
            initialization.check_resumable(self.spec, self.dataset, settings, directory)
            network = build_seeded_network(self.spec.architecture, settings.seed, body)
            network.head.anchors.copy_(saved["network.head.anchors"])  # before the loss is made from them
        else:
            network, self.spec = initialization.initialize_network(self.dataset, settings, body)
        store = initialization.open_sample_store(self.dataset, self.spec, settings)
        self.loader = BatchLoader(store, settings, group.device, rank=group.rank, world_size=group.size)
        if settings.freeze_statistics is None:
            is_small = len(store.samples) < _MIN_IMAGES_FOR_STATISTICS
            freezes = bool(settings.weights) and settings.recipe != "paper" and is_small
            settings = dataclasses.replace(settings, freeze_statistics=freezes)
        self.training_step = TrainingStep(
            network,
            self.spec,
            settings,
            group.device,
            self.loader.steps_per_epoch,
            distributed=group.size > 1,
        )
        if saved:
            directory.restore_state(saved, self.training_step.get_state())
        self._saved_epochs = len(self.history)
        self._matches: Matches | None = None
        self._last_report_time = self._last_plot_time = time.perf_counter()

    def train_epochs(self) -> None:
        settings, steps_per_epoch, is_main = self.settings, self.loader.steps_per_epoch, self.group.rank == 0
        self.group.wait_for_all()  # every rank has read the directory before rank 0 writes to it
        if is_main:
            self._start_run()
        steps = range(len(self.history) * steps_per_epoch, settings.epochs * steps_per_epoch)
        with closing(self.loader.stream_batches(steps)) as stream:
            # Only rank 0 has the validation metrics, so it decides for all ranks.
            while not self.group.reduce_mean(
                torch.tensor(float(is_main and self._is_finished()), device=self.group.device)
            ):
                start_time = time.perf_counter()
                row = self._train_epoch(stream)
                self.history.append(row)
                if is_main:
                    self._end_epoch(row, start_time)
        if is_main:
            self._write_plots()
        self.group.wait_for_all()

    def _start_run(self) -> None:
        self.directory.initialize_run(self.settings, self.dataset)
        self.directory.write_results(self.history)
        self._log_line(initialization.describe_dataset(self.dataset))
        for scaling in self.spec.scalings:
            self._log_line(f"pixels of over 8 bits are read as {scaling.scale}, white at {scaling.white:.4g}")
        resumed = f", resuming after epoch {len(self.history)}" if self.history else ""
        step_count = self.loader.steps_per_epoch
        self._log_line(f"{self.settings.model} on {self.group.device}, {step_count} steps an epoch{resumed}")
        if self.group.device.type == "cuda" and not self.loader.pool:
            self._log_line(
                "the training images exceed device_cache_gb, so each batch is uploaded from the host"
            )
        batch = self.loader[0]
        images = render_batch(batch, self.spec, self.settings)
        plots.plot_batch(
            self.directory.path / "batch.png", images, batch.targets, has_mask=self.spec.architecture.mcfar
        )

    def _train_epoch(self, stream: Iterator[Batch]) -> dict[str, float]:
        training_step, settings, steps_per_epoch = (
            self.training_step,
            self.settings,
            self.loader.steps_per_epoch,
        )
        epoch, start_time = len(self.history) + 1, time.perf_counter()
        training_step.losses.zero_()
        for completed, step in enumerate(range((epoch - 1) * steps_per_epoch, epoch * steps_per_epoch), 1):
            training_step.run_batch(next(stream), step)
            if (now := time.perf_counter()) > self._last_report_time + _REPORT_SECONDS:
                self._last_report_time, loss = now, training_step.losses.sum().item() / completed
                if not math.isfinite(loss) and self.group.size == 1:  # a group must stop together
                    break
                rate = completed * settings.batch / (time.perf_counter() - start_time)
                if self.callbacks.progress:
                    self.callbacks.progress(
                        step + 1, settings.epochs * steps_per_epoch, self._format_status(epoch, loss, rate)
                    )
        training_step.losses.copy_(self.group.reduce_mean(training_step.losses))
        if not training_step.is_finite():
            kept = (
                f"{self.directory.path} keeps epoch {self._saved_epochs}"
                if self._saved_epochs
                else "none was saved"
            )
            raise DivergedError(
                f"the loss is not finite in epoch {epoch} ({kept}); start again with a lower lr"
            )
        return {
            "epoch": epoch,
            **dict(zip(PARTS, (training_step.losses / steps_per_epoch).tolist(), strict=True)),
            "lr": float(training_step.schedule.rates[step, 0]),
            "images_per_s": steps_per_epoch * settings.batch / (time.perf_counter() - start_time),
        }

    def _end_epoch(self, row: dict[str, float], start_time: float) -> None:
        settings, epoch = self.settings, len(self.history)
        validates, saves = (
            epoch % n == 0 or epoch == settings.epochs for n in (settings.val_every, settings.save_every)
        )
        if validates:
            self._validate_epoch(row)
            saves = saves or self._is_finished()
        row["seconds"] = time.perf_counter() - start_time + (self.history[-2]["seconds"] if epoch > 1 else 0)
        # The state is saved last: an epoch interrupted before this is repeated, and gives the same weights.
        if saves:
            self.directory.save_state(self.training_step.get_state(), self.spec, self.history)
            self._saved_epochs = epoch
        if validates or saves:
            status = self._format_status(epoch, sum(row[part] for part in PARTS), row["images_per_s"])
            self._log_line(f"{status}  {format_metrics(row)}" if validates else status)
            if time.perf_counter() > self._last_plot_time + _PLOT_SECONDS:
                self._write_plots()
        if epoch < settings.epochs and self._is_finished():
            self._log_line(f"stopped, since no epoch in the last {settings.patience} was the best")
        if self.callbacks.on_epoch:
            self.callbacks.on_epoch(dict(row))

    def _is_finished(self) -> bool:
        """Return whether the last epoch is complete, or early stopping has triggered at a validation."""
        if len(self.history) >= self.settings.epochs:
            return True
        validated = [row for row in self.history if "ap50" in row]
        if not self.settings.patience or not validated:
            return False
        return validated[-1]["epoch"] - max(validated, key=compute_fitness)["epoch"] >= self.settings.patience

    def _format_status(self, epoch: int, loss: float, rate: float) -> str:
        return f"epoch {epoch}/{self.settings.epochs}  loss {loss:.4f}  {rate:.0f} images/s"

    def _log_line(self, line: str) -> None:
        if self.callbacks.log:
            self.callbacks.log(line)

    def _validate_epoch(self, row: dict[str, float]) -> None:
        average = self.training_step.average
        matches = self._evaluate_detector(Detector.of(average, self.spec, self.group.device))
        spec = dataclasses.replace(self.spec, threshold=matches.find_best_threshold() or self.spec.threshold)
        row |= matches.compute_summary(spec.threshold)
        checkpoint.save_weights(self.directory.last, average, spec)
        if compute_fitness(row) >= max(
            compute_fitness(earlier) for earlier in self.history if "ap50" in earlier
        ):
            checkpoint.save_weights(self.directory.best, average, spec)
            self._matches = matches

    def _evaluate_detector(self, detector: Detector) -> Matches:
        """Degrade as many images as training does, or the least adapted epoch would score best."""
        samples = self.dataset.splits["val"]
        resolutions = draw_resolutions(len(samples), self.settings.degrade, np.random.default_rng(0))
        return match_predictions(detector, samples, self.spec.names, resolution=resolutions)

    def _write_plots(self) -> None:
        plots.plot_history(self.directory.path / "loss.png", self.history)
        if self._matches is None and self.directory.best.exists():
            best = checkpoint.load_weights(self.directory.best, self.body)
            self._matches = self._evaluate_detector(Detector.of(*best, self.group.device))
        if self._matches is not None:
            plots.plot_precision_recall(self.directory.path / "precision-recall.png", self._matches)
        self._last_plot_time = time.perf_counter()


def compute_fitness(row: dict[str, float]) -> float:
    """Return the metric by which the best epoch is chosen."""
    return 0.1 * row["ap50"] + 0.9 * row["ap50_95"]
