"""Removes the parts of an unfolded tree that cannot affect a prediction."""

from typing import NamedTuple

import numpy as np

from ede_catboost.conditions import Conditions
from ede_core import Array


class Nodes(NamedTuple):
    """One tree, with an entry per node. `left` and `condition` are -1 at a leaf."""

    left: Array
    right: Array
    condition: Array
    value: Array
    cover: Array


class TreePruner:
    """Removes branches that contradict the path above them, and splits whose two leaves are equal.

    A set of values of one feature is a bit mask: of its codes, or of the intervals between its thresholds.
    NaN needs no bit, since it takes the same side at every split on a feature.
    """

    def __init__(self, conditions: Conditions) -> None:
        self._features, self._left_masks, self._right_masks = conditions.feature.tolist(), [], []
        for index, feature in enumerate(self._features):
            if conditions.is_categorical[index]:
                left_mask = sum(1 << code for code in conditions.left_codes[index])
                right_mask = ~left_mask & (1 << conditions.code_counts[feature]) - 1
            else:
                thresholds = conditions.threshold[conditions.feature == feature]
                left_mask = (2 << int((thresholds < conditions.threshold[index]).sum())) - 1
                right_mask = ~left_mask
            self._left_masks.append(left_mask)
            self._right_masks.append(right_mask)

    def prune_tree(self, nodes: Nodes) -> Nodes:
        left, right, condition, value, cover = (array.tolist() for array in nodes)

        def prune_subtree(node: int, masks: dict[int, int]) -> int:
            """Return the node that replaces `node`. `masks` holds the values that can reach it."""
            if left[node] < 0:
                return node
            feature = self._features[condition[node]]
            left_mask = masks.get(feature, -1) & self._left_masks[condition[node]]
            right_mask = masks.get(feature, -1) & self._right_masks[condition[node]]
            if not left_mask or not right_mask:
                return prune_subtree(left[node] if left_mask else right[node], masks)
            first = left[node] = prune_subtree(left[node], masks | {feature: left_mask})
            second = right[node] = prune_subtree(right[node], masks | {feature: right_mask})
            cover[node] = cover[first] + cover[second]
            if left[first] < 0 and left[second] < 0 and value[first] == value[second]:
                left[node], condition[node], value[node] = -1, -1, value[first]
            return node

        root = prune_subtree(0, {})
        arrays = [np.array(values) for values in (left, right, condition, value, cover)]
        for array in arrays:
            array[0] = array[root]  # TreeBuilder drops the nodes that are now unreachable
        return Nodes(*arrays)
