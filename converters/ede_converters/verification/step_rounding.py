"""Perturbs a schema's inexact steps, to estimate how far their rounding can move a margin.

A matrix product or a transcendental function does not round as BLAS or NumPy does. That changes a linear
model's margin slightly, and a tree's by a whole leaf if the feature is within rounding of a threshold.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ede_converters.verification.feature_paths import remove_checks
from ede_core.arrays import Array
from ede_core.encoding import ColumnValues, compute_features
from ede_core.schema import Schema
from ede_core.steps import BaseStep, Linear, Step

_INEXACT_OPERATIONS = frozenset(
    ("linear", "interpolate", "exp", "expm1", "log", "log1p", "logit", "power", "probit", "sigmoid")
)
_PERTURBATION_ULPS = 16
_DIRECTION_COUNT = 4


def has_inexact_steps(schema: Schema) -> bool:
    return any(step.operation in _INEXACT_OPERATIONS for step in schema.steps)


def generate_perturbed_features(schema: Schema, columns: ColumnValues) -> Iterator[Array]:
    """Yield the features with each inexact step off by a few ULPs, in pairs of opposite random directions."""
    schema = remove_checks(schema)
    for seed in range(_DIRECTION_COUNT):
        for sign in (-1, 1):
            steps, precisions = _perturb_steps(schema, columns.precisions, sign, np.random.default_rng(seed))
            yield compute_features(replace(schema, steps=steps), columns._replace(precisions=precisions))


def _perturb_steps(
    schema: Schema, precisions: tuple[str, ...], sign: int, rng: np.random.Generator
) -> tuple[tuple[BaseStep, ...], tuple[str, ...]]:
    """Return the steps, with random relative errors in the inexact ones, and the precision of each."""
    perturbed: list[tuple[BaseStep, str]] = []
    for step, precision in zip(schema.steps, precisions, strict=True):
        scale = sign * _PERTURBATION_ULPS * float(np.finfo(precision).eps)
        if isinstance(step, Linear):
            step = replace(step, weights=step.weights * (1 + scale * rng.normal(size=step.weights.shape)))
        perturbed.append((step, precision))
        if step.operation in _INEXACT_OPERATIONS:
            factors = 1 + scale * rng.choice([-1, 1], step.target_count)
            perturbed.append((Step("multiply", step.written_slots, tuple(factors)), precision))
    return tuple(step for step, _ in perturbed), tuple(precision for _, precision in perturbed)
