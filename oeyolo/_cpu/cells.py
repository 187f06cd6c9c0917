"""From one image to the output cells of oeyolo-n that reach a minimum score."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logit

from oeyolo._cpu.execution_plan import CompiledNano
from oeyolo._preprocessing.cpu_kernel import write_input
from oeyolo._preprocessing.network_input import pad_shape
from oeyolo._spec import Spec
from oeyolo.model.inference import InferenceNetwork
from sarcfar.support import Pair


class Cells(NamedTuple):
    """Some cells' raw outputs, and their rows of the head's grid."""

    raw: np.ndarray
    grid: np.ndarray


class CellFinder:
    """Runs the network of `decoded`, oeyolo-n or oeyolo-s on the CPU. Many threads may call it at once."""

    def __init__(self, decoded: InferenceNetwork, spec: Spec) -> None:
        self._decoded, self._spec, self._nano = decoded, spec, CompiledNano(decoded.network)
        self._value_count = int(decoded.network.head.layers[0].out_channels)  # type: ignore[arg-type]

    def find_cells(self, image: np.ndarray, size: Pair, min_score: float, threads: int) -> Cells:
        """Return the cells that score at least `min_score` in an `image` of grey levels resized to `size`."""
        shape, classes = pad_shape(size), self._spec.architecture.classes
        memory, input_map = self._nano.allocate_input(shape)
        write_input(image, size, self._spec, input_map)
        min_logit = float(logit(min_score)) - 1e-3  # rounding must not lose a cell
        raw, cell_indices, first_index = [], [], 0
        for output in self._nano.run_network(memory, shape, threads):
            values = output[..., : self._value_count]
            logits = values[..., -1] if classes == 1 else values[..., -classes:].max(2)
            rows, columns = np.divmod(selected := np.flatnonzero(logits >= min_logit), logits.shape[1])
            raw.append(values[rows, columns])
            cell_indices.append(first_index + selected)
            first_index += logits.size
        return Cells(
            np.concatenate(raw), self._decoded.get_grid(*shape).numpy()[np.concatenate(cell_indices)]
        )

    @torch.inference_mode()
    def decode_cells(self, image_cells: Sequence[Cells]) -> list[tuple[np.ndarray, ...]]:
        """Return the boxes, scores and any oriented boxes of each image's cells."""
        raw, grid = (torch.from_numpy(np.concatenate(column)) for column in zip(*image_cells, strict=True))
        columns, ends = (
            [column.numpy() for column in self._decoded.decode_cells(raw, grid)],
            np.cumsum([len(cells.raw) for cells in image_cells]),
        )
        return [
            tuple(column[end - len(cells.raw) : end] for column in columns)
            for cells, end in zip(image_cells, ends, strict=True)
        ]
