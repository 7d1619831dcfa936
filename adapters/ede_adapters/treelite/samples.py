"""Small Treelite models for the conformance suite."""

from functools import partial
from typing import Any

import numpy as np

from ede_adapters._boosters import make_sample_data
from ede_core import Sample


def _build_imported_sample(class_name: str, class_count: int) -> tuple[Any, Any]:
    import treelite
    from sklearn import ensemble

    X, y, X_test = make_sample_data(class_count)
    model = getattr(ensemble, class_name)(n_estimators=12, max_depth=3, random_state=0)
    return treelite.sklearn.import_model(model.fit(X, y)), X_test


def _build_isolation_forest_sample() -> tuple[Any, Any]:
    import treelite
    from sklearn.ensemble import IsolationForest

    X, _, X_test = make_sample_data()
    model = IsolationForest(n_estimators=12, max_samples=32, random_state=0).fit(X)
    return treelite.sklearn.import_model(model), X_test


def _build_model_builder_sample() -> tuple[Any, Any]:
    from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

    rng, split_types = np.random.default_rng(0), ["<", "<=", ">", ">=", "==", "left", "right"] * 2
    builder = ModelBuilder(
        threshold_type="float32",
        leaf_output_type="float32",
        metadata=Metadata(5, "kBinaryClf", False, 1, [1], (1, 1)),
        tree_annotation=TreeAnnotation(len(split_types), [0] * len(split_types), [0] * len(split_types)),
        postprocessor=PostProcessorFunc("sigmoid", sigmoid_alpha=0.5),
        base_scores=[0.25],
    )
    for index, split_type in enumerate(split_types):
        children: dict[str, Any] = {"default_left": index % 2 == 0, "left_child_key": 1, "right_child_key": 2}
        builder.start_tree()
        builder.start_node(0)
        if split_type in ("left", "right"):
            codes = rng.permutation(40)[:15].tolist()
            builder.categorical_test(
                4, category_list=codes, category_list_right_child=split_type == "right", **children
            )
        else:
            builder.numerical_test(index % 4, round(rng.normal(0, 0.5), 1), opname=split_type, **children)
        builder.end_node()
        for key, sign in ((1, 1), (2, -1)):
            builder.start_node(key)
            builder.leaf(sign * (-1) ** index * rng.uniform(0.2, 1))
            builder.end_node()
        builder.end_tree()
    return builder.commit(), make_sample_data(missing=np.nan)[2].round(1)


SAMPLES = (
    Sample("every split type in float32", _build_model_builder_sample),
    Sample("boosted binary", partial(_build_imported_sample, "GradientBoostingClassifier", 2)),
    Sample("boosted multiclass", partial(_build_imported_sample, "GradientBoostingClassifier", 3)),
    Sample("averaged vector leaves", partial(_build_imported_sample, "RandomForestClassifier", 3)),
    Sample("isolation forest", _build_isolation_forest_sample),
    Sample("averaged regressor", partial(_build_imported_sample, "RandomForestRegressor", 6)),
)
