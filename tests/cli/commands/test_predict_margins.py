import io

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import BaggingClassifier, GradientBoostingClassifier

import ede

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(200, 3)).round(3), columns=["a", "b", "c"])
CLASSES = np.digitize(X["a"] + X["b"], [-0.5, 0.5])
OFFSETS = pd.DataFrame(RNG.normal(size=(200, 3)).round(3), columns=["u", "v", "w"])


def read_output(result):
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out))


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: rows.to_csv("rows", sep=";", decimal=",", index=False),
        lambda rows: rows.to_json("rows", orient="records", lines=True),
        lambda rows: rows.to_feather("rows"),
    ],
)
def test_base_margin_matches_a_poisson_regressor(run_ede, save):
    model = xgboost.XGBRegressor(objective="count:poisson", n_estimators=5, max_depth=3).fit(X, CLASSES)
    ede.convert(model).save("model.ede")
    save(X.join(OFFSETS))
    output = read_output(run_ede("predict", "model.ede", "rows", "--base-margin", "u", "--margin"))
    assert [*output] == ["prediction", "margin"]
    np.testing.assert_allclose(output["prediction"], model.predict(X, base_margin=OFFSETS["u"]), 1e-5)
    expected = model.predict(X, base_margin=OFFSETS["u"], output_margin=True)
    np.testing.assert_allclose(output["margin"], expected, atol=1e-5)


def test_multiclass_model_takes_one_base_margin_column_per_class(run_ede, run_refused):
    model = xgboost.XGBClassifier(n_estimators=5, max_depth=3).fit(X, CLASSES)
    ede.convert(model).save("model.ede")
    X.join(OFFSETS).to_csv("rows.csv", index=False)
    command = "predict", "model.ede", "rows.csv", "--base-margin", "u"
    assert "names 1 column, but the model has 3 margins" in run_refused(*command)
    command += "--base-margin", "v", "--base-margin", "w"
    assert (
        read_output(run_ede(*command))["prediction"].tolist()
        == model.predict(X, base_margin=OFFSETS).tolist()
    )
    output = read_output(run_ede(*command, "--proba", "--margin", "--keep", "u"))
    assert [*output] == [
        "u",
        "prediction",
        *(f"{name}_{i}" for name in ("proba", "margin") for i in range(3)),
    ]
    np.testing.assert_allclose(output.filter(like="proba"), model.predict_proba(X, base_margin=OFFSETS), 1e-5)
    assert "Run them separately" in run_refused(*command, "--reasons", "1")
    X.join(OFFSETS.drop(3)).to_csv("rows.csv", index=False)
    assert "line 5, column 'u': the base margin is missing" in run_refused(*command)


def test_margin_of_a_bagging_model_is_its_decision_function(run_ede, run_refused):
    model = BaggingClassifier(GradientBoostingClassifier(n_estimators=3), 3, random_state=0).fit(
        X, CLASSES > 0
    )
    ede.convert(model).save("model.ede")
    X.to_csv("rows.csv", index=False)
    output = read_output(run_ede("predict", "model.ede", "rows.csv", "--margin"))
    assert output["prediction"].tolist() == model.predict(X).tolist()
    np.testing.assert_allclose(output["margin"], model.decision_function(X), atol=1e-12)
    assert "Convert the booster alone" in run_refused(
        "predict", "model.ede", "rows.csv", "--base-margin", "a"
    )
