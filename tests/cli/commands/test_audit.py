import json
from dataclasses import asdict, replace

import numpy as np

import ede
from ede_cli.tables.csv import blocks


def test_streamed_audit_matches_library(run_ede, lightgbm_case, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2000)
    result = run_ede("audit", lightgbm_case.ede, lightgbm_case.csv, "--json")
    assert result.status == 0
    assert json.loads(result.out) == json.loads(
        json.dumps(asdict(ede.load(lightgbm_case.ede).audit(lightgbm_case.rows)))
    )


def test_violated_guarantee_exits_1(run_ede, lightgbm_case):
    predictor = ede.load(lightgbm_case.ede)
    zero_bound_plan = replace(predictor.plan, bounds=np.zeros_like(predictor.plan.bounds))
    ede.Predictor(predictor.sequence, zero_bound_plan, predictor.report).save("miscalibrated.ede")
    result = run_ede("audit", "miscalibrated.ede", lightgbm_case.validation)
    assert result.status == 1
    assert "Failed" in result.out


def test_model_without_early_exit_prints_note(run_ede, lightgbm_case):
    ede.convert(lightgbm_case.model).save("exact.ede")
    result = run_ede("audit", "exact.ede", lightgbm_case.csv)
    assert result.status == 0
    assert "has no early exit" in result.err


def test_empty_table_is_refused(run_refused, lightgbm_case):
    lightgbm_case.rows[:0].to_csv("none.csv")
    assert "no rows" in run_refused("audit", lightgbm_case.ede, "none.csv")
