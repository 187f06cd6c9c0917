"""Slow reference implementations of the detector's geometry and losses, which share no code with it."""

import math

import torch
from torch.nn import functional as F


def compute_iou(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    intersection = max(width, 0) * max(height, 0)
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


def compute_ciou(box, truth):
    """`box` is a tensor, and the result has its gradient."""
    overlap = compute_iou(box, truth)
    distance = sum(((box[i] + box[i + 2]) / 2 - (truth[i] + truth[i + 2]) / 2) ** 2 for i in (0, 1))
    diagonal = sum((max(box[i + 2], truth[i + 2]) - min(box[i], truth[i])) ** 2 for i in (0, 1))
    angles = math.atan((truth[2] - truth[0]) / (truth[3] - truth[1])) - torch.atan(
        (box[2] - box[0]) / (box[3] - box[1])
    )
    v = 4 / math.pi**2 * angles**2
    return overlap - distance / diagonal - (v / (1 - overlap + v)).detach() * v


def apply_nms(boxes, scores, labels, threshold):
    kept = []
    for i in sorted(range(len(boxes)), key=lambda i: -scores[i]):
        if all(labels[i] != labels[j] or compute_iou(boxes[i], boxes[j]) <= threshold for j in kept):
            kept.append(i)
    return kept


def to_corners(x, y, width, height):
    return torch.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2])


