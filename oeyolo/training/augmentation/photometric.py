"""Photometric augmentation: logarithmic stretch, speckle with a noise floor, and no-data gaps.

It runs before MCFAR, so the mask is that of the augmented image. Only the middle samples of a batch can get
speckle and only the last ones gaps, so the others skip that work. The first ones may be degraded, and seldom
get either in addition.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oeyolo.training.settings import Settings

MIN_LEVEL = 1e-8
"""The lowest valid grey level, on the scale from 0 to 1 where 0 is no data."""

_STRETCH_RANGE = (4.0, 400.0)
"""The range of k in log(1 + k grey). The logarithm of 8-bit levels has k = 255."""
_LINEAR_STRETCH = 1e-3
_MAX_NOISE_FLOOR = 0.08
_NODE_SPACING = 16
_RAYLEIGH_MEAN = 48
_NOISE_OFFSET_COUNT = 1 << 18


class PhotometricParameters(NamedTuple):
    stretches: Tensor
    """(N,): the strength k of each sample's logarithmic stretch."""
    noise_offsets: Tensor
    """(speckled,) int64: where each sample's noise starts in the table of Rayleigh amplitudes."""
    speckle: Tensor
    """(speckled, 2): the weight of the multiplicative noise, and the level of the noise floor."""
    gap_fields: Tensor
    """(gapped, 1, nodes, nodes) float16: a coarse field that is negative where there is no data."""


def draw_photometric(
    count: int, boxes: np.ndarray, sample_indices: np.ndarray, settings: Settings, rng: np.random.Generator
) -> PhotometricParameters:
    """Draw the parameters of `count` samples, given their objects' `boxes` and each box's sample index."""
    strengths = np.exp(rng.uniform(*np.log(_STRETCH_RANGE), size=count))
    stretches = np.where(rng.random(count) < settings.stretch, strengths, _LINEAR_STRETCH)

    speckled = draw_subset(count, settings.speckle, rng)
    speckle = rng.random((len(speckled), 2)) * [1, _MAX_NOISE_FLOOR] * speckled[:, None]
    noise_offsets = rng.integers(_NOISE_OFFSET_COUNT, size=len(speckled))

    gapped = draw_subset(count, settings.gaps, rng)
    field_indices = sample_indices - (count - len(gapped))
    in_gapped = field_indices >= 0
    node_count = settings.imgsz // _NODE_SPACING + 1
    fields = _draw_gap_fields(len(gapped), node_count, boxes[in_gapped], field_indices[in_gapped], rng)
    fields[~gapped] = 1
    arrays = (
        stretches.astype(np.float32),
        noise_offsets,
        speckle.astype(np.float32),
        fields.astype(np.float16),
    )
    return PhotometricParameters(*map(torch.from_numpy, arrays))


def apply_photometric(grey: Tensor, parameters: PhotometricParameters, settings: Settings) -> None:
    """Augment (N, bands, side, side) `grey` in place. Its range is 0 to 1, and no data stays 0."""
    stretches, noise_offsets, speckle, gap_fields = parameters
    if count := len(noise_offsets):
        middle, side = grey.narrow(0, (len(grey) - count) // 2, count), grey.shape[2]
        noise = _get_noise_windows(side * side, grey.device)[noise_offsets]
        amplitude = noise.view(count, 1, side, side) / _RAYLEIGH_MEAN
        weight, floor = speckle[:, :, None, None, None].unbind(1)
        noisy = torch.hypot(middle * (1 + weight * (amplitude - 1)), floor * amplitude).clamp_(MIN_LEVEL, 1)
        middle.sign_().mul_(noisy)
    if settings.stretch:
        strength = stretches[:, None, None, None]
        grey.mul_(strength).log1p_().div_(strength.log1p())
    if len(gap_fields):
        fields = F.interpolate(gap_fields.float(), grey.shape[2:], mode="bilinear", align_corners=True)
        grey[len(grey) - len(gap_fields) :].mul_(fields.sign_().relu_())


def draw_subset(count: int, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a mask over the fewest candidates from which `fraction` of `count` are selected on average."""
    candidate_count = math.ceil(count * fraction)
    return rng.random(candidate_count) * candidate_count < count * fraction


def _draw_gap_fields(
    count: int, node_count: int, boxes: np.ndarray, field_indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A gradient gives a swath's straight edge, and added noise a coastline. `boxes` are never masked."""
    x = np.linspace(-1, 1, node_count)
    angle, level = rng.uniform(0, 2 * np.pi, (count, 1, 1)), rng.uniform(-0.4, 0.6, (count, 1, 1))
    fields = x * np.cos(angle) + x[:, None] * np.sin(angle) + level
    fields += np.array([0, 0.15, 0.6])[rng.integers(3, size=(count, 1, 1))] * rng.standard_normal(
        fields.shape
    )
    nodes, bounds = np.arange(node_count), (boxes // _NODE_SPACING)[..., None]
    covered = (nodes >= bounds[:, :2]) & (nodes <= bounds[:, 2:] + 1)
    box_indices, rows, columns = np.nonzero(covered[:, 1, :, None] & covered[:, 0, None])
    protected = field_indices[box_indices], rows, columns
    fields[protected] = np.maximum(fields[protected], 0.05)
    return fields[:, None]


@cache
def _get_noise_windows(length: int, device: torch.device) -> Tensor:
    """Return a view of every run of `length` uint8 Rayleigh amplitudes in a fixed table on `device`.

    The warm-up call before a graph capture uploads the table, and the cache keeps its address valid.
    """
    scale = _RAYLEIGH_MEAN / math.sqrt(math.pi / 2)
    amplitudes = np.random.default_rng(0).rayleigh(scale, length + _NOISE_OFFSET_COUNT)
    return torch.from_numpy(amplitudes.round().clip(0, 255).astype(np.uint8)).to(device).unfold(0, length, 1)
