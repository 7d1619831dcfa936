"""The reader for bagging of any members, including imbalanced-learn's subclasses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ede_adapters.sklearn.composites.members import (
    AddedMember,
    add_members,
    build_composite_reading,
    scatter_slots,
)
from ede_adapters.sklearn.estimators import (
    get_classes,
    get_column_names,
    get_sklearn_class_name,
    require_no_overrides,
)
from ede_adapters.sklearn.forests import is_tree, read_bagged_trees
from ede_core import Column, Composite, CompositeBuilder, Head, Reading, Slots, require


def read_bagging(model: Any) -> Reading:
    # Unlike a forest, bagging uses n_estimators even if that was changed after fitting.
    estimators = [_remove_samplers(estimator) for estimator in model.estimators_[: model.n_estimators]]
    subsets = model.estimators_features_[: model.n_estimators]
    if all(map(is_tree, estimators)):
        return read_bagged_trees(model, estimators, subsets)

    builder, classes, names = CompositeBuilder(), get_classes(model), get_column_names(model)
    members = add_members(
        builder,
        model,
        estimators,
        transform=lambda index, sequence: _read_column_subset(sequence, subsets[index].tolist(), names),
    )

    def add_mean(vectors: list[Slots]) -> Slots:
        return builder.apply(
            "divide", builder.add_weighted_sum(vectors, [1.0] * len(vectors)), model.n_estimators
        )

    mean = add_mean(
        [_add_class_fractions(m, len(classes)) if classes else m.add_predictions() for m in members]
    )
    decisions: Slots = ()
    if hasattr(model, "decision_function"):
        require(
            len({len(member.get_decisions()) for member in members}) == 1,
            "a member of this BaggingClassifier was not fitted on every class. Increase max_samples.",
        )
        decisions = add_mean([member.get_decisions() for member in members])
    is_vote = classes and not hasattr(estimators[0], "predict_proba")
    head = Head((0.0,) * len(mean), classes=classes)
    composite = builder.build(mean, head, "vote" if is_vote else "mean", decisions=decisions)
    return build_composite_reading(model, composite, members)


def _remove_samplers(estimator: Any) -> Any:
    """imbalanced-learn puts each member in a pipeline behind a sampler, which acts only in `fit`."""
    if get_sklearn_class_name(estimator) != "Pipeline":
        return estimator
    *steps, final = (step for _, step in estimator.steps)
    if not all(hasattr(step, "fit_resample") for step in steps):
        return estimator
    if not type(estimator).__module__.startswith("imblearn."):
        require_no_overrides(estimator)
    return final


def _add_class_fractions(member: AddedMember, class_count: int) -> Slots:
    if not hasattr(member.estimator, "predict_proba"):
        return member.add_votes(class_count)
    class_indices = member.estimator.classes_.tolist()
    return scatter_slots(member.builder, member.add_probabilities(), class_indices, class_count)


def _read_column_subset(sequence: Any, subset: Sequence[int], names: Sequence[str | None]) -> Any:
    """Convert a model of `X[:, subset]` into a model of `X`, whose columns are `names`."""
    if isinstance(sequence, Composite):
        return sequence.map_members(lambda member: _read_column_subset(member, subset, names))
    schema, columns = sequence.schema, dict[int, Column]()
    for source in schema.source_columns:
        column = replace(schema.columns[source], name=names[subset[source]])
        require(
            columns.setdefault(subset[source], column) == column,
            f"a bagged member encodes two copies of column {subset[source]} differently. "
            "Fit with bootstrap_features=False.",
        )
    # Bagging converts a table to one array, so all columns decide the dtype that a member computes in.
    all_columns = (tuple(range(len(names))),)
    schema = replace(
        schema,
        columns=tuple(columns.get(index, Column(name)) for index, name in enumerate(names)),
        sources=tuple(subset[source] for source in schema.source_columns),
        steps=tuple(replace(step, typed_by=all_columns) if step.typed_by else step for step in schema.steps),
        arrays_hold_codes=False,
    )
    return replace(sequence, schema=schema)


READERS = dict.fromkeys(("BaggingClassifier", "BaggingRegressor"), read_bagging)
