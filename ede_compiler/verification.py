"""Compares a new library with its predictor on generated rows, in each CPU variant that this machine runs."""

import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ede_compiler.assembly import list_level_spellings
from ede_compiler.c_api.layout import VARIANT_VARIABLE
from ede_compiler.subprocesses import make_process_error, make_python_environment
from ede_compiler.targets import CpuVariant
from ede_converters.verification.probes import generate_edge_probes
from ede_core.errors import CellError, ModelError
from ede_core.schema import Schema
from ede_runtime.predictor import Predictor

_MAX_CHECKED_LEVELS = 20
_MAX_EXPLAINED_ROWS = 16
_TOLERANCE = 1e-5
"""Relative to the largest value in a row. Variants may add float32 contributions in different orders."""


class _Check(NamedTuple):
    """A call to the generated module. Each row of its result must match one of the `expected` results."""

    function: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    expected: list[Any]


def verify_library(
    predictor: Predictor, metadata: dict[str, Any], module_path: Path, variants: Sequence[CpuVariant]
) -> tuple[str, ...]:
    """Return the names of the variants that ran. Raises `ModelError` if one differs from `predictor`."""
    # A copy without a guard, since generated rows must not count as drift.
    reference = Predictor(predictor.sequence, predictor.plan, predictor.report, threads=1, guard=False)
    checks = [
        *_list_prediction_checks(reference, metadata),
        *_list_category_checks(reference.sequence.schema),
    ]
    calls_path, results_path = module_path.with_name("calls.pickle"), module_path.with_name("results.pickle")
    calls_path.write_bytes(pickle.dumps([tuple(check[:3]) for check in checks]))
    command: list[str | Path] = [sys.executable, "-P", str(Path(__file__).with_name("library_runner.py"))]
    checked_names = []
    for variant in variants:
        process = subprocess.run(
            [*command, module_path, calls_path, results_path],
            env=make_python_environment(**{VARIANT_VARIABLE: variant.name}),
            capture_output=True,
            text=True,
            check=False,
        )
        if process.returncode:
            raise make_process_error(
                f"running the {variant.name} library", process.returncode, process.stderr
            )
        selected_name, results = pickle.loads(results_path.read_bytes())
        if selected_name != variant.name:
            break
        for check, result in zip(checks, results, strict=True):
            _require_match(check, result, variant.name)
        checked_names.append(variant.name)
    return tuple(checked_names)


def _list_prediction_checks(predictor: Predictor, metadata: dict[str, Any]) -> Iterator[_Check]:
    head, widths = predictor.sequence.head, metadata["output_widths"]
    for X in generate_batches(predictor):
        for rows in X, X[:1]:
            exact = predictor.predict(rows, exact=True)
            yield _Check("predict", (rows,), {"exact": True}, [exact])
            # A row that the library's guard audits gets its exact label.
            yield _Check("predict", (rows,), {}, [predictor.predict(rows), exact])
            if widths["predict"] and not head.is_regressor:
                yield _Check("predict_values", (rows,), {}, [predictor.decision_function(rows)])
            if widths["predict_proba"]:
                yield _Check("predict_proba", (rows,), {}, [predictor.predict_proba(rows)])
        if widths["predict_contributions"]:
            rows = X[:: max(1, len(X) // _MAX_EXPLAINED_ROWS)]
            yield _Check("predict_contributions", (rows,), {}, [predictor.predict_contributions(rows)])


def generate_batches(predictor: Predictor) -> Iterator[Any]:
    """Yield rows on the model's thresholds, in float64 and if possible float32, except refused ones."""
    schema = predictor.sequence.schema
    *_, probes = generate_edge_probes(predictor.sequence, None)
    matrix = probes.take(np.arange(len(probes)))
    batches = [matrix]
    if schema.requires_names:
        batches = [np.array([dict(zip(schema.names or (), row, strict=True)) for row in matrix.tolist()])]
    elif matrix.dtype == np.float64:
        with np.errstate(over="ignore"):
            batches.append(matrix.astype(np.float32))
    for batch in batches:
        while len(batch):
            rows = batch if batch.ndim == 2 else batch.tolist()
            try:
                predictor.predict(rows, exact=True)
            except CellError as error:
                batch = np.delete(batch, error.row, axis=0)
            else:
                yield rows
                break


def _list_category_checks(schema: Schema) -> Iterator[_Check]:
    for index in schema.categorical:
        column = schema.columns[index]
        for level, code in list(column.codes.items())[:: 1 + len(column.codes) // _MAX_CHECKED_LEVELS]:
            if isinstance(level, str) or not (column.is_text or column.level_type == "hashed"):
                text = next(list_level_spellings(level))
                yield _Check("_encode_text", (index, text, len(text)), {}, [code])


def _require_match(check: _Check, result: Any, variant_name: str) -> None:
    actual = np.atleast_1d(result)
    is_matched = np.zeros(len(actual), bool)
    for expected in map(np.atleast_1d, check.expected):
        if expected.shape != actual.shape:
            continue
        actual_rows, expected_rows = actual.reshape(len(actual), -1), expected.reshape(len(actual), -1)
        if expected.dtype.kind == "f":
            scale = np.abs(np.nan_to_num(expected_rows, posinf=0, neginf=0)).max(axis=1, keepdims=True)
            is_equal = np.isclose(actual_rows, expected_rows, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
        else:
            is_equal = actual_rows == expected_rows
        is_matched |= is_equal.all(axis=1)
    if not is_matched.all():
        row = int(np.argmin(is_matched))
        raise ModelError(
            f"the {variant_name} library differs from the predictor in {check.function} on "
            f"{np.sum(~is_matched)} of {len(actual)} generated rows (first: {actual[row]}, expected "
            f"{np.atleast_1d(check.expected[0])[row]}), so it was not written. Please report this as a bug."
        )
