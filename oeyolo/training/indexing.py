"""Indexing of ragged arrays, which store the rows of all their segments consecutively."""

import numpy as np


def compute_starts(counts: np.ndarray) -> np.ndarray:
    """Return the first row of each segment, given the segments' row `counts`."""
    return counts.cumsum() - counts


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges of `counts` rows from `starts`; return each row's range index and row index."""
    range_indices = np.repeat(np.arange(len(counts)), counts)
    return range_indices, np.arange(len(range_indices)) + (starts - compute_starts(counts))[range_indices]
