import json
import re
import struct
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal

import ede
from ede_adapters._boosters import make_sample_data
from ede_adapters.xgboost import ubjson
from ede_core import InputError, ModelError, read_model
from support.boosters import (
    assert_corruption_is_handled,
    assert_refused,
    compute_margins,
    convert_and_reload,
    generate_byte_mutations,
    generate_number_mutations,
    make_category_frame,
    write_model_file,
)

X, Y, X_TEST = make_sample_data(missing=np.nan)


def train_booster(rows=X, y=Y, **params):
    params = {"objective": "binary:logistic", "max_depth": 2, "nthread": 1} | params
    return xgb.train(params, xgb.DMatrix(rows, y, enable_categorical=True), 3)


@cache
def train_categorical_booster():
    return train_booster(make_category_frame(X, [*"uvwxyz"]))


def dump_document(model):
    return json.loads(model.save_raw("json"))


def get_forest(parsed):
    return parsed["learner"]["gradient_booster"]["model"]


def convert_to_version_1_format(model, version, base_score):
    """Return the model's document with the keys and types of XGBoost 1.0."""
    document = dump_document(model) | {"version": version}
    learner, trees = document["learner"], get_forest(document)
    del learner["feature_names"], learner["feature_types"], trees["cats"], trees["iteration_indptr"]
    learner["learner_model_param"] = {"base_score": base_score, "num_class": "0", "num_feature": "5"}
    trees["gbtree_model_param"] = {"num_trees": str(len(trees["trees"])), "size_leaf_vector": "0"}
    for tree in trees["trees"]:
        for key in [key for key in tree if key.startswith(("categories", "split_type"))]:
            del tree[key]
        tree["tree_param"]["size_leaf_vector"] = "0"
        tree["default_left"] = [bool(flag) for flag in tree["default_left"]]
        tree["leaf_child_counts"] = [0] * len(tree["parents"])
    return document


@pytest.mark.parametrize(
    "content",
    [
        lambda model: model.save_raw("ubj"),
        lambda model: model.save_raw("json"),
        lambda model: "\ufeff\n" + json.dumps(dump_document(model), indent=2).replace("\n", "\r\n"),
        lambda model: json.dumps(dict(reversed(dump_document(model).items()))),
    ],
)
def test_format_is_detected_from_content(content, tmp_path, capfd):
    path, X_test = (
        write_model_file(tmp_path, content(train_categorical_booster()), "model.txt"),
        make_category_frame(X_TEST, [*"zyxwvu"]),
    )
    expected = train_categorical_booster().inplace_predict(X_test, predict_type="margin")
    assert_array_equal(convert_and_reload(path, tmp_path).decision_function(X_test), expected)
    assert_array_equal(read_model(path).oracle(X_test).margins, expected)
    assert capfd.readouterr() == ("", "")


def test_version_1_wrapper_file_keeps_its_rounds_and_missing_value(tmp_path):
    model = train_booster(base_score=0.25, num_parallel_tree=2, subsample=0.5)
    document = convert_to_version_1_format(model, [1, 2, 1], "2.5E-1")
    metadata = {"type": "XGBClassifier", "num_parallel_tree": 2, "missing": -1.0}
    document["learner"]["attributes"] = {"best_iteration": "1", "scikit_learn": json.dumps(metadata)}
    path, X_test = write_model_file(tmp_path, json.dumps(document)), np.nan_to_num(X_TEST, nan=-1.0)
    expected = model.inplace_predict(X_TEST, iteration_range=(0, 2), predict_type="margin")
    assert_array_equal(convert_and_reload(path, tmp_path).decision_function(X_test), expected)
    assert_array_equal(read_model(path).oracle(X_test).margins, expected)


@pytest.mark.parametrize(
    ("objective", "classes"),
    [("binary:logistic", ["no", "yes"]), ("multi:softprob", [3, 5, 9]), ("multi:softmax", ["a", "b", "c"])],
)
@pytest.mark.parametrize("in_label_encoder", [True, False])
def test_version_1_file_keeps_its_class_labels(objective, classes, in_label_encoder, tmp_path):
    params = {"num_class": 3} if len(classes) == 3 else {}
    model = train_booster(y=make_sample_data(len(classes))[1], objective=objective, **params)
    stored = {"_le": {"classes_": classes}} if in_label_encoder else {"classes_": classes}
    model.set_attr(scikit_learn=json.dumps({"_estimator_type": "classifier", **stored}))
    predictor = convert_and_reload(write_model_file(tmp_path, model.save_raw("json")), tmp_path)
    assert_array_equal(predictor.predict(X_TEST), np.array(classes)[ede.convert(model).predict(X_TEST)])
    assert any(note.startswith("Matches") for note in predictor.report.notes)


