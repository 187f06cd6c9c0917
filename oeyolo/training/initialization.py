"""Initialization of a run: validated data, the `Spec`, and the initial weights."""

import dataclasses

import numpy as np
import torch
from torch import Tensor, nn

from oeyolo import _checkpoint as checkpoint
from oeyolo._spec import CUSTOM, Architecture, Spec
from oeyolo.data import Dataset, open_dataset
from oeyolo.data.file_index import normalize_name
from oeyolo.data.store import SampleStore, estimate_pixel_size, inspect_images
from oeyolo.model import Network, build_seeded_network
from oeyolo.model.heads import AnchorHead
from oeyolo.model.widening import widen_network
from oeyolo.training.anchors import refit_anchors
from oeyolo.training.run_directory import RunDirectory
from oeyolo.training.settings import MCFAR_NAMES, Overrides, Settings, complete_settings


def describe_dataset(dataset: Dataset) -> str:
    splits = ((name, dataset.splits[name]) for name in ("train", "val"))
    return "; ".join(
        f"{name}: {len(samples)} images, {sum(len(s.boxes) for s in samples)} objects, "
        f"{sum(not len(s.boxes) for s in samples)} images with none"
        for name, samples in splits
    )


def resolve_settings(overrides: Overrides, body: nn.Module | None) -> Settings:
    """Return a new run's settings: `overrides`, then those of its initial weights, then its recipe's."""
    if body is not None:
        overrides = {"model": CUSTOM} | overrides
    return complete_settings(
        overrides, checkpoint.load_weights(overrides["weights"], body)[1] if "weights" in overrides else None
    )


def open_training_data(settings: Settings) -> Dataset:
    """Return the run's data, after checking that it has train and val splits and a labelled object."""
    dataset, source = open_dataset(settings.data, settings.split_seed), ", ".join(settings.data)
    if not dataset.splits.keys() >= {"train", "val"}:
        raise ValueError(f"{source}: training needs at least two images outside the test split")
    if not any(len(sample.boxes) for sample in dataset.splits["train"]):
        raise ValueError(f"{source}: the train split has no labelled object")
    return dataset


def check_resumable(spec: Spec, dataset: Dataset, settings: Settings, directory: RunDirectory) -> None:
    """Raise `ValueError` if settings or classes were changed after the state with `spec` was saved."""
    if dataset.names != spec.names:
        raise ValueError(
            f"{directory.path}: was begun with the classes {', '.join(spec.names)}, "
            f"and the data now has {', '.join(dataset.names)}"
        )
    saved = spec.architecture
    unchanged = {
        "model": settings.build_architecture(saved.classes, rotated=saved.rotated, bands=saved.bands) == saved
    }
    unchanged |= {name: getattr(settings, name) == getattr(spec, name) for name in ("imgsz", "native")}
    unchanged |= {
        name: getattr(settings, name) == spec.mcfar[keyword] for name, keyword in MCFAR_NAMES.items()
    }
    if changed := [name for name, same in unchanged.items() if not same]:
        raise ValueError(f"{directory.settings}: {changed[0]} has changed since the run began; set it back")


