"""Scores a Dask DataFrame, one partition at a time."""

import sys
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ede.integrations.cluster import DRIFT_MESSAGE, ScoringJob, create_job
from ede.integrations.methods import ModelSource
from ede_core.errors import DriftWarning, InputError


def predict_dask(
    frame: Any,
    model: ModelSource,
    *,
    method: str = "predict",
    features: Sequence[Any] | None = None,
    column: str = "prediction",
    guard_column: str | None = None,
    exact: bool = False,
    threads: int = 1,
    guard: bool = True,
) -> Any:
    """Return `frame` with a lazy column of predictions. The parameters are those of `predict_spark`.

    When a worker's guard trips, the client gets a `DriftWarning`.
    """
    if not (hasattr(frame, "map_partitions") and hasattr(frame, "columns")):
        raise InputError(
            f"frame must be a Dask DataFrame, not a {type(frame).__name__}. Use predict for other tables."
        )
    import dask
    from dask.dataframe.utils import make_meta

    job = create_job(
        model,
        frame.columns.tolist(),
        method=method,
        features=features,
        column=column,
        guard_column=guard_column,
        exact=exact,
        threads=threads,
        guard=guard,
    )
    # A graph node is sent once and, unlike scattered data, survives the loss of a worker.
    delayed_job = dask.delayed(job, name=f"ede-model-{job.key}", traverse=False)
    meta = _add_columns(make_meta(frame), job.build_output_columns(job.empty_result, False))
    return frame.map_partitions(_score_partition, delayed_job, meta=meta)


def _score_partition(partition: Any, job: ScoringJob) -> Any:
    columns, tripped = job.score(partition.iloc[:, list(job.column_indices)])
    if tripped and (distributed := sys.modules.get("distributed")):
        # On a worker, this reaches every client. The predictor's own warning stays in the worker's log.
        distributed.warn(DRIFT_MESSAGE, DriftWarning)
    return _add_columns(partition, columns)


def _add_columns(partition: Any, columns: dict[str, pa.Array]) -> Any:
    """Lists stay in Arrow's memory, which needs no Python object for each row."""
    import pandas as pd

    arrays = {
        name: pd.arrays.ArrowExtensionArray(values)
        if pa.types.is_list(values.type)
        else values.to_pandas().array
        for name, values in columns.items()
    }
    return partition.assign(**arrays)
