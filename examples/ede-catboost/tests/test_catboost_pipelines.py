"""CatBoost's hashed categories behind scikit-learn's imputers and encoders."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, PowerTransformer, TargetEncoder

import ede


@pytest.mark.parametrize(
    "step",
    [
        SimpleImputer(strategy="constant", fill_value="unknown"),
        OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2, dtype=int
        ),
    ],
    ids=repr,
)
def test_categories_behind_a_step_match(step):
    rng = np.random.default_rng(0)
    codes, amounts = rng.integers(6, size=400), rng.lognormal(size=400)
    cities = np.array(["Oslo", "Lima", "Rome", "Bonn", "Baku", np.nan], object)[codes]
    table = pd.DataFrame({"city": cities, "amount": amounts})
    branches = (step, ["city"]), (TargetEncoder(), ["city"]), (PowerTransformer(), ["amount"])
    booster = CatBoostClassifier(
        iterations=15, depth=3, cat_features=[0], thread_count=1, verbose=0, allow_writing_files=False
    )
    model = make_pipeline(make_column_transformer(*branches).set_output(transform="pandas"), booster)
    model.fit(table, (codes % 2 == 1) ^ (amounts > 2))
    table.loc[::7, "city"] = "Atlantis"
    np.testing.assert_allclose(
        ede.convert(model).predict_proba(table), model.predict_proba(table), atol=1e-12
    )
