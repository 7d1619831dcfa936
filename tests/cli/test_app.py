import inspect
import json
import os
from dataclasses import replace

import numpy as np
import pytest

import ede
from ede_core import Column, Schema
from support.forests import generate_trees


def get_output_and_imports(process):
    out, err = process.communicate()
    assert process.returncode == 0
    return out.decode(), {line.rpartition("|")[2].strip() for line in err.decode().splitlines()}


def test_help_imports_no_numerical_library(start_process):
    out, imported = get_output_and_imports(start_process("--help", python_options=["-X", "importtime"]))
    assert "predict" in out
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "pyarrow", "rich"}


def test_command_help_shows_library_defaults(run_ede):
    help_text = " ".join(run_ede("convert", "--help").out.split())
    parameters = inspect.signature(ede.convert).parameters
    for name in ("stopper", "tolerance", "confidence", "guarantee", "seed"):
        assert f"[default: {parameters[name].default}]" in help_text


def test_inspect_does_not_import_numba(start_process, lightgbm_case):
    out, imported = get_output_and_imports(
        start_process("inspect", lightgbm_case.ede, python_options=["-X", "importtime"])
    )
    assert "at most 1% of each class's decisions change" in out
    assert "one of '007', 'DE', 'NA', 'a, b'" in out
    assert not imported & {"numba", "pyarrow", "lightgbm"}


def test_inspect_prints_json(run_ede, lightgbm_case):
    report = json.loads(run_ede("inspect", lightgbm_case.ede, "--json").out)
    assert (report["n_stages"], report["labels"], report["checkpoints"][-1]) == (200, [0, 1], 200)
    assert report["columns"][4]["levels"] == [1, 2, 3]


@pytest.mark.parametrize("arguments", [["predict"], ["frobnicate"], ["inspect", "a", "--jsn"]])
def test_usage_error_is_one_line(run_refused, arguments):
    assert "--help" in run_refused(*arguments)


def test_report_is_escaped_on_ascii_terminal(start_process, tmp_path):
    trees = generate_trees(0, features=2)
    ede.convert(replace(trees, schema=Schema((Column("年齢"), Column("b"))))).save(tmp_path / "model.ede")
    process = start_process("inspect", "model.ede", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"\u5e74\u9f62" in process.communicate()[0]


def test_control_characters_are_escaped_on_terminal(run_ede, run_refused, start_process, tmp_path):
    trees, control_text = generate_trees(0, features=2), "[bold]\x1b]0;x\x07\u202e"
    schema, head = (
        Schema((Column(control_text), Column("b\nc"))),
        replace(trees.head, classes=(control_text, control_text * 2)),
    )
    ede.convert(replace(trees, schema=schema, head=head)).save("model.ede")
    np.save("rows.npy", np.zeros((3, 2)))

    master_fd, slave_fd = os.openpty()
    process = start_process("predict", "model.ede", "rows.npy", stdout=slave_fd)
    assert process.wait() == 0
    outputs = [
        os.read(master_fd, 1000).decode(),
        run_ede("inspect", "model.ede").out,
        run_refused("inspect", control_text + "\n"),
    ]
    os.close(master_fd)
    os.close(slave_fd)
    for text in outputs:
        assert "[bold]\\x1b]0;x\\x07\\u202e" in text
        assert all(line.isprintable() for line in text.splitlines())
