"""imbalanced-learn's ensembles, which subclass scikit-learn's, match from a skops file."""

import pytest
import skops.io
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.ensemble import AdaBoostClassifier
from sklearn.tree import DecisionTreeClassifier

from ede_converters.model_loading import load_model_file
from support.sklearn_cases import assert_matches, generate_numeric_data

balanced = pytest.importorskip("imblearn.ensemble")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        balanced.BalancedBaggingClassifier(n_estimators=4),
        balanced.BalancedBaggingClassifier(LGBMClassifier(n_estimators=4, verbose=-1), 3, max_features=3),
        balanced.EasyEnsembleClassifier(2, AdaBoostClassifier(n_estimators=5)),
        balanced.BalancedRandomForestClassifier(4),
        balanced.RUSBoostClassifier(DecisionTreeClassifier(max_depth=2), n_estimators=4),
    ],
    ids=lambda model: type(model).__name__,
)
def test_balanced_ensembles_match(model, classes, tmp_path):
    X, y = generate_numeric_data(6)
    path = tmp_path / "model.skops"
    skops.io.dump(clone(model).set_params(random_state=0).fit(X, y.clip(max=classes - 1)), path)
    assert_matches(load_model_file(path, trust_pickle=False), generate_numeric_data(seed=1)[0], tmp_path)
