"""Generated ensembles and plans. Their numbers are small binary fractions, so every sum is exact."""

from dataclasses import replace

import numpy as np

from ede_core import Column, Head, Plan, RunningSum, Schema, TableLookup, TreeBuilder, WeightedSum
from ede_core.linear_leaves import LinearLeaves


def generate_binary_fractions(rng, shape, size=2.0, step=1 / 16):
    return rng.integers(-size / step, size / step + 1, shape) * step


def generate_trees(
    seed,
    *,
    trees=12,
    leaves=9,
    features=5,
    outputs=1,
    vector=False,
    grid=8,
    codes=0,
    precision="float64",
    density=1.0,
    linear=False,
):
    """Generate trees with `grid` thresholds per unit.

    If `codes` is positive, the last feature is categorical. `density` is the share of nonzero leaf values.
    """
    rng = np.random.default_rng(seed)
    head = Head(
        base=tuple(generate_binary_fractions(rng, outputs).tolist()),
        classes=tuple(range(max(outputs, 2))),
        cutoff=0.0 if outputs == 1 else None,
        precision=precision,
    )
    builder = TreeBuilder(Schema((Column(),) * features, precision), head, lowest_code=-0.75 * (seed % 2))
    for tree in range(trees):
        splits = int(rng.integers(leaves)) if tree % 3 else leaves - 1
        size = 2 * splits + 1
        left, open_leaves = np.full(size, -1), [0]
        for child in range(1, size, 2):
            left[open_leaves.pop(rng.integers(len(open_leaves)))] = child
            open_leaves += [child, child + 1]
        feature = rng.integers(features, size=size)
        threshold = generate_binary_fractions(rng, size, step=1 / grid)
        threshold[rng.random(size) < 0.02] = rng.choice([np.inf, -np.inf, 1e300, 0.1])
        categorical = np.flatnonzero((feature == features - 1) & (codes > 0))
        builder.add_tree(
            left=left,
            right=left + 1,
            feature=feature,
            threshold=threshold,
            missing_left=rng.random(size) < 0.5,
            strict=rng.random(size) < 0.3,
            categories={node: np.flatnonzero(rng.random(codes) < rng.random()) for node in categorical},
            value=generate_binary_fractions(rng, (size, outputs) if vector else size),
            output=0 if vector else tree % outputs,
        )
    forest = builder.build()
    if density < 1:
        forest = replace(
            forest, leaf_values=forest.leaf_values * (rng.random(forest.leaf_values.shape) < density)
        )
    if linear:
        term_starts = np.append(0, rng.integers(4, size=len(forest.leaf_values)).cumsum())
        constants, coefficients = (
            generate_binary_fractions(rng, n) for n in (len(term_starts) - 1, term_starts[-1])
        )
        term_features = rng.integers(features, size=term_starts[-1], dtype=np.int32)
        forest = replace(
            forest, linear_leaves=LinearLeaves(constants, term_starts, term_features, coefficients)
        )
    return forest


def generate_rows(seed, trees, count, dtype=np.float64):
    """Generate values equal or adjacent to the thresholds, with NaN, infinities and invalid category
    codes.
    """
    rng = np.random.default_rng(seed)
    shape = count, trees.schema.n_features
    rows = rng.choice(np.append(trees.threshold.clip(-3, 3), 0.0), shape).astype(dtype)
    rows = np.nextafter(rows, rows + rng.integers(-1, 2, shape).astype(dtype))
    if len(trees.set_codes):
        rows[:, -1] = rng.integers(-2, trees.set_codes.max() + 3, count) + rng.choice([0, 0, 0.5], count)
    is_special = rng.random(shape) < 0.1
    rows[is_special] = rng.choice(
        [np.nan, np.nan, np.inf, -np.inf, -0.0, -0.5, 2.0**32 + 3], is_special.sum()
    )
    return rows


def generate_plan(seed, trees, update="sum", checkpoints=4):
    rng = np.random.default_rng(seed)
    stages = trees.n_stages
    early_ends = rng.choice(np.arange(1, stages), min(checkpoints, stages) - 1, replace=False)
    checkpoint_ends = np.sort(np.append(early_ends, stages)).astype(np.int32)
    shape = len(checkpoint_ends), trees.head.n_scores
    updates = {
        "sum": RunningSum(),
        "weighted": WeightedSum(
            generate_binary_fractions(rng, stages, step=1 / 2),
            *(generate_binary_fractions(rng, shape, 1, 1 / 2) for _ in range(3)),
        ),
        "table": TableLookup(
            generate_binary_fractions(rng, shape) - 3,
            np.full(shape, 2.0),
            generate_binary_fractions(rng, (*shape, 13), 4),
        ),
    }
    bounds = generate_binary_fractions(rng, (len(checkpoint_ends), trees.head.n_classes)) + 3
    bounds[rng.random(bounds.shape) < 0.2] = np.inf
    return Plan(rng.permutation(stages).astype(np.int32), checkpoint_ends, bounds, updates[update])
