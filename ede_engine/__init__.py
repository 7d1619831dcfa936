"""Evaluates a stage sequence under a plan: numba kernels and their data layout."""

import ede_engine.numba_import  # noqa: F401 (must precede every import of numba)
from ede_core.composite import Composite
from ede_core.plan import Plan
from ede_core.protocol import StageSequence
from ede_core.trees import Trees
from ede_engine.compiled_trees import CompiledTrees
from ede_engine.composite_engine import CompositeEngine
from ede_engine.native.jit import on_compile
from ede_engine.request.builder import GuardBinding
from ede_engine.stage_engine import Decisions, Engine, Quantity
from ede_engine.tree_engine import TreeEngine

__all__ = ["Decisions", "Engine", "Quantity", "TreeEngine", "build_engine", "compile_stages", "on_compile"]


def build_engine(sequence: StageSequence, plan: Plan, guard: GuardBinding | None = None) -> Engine:
    """`guard` is used only by a `TreeEngine`. The caller audits other engines."""
    if isinstance(sequence, Trees) or (isinstance(sequence, Composite) and sequence.has_only_trees):
        return TreeEngine(sequence, plan, guard)
    if isinstance(sequence, Composite):
        members = [build_engine(m.sequence, Plan.exact(m.sequence)) for m in sequence.members]
        return CompositeEngine(sequence, plan, members)
    return Engine(sequence, plan)


def compile_stages(sequence: StageSequence) -> StageSequence:
    """Return `sequence` with kernel-backed stage scoring where available. `Trees` remain `Trees`."""
    if isinstance(sequence, Composite):
        return sequence.map_members(compile_stages)
    return CompiledTrees.from_trees(sequence) if type(sequence) is Trees else sequence
