"""Model kind x category type x container x float dtype x nulls, with rows that lie on thresholds.

In every cell the predictor gives the framework's answer or refuses the input, naming a column.
"""

import datetime
import itertools
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    StandardScaler,
    TargetEncoder,
)
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import ede

NUMBERS = ["size", "flag"]
LEVELS = {
    "text": pd.Index(["b", "a", "çà", "d"]),
    "small integer": pd.Index([1, 2, 3, 4]),
    "integer": pd.Index([40, 10, 30, 20]),
    "identifier": pd.Index(2**60 + np.arange(4)),
    "float": pd.Index([0.1, 1.5, 7.0, -2.0]),
    "boolean": pd.Index([False, True]),
    "timestamp": pd.date_range("2021-01-01", periods=4, freq="36h", unit="ns"),
    "zoned timestamp": pd.date_range("2021-01-01", periods=4, tz="Europe/Paris"),
    "date": pd.Index([datetime.date(2021, month, 1) for month in range(1, 5)]),
    "interval": pd.cut([0.5, 9.5], 4).categories,
    "period": pd.period_range("2021-01", periods=4, freq="M"),
}
PLAIN_TYPES = ["text", "small integer", "integer", "identifier", "float", "boolean"]


def make_encoded_tree(encoder, *numeric_steps, after=()):
    numeric = make_pipeline(*numeric_steps) if numeric_steps else "passthrough"
    columns = make_column_transformer((encoder, ["kind"]), (numeric, NUMBERS), sparse_threshold=0)
    return make_pipeline(columns, *after, DecisionTreeRegressor(random_state=0))


def make_numeric_tree(*steps, first="passthrough"):
    columns = make_column_transformer((first, NUMBERS))
    return make_pipeline(columns, *steps, DecisionTreeRegressor(random_state=0))


def make_one_hot():
    return OneHotEncoder(handle_unknown="ignore")


def make_ordinal():
    return OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)


def make_imputed_one_hot():
    return make_pipeline(SimpleImputer(strategy="most_frequent"), make_one_hot())


# Each model, with the category types that its framework can be fitted on.
MODELS = {
    "lightgbm": (
        lambda: LGBMRegressor(
            n_estimators=4, min_child_samples=2, min_data_per_group=2, n_jobs=1, verbose=-1
        ),
        PLAIN_TYPES,
    ),
    "xgboost": (lambda: XGBRegressor(n_estimators=4, n_jobs=1), PLAIN_TYPES[:4]),
    "histogram": (lambda: HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=2), LEVELS),
    "forest": (
        lambda: RandomForestRegressor(2, categorical_features=["kind"], random_state=0),
        ["text", "integer", "timestamp", "interval"],
    ),
    "one-hot": (lambda: make_encoded_tree(make_one_hot(), StandardScaler()), LEVELS),
    "imputed": (
        lambda: make_encoded_tree(
            make_imputed_one_hot(), SimpleImputer(strategy="constant"), StandardScaler()
        ),
        ["text", "integer", "interval"],
    ),
    "ordinal": (lambda: make_encoded_tree(make_ordinal(), after=[StandardScaler()]), ["text", "date"]),
    "target": (
        lambda: make_encoded_tree(
            TargetEncoder(target_type="continuous"), SimpleImputer(), PowerTransformer()
        ),
        ["text", "timestamp"],
    ),
    "passed through": (lambda: make_numeric_tree(StandardScaler()), ["text"]),
    "log": (lambda: make_numeric_tree(StandardScaler(), first=FunctionTransformer(np.log1p)), ["text"]),
}


def make_object_frame(null):
    def convert(frame):
        values = [null if pd.isna(value) else value for value in get_values(frame)]
        return frame.assign(kind=pd.Series(values, frame.index, object))

    return convert


def get_values(frame):
    levels = [*frame["kind"].cat.categories, None]
    return [levels[code] for code in frame["kind"].cat.codes]


def make_arrow_table(frame):
    levels = pa.array(frame["kind"].cat.categories)
    kinds = levels.take(pa.array(frame["kind"].cat.codes, mask=frame["kind"].isna().to_numpy()))
    return pa.table({name: pa.array(frame[name]) for name in NUMBERS} | {"kind": kinds})


def make_nullable_frame(frame, dtype):
    return make_arrow_table(frame).to_pandas(types_mapper=dtype)


def make_records(frame):
    return [
        row | {"kind": kind}
        for row, kind in zip(frame[NUMBERS].to_dict("records"), get_values(frame), strict=True)
    ]


