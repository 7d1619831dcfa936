"""Small LightGBM models for the conformance suite."""

from functools import partial
from typing import Any

import numpy as np

from ede_adapters._boosters import make_sample_data, make_sample_frame
from ede_core import Sample


def _create_estimator(class_name: str = "LGBMClassifier", **params: Any) -> Any:
    import lightgbm

    defaults = {"n_estimators": 16, "num_leaves": 7, "learning_rate": 0.3, "min_data_per_group": 5}
    return getattr(lightgbm, class_name)(**defaults | params, n_jobs=1, verbose=-1, random_state=0)


def _build_numeric_sample(
    class_count: int = 2, missing: float | None = None, **params: Any
) -> tuple[Any, Any]:
    X, y, X_test = make_sample_data(class_count, missing=missing)
    return _create_estimator(**params).fit(X, y), X_test


def _build_frame_sample() -> tuple[Any, Any]:
    X, y, X_test = make_sample_data()
    model = _create_estimator(min_child_samples=5).fit(make_sample_frame(X), np.array(["stays", "leaves"])[y])
    return model, make_sample_frame(X_test)


def _build_booster_sample() -> tuple[Any, Any]:
    X, y, X_test = make_sample_data()
    return _create_estimator(boosting_type="dart").fit(X, y, categorical_feature=[4]).booster_, X_test


def _build_cross_validation_sample() -> tuple[Any, Any]:
    import lightgbm

    X, y, X_test = make_sample_data()
    params = {"objective": "binary", "num_leaves": 7, "learning_rate": 0.3, "num_threads": 1, "verbose": -1}
    results: Any = lightgbm.cv(params, lightgbm.Dataset(X, y), 8, nfold=3, return_cvbooster=True)
    return results["cvbooster"], X_test


SAMPLES = (
    Sample("binary with NaN", partial(_build_numeric_sample, 2, np.nan)),
    Sample(
        "multiclass with zero as missing",
        partial(_build_numeric_sample, 3, 0.0, zero_as_missing=True, n_estimators=8),
    ),
    Sample("pandas categories and text labels", _build_frame_sample),
    Sample("linear leaves", partial(_build_numeric_sample, 2, np.nan, linear_tree=True)),
    Sample("CVBooster", _build_cross_validation_sample),
    Sample("dart Booster with category codes", _build_booster_sample),
    Sample(
        "random forest", partial(_build_numeric_sample, boosting_type="rf", subsample=0.6, subsample_freq=1)
    ),
    Sample(
        "Poisson regressor",
        partial(_build_numeric_sample, 6, class_name="LGBMRegressor", objective="poisson"),
    ),
)
