"""Prediction on a CUDA device: equal to the CPU's, with only the final boxes crossing to the host."""

import dataclasses
import sys

import numpy as np
import pytest
import torch

import oeyolo
from oeyolo import _checkpoint as checkpoint
from oeyolo._predict import graph_cache, loading
from oeyolo._predict.network import BATCH_PIXELS
from oeyolo._predict.selection import Selection
from oeyolo._spec import Architecture, Spec
from oeyolo.model import build_seeded_network
from sarcfar import simulate
from tests.detector.simulated import save_image
from tests.fake_gpu.transfers import count_transfers

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")  # created before the fake GPU starts, so that its type stays "cuda"
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cuda_device(real_gpu, real_or_fake_gpu, monkeypatch):
    """Without a GPU, the CUDA code path runs on CPU tensors. With one, float32 must not mean TF32."""
    if real_gpu:
        if not torch.cuda.is_available():
            pytest.skip("needs torch with CUDA")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
    else:
        monkeypatch.setattr(loading, "choose_device", {"cuda": CUDA, "cpu": CPU}.get)
        yield


@pytest.fixture
def cuda_kernels(real_gpu, cuda_device, monkeypatch):
    """MCFAR runs in the CUDA kernels on the harness, which graphs replay and which read nothing back."""
    if not real_gpu:
        from tests.fake_gpu import fake_torch

        fake_torch.force_cuda_backend(monkeypatch)


def simulate_batch(count, shape=(96, 120), ships=2, seed=0):
    images = [
        simulate.picture(shape, ships, looks=4, length_px=(18, 30), contrast_db=(18, 22), seed=seed + index)
        for index in range(count)
    ]
    return np.stack([image.image for image in images])


def to_cuda(array):
    return torch.from_numpy(np.ascontiguousarray(array)).cuda()


def assert_results_equal(actual, expected, pixel_tolerance=0.02, score_tolerance=1e-3):
    """Boxes are paired by position too, since rounding may swap two of nearly equal score."""
    assert [len(result.boxes) for result in actual] == [len(result.boxes) for result in expected]
    assert sum(len(result.boxes) for result in expected) > 0
    for result, reference in zip(actual, expected, strict=True):
        assert (result.boxes.dtype, result.scores.dtype, result.labels.dtype) == ("f4", "f4", "i8")
        assert (np.diff(result.scores) <= 0).all() and result.names == reference.names
        if not len(result.boxes):
            continue
        distances = abs(reference.boxes[:, None] - result.boxes).max(2)
        distances += 100 * abs(reference.scores[:, None] - result.scores)
        order = (distances + (reference.labels[:, None] != result.labels) * 1e3).argmin(1)
        np.testing.assert_allclose(result.boxes[order], reference.boxes, atol=pixel_tolerance)
        np.testing.assert_allclose(result.scores[order], reference.scores, atol=score_tolerance)
        np.testing.assert_array_equal(result.labels[order], reference.labels)
        assert (result.corners is None) == (reference.corners is None)
        if reference.corners is not None:
            # The first corner depends on the sign of the angle, which is arbitrary for a vertical ship.
            corner_distances = abs(result.corners[order][:, :, None] - reference.corners[:, None]).max(3)
            assert corner_distances.min(2).max() <= 5 * pixel_tolerance


@pytest.mark.parametrize(
    "settings", [{}, {"imgsz": 160}, {"resolution": 181}, {"iou": 1}, {"conf": 0.02}], ids=str
)
def test_float32_prediction_from_a_cuda_tensor_equals_the_cpu_result(settings):
    images = simulate_batch(5)
    images[2] = 20
    expected = oeyolo.load(device="cpu").predict(images, **settings)
    actual = oeyolo.load(device="cuda", half=False).predict(to_cuda(images), **settings)
    # Resampling may round a grey level the other way on a GPU.
    is_resampled = settings.keys() & {"imgsz", "resolution"}
    assert_results_equal(actual, expected, *((0.25, 0.01) if is_resampled else ()))


def test_shipped_weights_run_in_half_precision_and_agree_with_the_cpu(real_gpu):
    images = simulate_batch(64 if real_gpu else 2, (256, 256), ships=4)[:, None]
    detector = oeyolo.load(device="cuda")
    assert detector.half
    expected = oeyolo.load(device="cpu").predict(images)
    assert_results_equal(detector.predict(to_cuda(images)), expected, 0.5, 0.01)


def test_weights_that_overflow_float16_run_in_float32():
    network, spec = checkpoint.load_weights(checkpoint.SHIPPED)
    network.body.stage2[0].norm.weight.data *= 1e6
    assert not oeyolo.Detector.of(network, spec, CUDA).half


def test_half_on_the_cpu_raises_value_error():
    with pytest.raises(ValueError, match="half=True needs a CUDA device, got device cpu"):
        oeyolo.load(device="cpu", half=True)


