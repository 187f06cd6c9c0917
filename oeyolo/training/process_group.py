"""The processes of a run: one, or those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from oeyolo._devices import choose_device

_TIMEOUT = timedelta(hours=2)  # the other ranks wait while rank 0 validates


class ProcessGroup(NamedTuple):
    """This process's device and rank. Rank 0 validates, logs and writes."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def reduce_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over the processes, all of which must call this."""
        values = values / self.size
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def wait_for_all(self) -> None:
        self.reduce_mean(torch.zeros(1, device=self.device)).item()


@contextmanager
def join_group(device: str | torch.device | None) -> Iterator[ProcessGroup]:
    size, selected = int(os.environ.get("WORLD_SIZE", "1")), choose_device(device)
    if size > 1 and selected.type == "cuda":
        selected = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    with torch.cuda.device(selected if selected.type == "cuda" else -1):
        if size == 1:
            yield ProcessGroup(selected)
            return
        distributed.init_process_group("nccl" if selected.type == "cuda" else "gloo", timeout=_TIMEOUT)
        try:
            yield ProcessGroup(selected, distributed.get_rank(), size)
        finally:
            distributed.destroy_process_group()
