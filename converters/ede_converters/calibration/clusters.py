"""Finds clusters of validation rows, which are not independent trials of a flip rate.

Two kinds are detected. Near-duplicates: a row's k nearest neighbours are much closer than the next one. That
compares distances with each other, so it needs no scale and rarely fires on a sample of a smooth density.
Records of one entity: rows that share a rare value of one feature also share many of the other features.
"""

from collections.abc import Iterator

import numpy as np

from ede_core.arrays import Array
from ede_core.protocol import StageSequence
from ede_core.trees import Trees
from ede_engine.layout.guard_layout import sample_splits

MAX_DISTANCE_RATIO = 0.8
"""The largest ratio of the k-th to the next neighbour's distance that separates a cluster."""
MAX_GAP_PROBABILITY = 0.05
"""In d dimensions, independent rows show a ratio r with probability r^(kd), which must be below this /k²."""
MAX_DIMENSION, MIN_CONTINUOUS_VALUES = 3, 100
MAX_RELATIVE_RADIUS = 0.25
"""The largest radius of a cluster, relative to the root mean square distance of two rows."""
MAX_LOOSE_CLUSTER_SIZE, MAX_TIGHT_DISTANCE_RATIO = 100, 0.1
"""A larger cluster needs this narrower ratio. Otherwise it is more likely a well-separated class."""
MAX_CLUSTER_FRACTION = 0.05
"""A larger part of the rows is a mode of the distribution, not a cluster."""
BLOCK_SIZE, PARTITION_COUNT, MAX_FEATURES = 1024, 2, 128
MIN_ENTITY_COUNT, MIN_SHARED_FEATURES, MIN_SHARED_WEIGHT, MIN_AGREEMENT = 50, 3, 0.4, 0.9
"""An entity key has this many values, and determines this many features and this fraction of the splits."""
MAX_SAMPLED_PAIRS = 1000
MAX_MAGNITUDE = 1e300


def find_clusters(sequence: StageSequence, features: Array) -> Array:
    """Return a cluster index for each of the distinct (rows, n_features) `features`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    row_count, rng = len(features), np.random.default_rng(0)
    max_neighbour_count = min(int(MAX_CLUSTER_FRACTION * row_count), BLOCK_SIZE // 2 - 2)
    if not max_neighbour_count:
        return np.arange(row_count)
    selected, weights, thresholds = _select_features(sequence, features.shape[1])
    values = features[:, selected].astype(np.float64).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    points = weights * np.column_stack([*map(_scale_feature, values.T, thresholds, strict=True)])
    max_ratios = _compute_max_ratios(points, max_neighbour_count)
    max_radius = MAX_RELATIVE_RADIUS * np.sqrt(2 * points.var(axis=0).sum())
    # A cluster that one partition cuts is joined by another.
    neighbour_links = [
        block[_link_neighbours(points[block], max_ratios, max_radius)]
        for _ in range(PARTITION_COUNT)
        for block in _partition_rows(points, np.arange(row_count), rng)
    ]
    links = np.hstack([*neighbour_links, *_link_entities(values, weights, rng)])
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(row_count, row_count))
    return connected_components(graph, directed=False)[1]


def _select_features(sequence: StageSequence, feature_count: int) -> tuple[Array, Array, list[Array]]:
    """Return the indices of the most used features, their fractions of the splits, and their thresholds."""
    split_features, thresholds = np.arange(feature_count), np.full(feature_count, np.nan)
    if isinstance(sequence, Trees) and len(sequence.feature):
        split_features, thresholds = sample_splits(sequence)
    counts = np.bincount(split_features)
    selected = np.argsort(-counts, kind="stable")[: min(MAX_FEATURES, np.count_nonzero(counts))]
    weights = counts[selected] / counts[selected].sum()
    return selected, weights, [thresholds[split_features == feature] for feature in selected]


def _scale_feature(values: Array, thresholds: Array) -> Array:
    """Map `values` to the interpolated fraction of `thresholds` below them, or min-max scale if none is."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    inner = thresholds[(low < thresholds) & (thresholds < high)]
    knots, counts = np.unique([low, *inner, high], return_counts=True)
    return np.where(
        np.isnan(values), -0.5, np.interp(values, knots, (counts.cumsum() - counts / 2) / counts.sum())
    )


