"""A column's cells as days since 1970.

`03/04/2024` is read by `--date-order`, or else by the order that the schema or the column's other
cells show. If those two differ, or neither shows one, it is refused.
"""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from peerfl.data.files import cells
from peerfl.data.files.table import Column, Table

Order = Literal["dmy", "mdy", "ymd"]
DAY = 86400  # seconds
EPOCH = datetime(1970, 1, 1)
_DAY_AND_MONTH = re.compile(r"\s*(?:[^\W\d]{3,9},? )?(\d\d?)([-/. ]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_TIME = re.compile(r"(.+?),?[ T]+(\d\d?:\d\d[\d:.]*(?: ?[ap]m)?)", re.IGNORECASE)


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """As spreadsheets do. By default, a cell's meaning would change with today's date."""
        return year if century_specified or year > 99 else year + (2000 if year < 30 else 1900)


def dates(table: Table, name: str, known: Order | None = None) -> np.ndarray:
    """With NaN for a missing one. `known` is the order that the schema has, if any."""
    column = table.column(name)
    if column.holds_text or pa.types.is_temporal(column.data.type):
        with suppress(pa.ArrowException):  # typed values and ISO 8601, at Arrow's speed
            moments = pc.cast(column.data, pa.timestamp("us")).to_numpy()
            return np.asarray((moments - np.datetime64(EPOCH)) / np.timedelta64(1, "D"))
    return table.convert(column, partial(days, order=order_of(table, column, known)), np.float64)


def order_of(table: Table, column: Column, known: Order | None = None) -> Order | None:
    """None if no cell starts with the numbers of a day and a month."""
    source = table.source
    found = [parts for parts in map(_DAY_AND_MONTH.match, column.values) if parts]
    if not found or source.reading.date_order:
        return source.reading.date_order if found else None
    if source.reading.reads_cells_alone:
        if known:
            return known
        raise table.refusal(column, found[0].string, f"{found[0].string!r} needs a --date-order")
    if known == "ymd" and all(len(parts[4]) == 2 for parts in found):
        return known
    if not known and _may_start_with_years(found):
        message = f"{found[0].string!r} may have the year first; give --date-order ymd, dmy or mdy"
        raise table.refusal(column, found[0].string, message)
    proven = {order for parts in found if (order := _only_order(parts))}
    if len(proven) == 1:
        source.notation.setdefault(column.name, *proven)
    orders = proven | {known, source.notation.get(column.name)} - {None}
    doubtful = [
        parts for parts in found if not _only_order(parts) and int(parts[1]) != int(parts[3])
    ]
    if not orders and all(parts[2] == "." for parts in found):
        return "dmy"  # nobody puts the month first between points
    if doubtful and len(orders) != 1:
        cell = doubtful[0].string
        message = f"{cell!r} may have the day or the month first; give --date-order dmy or mdy"
        raise table.refusal(column, cell, message)
    return None if len(orders) != 1 else "dmy" if "dmy" in orders else "mdy"


def _may_start_with_years(found: list[re.Match[str]]) -> bool:
    """As 24-03-15 does, where the last number varies more than the first and could be a day."""
    firsts, seconds, lasts = ({int(parts[i]) for parts in found} for i in (1, 3, 4))
    return max(seconds) <= 12 and max(lasts) <= 31 and len(lasts) > max(len(firsts), 12)


def is_a_date(cell: str) -> bool:
    """In some order. A season, such as 2019-20, only looks like one."""
    with suppress(ValueError):
        return cells.looks_like_a_date(cell) and not math.isnan(days(cell))
    return False


def _only_order(parts: re.Match[str]) -> Order | None:
    first, second = int(parts[1]), int(parts[3])
    return "dmy" if first > 12 >= second else "mdy" if second > 12 >= first else None


def days(cell: str, order: Order | None = None) -> float:
    if cells.has_no_value(cell):
        return math.nan
    text, parts = cell.strip(), _DAY_AND_MONTH.match(cell)
    if parts and order in ("dmy", "mdy") and _only_order(parts) not in (None, order):
        raise ValueError(f"{cell[:60]!r} is not a date in the order {order}")
    if parts and order is None and int(parts[3]) * int(parts[1]) == 0:
        raise ValueError(f"{cell[:60]!r} is not a date")
    with suppress(ValueError):
        return _seconds_of(datetime.fromisoformat(text.replace("/", "-"))) / DAY
    with suppress(ValueError, OverflowError):
        if cells.looks_like_a_date(text):
            # Apart, since far fewer dates and times occur than pairs of them.
            pieces = timed.groups() if (timed := _TIME.fullmatch(text)) else (text,)
            return sum(_seconds(piece, order if parts else None) for piece in pieces) / DAY
    raise ValueError(f"{cell[:60]!r} is not a date; mend it, or give --ignore")


@lru_cache(maxsize=1 << 17)
def _seconds(text: str, order: Order | None) -> float:
    """A zone's name counts as UTC, since the same name stands for several."""
    moment = _PARSERS[order or "mdy"].parse(text, EPOCH, tzinfos=lambda name, offset: offset or 0)
    return _seconds_of(moment)


def _seconds_of(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


_PARSERS = {
    order: parser.parser(_Calendar(dayfirst=order == "dmy", yearfirst=order == "ymd"))
    for order in get_args(Order)
}
