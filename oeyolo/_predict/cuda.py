"""Prediction on a CUDA device. Only the final boxes cross to the host, in one copy for each batch.

Selection on the device has fixed capacities, so that it needs no synchronization and a graph can capture it.
An image that exceeds one is flagged, and `selection.select_boxes` selects among its candidates on the host.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from oeyolo._boxes import compute_oriented_corners
from oeyolo._predict import tensor_selection
from oeyolo._predict.graph_cache import GraphCache
from oeyolo._predict.result import Result
from oeyolo._predict.selection import Selection, build_results, select_boxes, split_results
from oeyolo._preprocessing import network_input as inputs
from oeyolo._spec import CUSTOM, Spec
from oeyolo.model.inference import FoldedConv, InferenceNetwork
from sarcfar import simulate
from sarcfar.support import Pair

# The capacities for an input of 256 x 256. They grow with its side, so the pairs grow with its area.
_CANDIDATE_CAPACITY, _SUPPRESSION_CAPACITY, _RESULT_CAPACITY = 256, 128, 32
_SUPPRESSION_ROUNDS = 6
_OVERFLOW = -1  # in place of a box count
_MAX_GRAPH_PIXELS = 1 << 22  # larger batches keep the device busy without a graph
_HALF_SCORE_TOLERANCE, _HALF_BOX_TOLERANCE = 0.02, 0.5  # the latter in pixels


class DeviceOutput(NamedTuple):
    """The results of a batch on the device, possibly still being computed."""

    table: Tensor
    """(N, 1 + capacity * columns): the box count or `_OVERFLOW`, then each box, score, label and corners."""
    raw: Tensor
    """(N, cells, values): the head's output, which only an overflow needs."""
    grid: Tensor
    """The head's grid. A graph reads it by address, and keeps it allocated as one of its outputs."""


