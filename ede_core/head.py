"""The head: how the sum of the stage scores becomes a margin, an output and a label."""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ede_core.arrays import PRECISIONS, Array, Label, Precision, bisect_float_threshold
from ede_core.errors import InputError, ModelError, require
from ede_core.step_graph import Slots, StepGraph, StepProgram
from ede_core.steps import BaseStep, Operation, Reduction, count_slots

MAX_OUTPUTS = 10_000

_LABEL_DTYPE_PATTERN = re.compile(r"object|bool|(u?int|float)\d+|(datetime|timedelta)64\[\w+\]")

_ELEMENTWISE_LINKS: dict[str, tuple[tuple[Operation, float | None], ...]] = {
    "identity": (),
    "sigmoid": (("sigmoid", None),),
    "exp": (("exp", None),),
    "expm1": (("expm1", None),),
    "softplus": (("exp", None), ("log1p", None)),
    "signed_square": (("signed_square", None),),
    "step": (("greater", 0.0),),
}
LINKS = (*_ELEMENTWISE_LINKS, "softmax")


@dataclass(frozen=True)
class Head:
    """The last part of a model.

        total  = base + the stage scores, added in order, in `precision`
        margin = total / divisor + offset
        output = steps(link(margin * link_scale))

    classes: the labels, or `None` for a regressor or a multi-label classifier.
    cutoff: with two classes, the second is chosen when the margin is above it. Required with one output.
        With two outputs it applies to the second margin, or under softmax to their difference.
    argmax_of: without a cutoff, the label is the first maximum of the margins or of the outputs.
    threshold: the user's threshold on the output, if `cutoff` was derived from one. Informational.
    is_regressor: the classes are (False, True) only because a threshold was set on a regressor's value.
    steps: applied to the link's results, such as a target's inverse transform. The first `n_outputs` slots
        hold the outputs afterwards, unless `output_slots` names others.
    is_multilabel: each output is an independent label, 1 where its margin is above `cutoff`.
    is_anomaly_detector: the output is an anomaly score (`score_samples`), not a probability.
    has_probabilities: false for a classifier that has only margins, such as an SVM.
    prefers_last_class: without a cutoff, the label is the last maximum instead of the first.
    base_margin_replaces_base: the user's `base_margin` replaces `base`, as in XGBoost.
    label_dtype: the NumPy dtype of the framework's labels, if not the default for `classes`. Dates and
        durations are stored in `classes` as integers, in the unit of this dtype.
    """

    base: tuple[float, ...]
    link: str = "identity"
    classes: tuple[Label, ...] | None = None
    cutoff: float | None = None
    precision: Precision = "float64"
    link_scale: float = 1.0
    divisor: float = 1.0
    offset: tuple[float, ...] | None = None
    argmax_of: Literal["margin", "output"] = "margin"
    threshold: float | None = None
    is_regressor: bool = False
    steps: tuple[BaseStep, ...] = ()
    output_slots: tuple[int, ...] | None = None
    is_multilabel: bool = False
    is_anomaly_detector: bool = False
    has_probabilities: bool = True
    prefers_last_class: bool = False
    base_margin_replaces_base: bool = False
    label_dtype: str | None = None

    def __post_init__(self) -> None:
        require(self.link in LINKS, f"unknown link {self.link!r}")
        require(self.precision in PRECISIONS, f"unknown precision {self.precision!r}")
        require(self.argmax_of in ("margin", "output"), f"unknown label rule {self.argmax_of!r}")
        require(self.n_outputs <= MAX_OUTPUTS, f"a model can have at most {MAX_OUTPUTS:,} outputs")
        require(self.base and np.isfinite(self.base).all(), "the base score must be finite")
        require(0 < self.divisor < np.inf and 0 < self.link_scale < np.inf, "scales must be positive")
        slot_count = count_slots(self.steps, self.n_outputs)
        if self.output_slots is not None:
            require(
                len(self.output_slots) == self.n_outputs
                and all(0 <= s < slot_count for s in self.output_slots),
                f"output_slots must name {self.n_outputs} slots from 0 to {slot_count - 1}",
            )
        if self.offset is not None:
            require(len(self.offset) == self.n_outputs, "the offset needs one value per output")
            require(np.isfinite(self.offset).all(), "the offset must be finite")
        if self.is_multilabel:
            require(
                self.classes is None and self.cutoff is not None, "multi-label needs a cutoff, not classes"
            )
        if self.cutoff is not None:
            require(
                (self.n_classes == 2 or self.is_multilabel) and not np.isnan(self.cutoff),
                "a cutoff is a number between 2 classes",
            )
        if self.classes is not None:
            require(
                all(isinstance(c, Label) for c in self.classes), "labels must be text, numbers or booleans"
            )
            require(
                len(set(self.classes)) == self.n_classes >= 2, "a classifier needs 2 or more distinct labels"
            )
            require(
                self.n_outputs == self.n_classes or (self.n_outputs == 1 and self.cutoff is not None),
                "a classifier needs one output per class, or one output and a cutoff",
            )
            self.create_label_array()

    @property
    def printable_classes(self) -> tuple[Label, ...]:
        """The classes for text output, in which dates and durations are text rather than integers."""
        labels = self.create_label_array()
        return tuple(labels.astype(str).tolist()) if labels.dtype.kind in "mM" else self.classes or ()

    def find_class_index(self, label: Any) -> int | None:
        """Return the index of `label` in `classes`. A date or duration may be any object or text for it."""
        if self.label_dtype and np.dtype(self.label_dtype).kind in "mM" and type(label) is not int:
            labels = self.create_label_array()
            with suppress(TypeError, ValueError):
                return next(iter(np.flatnonzero(labels == labels.dtype.type(label)).tolist()), None)
        return self._class_indices.get(label) if isinstance(label, Hashable) else None

    @cached_property
    def _class_indices(self) -> dict[Hashable, int]:
        return {label: index for index, label in enumerate(self.classes or ())}

    def create_label_array(self) -> Array:
        """Return the classes in the dtype in which the framework returns them."""
        classes = self.classes or ()
        if self.label_dtype is None:
            labels = np.array(classes)
            return labels if tuple(labels.tolist()) == classes else np.array(classes, object)
        problem = f"label_dtype {self.label_dtype[:40]!r} cannot hold the classes"
        require(_LABEL_DTYPE_PATTERN.fullmatch(self.label_dtype), problem)
        try:
            labels = np.array(classes, self.label_dtype)
        except TypeError, ValueError, OverflowError:
            raise ModelError(problem) from None
        require(
            tuple((labels.view(np.int64) if labels.dtype.kind in "mM" else labels).tolist()) == classes,
            problem,
        )
        return labels

    @property
    def n_outputs(self) -> int:
        return len(self.base)

    @property
    def n_classes(self) -> int:
        return len(self.classes or ())

    @property
    def predicts_probabilities(self) -> bool:
        is_classifier = self.is_multilabel or (self.classes is not None and not self.is_regressor)
        return is_classifier and self.has_probabilities and not self.is_anomaly_detector

    # Each quantity is defined once, as steps in a graph. The engine compiles those steps, and the
    # `compute_` methods below evaluate them with NumPy.

    def add_margins(self, graph: StepGraph, totals: Slots) -> Slots:
        slots = totals
        if self.divisor != 1:
            slots = graph.apply("divide", slots, self.divisor, precision=self.precision)
        if self.offset is not None:
            slots = graph.apply("add", slots, self.offset, precision=self.precision)
        return slots

    def add_outputs(self, graph: StepGraph, margins: Slots) -> Slots:
        slots = margins
        if self.link_scale != 1:
            slots = graph.apply("multiply", slots, self.link_scale, precision=self.precision)
        if self.link == "softmax":
            slots = graph.add_step(Reduction("softmax", slots, precision=self.precision))
        for operation, operand in _ELEMENTWISE_LINKS.get(self.link, ()):
            slots = graph.apply(operation, slots, operand, precision=self.precision)
        slots = graph.inline_steps(self.steps, slots)
        return tuple(slots[slot] for slot in self.output_slots or range(self.n_outputs))

    def add_probabilities(self, graph: StepGraph, margins: Slots) -> Slots:
        """One probability per class or label. Raises `InputError` if the model has none."""
        if self.is_anomaly_detector:
            raise InputError(
                "an anomaly detector has no probabilities. Use score_samples or decision_function."
            )
        if self.is_regressor or not (self.classes or self.is_multilabel):
            raise InputError("a regressor has no probabilities. Use predict or decision_function.")
        if not self.has_probabilities:
            raise InputError("this model's margin is not a probability. Use predict or decision_function.")
        outputs = self.add_outputs(graph, margins)
        if self.n_outputs > 1 or self.is_multilabel:
            return outputs
        complement = graph.apply("add", graph.apply("multiply", outputs, -1), 1, precision=self.precision)
        return complement + outputs

    def add_class_indices(self, graph: StepGraph, margins: Slots) -> Slots:
        """One slot with the index in `classes`, or a 0 or 1 for each label of a multi-label model."""
        if self.cutoff is None:
            scores = margins if self.argmax_of == "margin" else self.add_outputs(graph, margins)
            if not self.prefers_last_class:
                return graph.add_step(Reduction("argmax", scores))
            from_end = graph.add_step(Reduction("argmax", scores[::-1]))
            return graph.apply("add", graph.apply("multiply", from_end, -1), len(scores) - 1)
        scores = margins if self.is_multilabel else margins[-1:]
        if self._compares_difference and not self.is_multilabel:
            difference = graph.add_weighted_sum([margins[:1], margins[1:]], [-1, 1])
            scores = graph.apply("copy", difference, precision=self.precision)
        return graph.apply("greater", scores, self.cutoff)

    def compute_margins(self, totals: Array) -> Array:
        """Convert (rows, outputs) totals to margins."""
        return self._evaluate_quantity(self.add_margins, totals).astype(totals.dtype, copy=False)

    def compute_outputs(self, margins: Array) -> Array:
        return self._evaluate_quantity(self.add_outputs, margins).astype(margins.dtype, copy=False)

    def compute_probabilities(self, margins: Array) -> Array:
        """The (rows, classes) probabilities, as the framework's `predict_proba` gives them."""
        return self._evaluate_quantity(self.add_probabilities, margins).astype(margins.dtype, copy=False)

    def predict_classes(self, margins: Array) -> Array:
        """The full model's (rows,) indices in `classes`, or a multi-label model's (rows, outputs) labels."""
        indices = self._evaluate_quantity(self.add_class_indices, margins).astype(np.intp)
        return indices if self.is_multilabel else indices[:, 0]

    @cached_property
    def _programs(self) -> dict[str, StepProgram]:
        return {}

    def _evaluate_quantity(self, add_quantity: Callable[[StepGraph, Slots], Slots], values: Array) -> Array:
        name = add_quantity.__name__
        if name not in self._programs:
            graph = StepGraph()
            self._programs[name] = graph.extract_program(
                add_quantity(graph, graph.add_inputs(self.n_outputs))
            )
        return self._programs[name].evaluate(values)

    def cut_at(self, threshold: float, *, inclusive: bool = False) -> Head:
        """A two-class head that chooses the second class when the last output is above `threshold`."""

        def is_above(margin: Array) -> Array:
            margins = np.column_stack([np.zeros_like(margin), margin])[:, -self.n_outputs :]
            output = self.compute_outputs(margins)[:, -1]
            return output >= threshold if inclusive else output > threshold

        cutoff = bisect_float_threshold(is_above, self.precision)
        return replace(self, classes=self.classes or (False, True), cutoff=cutoff)

    def with_threshold(self, threshold: float) -> Head:
        """Apply the user's threshold to a binary classifier's probability, or to a regressor's value."""
        is_regressor = self.classes is None
        if self.is_multilabel or self.n_outputs > (1 if is_regressor else 2):
            raise InputError(
                f"threshold needs a binary classifier or a regressor with one output; this model has "
                f"{self.n_outputs} outputs. Leave it out."
            )
        if not self.has_probabilities:
            raise InputError(
                "this model has no probability to compare with a threshold. Omit threshold, or threshold the "
                "margin with FixedThresholdClassifier(response_method='decision_function')."
            )
        is_value = is_regressor or self.is_anomaly_detector
        if not (np.isfinite(threshold) if is_value else 0 < threshold < 1):
            expected = "a finite value" if is_value else "a probability between 0 and 1"
            raise InputError(f"threshold must be {expected}, not {threshold}.")
        head = replace(self.cut_at(threshold), threshold=float(threshold), is_regressor=is_regressor)
        if self.steps:
            head._require_monotone_cutoff(threshold)
        return head

    def describe_threshold(self) -> str | None:
        """The rule that chooses the second of two classes, in words; `None` for any other model."""
        if self.n_classes != 2:
            return None
        quantity = "the value" if self.is_regressor else "score_samples"
        if self.predicts_probabilities:
            quantity = "its probability"
        threshold = self.threshold
        if threshold is None and (self.predicts_probabilities or self.is_anomaly_detector):
            margins = np.array([[0.0, self.cutoff or 0.0]])[:, -self.n_outputs :]
            is_even = self.cutoff is None
            threshold = 0.5 if is_even else float(self.compute_outputs(margins)[0, -1])
        elif threshold is None:
            quantity, threshold = "the margin", round(self.cutoff or 0.0, 12) + 0.0
        return f"{self.printable_classes[1]!r} when {quantity} is above {threshold:.6g}"

    def _require_monotone_cutoff(self, threshold: float) -> None:
        """A cutoff on the margin stands for a threshold on the output only if `steps` are increasing."""
        magnitudes = np.geomspace(1e-6, 1e6, 200)
        margins = np.zeros((2 * len(magnitudes), self.n_outputs), self.precision)
        margins[:, -1] = np.append(-magnitudes, magnitudes)
        outputs = self.compute_outputs(margins)[:, -1]
        if not (np.isnan(outputs) | ((outputs > threshold) == self.predict_classes(margins))).all():
            raise InputError(
                "threshold needs an output that increases with the margin, and this model's output "
                "transform does not. Leave it out, and compare the predictions yourself."
            )

    # Plans see a model through its decision scores, in units of the margin. Two classes have one score,
    # positive for the second class. Otherwise each class has a score, and the largest wins.

    @property
    def n_scores(self) -> int:
        return 1 if self.n_classes == 2 else self.n_outputs

    @property
    def _compares_difference(self) -> bool:
        return self.n_outputs == 2 and (self.cutoff is None or self.link == "softmax")

    def project_scores(self, values: Array, first_output: Array) -> tuple[Array, Array]:
        """Convert (stages, ..., width) stage scores to their increments of the decision scores.

        Returns the increments, of width 1 or `n_scores`, and the first decision score of each stage.
        """
        if self.n_scores == self.n_outputs:
            return values / self.divisor, first_output
        contrast = np.array([-1.0 if self._compares_difference else 0.0, 1.0]) / self.divisor
        if values.shape[-1] == 2:
            return (values @ contrast)[..., None], first_output
        return values * contrast[first_output].reshape(-1, *[1] * (values.ndim - 1)), first_output * 0

    @cached_property
    def initial_scores(self) -> Array:
        """The (n_scores,) decision scores before any stage."""
        totals = (np.array([self.base]) / self.divisor + (self.offset or 0.0)) * self.divisor
        # An unreachable cutoff is clipped, so that the scores stay finite in float32.
        cutoff = np.clip(self.cutoff or 0.0, -1e30, 1e30)
        return self.project_scores(totals, np.zeros(1, np.int32))[0][0] - cutoff
