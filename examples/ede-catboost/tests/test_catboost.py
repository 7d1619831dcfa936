"""Conformance, files, losses and refusals. The plugin must be installed, for its entry point."""

import catboost
import numpy as np
import pandas as pd
import pytest
from ede_catboost.samples import (
    fit_model,
    make_binary_labels,
    make_multiclass_labels,
    make_multilabel_targets,
)

import ede
import ede_conformance

SMALL_MODEL_PARAMS = {
    "iterations": 3,
    "depth": 2,
    "thread_count": 1,
    "verbose": False,
    "allow_writing_files": False,
}


@ede_conformance.parametrize("catboost")
def test_conformance(check):
    check()


@pytest.mark.parametrize("file_format", ["cbm", "json"])
@pytest.mark.parametrize("labeler", [make_binary_labels, make_multiclass_labels])
def test_saved_file_matches_the_model(tmp_path, file_format, labeler):
    model, X = fit_model("CatBoostClassifier", labeler, is_named=True, nan_mode="Max")
    model.save_model(str(tmp_path / "model"), format=file_format)
    ede.convert(tmp_path / "model").save(tmp_path / "model.ede")
    predictor = ede.load(tmp_path / "model.ede")
    np.testing.assert_array_equal(predictor.predict(X[X.columns[::-1]]), model.predict(X).ravel())
    np.testing.assert_allclose(predictor.predict_proba(X), model.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("file_format", ["cbm", "json"])
def test_truncated_file_is_refused(tmp_path, file_format):
    path = tmp_path / "model"
    fit_model("CatBoostClassifier", make_binary_labels)[0].save_model(str(path), format=file_format)
    content = path.read_bytes()
    for size in np.linspace(30, len(content) - 10, 12, dtype=int):
        path.write_bytes(content[:size])
        with pytest.raises(ede.ModelError, match="Save the model again"):
            ede.convert(path)


@pytest.mark.parametrize(
    ("labeler", "params"),
    [
        (lambda score: score > 0, {}),
        (lambda score: np.where(score > 0, 7.0, -2.0), {}),
        (lambda score: np.where(score > 0, "no", "yes"), {"class_names": ["yes", "no"]}),
        (make_multiclass_labels, {"class_names": ["mid", "low", "high"]}),
        (make_binary_labels, {"loss_function": "MultiClass"}),
        (lambda score: 1 / (1 + np.exp(-score)), {"loss_function": "CrossEntropy"}),
        (lambda score: score, {"target_border": 0.5, "loss_function": "Logloss"}),
        (make_binary_labels, {"ignored_features": [0, 2]}),
        (make_binary_labels, {"depth": 0}),
    ],
)
def test_labels_keep_their_type_and_order(labeler, params):
    model, X = fit_model("CatBoostClassifier", labeler, **params)
    assert ede.convert(model).predict(X).tolist() == model.predict(X).ravel().tolist()


@pytest.mark.parametrize("threshold", [0.0, 0.5, 1.0])
def test_zero_margin_matches_at_extreme_thresholds(threshold):
    model, X = fit_model("CatBoostClassifier", make_binary_labels)
    model.set_scale_and_bias(0.0, 0.0)
    model.set_probability_threshold(threshold)
    np.testing.assert_array_equal(ede.convert(model).predict(X), model.predict(X))


@pytest.mark.parametrize(
    "loss",
    [
        *("MAE", "MAPE", "Quantile:alpha=0.2", "MultiQuantile:alpha=0.2,0.8", "Expectile:alpha=0.3"),
        *("Huber:delta=1", "LogCosh", "Lq:q=3", "Tweedie:variance_power=1.5", "MultiRMSE"),
    ],
)
def test_regression_losses_match(loss):
    labeler = (lambda score: np.c_[score, score**2]) if loss == "MultiRMSE" else np.abs
    model, X = fit_model("CatBoostRegressor", labeler, loss_function=loss, iterations=3)
    np.testing.assert_allclose(ede.convert(model).predict(X), model.predict(X), rtol=1e-9)


@pytest.mark.parametrize(
    "loss",
    [
        "YetiRank",
        "YetiRankPairwise",
        "PairLogit",
        "PairLogitPairwise",
        "QueryRMSE",
        "QuerySoftMax",
        "LambdaMart",
    ],
)
def test_ranking_losses_match(loss):
    X = np.random.default_rng(0).normal(size=(60, 3))
    model = catboost.CatBoostRanker(loss_function=loss, **SMALL_MODEL_PARAMS).fit(
        X, 1.0 * (X[:, 0] > 0), group_id=np.arange(60) // 6
    )
    np.testing.assert_allclose(ede.convert(model).predict(X), model.predict(X), rtol=1e-9)


@pytest.mark.parametrize(
    ("class_name", "labeler", "params", "message"),
    [
        (
            "CatBoostClassifier",
            lambda s: 2 * (s > 0),
            {"loss_function": "MultiClass", "classes_count": 4},
            "lacked",
        ),
        ("CatBoostRegressor", np.abs, {"loss_function": "RMSEWithUncertainty"}, "RMSEWithUncertainty"),
    ],
)
def test_unsupported_models_are_refused(class_name, labeler, params, message):
    with pytest.raises(ede.ModelError, match=message):
        ede.convert(fit_model(class_name, labeler, **params)[0])


def test_text_features_are_refused():
    X = pd.DataFrame({"size": np.arange(40.0), "note": ["a b", "b c", "c d", "d a"] * 10})
    model = catboost.CatBoostClassifier(text_features=["note"], **SMALL_MODEL_PARAMS).fit(
        X, X["note"] == "a b"
    )
    with pytest.raises(ede.ModelError, match=r"text.*'note'"):
        ede.convert(model)


# With one output, CatBoost's ShapValues of a deep non-symmetric tree may not sum to its margin.
@pytest.mark.parametrize(
    ("labeler", "grow_policy"),
    [
        (make_binary_labels, "SymmetricTree"),
        *((make_multiclass_labels, policy) for policy in ("SymmetricTree", "Depthwise", "Lossguide")),
    ],
)
def test_contributions_match_shap_values(labeler, grow_policy):
    model, X = fit_model("CatBoostClassifier", labeler, grow_policy=grow_policy, depth=5)
    expected = model.get_feature_importance(catboost.Pool(X), type="ShapValues", thread_count=1)
    np.testing.assert_allclose(ede.convert(model).predict_contributions(X), expected, atol=1e-5)


@pytest.mark.parametrize("threshold", [None, 0.3])
def test_multilabel_classifier_matches(threshold):
    model, X = fit_model("CatBoostClassifier", make_multilabel_targets, loss_function="MultiLogloss")
    if threshold is not None:
        model.set_probability_threshold(threshold)
    np.testing.assert_array_equal(ede.convert(model).predict(X), model.predict(X))


def test_unfitted_model_is_refused():
    with pytest.raises(ede.ModelError, match="not fitted"):
        ede.convert(catboost.CatBoostClassifier())