def _partition_rows(points: Array, rows: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Yield the leaves of a random projection tree, which have at most `BLOCK_SIZE` rows each."""
    if len(rows) <= BLOCK_SIZE:
        yield rows
        return
    first, second = points[rng.choice(rows, 2, replace=False)]
    for half in np.array_split(np.argsort(points[rows] @ (first - second), kind="stable"), 2):
        yield from _partition_rows(points, rows[half], rng)


def _compute_max_ratios(points: Array, max_neighbour_count: int) -> Array:
    """Return the largest distance ratio that separates each number of neighbours, from 1 up."""
    variances = np.array(
        [column.var() * (len(np.unique(column)) >= MIN_CONTINUOUS_VALUES) for column in points.T]
    )
    # Correlated features span fewer dimensions than their effective number, so that is halved.
    dimension = np.clip(variances.sum() ** 2 / (2 * variances @ variances + 1e-300), 1, MAX_DIMENSION)
    sizes = np.arange(1, max_neighbour_count + 1)
    ratios = np.minimum((MAX_GAP_PROBABILITY / sizes**2) ** (1 / (sizes * dimension)), MAX_DISTANCE_RATIO)
    return np.where(sizes > MAX_LOOSE_CLUSTER_SIZE, MAX_TIGHT_DISTANCE_RATIO, ratios)


def _link_neighbours(points: Array, max_ratios: Array, max_radius: float) -> Array:
    """Return (2, links) indices that join each row to the first row within its least probable gap."""
    points = points - points.mean(axis=0)
    norms, ones = (points**2).sum(axis=1, keepdims=True), np.ones((len(points), 1))
    squares = (np.hstack([-2 * points, norms, ones]) @ np.hstack([points, ones, norms]).T).astype(np.float32)
    nearest = np.sort(squares, axis=1)[:, 1 : len(max_ratios) + 2].clip(0)
    sizes = np.arange(1, len(max_ratios) + 1)
    is_gap = nearest[:, :-1] < np.minimum(
        np.float32(max_ratios**2) * nearest[:, 1:], np.float32(max_radius**2)
    )
    rows = np.flatnonzero(is_gap.any(axis=1))
    with np.errstate(invalid="ignore"):
        # The floor stops a few tied rows from outranking the cluster around them.
        log_probabilities = sizes * np.log(nearest[rows, :-1] / nearest[rows, 1:] + 1e-4)
    radii = nearest[rows, np.where(is_gap[rows], log_probabilities, np.inf).argmin(axis=1)]
    return np.array([rows, (squares[rows] <= radii[:, None]).argmax(axis=1)])


def _link_entities(values: Array, weights: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Yield (2, links) indices that join the rows with equal values of each feature that is an entity key."""
    codes = np.array([np.unique(column, return_inverse=True)[1] for column in values.T])
    frequencies = [np.bincount(column) / len(values) for column in codes]
    chance_agreement = np.array([frequency @ frequency for frequency in frequencies])
    for key, frequency in zip(codes, frequencies, strict=True):
        order = np.argsort(key, kind="stable")
        order = order[frequency[key[order]] <= MAX_CLUSTER_FRACTION]
        pairs = np.array([order[:-1], order[1:]])[:, key[order[:-1]] == key[order[1:]]]
        if min(len(frequency), pairs.shape[1]) < MIN_ENTITY_COUNT:
            continue
        first, second = rng.permutation(pairs, axis=1)[:, :MAX_SAMPLED_PAIRS]
        agreement = (codes[:, first] == codes[:, second]).mean(axis=1)
        is_shared = (
            agreement - chance_agreement > MIN_AGREEMENT * (1 - chance_agreement) + 1e-9
        )  # Cohen's kappa
        if is_shared.sum() >= MIN_SHARED_FEATURES and weights[is_shared].sum() >= MIN_SHARED_WEIGHT:
            yield pairs
