"""Generates boundary-value rows, on which a conversion error is most likely to show.

Rows are stored as a float64 matrix with one value per input column, and a code where the column has levels.
Each edge row is a base row with one value replaced. For trees, the replaced value is read by a split on the
row's own decision path, so the edge row reaches that split.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ede_converters.verification.feature_paths import FeaturePaths, remove_checks
from ede_core.arrays import Array, Label
from ede_core.composite import Composite
from ede_core.encoding import encode_matrix
from ede_core.protocol import StageSequence
from ede_core.schema import Column, Schema
from ede_core.trees import Trees

_MAX_TRAVERSED_TREES = 48
_MAX_MEMBERS = 128
_MIN_ROWS_PER_MEMBER = 24
_MAX_FINITE_VALUE = 1e30
_INVALID_CODES = (-1.0, 0.9, np.inf, 3.7, 2.0**32 + 3, -7.0, 2.999, -np.inf, 500.0, 2.0**24)

# The fraction of rows for each kind of mutation. Kinds that frameworks often reject come last.
_KIND_FRACTIONS = {
    "ordinary": 0.05,
    "threshold": 0.45,
    "zero": 0.1,
    "category": 0.16,
    "missing": 0.1,
    "odd category": 0.1,
    "infinite": 0.04,
}


class EdgeRows(NamedTuple):
    """A (rows, columns) matrix and, for each row, the kind of mutation and the mutated column's index."""

    matrix: Array
    kinds: Array
    columns: Array


class _Mutation(NamedTuple):
    kind: str
    row: int
    column: int
    value: float


def get_probe_levels(schema: Schema, column: Column) -> tuple[Label, ...]:
    """Return the values that codes decode to: the column's levels, followed by some unseen values."""
    levels = column.levels or ()
    if (
        column.unseen == "error"
        or column.level_type not in ("plain", "hashed")
        or all(isinstance(level, bool) for level in levels)
    ):
        return levels
    if column.is_text:
        unseen: list[Label] = ["unseen level"]
    else:
        numbers = [level for level in levels if not isinstance(level, str)]
        unseen = [max(numbers) + 1, min(numbers) - 1]
        # A fraction would change the type of a table's integer categories.
        unseen += [] if schema.arrays_hold_codes else [min(numbers) + 0.5]
    return levels + tuple(value for value in dict.fromkeys(unseen) if value not in column.codes)


