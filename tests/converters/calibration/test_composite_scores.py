from functools import cache

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier, StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

import ede
from ede_converters.calibration.composite_scores import CompositeScorer
from ede_converters.compare import compare_stoppers
from ede_core import read_model
from ede_core.plan import find_leading_classes
from ede_core.stoppers import CCAL, DBP, EDE, SPRT, Ranked
from ede_runtime.inputs.rows import InputBatch


def make_booster():
    return LGBMClassifier(n_estimators=100, num_leaves=12, learning_rate=0.05, n_jobs=1, verbose=-1)


def make_members():
    forest = RandomForestClassifier(30, max_depth=6, random_state=0)
    return [("booster", make_booster()), ("forest", forest), ("linear", LogisticRegression())]


MODELS = {
    "isotonic": lambda: CalibratedClassifierCV(make_booster(), method="isotonic", cv=2),
    "soft": lambda: VotingClassifier(make_members(), voting="soft"),
    "hard": lambda: VotingClassifier(make_members()),
    "stacked": lambda: StackingClassifier(make_members(), cv=2),
    "one-vs-rest": lambda: OneVsRestClassifier(make_booster()),
}


@cache
def make_problem(name, class_count=2):
    weights = [0.75, 0.25] if class_count == 2 else None
    X, y = make_classification(
        12_000, 6, n_informative=4, n_classes=class_count, weights=weights, random_state=0
    )
    return read_model(MODELS[name]().fit(X[:1500], y[:1500])).sequence, X[1500:4500], X[4500:]


@pytest.mark.parametrize(
    ("name", "class_count"),
    [
        ("isotonic", 2),
        ("soft", 2),
        ("hard", 2),
        ("stacked", 2),
        ("isotonic", 3),
        ("stacked", 3),
        ("one-vs-rest", 3),
    ],
)
def test_ranked_skips_most_stages_within_the_bound(name, class_count):
    composite, validation_rows, rows = make_problem(name, class_count)
    predictor = ede.convert(composite, validation_rows, tolerance=0.03, stopper=Ranked(synthetic_rows=3000))
    audit = predictor.audit(rows)
    assert audit.passed and audit.overall.flips and audit.mean_stages < 0.5 * composite.n_stages
    scores = CompositeScorer(composite).compute_scores(InputBatch(composite.schema, rows).read_features())
    assert (find_leading_classes(scores)[0] == predictor.predict(rows, exact=True)).all()


@pytest.mark.parametrize(
    "stopper", [EDE(block=20), *(rule(two_sided=True, block=10) for rule in (CCAL, DBP, SPRT))]
)
def test_other_stoppers_keep_the_bound_at_a_threshold(stopper):
    composite, validation_rows, rows = make_problem("isotonic")
    audit = ede.convert(composite, validation_rows, tolerance=0.03, threshold=0.2, stopper=stopper).audit(
        rows
    )
    assert audit.passed and audit.mean_stages < 0.7 * composite.n_stages


def test_zero_tolerance_gives_an_exact_plan():
    composite, validation_rows, _ = make_problem("isotonic")
    predictor = ede.convert(composite, validation_rows, tolerance=0)
    assert not predictor.plan.can_exit and "no exit is lossless" in predictor.report.notes[-1]


def test_comparison_omits_the_single_ensemble_baselines():
    composite, validation_rows, _ = make_problem("isotonic")
    comparison = compare_stoppers(composite, validation_rows[:1200], tolerance=0.05)
    assert len(comparison.results) == 9 and any("single ensemble" in note for note in comparison.notes)
    assert np.max([result.flip_rate for result in comparison.results]) < 0.08
