"""The losses. Each maps a network's output maps and its `Targets` to its three weighted parts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from oeyolo._boxes import compute_ciou
from oeyolo.model.heads import Head, PointHead
from oeyolo.training.assignment import Assigner, Assignment, gather_rows
from oeyolo.training.targets import Targets

PARTS = ("box_loss", "object_loss", "class_loss")

Loss = Callable[[Sequence[Tensor], Targets], Tensor]


def loss_for(head: Head, imgsz: int, assignment: str = "ota", *, pool_levels: bool = True) -> Loss:
    """Return the loss for a network's `head`, once that is on its device, and samples of side `imgsz`.

    It maps the network's output and a batch's `Targets` to three weighted parts, to be summed: those of the
    boxes, the objectness and the classes. `assignment` and `pool_levels` are those settings of the models
    with anchors.

    Examples
    --------
    >>> import torch
    >>> import oeyolo
    >>> network = oeyolo.build("oeyolo-n")
    >>> targets = Targets.of([torch.tensor([[10.0, 10, 30, 20]]), torch.empty(0, 4)])
    >>> loss_for(network.head, 64)(network(torch.rand(2, 2, 64, 64)), targets).shape
    torch.Size([3])
    """
    assigner = Assigner(head, imgsz)
    if isinstance(head, PointHead):
        return PointLoss(assigner, head)
    return AnchorLoss(assigner, imgsz, ota=assignment == "ota", pool_levels=pool_levels)


class AnchorLoss:
    """YOLOv7-tiny's loss: CIoU, and cross-entropy of objectness and classes.

    Each is a mean per level, unless `pool_levels` gives all positives one weight. Ships seldom fit the
    coarsest anchors, so one or two cells there would weigh as much as the hundred of the finest level.
    """

    def __init__(self, assigner: Assigner, imgsz: int, *, ota: bool, pool_levels: bool) -> None:
        self.assigner, self.ota, self.pool_levels = assigner, ota, pool_levels
        counts = [3 * (imgsz // stride) ** 2 for stride in assigner.head.strides]
        self.cell_weights = torch.cat(
            [
                assigner.grid.new_full((count,), balance * (imgsz / 640) ** 2 / count)
                for balance, count in zip((4.0, 1.0, 0.4), counts, strict=True)
            ]
        )

    def __call__(self, maps: Sequence[Tensor], targets: Targets) -> Tensor:
        raw = self.assigner.flatten_maps(maps)
        with torch.no_grad():
            assigned = (
                self.assigner.assign_ota(targets, raw) if self.ota else self.assigner.assign_plain(targets)
            )
            positive_weights = self._weight_positives(assigned.weights, len(maps), targets.labels.shape[1])
        values, boxes, matched = _gather_positives(self.assigner, assigned, raw, targets)
        fit = compute_ciou(boxes, matched.boxes)
        box_loss = 0.05 * (positive_weights * matched.weights * (1 - fit)).sum()

        objectness = raw[..., 4]
        target_scores = torch.zeros_like(objectness).scatter_reduce_(
            1, assigned.cells, fit.detach() * assigned.weights, "amax"
        )
        errors = F.binary_cross_entropy_with_logits(objectness, target_scores, reduction="none")
        errors = errors * (~self.assigner.mask_ignored_cells(targets) | (target_scores > 0))
        object_loss = (errors * self.cell_weights).sum() / len(raw)

        classes = raw.shape[2] - 5
        class_loss = torch.zeros_like(box_loss)
        if classes > 1:
            one_hot = (matched.labels[..., None] == torch.arange(classes, device=raw.device)).float()
            errors = F.binary_cross_entropy_with_logits(values[..., 5:], one_hot, reduction="none")
            class_loss = 0.5 * classes / 80 * (positive_weights * errors.mean(2)).sum()
        return torch.stack([box_loss, object_loss, class_loss])

    def _weight_positives(self, is_positive: Tensor, levels: int, slots: int) -> Tensor:
        """Each candidate's weight in the box and class losses. A batch's sum to at most `levels`."""
        if self.pool_levels:
            return levels * is_positive / is_positive.sum().clamp(min=1)
        by_level = is_positive.view(len(is_positive) * slots, levels, -1)
        return (by_level / by_level.sum((0, 2), keepdim=True).clamp(min=1)).view_as(is_positive)


class PointLoss:
    """oeyolo-n's loss: CIoU, and cross-entropy against scores that say how well a cell fits its box.

    The box loss of a rotated head includes the error of each oriented box that has a label.
    """

    def __init__(self, assigner: Assigner, head: PointHead) -> None:
        self.assigner, self.head = assigner, head

    def __call__(self, maps: Sequence[Tensor], targets: Targets) -> Tensor:
        raw = self.assigner.flatten_maps(maps)
        with torch.no_grad():
            assigned = self.assigner.assign_task_aligned(targets, raw)
        values, boxes, matched = _gather_positives(self.assigner, assigned, raw, targets)
        # A box of weight 0 supervises only the centre, which its oriented box shares: it gets the true size.
        has_no_size = matched.weights == 0
        size_errors = (boxes[..., 2:] - boxes[..., :2]) - (matched.boxes[..., 2:] - matched.boxes[..., :2])
        corrections = size_errors * has_no_size[..., None] / 2
        errors = 5 * (1 - compute_ciou(boxes + torch.cat([corrections, -corrections], -1), matched.boxes))
        if self.head.rotated:
            errors = errors + 1.5 * compute_oriented_box_error(
                self.head.decode_oriented_boxes(values, boxes.detach()), matched.hulls
            )
        box_loss = (assigned.weights * (matched.weights + has_no_size) * errors).sum()

        logits = raw[..., self.head.first_class :]
        outputs = assigned.cells * logits.shape[2] + matched.labels.clamp(min=0)
        is_ignored = self.assigner.mask_ignored_cells(targets)[..., None].expand_as(logits).flatten(1)
        logits = logits.flatten(1)
        target_scores = torch.zeros_like(logits).scatter_reduce_(1, outputs, assigned.weights, "amax")
        is_trained = (~is_ignored | (target_scores > 0)).float()
        object_loss = F.binary_cross_entropy_with_logits(logits, target_scores, is_trained, reduction="sum")
        positives = assigned.weights.sum().clamp(min=1)
        return torch.stack([box_loss, object_loss, torch.zeros_like(box_loss)]) / positives


def compute_oriented_box_error(predicted: Tensor, expected: Tensor) -> Tensor:
    """Return the error in log length and log width, plus that in direction; 0 where `expected` has no box.

    The direction's weight falls to 0 as a box approaches a square, whose long axis is ambiguous.
    """
    expected_sides = expected[..., :2].clamp(min=1e-3)
    sides = (predicted[..., :2] / expected_sides).log().abs().sum(-1)
    direction = ((predicted[..., 2:] - expected[..., 2:]).square().sum(-1) + 1e-3).sqrt()
    elongation = 1 - expected_sides[..., 1] / expected_sides[..., 0]
    return (sides + 2 * elongation * direction) * (expected[..., 1] > 0)


def _gather_positives(
    assigner: Assigner, assigned: Assignment, raw: Tensor, targets: Targets
) -> tuple[Tensor, Tensor, Targets]:
    """Return each candidate's raw values, the box that they predict, and its assigned target."""
    values, slots = gather_rows(raw, assigned.cells), assigned.slots
    matched = Targets(
        gather_rows(targets.boxes, slots),
        targets.labels.gather(1, slots),
        gather_rows(targets.hulls, slots),
        targets.weights.gather(1, slots),
    )
    return values, assigner.head.decode_boxes(values, assigner.grid[assigned.cells]), matched
