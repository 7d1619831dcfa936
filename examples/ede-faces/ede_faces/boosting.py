"""Real AdaBoost of Haar stumps, with hard negatives mined from every window of the scenes."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ede_faces import Array, kernels
from ede_faces.stumps import (
    WINDOW_SIZE,
    HaarStumps,
    IntegralImage,
    Windows,
    build_head,
    compute_corner_offsets,
    compute_rectangle_areas,
    is_inside_window,
)

SHRINKAGE = 0.8
# Weights are clipped to this multiple of the mean, so that mislabelled faces cannot dominate.
MAX_WEIGHT_RATIO = 30.0
NEGATIVES_PER_FACE, MAX_MINING_INTERVAL = 0.8, 40
SEARCH_ROW_COUNT, ROUNDS_PER_SAMPLE = 4096, 4
CANDIDATE_COUNT, PARENT_COUNT, CHILDREN_PER_PARENT, GENERATION_COUNT = 1500, 12, 25, 5

# Each pattern's size in cells, then its inner rectangle: two edge, two line and one centre-surround feature.
_PATTERNS = np.array(
    [[2, 1, 0, 0, 1, 1], [1, 2, 0, 0, 1, 1], [3, 1, 1, 0, 2, 1], [1, 3, 0, 1, 1, 2], [3, 3, 1, 1, 2, 2]]
)


class NegativeMiner:
    """Holds the running score of every window in `images`, which contain no faces."""

    def __init__(self, images: Sequence[Array]) -> None:
        self._images = images
        self._scores = [np.zeros(np.subtract(image.shape, WINDOW_SIZE - 1), np.float32) for image in images]

    def add_stumps(self, stumps: HaarStumps) -> None:
        for pixels, scores in zip(self._images, self._scores, strict=True):
            image = IntegralImage.from_pixels(pixels)
            scores += Windows(stumps, image).compute_margins(image.list_positions()).reshape(scores.shape)

    def compute_score_threshold(self, rate: float) -> float:
        """Return the score that a fraction `rate` of the windows exceeds."""
        rank = int(rate * sum(scores.size for scores in self._scores)) + 1
        top_scores = [np.partition(s, -min(rank, s.size), axis=None)[-rank:].copy() for s in self._scores]
        return float(np.sort(np.concatenate(top_scores))[-rank])

    def sample_patches(self, patch_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return about `patch_count` patches, sampled by boosting weight, and their log weights."""
        max_score = max(scores.max() for scores in self._scores)
        weight_per_sample = (
            sum(float(np.exp(scores - max_score).sum()) for scores in self._scores) / patch_count
        )
        patches, weights = [], []
        for pixels, scores in zip(self._images, self._scores, strict=True):
            probabilities = np.exp(scores - max_score).ravel() / weight_per_sample
            sampled = np.flatnonzero(rng.random(len(probabilities), np.float32) < probabilities)
            patches.append(
                sliding_window_view(pixels, (WINDOW_SIZE, WINDOW_SIZE))[
                    np.unravel_index(sampled, scores.shape)
                ]
            )
            weights.append(np.log(probabilities[sampled].clip(1)))
        return np.concatenate(patches), np.concatenate(weights)


class _WeightedPatches:
    """The windows of one class, with their boosting weights."""

    def __init__(self, patches: Array, log_weights: Array, sign: int) -> None:
        self.image, self.rows = IntegralImage.from_patches(patches)
        self.log_weights, self.sign = log_weights.astype(np.float64), sign

    @property
    def weights(self) -> Array:
        weights = np.exp(self.log_weights - self.log_weights.max())
        weights = weights.clip(max=MAX_WEIGHT_RATIO * weights.mean())
        return weights / weights.sum()

    def evaluate_split(self, rectangles: Array, threshold: float) -> Array:
        """Return (rows,) integers: 1 where the feature exceeds `threshold`, else 0."""
        indicator = _build_stumps([(rectangles, threshold, np.array([0, 1]))])
        return Windows(indicator, self.image).compute_margins(self.rows).astype(np.intp)


