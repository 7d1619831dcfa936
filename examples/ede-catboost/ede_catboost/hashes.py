"""Inverts CatBoost's two hash functions, since a model stores only hashes of its categories."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ede_core import Array

_MODULUS = 2**64
_KEY_MULTIPLIER = 0x4906BA494954CB65
_CITY_HASH_MULTIPLIER = 0x9DDFEA08EB382D69
_LEVEL_SUFFIX = b"(hashed)"
_ATTEMPTS_PER_PASS = 2**15


class DecodedKeys(NamedTuple):
    """Solutions for a counter table's keys. Each array has one row per solution."""

    entries: Array  # the index of the key
    hashes: Array  # (solutions, columns) int64: the hash of each column's category
    patterns: Array  # bit i is the outcome of the i-th binary split


def decode_keys(keys: Array, bit_count: int, free_position: int, known_hashes: Array) -> DecodedKeys:
    """Find the categories and binary split outcomes that produce each of the uint64 `keys`.

    A key is the fold `key = M * (key + M * value)` modulo 2**64 over the categories' signed 32-bit hashes
    and then `bit_count` outcomes, so it is linear in those values. Given candidates for all hashes but one,
    the remaining hash follows, and a candidate is a solution if that hash fits in 32 bits.

    known_hashes: (candidates, columns - 1) int64, for every column except the one at `free_position`.
    """
    value_count = known_hashes.shape[1] + 1 + bit_count
    # Each value's coefficient, divided by that of the free column.
    coefficients = [pow(_KEY_MULTIPLIER, free_position - i, _MODULUS) for i in range(value_count)]
    other_coefficients = np.delete(np.array(coefficients, np.uint64), free_position).view(np.int64)
    scale = np.uint64(pow(_KEY_MULTIPLIER, free_position - value_count - 1, _MODULUS))
    bits = np.arange(2**bit_count)[:, None] >> np.arange(bit_count) & 1
    bit_sums = bits @ other_coefficients[known_hashes.shape[1] :]
    residuals = ((keys * scale).view(np.int64)[:, None] - bit_sums).ravel()

    # Find the sums within (residual - 2**31, residual + 2**31]. The interval may wrap around.
    known_sums = known_hashes @ other_coefficients[: known_hashes.shape[1]]
    order = np.argsort(known_sums)
    low, high = residuals - 2**31, residuals + 2**31
    first = np.searchsorted(known_sums[order], low, "right")
    counts = np.searchsorted(known_sums[order], high, "right") - first + len(order) * (high < low)
    residual_indices = np.repeat(np.arange(len(residuals)), counts)
    offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    candidates = order[(first[residual_indices] + offsets) % len(order)]

    free_hashes = residuals[residual_indices] - known_sums[candidates]
    entries, patterns = np.divmod(residual_indices, 2**bit_count)
    return DecodedKeys(entries, np.insert(known_hashes[candidates], free_position, free_hashes, 1), patterns)


def find_preimages(hashes: Sequence[int] | Array) -> tuple[str, ...]:
    """Return, for each category hash, printable text to which CatBoost gives that hash.

    These replace the training categories as a column's levels, so that verification can pass every
    level to CatBoost. The hash is the low half of CityHash64, which for 16 bytes can be solved for the
    first 8. The high half is varied until those bytes are printable, about 3,000 times.
    """
    suffix = int.from_bytes(_LEVEL_SUFFIX, "little")
    rotated_suffix = np.uint64(((suffix + 16) >> 16 | (suffix + 16) << 48) % _MODULUS)
    inverse = np.uint64(pow(_CITY_HASH_MULTIPLIER, -1, _MODULUS))
    targets = np.asarray(hashes, np.int64).astype(np.uint32) ^ np.uint64(suffix)
    prefixes, attempt = np.zeros(len(targets), "<u8"), 0
    while len(pending := np.flatnonzero(prefixes == 0)):
        attempt_count = max(_ATTEMPTS_PER_PASS // len(pending), 1)
        high_halves = np.arange(attempt, attempt + attempt_count, dtype=np.uint64) << np.uint64(32)
        words = (targets[pending, None] ^ high_halves) * inverse
        for _ in range(2):
            words = (words ^ words >> np.uint64(47)) * inverse ^ rotated_suffix
        rows, columns = np.nonzero(words & np.uint64(0x8080808080808080) == 0)
        characters = words[rows, columns].view(np.uint8).reshape(-1, 8)
        is_printable = ((characters > ord(" ")) & (characters <= ord("~"))).all(axis=1)
        # The first solution is kept, so that a hash has the same text in every model.
        solved_rows, first = np.unique(rows[is_printable], return_index=True)
        prefixes[pending[solved_rows]] = words[rows, columns][is_printable][first]
        attempt += attempt_count
    return tuple((prefix + _LEVEL_SUFFIX).decode() for prefix in prefixes.view("S8").tolist())
