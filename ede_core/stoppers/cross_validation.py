"""Stratified group k-fold splits."""

from collections.abc import Iterator

import numpy as np

from ede_core.arrays import Array

FOLD_COUNT = 5


def generate_folds(groups: Array, targets: Array, seed: int) -> Iterator[tuple[Array, Array]]:
    """Yield `FOLD_COUNT` (train_indices, test_indices) pairs, stratified by `targets`. No group is split."""
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(first_indices))
    stratified_order = shuffled[np.argsort(targets[first_indices][shuffled], kind="stable")]
    row_folds = (np.argsort(stratified_order) % FOLD_COUNT)[group_indices]
    for fold in range(FOLD_COUNT):
        yield np.flatnonzero(row_folds != fold), np.flatnonzero(row_folds == fold)
