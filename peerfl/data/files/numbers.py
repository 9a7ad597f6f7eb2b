"""A column's cells as numbers.

`1.200` can be read in two ways, a thousandfold apart. Other columns never decide which. In turn:
`--decimal`, a cell of the same column that has one reading only, the separator's custom, and the
schema's scale. A reading that the scale contradicts is refused, as is one that nothing supports.
"""

import math
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from peerfl.data.files import cells
from peerfl.data.files.schema import Number
from peerfl.data.files.table import Column, Table

MARKS = {"point": ".", "comma": ","}
OTHER = {".": ",", ",": "."}
EXAMINED = 400  # cells with a point or a comma
USUAL_GAPS = pa.array(sorted({spelt for gap in cells.GAPS for spelt in (gap, gap.upper())}))


def numbers(table: Table, name: str, known: Number | None = None) -> np.ndarray:
    """With NaN for a missing one. `known` is what a schema says of the column."""
    column = table.column(name)
    mark = _decimal_mark(table, column, known)
    if (values := _cast(column, mark)) is not None:
        return values
    if known and 0 <= known.mean <= 1 and cells.are_yes_or_no(column.values):
        return table.convert(column, cells.truth, np.float64)
    return table.convert(column, partial(cells.number, mark=mark), np.float64)


def with_notation(table: Table, number: Number) -> Number:
    """Notes a decimal comma, so that `1.200` in a later file is not simply taken for decimals."""
    has_comma = _decimal_mark(table, table.column(number.name), None) == ","
    return number.model_copy(update={"decimal": "comma"}) if has_comma else number


def _cast(column: Column, mark: str) -> np.ndarray | None:
    """At Arrow's speed, if every cell is a plain number or a usual gap."""
    data = column.data
    if not (column.holds_text or column.holds_numbers):
        return None
    if mark == ",":
        if pc.any(pc.match_substring(data, ".")).as_py():
            return None
        data = pc.replace_substring(data, ",", ".")
    with suppress(pa.ArrowInvalid):
        try:
            cast = pc.cast(data, pa.float64(), safe=False)
        except pa.ArrowInvalid:
            data = pc.utf8_trim_whitespace(data)
            cast = pc.cast(pc.if_else(pc.is_in(data, USUAL_GAPS), None, data), pa.float64())
        values: np.ndarray = cast.to_numpy()
        return None if (np.abs(values) > cells.LARGEST).any() else values
    return None


def _decimal_mark(table: Table, column: Column, known: Number | None) -> str:
    source = table.source
    if not column.holds_text:
        return "."
    if given := source.reading.decimal:
        return MARKS[given]
    proven, customary = source.notation.get(column.name), "," if source.separator == ";" else "."
    if source.reading.reads_cells_alone:
        return _by_custom(table, column, known)
    # A point in a file of commas is the standard, unless the schema was made from commas.
    standard = "." if source.separator == "," and not (known and known.decimal) else None
    marked = [] if proven and proven == standard else _marked(column)
    if proven := proven or next(filter(None, map(cells.decimal_mark, marked)), None):
        source.notation[column.name] = proven
    if (proven and proven == standard) or not (
        doubtful := list(filter(cells.is_ambiguous, marked))
    ):
        return proven or "."
    sign = "." if "." in doubtful[0] else ","
    groups = not proven and _groups_thousands(column, doubtful)
    if sign == standard and not (proven or groups):
        return sign
    fitting = {_nearer(cell, known) for cell in doubtful}
    if proven:
        supported: set[str | None] = {proven}
    elif sign == customary:
        supported = {None if groups else sign}
    else:
        supported = {customary} if groups else fitting.copy()
    if (mark := supported.pop()) and not supported and fitting != {OTHER[mark]}:
        return mark
    raise table.refusal(
        column,
        doubtful[0],
        f"{doubtful[0]!r} may be thousands or decimals; give --decimal point or --decimal comma",
    )


def _by_custom(table: Table, column: Column, known: Number | None) -> str:
    """The separator's mark, if the schema has no other. A cell with the other mark is refused."""
    mark = "," if table.source.separator == ";" else "."
    if mark == "." and known and known.decimal:
        mark = ""
    doubtful = (
        cell
        for cell in _marked(column)
        if not mark or (OTHER[mark] in cell and cells.is_ambiguous(cell))
    )
    if cell := next(doubtful, None):
        raise table.refusal(column, cell, f"{cell!r} needs --decimal point or --decimal comma")
    return mark or "."


def _marked(column: Column) -> list[str]:
    """The first cells with a point or a comma. Whole numbers are passed over by Arrow."""
    found: list[str] = []
    for chunk in column.data.chunks:
        for part in (chunk[:EXAMINED], chunk[EXAMINED:]):
            if len(found) >= EXAMINED // 2:
                return found
            part = part.filter(pc.invert(pc.ascii_is_decimal(part)))
            part = part.filter(pc.match_substring_regex(part, r"\d[.,]|[.,]\d"))
            found += part[:EXAMINED].to_pylist()
    return found


def _nearer(cell: str, known: Number | None) -> str | None:
    """The mark under which the cell is nearer to the schema's order of magnitude."""
    if not (known and known.is_scaled):
        return None
    usual = math.hypot(known.mean, known.std)
    return min(".,", key=lambda mark: abs(math.log(abs(cells.number(cell, mark)) / usual)))


def _groups_thousands(column: Column, doubtful: list[str]) -> bool:
    """As in 950 beside 1.200: who writes 950 for 950.000 does not write 1.200 for 1.2."""
    plain = (cells.bare(cell).lstrip("+-") for cell in column.data[:EXAMINED].to_pylist() if cell)
    digits = max((len(cell) for cell in plain if cell.isdecimal()), default=0)
    return digits == 3 and any(cells.bare(cell).endswith("0") for cell in doubtful)
