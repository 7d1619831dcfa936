"""The base class and column selection shared by all table readers."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ede_cli.options import TableOptions
from ede_cli.reporting.terminal import format_count, print_stderr
from ede_cli.tables.csv.cell_parsing import NumberFormat
from ede_core.encoding import is_missing
from ede_core.errors import CellError, InputError
from ede_core.levels import format_level
from ede_core.names import format_list, match_columns, normalize_name
from ede_core.schema import Column, Schema

_POINT_FORMAT = NumberFormat(".")
_MAX_EXAMPLES = 3
_MIN_ROWS_FOR_KNOWN_LEVEL = 100


@dataclass(frozen=True)
class ReadRequest:
    """The columns to read from a table.

    keep, base_margin, label: names of the extra columns to read besides the model's.
    labelled: whether true labels are needed; if so, `y` in a .npz file is the default `label`.
    extra_column_option: the command's option that names extra columns, for error messages.
    """

    schema: Schema
    options: TableOptions
    keep: Sequence[str] = ()
    label: str | None = None
    labelled: bool = False
    threads: int | None = None
    extra_column_option: str | None = None
    base_margin: Sequence[str] = ()

    @property
    def extras(self) -> list[str]:
        return [*self.keep, *self.base_margin, *([] if self.label is None else [self.label])]

    @property
    def has_header(self) -> bool | None:
        """Whether a header is known to exist. Extra columns are selected by name, which implies one."""
        return True if self.extras and self.options.header is None else self.options.header


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a table.

    X: the model's columns, in a container that the predictor accepts.
    extras: the name and the unmodified values of each extra column.
    format_location: maps a row index in this batch to its file and line, for error messages.
    unseen: for each model column index, the row count of each unseen category.
    empty_row_count: the number of rows in which all model columns are missing.
    case_matches: like `unseen`, for text that differs from a level only in letter case.
    number_format: how numbers are written in the extra columns that are text.
    """

    X: Any
    extras: Sequence[tuple[str, pa.Array]]
    format_location: Callable[[int], str]
    unseen: Mapping[int, Mapping[Any, int]] = field(default_factory=dict)
    empty_row_count: int = 0
    case_matches: Mapping[int, Mapping[Any, int]] = field(default_factory=dict)
    number_format: NumberFormat = _POINT_FORMAT

    def __len__(self) -> int:
        return int(self.X.shape[0])


class _CategoryTally:
    """Row counts and a few example values, by model column index."""

    def __init__(self) -> None:
        self.row_counts: Counter[int] = Counter()
        self.examples: dict[int, list[Any]] = defaultdict(list)

    def add_batch(self, counts_by_column: Mapping[int, Mapping[Any, int]]) -> None:
        for index, row_counts in counts_by_column.items():
            self.row_counts[index] += sum(row_counts.values())
            self.examples[index] = [*dict.fromkeys([*self.examples[index], *row_counts])][:_MAX_EXAMPLES]


def _has_known_level(batch: Batch, index: int) -> bool:
    return batch.X.column(index).null_count + sum(batch.unseen.get(index, {}).values()) < len(batch)


