"""Seeded random nestings of pipeline steps, in front of each kind of model."""

import os

import category_encoders as ce
import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, VotingClassifier
from sklearn.feature_selection import SelectPercentile, VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline, make_union
from xgboost import XGBClassifier

import ede
from support.sklearn_cases import add_unseen_levels, generate_orders

pytestmark = pytest.mark.filterwarnings("ignore")

SEED_COUNT = int(os.environ.get("EDE_TEST_PIPELINE_COUNT", "20"))
LIGHTGBM = LGBMClassifier(n_estimators=4, num_leaves=12, min_child_samples=3, n_jobs=1, verbose=-1)
FOREST = ExtraTreesClassifier(2, max_depth=6, random_state=0)
TREE_MODELS = [
    LIGHTGBM,
    FOREST,
    XGBClassifier(n_estimators=4, max_depth=4, n_jobs=1),
    HistGradientBoostingClassifier(max_iter=3),
]
ENCODERS = [
    pre.TargetEncoder(cv=KFold(3)),
    pre.OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32),
    pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2),
    ce.WOEEncoder(cols="all"),
    ce.CountEncoder(cols="all"),
]
COLUMNWISE_STEPS = [
    pre.StandardScaler(),
    pre.MinMaxScaler(clip=True),
    pre.PowerTransformer(),
    pre.QuantileTransformer(n_quantiles=30),
    pre.QuantileTransformer(n_quantiles=30, output_distribution="normal"),
    pre.KBinsDiscretizer(5, encode="ordinal", strategy="uniform"),
    pre.KBinsDiscretizer(3, encode="onehot-dense", strategy="uniform"),
    make_pipeline(pre.StandardScaler(), pre.Binarizer(threshold=0.1)),
    make_pipeline(
        pre.MinMaxScaler(clip=True), pre.FunctionTransformer(np.log1p, feature_names_out="one-to-one")
    ),
    VarianceThreshold(),
    SelectPercentile(percentile=100),
]


def choose_option(rng, options):
    return clone(options[rng.integers(len(options))])


def generate_steps(rng, depth):
    """Return a transformer of numeric columns, nested at most `depth` levels deep."""
    if not depth or rng.random() < 0.3:
        return choose_option(rng, COLUMNWISE_STEPS)
    first, second = generate_steps(rng, depth - 1), generate_steps(rng, depth - 1)
    by_column = make_column_transformer((first, [0]), (second, slice(0, None)))
    return choose_option(rng, [make_pipeline(first, second), make_union(first, second), by_column])


def generate_model(rng):
    """Return a pipeline on the orders table, and whether its features are bit-exact."""
    numeric = make_pipeline(SimpleImputer(add_indicator=bool(rng.integers(2))), generate_steps(rng, 2))
    # "floor" is both encoded and read as a number.
    branches = (
        (numeric, ["price", "weight", "floor"]),
        (choose_option(rng, ENCODERS), ["city", "floor", "gift"]),
    )
    steps = [make_column_transformer(*branches), generate_steps(rng, 1)]
    model, variant = choose_option(rng, TREE_MODELS), rng.integers(6)
    if variant == 0:
        return CalibratedClassifierCV(make_pipeline(*steps, model), cv=2), True
    if variant == 1:
        return make_pipeline(steps[0], CalibratedClassifierCV(make_pipeline(steps[1], model), cv=2)), True
    if variant == 2:
        linear = make_pipeline(pre.StandardScaler(), LogisticRegression(max_iter=20))
        return make_pipeline(*steps, VotingClassifier([("a", model), ("b", linear)], voting="soft")), False
    if variant == 3:
        projection = choose_option(rng, [PCA(2, random_state=0), TruncatedSVD(2, random_state=0)])
        return make_pipeline(*steps, projection, clone(FOREST)), False
    return make_pipeline(*steps, model), True


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_generated_pipeline_matches_after_saving(seed, tmp_path):
    model, is_bit_exact = generate_model(np.random.default_rng(seed))
    model.fit(*generate_orders(rows=300))
    try:
        predictor = ede.convert(model)
    except ede.ModelError as error:
        if is_bit_exact or "and then a QuantileTransformer" not in str(error):
            raise
        predictor = ede.accelerate(model)
    else:
        assert "generated edge rows" in " ".join(predictor.report.notes)
        predictor.save(tmp_path / "model.ede")
        predictor = ede.load(tmp_path / "model.ede")

    table = add_unseen_levels(generate_orders(rows=300, seed=1)[0])
    for dtype in ("float64", "float32"):
        table = table.astype(dict.fromkeys(("price", "weight", "floor"), dtype))
        tolerance = 1e-6 if is_bit_exact or dtype == "float64" else 1e-4
        np.testing.assert_allclose(predictor.predict_proba(table), model.predict_proba(table), atol=tolerance)
        assert predictor.predict(table).tolist() == model.predict(table).tolist()
