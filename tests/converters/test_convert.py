import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import make_classification
from threadpoolctl import threadpool_limits

import ede
from ede_converters.calibration import validation_input
from ede_converters.convert import read_source_model
from ede_core.stoppers import CCAL, DBP, EDE, SPRT, STOPPERS, Ranked, create_stopper
from support.forests import generate_trees
from support.score_tables import generate_noisy_scores, make_score_table

X, Y = make_classification(12_000, 8, n_informative=5, weights=[0.6], random_state=0)
X = np.column_stack([X, np.zeros(len(X))])
LABELS = np.array(["ham", "spam"])[Y]
TRAIN, VALIDATION, TEST = slice(2000), slice(2000, 6000), slice(6000, None)


def make_booster(kind=lightgbm.LGBMClassifier):
    return kind(n_estimators=100, num_leaves=20, n_jobs=1, verbose=-1)


@pytest.fixture(scope="module")
def model():
    return make_booster().fit(X[TRAIN], LABELS[TRAIN])


def compute_max_flip_rate(early, exact):
    return max((early != exact)[exact == label].mean() for label in np.unique(exact))


def save_and_read_bytes(predictor, directory):
    predictor.save(directory / "model.ede")
    return (directory / "model.ede").read_bytes()


@pytest.mark.parametrize("stopper", STOPPERS)
def test_every_stopper_meets_tolerance_and_reports_saving(model, stopper, tmp_path):
    save_and_read_bytes(ede.convert(model, X[VALIDATION], stopper=stopper), tmp_path)
    predictor = ede.load(tmp_path / "model.ede", guard=False)
    result = predictor.evaluate(X[TEST])
    assert compute_max_flip_rate(result.labels, model.predict(X[TEST])) < 0.015
    assert predictor.report.mean_stages == pytest.approx(result.stages.mean(), rel=0.1)
    assert (predictor.report.stopper, predictor.report.guarantee, predictor.report.rows) == (
        stopper,
        "per-class",
        4000,
    )
    assert predictor.report.saving > (0.7 if stopper == "ranked" else 0.25)


def test_output_is_deterministic_across_thread_counts(model, tmp_path):
    files = []
    for threads, seed in [(1, 0), (4, 0), (1, 1)]:
        with threadpool_limits(threads):
            files.append(save_and_read_bytes(ede.convert(model, X[VALIDATION], seed=seed), tmp_path))
    assert files[0] == files[1] != files[2]


def test_probability_threshold_is_calibrated(model):
    predictor = ede.convert(model, X[VALIDATION], threshold=0.02, guard=False)
    flagged = model.predict_proba(X[TEST])[:, 1] > 0.02
    assert (
        compute_max_flip_rate(predictor.predict(X[TEST]) == "spam", flagged) < 0.015
        and predictor.report.saving > 0.3
    )


def test_regressor_exits_early_only_with_threshold():
    regressor = make_booster(lightgbm.LGBMRegressor).fit(X[TRAIN], 1e6 * (X[TRAIN, :3].sum(axis=1) + 50))
    assert "set a threshold" in str(ede.convert(regressor, X[VALIDATION]).report)
    predictor = ede.convert(regressor, X[VALIDATION], threshold=5e7, guard=False)
    assert compute_max_flip_rate(predictor.predict(X[TEST]), regressor.predict(X[TEST]) > 5e7) < 0.015
    assert predictor.report.saving > 0.5


@pytest.mark.parametrize("stopper", STOPPERS)
def test_threshold_below_every_prediction(stopper):
    regressor = make_booster(lightgbm.LGBMRegressor).set_params(objective="poisson", n_estimators=20)
    regressor.fit(X[TRAIN], Y[TRAIN])
    assert ede.convert(regressor, X[TEST][:500], threshold=-1, stopper=stopper).predict(X[VALIDATION]).all()


def test_non_tree_stages_support_threshold_and_early_exit():
    rows = generate_noisy_scores(np.random.default_rng(0), make_score_table(30), 6000)
    predictor = ede.convert(make_score_table(30), rows[:3000], threshold=0.9, guard=False)
    assert (predictor.predict(rows, exact=True) == np.where(rows.sum(axis=1) > 0.9, "yes", "no")).all()
    assert predictor.report.saving > 0.5


@pytest.mark.parametrize("stopper", STOPPERS)
@pytest.mark.parametrize("guarantee", ["per-class", "overall", "accuracy", None])
@pytest.mark.parametrize(("trees", "leaves", "rows"), [(1, 4, 30), (30, 1, 30), (30, 4, 6), (30, 4, 1)])
def test_tiny_models_and_samples_raise_no_floating_point_errors(stopper, guarantee, trees, leaves, rows):
    sequence, features = generate_trees(0, trees=trees, leaves=leaves), X[:rows, :5]
    settings = {"stopper": stopper, "guarantee": guarantee, "tolerance": 0.4, "confidence": 0.6}
    with np.errstate(all="raise", under="ignore"):
        if guarantee == "accuracy" and rows < 5:
            with pytest.raises(ede.InputError, match="at least 5 distinct rows"):
                ede.convert(sequence, features, Y[:rows], **settings)
        else:
            assert ede.convert(sequence, features, Y[:rows], **settings).report.rows == rows


