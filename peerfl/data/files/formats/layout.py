"""Finds the data in a sheet that was laid out for people: its header, and rows of no data."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from statistics import mode
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from peerfl.config.reading import split_names
from peerfl.data.files import cells
from peerfl.data.files.cells import key
from peerfl.data.files.table import Source, Table, check_names
from peerfl.errors import InputError, unknown

HEAD = TAIL = 30  # rows, within which the header and the totals are sought
_TOTAL = re.compile(
    r"(grand |sub ?)?totals?( .*)?|sum|summe|gesamt\w*|totale|totaal|suma|mean|average|count"
)


class Header(NamedTuple):
    separator: str
    row: int  # its number, or 0 if --columns gave the names
    names: list[str]


def find_header(
    source: Source, heads: Mapping[str, Sequence[Sequence[str]]], expected: Collection[str]
) -> Header:
    """The first row with the most expected names. `heads` has the first rows, by separator."""
    path, wanted = source.path, set(map(key, expected))
    rows = [
        Header(separator, number, [cell.strip() for cell in row])
        for separator, head in heads.items()
        for number, row in enumerate(head, 1)
        if "".join(row).strip()
    ]
    if not rows:
        raise InputError(f"{path} has no rows")
    if given := list(split_names(source.reading.columns)):
        return _given_header(source, rows, given)

    def matches(row: Header) -> int:
        return len(wanted.intersection(map(key, row.names)))

    # The first cell does not count, since a data frame's index has no name.
    best = max(rows, key=lambda row: (matches(row), sum(map(bool, row.names[1:]))))
    if wanted and not matches(best):
        first = max(rows, key=lambda row: (-row.row, len(row.names)))
        names = [" ".join(name.split()) for name in first.names]
        refusal = unknown("column", next(iter(expected)), names)
        raise InputError(f"{path}: {refusal}. If it has no header, give --columns")
    check_names(path, best.names)
    above = sum(row.separator == best.separator and row.row < best.row for row in rows)
    source.left_out.update({"above the header": above} if above else {})
    return best


def _given_header(source: Source, rows: list[Header], names: list[str]) -> Header:
    check_names(source.path, names)
    if fitting := [row.separator for row in rows if len(row.names) == len(names)]:
        return Header(mode(fitting), 0, names)
    found = max(len(row.names) for row in rows)
    raise InputError(f"--columns names {len(names)} columns, but {source.path} has {found}")


def data_rows(batches: Iterable[Table]) -> Iterator[Table]:
    """Without blank rows, repeated headers, a row of units, and totals or notes at the end."""
    held: list[Table] = []
    for batch in filter(len, map(_without_blanks, batches)):
        held.append(batch if held else _without_units(batch))
        while sum(map(len, held[1:])) >= TAIL:
            yield held.pop(0)
    if held:
        yield _without_footer(Table.joined(held))


def _without_blanks(table: Table) -> Table:
    """Files that were joined end to end repeat their header, which is dropped too."""
    blank = repeats = np.arange(len(table))
    for column in table.columns.values():
        if not (len(blank) or len(repeats)):
            return table
        if not column.holds_text:
            blank, repeats = blank[column.data.is_null().to_numpy()[blank]], repeats[:0]
            continue
        text = pc.utf8_trim(column.data, " \t\xa0\ufeff").fill_null("")
        blank = blank[pc.equal(text, "").to_numpy()[blank]]
        repeats = repeats[pc.equal(text, column.name).to_numpy()[repeats]]
    if len(table.columns) == 1:  # a cell may well equal its column's name
        repeats = repeats[:0]
    if len(repeats):
        table.source.left_out["with the header again"] += len(repeats)
    return table.take(np.delete(np.arange(len(table)), np.concatenate([blank, repeats])))


def _without_units(table: Table) -> Table:
    """Units stand above numbers, and are like no cell below them."""
    head = table.slice(1, HEAD)
    is_units = len(head) > 0 and "-" in table.row(0) and set(table.row(0)) <= {"", "-"}
    for cell, column in zip(table.row(0), head.columns.values(), strict=True):
        below = [value for value in column.values if not cells.is_gap(value)]
        if cells.has_no_value(cell) or not below:
            continue
        if cells.looks_measured(cell) or key(cell) in map(key, below):
            return table
        if 2 * sum(map(cells.looks_measured, below)) > len(below):
            is_units = True
        elif len(below) > len(head) / 2:  # among texts, a new one is no sign
            return table
    if is_units:
        table.source.left_out["of units"] += 1
    return table.slice(int(is_units))


def _without_footer(table: Table) -> Table:
    end = len(table)
    for index in range(len(table) - 1, max(len(table) - TAIL, 0), -1):
        row = table.row(index)
        place, first = next(((i, cell) for i, cell in enumerate(row) if cell), (0, ""))
        is_alone = len(row) > 1 and not any(row[1:]) and not cells.looks_measured(first)
        if _is_total(table, index, place, first) or (is_alone and _is_note(table, index, first)):
            end = index
        elif not is_alone:
            break
    if end < len(table):
        table.source.left_out["of totals or notes"] += len(table) - end
    return table.slice(0, end)


def _is_total(table: Table, index: int, place: int, label: str) -> bool:
    """A row that starts with Total, and has no other words, in a column where no row above does."""
    if not _TOTAL.fullmatch(name := key(label).rstrip(":")):
        return False
    others = (cell for cell in table.row(index)[place + 1 :] if not cells.is_gap(cell))
    above = list(table.slice(0, index).columns.values())[place]
    is_new = name not in map(key, above.values)
    return is_new and all(map(cells.looks_numeric, others)) and not _holds_sentences(above.values)


def _is_note(table: Table, index: int, text: str) -> bool:
    """Words alone in the first column: after a blank row, or unlike that column's other cells."""
    if table.rows[index] > table.rows[index - 1] + 1:
        return True
    above = next(iter(table.slice(max(index - HEAD, 0), index).columns.values())).values
    is_remark = len(text.split()) > 2 or ":" in text or text.startswith(("#", "(", "*"))
    return is_remark and not _holds_sentences(above)


def _holds_sentences(values: Sequence[str]) -> bool:
    return 2 * sum(len(value.split()) > 2 for value in values[:HEAD]) > len(values[:HEAD])
