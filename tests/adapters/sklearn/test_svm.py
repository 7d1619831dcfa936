"""Kernel SVMs: parity with scikit-learn, and validation of stored arrays."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import SVC, SVR, NuSVC, OneClassSVM

import ede
from ede_adapters.sklearn import svm
from ede_adapters.support_vectors import KERNELS, SupportVectors

pytestmark = pytest.mark.filterwarnings("ignore:.*probability.*:FutureWarning")

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(4300, 4))
LABELS = np.where(ROWS[:, 0] + ROWS[:, 1] ** 2 + RNG.normal(0, 0.7, len(ROWS)) > 1, "yes", "no")
X, Y, NEW = ROWS[:300], LABELS[:300], ROWS[300:700]


def assert_matches(model, rows):
    predictor = ede.convert(model)
    assert any(note.startswith("Matches") for note in predictor.report.notes)
    np.testing.assert_array_equal(predictor.predict(rows), model.predict(rows))
    np.testing.assert_allclose(predictor.decision_function(rows), model.decision_function(rows), 1e-8, 1e-8)
    return predictor


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("estimator_class", [SVC, NuSVC])
def test_every_kernel_matches_in_either_precision(estimator_class, kernel):
    model = estimator_class(kernel=kernel, coef0=0.5, class_weight={"yes": 2}).fit(X, Y)
    predictor = assert_matches(model, NEW.astype(np.float32))
    assert predictor.n_stages == len(model.support_)
    assert [predictor.predict_one(row) for row in NEW[:20]] == model.predict(NEW[:20]).tolist()


@pytest.mark.parametrize("degree", [0, 1, 2, 5])
def test_polynomial_degrees_match(degree):
    assert_matches(SVC(kernel="poly", degree=degree, coef0=1, gamma="auto").fit(X, Y), NEW)


def test_sparse_fit_matches_up_to_size_limit(monkeypatch):
    model = SVC().fit(sparse.csr_matrix(X.clip(0)), Y)
    assert_matches(model, sparse.csr_matrix(NEW.clip(0)))
    monkeypatch.setattr(svm, "MAX_SPARSE_VALUES", 100)
    with pytest.raises(ede.ModelError, match="sparse support vectors"):
        ede.convert(model)


@pytest.mark.parametrize("shifts", [[1e6], [-1e6, 0, 0, 1e7]], ids=["far from zero", "far apart"])
def test_large_offsets_cause_no_cancellation(shifts):
    shift = np.resize(shifts, len(NEW))[:, None]
    assert_matches(SVC(gamma=0.5).fit(X + shift[: len(X)], Y), NEW + shift)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_zero_margin_predicts_second_class(kernel):
    model = SVC(kernel=kernel).fit([[-1.0, 0], [1, 0]], ["a", "b"])
    rows = np.array([[0.0, 0], [0, 3], [-1e-9, 0]])
    assert assert_matches(model, rows).predict(rows).tolist() == ["b", "b", "a"]


def test_pipeline_with_imputer_encoders_and_scalers_matches():
    table = pd.DataFrame(ROWS[:700], columns=list("abcd")).mask(RNG.random((700, 4)) < 0.05)
    table["colour"] = pd.Series(RNG.choice(["red", "green", "blue"], 700)).mask(RNG.random(700) < 0.1)
    table["size"], table["side"] = RNG.integers(3, size=700), RNG.choice(["left", "right"], 700)
    table.loc[650:, ["colour", "size"]] = "pink", 7
    preprocessor = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["colour", "size"]),
        (OrdinalEncoder(), ["side"]),
        (make_pipeline(SimpleImputer(add_indicator=True), MinMaxScaler()), ["b", "a", "size"]),
    )
    assert_matches(make_pipeline(preprocessor, StandardScaler(), SVC()).fit(table[:300], Y), table[300:])


@pytest.mark.parametrize("pos_label", ["yes", "no"])
def test_fixed_threshold_matches(pos_label):
    model = FixedThresholdClassifier(
        make_pipeline(StandardScaler(), SVC()), threshold=0.4, pos_label=pos_label
    )
    assert_matches(model.fit(X, Y), NEW)


@pytest.mark.parametrize(
    ("model", "rows", "labels", "message"),
    [
        (SVC(), X, np.arange(300) % 3, "multiclass"),
        (SVC(kernel="precomputed"), X @ X.T, Y, "precomputed kernel"),
        (SVR(), X, X[:, 0], "SVR is not supported"),
        (OneClassSVM(), X, None, "OneClassSVM is not supported"),
        (SVC(kernel=np.inner), X, Y, "callable kernel"),
        (FixedThresholdClassifier(SVC(probability=True)), X, Y, "Platt"),
    ],
)
def test_unsupported_svms_are_refused(model, rows, labels, message):
    with pytest.raises(ede.ModelError, match=message):
        ede.convert(model.fit(rows, labels))


@pytest.mark.parametrize("platt", [False, True])
def test_probabilities_are_refused(platt, tmp_path):
    model = SVC(probability=platt).fit(X, Y)
    assert_matches(model, NEW).save(tmp_path / "svm.ede")
    with pytest.raises(ede.InputError, match="not a probability"):
        ede.load(tmp_path / "svm.ede").predict_proba(NEW)
    with pytest.raises(ede.InputError, match="no probability"):
        ede.convert(model, threshold=0.3)


def test_early_exit_from_a_file_without_scikit_learn(tmp_path):
    model = make_pipeline(StandardScaler(), SVC()).fit(ROWS[:1000], LABELS[:1000])
    predictor = ede.convert(model, ROWS[1000:3300])
    result = predictor.evaluate(ROWS[3300:])
    assert result.stages.mean() < predictor.n_stages / 3
    assert (result.labels != model.predict(ROWS[3300:])).mean() < 0.02
    predictor.save(tmp_path / "svm.ede")
    script = (
        "import sys, ede; print(ede.load(sys.argv[1]).predict_one([2, 0, 0, 0]), 'sklearn' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "svm.ede"], text=True)
    assert output.split() == ["yes", "False"]


def test_load_error_names_missing_plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(SupportVectors, "kind", "other-kernels")
    ede.convert(SVC().fit(X, Y)).save(tmp_path / "svm.ede")
    with pytest.raises(ede.FormatError, match=r"'other-kernels' stages\. Install the plugin"):
        ede.load(tmp_path / "svm.ede")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernel", ["rbf", "poly"])
@pytest.mark.parametrize("stopper", ["ranked", "ede"])
def test_overflowing_rows_do_not_affect_other_rows(kernel, stopper):
    model = SVC(kernel=kernel).fit(X, Y)
    predictor = ede.convert(model, NEW, stopper=stopper, guarantee=None)
    rows = np.vstack([NEW, [1e200, -1e200, 0, 0], [1.7e308, 0, 0, 0]])
    np.testing.assert_array_equal(predictor.predict(rows)[:-2], predictor.predict(NEW))
    np.testing.assert_array_equal(predictor.predict(rows, exact=True), model.predict(rows))


@pytest.mark.parametrize(
    "overrides",
    [
        {"vectors": np.zeros((2, 3))},
        {"vectors": np.full((2, 4), np.nan)},
        {"vectors": np.zeros((0, 4)), "coefficients": np.zeros(0)},
        {"coefficients": np.zeros(3)},
        {"kernel": np.int32([4, 3])},
        {"kernel": np.int32([1, -1])},
        {"parameters": np.array([-1.0, 0])},
        {"extra": np.zeros(1)},
    ],
)
def test_corrupt_arrays_are_refused(overrides):
    sequence = ede.convert(SVC().fit(X[:2], [0, 1])).sequence
    with pytest.raises(ede.ModelError):
        SupportVectors.from_arrays(sequence.to_arrays() | overrides, sequence.schema, sequence.head)


def test_multi_output_head_is_refused():
    sequence = ede.convert(SVC().fit(X[:2], [0, 1])).sequence
    head = replace(sequence.head, base=(0.0, 0.0), offset=None)
    with pytest.raises(ede.ModelError, match="one output"):
        SupportVectors.from_arrays(sequence.to_arrays(), sequence.schema, head)
