"""Finds the totals and notes below a sheet's data. A row that could be data is kept."""

import re
from contextlib import suppress

from peerfl.data.files import cells
from peerfl.data.files.table import Table

FOOTER = "of totals or notes"
MOST = 10  # rows of a footer
TAIL = 50  # rows at the end, which show what data looks like here
_TOTAL = re.compile(
    r"(grand )?totals?( .*)?|sum|summe|gesamt\w*|totale|totaal|suma|mean|average|count"
)
Row = list[str]


def without_footer(table: Table) -> Table:
    tail = table.slice(max(len(table) - TAIL, 0))
    rows = list(map(tail.row, range(len(tail))))
    for at in range(max(len(rows) - MOST, 1), len(rows)):
        above, (row, *below) = rows[:at], rows[at:]
        is_apart = tail.rows[at] > tail.rows[at - 1] + 1
        is_total = _is_total(row, above, is_apart) and all(_is_new(r, above) for r in below)
        if is_total or (all(map(_is_alone, rows[at:])) and _is_note(row[0], above, is_apart)):
            table.source.left_out[FOOTER] += len(rows) - at
            return table.slice(0, len(table) - (len(rows) - at))
    return table


def _is_total(row: Row, above: list[Row], is_apart: bool) -> bool:
    """Numbers that outweigh all above, beside no label or Total; or Total in an odd row."""
    words = [
        i for i, cell in enumerate(row) if not (cells.is_gap(cell) or cells.looks_numeric(cell))
    ]
    columns = list(zip(*above, strict=True))
    sums = [
        _size(cell) > 2 * max(sizes) and _size(cell) >= 0.99 * sum(sizes) > 0
        for cell, column in zip(row, columns, strict=True)
        if cells.looks_numeric(cell) and (sizes := list(map(_size, column)))
    ]
    lacks = any(not cell and all(column) for cell, column in zip(row, columns, strict=True))
    if not words:
        return bool(sums) and all(sums) and len(above) >= MOST and (is_apart or lacks)
    if words[1:] or not _TOTAL.fullmatch(cells.key(row[words[0]]).rstrip(":")):
        return False
    is_among_numbers = all(map(cells.looks_measured, filter(None, columns[words[0]])))
    is_bare = len(row[words[0]].split()) == 1 + row[words[0]].lower().startswith("grand")
    is_odd = is_among_numbers or any(sums) or (is_bare and (is_apart or lacks))
    return is_odd and _is_new(row, above)


def _size(cell: str) -> float:
    with suppress(ValueError):
        if cells.looks_numeric(cell):
            return abs(cells.number(cell, cells.decimal_mark(cell) or "."))
    return 0.0


def _is_new(row: Row, above: list[Row]) -> bool:
    """Whether it starts with words that no row above has in that place."""
    place = next((i for i, cell in enumerate(row) if cell), 0)
    is_known = cells.key(row[place]) in (cells.key(each[place]) for each in above)
    return not (is_known or cells.looks_measured(row[place]))


def _is_alone(row: Row) -> bool:
    return len(row) > 1 and not any(row[1:]) and not cells.looks_measured(row[0])


def _is_note(text: str, above: list[Row], is_apart: bool) -> bool:
    """Words that are alone in their row, unlike any above: after a blank row, or as a remark."""
    if any(map(_is_alone, above)):
        return False
    is_remark = len(text.split()) > 2 or ":" in text or text.startswith(("#", "(", "*"))
    return is_apart or (is_remark and not any(len(row[0].split()) > 2 for row in above))
