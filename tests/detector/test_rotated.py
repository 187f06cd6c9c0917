"""Rotated boxes in training: their labels through augmentation, their loss, and learning them."""

import math

import numpy as np
import pytest
import shapely
import torch

from oeyolo import _checkpoint as checkpoint
from oeyolo._boxes import compute_iou, compute_oriented_corners
from oeyolo.model.heads import PointHead
from oeyolo.training import Targets, TrainingSet, loss_for
from oeyolo.training.assignment import Assigner
from oeyolo.training.loss import compute_oriented_box_error
from sarcfar import simulate
from tests.detector import simulated
from tests.detector.simulated import NO_AUGMENTATION, build_targets, simulate_images, write_obb, write_yolo


def compute_polygon_iou(first, second):
    first, second = shapely.Polygon(first), shapely.Polygon(second)
    return first.intersection(second).area / first.union(second).area


@pytest.mark.parametrize("axis_deg", [0, 1, 45, 89, 90, 91, 135, 179.5])
@pytest.mark.parametrize("first_corner", range(2))
def test_corners_round_trip_through_an_oriented_box(axis_deg, first_corner):
    ship = simulate.Ship(30, 40, 24, 6, axis_deg)
    corners = np.roll(simulated.compute_ship_corners(ship), first_corner, 0)
    targets = Targets.of([[ship.box]], corners=[[corners]])
    assert compute_polygon_iou(compute_oriented_corners(targets.boxes, targets.hulls)[0, 0], corners) > 0.999


@pytest.mark.parametrize("settings", [{}, {"native": False}, {"moor": 1.0}, {"gaps": 1.0}])
def test_oriented_boxes_follow_zooms_flips_turns_and_mosaics(tmp_path, settings):
    ships = [[simulate.Ship(45, 40 + 5 * n, 40, 9, 20 + 35 * n, 30)] for n in range(4)]
    scenes = [simulate.picture((96, 110), image_ships, looks=20, sea_level=10) for image_ships in ships]
    torch.manual_seed(0)
    data = write_obb(tmp_path, {"train": scenes, "val": scenes[:1]})
    samples = TrainingSet(data, imgsz=128, gain=0, gamma=0, **settings).__getitems__([0, 1, 2, 3] * 4)
    y, x = np.mgrid[:128, :128] + 0.5
    brightness = [
        images[0].numpy()[shapely.contains_xy(shapely.Polygon(corners), x, y)].mean()
        for images, targets in samples
        for corners in compute_oriented_corners(targets.boxes, targets.hulls)[targets.hulls[:, 1] > 0]
    ]
    assert len(brightness) > (24 if "moor" in settings else 8)
    assert min(brightness) > 0.5
    assert np.median(brightness) > 0.75


def test_the_oriented_box_error_penalizes_size_and_angle_but_not_the_angle_of_a_square():
    def make_oriented_box(length, width, degrees):
        doubled = math.radians(2 * degrees)
        return torch.tensor([length, width, math.cos(doubled), math.sin(doubled)])

    floor = compute_oriented_box_error(make_oriented_box(40, 10, 0), make_oriented_box(40, 10, 0))
    assert compute_oriented_box_error(
        make_oriented_box(80, 5, 180), make_oriented_box(40, 10, 0)
    ) - floor == pytest.approx(2 * math.log(2), abs=1e-4)
    assert compute_oriented_box_error(
        make_oriented_box(40, 10, 90), make_oriented_box(40, 10, 0)
    ) == pytest.approx(2 * 0.75 * 2, abs=1e-3)
    assert compute_oriented_box_error(make_oriented_box(10, 10, 90), make_oriented_box(10, 10, 0)) == 0


def test_axis_aligned_labels_give_no_gradient_to_the_oriented_outputs():
    generator = torch.Generator().manual_seed(0)
    maps = [torch.randn(1, 9, 64 // s, 64 // s, generator=generator).requires_grad_() for s in (4, 8, 16)]
    targets = build_targets([[[10, 10, 40, 30, 0]]], 3)
    loss = loss_for(PointHead([1] * 3, (4, 8, 16), 1, rotated=True), 64)(maps, targets)
    axis_aligned = [x[:, [0, 1, 2, 3, 8]] for x in maps]
    torch.testing.assert_close(loss, loss_for(PointHead([1] * 3, (4, 8, 16), 1), 64)(axis_aligned, targets))
    assert not any(gradient[:, 4:8].any() for gradient in torch.autograd.grad(loss.sum(), maps))


def test_adjacent_ships_are_assigned_only_cells_inside_them():
    ships = [simulate.Ship(50 + 7 * n, 50 + 7 * n, 60, 8, 45) for n in range(2)]
    targets = Targets.of(
        [[ship.box for ship in ships]], corners=[list(map(simulated.compute_ship_corners, ships))]
    )
    assert compute_iou(*targets.boxes[0]) > 0.5
    assigner = Assigner(PointHead([1], (4,), 1, rotated=True), 128)
    chosen = assigner.assign_task_aligned(
        targets, torch.randn(1, 1024, 9, generator=torch.Generator().manual_seed(0))
    )
    for slot, ship in enumerate(ships):
        x, y = assigner.grid[chosen.cells[(chosen.slots == slot) & (chosen.weights > 0)], :2].T.numpy()
        assert len(x) > 2
        assert shapely.contains_xy(
            shapely.Polygon(simulated.compute_ship_corners(ship)).buffer(0.1), x, y
        ).all()


def test_oriented_boxes_are_learnt_when_only_one_of_two_data_sets_has_them(run_training, tmp_path):
    images = simulate_images(2, ships=1, length_px=(28, 36))
    rotated = write_obb(tmp_path / "rotated", {"train": images, "val": images})
    axis_aligned = write_yolo(
        tmp_path / "upright", {"train": simulate_images(1, seed=9), "val": simulate_images(1, seed=9)}
    )
    run = run_training(
        data=[rotated, axis_aligned], epochs=70, batch=3, val_every=70, save_every=70, **NO_AUGMENTATION
    )
    network, samples = (
        checkpoint.load_weights(run / "best.safetensors")[0],
        TrainingSet(rotated, imgsz=64, **NO_AUGMENTATION),
    )
    for index, sea in enumerate(images):
        with torch.no_grad():
            predictions = network.eval().decode(network(samples[index][0][None]))
        assert (
            compute_polygon_iou(
                predictions.corners[0, predictions.scores.argmax()],
                simulated.compute_ship_corners(sea.ships[0]),
            )
            > 0.65
        )
    with pytest.raises(ValueError, match="has no rotated box"):
        run_training("other", axis_aligned, rotated=True)
