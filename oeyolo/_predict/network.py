"""Running a loaded network: from grey levels to final boxes."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oeyolo._cpu.cells import CellFinder, Cells
from oeyolo._memory import convert_memory_errors
from oeyolo._predict.cuda import CudaPredictor, DeviceOutput
from oeyolo._predict.result import Result
from oeyolo._predict.selection import Selection, build_results, compute_zooms, select_boxes
from oeyolo._preprocessing import network_input as inputs
from oeyolo._spec import Spec
from oeyolo.model import nano
from oeyolo.model.inference import InferenceNetwork
from sarcfar import get_threads
from sarcfar.support import Pair, run_parallel

NetworkFunction = Callable[[Tensor], Sequence[Tensor]]
"""Maps network input to boxes (N, cells, 4), scores (N, cells, classes) and any oriented boxes."""

BATCH_PIXELS = {"cpu": 5 << 16, "cuda": 1 << 24}  # a CPU is fastest on what fits its cache
_MEMORY_ADVICE = "Lower `imgsz`, or use another `device`"
_torch_thread_lock = threading.Lock()


class PendingPrediction(NamedTuple):
    """An image of `shape` that is resized to `size`: its cells, or its levels if it awaits a batch."""

    shape: Pair
    size: Pair
    content: Cells | np.ndarray


def get_thread_count() -> int:
    """Return the smaller of sarcfar's and torch's thread limits."""
    return min(get_threads(), torch.get_num_threads())


class LoadedNetwork:
    """A network on its device, and the `Spec` that it was trained with."""

    def __init__(
        self, run: NetworkFunction, spec: Spec, device: torch.device, half: bool | None = None
    ) -> None:
        self.run, self.spec, self.device = run, spec, device
        has_kernels = device.type == "cpu" and spec.architecture.name in nano.WIDTH_MULTIPLIERS
        self._cell_finder = (
            CellFinder(run, spec) if has_kernels and isinstance(run, InferenceNetwork) else None
        )
        self._cuda = None
        if device.type == "cuda" and isinstance(run, InferenceNetwork):
            self._cuda = CudaPredictor(run, spec, device, half)
        elif half:
            raise ValueError(f"half=True needs a CUDA device, got device {device}")

    @property
    def half(self) -> bool:
        """Whether the network's body runs in float16."""
        return self._cuda is not None and self._cuda.dtype == torch.float16

    def predict_batch(
        self, images: Sequence[np.ndarray], sizes: Sequence[Pair], selection: Selection
    ) -> list[Result]:
        """Return the objects in each of the `images` of grey levels, resized to its entry of `sizes`."""
        threads, pending = get_thread_count(), {}

        def start_image(index: int) -> None:
            pending[index] = self.start_prediction(
                images[index], sizes[index], selection, max(threads // len(images), 1)
            )

        run_parallel(start_image, range(len(images)), threads)
        return self.finish_predictions([pending[index] for index in range(len(images))], selection)

    def start_prediction(
        self, image: np.ndarray, size: Pair, selection: Selection, threads: int
    ) -> PendingPrediction:
        """Run the per-image part of `predict_batch`. Many threads may call this at once."""
        shape = image.shape[-2], image.shape[-1]
        if self._cell_finder is None or selection.ratio < 1:
            return PendingPrediction(shape, size, image)
        return PendingPrediction(
            shape, size, self._cell_finder.find_cells(image, size, selection.min_score, threads)
        )

    @torch.inference_mode()
    @convert_memory_errors(_MEMORY_ADVICE)
    def finish_predictions(self, pending: Sequence[PendingPrediction], selection: Selection) -> list[Result]:
        """Complete the predictions that were started with the same `selection`."""
        if not pending:
            return []
        sizes = [image.size for image in pending]
        zooms = compute_zooms([image.shape for image in pending], sizes)
        if self._cuda:
            results: dict[int, Result] = {}
            for indices, images in self._preprocess_batches(pending, selection.ratio):
                batch_sizes = np.array(sizes)[indices]
                device_sizes = torch.from_numpy(batch_sizes).to(self.device, non_blocking=True)
                output = self._cuda.launch_canvas(images, device_sizes, selection)
                downloaded = self._cuda.download_results(output, batch_sizes, zooms[indices], selection)
                results.update(zip(indices, downloaded, strict=True))
            return [results[index] for index in range(len(pending))]
        cells = [image.content for image in pending if isinstance(image.content, Cells)]
        if self._cell_finder and cells:
            outputs: Iterator[tuple[int, Sequence[np.ndarray]]] = enumerate(
                self._cell_finder.decode_cells(cells)
            )
        else:
            outputs = self._run_in_batches(pending, selection.ratio)
        selected = {
            index: select_boxes(decoded, sizes[index], selection, self.spec) for index, decoded in outputs
        }
        return build_results([selected[index] for index in range(len(pending))], zooms, self.spec)

    def predict_uniform_batches(
        self, batches: Iterable[tuple[Tensor, Pair]], selection: Selection
    ) -> Iterator[Result]:
        """Yield a result for each image of `batches`: (N, bands, H, W) levels on CUDA, and their size.

        The host unpacks one batch while the device computes the next.
        """
        cuda = self._cuda
        assert cuda is not None
        previous: tuple[np.ndarray, DeviceOutput, np.ndarray, np.ndarray] | None = None
        with convert_memory_errors(_MEMORY_ADVICE):
            for levels, size in batches:
                output = cuda.launch_batch(levels, size, selection)
                if previous:
                    yield from cuda.unpack_results(*previous, selection)
                sizes = np.tile(size, (len(levels), 1))
                zooms = compute_zooms([(levels.shape[2], levels.shape[3])], [size]).repeat(len(levels), 0)
                previous = output.table.cpu().numpy(), output, sizes, zooms
            if previous:
                yield from cuda.unpack_results(*previous, selection)

    def preprocess_images(
        self, images: Sequence[np.ndarray], sizes: Sequence[Pair], ratio: float = 1.0
    ) -> Tensor:
        """Return the network's input for images of grey levels, each resized to its size."""
        shapes, targets = np.array([image.shape[-2:] for image in images]), np.array(sizes)
        shape = inputs.pad_shape(targets.max(0).tolist())
        resized = None if (shapes == targets).all() else shape
        canvas = inputs.stack_images(
            images, tuple(shapes.max(0)) if resized else shape, None, [ratio] * len(images), pin=False
        )._replace(targets=torch.from_numpy(targets))
        planes = inputs.preprocess_canvas(
            inputs.Canvas(*(tensor.to(self.device) for tensor in canvas)),
            self.spec,
            resized,
            degraded=len(images) if ratio < 1 else 0,
            shrink=float((shapes / targets).max()),
        )
        return inputs.to_network_input(planes, self.spec)

    def _run_in_batches(
        self, pending: Sequence[PendingPrediction], ratio: float
    ) -> Iterator[tuple[int, Sequence[np.ndarray]]]:
        """Yield each image's index, and the boxes, scores and any oriented boxes of all its cells."""
        batches = self._preprocess_batches(pending, ratio)
        while True:
            # Callers on several threads would each start a full pool of torch's threads.
            with _torch_thread_lock if torch.get_num_threads() > 1 else nullcontext():
                if (batch := next(batches, None)) is None:
                    return
                indices, images = batch
                outputs = [output.numpy() for output in self.run(images)]
            yield from zip(indices, zip(*outputs, strict=True), strict=True)

    def _preprocess_batches(
        self, pending: Sequence[PendingPrediction], ratio: float
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the indices into `pending` of each batch, and its network input."""
        # Only images of one padded size share a batch, so no result depends on its neighbours in the list.
        # A batch's canvas is as large as its largest image, so their source shapes must be alike too.
        images = [np.asarray(item.content) for item in pending]
        groups: dict[tuple[Pair, int, np.dtype], list[int]] = defaultdict(list)
        for index, item in enumerate(pending):
            shape = inputs.pad_shape(item.size)
            groups[shape, (max(*item.shape, *shape) - 1).bit_length(), images[index].dtype].append(index)
        for (shape, *_), members in groups.items():
            count = max(1, BATCH_PIXELS[self.device.type] // math.prod(shape))
            for start in range(0, len(members), count):
                batch = members[start : start + count]
                yield (
                    batch,
                    self.preprocess_images(
                        [images[n] for n in batch], [pending[n].size for n in batch], ratio
                    ),
                )
