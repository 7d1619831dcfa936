"""Times each kind of composite model and pipeline against its framework, on pandas frames and one thread.

    python -m benchmarks.composites DATA_DIRECTORY [--kinds NAME ...] [--prepare]

Both sides compute every tree: probabilities for a classifier, values for a regressor. Fitted and converted
models are cached, and `--prepare` fills the cache without timing.
"""

import argparse
import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier, XGBRegressor

import ede
from benchmarks import boosters
from benchmarks.datasets import Split, load_split
from benchmarks.models import CACHE_DIRECTORY
from benchmarks.pipelines import STEP_PIPELINES
from benchmarks.report import print_table
from benchmarks.timing import measure_seconds_per_call

BATCH_SIZES = (1, 1000, 65_536)
TREE_COUNT = 200


@dataclass(frozen=True)
class Kind:
    """fit: returns the fitted model, or a list of models, for the training rows of a split.
    method: the predictor's method to time.
    predict: calls the framework as `predict(model, X)`. By default, the model's own `method`.
    prepare: converts each frame of the split to what the framework accepts.
    load_peer: returns pylignum's prediction function for the model, which gets a row of its own.
    """

    fit: Callable[[Split], Any]
    method: str = "predict_proba"
    predict: Callable[[Any, pd.DataFrame], Any] | None = None
    dataset: str = "adult"
    prepare: Callable[[pd.DataFrame], pd.DataFrame] = lambda frame: frame
    load_peer: Callable[[Any], Callable[[pd.DataFrame], Any]] | None = None


def make_lightgbm(estimator: Any = LGBMClassifier, **parameters: Any) -> Any:
    return estimator(n_estimators=TREE_COUNT, n_jobs=1, verbose=-1, random_state=0, **parameters)


def make_xgboost() -> XGBClassifier:
    return XGBClassifier(n_estimators=TREE_COUNT, max_depth=5, n_jobs=1, enable_categorical=True)


def add_encoder(model: Any) -> Any:
    """Put one-hot encoding and scaling in front of `model`."""
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    categories = make_column_selector(dtype_include="category")
    return make_pipeline(make_column_transformer((encoder, categories), remainder=StandardScaler()), model)


def make_members() -> list[tuple[str, Any]]:
    return [
        ("lightgbm", make_lightgbm()),
        ("xgboost", make_xgboost()),
        ("linear", add_encoder(LogisticRegression())),
    ]


def fit_to(
    model: Any, make_target: Callable[[Split], Any] = lambda split: split.y_train
) -> Callable[[Split], Any]:
    return lambda split: model.fit(split.train, make_target(split))


def make_regression_targets(split: Split, count: int = 1) -> np.ndarray:
    """Return `count` positive regression targets, derived from the label and the first numeric column."""
    noise = np.random.default_rng(0).normal(scale=0.3, size=(len(split.train), count))
    rank = split.train.select_dtypes("number").iloc[:, 0].rank(pct=True).to_numpy()
    return np.exp((split.y_train + 2 * rank)[:, None] + noise).squeeze()


def make_balanced_bagging() -> Any:
    from imblearn.ensemble import BalancedBaggingClassifier

    return add_encoder(BalancedBaggingClassifier(make_lightgbm(), 5, random_state=0))


def make_catboost_kind(dataset: str = "adult", **parameters: Any) -> Kind:
    return Kind(
        partial(boosters.fit_catboost, **parameters),
        predict=boosters.predict_catboost,
        dataset=dataset,
        prepare=boosters.fill_categories,
        load_peer=None if "grow_policy" in parameters else boosters.load_pylignum,
    )


