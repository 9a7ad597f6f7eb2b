"""Reads a file of any supported kind as named columns of text, which remember their rows."""

import csv
import json
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from peerfl.config.jobs import FILE_KINDS
from peerfl.data.files.cells import key
from peerfl.errors import InputError, unknown
from peerfl.support.extras import require

SEPARATORS = ",;\t|"
HEADER_WITHIN = 30  # rows
MAX_CELL = 16 << 20  # characters
TEXT = "text"  # the one column of a .txt file

Rows = Iterable[tuple[int, dict[str, str]]]


@dataclass(frozen=True)
class Column:
    """Dictionary-encoded, so that a value is held and parsed once."""

    name: str
    values: list[str]  # distinct, in the order in which they first appear
    codes: np.ndarray  # each row's place in `values`

    def cells(self) -> list[str]:
        return [self.values[code] for code in self.codes]

    def counts(self) -> Counter[str]:
        return Counter(dict(zip(self.values, np.bincount(self.codes).tolist(), strict=True)))


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, Column]  # by the key of their names
    rows: np.ndarray  # their numbers, as a spreadsheet shows them

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Column:
        if key(name) not in self.columns:
            names = [column.name for column in self.columns.values()]
            raise InputError(f"{self.path}: {unknown('column', name, names)}")
        return self.columns[key(name)]

    def convert(self, column: Column, parse: Callable[[str], Any], dtype: type) -> np.ndarray:
        """Each row's parsed cell. A ValueError from `parse` names the first such cell."""
        parsed: np.ndarray = np.empty(len(column.values), dtype)
        for code, value in enumerate(column.values):
            try:
                parsed[code] = parse(value)
            except ValueError as error:
                where = self.where(column, int(np.argmax(column.codes == code)))
                raise InputError(f"{where}: {error}") from None
        return parsed[column.codes]

    def where(self, column: Column, index: int) -> str:
        """The start of a message that quotes a cell, by which `without_cells` knows it."""
        return f"{self.path}, row {self.rows[index]}, column {column.name!r}"


def read_table(path: Path, expected: Collection[str]) -> Table:
    """The `expected` names tell the header from a title above it, and tell the separator."""
    kind = path.suffix.lower()
    if kind not in FILE_KINDS:
        raise InputError(f"{path} is not a table; expected a {', '.join(FILE_KINDS)} file")
    try:
        if kind == ".parquet":
            return _collect(path, _parquet(path))
        with path.open(encoding="utf-8-sig", newline="") as file:
            if kind == ".txt":
                return _collect(path, ((n, {TEXT: line}) for n, line in _lines(file)))
            rows = _jsonl(path, file) if kind == ".jsonl" else _delimited(path, file, expected)
            return _collect(path, rows)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _collect(path: Path, rows: Rows) -> Table:
    numbers = array("i")
    found: dict[str, tuple[dict[str, int], array[int]]] = {}
    for number, row in rows:
        for name in row:
            if name not in found:  # JSON lines may leave out what they lack
                found[name] = ({"": 0} if numbers else {}), array("i", [0]) * len(numbers)
        for name, (values, codes) in found.items():
            codes.append(values.setdefault(row.get(name, ""), len(values)))
        numbers.append(number)
    if not numbers:
        raise InputError(f"{path} has no rows")
    _check_distinct(path, found)
    columns = (Column(n, list(values), np.asarray(codes)) for n, (values, codes) in found.items())
    return Table(path, {key(column.name): column for column in columns}, np.asarray(numbers))


def _check_distinct(path: Path, names: Iterable[str]) -> None:
    for name, count in Counter(map(key, names)).items():
        if name and count > 1:
            raise InputError(f"{path} has {count} columns named {name!r}")


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    return ((n, line.rstrip("\r\n")) for n, line in enumerate(file, 1) if line.strip())


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    # JSON can hold half an emoji, which no tokenizer takes.
    return "" if value is None else str(value).encode(errors="replace").decode()


def _jsonl(path: Path, file: TextIO) -> Rows:
    for number, line in _lines(file):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {number}: expected one JSON object on each line")
        yield number, {name: _text(value) for name, value in record.items()}


def _parquet(path: Path) -> Rows:
    require("a .parquet file", "tables", "pyarrow")
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(4096)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield number, {name: _text(value) for name, value in record.items()}
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None


def _delimited(path: Path, file: TextIO, expected: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_CELL)
    separator, number, header = _find_header(path, file, expected)
    _check_distinct(path, header)
    named = max(place for place, name in enumerate(header, 1) if name)
    file.seek(0)
    rows = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    first = number + 1
    try:
        for number, cells in enumerate(islice(rows, first - 1, None), first):
            # Files that were joined end to end repeat their header.
            if not "".join(cells).strip() or cells == header:
                continue
            if len(cells) < named or "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{path}, row {number}: {len(cells)} cells, but the header has {named}"
                )
            # A column without a name is a spreadsheet's margin or a data frame's index.
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: {error}; check its quotes") from None


def _find_header(path: Path, file: TextIO, expected: Collection[str]) -> tuple[str, int, list[str]]:
    """The separator, row and names of the first row with the most expected names."""
    candidates = []
    for separator in SEPARATORS:
        file.seek(0)
        rows = csv.reader(file, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            for number, cells in enumerate(islice(rows, HEADER_WITHIN), 1):
                if "".join(cells).strip():
                    candidates.append((separator, number, [cell.strip() for cell in cells]))
    if not candidates:
        raise InputError(f"{path} has no rows")
    wanted = set(map(key, expected))

    def matches(names: list[str]) -> int:
        return len(wanted.intersection(map(key, names)))

    # The first cell does not count, since a data frame's index has no name.
    best = max(candidates, key=lambda row: (matches(row[2]), sum(map(bool, row[2][1:]))))
    if wanted and not matches(best[2]):
        first = max(candidates, key=lambda row: (-row[1], len(row[2])))[2]
        names = [" ".join(name.split()) for name in first]
        raise InputError(f"{path}: {unknown('column', next(iter(expected)), names)}")
    return best
