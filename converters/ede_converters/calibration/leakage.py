"""Detects training rows in the validation set from the sample counts that a model stores in its leaves.

New rows fill the leaves like an independent sample. Training rows match the stored counts much more
closely than chance allows.
"""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.errors import InputError
from ede_core.protocol import StageSequence
from ede_core.trees import Trees

FALSE_ALARM_RATE = 1e-9
MIN_Z_SCORE, MIN_Z_SCORE_ABOVE_BIAS = 5.0, 3.0
OVERLAP_BIAS, OVERLAP_BIAS_IN_ONE_DIMENSION = 0.08, 0.25
"""Thresholds lie between training values, which evens out the leaves and so resembles an overlap. The bias
of the estimated fraction is at most the first of these, plus the second divided by the number of features."""
MAX_MEMBERS, MAX_TREES, MAX_LEAVES, MAX_ROWS, MAX_KERNEL_ROWS = 20, 100, 600, 5_000, 1_000
MAX_TOTAL_LEAVES = 1_500_000


class _LeafOccupancy(NamedTuple):
    """training_counts, observed_counts: for each sampled tree, the training and validation rows per leaf.
    sample_leaves: (trees, sampled rows) the index within its tree of each row's leaf.
    """

    training_counts: list[Array]
    observed_counts: list[Array]
    sample_leaves: Array
    row_count: int


