"""Merges the images of the CPU variants, the categories and the messages into one `Library` record."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from ede_compiler.c_api.layout import (
    ALIGNMENT,
    CONSTANTS_BASE,
    HASHED_LEVELS,
    KERNEL_BASE,
    NUMERIC_LEVELS,
    TEXT_LEVELS,
    VARIANT_VARIABLE,
    Library,
    Method,
    Text,
    create_library_record,
)
from ede_compiler.image import VariantImage
from ede_compiler.targets import CpuVariant
from ede_core.arrays import Label
from ede_core.errors import ModelError
from ede_core.schema import Column, Schema

MAX_CONSTANT_BYTES = 2**30
"""Code addresses its data by 32-bit offsets, and the compiler needs several times this much memory."""

_TEXTS = {
    Text.VARIANT_VARIABLE: VARIANT_VARIABLE,
    Text.CELL_FORMAT: "row %lld, %s: %s",
    Text.NULL_CONTEXT: "context is NULL. Pass the result of create_context.",
    Text.INVALID_ROW_COUNT: "row_count is %lld; expected 0 or more rows, within the address space.",
    Text.INVALID_ROWS: "rows is NULL or misaligned, but row_count is %lld.",
    Text.INVALID_OUTPUT: "the output pointer is NULL or misaligned, but row_count is %lld.",
    Text.OVERLAPPING_OUTPUT: "the output buffer overlaps the %lld rows. Pass a separate buffer.",
    Text.REFUSED_CATEGORY: "encode_category refused this value. Pass one of the column's levels.",
    Text.MISSING_VALUE: "the value is missing, which this model does not accept. Fill it in or drop the row.",
    Text.OUT_OF_RANGE_VALUE: "the value is infinite, too large, or outside the domain of a pipeline step.",
}


class _ConstantPool:
    """Stores each distinct byte string once."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[tuple[bytes, int], int] = {}

    def add_bytes(self, data: bytes, alignment: int = 1) -> int:
        if (data, alignment) not in self._offsets:
            self.data += bytes(-len(self.data) % alignment)
            self._offsets[data, alignment] = len(self.data)
            self.data += data
            if len(self.data) > MAX_CONSTANT_BYTES:
                raise ModelError(
                    f"the model needs more than {MAX_CONSTANT_BYTES // 2**20:,} MB in a library. "
                    "Use fewer or smaller trees, or serve it with ede.load."
                )
        return self._offsets[data, alignment]

    def add_string(self, text: str) -> int:
        return self.add_bytes(text.encode(errors="backslashreplace") + b"\0")


def assemble_library(
    schema: Schema, metadata: dict[str, Any], variants: Sequence[CpuVariant], images: Sequence[VariantImage]
) -> tuple[Library, list[str]]:
    """Return the library's record, and the symbol of each of its `kernel_addresses`."""
    pool, symbols = _ConstantPool(), dict[str, int]()
    variant_records, copies, relocations = [], list[tuple[int, ...]](), list[tuple[int, ...]]()
    for variant, image in zip(variants, images, strict=True):
        first_copy, first_relocation = len(copies), len(relocations)
        constant_offsets = [pool.add_bytes(data, ALIGNMENT) for data in image.constants]
        copies += [
            (offset, pool.add_bytes(data, 4), len(data), is_sparse)
            for offset, data, is_sparse in image.copies
        ]
        for offset, base, target in image.relocations:
            if base == KERNEL_BASE:
                target = symbols.setdefault(target, len(symbols))
            relocations.append((offset, base, constant_offsets[target] if base == CONSTANTS_BASE else target))
        ranges = first_copy, len(copies), first_relocation, len(relocations)
        variant_records.append((pool.add_string(variant.name), image.context_size, *ranges))

    columns, levels = _assemble_columns(schema, pool)
    # A message is a format for snprintf.
    refusals = {name: text.replace("%", "%%") for name, text in metadata["unsupported"].items()}
    methods = [
        (metadata["output_widths"][name], pool.add_string(refusals.get(name, "")))
        for name in (method.name.lower() for method in Method)
    ]
    texts = {**_TEXTS, Text.METADATA: msgspec.json.encode(metadata).decode()}
    text_offsets = [pool.add_string(texts[text]) for text in Text]
    library = create_library_record(
        constants=np.frombuffer(pool.data + bytes(ALIGNMENT), np.uint8),  # A vector load may pass the end.
        kernel_addresses=[0] * len(symbols),
        state=[0, any(_get_unseen_code(schema.columns[index]) < 0 for index in schema.categorical)],
        variants=variant_records,
        required_cpu_bits=[word for variant in variants for word in variant.required_bits],
        copies=copies,
        relocations=relocations,
        methods=methods,
        columns=columns,
        levels=levels,
        texts=text_offsets,
    )
    return library, list(symbols)


def _assemble_columns(schema: Schema, pool: _ConstantPool) -> tuple[list[Any], list[Any]]:
    columns, levels = [], list[tuple[int, int, int]]()
    for index, column in enumerate(schema.columns):
        first_level = len(levels)
        if column.level_type == "hashed":
            kind = HASHED_LEVELS
            levels += [(0, *item) for item in sorted(column.hash_codes.items())]
        else:
            kind = NUMERIC_LEVELS if column.levels and not column.is_text else TEXT_LEVELS
            # Where a column has both "1" and 1, the text comes last and wins.
            items = sorted(column.codes.items(), key=lambda item: isinstance(item[0], str))
            codes = {text: code for level, code in items for text in list_level_spellings(level)}
            texts = sorted(codes, key=lambda text: (len(text), text))
            levels += [(pool.add_bytes(text), len(text), codes[text]) for text in texts]
        unseen_code = 0 if index in schema.unread else _get_unseen_code(column)
        description = pool.add_string(schema.describe_column(index)[:200])
        columns.append((description, first_level, len(levels), kind, unseen_code))
    return columns, levels


def list_level_spellings(level: Label) -> Iterator[bytes]:
    """Yield the texts that `encode_category` accepts for `level`."""
    if isinstance(level, str):
        yield level.encode(errors="surrogatepass")
        return
    yield str(level).encode()
    yield (
        np.format_float_positional(level, trim="-") if isinstance(level, float) else str(int(level))
    ).encode()
    if isinstance(level, bool):
        yield str(level).lower().encode()
    if level == 0:
        yield from (b"0", b"-0")


def _get_unseen_code(column: Column) -> float:
    """Return -1 if other text is refused. For dates and the like, it may be another spelling of a level."""
    if column.levels is None or column.unseen == "error" or column.level_type not in ("plain", "hashed"):
        return -1
    return np.nan if column.unseen == "missing" else len(column.levels)
