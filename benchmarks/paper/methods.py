"""Tunes every stopping rule by the paper's criterion, and scores it on the test rows."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from sklearn.metrics import precision_recall_curve

import ede
from benchmarks.paper.tasks import Rows, Task, cache_on_disk
from ede_core import Plan, StageSequence
from ede_core.stoppers.baselines import Truncation
from ede_core.trace import compute_full_scores, group_plans_by_update, simulate_plans
from ede_engine import compile_stages

CASCADES = ("CCAL", "DBP", "SPRT")
RULES: dict[str, tuple[ede.Stopper, ...]] = {
    "EDE": (ede.EDE(),),
    # The default of 20,000 would take half of the whole run, since cross-validation fits six times.
    "ranked": (ede.Ranked(synthetic_rows=3_000),),
    "CCAL": tuple(ede.CCAL(two_sided=True, alpha=alpha) for alpha in (-16, -4, 4)),
    "DBP": (ede.DBP(two_sided=True),),
    # Testing every second stage costs a row half a stage, and halves the slowest fit.
    "SPRT": (ede.SPRT(two_sided=True, block=2),),
    "truncation": (Truncation(),),
}
TWO_SIDED = tuple(f"{name}, two-sided" for name in CASCADES)
METHODS = ("EDE", *CASCADES, *TWO_SIDED, "ranked", "truncation")
CURVE_POINT_COUNT = 120
# Leaves room for test rows that take longer than the validation rows.
BUDGET_FRACTION = 0.9


class Score(NamedTuple):
    """Mean stages over all rows, the best F-score, and mean stages over the negatives."""

    stages: float
    f_score: float
    negative_stages: float


class TuningResult(NamedTuple):
    """One method's results in one round.

    plan_index: the selected setting; `None` if none was accurate enough.
    within_budget: the setting with the fewest flips at the paper's mean stage count for EDE.
    curve: evenly spaced settings of the search, the same in every round.
    """

    score: Score
    plan_index: int | None
    within_budget: Score | None
    curve: list[Score]


@dataclass
class _PlanSearch:
    """A stopper that concatenates and caches the plans of `rules`.

    A published cascade is its two-sided form without the acceptance bounds, so both share one fit.
    """

    rules: tuple[ede.Stopper, ...]
    accepts: bool = True
    fitted: dict[bytes, list[Plan]] = field(default_factory=dict)
    history: list[tuple[ede.Calibration, list[Plan]]] = field(default_factory=list)

    def plans(self, calibration: ede.Calibration) -> list[Plan]:
        rows = calibration.features.tobytes()
        if rows not in self.fitted:
            self.fitted[rows] = [plan for rule in self.rules for plan in rule.plans(calibration)]
        plans = self.fitted[rows]
        if not self.accepts:
            plans = [replace(plan, bounds=np.where([True, False], plan.bounds, np.inf)) for plan in plans]
        self.history.append((calibration, plans))
        return plans


def tune_methods(task: Task, seed: int, *, curves: bool = False) -> dict[str, TuningResult]:
    """Run one round of every method. The key "full" holds the full model's result."""
    full = _score_full_model(task, seed)
    method_results = {"full": TuningResult(full, None, full, [])}
    for rule in RULES:
        method_results |= _tune_rule(task, seed, rule, curves)
    return method_results


def refit_methods(task: Task, seed: int, positive_count: int) -> dict[str, Score]:
    """Refit each method's tuned setting on `positive_count` validation rows per class, and score it."""
    plan_indices = {
        method: result.plan_index for method, result in tune_methods(task, seed, curves=True).items()
    }
    scores = {"full": _score_full_model(task, seed)}
    for rule in RULES:
        scores |= _refit_rule(
            task, seed, rule, positive_count, {name: plan_indices[name] for name in _build_searches(rule)}
        )
    return scores


