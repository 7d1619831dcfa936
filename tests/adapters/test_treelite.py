import lightgbm
import numpy as np
import pytest
import scipy.sparse as sp
import treelite
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from ede_adapters._boosters import make_sample_data
from ede_core import InputError, read_model
from support.boosters import (
    EDGE_CASE_CODES,
    assert_corruption_is_handled,
    assert_refused,
    compute_margins,
    convert_and_reload,
    generate_byte_mutations,
    generate_threshold_rows,
    make_category_frame,
    write_model_file,
)

X, Y, X_TEST = make_sample_data(3)
THRESHOLDS = [0.0, 0.1, 2.0, np.inf, -np.inf]
THRESHOLD_NEIGHBORS = [
    np.nextafter(dtype(0.1), dtype(end)) for dtype in (np.float32, float) for end in (0, 1)
]
GRID = np.random.default_rng(0).choice(
    [*THRESHOLDS, *THRESHOLD_NEIGHBORS, *EDGE_CASE_CODES, 1, 2**24 + 2], size=(400, 2)
)
SPLIT_TYPES = ["<", "<=", ">", ">=", "==", "left", "right"]


def build_model(
    split_types=SPLIT_TYPES,
    precision="float64",
    task="kRegressor",
    n_classes=(1,),
    tree_outputs=((0, 0),),
    postprocessor="identity",
    averaged=False,
):
    """Build 12 random trees of depth 2. `tree_outputs` cycles through (target, class) pairs."""
    rng, tree_outputs = np.random.default_rng(0), np.resize(tree_outputs, (12, 2))
    shape = (len(n_classes) if tree_outputs[0, 0] < 0 else 1, max(n_classes) if tree_outputs[0, 1] < 0 else 1)
    builder = ModelBuilder(
        threshold_type=precision,
        leaf_output_type=precision,
        metadata=Metadata(2, task, averaged, len(n_classes), list(n_classes), shape),
        tree_annotation=TreeAnnotation(12, *tree_outputs.T.tolist()),
        postprocessor=PostProcessorFunc(postprocessor, sigmoid_alpha=0.7),
        base_scores=(0.25 * np.arange(1, len(n_classes) * max(n_classes) + 1)).tolist(),
    )
    for _ in range(12):
        builder.start_tree()
        for node in range(7):
            builder.start_node(node)
            split_type, column = str(rng.choice(split_types)), int(rng.integers(2))
            children = {"left_child_key": 2 * node + 1, "right_child_key": 2 * node + 2}
            children["default_left"] = bool(rng.integers(2))
            if node >= 3:
                builder.leaf(
                    rng.normal(size=np.prod(shape)).tolist() if tree_outputs.min() < 0 else rng.normal()
                )
            elif split_type in ("left", "right"):
                codes = rng.permutation([0, 1, 2, 3, 32, 2**24, 2**24 + 2])[: rng.integers(1, 6)].tolist()
                builder.categorical_test(
                    column, category_list=codes, category_list_right_child=split_type == "right", **children
                )
            else:
                builder.numerical_test(column, rng.choice(THRESHOLDS), opname=split_type, **children)
            builder.end_node()
        builder.end_tree()
    return builder.commit()


def assert_matches(model, rows, tmp_path, tolerance=0.0):
    model.serialize(tmp_path / "checkpoint")
    predictor = convert_and_reload(tmp_path / "checkpoint", tmp_path)
    outputs, margins = (
        treelite.gtil.predict(model, rows, pred_margin=flag).squeeze() for flag in (False, True)
    )
    assert_allclose(compute_margins(model, rows), margins, rtol=0, atol=tolerance)
    if predictor.classes_ is None:
        assert_allclose(predictor.predict(rows), outputs, rtol=1e-6, atol=1e-6)
    elif outputs.ndim == 1:
        assert_array_equal(predictor.predict(rows), outputs > 0.5)
        assert_allclose(predictor.predict_proba(rows)[:, 1], outputs, atol=1e-6)
    else:
        assert_array_equal(predictor.predict(rows), outputs.argmax(axis=1))
        assert_allclose(predictor.predict_proba(rows), outputs, atol=1e-6)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("split_type", SPLIT_TYPES)
def test_each_split_type_matches(split_type, precision, tmp_path):
    assert_matches(build_model([split_type], precision), GRID, tmp_path)


def test_absent_sparse_entries_are_missing(tmp_path):
    rows = sp.csr_matrix(GRID)
    rows.data[::5] = 0
    assert_matches(build_model(), rows, tmp_path)
    with pytest.raises(ValueError, match="takes 2 columns"):
        read_model(build_model()).oracle(sp.csr_matrix(X_TEST))


@pytest.mark.parametrize("task", ["kRegressor", "kLearningToRank", "kBinaryClf"])
@pytest.mark.parametrize(
    "postprocessor",
    ["identity", "sigmoid", "hinge", "signed_square", "exponential", "logarithm_one_plus_exp"],
)
def test_postprocessors_match(postprocessor, task, tmp_path):
    model = build_model(task=task, postprocessor=postprocessor, averaged=True)
    assert_matches(model, GRID, tmp_path)
    assert read_model(model).sequence.head.classes == ((0, 1) if task == "kBinaryClf" else None)


@pytest.mark.parametrize("postprocessor", ["softmax", "multiclass_ova", "identity_multiclass"])
@pytest.mark.parametrize("tree_outputs", [[(0, -1)], [(0, 2), (0, 0), (0, 1)]])
def test_multiclass_models_match(tree_outputs, postprocessor, tmp_path):
    model = build_model(
        task="kMultiClf", n_classes=[3], tree_outputs=tree_outputs, postprocessor=postprocessor, averaged=True
    )
    assert_matches(model, GRID, tmp_path)


