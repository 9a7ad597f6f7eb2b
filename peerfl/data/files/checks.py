"""Refuses tables that can be read, but do not hold what the job takes them for."""

import json
import re
from collections.abc import Collection
from itertools import pairwise

from peerfl.data.files import cells
from peerfl.data.files.people import EMAIL, SAMPLE
from peerfl.data.files.table import Column, Table
from peerfl.errors import InputError

# As Python prints them, which is how pandas saves them in a CSV file.
_PRINTED = re.compile(r"""\[\s*(\{\s*['"].*\}|['"].*['"])\s*\]|\{\s*['"].*:.*\}""", re.DOTALL)


def check_not_nested(table: Table, name: str) -> None:
    """A model would train on the brackets and keys of a conversation as if they were its text."""
    column = table.only([name]).slice(0, 10 * SAMPLE).column(name)
    sample = [cell.strip() for cell in column.values[:SAMPLE] if not cells.is_gap(cell)]
    if 2 * sum(map(_is_nested, sample)) > len(sample):
        raise InputError(
            f"{table.path}: the column {column.name!r} holds lists or objects, not plain text; "
            "for instruction data, leave out --text and --target"
        )


def _is_nested(cell: str) -> bool:
    try:
        return cell[0] in "[{" and isinstance(json.loads(cell), list | dict)
    except (ValueError, RecursionError):
        return bool(_PRINTED.fullmatch(cell))


def check_header(table: Table, named: Collection[str]) -> None:
    """A row of data that was taken for the header would go into the schema as the columns' names.

    `named` are the columns that the user asked for by name.
    """
    columns = table.columns.values()
    if table.source.reading.columns:
        return
    if not any(EMAIL.search(column.name) for column in columns):
        if any(not _is_among_its_cells(table.column(name)) for name in named):
            return
        likeness = list(map(_likeness, columns))
        is_doubtful = not named and min(likeness) >= 0 and any(likeness)
        if (sum(likeness) < 2 and not is_doubtful) or _counts_up(table):
            return
    raise InputError(
        f"{table.path}: the names of its columns look like data; name them with --columns, "
        "or if the file has a header, give --target"
    )


def _is_among_its_cells(column: Column) -> bool:
    return cells.key(column.name) in map(cells.key, column.values[:SAMPLE])


def _likeness(column: Column) -> int:
    """Above 0 if the column's name could be one of its cells, and below 0 if it could not."""
    sample = [cell for cell in column.values[:SAMPLE] if not cells.is_gap(cell)]
    if cells.is_gap(column.name) or not sample:
        return 0
    if all(map(cells.looks_measured, sample)):
        return 2 if cells.looks_measured(column.name) else -2
    return int(_is_among_its_cells(column))


def _counts_up(table: Table) -> bool:
    """Whether columns are named 0, 1, 2, or after years in even steps."""
    numbers = [int(name) for name in table.columns if name.isdecimal()]
    steps = {after - before for before, after in pairwise(numbers)}
    return steps == {1} or (len(numbers) > 2 and len(steps) == 1)
