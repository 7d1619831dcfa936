"""The protocols, the neutral model, plans and stoppers. Adapters import only the names exported here."""

from ede_core.arrays import Array, Label, Precision, bisect_float_threshold, require_array, round_down
from ede_core.builder import LinearLeaf, TreeBuilder, build_linear_model
from ede_core.composite import Composite, Member
from ede_core.composite_builder import CompositeBuilder, average_models
from ede_core.encoding import NULL_VALUES, encode_matrix, is_missing
from ede_core.errors import CellError, DriftWarning, EdeError, FormatError, InputError, ModelError, require
from ede_core.head import MAX_OUTPUTS, Head
from ede_core.levels import LevelType, convert_levels
from ede_core.names import format_list, match_columns
from ede_core.plan import Plan, RunningSum, TableLookup, WeightedSum
from ede_core.protocol import (
    Adapter,
    Answers,
    BlockSum,
    Bounded,
    Costed,
    Reading,
    Sample,
    StageSequence,
    Storable,
    Summable,
)
from ede_core.registry import read_model
from ede_core.schema import (
    MAX_COLUMNS,
    NULL_IS_MISSING,
    NULL_IS_REFUSED,
    Absent,
    Column,
    MissingRange,
    NarrowFloats,
    Schema,
    Unseen,
)
from ede_core.step_graph import Slots, StepGraph
from ede_core.steps import (
    CHECKS,
    BaseStep,
    Interpolation,
    Linear,
    Lookup,
    Operation,
    Piecewise,
    Reduction,
    Step,
)
from ede_core.text_hash import hash_category
from ede_core.trees import Trees

__all__ = [
    "CHECKS",
    "MAX_COLUMNS",
    "MAX_OUTPUTS",
    "NULL_IS_MISSING",
    "NULL_IS_REFUSED",
    "NULL_VALUES",
    "Absent",
    "Adapter",
    "Answers",
    "Array",
    "BaseStep",
    "BlockSum",
    "Bounded",
    "CellError",
    "Column",
    "Composite",
    "CompositeBuilder",
    "Costed",
    "DriftWarning",
    "EdeError",
    "FormatError",
    "Head",
    "InputError",
    "Interpolation",
    "Label",
    "LevelType",
    "Linear",
    "LinearLeaf",
    "Lookup",
    "Member",
    "MissingRange",
    "ModelError",
    "NarrowFloats",
    "Operation",
    "Piecewise",
    "Plan",
    "Precision",
    "Reading",
    "Reduction",
    "RunningSum",
    "Sample",
    "Schema",
    "Slots",
    "StageSequence",
    "Step",
    "StepGraph",
    "Storable",
    "Summable",
    "TableLookup",
    "TreeBuilder",
    "Trees",
    "Unseen",
    "WeightedSum",
    "average_models",
    "bisect_float_threshold",
    "build_linear_model",
    "convert_levels",
    "encode_matrix",
    "format_list",
    "hash_category",
    "is_missing",
    "match_columns",
    "read_model",
    "require",
    "require_array",
    "round_down",
]
