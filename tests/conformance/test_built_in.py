import pytest

import ede_conformance


@pytest.mark.parametrize("adapter", ["lightgbm", "sklearn", "treelite", "xgboost"])
def test_built_in_adapters_conform(adapter):
    results = list(ede_conformance.run([adapter]))
    assert [str(result) for result in results if result.status == "failed"] == []
    assert {"edge_rows", "file", "stoppers", "contributions"} <= {
        result.check for result in results if result.status == "passed"
    }
