"""The reader for `IsolationForest`."""

from typing import Any

import numpy as np

from ede_adapters._anomaly import build_isolation_forest
from ede_adapters.sklearn.estimators import build_input_columns, build_reading
from ede_adapters.sklearn.forests import require_trees
from ede_adapters.sklearn.nodes import add_tree
from ede_core import Head, Reading, Schema, TreeBuilder


def read_isolation_forest(model: Any) -> Reading:
    from sklearn.ensemble._iforest import _average_path_length

    require_trees(model, model.estimators_)
    schema = Schema(build_input_columns(model, {}, allow_missing=True, allow_infinite=True), "float32")
    divisor = len(model.estimators_) * float(_average_path_length([model._max_samples])[0])
    # Trees that were fitted on one row have no expected depth, and scikit-learn takes the ratio to be 1.
    builder = TreeBuilder(schema, Head((0.0,), divisor=divisor) if divisor else Head((1.0,)))
    for tree, columns, depths, remaining_depths in zip(
        model.estimators_,
        model.estimators_features_,
        model._decision_path_lengths,
        model._average_path_length_per_tree,
        strict=True,
    ):
        path_lengths = depths + remaining_depths - 1.0 if divisor else np.zeros(len(depths))
        is_subset = model._max_features != model.n_features_in_
        add_tree(builder, schema, tree, path_lengths, columns=columns if is_subset else None)
    return build_reading(model, build_isolation_forest(builder.build(), float(model.offset_)))


READERS = {"IsolationForest": read_isolation_forest}
