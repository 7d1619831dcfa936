"""Converts a model to and from the metadata and the named arrays of a `.ede` file."""

from collections import defaultdict
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import msgspec
import numpy as np

from ede_core.arrays import Array
from ede_core.composite import MAX_MEMBERS, Combiner, Composite, Member
from ede_core.errors import FormatError, require
from ede_core.head import Head
from ede_core.protocol import StageSequence, Storable
from ede_core.schema import MAX_COLUMNS, Schema
from ede_core.steps import STEP_TYPES, BaseStep
from ede_core.trees import Trees

MAX_LABEL_LENGTH = 1000
_MAX_LIST_LENGTHS = {
    "columns": MAX_COLUMNS,
    "sources": MAX_COLUMNS,
    "steps": 2**16,
    "missing": 2**10,
    "members": MAX_MEMBERS,
}


@dataclass(frozen=True)
class _SequenceRecord:
    stages: str
    schema: Schema
    head: Head


@dataclass(frozen=True)
class _MemberRecord(_SequenceRecord):
    weight: float = 1.0
    first_output: int = 0


@dataclass(frozen=True)
class _CompositeRecord:
    stages: str
    members: tuple[_MemberRecord, ...]
    combiner: Combiner
    steps: tuple[BaseStep, ...]
    margin_slots: tuple[int, ...]
    head: Head
    decision_slots: tuple[int, ...] | None = None


class ModelEncoder:
    """Collects the arrays of the models that it encodes."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def encode_model(self, sequence: StageSequence) -> dict[str, Any]:
        record: _SequenceRecord | _CompositeRecord
        if isinstance(sequence, Composite):
            members = tuple(
                _MemberRecord(*self._add_stages(m.sequence, f"members.{index}"), m.weight, m.first_output)
                for index, m in enumerate(sequence.members)
            )
            record = _CompositeRecord(
                sequence.kind,
                members,
                sequence.combiner,
                sequence.steps,
                sequence.margin_slots,
                sequence.head,
                sequence.decision_slots,
            )
        else:
            record = _SequenceRecord(*self._add_stages(sequence, "stages"))
        _validate_labels(sequence.head)
        metadata = self._encode_value(record)
        _validate_list_lengths(metadata)
        return metadata

    def _add_stages(self, sequence: StageSequence, group: str) -> tuple[str, Schema, Head]:
        if not isinstance(sequence, Storable):
            raise FormatError(
                f"{type(sequence).__name__} cannot be saved: it needs `kind`, `to_arrays` and `from_arrays`."
            )
        self.arrays |= {f"{group}.{name}": array for name, array in sequence.to_arrays().items()}
        return sequence.kind, sequence.schema, sequence.head

    def _encode_value(self, value: Any) -> Any:
        """Convert to JSON types. Fields at their default are left out, and arrays become references."""
        if isinstance(value, np.ndarray):
            name = f"constants.{len(self.arrays)}"
            self.arrays[name] = value
            return {"array": name}
        if is_dataclass(value):
            record_type: type = type(value)
            items = ((name, getattr(value, name), default) for name, default in _get_defaults(record_type))
            return {
                name: self._encode_value(item)
                for name, item, default in items
                if default is MISSING or name == "operation" or item != default
            }
        if isinstance(value, tuple | list):
            return [self._encode_value(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value


class ModelDecoder:
    """Rebuilds a model from untrusted data. Raises `ModelError` or `ValueError` if that is invalid."""

    def __init__(self, arrays: dict[str, Array], source: object) -> None:
        self._source = source
        self._groups: dict[str, dict[str, Array]] = defaultdict(dict)
        for name, array in arrays.items():
            *group, own_name = name.split(".", 2 if name.startswith("members.") else 1)
            self._groups[".".join(group)][own_name] = array

    def take_group(self, group: str, expected_names: set[str] | None = None) -> dict[str, Array]:
        """Remove and return the arrays whose names start with `group` and a dot."""
        arrays = self._groups.pop(group, {})
        require(expected_names in (None, set(arrays)), f"the {group} has the wrong arrays")
        return arrays

    def require_all_arrays_used(self) -> None:
        require(not any(self._groups.values()), "an array is unknown")

    def decode_model(self, metadata: dict[str, Any]) -> StageSequence:
        _validate_list_lengths(metadata)
        sequence: StageSequence
        if metadata.get("stages") == Composite.kind:
            record = msgspec.convert(metadata, _CompositeRecord, dec_hook=self._decode_value)
            members = tuple(
                Member(self._decode_stages(m, f"members.{index}"), m.weight, m.first_output)
                for index, m in enumerate(record.members)
            )
            sequence = Composite(
                members,
                record.steps,
                record.margin_slots,
                record.head,
                record.combiner,
                record.decision_slots,
            )
        else:
            single = msgspec.convert(metadata, _SequenceRecord, dec_hook=self._decode_value)
            sequence = self._decode_stages(single, "stages")
        _validate_labels(sequence.head)
        return sequence

    def _decode_stages(self, record: _SequenceRecord, group: str) -> StageSequence:
        stage_type = _load_stage_type(record.stages, self._source)
        return stage_type.from_arrays(self.take_group(group), record.schema, record.head)

    def _decode_value(self, expected_type: type, value: Any) -> Any:
        key = "array" if expected_type is np.ndarray else "operation"
        name = value.get(key) if isinstance(value, dict) else None
        if not isinstance(name, str):
            raise ValueError(f"expected an object with the key {key!r}")
        if expected_type is np.ndarray:
            # Each array is used once, so a small file cannot describe a large amount of work.
            array = self._groups["constants"].pop(name.removeprefix("constants."), None)
            require(array is not None, f"array {name!r} is absent")
            return array
        require(name in STEP_TYPES, f"unknown operation {name!r}")
        return msgspec.convert(value, STEP_TYPES[name], dec_hook=self._decode_value)


@cache
def _get_defaults(record_type: type) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in fields(record_type)]


def _validate_list_lengths(record: Any, name: str = "model") -> None:
    """Checked on the JSON, before an object is built for each entry."""
    if not isinstance(record, dict):
        return
    for key, limit in _MAX_LIST_LENGTHS.items():
        length = len(record[key]) if isinstance(record.get(key), list) else 0
        require(length <= limit, f"the {name} has {length:,} entries in {key!r}, and the limit is {limit:,}")
    if name in ("model", "member"):
        for key in ("schema", "head"):
            _validate_list_lengths(record.get(key), key)
        for member in (
            record["members"] if name == "model" and isinstance(record.get("members"), list) else ()
        ):
            _validate_list_lengths(member, "member")


def _validate_labels(head: Head) -> None:
    # In an array of text labels, every row takes as much memory as the longest label.
    length = max((len(str(label)) for label in head.classes or ()), default=0)
    require(
        length <= MAX_LABEL_LENGTH, f"a label is longer than the limit of {MAX_LABEL_LENGTH:,} characters"
    )


def _load_stage_type(kind: str, source: object) -> Any:
    if kind == Trees.kind:
        return Trees
    for entry in entry_points(group="ede.stages", name=kind):
        try:
            return entry.load()
        except Exception as error:
            raise FormatError(f"{source} needs the {kind!r} plugin, which failed to load: {error}") from error
    raise FormatError(f"{source} holds {kind[:40]!r} stages. Install the plugin that provides them.")