def refuse_training_rows(sequence: StageSequence, features: Array) -> None:
    """Raise `InputError` if the leaf counts of the model or a member show training rows in `features`."""
    if isinstance(sequence, Composite):
        for index in range(0, len(sequence.members), 1 + len(sequence.members) // MAX_MEMBERS):
            refuse_training_rows(
                sequence.members[index].sequence, sequence.select_member_features(features, index)
            )
    elif isinstance(sequence, Trees) and _detect_overlap(sequence, features):
        raise InputError(
            "the validation rows include rows that the model was trained on: their leaf counts match the "
            "model's stored counts too closely. A model is more confident on its training rows, so the bound "
            "would not hold. Pass only rows that it was not trained on; they need no labels."
        )


def _detect_overlap(trees: Trees, features: Array) -> bool:
    if (counts := trees.leaf_counts) is None:
        return False
    counted_trees = np.flatnonzero(
        np.add.reduceat(counts, trees.leaf_starts[:-1])
    )  # Unknown counts are zero.
    if not len(counted_trees) or len(features) < 2:
        return False
    stages = counted_trees[:: max(-(-len(counted_trees) // MAX_TREES), 1 + len(counts) // MAX_TOTAL_LEAVES)]
    sample = np.random.default_rng(0).permutation(len(features))[:MAX_ROWS]
    training_counts, observed_counts, sample_leaves = [], [], []
    for stage in stages:
        start, stop = trees.leaf_starts[stage : stage + 2]
        leaves = trees.find_leaves(features, stage) - start
        training_counts.append(counts[start:stop].astype(np.float64))
        observed_counts.append(np.bincount(leaves, minlength=stop - start))
        sample_leaves.append(leaves[sample])
    occupancy = _LeafOccupancy(training_counts, observed_counts, np.array(sample_leaves), len(features))
    split_fractions = np.bincount(trees.feature) / max(len(trees.feature), 1)
    bias = OVERLAP_BIAS + OVERLAP_BIAS_IN_ONE_DIMENSION * float(split_fractions @ split_fractions)
    return _detect_partial_overlap(occupancy, bias) or _detect_containment(occupancy, trees.head.n_classes)


def _detect_partial_overlap(occupancy: _LeafOccupancy, bias: float) -> bool:
    """Test the chi-squared divergence of the rows' leaf distribution from that of the training rows.

    For new rows its unbiased estimate is about (leaves - 1) / training rows, or more. A fraction f of
    training rows multiplies that by 1 - 2f. It is a U-statistic, whose variance follows from its kernel.
    """
    row_count, sizes = occupancy.row_count, np.array([counts.sum() for counts in occupancy.training_counts])
    leaf_weights = [
        size / counts.clip(1) for size, counts in zip(sizes, occupancy.training_counts, strict=True)
    ]
    pair_sums = [
        weights @ (counts * (counts - 1.0))
        for weights, counts in zip(leaf_weights, occupancy.observed_counts, strict=True)
    ]
    degrees_of_freedom = np.array([np.count_nonzero(counts) - 1 for counts in occupancy.training_counts])
    divergence, expected = (
        np.mean(pair_sums) / (row_count * (row_count - 1)) - 1,
        np.mean(degrees_of_freedom / sizes),
    )
    # Rows on a grid match the training counts more closely than any overlap of this size can.
    grid_limit = expected * (0.7 * np.abs(row_count - sizes).min() - sizes.max()) / row_count
    limit = (1 - 2 * bias) * expected
    if not grid_limit < divergence < limit:
        return False
    sample_leaves = occupancy.sample_leaves[:, :MAX_KERNEL_ROWS]
    kernel = np.zeros((sample_leaves.shape[1],) * 2, np.float32)
    for weights, leaves in zip(leaf_weights, sample_leaves, strict=True):
        kernel += (leaves[:, None] == leaves) * weights[leaves].astype(np.float32)
    # The second term is the variance for independent trees. A small sample can miss the pairs that cause it.
    variance = max(kernel[np.triu_indices(len(kernel), 1)].var(), degrees_of_freedom.sum()) / len(sizes) ** 2
    standard_error = np.sqrt(2 * variance) * (1 / row_count + 1 / sizes.min())
    return bool(
        divergence
        < min(expected - MIN_Z_SCORE * standard_error, limit - MIN_Z_SCORE_ABOVE_BIAS * standard_error)
    )


def _detect_containment(occupancy: _LeafOccupancy, class_count: int) -> bool:
    """Test whether one set contains the other, by the Mahalanobis distance of the counts in a few leaves."""
    from scipy.special import gammainc

    counts, observed_counts = (
        np.concatenate(occupancy.training_counts),
        np.concatenate(occupancy.observed_counts),
    )
    row_count, sample_leaves = occupancy.row_count, occupancy.sample_leaves
    # One set must fit inside the other in every leaf, except for a few rows that rounding has moved.
    excess = observed_counts - counts
    if min(excess.clip(0).sum(), (-excess).clip(0).sum()) > 0.1 * len(sample_leaves) * row_count**0.5:
        return False

    leaf_starts = np.cumsum([0, *map(len, occupancy.training_counts)])[:-1]
    leaves = np.random.default_rng(0).permutation(len(counts))[
        : min(MAX_LEAVES, 1 + sample_leaves.shape[1] // 5)
    ]
    tree_indices = np.searchsorted(leaf_starts, leaves, "right") - 1
    membership = sample_leaves[tree_indices] == (leaves - leaf_starts[tree_indices])[:, None]
    training_sizes = np.add.reduceat(counts, leaf_starts)[tree_indices]
    differences = (observed_counts[leaves] / row_count - counts[leaves] / training_sizes) / np.sqrt(
        1 / row_count + 1 / training_sizes
    )
    distance, degrees_of_freedom = _compute_mahalanobis_distance(differences, membership, row_count)
    # A split stratified by class also brings the counts closer, by one degree of freedom for each class.
    degrees_of_freedom -= class_count
    if degrees_of_freedom < 1:
        return False
    # Rows on a grid match the training counts more closely than any overlap of this size can.
    expected = np.min(np.abs(row_count - training_sizes) / (row_count + training_sizes))
    return bool(
        gammainc(degrees_of_freedom / 2, distance / 2) < FALSE_ALARM_RATE
        and distance >= 0.7 * expected * degrees_of_freedom
    )


def _compute_mahalanobis_distance(differences: Array, membership: Array, row_count: int) -> tuple[float, int]:
    """Return the squared Mahalanobis norm of `differences` and its degrees of freedom.

    The covariance is estimated from (leaves, rows) `membership`, without its near-null directions. For
    independent samples the norm is chi-squared distributed.
    """
    centred = (membership - membership.mean(axis=1, keepdims=True)).astype(np.float32)
    scatter, directions = np.linalg.eigh((centred @ centred.T).astype(np.float64))
    is_well_measured = scatter >= 1
    variance = scatter[is_well_measured] / membership.shape[1]
    # Counts are whole, so even equal ones are only known to agree to half a row.
    squares = (differences @ directions[:, is_well_measured]) ** 2 + 1 / (8 * row_count)
    return float((squares / variance).sum()), int(is_well_measured.sum())
