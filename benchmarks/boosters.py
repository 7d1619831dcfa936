"""Fits the boosters' kinds of model for `benchmarks.composites`. CatBoost's need the ede-catboost plugin."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightgbm
import numpy as np
import pandas as pd

from benchmarks.datasets import Split

CATBOOST_TREE_COUNT = 500


def fit_cv_booster(split: Split, tree_count: int) -> lightgbm.CVBooster:
    params = {"objective": "binary", "num_threads": 1, "verbose": -1}
    dataset = lightgbm.Dataset(split.train, split.y_train)
    return lightgbm.cv(params, dataset, tree_count, nfold=5, return_cvbooster=True)["cvbooster"]


def fill_categories(frame: pd.DataFrame) -> pd.DataFrame:
    """Make missing categories a level, as CatBoost requires."""
    columns = frame.select_dtypes("category").items()
    return frame.assign(
        **{name: values.cat.add_categories("none").fillna("none") for name, values in columns}
    )


def fit_catboost(split: Split, **params: Any) -> Any:
    from catboost import CatBoostClassifier

    model = CatBoostClassifier(
        CATBOOST_TREE_COUNT,
        learning_rate=0.1,
        cat_features=list(split.train.select_dtypes("category")),
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
        **params,
    )
    return model.fit(split.train[:20_000], split.y_train[:20_000])


def predict_catboost(model: Any, X: pd.DataFrame) -> np.ndarray:
    return model.predict_proba(X, thread_count=1)


def load_pylignum(model: Any) -> Callable[[pd.DataFrame], np.ndarray]:
    """Return pylignum's prediction function for a CatBoost model, which it cannot compile."""
    import lignum

    with TemporaryDirectory() as directory:
        path = str(Path(directory, "model.cbm"))
        model.save_model(path)
        peer = lignum.load(path)
    return lambda X: peer.predict(X, n_jobs=1)


def convert_to_codes(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` as one float64 block with categories as codes, for Treelite, which takes only arrays."""
    codes = {name: values.cat.codes for name, values in frame.select_dtypes("category").items()}
    return pd.DataFrame(frame.assign(**codes).fillna(-1).to_numpy(np.float64))


def fit_treelite_isolation_forest(split: Split) -> Any:
    import treelite
    from sklearn.ensemble import IsolationForest

    return treelite.sklearn.import_model(IsolationForest(random_state=0).fit(split.train.to_numpy()))


def predict_treelite(model: Any, X: pd.DataFrame) -> np.ndarray:
    from treelite import gtil

    return gtil.predict(model, X.to_numpy(), nthread=1)
