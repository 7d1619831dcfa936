"""Histograms smoothed by a Gaussian Parzen window, as in section 3.3 of Sznitman et al."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ede_core.arrays import Array

BIN_COUNT = 128
# The factor of the oversmoothing bandwidth rule. The paper prints it as 1.44.
OVERSMOOTHING_FACTOR = 1.144


def assign_bins(values: Array) -> tuple[Array, Array, Array]:
    """Bin (..., rows) `values`. Return the (...) lowest edge, the (...) bins per unit, and each value's
    bin.

    The padding is asymmetric so that the few distinct values of a stump do not fall on a bin edge.
    """
    low, high = values.min(axis=-1), values.max(axis=-1)
    span = np.maximum(high - low, 1e-3 * np.maximum(-low, high)) + 1e-12
    low, scale = low - 0.0517 * span, BIN_COUNT / (1.1139 * span)
    return low, scale, ((values - low[..., None]) * scale[..., None]).astype(np.intp)


def compute_histograms(bins: Array, mask: Array) -> Array:
    """Return (histograms, BIN_COUNT) counts of (histograms, rows) `bins` where `mask` is set. Both
    broadcast.
    """
    bins, mask = np.broadcast_arrays(bins, mask)
    keys = bins + BIN_COUNT * np.arange(len(bins))[:, None]
    return np.bincount(keys[mask], minlength=BIN_COUNT * len(bins)).reshape(-1, BIN_COUNT).astype(np.float64)


def smooth_histograms(counts: Array, bandwidth: float) -> Array:
    """Smooth (histograms, BIN_COUNT) `counts` with kernel width `bandwidth * σ * n^(-1/5)`, preserving
    sums.
    """
    total, bin_indices = counts.sum(axis=1, keepdims=True), np.arange(BIN_COUNT)
    row_count = np.maximum(total, 1)
    mean = (counts * bin_indices).sum(axis=1, keepdims=True) / row_count
    variance = (counts * (bin_indices - mean) ** 2).sum(axis=1, keepdims=True) / np.maximum(row_count - 1, 1)
    width = np.maximum(bandwidth * np.sqrt(variance) * row_count**-0.2, 0.5)
    kernel = np.exp(-0.5 * np.minimum((np.arange(1 - BIN_COUNT, BIN_COUNT) / width) ** 2, 600))
    smoothed = np.einsum("lij,lj->li", sliding_window_view(kernel, BIN_COUNT, axis=1)[:, ::-1], counts)
    return smoothed * total / np.maximum(smoothed.sum(axis=1, keepdims=True), 1e-300)
