"""Entropy-driven evaluation: Algorithm 1 of Sznitman, Becker, Fleuret and Fua (CVPR 2013)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ede_core.arrays import Array, bisect_float_threshold
from ede_core.plan import Plan, TableLookup
from ede_core.stoppers import parzen
from ede_core.stoppers.checkpoints import (
    build_evenly_spaced_plan,
    count_stages_per_round,
    make_forced_exit_bounds,
)
from ede_core.stoppers.cross_validation import generate_folds
from ede_core.stoppers.parameters import check_integer, check_number, get_search_values
from ede_core.stoppers.protocol import Calibration
from ede_core.trace import iterate_block_scores, simulate_exits

# The paper searches γ up to 0.1. Under a bound each γ is tested, so the search can go further.
DEFAULT_GAMMA, PAPER_GAMMA, MAX_GAMMA = 0.01, 0.1, 0.9
PRIORS = (0.5, 0.25, 0.05)
BLOCK_COUNTS = (500, 250, 100, 50, 25, 10, 5)
# Correlated stages count the same evidence repeatedly, so a safe threshold can be very large.
MAX_LOG_ODDS = 3_000.0
MAX_SCORES, MAX_SEARCH_ROWS = 30_000_000, 2_500


def convert_entropy_to_log_odds(gamma: float) -> float:
    """Return the absolute log-odds at which the entropy of Eq. 13, in bits, equals `gamma`."""

    def is_below_gamma(log_odds: Array) -> Array:
        odds = np.exp(-log_odds)
        return (log_odds > 0) & ((np.log1p(odds) + log_odds * (odds / (1 + odds))) / np.log(2) <= gamma)

    return bisect_float_threshold(is_below_gamma, "float64")


@dataclass(frozen=True)
class EDE:
    """Entropy-driven evaluation. `gamma`, `prior` and `block` are searched by cross-validation if `None`.

    gamma: γ, the entropy in bits below which a row exits.
    prior: ε₁, the prior probability of the second class. Multiclass models use the class frequencies.
    block: δ, the number of stages between updates of the posterior.
    bandwidth: the scale factor of the Parzen window.
    """

    gamma: float | None = None
    prior: float | None = None
    block: int | None = None
    bandwidth: float = parzen.OVERSMOOTHING_FACTOR

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, 0, 1)
        check_number("prior", self.prior, 0, 1)
        check_integer("block", self.block, 1)
        check_number("bandwidth", self.bandwidth, 0, np.inf)

    @property
    def tied(self) -> bool:
        """Whether the classes share one bound. Changing one class's bound would change a fixed `prior`."""
        return self.prior is not None

    def plans(self, calibration: Calibration) -> Iterator[Plan]:
        sequence = calibration.sequence
        round_size = count_stages_per_round(sequence)
        block_sizes = sorted(
            {round_size * max(1, round(sequence.n_stages / round_size / n)) for n in BLOCK_COUNTS}
        )
        block_sizes = get_search_values(
            calibration, self.block, round_size * max(1, sequence.n_stages // round_size // 50), block_sizes
        )
        priors = (
            get_search_values(calibration, self.prior, 0.5, PRIORS) if sequence.head.n_scores == 1 else [0.5]
        )
        max_gamma = PAPER_GAMMA if calibration.guarantee == "accuracy" else MAX_GAMMA
        threshold_grid = np.geomspace(MAX_LOG_ODDS, convert_entropy_to_log_odds(max_gamma), 140)
        fixed_threshold = None if self.gamma is None else convert_entropy_to_log_odds(self.gamma)
        thresholds = np.array(
            get_search_values(
                calibration, fixed_threshold, convert_entropy_to_log_odds(DEFAULT_GAMMA), threshold_grid
            )
        )
        coarse_thresholds = thresholds[::-5][::-1]

        if calibration.guarantee == "accuracy":  # this guarantee cross-validates every (γ, ε₁, δ) itself
            choices, thresholds = [(block_size, priors) for block_size in block_sizes], coarse_thresholds
        elif len(block_sizes) * len(priors) > 1:
            trials = []
            for index, block_size in enumerate(block_sizes):
                calibration.progress("Searching", index, len(block_sizes))
                stages = self._cross_validate(calibration, block_size, priors, coarse_thresholds)
                trials += [(mean, block_size, prior) for mean, prior in zip(stages, priors, strict=True)]
            calibration.progress("Searching", len(block_sizes), len(block_sizes))
            _, block_size, prior = min(trials, key=lambda trial: trial[0])
            choices = [(block_size, [prior])]
        else:
            choices = [(block_sizes[0], priors)]

        for block_size, chosen_priors in choices:
            plan = build_evenly_spaced_plan(sequence, block_size)
            block_scores, targets, _ = _sample_block_scores(calibration, plan, len(calibration.targets))
            update = self._fit_likelihood_tables(block_scores, targets)
            for prior in chosen_priors:
                tables = update.tables.copy()
                tables[0] += _compute_prior_log_odds(calibration, prior)[:, None]
                with_prior = replace(plan, update=replace(update, tables=tables))
                for bounds in _make_bounds(calibration, plan, thresholds):
                    yield replace(with_prior, bounds=bounds)

    def _fit_likelihood_tables(self, block_scores: Array, targets: Array) -> TableLookup:
        """Fit log P(block | class) - log P(block | other classes) on (checkpoints, scores, rows) scores."""
        n_scores = block_scores.shape[1]
        in_class = targets == (np.arange(n_scores)[:, None] if n_scores > 1 else np.ones((1, 1)))
        is_estimable = in_class.any(axis=1) & ~in_class.all(axis=1)
        lows, scales, tables = [], [], []
        for block in block_scores:
            low, scale, bins = parzen.assign_bins(block.astype(np.float64))
            class_density, rest_density = (
                parzen.smooth_histograms(parzen.compute_histograms(bins, rows), self.bandwidth)
                / rows.sum(axis=1, keepdims=True).clip(1)
                # A pseudo-count of one row keeps every likelihood ratio finite.
                + 1 / (parzen.BIN_COUNT * len(targets))
                for rows in (in_class, ~in_class)
            )
            lows.append(low)
            scales.append(scale)
            tables.append(np.log(class_density / rest_density) * is_estimable[:, None])
        return TableLookup(np.array(lows), np.array(scales), np.array(tables))

    def _cross_validate(
        self, calibration: Calibration, block_size: int, priors: list[float], thresholds: Array
    ) -> Array:
        """Return, for each prior, the minimum mean stage count over thresholds within the flip allowance."""
        plan = build_evenly_spaced_plan(calibration.sequence, block_size)
        block_scores, targets, weights = _sample_block_scores(calibration, plan, MAX_SEARCH_ROWS)
        evidence = np.zeros_like(block_scores)
        for train_indices, test_indices in generate_folds(np.arange(len(targets)), targets, calibration.seed):
            if not len(train_indices):
                continue
            update, current = (
                self._fit_likelihood_tables(block_scores[:, :, train_indices], targets[train_indices]),
                np.zeros(1),
            )
            for checkpoint, block in enumerate(block_scores):
                current = update.update_evidence(checkpoint, current, current, block[:, test_indices].T)
                evidence[checkpoint][:, test_indices] = current.T

        strata = targets if calibration.guarantee == "per-class" else np.zeros_like(targets)
        stratum_weights = (strata[:, None] == np.unique(strata)) * weights[:, None]
        allowed_flips = calibration.allowance[np.unique(strata)] * stratum_weights.sum(axis=0)
        bounds, min_stages = _make_bounds(calibration, plan, thresholds).swapaxes(0, 1), []
        for prior in priors:
            prior_log_odds = _compute_prior_log_odds(calibration, prior)
            result = simulate_exits((current.T + prior_log_odds for current in evidence), bounds, targets)
            is_allowed = ((result.decisions != targets) @ stratum_weights <= allowed_flips).all(axis=1)
            mean_stages = np.average(plan.checkpoints[result.checkpoints], axis=1, weights=weights)
            min_stages.append(mean_stages.min(where=is_allowed, initial=np.inf))
        return np.array(min_stages)


def _sample_block_scores(calibration: Calibration, plan: Plan, max_rows: int) -> tuple[Array, Array, Array]:
    """Return (checkpoints, scores, rows) block scores of up to `max_rows` rows, their targets and weights."""
    sequence, row_count = calibration.sequence, len(calibration.targets)
    max_rows = min(max_rows, max(500, MAX_SCORES // (len(plan.checkpoints) * sequence.head.n_scores)))
    rows = np.random.default_rng(calibration.seed).permutation(row_count)[:max_rows]
    scores = iterate_block_scores(sequence, plan, calibration.features[rows])
    block_scores = np.array([block.T.astype(np.float32) for _, block in scores])
    return block_scores, calibration.targets[rows], calibration.weights[rows]


def _compute_prior_log_odds(calibration: Calibration, prior: float) -> Array:
    n_scores, class_priors = calibration.sequence.head.n_scores, np.array([prior])
    if n_scores > 1:
        class_priors = np.bincount(calibration.targets, calibration.weights, n_scores).clip(1e-4, 1 - 1e-4)
    return np.log(class_priors / (1 - class_priors))


def _make_bounds(calibration: Calibration, plan: Plan, thresholds: Array) -> Array:
    """Return (thresholds, checkpoints, classes) bounds, constant over checkpoints and classes."""
    bounds = thresholds[:, None, None] * np.ones(plan.bounds.shape)
    bounds[:, -1] = (
        make_forced_exit_bounds(bounds.shape[2]) if calibration.guarantee == "accuracy" else np.inf
    )
    return bounds
