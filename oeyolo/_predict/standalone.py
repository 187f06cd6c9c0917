"""Prediction on one image as a torch module that ONNX can hold: from pixels to final boxes.

Suppression and voting work on the list of box pairs that intersect, so the box count needs no fixed limit.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oeyolo._boxes import compute_oriented_corners
from oeyolo._predict.overlap import VOTING_IOU
from oeyolo._predict.selection import Selection
from oeyolo._predict.tensor_selection import clip_boxes, compute_vote_weights, match_boxes
from oeyolo._preprocessing.exportable import length_to_tensor, levels_to_input, pixels_to_levels
from oeyolo._spec import Spec
from oeyolo.model.inference import InferenceNetwork

_SUPPRESSION_ROUNDS = 16  # each resolves one more link of a chain of overlapping boxes


class Standalone(nn.Module):
    """Maps one image, (H, W) or (bands, H, W), to its boxes, scores, labels and any corners, best first."""

    def __init__(self, decoded: InferenceNetwork, spec: Spec, selection: Selection) -> None:
        super().__init__()
        self.decoded, self.spec, self.selection = decoded, spec, selection

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        levels = pixels_to_levels(pixels, self.spec)
        limits, source_limits = (
            torch.stack([length_to_tensor(x.shape[-1]), length_to_tensor(x.shape[-2])] * 2)
            for x in (levels, pixels)
        )
        rows, scores, labels = self._find_candidates(self.decoded(levels_to_input(levels, self.spec)), limits)
        first, second = _find_intersecting_pairs(rows, labels, levels.shape[-2])
        is_kept = self._suppress_boxes(rows, scores, first, second)
        if self.spec.vote:
            rows = _vote_boxes(rows, scores, *_filter_pairs(first, second, is_kept[first]))
        kept = torch.nonzero(is_kept)[:, 0]
        rows, zoom = rows[kept], source_limits / limits
        outputs = rows[:, :4] * zoom, scores[kept], labels[kept]
        if self.spec.architecture.rotated:
            return *outputs, compute_oriented_corners(rows[:, 4:8], rows[:, 8:]) * zoom[:2]
        return outputs

    def _find_candidates(self, cells: tuple[Tensor, ...], limits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows, scores and labels of the candidates, by descending score."""
        boxes, cell_scores, *oriented = (output[0] for output in cells)
        rows, in_image = clip_boxes(boxes, oriented, limits)
        indices, labels = torch.nonzero(in_image[:, None] & (cell_scores >= self.selection.min_score)).unbind(
            1
        )
        # Otherwise the exporter's bound on the number of pairs overflows int64.
        torch._check(indices.shape[0] <= 1 << 30)
        scores = cell_scores[indices, labels]
        order = scores.argsort(descending=True)
        return rows[indices[order]], scores[order], labels[order]

    def _suppress_boxes(self, rows: Tensor, scores: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Return the mask of the boxes that greedy suppression keeps."""
        is_kept = is_valid = scores >= self.selection.conf
        first, second = _filter_pairs(first, second, (first < second) & is_valid[second])
        matches = match_boxes(rows[first], rows[second], self.selection.iou, nested=True)
        first, second = _filter_pairs(first, second, matches)
        for _ in range(_SUPPRESSION_ROUNDS):
            is_kept = is_valid & (
                torch.zeros_like(scores).scatter_add(0, second, is_kept[first].float()) == 0
            )
        return is_kept


def _find_intersecting_pairs(rows: Tensor, labels: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Return index pairs, in both orders, that include all intersecting boxes of one class.

    With the boxes sorted by their top edge, each is compared only with those that start above its bottom.
    """
    order = rows[:, 1].argsort()
    (left, top, right, bottom), labels = rows[order][:, :4].unbind(1), labels[order]
    ones = torch.ones_like(labels)
    positions = ones.cumsum(0) - 1
    stops = ones.new_zeros(height + 1).scatter_add(0, top.long(), ones).cumsum(0)[bottom.long()]
    follower_counts = stops - positions - 1
    offsets = torch.nonzero(positions < F.pad(follower_counts, (0, 1)).max())[:, 0] + 1
    followers = torch.minimum(positions[:, None] + offsets, stops[:, None] - 1)
    intersects = (left[followers] < right[:, None]) & (right[followers] > left[:, None])
    first, columns = torch.nonzero(intersects & (offsets <= follower_counts[:, None])).unbind(1)
    second = first + columns + 1
    first, second = _filter_pairs(order[first], order[second], labels[first] == labels[second])
    return torch.cat([first, second]), torch.cat([second, first])


def _filter_pairs(first: Tensor, second: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    indices = torch.nonzero(mask)[:, 0]
    return first[indices], second[indices]


def _vote_boxes(rows: Tensor, scores: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return `rows` with each of `first` averaged with those of `second` that match it."""
    first, second = _filter_pairs(
        first, second, match_boxes(rows[first], rows[second], VOTING_IOU, nested=False)
    )
    weights = compute_vote_weights(scores)
    # Offsets from the box itself keep float32's precision far from the origin.
    offsets = weights[second][:, None] * (rows[second] - rows[first])
    sums = torch.zeros_like(rows).scatter_add(0, first[:, None].expand_as(offsets), offsets)
    return rows + sums / weights.scatter_add(0, first, weights[second])[:, None]