class _FusedConvRelu(nn.Module):
    """Convolution, bias and ReLU in one cuDNN kernel. Apart, they pass over the output five times."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        if not (x.is_cuda and torch.backends.cudnn.enabled):
            return conv(x).relu_()
        return torch.cudnn_convolution_relu(
            x,
            conv.weight,
            conv.bias,
            conv.stride,
            conv.padding,  # type: ignore[arg-type]
            conv.dilation,
            conv.groups,
        )


class CudaPredictor:
    """Runs `decoded` and box selection on its device. Many threads may share it.

    The body runs in float16 if `half`. For None it does if its boxes agree with float32's on a test image.
    """

    def __init__(
        self, decoded: InferenceNetwork, spec: Spec, device: torch.device, half: bool | None
    ) -> None:
        self._decoded, self._spec, self._graphs = decoded, spec, GraphCache(device)
        self._body, self.dtype = decoded.network.body, torch.float32
        # A user's module may synchronize, or need float32.
        self._is_builtin = spec.architecture.name != CUSTOM
        if half or (half is None and self._is_builtin):
            with _prediction_mode():
                half_body = _convert_to_half(self._body)
                if half or self._agrees_with_float32(half_body, device):
                    self._body, self.dtype = half_body, torch.float16

    def launch_canvas(self, images: Tensor, sizes: Tensor, selection: Selection) -> DeviceOutput:
        """Enqueue prediction on network input whose images have the (N, 2) `sizes`."""
        with _prediction_mode():
            grid = self._decoded.get_grid(*images.shape[2:])
            return self._predict_images(images, sizes, grid, selection)

    def launch_batch(self, levels: Tensor, size: Pair, selection: Selection) -> DeviceOutput:
        """Enqueue preprocessing and prediction on (N, bands, H, W) grey `levels`, resized to `size`."""
        with _prediction_mode():
            shape = inputs.pad_shape(size)
            grid = self._decoded.get_grid(*shape)
            if not self._is_builtin or len(levels) * math.prod(shape) > _MAX_GRAPH_PIXELS:
                return self._predict_levels(size, grid, selection, levels)
            function = functools.partial(self._predict_levels, size, grid, selection)
            return DeviceOutput(*self._graphs.run_function(function, levels, (size, selection)))

    def download_results(
        self, output: DeviceOutput, sizes: np.ndarray, zooms: np.ndarray, selection: Selection
    ) -> list[Result]:
        """Wait for `output` of images of the (N, 2) `sizes`, and return their boxes scaled by `zooms`."""
        return self.unpack_results(output.table.cpu().numpy(), output, sizes, zooms, selection)

    def unpack_results(
        self,
        table: np.ndarray,
        output: DeviceOutput,
        sizes: np.ndarray,
        zooms: np.ndarray,
        selection: Selection,
    ) -> list[Result]:
        """As `download_results`, with the host copy `table` of ``output.table``."""
        is_rotated = self._spec.architecture.rotated
        box_counts = table[:, 0].astype(np.int64)
        slots = table[:, 1:].reshape(len(table), -1, 14 if is_rotated else 6)
        rows = slots[np.arange(slots.shape[1]) < box_counts[:, None]]
        corners = rows[:, 6:].reshape(-1, 4, 2) if is_rotated else None
        joined = Result(rows[:, :4], rows[:, 4].copy(), rows[:, 5].astype(np.int64), corners)
        results = split_results(joined, box_counts.clip(0), zooms)
        overflowed = np.flatnonzero(box_counts == _OVERFLOW)
        if overflowed.size:
            selected = [
                select_boxes(cells, size, selection, self._spec)
                for cells, size in zip(
                    self._download_candidates(output, selection), sizes[overflowed].tolist(), strict=True
                )
            ]
            recovered = build_results(selected, zooms[overflowed], self._spec)
            for index, result in zip(overflowed.tolist(), recovered, strict=True):
                results[index] = result
        return results

    def _download_candidates(self, output: DeviceOutput, selection: Selection) -> Iterator[list[np.ndarray]]:
        """Yield the decoded cells over `selection.min_score` of each image that overflowed."""
        with _prediction_mode():
            is_candidate = self._decoded.network.head.decode_scores(output.raw).amax(2) >= selection.min_score
            is_candidate &= output.table[:, :1] == _OVERFLOW
            image_indices, cell_indices = is_candidate.nonzero().unbind(1)
            decoded = self._decoded.decode_cells(
                output.raw[image_indices, cell_indices], output.grid[cell_indices]
            )
            cell_counts = is_candidate.sum(1, dtype=torch.int32).cpu().numpy()
            cells = torch.cat(decoded, 1).cpu().numpy()
        # An image cannot overflow without candidates, so the nonzero counts are those images'.
        column_stops = np.cumsum([column.shape[1] for column in decoded])[:-1]
        for image_cells in np.split(cells, cell_counts[cell_counts > 0].cumsum()[:-1]):
            yield np.split(image_cells, column_stops, 1)

    def _predict_levels(self, size: Pair, grid: Tensor, selection: Selection, levels: Tensor) -> DeviceOutput:
        images, sizes = inputs.preprocess_uniform_batch(levels, size, selection.ratio, self._spec, self.dtype)
        return self._predict_images(images, sizes, grid, selection)

    def _predict_images(
        self, images: Tensor, sizes: Tensor, grid: Tensor, selection: Selection
    ) -> DeviceOutput:
        raw = self._run_network(self._body, images.to(self.dtype))
        growth = min(max(round(math.sqrt(images.shape[2] * images.shape[3]) / 256), 1), 8)
        return DeviceOutput(self._select_boxes(raw, grid, sizes, selection, growth), raw, grid)

    def _run_network(self, body: nn.Module, images: Tensor) -> Tensor:
        head = self._decoded.network.head
        return head.flatten_maps(head(body(images)))

    def _select_boxes(
        self, raw: Tensor, grid: Tensor, sizes: Tensor, selection: Selection, growth: int
    ) -> Tensor:
        """Return `DeviceOutput.table`, with each capacity multiplied by `growth`."""
        cell_scores = self._decoded.network.head.decode_scores(raw)
        class_count, cell_scores = cell_scores.shape[2], cell_scores.flatten(1)
        scores, indices = cell_scores.topk(min(_CANDIDATE_CAPACITY * growth, cell_scores.shape[1]))
        cell_indices, labels = indices // class_count, indices % class_count
        boxes, _, *oriented = self._decoded.decode_cells(_gather_rows(raw, cell_indices), grid[cell_indices])
        limits = sizes.flip(1).repeat(1, 2).float()[:, None]
        rows, in_image = tensor_selection.clip_boxes(boxes, oriented, limits)

        count = min(_SUPPRESSION_CAPACITY * growth, scores.shape[1])
        is_valid = (in_image & (scores >= selection.conf))[:, :count]
        is_kept, has_converged = tensor_selection.suppress_boxes(
            rows[:, :count], labels[:, :count], is_valid, selection.iou, _SUPPRESSION_ROUNDS
        )
        kept_indices = (~is_kept).to(torch.uint8).argsort(dim=1, stable=True)[:, : _RESULT_CAPACITY * growth]
        kept, kept_labels = _gather_rows(rows, kept_indices), labels.gather(1, kept_indices)
        box_counts = is_kept.sum(1)
        # A full last slot may hide further candidates.
        overflows = ~has_converged | (box_counts > kept.shape[1]) | (scores[:, count - 1] >= selection.conf)
        if self._spec.vote:
            is_voter = scores >= selection.min_score
            weights = tensor_selection.compute_vote_weights(scores) * (is_voter & in_image)
            kept = tensor_selection.vote_boxes(kept, kept_labels, rows, labels, weights)
            overflows |= is_voter[:, -1]

        columns = [kept[..., :4], scores.gather(1, kept_indices)[..., None], kept_labels[..., None].float()]
        if oriented:
            columns.append(compute_oriented_corners(kept[..., 4:8], kept[..., 8:]).flatten(2))
        box_counts = box_counts.masked_fill(overflows, _OVERFLOW)
        return torch.cat([box_counts[:, None].float(), torch.cat(columns, 2).flatten(1)], 1)

    def _agrees_with_float32(self, half_body: nn.Module, device: torch.device) -> bool:
        """Whether `half_body` gives the same scores and boxes. Overflow gives NaN, which never agrees."""
        levels = torch.tensor(_simulate_test_image(), device=device)
        levels = levels.expand(1, self._spec.architecture.bands, -1, -1)
        size = levels.shape[2], levels.shape[3]
        images, _ = inputs.preprocess_uniform_batch(levels, size, 1.0, self._spec, torch.float32)
        (boxes, scores, *_), (half_boxes, half_scores, *_) = (
            self._decoded.decode_cells(
                self._run_network(body, images.to(dtype)), self._decoded.get_grid(*size)
            )
            for body, dtype in ((self._body, torch.float32), (half_body, torch.float16))
        )
        box_errors = (half_boxes - boxes).abs() * (scores.amax(2, keepdim=True) >= self._spec.threshold)
        score_errors = (half_scores - scores).abs()
        return bool((box_errors.max() <= _HALF_BOX_TOLERANCE) & (score_errors.max() <= _HALF_SCORE_TOLERANCE))


@contextlib.contextmanager
def _prediction_mode() -> Iterator[None]:
    """No gradients and no autocast. Not inference mode: a capture in it breaks later captures in training."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cuda", enabled=False):
        yield


def _convert_to_half(body: nn.Module) -> nn.Module:
    """Return a float16 copy of `body`, with the layers fused that cuDNN has tensor-core kernels for."""
    body = copy.deepcopy(body).half()
    for parent in list(body.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, FoldedConv) and not layer.slope and layer.conv.in_channels % 8 == 0:
                setattr(parent, name, _FusedConvRelu(layer.conv))
    return body


@functools.cache
def _simulate_test_image() -> np.ndarray:
    return simulate.picture((128, 128), ships=3, looks=4, length_px=(15, 35)).image


def _gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return the (N, K) `indices` of each image's (N, rows, columns) `rows`."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))
