"""Tests of the suite: correct plugins pass, and each fault fails exactly one named check."""

import os
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import ede
import ede_conformance
from ede_conformance import serving_checks
from ede_engine import Engine
from support.plugins import install_entry_points

ENTRY_POINTS = {
    "ede.adapters": {"bumps": "support.plugins:BumpsAdapter", "lost": "no_such_module:Adapter"},
    "ede.stages": {"bumps": "support.plugins:StorableSequence"},
}


@pytest.fixture(autouse=True, scope="module")
def install_plugin(tmp_path_factory):
    with install_entry_points(tmp_path_factory.mktemp("site"), ENTRY_POINTS):
        yield


def run_and_filter(name, status):
    return [result for result in ede_conformance.run([name]) if result.status == status]


def test_non_tree_stages_pass_every_applicable_check():
    results = list(ede_conformance.run(["bumps"]))
    assert [(result.check, result.status) for result in results if result.status != "passed"] == [
        ("contributions", "skipped")
    ]
    assert {"ranges", "engine", "file", "stoppers"} <= {result.check for result in results}


def test_minimal_sequence_skips_only_optional_checks():
    results = [
        result
        for result in ede_conformance.run(["support.plugins:ProtocolOnly"])
        if result.status != "passed"
    ]
    assert [(result.check, result.status) for result in results] == [
        ("ranges", "skipped"),
        ("file", "skipped"),
        ("contributions", "skipped"),
    ]


@pytest.mark.parametrize(
    ("adapter", "check", "cause"),
    [
        ("lost", "installed", "no_such_module"),
        ("support.plugins:NeedsAbsentFramework", "installed", "a_framework_that_nobody_has"),
        ("support.plugins:NoSamples", "installed", "empty"),
        ("fractions:Fraction", "installed", "`recognises`"),
        ("support.plugins:ClaimsAllJson", "foreign", "settings.json"),
        ("support.plugins:ImportsEagerly", "imports", "sqlite3"),
        ("support.plugins:RaisesInRead", "read", "no_such_field"),
        ("support.plugins:NoOracle", "read", "no oracle"),
        ("support.plugins:IgnoresStageOrder", "stages", "shuffled"),
        ("support.plugins:OverwritesFeatures", "stages", "changes its features"),
        ("support.plugins:CentersEachBatch", "batches", "smaller batch"),
        ("support.plugins:UnderstatesRanges", "ranges", "outside"),
        ("support.plugins:OracleRejectsAll", "margins", "rejects"),
        ("support.plugins:OmitsBase", "margins", "validation row 0"),
        ("support.plugins:WrongLink", "probabilities", "validation row 0"),
        ("support.plugins:SwapsLabels", "labels", "'out'"),
        ("support.plugins:FillsNanWithOne", "edge_rows", "missing value nan"),
        ("support.plugins:StrictThresholds", "edge_rows", "threshold value"),
        ("support.plugins:ShiftsCovers", "contributions", "its children's covers sum to"),
        ("support.plugins:SavesFloat32", "file", "saving changes the margins"),
        ("support.plugins:LacksStagesEntryPoint", "file", "'unregistered'"),
    ],
)
def test_each_fault_fails_one_named_check(adapter, check, cause):
    (failure,) = run_and_filter(adapter, "failed")
    assert failure.check == check
    assert cause in failure.detail


def test_engine_check_fails_when_plan_order_is_ignored(monkeypatch):
    def build_unordered_engine(sequence, plan):
        return Engine(sequence, replace(plan, order=np.sort(plan.order)))

    monkeypatch.setattr(serving_checks, "build_engine", build_unordered_engine)
    assert [failure.check for failure in run_and_filter("bumps", "failed")] == ["engine"]


def test_stoppers_check_fails_for_uncertified_plan(monkeypatch):
    def convert_miscalibrated(*args, **settings):
        predictor = ede.convert(*args, **settings)
        bounds = np.tile([-1e9, np.inf], (len(predictor.plan.bounds), 1))
        return ede.Predictor(
            predictor.sequence, replace(predictor.plan, bounds=bounds), predictor.report, guard=False
        )

    monkeypatch.setattr(serving_checks, "convert", convert_miscalibrated)
    assert [failure.check for failure in run_and_filter("bumps", "failed")] == ["stoppers"]


def test_stoppers_check_fails_for_plan_certified_at_twice_the_tolerance(monkeypatch):
    def convert_with_doubled_tolerance(*args, tolerance, **settings):
        return ede.convert(*args, tolerance=2 * tolerance, **settings)

    monkeypatch.setattr(serving_checks, "convert", convert_with_doubled_tolerance)
    (failure,) = run_and_filter("bumps", "failed")
    assert failure.check == "stoppers"
    assert "the tolerance is 20%" in failure.detail


def test_reproduce_command_raises_original_error():
    (failure,) = run_and_filter("support.plugins:RaisesInRead", "failed")
    process = subprocess.run(
        [sys.executable, *shlex.split(failure.reproduce)[1:]],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1
    assert "return model.no_such_field" in process.stderr


def test_missing_framework_is_skipped_unless_adapter_is_requested(tmp_path):
    with install_entry_points(tmp_path, {"ede.adapters": {"absent": "support.plugins:NeedsAbsentFramework"}}):
        unrequested = next(ede_conformance.run())
        (requested,) = ede_conformance.run(["absent"])
    assert (unrequested.adapter, unrequested.status, requested.status) == ("absent", "skipped", "failed")


def test_unknown_adapter_name_raises_before_iteration():
    with pytest.raises(ede.InputError, match=r"'bump'.*'bumps'"):
        ede_conformance.run(["bump"])


def test_parametrized_failure_skips_dependent_checks():
    checks = {check.name: check for check in ede_conformance.parametrize("support.plugins:OmitsBase").args[1]}
    with pytest.raises(pytest.skip.Exception, match="margins failed first"):
        checks["labels"]()
    with pytest.raises(pytest.fail.Exception, match="To reproduce"):
        checks["margins"]()
    checks["file"]()
