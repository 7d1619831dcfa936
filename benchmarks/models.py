"""Trains the benchmark's models, or loads them from the cache directory."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import lightgbm
import xgboost
from sklearn import ensemble

from benchmarks.datasets import Split, to_float32_array

CACHE_DIRECTORY = Path(os.environ.get("EDE_BENCH_CACHE", Path(__file__).parent / ".cache"))


def _make_lightgbm_factory(
    leaf_count: int, estimator_class: Any = lightgbm.LGBMClassifier
) -> Callable[[int], Any]:
    return lambda rounds: estimator_class(
        n_estimators=rounds, num_leaves=leaf_count, learning_rate=0.05, n_jobs=1, verbose=-1
    )


def _make_xgboost_factory(depth: int) -> Callable[[int], Any]:
    return lambda rounds: xgboost.XGBClassifier(
        n_estimators=rounds, max_depth=depth, learning_rate=0.05, n_jobs=1, enable_categorical=True
    )


MODELS: dict[str, Callable[[int], Any]] = {
    "lightgbm-31": _make_lightgbm_factory(31),
    "lightgbm-sampled": lambda rounds: _make_lightgbm_factory(31)(rounds).set_params(
        colsample_bytree=0.15, max_bin=63
    ),
    "lightgbm-255": _make_lightgbm_factory(255),
    "lightgbm-stopped": _make_lightgbm_factory(31),
    "lightgbm-regressor": _make_lightgbm_factory(31, lightgbm.LGBMRegressor),
    "xgboost-6": _make_xgboost_factory(6),
    "xgboost-10": _make_xgboost_factory(10),
    "histgb": lambda rounds: ensemble.HistGradientBoostingClassifier(
        max_iter=rounds, learning_rate=0.05, early_stopping=False, random_state=0
    ),
    "forest": lambda rounds: ensemble.RandomForestClassifier(rounds, random_state=0),
    "adaboost": lambda rounds: ensemble.AdaBoostClassifier(n_estimators=rounds, random_state=0),
}


def load_or_fit_model(split: Split, model: str, rounds: int = 500, *, native: bool = False) -> Any:
    """Return `MODELS[model]` fitted on a float32 array or, if `native`, on the frame with categories."""
    path = CACHE_DIRECTORY / f"{split.name}-{model}-{rounds}{'-native' if native else ''}.joblib"
    if path.exists():
        return joblib.load(path)
    X, y = split.train if native else to_float32_array(split.train), split.y_train
    estimator = MODELS[model](rounds)
    if model == "lightgbm-stopped":
        train_row_count = len(y) * 4 // 5
        callbacks = [lightgbm.early_stopping(20, verbose=False)]
        estimator.fit(
            X[:train_row_count],
            y[:train_row_count],
            eval_X=X[train_row_count:],
            eval_y=y[train_row_count:],
            callbacks=callbacks,
        )
    else:
        estimator.fit(X, y)
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}")
    joblib.dump(estimator, temporary_path)
    temporary_path.replace(path)
    return estimator
