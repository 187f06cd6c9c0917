"""Merging two annotations of one image, of which one has axis-aligned boxes and the other rotated ones."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from oeyolo._boxes import compute_iou
from oeyolo.data.labels import Label

_MIN_PAIRING_IOU = 0.2
"""The minimum IoU of two labels' axis-aligned boxes for them to be one object."""


def attach_corners(axis_aligned: list[Label], rotated: list[Label]) -> list[Label]:
    """Return the `axis_aligned` labels, each with the corners of its matching rotated label, if any."""
    axis_aligned = list(dict.fromkeys(axis_aligned))
    axis_aligned_boxes, rotated_bounds = (
        torch.tensor([x.box for x in labels]).view(-1, 4).float() for labels in (axis_aligned, rotated)
    )
    overlaps: np.ndarray = compute_iou(axis_aligned_boxes[:, None], rotated_bounds).numpy()
    paired = list(axis_aligned)
    for label_index, rotated_index in zip(*linear_sum_assignment(overlaps, maximize=True), strict=True):
        if overlaps[label_index, rotated_index] >= _MIN_PAIRING_IOU:
            paired[label_index] = axis_aligned[label_index]._replace(corners=rotated[rotated_index].corners)
    return paired
