"""Run a module on the fake GPU: python -m tests.fake_gpu MODULE [ARGUMENT ...]"""

import runpy
import sys

from tests import fake_gpu

del sys.argv[0]
with fake_gpu.install_fake_gpu():
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
