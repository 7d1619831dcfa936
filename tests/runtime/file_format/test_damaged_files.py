"""Seeded damage to `.ede` files. CI runs 10,000 of them, with bounds checks and under a memory cap."""

import os
import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import ede
from ede_core import Trees, reference
from ede_runtime.inputs.rows import InputBatch
from support.composites import generate_composite_predictor
from support.ede_files import TYPES, VERSION_1_FILES, FileParts, generate_contents, join_header, split_header

FILE_COUNT = int(os.environ.get("EDE_FUZZ_FILES", "400"))
INTEGERS = [0, 1, -1, 2, 3, 111, 127, 128, 255, 256, 1024, 2**24 + 1, 2**31 - 2, 2**31 - 1, -(2**31)]
FLOATS = [0.0, -0.0, 0.5, -0.5, 1.0, 5e-324, 1e-40, 1e29, -1e29, 1e39, 1e308, -1e308]
WORDS = [
    "float32",
    "float64",
    "sum",
    "weighted",
    "table",
    "softmax",
    "sigmoid",
    "exp",
    "step",
    "output",
    "other",
    "error",
    "fill",
    "blank",
    "divide",
    "lookup",
    "linear",
    "argmax",
]
VALUES = [
    *(
        *INTEGERS,
        *FLOATS,
        *WORDS,
        2**63,
        10**30,
        None,
        True,
        False,
        "",
        "\x1b[2J",
        "\ud800",
        [],
        [[]],
        [0],
        {},
    ),
    *({"float": word} for word in ("inf", "-inf", "nan", [])),
]


def corrupt_bytes(rng, content):
    index, size = rng.randrange(len(content)), rng.choice([1, 1, 2, 8, 200])
    before, after = content[:index], content[index + size :]
    return rng.choice([before, before + after, before + rng.randbytes(size) + after, content + bytes(size)])


def corrupt_json(rng, node):
    """Replace, drop or repeat one entry, at any depth."""
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.9:
        corrupt_json(rng, node[key])
    elif (choice := rng.random()) < 0.1:
        del node[key]
    elif choice < 0.2 and isinstance(node, list):
        node.append(node[key])
    else:
        same_type = [value for value in VALUES if type(value) is type(node[key])]
        value = rng.choice(same_type if choice < 0.7 else VALUES)
        node[key] = value.copy() if isinstance(value, dict | list) else value


def corrupt_header(rng, content):
    header, data = split_header(content)
    corrupt_json(rng, header)
    return join_header(header, data)


def corrupt_array(rng, arrays):
    name = rng.choice(sorted(arrays))
    array, choice = arrays[name], rng.random()
    if choice < 0.15 or not array.size or not array.ndim:
        flat = array.ravel()
        reshaped = [flat, flat[:0], array.T, array[None], np.repeat(flat, 2), flat.sum(dtype=flat.dtype)]
        arrays[name] = np.array(
            rng.choice([*reshaped, array.astype(rng.choice([*TYPES.values()]))]), order="C"
        )
        return
    flat = array.reshape(-1)
    index, other = rng.randrange(len(flat)), rng.randrange(len(flat))
    if choice < 0.35:
        flat[[index, other]] = flat[[other, index]]
    elif choice < 0.5:
        flat.view(np.uint8)[rng.randrange(flat.nbytes)] ^= 1 << rng.randrange(8)
    elif flat.dtype.kind == "f":
        flat[index : index + rng.choice([1, 1, len(flat)])] = rng.choice([*FLOATS, np.inf, -np.inf, np.nan])
    else:
        flat[index] = np.array(rng.choice([*INTEGERS, int(flat[index]) + 1, int(flat[index]) - 1])).astype(
            flat.dtype
        )


def corrupt_with_valid_checksum(rng, content):
    parts = FileParts.from_bytes(content)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if rng.random() < 0.4:
            corrupt_json(rng, parts.metadata)
        else:
            corrupt_array(rng, parts.arrays)
    return parts.to_bytes()


def generate_input_rows(rng, schema):
    numbers = [*FLOATS, *INTEGERS, np.nan, np.inf]
    columns = [
        rng.choices(
            column.levels or (numbers if column.allow_missing and column.allow_infinite else FLOATS[:9]),
            k=150,
        )
        for column in schema.columns
    ]
    return np.array(columns, object).T


def exercise_predictor(predictor, rows):
    """Call every kernel. A damaged model may still be a valid one, and must then run correctly."""
    repr(predictor).encode(), str(predictor.report).encode()
    assert len(predictor.evaluate(rows).stages) == len(predictor.predict(rows, exact=True)) == len(rows)
    predictor.predict_one(rows[0]), predictor.predict_one(rows[1], exact=True), predictor.predict(rows[:3])
    margins = predictor.decision_function(rows).reshape(len(rows), -1)
    if isinstance(predictor.sequence, Trees):
        features = InputBatch(predictor.sequence.schema, rows).read_features()
        np.testing.assert_array_equal(margins, reference.compute_margins(predictor.sequence, features))
    if predictor.classes_ is not None:
        str(predictor.audit(rows))


@pytest.fixture
def originals(tmp_path):
    shapes = [
        {"codes": 300},
        {"leaves": 300, "trees": 3, "codes": 12},
        {"outputs": 3, "vector": True, "update": "table"},
        {"outputs": 2, "leaves": 40, "update": "sum"},
    ]
    for seed, shape in enumerate(shapes):
        generate_contents(seed, **shape).save(tmp_path / f"{seed}.ede")
    for class_count in (2, 3):
        generate_composite_predictor(0, class_count).save(tmp_path / f"composite-{class_count}.ede")
    return [file.read_bytes() for file in (*VERSION_1_FILES, *sorted(tmp_path.glob("*.ede")))]


# A file may hold numbers that overflow, and bounds that trip its guard.
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::ede.DriftWarning")
def test_damaged_file_is_refused_or_predicts(originals, tmp_path):
    path, outcomes = tmp_path / "damaged.ede", Counter()
    for seed in range(FILE_COUNT):
        rng = random.Random(seed)
        corrupt = (corrupt_bytes, corrupt_with_valid_checksum, corrupt_header, corrupt_with_valid_checksum)[
            seed % 4
        ]
        original = rng.choice(originals)
        path.write_bytes(corrupt(rng, original))
        try:
            with suppress(ede.FormatError):
                predictor = ede.load(path, threads=1)
                outcomes["loaded"] += 1
                with suppress(ede.InputError):
                    exercise_predictor(predictor, generate_input_rows(rng, predictor.sequence.schema))
                    outcomes["predicted"] += 1
                if corrupt is not corrupt_with_valid_checksum:
                    assert predictor.to_bytes() == ede.load_bytes(original).to_bytes()
        except Exception as error:
            error.add_note(f"seed {seed}, {corrupt.__name__}")
            raise
    print(f"{FILE_COUNT} files: {outcomes['loaded']} loaded, {outcomes['predicted']} predicted")
    assert FILE_COUNT / 10 < outcomes["predicted"] <= outcomes["loaded"] < FILE_COUNT / 2