@pytest.mark.parametrize("tree_outputs", [[(-1, 0)], [(-1, -1)], [(1, 0), (0, 0)], [(1, 0), (0, 0), (0, 0)]])
def test_multi_target_averages_match_with_unequal_tree_counts(tree_outputs, tmp_path):
    assert_matches(
        build_model(n_classes=[1, 1], tree_outputs=tree_outputs, averaged=True),
        GRID,
        tmp_path,
        tolerance=1e-15,
    )


@pytest.mark.parametrize(
    "import_model",
    [
        lambda: treelite.sklearn.import_model(
            ensemble.RandomForestClassifier(4, random_state=0).fit(X, Y > 0)
        ),
        lambda: treelite.sklearn.import_model(
            ensemble.RandomForestRegressor(4, max_depth=3).fit(X, X[:, :2])
        ),
        lambda: treelite.frontend.from_xgboost(
            xgboost.XGBClassifier(n_estimators=3, max_depth=3, n_jobs=1).fit(X, Y).get_booster()
        ),
        lambda: treelite.frontend.from_lightgbm(
            lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, Y, categorical_feature=[4]), 3)
        ),
    ],
)
def test_imported_models_match(import_model, tmp_path):
    model = import_model()
    assert_matches(model, generate_threshold_rows(model, X_TEST), tmp_path)


@pytest.mark.skipif(treelite.__version__ < "5", reason="Treelite stores category levels since version 5")
@pytest.mark.parametrize("levels", [["pear", "fig", "thé", "lime"], [30, -2, 7, 5]])
def test_stored_levels_recode_tables_but_not_arrays(levels, tmp_path):
    source = xgboost.XGBRegressor(n_estimators=4, max_depth=3, enable_categorical=True, n_jobs=1)
    source.fit(make_category_frame(X, levels), X[:, 4] % 2 + X[:, 0])
    model = treelite.frontend.from_xgboost(source.get_booster())
    frame = make_category_frame(X_TEST, levels[::-1])
    assert_allclose(convert_and_reload(model, tmp_path).predict(frame), source.predict(frame), atol=1e-6)
    assert_matches(model, np.c_[X_TEST[:, :4], X_TEST[:, 4] % 4], tmp_path)


def test_several_binary_targets_are_multilabel(tmp_path):
    model = build_model(
        task="kBinaryClf", n_classes=[1, 1], tree_outputs=[(1, 0), (0, 0)], postprocessor="sigmoid"
    )
    predictor, expected = convert_and_reload(model, tmp_path), treelite.gtil.predict(model, GRID).squeeze()
    assert_array_equal(predictor.predict(GRID), expected > 0.5)
    assert_allclose(predictor.predict_proba(GRID), expected, rtol=1e-6)


def test_isolation_forest_gives_the_anomaly_score(tmp_path):
    forest = ensemble.IsolationForest(n_estimators=10, max_features=0.6, random_state=0).fit(X)
    model = treelite.sklearn.import_model(forest)
    assert_matches(model, X_TEST, tmp_path)
    assert_allclose(
        convert_and_reload(model, tmp_path).predict(X_TEST), -forest.score_samples(X_TEST), rtol=1e-6
    )


def test_outlier_offset_option_matches_scikit_learn(tmp_path):
    forest = ensemble.IsolationForest(n_estimators=10, contamination=0.1, random_state=0).fit(X)
    predictor = convert_and_reload(
        treelite.sklearn.import_model(forest), tmp_path, outlier_offset=forest.offset_
    )
    assert_array_equal(predictor.predict(X_TEST), forest.predict(X_TEST))
    assert_allclose(predictor.decision_function(X_TEST), forest.decision_function(X_TEST), atol=1e-7)
    assert_allclose(predictor.score_samples(X_TEST), forest.score_samples(X_TEST), atol=1e-7)
    with pytest.raises(InputError, match="outlier_offset"):
        read_model(build_model(), outlier_offset=-0.5)


def test_unsupported_models_are_refused(tmp_path):
    assert_refused(build_model(task="kMultiClf", n_classes=[2, 2]), "several multiclass targets")
    assert_refused(
        build_model(task="kMultiClf", n_classes=[3], postprocessor="sigmoid"), "is incompatible with"
    )
    assert_refused(treelite.Model(), "not a finished model")
    content = build_model().serialize_bytes()
    assert_refused(write_model_file(tmp_path, b"\x03" + content[1:]), "Treelite 3")
    assert_refused(write_model_file(tmp_path, b"\x06" + content[1:]), "version is 6")
    assert_refused(write_model_file(tmp_path, content.replace(b"identity", b"whatever")), "'whatever'")


def test_truncated_checkpoint_is_refused(tmp_path):
    content = build_model().serialize_bytes()
    for stop in [*range(14, len(content), 97), -1]:
        assert_refused(write_model_file(tmp_path, content[:stop]), "truncated")


def test_corrupt_checkpoints_are_refused_or_match(tmp_path, capfd):
    content = build_model(task="kMultiClf", n_classes=[3], tree_outputs=[(0, -1)]).serialize_bytes()
    header = (start + content[200:] for start in generate_byte_mutations(content[:200], 100))
    assert_corruption_is_handled(tmp_path, [*header, *generate_byte_mutations(content, 200)], GRID[:40])
    assert capfd.readouterr() == ("", "")
