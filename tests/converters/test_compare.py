import lightgbm
import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.metrics import f1_score

import ede
from ede_converters.calibration.validation import ValidationSet
from ede_converters.compare import _compute_metrics, compare_stoppers
from ede_core import read_model
from ede_core.stoppers.baselines import Margin, Truncation
from ede_engine import build_engine
from support.score_tables import make_calibration


def make_problem(class_count):
    X, y = make_classification(5000, 8, n_informative=6, n_classes=class_count, random_state=0)
    model = lightgbm.LGBMClassifier(n_estimators=60, num_leaves=16, n_jobs=1, verbose=-1)
    return model.fit(X[:1500], y[:1500]), X[1500:], y[1500:]


def test_stoppers_are_measured_on_held_out_rows():
    model, X, y = make_problem(2)
    comparison = compare_stoppers(model, X, y, tolerance=0.03)
    full, *stopper_results = comparison.results
    assert (comparison.calibration_rows + comparison.test_rows, len(stopper_results)) == (3500, 10)
    assert comparison.test_rows == pytest.approx(1050, abs=20)  # a cluster of rows is not split
    assert (full.mean_stages, full.flip_rate) == (60, 0)
    assert full.accuracy == pytest.approx(model.score(X, y), abs=0.03)
    assert (stopper_results[0].name, stopper_results[-1].name) == ("ranked", "LightGBM's margin rule")
    assert stopper_results[0].mean_stages < stopper_results[-1].mean_stages
    for result in stopper_results:
        assert max(result.flip_rates) < 0.05
        stage_count = sum(stages * rows for stages, rows in result.exits)
        assert stage_count == round(result.mean_stages * comparison.test_rows)
        assert (np.diff([point.flip_rate for point in result.curve]) < 0).all()
    assert {(trajectory.label, trajectory.scores[-1] > 0) for trajectory in comparison.trajectories} == {
        (0, False),
        (1, True),
    }


def test_multiclass_comparison_omits_binary_stoppers():
    model, X, _ = make_problem(3)
    comparison = compare_stoppers(model, X, tolerance=0.03)
    assert len(comparison.results) == 5 and "need two classes" in comparison.notes[-1]
    assert comparison.results[1].accuracy is None and all(
        trajectory.scores[-1] > 0 for trajectory in comparison.trajectories
    )


@pytest.mark.parametrize("class_count", [2, 3])
def test_baselines_match_lightgbm(class_count):
    model, X, _ = make_problem(class_count)
    trees = read_model(model).sequence
    calibration = make_calibration(trees, X[:500], guarantee="per-class")

    plan = list(Margin().plans(calibration))[90]
    margin = plan.bounds[0, 0] * (2 if class_count == 2 else 1)  # LightGBM doubles a binary score
    expected = model.predict(X, pred_early_stop=True, pred_early_stop_freq=10, pred_early_stop_margin=margin)
    assert (build_engine(trees, plan).predict_classes(X).decisions == expected).all() and (
        expected != model.predict(X)
    ).any()

    plan = list(Truncation().plans(calibration))[20]
    expected = model.predict(X, num_iteration=plan.checkpoints[0] // trees.head.n_outputs)
    assert (build_engine(trees, plan).predict_classes(X).decisions == expected).all()


@pytest.mark.parametrize(("class_count", "average"), [(2, "binary"), (4, "macro")])
def test_f_score_matches_scikit_learn(class_count, average):
    labels, predictions = np.random.default_rng(0).integers(class_count, size=(2, 200))
    rows = ValidationSet(np.empty((200, 1)), labels, labels)
    assert _compute_metrics(predictions, rows, class_count)[1] == pytest.approx(
        f1_score(labels, predictions, average=average)
    )


def test_zero_tolerance_is_refused():
    with pytest.raises(ede.InputError, match="same risk"):
        compare_stoppers(None, None, tolerance=0)
