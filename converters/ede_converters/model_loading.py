"""Loads serialized Python models: skops files by default, joblib and pickle files with `trust_pickle`."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ede_core.errors import EdeError, ModelError
from ede_core.names import format_list

_MAX_QUOTED_PATH_LENGTH = 300
_ZIP_MAGIC = b"PK\x03\x04"
# Pickle protocols 2 to 5, then 0 and 1, in which an estimator starts by naming its constructor.
_PICKLE_MAGICS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"ccopy_reg\n", b"ccopyreg\n")
# joblib compresses with any of these. Other formats do too, so the decompressed header is checked.
_OPENERS_BY_MAGIC: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_JOBLIB_MAGICS = (
    b"]\x00\x00",
    b"\x04\x22\x4d\x18",
    b"x\x01",
    b"x\x5e",
    b"x\x9c",
    b"x\xda",
)  # lzma, lz4, zlib
_DECOMPRESSORS: dict[bytes | tuple[bytes, ...], Callable[[bytes], bytes]] = {
    (b"\x78", b"\x1f\x8b"): partial(zlib.decompress, wbits=32 + zlib.MAX_WBITS),
    b"BZh": bz2.decompress,
    (b"\xfd7zXZ", b"]\x00\x00"): lzma.decompress,
}
# Every estimator's state has this key. Its value follows a few pickle opcodes, or skops' JSON keys.
_SKLEARN_VERSION_PATTERN = re.compile(rb"(?s)_sklearn_version.{1,300}?([0-2]\.\d+(?:\.\d+|\.dev\d|rc\d)?)")

_SELECTION = "imblearn.under_sampling._prototype_selection"

# The parts of supported models that skops does not trust by itself. It distrusts trees because child
# indices are not bounds-checked; the adapter validates every index before the framework predicts.
_TRUSTED_BY_MODULE = {
    "builtins": "range",
    "collections": "OrderedDict",
    "functools": "partial",
    "imblearn.ensemble._bagging": "BalancedBaggingClassifier",
    "imblearn.ensemble._easy_ensemble": "EasyEnsembleClassifier",
    "imblearn.ensemble._forest": "BalancedRandomForestClassifier",
    "imblearn.ensemble._weight_boosting": "RUSBoostClassifier",
    "lightgbm.basic": "Booster",
    "lightgbm.sklearn": "LGBMClassifier LGBMRanker LGBMRegressor",
    "numpy": "clip dtype",
    "sklearn._loss.loss": "HalfTweedieLossIdentity",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.compose._column_transformer": "_RemainderColsList make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.multiclass": "_ConstantPredictor",
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils.validation": "check_array",
    "xgboost.core": "Booster",
    "xgboost.sklearn": "XGBClassifier XGBRanker XGBRegressor XGBRFClassifier XGBRFRegressor",
    # Searches and tuned thresholds keep their scorer and their splitter.
    "sklearn.metrics._classification": (
        "accuracy_score balanced_accuracy_score brier_score_loss f1_score fbeta_score log_loss "
        "matthews_corrcoef precision_score recall_score"
    ),
    "sklearn.metrics._ranking": "average_precision_score roc_auc_score",
    "sklearn.metrics._regression": "mean_absolute_error mean_squared_error r2_score root_mean_squared_error",
    "sklearn.metrics._scorer": "_CurveScorer _PassthroughScorer _Scorer",
    "sklearn.model_selection._search_successive_halving": "HalvingGridSearchCV HalvingRandomSearchCV",
    "sklearn.model_selection._split": (
        "GroupKFold KFold RepeatedKFold RepeatedStratifiedKFold ShuffleSplit StratifiedGroupKFold "
        "StratifiedKFold StratifiedShuffleSplit TimeSeriesSplit"
    ),
    # Selectors keep their score function.
    "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression r_regression",
    # Samplers and their neighbour indices are loaded, but never called.
    "imblearn.base": "FunctionSampler",
    "imblearn.combine._smote_enn": "SMOTEENN",
    "imblearn.combine._smote_tomek": "SMOTETomek",
    "imblearn.over_sampling._adasyn": "ADASYN",
    "imblearn.over_sampling._random_over_sampler": "RandomOverSampler",
    "imblearn.over_sampling._smote.base": "SMOTE SMOTEN SMOTENC",
    "imblearn.over_sampling._smote.cluster": "KMeansSMOTE",
    "imblearn.over_sampling._smote.filter": "BorderlineSMOTE SVMSMOTE",
    "imblearn.pipeline": "Pipeline",
    "imblearn.under_sampling._prototype_generation._cluster_centroids": "ClusterCentroids",
    f"{_SELECTION}._condensed_nearest_neighbour": "CondensedNearestNeighbour",
    f"{_SELECTION}._edited_nearest_neighbours": (
        "AllKNN EditedNearestNeighbours RepeatedEditedNearestNeighbours"
    ),
    f"{_SELECTION}._instance_hardness_threshold": "InstanceHardnessThreshold",
    f"{_SELECTION}._nearmiss": "NearMiss",
    f"{_SELECTION}._neighbourhood_cleaning_rule": "NeighbourhoodCleaningRule",
    f"{_SELECTION}._one_sided_selection": "OneSidedSelection",
    f"{_SELECTION}._random_under_sampler": "RandomUnderSampler",
    f"{_SELECTION}._tomek_links": "TomekLinks",
    "sklearn.metrics._dist_metrics": "EuclideanDistance64",
    "sklearn.neighbors._kd_tree": "KDTree",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
}
_TRUSTED_TYPES = {
    f"{module}.{name}" for module, names in _TRUSTED_BY_MODULE.items() for name in names.split()
}


def load_model_file(path: Path, *, trust_pickle: bool) -> object:
    """Return the object in a skops, joblib or pickle file. Any other path is returned unchanged."""
    try:
        with path.open("rb") as file:
            header = file.read(16)
    except (OSError, ValueError) as error:  # ValueError: a NUL character in the path
        name = str(path)
        if len(name) > _MAX_QUOTED_PATH_LENGTH or "\n" in name or isinstance(error, ValueError):
            raise ModelError(
                f"the model argument, a string of {len(name):,} characters that starts with {name[:30]!r}, "
                "is not the path of a readable file. If it is the model's content, write it to a file first."
            ) from None
        raise ModelError(f"cannot read {path}: {error.strerror}. Give the path of a model file.") from None
    if header.startswith(_ZIP_MAGIC):
        return _load_skops(path)
    if opener := next(
        (opener for magic, opener in _OPENERS_BY_MAGIC.items() if header.startswith(magic)), None
    ):
        with _translate_load_errors(path, "compressed"), opener(path) as file:
            header = file.read(16)
    if header.startswith(_PICKLE_MAGICS + _JOBLIB_MAGICS):
        return _load_pickle(path, trust_pickle)
    return path


def _load_skops(path: Path) -> object:
    with _translate_load_errors(path, "skops"):
        with zipfile.ZipFile(path) as archive:
            if "schema.json" not in archive.namelist():
                return path
            content = archive.read("schema.json")
        import skops.io

        untrusted_types = skops.io.get_untrusted_types(file=path)
        if unknown := sorted(set(untrusted_types) - _TRUSTED_TYPES):
            raise ModelError(
                f"{path} holds types that are not known to be safe: {format_list(unknown)}. If you trust the "
                "file, load it with skops.io.load and pass the model to ede.convert."
            )
        with _report_sklearn_version(path, content):
            return skops.io.load(path, trusted=untrusted_types)


def _load_pickle(path: Path, trust_pickle: bool) -> object:
    if not trust_pickle:
        raise ModelError(
            f"{path} is a joblib or pickle file, and loading one runs any code that it holds. "
            "If you trust its source, pass --trust-pickle (trust_pickle=True); or save the model with skops."
        )
    with _translate_load_errors(path, "joblib or pickle"):
        import joblib

        data = path.read_bytes()
        # joblib's own zlib and gzip reader exhausts memory if any data follows the end of the stream.
        data = next((undo(data) for magic, undo in _DECOMPRESSORS.items() if data.startswith(magic)), data)
        with _report_sklearn_version(path, data):
            return joblib.load(io.BytesIO(data))


@contextmanager
def _report_sklearn_version(path: Path, content: bytes) -> Iterator[None]:
    """If loading fails and `content` records another scikit-learn version, name that as the cause."""
    try:
        yield
    except Exception as error:
        match = _SKLEARN_VERSION_PATTERN.search(content)
        if match is None:
            raise
        saved_version = match[1].decode()
        installed_version = version("scikit-learn") if find_spec("sklearn") else None
        missing_package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else None
        # scikit-learn's loss classes are pickled under the top-level module name `_loss`.
        if installed_version == saved_version or missing_package not in (None, "sklearn", "_loss"):
            raise
        raise ModelError(
            f"{path} was saved with scikit-learn {saved_version}, and cannot be loaded with the installed "
            f"version ({installed_version or 'none'}). Convert it where scikit-learn=={saved_version} is "
            "installed; the .ede file then needs no scikit-learn."
        ) from None


@contextmanager
def _translate_load_errors(path: Path, format_name: str) -> Iterator[None]:
    """Re-raise deserialization errors as `ModelError`."""
    try:
        yield
    except EdeError:
        raise
    except ModuleNotFoundError as error:
        raise ModelError(
            f"loading {path} needs the module {error.name!r}, which is not installed. "
            "Install it, at the version that saved the model."
        ) from None
    except Exception as error:  # a damaged file can fail in any of the constructors that it names
        detail = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ModelError(
            f"{path} cannot be loaded as a {format_name} file ({detail}). It is damaged, or was saved "
            "with other library versions. Save it again, or install those versions."
        ) from None
