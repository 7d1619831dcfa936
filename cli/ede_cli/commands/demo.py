"""`ede demo`: trains, converts and predicts on generated rows."""

import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ede_cli.commands.predict import predict_table
from ede_cli.options import OutputOptions, TableOptions
from ede_cli.reporting.speed import measure_nanoseconds_per_row, measure_speed
from ede_cli.reporting.summary import format_summary, get_report_fields
from ede_cli.reporting.terminal import print_json, print_stderr, print_stdout
from ede_cli.scoring import announce_compilation
from ede_cli.tables.arrow_arrays import convert_numpy_array
from ede_converters.convert import convert
from ede_core.arrays import Array
from ede_core.errors import InputError

TREE_COUNT, TRAINING_ROW_COUNT, VALIDATION_ROW_COUNT, TEST_ROW_COUNT = 500, 20_000, 10_000, 50_000
_FEATURE_COUNT, _LEARNING_RATE = 12, 0.05


def _generate_rows(rng: np.random.Generator, row_count: int) -> tuple[Array, Array]:
    """Generate `row_count` rows and noisy labels with interactions; about a third are positive."""
    X = rng.standard_normal((row_count, _FEATURE_COUNT), np.float32)
    signal = 2 * X[:, 0] + 1.5 * X[:, 1] * X[:, 2] + 2 * np.sin(2 * X[:, 3]) - X[:, 4] ** 2 + X[:, 5]
    return X, (signal + rng.logistic(size=row_count) > 0.5).astype(int)


def _train_model(X: Array, y: Array) -> Any:
    """Train a binary classifier with the first installed framework."""
    if find_spec("lightgbm"):
        import lightgbm

        parameters = {
            "objective": "binary",
            "learning_rate": _LEARNING_RATE,
            "verbose": -1,
            "deterministic": True,
        }
        return lightgbm.train(parameters | {"force_col_wise": True}, lightgbm.Dataset(X, y), TREE_COUNT)
    if find_spec("xgboost"):
        import xgboost

        return xgboost.train(
            {"objective": "binary:logistic", "eta": _LEARNING_RATE}, xgboost.DMatrix(X, y), TREE_COUNT
        )
    if find_spec("sklearn"):
        from sklearn.ensemble import HistGradientBoostingClassifier

        model = HistGradientBoostingClassifier(
            learning_rate=_LEARNING_RATE, max_iter=TREE_COUNT, early_stopping=False
        )
        return model.fit(X, y)
    raise InputError("the demo needs a framework to train with. Run: pip install 'ede-core[lightgbm]'")


def run_demo(as_json: bool) -> None:
    rng = np.random.default_rng(0)
    model = _train_model(*_generate_rows(rng, TRAINING_ROW_COUNT))
    print_stderr(f"trained {TREE_COUNT} trees on {TRAINING_ROW_COUNT:,} generated rows.")
    X_validation, X_test = (
        _generate_rows(rng, VALIDATION_ROW_COUNT)[0],
        _generate_rows(rng, TEST_ROW_COUNT)[0],
    )

    with tempfile.TemporaryDirectory() as directory, announce_compilation():
        model_path, data_path, output_path = (
            Path(directory, name) for name in ("model.ede", "rows.csv", "predictions.csv")
        )
        predictor = convert(model, X_validation)
        predictor.save(model_path)
        print_stderr(f"converted them with {VALIDATION_ROW_COUNT:,} validation rows.")
        columns = {
            f"x{i}": convert_numpy_array(column.astype(np.float64)) for i, column in enumerate(X_test.T)
        }
        pyarrow.csv.write_csv(pa.table(columns), data_path)
        predict_table(
            model_path,
            data_path,
            output_path,
            OutputOptions([], False, False, False),
            TableOptions(),
            None,
            guard=True,
        )
        print_stderr(f"predicted a CSV of {TEST_ROW_COUNT:,} new rows.")
        predicted = np.loadtxt(output_path, skiprows=1)

        framework_predict = getattr(model, "inplace_predict", model.predict)
        flip_count = int((predicted != (framework_predict(X_test) > 0.5)).sum())
        X_timing = X_test[: TEST_ROW_COUNT // 5]
        speed = measure_speed(
            predictor, X_test, measure_nanoseconds_per_row(lambda: framework_predict(X_timing), len(X_timing))
        )

    if as_json:
        outcome = {"new_rows": TEST_ROW_COUNT, "changed": flip_count, "nanoseconds": speed}
        print_json({**get_report_fields(predictor.report), **outcome})
    else:
        flip_rate = flip_count / TEST_ROW_COUNT
        flip_summary = f"{flip_count:,} of {TEST_ROW_COUNT:,} decisions on the new rows ({flip_rate:.2%})"
        print_stdout(format_summary(predictor.report, changed=flip_summary, speed=speed))
