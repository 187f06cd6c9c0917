"""Training batches: which images a step samples, and the parameters of their augmentation.

All draws are vectorized over the batch and read no pixels, so the images can stay on the device.
"""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oeyolo._prefetch import map_prefetched
from oeyolo._preprocessing import network_input as inputs
from oeyolo._preprocessing.resample import RESOLUTIONS
from oeyolo.data.store import READ_THREAD_COUNT, SampleStore
from oeyolo.training.annotation_bias import correct_annotation_bias
from oeyolo.training.augmentation import copy_paste
from oeyolo.training.augmentation.layout import draw_layout, transform_objects
from oeyolo.training.augmentation.photometric import PhotometricParameters, draw_photometric, draw_subset
from oeyolo.training.augmentation.pipeline import Batch, count_degradable
from oeyolo.training.augmentation.warp import PackedLayout, pack_layout
from oeyolo.training.image_pool import ImagePool, crop_on_host
from oeyolo.training.image_statistics import measure_images
from oeyolo.training.settings import Settings
from oeyolo.training.targets import Objects, ObjectTable, PackedTargets

MAX_RESIZED_SIDE = 4096
"""The maximum side of a training image that is resized whole."""

_WINDOW_SCALE = 1.5
"""The side of the window that is cropped from a native image, divided by `imgsz`."""
_SHIP_CROP_FRACTION = 0.75
_LARGE_SHIP_LENGTH = 100
"""The length in pixels above which a ship is rare enough for its image to be sampled twice as often."""
_CPU = torch.device("cpu")


class HostBatch(NamedTuple):
    """Everything that is uploaded for one step."""

    source: Tensor
    """The (N, 3) windows if there is an `ImagePool`, and otherwise their pixels."""
    sizes: Tensor
    """(2, N, 2): the rows and columns of each window, before and after resizing."""
    ratios: Tensor
    pastes: copy_paste.Pastes
    layout: PackedLayout
    photometric: PhotometricParameters
    targets: PackedTargets