def _build_searches(rule: str) -> dict[str, _PlanSearch]:
    search = _PlanSearch(RULES[rule])
    if rule not in CASCADES:
        return {rule: search}
    return {rule: replace(search, accepts=False, history=[]), f"{rule}, two-sided": search}


@cache_on_disk
def _score_full_model(task: Task, seed: int) -> Score:
    return _score_plan(task.fit_stages(seed), None, task.split_rows(seed)[2])


@cache_on_disk
def _tune_rule(task: Task, seed: int, rule: str, curves: bool) -> dict[str, TuningResult]:
    sequence, (_, validation, test), method_results = task.fit_stages(seed), task.split_rows(seed), {}
    for method, search in _build_searches(rule).items():
        chosen = ede.convert(sequence, *validation, stopper=search, guarantee="accuracy", seed=seed).plan
        plans = search.history[0][1]  # fitted on all the rows; the rest are the folds'
        budget = task.budget if search.accepts else None
        curve_plans = plans[:: max(3, len(plans) // CURVE_POINT_COUNT)] if curves else []
        method_results[method] = TuningResult(
            _score_plan(sequence, chosen, test),
            plans.index(chosen) if chosen in plans else None,
            _score_plan(sequence, _select_within_budget(search, budget), test) if budget else None,
            [_score_plan(sequence, plan, test) for plan in curve_plans],
        )
    return method_results


def _select_within_budget(search: _PlanSearch, budget: int) -> Plan:
    """Return the plan with the fewest held-out flips within `budget` mean stages."""
    (calibration, final_plans), *folds = search.history
    sequence, flips, stages = calibration.sequence, [], []
    for fold, plans in folds:
        fold_rows = {row.tobytes() for row in fold.features}
        held_out = calibration.features[[row.tobytes() not in fold_rows for row in calibration.features]]
        exact = compute_full_scores(sequence, held_out)[:, 0] > 0
        simulations = [
            (group[0], simulate_plans(sequence, group, held_out, exact))
            for group in group_plans_by_update(plans)
        ]
        flips.append(np.vstack([simulation.decisions != exact for _, simulation in simulations]))
        stages.append(
            np.vstack([plan.checkpoints[simulation.checkpoints] for plan, simulation in simulations])
        )
    mean = np.hstack(stages).mean(axis=1)
    excess = (mean - BUDGET_FRACTION * budget).clip(0)
    return final_plans[np.lexsort((-mean, np.hstack(flips).sum(axis=1), excess))[0]]


@cache_on_disk
def _refit_rule(
    task: Task, seed: int, rule: str, positive_count: int, plan_indices: dict[str, int | None]
) -> dict[str, Score]:
    sequence, (_, validation, test) = task.fit_stages(seed), task.split_rows(seed)
    X, y = (part[: 2 * positive_count] for part in validation)
    calibration = ede.Calibration(
        compile_stages(sequence), X, y, np.full(len(y), 1 / len(y)), "accuracy", np.full(2, 0.01), seed
    )
    return {
        method: _score_plan(
            sequence,
            None if (plan_index := plan_indices[method]) is None else search.plans(calibration)[plan_index],
            test,
        )
        for method, search in _build_searches(rule).items()
    }


def _score_plan(sequence: StageSequence, plan: Plan | None, test: Rows) -> Score:
    report = ede.Report("benchmark", sequence.n_stages)
    result = ede.Predictor(sequence, plan or Plan.exact(sequence), report, threads=1).evaluate(test.X)
    # Running sums from different stages cannot be compared, so rows that were rejected early rank below
    # those that finished, and rows that were accepted early above.
    exit_sign = np.where(result.stages < sequence.n_stages, 2 * result.labels - 1, 0)
    ranking = result.scores.astype(np.float64) + exit_sign * (1.0 + np.ptp(result.scores))
    precision, recall, _ = precision_recall_curve(test.y, ranking)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
    return Score(float(result.stages.mean()), float(best), float(result.stages[test.y == 0].mean()))
