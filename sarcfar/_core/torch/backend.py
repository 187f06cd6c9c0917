"""The backend for torch devices without native kernels, such as Apple and AMD GPUs.

Cell averaging and morphology run on the device in portable operations. Other jobs fall back to the CPU.
"""

import contextlib

import numpy as np
import torch
from torch import Tensor

from sarcfar._base import codes
from sarcfar._base.arrays import Array, get_numpy_dtype
from sarcfar._base.devices import to_host
from sarcfar._core.backend import Backend, Operation
from sarcfar._core.operations import Cfar, Morphology, Sums
from sarcfar._core.torch import portable
from sarcfar._core.torch.portable import get_torch_dtype


class PortableBackend:
    """The backend for the tensors on `device`. `host` is the CPU backend."""

    def __init__(self, device: torch.device, host: Backend) -> None:
        self.device, self.host = device, host

    def active(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def adopt(self, array: Array) -> Tensor:
        if not isinstance(array, Tensor):
            array = torch.from_numpy(np.array(array))
        return array.detach().to(self.device, get_torch_dtype(get_numpy_dtype(array), self.device))

    def like(self, result: Tensor, image: Tensor) -> Tensor:
        return result

    def dtype(self, array: Tensor) -> np.dtype:
        return get_numpy_dtype(array)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        return torch.empty(shape, dtype=get_torch_dtype(dtype, self.device), device=self.device)

    def broadcast(self, array: Tensor, shape: tuple[int, ...]) -> Tensor:
        return array.expand(shape)

    def can_write(self, out: Array) -> bool:
        return isinstance(out, Tensor) and out.device == self.device and out.dtype != torch.bfloat16

    def is_dense(self, array: Tensor) -> bool:
        return array.is_contiguous()

    def overlaps(self, first: Tensor, second: Tensor) -> bool:
        return first.numel() > 0 and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()

    def cfar(self, job: Cfar, image: Tensor, valid: Tensor | None, out: Tensor) -> None:
        if job.rule.statistic == codes.MEAN:
            out.copy_(portable.compute_cfar(job, image, valid))
        else:
            self._run_on_host(job, image, valid, out)

    def morphology(self, job: Morphology, mask: Tensor, out: Tensor) -> None:
        out.copy_(portable.apply_steps(job.steps, mask != 0))

    def window_sum(self, image: Tensor, radius: tuple[int, int], out: Tensor) -> None:
        self._run_on_host(Sums.from_dtype(radius, get_numpy_dtype(image)), image, None, out)

    def integral_image(self, image: Tensor, out: Tensor) -> None:
        self._run_on_host(Sums.from_dtype(None, get_numpy_dtype(image)), image, None, out)

    def _run_on_host(self, job: Operation, image: Tensor, valid: Tensor | None, out: Tensor) -> None:
        result = np.empty(out.shape, job.result_type)
        job.run(self.host, to_host(image), None if valid is None else to_host(valid), result)
        out.copy_(torch.from_numpy(result).to(out.dtype))
