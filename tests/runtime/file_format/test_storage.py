import errno
import os
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from lightgbm import LGBMClassifier

import ede
from ede_core import Column, Head, MissingRange, Plan, Schema, Step, Trees, reference
from ede_core.schema import MAX_COLUMNS
from ede_runtime.file_format.container import MAX_ARRAYS, MAX_BRACKETS, MAX_FILE_BYTES, MAX_HEADER_BYTES
from ede_runtime.file_format.storage import FileContents, deserialize, read_file, serialize, write_file
from support.composites import generate_composite_predictor, generate_records
from support.ede_files import (
    VERSION_1_FILES,
    FileParts,
    generate_contents,
    join_header,
    load_expected_results,
    split_header,
)
from support.forests import generate_rows, generate_trees


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ede"


@pytest.fixture
def parts(path):
    generate_contents(codes=12).save(path)
    return FileParts.from_bytes(path.read_bytes())


def get_load_error(path, content=None):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ede.FormatError) as caught:
        ede.load(path)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


def make_exact_contents(trees):
    return FileContents(trees, Plan.exact(trees), ede.Report("generated", trees.n_stages))


def measure_peak_bytes(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("update", ["sum", "weighted", "table"])
@pytest.mark.parametrize("shape", [{"codes": 12}, {"outputs": 3, "vector": True}, {"leaves": 1}], ids=str)
def test_round_trip_preserves_results_and_bytes(path, update, shape):
    original = generate_contents(3, update, **shape)
    original.save(path)
    content, loaded = path.read_bytes(), ede.load(path, guard=False)
    rows = generate_rows(3, original.sequence, 100)
    np.testing.assert_equal(vars(loaded.evaluate(rows)), vars(original.evaluate(rows)))
    np.testing.assert_array_equal(loaded.decision_function(rows), original.decision_function(rows))
    assert loaded.report == original.report
    for predictor in original, loaded, pickle.loads(pickle.dumps(loaded)):
        predictor.save(path)
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    "labels", [(False, True), (1.0, 2.5), (-(2**63), 2**64 - 1), ("1", 1), ("", 'é\n"😀'), (0.0, np.inf)]
)
def test_labels_levels_and_infinities_keep_their_values_and_types(path, labels):
    trees = generate_trees(0, features=2)
    schema = Schema(
        (Column("float", labels, "other"), Column("{", (), allow_missing=False)),
        steps=(Step("blank", (0, 1), (-np.inf, 0.1)),),
        missing=(MissingRange((1,), 5e-324, np.inf),),
    )
    head = replace(trees.head, classes=labels, cutoff=-np.inf)
    write_file(path, make_exact_contents(replace(trees, schema=schema, head=head)))
    read = read_file(path).sequence
    assert repr((read.schema, read.head)) == repr((schema, head))


def test_same_inputs_and_seed_give_same_bytes(path):
    X = np.random.default_rng(0).normal(size=(5000, 4))
    model = LGBMClassifier(n_estimators=80, num_leaves=8, n_jobs=1, verbose=-1)
    model.fit(X[:1000], X[:1000, 0] > X[:1000, 1] * X[:1000, 2])

    def convert_to_bytes(seed):
        predictor = ede.convert(model, X[1000:], seed=seed)
        assert predictor.plan.can_exit
        predictor.save(path)
        return path.read_bytes()

    assert convert_to_bytes(1) == convert_to_bytes(1) != convert_to_bytes(2)


def test_model_with_max_columns_can_be_saved(path):
    trees = replace(generate_trees(0), schema=Schema((Column(),) * MAX_COLUMNS))
    write_file(path, make_exact_contents(trees))
    assert path.stat().st_size < 5 * MAX_COLUMNS


@pytest.mark.parametrize("file", VERSION_1_FILES, ids=lambda file: file.stem)
def test_version_1_file_gives_its_recorded_results(file):
    predictor, expected = ede.load(file, guard=False), load_expected_results(file)
    rows = np.array(expected["rows"], object)
    early = predictor.evaluate(rows)
    assert early.stages.tolist() == expected["early_stages"]
    if predictor.classes_ is None:
        np.testing.assert_allclose(predictor.predict(rows), expected["framework_predictions"], rtol=1e-12)
        return
    assert early.labels.tolist() == expected["early_labels"]
    assert predictor.predict(rows, exact=True).tolist() == expected["framework_predictions"]
    if probabilities := expected.get("framework_probabilities"):
        np.testing.assert_allclose(predictor.predict_proba(rows), probabilities, atol=1e-6)


