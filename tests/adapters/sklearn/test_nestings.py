"""Generated nestings of pipelines and meta-estimators match on a table with nulls and unseen levels."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble as ens
from sklearn import preprocessing as prep
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, KFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

from ede_adapters.sklearn.estimators import is_sklearn_at_least
from support.sklearn_cases import add_unseen_levels, assert_matches, generate_orders


class ModelGenerator:
    """Draws unfitted models for `class_count` classes, or regressors if that is 0."""

    def __init__(self, seed, class_count):
        self.rng, self.class_count = np.random.default_rng(seed), class_count

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def draw_encoder(self):
        categories = self.choose_option(
            prep.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            prep.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=30, sparse_output=False),
            prep.OrdinalEncoder(
                handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
            ),
            prep.TargetEncoder(
                target_type="continuous", cv=2 if not is_sklearn_at_least("1.9") else KFold(2)
            ),
        )
        scaler = self.choose_option(
            prep.StandardScaler(), prep.PowerTransformer(), prep.QuantileTransformer(n_quantiles=20)
        )
        numbers = make_pipeline(SimpleImputer(add_indicator=self.choose_option(False, True)), scaler)
        return make_column_transformer(
            (categories, self.choose_option(["city"], ["city", "floor"])), (numbers, ["price", "weight"])
        )

    def draw_base_model(self):
        boosting = {"n_estimators": 4, "max_depth": 3, "n_jobs": 1}
        if not self.class_count:
            forest = ens.ExtraTreesRegressor(3, max_depth=4, random_state=0)
            return self.choose_option(
                LGBMRegressor(verbose=-1, **boosting), XGBRegressor(**boosting), forest, Ridge()
            )
        return self.choose_option(
            LGBMClassifier(verbose=-1, **boosting),
            XGBClassifier(**boosting),
            ens.RandomForestClassifier(3, max_depth=4, random_state=0),
            ens.HistGradientBoostingClassifier(max_iter=4, max_depth=3),
            LogisticRegression(),
        )

    def draw_model(self, depth, *, is_encoded=False, has_margin=False):
        """has_margin: an outer one-versus-rest model needs margins that determine the probabilities."""
        if not is_encoded and (not depth or self.rng.random() < 0.4):
            inner = self.draw_model(depth, is_encoded=True, has_margin=has_margin)
            return make_pipeline(self.draw_encoder(), inner)
        if not depth:
            return self.draw_base_model()

        def draw_inner(*, has_margin=False):
            return self.draw_model(depth - 1, is_encoded=is_encoded, has_margin=has_margin)

        def draw_members():
            return [("first", draw_inner()), ("second", draw_inner())]

        weights, passthrough = (
            self.choose_option(None, [2, 0.7]),
            is_encoded and self.choose_option(False, True),
        )
        method = self.choose_option("sigmoid", "isotonic", *["temperature"] * is_sklearn_at_least("1.8"))
        step = self.choose_option(prep.MinMaxScaler(), SelectKBest(f_regression, k=2), PCA(2))
        if self.class_count:
            bagging = ens.BaggingClassifier
            makers = [
                lambda: CalibratedClassifierCV(draw_inner(), method=method, cv=2, ensemble=weights is None),
                lambda: ens.VotingClassifier(draw_members(), voting="soft", weights=weights),
                lambda: ens.StackingClassifier(
                    draw_members(), LogisticRegression(), cv=2, passthrough=passthrough
                ),
                lambda: OneVsRestClassifier(draw_inner(has_margin=True)),
            ]
        else:
            bagging = ens.BaggingRegressor
            makers = [
                lambda: ens.VotingRegressor(draw_members(), weights=weights),
                lambda: ens.StackingRegressor(draw_members(), cv=2, passthrough=passthrough),
                lambda: TransformedTargetRegressor(draw_inner(), transformer=prep.RobustScaler()),
            ]
        makers.append(lambda: GridSearchCV(draw_inner(has_margin=has_margin), {}, cv=2))
        if is_encoded:
            makers.append(lambda: make_pipeline(step, draw_inner(has_margin=has_margin)))
        if is_encoded and not has_margin:
            makers.append(
                lambda: bagging(draw_inner(), 2, bootstrap_features=True, bootstrap=False, random_state=0)
            )
        return self.choose_option(*makers)()


def check_generated_nesting(seed, tmp_path):
    class_count = (2, 3, 0)[seed % 3]
    table, labels = generate_orders(rows=400, seed=seed)
    y = labels.astype(int) + (class_count != 2) * (table["floor"] > 7)
    model = ModelGenerator(seed, class_count).draw_model(2)
    if class_count == 2 and seed % 2:
        model = FixedThresholdClassifier(model, threshold=0.437, pos_label=seed // 2 % 2)
    model.set_params(**{name: 0 for name in model.get_params() if name.endswith("random_state")})
    model.fit(table, y if class_count else y + 0.01 * table["floor"])
    assert_matches(model, add_unseen_levels(generate_orders(rows=300, seed=seed + 1)[0]), tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_generated_nesting_matches(seed, tmp_path):
    check_generated_nesting(seed, tmp_path)
