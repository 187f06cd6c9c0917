"""The plots in a run directory."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from oeyolo._boxes import compute_oriented_corners
from oeyolo._evaluation.metrics import Matches
from oeyolo._predict.drawing import draw_boxes
from oeyolo.training.loss import PARTS
from oeyolo.training.run_directory import History
from oeyolo.training.targets import Targets
from sarcfar.pictures import write_picture
from sarcfar.support import create_atomic_path

_MAX_PLOTTED_SAMPLES = 8
_ORIENTED_BOX_COLOUR = (0, 220, 255)


def plot_history(path: Path, history: History) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = {"training loss": PARTS, "validation": ("precision", "recall", "ap50", "ap50_95")}
    for axes, (title, columns) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for column in columns:
            points = [(row["epoch"], row[column]) for row in history if column in row]
            if points and (column != "class_loss" or points[0][1]):
                axes.plot(*zip(*points, strict=True), marker="." if len(points) < 50 else "", label=column)
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    _save_figure(figure, path)


def plot_precision_recall(path: Path, matches: Matches) -> None:
    figure = Figure(figsize=(5, 4.5), layout="constrained")
    axes = figure.subplots()
    precision, recall = matches.compute_curve()
    axes.plot(recall, precision)
    title = f"validation at IoU 0.5: AP50 {100 * matches.compute_average_precision()[0]:.1f}"
    axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    _save_figure(figure, path)


def plot_batch(path: Path, images: Tensor, targets: Targets, *, has_mask: bool) -> None:
    """Draw samples side by side with their axis-aligned and oriented boxes, each above its mask channel."""
    targets = Targets(*(tensor.cpu() for tensor in targets))
    corners = compute_oriented_corners(targets.boxes, targets.hulls)
    rows = []
    for channel in (0, -1) if has_mask else (0,):
        planes = (images[:_MAX_PLOTTED_SAMPLES, channel] * 255).round().byte().cpu().numpy()
        panels = []
        for index, plane in enumerate(planes):
            boxes = targets.boxes[index, targets.labels[index] >= 0]
            oriented = corners[index, targets.hulls[index, :, 1] > 0]
            panel = draw_boxes(
                draw_boxes(plane, boxes.numpy()), oriented.numpy(), colour=_ORIENTED_BOX_COLOUR
            )
            panels.append(np.pad(panel, ((2, 2), (2, 2), (0, 0)), constant_values=255))
        rows.append(np.hstack(panels))
    write_picture(path, np.vstack(rows))


def _save_figure(figure: Figure, path: Path) -> None:
    with create_atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)
