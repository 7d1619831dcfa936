"""Scores a Spark DataFrame, one Arrow record batch at a time."""

import warnings
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from ede.integrations.cluster import DRIFT_MESSAGE, create_job
from ede.integrations.methods import ModelSource
from ede_core.errors import DriftWarning, InputError


def predict_spark(
    frame: Any,
    model: ModelSource,
    *,
    method: str = "predict",
    features: Sequence[str] | None = None,
    column: str = "prediction",
    guard_column: str | None = None,
    exact: bool = False,
    threads: int = 1,
    guard: bool = True,
) -> Any:
    """Return `frame` with a lazy column of predictions.

    model: a predictor, or the path of a `.ede` file on the driver.
    method: "predict", "predict_proba", "decision_function" or "predict_contributions". If it returns several
        values for a row, the column holds arrays.
    features: the model's columns in training order, for a model without feature names.
    guard_column: also add a boolean column, true where the worker's guard had tripped.
    threads: per task. Spark already runs a task on each core.

    When a worker's guard trips, the driver of a classic session gets one `DriftWarning`. With Spark
    Connect, only `guard_column` shows it.
    """
    module = type(frame).__module__
    if not module.startswith("pyspark.sql") or not hasattr(frame, "mapInArrow"):
        raise InputError(
            f"frame must be a pyspark.sql DataFrame, not a {module}.{type(frame).__name__}. "
            "Use predict for other tables."
        )
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    job = create_job(
        model,
        frame.columns,
        method=method,
        features=features,
        column=column,
        guard_column=guard_column,
        exact=exact,
        threads=threads,
        guard=guard,
    )
    input_names = [frame.columns[index] for index in job.column_indices]
    if ".connect." in module:
        # Spark Connect has no broadcasts or accumulators, so the job is serialized with the function.
        shared_job, trip_counter = SimpleNamespace(value=job), None
    else:
        context = frame.sparkSession.sparkContext
        shared_job, trip_counter = context.broadcast(job), context.accumulator(0, _DriftAccumulator())

    def score_batches(batches: Iterator[Any]) -> Iterator[Any]:
        job = shared_job.value
        for batch in batches:
            columns, tripped = job.score(batch.select(job.column_indices).rename_columns(input_names))
            if trip_counter is not None:
                trip_counter.add(int(tripped))
            for name, values in columns.items():
                batch = batch.append_column(name, values)
            yield batch

    output_columns = job.build_output_columns(job.empty_result, False)
    fields = [StructField(name, from_arrow_type(values.type)) for name, values in output_columns.items()]
    # `mapInArrow` resolves each column by name, and parses a dot in a name as a struct field access.
    renamed = frame.toDF(*(f"_{index}" for index in range(len(frame.columns))))
    scored = renamed.mapInArrow(score_batches, StructType([*renamed.schema.fields, *fields]))
    return scored.toDF(*frame.columns, *output_columns)


class _DriftAccumulator:
    """A Spark `AccumulatorParam` that counts batches scored after a guard trip, and warns on the driver."""

    def zero(self, value: int) -> int:
        return 0

    def addInPlace(self, total: int, increment: int) -> int:
        from pyspark import TaskContext

        if increment and not total and TaskContext.get() is None:
            try:
                warnings.warn(DRIFT_MESSAGE, DriftWarning, stacklevel=1)
            except DriftWarning as warning:
                # This is Spark's own thread: an error filter must not break its link to the JVM.
                warnings.showwarning(warning, DriftWarning, __file__, 0)
        return total + increment
