import gzip
import io
import signal
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ede
from ede_cli.tables.csv import blocks
from ede_cli.tables.csv.blocks import BLOCK_BYTES
from ede_core import Head, Plan
from ede_core.report import Report
from support.forests import generate_rows, generate_trees


def parse_csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def test_exact_labels_match_framework(run_ede, lightgbm_case):
    result = run_ede("predict", lightgbm_case.ede, lightgbm_case.csv, "--exact")
    assert (result.status, result.err) == (0, "")
    assert result.out.split() == ["prediction", *map(str, lightgbm_case.labels)]


def test_early_exit_matches_library(run_ede, lightgbm_case):
    actual = parse_csv(run_ede("predict", lightgbm_case.ede, lightgbm_case.csv, "--stages", "--no-guard").out)
    expected = ede.load(lightgbm_case.ede, guard=False).evaluate(lightgbm_case.rows)
    assert actual["prediction"].tolist() == expected.labels.tolist()
    assert actual["stages"].tolist() == expected.stages.tolist()
    assert actual["stages"].mean() < 100


def test_kept_columns_come_first_and_probabilities_are_exact(run_ede, lightgbm_case):
    result = run_ede(
        "predict",
        lightgbm_case.ede,
        lightgbm_case.csv,
        "--proba",
        "--stages",
        "--keep",
        "country",
        "--keep",
        "AGE",
    )
    actual = parse_csv(result.out, keep_default_na=False)
    assert list(actual) == ["country", "age", "prediction", "proba_0", "proba_1", "stages"]
    assert actual["country"].tolist() == lightgbm_case.rows["country"].tolist()
    assert actual["prediction"].tolist() == lightgbm_case.labels
    assert (actual["stages"] == 200).all()
    np.testing.assert_allclose(actual["proba_1"], lightgbm_case.probabilities, rtol=1e-12)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.CSV.gz", "out.parquet"])
def test_row_order_is_preserved_across_blocks_and_formats(run_ede, lightgbm_case, monkeypatch, name, threads):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2000)
    result = run_ede(
        "predict",
        lightgbm_case.ede,
        lightgbm_case.csv,
        "--exact",
        "--keep",
        "age",
        "-o",
        name,
        "--threads",
        threads,
    )
    assert (result.status, result.out) == (0, "")
    actual = (
        pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, sep="\t" if "tsv" in name else ",")
    )
    assert actual["prediction"].tolist() == lightgbm_case.labels
    assert actual["age"].astype(int).tolist() == lightgbm_case.rows["age"].tolist()


def test_empty_table_writes_only_header(run_ede, lightgbm_case):
    lightgbm_case.rows[:0].to_csv("none.csv", index=False)
    lightgbm_case.rows[:0].to_parquet("none.parquet")
    for name in ("none.csv", "none.parquet"):
        assert run_ede("predict", lightgbm_case.ede, name, "--proba").out == "prediction,proba_0,proba_1\n"


def save_model_and_rows(head, outputs=1):
    """Save model.ede and rows.npy, and return the predictor and the rows."""
    trees = generate_trees(0, outputs=outputs)
    predictor, rows = ede.convert(replace(trees, head=head)), generate_rows(0, trees, 200)
    predictor.save("model.ede")
    np.save("rows.npy", rows)
    return predictor, rows


@pytest.mark.parametrize("classes", [("z", "a,b", 'q"', ""), (7, -1, 3, 5), (2.0, 0.5, -1.0, 9.0)])
def test_output_uses_model_class_labels(run_ede, classes):
    predictor, rows = save_model_and_rows(Head((0.0,) * 4, "softmax", classes), 4)
    expected = predictor.predict(rows).tolist()
    assert len(set(expected)) == 4
    for flags in ([], ["--proba"]):
        text = run_ede("predict", "model.ede", "rows.npy", *flags).out
        assert parse_csv(text, dtype=str, na_filter=False)["prediction"].tolist() == [*map(str, expected)]
    run_ede("predict", "model.ede", "rows.npy", "-o", "out.parquet")
    assert pd.read_parquet("out.parquet")["prediction"].tolist() == expected


def test_formula_label_is_escaped_in_csv(run_ede):
    save_model_and_rows(Head((0.0,) * 4, "softmax", ("=1+1", "@SUM(A1)", "-ve", "<=50K")), 4)
    result = run_ede("predict", "model.ede", "rows.npy")
    assert set(parse_csv(result.out)["prediction"]) == {"'=1+1", "'@SUM(A1)", "-ve", "<=50K"}
    assert "apostrophe" in result.err
    run_ede("predict", "model.ede", "rows.npy", "-o", "out.parquet")
    assert "=1+1" in set(pd.read_parquet("out.parquet")["prediction"])


