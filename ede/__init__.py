"""Fast serving for tree ensembles: exact, or with early exit under a certified bound."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ede_core.errors import DriftWarning, EdeError, FormatError, InputError, ModelError
from ede_core.report import Report

if TYPE_CHECKING:
    from ede.integrations.accelerate import accelerate as accelerate
    from ede.integrations.dask import predict_dask
    from ede.integrations.sklearn import EarlyExitClassifier as EarlyExitClassifier
    from ede.integrations.spark import predict_spark
    from ede_compiler.build import compile_library
    from ede_converters.convert import convert
    from ede_core.stoppers import CCAL, DBP, EDE, SPRT, Calibration, Ranked, Stopper
    from ede_runtime.contributions import Reasons
    from ede_runtime.monitoring.audit import Audit
    from ede_runtime.monitoring.guard import GuardState
    from ede_runtime.predictor import Evaluation, Predictor, load, load_bytes

# Each module is imported on first use, so that a serving process loads no conversion code.
_LAZY_EXPORTS = {
    "ede.integrations.accelerate": ("accelerate",),
    "ede.integrations.dask": ("predict_dask",),
    "ede.integrations.sklearn": ("EarlyExitClassifier",),
    "ede.integrations.spark": ("predict_spark",),
    "ede_compiler.build": ("compile_library",),
    "ede_converters.convert": ("convert",),
    "ede_core.stoppers": ("CCAL", "DBP", "EDE", "SPRT", "Calibration", "Ranked", "Stopper"),
    "ede_runtime.contributions": ("Reasons",),
    "ede_runtime.monitoring.audit": ("Audit",),
    "ede_runtime.monitoring.guard": ("GuardState",),
    "ede_runtime.predictor": ("Evaluation", "Predictor", "load", "load_bytes"),
}

# Names that need scikit-learn are left out, so that `from ede import *` works without it.
__all__ = [
    "CCAL",
    "DBP",
    "EDE",
    "SPRT",
    "Audit",
    "Calibration",
    "DriftWarning",
    "EdeError",
    "Evaluation",
    "FormatError",
    "GuardState",
    "InputError",
    "ModelError",
    "Predictor",
    "Ranked",
    "Reasons",
    "Report",
    "Stopper",
    "compile_library",
    "convert",
    "load",
    "load_bytes",
    "predict_dask",
    "predict_spark",
]


def __getattr__(name: str) -> Any:
    for module_name, names in _LAZY_EXPORTS.items():
        if name in names:
            globals()[name] = getattr(import_module(module_name), name)
            return globals()[name]
    raise AttributeError(f"module 'ede' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
