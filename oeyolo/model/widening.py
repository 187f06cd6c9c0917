"""Function-preserving widening, which initializes oeyolo-s from the weights of oeyolo-n."""

import dataclasses

import torch
from torch import Tensor

from oeyolo._spec import WIDER_MODELS
from oeyolo.model import Network, build_seeded_network


def widen_network(network: Network, seed: int = 0) -> Network:
    """Return the model of twice the width, with weights that give the same outputs as `network`.

    Each hidden channel is duplicated, and a layer reads the two copies with the weights W/2 + E and W/2 - E.
    The random E, drawn from `seed`, cancels in the output. It gives the copies different gradients, so they
    diverge in training.
    """
    name = network.architecture.name
    if name not in WIDER_MODELS:
        raise ValueError(f"only {', '.join(WIDER_MODELS)} can be widened, got {name!r}")
    wide_network = build_seeded_network(
        dataclasses.replace(network.architecture, name=WIDER_MODELS[name]), seed
    )
    generator, narrow_tensors = torch.Generator().manual_seed(seed), network.state_dict()
    for key, wide_tensor in wide_network.state_dict().items():
        tensor = narrow_tensors[key].cpu()
        if tensor.shape[:1] != wide_tensor.shape[:1]:
            tensor = torch.cat([tensor, tensor])
        if tensor.shape != wide_tensor.shape:
            tensor = _split_input_channels(tensor, generator)
        wide_tensor.copy_(tensor)
    return wide_network.train(network.training)


def _split_input_channels(weight: Tensor, generator: torch.Generator) -> Tensor:
    # E at half of each filter's RMS keeps the filter's norm, and so its effective learning rate.
    rms = weight.square().mean((1, 2, 3), keepdim=True).sqrt()
    perturbation = torch.randn(weight.shape, generator=generator) * rms
    return torch.cat([weight + perturbation, weight - perturbation], 1) / 2
