"""Compares exact predictions with the source framework's, within a floating-point rounding tolerance."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ede_converters.verification.error_bounds import EPSILONS, BoundedValues, propagate_errors
from ede_converters.verification.probes import Probes, select_readable_rows
from ede_converters.verification.step_rounding import generate_perturbed_features, has_inexact_steps
from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.head import Head
from ede_core.protocol import Answers, StageSequence
from ede_core.rounding import compute_margin_magnitude
from ede_core.step_graph import Slots, StepGraph
from ede_core.trees import Trees
from ede_runtime.inputs.rows import InputBatch

# Per kind of row: enough to isolate a few rejected rows or columns, and few if every row is rejected.
_MAX_BISECTIONS = 16


@dataclass
class ParityResult:
    """The outcome of `check_parity`.

    compared: the number of rows that both implementations scored.
    rejection: the first exception that the framework raised, if any.
    mismatches: a description of the first differing row, keyed by "margin", "probabilities" or "prediction".
    """

    compared: int = 0
    rejection: str | None = None
    mismatches: dict[str, str] = field(default_factory=dict)


def list_members(sequence: StageSequence) -> list[StageSequence]:
    """Return the members of a composite, or else `sequence` alone."""
    return [member.sequence for member in sequence.members] if isinstance(sequence, Composite) else [sequence]


def check_parity(
    sequence: StageSequence,
    margin_functions: Sequence[Callable[[Array], Array]],
    oracle: Callable[[Any], Answers],
    probes: Probes,
    *,
    allow_near_ties: bool,
) -> ParityResult:
    """Compare `sequence` with `oracle`, on every probe that both accept.

    margin_functions: for each of `list_members(sequence)`, computes its margins from its own features.
    allow_near_ties: accept different labels on near-ties, which arise when a framework sums trees in threads.
    """
    result = ParityResult()
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        readable_rows, _ = select_readable_rows(sequence.schema, probes, np.arange(len(probes)))
        for rows, answers in _query_oracle(oracle, probes, readable_rows, result):
            _, features = select_readable_rows(sequence.schema, probes, rows)
            margins = compute_member_margins(sequence, margin_functions, features, answers)
            if has_inexact_steps(sequence.schema):
                columns = InputBatch(sequence.schema, probes.take(rows)).read_columns()
                perturbed = [
                    compute_member_margins(sequence, margin_functions, variant).values
                    for variant in generate_perturbed_features(sequence.schema, columns)
                ]
                step_errors = np.nan_to_num(np.abs(perturbed - margins.values)).max(axis=0)
                margins = BoundedValues(margins.values, margins.errors + step_errors)
            result.compared += len(rows)
            for name, actual, expected, is_equal in _compare_outputs(
                sequence, margins, answers, allow_near_ties
            ):
                if name not in result.mismatches and not is_equal.all():
                    row = int(is_equal.argmin())
                    result.mismatches[name] = (
                        f"on {probes.describe(int(rows[row]))}, the framework gives the {name} "
                        f"{_format_row(expected, row)} and this reading gives {_format_row(actual, row)}"
                    )
    return result


def compute_member_margins(
    sequence: StageSequence,
    margin_functions: Sequence[Callable[[Array], Array]],
    features: Array,
    answers: Answers | None = None,
) -> BoundedValues:
    """Return the concatenated margins of the members, with their rounding tolerances."""
    margins, errors = [], []
    for index, (member, compute_margins) in enumerate(
        zip(list_members(sequence), margin_functions, strict=True)
    ):
        member_features = (
            sequence.select_member_features(features, index) if isinstance(sequence, Composite) else features
        )
        margins.append(compute_margins(member_features))
        errors.append(
            np.broadcast_to(compute_rounding_tolerance(member, member_features, answers), margins[-1].shape)
        )
    return BoundedValues(np.hstack(margins), np.hstack(errors))


def _query_oracle(
    oracle: Callable[[Any], Answers], probes: Probes, rows: Array, result: ParityResult
) -> Iterator[tuple[Array, Answers]]:
    """Yield row indices with the framework's answers, bisecting each batch that the framework rejects."""
    pending = deque([rows] if len(rows) else [])
    bisection_counts = dict.fromkeys(probes.kinds.tolist(), 0)
    while pending:
        rows = pending.popleft()
        kinds, batch = probes.kinds[rows], probes.take(rows)
        try:
            answers = oracle(batch)
        except Exception as error:  # frameworks have no common type for bad input
            result.rejection = result.rejection or f"{type(error).__name__}: {error}".splitlines()[0][:200]
            if (kinds != kinds[-1]).any():
                pending += [rows[kinds != kinds[-1]], rows[kinds == kinds[-1]]]
            elif len(rows) > 1 and bisection_counts[kinds[0]] < _MAX_BISECTIONS:
                bisection_counts[kinds[0]] += 1
                pending += np.array_split(rows, 2)
        else:
            yield rows, answers


