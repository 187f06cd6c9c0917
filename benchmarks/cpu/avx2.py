"""MCFAR against OpenCV with AVX-512 switched off on both sides, as on most laptops.

Usage: python -m benchmarks.cpu.avx2 [PYTEST OPTIONS]
"""

import os
import subprocess
import sys

from benchmarks.paths import ROOT

AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+f16c,+lzcnt,+popcnt,+movbe",
    "OPENCV_CPU_DISABLE": "AVX512F,AVX512CD,AVX512BW,AVX512DQ,AVX512VL,AVX512-COMMON,AVX512-SKX,AVX512-ICL",
    "OPENCV_IPP": "avx2",
}

if __name__ == "__main__":
    test = f"{ROOT}/benchmarks/cpu/bench_cfar.py::test_avx2"
    command = [sys.executable, "-m", "pytest", test, *sys.argv[1:]]
    sys.exit(subprocess.run(command, env=os.environ | AVX2_ENVIRONMENT, check=False).returncode)
