"""Converts a fitted model and validation rows into a predictor."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from ede_converters.averaging import average_readings, validate_weights
from ede_converters.calibration.calibration import CalibrationConfig, calibrate_plan
from ede_converters.calibration.validation_input import read_validation_set
from ede_converters.label_dtype import copy_label_dtype
from ede_converters.model_loading import load_model_file
from ede_converters.verification.verify import verify_reading
from ede_core.adapter_options import apply_adapter_options
from ede_core.defaults import (
    DEFAULT_CONFIDENCE,
    DEFAULT_GUARANTEE,
    DEFAULT_SEED,
    DEFAULT_STOPPER,
    DEFAULT_TOLERANCE,
)
from ede_core.errors import EdeError, InputError, ModelError
from ede_core.head import Head
from ede_core.names import format_list
from ede_core.plan import Plan
from ede_core.protocol import Reading, StageSequence
from ede_core.registry import find_adapter, get_adapter_options, read_model
from ede_core.report import Report
from ede_core.stoppers import STOPPERS, Progress, Stopper, create_stopper
from ede_core.stoppers.protocol import ignore_progress
from ede_engine.native.float_mode import preserve_subnormals
from ede_runtime.predictor import Predictor


@preserve_subnormals
def convert(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    weights: Sequence[float] | None = None,
    stopper: str | Stopper = DEFAULT_STOPPER,
    tolerance: float = DEFAULT_TOLERANCE,
    confidence: float = DEFAULT_CONFIDENCE,
    guarantee: str | None = DEFAULT_GUARANTEE,
    threshold: float | None = None,
    seed: int = DEFAULT_SEED,
    threads: int | None = None,
    guard: bool = True,
    trust_pickle: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Predictor:
    """Compile a model and, given validation rows, calibrate early exit.

    model: a fitted model, the path of a saved one, a stage sequence, or a `Reading`.
        A list of these is the mean of their probabilities, or of regressors' values.
    X: rows that the model was not trained on. Without them the predictor is exact.
    y: their true labels, which only `guarantee="accuracy"` reads.
    groups: an id for each row of `X`. Rows with one id, such as one customer's, count as one sample.
        By default, clusters of similar rows are detected and count as one.
    weights: for a list of models, the weight of each in the mean. Equal by default.
    stopper: "ranked", "ede", "ccal", "dbp", "sprt", or an instance with its own parameters.
    tolerance: the fraction of decisions that early exit may change. Zero is lossless.
    confidence: the probability, over validation samples, that the tolerance holds.
    guarantee: the tolerance holds for each class ("per-class"), over all rows ("overall") or for
        cross-validated accuracy ("accuracy"). `None` runs the stopper untested.
    threshold: a binary classifier's probability cut-off, or the value that a regressor is compared with.
    seed: the same inputs and seed give the same file.
    threads, guard: as for `load`.
    trust_pickle: allow a pickled model file, which can execute arbitrary code.
    progress: called as `progress(step, done, total)`.
    options: keyword arguments for the adapter of the model, or of any model inside it.
    """
    config, resolved_stopper = (
        CalibrationConfig(guarantee, tolerance, confidence, seed),
        _resolve_stopper(stopper),
    )
    if X is None and y is not None:
        raise InputError("y was given without X. Pass the validation rows too, or leave y out.")
    if X is None and groups is not None:
        raise InputError("groups was given without X. Pass the validation rows too, or leave groups out.")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (step, done, total), not {progress!r}.")
    sequence, report = prepare_sequence(
        read_source_model(model, X, weights=weights, trust_pickle=trust_pickle, **options), X, threshold
    )

    plan = Plan.exact(sequence)
    if sequence.head.classes is None:
        if X is not None:
            note = (
                "A regressor exits early only when it is compared with a value: set a threshold."
                if sequence.head.n_outputs == 1 and not sequence.head.is_multilabel
                else "A model with several outputs or labels is always exact."
            )
            report = replace(report, notes=(*report.notes, note))
    elif X is None:
        note = "Early exit needs validation rows: some thousands that the model was not trained on."
        report = replace(report, notes=(*report.notes, note))
    else:
        labels = y if guarantee == "accuracy" else None
        pruned_sequence, validation_set = read_validation_set(
            sequence, X, labels, config, progress or ignore_progress, groups
        )
        plan, report, _ = calibrate_plan(
            pruned_sequence,
            validation_set,
            resolved_stopper,
            config,
            replace(report, rows=len(validation_set)),
            progress or ignore_progress,
        )
    return Predictor(sequence, plan, report, threads=threads, guard=guard)


@preserve_subnormals
def read_source_model(
    model: Any, X: Any = None, *, weights: Any = None, trust_pickle: bool = False, **options: Any
) -> Reading:
    """Read `model`, or the mean of a list. The first step of `convert`, for callers that need the schema."""
    is_list = isinstance(model, list | tuple)
    if not is_list and weights is not None:
        raise InputError("weights applies to a list of models. Pass a list, or leave weights out.")
    weights = validate_weights(weights, len(model)) if is_list else None
    with apply_adapter_options(options):
        if weights is None:
            return _read_single_model(model, X, trust_pickle, options)
        readings = []
        for index, member in enumerate(model):
            try:
                readings.append(_read_single_model(member, X, trust_pickle, options))
            except ModelError as error:
                raise ModelError(f"model {index}: {error}") from None
    return average_readings(readings, weights)


def _read_single_model(model: Any, X: Any, trust_pickle: bool, options: dict[str, Any]) -> Reading:
    if isinstance(model, Reading | StageSequence):
        return model if isinstance(model, Reading) else Reading(model, type(model).__name__)
    if isinstance(model, str | os.PathLike):
        model = load_model_file(Path(model), trust_pickle=trust_pickle)
    reading = _read_with_category_columns(model, X, options)
    head = copy_label_dtype(reading.sequence.head, model)
    if head.label_dtype == reading.sequence.head.label_dtype:
        return reading
    return replace(reading, sequence=_replace_head(reading.sequence, head))


def _read_with_category_columns(model: Any, X: Any, options: dict[str, Any]) -> Reading:
    """Read `model`, passing the pandas category columns of `X` to an adapter that needs them."""
    if "category_columns" in options or not hasattr(X, "select_dtypes"):
        return read_model(model)
    columns = [str(name) for name, dtype in X.dtypes.items() if dtype.name == "category"]
    if "category_columns" in get_adapter_options(find_adapter(model)):
        return read_model(model, category_columns=columns)
    try:
        return read_model(model)
    except ModelError:
        # An inner model may need the option. It is not passed by default, since a pipeline changes the
        # columns.
        with suppress(EdeError):
            return read_model(model, category_columns=columns)
        raise


def prepare_sequence(reading: Reading, X: Any, threshold: float | None) -> tuple[StageSequence, Report]:
    """Verify `reading` against its framework on `X`, and apply the decision `threshold`."""
    sequence, notes = reading.sequence, (*reading.notes, *verify_reading(reading, X))
    if threshold is not None:
        if not isinstance(threshold, Real):
            raise InputError(f"threshold must be a number, not {threshold!r}.")
        sequence = _replace_head(sequence, sequence.head.with_threshold(float(threshold)))
    return sequence, Report(
        reading.source, sequence.n_stages, notes, decision_rule=sequence.head.describe_threshold()
    )


def _replace_head(sequence: Any, head: Head) -> StageSequence:
    updated = copy.copy(sequence)
    if is_dataclass(sequence) and "head" in {field.name for field in fields(sequence)}:
        return replace(updated, head=head)
    try:
        updated.head = head
    except AttributeError:
        raise InputError(
            f"threshold cannot be applied to {type(sequence).__name__}, whose head is read-only. "
            "Build it with head.with_threshold(...)."
        ) from None
    return updated


def _resolve_stopper(stopper: object) -> Stopper:
    if isinstance(stopper, str):
        return create_stopper(stopper)
    if isinstance(stopper, type) or not isinstance(stopper, Stopper):
        raise InputError(
            f"stopper must be one of {format_list([*STOPPERS])} or a Stopper instance, not {stopper!r}."
        )
    return stopper
