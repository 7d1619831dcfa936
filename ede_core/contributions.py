"""What a model's SHAP values explain, and the slow reference that defines them."""

from dataclasses import replace
from math import comb
from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.errors import ModelError
from ede_core.head import Head
from ede_core.names import format_list
from ede_core.protocol import StageSequence
from ede_core.trees import Trees

_USE_AGNOSTIC_EXPLAINER = (
    "pass the predictor to a model-agnostic explainer, such as shap.PermutationExplainer."
)


class ScaledTrees(NamedTuple):
    """Trees whose totals, times `scale`, are added to the outputs from `first_output` on."""

    trees: Trees
    leaf_covers: Array
    scale: float
    first_output: int

    def get_players(self, splits: slice) -> Array:
        """Return the Shapley player of each of `splits`: the feature that the fitted model tests there."""
        features, original = self.trees.feature[splits].astype(np.int64), self.trees.original_feature
        return (
            features
            if original is None
            else features + original[splits].astype(np.int64) * self.trees.schema.n_features
        )


class ExplainedMargin(NamedTuple):
    """The function that contributions sum to: `base` plus the scaled totals of `members`.

    It is the margin of a plain model, and the weighted sum of the members' margins of a composite.

    base: (outputs,) float64.
    feature_columns: (features,) the input column that each used feature is computed from.
    """

    members: tuple[ScaledTrees, ...]
    base: Array
    feature_columns: Array
    column_count: int


def build_explained_margin(sequence: StageSequence) -> ExplainedMargin:
    """Return what the contributions of `sequence` sum to. Raises `ModelError` if they are not defined."""
    weighted_trees = _list_weighted_trees(sequence)
    schema, members = sequence.schema, []
    base = np.zeros(max(first + trees.head.n_outputs for trees, _, first in weighted_trees))
    for trees, weight, first_output in weighted_trees:
        if trees.linear_leaves is not None:
            raise ModelError(
                f"contributions are not defined for linear leaves or linear models. Train with constant "
                f"leaves, or {_USE_AGNOSTIC_EXPLAINER}"
            )
        for feature in trees.used_features.tolist():
            if len(columns := sorted(schema.feature_columns[feature])) > 1:
                names = [schema.names[index] for index in columns] if schema.names else columns
                raise ModelError(
                    f"contributions to input columns are not defined, because the trees split on a feature "
                    f"that combines the columns {format_list(names)}, as PCA does. Convert the model "
                    f"without that step to explain its own features, or {_USE_AGNOSTIC_EXPLAINER}"
                )
        if trees.leaf_covers is None:
            raise ModelError(
                "contributions need node covers, and this model has none. A version 1 .ede file does not "
                "store them: convert the original model again. Otherwise the source model lacks training "
                "counts, or its adapter does not pass `cover` to TreeBuilder.add_tree."
            )
        head = trees.head
        members.append(ScaledTrees(trees, trees.leaf_covers, weight / head.divisor, first_output))
        base[first_output : first_output + head.n_outputs] += weight * _compute_base_margin(head)
    feature_columns = np.array([min(columns, default=0) for columns in schema.feature_columns])
    return ExplainedMargin(tuple(members), base, feature_columns, len(schema.columns))


def _compute_base_margin(head: Head) -> Array:
    return np.array(head.base) / head.divisor + (head.offset or 0.0)


def _list_weighted_trees(sequence: StageSequence) -> list[tuple[Trees, float, int]]:
    """Return each member as (trees that read the features of `sequence`, weight, first output)."""
    if isinstance(sequence, Trees):
        return [(sequence, 1.0, 0)]
    if not isinstance(sequence, Composite) or not sequence.has_only_trees:
        raise ModelError(
            f"contributions are defined for trees only, and this model has other stages. Instead, "
            f"{_USE_AGNOSTIC_EXPLAINER}"
        )
    if sequence.combiner not in ("mean", "concatenation"):
        description = "hard vote" if sequence.combiner == "vote" else "stack"
        raise ModelError(
            f"contributions are not defined for a {description}, whose result is not a weighted mean of its "
            f"members. Convert and explain each member separately, or {_USE_AGNOSTIC_EXPLAINER}"
        )
    members = sequence.pooled_members
    if sequence.combiner != "mean" or len({trees.head.n_outputs for trees in members}) > 1:
        members = tuple(map(_reduce_binary_outputs, members))
    return [
        (trees, member.weight, member.first_output)
        for trees, member in zip(members, sequence.members, strict=True)
    ]