def test_version_1_files_cover_every_update():
    plans = [read_file(file).plan for file in VERSION_1_FILES]
    assert {plan.update.kind for plan in plans if plan.can_exit} == {"sum", "weighted", "table"}


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_failed_write_leaves_directory_unchanged(path, monkeypatch, existed, failure):
    def raise_failure(descriptor):
        raise failure

    if existed:
        path.write_bytes(b"before")
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(ede.FormatError if isinstance(failure, OSError) else KeyboardInterrupt):
        generate_contents().save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"before"] * existed


def test_saving_through_symlink_preserves_link_and_mode(path):
    path.touch(0o600)
    link = path.with_name("current.ede")
    link.symlink_to(path)
    generate_contents().save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert ede.load(path).report.source == "generated"


@pytest.mark.parametrize(
    ("labels", "cause"),
    [((0, 2**64), "64 bits"), (("a", "b" * 1001), "1,000 characters"), (("a", "\ud800"), "surrogate")],
)
def test_unreadable_content_is_not_written(path, labels, cause):
    trees = generate_trees(0)
    with pytest.raises(ede.FormatError, match=cause):
        write_file(path, make_exact_contents(replace(trees, head=replace(trees.head, classes=labels))))
    assert not path.exists()


def test_foreign_file_is_refused(path, tmp_path):
    assert "No such file" in get_load_error(path)
    assert "a directory" in get_load_error(tmp_path)
    for content in (
        b"",
        b"tree\nversion=v4\n",
        b'{"trees":{"a": 1}}',
        join_header({}, b""),
        pickle.dumps([1] * 9),
    ):
        assert "is not a .ede file" in get_load_error(path, content)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="named pipes are POSIX")
def test_pipe_is_refused_without_blocking(path):
    os.mkfifo(path)
    assert "a pipe" in get_load_error(path)


def test_truncation_and_bit_flips_are_detected(path, parts):
    content = path.read_bytes()
    for length in range(9, len(content), 97):
        assert "truncated" in get_load_error(path, content[:length])
    for index in range(len(content) - 1, 0, -41):
        get_load_error(path, content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])


def test_newer_version_asks_for_upgrade_before_other_checks(path, parts):
    header = {
        "__metadata__": {"ede": '{"version": 3}'},
        "new": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]},
    }
    assert "format version 3, and this release reads up to 2. Upgrade" in get_load_error(
        path, join_header(header, bytes(2))
    )


def test_missing_stage_plugin_is_named(path, parts):
    parts.metadata["stages"] = "os:system"
    assert "'os:system' stages. Install the plugin" in get_load_error(path, parts.to_bytes())


@pytest.mark.parametrize(
    ("header", "size"), [(MAX_HEADER_BYTES + 1, MAX_HEADER_BYTES + 9), (16, MAX_FILE_BYTES + 1)]
)
def test_oversized_file_is_refused_before_reading(path, header, size):
    path.write_bytes(header.to_bytes(8, "little") + b"{")
    os.truncate(path, size)
    message, peak = measure_peak_bytes(lambda: get_load_error(path))
    assert "the limits are" in message and peak < 3 * 2**20


def test_too_many_objects_are_refused_before_parsing(path, parts):
    text = '{"version": 1, "a": [' + "[]," * MAX_BRACKETS + "[]]}"
    path.write_bytes(parts.to_bytes(text))
    message, peak = measure_peak_bytes(lambda: get_load_error(path))
    assert "the limits are" in message and peak < 5 * len(text)


def test_too_many_arrays_are_refused(path, parts):
    parts.arrays |= {f"stages.{i}": np.zeros(0) for i in range(MAX_ARRAYS)}
    assert "the limits are" in get_load_error(path, parts.to_bytes())


