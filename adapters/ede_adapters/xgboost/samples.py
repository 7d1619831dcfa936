"""Small XGBoost models for the conformance suite."""

from functools import partial
from typing import Any

import numpy as np

from ede_adapters._boosters import make_sample_data, make_sample_frame
from ede_core import Sample


def _create_estimator(class_name: str = "XGBClassifier", **params: Any) -> Any:
    import xgboost

    return getattr(xgboost, class_name)(
        **{"n_estimators": 16, "max_depth": 3} | params, n_jobs=1, random_state=0
    )


def _build_numeric_sample(class_count: int = 2, missing: float = np.nan, **params: Any) -> tuple[Any, Any]:
    X, y, X_test = make_sample_data(class_count, missing=missing)
    return _create_estimator(missing=missing, **params).fit(X, y), X_test


def _build_frame_sample() -> tuple[Any, Any]:
    X, y, X_test = make_sample_data()
    model = _create_estimator(enable_categorical=True).fit(make_sample_frame(X), y)
    # Before XGBoost 3.1, a model stores no levels, so it takes only arrays of codes.
    return model, make_sample_frame(X_test) if hasattr(model.get_booster(), "get_categories") else X_test


def _build_booster_sample() -> tuple[Any, Any]:
    model, X_test = _build_numeric_sample(
        rate_drop=0.3, booster="dart", enable_categorical=True, feature_types=[*"qqqqc"]
    )
    return model.get_booster(), X_test


def _build_multilabel_sample() -> tuple[Any, Any]:
    X, y, X_test = make_sample_data(3)
    return _create_estimator(n_estimators=6).fit(X, np.c_[y > 0, y == 1, X[:, 3] > 0]), X_test


SAMPLES = (
    Sample("binary with NaN", _build_numeric_sample),
    Sample("multiclass with -999 as missing", partial(_build_numeric_sample, 3, -999.0, n_estimators=8)),
    Sample("multi-label", _build_multilabel_sample),
    Sample(
        "three quantiles",
        partial(
            _build_numeric_sample,
            20,
            class_name="XGBRegressor",
            objective="reg:quantileerror",
            quantile_alpha=np.array([0.45, 0.5, 0.55]),
            n_estimators=6,
        ),
    ),
    Sample("pandas categories", _build_frame_sample),
    Sample("dart Booster with category codes", _build_booster_sample),
    Sample("vector leaves", partial(_build_numeric_sample, 3, multi_strategy="multi_output_tree")),
    Sample(
        "Poisson regressor",
        partial(_build_numeric_sample, 6, class_name="XGBRegressor", objective="count:poisson"),
    ),
)
