"""The peer engines, each on one thread with its fastest settings. Compiled models are cached."""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import treelite
from sklearn.base import is_classifier

from benchmarks.timing import measure_seconds_per_call

COMPILERS = ("lleaves", "pylignum", "TL2cgen")
LLEAVES_VARIABLE = "EDE_BENCH_LLEAVES_PYTHON"
"""The Python of an environment with lleaves, which needs an older llvmlite and Python than EDE does."""
SOURCE_ROOTS = (".", "adapters", "converters")


class NotApplicableError(Exception):
    """The peer cannot run this model."""


@dataclass(frozen=True)
class Peer:
    """A peer engine. `predict` returns labels, values or probabilities, whichever is fastest."""

    predict: Callable[[Any], Any]
    timer: Callable[[Sequence[Any]], float] | None = None

    def measure_seconds(self, batches: Sequence[Any]) -> float:
        return self.timer(batches) if self.timer else measure_seconds_per_call(self.predict, batches)


class Worker:
    """A process that runs `worker.py`. It ends when this object is collected."""

    def __init__(self, python: str, import_paths: Sequence[Path], *loader_arguments: Any) -> None:
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, import_paths))},
        )
        weakref.finalize(self, self._process.communicate)
        pickle.dump(loader_arguments, self._process.stdin)

    def create_peer(self, function_name: str) -> Peer:
        return Peer(
            lambda X: self._call(function_name, [X], False), lambda X: self._call(function_name, X, True)
        )

    def _call(self, *request: Any) -> Any:
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


def create_checkout_peers(
    checkout: Path, path_prefix: Path, model: Any, validation: Any, guarantee: str
) -> list[Peer]:
    """Return another checkout's exact `predict`, early-exit `predict` and `predict_proba`."""
    revision = subprocess.check_output(
        ["git", "rev-parse", "--short", "HEAD"], cwd=checkout, text=True
    ).strip()
    path = Path(f"{path_prefix}-{revision}.ede")
    arguments = (None, None) if path.exists() else (model, validation)
    import_paths = [checkout.resolve() / root for root in SOURCE_ROOTS]
    worker = Worker(sys.executable, import_paths, "checkout", path, *arguments, guarantee)
    return [worker.create_peer(name) for name in ("exact", "early", "proba")]


def get_framework_name(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def create_framework_peer(model: Any, path_prefix: Path) -> Peer:
    if get_framework_name(model) == "lightgbm":
        return Peer(lambda X: model.booster_.predict(X, num_threads=1))
    return Peer(
        model.get_booster().inplace_predict if get_framework_name(model) == "xgboost" else model.predict
    )


def create_lleaves_peer(model: Any, path_prefix: Path) -> Peer:
    if get_framework_name(model) != "lightgbm":
        raise NotApplicableError
    path = f"{path_prefix}.txt"
    model.booster_.save_model(path)
    return Worker(os.environ[LLEAVES_VARIABLE], [], "lleaves", path).create_peer("predict")


def create_lignum_peer(model: Any, path_prefix: Path) -> Peer:
    import lignum

    if get_framework_name(model) not in ("lightgbm", "xgboost"):
        raise NotApplicableError
    is_lightgbm, library = get_framework_name(model) == "lightgbm", Path(f"{path_prefix}-lignum.so")
    path = f"{path_prefix}.{'txt' if is_lightgbm else 'json'}"
    (model.booster_ if is_lightgbm else model.get_booster()).save_model(path)
    if not library.exists():
        lignum.load(path).compile(library=str(library))
    variants = [partial(lignum.load(path, compiled=code).predict, n_jobs=1) for code in (None, str(library))]
    return Peer(variants[0], lambda batches: min(measure_seconds_per_call(v, batches) for v in variants))


def create_onedal_peer(model: Any, path_prefix: Path) -> Peer:
    import daal4py.mb

    daal4py.daalinit(1)
    source = _convert_to_treelite(model) if get_framework_name(model) == "sklearn" else model
    return Peer(daal4py.mb.convert_model(source).predict)


def create_tl2cgen_peer(model: Any, path_prefix: Path) -> Peer:
    import tl2cgen

    path = Path(f"{path_prefix}.so")
    if not path.exists():
        settings = {"quantize": 1, "parallel_comp": 8}
        tl2cgen.export_lib(_convert_to_treelite(model), "gcc", path, params=settings, nthread=1)
    compiled = tl2cgen.Predictor(path, nthread=1)
    return Peer(lambda X: compiled.predict(tl2cgen.DMatrix(np.asarray(X, compiled.threshold_type)))[:, 0])


def create_onnx_peer(model: Any, path_prefix: Path) -> Peer:
    import onnxmltools
    import onnxruntime
    import skl2onnx

    path = Path(f"{path_prefix}.onnx")
    if not path.exists():
        example = np.zeros((1, model.n_features_in_), np.float32)
        types = [("X", onnxmltools.convert.common.data_types.FloatTensorType([None, example.shape[1]]))]
        if get_framework_name(model) == "lightgbm":
            graph = onnxmltools.convert_lightgbm(model, initial_types=types, zipmap=False)
        elif get_framework_name(model) == "xgboost":
            graph = onnxmltools.convert_xgboost(model, initial_types=types)
        else:
            graph = skl2onnx.to_onnx(
                model, example, options={"zipmap": False} if is_classifier(model) else {}
            )
        path.write_bytes(graph.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    output_names = [session.get_outputs()[0].name]
    return Peer(lambda X: session.run(output_names, {"X": X})[0])


PEERS: dict[str, Callable[[Any, Path], Peer]] = {
    "framework": create_framework_peer,
    "lleaves": create_lleaves_peer,
    "oneDAL": create_onedal_peer,
    "pylignum": create_lignum_peer,
    "TL2cgen": create_tl2cgen_peer,
    "ONNX Runtime": create_onnx_peer,
}


def tune_lightgbm_early_stop(model: Any, rows: Any, exact: np.ndarray, max_flip_rate: float) -> Peer:
    """Find the smallest `pred_early_stop_margin` with per-class flip rates within `max_flip_rate`."""

    def create_peer(margin: float) -> Peer:
        settings = {"pred_early_stop": True, "pred_early_stop_freq": 10, "pred_early_stop_margin": margin}
        return Peer(lambda X: model.booster_.predict(X, num_threads=1, **settings))

    low, high = 0.0, 16.0
    for _ in range(7):
        margin = (low + high) / 2
        flip_rate = compute_max_flip_rate(to_labels(create_peer(margin).predict(rows)), exact)
        low, high = (low, margin) if flip_rate <= max_flip_rate else (margin, high)
    return create_peer(high)


def to_labels(output: Any) -> np.ndarray:
    output = np.asarray(output).reshape(len(output), -1)
    return output.argmax(axis=1) if output.shape[1] > 1 else np.rint(output[:, 0]).astype(int)


def compute_max_flip_rate(early: np.ndarray, exact: np.ndarray) -> float:
    return max(float(np.mean(early[exact == label] != label)) for label in np.unique(exact))


def _convert_to_treelite(model: Any) -> treelite.Model:
    if get_framework_name(model) == "lightgbm":
        return treelite.frontend.from_lightgbm(model.booster_)
    if get_framework_name(model) == "xgboost":
        return treelite.frontend.from_xgboost(model.get_booster())
    return treelite.sklearn.import_model(model)
