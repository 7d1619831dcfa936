"""The steps of docs/format.md in float64, with the standard library alone."""

import bisect
import math
import operator
import struct
from statistics import NormalDist


def round_to(precision, x):
    if precision != "float32" or not abs(x) < 3.4028235e38:
        return x
    return struct.unpack("f", struct.pack("f", x))[0]


def require(x, is_accepted):
    if not is_accepted:
        raise ValueError(f"the row is refused: {x}")
    return x


BINARY_OPERATIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": math.pow,
    "minimum": lambda x, c: c if x > c or math.isnan(c) else x,
    "maximum": lambda x, c: c if x < c or math.isnan(c) else x,
    "fill": lambda x, c: c if math.isnan(x) else x,
    "blank": lambda x, c: math.nan if x == c else x,
    "greater": lambda x, c: float(x > c),
    "equal": lambda x, c: float(x == c),
}
UNARY_OPERATIONS = {
    "copy": lambda x: x,
    "exp": math.exp,
    "expm1": math.expm1,
    "log": math.log,
    "log1p": math.log1p,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "logit": lambda x: math.log(x / (1 - x)),
    "normal_cdf": NormalDist().cdf,
    "probit": NormalDist().inv_cdf,
    "signed_square": lambda x: x * abs(x),
    "require_number": lambda x: require(x, not math.isnan(x)),
    "require_finite": lambda x: require(x, not math.isinf(x)),
    "require_positive": lambda x: require(x, not x <= 0),
}


def look_up(step, values):
    if any(map(math.isnan, values)):
        return step["table"][-1]
    key = values[0]
    if multipliers := step.get("multipliers"):
        key = (sum(m * int(x) for m, x in zip(multipliers, values, strict=True)) + 2**63) % 2**64 - 2**63
    return step["table"][step["keys"].index(key) if key in step["keys"] else -2]


def interpolate(step, x):
    xs, ys = step["x"], step["y"]
    low = max(bisect.bisect_right(xs, x) - 1, 0)
    if math.isnan(x) or x <= xs[low] or low == len(xs) - 1:
        return x if math.isnan(x) else ys[low]
    return (ys[low + 1] - ys[low]) / (xs[low + 1] - xs[low]) * (x - xs[low]) + ys[low]


def compute_softmax(values):
    powers = [math.exp(x - max(values)) for x in values]
    return [power / sum(powers) for power in powers]


def compute_results(step, values):
    match step["operation"]:
        case name if name in BINARY_OPERATIONS:
            return list(map(BINARY_OPERATIONS[name], values, step["operands"], strict=True))
        case "lookup":
            return look_up(step, values)
        case "piecewise":
            return [
                step["values"][-1 if math.isnan(x) else bisect.bisect_left(step["edges"], x)] for x in values
            ]
        case "interpolate":
            return [interpolate(step, x) for x in values]
        case "linear":
            sums = [sum(w * x for w, x in zip(row, values, strict=True) if w) for row in step["weights"]]
            return list(map(operator.add, sums, step["bias"], strict=True))
        case "softmax":
            return compute_softmax(values)
        case "normalize":
            return [x / sum(values) if sum(values) else step.get("fallback", 0.0) for x in values]
        case "argmax":
            return [float(values.index(max(values)))]
        case "sort":
            return sorted(values, key=lambda x: (math.isnan(x), x))
    return list(map(UNARY_OPERATIONS[step["operation"]], values))


def apply_steps(steps, values, selected=None):
    slots = dict(enumerate(values))
    for step in steps:
        precision = step.get("precision")
        results = compute_results(step, [round_to(precision, slots[i]) for i in step["features"]])
        for slot, x in zip(step.get("targets") or step["features"], results, strict=True):
            slots[slot] = round_to(precision, x)
    return [slots[slot] for slot in selected or range(len(slots))]
