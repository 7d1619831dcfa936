"""Every table format gives the framework's probabilities, in every command that reads a table."""

import gzip
import io
import json
import sys
from compression import zstd

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ede
from support.deployment import fit_churn_pipeline, generate_customers

ROWS = generate_customers(300).assign(id=np.arange(300))


def write_with(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def format_json_lines(rows):
    """Python's own output, which has NaN for a missing value in any column."""
    return "".join(f"{json.dumps(row)}\n" for row in rows.to_dict("records")).encode()


ENCODERS = {
    "jsonl": lambda rows: pl.from_pandas(rows).write_ndjson().encode(),
    "jsonl-nan": format_json_lines,
    "jsonl.gz": lambda rows: gzip.compress(format_json_lines(rows)),
    "jsonl.zst": lambda rows: zstd.compress(format_json_lines(rows)),
    "csv.zst": lambda rows: zstd.compress(rows.to_csv(index=False).encode()),
    "feather": lambda rows: write_with(lambda file: rows.to_feather(file, chunksize=128)),
    "feather-categories": lambda rows: write_with(rows.astype({"town": "category"}).to_feather),
    "feather-polars": lambda rows: write_with(pl.from_pandas(rows).write_ipc),
    "feather-polars-categories": lambda rows: write_with(
        pl.from_pandas(rows).cast({"town": pl.Categorical}).write_ipc
    ),
    "arrow-stream": lambda rows: write_with(pl.from_pandas(rows).write_ipc_stream),
    "xlsx": lambda rows: write_with(lambda file: rows.to_excel(file, engine="xlsxwriter")),
}


@pytest.fixture(scope="module")
def churn_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("churn") / "churn.ede"
    ede.convert(fit_churn_pipeline()).save(path)
    return path


@pytest.mark.parametrize("format_name", ENCODERS)
def test_format_gives_the_pipeline_probabilities(run_ede, tmp_path, churn_model, format_name):
    (tmp_path / "rows").write_bytes(ENCODERS[format_name](ROWS))
    result = run_ede("predict", churn_model, "rows", "--proba", "--keep", "id", "--keep", "town")
    assert (result.status, result.err) == (0, "")
    output, pipeline = pd.read_csv(io.StringIO(result.out), keep_default_na=False), fit_churn_pipeline()
    assert output["id"].tolist() == ROWS["id"].tolist()
    assert output["town"].tolist() == ROWS["town"].fillna("").tolist()
    assert output["prediction"].tolist() == pipeline.predict(ROWS).tolist()
    np.testing.assert_allclose(output[["proba_leaves", "proba_stays"]], pipeline.predict_proba(ROWS), 1e-12)


@pytest.mark.parametrize("format_name", ["jsonl", "feather", "xlsx"])
def test_other_commands_read_the_format(run_ede, tmp_path, churn_model, format_name):
    pipeline = fit_churn_pipeline()
    rows = ROWS.assign(target=pipeline.predict(ROWS))
    joblib.dump(pipeline, "churn.joblib")
    rows.to_csv("rows.csv", index=False)
    (tmp_path / "rows").write_bytes(ENCODERS[format_name](rows))
    for command in ("audit", "explain"):
        expected = run_ede(command, churn_model, "rows.csv")
        assert (expected.status, expected.out) == (0, run_ede(command, churn_model, "rows").out)
    for name in ("rows", "rows.csv"):
        options = "--trust-pickle", "--validation", name, "--label", "target", "-o", f"{name}.ede"
        assert run_ede("convert", "churn.joblib", *options).status == 0
    assert (tmp_path / "rows.ede").read_bytes() == (tmp_path / "rows.csv.ede").read_bytes()


@pytest.mark.parametrize("format_name", ["jsonl.zst", "arrow-stream", "xlsx"])
def test_format_is_read_from_a_pipe(start_process, lightgbm_case, format_name):
    process = start_process("predict", lightgbm_case.ede, "-", "--exact", "--jsonl")
    out, err = process.communicate(ENCODERS[format_name](lightgbm_case.rows.astype({"floor": int})))
    assert [json.loads(line)["prediction"] for line in out.splitlines()] == lightgbm_case.labels, err


@pytest.mark.parametrize("format_name", ["jsonl.zst", "csv.zst", "feather", "arrow-stream", "xlsx"])
def test_truncated_file_is_refused(run_refused, tmp_path, churn_model, format_name):
    (tmp_path / "rows").write_bytes(ENCODERS[format_name](ROWS)[:-100])
    assert "corrupt or truncated" in run_refused("predict", churn_model, "rows")


@pytest.mark.parametrize("format_name", ["feather", "arrow-stream", "xlsx"])
def test_table_without_rows_gives_a_header(run_ede, tmp_path, churn_model, format_name):
    (tmp_path / "rows").write_bytes(ENCODERS[format_name](ROWS[:0]))
    assert run_ede("predict", churn_model, "rows").out == "prediction\n"


def test_feather_dictionary_index_out_of_bounds_is_refused(run_refused, churn_model):
    town = pa.DictionaryArray.from_arrays([0, 10**6], ["Bern"], safe=False)
    rows = pa.record_batch({"age": [1.0, 2.0], "visits": [1, 2], "town": town})
    with pa.ipc.new_file("rows", rows.schema) as file:
        file.write_batch(rows)
    assert "corrupt" in run_refused("predict", churn_model, "rows")


def test_workbook_without_the_extra_names_it(run_refused, tmp_path, monkeypatch, churn_model):
    (tmp_path / "rows").write_bytes(ENCODERS["xlsx"](ROWS))
    monkeypatch.delitem(sys.modules, "ede_cli.tables.workbook", raising=False)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert "ede-core[excel]" in run_refused("predict", churn_model, "rows")


@pytest.mark.parametrize("name", ["out.jsonl", "out.ndjson.gz", "out.jsonl.zst"])
def test_json_lines_output_keeps_types(run_ede, tmp_path, churn_model, name):
    ROWS.assign(day=pd.Timestamp("2024-01-02")).to_feather("rows")
    keep = "--keep", "id", "--keep", "town", "--keep", "day"
    assert run_ede("predict", churn_model, "rows", "--proba", *keep, "-o", name).status == 0
    decompress = {"gz": gzip.decompress, "zst": zstd.decompress}.get(name.split(".")[-1], bytes)
    output = pl.read_ndjson(decompress((tmp_path / name).read_bytes()))
    assert output["id", "town"].equals(pl.from_pandas(ROWS[["id", "town"]]))
    assert output["day"][0].startswith("2024-01-02 00:00:00")
    assert output["prediction"].to_list() == fit_churn_pipeline().predict(ROWS).tolist()
    np.testing.assert_allclose(output["proba_stays"], fit_churn_pipeline().predict_proba(ROWS)[:, 1], 1e-12)