@pytest.mark.parametrize("outputs", [1, 2])
def test_regressor_writes_one_column_per_output(run_ede, run_refused, outputs):
    predictor, rows = save_model_and_rows(Head((0.1,) * outputs), outputs)
    actual = parse_csv(run_ede("predict", "model.ede", "rows.npy").out)
    assert list(actual) == (["prediction"] if outputs == 1 else ["prediction_0", "prediction_1"])
    assert actual.to_numpy().squeeze().tolist() == predictor.predict(rows).tolist()
    assert "no probabilities" in run_refused("predict", "model.ede", "rows.npy", "--proba")


def test_late_error_preserves_existing_output(run_refused, lightgbm_case, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2000)
    (tmp_path / "rows.csv").write_text(lightgbm_case.csv.read_text() + "old,1,DE,True,1\n")
    (tmp_path / "out.csv").write_text("before")
    assert "rows.csv, line 402, column 'age'" in run_refused(
        "predict", lightgbm_case.ede, "rows.csv", "-o", "out.csv"
    )
    assert "line 402" in run_refused("predict", lightgbm_case.ede, "rows.csv", "-o", "out.parquet")
    assert {path.name for path in tmp_path.iterdir()} == {"rows.csv", "out.csv"}
    assert (tmp_path / "out.csv").read_text() == "before"


def test_invalid_arguments_are_refused(run_refused, lightgbm_case, tmp_path):
    (tmp_path / "truncated.ede").write_bytes(lightgbm_case.ede.read_bytes()[:-10])
    lightgbm_case.rows.assign(prediction=1).to_csv("scored.csv")
    assert "cannot read none.ede" in run_refused("predict", "none.ede", lightgbm_case.csv)
    assert "damaged" in run_refused("predict", "truncated.ede", lightgbm_case.csv)
    assert "not a .ede file" in run_refused("predict", lightgbm_case.model, lightgbm_case.csv)
    assert "cannot read none.csv" in run_refused("predict", lightgbm_case.ede, "none.csv")
    assert "named 'id'" in run_refused("predict", lightgbm_case.ede, lightgbm_case.csv, "--keep", "id")
    assert "its own column" in run_refused("predict", lightgbm_case.ede, "scored.csv", "--keep", "prediction")
    assert "no directory" in run_refused(
        "predict", lightgbm_case.ede, lightgbm_case.csv, "-o", "none/out.csv"
    )
    assert ".parquet" in run_refused("predict", lightgbm_case.ede, lightgbm_case.csv, "-o", "out.xlsx")


def test_extra_column_error_suggests_only_available_options(run_ede, run_refused):
    _, rows = save_model_and_rows(Head((0.0,) * 3, "softmax", (0, 1, 2)), 3)
    pd.DataFrame(rows).add_prefix("x").assign(id=1).to_csv("rows.csv", index=False)
    assert run_refused("predict", "model.ede", "rows.csv").endswith("with --keep.\n")
    assert run_refused("audit", "model.ede", "rows.csv").endswith("in order.\n")


def test_output_never_replaces_an_input(run_refused, lightgbm_case, tmp_path):
    (tmp_path / "link.csv").symlink_to(lightgbm_case.csv)
    (tmp_path / "parts").mkdir()
    for output in (lightgbm_case.csv, "link.csv", lightgbm_case.ede):
        assert "also an input" in run_refused("predict", lightgbm_case.ede, lightgbm_case.csv, "-o", output)
    assert "part of the input" in run_refused(
        "predict", lightgbm_case.ede, "parts", "-o", "parts/out.parquet"
    )


@pytest.fixture
def drift_labels(tmp_path):
    """Save a model that exits after one tree, and rows that start to flip. Return the exact labels."""
    trees = generate_trees(0)
    plan = Plan(np.arange(12, dtype=np.int32), np.array([1, 12], np.int32), np.array([[0, 0], [np.inf] * 2]))
    report = Report("trees", 12, guarantee="per-class", tolerance=0.01, confidence=0.95, stopper="ranked")
    predictor = ede.Predictor(trees, plan, report, guard=False)
    predictor.save(tmp_path / "model.ede")
    rows = np.random.default_rng(0).normal(size=(12_000, 5)).round(2)
    flipped = predictor.predict(rows) != predictor.predict(rows, exact=True)
    rows = np.concatenate([rows[~flipped], rows[flipped], rows[flipped]])
    np.savetxt(tmp_path / "rows.csv", rows, "%.2f", ",")
    return predictor.predict(rows, exact=True).tolist()