def write_file_without_levels(tmp_path, levels):
    """Return the path of a model in the format of XGBoost 2, test rows, and their margins."""
    model, frame = train_booster(make_category_frame(X, levels)), make_category_frame(X_TEST, levels)
    document = dump_document(model) | {"version": [2, 1, 4]}
    del get_forest(document)["cats"]
    path = write_model_file(tmp_path, json.dumps(document), "model.json")
    return path, frame, model.inplace_predict(frame, predict_type="margin")


@pytest.mark.parametrize("levels", [[1, 2, 3, 4, 5, 6], [*"zyxwvu"]])
def test_tables_are_refused_until_levels_or_category_codes_is_set(levels, tmp_path):
    path, frame, expected = write_file_without_levels(tmp_path, levels)
    values, codes = frame.astype({"kind": type(levels[0])}), frame.assign(kind=frame.kind.cat.codes)
    estimator = xgb.XGBClassifier()
    estimator.load_model(path)
    for source in (path, xgb.Booster(model_file=path), estimator):
        predictor = convert_and_reload(source, tmp_path)
        assert_array_equal(predictor.decision_function(codes.to_numpy()), expected)
        for table in (frame, values, codes):
            with pytest.raises(InputError, match="'kind'"):
                predictor.predict(table)
        with pytest.raises(InputError, match="'kind'"):
            predictor.predict_one(values.iloc[0].to_dict())
        predictor = convert_and_reload(source, tmp_path, levels={"kind": np.array(levels)})
        assert any(note.startswith("Matches") for note in predictor.report.notes)
        for table in (frame, values, values.astype({"kind": "category"}), codes.to_numpy()):
            assert_array_equal(predictor.decision_function(table), expected)
        assert_array_equal(ede.convert(source, category_codes=True).decision_function(codes), expected)


@pytest.mark.parametrize(
    "levels", [[1, 2], {"a": [1]}, {"absent": [1]}, {"kind": "ab"}, {"kind": []}, {"kind": [1, 1]}], ids=str
)
def test_invalid_levels_option_is_refused(levels, tmp_path):
    with pytest.raises(InputError, match="levels"):
        read_model(write_file_without_levels(tmp_path, [1, 2, 3])[0], levels=levels)


def test_model_trained_on_codes_accepts_tables_of_codes():
    frame = make_category_frame(X, range(6)).astype({"kind": int})
    for rows in (frame, frame.to_numpy()):
        model = xgb.XGBRegressor(n_estimators=2, feature_types=[*"qqqqc"], enable_categorical=True).fit(
            rows, Y
        )
        assert_array_equal(ede.convert(model).predict(frame), model.predict(rows))


def test_command_line_needs_levels_for_a_text_table(tmp_path):
    def run_cli(*arguments):
        command = [sys.executable, "-m", "ede_cli", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    _, frame, margins = write_file_without_levels(tmp_path, [1, 2, 3, 4, 5, 6])
    frame.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "levels.json").write_text('{"kind": [1, 2, 3, 4, 5, 6]}')
    result = run_cli("convert", "model.json", "--validation", "rows.csv")
    assert result.returncode == 2 and "'kind'" in result.stderr
    assert run_cli("convert", "model.json", "--levels", "levels.json").returncode == 0
    assert_array_equal(ede.load(tmp_path / "model.ede").decision_function(frame), margins)


def test_legacy_logitraw_base_score_is_a_probability(tmp_path):
    model = train_booster(objective="binary:logitraw", base_score=0.0)
    path = write_model_file(tmp_path, json.dumps(convert_to_version_1_format(model, [1, 2, 1], "5E-1")))
    assert_array_equal(
        convert_and_reload(path, tmp_path).decision_function(X_TEST), model.inplace_predict(X_TEST)
    )


def test_legacy_vector_leaves_are_read_without_loading_in_xgboost(tmp_path):
    model = train_booster(
        y=np.c_[Y, X[:, 4]], objective="reg:squarederror", multi_strategy="multi_output_tree"
    )
    document = dump_document(model) | {"version": [2, 1, 4]}
    for tree in get_forest(document)["trees"]:
        is_leaf, right = np.array(tree["left_children"]) < 0, np.array(tree["right_children"])
        leaf_table = np.reshape(tree.pop("leaf_weights"), (-1, 2))
        tree["base_weights"] = leaf_table[right * is_leaf].ravel().tolist()
        tree["right_children"] = np.where(is_leaf, -1, right).tolist()
    path = write_model_file(tmp_path, json.dumps(document))
    assert_array_equal(convert_and_reload(path, tmp_path).predict(X_TEST), model.inplace_predict(X_TEST))