@pytest.mark.parametrize(
    ("key_path", "value", "cause"),
    [
        ("version", True, "no format version"),
        ("update", "other", "unknown update"),
        ("schema.sources", [0] * (MAX_COLUMNS + 1), "the limit is 1,048,576"),
        ("schema.sources", [0, 1, 2, 3, 5], "sources[4] is 5"),
        ("schema.missing", [0] * 1025, "the limit is 1,024"),
        ("schema.columns", [{}], "feature["),
        ("head.base", [0.0] * 10_001, "10,000 outputs"),
        ("head.classes", ["a", "b" * 1001], "1,000 characters"),
        ("head.classes", ["a", "\udc00"], "surrogate"),
        ("head.classes", [0, 2**64], "64 bits"),
        ("head.classes", [0, float("nan")], "malformed"),
        ("head.link", "long\n" * 1000, "unknown link"),
        ("report.n_stages", 13, "number of stages"),
        ("report.mean_stages", {"float": "nan"}, "number of stages"),
        ("report.tolerance", 1.0, "tolerance"),
        ("report.confidence", 2.0, "confidence"),
        ("report.guarantee", "always", "unknown guarantee"),
        ("report.classes", [{"label": 0, "rows": 5, "tested": 1, "flips": 2}], "counts"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_metadata_with_valid_checksum_is_refused(path, parts, key_path, value, cause):
    part, _, key = key_path.rpartition(".")
    parts.metadata.get(part, parts.metadata)[key] = value
    message = get_load_error(path, parts.to_bytes())
    assert cause in message and len(message) < 500 + len(str(path))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("stages.feature", 5, "feature["),
        ("stages.feature", -1, "feature["),
        ("stages.children", 0, "points backwards or outside"),
        ("stages.children", -100, "points backwards or outside"),
        ("stages.children", -1, "two parents"),
        ("stages.first_output", 1, "first_output[0] is 1"),
        ("stages.split_starts", 1, "split_starts"),
        ("stages.code_set", 1000, "code_set[0] is 1000"),
        ("stages.set_starts", -1, "set_starts"),
        ("stages.set_codes", -1, "set_codes[0] is -1"),
        ("stages.threshold", np.nan, "NaN"),
        ("stages.leaf_values", 1e38, "add up to more"),
        ("plan.order", 12, "every stage once"),
        ("plan.checkpoints", 0, "checkpoints must increase"),
        ("plan.bounds", np.nan, "NaN"),
        ("update.gain", np.inf, "finite"),
    ],
)
def test_invalid_array_entry_with_valid_checksum_is_refused(path, parts, name, value, cause):
    parts.arrays[name].flat[0] = value
    assert cause in get_load_error(path, parts.to_bytes())


def test_absent_or_misshapen_array_is_refused(path, parts):
    for name, array in parts.arrays.items():
        others = {key: value for key, value in parts.arrays.items() if key != name}
        for change in (
            {},
            {name: array[:-1]},
            {name: array[None]},
            {name: array.astype("f4")},
            {"x": array, name: array},
        ):
            assert "is damaged" in get_load_error(path, FileParts(parts.metadata, others | change).to_bytes())


def test_shared_category_set_is_not_copied_per_split(path):
    count, codes = 2000, 50_000
    stumps = Trees(
        Schema((Column(),)),
        Head((0.0,)),
        split_starts=np.arange(count + 1),
        first_output=np.zeros(count, np.int32),
        feature=np.zeros(count, np.int32),
        threshold=np.zeros(count),
        missing_left=np.zeros(count, bool),
        children=np.tile(np.int32([~0, ~1]), (count, 1)),
        code_set=np.zeros(count, np.int32),
        set_starts=np.array([0, codes]),
        set_codes=np.arange(codes, dtype=np.int32),
        lowest_code=np.zeros(1),
        leaf_values=np.tile([[1.0], [-2.0]], (count, 1)),
    )
    write_file(path, make_exact_contents(stumps))
    rows = np.array([[7.0], [codes], [np.nan]])
    values, peak = measure_peak_bytes(lambda: ede.load(path).predict(rows))
    np.testing.assert_array_equal(values, reference.compute_margins(stumps, rows)[:, 0])
    assert peak < count * codes


def test_arrays_are_stored_in_the_narrowest_lossless_dtype():
    trees = generate_trees(0, leaves=100)
    trees = replace(
        trees, threshold=np.where(trees.threshold > 0, 0.1, -0.0), leaf_values=trees.leaf_values.round() + 0.0
    )
    content = serialize(make_exact_contents(trees))
    header = split_header(content)[0]
    names = "feature", "threshold", "leaf_values"
    assert [header[f"stages.{name}"]["dtype"] for name in names] == ["U8", "F64", "I8"]
    for name, array in deserialize(content).sequence.to_arrays().items():
        assert (array.dtype, array.tobytes()) == (getattr(trees, name).dtype, getattr(trees, name).tobytes())


def test_composite_round_trip_preserves_results_and_bytes():
    original, rows = generate_composite_predictor(), generate_records(50)
    loaded = ede.load_bytes(original.to_bytes(), guard=False)
    np.testing.assert_array_equal(loaded.predict_proba(rows), original.predict_proba(rows))
    np.testing.assert_equal(vars(loaded.evaluate(rows)), vars(original.evaluate(rows)))
    assert pickle.loads(pickle.dumps(loaded)).to_bytes() == original.to_bytes()
