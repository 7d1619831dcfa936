import json

import pytest

from ede_cli.commands import demo


@pytest.mark.parametrize(
    ("framework", "source"), [("lightgbm", "LightGBM"), ("xgboost", "XGBoost"), ("sklearn", "Hist")]
)
def test_demo_runs_with_any_single_framework(run_ede, monkeypatch, tmp_path, framework, source):
    monkeypatch.setattr(demo, "find_spec", lambda name: name == framework)
    for name, size in {
        "TREE_COUNT": 150,
        "TRAINING_ROW_COUNT": 1000,
        "VALIDATION_ROW_COUNT": 3000,
        "TEST_ROW_COUNT": 2000,
    }.items():
        monkeypatch.setattr(demo, name, size)
    summary = json.loads(run_ede("demo", "--json").out)
    assert source in summary["source"]
    assert summary["saving"] > 0.2
    assert summary["changed"] < 40
    assert summary["nanoseconds"]["framework"] > 0
    assert not any(tmp_path.iterdir())


def test_demo_without_framework_names_the_extra(run_refused, monkeypatch):
    monkeypatch.setattr(demo, "find_spec", lambda name: None)
    assert "ede-core[lightgbm]" in run_refused("demo")
