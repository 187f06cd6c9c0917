"""Settings, schedules, optimisers and anchors."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import oeyolo
from oeyolo._spec import Spec
from oeyolo.data import Sample
from oeyolo.model.heads import DEFAULT_ANCHORS
from oeyolo.training import anchors, schedule
from oeyolo.training.optimizer import Optimizer, orthogonalize_matrices
from oeyolo.training.settings import complete_settings, normalize_overrides
from oeyolo.training.step import TrainingStep
from tests.detector.simulated import build_targets


def build_settings(**overrides):
    return complete_settings(normalize_overrides("data", overrides))


def test_the_paper_recipe_gives_the_published_schedule():
    settings = build_settings(model="oeyolo", recipe="paper")
    assert (settings.optimizer, settings.lr, settings.batch, settings.epochs) == ("adam", 0.01, 16, 100)
    rates, updates = schedule.build_schedule(settings, steps_per_epoch=100)

    def compute_cosine(epoch):
        return 0.01 * (0.01 + 0.99 * (1 + math.cos(math.pi * epoch / 100)) / 2)

    np.testing.assert_allclose(rates[0, :2], [0, 0.1])
    np.testing.assert_allclose(rates[500, :2], [compute_cosine(5) / 2, (compute_cosine(5) + 0.1) / 2])
    np.testing.assert_allclose(rates[5000:5100, :2], compute_cosine(50))
    assert updates[:100].all()
    assert updates[2000:2100].tolist() == [False, False, False, True] * 25
    assert 1 - rates[-1, 2] == pytest.approx(0.9999 * (1 - math.exp(-updates.sum() / 2000)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epoch": 3}, "no setting called 'epoch'; did you mean 'epochs'"),
        ({"pfa": 0.1}, "did you mean 'mcfar_pfa'"),
        ({"LR0": 0.1}, "did you mean 'lr'"),
        ({"xyzzy": 1}, "no setting called 'xyzzy'$"),
        ({"mcfar_pfa": 2}, "mcfar settings are wrong: pfa"),
        ({"shares": [1, 0]}, "shares must be a positive number"),
        ({"rotated_only": [2]}, "rotated_only must be true or false"),
        ({"device_cache_gb": -1}, "device_cache_gb must be 0 or more"),
        ({"model": "oeyolo", "rotated": True}, "need the model oeyolo-n"),
        ({"model": "oeyolo", "stretch": 0.5}, "stretch needs native"),
        ({"epochs": 0}, "epochs must be from 1"),
        ({"epochs": 2.5}, "epochs must be int"),
        ({"lr": math.nan}, "lr must be from"),
        ({"imgsz": 250}, "multiple of 32"),
        ({"recipe": "best"}, "recipe must be one of"),
        ({"turns": "yes"}, "turns must be bool"),
        ({"freeze": True}, "freeze needs weights"),
        ({"scale": "dB2"}, "scale must be one of"),
    ],
)
def test_invalid_settings_raise_an_error_that_names_them(overrides, message):
    with pytest.raises(ValueError, match=message):
        build_settings(**overrides)


@pytest.mark.parametrize(("name", "reference"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_adam_decays_only_weights_and_uses_the_bias_rate_for_biases(name, reference):
    network = oeyolo.build("oeyolo-n").place(torch.device("cpu"))
    reference_network = copy.deepcopy(network)
    optimizer = Optimizer(network, build_settings(optimizer=name, batch=64, weight_decay=0.3))
    named = list(reference_network.named_parameters())
    reference_optimizer = reference(
        [
            {"params": [p], "weight_decay": 0.3 * (p.ndim == 4), "lr": 0.02 if n.endswith("bias") else 0.01}
            for n, p in named
        ],
        foreach=False,
    )
    for _ in range(3):
        for p, q in zip(network.parameters(), reference_network.parameters(), strict=True):
            q.grad = torch.rand_like(q) + 0.5
            p.grad = q.grad.clone()
        optimizer.accumulate_gradients()
        optimizer.apply_gradients(torch.tensor(0.01), torch.tensor(0.02))
        reference_optimizer.step()
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


@pytest.mark.parametrize("shape", [(2, 16, 144), (1, 48, 24)])
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape, dtype, rounding):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalize_matrices(matrices.to(dtype)).float() @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=rounding, rtol=0)
    assert 0.6 < diagonal.min() <= diagonal.max() < 1.35


@pytest.mark.parametrize("rank", [1, 5, 48])
def test_float32_is_enough_to_orthogonalise_at_any_rank(rank):
    generator = torch.Generator().manual_seed(rank)
    matrices = torch.randn(2, 48, rank, generator=generator) @ torch.randn(2, rank, 200, generator=generator)
    expected = orthogonalize_matrices(matrices.double())
    assert (orthogonalize_matrices(matrices) - expected).norm() < 3e-4 * expected.norm()


def test_the_moving_average_follows_weights_and_statistics():
    settings = build_settings(imgsz=64, batch=2)
    spec = Spec(settings.build_architecture(1), ("ship",), 64, True, 64)
    training_step = TrainingStep(oeyolo.build("oeyolo-n"), spec, settings, torch.device("cpu"), 10)
    expected = {
        name: x.clone() for name, x in training_step.network.state_dict().items() if x.is_floating_point()
    }
    for step in range(4):
        training_step.compute_gradients(
            torch.rand(2, 2, 64, 64), build_targets([[[10, 10, 30, 20, 0]]] * 2, 1)
        )
        training_step.update_weights(step)
        for name, x in expected.items():
            x.lerp_(training_step.network.state_dict()[name], 20 / (step + 20))
    torch.testing.assert_close(
        {name: training_step.average.state_dict()[name] for name in expected}, expected
    )


def build_samples(sizes):
    boxes = np.hstack([np.zeros_like(sizes), sizes])
    return [
        Sample(Path("x"), (800, 800), part, np.zeros(len(part), int), np.zeros(len(part), bool))
        for part in np.split(boxes, 20)
    ]


def test_anchors_are_refitted_only_to_boxes_that_they_miss():
    default = np.array(DEFAULT_ANCHORS, float)
    sizes = np.exp(np.random.default_rng(0).uniform(1.3, 4, (200, 2)))
    assert anchors.refit_anchors(default, build_samples(3 * sizes), None, 0) is default

    fitted = anchors.refit_anchors(default, build_samples(sizes), 256, 0)
    assert (
        anchors.compute_coverage(default, sizes * 0.32)
        < 0.7
        < 0.97
        < anchors.compute_coverage(fitted, sizes * 0.32)
    )
    assert (np.diff(fitted.prod(2).ravel()) >= 0).all()
