"""One training step, and the state that it updates."""

import copy
from collections import deque
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from oeyolo._spec import Spec
from oeyolo.model import Network
from oeyolo.training import schedule
from oeyolo.training.augmentation.pipeline import Batch, render_batch
from oeyolo.training.graphs import EagerExecutor, GraphExecutor
from oeyolo.training.loss import PARTS, loss_for
from oeyolo.training.optimizer import Optimizer
from oeyolo.training.settings import Settings
from oeyolo.training.targets import Targets

_MAX_STEPS_IN_FLIGHT = 4


class TrainingStep:
    """Trains `network` in place, and keeps the moving average of its weights in `average`.

    A step reads nothing back from the device. Its loss is added to `losses`. It runs as CUDA graphs where
    possible, unless `graphs` selects the executor.
    """

    def __init__(
        self,
        network: Network,
        spec: Spec,
        settings: Settings,
        device: torch.device,
        steps_per_epoch: int,
        *,
        distributed: bool = False,
        graphs: type[GraphExecutor | EagerExecutor] | None = None,
    ) -> None:
        self.spec, self.settings, self.device = spec, settings, device
        self.network = network.place(device).train()
        if settings.freeze:
            network.body.requires_grad_(False).eval()
        self.average = copy.deepcopy(network).eval().requires_grad_(False)
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                if settings.recipe != "paper":
                    # The weights' moving average smooths the statistics too. BatchNorm's slow average would
                    # keep their initial values for hundreds of steps, which ruins a short run.
                    module.momentum = 1.0
                if settings.freeze_statistics:
                    module.eval()
        self.schedule = schedule.build_schedule(settings, steps_per_epoch)
        self.losses = torch.zeros(len(PARTS), device=device)

        on_cuda = device.type == "cuda"
        self._amp = on_cuda and torch.cuda.is_bf16_supported(False) if settings.amp is None else settings.amp
        self.optimizer = Optimizer(network, settings, torch.bfloat16 if self._amp else torch.float32)
        self._loss = loss_for(network.head, spec.imgsz, settings.assignment, pool_levels=settings.pool_levels)
        self._rates = torch.tensor(self.schedule.rates, dtype=torch.float32, device=device)
        self._forward = nn.parallel.DistributedDataParallel(network) if distributed else network
        self._live, self._averaged = (
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (network, self.average)
        )
        self._in_flight: deque[torch.cuda.Event] = deque()
        if graphs is None:
            graphs = GraphExecutor if on_cuda and settings.graphs and not distributed else EagerExecutor
        self._batch_graphs, self._update_graphs = graphs(device), graphs(device)

    def run_batch(self, batch: Batch, step_index: int) -> None:
        """Train on a batch that is on the device, as step `step_index` of the run."""
        self._batch_graphs.run_action(self._process_batch, *batch.to_tensors())
        self.update_weights(step_index)

    def compute_gradients(self, images: Tensor, targets: Targets) -> None:
        """Add the gradient of the loss on augmented network input to the optimiser's sums."""
        autocast = (
            torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if self._amp else None
        )
        with autocast or nullcontext():
            maps = self._forward(images)
        parts = self._loss(maps, targets)
        (parts.sum() * self.settings.batch).backward()
        self.optimizer.accumulate_gradients()
        self.losses += parts.detach()

    def update_weights(self, step_index: int) -> None:
        """Update the weights, if the schedule has an update after step `step_index`."""
        if self.schedule.updates[step_index]:
            self._update_graphs.run_action(self._apply_update, self._rates[step_index])
        if self.device.type == "cuda":
            # Keeps the host a few steps ahead, not hundreds, each holding pinned memory.
            self._in_flight.append(torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)))
            if len(self._in_flight) > _MAX_STEPS_IN_FLIGHT:
                self._in_flight.popleft().synchronize()

    def get_state(self) -> dict[str, Tensor]:
        """Return everything that a step changes. Copy into these tensors to restore it."""
        groups = {"network": self.network.state_dict(), "average": self.average.state_dict()}
        groups["optimizer"] = self.optimizer.state
        return {
            f"{group}.{name}": tensor for group, state in groups.items() for name, tensor in state.items()
        }

    def is_finite(self) -> bool:
        """Return whether the losses and the weights are all finite. This synchronizes."""
        return bool(torch.stack(torch._foreach_norm([self.losses, *self._live], 1)).isfinite().all())

    def _process_batch(self, *tensors: Tensor) -> None:
        batch = Batch.from_tensors(tensors)
        self.compute_gradients(render_batch(batch, self.spec, self.settings), batch.targets)

    def _apply_update(self, rates: Tensor) -> None:
        rate, bias_rate, average_weight = rates.unbind()
        self.optimizer.apply_gradients(rate, bias_rate)
        if self.device.type == "cpu" and isinstance(self._update_graphs, EagerExecutor):
            torch._foreach_lerp_(self._averaged, self._live, average_weight.item())
            return
        differences = torch._foreach_sub(self._live, self._averaged)  # lerp would read its weight back
        torch._foreach_mul_(differences, average_weight)
        torch._foreach_add_(self._averaged, differences)
