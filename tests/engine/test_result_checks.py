"""A check in a stack's final pipeline refuses the row, as scikit-learn does."""

import pickle

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier, StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import ede


@pytest.fixture(scope="module")
def stack():
    """The forest's probability is 0, whose logarithm is infinite, only where column 0 is below -6.5."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (5000, 2))
    y = X[:1000, 0] + rng.normal(scale=2, size=1000) > 0
    forest = RandomForestClassifier(30, max_depth=3, min_samples_leaf=50, max_features=None, random_state=0)
    outliers = np.repeat([[-9, 0], [-4, 0]], 500, axis=0)
    forest.fit(np.vstack([X[:1000], outliers]), np.append(y, outliers[:, 0] > -5))
    final = make_pipeline(FunctionTransformer(np.log), LogisticRegression())
    model = StackingClassifier([("forest", forest)], final, cv="prefit").fit(X[:1000], y)
    return model, ede.convert(model, X[1000:], tolerance=0.1), X[1000:2500]


@pytest.mark.parametrize("row", [0, 1300])
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_rejected_member_prediction_is_reported_with_its_row(stack, row):
    model, predictor, X = stack
    np.testing.assert_allclose(predictor.predict_proba(X), model.predict_proba(X))
    X = X.copy()
    X[row, 0] = -9
    with pytest.raises(ValueError, match="infinity"):
        model.predict(X)
    for predict in (
        predictor.predict_proba,
        predictor.decision_function,
        predictor.audit,
        lambda X: predictor.predict(X, exact=True),
        pickle.loads(pickle.dumps(predictor)).predict,  # a new guard audits the first rows
    ):
        with pytest.raises(ede.InputError, match=f"row {row}, the members' predictions"):
            predict(X)
    for predict_row in (predictor.predict_proba_one, lambda row: predictor.predict_one(row, exact=True)):
        predict_row(X[1])
        with pytest.raises(ede.InputError, match="the members' predictions"):
            predict_row(X[row])
