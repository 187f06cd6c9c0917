"""The suppression and voting rules of `overlap` as tensor operations, for CUDA and for ONNX.

Rows are those of `selection.SelectedBoxes`. All functions accept leading batch axes, and none synchronizes.
"""

import torch
from torch import Tensor

from oeyolo._boxes import compute_iou
from oeyolo._predict import overlap


def clip_boxes(boxes: Tensor, oriented: list[Tensor], limits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of `boxes` in an image whose width and height, twice, are `limits`.

    The second result is True where the clipped box has an area.
    """
    clipped = torch.minimum(boxes.relu(), limits)
    in_image = (clipped[..., 2] > clipped[..., 0]) & (clipped[..., 3] > clipped[..., 1])
    return torch.cat([clipped, boxes, *oriented], -1) if oriented else clipped, in_image


def match_boxes(first: Tensor, second: Tensor, min_iou: float, *, nested: bool) -> Tensor:
    """Whether rows of `first` and `second`, which broadcast, are one ship. `first` has the higher score.

    With `nested`, a box that lies in the first, on its long axis, is the same ship at any IoU.
    """
    ious = compute_iou(first[..., :4], second[..., :4])
    overlaps = ious > min_iou
    if second.shape[-1] == 4:
        return overlaps
    x, y = (
        (second[..., k] + second[..., k + 2]) / 2 - (first[..., k] + first[..., k + 2]) / 2 for k in (0, 1)
    )
    beam, cosine, sine = first[..., -3:].unbind(-1)  # of twice the angle
    norm = (cosine.square() + sine.square()).sqrt()
    cosine, sine = cosine / norm, sine / norm
    # The squared distance from the long axis. Its coefficients need no pass over all pairs.
    offset_squared = x * (x * ((1 - cosine) / 2) - y * sine) + y * y * ((1 + cosine) / 2)
    on_axis = offset_squared <= (beam / 2).clamp(min=overlap.MIN_HALF_BEAM).square()
    is_part = overlaps
    if nested:
        first_area, second_area = (
            (rows[..., 2] - rows[..., 0]) * (rows[..., 3] - rows[..., 1]) for rows in (first, second)
        )
        intersection = ious * (first_area + second_area) / (1 + ious)
        is_part = overlaps | (intersection > overlap.NESTED_FRACTION * second_area)
    coincides = ious > overlap.ONE_SHIP_IOU
    return (coincides & overlaps) | (~coincides & on_axis & is_part)


def suppress_boxes(
    rows: Tensor, labels: Tensor, is_valid: Tensor, min_iou: float, round_count: int
) -> tuple[Tensor, Tensor]:
    """Greedy suppression of (N, K, columns) `rows` sorted by descending score.

    Each round resolves one more link of a chain of overlapping boxes. Return the (N, K) mask of the kept
    boxes, and for each image whether `round_count` rounds reached the greedy result.
    """
    suppresses = match_boxes(rows[:, :, None], rows[:, None], min_iou, nested=True)
    suppresses = (suppresses & (labels[:, :, None] == labels[:, None])).triu(1)
    previous = is_kept = is_valid
    for _ in range(round_count):
        previous, is_kept = is_kept, is_valid & ~(suppresses & is_kept[:, :, None]).any(1)
    return is_kept, (is_kept == previous).all(1)


def vote_boxes(kept: Tensor, kept_labels: Tensor, rows: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return each of the (N, M, columns) `kept` rows as the weighted mean of the `rows` that match it."""
    matches = match_boxes(kept[:, :, None], rows[:, None], overlap.VOTING_IOU, nested=False)
    matches &= kept_labels[:, :, None] == labels[:, None]
    # float64, since a user may allow TF32 in float32 products, which would round a box by a thousandth.
    weights = matches * weights[:, None].double()
    return (weights @ rows.double() / weights.sum(2, keepdim=True)).float()


def compute_vote_weights(scores: Tensor) -> Tensor:
    """Return the weight of each box in `vote_boxes`, as in `overlap.vote`."""
    return scores.square() + 1e-12