def _reduce_binary_outputs(trees: Trees) -> Trees:
    """Give a binary classifier with two outputs one: the log-odds under softmax, or else the second."""
    head = trees.head
    if (head.n_classes, head.n_outputs) != (2, 2):
        return trees
    contrast = np.array([-1.0 if head.link == "softmax" else 0.0, 1.0]) / head.divisor
    outputs = trees.first_output[trees.tree_of_leaf, None] + np.arange(trees.width)
    return replace(
        trees,
        head=Head((float(_compute_base_margin(head) @ contrast * head.divisor),)),
        first_output=np.zeros_like(trees.first_output),
        leaf_values=(trees.leaf_values * contrast[outputs]).sum(axis=1, keepdims=True),
    )


def compute_reference_contributions(margin: ExplainedMargin, features: Array) -> Array:
    """Return the (rows, outputs, columns + 1) path-dependent SHAP values, from their definition.

    Given a set S of known features, a tree's expected value follows the row at splits on a feature in S, and
    averages the children by cover at the others. So a leaf's probability is a product with one factor for
    each feature on its path: whether the row meets its conditions if it is in S, or else its cover fraction.
    A feature's Shapley value is the weighted mean, over the sets S without it, of the effect of adding it.
    """
    contributions = np.zeros((len(features), len(margin.base), margin.column_count + 1))
    contributions[:, :, -1] = margin.base
    for member in margin.members:
        trees = member.trees
        for tree in range(trees.n_stages):
            first_output = member.first_output + trees.first_output[tree]
            outputs = contributions[:, first_output : first_output + trees.width]
            for leaf, factors in _list_leaf_factors(member, tree, features):
                value = member.scale * trees.leaf_values[leaf]
                outputs[:, :, -1] += value * np.prod([factor.if_unknown for factor in factors.values()])
                for player, factor in factors.items():
                    others = [factors[other] for other in factors if other != player]
                    effect = (factor.if_known - factor.if_unknown) * _average_over_subsets(others)
                    outputs[:, :, margin.feature_columns[factor.feature]] += effect[:, None] * value
    return contributions


class _Factor(NamedTuple):
    """One feature's factor in a leaf's probability. `if_known` is 0 or 1 for each row."""

    feature: int
    if_known: Array
    if_unknown: float


def _average_over_subsets(factors: list[_Factor]) -> Array:
    """Return the product of `factors`, averaged over the subsets that are known, with Shapley's weights."""
    sums_by_size = np.zeros((len(factors) + 1, 1))
    sums_by_size[0] = 1
    for factor in factors:
        sums_by_size = sums_by_size * factor.if_unknown + np.roll(sums_by_size, 1, axis=0) * factor.if_known
    weights = [1 / ((len(factors) + 1) * comb(len(factors), size)) for size in range(len(factors) + 1)]
    return weights @ sums_by_size


def _list_leaf_factors(
    member: ScaledTrees, tree: int, features: Array
) -> list[tuple[int, dict[int, _Factor]]]:
    """Return each leaf of one tree, as an index into `leaf_values`, with its factors by player."""
    trees = member.trees
    first_split, stop_split = trees.split_starts[tree : tree + 2]
    first_leaf, split_count = trees.leaf_starts[tree], stop_split - first_split
    covers = {~leaf: member.leaf_covers[first_leaf + leaf] for leaf in range(split_count + 1)}
    for node in reversed(range(split_count)):
        covers[node] = sum(covers[child] for child in trees.children[first_split + node])

    players = member.get_players(slice(first_split, stop_split))
    leaves, pending = [], [(0 if split_count else ~0, dict[int, _Factor]())]
    while pending:
        node, factors = pending.pop()
        if node < 0:
            leaves.append((first_leaf + ~node, factors))
            continue
        split = first_split + node
        feature, player = int(trees.feature[split]), int(players[node])
        goes_left = trees.goes_left(np.full(len(features), split), features[:, feature].astype(np.float64))
        before = factors.get(player, _Factor(feature, np.ones(len(features)), 1.0))
        for child, reaches_child in zip(trees.children[split], (goes_left, ~goes_left), strict=True):
            fraction = covers[child] / covers[node] if covers[node] else 0.5
            after = _Factor(feature, before.if_known * reaches_child, before.if_unknown * fraction)
            pending.append((child, factors | {player: after}))
    return leaves
