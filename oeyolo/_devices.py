"""Selection of the torch device."""

import warnings

import torch

from sarcfar.support import devices


def choose_device(device: str | torch.device | None) -> torch.device:
    """Return the device named or, for None, CUDA if both torch and sarcfar can use it."""
    name = devices.choose_device(None if device is None else str(device))
    if name != "cpu" and not torch.cuda.is_available():
        if device not in (None, "auto"):
            raise ValueError(f"device {device}: this build of torch cannot use CUDA; use cpu")
        warnings.warn(
            "using the CPU although there is a GPU: this build of torch cannot use it", stacklevel=2
        )
        name = "cpu"
    return torch.device(name)
