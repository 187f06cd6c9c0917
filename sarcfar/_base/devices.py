"""Device selection, and array transfers between host and device."""

import ctypes
import platform
import re
import sys
import warnings

import numpy as np

from sarcfar._base.arrays import Array, is_instance
from sarcfar._base.extras import MissingExtraError, require_cupy
from sarcfar._base.nvrtc import UnsupportedGpuError, check_gpu
from sarcfar._base.threads import get_threads


def choose_device(name: str | None = "auto") -> str:
    """Resolve "auto", "cpu", "cuda" or "cuda:N" to "cpu" or "cuda:N".

    "auto" selects a GPU only if CuPy is installed and can compile for it, and warns when it skips one.
    """
    name = (name or "auto").strip().lower()
    if name == "cpu":
        return name
    if name == "auto":
        if not count_gpus():
            return "cpu"
        try:
            check_gpu(0)
        except (MissingExtraError, UnsupportedGpuError) as error:
            warnings.warn(f"using the CPU although there is a GPU: {error}", stacklevel=2)
            return "cpu"
        return "cuda:0"
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    require_cupy()
    index, count = int(match[1] or 0), count_gpus()
    if index >= count:
        raise ValueError(
            f"device {name!r} is not available: the driver reports {count} CUDA devices; use cpu"
        )
    check_gpu(index)
    return f"cuda:{index}"


def count_gpus() -> int:
    """Return the number of CUDA devices. It queries the driver directly, so it works without CuPy."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def has_kernels(tensor: Array) -> bool:
    """Whether a torch tensor is on the CPU or on an NVIDIA GPU. torch calls AMD's GPUs CUDA too."""
    return tensor.is_cpu or (tensor.is_cuda and sys.modules["torch"].version.hip is None)


def to_device(array: np.ndarray, device: str) -> Array:
    """Return a NumPy array as it is for "cpu", or as a CuPy copy for "cuda:N"."""
    if device == "cpu":
        return array
    cupy = require_cupy()
    with cupy.cuda.Device(int(device.partition(":")[2] or 0)):
        return cupy.asarray(array)


def to_host(array: Array) -> np.ndarray:
    """Return any supported array as a NumPy array."""
    if is_instance(array, "cupy", "ndarray"):
        return array.get()
    if is_instance(array, "torch", "Tensor"):
        return (array.float() if array.dtype == sys.modules["torch"].bfloat16 else array).numpy(force=True)
    return np.asarray(array)


def describe_environment() -> dict[str, str]:
    """Return the package versions, the backends and the thread count."""
    import importlib.metadata

    from llvmlite import binding

    environment = {"python": platform.python_version()}
    for package in ("sarcfar", "numpy", "numba", "scipy", "torch", "rasterio", "dask"):
        try:
            environment[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            environment[package] = "not installed"
    environment["cpu"] = f"{platform.machine()} {binding.get_host_cpu_name()}"
    environment["threads"] = str(get_threads())
    try:
        cupy = require_cupy()
    except MissingExtraError as error:
        return environment | {"cuda": f"unavailable: {error}"}
    names = [cupy.cuda.runtime.getDeviceProperties(index)["name"].decode() for index in range(count_gpus())]
    return environment | {"cupy": cupy.__version__, "cuda": ", ".join(names) or "no device"}
