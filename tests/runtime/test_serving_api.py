"""Single rows, `base_margin`, bytes and file objects, and `warm_up`, against the real frameworks."""

import io
import subprocess
import sys
from collections import OrderedDict
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier, XGBRegressor

import ede
from support.composites import generate_composite_predictor
from support.ede_files import VERSION_1_FILES

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3))
TABLE = pd.DataFrame(X, columns=["a", "b", "c"]).assign(town=pd.Categorical(RNG.choice(["x", "y", "z"], 600)))
SCORE = X[:, 0] + X[:, 1] * X[:, 2] + (TABLE.town == "y")
SMALL = {"n_estimators": 15, "n_jobs": 1}


@pytest.fixture(scope="module")
def table_model():
    return LGBMClassifier(**SMALL, verbose=-1).fit(TABLE, np.where(SCORE > 0, "high", "low"))


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "model", [XGBClassifier(**SMALL), RandomForestClassifier(**SMALL, random_state=0)], ids=type
)
def test_one_row_matches_batch_in_every_container(model, class_count):
    model = clone(model).fit(X, np.digitize(SCORE, [0, 1][: class_count - 1]))
    predictor = ede.convert(model)
    expected = predictor.predict_proba(X[:20])
    np.testing.assert_allclose(expected, model.predict_proba(X[:20]), atol=1e-6)
    for rows in (X[:20], np.asfortranarray(X[:20], np.float32), X[:20].tolist(), [*map(tuple, X[:20])]):
        np.testing.assert_array_equal([*map(predictor.predict_proba_one, rows)], expected, strict=True)
        assert [*map(predictor.predict_one, rows)] == model.predict(X[:20]).tolist()


def test_native_row_reader_matches_general_reader(table_model):
    predictor = ede.convert(table_model)
    for number in (0.5, 2, True, None, np.nan, np.float32(0.1), np.int64(-3), Decimal("0.3"), 10**30):
        for town in ("y", "unseen", None, np.nan, np.str_("z")):
            row = {"town": town, "c": 0.4, "b": -1.0, "a": number, "ignored": []}
            expected = predictor.predict_proba_one(OrderedDict(row))  # only an exact dict is read natively
            np.testing.assert_array_equal(predictor.predict_proba_one(row), expected)
            np.testing.assert_array_equal(predictor.predict_proba_one([number, -1.0, 0.4, town]), expected)


@pytest.mark.parametrize(
    "row",
    [
        {"a": 1.0, "b": 1.0, "c": 1.0},
        {"a": "text", "b": 1.0, "c": 1.0, "town": "x"},
        {"a": 10**400, "b": 1.0, "c": 1.0, "town": "x"},
        {"a": 1.0, "b": 1.0, "c": 1.0, "town": ["x"]},
        [1.0, 2.0],
        np.ones(5),
        np.ones((1, 4)),
        None,
    ],
    ids=lambda row: str(row)[:30],
)
def test_invalid_row_is_refused_after_the_row_kernel_is_bound(table_model, row):
    predictor, valid_row = ede.convert(table_model), TABLE.iloc[0].to_dict()
    expected = predictor.predict_proba_one(valid_row)
    with pytest.raises(ede.InputError):
        predictor.predict_proba_one(row)
    np.testing.assert_array_equal(predictor.predict_proba_one(valid_row), expected)


@pytest.mark.parametrize("class_count", [2, 3])
def test_base_margin_matches_xgboost_classifier(class_count):
    model = XGBClassifier(**SMALL).fit(X, np.digitize(SCORE, [1, 2][: class_count - 1]))
    predictor, offsets = ede.convert(model), RNG.normal(size=(600, 3) if class_count == 3 else 600)
    np.testing.assert_array_equal(
        predictor.predict(X, base_margin=offsets), model.predict(X, base_margin=offsets)
    )
    np.testing.assert_allclose(
        predictor.predict_proba(X, base_margin=offsets),
        model.predict_proba(X, base_margin=offsets),
        atol=1e-6,
    )


def test_base_margin_gives_exposure_in_poisson_models():
    counts, offsets = RNG.poisson(np.exp(X[:, 0])), np.log(RNG.uniform(0.1, 2, 600))
    xgboost = XGBRegressor(**SMALL, objective="count:poisson").fit(X, counts)
    expected = xgboost.predict(X, base_margin=offsets)
    np.testing.assert_allclose(ede.convert(xgboost).predict(X, base_margin=offsets), expected, rtol=1e-5)
    lightgbm = LGBMRegressor(**SMALL, objective="poisson", verbose=-1).fit(X, counts, init_score=offsets)
    margins = ede.convert(lightgbm).decision_function(X, base_margin=pd.Series(offsets))
    np.testing.assert_allclose(margins, lightgbm.predict(X, raw_score=True) + offsets, atol=1e-12)


def test_version_1_file_keeps_the_base_margin_rule_of_its_framework():
    rules = {file.stem: ede.load(file).sequence.head.base_margin_replaces_base for file in VERSION_1_FILES}
    assert [name for name, replaces_base in rules.items() if replaces_base] == ["xgboost-multiclass-ede"]


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [(np.zeros(3), r"expected \(600,\)"), ("a", "numbers"), (np.full(600, np.nan), "row 0")],
)
def test_invalid_base_margin_is_refused(table_model, offsets, cause):
    with pytest.raises(ede.InputError, match=cause):
        ede.convert(table_model).predict(TABLE, base_margin=offsets)