def test_drift_rescores_output_file_exactly(run_ede, drift_labels, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8000)
    result = run_ede("predict", "model.ede", "rows.csv", "-o", "out.csv", "--stages")
    assert (result.status, result.err.count("\n")) == (0, 1)
    assert "every row was scored exactly" in result.err
    actual = pd.read_csv("out.csv")
    assert actual["prediction"].tolist() == drift_labels
    assert (actual["stages"] == 12).all()


def test_drift_on_stdout_reports_affected_rows(run_ede, drift_labels, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8000)
    result = run_ede("predict", "model.ede", "rows.csv", "--stages")
    actual = parse_csv(result.out)
    early_row_count = int(result.err.partition("Rows 1 to ")[2].split()[0].replace(",", ""))
    assert result.status == 1
    assert actual["stages"][:early_row_count].mean() < 2
    assert actual["prediction"][early_row_count:].tolist() == drift_labels[early_row_count:]
    assert run_ede("predict", "model.ede", "rows.csv", "--no-guard").status == 0


def test_drift_rescores_gzipped_standard_input(start_process, drift_labels, tmp_path):
    lines = (tmp_path / "rows.csv").read_bytes().splitlines(keepends=True)
    unflipped_rows = b"".join(lines[:1000]) * (blocks.BLOCK_BYTES // 10_000)
    process = start_process("predict", "model.ede", "-", "-o", "out.csv", "--stages")
    _, err = process.communicate(gzip.compress(unflipped_rows + b"".join(lines[-1000:]) * 100, 1))
    assert process.returncode == 0, err
    actual = pd.read_csv(tmp_path / "out.csv")
    assert (
        actual["prediction"].tolist()
        == drift_labels[:1000] * (blocks.BLOCK_BYTES // 10_000) + drift_labels[-1000:] * 100
    )
    assert (actual["stages"] == 12).all()


def test_parquet_from_a_pipe_loads_no_framework_and_no_pandas(start_process, lightgbm_case):
    process = start_process("predict", lightgbm_case.ede, "-", "--exact", python_options=["-X", "importtime"])
    out, err = process.communicate(lightgbm_case.rows.to_parquet())
    assert out.decode().split()[1:] == [*map(str, lightgbm_case.labels)]
    imported = {line.rpartition("|")[2].strip() for line in err.decode().splitlines()}
    assert "pyarrow" in imported
    assert not imported & {"pandas", "lightgbm"}


def test_closed_pipe_exits_0_without_message(start_process, lightgbm_case):
    process = start_process("predict", lightgbm_case.ede, lightgbm_case.csv, "--exact")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_full_disk_leaves_no_partial_file(start_process, lightgbm_case, tmp_path):
    resource = pytest.importorskip("resource", reason="file size limits are POSIX")
    process = start_process(
        *("predict", lightgbm_case.ede, lightgbm_case.csv, "--proba", "-o", "out.parquet"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert process.communicate()[1].decode() == "ede: error: cannot write out.parquet: File too large.\n"
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [])


def test_full_disk_while_copying_stdin_suggests_tmpdir(start_process, lightgbm_case, tmp_path):
    resource = pytest.importorskip("resource", reason="file size limits are POSIX")
    process = start_process(
        *("predict", lightgbm_case.ede, "-", "-o", "out.csv"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    err = process.communicate(lightgbm_case.csv.read_bytes()[:2000])[1].decode()
    assert (process.returncode, err.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert "set TMPDIR" in err


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_leaves_no_partial_file(start_process, lightgbm_case, tmp_path, signal_number):
    process = start_process(
        *("predict", lightgbm_case.ede, "-", "--exact", "-o", "out.csv"),
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    )
    # The output is opened once the first two blocks have identified the format.
    header, rows = lightgbm_case.csv.read_bytes().split(b"\n", 1)
    process.stdin.write(header + b"\n" + rows * (2 * BLOCK_BYTES // len(rows) + 1))
    process.stdin.flush()
    while not any(tmp_path.iterdir()) and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal_number)
    assert (process.wait(), process.stderr.read(), list(tmp_path.iterdir())) == (128 + signal_number, b"", [])
