import json

import pytest

from ede_core.registry import list_installed_adapters


@pytest.fixture
def broken_plugin(tmp_path, monkeypatch):
    info = tmp_path / "ede_broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: ede-broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[ede.adapters]\nbroken = ede_broken:Adapter\n")
    monkeypatch.syspath_prepend(tmp_path)
    list_installed_adapters.cache_clear()
    yield
    list_installed_adapters.cache_clear()


def test_broken_plugin_is_listed_with_its_cause(run_ede, broken_plugin):
    statuses = {entry["name"]: entry for entry in json.loads(run_ede("adapters", "--json").out)}
    assert statuses["xgboost"]["available"]
    assert not statuses["broken"]["available"]
    assert "unavailable: ModuleNotFoundError: No module named 'ede_broken'" in run_ede("adapters").out


def test_failed_conformance_exits_1(run_ede, run_refused, broken_plugin):
    result = run_ede("conformance", "broken")
    assert result.status == 1
    assert "ede_broken" in result.out
    assert result.out.split()[-4:] == ["broken", "0", "1", "0"]
    assert not json.loads(run_ede("conformance", "broken", "--json").out)["passed"]
    assert "nothing" in run_refused("conformance", "nothing")