def generate_edge_rows(
    sequence: StageSequence, base_rows: Array | None, max_rows: int, *, is_float32: Array, holds_codes: bool
) -> EdgeRows:
    """Generate about `max_rows` edge rows from `base_rows`, or from the model alone if that is `None`.

    is_float32: for each column, whether it will be passed as float32.
    holds_codes: categories will be passed as codes, so a categorical column can hold any number.
    """
    rng, paths = np.random.default_rng(0), FeaturePaths(sequence.schema)
    targets = _list_targets(sequence, rng)
    # Each member gets its own row budget, so that small members are tested too.
    rows_per_target = max(max_rows // len(targets), _MIN_ROWS_PER_MEMBER) if len(targets) > 1 else max_rows
    parts = [
        _generate_for_target(t, paths, base_rows, rows_per_target, is_float32, holds_codes, rng)
        for t in targets
    ]
    matrix, kinds, columns = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    # Rows are grouped by kind and column, so that bisection quickly isolates what the framework rejects.
    order = np.lexsort((columns, np.array([list(_KIND_FRACTIONS).index(kind) for kind in kinds], int)))
    return EdgeRows(matrix[order], kinds[order], columns[order])


def _list_targets(sequence: StageSequence, rng: np.random.Generator) -> list[StageSequence]:
    """Return the members with splits, reading the features of `sequence.schema`, or else `sequence`."""
    if not isinstance(sequence, Composite):
        return [sequence]
    members = [
        (member.sequence, indices)
        for member, indices in zip(sequence.members, sequence.feature_indices, strict=True)
        if isinstance(member.sequence, Trees) and len(member.sequence.feature)
    ]
    sample = [members[index] for index in rng.permutation(len(members))[:_MAX_MEMBERS]]
    return [trees.remap_features(sequence.schema, indices) for trees, indices in sample] or [sequence]


def _generate_for_target(
    sequence: StageSequence,
    paths: FeaturePaths,
    base_rows: Array | None,
    max_rows: int,
    is_float32: Array,
    holds_codes: bool,
    rng: np.random.Generator,
) -> EdgeRows:
    schema = sequence.schema
    if base_rows is None or not len(base_rows):
        base_rows = _synthesize_rows(sequence, paths, max(max_rows // 6, 4), rng)
    mutations: dict[str, dict[_Mutation, None]] = {kind: {} for kind in _KIND_FRACTIONS}
    for mutation in _generate_mutations(sequence, paths, base_rows, max_rows // 8, is_float32, rng):
        kind = _classify_mutation(schema, mutation, holds_codes)
        if kind is not None:
            mutations[kind][mutation._replace(kind=kind)] = None

    selected = []
    for kind, fraction in _KIND_FRACTIONS.items():
        selected += list(mutations[kind])[: int(fraction * max_rows) + 1]
    kinds, rows, columns, values = (
        map(np.array, zip(*selected, strict=True)) if selected else np.empty((4, 0), int)
    )
    matrix = base_rows[rows]
    matrix[np.arange(len(matrix)), columns] = values
    return EdgeRows(matrix, kinds, columns)


def _generate_mutations(
    sequence: StageSequence,
    paths: FeaturePaths,
    base_rows: Array,
    count: int,
    is_float32: Array,
    rng: np.random.Generator,
) -> Iterator[_Mutation]:
    """Yield mutations of `base_rows`, in decreasing order of priority within each kind."""
    schema, trees = sequence.schema, sequence if isinstance(sequence, Trees) else None
    rows, features, splits = _select_mutation_sites(sequence, base_rows, count, rng)
    code_iterators: dict[int, Iterator[int]] = {}
    categorical_sites = []
    for site, (row, feature, split) in enumerate(zip(rows, features, splits, strict=True)):
        column = int(paths.columns[feature])
        is_categorical_split = trees is not None and split >= 0 and trees.code_set[split] >= 0
        yield _Mutation("ordinary", row, column, base_rows[row, column])
        yield _Mutation("missing", row, column, np.nan)
        if is_categorical_split or schema.columns[column].levels is not None:
            if column not in code_iterators:
                code_iterators[column] = _cycle_codes(sequence, feature, paths.columns[feature], rng)
            categorical_sites.append((row, column))
            level_count = len(schema.columns[column].codes)
            # -0.5 is always tried: it is code 0 in one framework and unseen in another.
            for value in (
                level_count + site % 3,
                -0.5,
                _INVALID_CODES[len(categorical_sites) % len(_INVALID_CODES)],
            ):
                yield _Mutation("odd category", row, column, value)
            continue
        if trees is not None and split >= 0:
            for value in _get_boundary_values(paths, feature, trees.threshold[split], is_float32[column]):
                yield _Mutation("threshold", row, column, value)
        range_ends = [
            end for rule in schema.missing if feature in rule.features for end in (rule.low, rule.high)
        ]
        boundary_values = [
            value
            for range_end in range_ends
            for value in _get_boundary_values(paths, feature, range_end, is_float32[column])
        ]
        yield _Mutation("zero", row, column, 0.0)
        yield _Mutation(
            "zero", row, column, float(rng.choice([-0.0, 1e-36, -1e-36, 1e-34, *boundary_values]))
        )
        yield _Mutation("infinite", row, column, (np.inf, -np.inf, 1e305)[site % 3])
    # Round-robin over columns, so that one with thousands of levels does not use up the row budget.
    for row, column in categorical_sites * (2 * count // max(len(categorical_sites), 1) + 1):
        yield _Mutation("category", row, column, next(code_iterators[column]))


def _classify_mutation(schema: Schema, mutation: _Mutation, holds_codes: bool) -> str | None:
    """Return the mutation's kind, or `None` if the schema rejects its value or no table can hold it."""
    column, value = schema.columns[mutation.column], mutation.value
    if np.isnan(value):
        return "missing" if column.allow_missing else None
    if column.levels is not None and not holds_codes:
        if value < len(column.codes):
            return mutation.kind if value >= 0 and value % 1 == 0 else None
        return mutation.kind if value < len(get_probe_levels(schema, column)) and value % 1 == 0 else None
    if abs(value) > _MAX_FINITE_VALUE:
        return "infinite" if column.allow_infinite else None
    return mutation.kind


def _cycle_codes(
    sequence: StageSequence, feature: int, column: int, rng: np.random.Generator
) -> Iterator[int]:
    """Yield every code of a categorical feature in random order, repeatedly."""
    schema = sequence.schema
    codes = np.arange(max(len(schema.columns[column].codes), 1))
    if isinstance(sequence, Trees):
        sets = sequence.code_set[sequence.feature == feature]
        set_indices = np.repeat(np.arange(len(sequence.set_starts) - 1), np.diff(sequence.set_starts))
        split_codes = sequence.set_codes[np.isin(set_indices, sets)]
        codes = np.union1d(codes, np.append(split_codes, split_codes + 1))
    while True:
        yield from rng.permutation(codes).tolist()


def _select_mutation_sites(
    sequence: StageSequence, base_rows: Array, count: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return row indices into `base_rows`, a feature for each, and the split that reads it (or -1)."""
    schema = sequence.schema
    rows = splits = np.empty(0, np.intp)
    if isinstance(sequence, Trees):
        rows, splits = _find_visited_splits(sequence, encode_matrix(remove_checks(schema), base_rows), rng)
    if not isinstance(sequence, Trees) or not len(splits):
        features = np.resize(rng.permutation(schema.n_features), count)
        return rng.integers(len(base_rows), size=count), features, np.full(count, -1)

    # Round-robin over split types, so that rare types are always represented.
    split_type = sequence.feature[splits].astype(np.int64) * 2 + sequence.missing_left[splits]
    split_type = split_type * 3 + np.where(
        sequence.code_set[splits] >= 0, 2, np.isinf(sequence.threshold[splits])
    )
    order = np.lexsort((rng.random(len(split_type)), split_type))
    rank = np.arange(len(order)) - np.searchsorted(split_type[order], split_type[order])
    selected = order[np.lexsort((rng.random(len(rank)), rank))[:count]]
    return rows[selected], sequence.feature[splits[selected]], splits[selected]


def _find_visited_splits(trees: Trees, features: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Traverse a sample of the trees. Return one row index for each visited split, and those splits."""
    roots = rng.permutation(trees.split_starts[:-1][np.diff(trees.split_starts) > 0])[:_MAX_TRAVERSED_TREES]
    pairs = rng.permutation(len(features) * len(roots))
    row, root = pairs % len(features), roots[pairs // len(features)]
    split, visiting_rows = root, np.full(len(trees.feature), -1)
    while len(row):
        visiting_rows[split] = row
        left = trees.goes_left(split, features[row, trees.feature[split]].astype(np.float64))
        child = trees.children[split, np.where(left, 0, 1)]
        row, root, split = row[child >= 0], root[child >= 0], (root + child)[child >= 0]
    splits = np.flatnonzero(visiting_rows >= 0)
    return visiting_rows[splits], splits


def _synthesize_rows(
    sequence: StageSequence, paths: FeaturePaths, count: int, rng: np.random.Generator
) -> Array:
    """Generate `count` base rows without validation data, by sampling around the model's thresholds."""
    schema = sequence.schema
    sources, matrix = paths.columns, rng.normal(size=(count, len(schema.columns)))
    level_counts = {column: len(schema.columns[column].codes) for column in schema.categorical}
    if isinstance(sequence, Trees):
        usable = np.flatnonzero(np.abs(sequence.threshold) < _MAX_FINITE_VALUE)
        usable = rng.choice(usable, min(len(usable), 20_000), replace=False)
        usable = usable[np.argsort(sequence.feature[usable], kind="stable")]
        features, starts = np.unique(sequence.feature[usable], return_index=True)
        for feature, splits in zip(features, np.split(usable, starts[1:]), strict=False):
            if (sequence.code_set[splits] >= 0).any():
                codes = _cycle_codes(sequence, feature, paths.columns[feature], rng)
                matrix[:, sources[feature]] = [next(codes) for _ in range(count)]
                continue
            thresholds = paths.invert(feature, sequence.threshold[rng.choice(splits, count)])
            thresholds = np.resize(thresholds[np.abs(thresholds) < _MAX_FINITE_VALUE], count)
            noise = rng.normal(size=count) * (np.ptp(thresholds) / 20 or 0.5)
            matrix[:, sources[feature]] = thresholds + noise
    # These columns feed a logarithm or a root, so the framework may reject negative values.
    for column in paths.positive_columns:
        matrix[:, column] = np.abs(matrix[:, column])
    for column, level_count in level_counts.items():
        matrix[:, column] = rng.integers(level_count, size=count) if level_count else np.nan
    return matrix


def _get_boundary_values(
    paths: FeaturePaths, feature: int, threshold: float, is_float32: bool
) -> list[float]:
    """Return input values that put `feature` on `threshold`, and one float32 or float64 ULP from it."""
    with np.errstate(all="ignore"):
        exact = paths.invert(feature, np.array([threshold]), is_float32=is_float32)
        if is_float32:
            values = _add_adjacent_floats(exact.astype(np.float32))
        else:
            rounded = paths.invert(feature, _add_adjacent_floats(np.array([threshold], np.float32)))
            values = np.append(rounded, _add_adjacent_floats(exact))
    return values[~np.isnan(values)].tolist()


def _add_adjacent_floats(value: Array) -> Array:
    return np.append(value, np.nextafter(value, np.array([-np.inf, np.inf], value.dtype)))
