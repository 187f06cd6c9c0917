"""MCFAR as a torch module. Importing this also registers the operators that saved graphs call."""

import importlib
import inspect
from typing import TYPE_CHECKING, Any

from sarcfar._base import codes
from sarcfar._base.arrays import check_broadcast, get_numpy_dtype, to_valid_mask
from sarcfar._base.extras import require_module
from sarcfar._base.pixels import PixelFormat
from sarcfar._core.detectors import mcfar
from sarcfar._core.estimation.sampling import build_grid, read_sample
from sarcfar._core.torch.tracing import is_traced

if TYPE_CHECKING:
    import torch
else:
    torch = require_module("torch", "detector")
    importlib.import_module("sarcfar._core.torch.operators")

__all__ = ["MCFAR"]

# The maximum number of 8-bit channels whose sum fits in int16.
_MAX_SUMMED_CHANNELS = 128
_SIGN_SAMPLE_CELLS = 1024


class MCFAR(torch.nn.Module):
    """Append the MCFAR mask to a batch, or to one sample, as one more channel.

    The keyword arguments are the settings of `sarcfar.mcfar`; a float batch needs `scale`. The module has
    no parameters. On CUDA it runs on the current stream without synchronising, and after one warm-up
    call it can be captured in a CUDA graph. It can be traced, compiled and exported, to ONNX too.
    Apply it before subtracting a mean: on the CPU, a batch with too many negative values for its scale
    raises `ValueError`.

    Examples
    --------
    >>> import torch
    >>> import sarcfar
    >>> batch = torch.full((8, 3, 64, 64), 10, dtype=torch.uint8)
    >>> sarcfar.nn.MCFAR()(batch).shape
    torch.Size([8, 4, 64, 64])
    >>> sarcfar.nn.MCFAR()(batch[0]).shape  # as a data set transform
    torch.Size([4, 64, 64])
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        setting_names = inspect.signature(mcfar).parameters.keys() - {"image", "valid", "out"}
        if unknown := settings.keys() - setting_names:
            raise TypeError(
                f"MCFAR has no setting {min(unknown)!r}; it takes {', '.join(sorted(setting_names))}"
            )
        self.settings = settings

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())

    def forward(self, batch: torch.Tensor, valid: torch.Tensor | None = None) -> torch.Tensor:
        """Map a batch (N, C, H, W) to (N, C + 1, H, W), or a sample (C, H, W) to (C + 1, H, W).

        The mask is that of the channels' mean, in the batch's own type: 1 for floats, the type's maximum
        for integers. `valid` broadcasts against (N, H, W) or (N, 1, H, W), where N is 1 for a sample.
        Gradients pass through the image channels.
        """
        if batch.ndim not in (3, 4) or batch.shape[-3] == 0:
            raise ValueError(
                f"batch must have shape (N, C, H, W) or (C, H, W) with C >= 1, got {tuple(batch.shape)}"
            )
        if batch.ndim == 3:
            return self._append_mask(batch[None], valid)[0]
        return self._append_mask(batch, valid)

    def _append_mask(self, batch: torch.Tensor, valid: torch.Tensor | None) -> torch.Tensor:
        if valid is not None and valid.ndim == 4:
            valid = valid.squeeze(1)
        image, settings = self._average_channels(batch.detach())
        if not is_traced(image, valid) and image.is_cpu:  # On another device the check would synchronize.
            _check_not_standardized(image, valid, settings)
        # These strides preserve the channels-last memory format.
        mask = mcfar(image, valid=valid, **settings)[..., None].permute(0, 3, 1, 2)
        return torch.cat([batch, _to_full_scale(mask, batch.dtype)], dim=1)

    def _average_channels(self, batch: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
        """Return the channel mean of `batch`, and the `mcfar` settings adapted to its dtype."""
        settings, (mean, *others) = dict(self.settings), batch.unbind(1)
        if not others:
            return mean, settings
        traced = is_traced(batch)  # Some tracers do not support the copy-free operations below.
        if batch.is_floating_point() or batch.is_complex():
            # In this form equal channels give exactly their value, which may be the no-data value.
            real = torch.promote_types(batch.dtype, torch.float32)
            mean = mean.to(real).lerp(others[0].to(real), 1 / 2)
            for count, channel in enumerate(others[1:], start=3):
                mean = (mean.lerp if traced else mean.lerp_)(channel.to(real), 1 / count)
            return mean, settings

        # The mean's dtype differs from the batch's, so resolve the dtype-dependent defaults here.
        if settings.get("scale") is None and batch.dtype.itemsize <= 2:
            settings["scale"] = "amplitude"
        if batch.dtype.itemsize == 1 and settings.get("nodata", "auto") == "auto":
            settings["nodata"] = None
        is_uint8_amplitude = batch.dtype == torch.uint8 and settings["scale"] == "amplitude"
        if is_uint8_amplitude and settings["nodata"] is None and len(others) < _MAX_SUMMED_CHANNELS:
            # CFAR is scale-invariant, so the exact sum can replace the mean.
            total = mean.to(torch.int16, memory_format=torch.contiguous_format)
            for channel in others:
                total += channel
            return total.to(torch.uint16) if traced else total.view(torch.uint16), settings
        real = torch.float32 if batch.is_mps else torch.float64
        return batch.to(real).sum(dim=1) / (1 + len(others)), settings


def _check_not_standardized(
    image: torch.Tensor, valid: torch.Tensor | None, settings: dict[str, Any]
) -> None:
    """Raise `ValueError` if a sample of `image` has too many negative values for its scale."""
    if not image.is_floating_point() or not image.numel():
        return
    dtype = get_numpy_dtype(image)
    pixel_format = PixelFormat.from_dtype(dtype, settings.get("scale"), settings.get("nodata", "auto"))
    grid = build_grid((image.shape[1], image.shape[2]), _SIGN_SAMPLE_CELLS)
    if pixel_format.scale == codes.DB or not (read_sample(image, grid) < 0).any():
        return
    from sarcfar._core.estimation.estimator import check_not_decibels  # This imports Numba.

    if valid is not None:
        check_broadcast(tuple(valid.shape), tuple(image.shape))
        valid = torch.as_tensor(to_valid_mask(valid)).expand(image.shape)
    check_not_decibels(image, valid, pixel_format, grid)


def _to_full_scale(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert `mask` to `dtype`, with True as 1 for floats and as the dtype's maximum for integers."""
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return mask.to(dtype)
    if dtype.is_signed or dtype == torch.uint8:
        return mask.to(dtype) * torch.iinfo(dtype).max
    # torch has no arithmetic on the wider unsigned types, but their maximum has the bits of -1.
    return (-mask.to(torch.int8)).to(dtype)
