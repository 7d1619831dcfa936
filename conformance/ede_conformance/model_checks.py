"""Checks of one sample model: the protocol, then parity with the framework."""

import numpy as np

from ede_conformance.subjects import CheckSkippedError, SampleSubject, require
from ede_converters.verification.parity import compute_rounding_tolerance
from ede_core.arrays import Array, require_array
from ede_core.protocol import Bounded, Reading, StageSequence
from ede_runtime.inputs.rows import InputBatch


def check_read(subject: SampleSubject) -> None:
    """Check that the adapter recognises and reads its sample, and that the schema accepts the rows."""
    require(subject.adapter.recognises(subject.model), "the adapter does not recognise its own sample")
    require(isinstance(subject.reading, Reading), "`read` must return a Reading")
    require(
        isinstance(subject.sequence, StageSequence), "the reading's sequence does not implement StageSequence"
    )
    require(
        subject.reading.oracle is not None, "the reading has no oracle, so there is nothing to compare with"
    )
    require(
        len(InputBatch(subject.sequence.schema, subject.X).read_features()) >= 20,
        "a sample needs at least 20 rows",
    )


def check_stage_order(subject: SampleSubject) -> None:
    """Check that a stage's scores do not depend on the other stages requested or on their order."""
    sequence, stage_count = subject.sequence, subject.sequence.n_stages
    output_count, row_count = sequence.head.n_outputs, len(subject.features)
    require_array("first_output", sequence.first_output, np.int32, stage_count)
    shape = np.shape(subject.scores)
    require(
        shape in ((stage_count, row_count, 1), (stage_count, row_count, output_count)),
        f"stage_scores gives the shape {shape} for {stage_count} stages, {row_count} rows and "
        f"{output_count} outputs",
    )
    first_output = sequence.first_output
    is_valid = (first_output >= 0) & (first_output + shape[2] <= output_count)
    require(
        is_valid.all(),
        f"first_output contains {first_output[~is_valid][:1]}; expected 0 to {output_count - shape[2]}",
    )
    order = np.random.default_rng(0).permutation(stage_count)
    subsets = {"in a prefix": np.arange((stage_count + 1) // 2), "shuffled": order, "alone": order[-1:]}
    for description, subset in subsets.items():
        features = subject.features.copy()
        scores = sequence.stage_scores(features, subset)
        require(
            np.array_equal(features, subject.features, equal_nan=True), "stage_scores changes its features"
        )
        require(
            _are_scores_close(subject, scores, subject.scores[subset]),
            f"stage scores differ when the stages are requested {description}",
        )


def check_batch_independence(subject: SampleSubject) -> None:
    """Check that a row's scores do not depend on the batch, which shrinks as rows exit."""
    order = np.random.default_rng(0).permutation(len(subject.features))
    subsets = {"shuffled": order, "in a smaller batch": order[:7], "alone": order[:1], "absent": order[:0]}
    for description, subset in subsets.items():
        scores = subject.sequence.stage_scores(subject.features[subset], np.arange(subject.sequence.n_stages))
        require(
            _are_scores_close(subject, scores, subject.scores[:, subset]),
            f"stage scores differ when the rows are {description}",
        )


def check_score_ranges(subject: SampleSubject) -> None:
    """Check that every stage's scores lie within `score_ranges`, which lossless exits rely on."""
    sequence, head = subject.sequence, subject.sequence.head
    if not isinstance(sequence, Bounded):
        raise CheckSkippedError("the sequence declares no score ranges")
    lower_bounds, upper_bounds = sequence.score_ranges()
    shape = sequence.n_stages, head.n_scores
    require(
        lower_bounds.shape == upper_bounds.shape == shape,
        f"score_ranges must give two arrays of shape {shape}",
    )
    values, first_output = head.project_scores(subject.scores, sequence.first_output)
    rounding_tolerance = compute_rounding_tolerance(sequence, subject.features)
    for stage, (value, start) in enumerate(zip(values, first_output, strict=True)):
        score_index = stage, slice(start, start + value.shape[1])
        is_in_range = (value >= lower_bounds[score_index] - rounding_tolerance) & (
            value <= upper_bounds[score_index] + rounding_tolerance
        )
        require(
            is_in_range.all(),
            f"stage {stage} adds {value[~is_in_range][:1]}, outside {lower_bounds[score_index]} to "
            f"{upper_bounds[score_index]}",
        )


def check_margins(subject: SampleSubject) -> None:
    """Check that the base and the stage scores sum to the framework's margin."""
    parity = subject.validation_parity
    require(parity.rejection is None, f"the oracle rejects the sample's own rows ({parity.rejection})")
    _require_parity(subject, "margin")


def check_probabilities(subject: SampleSubject) -> None:
    """Check that the head's link gives the framework's probabilities."""
    _require_parity(subject, "probabilities")


def check_labels(subject: SampleSubject) -> None:
    """Check that the head gives the framework's labels, including ties, or a regressor's values."""
    _require_parity(subject, "prediction")


def check_edge_rows(subject: SampleSubject) -> None:
    """Check parity on thresholds, missing values, zeros, infinities and unseen categories."""
    parity = [subject.compare_with_oracle(probes) for probes in subject.edge_probes]
    for result in parity:
        require(not result.mismatches, next(iter(result.mismatches.values()), ""))
    require(
        any(result.compared for result in parity),
        f"the oracle rejects every generated row ({parity[0].rejection})",
    )


def _require_parity(subject: SampleSubject, quantity: str) -> None:
    mismatches = subject.validation_parity.mismatches
    require(quantity not in mismatches, mismatches.get(quantity, ""))


def _are_scores_close(subject: SampleSubject, scores: Array, expected: Array) -> bool:
    rounding_tolerance = np.max(compute_rounding_tolerance(subject.sequence, subject.features))
    return np.shape(scores) == expected.shape and np.allclose(
        scores, expected, 0, rounding_tolerance, equal_nan=True
    )
