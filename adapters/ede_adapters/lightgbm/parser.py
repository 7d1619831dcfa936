"""Parses LightGBM's text format into header, tree and footer fields, and detects truncation."""

import json
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ede_adapters._boosters import check_column_count
from ede_core import Array, ModelError, format_list, require

type Fields = dict[str, str]

_REQUIRED_HEADER_KEYS = {"num_class", "label_index", "max_feature_idx", "feature_names", "feature_infos"}
_USED_HEADER_KEYS = _REQUIRED_HEADER_KEYS | {
    "version",
    "num_tree_per_iteration",
    "objective",
    "average_output",
}
_KNOWN_HEADER_KEYS = _USED_HEADER_KEYS | {"tree", "tree_sizes", "monotone_constraints"}
_USED_TREE_KEYS = {
    *("num_leaves", "num_cat", "split_feature", "threshold", "decision_type", "left_child", "right_child"),
    *("leaf_value", "cat_boundaries", "cat_threshold"),
    *("is_linear", "leaf_const", "num_features", "leaf_features", "leaf_coeff"),
}
_KNOWN_TREE_KEYS = _USED_TREE_KEYS | {
    *("Tree", "split_gain", "leaf_weight", "leaf_count", "internal_value", "internal_weight"),
    *("internal_count", "shrinkage"),
}
_LEVELS_PREFIX = "pandas_categorical:"


@dataclass(frozen=True)
class ModelText:
    """A model's unparsed field values. `levels` has one list per pandas category column, in column order."""

    header: Fields
    trees: list[Fields]
    parameters: Fields
    levels: list[list[Any]] | None

    @property
    def objective(self) -> list[str]:
        """The objective's name, followed by its `key:value` parameters."""
        return self.header.get("objective", "").split() or ["custom"]

    @property
    def is_averaged(self) -> bool:
        return "average_output" in self.header

    @property
    def boosting(self) -> str:
        return "rf" if self.is_averaged else "dart" if self.parameters.get("boosting") == "dart" else "gbdt"

    def get_header_integer(self, key: str) -> int:
        return int(parse_numbers([self.header[key]], np.int32, [1], key)[0])

    def get_column_field(self, key: str) -> list[str]:
        # A feature name can contain any whitespace character except U+0020.
        tokens, column_count = (
            re.findall("[^ ]+", self.header[key]),
            self.get_header_integer("max_feature_idx") + 1,
        )
        check_column_count(column_count)
        require(len(tokens) == column_count, f"{key} has {len(tokens)} entries for {column_count} columns")
        return tokens

    def get_tree_field(self, key: str, dtype: type, counts: Array | None = None) -> Array:
        """Concatenate field `key` over all trees. Tree i must have `counts[i]` values (default: one)."""
        lengths = [1] * len(self.trees) if counts is None else counts.tolist()
        return parse_numbers([tree.get(key, "") for tree in self.trees], dtype, lengths, key)

    def format_validated_fields(self) -> str:
        """Return the model text with only the fields that this adapter reads and validates.

        LightGBM's loader does not validate the other fields, and can abort the process if one is corrupt.
        """
        names = " ".join(map(str, range(self.get_header_integer("max_feature_idx") + 1)))
        blocks = ["tree\n" + _format_fields(self.header | {"feature_names": names}, _USED_HEADER_KEYS)]
        blocks += [f"Tree={i}\n{_format_fields(tree, _USED_TREE_KEYS)}" for i, tree in enumerate(self.trees)]
        return "\n".join([*blocks, "end of trees\n", f"{_LEVELS_PREFIX}{json.dumps(self.levels)}\n"])


def parse_numbers(lines: list[str], dtype: type, lengths: list[int], key: str) -> Array:
    tokens: list[str] = []
    for line, length in zip(lines, lengths, strict=True):
        line_tokens = line.split()
        require(len(line_tokens) == length, f"a {key} line has {len(line_tokens)} values; expected {length}")
        tokens += line_tokens
    # Python accepts literals, such as 1_0, that LightGBM parses differently.
    invalid_characters = "".join(lines).encode().translate(None, b"0123456789 +-.eEinfa")
    require(not invalid_characters, f"{key} contains a non-numeric value")
    try:
        return np.array(tokens, dtype)
    except (ValueError, OverflowError) as error:
        raise ModelError(f"{key} contains an invalid number ({error})") from None


