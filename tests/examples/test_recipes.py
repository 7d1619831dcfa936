"""The documented Polars and DuckDB recipes, on a pipeline with text categories and nulls."""

import numpy as np
import pytest

import ede
from support.deployment import fit_churn_pipeline, generate_customers
from support.doc_pages import ROOT, find_code_blocks


@pytest.mark.parametrize("library", ["polars", "duckdb"])
def test_recipe_gives_the_probabilities_of_the_pipeline(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipeline, rows, names = fit_churn_pipeline(), generate_customers(5000), {}
    ede.convert(pipeline).save("model.ede")
    rows.to_csv("rows.csv", index=False)
    (block,) = (b for b in find_code_blocks(ROOT / "docs" / "deployment.md") if f"import {library}" in b.code)
    exec(block.code, names)
    np.testing.assert_allclose(names["scored"]["probability"], pipeline.predict_proba(rows)[:, 1], atol=1e-12)
