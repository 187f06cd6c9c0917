"""The optimisers. Rates are tensors and all state exists from the start, so a CUDA graph can hold a step."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.adam import adam

from oeyolo.model import Network
from oeyolo.training.schedule import count_accumulated_batches
from oeyolo.training.settings import Settings

# A Newton-Schulz step (a, b, c) takes each singular value s to a s + b s^3 + c s^5.
_BFLOAT16_COEFFICIENTS = ((3.4445, -4.7750, 2.0315),) * 5
"""Muon's original coefficients (Jordan et al., 2024), which are stable under bfloat16 rounding."""
_FLOAT32_COEFFICIENTS = ((8.0567, -23.0939, 16.7304), (3.6777, -2.7249, 0.5286), (2.742, -2.0242, 0.4503))
"""Each step maps the previous step's range as close to 1 as possible, starting from [0.009, 1.01]."""
_MUON_MOMENTUM = 0.95


class Optimizer:
    """Sums gradients and applies them: by torch's fused Adam or, for hidden convolutions, by Muon."""

    def __init__(self, network: Network, settings: Settings, precision: torch.dtype = torch.float32) -> None:
        self.settings, self.precision = settings, precision
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.sums = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self.state: dict[str, Tensor] = {}
        self._adam: dict[str, list[str]] = defaultdict(list)
        self._muon: dict[torch.Size, list[str]] = defaultdict(list)
        first = next(name for name, _ in network.named_parameters())
        for name, p in self.parameters.items():
            self.state[f"mean.{name}"] = torch.zeros_like(p)
            if settings.optimizer == "muon" and p.ndim == 4 and name.startswith("body") and name != first:
                self._muon[p.shape].append(name)
                continue
            self.state[f"square.{name}"] = torch.zeros_like(p)
            self.state[f"steps.{name}"] = p.new_zeros(())
            self._adam["weights" if p.ndim > 1 else "biases" if name.endswith("bias") else "scales"].append(
                name
            )

    def accumulate_gradients(self) -> None:
        """Move the parameters' gradients into the sums."""
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        torch._foreach_add_([self.sums[name] for name in gradients], list(gradients.values()))
        for p in self.parameters.values():
            p.grad = None

    @torch.no_grad()
    def apply_gradients(self, rate: Tensor, bias_rate: Tensor) -> None:
        """Apply the summed gradients, and clear them."""
        for group, names in self._adam.items():
            self._step_adam(names, bias_rate if group == "biases" else rate, decayed=group == "weights")
        if self._muon:
            self._step_muon(rate)
        torch._foreach_zero_(list(self.sums.values()))

    def _step_adam(self, names: list[str], rate: Tensor, *, decayed: bool) -> None:
        settings = self.settings
        coupled = settings.optimizer == "adam"
        # Coupled decay competes with a gradient that grows with the number of images in an update.
        decay = settings.weight_decay * (
            settings.batch * count_accumulated_batches(settings) / 64 if coupled else 1
        )
        means, squares, steps = (
            [self.state[f"{x}.{name}"] for name in names] for x in ("mean", "square", "steps")
        )
        adam(
            [self.parameters[name] for name in names],
            [self.sums[name] for name in names],
            means,
            squares,
            [],
            steps,
            fused=True,
            capturable=rate.is_cuda,
            decoupled_weight_decay=not coupled,
            amsgrad=False,
            beta1=settings.momentum,
            beta2=0.999,
            lr=rate,
            weight_decay=decay * decayed,
            eps=1e-8,
            maximize=False,
        )

    def _step_muon(self, rate: Tensor) -> None:
        """Nesterov momentum, orthogonalised, at the size of Adam's steps so that one rate serves both."""
        names = [name for group in self._muon.values() for name in group]
        weights, sums = ([source[name] for name in names] for source in (self.parameters, self.sums))
        means = [self.state[f"mean.{name}"] for name in names]
        torch._foreach_lerp_(means, sums, 1 - _MUON_MOMENTUM)
        torch._foreach_lerp_(sums, means, _MUON_MOMENTUM)
        updates: list[Tensor] = []
        for group in self._muon.values():
            stacked = torch.stack([self.sums[name].permute(0, 2, 3, 1) for name in group])
            matrices = orthogonalize_matrices(stacked.flatten(2).to(self.precision))
            matrices = matrices.float().mul_(rate * (0.2 * max(matrices.shape[1:]) ** 0.5))
            updates += matrices.view_as(stacked).permute(0, 1, 4, 2, 3).unbind(0)
        torch._foreach_mul_(weights, 1 - rate * self.settings.weight_decay)
        torch._foreach_sub_(weights, updates)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return (N, rows, columns) `matrices` with their singular values near 1, by Newton-Schulz steps."""
    if matrices.dtype != torch.bfloat16:
        return _orthogonalize_through_gram(matrices)
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for a, b, c in _BFLOAT16_COEFFICIENTS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _orthogonalize_through_gram(matrices: Tensor) -> Tensor:
    """A step multiplies by a polynomial of the Gram matrix, so all steps are computed on that small matrix.

    This takes half of the arithmetic, and amplifies rounding, which is acceptable in float32.
    """
    gram = matrices @ matrices.mT
    # The Gram matrix's norm bounds the largest squared singular value more tightly than the matrix's norm.
    bound = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True).clamp(min=1e-24)
    gram = gram / bound
    step = _evaluate_polynomial(gram, *_FLOAT32_COEFFICIENTS[0])
    total = step * bound.rsqrt()
    for coefficients in _FLOAT32_COEFFICIENTS[1:]:
        gram = step @ gram @ step
        step = _evaluate_polynomial(gram, *coefficients)
        total = step @ total
    return total @ matrices


def _evaluate_polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result
