"""Measures a credit-scoring pipeline's speed, and how often rounding in PCA changes a prediction.

    python -m benchmarks.pipelines DATA_DIRECTORY {speed,projection} [--prepare]

`benchmarks.composites` times the pipelines in `STEP_PIPELINES`, one for each kind of step.
"""

import argparse
import pickle
import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn import preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline, make_union
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

import ede
from benchmarks.datasets import Split, load_split, to_float32_array
from benchmarks.models import CACHE_DIRECTORY
from benchmarks.report import print_table
from benchmarks.timing import measure_seconds_per_call

BATCH_SIZE = 65_536


def make_lightgbm() -> LGBMClassifier:
    return LGBMClassifier(n_estimators=200, n_jobs=1, verbose=-1, random_state=0)


def make_preprocessor(numeric: Any = "passthrough", encoder: Any = None) -> Any:
    """Apply `numeric` to the numeric columns, and `encoder`, by default an ordinal one, to the others."""
    if encoder is None:
        encoder = preprocessing.OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
        )
    return make_column_transformer((encoder, make_column_selector(dtype_exclude="number")), remainder=numeric)


def build_pipeline(numeric: Any = "passthrough", *steps: Any, encoder: Any = None) -> Any:
    return make_pipeline(make_preprocessor(numeric, encoder), *steps, make_lightgbm())


def build_woe_pipeline() -> Any:
    from category_encoders import WOEEncoder

    return make_pipeline(WOEEncoder(), make_lightgbm())


def build_sampling_pipeline() -> Any:
    from imblearn import over_sampling, pipeline

    return pipeline.make_pipeline(make_preprocessor(), over_sampling.SMOTE(random_state=0), make_lightgbm())


STEP_PIPELINES: dict[str, Callable[[], Any]] = {
    "target-encoder": lambda: build_pipeline(encoder=preprocessing.TargetEncoder()),
    "woe-encoder": build_woe_pipeline,
    "discretizer": lambda: build_pipeline(preprocessing.KBinsDiscretizer(16, encode="ordinal")),
    "binarizer": lambda: build_pipeline(preprocessing.Binarizer(threshold=30)),
    "power-transform": lambda: build_pipeline(preprocessing.PowerTransformer()),
    "quantile-transform": lambda: build_pipeline(preprocessing.QuantileTransformer(random_state=0)),
    "log1p": lambda: build_pipeline(preprocessing.FunctionTransformer(np.log1p)),
    "selector": lambda: build_pipeline("passthrough", SelectKBest(k=8)),
    "feature-union": lambda: build_pipeline(make_union(preprocessing.StandardScaler(), SelectKBest(k=2))),
    "pca": lambda: build_pipeline("passthrough", preprocessing.StandardScaler(), PCA(8)),
    "truncated-svd": lambda: build_pipeline(
        preprocessing.MaxAbsScaler(),
        TruncatedSVD(16, random_state=0),
        encoder=preprocessing.OneHotEncoder(handle_unknown="ignore"),
    ),
    "sampler": build_sampling_pipeline,
}


def fit_credit_pipeline(split: Split, calibration: str) -> Any:
    """Fit target encoding and a power transform into LightGBM, calibrated as `calibration` says."""
    preprocessor = make_preprocessor(preprocessing.PowerTransformer(), preprocessing.TargetEncoder())
    if calibration == "frozen":
        frozen = FrozenEstimator(make_pipeline(preprocessor, make_lightgbm()).fit(split.train, split.y_train))
        return CalibratedClassifierCV(frozen).fit(split.validation, split.y_validation)
    if calibration == "inside":
        model = make_pipeline(preprocessor, CalibratedClassifierCV(make_lightgbm()))
    else:
        model = CalibratedClassifierCV(make_pipeline(preprocessor, make_lightgbm()))
    return model.fit(split.train, split.y_train)


def measure_speed(split: Split, calibration: str, *, prepare_only: bool) -> list[str]:
    """Return the speed-ups of `predict_proba` on frames of text and of categories, and on one mapping."""
    path = CACHE_DIRECTORY / f"credit-pipeline-{calibration}.pickle"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(fit_credit_pipeline(split, calibration)))
    model = pickle.loads(path.read_bytes())
    if prepare_only or not path.with_suffix(".ede").exists():
        ede.convert(model).save(path.with_suffix(".ede"))
    predictor = ede.load(path.with_suffix(".ede"), threads=1)
    categories = split.test.iloc[np.arange(BATCH_SIZE) % len(split.test)].reset_index(drop=True)
    text = categories.astype(dict.fromkeys(categories.select_dtypes("category"), "str"))
    mappings = text[:16].to_dict("records")
    cases = [
        (predictor.predict_proba, [text], [text]),
        (predictor.predict_proba, [categories], [categories]),
        (predictor.predict_proba_one, mappings, [text[index : index + 1] for index in range(len(mappings))]),
    ]
    cells = []
    for predict, inputs, frames in cases:
        predict(inputs[0])
        if not prepare_only:
            baseline = measure_seconds_per_call(model.predict_proba, frames) * 1e6 / len(frames[0])
            converted = measure_seconds_per_call(predict, inputs) * 1e6 / len(frames[0])
            cells.append(f"{baseline:,.5g} / {converted:.3g} = {baseline / converted:.0f}x")
    return cells


def count_projection_differences(split: Split, model: Any, dtype: str) -> list[str]:
    """Return, for held-out and for training rows, how many reach another leaf and how many change label."""
    held_out = to_float32_array(pd.concat([split.validation, split.test])).astype(dtype)
    training = to_float32_array(split.train).astype(dtype)
    pipeline = make_pipeline(preprocessing.StandardScaler(), PCA(6), model).fit(training, split.y_train)
    predictor, cells = ede.convert(pipeline), []
    for rows in (held_out, training):
        differs = np.abs(predictor.predict_proba(rows) - pipeline.predict_proba(rows)).max(axis=1) > 1e-6
        flips = predictor.predict(rows) != pipeline.predict(rows)
        cells.append(f"{differs.sum()} ({flips.sum()}) of {len(rows):,}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("measurement", choices=("speed", "projection"))
    parser.add_argument("--calibrations", nargs="+", default=["inside", "around", "frozen"])
    parser.add_argument("--prepare", action="store_true", help="fit, convert and compile without timing")
    arguments = parser.parse_args()
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if arguments.measurement == "speed":
            split = load_split(arguments.data_directory, "adult")
            table = [["Calibration", "Text frame", "Category frame", "One mapping"]]
            for name in arguments.calibrations:
                table.append([name, *measure_speed(split, name, prepare_only=arguments.prepare)])
            if not arguments.prepare:
                print_table("Microseconds a row: scikit-learn / EDE = speed-up", table)
            return
        table = [["Data", "Model", "dtype", "Held-out rows", "Training rows"]]
        models = make_lightgbm(), XGBClassifier(n_jobs=1)
        for name, model, dtype in product(("letter-halves", "electricity"), models, ("float64", "float32")):
            cells = count_projection_differences(load_split(arguments.data_directory, name), model, dtype)
            table.append([name, type(model).__name__, dtype, *cells])
        print_table("Rows that cross a split behind PCA (and that change label)", table)


if __name__ == "__main__":
    main()