def test_composite_refuses_base_margin():
    with pytest.raises(ede.InputError, match="one margin"):
        generate_composite_predictor().predict_proba([dict.fromkeys("abcde")], base_margin=[0.0])


def test_bytes_file_objects_and_paths_hold_the_same_content(table_model, tmp_path):
    predictor, buffer = ede.convert(table_model), io.BytesIO()
    predictor.save(buffer)
    predictor.save(tmp_path / "model.ede")
    content = predictor.to_bytes()
    assert buffer.getvalue() == (tmp_path / "model.ede").read_bytes() == content
    for loaded in (
        ede.load(io.BytesIO(content)),
        ede.load_bytes(content),
        ede.load_bytes(memoryview(content)),
    ):
        assert loaded.to_bytes() == content


@pytest.mark.parametrize(
    ("load", "error_type", "cause"),
    [
        (lambda content: ede.load(content), ede.InputError, "load_bytes"),
        (lambda content: ede.load(io.StringIO()), ede.InputError, "binary file object"),
        (lambda content: ede.load_bytes("model.ede"), ede.InputError, "must be bytes"),
        (lambda content: ede.load_bytes(content[:-1]), ede.FormatError, "truncated"),
        (lambda content: ede.load(io.BytesIO()), ede.FormatError, r"not a \.ede file"),
    ],
)
def test_invalid_source_is_refused(table_model, load, error_type, cause):
    with pytest.raises(error_type, match=cause):
        load(ede.convert(table_model).to_bytes())


def test_no_kernel_is_loaded_after_warm_up(tmp_path):
    # In a new process, and with loading from the cache counted as well as compiling.
    code = """
import sys, numpy as np, pandas as pd, polars as pl, scipy.sparse, ede
from ede_engine.native.kernel_cache import KernelCache
predictor, table = ede.load(sys.argv[1]), pd.read_pickle(sys.argv[2])
predictor.warm_up()
KernelCache.load_overload = lambda self, *arguments: sys.exit(f"{self._function_key[2]} was not loaded")
codes = table.assign(town=table.town.cat.codes).to_numpy()
batches = [table, table.astype({"town": str}), pl.from_pandas(table), pl.from_pandas(table).to_arrow()]
batches += [codes.astype(dtype) for dtype in ("f8", "f4", "f2", "i8")]
for X in [*batches, table.to_dict("records"), scipy.sparse.csr_matrix(codes)]:
    predictor.predict(X), predictor.predict(X, exact=True), predictor.predict_proba(X), predictor.evaluate(X)
    predictor.decision_function(X), predictor.predict_reasons(X), predictor.audit(X)
for row in [codes[0], codes[0].astype("f4"), table.iloc[0].to_dict(), table.iloc[0], codes[0].tolist()] * 2:
    predictor.predict_one(row), predictor.predict_one(row, exact=True), predictor.predict_proba_one(row)
"""
    model = LGBMClassifier(n_estimators=150, num_leaves=8, n_jobs=1, verbose=-1).fit(TABLE, SCORE > 0)
    validation = pd.DataFrame(RNG.normal(size=(4000, 3)), columns=["a", "b", "c"])
    predictor = ede.convert(
        model, validation.assign(town=TABLE.town.sample(4000, replace=True, random_state=0).array)
    )
    assert predictor.guard.active
    predictor.save(tmp_path / "model.ede")
    TABLE[:50].to_pickle(tmp_path / "table.pickle")
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "model.ede", tmp_path / "table.pickle"], check=True
    )


def test_loading_and_predicting_import_only_the_runtime():
    code = """
import sys, numpy as np, ede
predictor = ede.load(sys.argv[1])
X = np.zeros((3, 4))
predictor.predict(X), predictor.predict_proba(X), predictor.predict_one(X[0])
print(*sys.modules)
"""
    file = next(file for file in VERSION_1_FILES if file.stem == "lightgbm-ranked")
    for _ in range(2):  # the first run may compile, for which numba imports SciPy
        modules = set(subprocess.check_output([sys.executable, "-c", code, file], text=True).split())
    unexpected = {"ede_converters", "ede_adapters", "ede_core.stoppers", "pyarrow", "scipy", "pandas"}
    assert modules & unexpected == set()


def test_report_states_the_threshold_and_what_a_bare_booster_predicts(table_model):
    assert "'low' when its probability is above 0.5\n" in str(ede.convert(table_model).report)
    assert "Booster" not in str(ede.convert(table_model).report)
    report = ede.convert(table_model.booster_, threshold=0.8).report
    assert report.decision_rule == "1 when its probability is above 0.8"
    assert "Booster.predict come from predict_proba" in str(report)
    regressor = XGBRegressor(**SMALL).fit(X, SCORE)
    assert ede.convert(regressor, threshold=-2).report.decision_rule == "True when the value is above -2"
    assert ede.convert(regressor).report.decision_rule is None
