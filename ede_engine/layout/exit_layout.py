"""Builds the checkpoints that the kernels apply, and the bounds that make their exact labels exact."""

import numpy as np

from ede_core.arrays import round_down
from ede_core.lossless_bounds import compute_lossless_bounds
from ede_core.plan import Plan, TableLookup, WeightedSum
from ede_core.rounding import compute_margin_magnitude
from ede_core.trees import Trees
from ede_engine.layout.forest_layout import ForestLayout
from ede_engine.layout.kernel_structs import ExitLayout

_LOSSLESS_BLOCK_COUNT, _MIN_LOSSLESS_BLOCK_SIZE = 16, 4


def build_exact_plan(forest: ForestLayout) -> Plan:
    """Return a plan in the model's order whose exits cannot change a label. Its bounds ignore rounding.

    A vote is often decided soon after half of the trees. Shallow trees are too cheap to gain from that, and
    wide rows are traversed one at a time, which is slow for a small block.
    """
    trees, plan = forest.trees, Plan.exact(forest.trees)
    # The cost of a checkpoint grows with the number of scores.
    step = max(trees.n_stages // _LOSSLESS_BLOCK_COUNT, _MIN_LOSSLESS_BLOCK_SIZE, trees.head.n_scores // 2)
    early_checkpoints = np.arange(trees.n_stages // 2 + 1 + step // 4, trees.n_stages - step // 2, step)
    if (
        forest.is_shallow.all()
        or forest.is_wide
        or not len(early_checkpoints)
        or trees.linear_leaves is not None
        or compute_tie_tolerances(trees)[1] < np.inf
    ):
        return plan
    checkpoints = np.append(early_checkpoints, trees.n_stages).astype(np.int32)
    bounds = compute_lossless_bounds(*trees.score_ranges(), plan.order, checkpoints)
    return Plan(plan.order, checkpoints, bounds)


def build_exit_layout(trees: Trees, plan: Plan, quantization_error: float, *, is_exact: bool) -> ExitLayout:
    """`quantization_error` is the error of each of the kernel's sums, beyond float32 rounding."""
    update, shape = plan.update, (len(plan.checkpoints), trees.head.n_scores)
    zeros, ones = np.zeros(shape), np.ones(shape)
    carry, gain, bias, low, scale, tables = zeros, ones, zeros, zeros, zeros, np.zeros((*shape, 0))
    if isinstance(update, WeightedSum):
        carry, gain, bias = update.carry, update.gain, update.bias
    elif isinstance(update, TableLookup):
        carry, gain, low, scale, tables = ones, zeros, update.low, update.scale, update.tables
    tolerance, saturation = compute_tie_tolerances(trees)
    tolerance += min(trees.head.n_scores, 2) * quantization_error
    exit_bounds = plan.bounds + tolerance if is_exact else plan.bounds
    bounds = np.append(exit_bounds, np.full(plan.bounds.shape[1], tolerance))
    with np.errstate(over="ignore"):
        return ExitLayout(
            carry=carry.astype(np.float32).ravel(),
            gain=gain.astype(np.float32).ravel(),
            bias=bias.astype(np.float32).ravel(),
            low=low.astype(np.float32).ravel(),
            scale=scale.astype(np.float32).ravel(),
            tables=tables.astype(np.float32).ravel(),
            cell_count=tables.shape[2],
            bounds=round_down(bounds, np.float32),
            saturation=np.array([saturation], np.float32),
            is_exact=is_exact,
        )


def compute_tie_tolerances(trees: Trees) -> tuple[float, float]:
    """Return the rounding tolerance and the saturation level of the decision scores.

    A lead above the tolerance in the kernel's float32 sum implies the same label in the framework's sum.
    Above the saturation level, the link may round two classes to a tie.
    """
    head = trees.head
    if trees.linear_leaves is not None:  # their scores, and so the rounding errors, are unbounded
        return np.inf, np.inf
    epsilon = float(np.finfo(head.precision).eps)
    addition_count = np.bincount(trees.first_output).max() * (2 if head.n_scores < head.n_outputs else 1) + 4
    magnitude = compute_margin_magnitude(head, trees.max_abs_score_sum) + np.abs(head.initial_scores).max()
    sum_error = addition_count * magnitude * (float(np.finfo(np.float32).eps) + epsilon) / 2
    tolerance = min(head.n_outputs, 2) * sum_error + 1e-30
    if head.cutoff is not None or head.argmax_of == "margin":
        return tolerance, np.inf
    if head.steps:  # they may reorder the outputs, or round them to a tie
        return np.inf, np.inf
    if head.link == "identity":
        return tolerance, np.inf
    if head.link == "softmax":
        return tolerance + 8 * epsilon / head.link_scale, np.inf
    if head.link == "sigmoid" and head.n_scores > 1:
        saturation = -np.log(epsilon) / 3
        return tolerance + 16 * epsilon * np.exp(saturation) / head.link_scale, saturation / head.link_scale
    return np.inf, np.inf