class Table(ABC):
    """An iterable of `Batch`. It yields at least one batch, which may be empty."""

    requires_known_level = False
    """Refuse a long category column that holds none of its levels. `Batch.X` must be a record batch."""

    def __init__(self, name: str, request: ReadRequest) -> None:
        self.name, self.request = name, request
        self.fraction_read: float | None = None  # of the input read so far, if its size is known
        self._column_descriptions: dict[str, str] = {}  # schema column description -> description in the file
        self._notes: list[str] = []

    @abstractmethod
    def _read_batches(self) -> Iterator[Batch]: ...

    def __iter__(self) -> Iterator[Batch]:
        """Yield batches from the first row, and collect notes about empty rows and inexact categories."""
        self._notes = []
        schema = self.request.schema
        unseen, case_matches = _CategoryTally(), _CategoryTally()
        columns_without_level = [i for i in schema.categorical if self.requires_known_level]
        row_count = empty_row_count = 0
        pending: list[Batch] = []
        try:
            for batch in self._read_batches():
                row_count += len(batch)
                empty_row_count += batch.empty_row_count
                unseen.add_batch(batch.unseen)
                case_matches.add_batch(batch.case_matches)
                columns_without_level = [i for i in columns_without_level if not _has_known_level(batch, i)]
                # One batch is withheld while a column may be refused, so that a small file gives no output.
                yield from pending
                pending = [batch] if any(unseen.row_counts[i] for i in columns_without_level) else []
                if not pending:
                    yield batch
        except OSError as error:
            raise make_read_error(self.name, error) from None
        for index in columns_without_level if row_count >= _MIN_ROWS_FOR_KNOWN_LEVEL else ():
            # A few unseen values in a column that is mostly missing are not evidence of a mistake.
            if unseen.row_counts[index] >= _MIN_ROWS_FOR_KNOWN_LEVEL // 2:
                description = self._describe_column(schema.describe_column(index))
                raise InputError(
                    f"{self.name}: {description} has none of the model's categories in {row_count:,} rows. "
                    f"It holds {format_list(unseen.examples[index])}, but the model knows "
                    f"{format_list(schema.columns[index].levels or ())}. Use those values."
                )
        yield from pending
        if empty_row_count:
            self._notes.append(
                f"{format_count(empty_row_count, 'row')} had no values, and counted as all missing."
            )
        for tally, template in (
            (case_matches, "categories in another letter case, such as {}, read as the model's categories"),
            (unseen, "unseen categories, such as {}, handled as the framework handles them"),
        ):
            for index, total in tally.row_counts.items():
                description = self._describe_column(schema.describe_column(index))
                finding = template.format(format_list(tally.examples[index]))
                self._notes.append(f"{description} has {format_count(total, 'row')} with {finding}.")

    def print_notes(self) -> None:
        """Print what the last iteration skipped, dropped or did not recognize. Call only after success."""
        for note in dict.fromkeys(self._notes):
            print_stderr(f"{self.name}: {note}")

    @contextmanager
    def add_error_location(self, format_location: Callable[[int], str], start: int = 0) -> Iterator[None]:
        """Add the file name to an `InputError`, and the line and column to a `CellError`.

        `start` is the index in the batch of the row that the error numbers 0.
        """
        try:
            yield
        except CellError as error:
            location = f"{format_location(start + error.row)}, {self._describe_column(error.column)}"
            raise InputError(f"{location}: {error.problem}") from None
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    def _suggest_column_remedy(self, names: Sequence[str], column_count: int) -> str:
        schema, option = self.request.schema, self.request.extra_column_option
        if schema.names is not None:
            return ", or add a header so that they are found by name"
        can_exclude = option and any(names) and column_count > len(schema.columns)
        return f", or name the rest with {option}" if can_exclude else ""

    def _describe_column(self, column: str) -> str:
        return self._column_descriptions.get(column, column)

    def _select_columns(
        self, names: Sequence[str], ignored_indices: Sequence[int] = ()
    ) -> tuple[list[int], list[int]]:
        """Return the indices in `names` of the model's columns and of the extra columns.

        `ignored_indices` are the columns known to be row labels or padding.
        """
        request, schema = self.request, self.request.schema
        extras = [_find_extra_column(name, names) for name in request.extras]
        if schema.names is not None and any(names):
            features = match_columns(schema.names, names)
        else:
            features = [index for index in range(len(names)) if index not in ignored_indices]
            if len(features) > len(schema.columns) and set(features) & set(extras):
                features = [index for index in features if index not in extras]
                self._notes.append(
                    f"the model's columns are {format_list([names[index] for index in features])}."
                )
            if len(features) != len(schema.columns):
                qualifier = " besides its index and the columns named" if len(features) < len(names) else ""
                raise InputError(
                    f"the model takes {format_count(len(schema.columns), 'column')} by position, "
                    f"but the table has {len(features)}{qualifier}. Pass only the training columns, in order"
                    f"{self._suggest_column_remedy(names, len(features))}."
                )
        if request.label is not None and extras[-1] in features:
            raise InputError(f"the label {request.label!r} is one of the model's own columns. Name another.")
        self._column_descriptions = {
            schema.describe_column(i): describe_file_column(names, index) for i, index in enumerate(features)
        }
        return features, extras


def describe_file_column(names: Sequence[str], index: int) -> str:
    return f"column {names[index]!r}" if names[index] else f"column {index + 1}"


def format_row_location(name: str, start: int, row_index: int) -> str:
    """Format the location of a row in a file format that has no lines."""
    return f"{name}, row {start + row_index + 1}"


def _find_extra_column(name: str, names: Sequence[str]) -> int:
    try:
        return match_columns([name], names)[0]
    except InputError:
        available = f"its columns are {format_list(names, 40)}" if any(names) else "it has no header"
        quantity = "several columns" if normalize_name(name) in map(normalize_name, names) else "no column"
        raise InputError(f"the table has {quantity} named {name!r}: {available}.") from None


def make_record_batch(schema: Schema, columns: Sequence[pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(columns, names=schema.names or [str(i) for i in range(len(columns))])


def count_unseen_categories(
    schema: Schema, columns: Iterable[tuple[int, pa.Array]]
) -> dict[int, dict[Any, int]]:
    """Count the rows of each unseen category, for `columns` given as (model column index, values)."""
    counts_by_column = {
        i: _count_unseen_values(schema.columns[i], values)
        for i, values in columns
        if schema.columns[i].levels
    }
    return {i: rows for i, rows in counts_by_column.items() if rows}


def _count_unseen_values(column: Column, values: pa.Array) -> dict[Any, int]:
    if not pa.types.is_dictionary(values.type):
        if pa.types.is_nested(values.type):
            return {}
        values = values.dictionary_encode()
    distinct = values.dictionary.to_pylist()
    unseen_indices = {i for i, v in enumerate(distinct) if _is_unseen(column, v)}
    counts = pc.value_counts(values.indices).to_pylist() if unseen_indices else []
    return {
        distinct[entry["values"]]: entry["counts"] for entry in counts if entry["values"] in unseen_indices
    }


def _is_unseen(column: Column, value: Any) -> bool:
    if is_missing(value):
        return False
    with suppress(ValueError):
        if column.level_type == "hashed":
            return column.find_hashed_code(value) is None
        value = value if column.level_type == "plain" else format_level(value, column.level_type)
    return value not in column.codes


def make_read_error(name: str, error: Exception) -> InputError:
    if problem := getattr(error, "strerror", None):
        return InputError(f"cannot read {name}: {problem}.")
    return InputError(f"{name} is corrupt or truncated ({error}). Copy or export it again.")