def draw_resolutions(count: int, degraded_fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return `count` resolutions, of which about `degraded_fraction` are lower than the full one."""
    return np.where(rng.random(count) < degraded_fraction, rng.choice(RESOLUTIONS[1:], count), RESOLUTIONS[0])


class BatchLoader:
    """The batches of one process of a run, on `device`. Each depends only on the seed and the step index.

    With `pad_slots`, and always on CUDA, the number of target slots is rounded up so that shapes recur.
    """

    def __init__(
        self,
        store: SampleStore,
        settings: Settings,
        device: torch.device = _CPU,
        *,
        pad_slots: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.store, self.settings, self.device, self.rank = store, settings, device, rank
        self.batch_size = settings.batch // world_size
        self.steps_per_epoch = math.ceil((settings.epoch_size or len(store.samples)) / settings.batch)
        self._is_cuda = device.type == "cuda"
        self._pad_slots = pad_slots or self._is_cuda
        shapes = np.array([sample.shape for sample in store.samples])
        self._image_sizes = shapes[:, ::-1].copy()
        if settings.native:
            self._canvas_shape = inputs.pad_shape(np.minimum(shapes.max(0), _WINDOW_SCALE * settings.imgsz))
        elif shapes.max() > MAX_RESIZED_SIDE:
            path = store.samples[int(shapes.max(1).argmax())].path
            raise ValueError(
                f"{path}: is over {MAX_RESIZED_SIDE} px, too large to resize whole; train with native"
            )
        else:
            self._canvas_shape = tuple(shapes.max(0).tolist())
        sources = np.array([sample.source for sample in store.samples])
        for name in ("shares", "rotated_only"):
            if (count := len(getattr(settings, name))) not in (0, sources.max() + 1):
                raise ValueError(f"{name} has {count} numbers, for {sources.max() + 1} data sets")

        self._table = ObjectTable.from_samples(store.samples)
        if settings.tighten:
            self._table.objects = correct_annotation_bias(store, self._table)
        if settings.rotated_only:
            is_rotated_only = np.array(settings.rotated_only, bool)[sources]
            self._table.objects.weights[is_rotated_only[self._table.image_indices]] = 0
        if settings.native:
            self._statistics = measure_images(store, self._table, settings)
        self.sampling_weights = self._compute_sampling_weights(sources)
        max_bytes = _get_device_cache_bytes(settings, device)
        self.pool = ImagePool.from_store(store, self._canvas_shape, device, max_bytes) if max_bytes else None
        self._cached_order = (-1, np.empty(0, int))

    def __getitem__(self, step: int) -> Batch:
        return self.upload_batch(self.draw_step(step))

    def stream_batches(self, steps: range) -> Generator[Batch, None, None]:
        """Yield the batches of `steps`. If a GPU needs pixels from the host, threads prefetch them."""
        if self.pool or not self._is_cuda:  # on a CPU, threads would only take cores from the network
            yield from map(self.__getitem__, steps)
            return

        device_index = torch.cuda.current_device()

        def draw_on_thread(step: int) -> HostBatch:
            with torch.cuda.device(device_index):  # a new thread would pin memory through the first GPU
                return self.draw_step(step)

        thread_count = min(READ_THREAD_COUNT, 2) if self.store.is_fully_cached else READ_THREAD_COUNT
        yield from map(self.upload_batch, map_prefetched(draw_on_thread, steps, thread_count))

    def draw_step(self, step: int) -> HostBatch:
        """Do all of the host's work for the batch of `step`."""
        epoch, position = divmod(step, self.steps_per_epoch)
        cached_epoch, order = self._cached_order
        if cached_epoch != epoch:
            order = self._draw_order(epoch)
            self._cached_order = epoch, order
        start = position * self.settings.batch + self.rank * self.batch_size
        rng = np.random.default_rng([self.settings.seed, 1, step, self.rank])
        return self.draw_batch(order[start : start + self.batch_size], rng)

    def draw_batch(self, image_indices: Sequence[int] | np.ndarray, rng: np.random.Generator) -> HostBatch:
        """Return a batch with one sample for each of `image_indices`."""
        settings, images, count = self.settings, np.asarray(image_indices), len(image_indices)
        objects, sample_indices = self._table.gather_objects(images)
        sizes = resized = self._image_sizes[images]
        pastes = copy_paste.Pastes(torch.empty(0, dtype=torch.int64), torch.empty(0))
        if settings.native:
            focus, ship_rows = self._draw_focus(images, rng)
            window = np.array(self._canvas_shape[::-1])
            origins = np.maximum(np.minimum(focus[:, 0] - window / 2, sizes - window), 0).astype(int)
            sizes = resized = np.minimum(sizes, window)
            focus[:, 0] -= origins
            objects = objects.translate(-origins[sample_indices])
            if settings.moor and len(self._table.image_indices):
                pastes, copies, copy_samples = self._draw_pastes(ship_rows, origins, sizes, rng)
                objects = Objects.concatenate([objects, copies])
                sample_indices = np.concatenate([sample_indices, copy_samples])
            x0, y0, x1, y1 = objects.boxes.T
            visible = np.flatnonzero((x1 > 0) & (y1 > 0) & (x0 < window[0]) & (y0 < window[1]))
            visible = visible[sample_indices[visible].argsort(kind="stable")]
            objects, sample_indices = objects.take(visible), sample_indices[visible]
        else:
            focus, origins = np.zeros((count, 2, 2)), np.zeros((count, 2), int)
            resized = np.rint(sizes * (settings.imgsz / sizes.max(1, keepdims=True))).clip(min=1).astype(int)
            objects = objects.scale((resized / sizes)[sample_indices])
        ratios = np.ones(count, np.float32)
        if degradable := count_degradable(count, settings):
            resolutions = draw_resolutions(degradable, settings.degrade * count / degradable, rng)
            ratios[:degradable] = resolutions / RESOLUTIONS[0]

        layout = draw_layout(resized, focus, settings, rng)
        object_counts = np.bincount(sample_indices, minlength=count)
        objects, sample_indices = transform_objects(layout, objects, object_counts, resized, settings)
        windows = np.column_stack([images, origins[:, ::-1]])
        return HostBatch(
            torch.from_numpy(windows)
            if self.pool
            else crop_on_host(self.store, windows, self._canvas_shape, pin=self._is_cuda),
            torch.from_numpy(np.stack([sizes, resized])[..., ::-1].copy()),
            torch.from_numpy(ratios),
            pastes,
            pack_layout(layout),
            draw_photometric(count, objects.boxes, sample_indices, settings, rng),
            PackedTargets.from_objects(objects, sample_indices, count, pad_slots=self._pad_slots),
        )

    def upload_batch(self, host: HostBatch) -> Batch:
        """Copy `host` to the device and crop its windows there, without a synchronization."""

        def upload_tensor(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if self._is_cuda else tensor).to(self.device, non_blocking=True)

        source, sizes = upload_tensor(host.source), upload_tensor(host.sizes)
        pixels = self.pool.crop_windows(source) if self.pool else source
        targets = host.targets._replace(
            values=upload_tensor(host.targets.values), positions=upload_tensor(host.targets.positions)
        )
        return Batch(
            inputs.Canvas(pixels, sizes[0], sizes[1], upload_tensor(host.ratios)),
            copy_paste.Pastes(*map(upload_tensor, host.pastes)),
            PackedLayout(*map(upload_tensor, host.layout)),
            PhotometricParameters(*map(upload_tensor, host.photometric)),
            targets.to_targets(),
        )

    def _draw_order(self, epoch: int) -> np.ndarray:
        """Systematic sampling: each image's count is as close to its expectation as an integer can be."""
        rng = np.random.default_rng([self.settings.seed, 0, epoch])
        count = self.steps_per_epoch * self.settings.batch
        shuffled = rng.permutation(len(self.sampling_weights))
        ends = self.sampling_weights[shuffled].cumsum()
        points = (np.arange(count) + rng.uniform(0.01, 0.99)) * (ends[-1] / count)
        return rng.permutation(shuffled[np.searchsorted(ends, points)])

    def _draw_focus(self, images: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N, 2, 2) centre and size of each image's region of interest, and its table row.

        The region is usually a ship. Otherwise it is a background point, of size 0 and row -1.
        """
        table, statistics = self._table, self._statistics
        branch, choice = rng.random((2, len(images)))
        points = statistics.background_starts[images] + choice * statistics.background_counts[images]
        focus = np.zeros((len(images), 2, 2))
        focus[:, 0] = statistics.background_points[points.astype(int)]
        ship_counts = table.labelled_counts[images]
        on_ship = (ship_counts > 0) & (branch < _SHIP_CROP_FRACTION)
        rows = np.where(on_ship, table.starts[images] + (choice * ship_counts).astype(int), -1)
        boxes = table.objects.boxes[rows[on_ship]]
        focus[on_ship, 0], focus[on_ship, 1] = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        return focus, rows

    def _draw_pastes(
        self, ship_rows: np.ndarray, origins: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
    ) -> tuple[copy_paste.Pastes, Objects, np.ndarray]:
        selected = draw_subset(len(ship_rows), self.settings.moor, rng)
        samples = rng.permutation(len(ship_rows))[: len(selected)]
        rows = ship_rows[samples]
        offsets = self._statistics.paste_offsets[rows]
        offsets[~selected | (rows < 0)] = np.nan
        ships = self._table.objects.take(rows).translate(-origins[samples])
        return copy_paste.draw_pastes(ships, offsets, samples, sizes[samples], rng)

    def _compute_sampling_weights(self, sources: np.ndarray) -> np.ndarray:
        """Return each image's relative sampling frequency, given the index of its data set."""
        table, weights = self._table, np.ones(len(sources))
        if self.settings.native:
            # Harbours contain most of the hard ships and false alarms, so they are sampled more often.
            boxes, has_large_ship = table.objects.boxes, np.zeros(len(sources))
            is_large = ((boxes[:, 2:] - boxes[:, :2]).max(1) > _LARGE_SHIP_LENGTH) & (
                table.objects.labels >= 0
            )
            has_large_ship[table.image_indices[is_large]] = 1
            roughness = self._statistics.roughness.clip(max=40)
            weights = np.sqrt(table.labelled_counts + 1) * (1 + roughness / 20) * (1 + has_large_ship)
        if self.settings.shares:
            weights *= np.array(self.settings.shares)[sources] / np.bincount(sources, weights)[sources]
        return weights


def _get_device_cache_bytes(settings: Settings, device: torch.device) -> float:
    if settings.device_cache_gb is not None:
        return settings.device_cache_gb * 1e9
    return torch.cuda.mem_get_info(device)[0] / 2 if device.type == "cuda" else 0
