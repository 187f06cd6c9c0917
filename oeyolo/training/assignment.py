"""Label assignment: which cells are positives for which boxes, vectorized over a batch in fixed shapes.

Every target slot has the same number of candidate cells near its centre, so the cost depends on the number of
boxes and not on the image size.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from oeyolo._boxes import compute_iou, compute_long_axis
from oeyolo.model.heads import Head
from oeyolo.training.targets import IGNORE_LABEL, MIN_EDGE_WEIGHT, Targets

MIN_FIT = 0.25
"""An anchor fits a box if neither side differs from the box's by more than this factor."""
TOP_K = 10


class Assignment(NamedTuple):
    """Tensors of shape (N, candidates)."""

    cells: Tensor
    slots: Tensor
    weights: Tensor
    """0 for a candidate that is not a positive; else 1 or, if task-aligned, its target score."""


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return (N, K, D): rows `index` (N, K) of `values` (N, rows, D)."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[2]))


class Assigner:
    """The assignments for one head at one input size. Create it once the head is on its device."""

    def __init__(self, head: Head, imgsz: int) -> None:
        device = head.anchors.device
        self.head, self.imgsz = head, imgsz
        self.grid = head.build_grid(imgsz, imgsz)
        self.strides = torch.tensor(head.strides, device=device)[:, None, None]
        self.cell_centres = [torch.arange(x / 2, imgsz, x, device=device) for x in head.strides]
        self.sides = imgsz // self.strides
        self.level_cells = self.sides.square() * head.anchors.shape[1]
        self.first_cells = self.level_cells.cumsum(0) - self.level_cells
        self.neighbour_axes = torch.tensor([[0, 0], [1, 0], [0, 1]], device=device)
        offsets = torch.arange(-2, 3, device=device)
        self.window = torch.cartesian_prod(offsets, offsets)
        # A level takes the boxes from 2 to 16 strides long, and those that no other level would.
        min_lengths = [0.0, *(2.0 * stride for stride in head.strides[1:])]
        max_lengths = [max(16.0 * stride, 2.0 * following) for stride, following in pairwise(head.strides)]
        self.min_lengths = torch.tensor(min_lengths, device=device)[:, None]
        self.max_lengths = torch.tensor([*max_lengths, torch.inf], device=device)[:, None]

    def flatten_maps(self, maps: Sequence[Tensor]) -> Tensor:
        """Return (N, cells, values) of a network's output, which must be for samples of this size."""
        rows, columns = (side * self.head.strides[0] for side in maps[0].shape[2:])
        if rows != self.imgsz or columns != self.imgsz:
            raise ValueError(f"the loss is for samples of imgsz {self.imgsz}, and got {columns} x {rows}")
        return self.head.flatten_maps(maps)

    def assign_plain(self, targets: Targets) -> Assignment:
        """Every anchor that fits, at the centre's cell and its two nearest neighbours.

        Candidates are in the order slot, level, position, anchor.
        """
        centres, sizes = _get_centres_and_sizes(targets)
        position = centres / self.strides
        centre_cell = position.floor()
        steps = (position - centre_cell - 0.5).sign() * self.neighbour_axes
        first, valid = self._locate_cells((centre_cell + steps).long(), targets)
        valid = valid & (steps.abs().sum(-1) == self.neighbour_axes.sum(-1))
        ratios = sizes / self.head.anchors
        fits = torch.minimum(ratios, 1 / ratios).amin(-1) > MIN_FIT
        cells = first[..., None] + torch.arange(fits.shape[-1], device=first.device)
        return _flatten_assignment(cells, (valid[..., None] & fits[..., None, :]).float())

    def assign_ota(self, targets: Targets, raw: Tensor) -> Assignment:
        """Each box takes as many of the cheapest plain positives, of any box, as their IoUs add up to."""
        cells, _, weights = self.assign_plain(targets)
        is_candidate = self._resolve_conflicts(cells, weights)
        values = gather_rows(raw, cells)
        eligible = is_candidate[:, None] & (targets.labels[..., None] >= 0)
        overlaps = (
            compute_iou(targets.boxes[:, :, None], self.head.decode_boxes(values, self.grid[cells])[:, None])
            * eligible
        )
        costs = _compute_class_costs(values, targets) - 3 * (overlaps + 1e-8).log()
        costs = costs.masked_fill_(~eligible, torch.inf)

        dynamic_k = overlaps.topk(TOP_K).values.sum(-1, keepdim=True).floor().clamp(min=1)
        cheapest = costs.topk(TOP_K, largest=False).indices
        within = torch.arange(TOP_K, device=raw.device) < dynamic_k
        matched = torch.zeros_like(eligible).scatter_(2, cheapest, within) & eligible
        match_counts = matched.sum(1)
        slots = costs.masked_fill_(~matched & (match_counts == 1)[:, None], torch.inf).argmin(1)
        return Assignment(cells, slots, (match_counts > 0).float())

    def assign_task_aligned(self, targets: Targets, raw: Tensor) -> Assignment:
        """Each box takes the cells in it that score and fit it best (Feng et al., ICCV 2021).

        A box is widened to two strides for this, so that the tiniest has candidates. If it has an oriented
        box, they must also lie on that, and so not on an adjacent ship.
        """
        centres, sizes = _get_centres_and_sizes(targets)
        positions = (centres / self.strides).floor().long() + self.window
        cells, valid = self._locate_cells(positions, targets)
        offsets = (positions + 0.5) * self.strides - centres
        inside = offsets.abs() <= torch.maximum(sizes / 2, self.strides)
        if self.head.rotated:
            oriented_boxes = targets.hulls[:, :, None, None]
            axis, width = compute_long_axis(oriented_boxes), oriented_boxes[..., 1]
            lateral_distance = (offsets[..., 1] * axis[..., 0] - offsets[..., 0] * axis[..., 1]).abs()
            valid = valid & (
                (lateral_distance <= torch.maximum(width / 2, self.strides[:, 0])) | (width == 0)
            )
        length = sizes.amax(-1)
        valid = (
            valid & inside.all(-1) & (length >= self.min_lengths) & (length <= self.max_lengths)
        ).flatten(2)
        cells = cells.flatten(2)

        values = gather_rows(raw, cells.flatten(1)).unflatten(1, cells.shape[1:])
        overlaps = compute_iou(
            targets.boxes[:, :, None], self.head.decode_boxes(values, self.grid[cells])
        ).clamp(min=1e-3)
        classes = targets.labels[..., None, None].clamp(min=0).expand(-1, -1, cells.shape[2], -1)
        scores = self.head.decode_scores(values).gather(3, classes).squeeze(3).clamp(min=1e-9)
        alignments, best = (scores.sqrt() * overlaps.pow(6) * valid).topk(TOP_K)
        cells, overlaps = cells.gather(2, best), overlaps.gather(2, best) * (alignments > 0)

        is_assigned = self._resolve_conflicts(cells.flatten(1), overlaps.flatten(1)).view_as(cells)
        alignments, overlaps = alignments * is_assigned, overlaps * is_assigned
        # With noisy labels, part of the IoU error is the label's, and must not lower the target score.
        quality = (
            overlaps.amax(2, keepdim=True) ** targets.weights[..., None].clamp(min=MIN_EDGE_WEIGHT).sqrt()
        )
        return _flatten_assignment(
            cells, alignments / alignments.amax(2, keepdim=True).clamp(min=1e-30) * quality
        )

    def mask_ignored_cells(self, targets: Targets) -> Tensor:
        """Return an (N, cells) mask of the cells in ignore regions, each widened to at least two strides."""
        low, high = targets.boxes[..., None].split(2, 2)
        centres, radii = (low + high) / 2, (high - low) / 2
        is_region = (targets.labels == IGNORE_LABEL)[..., None, None]
        masks = []
        for stride, positions in zip(self.head.strides, self.cell_centres, strict=True):
            columns, rows = (((positions - centres).abs() <= radii.clamp(min=stride)) & is_region).unbind(2)
            masks.append((rows.mT.float() @ columns.float()).flatten(1))
        return (torch.cat(masks, 1) > 0)[..., None].expand(-1, -1, self.head.anchors.shape[1]).flatten(1)

    def _locate_cells(self, positions: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the first cell at each of (N, slots, levels, positions, 2), and a mask of the valid ones."""
        valid = ((positions >= 0) & (positions < self.sides)).all(-1) & (targets.labels[..., None, None] >= 0)
        index = positions[..., 1] * self.sides[:, 0] + positions[..., 0]
        return (self.first_cells[:, 0] + index * self.head.anchors.shape[1]) * valid, valid

    def _resolve_conflicts(self, cells: Tensor, priorities: Tensor) -> Tensor:
        """Return a mask of each cell's candidate with the highest priority, from 0 (no candidate) to 1."""
        count = cells.shape[1]
        keys = (priorities * 2**24).long() * count - torch.arange(count, device=cells.device)
        highest = keys.new_zeros(len(cells), len(self.grid)).scatter_reduce_(1, cells, keys, "amax")
        return (highest.gather(1, cells) == keys) & (priorities > 0)


def _get_centres_and_sizes(targets: Targets) -> tuple[Tensor, Tensor]:
    low, high = targets.boxes[:, :, None, None].split(2, -1)
    return (low + high) / 2, high - low


def _flatten_assignment(cells: Tensor, weights: Tensor) -> Assignment:
    """Flatten (N, slots, ...) candidates that each belong to their slot."""
    slots = torch.arange(cells.shape[1], device=cells.device)[:, None].expand(cells.flatten(2).shape)
    return Assignment(cells.flatten(1), slots.flatten(1), weights.flatten(1))


def _compute_class_costs(values: Tensor, targets: Targets) -> Tensor:
    """Return the cross-entropy between each candidate's sqrt(class x objectness) and each box's class."""
    log_scores = F.logsigmoid(values[..., 4:]) / 2
    if values.shape[2] <= 6:
        return -log_scores.sum(-1)[:, None]
    log_positive = (log_scores[..., 1:] + log_scores[..., :1]).transpose(1, 2)
    log_negative = (-log_positive.expm1()).clamp(min=1e-9).log()
    return gather_rows(log_negative - log_positive, targets.labels.clamp(min=0)) - log_negative.sum(
        1, keepdim=True
    )
