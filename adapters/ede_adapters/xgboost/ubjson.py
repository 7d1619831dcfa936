"""A strict reader for the part of Universal Binary JSON (draft 12) that XGBoost writes."""

import struct
from typing import Any

import numpy as np

from ede_core import ModelError, require

MAX_DEPTH = 32

_FORMATS = {b"i": ">b", b"U": ">B", b"I": ">h", b"l": ">i", b"L": ">q", b"d": ">f", b"D": ">d"}
_NUMBER_STRUCTS = {marker: struct.Struct(code) for marker, code in _FORMATS.items()}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def decode_ubjson(content: bytes) -> Any:
    """Decode like `json.loads`, except that a typed array becomes a NumPy view of `content`."""
    reader = _Reader(content)
    value = reader.read_value(0)
    require(reader.position == len(content), f"trailing data follows the model at byte {reader.position}")
    return value


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content, self.position = content, 0

    def read_value(self, depth: int) -> Any:
        marker = self._read_bytes(1)
        if marker == b"S":
            return self._read_string()
        if marker in _NUMBER_STRUCTS:
            return self._read_number(marker)
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if depth >= MAX_DEPTH:
            raise self._make_error("nesting that is too deep")
        if marker == b"[":
            return self._read_array(depth + 1)
        if marker == b"{":
            return self._read_object(depth + 1)
        raise self._make_error("an unknown marker")

    def _read_array(self, depth: int) -> Any:
        if self._consume_marker(b"$"):
            marker = self._read_bytes(1)
            if marker not in _NUMBER_STRUCTS or self._read_bytes(1) != b"#":
                raise self._make_error("an unknown array type")
            count = self._read_length()
            start = self._advance_position(count * _NUMBER_STRUCTS[marker].size)
            return np.frombuffer(self._content, _FORMATS[marker], count, start)
        if self._consume_marker(b"#"):
            return [self.read_value(depth) for _ in range(self._read_length())]
        values = []
        while not self._consume_marker(b"]"):
            values.append(self.read_value(depth))
        return values

    def _read_object(self, depth: int) -> dict[str, Any]:
        fields = {}
        while not self._consume_marker(b"}"):
            key = self._read_string()
            fields[key] = self.read_value(depth)
        return fields

    def _read_string(self) -> str:
        try:
            return self._read_bytes(self._read_length()).decode()
        except UnicodeDecodeError:
            raise self._make_error("text that is not UTF-8") from None

    def _read_length(self) -> int:
        marker = self._read_bytes(1)
        if marker not in b"iUIlL" or (length := self._read_number(marker)) < 0:
            raise self._make_error("an invalid length")
        return length

    def _read_number(self, marker: bytes) -> Any:
        layout = _NUMBER_STRUCTS[marker]
        return layout.unpack_from(self._content, self._advance_position(layout.size))[0]

    def _consume_marker(self, marker: bytes) -> bool:
        found = self._content.startswith(marker, self.position)
        self.position += found
        return found

    def _read_bytes(self, size: int) -> bytes:
        return self._content[self._advance_position(size) : self.position]

    def _advance_position(self, size: int) -> int:
        start = self.position
        self.position += size
        if self.position > len(self._content):
            raise ModelError(f"it is truncated, or has an invalid length before byte {start}")
        return start

    def _make_error(self, found: str) -> ModelError:
        return ModelError(f"it has {found} before byte {self.position}")
