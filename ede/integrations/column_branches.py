"""Moves the unconvertible branches out of a fitted ColumnTransformer, so that the others can be converted."""

import copy
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from ede_converters.convert import read_source_model
from ede_core.errors import ModelError

type Steps = list[tuple[str, Any]]

# Each output becomes a column of a data frame, which is slow for thousands of them.
MAX_EXTRACTED_OUTPUTS = 256


class ExtractedBranches:
    """Runs the branches of `transformer` that are in `names`, and appends their outputs to a data frame."""

    def __init__(self, transformer: ColumnTransformer, names: Collection[str]) -> None:
        self._input_names = transformer.feature_names_in_
        self._branches, self.output_names = [], {}
        for name, branch, selection in transformer.transformers_:
            if name in names:
                outputs = transformer.output_indices_[name]
                self.output_names[name] = [f"ede output {i}" for i in range(outputs.start, outputs.stop)]
                columns = transformer.feature_names_in_[
                    transformer._transformer_to_input_indices[name]
                ].tolist()
                self._branches.append((name, branch, columns[0] if np.isscalar(selection) else columns))

    def transform(self, X: Any) -> Any:
        if not (hasattr(X, "iloc") or hasattr(X, "with_columns")):
            import pandas as pd

            X = X.to_pandas() if hasattr(X, "to_pandas") else pd.DataFrame(X, columns=self._input_names)
        outputs: dict[str, Any] = {}
        for name, branch, columns in self._branches:
            result = branch.transform(X[columns])
            if hasattr(result, "columns"):
                values = [result[column] for column in result.columns]
                values = [
                    series.array if hasattr(series, "array") else series.to_numpy() for series in values
                ]
            else:
                values = list(np.asarray(result.toarray() if hasattr(result, "toarray") else result).T)
            outputs.update(zip(self.output_names[name], values, strict=True))
        if hasattr(X, "with_columns"):
            return X.hstack(type(X)({name: np.asarray(values) for name, values in outputs.items()}))
        import pandas as pd

        return pd.concat([X, pd.DataFrame(outputs, index=X.index)], axis=1)


def extract_branches(steps: Steps) -> tuple[ExtractedBranches, Pipeline] | None:
    """Split `steps` into the unconvertible branches of the first and a convertible pipeline, if possible."""
    transformer = steps[0][1]
    is_on_frames = type(transformer) is ColumnTransformer and hasattr(transformer, "feature_names_in_")
    if not is_on_frames or transformer.sparse_output_:
        return None
    widths = {name: span.stop - span.start for name, span in transformer.output_indices_.items()}
    branch_names = [name for name, width in widths.items() if width]
    extracted = set(branch_names)
    if not _is_convertible(_rewrite_steps(steps, extracted)[1]):
        return None
    for name in branch_names:
        if _is_convertible(_rewrite_steps(steps, extracted - {name})[1]):
            extracted.remove(name)
    is_useful = 0 < len(extracted) < len(branch_names)
    if not is_useful or sum(widths[name] for name in extracted) > MAX_EXTRACTED_OUTPUTS:
        return None
    return _rewrite_steps(steps, extracted)


def _is_convertible(model: Any) -> bool:
    try:
        read_source_model(model)
    except ModelError:
        return False
    return True


def _rewrite_steps(steps: Steps, names: Collection[str]) -> tuple[ExtractedBranches, Pipeline]:
    """Replace each branch in `names` by a passthrough of the columns that hold its outputs."""
    (step_name, original), *rest = steps
    extracted, transformer = ExtractedBranches(original, names), copy.copy(original)
    columns, indices = list(original.feature_names_in_), dict(original._transformer_to_input_indices)
    transformer.transformers_ = []
    for name, branch, selection in original.transformers_:
        if name in names:
            branch, selection = FunctionTransformer(), extracted.output_names[name]
            indices[name] = list(range(len(columns), len(columns) + len(selection)))
            columns += selection
        transformer.transformers_.append((name, branch, selection))
    transformer._transformer_to_input_indices = indices
    transformer.feature_names_in_, transformer.n_features_in_ = np.array(columns, object), len(columns)
    if hasattr(rest[0][1], "feature_names_in_"):
        # The next step was fitted on a data frame, and checks its column names.
        get_names = partial(_get_input_names, rest[0][1])
        rest.insert(0, ("restore column names", FunctionTransformer(feature_names_out=get_names)))
    return extracted, Pipeline([(step_name, transformer), *rest])


def _get_input_names(step: Any, *_: Any) -> Any:
    return step.feature_names_in_
