"""Small models for the conformance suite, one for each prediction rule that the adapter implements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ede_core import Array, Sample

type Labeler = Callable[[Array], Array]


def fit_model(class_name: str, labeler: Labeler, *, is_named: bool = False, **params: Any) -> tuple[Any, Any]:
    """Return a model of `labeler(score)` on numeric columns, and test rows. Two of the columns have NaN."""
    import pandas as pd

    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 4))
    score = rows @ [1.0, -0.7, 0.5, 0.3] + 0.5 * rng.normal(size=600)
    rows[:, :2][rng.random((600, 2)) < 0.15] = np.nan
    X = pd.DataFrame(rows, columns=["age", "sum paid", "x", "y"]) if is_named else rows
    return _create_estimator(class_name, params).fit(X[:300], labeler(score[:300])), X[300:]


def fit_categorical_model(class_name: str, labeler: Labeler, **params: Any) -> tuple[Any, Any]:
    """Like `fit_model`, with string and integer categories that interact. Test rows have unseen ones."""
    import pandas as pd

    rng, row_count = np.random.default_rng(0), 1200
    member, plan, city = (rng.integers(level_count, size=row_count) for level_count in (2, 5, 8))
    shop, age = rng.zipf(1.2, row_count) % 500 - 3, rng.normal(size=row_count)
    score = (
        2.0 * ((plan + city) % 2) - 1 + (plan % 3 - 1) * np.sign(age) + member * (city < 3) + shop % 2 - 0.5
    )
    age[rng.random(row_count) < 0.1] = np.nan
    plan[-40:] = 5
    X = pd.DataFrame(
        {
            "member": np.array(["no", "yes"])[member],
            "age": age,
            "plan": pd.Categorical.from_codes(plan, ["", "basic", "plus", "pro", "famille élargie", "new"]),
            "city": [f"city {'x' * 12 * index}" for index in city],
            "shop": shop,
        }
    )
    # CatBoost disables combinations below 200 iterations unless max_ctr_complexity is given.
    defaults = {"cat_features": ["member", "plan", "city", "shop"], "depth": 4, "max_ctr_complexity": 4}
    return _create_estimator(class_name, defaults | params).fit(X[:900], labeler(score[:900])), X[900:]


def _create_estimator(class_name: str, params: dict[str, Any]) -> Any:
    import catboost

    params = {"iterations": 12, "depth": 3, "learning_rate": 0.3, "random_seed": 0} | params
    return getattr(catboost, class_name)(thread_count=1, verbose=False, allow_writing_files=False, **params)


def make_binary_labels(score: Array) -> Array:
    return (score > 0.3).astype(int)


def make_multiclass_labels(score: Array) -> Array:
    return np.array(["low", "mid", "high"])[np.digitize(score, [-0.6, 0.6])]


def make_multilabel_targets(score: Array) -> Array:
    return np.c_[score > 0, abs(score) > 1].astype(int)


def _fit_with_probability_threshold() -> tuple[Any, Any]:
    model, X = fit_model("CatBoostClassifier", make_binary_labels)
    model.set_scale_and_bias(0.7, 0.2)
    model.set_probability_threshold(0.3)
    return model, X


_fit_classifier = partial(fit_model, "CatBoostClassifier")
_fit_categorical_classifier = partial(fit_categorical_model, "CatBoostClassifier")

SAMPLES = (
    Sample("binary", partial(_fit_classifier, make_binary_labels, is_named=True)),
    Sample("nan-high", partial(_fit_classifier, make_binary_labels, nan_mode="Max")),
    Sample("probability-threshold", _fit_with_probability_threshold),
    Sample("multiclass", partial(_fit_classifier, make_multiclass_labels)),
    Sample(
        "one-vs-all", partial(_fit_classifier, make_multiclass_labels, loss_function="MultiClassOneVsAll")
    ),
    Sample("multi-label", partial(_fit_classifier, make_multilabel_targets, loss_function="MultiLogloss")),
    Sample("regression", partial(fit_model, "CatBoostRegressor", lambda score: score + 10)),
    Sample("poisson", partial(fit_model, "CatBoostRegressor", np.abs, loss_function="Poisson")),
    Sample("one-hot", partial(_fit_categorical_classifier, make_binary_labels, one_hot_max_size=255)),
    Sample("counter-combinations", partial(_fit_categorical_classifier, make_binary_labels)),
    Sample(
        "depthwise", partial(_fit_categorical_classifier, make_multiclass_labels, grow_policy="Depthwise")
    ),
    Sample(
        "lossguide", partial(fit_categorical_model, "CatBoostRegressor", np.negative, grow_policy="Lossguide")
    ),
)
