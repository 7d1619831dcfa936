"""Verifies a converted model against its source framework, so that it either matches or is refused.

Adapters reject the features that they know to be unsupported. Verification detects unknown differences,
such as a change in a new release of the framework.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ede_converters.averaging import AveragedReading
from ede_converters.verification.parity import ParityResult, check_parity, list_members
from ede_converters.verification.probes import Probes, generate_edge_probes, sample_validation_probes
from ede_core.arrays import Array
from ede_core.errors import ModelError
from ede_core.plan import Plan
from ede_core.protocol import Reading
from ede_engine import build_engine
from ede_runtime.inputs.frames import get_frame_reader


def verify_reading(reading: Reading, X: Any | None) -> tuple[str, ...]:
    """Raise `ModelError` if the framework's predictions differ, on a sample of `X` or on generated rows.

    Returns report notes that state what was compared, or why no comparison was possible.
    """
    if isinstance(reading, AveragedReading):
        return _verify_members(reading, X)
    if reading.oracle is None:
        return ("Not compared with its framework, which is not at hand.",)
    sequence = reading.sequence
    margin_functions = [build_engine(m, Plan.exact(m)).compute_margins for m in list_members(sequence)]

    validation_probes, validation_result = None, ParityResult()
    # Pass the rows in their own container first. If the framework rejects it, retry with pandas.
    for as_pandas in () if X is None else (False, True):
        validation_probes = sample_validation_probes(sequence.schema, X, as_pandas=as_pandas)
        validation_result = _require_parity(reading, margin_functions, validation_probes)
        if validation_result.compared or not getattr(get_frame_reader(X), "is_arrow_input", False):
            break
    # Some frameworks reject containers that EDE accepts, such as an array for named columns.
    for probes in generate_edge_probes(sequence, validation_probes):
        generated_result = _require_parity(reading, margin_functions, probes)
        if generated_result.compared:
            break

    counts = {"validation": validation_result.compared, "generated edge": generated_result.compared}
    compared = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    if not compared:
        reason = validation_result.rejection or generated_result.rejection
        return (f"Not compared with its framework, which rejected the rows ({reason}).",)
    notes = [f"Matches its framework on {compared} rows."]
    if validation_result.rejection and not validation_result.compared:
        notes.append(f"The framework itself rejects the validation rows ({validation_result.rejection}).")
    return tuple(notes)


def _verify_members(reading: AveragedReading, X: Any | None) -> tuple[str, ...]:
    indices_by_note: dict[str, list[str]] = {}
    for index, member in enumerate(reading.members):
        for note in verify_reading(member, X):
            indices_by_note.setdefault(note, []).append(str(index))
    return tuple(f"Model {', '.join(indices)}: {note}" for note, indices in indices_by_note.items())


def _require_parity(
    reading: Reading, margin_functions: Sequence[Callable[[Array], Array]], probes: Probes
) -> ParityResult:
    assert reading.oracle is not None
    result = check_parity(reading.sequence, margin_functions, reading.oracle, probes, allow_near_ties=True)
    for mismatch in result.mismatches.values():
        raise ModelError(
            f"this model ({reading.source}) cannot be matched exactly: {mismatch}. Upgrade ede-core and its "
            "adapter; if that does not help, keep the framework's own predict and report this message."
        )
    return result
