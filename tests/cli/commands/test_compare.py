import base64
import json
import re
from xml.etree import ElementTree

import joblib
import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

from ede_cli.reporting.comparison import format_recommendation, format_result_rows
from ede_converters.compare import Comparison, Result


def test_every_rule_is_measured_against_true_labels(run_ede, lightgbm_case):
    result = run_ede(
        "compare",
        lightgbm_case.model,
        "--validation",
        lightgbm_case.validation,
        "--label",
        "target",
        "--json",
    )
    results = {entry["name"]: entry for entry in json.loads(result.out)["results"]}
    assert {"full model", "ranked", "ede"} <= set(results)
    assert results["ranked"]["mean_stages"] < results["full model"]["mean_stages"] == 200
    assert results["full model"]["accuracy"] > 0.8


def test_labels_and_file_names_are_escaped(run_ede, tmp_path):
    X = np.random.default_rng(0).normal(size=(2500, 3))
    labels = np.where(X[:, 0] > 0, "<script>\x1b[2J范", "$x_{$ [red]")
    joblib.dump(RandomForestClassifier(12, max_depth=3, random_state=0).fit(X[:300], labels[:300]), "<b>.pkl")
    np.savez("val.npz", X=X[300:], y=labels[300:])
    result = run_ede("compare", "<b>.pkl", "--trust-pickle", "--validation", "val.npz", "--html", "page.html")
    assert (result.status, result.err) == (0, "")
    assert "[red]" in result.out and result.out.splitlines()[-1].startswith("Recommendation: ")
    assert "\x1b" not in result.out

    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert not re.search("<script|<b>|https?:", page)
    charts = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall('base64,([^"]+)', page)]
    assert len(charts) == 3
    assert {"class '$x_{$ [red]'", "class '<script>\\x1b[2J范'"} <= set(charts[-1].itertext())


def test_html_report_never_overwrites_an_input(run_refused, lightgbm_case):
    assert "also an input" in run_refused(
        "compare", lightgbm_case.model, "--validation", lightgbm_case.csv, "--html", lightgbm_case.model
    )


@pytest.mark.parametrize(
    ("nanoseconds", "expected"),
    [
        ((100, 20, 19, 150, 1), "ranked (the default)"),
        ((100, 20, 10, 150, 1), "ccal (two-sided) (--stopper ccal --two-sided)"),
        ((100, 99, 120, 150, 1), "exact mode."),
    ],
)
def test_recommendation_names_a_selectable_rule_that_is_clearly_faster(nanoseconds, expected):
    names = "full model", "ranked", "ccal (two-sided)", "ede", "truncation"
    results = tuple(
        Result(name, 10.0 if index else 50.0, (0, 0), 0, time, None, None, (), (), ())
        for index, (name, time) in enumerate(zip(names, nanoseconds, strict=True))
    )
    comparison = Comparison("model", 50, (0, 1), "per-class", 0.01, 0.95, 1, 1, results, (), ())
    assert format_recommendation(comparison).startswith(f"Recommendation: {expected}")
    is_marked = ["slower than exact" in "".join(row) for row in format_result_rows(comparison)[1:]]
    assert is_marked == [time > 100 for time in nanoseconds]