def compute_rounding_tolerance(
    sequence: StageSequence, features: Array, answers: Answers | None = None
) -> float | Array:
    """Return the largest difference in a margin that the order of summation can cause, on all or each row."""
    if isinstance(sequence, Trees) and sequence.linear_leaves is None:
        score_sum: Any = sequence.max_abs_score_sum
    elif isinstance(sequence, Trees):
        score_sum = sequence.max_abs_score_sum + _sum_linear_terms(sequence, features)
    else:
        scores = sequence.stage_scores(features[:32], np.arange(sequence.n_stages))
        sums = np.abs(scores).sum(axis=0)
        score_sum = float(sums[np.isfinite(sums)].max(initial=0))
    magnitude = compute_margin_magnitude(sequence.head, score_sum)
    return _get_epsilon(sequence.head, answers) * (4 + np.sqrt(sequence.n_stages)) * magnitude


def _sum_linear_terms(trees: Trees, features: Array) -> Array:
    """Return the (rows, 1) sum of the absolute linear terms, with each tree's largest coefficients."""
    leaves = trees.linear_leaves
    assert leaves is not None
    feature_count = trees.schema.n_features
    keys = np.repeat(trees.tree_of_leaf, np.diff(leaves.term_starts)) * feature_count + leaves.features
    pairs, pair_indices = np.unique(keys, return_inverse=True)
    largest = np.zeros(len(pairs))
    np.maximum.at(largest, pair_indices, np.abs(leaves.coefficients))
    weights = np.bincount(pairs % feature_count, largest, feature_count)
    constants = np.maximum.reduceat(np.abs(leaves.constants), trees.leaf_starts[:-1]).sum()
    return np.where(np.isfinite(features), np.abs(features), 0) @ weights[:, None] + constants


def _get_epsilon(head: Head, answers: Answers | None) -> float:
    arrays = () if answers is None else (answers.margins, answers.probabilities)
    return EPSILONS["float32" if any(np.asarray(a).dtype == np.float32 for a in arrays) else head.precision]


def _compare_outputs(
    sequence: StageSequence, member_margins: BoundedValues, answers: Answers, allow_near_ties: bool
) -> Iterator[tuple[str, Array, Array, Array]]:
    """Yield each quantity's name, actual values, expected values, and a per-row equality mask."""
    head, graph = sequence.head, StepGraph()
    margins = decisions = inputs = graph.add_inputs(member_margins.values.shape[1])
    if isinstance(sequence, Composite):
        margins, decisions = sequence.add_margins(graph, inputs), sequence.add_decisions(graph, inputs)

    def evaluate(slots: Slots) -> BoundedValues:
        return propagate_errors(graph.extract_program(slots), member_margins)

    has_rounding_error: Array | bool = True
    if answers.margins is not None:
        values, errors = evaluate(decisions)
        yield "margin", values, answers.margins, _are_rows_close(values, answers.margins, errors)
        if not isinstance(sequence, Composite):
            # If the margins are bit-identical, a different label is an error in the label rule.
            has_rounding_error = ~_are_rows_close(values, answers.margins, 0.0)

    relative_tolerance = 8 * _get_epsilon(head, answers)
    if head.classes is None and not head.is_multilabel:
        values, errors = evaluate(head.add_outputs(graph, margins))
        is_equal = _are_rows_close(values, answers.predictions, errors + relative_tolerance * np.abs(values))
        yield "prediction", values, answers.predictions, is_equal
        return
    if answers.probabilities is not None and head.has_probabilities:
        values, errors = evaluate(head.add_probabilities(graph, margins))
        tolerance = errors + relative_tolerance * np.maximum(np.abs(values), 1)
        yield (
            "probabilities",
            values,
            answers.probabilities,
            _are_rows_close(values, answers.probabilities, tolerance),
        )

    indices, index_errors = evaluate(head.add_class_indices(graph, margins))
    classes = head.create_label_array() if head.classes else np.arange(2)
    labels = classes.astype(object)[indices.astype(np.intp)]
    expected = np.asarray(answers.predictions, object)
    if expected.size != labels.size:
        yield "prediction", labels, expected, np.zeros(len(labels), bool)
        return
    is_near_tie = (index_errors > 0) & np.reshape(has_rounding_error, (-1, 1)) & allow_near_ties
    is_equal = ((labels == expected.reshape(labels.shape)) | is_near_tie).all(axis=1)
    yield "prediction", labels, expected, is_equal | np.isnan(member_margins.values).any(axis=1)


def _are_rows_close(actual: Array, expected: Array, tolerance: Array | float) -> Array:
    expected = np.asarray(expected)
    if expected.size != actual.size or len(expected) != len(actual) or expected.dtype.kind not in "fiub":
        return np.zeros(len(actual), bool)
    expected = expected.reshape(actual.shape)
    is_identical = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return (is_identical | (np.abs(actual.astype(np.float64) - expected) <= tolerance)).all(axis=1)


def _format_row(values: Array, row: int) -> str:
    cells = np.ravel(np.asarray(values)[row : row + 1]).tolist()
    return repr(cells[0]) if len(cells) == 1 else repr(cells[:10]) + (" ..." if len(cells) > 10 else "")
