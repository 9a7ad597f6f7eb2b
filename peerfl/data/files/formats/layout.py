"""Finds the data in a sheet that was laid out for people: its header, and rows of no data."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from statistics import median_low, mode
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from peerfl.config.reading import split_names
from peerfl.data.files import cells
from peerfl.data.files.cells import key
from peerfl.data.files.formats.footer import FOOTER, TAIL, without_footer
from peerfl.data.files.table import Source, Table, check_names
from peerfl.errors import InputError, unknown

UNITS = "of units"
HEAD = 30  # rows, within which the header is sought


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

    most = max(map(matches, rows))
    separators = {row.separator for row in rows if matches(row) == most}
    separator = max(separators, key=lambda each: _regularity(each, rows))
    own = [row for row in rows if row.separator == separator]
    # A title has fewer cells than the rows. The first does not count: an index has no name.
    usual = median_low(sum(map(bool, row.names[1:])) for row in own)
    best = max(own, key=lambda row: (matches(row), sum(map(bool, row.names[1:])) >= 0.7 * usual))
    if wanted and not matches(best):
        first = max(rows, key=lambda row: (-row.row, len(row.names)))
        names = [" ".join(name.split()) for name in first.names]
        refusal = unknown("column", next(iter(expected)), names)
        raise InputError(f"{path}: {refusal}. If it has no header, give --columns")
    check_names(path, best.names)
    above = own.index(best)
    source.left_out.update({"above the header": above} if above else {})
    return best


def _regularity(separator: str, rows: list[Header]) -> tuple[int, bool, int]:
    """The rows that it splits into equally many cells. Commas also occur in texts and numbers."""
    widths = Counter(len(row.names) for row in rows if row.separator == separator)
    width, count = max(widths.items(), key=lambda each: (each[0] > 1, each[1]))
    return count * (width > 1), (separator != ",") == (width > 1), width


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
        last = without_footer(Table.joined(held))
        source = last.source
        if source.reading.reads_cells_alone and source.left_out.keys() & {UNITS, FOOTER}:
            raise InputError(
                f"{source.path} seems to have a row of units, totals or notes, which under "
                "--epsilon other rows may not decide; remove it"
            )
        yield last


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
    head, first, measured, units = table.slice(1, HEAD), table.row(0), 0, 0
    for cell, column in zip(first, head.columns.values(), strict=True):
        below = [value for value in column.values if not cells.is_gap(value)]
        is_measured = 2 * sum(map(cells.looks_measured, below)) > len(below)
        measured += is_measured
        if cells.has_no_value(cell) or not below:
            continue
        is_text = not is_measured and len(below) > len(head) / 2  # where a new one is no sign
        if is_text or cells.looks_measured(cell) or key(cell) in map(key, below):
            return table
        units += is_measured
    are_dashes = len(head) > 0 and set(first) - {""} == {"-"}
    if not (are_dashes or units > 1 or units == measured == 1):
        return table
    table.source.left_out[UNITS] += 1
    return table.slice(1)
