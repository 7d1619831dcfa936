"""Rewrites every split's condition as a comparison of a rank with a cyclic int32 interval."""

from itertools import pairwise
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.trees import Trees
from ede_engine.contributions.structs import MISSING_RANK


def accumulate_starts(lengths: Any) -> Array:
    """Return the start of each of the consecutive ranges with these lengths, then the end of the last."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


class ConditionRanker:
    """Collects the sorted thresholds or codes of each used feature, and a bitset for each category set."""

    def __init__(self) -> None:
        self._features: list[int] = []
        self._is_categorical: list[bool] = []
        self._edges: list[Array] = []
        self._set_rank_indices: list[int] = []
        self._bitsets: list[tuple[int, Array]] = []

    def add_trees(self, trees: Trees) -> tuple[Array, Array]:
        """Return, by split, the index of the rank that it tests and the last rank that goes left.

        Category set s has the index ~s until `resolve_rank_indices`.
        """
        rank_indices, last_left_ranks = np.zeros((2, len(trees.feature)), np.int32)
        keys = 2 * trees.feature + (trees.code_set >= 0)
        order = np.argsort(keys, kind="stable")
        unique_keys, counts = np.unique(keys, return_counts=True)
        for key, (start, stop) in zip(unique_keys.tolist(), pairwise(accumulate_starts(counts)), strict=True):
            splits, rank_index = order[start:stop], len(self._features)
            if key % 2:
                set_indices, inverse = np.unique(trees.code_set[splits], return_inverse=True)
                sets = [trees.set_codes[trees.set_starts[i] : trees.set_starts[i + 1]] for i in set_indices]
                codes = np.unique(np.concatenate([[0], *sets]))
                rank_indices[splits] = ~(len(self._bitsets) + inverse)
                edges = np.concatenate([trees.lowest_code, codes])
                self._set_rank_indices += [rank_index] * len(sets)
                self._bitsets += [_pack_bitset(np.searchsorted(codes, set_codes)) for set_codes in sets]
            else:
                edges, last_left_ranks[splits] = np.unique(trees.threshold[splits], return_inverse=True)
                rank_indices[splits] = rank_index
            self._features.append(key // 2)
            self._is_categorical.append(bool(key % 2))
            self._edges.append(edges)
        return rank_indices, last_left_ranks

    def resolve_rank_indices(self, rank_indices: Array) -> Array:
        """Number the category sets after all ranked features."""
        return np.where(rank_indices < 0, len(self._features) + ~rank_indices, rank_indices).view(np.uint32)

    def build_fields(self) -> dict[str, Array]:
        """Return the ContributionLayout fields that define the ranks."""
        return {
            "ranked_features": np.array(self._features, np.int64),
            "is_categorical": np.array(self._is_categorical, np.uint8),
            "edge_starts": accumulate_starts([len(edges) for edges in self._edges]),
            "edges": np.concatenate([np.empty(0), *self._edges]),
            "set_rank_indices": np.array(self._set_rank_indices, np.int64),
            "set_first_words": np.array([first_word for first_word, _ in self._bitsets], np.int64),
            "set_word_starts": accumulate_starts([len(words) for _, words in self._bitsets]),
            "set_words": np.concatenate([np.empty(0, np.int64), *(words for _, words in self._bitsets)]),
        }


def encode_intervals(
    last_left_ranks: Array, missing_left: Array, is_right_light: Array
) -> tuple[Array, Array]:
    """Return int32 offsets and limits such that `rank + offset < limit` for the light child's ranks.

    MISSING_RANK is adjacent to the lowest rank and, modulo 2**32, follows the highest. So each child's ranks
    are one cyclic interval, whichever side missing values take.
    """
    start, stop = np.where(missing_left, MISSING_RANK, 0), last_left_ranks.astype(np.int64) + 1
    start, stop = np.where(is_right_light, stop, start), np.where(is_right_light, start + 2**32, stop)
    return (2**31 - start).astype(np.int32), (stop - start - 2**31).astype(np.int32)


def _pack_bitset(ranks: Array) -> tuple[int, Array]:
    """Return the index of the first nonzero 32-bit word, and the words from it up to a final zero word."""
    first_word, last_word = (ranks[0] >> 5, ranks[-1] >> 5) if len(ranks) else (0, 0)
    words = np.zeros(last_word - first_word + 2, np.int64)
    np.bitwise_or.at(words, (ranks >> 5) - first_word, 1 << (ranks & 31))
    return int(first_word), words
