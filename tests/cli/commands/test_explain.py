"""`ede explain`, and the contribution and reason columns of `ede predict`."""

import base64
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import SVC

import ede
from ede_cli import scoring

SPECIAL_CHARACTER_NAMES = ["=1+1", "<script>$x^$", "plain"]


@pytest.fixture
def forest_case(tmp_path):
    """Write a three-class forest whose column names need escaping, and its rows."""
    rows = pd.DataFrame(
        np.random.default_rng(0).normal(size=(90, 3)).round(3), columns=SPECIAL_CHARACTER_NAMES
    )
    labels = np.array(["a", "b", "c"])[rows.to_numpy().argmax(axis=1)]
    predictor = ede.convert(RandomForestClassifier(3, random_state=0).fit(rows, labels))
    predictor.save(tmp_path / "forest.ede")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    return predictor, rows


def test_predict_writes_exact_labels_reasons_and_contributions(run_ede, lightgbm_case):
    result = run_ede("predict", lightgbm_case.ede, lightgbm_case.csv, "--contributions", "--reasons", 1)
    table, names = pd.read_csv(io.StringIO(result.out)), lightgbm_case.booster.feature_name()
    expected = np.asarray(lightgbm_case.booster.predict(lightgbm_case.rows, pred_contrib=True))
    assert list(table) == [
        "prediction",
        "reason_1",
        "reason_1_contribution",
        *(f"contribution_{name}" for name in names),
        "expected_value",
    ]
    assert table.prediction.tolist() == lightgbm_case.labels
    np.testing.assert_allclose(table.iloc[:, 3:], expected, atol=1e-4)
    scores = expected[:, :-1] * (2 * table[["prediction"]].to_numpy() - 1)
    assert table.reason_1.tolist() == [names[index] for index in scores.argmax(axis=1)]
    np.testing.assert_allclose(table.reason_1_contribution, scores.max(axis=1), atol=1e-4)


def test_predict_names_multiclass_contributions_by_class(run_ede, forest_case):
    predictor, rows = forest_case
    assert run_ede("predict", "forest.ede", "rows.csv", "--contributions", "-o", "out.parquet").status == 0
    table, expected = pd.read_parquet("out.parquet"), predictor.predict_contributions(rows)
    np.testing.assert_array_equal(table[["contribution_b_plain", "expected_value_b"]], expected[:, 1, 2:])


def test_reason_that_is_a_formula_stays_text_in_csv(run_ede, forest_case):
    table = pd.read_csv(io.StringIO(run_ede("predict", "forest.ede", "rows.csv", "--reasons", 9).out))
    assert set(table.reason_1) == {"'=1+1", *SPECIAL_CHARACTER_NAMES[1:]}
    assert list(table)[-1] == "reason_3_contribution"


def test_explain_averages_over_all_batches(run_ede, lightgbm_case, monkeypatch):
    monkeypatch.setattr(scoring, "_MAX_SCORE_COUNT", 900)
    report = json.loads(run_ede("explain", lightgbm_case.ede, lightgbm_case.csv, "--json").out)
    contributions = np.asarray(lightgbm_case.booster.predict(lightgbm_case.rows, pred_contrib=True))
    expected = pd.Series(np.abs(contributions[:, :-1]).mean(axis=0), lightgbm_case.booster.feature_name())
    expected = expected.sort_values(ascending=False)
    assert report["rows"] == len(contributions)
    assert [entry["column"] for entry in report["columns"]] == list(expected.index)
    np.testing.assert_allclose(
        [entry["mean_absolute_contribution"] for entry in report["columns"]], expected, 1e-5
    )
    lines = run_ede("explain", lightgbm_case.ede, lightgbm_case.csv).out.splitlines()
    assert lines[3].split()[:2] == [expected.index[0], f"{expected.iloc[0]:#.4g}"]


def test_explain_page_has_a_plot_for_each_class_and_escapes_names(run_ede, forest_case, tmp_path):
    assert run_ede("explain", "forest.ede", "rows.csv", "--html", "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    charts = [base64.b64decode(text).decode() for text in re.findall('svg\\+xml;base64,([^"]+)', page)]
    assert len(charts) == 3
    for text in (page, *charts):
        assert "<script>" not in text
        assert "&lt;script&gt;$x^$" in text


def test_explain_refuses_a_table_without_rows(run_refused, forest_case):
    forest_case[1][:0].to_csv("empty.csv", index=False)
    assert "no rows" in run_refused("explain", "forest.ede", "empty.csv")


@pytest.mark.parametrize(
    "command", [["explain"], ["predict", "--contributions"], ["predict", "--reasons", "2"]]
)
def test_model_without_contributions_is_refused(run_refused, forest_case, command):
    rows = forest_case[1]
    ede.convert(SVC().fit(rows, rows.plain > 0)).save("svm.ede")
    assert "trees only" in run_refused(*command, "svm.ede", "rows.csv")
