"""From C, in every CPU variant that can run here, a library gives the predictor's results."""

import warnings

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier

import ede
from ede_compiler.metadata import compute_output_widths
from ede_compiler.targets import TARGETS
from ede_compiler.verification import generate_batches
from ede_core.registry import list_installed_adapters
from ede_runtime.inputs.rows import InputBatch
from support.native_libraries import (
    SOURCE_DIRECTORY,
    build_program,
    list_runnable_variants,
    predict_from_c,
)

pytestmark = pytest.mark.native

SAMPLES = {
    f"{entry.name}-{sample.name}": sample
    for entry in list_installed_adapters()
    if entry.adapter is not None and type(entry.adapter).__module__.startswith("ede_adapters")
    for sample in entry.adapter.samples()
}


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    directory, source = tmp_path_factory.mktemp("programs"), SOURCE_DIRECTORY / "run_model.c"
    return {target: build_program(source, directory / target, "-ldl", target=target) for target in TARGETS}


def assert_libraries_match(predictor, batches, commands, directory):
    """`predictor` has no guard, so even its early-exit labels must be reproduced."""
    widths, head = compute_output_widths(predictor.sequence)[0], predictor.sequence.head
    methods = {
        "predict": predictor.predict,
        "predict_exact": lambda X: predictor.predict(X, exact=True),
        "predict_values": predictor.decision_function if widths["predict"] else predictor.predict,
        "predict_proba": predictor.predict_proba,
        "predict_contributions": predictor.predict_contributions,
    }
    assert batches
    for target, command in commands.items():
        ede.compile_library(predictor, directory, target=target)
        for X in batches:
            values = np.ascontiguousarray(InputBatch(predictor.sequence.schema, X).read_columns().values)
            values = values.astype(np.float32 if getattr(X, "dtype", None) == np.float32 else np.float64)
            for variant in list_runnable_variants(target):
                for method, actual in predict_from_c(command, directory, variant, values, widths).items():
                    expected, description = methods[method](X).ravel(), f"{method} in {variant}"
                    if actual.dtype == np.int64:
                        labels = actual if head.is_multilabel else predictor.classes_[actual]
                        np.testing.assert_array_equal(labels, expected, description)
                    else:
                        is_float64 = method != "predict_contributions" and head.precision == "float64"
                        tolerance = (1e-12 if is_float64 else 1e-5) * np.abs(
                            expected[np.isfinite(expected)]
                        ).max()
                        np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=description)


@pytest.mark.parametrize("name", SAMPLES)
def test_conformance_sample_matches_or_is_refused_by_name(name, commands, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        predictor = ede.convert(SAMPLES[name].build()[0], guard=False)
    members = [member.sequence for member in getattr(predictor.sequence, "members", [])] or [
        predictor.sequence
    ]
    if all(member.kind == "trees" for member in members):
        assert_libraries_match(predictor, list(generate_batches(predictor)), commands, tmp_path)
    else:
        with pytest.raises(ede.ModelError, match=r"only trees.*SupportVectors"):
            ede.compile_library(predictor, tmp_path)


@pytest.mark.parametrize(
    ("models", "class_count", "stopper"),
    [
        ([LGBMClassifier(n_estimators=150, num_leaves=31, verbose=-1)], 2, "ranked"),
        ([LGBMClassifier(n_estimators=60, num_leaves=200, min_child_samples=2, verbose=-1)], 2, "ede"),
        ([XGBClassifier(n_estimators=50, max_depth=5)], 3, "ranked"),
        ([RandomForestClassifier(60, random_state=0)], 2, "ranked"),
        ([LGBMClassifier(n_estimators=60, verbose=-1), XGBClassifier(n_estimators=60)], 2, "ranked"),
    ],
    ids=["shallow", "large-leaves", "multiclass", "forest", "composite"],
)
def test_early_exit_matches_in_every_batch_size(models, class_count, stopper, commands, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 7))
    y = np.digitize(X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(0, 0.3, len(X)), [0, 1][: class_count - 1])
    X[rng.random(X.shape) < 0.03] = np.nan
    fitted = [model.fit(X[:2000], y[:2000]) for model in models]
    model = fitted if len(fitted) > 1 else fitted[0]
    predictor = ede.convert(model, X[2000:9000], stopper=stopper, tolerance=0.03, guard=False)
    assert (predictor.predict(X[9000:]) != predictor.predict(X[9000:], exact=True)).any()
    batches = [X[9000:], X[9000:9700].astype(np.float32), X[-1:], X[-5:].astype(np.float32)]
    assert_libraries_match(predictor, batches, commands, tmp_path)
