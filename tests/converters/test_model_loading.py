import bz2
import gzip
import lzma
import pickle
import sys
import zipfile

import joblib
import numpy as np
import pytest
import skops.io
from lightgbm import LGBMClassifier
from sklearn import ensemble as ens
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, StratifiedKFold, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import ede
from ede_converters.model_loading import load_model_file
from ede_core import read_model
from support.sklearn_cases import generate_numeric_data, generate_orders

X, y = generate_numeric_data()
X[:, 3] = X[:, 3].round()


@pytest.fixture
def tree():
    return DecisionTreeClassifier(max_depth=3).fit(X, y)


class CustomClass:
    pass


@pytest.mark.parametrize(
    "model",
    [
        ens.RandomForestClassifier(2),
        ens.AdaBoostClassifier(n_estimators=2),
        ens.BaggingRegressor(n_estimators=2),
        ens.GradientBoostingClassifier(n_estimators=2, loss="exponential"),
        ens.GradientBoostingRegressor(n_estimators=2, loss="huber"),
        ens.HistGradientBoostingClassifier(max_iter=2, categorical_features=[3]),
        ens.HistGradientBoostingRegressor(max_iter=2, loss="poisson", early_stopping=True),
        GridSearchCV(DecisionTreeClassifier(), {"max_depth": [2]}, cv=StratifiedKFold(2), scoring="f1"),
        GridSearchCV(DecisionTreeClassifier(), {"max_depth": [2]}, cv=2),
        TunedThresholdClassifierCV(DecisionTreeClassifier(max_depth=2), cv=2),
        LGBMClassifier(n_estimators=2, verbose=-1),
        XGBClassifier(n_estimators=2, n_jobs=1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_skops_files_load_without_trust(model, tmp_path):
    skops.io.dump(model.fit(X, y), tmp_path / "model")
    predictor = ede.convert(load_model_file(tmp_path / "model", trust_pickle=False))
    np.testing.assert_allclose(predictor.predict(X), model.predict(X))


def test_skops_pipeline_loads(tmp_path):
    table, labels = generate_orders()
    preprocessor = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="float")),
        (OneHotEncoder(), ["city"]),
        ("passthrough", ["floor"]),
    )
    model = FrozenEstimator(make_pipeline(preprocessor, ens.ExtraTreesClassifier(2)).fit(table, labels))
    skops.io.dump(model, tmp_path / "model.skops")
    predictor = ede.convert(load_model_file(tmp_path / "model.skops", trust_pickle=False))
    assert predictor.predict(table).tolist() == model.predict(table).tolist()


@pytest.mark.parametrize("trust_pickle", [False, True])
def test_unknown_skops_types_are_named(tree, trust_pickle, tmp_path):
    tree.extra_ = CustomClass()
    skops.io.dump(tree, tmp_path / "model.skops")
    with pytest.raises(ede.ModelError, match="CustomClass"):
        load_model_file(tmp_path / "model.skops", trust_pickle=trust_pickle)


@pytest.mark.parametrize(
    ("field", "value"), [("left_child", 10**6), ("left_child", -5), ("right_child", 0), ("feature", 4)]
)
def test_corrupt_nodes_are_refused_before_framework_predicts(tree, field, value, tmp_path):
    tree.tree_.__getstate__()["nodes"][field][0] = value
    skops.io.dump(tree, tmp_path / "model.skops")
    with pytest.raises(ede.ModelError, match=r"outside its tree|reached twice|does not exist"):
        read_model(load_model_file(tmp_path / "model.skops", trust_pickle=False))


@pytest.mark.parametrize("file_format", [0, 1, 2, 5, "plain", "zlib", "gzip", "bz2", "xz", "lzma"])
def test_pickles_are_detected_by_content_and_require_trust(tree, file_format, tmp_path):
    path = tmp_path / "model.txt"
    if isinstance(file_format, int):
        path.write_bytes(pickle.dumps(tree, file_format))
    else:
        joblib.dump(tree, path, compress=0 if file_format == "plain" else (file_format, 3))
    with pytest.raises(ede.ModelError, match=r"runs any code.*--trust-pickle"):
        load_model_file(path, trust_pickle=False)
    assert load_model_file(path, trust_pickle=True).predict(X).tolist() == tree.predict(X).tolist()


@pytest.mark.parametrize(
    "content", [b"", b"tree\nversion=v4\n", b'{"learner": {}}', gzip.compress(b"tree", mtime=0)]
)
def test_other_files_are_returned_as_paths(content, tmp_path):
    (path := tmp_path / "model.pkl").write_bytes(content)
    assert load_model_file(path, trust_pickle=True) is path


def test_non_skops_zip_is_returned_as_path(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.zip", "w") as archive:
        archive.writestr("model.json", "{}")
    assert load_model_file(path, trust_pickle=False) is path


@pytest.mark.parametrize("dump", [joblib.dump, skops.io.dump])
def test_truncated_file_is_reported_as_damaged(tree, dump, tmp_path):
    dump(tree, path := tmp_path / "model")
    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises(ede.ModelError, match="damaged"):
        load_model_file(path, trust_pickle=True)


def test_missing_library_is_named(tree, tmp_path, monkeypatch):
    skops.io.dump(tree, tmp_path / "model")
    monkeypatch.setitem(sys.modules, "skops.io", None)
    with pytest.raises(ede.ModelError, match=r"'skops.*not installed"):
        load_model_file(tmp_path / "model", trust_pickle=False)


def test_model_from_another_version_is_refused(tree):
    del tree.n_features_in_
    with pytest.raises(ede.ModelError, match="another version"):
        read_model(tree)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(ede.ModelError, match=r"cannot read .*nothing"):
        load_model_file(tmp_path / "nothing", trust_pickle=False)


@pytest.mark.parametrize("method", ["zlib", "gzip"])
def test_trailing_byte_after_compressed_stream_is_ignored(tree, tmp_path, method):
    joblib.dump(tree, path := tmp_path / "model.joblib", compress=method)
    path.write_bytes(path.read_bytes() + b"\n")
    assert (ede.convert(path, trust_pickle=True).predict(X) == tree.predict(X)).all()


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    ("module", "message"),
    [
        (b"sklearn.tree._gone", r"saved with scikit-learn 1\.2\.2.*scikit-learn==1\.2\.2"),
        (b"_loss.gone", r"saved with scikit-learn 1\.2\.2"),
        (b"absent_package", "needs the module 'absent_package'"),
    ],
)
def test_pickle_from_another_sklearn_version_names_that_version(
    tree, module, message, compress, tmp_path, monkeypatch
):
    monkeypatch.setattr("sklearn.base.__version__", "1.2.2")
    data = pickle.dumps(tree, 3).replace(b"sklearn.tree._tree\n", module + b"\n")
    (path := tmp_path / "model.pkl").write_bytes(compress(data))
    with pytest.raises(ede.ModelError, match=message):
        load_model_file(path, trust_pickle=True)