NULLABLE_DTYPES = {
    pa.float32(): pd.Float32Dtype(),
    pa.float64(): pd.Float64Dtype(),
    pa.int64(): pd.Int64Dtype(),
    pa.bool_(): pd.BooleanDtype(),
    pa.large_string(): pd.StringDtype(),
}
CONTAINERS = {
    "pandas": lambda frame: frame,
    "reordered categories": lambda frame: frame.assign(
        kind=frame["kind"].cat.reorder_categories(frame["kind"].cat.categories[::-1])
    ),
    "inferred": lambda frame: make_object_frame(np.nan)(frame).infer_objects(),
    "object NaN": make_object_frame(np.nan),
    "object None": make_object_frame(None),
    "nullable": lambda frame: make_nullable_frame(frame, NULLABLE_DTYPES.get),
    "pandas Arrow": lambda frame: make_nullable_frame(frame, pd.ArrowDtype),
    "Arrow": make_arrow_table,
    "Polars": lambda frame: pl.from_arrow(make_arrow_table(frame)),
    "record batch": lambda frame: make_arrow_table(frame).to_batches()[0],
    "mappings": make_records,
}
DTYPES = [
    {"size": "float64", "flag": "bool"},
    {"size": "float32", "flag": "float32"},
    {"size": "float32", "flag": "bool"},
]
# The only inputs that may be refused: (model, category type, container, dtypes), as regular expressions.
ALLOWED_REFUSALS = [
    ("lightgbm", "small integer", "Arrow|Polars", ".*"),
    (".*", "identifier", "(?!object|mappings|record batch).*", ".*"),
    (
        "imputed|ordinal|passed through",
        ".*",
        "pandas|reordered.*|inferred|object.*|record batch",
        "float32 bool",
    ),
    ("log", ".*", ".*", ".* bool"),
    ("log", ".*", "Arrow|Polars|nullable|pandas Arrow", "float32 .*"),
    (".*", "period", "Arrow|Polars|record batch|pandas Arrow", ".*"),
]


def make_frame(levels, row_count, tenths, *, has_nulls):
    rng = np.random.default_rng(0)
    codes = rng.integers(-has_nulls, len(levels), row_count)
    size = rng.choice(tenths, row_count) / 10
    size[rng.random(row_count) < 0.1 * has_nulls] = np.nan
    frame = pd.DataFrame({"size": size, "flag": rng.random(row_count) < 0.5})
    frame["kind"] = pd.Categorical.from_codes(codes, levels)
    return frame, np.sin(3 * np.nan_to_num(size)) + frame["flag"] + np.array([0, 3, 1, 5, 9])[codes]


def predict_with_framework(model, level_type, container, rows, frame):
    """Return the framework's answer on `rows`, or else on the nearest container that it accepts."""
    is_arrow = container in ("Arrow", "Polars")
    widened = frame.astype({"size": "float64"})
    if container in ("mappings", "record batch"):  # these count as a pandas frame
        frame = widened if container == "mappings" else frame
        is_rounded = level_type == "identifier" and not isinstance(model, LGBMRegressor | XGBRegressor)
        candidates = [make_object_frame(np.nan)(frame) if is_rounded else frame]
    elif is_arrow and isinstance(model, LGBMRegressor):  # categories are read by value, not as codes
        candidates = [frame]
    elif level_type not in PLAIN_TYPES and container not in ("pandas", "object None", "nullable"):
        candidates = [frame]  # dates and intervals are read by value, whatever their dtype
    elif is_arrow:
        candidates = [rows, pl.DataFrame(rows), widened]
    else:
        frame = widened if container in ("nullable", "pandas Arrow") else frame
        candidates = [rows, frame.assign(kind=rows["kind"]), frame]
    for candidate in candidates[:-1]:
        with suppress(Exception):  # frameworks have no common exception for a rejected container
            return model.predict(candidate)
    return model.predict(candidates[-1])


def is_refusal_allowed(*cell):
    return any(all(map(re.fullmatch, patterns, cell, strict=True)) for patterns in ALLOWED_REFUSALS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "level_type"),
    [(name, level_type) for name, (_, types) in MODELS.items() for level_type in types],
)
def test_every_container_matches_the_framework_or_is_refused_by_name(name, level_type):
    levels = LEVELS[level_type]
    trains_with_nulls = level_type != "identifier" and not (
        name == "histogram" and level_type in ("period", "zoned timestamp")
    )
    model = MODELS[name][0]().fit(*make_frame(levels, 300, np.arange(0, 24, 2), has_nulls=trains_with_nulls))
    predictor = ede.convert(model)
    failures = []
    all_dtypes = DTYPES if level_type == "text" else DTYPES[:1]
    for container, dtypes, has_nulls in itertools.product(CONTAINERS, all_dtypes, [False, True]):
        frame = make_frame(levels, 100, np.arange(24), has_nulls=has_nulls)[0].astype(dtypes)
        rows, cell = CONTAINERS[container](frame), (name, level_type, container, " ".join(dtypes.values()))
        try:
            actual = predictor.predict(rows)
        except ede.InputError as error:
            if not (is_refusal_allowed(*cell) and re.search("column '(size|flag|kind)'", str(error))):
                failures.append((*cell[2:], has_nulls, str(error)[:120]))
            continue
        expected = predict_with_framework(model, level_type, container, rows, frame)
        if not np.allclose(actual, expected, rtol=1e-6):
            failures.append((*cell[2:], has_nulls, f"{(~np.isclose(actual, expected)).sum()} rows differ"))
        if container == "mappings":
            assert [predictor.predict_one(row) for row in rows[:10]] == actual[:10].tolist()
    assert not failures, "\n".join(map(str, failures))