def parse_model_text(content: bytes) -> ModelText:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"byte {error.start} is not UTF-8 text") from None
    require("\0" not in text, "it contains a NUL byte")
    raw_lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    lines = [line.strip(" \t") for line in raw_lines]
    # The oldest files have no "end of trees" line: the feature importances follow the trees.
    end = next((i for i, line in enumerate(lines) if line in ("end of trees", "feature importances:")), None)
    if end is None:
        raise ModelError("it is truncated: the 'end of trees' line is missing")

    blocks: list[list[str]] = [[]]
    for line in filter(None, lines[:end]):
        if line.startswith("Tree="):
            blocks.append([])
        blocks[-1].append(line)
    header, *trees = map(_parse_fields, blocks)
    _check_fields(header, trees)
    if "tree_sizes" in header:
        sizes = parse_numbers([header["tree_sizes"]], np.int64, [len(trees)], "tree_sizes")
        # LightGBM locates each tree from the preceding sizes, so it ignores the last size.
        tree_starts = [index for index, line in enumerate(lines[:end]) if line.startswith("Tree=")]
        for index, (size, (start, stop)) in enumerate(zip(sizes[:-1], pairwise(tree_starts), strict=True)):
            actual_size = sum(map(len, raw_lines[start:stop])) + stop - start
            # An editor may have changed the whitespace, which only linear trees have at the end of lines.
            stripped_size = sum(map(len, blocks[index + 1])) + len(blocks[index + 1]) + 2
            require(
                size in (actual_size, stripped_size),
                f"tree {index} has {actual_size} bytes, but tree_sizes says {size}",
            )
    return ModelText(header, trees, *_parse_footer([line for line in lines[end:] if line], header))


def _parse_fields(lines: list[str]) -> Fields:
    fields = dict(line.partition("=")[::2] for line in lines)
    require(len(fields) == len(lines), "a field is repeated")
    return fields


def _format_fields(fields: Fields, keys: set[str]) -> str:
    return "".join(f"{key}={value}\n" for key, value in fields.items() if key in keys)


def _check_fields(header: Fields, trees: list[Fields]) -> None:
    version = header.get("version", "v2")
    require(version in ("v2", "v3", "v4"), f"its format version is {version!r}")
    require(trees, "it has no trees")

    unknown_keys = sorted((header.keys() - _KNOWN_HEADER_KEYS) | (set().union(*trees) - _KNOWN_TREE_KEYS))
    require(not unknown_keys, f"it has unknown fields: {format_list([key[:40] for key in unknown_keys])}")
    missing_keys = sorted(_REQUIRED_HEADER_KEYS - header.keys())
    require(not missing_keys, f"it is missing the fields {format_list(missing_keys)}")
    for index, tree in enumerate(trees):
        require(tree["Tree"] == str(index), f"tree {index} is missing")
        require(tree.get("is_linear", "0") in ("0", "1"), f"tree {index} has an invalid is_linear value")


def _parse_footer(lines: list[str], header: Fields) -> tuple[Fields, list[list[Any]] | None]:
    """Return the training parameters and the pandas levels, which truncation would remove first."""
    parameters = {match[1]: match[2] for line in lines if (match := re.fullmatch(r"\[(\w+): ?(.*)\]", line))}
    if not lines[-1].startswith(_LEVELS_PREFIX):
        # Only the Python package writes levels, and files before version 2.1 have no parameters.
        is_legacy = header.get("version", "v2") == "v2" and "parameters:" not in lines
        is_complete = is_legacy or lines[-1] in ("end of parameters", "end of parser")
        require(is_complete, "it is truncated after its trees")
        return parameters, None
    try:
        levels = json.loads(lines[-1].removeprefix(_LEVELS_PREFIX))
    except ValueError, RecursionError:
        raise ModelError("its pandas_categorical line is truncated or is not JSON") from None
    require(
        levels is None
        or (isinstance(levels, list) and all(isinstance(column_levels, list) for column_levels in levels)),
        "pandas_categorical is not a list of lists",
    )
    return parameters, levels
