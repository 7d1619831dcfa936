"""Shared by Spark and Dask: a serializable scoring job whose model is loaded once per worker."""

import pickle
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from ede.integrations.methods import ModelSource, call_method, load_source
from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_core.names import format_list, match_columns
from ede_runtime.file_format.storage import FileContents
from ede_runtime.inputs.rows import locate_columns
from ede_runtime.predictor import Predictor

DRIFT_MESSAGE = (
    "The rows have drifted from the validation rows: a worker's guard tripped, and it now predicts exactly. "
    "Other rows may have flipped more often than the tolerance allows. Run the job again with exact=True, "
    "or convert the model again on recent rows."
)

_load_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class ScoringJob:
    """The serialized model and settings of one call. Workers need no access to the model file.

    key: identifies copies of one job, which share a predictor, and therefore a guard, on each worker.
    column_indices: the indices of the model's input columns in the frame.
    empty_result: the method's result on no rows. value_type: the Arrow type of one of its numbers or labels.
    """

    key: str
    model: bytes
    column_indices: tuple[int, ...]
    method: str
    empty_result: Array
    value_type: pa.DataType
    column: str
    guard_column: str | None
    exact: bool
    threads: int
    guard: bool

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScoringJob) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def score(self, table: Any) -> tuple[dict[str, pa.Array], bool]:
        """Return the output columns for `table`, and whether this worker's guard has tripped."""
        if not len(table):
            return self.build_output_columns(self.empty_result, False), False
        with _load_lock:
            predictor = _load_predictor(self)
        result, tripped = (
            call_method(predictor, self.method, table, exact=self.exact),
            predictor.guard.tripped,
        )
        return self.build_output_columns(result, tripped), tripped

    def build_output_columns(self, result: Array, tripped: bool) -> dict[str, pa.Array]:
        """Each dimension of `result` after the rows becomes a level of lists."""
        values = pa.array(result.ravel(), self.value_type)
        for size in reversed(result.shape[1:]):
            values = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)
        flags = (
            {} if self.guard_column is None else {self.guard_column: pa.array(np.full(len(result), tripped))}
        )
        return {self.column: values, **flags}


def create_job(
    model: ModelSource,
    names: Sequence[Any],
    *,
    method: str,
    features: Sequence[Any] | None,
    column: str,
    guard_column: str | None,
    exact: bool,
    threads: int,
    guard: bool,
) -> ScoringJob:
    """Validate `model` against the frame's column `names` on the driver, and serialize it."""
    predictor = load_source(model)
    exact, guard = exact or predictor.guard.tripped, guard and predictor.guard.active
    if not isinstance(threads, int) or threads < 1:
        raise InputError(f"threads must be a positive integer, not {threads!r}.")
    # Spark's column names ignore case.
    existing_names = {str(name).casefold() for name in names}
    for name in filter(None, (column, guard_column)):
        if name.casefold() in existing_names:
            raise InputError(f"the frame already has a column {name!r}. Drop it, or choose another name.")
        existing_names.add(name.casefold())

    contents = FileContents(predictor.sequence, predictor.plan, predictor.report)
    column_indices = _find_column_indices(contents, list(names), features)
    empty_result, labels = (
        call_method(predictor, method, [], exact=True),
        predictor.sequence.head.printable_classes,
    )
    # Spark has no unsigned types, so labels take the type of their Python values.
    value_type = pa.array(labels if method == "predict" and labels else empty_result.ravel()).type
    return ScoringJob(
        uuid.uuid4().hex,
        pickle.dumps(contents),
        column_indices,
        method,
        empty_result,
        value_type,
        column,
        guard_column,
        exact,
        threads,
        guard,
    )


def _find_column_indices(
    contents: FileContents, names: list[Any], features: Sequence[Any] | None
) -> tuple[int, ...]:
    schema = contents.sequence.schema
    selected = list(range(len(names)))
    if features is not None:
        selected = match_columns([str(name) for name in features], [str(name) for name in names])
    if schema.names is None and len(selected) != len(schema.columns):
        raise InputError(
            f"the model takes {len(schema.columns)} unnamed columns, but was given "
            f"{format_list([names[i] for i in selected])}. "
            "List its columns in training order with features=[...]."
        )
    return tuple(
        selected[i] for i in locate_columns(schema, [names[i] for i in selected]) or range(len(selected))
    )


# Workers outlive jobs, so only the most recently used predictors are cached.
@lru_cache(maxsize=8)
def _load_predictor(job: ScoringJob) -> Predictor:
    return Predictor(*pickle.loads(job.model), threads=job.threads, guard=job.guard)
