"""The manual's examples that need Spark, Dask or MLflow."""

import pytest

from support.doc_pages import PAGES, find_code_blocks, prepare_example_files, run_script

pytestmark = pytest.mark.cluster

BLOCKS = [block for page in PAGES for block in find_code_blocks(page) if block.needs_cluster]


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.location)
def test_cluster_example_runs(block, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    prepare_example_files(tmp_path)
    assert "prediction" in run_script(block, tmp_path)
