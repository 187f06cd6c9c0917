"""What the host's and the device's peak searches both need to estimate the noise in a ring."""

import dataclasses

import numpy as np

from sarcfar._base.arrays import Array
from sarcfar._core.clutter import compute_ranks
from sarcfar._core.settings import BatchedCfar


def with_estimates(search: BatchedCfar, stack: Array, valid: Array) -> BatchedCfar:
    """`search` with the stack's clutter estimates, so that its mask and the noise use the same ones."""
    if search.estimator is None:
        return search
    estimates = search.clutter_estimates
    estimates = search.estimator.estimate_clutter(stack, valid) if estimates is None else estimates
    pixel_format = search.estimator.get_filled_format(estimates)
    return dataclasses.replace(search, clutter_estimates=estimates, pixel_format=pixel_format)


def get_looks_and_fills(search: BatchedCfar, image_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each image's number of looks, and whether 0 is its fill value. `search` is from `with_estimates`."""
    if search.estimator is None or search.clutter_estimates is None:
        return np.full(image_count, search.fixed_clutter.looks), np.full(
            image_count, search.fixed_clutter.zero_is_fill
        )
    return search.estimator.decode_looks_and_fills(search.clutter_estimates)


def compute_rank_and_quantile_ratio(
    valid_counts: np.ndarray, rank: float, looks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For ``method="os"``: the 1-based rank of the selected cell, and its power over the mean in speckle."""
    from scipy import special

    ranks = compute_ranks(int(valid_counts.max(initial=0)), rank)[valid_counts].astype(int)
    return ranks, special.gammaincinv(looks, ranks / (valid_counts + 1)) / looks
