import subprocess
import sys

from ede_core.report import ClassReport, Report


def test_summary_states_the_bound_the_saving_and_the_flip_counts():
    classes = (ClassReport("fraud", 500, 400, 1),)
    text = str(Report("model", 500, ("A note.",), "per-class", 0.025, 0.999, "ranked", 9000, 50.0, classes))
    for part in ("2.5% of each class's", "99.9% confidence", "90.0% skipped", "'fraud': 1 of 400", "A note."):
        assert part in text


def test_uncertified_report_states_no_bound():
    assert "every decision is the full model's" in str(Report("model", 5))
    assert "not a bound" in Report("model", 5, guarantee="accuracy", stopper="ede").promise
    assert Report("model", 5, stopper="ede").promise.startswith("none")


def test_reports_and_stoppers_import_without_scipy_or_numba():
    code = (
        "import sys, ede_runtime.monitoring.audit, ede_core.stoppers; "
        "sys.exit(bool({'scipy', 'numba'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
