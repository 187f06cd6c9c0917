"""Run every CUDA kernel on edge-case shapes, for use under a sanitizer.

Usage: python -m tests.core.cuda.run_all_kernels cuda|emulated
"""

import sys

import numpy as np

import sarcfar
from sarcfar._base import devices
from sarcfar._core import dispatch


def run_all_kernels(to_device):
    rng = np.random.default_rng(0)
    small_ring = {"guard": 1, "train": 2, "scale": "amplitude", "pfa": 0.3, "looks": 1}
    for shape in [(2, 33, 193 + 64), (1, 300), (97, 528)]:
        host = rng.rayleigh(30, shape)
        host[..., 5], host[..., 0, 9] = 0, 1e25
        bytes_, words, floats = (
            to_device(host.clip(0, max_value).astype(t))
            for t, max_value in [("u1", 255), ("u2", 9999), ("f4", 1e30)]
        )
        valid = to_device(rng.random(shape) < 0.9)
        results = [
            sarcfar.mcfar(bytes_, pfa=0.3),
            sarcfar.mcfar(floats, valid=valid, scale="amplitude", close_radius=2),
            sarcfar.mcfar(words, valid=valid),
            sarcfar.cfar(words, method="go", **small_ring),
            sarcfar.threshold(floats, clutter="k", **small_ring),
            sarcfar.cfar(floats, method="os", **small_ring),
            sarcfar.threshold(floats, method="os", **small_ring),
            sarcfar.cfar(bytes_, guard=(40, 1000), train=3, looks=1),
            sarcfar.opening(valid, np.ones((2, 70))),
            sarcfar.window_sum(bytes_, 4),
            sarcfar.integral_image(floats),
        ]
        assert all(devices.to_host(result).shape == shape for result in results)
        assert len(sarcfar.peaks(floats, **small_ring)) > 0
        assert len(sarcfar.peaks(floats, method="os", max_count=5000, **small_ring)) == 5000


if __name__ == "__main__":
    if sys.argv[1] == "emulated":
        from tests.core.cuda.harness import EmulatedBackend

        backend = EmulatedBackend()
        dispatch.select_backend = lambda image: backend
        run_all_kernels(np.asarray)
    else:
        import cupy

        cupy.cuda.set_allocator(None)  # a pool would hide reads past an array's end
        run_all_kernels(cupy.asarray)
