"""Memory layouts, array libraries, `out`, and invalid arguments."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sarcfar
from sarcfar._base import devices
from sarcfar._core import dispatch

SETTINGS = {"pfa": 0.5, "guard": 2, "train": 3, "scale": "amplitude"}
CALLS = {
    "cfar": lambda image: sarcfar.cfar(image, **SETTINGS),
    "mcfar": lambda image: sarcfar.mcfar(image, **SETTINGS),
    "threshold": lambda image: sarcfar.threshold(image, **SETTINGS),
    "closing": lambda image: sarcfar.closing(image > 30, np.ones((2, 4))),
    "window_sum": lambda image: sarcfar.window_sum(image, (2, 70)),
    "integral_image": sarcfar.integral_image,
}


@pytest.fixture
def image(rng):
    return rng.rayleigh(30, (2, 45, 67)).astype("uint16")


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_any_memory_layout_equals_the_contiguous_result(image, tmp_path, call, dtype):
    image = image.astype(dtype)
    (tmp_path / "raw").write_bytes(b"x" + image.tobytes())
    views = [
        image[::-1, ::-2, 5::3],
        image.transpose(0, 2, 1),
        np.asfortranarray(image),
        image.astype(image.dtype.newbyteorder()),
        np.broadcast_to(image[:, None, :, :1], (2, 5, 45, 9)),
        np.memmap(tmp_path / "raw", dtype, "r", offset=1, shape=image.shape),
    ]
    for view in views:
        assert_array_equal(call(view), call(np.array(view, dtype, order="C")), strict=True)


@pytest.mark.emulated
def test_cuda_kernels_read_any_strides(image, request):
    views = [image[::-1, ::-2, 5::3], image.transpose(0, 2, 1)]
    expected = [sarcfar.mcfar(view, valid=view[0] > 5, **SETTINGS) for view in views]
    request.getfixturevalue("emulated")
    for view, mask in zip(views, expected, strict=True):
        assert_array_equal(sarcfar.mcfar(view, valid=view[0] > 5, **SETTINGS), mask)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_result_has_the_array_type_of_the_input(image, call):
    torch, da, xarray = map(pytest.importorskip, ("torch", "dask.array", "xarray"))
    image = image.astype("int16")
    expected = call(image)
    labelled = xarray.DataArray(image, dims=("time", "y", "x"), coords={"x": np.arange(67) * 10})
    for array in (torch.from_numpy(image), da.from_array(image, (1, 20, 4)), labelled, labelled.chunk(y=16)):
        result = call(array)
        assert type(result) is type(array)
        assert_array_equal(devices.to_host(result), expected, strict=True)
    assert result.x.equals(labelled.x)
    assert isinstance(result.data, da.Array)


def test_dask_is_lazy_and_takes_valid(image):
    da, xarray = map(pytest.importorskip, ("dask.array", "xarray"))
    sarcfar.mcfar(
        da.zeros((10**5, 10**5), dtype="uint8", chunks=10**4).map_blocks(lambda block: 1 / 0, meta=image[0])
    )
    valid = image[0] > 9
    expected = sarcfar.mcfar(image, valid=valid, **SETTINGS)
    for array in (valid, da.from_array(valid, 11)):
        assert_array_equal(sarcfar.mcfar(da.from_array(image, 20), valid=array, **SETTINGS), expected)
    masked = da.from_array(np.ma.array(image, mask=np.tile(~valid, (2, 1, 1))), 20, asarray=False)
    assert_array_equal(sarcfar.mcfar(masked, **SETTINGS), expected)
    labelled, transposed = (
        xarray.DataArray(image, dims=("t", "y", "x")),
        xarray.DataArray(valid.T, dims=("x", "y")),
    )
    assert_array_equal(sarcfar.mcfar(labelled, valid=transposed, **SETTINGS), expected)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_empty_dask_chunks_work_and_unknown_chunk_sizes_raise(image, call):
    da = pytest.importorskip("dask.array")
    lazy = da.from_array(image, (1, (0, 40, 5), (30, 0, 37)))
    assert_array_equal(call(lazy).compute(), call(image))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        call(lazy[:, lazy[0, :, 0] > 20])


def test_masked_arrays_and_every_form_of_valid_give_the_same_mask(image):
    valid = image > 9
    expected = sarcfar.cfar(image, valid=valid, **SETTINGS)
    assert_array_equal(sarcfar.cfar(np.ma.array(image, mask=~valid), **SETTINGS), expected)
    for form in (
        valid * np.uint8(255),
        np.where(valid, 1, np.nan),
        valid.tolist(),
        np.ma.array(valid | True, mask=~valid),
    ):
        assert_array_equal(sarcfar.cfar(image, valid=form, **SETTINGS), expected)
    assert not sarcfar.cfar(image, valid=False, **SETTINGS).any()
    assert_array_equal(
        sarcfar.window_sum(np.ma.array(image, mask=~valid), 2), sarcfar.window_sum(image * valid, 2)
    )


def test_settings_may_be_lists_and_numpy_scalars(image):
    expected = sarcfar.cfar(image, pfa=0.5, guard=(2, 3), train=4)
    assert_array_equal(sarcfar.cfar(image, pfa=np.float32(0.5), guard=[2, 3], train=np.int64(4)), expected)


def test_out_receives_the_result_and_is_returned(image):
    dense, strided = np.ones(image.shape, bool), np.ones((2, 67, 45), bool).transpose(0, 2, 1)
    for out in (dense, strided):
        assert sarcfar.mcfar(image, out=out, **SETTINGS) is out
        assert_array_equal(out, sarcfar.mcfar(image, **SETTINGS))
    thresholds = sarcfar.threshold(image, out=np.empty(image.shape), **SETTINGS)
    assert_allclose(thresholds, sarcfar.threshold(image, **SETTINGS), rtol=1e-6)


FLOATS, BYTES = np.ones((9, 9), "float32"), np.ones((9, 9), "uint8")


@pytest.mark.parametrize(
    ("image", "settings", "message"),
    [
        (FLOATS, {}, "scale.*amplitude.*intensity.*db"),
        (BYTES, {"scale": "sigma"}, "scale must be"),
        (BYTES.astype("uint32"), {}, "scale is required for a uint32"),
        (FLOATS + 0j, {"scale": "db"}, "complex"),
        *[(np.ones((9, 9, channels), "uint8"), {}, r"colour image.*\[\.\.\., 0\]") for channels in (1, 3, 4)],
        (BYTES[0], {}, r"\(\.\.\., H, W\)"),
        (BYTES.astype(str), {}, "must hold numbers"),
        *[(BYTES, {"pfa": pfa}, "pfa must") for pfa in (0, 1, -1, np.nan, "0.1")],
        *[(BYTES, {"looks": looks}, "looks must") for looks in (0, np.inf)],
        *[(BYTES, {"rank": rank}, "rank must") for rank in (0, 12)],
        *[(BYTES, {"factor": factor}, "factor must") for factor in (0, np.nan)],
        *[(BYTES, {"guard": guard}, "guard must") for guard in (-1, 2.5, (1, 2, 3), "3")],
        (BYTES, {"train": 0}, "train must"),
        (BYTES, {"guard": 1000, "train": (1, 25)}, "at most 1024"),
        (BYTES, {"method": "os", "clutter": "k"}, "not supported.*other than 'ca'.*'weibull'"),
        (BYTES, {"method": "max"}, "method='max' is not known; use 'ca'"),
        (BYTES, {"method": "CA"}, "method='CA' is not known.*lower case"),
        (BYTES, {"clutter": "rice"}, "clutter='rice' is not known"),
        (BYTES, {"nodata": "zero"}, "nodata must"),
        (BYTES, {"valid": np.ones((2, 9, 9), bool)}, "valid of shape"),
        (BYTES, {"out": np.ones((9, 8), bool)}, "out must have shape"),
        (BYTES, {"out": BYTES.copy()}, "out must have"),
        (BYTES, {"out": np.broadcast_to(True, (9, 9))}, "writable"),
        (BYTES, {"out": BYTES.view(bool)}, "shares memory"),
        (BYTES, {"open_radius": -1}, "open_radius must"),
    ],
)
def test_invalid_arguments_raise(image, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sarcfar.mcfar(image, **settings)


@pytest.mark.parametrize(
    ("footprint", "message"),
    [(3, "radius="), (np.zeros((3, 3)), "no true cell"), (np.ones((1, 2050)), "at most")],
)
def test_invalid_footprints_raise(footprint, message):
    with pytest.raises(ValueError, match=message):
        sarcfar.erode(BYTES, footprint)


def test_a_gpu_tensor_without_cupy_names_the_install_command(monkeypatch):
    torch = pytest.importorskip("torch")
    from sarcfar._core.cuda import device, libraries

    # This imports torch._dynamo, whose first import can fail while sys.modules["cupy"] is None.
    fake_mode = torch._subclasses.FakeTensorMode()
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(libraries, "get_device", device.Device)
    with fake_mode, pytest.raises(ImportError, match=r"pip install '\.\[cuda13\]'"):
        dispatch.select_backend(torch.empty((9, 9), dtype=torch.uint8, device="cuda:0"))


def test_choose_device_falls_back_to_the_cpu_and_rejects_unavailable_devices(monkeypatch):
    monkeypatch.setattr(devices, "count_gpus", lambda: 0)
    assert devices.choose_device("auto") == devices.choose_device("CPU") == "cpu"
    with pytest.raises(ValueError, match="auto, cpu, cuda"):
        devices.choose_device("gpu")
    with pytest.raises((ValueError, ImportError), match=r"0 CUDA devices|pip install"):
        devices.choose_device("cuda")
    monkeypatch.setattr(devices, "count_gpus", lambda: 1)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(UserWarning, match="although there is a GPU.*pip install"):
        assert devices.choose_device("auto") == "cpu"


def test_a_numpy_call_imports_no_optional_dependency():
    code = """
import sys, numpy, sarcfar
sarcfar.mcfar(numpy.ones((9, 9), "uint8"))
print({"torch", "cupy", "rasterio", "dask", "xarray", "oeyolo"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
