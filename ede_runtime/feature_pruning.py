"""Removes the features that no tree splits on. A plan for the original model also fits the pruned one."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.protocol import StageSequence
from ede_core.schema import Column, Schema
from ede_core.trees import Trees


class PrunedSequence(NamedTuple):
    """used: the index in the original sequence of each feature of `sequence`."""

    sequence: StageSequence
    used: Array


def prune_features(sequence: StageSequence) -> PrunedSequence:
    """Return a sequence whose input is the used subset of the features that the original schema produces."""
    features = np.arange(sequence.schema.n_features)
    if isinstance(sequence, Trees) and 0 < len(used := sequence.used_features) < len(features):
        schema = Schema((Column(),) * len(used), sequence.schema.precision)
        return PrunedSequence(sequence.remap_features(schema, np.searchsorted(used, features)), used)
    return PrunedSequence(sequence, features)


def prune_columns(sequence: StageSequence) -> PrunedSequence | None:
    """Return a sequence whose input is the used subset of the input columns.

    The other columns of a wide sparse matrix then need not be densified. Returns None if the schema
    transforms columns, or if more than half of them are used.
    """
    schema, (pruned, used) = sequence.schema, prune_features(sequence)
    if (
        schema.steps
        or schema.sources is not None
        or schema.selected is not None
        or 2 * len(used) > schema.n_features
    ):
        return None
    assert isinstance(pruned, Trees)
    missing = tuple(
        replace(missing_range, features=tuple(np.flatnonzero(np.isin(used, missing_range.features)).tolist()))
        for missing_range in schema.missing
    )
    # Unnamed columns are named by their original index, which error messages then report.
    columns = tuple(replace(schema.columns[i], name=schema.columns[i].name or str(i)) for i in used.tolist())
    return PrunedSequence(replace(pruned, schema=replace(schema, columns=columns, missing=missing)), used)


def is_matching_sparse_matrix(sequence: StageSequence, X: Any) -> bool:
    """Return whether `X` is a sparse matrix with the model's number of input columns."""
    return hasattr(type(X), "tocsr") and X.shape[1:] == (len(sequence.schema.columns),)
