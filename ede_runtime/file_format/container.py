"""The outer layer of a `.ede` file: safetensors with a version and a checksum. See docs/format.md."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from ede_core.arrays import Array
from ede_core.errors import FormatError

VERSION = 2
MAX_FILE_BYTES = 2**32
MAX_HEADER_BYTES = 2**26
MAX_BRACKETS = 2**22
MAX_ARRAYS = 2**16
PREFIX_BYTES = 9
_LIMITS = (
    f"the limits are {MAX_FILE_BYTES >> 30} GiB in all, {MAX_ARRAYS:,} arrays, and "
    f"{MAX_HEADER_BYTES >> 20} MiB of metadata with {MAX_BRACKETS:,} lists and objects."
)
_DTYPES = {
    "BOOL": "|b1",
    "U8": "|u1",
    "I8": "|i1",
    "I16": "<i2",
    "I32": "<i4",
    "F32": "<f4",
    "I64": "<i8",
    "F64": "<f8",
}
"""In ascending order of item size."""
_DTYPE_NAMES = {np.dtype(code): name for name, code in _DTYPES.items()}
_MIN_NARROWED_BYTES = 256


class _Header(msgspec.Struct):
    metadata: dict[str, str] | None = msgspec.field(name="__metadata__", default=None)


def encode_container(metadata: Mapping[str, Any], arrays: Mapping[str, Array], target: object) -> bytes:
    """Serialise metadata and arrays. `target` names the destination in error messages."""
    tensors, logical_dtypes = {}, {}
    for name, array in arrays.items():
        array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        if array.dtype not in _DTYPE_NAMES:
            raise FormatError(f"array {name!r} is {array.dtype}, which a .ede file cannot hold.")
        tensors[name] = _narrow_array(array)
        if tensors[name].dtype != array.dtype:
            logical_dtypes[name] = _DTYPE_NAMES[array.dtype]
    document = _encode_nonfinite_floats({"version": VERSION, **metadata, "dtypes": logical_dtypes})
    text = json.dumps(document, ensure_ascii=False, allow_nan=False)
    try:
        _decode_json(text)
    except ValueError as error:
        raise FormatError(f"cannot write {target}: {error}. Rename that label, level or column.") from None
    tensors["checksum"] = np.frombuffer(compute_checksum(text, tensors), np.uint8)
    content = safetensors.numpy.save(tensors, {"ede": text})
    if _exceeds_size_limits(content, len(content)) or _exceeds_count_limits(text, len(tensors)):
        raise FormatError(f"cannot write {target}: {_LIMITS}")
    return content


def validate_prefix(prefix: bytes, size: int, source: object) -> None:
    """Reject content of `size` bytes by its first `PREFIX_BYTES`, before the rest is read."""
    if prefix[8:PREFIX_BYTES] != b"{" or prefix[4:8] != bytes(4):
        raise _make_foreign_file_error(source)
    if _exceeds_size_limits(prefix, size):
        raise FormatError(f"cannot read {source}: {_LIMITS}")


def decode_container(content: bytes, source: object) -> tuple[dict[str, Any], dict[str, Array]]:
    """The metadata and arrays of content whose version is known and whose checksum matches."""
    validate_prefix(content, len(content), source)
    try:
        header = content[8 : 8 + int.from_bytes(content[:8], "little")]
        if header.count(b'"data_offsets"') > MAX_ARRAYS:
            raise FormatError(f"cannot read {source}: {_LIMITS}")
        tensors = dict(safetensors.deserialize(content))
        text = (msgspec.json.decode(header, type=_Header).metadata or {}).get("ede")
        if text is None:
            raise _make_foreign_file_error(source)
        if _exceeds_count_limits(text, len(tensors)):
            raise FormatError(f"cannot read {source}: {_LIMITS}")
        metadata = _decode_json(text)
        _validate_version(metadata, source)
        if any(tensor["dtype"] not in _DTYPES for tensor in tensors.values()):
            raise ValueError("an array has an unknown type")
        arrays = {
            name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
            for name, tensor in tensors.items()
        }
        if arrays.pop("checksum", np.empty(0)).tobytes() != compute_checksum(text, arrays):
            raise ValueError("its checksum does not match")
        if any(array.dtype == bool and array.view(np.uint8).max(initial=0) > 1 for array in arrays.values()):
            raise ValueError("a boolean is neither 0 nor 1")
        for name, dtype in msgspec.convert(metadata.get("dtypes", {}), dict[str, str]).items():
            if (
                name not in arrays
                or dtype not in _DTYPES
                or not np.can_cast(arrays[name].dtype, _DTYPES[dtype])
            ):
                raise ValueError(f"array {name!r} cannot be widened to {dtype!r}")
            arrays[name] = arrays[name].astype(_DTYPES[dtype])
    except safetensors.SafetensorError as error:
        raise make_corruption_error(source, f"it is truncated or its header is invalid: {error}") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise make_corruption_error(source, str(error)) from None
    return metadata, arrays


def compute_checksum(text: str, arrays: Mapping[str, Array]) -> bytes:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {_DTYPE_NAMES[array.dtype]} {','.join(map(str, array.shape))}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.digest()


def make_corruption_error(source: object, problem: str) -> FormatError:
    """`problem` may quote the file, so it is truncated to one short line."""
    problem = " ".join(problem[:300].split())
    return FormatError(f"{source} is damaged ({problem}). Copy it again, or convert the model again.")


def _make_foreign_file_error(source: object) -> FormatError:
    return FormatError(f"{source} is not a .ede file. Make one with `ede convert MODEL`.")


def _narrow_array(array: Array) -> Array:
    """The array in the smallest dtype from which widening restores every bit."""
    if array.nbytes < _MIN_NARROWED_BYTES:
        return array
    flat, bits = array.reshape(-1), f"u{array.itemsize}"
    with np.errstate(all="ignore"):
        for dtype in map(np.dtype, list(_DTYPES.values())[1:]):
            if dtype.itemsize < array.itemsize and np.can_cast(dtype, array.dtype):
                # The first items rule out most dtypes.
                parts = flat[:1000], flat
                if all((p.astype(dtype).astype(array.dtype).view(bits) == p.view(bits)).all() for p in parts):
                    return array.astype(dtype)
    return array


def _exceeds_size_limits(prefix: bytes, size: int) -> bool:
    return size > MAX_FILE_BYTES or int.from_bytes(prefix[:8], "little") > MAX_HEADER_BYTES


def _exceeds_count_limits(text: str, array_count: int) -> bool:
    """Checked before parsing, because two bytes of JSON become a Python object of eighty."""
    return array_count > MAX_ARRAYS or text.count("{") + text.count("[") > MAX_BRACKETS


def _validate_version(metadata: Any, source: object) -> None:
    version = metadata.get("version") if isinstance(metadata, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it has no format version")
    if version > VERSION:
        raise FormatError(
            f"{source} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade ede-core."
        )


def _decode_json(text: str) -> Any:
    # `json` alone accepts a bare NaN, and a lone surrogate, which cannot be printed.
    msgspec.json.decode(text, type=msgspec.Raw)
    return json.loads(text, object_hook=_decode_nonfinite_float, parse_int=_parse_integer)


def _parse_integer(digits: str) -> int:
    """Integers wider than 64 bits overflow floats, and can be chosen to collide in a dictionary."""
    if len(digits) > 20 or not -(2**63) <= (number := int(digits)) < 2**64:
        raise ValueError(f"the number {digits[:40]} does not fit in 64 bits")
    return number


def _encode_nonfinite_floats(value: Any) -> Any:
    """JSON has no infinity or NaN, so they are written as {"float": "inf"} and so on."""
    if isinstance(value, dict):
        return {key: _encode_nonfinite_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode_nonfinite_floats(item) for item in value]
    return {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _decode_nonfinite_float(value: dict[str, Any]) -> Any:
    return float(value["float"]) if value.get("float") in ("inf", "-inf", "nan") else value
