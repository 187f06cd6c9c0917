"""Axis-aligned and oriented boxes, each with its values in the last axis. The other axes broadcast.

A box is axis-aligned: x0, y0, x1, y1. An oriented box has the same centre, and holds length, width, and the
cosine and sine of twice the angle of its long axis, clockwise from x. Doubling gives a ship and its rotation
by 180 degrees one direction, so oriented boxes can be compared and averaged with no discontinuity in the
angle.
"""

import math

import torch
from torch import Tensor

EPSILON = 1e-7


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return intersection over union."""
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = a.unbind(-1), b.unbind(-1)
    width = (torch.minimum(ax1, bx1) - torch.maximum(ax0, bx0)).relu()
    height = (torch.minimum(ay1, by1) - torch.maximum(ay0, by0)).relu()
    intersection = width * height
    return intersection / (((ax1 - ax0) * (ay1 - ay0) + EPSILON) + (bx1 - bx0) * (by1 - by0) - intersection)


def compute_ciou(a: Tensor, b: Tensor) -> Tensor:
    """Return complete IoU (Zheng et al., AAAI 2020): IoU less penalties for distance and for shape."""
    (a_low, a_high), (b_low, b_high) = a.split(2, -1), b.split(2, -1)
    overlap = compute_iou(a, b)
    distance = (a_low + a_high - b_low - b_high).square().sum(-1) / 4
    diagonal = (torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low)).square().sum(-1) + EPSILON
    shape = (
        4
        / math.pi**2
        * (_compute_aspect_angle(a_high - a_low) - _compute_aspect_angle(b_high - b_low)).square()
    )
    weight = shape.detach() / (1 + EPSILON - overlap.detach() + shape.detach())
    return overlap - distance / diagonal - weight * shape


def compute_long_axis(oriented_boxes: Tensor) -> Tensor:
    """Return the unit vector x, y of each oriented box's long axis."""
    cosine, sine = oriented_boxes[..., 2], oriented_boxes[..., 3]
    cosine = cosine / (cosine.square() + sine.square()).sqrt().clamp(min=EPSILON)
    x, y = ((1 + cosine) / 2).relu().sqrt(), ((1 - cosine) / 2).relu().sqrt()
    return torch.stack([x, torch.where(sine < 0, -y, y)], -1)


def compute_oriented_corners(boxes: Tensor, oriented_boxes: Tensor) -> Tensor:
    """Return (..., 4, 2): x and y of each oriented box's corners, clockwise on screen, a long side first."""
    centre, axis = (boxes[..., :2] + boxes[..., 2:]) / 2, compute_long_axis(oriented_boxes)
    along = axis * oriented_boxes[..., :1] / 2
    across = torch.stack([-axis[..., 1], axis[..., 0]], -1) * oriented_boxes[..., 1:2] / 2
    stern, bow = centre - along, centre + along
    return torch.stack([stern - across, bow - across, bow + across, stern + across], -2)


def _compute_aspect_angle(size: Tensor) -> Tensor:
    width, height = size.unbind(-1)
    return torch.atan(width / (height + EPSILON))