def test_every_input_type_gives_the_cpu_result_in_input_order(tmp_path, real_gpu, monkeypatch):
    cupy = sys.modules.get("cupy") or pytest.importorskip("cupy")
    if not real_gpu:
        monkeypatch.setattr(torch, "from_dlpack", lambda array: torch.as_tensor(array.host))
    first, second = simulate_batch(2)
    small = simulate_batch(1, (70, 64), ships=1)[0]
    colour = np.stack([first, first // 2, np.maximum(first, second)])
    deep = first.astype(np.float32) + 1
    save_image(tmp_path / "small.png", small)
    pairs = [
        (to_cuda(first), first),
        (to_cuda(second)[None], second),
        (to_cuda(small).T, small.T),
        (tmp_path / "small.png", small),
        (second, second),
        (to_cuda(colour), colour.transpose(1, 2, 0)),
        (cupy.asarray(colour.transpose(1, 2, 0)), colour.transpose(1, 2, 0)),
        (cupy.asarray(first)[::-1], first[::-1]),
        (torch.from_numpy(second), second),
        (cupy.asarray(deep), deep),
    ]
    inputs, host_inputs = zip(*pairs, strict=True)
    expected = oeyolo.load(device="cpu").predict(host_inputs, scale="amplitude")
    actual = oeyolo.load(device="cuda", half=False).predict(inputs, scale="amplitude")
    assert_results_equal(actual, expected)
    for result, reference in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(result.picture()[0], reference.picture()[0])


def test_crowded_images_keep_every_box_beside_sparse_ones():
    ships = [simulate.Ship(16 + 32 * row, 16 + 32 * col, 18, 5, 40) for row in range(8) for col in range(8)]
    crowded = simulate.picture((256, 256), ships, looks=4).image
    sparse = simulate_batch(1, (256, 256))[0]
    images = np.stack([sparse, crowded, sparse[::-1], crowded[::-1], sparse.T])
    expected = oeyolo.load(device="cpu").predict(images)
    assert len(expected[1].boxes) > 50
    assert_results_equal(oeyolo.load(device="cuda", half=False).predict(to_cuda(images)), expected)


@pytest.mark.parametrize(
    ("model", "switches"), [("oeyolo-n", {"classes": 3, "bands": 2}), ("oeyolo", {"classes": 2})]
)
def test_other_architectures_give_the_cpu_result(model, switches):
    architecture = Architecture.from_name(model, **switches)
    network = build_seeded_network(architecture, 0)
    images = simulate_batch(2 * architecture.bands, (64, 96)).reshape(2, -1, 64, 96)
    spec = Spec(architecture, tuple("abc"[: architecture.classes]), 96, True, 96)
    # An untrained network's scores vary only once BatchNorm has the statistics of its input.
    network_input = (
        oeyolo.Detector.of(network, spec, CPU).preprocess_images(list(images), [(64, 96)] * 2).clone()
    )
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network(network_input)
        scores = network.eval().decode(network(network_input)).scores.flatten().topk(21).values
    spec = dataclasses.replace(spec, threshold=float(scores[-2:].mean()), vote=False)
    reference = oeyolo.Detector.of(network, spec, CPU)
    detector = oeyolo.Detector(oeyolo.Detector.of(network, spec, CUDA).run, spec, CUDA, half=False)
    assert_results_equal(detector.predict(to_cuda(images)), reference.predict(images), 0.1)


def test_graph_replays_give_the_result_of_each_new_input(cuda_kernels):
    detector, reference = oeyolo.load(device="cuda", half=False), oeyolo.load(device="cpu")
    batches = [simulate_batch(1, (64, 70), 1, seed) for seed in range(graph_cache.EAGER_CALL_COUNT + 3)]
    with torch.inference_mode():
        actual = [detector.predict(to_cuda(batch))[0] for batch in batches]
    assert len(detector._cuda._graphs._captured) == 1
    assert_results_equal(actual, reference.predict([batch[0] for batch in batches]))


def test_a_batch_over_the_pixel_limit_is_split_in_order(monkeypatch):
    monkeypatch.setitem(BATCH_PIXELS, "cuda", 3 * 96 * 128)
    images = simulate_batch(7)
    actual = oeyolo.load(device="cuda", half=False).predict(images, stream=True)
    assert_results_equal(list(actual), oeyolo.load(device="cpu").predict(images))


def test_a_cuda_batch_synchronizes_once_and_transfers_under_2_kb_an_image(cuda_kernels, real_gpu):
    detector, images = oeyolo.load(device="cuda"), to_cuda(simulate_batch(2, (256, 256), ships=8)[:, None])
    detector.predict(images)  # uploads MCFAR's tables
    with count_transfers() as counts:
        results = detector.predict(images)
    assert [len(result.boxes) for result in results] == [8, 8]
    if not real_gpu:
        assert counts.synchronization_count == 1
        assert counts.bytes_to_host + counts.bytes_to_device < 2000 * len(images)


@pytest.mark.gpu(allow_fake=False)
def test_launching_a_batch_does_not_synchronize():
    detector, images = oeyolo.load(device="cuda"), to_cuda(simulate_batch(2)[:, None])
    detector.predict(images)
    torch.cuda.set_sync_debug_mode("error")
    try:
        detector._cuda.launch_batch(images, (96, 120), Selection.from_settings(detector.spec, None, None))
    finally:
        torch.cuda.set_sync_debug_mode("default")
