"""The augmented samples as a torch `Dataset`, for a custom training loop."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from oeyolo import _checkpoint as checkpoint
from oeyolo.model import Network
from oeyolo.training import initialization
from oeyolo.training.augmentation.pipeline import render_batch
from oeyolo.training.batches import BatchLoader
from oeyolo.training.settings import normalize_overrides
from oeyolo.training.targets import Targets
from sarcfar.support import StrPath

Item = tuple[Tensor, Targets]


class TrainingSet(torch.utils.data.Dataset[Item]):
    """The train split of a data set, as augmented network input and `Targets`, one sample for each image.

    A `DataLoader` batches the samples as it is. A mosaic takes its other images from the same batch.
    Augmentation is drawn from torch's generator, so `torch.manual_seed` repeats it.

    Parameters
    ----------
    data, body, **settings
        As for `train`.

    Attributes
    ----------
    network : Network
        The network that `train` would start from: it has the data's classes and bands.
    weights : numpy.ndarray
        How often `train` would draw each image, for a `WeightedRandomSampler`.

    Examples
    --------
    >>> from pathlib import Path
    >>> from sarcfar import pictures, simulate
    >>> sea = simulate.picture((64, 64), [simulate.Ship(31.5, 31.5, length_px=32, width_px=8)])
    >>> for index in range(4):
    ...     pictures.write_picture(f"chips/{index}.png", sea.image)
    ...     _ = Path(f"chips/{index}.txt").write_text("0 0.5 0.5 0.125 0.5")
    >>> image, targets = TrainingSet("chips", imgsz=64)[0]
    >>> image.shape
    torch.Size([2, 64, 64])
    """

    def __init__(
        self, data: StrPath | Sequence[StrPath], *, body: nn.Module | None = None, **settings: object
    ) -> None:
        self.settings = initialization.resolve_settings(normalize_overrides(data, settings), body)
        dataset = initialization.open_training_data(self.settings)
        self.network, self.spec = initialization.initialize_network(dataset, self.settings, body)
        store = initialization.open_sample_store(dataset, self.spec, self.settings)
        self._loader = BatchLoader(store, self.settings, pad_slots=True)
        self.weights = self._loader.sampling_weights

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        batch = self._loader.upload_batch(self._loader.draw_batch(indices, rng))
        images = render_batch(batch, self.spec, self.settings)
        return [(image, Targets(*fields)) for image, *fields in zip(images, *batch.targets, strict=True)]

    def save(self, path: StrPath, network: Network) -> None:
        """Write a `network` that was trained on this set as a weights file for `oeyolo.load`."""
        checkpoint.save_weights(path, network, self.spec)
