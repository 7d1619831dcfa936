"""A LightGBM churn model, its input rows, and a miscalibrated predictor, for the deployment tests."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import ede
from ede_core import Plan


def generate_customers(row_count, seed=1):
    """Return a frame with nulls in a numeric column and in a string column."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.normal(40, 12, row_count), "visits": rng.poisson(3, row_count)})
    frame["town"] = rng.choice(["Bern", "Köln", "NA", "Oslo"], row_count)
    frame.loc[rng.random(row_count) < 0.1, "age"] = np.nan
    frame.loc[rng.random(row_count) < 0.1, "town"] = None
    return frame


@cache
def _convert_churn_model():
    rows = generate_customers(9000, seed=0).astype({"town": "category"})
    noise = np.random.default_rng(0).normal(0, 0.5, len(rows))
    score = (rows["age"].fillna(70) - 40) / 12 + (rows["town"] == "Köln") - rows["visits"] / 6 + noise
    model = LGBMClassifier(n_estimators=60, num_leaves=8, n_jobs=1, verbose=-1)
    model.fit(rows[:3000], np.where(score[:3000] > 0, "leaves", "stays"))
    return ede.convert(model, rows[3000:])


def make_churn_predictor(*, guard=True):
    predictor = _convert_churn_model()
    assert predictor.plan.can_exit
    return ede.Predictor(predictor.sequence, predictor.plan, predictor.report, guard=guard)


def make_miscalibrated_predictor():
    """Return a predictor that reports a guarantee, but predicts the first class after one tree."""
    predictor = _convert_churn_model()
    checkpoints = np.array([1, predictor.n_stages], np.int32)
    plan = replace(
        Plan.exact(predictor.sequence), checkpoints=checkpoints, bounds=np.array([[-1e9, np.inf]] * 2)
    )
    return ede.Predictor(predictor.sequence, plan, predictor.report)


@cache
def fit_churn_pipeline():
    """Return a pipeline that reads text categories and nulls."""
    rows = generate_customers(1500, seed=0)
    encoder = make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder(handle_unknown="ignore"))
    preprocessing = make_column_transformer(
        (encoder, ["town"]), (SimpleImputer(), ["age", "visits"]), sparse_threshold=0
    )
    pipeline = make_pipeline(
        preprocessing, LGBMClassifier(n_estimators=15, num_leaves=8, n_jobs=1, verbose=-1)
    )
    return pipeline.fit(
        rows, np.where(rows["age"].fillna(70) + 9 * (rows["town"] == "Köln") > 45, "leaves", "stays")
    )
