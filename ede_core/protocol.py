"""The protocols for a model, and for an adapter that reads one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

from ede_core.arrays import Array
from ede_core.head import Head
from ede_core.schema import Schema


@runtime_checkable
class StageSequence(Protocol):
    """Any additive ensemble: its total is the head's base plus the score of every stage."""

    @property
    def schema(self) -> Schema: ...

    @property
    def head(self) -> Head: ...

    @property
    def n_stages(self) -> int: ...

    @property
    def first_output(self) -> Array:
        """(n_stages,) int32. A stage adds to `width` outputs, starting at this one."""

    def stage_scores(self, features: Array, stages: Array) -> Array:
        """The (len(stages), rows, width) scores of some stages on (rows, n_features) features.

        `width` is 1 or the number of outputs, the same for every stage.
        """


@runtime_checkable
class Bounded(Protocol):
    """A sequence whose stage scores have known bounds, which lossless exits need."""

    def score_ranges(self) -> tuple[Array, Array]:
        """The (n_stages, n_scores) minimum and maximum of each stage's increment of each decision score."""


BlockSum = Callable[[Array, Array], Array]


@runtime_checkable
class Summable(Protocol):
    """A sequence that sums a block of stages faster than it computes their individual scores."""

    def block_sum(self, stages: Array, weights: Array) -> BlockSum:
        """Prepare, once for each block of a plan, the sums of its scores under (sums, len(stages)) weights.

        The function returned takes (n, n_features) features and the indices of some of the rows,
        and returns those rows' (sums, rows, n_outputs) float64 sums, without the head's base.
        """

    def total_sizes(self, features: Array) -> Array:
        """(rows,) an upper bound on the sum of the absolute scores of all stages, which bounds the rounding
        error of a total. Return more if `block_sum` is less accurate than adding the scores in order."""


@runtime_checkable
class Costed(Protocol):
    """A sequence that estimates its speed, so that early exit is used only where it is faster."""

    def estimate_stage_costs(self) -> Array:
        """(n_stages,) positive nanoseconds per row in a large batch. Use constants, never timings."""


@runtime_checkable
class Storable(Protocol):
    """A sequence that can be saved. `kind` is the class's name among the `ede.stages` entry points."""

    kind: ClassVar[str]

    def to_arrays(self) -> dict[str, Array]: ...

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, head: Head) -> Self:
        """Rebuild the sequence. The arrays are untrusted: raise `ModelError` unless they are valid."""


@dataclass(frozen=True)
class Answers:
    """A framework's own results on some rows.

    predictions: (rows,) labels, or a regressor's values.
    margins: in the shape of `decision_function`, where the framework has a raw margin.
    probabilities: (rows, classes), where it has them.
    """

    predictions: Array
    margins: Array | None = None
    probabilities: Array | None = None


@dataclass(frozen=True)
class Reading:
    """The result of `Adapter.read`.

    source: the model in a few words, such as "LightGBM gbdt, binary".
    notes: the choices that the adapter made, one sentence each, for the report.
    oracle: computes the framework's own results on input rows; `None` if it is not installed.
    """

    sequence: StageSequence
    source: str
    notes: tuple[str, ...] = ()
    oracle: Callable[[Any], Answers] | None = None


@dataclass(frozen=True)
class Sample:
    """A small fitted model for the conformance suite. `build` returns it with rows it was not trained on."""

    name: str
    build: Callable[[], tuple[Any, Any]]


@runtime_checkable
class Adapter(Protocol):
    """Reads one framework's models. An `ede.adapters` entry point names a class that takes no arguments."""

    requires: ClassVar[tuple[str, ...]]
    """The modules that `samples` imports."""

    def recognises(self, model: object) -> bool:
        """Whether this adapter reads the object or `pathlib.Path`. Must not import the framework."""

    def read(self, model: Any) -> Reading:
        """Read the model exactly or raise `ModelError`. Keyword-only parameters are the user's options."""

    def samples(self) -> Iterable[Sample]: ...
