import json
import shutil

import joblib
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier

import ede
from ede_cli.tables.csv import blocks

X = np.random.default_rng(0).normal(size=(3000, 3))
VALUES = X[:, 0] + X[:, 1] * X[:, 2]


def test_convert_prints_summary_and_writes_default_output(run_ede, lightgbm_case):
    shutil.copy(lightgbm_case.model, "churn.txt")
    result = run_ede("convert", "churn.txt", "--validation", lightgbm_case.validation)
    assert result.status == 0
    for part in ("of 200 stages", "Flips seen", "x the framework", "x exact mode", "churn.ede"):
        assert part in result.out
    with open("churn.ede", "rb") as file:
        assert file.read() == lightgbm_case.ede.read_bytes()


def test_output_is_identical_for_all_validation_formats(run_ede, lightgbm_case, tmp_path, monkeypatch):
    rows = pd.read_csv(lightgbm_case.validation, keep_default_na=False, na_values=[""])
    rows.to_parquet("val.parquet")
    rows.iloc[:, ::-1].to_csv("val.csv.gz", sep=";", decimal=",")
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 10_000)
    for name in ("val.parquet", "val.csv.gz"):
        assert run_ede("convert", lightgbm_case.model, "--validation", name, "-o", "out.ede").status == 0
        assert (tmp_path / "out.ede").read_bytes() == lightgbm_case.ede.read_bytes()


def test_calibration_options_are_saved(run_ede, lightgbm_case):
    settings = ["--tolerance", 0.03, "--confidence", 0.9, "--guarantee", "overall", "--threshold", 0.7]
    settings += ["--stopper", "dbp", "--two-sided"]
    result = run_ede(
        "convert",
        lightgbm_case.model,
        "--validation",
        lightgbm_case.validation,
        "-o",
        "out.ede",
        "--json",
        *settings,
    )
    report = json.loads(result.out)
    assert (report["tolerance"], report["confidence"], report["guarantee"]) == (0.03, 0.9, "overall")
    assert report["stopper"].startswith("dbp")
    assert report["nanoseconds"]["early"] > 0
    assert (
        ede.load("out.ede").predict(lightgbm_case.rows, exact=True) == (lightgbm_case.probabilities > 0.7)
    ).all()


def test_xgboost_options_and_npz_labels_are_applied(run_ede):
    model = xgboost.XGBClassifier(n_estimators=20, max_depth=3, n_jobs=1, missing=0).fit(
        X[:500], VALUES[:500] > 0
    )
    model.save_model("model.json")
    np.savez("val.npz", X=X[500:], y=VALUES[500:] > 0)
    options = ["--missing", 0, "--iterations", 15, "--guarantee", "accuracy"]
    assert run_ede("convert", "model.json", "--validation", "val.npz", *options).status == 0
    rows = X.round()
    assert (
        ede.load("model.ede").predict(rows, exact=True) == model.predict(rows, iteration_range=(0, 15))
    ).all()


def test_pickle_needs_trust_and_text_labels_are_checked(run_ede, run_refused):
    labels = np.where(VALUES > 0, "NA", "007")
    joblib.dump(
        RandomForestClassifier(15, max_depth=4, random_state=0).fit(X[:500], labels[:500]), "model.pkl"
    )
    pd.DataFrame(X[500:]).assign(y=labels[500:]).to_csv("val.csv", index=False)
    command = ["convert", "model.pkl", "--validation", "val.csv", "--guarantee", "accuracy", "--label", "y"]
    assert "--trust-pickle" in run_refused(*command)
    assert run_ede(*command, "--trust-pickle").status == 0
    with open("val.csv", "a") as file:
        file.write("1,2,3,7\n")
    assert "val.csv, line 2502, column 'y': '7' is not one" in run_refused(*command, "--trust-pickle")


def test_regression_targets_are_compared_with_threshold(run_ede):
    joblib.dump(GradientBoostingRegressor(n_estimators=30).fit(X[:500], VALUES[:500]), "model.pkl")
    pd.DataFrame(X[500:], columns=[*"abc"]).assign(y=VALUES[500:]).to_csv("val.csv", index=False)
    options = ["--trust-pickle", "--threshold", 0.5, "--guarantee", "accuracy", "--label", "y"]
    assert run_ede("convert", "model.pkl", "--validation", "val.csv", *options).status == 0
    assert (ede.load("model.ede").predict(X) == (VALUES > 0.5)).mean() > 0.8