KINDS: dict[str, Kind] = {
    "calibrated-sigmoid": Kind(fit_to(CalibratedClassifierCV(make_lightgbm(), cv=3))),
    "calibrated-isotonic": Kind(fit_to(CalibratedClassifierCV(make_xgboost(), method="isotonic", cv=3))),
    "calibrated-temperature": Kind(
        fit_to(CalibratedClassifierCV(make_lightgbm(), method="temperature", cv=3, ensemble=False))
    ),
    "list": Kind(
        lambda split: [fit_to(model)(split) for model in (make_lightgbm(), make_xgboost())],
        predict=lambda models, X: np.mean([model.predict_proba(X) for model in models], axis=0),
    ),
    "soft-voting": Kind(fit_to(ensemble.VotingClassifier(make_members(), voting="soft"))),
    "hard-voting": Kind(fit_to(ensemble.VotingClassifier(make_members())), "predict"),
    "stacking": Kind(fit_to(ensemble.StackingClassifier(make_members(), cv=2))),
    "balanced-bagging": Kind(lambda split: fit_to(make_balanced_bagging())(split)),
    "logistic-regression": Kind(fit_to(add_encoder(LogisticRegression()))),
    "multi-output": Kind(
        fit_to(MultiOutputRegressor(make_lightgbm(LGBMRegressor)), partial(make_regression_targets, count=3)),
        "predict",
    ),
    "one-vs-rest": Kind(
        fit_to(
            OneVsRestClassifier(make_lightgbm()),
            lambda split: np.digitize(make_regression_targets(split), [2, 5]),
        )
    ),
    "one-vs-rest-multilabel": Kind(
        fit_to(
            OneVsRestClassifier(make_lightgbm()),
            lambda split: (make_regression_targets(split, 3) > 3).astype(int),
        )
    ),
    "transformed-target": Kind(
        fit_to(
            TransformedTargetRegressor(make_lightgbm(LGBMRegressor), func=np.log1p, inverse_func=np.expm1),
            make_regression_targets,
        ),
        "predict",
    ),
    "isolation-forest": Kind(fit_to(add_encoder(ensemble.IsolationForest(random_state=0))), "score_samples"),
    "treelite-isolation-forest": Kind(
        boosters.fit_treelite_isolation_forest,
        "predict",
        boosters.predict_treelite,
        prepare=boosters.convert_to_codes,
    ),
    "linear-tree": Kind(fit_to(make_lightgbm(linear_tree=True))),
    "cv-booster": Kind(
        partial(boosters.fit_cv_booster, tree_count=TREE_COUNT),
        predict=lambda model, X: np.mean(model.predict(X, num_threads=1), axis=0),
    ),
    "xgboost-multilabel": Kind(
        fit_to(make_xgboost(), lambda split: (make_regression_targets(split, 3) > 3).astype(int))
    ),
    "xgboost-quantiles": Kind(
        fit_to(
            XGBRegressor(
                **make_xgboost().get_params() | {"objective": "reg:quantileerror"},
                quantile_alpha=np.array([0.1, 0.5, 0.9]),
            ),
            make_regression_targets,
        ),
        "predict",
    ),
    "catboost-counters": make_catboost_kind(),
    "catboost-counters-flights": make_catboost_kind("flights"),
    "catboost-one-hot": make_catboost_kind(one_hot_max_size=255),
    "catboost-depthwise": make_catboost_kind(grow_policy="Depthwise"),
    "catboost-lossguide": make_catboost_kind(grow_policy="Lossguide"),
    **{
        name: Kind(lambda split, build=build: fit_to(build())(split))
        for name, build in STEP_PIPELINES.items()
    },
}


def load_models(name: str, split: Split) -> tuple[Any, ede.Predictor]:
    """Return the fitted model and its predictor, from the cache if they are there."""
    path = CACHE_DIRECTORY / f"composite-{name}.pickle"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        model = KINDS[name].fit(split)
        if hasattr(model, "serialize"):  # Treelite models cannot be pickled
            return model, ede.convert(model, threads=1)
        path.write_bytes(pickle.dumps(model))
    model = pickle.loads(path.read_bytes())
    if not path.with_suffix(".ede").exists():
        ede.convert(model).save(path.with_suffix(".ede"))
    return model, ede.load(path.with_suffix(".ede"), threads=1)


def measure_kind(kind: Kind, model: Any, predictor: ede.Predictor, rows: pd.DataFrame) -> list[str]:
    """Return a table cell for each batch size: microseconds per row for both sides, and their ratio."""
    framework = partial(kind.predict, model) if kind.predict else getattr(model, kind.method)
    cells = []
    for size in BATCH_SIZES:
        starts = range(0, min(len(rows), 16 * size), size)
        batches = [rows.iloc[np.arange(start, start + size) % len(rows)] for start in starts]
        framework_micros, ede_micros = (
            measure_seconds_per_call(predict, batches) * 1e6 / size
            for predict in (framework, getattr(predictor, kind.method))
        )
        cells.append(f"{framework_micros:,.1f} / {ede_micros:.2f} = {framework_micros / ede_micros:.3g}x")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--prepare", action="store_true")
    arguments = parser.parse_args()
    table = [["Kind", *(f"{size:,} rows" for size in BATCH_SIZES)]]
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for name in arguments.kinds:
            kind = KINDS[name]
            split = load_split(arguments.data_directory, kind.dataset)
            split = replace(split, train=kind.prepare(split.train), test=kind.prepare(split.test))
            model, predictor = load_models(name, split)
            getattr(predictor, kind.method)(split.test)
            if not arguments.prepare:
                table.append([name, *measure_kind(kind, model, predictor, split.test)])
            if not arguments.prepare and kind.load_peer:
                peer_kind = replace(kind, predict=lambda predict, X: predict(X))
                cells = measure_kind(peer_kind, kind.load_peer(model), predictor, split.test)
                table.append([f"{name} (pylignum)", *cells])
    if not arguments.prepare:
        print_table("Microseconds a row: framework / EDE = speed-up", table)


if __name__ == "__main__":
    main()
