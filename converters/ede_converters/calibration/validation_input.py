"""Converts the user's validation rows and labels to a `ValidationSet`."""

from typing import Any

import numpy as np

from ede_converters.calibration.calibration import CalibrationConfig
from ede_converters.calibration.leakage import refuse_training_rows
from ede_converters.calibration.validation import ValidationSet
from ede_core.arrays import Array
from ede_core.binomial import count_required_rows
from ede_core.errors import InputError
from ede_core.head import Head
from ede_core.names import format_list
from ede_core.plan import Plan
from ede_core.protocol import StageSequence
from ede_core.stoppers import Progress
from ede_engine import build_engine, compile_stages
from ede_runtime.feature_pruning import is_matching_sparse_matrix, prune_columns, prune_features
from ede_runtime.inputs.matrices import convert_to_csr
from ede_runtime.inputs.rows import InputBatch

CHUNK_VALUES = 1 << 21
# A set with more values than MAX_CELLS and more rows than ALWAYS_KEPT is subsampled, to bound memory.
MAX_CELLS, ALWAYS_KEPT = 50_000_000, 20_000


def read_validation_set(
    sequence: StageSequence, X: Any, y: Any, config: CalibrationConfig, progress: Progress, groups: Any = None
) -> tuple[StageSequence, ValidationSet]:
    """Return a sequence without unused features, and its validation set. Its plans also fit `sequence`."""
    if is_matching_sparse_matrix(sequence, X) and (pruned := prune_columns(sequence)):
        sequence, X = pruned.sequence, convert_to_csr(X)[:, pruned.used]
    rows = InputBatch(sequence.schema, X)
    if not len(rows):
        raise InputError("the validation set has no rows. Pass some, or leave it out for exact predictions.")
    labels = None if y is None else _encode_labels(sequence.head, y, len(rows))
    group_ids = None if groups is None else _encode_groups(groups, len(rows))
    # Unused features would waste memory and make duplicate rows look distinct.
    pruned_sequence, used_features = prune_features(sequence)
    chunk_size = max(1, CHUNK_VALUES // max(len(sequence.schema.columns), sequence.schema.n_features))
    starts = range(0, len(rows), chunk_size)

    engine, exact = build_engine(pruned_sequence, Plan.exact(pruned_sequence)), np.empty(len(rows), np.intp)
    for start in starts:
        progress("Scoring", start, len(rows))
        features = rows.read_features(start, start + chunk_size).take(used_features, axis=1)
        exact[start : start + chunk_size] = engine.predict_classes(features, exact=True).decisions
    progress("Scoring", len(rows), len(rows))
    del engine  # Its layouts are as large as the model.

    is_sampled = _sample_rows(exact, max(ALWAYS_KEPT, MAX_CELLS // len(used_features)), config)
    chunks = [
        rows.read_features(start, start + chunk_size)[
            np.ix_(is_sampled[start : start + chunk_size], used_features)
        ]
        for start in starts
    ]
    validation = ValidationSet(
        np.concatenate(chunks),
        exact[is_sampled],
        *(None if values is None else values[is_sampled] for values in (labels, group_ids)),
    )
    pruned_sequence = compile_stages(pruned_sequence)
    if config.guarantee is not None and not config.lossless:
        refuse_training_rows(pruned_sequence, validation.features)
    return pruned_sequence, validation


def _sample_rows(exact: Array, max_rows: int, config: CalibrationConfig) -> Array:
    """Return a (rows,) mask of about `max_rows` rows, which keeps enough rows of a rare class for its
    test.
    """
    shuffled, is_sampled = (
        np.random.default_rng(config.seed).permutation(len(exact)),
        np.zeros(len(exact), bool),
    )
    is_sampled[shuffled[:max_rows]] = True
    if config.guarantee == "per-class" and not config.lossless and not is_sampled.all():
        for class_index in np.unique(exact):
            is_sampled[
                shuffled[exact[shuffled] == class_index][
                    : 4 * count_required_rows(config.tolerance, config.confidence)
                ]
            ] = True
    return is_sampled


def _encode_groups(groups: Any, row_count: int) -> Array:
    """Return an integer for each group id. All missing ids form one group."""
    ids = np.asarray(groups.to_list() if hasattr(groups, "to_list") else groups, object)
    if ids.shape not in ((row_count,), (row_count, 1)):
        raise InputError(
            f"groups must hold one id for each of the {row_count:,} rows, but its shape is {ids.shape}. "
            "Pass the ids themselves, not a column name."
        )
    # Text sorts whatever the types of the ids, and sorted ids do not depend on the row order.
    return np.unique(ids.reshape(row_count).astype(np.dtypes.StringDType()), return_inverse=True)[1]


def _encode_labels(head: Head, y: Any, row_count: int) -> Array:
    values = np.asarray(y, object)
    if values.shape not in ((row_count,), (row_count, 1)):
        raise InputError(
            f"y must hold one label for each of the {row_count:,} rows, but its shape is {values.shape}."
        )
    labels = values.reshape(row_count).tolist()
    index_of_label = {
        label: index for label in set(labels) if (index := head.find_class_index(label)) is not None
    }
    class_indices = np.array([index_of_label.get(label, -1) for label in labels])
    if len(unknown := np.flatnonzero(class_indices < 0)):
        raise InputError(
            f"y holds {labels[unknown[0]]!r} in row {unknown[0]}, but the model's classes are "
            f"{format_list(head.printable_classes)}. Use those labels."
        )
    return class_indices
