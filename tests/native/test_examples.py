"""Builds and runs examples/native, and the commands of docs/native.md."""

import json
import runpy
import shutil
import sys

import pytest

import ede
from support.doc_pages import NATIVE_PAGE, ROOT, find_code_blocks, get_environment
from support.native_libraries import run_process

pytestmark = pytest.mark.native

ROWS = [{"age": 61, "visits": 1, "town": "Oslo"}, {"age": 23, "visits": 6, "town": None}]
BLOCKS = [block for block in find_code_blocks(NATIVE_PAGE) if block.language in ("sh", "python")]


def run_block(block, directory):
    interpreter = ("bash", "-e") if block.language == "sh" else (sys.executable,)
    return run_process(*interpreter, "-c", block.code, directory=directory, **get_environment())


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """The examples, after the page's first block has trained and compiled their model."""
    directory = shutil.copytree(ROOT / "examples/native", tmp_path_factory.mktemp("examples") / "native")
    assert "libmodel.so" in run_block(BLOCKS[0], directory)
    return directory


@pytest.mark.parametrize("block", BLOCKS[1:], ids=lambda block: block.code.split()[0])
def test_documented_command_runs_and_examples_print_the_predictors_results(example_directory, block):
    output = run_block(block, example_directory)
    if block.code.startswith(("cc ", "go ", "java ")):
        probabilities = ede.load(example_directory / "model.ede").predict_proba(ROWS)
        assert output.splitlines() == [
            f"class {row.argmax()}, probability {row[1]:.4f}" for row in probabilities
        ]


def test_serverless_handler_returns_predictions_and_errors(example_directory, monkeypatch):
    monkeypatch.syspath_prepend(example_directory / "build")
    handle_request = runpy.run_path(str(example_directory / "handler.py"))["handle_request"]
    del sys.modules["model"]
    response = handle_request({"body": json.dumps({"rows": ROWS})}, None)
    expected = ede.load(example_directory / "model.ede").predict(ROWS, exact=True).tolist()
    assert (response["statusCode"], json.loads(response["body"])["labels"]) == (200, expected)
    for body in None, "[", "{}", '{"rows": 3}', '{"rows": [{"age": 1}]}':
        assert handle_request({"body": body}, None)["statusCode"] == 400
