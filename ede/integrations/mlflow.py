"""An MLflow flavour for `.ede` files, with a pyfunc that returns labels or probabilities."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import yaml
from mlflow.artifacts import download_artifacts
from mlflow.models import Model, ModelSignature
from mlflow.models.model import MLMODEL_FILE_NAME
from mlflow.models.utils import _save_example
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType
from mlflow.utils.environment import _process_pip_requirements, _PythonEnv

from ede.integrations.methods import ModelSource, call_method, load_source
from ede_core.arrays import Array
from ede_core.errors import FormatError, InputError
from ede_runtime.predictor import Predictor, load

FLAVOR_NAME = "ede"
_MODEL_FILE, _CONDA_FILE, _PYTHON_FILE = "model.ede", "conda.yaml", "python_env.yaml"


def save_model(
    ede_model: ModelSource,
    path: str | os.PathLike[str],
    *,
    method: str = "predict",
    signature: ModelSignature | None = None,
    input_example: Any = None,
    pip_requirements: Sequence[str] | str | None = None,
    extra_pip_requirements: Sequence[str] | str | None = None,
    metadata: dict[str, Any] | None = None,
    mlflow_model: Model | None = None,
) -> None:
    """Save a predictor, or a `.ede` file, as an MLflow model in the new or empty directory `path`.

    method: what the pyfunc computes, unless a request's `params` name another method.
    signature: by default, the model's columns, the result of `method`, and the params `method` and `exact`.

    The other parameters are those of MLflow's own flavours.
    """
    predictor, directory = load_source(ede_model), Path(path)
    empty_result = call_method(predictor, method, [], exact=True)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"path {directory} already exists and is not an empty directory. Choose another.")
    conda_environment, requirements, constraints = _process_pip_requirements(
        get_default_pip_requirements(), pip_requirements, extra_pip_requirements
    )

    directory.mkdir(parents=True, exist_ok=True)
    predictor.save(directory / _MODEL_FILE)
    model = mlflow_model or Model()
    model.signature = signature or _build_signature(predictor, method, empty_result)
    model.metadata = metadata or model.metadata
    _save_example(model, input_example, str(directory))
    model.add_flavor(FLAVOR_NAME, data=_MODEL_FILE, method=method, ede_version=version("ede-core"))
    mlflow.pyfunc.add_to_model(model, loader_module=__name__, conda_env=_CONDA_FILE, python_env=_PYTHON_FILE)
    model.save(directory / MLMODEL_FILE_NAME)

    (directory / _CONDA_FILE).write_text(yaml.safe_dump(conda_environment), "utf-8")
    (directory / "requirements.txt").write_text("\n".join(requirements), "utf-8")
    if constraints:
        (directory / "constraints.txt").write_text("\n".join(constraints), "utf-8")
    _PythonEnv.current().to_yaml(directory / _PYTHON_FILE)


def log_model(ede_model: ModelSource, name: str | None = None, **options: Any) -> Any:
    """Log a predictor to the active run, and return MLflow's `ModelInfo`.

    options: those of `save_model`, and of `mlflow.models.Model.log`, such as `registered_model_name`.
    """
    artifact_path = options.pop("artifact_path", None)
    return Model.log(artifact_path, sys.modules[__name__], name=name, ede_model=ede_model, **options)


def load_model(
    model_uri: str | os.PathLike[str],
    dst_path: str | None = None,
    *,
    threads: int | None = None,
    guard: bool = True,
) -> Predictor:
    """Load the predictor from a directory or an MLflow URI. `threads` and `guard` are as for `ede.load`."""
    directory = Path(download_artifacts(os.fspath(model_uri), dst_path=dst_path))
    if FLAVOR_NAME not in Model.load(directory).flavors:
        raise FormatError(f"{model_uri} has no {FLAVOR_NAME!r} flavour. Convert its model, and save that.")
    return load(directory / _MODEL_FILE, threads=threads, guard=guard)


def get_default_pip_requirements() -> list[str]:
    return [f"{name}=={version(name)}" for name in ("ede-core", "pandas")]


class _PyfuncModel:
    def __init__(self, predictor: Predictor, method: str) -> None:
        self._predictor, self._method = predictor, method

    def get_raw_model(self) -> Predictor:
        return self._predictor

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Array:
        params = params or {}
        try:
            method = params.get("method", self._method)
            return call_method(self._predictor, method, model_input, exact=params.get("exact", False))
        except InputError as error:  # MLflow's server answers this with 400 and the message
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from error


def _load_pyfunc(path: str) -> _PyfuncModel:
    """MLflow's entry point. A server loads the model before it reports itself healthy."""
    predictor = load_model(path)
    predictor.warm_up()
    return _PyfuncModel(predictor, Model.load(path).flavors[FLAVOR_NAME]["method"])


def _build_signature(predictor: Predictor, method: str, empty_result: Array) -> ModelSignature:
    # MLflow's own types would reject pandas categories and int64 columns. The predictor validates the values.
    inputs: list[ColSpec | TensorSpec] = [
        ColSpec(AnyType(), column.name) for column in predictor.sequence.schema.columns
    ]
    dtype = np.dtype(str) if empty_result.dtype.kind in "UO" else empty_result.dtype
    params = [ParamSpec("method", "string", method), ParamSpec("exact", "boolean", False)]
    return ModelSignature(
        Schema(inputs), Schema([TensorSpec(dtype, (-1, *empty_result.shape[1:]))]), ParamSchema(params)
    )
