"""JSON, JSON lines, and plain text."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from peerfl.data.files.cells import key
from peerfl.data.files.formats import text
from peerfl.data.files.table import Column, Source, Table, check_names, empty_column
from peerfl.errors import InputError

TEXT = "text"  # the one column of a .txt file
MAX_JSON = 1 << 30  # characters, which are parsed at once
Numbered = list[tuple[int, Any]]


def read_text(source: Source, expected: Collection[str]) -> Iterator[Table]:
    for lines in _blocks(source):
        yield _table(source, [(number, {TEXT: line}) for number, line in lines], ())


def read_jsonl(source: Source, expected: Collection[str]) -> Iterator[Table]:
    known: dict[str, None] = {}
    for lines in _blocks(source):
        table = _table(source, [(number, _parsed(line)) for number, line in lines], known)
        known |= dict.fromkeys(column.name for column in table.columns.values())
        if sum(len(line) for _, line in lines) > text.BLOCK / 2:  # later blocks may have them
            lacking = {key(name): empty_column(name, len(table)) for name in expected}
            table = replace(table, columns=lacking | table.columns)
        yield table


def read_json(source: Source, expected: Collection[str]) -> Iterator[Table]:
    with text.open_text(source) as file:
        content = "".join(_limited(source, iter(lambda: file.read(text.BLOCK), "")))
    try:
        records = _records(json.loads(content))
    except (ValueError, RecursionError) as error:
        if not isinstance(_parsed(content.lstrip().partition("\n")[0]), dict):
            raise InputError(f"{source.path} is not valid JSON: {error}") from None
        yield from read_jsonl(source, expected)  # as pandas and datasets save it
        return
    if records is None:
        raise InputError(f"{source.path}: expected a list of JSON objects, one for each row")
    yield _table(source, list(enumerate(records, 1)), ())


def _limited(source: Source, blocks: Iterable[str]) -> Iterator[str]:
    for count, block in enumerate(blocks):
        if count * text.BLOCK >= MAX_JSON:
            raise InputError(f"{source.path} is beyond the limit of 1 GiB; save it as .jsonl")
        yield block


def _records(content: Any) -> list[Any] | None:
    """A list of them, alone or in an envelope; or an object of columns, as pandas writes."""
    if not (content and isinstance(content, dict)):
        return content if isinstance(content, list) else None
    lists = [each for each in content.values() if isinstance(each, list)]
    if len(lists) == 1 and all(isinstance(each, dict) for each in lists[0]):
        return lists[0]
    if content.keys() - {"index"} == {"columns", "data"} and len(lists) == len(content):
        rows = (row if isinstance(row, list) else [] for row in content["data"])
        return [dict(zip(map(str, content["columns"]), row, strict=False)) for row in rows]
    inner = list(content.values())
    by_row = all(isinstance(each, dict) for each in inner) and len(inner) > len(inner[0])
    if by_row and not any(name.isdecimal() for name in inner[0]):
        return inner
    records: dict[Any, dict[str, Any]] = {}
    for name, column in content.items():
        if not isinstance(column, list | dict):
            return [content]
        for index, value in column.items() if isinstance(column, dict) else enumerate(column):
            records.setdefault(index, {})[name] = value
    return list(records.values())


def _blocks(source: Source) -> Iterator[Numbered]:
    """The lines that are not blank."""
    block, size = [], 0
    with text.open_text(source) as file:
        for number, line in enumerate(text.lines_of(source, file), 1):
            if line.strip():
                block.append((number, line.rstrip("\r\n")))
            if (size := size + len(line)) > text.BLOCK:
                yield block
                block, size = [], 0
    yield block


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _table(source: Source, records: Numbered, known: Iterable[str]) -> Table:
    """A record may leave out what it lacks, so `known` has the names that earlier ones had."""
    names = dict.fromkeys(known)
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{source.path}, row {number}: expected one JSON object for each row")
        if not record.keys() <= names.keys():
            names |= dict.fromkeys(record)
    check_names(source.path, list(names))
    columns = (Column.of(name, [record.get(name) for _, record in records]) for name in names)
    return Table.of(source, columns, np.array([number for number, _ in records], int))