def test_unused_column_does_not_hide_duplicate_rows(model):
    copies = np.tile(X[VALIDATION][:200], (20, 1))
    copies[:, -1] = np.arange(len(copies))
    assert sum(entry.rows for entry in ede.convert(model, copies).report.classes) == 200


def test_plan_is_independent_of_container(model, monkeypatch):
    expected = ede.convert(model, X[VALIDATION]).plan.bounds
    monkeypatch.setattr(validation_input, "CHUNK_VALUES", 5000)
    for rows in (sparse.csr_matrix(X[VALIDATION]), pd.DataFrame(X[VALIDATION][::-1])):
        assert np.array_equal(ede.convert(model, rows).plan.bounds, expected)


def test_subsampling_keeps_rare_class(model, monkeypatch):
    monkeypatch.setattr(validation_input, "MAX_CELLS", 0)
    monkeypatch.setattr(validation_input, "ALWAYS_KEPT", 1000)
    threshold = np.quantile(model.predict_proba(X[TEST])[:, 1], 0.98)
    report = ede.convert(model, X[TEST], threshold=threshold, tolerance=0.05).report
    assert report.classes[1].rows == 120 and report.rows < 1120 and report.stopper == "ranked"


def test_training_rows_are_refused_only_with_a_guarantee(model):
    with pytest.raises(ede.InputError, match="trained on"):
        ede.convert(model, X[TRAIN])
    assert ede.convert(model, X[TRAIN], tolerance=0).report.stopper == "lossless"
    assert ede.convert(model, X[TRAIN], guarantee=None).report.guarantee is None


def test_category_columns_are_inferred_from_validation_rows(tmp_path):
    frame = pd.DataFrame({"size": X[:, 0], "sign": pd.Categorical(np.where(X[:, 1] > 0, "up", "down"))})
    fitted = make_booster().fit(frame[TRAIN], Y[TRAIN])
    fitted.booster_.save_model(tmp_path / "model.txt")
    predictor = ede.convert(
        read_source_model(str(tmp_path / "model.txt"), frame[VALIDATION]), frame[VALIDATION]
    )
    assert (predictor.predict(frame[TEST], exact=True) == fitted.predict(frame[TEST])).all()


@pytest.mark.parametrize("guarantee", ["per-class", "accuracy"])
def test_progress_is_monotonic_and_completes(model, guarantee):
    steps = {}

    def record_progress(step, done, total):
        steps.setdefault(step, []).append(done / total)

    ede.convert(model, X[VALIDATION], LABELS[VALIDATION], guarantee=guarantee, progress=record_progress)
    assert len(steps) > 1 and all(
        fractions == sorted(fractions) and fractions[-1] == 1 for fractions in steps.values()
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tolerance": 1}, "0.01 for 1%"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"tolerance": "0.01"}, "tolerance"),
        ({"confidence": 95}, "0.95 for 95%"),
        ({"guarantee": "per_class"}, "'per-class'"),
        ({"seed": -1}, "seed"),
        ({"stopper": "fast"}, "'ranked'"),
        ({"stopper": Ranked}, "instance"),
        ({"threshold": "high"}, "threshold"),
        ({"threshold": 1.5}, "probability"),
        ({"progress": True}, "function"),
        ({"tolerence": 0.1}, "tolerence"),
        ({"guarantee": "accuracy"}, "Pass y"),
        ({"guarantee": "accuracy", "y": Y[VALIDATION]}, "'ham', 'spam'"),
        ({"guarantee": "accuracy", "y": LABELS[:5]}, "each of the 4,000 rows"),
        ({"X": X[:0]}, "no rows"),
        ({"X": X[VALIDATION, :3]}, "9 columns"),
        ({"X": None, "y": Y}, "without X"),
    ],
)
def test_invalid_argument_error_names_remedy(model, settings, message):
    with pytest.raises(ede.InputError, match=message):
        ede.convert(model, **{"X": X[VALIDATION], **settings})


@pytest.mark.parametrize(
    "build",
    [
        lambda: Ranked(sigmas=0),
        lambda: EDE(gamma=2),
        lambda: EDE(block=1.5),
        lambda: CCAL(miss_rate=5),
        lambda: DBP(tau=float("nan")),
        lambda: SPRT(block=0),
        lambda: create_stopper("ranked", two_sided=True),
    ],
)
def test_invalid_stopper_parameter_is_refused_on_construction(build):
    with pytest.raises(ede.InputError):
        build()
