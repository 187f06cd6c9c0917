"""The batched assignments and losses against per-image loops."""

import numpy as np
import pytest
import torch

from oeyolo.model.heads import AnchorHead, PointHead
from oeyolo.training.assignment import Assigner
from oeyolo.training.loss import loss_for
from oeyolo.training.targets import IGNORE_LABEL
from tests.detector import reference
from tests.detector.simulated import build_targets

SIDE = 128


def draw_truths(rng, classes):
    """No box; one box; a cluster; and boxes in corners, mid-cell and too thin for an anchor."""

    def draw_boxes(count, low, high):
        centres, halves = rng.uniform(low, high, (count, 2)), np.exp(rng.uniform(1, 4, (count, 2)))
        return np.hstack([centres - halves, centres + halves]).clip(0, SIDE).astype(np.float32).tolist()

    edge_cases = [[0, 0, 6, 5], [120, 117, 128, 128], [30, 40, 42, 65], [60, 3, 62, 120]]
    batch = [[], draw_boxes(1, 10, 118), draw_boxes(7, 50, 70), edge_cases]
    return [[[*box, rng.integers(classes)] for box in boxes] for boxes in batch]


def draw_maps(head, seed):
    generator, channels = torch.Generator().manual_seed(seed), head.layers[0].out_channels
    shapes = [(4, channels, SIDE // stride, SIDE // stride) for stride in head.strides]
    return [(0.6 * torch.randn(shape, generator=generator)).requires_grad_() for shape in shapes]


def assert_same_loss_and_gradient(actual, expected, maps):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-7)
    for actual_gradient, expected_gradient in zip(
        *(torch.autograd.grad(x.sum(), maps) for x in (actual, expected)), strict=True
    ):
        torch.testing.assert_close(actual_gradient, expected_gradient, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("class_outputs", [0, 1, 3])
@pytest.mark.parametrize("assignment", ["plain", "ota"])
@pytest.mark.parametrize("pool_levels", [False, True])
def test_anchor_loss_and_gradient_match_the_reference(assignment, class_outputs, pool_levels, seed):
    head = AnchorHead([1, 1, 1], class_outputs, implicit=False)
    batch, maps = draw_truths(np.random.default_rng(seed), max(class_outputs, 1)), draw_maps(head, seed)
    actual = loss_for(head, SIDE, assignment, pool_levels=pool_levels)(
        maps, build_targets(batch, 7 + 5 * seed)
    )
    assert_same_loss_and_gradient(
        actual,
        reference.AnchorReference(maps, head.anchors, SIDE).compute_loss(batch, assignment, pool_levels),
        maps,
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("classes", [1, 3])
def test_point_loss_and_gradient_match_the_reference(classes, seed):
    head = PointHead([1, 1, 1], (4, 8, 16), classes)
    batch, maps = draw_truths(np.random.default_rng(seed), classes), draw_maps(head, seed)
    actual = loss_for(head, SIDE, "ota")(maps, build_targets(batch, 7 + 5 * seed))
    assert_same_loss_and_gradient(actual, reference.compute_point_loss(maps, batch), maps)


@pytest.mark.parametrize("head", [AnchorHead([1] * 3, 2, implicit=False), PointHead([1] * 3, (4, 8, 16), 2)])
def test_a_batch_without_objects_only_pushes_scores_down(head):
    maps = draw_maps(head, 0)
    box, scores, classes = loss = loss_for(head, SIDE, "ota")(maps, build_targets([[]] * 4, 1))
    assert box == classes == 0 < scores
    assert all((gradient >= 0).all() for gradient in torch.autograd.grad(loss.sum(), maps))


def test_loose_labels_lower_a_ships_score_less():
    head, targets = PointHead([1, 1, 1], (4, 8, 16), 1), build_targets([[[40, 40, 70, 52, 0]]] * 4, 1)
    assigner, raw = Assigner(head, SIDE), head.flatten_maps(draw_maps(head, 0)).detach()
    exact, loose = (
        assigner.assign_task_aligned(variant, raw).weights.amax(1)
        for variant in (targets, targets._replace(weights=targets.weights / 4))
    )
    assert (exact < 0.9).all()
    torch.testing.assert_close(loose, exact.sqrt())


def test_every_tiny_box_gets_a_positive():
    head = PointHead([1, 1, 1], (4, 8, 16), 1)
    corners = np.random.default_rng(0).uniform(0, 6, (4, 11, 2)) + 12 * np.arange(11)[:, None]
    targets = build_targets(np.concatenate([corners, corners + 1.5, np.zeros((4, 11, 1))], 2).tolist(), 11)
    assigned = Assigner(head, SIDE).assign_task_aligned(
        targets, head.flatten_maps(draw_maps(head, 0)).detach()
    )
    assert (assigned.weights.view(4, 11, -1).amax(2) > 0).all()


@pytest.mark.parametrize("head", [AnchorHead([1] * 3, 1, implicit=False), PointHead([1] * 3, (4, 8, 16), 1)])
def test_an_ignore_region_removes_only_the_background_gradient_inside_it(head):
    maps, ship, loss = draw_maps(head, 0), [40, 40, 70, 52, 0], loss_for(head, SIDE)
    without, with_region, all_ignored = (
        torch.autograd.grad(loss(maps, build_targets([[ship, *regions]] * 4, 2)).sum(), maps)
        for regions in ([], [[64, 80, 128, 128, IGNORE_LABEL]], [[0, 0, 128, 128, IGNORE_LABEL]])
    )
    for stride, expected, actual in zip(head.strides[:2], without, with_region, strict=False):
        expected[:, :, 80 // stride :, 64 // stride :] = 0
        torch.testing.assert_close(actual, expected)
    # Positives are still trained inside a region.
    assert 0 < sum(gradient[0].any(0).sum() for gradient in all_ignored) <= 10


def test_a_box_of_weight_zero_supervises_score_centre_and_oriented_box_but_not_size():
    head = PointHead([1] * 3, (4, 8, 16), 1, rotated=True)
    maps, targets = draw_maps(head, 0), build_targets([[[40, 40, 70, 60, 0, 32, 8, 0.6, 0.8]]] * 4, 1)
    loss = loss_for(head, SIDE)(maps, targets._replace(weights=0 * targets.weights))
    magnitudes = head.flatten_maps(torch.autograd.grad(loss.sum(), maps)).abs().sum((0, 1))
    assert (magnitudes[2:4] < 1e-5).all()
    assert (magnitudes[[0, 1, 4, 5, 6, 7, 8]] > 0.01).all()
