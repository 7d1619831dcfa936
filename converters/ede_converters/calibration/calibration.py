"""Selects one plan from a stopper and validation rows, and fills in its report."""

import itertools
import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ede_converters.calibration.accuracy import select_cheapest_accurate_plan
from ede_converters.calibration.composite_scores import CompositeScorer
from ede_converters.calibration.guarantee import RiskTest, certify_plan
from ede_converters.calibration.shortfall import describe_shortfall
from ede_converters.calibration.validation import (
    MAX_FIT_ROWS,
    ValidationSet,
    count_groups,
    group_rows,
    split_fit_and_test,
)
from ede_core.arrays import Array
from ede_core.binomial import count_allowed_flips, count_flips
from ede_core.composite import Composite
from ede_core.cost import CostModel
from ede_core.defaults import DEFAULT_CONFIDENCE, DEFAULT_GUARANTEE, DEFAULT_SEED, DEFAULT_TOLERANCE
from ede_core.errors import InputError
from ede_core.plan import Plan
from ede_core.protocol import StageSequence
from ede_core.report import GUARANTEES, ClassReport, Report
from ede_core.stoppers import Calibration, Progress, Ranked, Stopper
from ede_core.stoppers.cross_validation import FOLD_COUNT
from ede_core.stoppers.lossless import build_lossless_plan
from ede_core.stoppers.protocol import ignore_progress
from ede_core.trace import simulate_plans
from ede_engine import compile_stages

LOSSLESS = "lossless"
# The cost model is approximate, so a plan may cost at most this fraction of exact evaluation.
MAX_COST_RATIO = 0.9


@dataclass(frozen=True)
class CalibrationConfig:
    """The user's requirements for early exit. See `convert` for the parameters."""

    guarantee: str | None = DEFAULT_GUARANTEE
    tolerance: float = DEFAULT_TOLERANCE
    confidence: float = DEFAULT_CONFIDENCE
    seed: int = DEFAULT_SEED

    def __post_init__(self) -> None:
        if self.guarantee not in GUARANTEES:
            raise InputError(
                f"guarantee must be 'per-class', 'overall', 'accuracy' or None, not {self.guarantee!r}."
            )
        if not (isinstance(self.tolerance, Real) and 0 <= self.tolerance < 1):
            raise InputError(
                f"tolerance must be a fraction from 0 to below 1, such as 0.01 for 1%, "
                f"not {self.tolerance!r}."
            )
        if not (isinstance(self.confidence, Real) and 0 < self.confidence < 1):
            raise InputError(
                f"confidence must be between 0 and 1, such as 0.95 for 95%, not {self.confidence!r}."
            )
        if not (isinstance(self.seed, Integral) and self.seed >= 0):
            raise InputError(f"seed must be a whole number, 0 or more, not {self.seed!r}.")

    @property
    def lossless(self) -> bool:
        return self.tolerance == 0 and self.guarantee != "accuracy"


class CalibrationResult(NamedTuple):
    """The selected `plan`, its `report`, and all `candidates` that the stopper yielded."""

    plan: Plan
    report: Report
    candidates: list[Plan]


def calibrate_plan(
    sequence: StageSequence,
    rows: ValidationSet,
    stopper: Stopper,
    config: CalibrationConfig,
    report: Report,
    progress: Progress = ignore_progress,
) -> CalibrationResult:
    """Select a plan for `sequence`, and return it with a copy of `report` that describes it."""
    # Threaded BLAS sums in another order, which would change the plan's last digits.
    with threadpool_limits(1, "blas"):
        calibrator = _Calibrator(sequence, rows, stopper, config, progress)
        plan = calibrator.select_plan()
        if plan is None or not plan.can_exit:
            plan = Plan.exact(sequence)
        return CalibrationResult(plan, calibrator.update_report(plan, report), calibrator.candidates)


