"""The run directory. Files are replaced atomically, so a killed run always leaves a resumable state."""

import csv
import dataclasses
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from oeyolo import _checkpoint as checkpoint
from oeyolo._spec import Spec
from oeyolo.data import Dataset
from oeyolo.training.loss import PARTS
from oeyolo.training.settings import (
    MCFAR_NAMES,
    NAMES,
    SINCE_FORMAT_2,
    Overrides,
    Settings,
    normalize_overrides,
)
from sarcfar.support import StrPath, write_text

FORMAT = 2
COLUMNS = ("epoch", *PARTS, "lr", "images_per_s", "seconds", "precision", "recall", "ap50", "ap50_95")

History = list[dict[str, float]]
"""A row of `COLUMNS` per epoch; an epoch without validation lacks the last four."""

_ADDED_SETTINGS: Overrides = {
    "pool_levels": False,
    "rotated_only": (),
    "freeze_statistics": False,
    "device_cache_gb": None,
}
"""Settings that older runs of either format lack, with the values that describe those runs."""
_PARTIAL_PATTERN = ".*.partial.*"
_LOCK_NAME = ".lock"


class RunDirectory:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.best = self.path / "best.safetensors"
        self.last = self.path / "last.safetensors"
        self.state = self.path / "state.safetensors"
        self.settings = self.path / "settings.json"
        self.results = self.path / "results.csv"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory against other runs. The lock is released even if the process is killed."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path}: is a file; give a directory for the run")
        existed, lock = self.path.exists(), filelock.FileLock(self.path / _LOCK_NAME, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(
                f"{self.path}: another training is using it; choose another directory"
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes the file itself, on release
                (self.path / _LOCK_NAME).unlink()
            lock.release()
            if not existed and not any(self.path.iterdir()):
                self.path.rmdir()

    def check_unused(self) -> None:
        entries = self.path.iterdir() if self.path.is_dir() else ()
        if any(entry.name != _LOCK_NAME and not entry.match(_PARTIAL_PATTERN) for entry in entries):
            remedy = ", or resume the run" if self.settings.exists() else ""
            raise FileExistsError(f"{self.path}: is not empty; choose another directory{remedy}")

    def read_settings(self, overrides: Overrides) -> Settings:
        """Return the stored settings. `overrides` may only repeat them, or give moved data's new path."""
        document = _read_json(self.settings)
        try:
            if (version := document["format"]) not in range(1, FORMAT + 1):
                raise ValueError(f"it has format {version!r} and this release reads up to {FORMAT}")
            stored = _ADDED_SETTINGS | document["settings"]
            data = stored.pop("data")
            required = NAMES - SINCE_FORMAT_2 if version == 1 else NAMES
            if missing := sorted(required - stored.keys()):  # a default may not be what the run began with
                raise KeyError(missing[0])
            settings = Settings(**stored | normalize_overrides(data, stored))
        except KeyError as error:
            raise ValueError(f"{self.settings}: the field {error} is missing") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.settings}: cannot be read ({error})") from None
        if version == 1 and self.state.exists():
            # Such a run's MCFAR came from the weights that it began with.
            mcfar = self.read_state()[1].mcfar
            settings = dataclasses.replace(
                settings, **{name: mcfar[keyword] for name, keyword in MCFAR_NAMES.items()}
            )
        for name, value in overrides.items():
            if name == "data" and _is_same_or_moved(settings.data, value):
                settings = dataclasses.replace(settings, data=value)
            elif (original := getattr(settings, name)) != value:
                raise ValueError(
                    f"{self.path}: was begun with {name} {original}, so cannot resume with {value}"
                )
        # Results are written after the state, so these are of a run whose state was deleted.
        if not self.state.exists() and self.results.exists() and self.results.read_bytes().count(b"\n") > 1:
            raise FileNotFoundError(
                f"{self.state}: is missing; fine-tune {self.best.name} in another directory"
            )
        return settings

    def initialize_run(self, settings: Settings, dataset: Dataset) -> None:
        """Record a new run's settings and splits, or check that a resumed run's splits are the same."""
        splits = {name: [sample.path.name for sample in samples] for name, samples in dataset.splits.items()}
        splits_file = self.path / "splits.json"
        if self.state.exists() and splits_file.exists() and _read_json(splits_file) != splits:
            raise ValueError(f"{splits_file}: the data set's images have changed since this run began")
        document = {"format": FORMAT, "settings": dataclasses.asdict(settings)}
        write_text(self.settings, json.dumps(document, indent=2) + "\n")
        write_text(splits_file, json.dumps(splits, indent=1) + "\n")
        for partial_file in self.path.glob(_PARTIAL_PATTERN):
            partial_file.unlink()

    def save_state(self, tensors: dict[str, Tensor], spec: Spec, history: History) -> None:
        checkpoint.write_tensors(
            self.state, tensors, checkpoint.build_metadata(spec) | {"history": json.dumps(history)}
        )
        self.write_results(history)

    def read_state(self) -> tuple[dict[str, Tensor], Spec, History]:
        tensors, metadata = checkpoint.read_tensors(self.state)
        spec = checkpoint.parse_metadata(metadata, self.state)
        if "history" not in metadata:
            raise ValueError(f"{self.state}: contains only weights, not the state of a run")
        return tensors, spec, json.loads(metadata["history"])

    def restore_state(self, saved: dict[str, Tensor], destination: dict[str, Tensor]) -> None:
        if {name: t.shape for name, t in saved.items()} != {name: t.shape for name, t in destination.items()}:
            raise ValueError(f"{self.state}: its tensor shapes do not match {self.settings.name}")
        with torch.no_grad():
            for name, tensor in destination.items():
                tensor.copy_(saved[name])

    def write_results(self, history: History) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
        write_text(self.results, text.getvalue())


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: cannot be read ({error})") from None


def _is_same_or_moved(before: Sequence[str], now: Sequence[str]) -> bool:
    """Return whether each old path resolves to its new path or no longer exists."""
    return len(before) == len(now) and all(
        not Path(old).exists() or Path(old).resolve() == Path(new).resolve()
        for old, new in zip(before, now, strict=True)
    )
