"""Selecting the architecture for which NVRTC compiles a GPU's kernels."""

from sarcfar._base.extras import require_cupy

# CuPy loads the newest NVRTC that is installed, and torch's default build installs release 13.
_CUDA_12_REMEDY = "install the cuda12 extra in place of cuda13, and a CUDA 12 build of torch if you use torch"


class UnsupportedGpuError(ValueError):
    """The installed NVRTC cannot compile for a GPU."""


def check_gpu(device_index: int) -> None:
    """Raise `UnsupportedGpuError` unless NVRTC can compile code that this GPU's driver can load."""
    cuda = require_cupy().cuda
    compiler_major, driver_major = cuda.nvrtc.getVersion()[0], cuda.runtime.driverGetVersion() // 1000
    if driver_major < compiler_major:
        raise UnsupportedGpuError(
            f"NVRTC {compiler_major} needs a driver for CUDA {compiler_major}, got one for CUDA "
            f"{driver_major}; update the driver, or {_CUDA_12_REMEDY}"
        )
    select_architecture(cuda.Device(device_index).compute_capability)


def select_architecture(compute_capability: str) -> str:
    """Return NVRTC's ``-arch`` value for a compute capability such as "90".

    A GPU that NVRTC does not list gets PTX ("compute_N") for the newest older architecture, which the driver
    compiles when it loads the module.
    """
    nvrtc = require_cupy().cuda.nvrtc
    supported, capability = nvrtc.getSupportedArchs(), int(compute_capability)
    if capability in supported:
        return f"sm_{capability}"
    if capability > min(supported):
        return f"compute_{max(older for older in supported if older < capability)}"
    major, minor = nvrtc.getVersion()
    remedy = f"use the CPU, or {_CUDA_12_REMEDY}" if major > 12 else "use the CPU"
    raise UnsupportedGpuError(
        f"NVRTC {major}.{minor} needs compute capability {min(supported) / 10} or higher, "
        f"got a GPU of {capability / 10}; {remedy}"
    )
