"""Which backends and baselines this machine has, and how each is called."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sarcfar._base import devices
from sarcfar._base.arrays import Array
from sarcfar._base.extras import require_cupy
from sarcfar._base.pixels import Nodata
from sarcfar._base.threads import get_threads
from sarcfar._bench import baselines
from sarcfar._bench.baselines import Call
from sarcfar._core.detectors import mcfar

GUARD, TRAIN = 20, 10

Upload = Callable[[np.ndarray], Array]


class Implementation(NamedTuple):
    """One column of results."""

    name: str
    is_sarcfar: bool
    prepare: Callable[[np.ndarray, Nodata], Call]
    """Copies an image to the implementation's device, and returns the call to time."""
    synchronize: Callable[[], object] = lambda: None
    """Returns when the device has finished."""


def list_cpu_implementations() -> list[Implementation]:
    """The CPU's kernels, and the baselines that are installed, set to the same number of threads."""
    available = [Implementation("sarcfar", True, _prepare_sarcfar(np.asarray))]
    if _is_installed("cv2"):
        importlib.import_module("cv2").setNumThreads(get_threads())
        available.append(
            Implementation("OpenCV", False, _prepare_baseline(baselines.create_opencv_mcfar, np.asarray))
        )
    available.append(
        Implementation("SciPy", False, _prepare_baseline(baselines.create_scipy_mcfar, np.asarray))
    )
    if _is_installed("torch"):
        importlib.import_module("torch").set_num_threads(get_threads())
        available.append(
            Implementation(
                "torch", False, _prepare_baseline(baselines.create_torch_mcfar, _create_torch_upload("cpu"))
            )
        )
    return available


def list_gpu_implementations(device: str) -> list[Implementation]:
    """The backends on `device`, or on another torch device if that is the CPU; then the baselines."""
    backends, baseline_columns, torch_device = [], [], _select_torch_device(device)
    if device != "cpu":
        upload = functools.partial(devices.to_device, device=device)
        synchronize = require_cupy().cuda.Device(int(device.partition(":")[2])).synchronize
        backends.append(Implementation("CUDA", True, _prepare_sarcfar(upload), synchronize))
        backends.append(Implementation("with transfers", True, _prepare_with_transfers(upload)))
        if _is_installed("cupyx"):
            baseline_columns.append(
                Implementation(
                    "cupyx", False, _prepare_baseline(baselines.create_cupyx_mcfar, upload), synchronize
                )
            )
            uniform_filter = _prepare_baseline(baselines.create_uniform_filter_mcfar, upload)
            baseline_columns.append(
                Implementation("cupyx uniform_filter", False, uniform_filter, synchronize)
            )
    if torch_device:
        to_torch, device_type = _create_torch_upload(torch_device), torch_device.partition(":")[0]
        torch = importlib.import_module("torch")
        synchronize = (
            torch.mps.synchronize
            if device_type == "mps"
            else functools.partial(torch.cuda.synchronize, torch_device)
        )
        backends.append(
            Implementation(f"{device_type} tensors", True, _prepare_sarcfar(to_torch), synchronize)
        )
        if device == "cpu":  # Without CuPy, the tensor backend is the torch baseline.
            backends.append(Implementation("with transfers", True, _prepare_with_transfers(to_torch)))
        else:
            baseline_columns.append(
                Implementation(
                    "torch", False, _prepare_baseline(baselines.create_torch_mcfar, to_torch), synchronize
                )
            )
        if _is_installed("kornia"):
            baseline_columns.append(
                Implementation(
                    "torch + kornia",
                    False,
                    _prepare_baseline(baselines.create_kornia_mcfar, to_torch),
                    synchronize,
                )
            )
    return backends + baseline_columns


def _select_torch_device(device: str) -> str | None:
    if not _is_installed("torch"):
        return None
    torch = importlib.import_module("torch")
    if torch.cuda.is_available() and (device != "cpu" or torch.version.hip):
        return "cuda" if device == "cpu" else device
    return "mps" if torch.backends.mps.is_available() else None


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _create_torch_upload(device: str) -> Upload:
    return lambda image: importlib.import_module("torch").tensor(image, device=device)


def _run_mcfar(image: Array, nodata: Nodata) -> Array:
    return mcfar(image, pfa=baselines.PFA, guard=GUARD, train=TRAIN, scale="amplitude", nodata=nodata)


def _prepare_sarcfar(upload: Upload) -> Callable[[np.ndarray, Nodata], Call]:
    return lambda image, nodata: functools.partial(_run_mcfar, upload(image), nodata)


def _prepare_with_transfers(upload: Upload) -> Callable[[np.ndarray, Nodata], Call]:
    return lambda image, nodata: lambda: devices.to_host(_run_mcfar(upload(image), nodata))


def _prepare_baseline(
    create_call: Callable[[Array, int, int], Call], upload: Upload
) -> Callable[[np.ndarray, Nodata], Call]:
    return lambda image, nodata: create_call(upload(image), GUARD, TRAIN)