def get_stopper_name(stopper: Stopper) -> str:
    return type(stopper).__name__.lower() + (" (two-sided)" if getattr(stopper, "two_sided", False) else "")


class _Calibrator:
    """The state of one calibration. Row indices refer to the distinct rows."""

    def __init__(
        self,
        sequence: StageSequence,
        rows: ValidationSet,
        stopper: Stopper,
        config: CalibrationConfig,
        progress: Progress,
    ) -> None:
        self.score_composite = None
        if isinstance(sequence, Composite):
            self.score_composite = CompositeScorer(sequence).compute_scores
            sequence = compile_stages(sequence.additive) if sequence.has_only_trees else sequence
        self.sequence, self.rows, self.stopper, self.config = sequence, rows, stopper, config
        self.progress, self.stopper_name = progress, get_stopper_name(stopper)
        self.first_indices, self.distinct_indices, self.group_indices = group_rows(sequence, rows)
        self.repeat_counts = np.bincount(self.distinct_indices)
        self.exact = rows.exact[self.first_indices]
        self.n_classes = sequence.head.n_classes
        self.costs = CostModel.from_sequence(sequence)
        self._full_cost = float(self.costs.compute_checkpoint_costs(Plan.exact(sequence))[0])
        self.notes: list[str] = []
        self.candidates: list[Plan] = []
        self.test_indices = self._sample_indices(len(self.first_indices))

    def select_plan(self) -> Plan | None:
        config = self.config
        if config.lossless:
            plan, self.stopper_name = self._build_lossless_plan(), LOSSLESS
            if self.score_composite is not None:
                self.notes.append(
                    "A composite's decision is not a sum of its stages, so no exit is lossless."
                )
            elif plan is None:
                self.notes.append("These stages do not bound their scores, so no exit is lossless.")
            elif not plan.can_exit:
                self.notes.append("Too few rows can exit losslessly to repay a checkpoint.")
            return plan
        if config.guarantee is None:
            allowance = np.full(self.n_classes, config.tolerance)
            calibration = self._prepare_fit(self.test_indices, allowance, self.progress)
            return next(iter(self._fit_plans(calibration)), None)
        if config.guarantee == "accuracy":
            return self._select_accurate_plan()
        plan = self._select_certified_plan()
        return self._select_fastest_plan(plan) if isinstance(self.stopper, Ranked) else plan

    def update_report(self, plan: Plan, report: Report) -> Report:
        config, tested, decisions = self.config, self.exact[:0], self.exact[:0]
        if plan.can_exit:
            decisions, exit_checkpoints = self._simulate_on_test_rows(plan)
            tested = self.exact[self.test_indices]
            mean_stages = round(self._compute_traffic_mean(plan.checkpoints[exit_checkpoints]), 3)
            report = replace(report, stopper=self.stopper_name, mean_stages=mean_stages)
            if self.stopper_name == LOSSLESS:
                report = replace(report, guarantee="per-class")
            elif config.guarantee is not None:
                confidence = None if config.guarantee == "accuracy" else float(config.confidence)
                report = replace(
                    report,
                    guarantee=config.guarantee,
                    tolerance=float(config.tolerance),
                    confidence=confidence,
                )
        row_counts = np.bincount(self.exact, minlength=self.n_classes).tolist()
        counts = row_counts, *count_flips(decisions, tested, self.n_classes).tolist()
        classes = tuple(map(ClassReport, self.sequence.head.printable_classes, *counts, strict=True))
        return replace(report, notes=(*report.notes, *self.notes, *self._describe_groups()), classes=classes)

    def _select_certified_plan(self) -> Plan | None:
        config = self.config
        per_class = config.guarantee == "per-class"
        strata = self.exact if per_class else np.zeros_like(self.exact)
        fit_indices, self.test_indices = split_fit_and_test(
            strata, self.group_indices, config.tolerance, config.confidence, config.seed
        )
        evaluated_indices = np.union1d(self.test_indices, self._find_rows_of_large_groups())
        risk_test = RiskTest(
            self._take_distinct(evaluated_indices),
            self.group_indices[evaluated_indices],
            self.repeat_counts[evaluated_indices],
            np.isin(evaluated_indices, self.test_indices),
            strata[evaluated_indices],
            np.bincount(strata, self.repeat_counts, self.n_classes if per_class else 1),
            config.tolerance,
            config.confidence,
        )
        if risk_test.is_undersized.any():
            counts = count_groups(strata, self.group_indices, len(risk_test.totals))
            unit = "distinct row" if len(self.exact) < len(self.rows) else "row"
            unit = "group" if self._describe_groups() else unit
            classes = self.sequence.head.classes if per_class else None
            self.notes += describe_shortfall(classes, counts, unit, config.tolerance, config.confidence)
        if risk_test.is_undersized.sum() > 1 or risk_test.is_undersized.all():
            return None
        if not len(fit_indices):
            self.notes.append("Every row was needed for the test, leaving none to fit on. Add some rows.")
            return None
        allowed_flips = [
            count_allowed_flips(int(size), config.tolerance, config.confidence) for size in risk_test.sizes
        ]
        allowance = np.broadcast_to((np.array(allowed_flips) + 1) / (risk_test.sizes + 1), self.n_classes)
        calibration = self._prepare_fit(fit_indices, allowance, self.progress)
        plans = self._fit_plans(calibration)
        self.progress("Certifying", 0, 1)
        tied = getattr(self.stopper, "tied", False)
        plan = certify_plan(
            self.sequence,
            plans,
            risk_test,
            lambda: calibration.compute_full_scores(calibration.features),
            tied=tied,
        )
        self.progress("Certifying", 1, 1)
        has_exits = any(candidate.can_exit for candidate in plans)
        if has_exits and (plan is None or not plan.can_exit) and not risk_test.is_undersized.any():
            self.notes.append(
                "No early exit stayed within the tolerance. More rows or a larger one may help."
            )
        return plan

    def _select_fastest_plan(self, plan: Plan | None) -> Plan | None:
        """Return the cheapest of `plan`, a lossless plan and exact evaluation (`None`)."""
        exact = self._full_cost + self.costs.row_read_cost
        if self.score_composite is None:
            exact -= self.costs.exact_discount
        options = [
            (MAX_COST_RATIO * exact, None, self.stopper_name),
            (self._compute_mean_cost(plan), plan, self.stopper_name),
        ]
        if options[1][0] > exact / 2:
            lossless = self._build_lossless_plan()
            options.append((self._compute_mean_cost(lossless), lossless, LOSSLESS))
        _, best, self.stopper_name = min(options, key=lambda option: option[0])
        if best is None and not self.notes:
            self.notes.append("Early exit would not be faster on this model, so every stage is evaluated.")
        return best

    def _select_accurate_plan(self) -> Plan | None:
        if self.rows.labels is None:
            raise InputError("guarantee='accuracy' needs the true labels. Pass y, or choose 'per-class'.")
        sampled = self._sample_indices(len(self.rows))
        groups = self.group_indices[self.distinct_indices[sampled]]
        if len(np.unique(groups)) < FOLD_COUNT:
            raise InputError(
                f"cross-validation needs at least {FOLD_COUNT} distinct rows or groups. Pass more rows."
            )
        allowance = np.full(self.n_classes, self.config.tolerance)

        fit_counter = itertools.count(1)

        def fit_plans(rows: Array) -> list[Plan]:
            fit_indices = np.unique(self.distinct_indices[sampled[rows]])
            plans = self._fit_plans(self._prepare_fit(fit_indices, allowance, ignore_progress))
            self.progress("Cross-validating", next(fit_counter), FOLD_COUNT + 1)
            return plans

        rows, config = self.rows.take(sampled), self.config
        plan = select_cheapest_accurate_plan(
            self.sequence, fit_plans, rows, groups, config.tolerance, config.seed
        )
        if plan is None:
            self.notes.append("No early exit kept the accuracy within the tolerance. A larger one may help.")
        return plan

    def _build_lossless_plan(self) -> Plan | None:
        if self.score_composite is not None:
            return None
        rows = self._take_distinct(self._sample_indices(len(self.first_indices)))
        return build_lossless_plan(self.sequence, rows.features, rows.exact)

    def _prepare_fit(self, fit_indices: Array, allowance: Array, progress: Progress) -> Calibration:
        rows, config = self._take_distinct(fit_indices), self.config
        targets = rows.labels if config.guarantee == "accuracy" and rows.labels is not None else rows.exact
        # The test takes a different fraction of each class; the weights restore the class frequencies.
        class_weights = np.bincount(self.exact, self.repeat_counts)[rows.exact]
        weights = (
            self.repeat_counts[fit_indices]
            * class_weights
            / np.bincount(rows.exact, self.repeat_counts[fit_indices])[rows.exact]
        )
        return Calibration(
            self.sequence,
            rows.features,
            targets,
            weights / weights.sum(),
            config.guarantee,
            allowance,
            config.seed,
            progress,
            self.score_composite,
        )

    def _fit_plans(self, calibration: Calibration) -> list[Plan]:
        plans = list(self.stopper.plans(calibration))
        for plan in plans:
            if not isinstance(plan, Plan):
                raise InputError(f"a stopper must yield Plan objects, not {type(plan).__name__}.")
            plan.validate(self.sequence)
        self.candidates = self.candidates or plans
        return plans

    def _sample_indices(self, count: int) -> Array:
        return np.sort(np.random.default_rng(self.config.seed).permutation(count)[:MAX_FIT_ROWS])

    def _find_rows_of_large_groups(self) -> Array:
        sizes = np.bincount(self.group_indices, self.repeat_counts)[self.group_indices]
        rows = np.lexsort((self.group_indices, -sizes))[:MAX_FIT_ROWS]
        return rows[sizes[rows] > sizes.min()]

    def _describe_groups(self) -> list[str]:
        """Return a note if the user gave groups, or if clusters halve the sample size of a bound."""
        group_count, config = self.group_indices.max() + 1, self.config
        if config.guarantee is None or config.lossless:
            return []
        if self.rows.groups is not None:
            return [f"The validation rows count as {group_count:,} independent groups."]
        if 2 * group_count > len(self.exact):
            return []
        return [
            f"The validation rows form {group_count:,} groups of similar rows, and each counts once. "
            "If you know which rows belong together, pass groups (--groups)."
        ]

    def _take_distinct(self, distinct: Array) -> ValidationSet:
        return self.rows.take(self.first_indices[distinct])

    def _simulate_on_test_rows(self, plan: Plan) -> tuple[Array, Array]:
        rows = self._take_distinct(self.test_indices)
        result = simulate_plans(self.sequence, [plan], rows.features, rows.exact)
        return result.decisions[0], result.checkpoints[0]

    def _compute_mean_cost(self, plan: Plan | None) -> float:
        if plan is None or not plan.can_exit:
            return math.inf
        row_costs = self.costs.compute_checkpoint_costs(plan) + self.costs.row_read_cost
        if self.score_composite is not None:
            row_costs[-1] += self._full_cost  # A row that does not exit is scored again, member by member.
        return self._compute_traffic_mean(row_costs[self._simulate_on_test_rows(plan)[1]])

    def _compute_traffic_mean(self, values: Array) -> float:
        """Return the mean of per-test-row `values`, weighted by repeat counts and class frequencies."""
        exact, repeat_counts = self.exact[self.test_indices], self.repeat_counts[self.test_indices]
        class_weights = (
            np.bincount(self.exact, self.repeat_counts)[exact] / np.bincount(exact, repeat_counts)[exact]
        )
        return float(np.average(values, weights=repeat_counts * class_weights)) if len(values) else math.inf
