"""A table in memory: named Arrow columns, which remember their rows and their file."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from peerfl.config.reading import Reading
from peerfl.data.files import cells
from peerfl.data.files.cells import key
from peerfl.errors import InputError, unknown

MAX_ROWS, MAX_COLUMNS = 100_000_000, 20_000
MAX_CELL = 16 << 20  # characters, which also limits a line


@dataclass(frozen=True, eq=False)
class Column:
    """Text as the file has it, or values of the type that the file gives them."""

    name: str
    data: pa.ChunkedArray

    @classmethod
    def of(cls, name: str, values: Sequence[Any]) -> Self:
        """Of Python's values. Numbers stay numbers, unless something else is among them."""
        name, kinds = _among_text(name), set(map(type, values)) - {type(None)}
        if kinds and kinds <= {int, float} and all(abs(v) <= 2**53 for v in values if v):
            return cls(name, pa.chunked_array([values], pa.float64() if float in kinds else None))
        return cls(name, pa.chunked_array([list(map(_among_text, values))], pa.string()))

    @property
    def holds_numbers(self) -> bool:
        tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        return any(test(self.data.type) for test in tests)

    @property
    def holds_text(self) -> bool:
        return bool(self.data.type == pa.string())

    @cached_property
    def _dictionary(self) -> tuple[list[str], np.ndarray]:
        data = self.as_text() if pa.types.is_nested(self.data.type) else self.data
        encoded = pc.dictionary_encode(data, null_encoding="encode").combine_chunks()
        return list(map(_text, _values(encoded.dictionary))), encoded.indices.to_numpy()

    @property
    def values(self) -> list[str]:
        """The distinct cells as text, so that each is parsed once, in the order of appearance."""
        return self._dictionary[0]

    @property
    def codes(self) -> np.ndarray:
        """Each row's place in `values`."""
        return self._dictionary[1]

    def cells(self) -> list[str]:
        return list(map(_text, _values(self.data)))

    def as_text(self) -> pa.ChunkedArray:
        if self.holds_text:
            return self.data
        return pa.chunked_array([list(map(_among_text, _values(self.data)))], pa.string())

    def filled(self) -> Counter[str]:
        """The rows of each value that is not missing."""
        counts: Counter[str] = Counter()
        for value, count in zip(self.values, np.bincount(self.codes).tolist(), strict=True):
            if not cells.is_gap(value):
                counts[value] += count
        return counts


def _values(data: pa.Array | pa.ChunkedArray) -> list[Any]:
    try:
        return list(data.to_pylist())
    except OverflowError:  # Arrow's years go beyond Python's
        return list(data.cast(pa.string()).to_pylist())


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _among_text(value: Any) -> str:
    # JSON can hold half an emoji, which neither Arrow nor a tokenizer takes.
    text = _text(value).encode(errors="replace").decode()
    return f"{text}0" if isinstance(value, float) and cells.is_ambiguous(text) else text


@dataclass(frozen=True)
class Source:
    """A file, and what reading it has shown so far. All its batches share one."""

    path: Path
    reading: Reading
    separator: str = ","
    left_out: Counter[str] = field(default_factory=Counter)  # rows, by the reason
    notation: dict[str, str] = field(default_factory=dict)  # decimal marks and orders of dates


@dataclass(frozen=True)
class Table:
    source: Source
    columns: dict[str, Column]  # by the key of their names
    rows: np.ndarray  # their numbers, as a spreadsheet shows them

    @classmethod
    def of(cls, source: Source, columns: Iterable[Column], rows: np.ndarray) -> Self:
        """A column without a name is a spreadsheet's margin or a data frame's index."""
        named = [column for column in columns if column.name.strip()]
        check_names(source.path, [column.name for column in named])
        return cls(source, {key(column.name): column for column in named}, rows)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """End to end. JSON's records may leave a column out, or change its type."""
        if len(parts) == 1:
            return parts[0]
        names = {name: each.name for part in parts for name, each in part.columns.items()}
        columns = {}
        for name, spelling in names.items():
            found = [part.columns.get(name) or empty_column(name, len(part)) for part in parts]
            alike = len({each.data.type for each in found}) == 1
            pieces = (each.data if alike else each.as_text() for each in found)
            chunks = [chunk for piece in pieces for chunk in piece.chunks]
            kind = found[0].data.type if alike else pa.string()
            columns[name] = Column(spelling, pa.chunked_array(chunks, kind))
        return cls(parts[0].source, columns, np.concatenate([part.rows for part in parts]))

    @property
    def path(self) -> Path:
        return self.source.path

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Column:
        if key(name) not in self.columns:
            names = [column.name for column in self.columns.values()]
            raise InputError(f"{self.path}: {unknown('column', name, names)}")
        return self.columns[key(name)]

    def only(self, names: Iterable[str]) -> Self:
        return replace(self, columns={key(name): self.column(name) for name in names})

    def take(self, indices: np.ndarray) -> Self:
        """The rows at these ascending indices. Chunk by chunk, as Arrow would join them first."""

        def taken(column: Column) -> Column:
            ends = np.cumsum([len(chunk) for chunk in column.data.chunks])
            parts = zip(column.data.chunks, np.split(indices, indices.searchsorted(ends)), ends)  # noqa: B905
            chunks = [chunk.take(own - (end - len(chunk))) for chunk, own, end in parts]
            return Column(column.name, pa.chunked_array(chunks, column.data.type))

        columns = {name: taken(column) for name, column in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[indices])

    def slice(self, start: int, stop: int | None = None) -> Self:
        columns = {k: Column(c.name, c.data[start:stop]) for k, c in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[start:stop])

    def row(self, index: int) -> list[str]:
        return [_text(column.data[index].as_py()).strip() for column in self.columns.values()]

    def convert(self, column: Column, parse: Callable[[str], Any], dtype: type) -> np.ndarray:
        """Each row's parsed cell. A ValueError from `parse` names the first such cell."""
        parsed: np.ndarray = np.empty(len(column.values), dtype)
        for code, value in enumerate(column.values):
            try:
                parsed[code] = parse(value)
            except ValueError as error:
                raise self.refusal(column, value, str(error)) from None
        return parsed[column.codes]

    def refusal(self, column: Column, value: str, message: str) -> InputError:
        """Names the value's first cell. `without_cells` relies on the value being quoted first."""
        row = self.rows[np.argmax(column.codes == column.values.index(value))]
        return InputError(f"{self.path}, row {row}, column {column.name!r}: {message}")


def empty_column(name: str, rows: int) -> Column:
    return Column(name, pa.chunked_array([pa.nulls(rows, pa.string())]))


def check_names(path: Path, names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has more columns than the limit of {MAX_COLUMNS:,}")
    for name, count in Counter(map(key, names)).items():
        if name and count > 1:
            raise InputError(f"{path} has {count} columns named {name!r}")
