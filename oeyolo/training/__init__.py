"""Training. `train` runs it; `TrainingSet` and `loss_for` are its parts, for a custom training loop."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from oeyolo.training.dataset import TrainingSet
from oeyolo.training.initialization import resolve_settings
from oeyolo.training.loss import loss_for
from oeyolo.training.process_group import join_group
from oeyolo.training.run import Callbacks, DivergedError, Run
from oeyolo.training.run_directory import RunDirectory
from oeyolo.training.settings import Settings, normalize_overrides
from oeyolo.training.targets import Targets
from sarcfar.support import StrPath

__all__ = ["DivergedError", "Settings", "Targets", "TrainingSet", "loss_for", "train"]


def train(
    data: StrPath | Sequence[StrPath] | None,
    out: StrPath,
    *,
    resume: bool = False,
    device: str | torch.device | None = None,
    body: torch.nn.Module | None = None,
    on_epoch: Callable[[dict[str, float]], object] | None = None,
    log: Callable[[str], object] | None = None,
    progress: Callable[[int, int, str], object] | None = None,
    **settings: object,
) -> Path:
    """Train on one or several data sets, write the run directory `out`, and return the best weights' path.

    Under `torchrun`, every process calls this, and only rank 0 invokes the callbacks.

    Parameters
    ----------
    resume : bool
        Continue from the last completed epoch in `out`, or start if there is none. Settings may then be
        omitted, but not changed. If the data has moved, pass its new path.
    body : torch.nn.Module, optional
        A custom module that returns feature maps. A copy of it is trained under oeyolo-n's head.
    on_epoch : callable, optional
        Gets each epoch's row of results.csv as a dict, once that epoch is done.
    log : callable, optional
        Gets the lines that `oeyolo train` prints; pass `print` to see them.
    progress : callable, optional
        Gets the number of completed steps, the total and a status line, about once a second.
    **settings
        Fields of `Settings`. The recipe fills in the rest.

    Examples
    --------
    >>> from pathlib import Path
    >>> from sarcfar import pictures, simulate
    >>> sea = simulate.picture((64, 64), [simulate.Ship(31.5, 31.5, length_px=32, width_px=8)])
    >>> for index in range(4):
    ...     pictures.write_picture(f"chips/{index}.png", sea.image)
    ...     _ = Path(f"chips/{index}.txt").write_text("0 0.5 0.5 0.125 0.5")
    >>> train("chips", "runs/first", imgsz=64, epochs=1, batch=2).name
    'best.safetensors'
    """
    if isinstance(settings.get("model"), torch.nn.Module):
        raise ValueError("model must be a name, got a torch module; pass a custom module as body")
    directory, overrides = RunDirectory(out), normalize_overrides(data, settings)
    with join_group(device) as group, directory.acquire_lock() if group.rank == 0 else nullcontext():
        if resume and directory.settings.exists():
            resolved = directory.read_settings(overrides)
        else:
            directory.check_unused()
            if resume and "data" not in overrides:
                raise ValueError(f"{out}: holds no run to resume")
            resolved = resolve_settings(overrides, body)
        Run(resolved, directory, group, Callbacks(log, progress, on_epoch), body).train_epochs()
    return directory.best
