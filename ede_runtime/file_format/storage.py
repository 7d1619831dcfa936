"""Saves and loads a model, its plan and its report as a `.ede` file."""

import io
import os
import stat
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_args

import msgspec

from ede_core.errors import FormatError, InputError, ModelError, require
from ede_core.plan import Plan, Update
from ede_core.protocol import StageSequence
from ede_core.report import Report
from ede_runtime.file_format.atomic import open_atomic
from ede_runtime.file_format.container import (
    PREFIX_BYTES,
    decode_container,
    encode_container,
    make_corruption_error,
    validate_prefix,
)
from ede_runtime.file_format.model_codec import ModelDecoder, ModelEncoder

FileTarget = str | os.PathLike[str] | BinaryIO

_BLOCK_BYTES = 2**20
_UPDATE_TYPES = {update.kind: update for update in get_args(Update)}
_PLAN_ARRAYS = ("order", "checkpoints", "bounds")


class FileContents(NamedTuple):
    sequence: StageSequence
    plan: Plan
    report: Report


class _PlanRecord(msgspec.Struct):
    update: str
    report: Report


def serialize(contents: FileContents, target: object = "the model") -> bytes:
    """The bytes of a `.ede` file. `target` names it in error messages."""
    sequence, plan, report = contents
    encoder = ModelEncoder()
    try:
        metadata = encoder.encode_model(sequence)
        report.validate(sequence.n_stages)
    except ModelError as error:
        raise FormatError(f"cannot write {target}: {error}.") from None
    metadata |= msgspec.to_builtins(
        _PlanRecord(plan.update.kind, report), enc_hook=lambda value: value.item()
    )
    arrays = encoder.arrays | {f"plan.{name}": getattr(plan, name) for name in _PLAN_ARRAYS}
    arrays |= {f"update.{name}": array for name, array in vars(plan.update).items()}
    return encode_container(metadata, arrays, target)


def deserialize(content: bytes, source: object = "the data") -> FileContents:
    """Parse the bytes of a `.ede` file. Every index is validated, because the kernels check none."""
    try:
        metadata, arrays = decode_container(content, source)
        record, decoder = msgspec.convert(metadata, _PlanRecord), ModelDecoder(arrays, source)
        if metadata["version"] == 1:
            _migrate_version_1(metadata, record.report)
        sequence = decoder.decode_model(metadata)
        require(record.update in _UPDATE_TYPES, f"unknown update {record.update!r}")
        update_type = _UPDATE_TYPES[record.update]
        update = update_type(**decoder.take_group("update", {field.name for field in fields(update_type)}))
        plan = Plan(**decoder.take_group("plan", set(_PLAN_ARRAYS)), update=update)
        decoder.require_all_arrays_used()
        plan.validate(sequence)
        record.report.validate(sequence.n_stages)
    except (msgspec.ValidationError, ModelError) as error:
        raise make_corruption_error(source, str(error)) from None
    except MemoryError:
        raise _make_memory_error(source) from None
    return FileContents(sequence, plan, record.report)


def _migrate_version_1(metadata: dict[str, Any], report: Report) -> None:
    """Version 2 is a superset of version 1, which implies the rule for `base_margin` by its source."""
    if isinstance(metadata.get("head"), dict):
        metadata["head"]["base_margin_replaces_base"] = report.source.startswith("XGBoost")


def write_file(target: FileTarget, contents: FileContents) -> None:
    """Write to a binary file object, or atomically to a path."""
    path = _get_path(target, "write")
    name = path or _get_stream_name(target)
    content = serialize(contents, name)
    try:
        with nullcontext(target) if path is None else open_atomic(path) as stream:
            _write_all(stream, content)
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot write {name}: {getattr(error, 'strerror', None) or error}.") from None


def read_file(source: FileTarget) -> FileContents:
    """Read from a path, or from a binary file object's position to its end."""
    path = _get_path(source, "read")
    name = path or _get_stream_name(source)
    try:
        if path is not None and not stat.S_ISREG(path.stat().st_mode):
            raise FormatError(f"cannot read {path}: it is a directory, a pipe or a device. Name a .ede file.")
        with nullcontext(source) if path is None else path.open("rb") as stream:
            content = _read_all(stream, 0 if path is None else path.stat().st_size, name)
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None
    except MemoryError:
        raise _make_memory_error(name) from None
    return deserialize(content, name)


def _get_path(target: Any, method: str) -> Path | None:
    """The path that `target` names, or `None` if it is a binary file object that has `method`."""
    if isinstance(target, bytes) and target[4:PREFIX_BYTES] == bytes(4) + b"{":
        raise InputError("path holds the content of a .ede file. Pass that to load_bytes.")
    if isinstance(target, str | bytes | os.PathLike) and not isinstance(target, io.IOBase):
        return Path(os.fsdecode(target))
    if isinstance(target, io.TextIOBase) or not hasattr(target, method):
        raise InputError(f"path must be a path or an open binary file object, not a {type(target).__name__}.")
    return None


def _get_stream_name(stream: Any) -> str:
    return name if isinstance(name := getattr(stream, "name", None), str) else "the file object"


def _write_all(stream: Any, content: bytes) -> None:
    while content:  # an unbuffered stream may write only a part
        written_count = stream.write(content)
        content = content[written_count:] if isinstance(written_count, int) else b""


def _read_all(stream: Any, known_size: int, name: object) -> bytes:
    """Read to the end, but stop as soon as the content is foreign or too large."""
    buffer = io.BytesIO()
    while block := stream.read(_BLOCK_BYTES):
        buffer.write(block)
        if buffer.tell() >= PREFIX_BYTES:
            validate_prefix(bytes(buffer.getbuffer()[:PREFIX_BYTES]), max(known_size, buffer.tell()), name)
    return buffer.getvalue()


def _make_memory_error(source: object) -> FormatError:
    return FormatError(f"cannot read {source}: there is not enough memory. Raise the memory limit.")