def test_without_validation_the_file_is_exact(run_ede, lightgbm_case):
    assert "every row takes all 200 stages" in run_ede("convert", lightgbm_case.model, "-o", "out.ede").out
    assert ede.load("out.ede").predict(lightgbm_case.rows).tolist() == lightgbm_case.labels


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tolerance", 5], "tolerance must be"),
        (["--tolerance", "1%"], "--tolerance"),
        (["--stopper", "best"], "no stopper named"),
        (["--guarantee", "accuracy"], "--label"),
        (["--label", "outcome"], "named 'outcome'"),
        (["--missing", 0], "does not apply"),
    ],
)
def test_invalid_options_are_refused(run_refused, lightgbm_case, tmp_path, options, message):
    assert message in run_refused(
        "convert", lightgbm_case.model, "--validation", lightgbm_case.validation, "-o", "out.ede", *options
    )
    assert not any(tmp_path.iterdir())


def test_invalid_paths_are_refused(run_refused, lightgbm_case):
    shutil.copy(lightgbm_case.model, "model.ede")
    assert "already converted" in run_refused("convert", "model.ede")
    assert "also an input" in run_refused(
        "convert", lightgbm_case.model, "--validation", lightgbm_case.csv, "-o", lightgbm_case.csv
    )
    assert "cannot read none.json" in run_refused("convert", "none.json")
    assert "is not a model" in run_refused("convert", lightgbm_case.csv)
    assert "is a directory" in run_refused("convert", ".")


def test_only_another_ede_file_is_replaced(run_ede, run_refused, lightgbm_case, tmp_path):
    shutil.copy(lightgbm_case.validation, "val.csv")
    assert "is not a .ede file" in run_refused("convert", lightgbm_case.model, "-o", "val.csv")
    assert (tmp_path / "val.csv").read_bytes() == lightgbm_case.validation.read_bytes()
    assert [run_ede("convert", lightgbm_case.model, "-o", "model.bin").status for _ in range(2)] == [0, 0]


def test_unknown_label_error_lists_model_classes(run_refused, lightgbm_case):
    pd.read_csv(lightgbm_case.validation).assign(truth="churn").to_csv("val.csv", index=False)
    labelled = "--validation", "val.csv", "--label", "truth", "--guarantee", "accuracy"
    assert "'churn' is not one of the model's classes, 0, 1" in run_refused(
        "convert", lightgbm_case.model, *labelled
    )


@pytest.mark.parametrize(
    ("save", "name", "kind"),
    [
        (pd.DataFrame.to_csv, "val.csv.bz2", "bzip2"),
        (pd.DataFrame.to_csv, "val.csv.xz", "xz"),
        (pd.DataFrame.to_pickle, "val.pkl", "pickle"),
    ],
)
def test_unsupported_format_error_names_the_format(run_refused, lightgbm_case, save, name, kind):
    save(pd.read_csv(lightgbm_case.validation), name)
    assert f" {kind}" in run_refused("convert", lightgbm_case.model, "--validation", name)


@pytest.mark.parametrize("name", ["val.csv", "val.parquet", "val.npz"])
def test_groups_column_sets_the_sample_size(run_ede, name):
    joblib.dump(RandomForestClassifier(20, random_state=0).fit(X[:500], VALUES[:500] > 0), "model.joblib")
    customers = np.arange(2500) // 25
    frame = pd.DataFrame(X[500:], columns=["a", "b", "c"]).assign(customer=customers)
    frame.to_csv("val.csv", index=False)
    frame.to_parquet("val.parquet")
    np.savez("val.npz", X=X[500:], customer=customers)
    result = run_ede(
        "convert", "model.joblib", "--trust-pickle", "--validation", name, "--groups", "customer"
    )
    assert result.status == 0, result.err
    assert "The validation rows count as 100 independent groups." in ede.load("model.ede").report.notes
    assert run_ede("convert", "model.joblib", "--trust-pickle", "--groups", "customer").status == 2