@pytest.mark.parametrize("nested", [True, False])
def test_dart_weights_are_read_from_either_location(nested, tmp_path):
    model = train_booster(base_score=0.5)
    dart = dump_document(model) | {"version": [2, 1, 4] if nested else [9, 0, 0]}
    learner, weights = dart["learner"], [0.5] * 3
    if nested:
        learner["gradient_booster"] = {
            "name": "dart",
            "gbtree": learner["gradient_booster"],
            "weight_drop": weights,
        }
    else:
        get_forest(dart)["weight_drop"] = weights
    predictor = convert_and_reload(write_model_file(tmp_path, json.dumps(dart)), tmp_path)
    assert_allclose(
        predictor.decision_function(X_TEST), model.inplace_predict(X_TEST, predict_type="margin") / 2
    )


def test_levels_are_read_from_utf8_bytes_key(tmp_path):
    document = dump_document(train_categorical_booster())
    for levels in get_forest(document)["cats"]["enc"]:
        if "values" in levels:
            levels["utf8_bytes"] = levels.pop("values")
    X_test = make_category_frame(X_TEST, [*"zyxwvu"])
    assert_array_equal(
        compute_margins(write_model_file(tmp_path, json.dumps(document)), X_test),
        compute_margins(train_categorical_booster(), X_test),
    )


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ('"id":0', '"id":0,"leaf_bias":[]', "leaf_bias"),
        ('"tree_info"', '"scale":2,"tree_info"', "scale"),
        ("binary:logistic", "binary:focal", "binary:focal"),
        ('"num_trees":"3"', '"num_trees":"4"', "num_trees"),
        ('"left_children":[1', '"left_children":[0', "child and parent indices"),
        ('"split_type":[0', '"split_type":[2', "split_type"),
        ('"num_feature":"5","num_target"', '"num_feature":"2000000000","num_target"', "2,000,000,000"),
    ],
)
def test_error_names_unknown_or_invalid_field(pattern, replacement, message, tmp_path):
    assert_refused(
        write_model_file(tmp_path, train_booster().save_raw("json").decode().replace(pattern, replacement)),
        message,
    )


def test_dump_config_and_legacy_binary_errors_give_a_remedy(tmp_path):
    for file_format in ("text", "json"):
        train_categorical_booster().dump_model(tmp_path / "dump", dump_format=file_format)
        assert_refused(tmp_path / "dump", "save_model")
    assert_refused(write_model_file(tmp_path, train_categorical_booster().save_config()), "save_model")
    names = b"".join(struct.pack("<Q", len(name)) + name for name in (b"binary:logistic", b"gbtree"))
    for signature in (b"", b"binf"):
        assert_refused(write_model_file(tmp_path, signature + bytes(136) + names), "XGBoost 3.0 or earlier")


@pytest.mark.parametrize("file_format", ["json", "ubj"])
def test_truncated_file_is_refused(file_format, tmp_path):
    content = bytes(train_categorical_booster().save_raw(file_format))
    for stop in [
        *range(20, len(content), 53),
        -1,
        *([content.index(b"[$") + 3] if file_format == "ubj" else []),
    ]:
        assert_refused(write_model_file(tmp_path, content[:stop]), "truncated")


def test_corrupt_files_are_refused_or_match(tmp_path, capfd):
    text = train_categorical_booster().save_raw("json").decode()
    spans = [match.span() for match in re.finditer(r"-?\d[\d.E-]*|\[[^][]*\]", text)]
    variants = [
        *generate_number_mutations(text, spans, 250),
        *generate_byte_mutations(bytes(train_categorical_booster().save_raw("ubj")), 250),
    ]
    assert_corruption_is_handled(tmp_path, variants, X_TEST[:40])
    assert capfd.readouterr() == ("", "")


def test_deeply_nested_json_is_refused(tmp_path):
    assert_refused(write_model_file(tmp_path, '{"learner":' + "[" * 200_000), "not JSON")


def test_ubjson_decodes_every_value_type():
    decoded = ubjson.decode_ubjson(
        b"{i\x01a[TFZi\xffU\xffI\x01\x00d\x3f\xc0\0\0SU\x02\xc3\xa9]i\x01b[$I#i\x02\0\x01\xff\xfe}"
    )
    assert decoded["a"] == [True, False, None, -1, 255, 256, 1.5, "é"]
    assert decoded["b"].tolist() == [1, -2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[" * 100, "too deep"),
        (b"[$d#L" + struct.pack(">q", 2**60), "invalid length"),
        (b"[#L" + struct.pack(">q", 2**60) + b"ZZ", "truncated"),
        (b"[$Z#L" + struct.pack(">q", 2**60), "unknown array type"),
        (b"Si\xff", "invalid length"),
        (b"Si\x01\xff", "not UTF-8"),
        (b"TT", "trailing data"),
        (b"?", "unknown marker"),
    ],
)
def test_ubjson_rejects_malformed_input(content, message):
    with pytest.raises(ModelError, match=message):
        ubjson.decode_ubjson(content)
