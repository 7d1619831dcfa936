import json
import subprocess
import sys

import lightgbm
import numpy as np
import pytest
import treelite
import xgboost
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestRegressor

from ede_adapters._boosters import make_sample_data
from ede_adapters.lightgbm import LightGBMAdapter
from ede_adapters.treelite import TreeliteAdapter
from ede_adapters.xgboost import XGBoostAdapter
from ede_core import read_model
from support.boosters import compute_margins, write_model_file

ADAPTERS = LightGBMAdapter(), XGBoostAdapter(), TreeliteAdapter()

NO_FRAMEWORK_SCRIPT = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["lightgbm", "xgboost", "treelite", "sklearn", "pandas"]))
import numpy as np
from ede_core import read_model, reference
from ede_runtime.inputs.rows import InputBatch
for path in sys.argv[1:]:
    reading = read_model(pathlib.Path(path))
    assert reading.oracle is None
    features = InputBatch(reading.sequence.schema, np.ones((1, 5))).read_features()
    print(reference.compute_margins(reading.sequence, features).item())
"""


def test_files_are_read_with_no_framework_installed(tmp_path):
    lightgbm_model, xgboost_model, treelite_model = (
        next(iter(adapter.samples())).build()[0] for adapter in ADAPTERS
    )
    contents = (
        lightgbm_model.booster_.model_to_string(),
        xgboost_model.get_booster().save_raw(),
        treelite_model.serialize_bytes(),
    )
    paths = [write_model_file(tmp_path, content, str(index)) for index, content in enumerate(contents)]
    assert [[adapter.recognises(path) for adapter in ADAPTERS] for path in paths] == np.eye(3).tolist()

    output = subprocess.check_output([sys.executable, "-c", NO_FRAMEWORK_SCRIPT, *paths], text=True)
    expected = [
        compute_margins(model, np.ones((1, 5))).item()
        for model in (lightgbm_model, xgboost_model, treelite_model)
    ]
    assert list(map(float, output.split())) == expected


@pytest.mark.parametrize(
    "content",
    [b"", b"tree\noak\n", b"tree,learner\n1,2\n", json.dumps({"trees": []}), bytes(5000), b"\x80\x04"],
)
def test_unrelated_files_are_not_recognised(content, tmp_path):
    for path in (write_model_file(tmp_path, content), tmp_path, tmp_path / "absent"):
        assert not any(adapter.recognises(path) for adapter in ADAPTERS)


def compute_expected_margin(model):
    """Return the cover-weighted mean margin, which SHAP values report as their last entry."""
    trees = read_model(model).sequence
    root_covers = trees.split_covers[trees.split_starts[:-1]]
    assert_allclose(np.bincount(trees.tree_of_leaf, trees.leaf_covers), root_covers, rtol=1e-5)
    total = trees.leaf_values[:, 0] @ (trees.leaf_covers / root_covers[trees.tree_of_leaf])
    return trees.head.compute_margins(np.array([trees.head.base]) + total).item()


def test_covers_give_each_frameworks_expected_value():
    X, y, _ = make_sample_data(missing=np.nan)
    weights = np.random.default_rng(0).random(len(y)) + y
    params = {"objective": "binary", "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(params, lightgbm.Dataset(X, y, weight=weights), 4)
    for model in (booster, treelite.frontend.from_lightgbm(booster)):
        assert_allclose(compute_expected_margin(model), booster.predict(X, pred_contrib=True)[0, -1])

    params = {"objective": "binary:logistic", "nthread": 1, "tree_method": "exact", "gamma": 2}
    booster = xgboost.train(params, xgboost.DMatrix(X, y, weight=weights), 4)
    expected = booster.predict(xgboost.DMatrix(X), pred_contribs=True)[0, -1]
    for model in (booster, treelite.frontend.from_xgboost(booster)):
        assert_allclose(compute_expected_margin(model), expected, rtol=1e-5)

    forest = RandomForestRegressor(3, max_depth=3, random_state=0).fit(X, y, weights)
    expected = np.mean([tree.tree_.value[0] for tree in forest])
    assert_allclose(compute_expected_margin(treelite.sklearn.import_model(forest)), expected)
