"""What a new process pays: the time to its first result, and memory."""

import json
import os
import subprocess
import sys

import pytest

FIRST_RESULT = """
import numpy as np, sarcfar
from sarcfar._base import devices
image = devices.to_device(np.random.default_rng(0).integers(1, 99, (800, 800)).astype("{dtype}"), "{device}")
assert devices.to_host(sarcfar.mcfar(image, scale="amplitude")).shape == image.shape
"""

MEMORY = """
import numpy as np, sarcfar
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024
image = np.empty((16384, 16384), "{dtype}")
image[:] = np.random.default_rng(0).integers(1, 99, 16384)
sarcfar.mcfar(image[:64, :64], scale="amplitude")
before = peak()
mask = sarcfar.mcfar(image, scale="amplitude")
print((peak() - before - mask.nbytes) / 1e6)
"""


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, check=True, stdout=subprocess.PIPE
    ).stdout


@pytest.mark.parametrize("tool", ["compiling", "cached"])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_first_result(benchmark, tmp_path, device, dtype, tool):
    def run_first_call():
        run_python(
            FIRST_RESULT.format(dtype=dtype, device=device),
            NUMBA_CACHE_DIR=str(tmp_path),
            SARCFAR_CACHE=str(tmp_path),
        )

    benchmark.extra_info.update(table=f"{device}-start", case=dtype, tool=tool, pixels=None)
    benchmark.pedantic(run_first_call, rounds=1, warmup_rounds=int(tool == "cached"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_memory(benchmark, dtype):
    run_python(FIRST_RESULT.format(dtype=dtype, device="cpu"))
    megabytes = json.loads(benchmark.pedantic(run_python, (MEMORY.format(dtype=dtype),), rounds=1))
    benchmark.extra_info.update(
        table="memory", case=f"{dtype}, 16384²", tool="beyond the output", megabytes=megabytes
    )
