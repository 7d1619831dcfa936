"""Checkpoint placement."""

from dataclasses import replace

import numpy as np

from ede_core.arrays import Array
from ede_core.cost import CostModel
from ede_core.plan import Plan
from ede_core.protocol import StageSequence


def count_stages_per_round(sequence: StageSequence) -> int:
    """Return the number of stages in a boosting round: one per output, or 1 for vector-valued stages."""
    return len(np.unique(sequence.first_output))


def build_evenly_spaced_plan(sequence: StageSequence, block: int) -> Plan:
    """Return a plan in the model's stage order, with a checkpoint every `block` stages and no exits."""
    checkpoints = np.append(np.arange(block, sequence.n_stages, block), sequence.n_stages).astype(np.int32)
    bounds = np.full((len(checkpoints), sequence.head.n_classes), np.inf)
    return replace(Plan.exact(sequence), checkpoints=checkpoints, bounds=bounds)


def make_forced_exit_bounds(n_classes: int) -> Array:
    """Return the (classes,) bounds of a checkpoint at which every row exits with its leading class."""
    # With two classes, class 0 is tested first, so only class 1 may have a negative bound.
    return np.array([0.0, -1.0]) if n_classes == 2 else np.full(n_classes, -1.0)


def select_checkpoints(costs: CostModel, order: Array, candidates: Array, active_fractions: Array) -> Array:
    """Return the indices of the `candidates` that minimise the expected cost, by dynamic programming.

    candidates: increasing stage counts. The last is the full model and is always selected.
    active_fractions: the fraction of rows that have not exited after each candidate.
    """
    stage_counts, entering_fractions = np.append(0, candidates), np.append(1.0, active_fractions)
    block_costs = entering_fractions * costs.compute_block_costs(order, stage_counts, stage_counts[:, None])
    min_costs, previous = np.zeros(len(stage_counts)), np.zeros(len(stage_counts), np.intp)
    for stop in range(1, len(stage_counts)):
        totals = min_costs[:stop] + block_costs[stop, :stop]
        previous[stop] = totals.argmin()
        min_costs[stop] = totals.min()
    selected = [len(candidates)]
    while previous[selected[-1]]:
        selected.append(int(previous[selected[-1]]))
    return np.array(selected[::-1]) - 1