class AnchorReference:
    """YOLOv7-tiny's assignment and loss, a box at a time. A cell is (level, anchor, row, column)."""

    def __init__(self, maps, anchors, imgsz):
        self.maps = [x.unflatten(1, (3, -1)) for x in maps]
        self.anchors, self.imgsz, self.classes = anchors.tolist(), imgsz, self.maps[0].shape[2] - 5

    def get_values(self, image_index, cell):
        level, anchor, row, column = cell
        return self.maps[level][image_index, anchor, :, row, column]

    def decode_box(self, image_index, cell):
        level, anchor, row, column = cell
        t, stride, (width, height) = (
            self.get_values(image_index, cell).sigmoid(),
            8 << level,
            self.anchors[level][anchor],
        )
        x, y = (2 * t[0] - 0.5 + column) * stride, (2 * t[1] - 0.5 + row) * stride
        return to_corners(x, y, 4 * t[2] ** 2 * width, 4 * t[3] ** 2 * height)

    def assign_plain(self, truths):
        pairs = []
        for box_index, (x0, y0, x1, y1, _) in enumerate(truths):
            for level, anchors in enumerate(self.anchors):
                x, y = (x0 + x1) / 2 / (8 << level), (y0 + y1) / 2 / (8 << level)
                positions = [(int(y), int(x))]
                positions += [(int(y), int(x) + (1 if x % 1 > 0.5 else -1))] if x % 1 != 0.5 else []
                positions += [(int(y) + (1 if y % 1 > 0.5 else -1), int(x))] if y % 1 != 0.5 else []
                positions = [
                    position
                    for position in positions
                    if all(0 <= n < self.imgsz // (8 << level) for n in position)
                ]
                for anchor, (w, h) in enumerate(anchors):
                    if min((x1 - x0) / w, w / (x1 - x0), (y1 - y0) / h, h / (y1 - y0)) > 0.25:
                        pairs += [((level, anchor, *position), box_index) for position in positions]
        return pairs

    def assign_ota(self, image_index, truths):
        cells = sorted({cell for cell, _ in self.assign_plain(truths)})
        boxes = {cell: self.decode_box(image_index, cell).tolist() for cell in cells}

        def compute_cost(cell, truth):
            objectness, *classes = self.get_values(image_index, cell)[4:].sigmoid().tolist()
            joint = [math.sqrt(objectness * score) for score in classes or [1]]
            entropy = -sum(math.log(p if label == truth[4] else 1 - p) for label, p in enumerate(joint))
            return entropy - 3 * math.log(compute_iou(boxes[cell], truth) + 1e-8)

        matches = {}
        for box_index, truth in enumerate(truths):
            k = max(1, int(sum(sorted(compute_iou(box, truth) for box in boxes.values())[-10:])))
            for _, cell in sorted((compute_cost(cell, truth), cell) for cell in cells)[:k]:
                matches.setdefault(cell, []).append(box_index)
        return [
            (
                cell,
                indices[0]
                if len(indices) == 1
                else min((compute_cost(cell, t), n) for n, t in enumerate(truths))[1],
            )
            for cell, indices in matches.items()
        ]

    def compute_loss(self, batch, assignment, pool_levels):
        box_errors, class_errors = [[], [], []], [[], [], []]
        target_scores = [torch.zeros_like(x[:, :, 4]) for x in self.maps]
        for image_index, truths in enumerate(batch):
            for cell, box_index in (
                self.assign_ota(image_index, truths) if assignment == "ota" else self.assign_plain(truths)
            ):
                level, position = cell[0], (image_index, *cell[1:])
                fit = compute_ciou(self.decode_box(image_index, cell), truths[box_index])
                box_errors[level].append(1 - fit)
                target_scores[level][position] = max(target_scores[level][position].item(), fit.item())
                if self.classes > 1:
                    one_hot = torch.eye(self.classes)[int(truths[box_index][4])]
                    class_errors[level].append(
                        F.binary_cross_entropy_with_logits(self.get_values(image_index, cell)[5:], one_hot)
                    )
        if pool_levels:
            box_errors, class_errors = (
                [[x for level in levels for x in level]] * 3 for levels in (box_errors, class_errors)
            )
        box, classes = (
            sum((sum(x) / len(x) for x in levels if x), torch.zeros(()))
            for levels in (box_errors, class_errors)
        )
        objectness = sum(
            weight * F.binary_cross_entropy_with_logits(x[:, :, 4], target)
            for weight, x, target in zip((4, 1, 0.4), self.maps, target_scores, strict=True)
        )
        return torch.stack(
            [0.05 * box, (self.imgsz / 640) ** 2 * objectness, 0.5 * self.classes / 80 * classes]
        )


def decode_point_box(maps, image_index, cell):
    level, row, column = cell
    t, stride = maps[level][image_index, :, row, column], 4 << level
    return to_corners(
        (column + 0.5 + t[0]) * stride, (row + 0.5 + t[1]) * stride, *(4 * stride * t[2:4].exp())
    )


def assign_task_aligned(maps, image_index, truths):
    """Return {(level, row, column): (box index, target score)}."""
    proposals = []
    for box_index, truth in enumerate(truths):
        x0, y0, x1, y1, label = truth
        candidates = []
        for level, (min_length, max_length) in enumerate([(0, 64), (16, 128), (32, math.inf)]):
            stride = 4 << level
            rows, columns = (
                [
                    n
                    for n in range(maps[level].shape[2])
                    if abs(n - (low + high) / 2 // stride) <= 2
                    and abs((n + 0.5) * stride - (low + high) / 2) <= max((high - low) / 2, stride)
                ]
                for low, high in ((y0, y1), (x0, x1))
            )
            if min_length <= max(x1 - x0, y1 - y0) <= max_length:
                candidates += [(level, row, column) for row in rows for column in columns]
        scored = []
        for cell in candidates:
            overlap = max(compute_iou(decode_point_box(maps, image_index, cell).tolist(), truth), 1e-3)
            score = maps[cell[0]][image_index, 4 + int(label), cell[1], cell[2]].sigmoid().item()
            scored.append((score**0.5 * overlap**6, overlap, cell, box_index))
        proposals += sorted(scored, reverse=True)[:10]
    assigned = {
        proposal[2]: proposal
        for proposal in sorted(proposals, key=lambda proposal: (proposal[1], -proposal[3]))
    }
    result = {}
    for cell, (alignment, _, _, box_index) in assigned.items():
        same_box = [proposal for proposal in assigned.values() if proposal[3] == box_index]
        result[cell] = (
            box_index,
            alignment / max(proposal[0] for proposal in same_box) * max(proposal[1] for proposal in same_box),
        )
    return result


def compute_point_loss(maps, batch):
    target_scores, box, total = [torch.zeros_like(x[:, 4:]) for x in maps], torch.zeros(()), 0
    for image_index, truths in enumerate(batch):
        for cell, (box_index, score) in assign_task_aligned(maps, image_index, truths).items():
            target_scores[cell[0]][image_index, int(truths[box_index][4]), cell[1], cell[2]] = score
            box = box + score * (
                1 - compute_ciou(decode_point_box(maps, image_index, cell), truths[box_index])
            )
            total += score
    scores = sum(
        F.binary_cross_entropy_with_logits(x[:, 4:], y, reduction="sum")
        for x, y in zip(maps, target_scores, strict=True)
    )
    return torch.stack([5 * box, scores, torch.zeros(())]) / max(total, 1)
