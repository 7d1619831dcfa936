"""Small fitted models for the conformance suite."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ede_core import Sample

_TRAINING_ROW_COUNT = 600
_COLOURS = np.array(["red", "amber", "green", "blue", "grey", "pink"], object)


def generate_samples() -> Iterator[Sample]:
    from sklearn import ensemble
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.model_selection import FixedThresholdClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import (
        KBinsDiscretizer,
        OneHotEncoder,
        PowerTransformer,
        QuantileTransformer,
        StandardScaler,
        TargetEncoder,
    )
    from sklearn.svm import SVC, NuSVC
    from sklearn.tree import DecisionTreeClassifier

    def make_sample(name: str, model: Any, **data_options: Any) -> Sample:
        return Sample(name, partial(_fit_on_generated_rows, model, **data_options))

    forest = partial(ensemble.RandomForestClassifier, 12, max_depth=6, random_state=0)
    boosting = partial(ensemble.GradientBoostingClassifier, n_estimators=12, random_state=0)
    histogram = partial(ensemble.HistGradientBoostingClassifier, max_iter=12, max_leaf_nodes=8)
    tree = partial(DecisionTreeClassifier, max_depth=4, random_state=0)

    yield make_sample("single tree", tree(), class_count=3)
    yield make_sample("forest with missing values", forest(), with_missing=True)
    yield make_sample(
        "extra trees with tied votes", ensemble.ExtraTreesClassifier(6, random_state=0), class_count=3
    )
    yield make_sample(
        "forest regressor", ensemble.RandomForestRegressor(6, max_depth=5, random_state=0), class_count=0
    )
    yield make_sample("bagging", ensemble.BaggingClassifier(tree(), 8, max_features=3, random_state=0))
    yield make_sample("AdaBoost stumps", ensemble.AdaBoostClassifier(n_estimators=20, random_state=0))
    yield make_sample("gradient boosting", boosting(), class_count=3)
    yield make_sample("histogram boosting with categories", histogram(), with_missing=True, as_frame=True)
    yield make_sample("moved threshold", FixedThresholdClassifier(boosting(), threshold=0.3))
    preprocessor = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["colour"]),
        remainder=make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
    )
    yield make_sample("pipeline", make_pipeline(preprocessor, boosting()), with_missing=True, as_frame=True)
    preprocessor = make_column_transformer(
        (TargetEncoder(), ["colour"]),
        (KBinsDiscretizer(4, encode="ordinal", strategy="uniform"), ["a"]),
        (PowerTransformer(), ["a", "b"]),
        remainder=QuantileTransformer(n_quantiles=50),
    )
    yield make_sample("encoded and transformed", make_pipeline(preprocessor, boosting()), as_frame=True)
    yield make_sample("scaled RBF SVM", make_pipeline(StandardScaler(), SVC(C=10)))
    yield make_sample("polynomial SVM", NuSVC(nu=0.3, kernel="poly", coef0=1))
    if "categorical_features" in forest().get_params():
        yield make_sample("forest with categories", forest(categorical_features=["colour"]), as_frame=True)
    for name, model, data_options in _generate_composites():
        yield make_sample(name, model, **data_options)


def _generate_composites() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield the name, the unfitted model and the data options of each linear or composite sample."""
    from sklearn import ensemble
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.multioutput import MultiOutputRegressor
    from sklearn.preprocessing import PowerTransformer

    boosting = ensemble.GradientBoostingClassifier(n_estimators=6, random_state=0)
    regressor = ensemble.GradientBoostingRegressor(n_estimators=6, random_state=0)
    forest = ensemble.RandomForestClassifier(5, max_depth=4, random_state=0)
    members = [("boosting", boosting), ("forest", forest), ("linear", LogisticRegression())]
    models = {
        "logistic regression": (LogisticRegression(), 3, 1),
        "isotonic calibration": (CalibratedClassifierCV(boosting, method="isotonic", cv=2), 2, 1),
        "multiclass sigmoid calibration": (CalibratedClassifierCV(forest, cv=2), 3, 1),
        "soft voting": (ensemble.VotingClassifier(members, voting="soft", weights=[3, 2, 1]), 2, 1),
        "hard voting": (ensemble.VotingClassifier(members), 3, 1),
        "stacking": (ensemble.StackingClassifier(members, cv=2, passthrough=True), 2, 1),
        "bagged boosting": (ensemble.BaggingClassifier(boosting, 3, max_features=3, random_state=0), 2, 1),
        "one versus rest": (OneVsRestClassifier(boosting), 3, 1),
        "multi-label": (OneVsRestClassifier(boosting), 2, 3),
        "several targets": (MultiOutputRegressor(regressor), 0, 2),
        "voting regressor": (ensemble.VotingRegressor([("trees", regressor), ("linear", Ridge())]), 0, 1),
        "transformed target": (TransformedTargetRegressor(regressor, transformer=PowerTransformer()), 0, 1),
        "isolation forest": (
            ensemble.IsolationForest(n_estimators=12, contamination=0.3, random_state=0),
            0,
            1,
        ),
    }
    for name, (model, class_count, target_count) in models.items():
        yield name, model, {"class_count": class_count, "target_count": target_count}


def _fit_on_generated_rows(
    model: Any,
    *,
    class_count: int = 2,
    target_count: int = 1,
    with_missing: bool = False,
    as_frame: bool = False,
) -> tuple[Any, Any]:
    """Return the fitted `model` and held-out rows. `class_count=0` gives a regression target."""
    rng = np.random.default_rng(0)
    X: Any = rng.normal(size=(_TRAINING_ROW_COUNT + 1500, 4))
    colour = rng.integers(len(_COLOURS), size=len(X))
    y = X @ [1.0, -0.7, 0.5, 0.0] + as_frame * (colour % 2) + rng.normal(scale=0.5, size=len(X))
    if target_count > 1:
        y = y[:, None] + X[:, :target_count]
    if class_count:
        y = np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count))
    if with_missing:
        X[rng.random(X.shape) < 0.1] = np.nan
    if as_frame:
        import pandas as pd

        X = pd.DataFrame(X, columns=list("abcd")).assign(colour=pd.Categorical(_COLOURS[colour]))
    return model.fit(X[:_TRAINING_ROW_COUNT], y[:_TRAINING_ROW_COUNT]), X[_TRAINING_ROW_COUNT:]
