import json
import re
from functools import cache

import lightgbm as lgb
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ede
from ede_adapters._boosters import make_sample_data
from ede_core import read_model
from support.boosters import (
    assert_corruption_is_handled,
    assert_refused,
    convert_and_reload,
    generate_byte_mutations,
    generate_number_mutations,
    make_category_frame,
    write_model_file,
)

X, Y, X_TEST = make_sample_data()
STRING_LEVELS = ["pear", "fig", "thé", "plum", "", "kiwi"]


def train_booster(rows=X, y=Y, round_count=4, **params):
    defaults = {"num_leaves": 6, "learning_rate": 0.3, "min_data_per_group": 5, "verbose": -1, "n_jobs": 1}
    return lgb.train(defaults | params, lgb.Dataset(rows, y), round_count)


@cache
def get_model_text():
    frame, y = make_category_frame(X, STRING_LEVELS), make_sample_data(3)[1]
    return train_booster(frame, y, 2, objective="multiclass", num_class=3).model_to_string()


def remove_tree_sizes(text):
    return re.sub("tree_sizes=.*\n", "", text)


@pytest.mark.parametrize("transform", [str, lambda text: text.replace("\n", " "), lambda text: "\0" + text])
def test_error_does_not_quote_model_text(transform):
    with pytest.raises(ede.ModelError, match="write it to a file") as caught:
        ede.convert(transform(get_model_text()))
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    "call",
    [
        ede.load,
        lambda text: ede.convert({text: 1}),
        lambda text: ede.convert(train_booster(), threshold=text),
    ],
)
def test_model_text_in_another_argument_is_abbreviated(call):
    with pytest.raises(ede.EdeError) as caught:
        call(get_model_text())
    assert len(str(caught.value)) < 500


def test_corrupt_linear_leaves_are_refused_or_match(tmp_path):
    text = remove_tree_sizes(train_booster(y=X[:, 0] * X[:, 1], linear_tree=True).model_to_string())
    spans = [
        (line.start() + number.start(), line.start() + number.end())
        for line in re.finditer("(?m)^(is_linear|num_features|leaf_features|leaf_coeff)=.*", text)
        for number in re.finditer(r"-?[\d.]+", line[0])
    ]
    assert_corruption_is_handled(tmp_path, generate_number_mutations(text, spans, 80), X_TEST[:40])


def convert_to_legacy_format(text):
    stripped = re.sub(
        "(version|num_tree_per_iteration|is_linear|\\w+_weight)=.*\n", "", remove_tree_sizes(text)
    )
    return stripped.partition("end of trees")[0] + "feature importances:\n" + text.splitlines()[-1]


@pytest.mark.parametrize(
    "transform",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        str.rstrip,
        remove_tree_sizes,
        convert_to_legacy_format,
    ],
)
def test_text_format_variants_match(transform, tmp_path, capfd):
    path, X_test = (
        write_model_file(tmp_path, transform(get_model_text())),
        make_category_frame(X_TEST, STRING_LEVELS[::-1]),
    )
    expected = lgb.Booster(model_str=get_model_text()).predict(X_test)
    assert_allclose(convert_and_reload(path, tmp_path).predict_proba(X_test), expected, rtol=1e-12)
    assert_array_equal(read_model(path).oracle(X_test).predictions, expected.argmax(axis=1))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("transform", [str, remove_tree_sizes])
def test_truncated_file_is_refused(transform, tmp_path):
    text = transform(get_model_text()).rstrip()
    # A file that ends just before pandas_categorical is valid: LightGBM's CLI writes it.
    valid_lengths = range(text.index("end of parameters") + 17, text.index("pandas_categorical:") + 1)
    for stop in {*range(30, len(text), 41), *(match.start() for match in re.finditer("(?m)^Tree=", text))}:
        if stop not in valid_lengths:
            assert_refused(write_model_file(tmp_path, text[:stop]), "truncated")


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("version=v4", "version=v5", "v5"),
        ("label_index=0", "label_index=0\nbias=1", "unknown fields: 'bias'"),
        ("is_linear=0", "is_linear=0\nleaf_bias=1", "unknown fields: 'leaf_bias'"),
        ("objective=multiclass", "objective=focal", "objective 'focal'"),
        ("num_class:3", "num_class:3 temperature:2", "unknown parameter"),
        (r"decision_type=\d+", "decision_type=16", "unknown missing type"),
        (r"left_child=-?\d+", "left_child=0", "reached twice"),
        (r"num_leaves=\d+", "num_leaves=2000000000", "expected 2000000000"),
        (r"(?s)Tree=1\n.*?(?=Tree=2)", "", "tree 1 is missing"),
    ],
)
def test_error_names_unknown_or_invalid_field(pattern, replacement, message, tmp_path):
    text = re.sub(pattern, replacement, remove_tree_sizes(get_model_text()), count=1)
    assert_refused(write_model_file(tmp_path, text), message)


def test_deleted_digit_fails_tree_sizes_check(tmp_path):
    assert_refused(
        write_model_file(tmp_path, re.sub(r"(leaf_value=\S+?\.)\d", r"\1", get_model_text(), count=1)),
        "tree_sizes",
    )


def test_json_dump_error_suggests_save_model(tmp_path):
    assert_refused(write_model_file(tmp_path, json.dumps(train_booster().dump_model())), "save_model")


def test_corrupt_files_are_refused_or_match(tmp_path, capfd):
    text = remove_tree_sizes(get_model_text())
    spans = [match.span() for match in re.finditer(r"-?[\d.]+", text[: text.index("end of trees")])]
    variants = [
        *generate_number_mutations(text, spans, 250),
        *generate_byte_mutations(get_model_text().encode(), 100),
    ]
    assert_corruption_is_handled(tmp_path, variants, X_TEST[:40])
    assert capfd.readouterr() == ("", "")
