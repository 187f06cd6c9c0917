"""Device-specific behaviour: streams, graphs, memory and very large inputs."""

import concurrent.futures

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sarcfar
from sarcfar._core.cuda import device

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch(real_gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    if not real_gpu:
        from tests.fake_gpu import fake_torch

        fake_torch.force_cuda_backend(monkeypatch)
    return torch


@pytest.fixture
def batch(rng):
    return rng.rayleigh(30, (2, 3, 80, 300)).astype("uint8")


def test_call_uses_current_torch_stream_without_synchronizing(torch, batch, real_gpu):
    source, image = torch.from_numpy(batch).cuda(), torch.zeros(batch.shape, dtype=torch.uint8, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        sarcfar.mcfar(image, pfa=0.4)
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        image.copy_(source)
        mask = sarcfar.mcfar(image, pfa=0.4)
        if real_gpu:
            assert not stream.query()
        assert_array_equal(mask.cpu(), sarcfar.mcfar(batch, pfa=0.4))


@pytest.mark.parametrize("dtype", ["uint8", "float32", "bfloat16"])
def test_module_replayed_in_torch_graph_matches_cpu(torch, batch, monkeypatch, dtype):
    module = sarcfar.nn.MCFAR(pfa=0.4, scale="amplitude", close_radius=2)
    host = torch.from_numpy(batch[:, :1].repeat(3, 1)).to(getattr(torch, dtype))
    image, valid = (
        torch.ones_like(host, device="cuda"),
        torch.ones(2, 80, 300, dtype=torch.bool, device="cuda"),
    )
    module(image, valid)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = module(image, valid)
    monkeypatch.setattr(device, "_MAX_CACHED_TABLES", 1)  # Other settings now evict the graph's tables.
    for index in range(len(device.get_device(0)._tables)):
        sarcfar.cfar(image[0, 0, :8].to(torch.uint8), pfa=0.001 * (index + 1), looks=1)
    image.copy_(host)
    graph.replay()
    assert (result.cpu() != module(host)).sum() <= (0 if dtype == "uint8" else 10)


@pytest.mark.parametrize("settings", [{}, {"close_radius": 2}, {"method": "go"}], ids=str)
def test_cupy_graph_replay_does_not_overwrite_later_allocations(cupy, batch, settings):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        image, out = cupy.zeros(batch.shape, "uint8"), cupy.empty(batch.shape, bool)
        sarcfar.mcfar(image, pfa=0.4, out=out, **settings)
        stream.begin_capture()
        sarcfar.mcfar(image, pfa=0.4, out=out, **settings)
        graph = stream.end_capture()
        scratch_shape = (*batch.shape[:-1], -(-batch.shape[-1] // 32))
        others = [cupy.empty(scratch_shape, "int32") for _ in range(8)]
        for other in others:
            other[...] = 7
        image.set(batch)
        graph.launch()
        assert_array_equal(out.get(), sarcfar.mcfar(batch, pfa=0.4, **settings))
        assert all((other == 7).all() for other in others)


def test_capture_with_uncached_settings_raises_with_remedy(cupy, batch):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        image = cupy.asarray(batch)
        stream.begin_capture()
        try:
            with pytest.raises(RuntimeError, match="once with these settings"):
                sarcfar.mcfar(image, pfa=0.123456)
        finally:
            stream.end_capture()


def test_strided_view_matches_cpu(cupy, batch):
    expected = sarcfar.mcfar(batch[:, 1, ::-1, 3::2].transpose(0, 2, 1), pfa=0.4)
    assert_array_equal(
        sarcfar.mcfar(cupy.asarray(batch)[:, 1, ::-1, 3::2].transpose(0, 2, 1), pfa=0.4).get(), expected
    )


@pytest.mark.gpu(allow_fake=False)
def test_strided_view_is_not_copied(torch):
    image = torch.ones(4096, 8192, device="cuda", requires_grad=True)[:, ::2]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sarcfar.mcfar(image, scale="intensity")
    assert torch.cuda.max_memory_allocated() - before < 1.3 * image.numel()


def test_host_mask_and_strided_out_work_and_invalid_buffers_raise(cupy, torch, batch):
    valid = batch[0, 0] > 10
    expected = sarcfar.cfar(batch, valid=valid, pfa=0.1, looks=1)
    assert_array_equal(sarcfar.cfar(cupy.asarray(batch), valid=valid, pfa=0.1, looks=1).get(), expected)
    out = torch.zeros(2, 3, 80, 600, dtype=torch.bool, device="cuda")
    sarcfar.cfar(torch.from_numpy(batch).cuda(), valid=valid, pfa=0.1, looks=1, out=out[..., ::2])
    assert_array_equal(out[..., ::2].cpu(), expected)
    with pytest.raises(ValueError, match="shares memory"):
        sarcfar.erode(out, out=out)
    with pytest.raises(ValueError, match="on a GPU"):
        sarcfar.cfar(batch, valid=cupy.asarray(valid))


def test_concurrent_threads_match_cpu(cupy, batch):
    def run_on_new_stream(image):
        with cupy.cuda.Stream(non_blocking=True):
            return sarcfar.mcfar(cupy.asarray(image), pfa=0.41).get()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(run_on_new_stream, batch)), sarcfar.mcfar(batch, pfa=0.41))


@pytest.mark.parametrize(("count", "shape"), [(70_000, (8, 40)), (4_500, (1000, 1000))])
def test_last_image_of_very_large_batch_matches_cpu(cupy, rng, real_gpu, count, shape):
    if not real_gpu:
        count, shape = 3, (8, 40)
    if cupy.cuda.Device().mem_info[0] < 4 * count * np.prod(shape):
        pytest.skip("too little GPU memory")
    image = rng.rayleigh(30, shape).astype("uint8")
    batch = cupy.zeros((count, *shape), "uint8")
    batch[-1] = cupy.asarray(image)
    mask = sarcfar.mcfar(batch, pfa=0.4)
    assert_array_equal(mask[-1].get(), sarcfar.mcfar(image, pfa=0.4))
    assert not mask[:-1].any()
