"""The public components: the data set, loss and decoding in a custom loop, and a custom body."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import oeyolo
from oeyolo import _checkpoint as checkpoint
from oeyolo._boxes import compute_iou
from oeyolo.training import Targets, TrainingSet, loss_for
from tests.detector.simulated import NO_AUGMENTATION, simulate_images, write_yolo


def build_small_body(channels=2):
    sizes = ((channels, 16), (16, 32), (32, 32))
    layers = [(nn.Conv2d(*size, 3, 2, 1), nn.BatchNorm2d(size[1]), nn.ReLU()) for size in sizes]
    return nn.Sequential(*(layer for stage in layers for layer in stage))


def test_custom_training_loop_learns_and_its_weights_load(tmp_path):
    scenes = simulate_images(2)
    torch.manual_seed(0)
    samples = TrainingSet(write_yolo(tmp_path, {"train": scenes, "val": scenes}), imgsz=64, **NO_AUGMENTATION)
    network = samples.network
    loss, optimizer = loss_for(network.head, 64), torch.optim.Adam(network.parameters(), 0.003)
    images, targets = next(iter(torch.utils.data.DataLoader(samples, batch_size=2)))
    assert isinstance(targets, Targets)
    for _ in range(40):
        optimizer.zero_grad()
        loss(network(images), targets).sum().backward()
        optimizer.step()
    predictions = network.decode(network(images))
    for sea, boxes, scores in zip(scenes, predictions.boxes, predictions.scores, strict=True):
        assert compute_iou(boxes[scores.argmax()], torch.from_numpy(sea.boxes)).max() > 0.7
    assert predictions.corners is None

    samples.save(tmp_path / "own.safetensors", network)
    torch.testing.assert_close(
        checkpoint.load_weights(tmp_path / "own.safetensors")[0].state_dict(), network.state_dict()
    )
    with pytest.raises(ValueError, match="the spec is for"):
        samples.save(tmp_path / "other.safetensors", oeyolo.build("oeyolo-n", 3))
    with pytest.raises(ValueError, match="imgsz 64, and got 96 x 96"):
        loss(network(torch.zeros(2, 2, 96, 96)), targets)


def test_samples_follow_torchs_seed_after_pickling(tiny_set):
    samples = TrainingSet(tiny_set, imgsz=64)
    drawn = []
    for training_set, seed in ((samples, 1), (pickle.loads(pickle.dumps(samples)), 1), (samples, 2)):
        torch.manual_seed(seed)
        drawn.append(training_set[3][0])
    assert torch.equal(drawn[0], drawn[1])
    assert not torch.equal(drawn[0], drawn[2])


def test_targets_from_custom_labels_have_padding_and_oriented_boxes():
    corners = [[[20, 10], [44, 28], [38, 36], [14, 18]]]
    targets = Targets.of([[], [[14, 10, 44, 36]]], [[], [2]], [[], corners])
    assert targets.labels.tolist() == [[-1], [2]]
    np.testing.assert_allclose(targets.hulls[1, 0], [30, 10, 7 / 25, 24 / 25], atol=1e-5)


def test_custom_body_trains_resumes_and_loads(run_training, tmp_path):
    torch.manual_seed(0)
    scenes, body = simulate_images(2), build_small_body()
    body.register_parameter("unused", nn.Parameter(torch.ones(3, 3)))
    before = {name: tensor.clone() for name, tensor in body.state_dict().items()}
    data, rows = write_yolo(tmp_path / "data", {"train": scenes, "val": scenes}), []
    sparse = {"epochs": 80, "val_every": 80, "save_every": 80, "lr": 0.01, "batch": 2}
    best = (
        run_training(data=data, body=body, on_epoch=rows.append, **sparse, **NO_AUGMENTATION)
        / "best.safetensors"
    )
    assert rows[-1]["ap50"] > 0.9
    torch.testing.assert_close(body.state_dict(), before)
    run_training(data=data, body=body, resume=True, **sparse)

    assert checkpoint.load_weights(best, body)[0].head.strides == (8,)
    with pytest.raises(ValueError, match="pass such a module as body"):
        oeyolo.load(best)
    with pytest.raises(ValueError, match="does not hold the weights"):
        checkpoint.load_weights(best, build_small_body())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (build_small_body(3), r"must take \(N, 2, H, W\)"),
        (nn.Flatten(), "must return feature maps"),
        (nn.MaxPool2d(3), "strides that divide 32"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(body, message):
    with pytest.raises(ValueError, match=message):
        oeyolo.build(body)


def test_oeyolo_s_trains_from_the_widened_shipped_weights_and_predicts(run_training):
    best = run_training(model="oeyolo-s", weights="shipped", epochs=1, lr=0) / "best.safetensors"
    network, shipped = checkpoint.load_weights(best)[0], checkpoint.load_weights("shipped")[0]
    assert network.architecture.name == "oeyolo-s"
    torch.testing.assert_close(network.body.stage2[0].conv.weight[16:], shipped.body.stage2[0].conv.weight)
    assert len(oeyolo.load(best, device="cpu").predict([simulate_images(1)[0].image])) == 1
