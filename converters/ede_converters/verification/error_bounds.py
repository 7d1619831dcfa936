"""Propagates a bound on rounding errors through steps, from members' margins to a model's results."""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.step_graph import StepProgram
from ede_core.steps import BaseStep, Linear, Reduction, Step, count_slots

# The float64 value also covers rounding inside stages that are computed, such as SVM kernels.
EPSILONS = {"float32": float(np.finfo(np.float32).eps), "float64": 1e-12}
_EXACT_OPERATIONS = ("argmax", "equal", "greater", "maximum", "minimum")
_ULPS_PER_STEP = 2


class BoundedValues(NamedTuple):
    """(rows, slots) values, and the largest difference from the framework's that rounding explains."""

    values: Array
    errors: Array


def propagate_errors(program: StepProgram, inputs: BoundedValues) -> BoundedValues:
    """Evaluate `program` on `inputs`. Each step amplifies the errors of its inputs and adds its own."""
    input_count = len(program.inputs)
    values, errors = np.zeros((2, len(inputs.values), count_slots(program.steps, input_count)))
    values[:, :input_count], errors[:, :input_count] = (array[:, program.inputs] for array in inputs)
    with np.errstate(all="ignore"):
        for step in program.steps:
            x, x_errors = values[:, step.features].astype(step.precision), errors[:, step.features]
            results = step.apply(x)
            bounds = _bound_change(step, x, x_errors, results)
            if step.operation not in _EXACT_OPERATIONS:
                magnitudes = (
                    np.abs(x) @ np.abs(step.weights.T) if isinstance(step, Linear) else np.abs(results)
                )
                bounds = bounds + _ULPS_PER_STEP * EPSILONS[step.precision] * magnitudes
            values[:, step.written_slots], errors[:, step.written_slots] = results, bounds
    return BoundedValues(values[:, program.outputs], errors[:, program.outputs])


def _bound_change(step: BaseStep, x: Array, errors: Array, results: Array) -> Array:
    """Bound the change in `results` when each value of `x` moves by at most its entry in `errors`."""
    if isinstance(step, Linear):
        return errors @ np.abs(step.weights.T)
    if isinstance(step, Reduction):
        return _bound_reduction(step, x, errors, results)
    if isinstance(step, Step) and step.operation == "equal":
        return ((errors > 0) & (np.abs(x - step.operands) <= errors)).astype(np.float64)
    # An end of the interval may lie outside the function's domain, so NaN is ignored.
    low, high = (np.abs(step.apply((x + sign * errors).astype(x.dtype)) - results) for sign in (-1, 1))
    return np.fmax(np.fmax(low, high), 0)


def _bound_reduction(step: Reduction, x: Array, errors: Array, results: Array) -> Array:
    if step.operation == "softmax":
        return results * np.expm1(2 * errors.max(axis=1, keepdims=True))
    total_errors = errors.sum(axis=1, keepdims=True)
    if step.operation == "normalize":
        smallest_sums = np.maximum(x.sum(axis=1, keepdims=True) - total_errors, np.finfo(np.float64).tiny)
        return np.minimum((errors + results * total_errors) / smallest_sums, 1.0)
    lowest_maxima = (x - errors).max(axis=1, keepdims=True)
    is_near_tie = ((x + errors >= lowest_maxima).sum(axis=1, keepdims=True) > 1) & (total_errors > 0)
    return is_near_tie * float(x.shape[1])
