"""The commands handle lists of models, skops files of meta-estimators, several outputs and detectors."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import skops.io
from lightgbm import LGBMClassifier
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from xgboost import XGBClassifier

from support.sklearn_cases import generate_numeric_data

VALUES, Y = generate_numeric_data()
X = pd.DataFrame(VALUES, columns=list("abcd"))
ROWS = pd.DataFrame(generate_numeric_data(seed=1)[0], columns=X.columns)
TARGETS = np.column_stack([Y, VALUES[:, 0] > 0, VALUES[:, 3] > 7]).astype(int)
LIGHTGBM = LGBMClassifier(n_estimators=5, num_leaves=4, verbose=-1, n_jobs=1)
MEMBERS = [("trees", LIGHTGBM), ("linear", LogisticRegression())]


@pytest.fixture(autouse=True)
def write_rows(tmp_path):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)


def read_predictions(run_ede, *options):
    result = run_ede("predict", "model.ede", "rows.csv", *options)
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out))


def test_several_files_are_averaged_with_weights(run_ede, run_refused):
    models = LIGHTGBM.fit(X, Y), XGBClassifier(n_estimators=4, n_jobs=1).fit(X, Y)
    models[0].booster_.save_model("first.txt")
    models[1].save_model("second.json")
    command = "convert", "first.txt", "second.json", "--validation", "rows.csv"
    assert run_ede(*command, "--weights", "3,1", "-o", "model.ede").status == 0
    expected = 0.75 * models[0].predict_proba(ROWS) + 0.25 * models[1].predict_proba(ROWS)
    np.testing.assert_allclose(read_predictions(run_ede, "--proba").iloc[:, 1:], expected, atol=1e-7)
    assert "2 of 5, 4 stages; combiner: mean" in run_ede("inspect", "model.ede").out
    members = json.loads(run_ede("inspect", "model.ede", "--json").out)["members"]
    assert [member["weight"] for member in members] == [0.75, 0.25]

    assert "-o OUT.ede" in run_refused(*command)
    assert "each of the 2 models" in run_refused(*command, "--weights", "1", "-o", "model.ede")
    assert "--weights" in run_refused(*command, "--weights", "1;2", "-o", "model.ede")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "y", "description"),
    [
        (CalibratedClassifierCV(LIGHTGBM, cv=2), Y, "classes 0, 1"),
        (CalibratedClassifierCV(LIGHTGBM, method="isotonic", cv=2), Y, "classes 0, 1"),
        (ensemble.VotingClassifier(MEMBERS), Y, "combiner: vote"),
        (ensemble.StackingClassifier(MEMBERS, cv=2), Y, "combiner: linear"),
        (ensemble.BaggingClassifier(LIGHTGBM, 2, random_state=0), Y, "combiner: mean"),
        (RidgeClassifier(), Y, "classes 0, 1"),
        (OneVsRestClassifier(LIGHTGBM), TARGETS, "3 independent labels"),
        (MultiOutputRegressor(Ridge()), TARGETS, "3 values"),
        (TransformedTargetRegressor(Ridge(), func=np.log1p, inverse_func=np.expm1), Y, "1 value"),
        (ensemble.IsolationForest(n_estimators=5, random_state=0), None, "outliers and inliers"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_skops_file_converts_and_predicts(model, y, description, run_ede, run_refused):
    skops.io.dump(model.fit(X, y), "model.skops")
    result = run_ede("convert", "model.skops", "--validation", "rows.csv")
    assert result.status == 0, result.err
    assert description in run_ede("inspect", "model.ede").out
    np.testing.assert_allclose(
        read_predictions(run_ede, "--exact").squeeze(), model.predict(ROWS), atol=1e-12
    )
    if hasattr(model, "predict_proba"):
        table = read_predictions(run_ede, "--proba")
        np.testing.assert_allclose(table.filter(like="proba_"), model.predict_proba(ROWS), atol=1e-12)
        np.testing.assert_array_equal(table.filter(like="prediction").squeeze(), model.predict(ROWS))
    elif not isinstance(model, ensemble.VotingClassifier):
        assert "no probabilities" in run_refused("predict", "model.ede", "rows.csv", "--proba")