def initialize_network(
    dataset: Dataset, settings: Settings, body: nn.Module | None = None
) -> tuple[Network, Spec]:
    """Check every image, and return the network that a new run starts from, with its `Spec`."""
    samples = dataset.splits["train"]
    train_format, val_format = (
        inspect_images(samples, settings.scale),
        inspect_images(dataset.splits["val"], settings.scale),
    )
    source = ", ".join(settings.data)
    if val_format.bands != train_format.bands:
        raise ValueError(
            f"{source}: the number of bands is {train_format.bands} in train and {val_format.bands} in val"
        )
    pretrained = checkpoint.load_weights(settings.weights, body) if settings.weights else None
    if pretrained and pretrained[1].architecture.name != settings.model:
        pretrained = widen_network(pretrained[0], settings.seed), pretrained[1]
    rotated = any(np.isfinite(sample.corners).any() for sample in samples)
    rotated = rotated or (pretrained is not None and pretrained[1].architecture.rotated)
    if settings.rotated and not rotated:
        raise ValueError(f"{source}: rotated is set, and the train split has no rotated box")
    spec = Spec(
        settings.build_architecture(len(dataset.names), rotated=rotated, bands=train_format.bands),
        dataset.names,
        settings.imgsz,
        settings.native,
        picture_side=int(np.median([max(sample.shape) for sample in samples])),
        scalings=train_format.scalings or val_format.scalings,
        mcfar=settings.mcfar_keywords,
        vote=settings.recipe != "paper",
        split_seed=settings.split_seed,
        band_names=train_format.band_names
        if set(train_format.band_names) == set(val_format.band_names)
        else (),
        pixel_size=settings.pixel_size or estimate_pixel_size(samples),
    )
    network = build_seeded_network(spec.architecture, settings.seed, body)
    if pretrained:
        return _transfer_weights(network, spec, *pretrained)
    if settings.refit_anchors and isinstance(network.head, AnchorHead):
        anchors = refit_anchors(
            network.head.anchors.numpy(), samples, None if spec.native else spec.imgsz, settings.seed
        )
        network.head.anchors.copy_(torch.from_numpy(anchors))
    return network, spec


def open_sample_store(dataset: Dataset, spec: Spec, settings: Settings) -> SampleStore:
    return SampleStore(dataset.splits["train"], spec.scalings, settings.cache_gb * 1e9, spec.band_names)


def _transfer_weights(network: Network, spec: Spec, trained: Network, before: Spec) -> tuple[Network, Spec]:
    """Transfer trained weights: the body, the boxes, and the score of every class of the same name."""
    if set(spec.band_names) == set(before.band_names) and spec.band_names != before.band_names:
        scalings = [spec.scalings[spec.band_names.index(x)] for x in before.band_names if spec.scalings]
        spec = dataclasses.replace(spec, band_names=before.band_names, scalings=tuple(scalings))
    if [scaling.scale for scaling in spec.scalings] == [scaling.scale for scaling in before.scalings]:
        spec = dataclasses.replace(spec, scalings=before.scalings)
    body = trained.body.state_dict()
    if spec.architecture.bands != before.architecture.bands:
        if spec.architecture.name == CUSTOM:
            raise ValueError(
                f"the custom body needs {before.architecture.bands} bands, got {spec.architecture.bands}"
            )
        stem = next(iter(body))
        body[stem] = _adapt_stem(body[stem], before.architecture, spec.architecture)
    network.body.load_state_dict(body)
    network.head.anchors.copy_(trained.head.anchors)

    names, trained_names = ([normalize_name(name) for name in source.names] for source in (spec, before))
    if len(names) == len(trained_names) == 1:  # a single class is the same class under any name
        names = trained_names
    old_rows = {name: row for row, name in enumerate(trained.head.get_output_names(trained_names))}
    row_mapping = {
        row: old_rows[name]
        for row, name in enumerate(network.head.get_output_names(names))
        if name in old_rows
    }
    old_tensors = trained.head.layers.state_dict()
    for name, tensor in network.head.layers.state_dict().items():
        if name.endswith("shift"):  # it belongs to the layer's inputs
            tensor.copy_(old_tensors[name])
        else:
            tensor[list(row_mapping)] = old_tensors[name][list(row_mapping.values())]
    return network, spec


def _adapt_stem(stem: Tensor, before: Architecture, after: Architecture) -> Tensor:
    """Return the first convolution's weights, adapted so that the new bands' mean replaces the old input."""
    grey, masks = stem[:, : before.grey_channels], stem[:, before.grey_channels :]
    groups = [(grey, after.grey_channels), (masks, after.channels - after.grey_channels)]
    return torch.cat([old.sum(1, keepdim=True).expand(-1, count, -1, -1) / count for old, count in groups], 1)
