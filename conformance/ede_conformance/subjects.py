"""The subjects of the checks: an adapter, and each of its sample models."""

import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ede_converters.verification.parity import ParityResult, check_parity, list_members
from ede_converters.verification.probes import (
    Probes,
    generate_edge_probes,
    sample_validation_probes,
    select_readable_rows,
)
from ede_core import reference
from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_core.names import format_list
from ede_core.protocol import Adapter, Reading, Sample, StageSequence
from ede_core.registry import list_installed_adapters


class CheckFailedError(AssertionError):
    """Raised by a check whose condition is false."""


class CheckSkippedError(Exception):
    """Raised by a check that does not apply to its subject."""


def require(condition: object, message: str) -> None:
    """Raise CheckFailedError with `message` unless `condition` is true."""
    if not condition:
        raise CheckFailedError(message)


@dataclass
class AdapterSubject:
    """An adapter, identified by its entry point name or as "module:Class".

    is_requested: the user named the adapter, so a missing framework fails instead of skipping.
    """

    name: str
    is_requested: bool

    def __post_init__(self) -> None:
        installed_names = [entry.name for entry in list_installed_adapters()]
        if ":" not in self.name and self.name not in installed_names:
            raise InputError(
                f"no adapter is named {self.name!r}. Install its plugin, or choose from "
                f"{format_list(installed_names)}."
            )

    @cached_property
    def adapter(self) -> Adapter:
        for entry in list_installed_adapters():
            if entry.name == self.name:
                if entry.adapter is None:
                    raise CheckFailedError(f"the entry point could not be loaded ({entry.problem})")
                return entry.adapter
        adapter = pkgutil.resolve_name(self.name)()
        require(
            isinstance(adapter, Adapter),
            "the adapter must define `requires`, `recognises`, `read` and `samples`",
        )
        return adapter

    @cached_property
    def samples(self) -> list[Sample]:
        return list(self.adapter.samples())


@dataclass
class SampleSubject:
    """One sample model of an adapter. Each attribute is computed on first access."""

    adapter: Adapter
    sample: Sample

    @cached_property
    def _model_and_rows(self) -> tuple[Any, Any]:
        with warnings.catch_warnings(action="ignore"):
            return self.sample.build()

    @property
    def model(self) -> Any:
        return self._model_and_rows[0]

    @property
    def X(self) -> Any:
        return self._model_and_rows[1]

    @cached_property
    def reading(self) -> Reading:
        return self.adapter.read(self.model)

    @property
    def sequence(self) -> StageSequence:
        return self.reading.sequence

    @cached_property
    def validation_probes(self) -> Probes:
        return sample_validation_probes(self.sequence.schema, self.X)

    @cached_property
    def edge_probes(self) -> list[Probes]:
        return list(generate_edge_probes(self.sequence, self.validation_probes))

    @cached_property
    def edge_features(self) -> Array:
        return self._read_features(self.edge_probes[0])

    @cached_property
    def features(self) -> Array:
        """The features of the sample's own rows."""
        return self._read_features(self.validation_probes)

    def _read_features(self, probes: Probes) -> Array:
        return select_readable_rows(self.sequence.schema, probes, np.arange(len(probes)))[1]

    @cached_property
    def scores(self) -> Array:
        """The scores of every stage on `features`, with shape (stages, rows, width)."""
        return self.sequence.stage_scores(self.features.copy(), np.arange(self.sequence.n_stages))

    @cached_property
    def validation_parity(self) -> ParityResult:
        return self.compare_with_oracle(self.validation_probes)

    @property
    def margin_functions(self) -> list[Callable[[Array], Array]]:
        """The reference evaluator of each member."""
        return [partial(reference.compute_margins, member) for member in list_members(self.sequence)]

    def compare_with_oracle(self, probes: Probes) -> ParityResult:
        """Compare the framework with the reference evaluator, which excludes the engine as a cause."""
        assert self.reading.oracle is not None
        return check_parity(
            self.sequence, self.margin_functions, self.reading.oracle, probes, allow_near_ties=False
        )
