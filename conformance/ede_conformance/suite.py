"""Runs the checks, as a function call or as pytest parameters."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from ede_conformance import adapter_checks, contribution_checks, model_checks, serving_checks
from ede_conformance.subjects import AdapterSubject, CheckFailedError, CheckSkippedError, SampleSubject
from ede_core.errors import InputError
from ede_core.registry import list_installed_adapters

type CheckFunction = Callable[[Any], None]
type CheckTable = dict[str, tuple[CheckFunction, str | None]]

# Documented name: (function, prerequisite). A check is skipped if its prerequisite failed, so that one fault
# causes one failure.
_ADAPTER_CHECKS: CheckTable = {
    "installed": (adapter_checks.check_installed, None),
    "foreign": (adapter_checks.check_foreign_inputs, "installed"),
    "imports": (adapter_checks.check_lazy_imports, "foreign"),
}
_SAMPLE_CHECKS: CheckTable = {
    "read": (model_checks.check_read, None),
    "stages": (model_checks.check_stage_order, "read"),
    "batches": (model_checks.check_batch_independence, "stages"),
    "ranges": (model_checks.check_score_ranges, "batches"),
    "margins": (model_checks.check_margins, "batches"),
    "probabilities": (model_checks.check_probabilities, "margins"),
    "labels": (model_checks.check_labels, "probabilities"),
    "edge_rows": (model_checks.check_edge_rows, "labels"),
    "engine": (serving_checks.check_engine, "batches"),
    "file": (serving_checks.check_serialization, "batches"),
    "stoppers": (serving_checks.check_stoppers, "engine"),
    "contributions": (contribution_checks.check_contributions, "margins"),
}


@dataclass(frozen=True)
class Result:
    """The outcome of one check.

    sample: empty for a check of the adapter itself.
    detail: why the check failed or was skipped.
    reproduce: for a failure, a shell command that runs only this check and shows the traceback.
    """

    adapter: str
    sample: str
    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    reproduce: str = ""

    def __str__(self) -> str:
        identifiers = "/".join(filter(None, (self.adapter, self.sample, self.check)))
        text = f"{identifiers} {self.status}" + (f": {self.detail}" if self.detail else "")
        return text + (f"\nTo reproduce: {self.reproduce}" if self.reproduce else "")


@dataclass(eq=False)
class Check:
    """One named check of an adapter or of one of its samples. It runs on the first access to `result`."""

    adapter: str
    sample: str
    name: str
    function: CheckFunction
    subject: AdapterSubject | SampleSubject
    prerequisite: Check | None

    @property
    def failed_prerequisite(self) -> str | None:
        """The name of the failed check that this one depends on, directly or transitively."""
        if self.prerequisite is None:
            return None
        return (
            self.prerequisite.name
            if self.prerequisite.result.status == "failed"
            else self.prerequisite.failed_prerequisite
        )

    @cached_property
    def result(self) -> Result:
        identifiers = self.adapter, self.sample, self.name
        if self.failed_prerequisite:
            return Result(*identifiers, "skipped", f"{self.failed_prerequisite} failed first")
        try:
            self.function(self.subject)
        except CheckSkippedError as reason:
            return Result(*identifiers, "skipped", str(reason))
        except Exception as error:  # any exception from a plugin fails the check
            detail = str(error) if isinstance(error, CheckFailedError) else f"{type(error).__name__}: {error}"
            arguments = ", ".join(map(_quote_literal, identifiers))
            call = f"import ede_conformance; ede_conformance.reproduce({arguments})"
            return Result(*identifiers, "failed", " ".join(detail.split()), f"python -c {shlex.quote(call)}")
        return Result(*identifiers, "passed")

    def __call__(self) -> None:
        """Pass, fail or skip as a pytest test."""
        import pytest

        if self.result.status == "skipped":
            pytest.skip(self.result.detail)
        if self.result.status == "failed":
            pytest.fail(str(self.result), pytrace=False)


def checks(names: Sequence[str] = ()) -> Iterator[Check]:
    """Return the checks of the adapters in `names`, or of all installed ones. Samples are built lazily.

    A name is that of an `ede.adapters` entry point, or "module:Class".
    """
    subjects = [
        AdapterSubject(name, bool(names))
        for name in names or [entry.name for entry in list_installed_adapters()]
    ]
    return (check for subject in subjects for check in _generate_checks(subject))


def run(names: Sequence[str] = ()) -> Iterator[Result]:
    """Run `checks(names)`, yielding each result when its check finishes."""
    return (check.result for check in checks(names))


def parametrize(*names: str) -> Any:
    """Return a pytest mark that passes each check to a test as the callable parameter `check`."""
    import pytest

    return pytest.mark.parametrize(
        "check",
        list(checks(names)),
        ids=lambda check: "-".join(filter(None, (check.adapter, check.sample, check.name))),
    )


def reproduce(adapter: str, sample: str, name: str) -> None:
    """Run one check and propagate its exception, for a traceback or a debugger."""
    for check in checks([adapter]):
        if (check.sample, check.name) == (sample, name):
            return check.function(check.subject)
    raise InputError(f"{adapter} has no check {name!r} of sample {sample!r}. Copy both from a failure.")


def _generate_checks(subject: AdapterSubject) -> Iterator[Check]:
    installed_check, *remaining_checks = _create_checks(subject.name, "", subject, _ADAPTER_CHECKS)
    yield installed_check
    if installed_check.result.status == "passed":
        yield from remaining_checks
        for sample in subject.samples:
            yield from _create_checks(
                subject.name, sample.name, SampleSubject(subject.adapter, sample), _SAMPLE_CHECKS
            )


def _create_checks(
    adapter: str, sample: str, subject: AdapterSubject | SampleSubject, table: CheckTable
) -> list[Check]:
    checks_by_name: dict[str | None, Check] = {}
    for name, (function, prerequisite) in table.items():
        checks_by_name[name] = Check(
            adapter, sample, name, function, subject, checks_by_name.get(prerequisite)
        )
    return list(checks_by_name.values())


def _quote_literal(text: str) -> str:
    """Return a double-quoted Python literal, which needs no escaping inside shell single quotes."""
    return json.dumps(text, ensure_ascii=False)
