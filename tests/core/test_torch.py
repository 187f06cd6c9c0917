"""Under torch's tracers, in ONNX and on devices without kernels, the results equal those of the kernels."""

import io
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sarcfar
from sarcfar._core import dispatch
from sarcfar._core.cpu.backend import CpuBackend
from tests.core import reference

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)

WINDOW = {"guard": (1, 2), "train": 2, "pfa": 0.5}
FOOTPRINT = np.array([[1, 1, 0], [0, 1, 1]], bool)


def make_inputs(*shape):
    rng = np.random.default_rng(shape)
    return torch.from_numpy(rng.rayleigh(20, shape).astype("uint8")), torch.from_numpy(
        rng.random(shape) < 0.95
    )


class AllOperators(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.append = sarcfar.nn.MCFAR(**WINDOW)
        self.register_buffer("footprint", torch.from_numpy(FOOTPRINT))

    def forward(self, image, valid):
        detections = sarcfar.cfar(image, valid=valid, **WINDOW)
        return (
            detections,
            sarcfar.threshold(image=image, axes=-1, wrap=True, guard=1, train=2),
            sarcfar.cfar(image, channel_axis=1, looks=1, **WINDOW),
            sarcfar.erode(detections, self.footprint),
            sarcfar.dilate(detections, radius=2),
            sarcfar.opening(detections),
            sarcfar.closing(detections, iterations=2),
            self.append(image, valid[:, :1]),
        )


def save_and_load(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


DYNAMIC_AXES = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
TRACERS = {
    "jit.trace": getattr(torch.jit, "trace", None),
    "compile": lambda model, example: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
    "export": lambda model, example: save_and_load(
        torch.export.export(model, example, dynamic_shapes=(DYNAMIC_AXES, DYNAMIC_AXES))
    ),
}


def assert_all_equal(results, expected):
    for result, expected_result in zip(results, expected, strict=True):
        assert_array_equal(result.numpy(), expected_result.numpy(), strict=True)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_model_works_on_other_inputs(tracer):
    if TRACERS[tracer] is None:
        pytest.skip(f"torch {torch.__version__} has no torch.{tracer}")
    model, other = AllOperators(), make_inputs(3, 2, 33, 47)
    traced = TRACERS[tracer](model, make_inputs(4, 2, 20, 30))
    assert all(result.any() for result in model(*other))
    assert_all_equal(traced(*other), model(*other))


@pytest.mark.parametrize("axes", [(0, 0), (2, 0), (0, None), (None, 0)], ids=str)
def test_vmap_equals_a_loop(axes):
    model, stacks = AllOperators(), make_inputs(3, 2, 2, 20, 30)
    mapped = [x[0] if axis is None else x.movedim(0, axis) for x, axis in zip(stacks, axes, strict=True)]
    per_sample = [
        model(*(x[0 if axis is None else k] for x, axis in zip(stacks, axes, strict=True))) for k in range(3)
    ]
    assert_all_equal(torch.vmap(model, axes)(*mapped), map(torch.stack, zip(*per_sample, strict=True)))


def test_vmap_over_profiles_and_footprints_equals_direct_calls():
    image, mask = make_inputs(3, 20, 30)
    along_rows = sarcfar.cfar(image[0], pfa=0.3, looks=1, axes=-1)
    assert_all_equal([torch.vmap(lambda row: sarcfar.cfar(row, pfa=0.3, looks=1))(image[0])], [along_rows])
    footprints = torch.from_numpy(np.stack([FOOTPRINT, ~FOOTPRINT]))
    expected = [sarcfar.erode(mask, footprint) for footprint in footprints]
    assert_all_equal(torch.vmap(lambda footprint: sarcfar.erode(mask, footprint))(footprints), expected)


@pytest.mark.parametrize("name", ["mcfar", "threshold", "closing", "integral_image"])
def test_the_operators_pass_opcheck(name):
    assert sarcfar.nn
    torch.library.opcheck(getattr(torch.ops.sarcfar, name).default, (make_inputs(2, 9, 12)[0].mT, None, "{}"))


def test_compiled_code_follows_its_settings_and_takes_numpy():
    image, _ = make_inputs(20, 30)
    compiled = torch.compile(lambda pfa: sarcfar.mcfar(image, pfa=pfa), fullgraph=True, backend="eager")
    for pfa in (0.5, 0.6, 0.7):
        assert torch.equal(compiled(pfa), sarcfar.mcfar(image, pfa=pfa))
    on_numpy = torch.compile(lambda x: sarcfar.mcfar(x.numpy(), pfa=0.7), backend="eager")
    assert_array_equal(on_numpy(image), compiled(0.7))


def test_compile_works_as_the_first_call_of_a_process():
    code = """if True:
        import sarcfar, torch
        image = torch.arange(600).reshape(20, 30).mul(37).remainder(251).byte()
        function = lambda x: sarcfar.mcfar(x, pfa=0.7)
        assert torch.equal(torch.compile(function, fullgraph=True, backend="eager")(image), function(image))
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_gradients_pass_through_a_compiled_module():
    batch = torch.rand(2, 3, 20, 20, requires_grad=True)
    module = torch.compile(sarcfar.nn.MCFAR(scale="amplitude"), fullgraph=True, backend="aot_eager")
    module(batch).sum().backward()
    assert (batch.grad == 1).all()


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, image, valid):
        return self.function(image, valid)


@pytest.mark.filterwarnings("ignore:.*axis name")
def test_onnx_with_dynamic_shapes_matches_the_kernels():
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    append = sarcfar.nn.MCFAR(guard=0, train=1, pfa=0.6, close_radius=0)
    model = FunctionModule(
        lambda x, valid: (append(x, valid[:, 0]), sarcfar.dilate(x > 50, FOOTPRINT))
    ).eval()
    program = torch.onnx.export(
        model, make_inputs(4, 2, 20, 30), dynamic_shapes=(DYNAMIC_AXES, DYNAMIC_AXES), verbose=False
    )
    session, (image, valid) = (
        runtime.InferenceSession(program.model_proto.SerializeToString()),
        make_inputs(1, 2, 33, 7),
    )
    results = session.run(None, {"image": image.numpy(), "valid": valid.numpy()})
    assert_all_equal(map(torch.from_numpy, results), model(image, valid))


@pytest.mark.parametrize("settings", [{}, {"looks": 1, "method": "os"}, {"looks": 1, "axes": -1}], ids=str)
def test_onnx_export_raises_for_unsupported_settings(monkeypatch, settings):
    pytest.importorskip("onnxscript")
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    with pytest.raises(ValueError, match="pass a number for looks"):
        sarcfar.cfar(torch.ones(9, 9, dtype=torch.uint8, device="meta"), **settings)


@pytest.fixture
def portable(monkeypatch):
    """``portable(function, array, ...)`` runs as on a device that has no kernels."""
    from sarcfar._core.torch.backend import PortableBackend

    def call_portable(function, array, *args, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(
                dispatch, "select_backend", lambda image: PortableBackend(image.device, CpuBackend())
            )
            return function(torch.from_numpy(array), *args, **settings).numpy()

    return call_portable


@pytest.mark.parametrize("scale", ["amplitude", "intensity", "db"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32", "float64"])
def test_portable_cfar_matches_the_reference(portable, rng, dtype, scale):
    for masked in (False, True):
        image = (rng.rayleigh(20, (23, 41)) - 3 * (dtype[0] != "u")).astype(dtype)
        if dtype[0] == "f":
            image[3, 3], image[9, 9] = np.nan, 150 if scale == "db" else 1e12
        valid = rng.random(41) < 0.8 if masked else None
        window = {
            "guard": tuple(rng.integers(0, 30, 2)),
            "train": (rng.integers(7), rng.integers(1, 7)),
            "pfa": 0.2,
        }
        power = reference.to_power(image, scale, valid)
        threshold, settings = (
            reference.compute_ca_threshold(power, **window),
            {"scale": scale, "valid": valid, "looks": 1, **window},
        )
        reference.assert_decisions(portable(sarcfar.cfar, image, **settings), power, threshold)
        assert_allclose(
            portable(sarcfar.threshold, image, **settings), reference.from_power(threshold, scale), rtol=1e-5
        )


@pytest.mark.parametrize("name", ["erode", "dilate", "opening", "closing"])
def test_portable_morphology_matches_scipy(portable, rng, name):
    for shape in ((1, 1), (2, 4), (5, 9)):
        footprint, mask = (
            rng.random(shape) < 0.8,
            rng.random((20, 31)) < (0.97 if name in ("erode", "opening") else 0.05),
        )
        footprint[0, 0] = True
        assert_array_equal(
            portable(getattr(sarcfar, name), mask, footprint), getattr(reference, name)(mask, footprint)
        )


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (sarcfar.mcfar, WINDOW),
        (sarcfar.cfar, {"pfa": 0.1}),
        (sarcfar.cfar, {"method": "go", "wrap": True, **WINDOW}),
        (sarcfar.cfar, {"axes": 1, "channel_axis": 0, "pfa": 0.1}),
        (sarcfar.window_sum, {"radius": 2}),
        (sarcfar.integral_image, {}),
    ],
)
def test_every_call_works_without_kernels(portable, function, settings):
    image = make_inputs(2, 70, 80)[0].numpy()
    assert_array_equal(portable(function, image, **settings), function(image, **settings), strict=True)