class _FeatureSearch:
    """A weighted sample of both classes, stored corner-major so that feature evaluation vectorises."""

    def __init__(self, classes: Sequence[_WeightedPatches], rng: np.random.Generator) -> None:
        self._classes, self._sampled, sums, window_stds = classes, [], [], []
        for patches in classes:
            probabilities = (patches.weights * min(SEARCH_ROW_COUNT, len(patches.rows))).clip(max=1)
            rows = np.flatnonzero(rng.random(len(probabilities)) < probabilities)
            self._sampled.append((rows, probabilities[rows]))
            sums.append(
                patches.image.sums.take(rows * WINDOW_SIZE + np.arange(WINDOW_SIZE + 1)[:, None], axis=1)
            )
            window_stds.append(patches.image.window_stds[0, rows * WINDOW_SIZE])
        self._sums, self._window_stds = np.concatenate(sums, axis=2).ravel(), np.concatenate(window_stds)
        self._is_face = np.repeat([patches.sign > 0 for patches in classes], list(map(len, window_stds)))

    def find_best_feature(self, rng: np.random.Generator) -> tuple[Array, float]:
        """Return the rectangles and threshold with the lowest loss found by an evolutionary search."""
        sampled = zip(self._classes, self._sampled, strict=True)
        weights = np.concatenate([p.weights[rows] / probabilities for p, (rows, probabilities) in sampled])
        sample = self._sums, self._window_stds, self._is_face, weights.astype(np.float32)
        candidates = _generate_features(rng)
        for _ in range(GENERATION_COUNT + 1):
            corners = compute_corner_offsets(candidates, (WINDOW_SIZE + 1) * len(weights), len(weights))
            losses, thresholds = kernels.find_best_splits(
                *sample, corners, compute_rectangle_areas(candidates)
            )
            parents = candidates[np.argsort(losses, kind="stable")[:PARENT_COUNT]]
            candidates = np.unique(np.concatenate([parents, _mutate_features(parents, rng)]), axis=0)
        return parents[0], thresholds[losses.argmin()]


def boost_stumps(
    faces: Array,
    scenes: Sequence[Array],
    stump_count: int,
    rng: np.random.Generator,
    report_progress: Callable[[int], None],
) -> HaarStumps:
    """Fit `stump_count` stumps to the square patches `faces`, with balanced class weights."""
    miner, positives = NegativeMiner(scenes), _WeightedPatches(faces, np.zeros(len(faces)), 1)
    fitted: list[tuple[Array, float, Array]] = []
    while True:
        start = len(fitted)
        classes = (
            positives,
            _WeightedPatches(*miner.sample_patches(int(NEGATIVES_PER_FACE * len(faces)), rng), -1),
        )
        # Early stumps quickly separate the sampled negatives, so mining is more frequent at first.
        for round_index in range(
            min(max(start // 2, ROUNDS_PER_SAMPLE), MAX_MINING_INTERVAL, stump_count - start)
        ):
            if round_index % ROUNDS_PER_SAMPLE == 0:
                search = _FeatureSearch(classes, rng)
            rectangles, threshold = search.find_best_feature(rng)
            fitted.append((rectangles, threshold, _fit_votes(classes, rectangles, threshold)))
        report_progress(len(fitted))
        if len(fitted) == stump_count:
            return _build_stumps(fitted)
        miner.add_stumps(_build_stumps(fitted[start:]))


def _fit_votes(classes: Sequence[_WeightedPatches], rectangles: Array, threshold: float) -> Array:
    """Return each branch's shrunken half log-ratio of class weights, and update the weights."""
    branches = [patches.evaluate_split(rectangles, threshold) for patches in classes]
    votes = np.zeros(2)
    for patches, branch in zip(classes, branches, strict=True):
        votes += (
            patches.sign * SHRINKAGE / 2 * np.log(np.bincount(branch, patches.weights, 2) + 1 / len(branch))
        )
    for patches, branch in zip(classes, branches, strict=True):
        patches.log_weights -= patches.sign * votes[branch]
    return votes


def _build_stumps(fitted: Sequence[tuple[Array, float, Array]]) -> HaarStumps:
    rectangles, thresholds, votes = zip(*fitted, strict=True)
    return HaarStumps(
        build_head(),
        np.array(rectangles, np.int32),
        np.array(thresholds, np.float32),
        np.array(votes, np.float32),
    )


def _generate_features(rng: np.random.Generator) -> Array:
    patterns = _PATTERNS[rng.integers(len(_PATTERNS), size=CANDIDATE_COUNT)]
    cells = patterns[:, :2]
    cell_size = ((WINDOW_SIZE // cells + 1) ** rng.random(cells.shape)).astype(int)  # log-uniform
    origin = rng.integers(WINDOW_SIZE - cells * cell_size + 1)
    shapes = np.stack([patterns[:, 2:], np.hstack([0 * cells, cells])], axis=1)
    return shapes * np.tile(cell_size, 2)[:, None] + np.tile(origin, 2)[:, None]


def _mutate_features(parents: Array, rng: np.random.Generator) -> Array:
    """Return copies of `parents` with random shifts and edge offsets that stay inside the window."""
    children = np.repeat(parents, CHILDREN_PER_PARENT, axis=0)
    for shape in ((len(children), 1, 4), children.shape):
        children = children + rng.integers(-2, 3, shape) * (rng.random(shape) < 0.15)
    children += np.tile(rng.integers(-1, 2, (len(children), 1, 2)), 2) * rng.integers(
        2, size=(len(children), 1, 1)
    )
    children[:, 0] = children[:, 0].clip(np.tile(children[:, 1, :2], 2), np.tile(children[:, 1, 2:], 2))
    return children[is_inside_window(children)]
