"""`select_kernel` returns the first supporting kernel in the fallback order."""

import numpy as np
import pytest

import sarcfar
from sarcfar._core.cpu import backend, detection
from sarcfar._core.cpu.selection import Kernel, select_kernel


@pytest.mark.parametrize(
    ("dtype", "shape", "settings", "expected"),
    [
        ("float32", (100,), {}, Kernel.DIRECT),
        ("float32", (40, 40), {"wrap": True}, Kernel.DIRECT),
        ("float32", (20,), {}, Kernel.FUSED),
        ("float32", (40, 40), {}, Kernel.FUSED),
        ("uint8", (40, 40), {"wrap": True}, Kernel.FUSED),
        ("float32", (40, 40), {"method": "os"}, Kernel.ORDERED),
        ("float32", (40, 40), {"method": "go"}, Kernel.SLIDING),
        ("float64", (40, 40), {}, Kernel.SLIDING),
    ],
)
def test_cfar_selects_the_fastest_supporting_kernel(monkeypatch, dtype, shape, settings, expected):
    selected = []

    def record_selection(*arguments, **keywords):
        selected.append(select_kernel(*arguments, **keywords))
        return selected[-1]

    for module in (backend, detection):
        monkeypatch.setattr(module, "select_kernel", record_selection)
    image = np.random.default_rng(0).uniform(1, 200, shape).astype(dtype)
    sarcfar.cfar(image, scale="amplitude", looks=1, guard=1, train=2, **settings)
    assert selected[-1] is expected
